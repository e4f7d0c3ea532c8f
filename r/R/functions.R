#' Fit a model
#'
#' Samples from the posterior until it has converged. An interrupt stops it. `check_model()` validates the model and
#' its data without sampling, and `prior_checks()` compares the data with draws from the priors.
#'
#' Factors keep their order of levels, and the first is the reference; they always have treatment coding. The value
#' labels of 'haven' become levels. Every kind of `NA` is a missing value.
#'
#' @param formula A formula as in 'lme4', a list of formulas for several outcomes, the path of a model file, or a list
#'   of that file's keys. An outcome with keys of its own is a list, such as
#'   `list(formula = y ~ t + (1 | id), family = "hurdle_poisson", zero = ~ arm)`.
#'   An event is `Surv(time, event) ~ terms` in that list, with the element's name as its own.
#' @param data A data frame, or the path of a data file. It overrides a model file's `data`.
#' @param family A family object such as `poisson()` or `binomial("probit")`, a name such as `"negative_binomial"`,
#'   or a list with one for each formula. The default is Gaussian.
#' @param ... Options, such as `seed`, `chains`, `draws`, `threads`, `out` and `progress`, and keys of the model
#'   file, such as `priors`, `residual`, `zero` and `units`. See [longwise-package] for their form.
#' @return `longwise()` returns a fit, which [saveRDS()] saves whole, with the columns of `data` that it uses. Its
#'   elements are `summary`, `converged`, `verdict`, `notices`, `priors` and `versions`. `$` also reaches every
#'   method of the Python class `Fit`, as in `fit$quantity(compare = "arm")`. The other functions return a
#'   [result][longwise_result].
#' @seealso [summary.longwise_fit()], [quantity()], [checks()], [predict.longwise_fit()], [plot.longwise_fit()]
#' @examples
#' \dontrun{
#' fit <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy, seed = 1)
#' longwise(cbind(incidence, size - incidence) ~ period + (1 | herd), lme4::cbpp, binomial())
#' }
#' @export
longwise <- function(formula, data = NULL, family = NULL, ...) {
  call_with_model("longwise:fit", formula, data, family, list(...))
}

#' @rdname longwise
#' @export
check_model <- function(formula, data = NULL, family = NULL, ...) {
  call_with_model("longwise:check", formula, data, family, list(...))
}

#' @rdname longwise
#' @export
prior_checks <- function(formula, data = NULL, family = NULL, ...) {
  call_with_model("longwise:prior_checks", formula, data, family, list(...))
}

#' Summarize a prior
#'
#' Summarizes the sds and correlations that a prior, or the priors of a model, imply.
#'
#' @param source The text of a prior, or a model as for [longwise()].
#' @inheritParams longwise
#' @param ... For a prior's text, `effects` and `on`. For a model, keys of the model file.
#' @return A [result][longwise_result], with the quantiles in `table`.
#' @examples
#' \dontrun{
#' summarize_prior("wishart(df=4, scale=[[0.01, 0], [0, 1]])")
#' }
#' @export
summarize_prior <- function(source, data = NULL, family = NULL, ...) {
  if (is.character(source) && !any(grepl("~", source)) && is.null(family)) {
    return(call_function("longwise:prior", list(source, data, ...)))
  }
  call_with_model("longwise.rbridge.accessors:summarize_model_priors", source, data, family, list(...))
}

#' Compare fits by cross-validation
#'
#' Scores fits of the same data by leaving out one subject at a time.
#'
#' @param ... Fits, which are labelled by their argument names or else their expressions; and options such as
#'   `subject`, `folds`, `draws`, `seed` and `workers`.
#' @return A [result][longwise_result], with the data frames `table` and `subjects`.
#' @examples
#' \dontrun{
#' intercepts <- longwise(Reaction ~ Days + (1 | Subject), lme4::sleepstudy)
#' slopes <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy)
#' compare_fits(intercepts, slopes)
#' }
#' @export
compare_fits <- function(...) {
  arguments <- list(...)
  labels <- names(arguments) %||% character(length(arguments))
  is_fit <- !nzchar(labels) | vapply(arguments, inherits, NA, "longwise_fit")
  expressions <- as.list(substitute(list(...)))[-1]
  for (index in which(!nzchar(labels))) {
    is_written <- is.language(expressions[[index]]) || is.character(expressions[[index]]) # not under do.call()
    labels[index] <- if (is_written) format_expression(expressions[[index]]) else paste("model", index)
  }
  call_function("longwise:compare", c(list(stats::setNames(arguments, labels)[is_fit]), arguments[!is_fit]))
}

#' Simulate data
#'
#' `simulate_data()` draws every outcome of a model at given parameter values. `simulate_trial()` simulates the
#' example trial, which resembles that of Zhu and Weiss (2013). `simulate_example_data()` returns the data frame of
#' a small trial, with the columns `patient`, `arm`, `week` and `score`.
#'
#' @inheritParams longwise
#' @param model A formula, or any other model that [longwise()] takes.
#' @param rows A data frame of ids, times and covariates.
#' @param values The parameters: a named vector or list, or a data frame such as a fit's summary.
#' @param ... For `simulate_data()`, `seed`, `units`, `listed` and `like`. For `simulate_trial()`, `subjects`,
#'   `visits`, `listed` and `seed`.
#' @return A [result][longwise_result], with the data frames `data` and `truth`, and the lists `units` and `effects`.
#' @examples
#' \dontrun{
#' rows <- expand.grid(day = c(0, 7, 14), id = 1:50)
#' values <- c(Intercept = 250, day = 6, "sd id Intercept" = 15, "sd residual" = 5)
#' simulate_data(weight ~ day + (1 | id), rows, values, seed = 1)$data
#' }
#' @export
simulate_data <- function(model, rows, values, family = NULL, ...) {
  call_with_model("longwise:simulate", model, rows, family, list(values = values, ...), data_key = "rows")
}

#' @rdname simulate_data
#' @export
simulate_trial <- function(...) {
  call_function("longwise.examples.trial:simulate_trial", list(...))$simulation
}

#' @rdname simulate_data
#' @export
simulate_example_data <- function() {
  call_function("longwise:simulate_example_data", list())
}

#' Run a simulation study
#'
#' `estimate_power()` estimates the probability of success for each trial size. `calibrate_model()` runs
#' simulation-based calibration.
#'
#' @param model A model as for [longwise()], or an earlier fit, which supplies parameter values and subjects.
#' @inheritParams longwise
#' @param ... Keys of a plan, such as `contrast`, `subjects`, `values`, `rows` and `replicates`, or its path as `plan`;
#'   and options such as `seed`, `workers` and `out`.
#' @return A [result][longwise_result], with the data frames `summary` and `replicates`. `plot()` draws it.
#' @examples
#' \dontrun{
#' pilot <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy)
#' estimate_power(pilot, contrast = "Days", subjects = c(4, 8), replicates = 100)
#' }
#' @export
estimate_power <- function(model, family = NULL, ...) {
  call_with_model("longwise:power", model, NULL, family, list(...))
}

#' @rdname estimate_power
#' @export
calibrate_model <- function(model, family = NULL, ...) {
  call_with_model("longwise:calibrate", model, NULL, family, list(...))
}

#' Write a report, or exchange fits with Python
#'
#' `report()` returns the report's tables and text. `save_report()` writes the report without the data.
#' `save_fit()` and `load_fit()` write and read the output directory of the Python library and the command.
#'
#' @param fit A fit from [longwise()].
#' @param directory The output directory.
#' @param ... Options such as `subjects`, `format = "docx"`, `figures` and `overwrite`.
#' @return `report()` returns a [result][longwise_result], with `tables`, `methods` and `figure(name)`.
#'   `load_fit()` returns a fit.
#' @examples
#' \dontrun{
#' fit <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy)
#' save_report(fit, file.path(tempdir(), "report"), format = "docx")
#' }
#' @export
report <- function(fit, ...) call_method(fit, "report", list(...))

#' @rdname report
#' @export
save_report <- function(fit, directory, ...) call_method(fit, "save_report", list(path.expand(directory), ...))

#' @rdname report
#' @export
save_fit <- function(fit, directory, ...) call_method(fit, "save", list(path.expand(directory), ...))

#' @rdname report
#' @export
load_fit <- function(directory) call_function("longwise:load", list(path.expand(directory)))
