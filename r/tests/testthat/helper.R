sleep_fit <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy, seed = 1, threads = 1, progress = FALSE)

# A trial of 40 subjects and 4 visits, in which some subjects drop out.
make_trial <- function() {
  withr::with_seed(1, {
    trial <- expand.grid(week = 0:3, id = 1:40)
    trial$arm <- factor(ifelse(trial$id %% 2 == 0, "drug", "placebo"), c("placebo", "drug"))
    effect <- stats::rnorm(40, sd = 0.5)[trial$id]
    trial$x <- round(stats::rnorm(160), 2)
    trial$y <- round(effect + 0.3 * trial$week * (trial$arm == "drug") + stats::rnorm(160), 2)
    trial$count <- stats::rpois(160, exp(1 + effect))
    trial$failures <- stats::rpois(160, 3) + 1L
    trial$y[trial$id <= 8 & trial$week >= 2] <- NA
    trial
  })
}

get_terms <- function(...) {
  check_model(...)$coefficients$terms
}

# Returns the model file's keys as Python validated them.
get_model_keys <- function(model, family = NULL, ...) {
  summary <- check_model(model, make_trial(), family, ...)
  keys <- get_handle(summary)$target$`_design`$model
  keys$model_dump(mode = "json", exclude_defaults = TRUE)
}

# Sends `frame` to Python and back.
round_trip <- function(frame) {
  call_function("copy:copy", list(frame))
}
