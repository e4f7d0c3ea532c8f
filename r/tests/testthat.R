library(testthat)
library(longwise)

test_check("longwise")
