# Fits `data` in a separate Python process, which reads it from a CSV file.
fit_in_python <- function(formula, data, family) {
  paths <- c(withr::local_tempfile(fileext = ".csv"), withr::local_tempfile(fileext = ".csv"))
  utils::write.csv(data, paths[1], row.names = FALSE)
  script <- withr::local_tempfile(fileext = ".py", lines = c(
    "import sys, longwise",
    "formula, family, data, output = sys.argv[1:]",
    "fit = longwise.fit(formula, data, family=family, seed=1, threads=1, progress=False)",
    "fit.summary.to_csv(output, index=False)"
  ))
  system2(reticulate::py_exe(), shQuote(c(script, formula, family, paths)))
  utils::read.csv(paths[2], colClasses = rep(c("character", "numeric"), c(6, 9)))
}

test_that("sleepstudy has the summary that Python gives for the seed", {
  expected <- fit_in_python("Reaction ~ Days + (Days | Subject)", lme4::sleepstudy, "gaussian")
  expect_equal(summary(sleep_fit), expected, tolerance = 1e-15)
})

test_that("a count model with NA in integer columns has the summary that Python gives for the seed", {
  trial <- make_trial()[c("id", "week", "arm", "count")]
  trial$count[c(3, 50, 51)] <- NA
  trial$dose <- replace(rep_len(1:5, 160), c(7, 90), NA)
  expect_type(trial$count, "integer")
  expect_type(trial$dose, "integer")
  fit <- longwise(count ~ week + dose + (1 | id), trial, poisson(), seed = 1, threads = 1, progress = FALSE)
  expect_equal(summary(fit), fit_in_python("count ~ week + dose + (1 | id)", trial, "poisson"), tolerance = 1e-15)
})
