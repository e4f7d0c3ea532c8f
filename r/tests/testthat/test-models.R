get_outcome <- function(...) get_model_keys(...)$outcome[[1]]

test_that("a formula loses its namespaces and gains its constants", {
  degree <- 2L
  knots <- c(-0.5, 0.5)
  week <- 99 # a column has precedence
  expect_equal(
    get_outcome(y ~ stats::poly(week, degree, raw = T) + splines::ns(x, knots = knots) + (week || id))$formula,
    "y ~ poly(week, 2, raw = TRUE) + ns(x, knots = c((-0.5), 0.5)) + (week || id)"
  )
  expect_equal(
    get_outcome(count ~ I(week %in% 1:2) + as.factor(arm) + offset(log(failures)) + (1 | id), poisson)$formula,
    "count ~ I(week %in% c(1, 2)) + factor(arm) + offset(log(failures)) + (1 | id)"
  )
})

test_that("a variable does not stand in for a term that is no column", {
  dose <- 0
  expect_error(check_model(y ~ week + dose + (1 | id), make_trial()), "dose", class = "longwise_error")
})

test_that("long formulas and quoted names are kept", {
  trial <- make_trial()
  columns <- paste0(strrep("covariate ", 8), 1:8)
  trial[columns] <- withr::with_seed(1, stats::rnorm(160 * 8))
  expect_equal(check_model(reformulate(sprintf("`%s`", columns), "y"), trial)$coefficients$count, 9)
})

test_that("family objects keep their links", {
  expect_equal(get_outcome(count ~ week, poisson())$family, "poisson")
  expect_equal(get_outcome(failures ~ week, Gamma("log"))$family, "gamma")
  expect_equal(get_outcome(I(count > 2) ~ week, "binomial")$family, "bernoulli")
  expect_equal(get_outcome(I(count > 2) ~ week, binomial("probit"))[-1], list(family = "bernoulli", link = "probit"))
  expect_equal(get_outcome(count ~ week, list(family = "nbinom2", link = "log"))$family, "negative_binomial")
})

test_that("a family or link with no equivalent is refused", {
  fixed_shape <- list(family = "Negative Binomial(2)", link = "log")
  for (family in list(Gamma(), gaussian("log"), poisson("sqrt"), quasipoisson(), inverse.gaussian(), fixed_shape)) {
    expect_error(get_outcome(failures ~ week, family), "family", class = "longwise_model_error")
  }
  expect_error(get_outcome(I(count > 2) ~ week, binomial("cauchit")), "link", class = "longwise_model_error")
})

test_that("cbind(successes, failures) agrees with glm, and predicts new rows", {
  trial <- make_trial()
  fit <- longwise(cbind(count, failures) ~ week, trial, binomial, seed = 1, threads = 1, progress = FALSE)
  expected <- glm(cbind(count, failures) ~ week, binomial, trial)
  expect_true(all(abs(fixef(fit)$mean - coef(expected)) < 4 * fixef(fit)$mcse + 0.05 * fixef(fit)$sd))
  expect_equal(predict(fit, trial[1:3, c("week", "count", "failures")])$mean, predict(fit)$mean[1:3])
  expect_equal(get_outcome(cbind(week, id + 3 - week) ~ x, binomial)$trials, "id + 3")
  expect_error(get_outcome(cbind(y, x) ~ week), "list of formulas", class = "longwise_model_error")
})

test_that("a list of formulas has a family for each, and shares other keys", {
  keys <- get_model_keys(
    list(y ~ week + (1 | id), list(formula = count ~ week + (1 | id), zero = ~ arm + (1 | id))),
    list(gaussian(), "hurdle_poisson"),
    weights = "failures", independent = "id", where = ~ week > 0, priors = list(id.sd = "half_normal(sd=1)")
  )
  expect_equal(keys$outcome, list(
    list(formula = "y ~ week + (1 | id)", weights = "failures"),
    list(formula = "count ~ week + (1 | id)", family = "hurdle_poisson", weights = "failures", zero = "arm + (1 | id)")
  ), ignore_attr = FALSE, list_as_map = TRUE)
  expect_equal(keys[c("independent", "where")], list(independent = "id", where = "week > 0"))
  expect_error(get_model_keys(list(y ~ 1, x ~ 1, count ~ 1), list(gaussian, poisson)), "each of the 3")
})

test_that("a model file reads its own data, or a data frame", {
  directory <- withr::local_tempdir()
  path <- file.path(directory, "model.toml")
  writeLines(c('data = "visits.csv"', "[[outcome]]", 'formula = "count ~ week + (1 | id)"', 'family = "poisson"'), path)
  utils::write.csv(make_trial()[1:80, ], file.path(directory, "visits.csv"), row.names = FALSE)
  expect_equal(check_model(path)$outcomes$values, 80)
  expect_equal(check_model(path, make_trial())$outcomes$values, 160)
  expect_error(check_model(path, family = poisson), "its own families", class = "longwise_model_error")
})
