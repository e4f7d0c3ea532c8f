# Adds an event to the trial, in the coding of survival::lung: 1 is censored and 2 is dead.
make_event_trial <- function() {
  trial <- make_trial()
  weeks <- withr::with_seed(2, stats::rexp(40, 0.25))[trial$id]
  trial$weeks <- pmin(weeks, 4)
  trial$status <- 1 + (weeks < 4)
  trial$start <- 0
  trial[trial$week < trial$weeks, ]
}

test_that("Surv() becomes the keys of an event", {
  trial <- make_event_trial()
  get_event <- function(event) build_model(c(y ~ week + (1 | id), event), NULL, names(trial), trial)$model$event[[1]]
  expect_mapequal(
    get_event(list(death = Surv(weeks, status) ~ arm + value(y))),
    list(name = "death", time = "weeks", indicator = "status == 2", formula = "arm + value(y)")
  )
  expect_mapequal(
    get_event(Surv(start, weeks, event = status > 1) ~ 1),
    list(name = "status", entry = "start", time = "weeks", indicator = "status > 1", formula = "1")
  )
  expect_error(get_event(Surv(weeks, status, type = "left") ~ 1), "write Surv", class = "longwise_model_error")
})

test_that("a joint model has hazard ratios, survival and risks, also after serialization", {
  fit <- suppressWarnings(classes = "longwise_convergence_warning", longwise(
    list(y ~ week + (1 | id), death = Surv(weeks, status) ~ arm + value(y)), make_event_trial(),
    time = "week", seed = 1, chains = 2, draws = 100, threads = 1, progress = FALSE
  ))
  restored_fit <- unserialize(serialize(fit, NULL))
  expected <- exp(subset(fixef(fit), outcome == "death" & term == "arm[drug]")$median)
  expect_equal(hazard_ratios(restored_fit)$estimate[1], expected, tolerance = 1e-3)
  expect_identical(survival(restored_fit, times = 2, draws = 100), survival(fit, times = 2, draws = 100))
  id <- subset(make_event_trial(), week == 2)$id[1]
  risks <- as.data.frame(predict_risk(fit, landmark = 1, horizon = c(1, 2), ids = id, draws = 50))
  expect_equal(risks$horizon, c(1, 2))
})
