# Usage: likelihood.R DATA_PATH REPEATS CALL
# Prints the median CPU seconds of CALL, which fits `data` by maximum likelihood, after one untimed call.
suppressWarnings(suppressPackageStartupMessages({
  library(lme4)
  library(glmmTMB)
  library(mmrm)
}))
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1], stringsAsFactors = TRUE)
fit_call <- str2lang(arguments[3])
measure_seconds <- function() {
  times <- system.time(suppressWarnings(suppressMessages(eval(fit_call, globalenv()))))
  times[["user.self"]] + times[["sys.self"]]
}
cat(median(replicate(as.integer(arguments[2]) + 1, measure_seconds())[-1]))
