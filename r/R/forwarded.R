# Functions that forward their arguments to the method of the same name of the Python class `Fit`.

forward_method <- function(name) {
  force(name)
  function(fit, ...) call_method(fit, name, list(...))
}

#' Estimate derived quantities
#'
#' Each function calls the method of the same name of the Python class `Fit`.
#'
#' * `quantity()`: means, slopes and contrasts, with `of`, `at`, `vary`, `compare`, `slope`, `level` and others.
#' * `covariance()`: the outcomes' covariances, with `correlation`, `component`, `at` and `lag`.
#' * `baseline()`: the subjects at baseline, with `columns` and `by`.
#' * `results()`: the report's derived tables, as a list of [results][longwise_result].
#' * `curves()`: each subject's mean at each visit, for `subjects`.
#' * `cross_lags()`, `impulse_responses()`, `networks()`: the results of `var1`.
#'
#' @param fit A fit from [longwise()].
#' @param ... The method's keywords; see [longwise-package]. With `summary = FALSE`, `quantity()` and `covariance()`
#'   return a row for each draw.
#' @return A data frame. `estimate` is the posterior median, and `lower` and `upper` are the interval's limits.
#' @examples
#' \dontrun{
#' fit <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy)
#' quantity(fit, vary = list(Days = c(0, 9)), compare = "Days", level = 0.9)
#' }
#' @export
quantity <- forward_method("quantity")

#' Estimate a treatment effect after dropout
#'
#' `estimand()` compares the arms at one visit by multiple imputation. `tipping_point_plot()` plots it against
#' `delta`. `imputed_data()` returns the imputed data sets, and `imputations()` those of a table of units.
#'
#' @inheritParams quantity
#' @param ... Keywords such as `compare`, `at`, `strategy`, `delta` and `events`, or the `count` of data sets.
#' @return A data frame, whose attribute `caption` describes an estimand's method; or a [figure][save_figure].
#' @examples
#' \dontrun{
#' estimand(fit, at = list(visit = 7), strategy = "jump_to_reference", delta = 0:3)
#' }
#' @export
estimand <- forward_method("estimand")

#' Check a fit
#'
#' `checks()` runs posterior predictive checks, and measures the sensitivity to the priors. `shrinkage()` compares
#' a Gaussian outcome's pooled, separate and hierarchical fits.
#'
#' @inheritParams quantity
#' @param ... For `checks()`, `prior`, `time`, `arm`, `replicates` and `seed`. For `shrinkage()`, `outcome` and `group`.
#' @return A [result][longwise_result], whose tables are data frames.
#' @examples
#' \dontrun{
#' checks(fit)$overall
#' }
#' @export
checks <- forward_method("checks")

#' @rdname quantity
#' @export
covariance <- forward_method("covariance")

#' @rdname quantity
#' @export
baseline <- forward_method("baseline")

#' @rdname quantity
#' @export
results <- forward_method("results")

#' @rdname quantity
#' @export
curves <- forward_method("curves")

#' @rdname quantity
#' @export
cross_lags <- forward_method("cross_lags")

#' @rdname quantity
#' @export
impulse_responses <- forward_method("impulse_responses")

#' @rdname quantity
#' @export
networks <- forward_method("networks")

#' @rdname estimand
#' @export
tipping_point_plot <- forward_method("tipping_point_plot")

#' @rdname estimand
#' @export
imputed_data <- forward_method("imputed_data")

#' @rdname estimand
#' @export
imputations <- forward_method("imputations")

#' @rdname checks
#' @export
shrinkage <- forward_method("shrinkage")

#' Estimate survival and risks
#'
#' These need a model with an event.
#'
#' * `hazard_ratios()`: the hazard ratios of the events in `of`.
#' * `survival()`: survival, cumulative incidence or restricted means by arm, with `measure`, `times` and `by`.
#' * `predict_risk()`: subjects' risks after a landmark, with `data`, `horizon`, `landmark` and `ids`.
#' * `validate_risk()`: the AUC, Brier score and calibration of those risks, with `landmark` and `horizon`.
#'
#' @inheritParams quantity
#' @param ... The keywords of the Python method of the same name; see [longwise-package].
#' @return A data frame, or for risks a [result][longwise_result], which `plot()` draws.
#' @examples
#' \dontrun{
#' model <- list(log(bili) ~ day + (1 + day | id), death = Surv(futime, status == 2) ~ trt + value(log(bili)))
#' fit <- longwise(model, survival::pbcseq, time = "day")
#' hazard_ratios(fit)
#' }
#' @export
hazard_ratios <- forward_method("hazard_ratios")

#' @rdname hazard_ratios
#' @export
survival <- forward_method("survival")

#' @rdname hazard_ratios
#' @export
predict_risk <- forward_method("predict_risk")

#' @rdname hazard_ratios
#' @export
validate_risk <- forward_method("validate_risk")
