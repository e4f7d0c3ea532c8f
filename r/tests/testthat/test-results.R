expect_plain_frame <- function(frame, row_count) {
  expect_identical(class(frame), "data.frame")
  expect_true(all(vapply(frame, is.atomic, NA)))
  expect_equal(nrow(frame), row_count)
}

test_that("the generics of lme4, nlme, broom and posterior dispatch", {
  expect_identical(lme4::fixef(sleep_fit), fixef(sleep_fit))
  expect_identical(lme4::ranef(sleep_fit), nlme::ranef(sleep_fit))
  expect_identical(lme4::VarCorr(sleep_fit), summary(sleep_fit)[3:6, ], ignore_attr = "row.names")
  expect_identical(broom::tidy(sleep_fit), tidy(sleep_fit))
  expect_equal(dim(posterior::as_draws_array(sleep_fit))[2:3], c(4, 6))
  expect_output(print(sleep_fit), "Coefficients.*Converged")
})

test_that("fixef and ranef agree with lme4", {
  expected <- lme4::lmer(Reaction ~ Days + (Days | Subject), lme4::sleepstudy)
  coefficients <- fixef(sleep_fit)
  expect_equal(rownames(coefficients), c("Intercept", "Days"))
  expect_true(all(abs(coefficients$mean - lme4::fixef(expected)) < 4 * coefficients$mcse))
  slopes <- subset(ranef(sleep_fit), term == "Days")
  expect_plain_frame(slopes, 18)
  expect_gt(cor(slopes$mean, lme4::ranef(expected)$Subject[slopes$level, "Days"]), 0.99)
})

test_that("the draws give the summary and tidy's intervals", {
  draws <- as_draws_df(sleep_fit, "Days")
  expect_equal(range(draws$.chain), c(1, 4))
  expect_equal(mean(draws$Days), fixef(sleep_fit)["Days", "mean"])
  row <- tidy(sleep_fit, effects = "fixed", conf.level = 0.8)[2, ]
  expect_equal(c(row$conf.low, row$conf.high), unname(quantile(draws$Days, c(0.1, 0.9))))
  slope <- quantity(sleep_fit, vary = list(Days = quantile(0:1, 0:1)), compare = "Days", summary = FALSE)
  expect_equal(slope[c("chain", "draw", "value")], data.frame(chain = draws$.chain, draw = draws$.iteration, value = draws$Days))
})

test_that("results are plain data frames", {
  expect_plain_frame(predict(sleep_fit, data.frame(Subject = c(308, 1), Days = 10), draws = 50, seed = 2), 2)
  expect_plain_frame(sleep_fit$curves(308), 10)
  expect_plain_frame(as.data.frame(checks(sleep_fit, replicates = 20)), 3)
  expect_plain_frame(results(sleep_fit)[[1]]$wide, 10)
  expect_plain_frame(summarize_prior(Reaction ~ Days + (1 | Subject), lme4::sleepstudy)$table, 2)
  expect_plain_frame(summarize_prior("wishart(df=4, scale=[[1, 0], [0, 1]])")$table, 3)
  expect_plain_frame(simulate_trial(subjects = 10, visits = 2)$data[1:5, ], 5)
})

test_that("an MMRM has estimands, with events from a data frame", {
  fit <- longwise(y ~ factor(week) * arm, make_trial(), residual = ~ cs(week | id), seed = 1, threads = 1, progress = FALSE)
  table <- estimand(fit, at = c(week = 3), delta = c(0, 1), imputations = 50)
  expect_plain_frame(table, 2)
  expect_equal(diff(table$estimate), 4 / 20) # 4 of the arm's 20 subjects drop out
  expect_match(attr(table, "caption"), "imputed 50 times")
  events <- data.frame(id = 1:8, week = 2, strategy = "jump_to_reference")
  expect_equal(
    estimand(fit, at = c(week = 3), events = events, imputations = 50)$estimate,
    estimand(fit, at = c(week = 3), strategy = "jump_to_reference", imputations = 50)$estimate
  )
})

test_that("a comparison names its fits", {
  intercepts <- longwise(Reaction ~ Days + (1 | Subject), lme4::sleepstudy, seed = 1, threads = 1, progress = FALSE)
  comparison <- suppressWarnings(
    compare_fits(intercepts, slopes = sleep_fit, folds = 0, draws = 200, workers = 1, progress = FALSE),
    "longwise_convergence_warning"
  )
  expect_equal(as.data.frame(comparison)$model, c("slopes", "intercepts"))
})

test_that("simulation takes a family and named values, and keeps the rows' factors", {
  rows <- make_trial()[c("id", "arm")]
  data <- simulate_data(count ~ arm, rows, c(Intercept = log(1000), "arm[drug]" = log(2)), poisson, seed = 1)$data
  expect_identical(data[c("id", "arm")], rows, ignore_attr = "out.attrs")
  expect_equal(as.vector(tapply(data$count, data$arm, mean)), c(1000, 2000), tolerance = 4 / sqrt(80 * 1000))
})

test_that("a power study runs on worker processes", {
  study <- estimate_power(sleep_fit, contrast = "Days", subjects = 18, replicates = 2, seed = 1, workers = 2, progress = FALSE)
  expect_plain_frame(study$replicates, 2)
  expect_plain_frame(as.data.frame(study), 1)
  expect_equal(study$failed, 0)
})

test_that("a figure is drawn and saved", {
  withr::local_pdf(NULL)
  path <- withr::local_tempfile(fileext = ".svg")
  save_figure(expect_invisible(plot(sleep_fit, "effects", "Days")), path)
  expect_length(grid::grid.ls(print = FALSE)$name, 1)
  expect_match(readLines(path), "Days", all = FALSE)
})

test_that("the report has data frames, and a saved fit loads", {
  expect_plain_frame(report(sleep_fit)$tables$parameters, 6)
  directory <- withr::local_tempdir()
  save_fit(sleep_fit, directory, report = FALSE)
  expect_identical(summary(load_fit(directory)), summary(sleep_fit))
})
