#' @importFrom nlme fixef
#' @export
nlme::fixef

#' @importFrom nlme ranef
#' @export
nlme::ranef

#' @importFrom nlme VarCorr
#' @export
nlme::VarCorr

#' @importFrom generics tidy
#' @export
generics::tidy

#' @importFrom posterior as_draws_df
#' @export
posterior::as_draws_df

#' Summarize a fit
#'
#' `summary()` has a row for each parameter. `fixef()` has its coefficients, and `VarCorr()` its sds and
#' correlations. `ranef()` has a row for each group, level and effect. `tidy()` has the column names of 'broom'.
#'
#' @param object,x A fit from [longwise()].
#' @param level,conf.level The probability of the equal-tailed intervals.
#' @param group The name of one group. The default is all of them.
#' @param effects Any of `"fixed"` for the coefficients and `"ran_pars"` for every other parameter.
#' @param conf.int Whether to include the intervals.
#' @param sigma Not used. The generic has it.
#' @param ... Not used.
#' @return A data frame. In `tidy()`, `estimate` is the posterior mean and `std.error` is the posterior sd. In
#'   `ranef()`, `estimate` is the posterior median, beside `mean` and `sd`.
#' @examples
#' \dontrun{
#' fit <- longwise(Reaction ~ Days + (Days | Subject), lme4::sleepstudy)
#' fixef(fit)["Days", ]
#' }
#' @export
summary.longwise_fit <- function(object, level = 0.95, ...) {
  chkDots(...)
  if (identical(level, 0.95)) {
    return(object$summary)
  }
  call_function("longwise.rbridge.accessors:summarize_parameters", list(object, level))
}

select_parameters <- function(summary, kinds) {
  rows <- summary[summary$kind %in% kinds, ]
  rownames(rows) <- NULL
  rows
}

#' @rdname summary.longwise_fit
#' @export
fixef.longwise_fit <- function(object, level = 0.95, ...) {
  rows <- select_parameters(summary(object, level, ...), "coefficient")
  labels <- list(rows$group, if (length(unique(rows$outcome)) > 1) rows$outcome else "", rows$term)
  rownames(rows) <- Reduce(function(left, right) trimws(paste(left, right)), labels)
  rows[setdiff(names(rows), c("kind", "outcome2", "term2"))]
}

#' @rdname summary.longwise_fit
#' @export
ranef.longwise_fit <- function(object, group = NULL, ...) {
  chkDots(...)
  call_function("longwise.rbridge.accessors:stack_effects", list(object, group))
}

#' @rdname summary.longwise_fit
#' @export
VarCorr.longwise_fit <- function(x, sigma = 1, level = 0.95, ...) {
  select_parameters(summary(x, level, ...), c("sd", "correlation"))
}

#' @rdname summary.longwise_fit
#' @export
tidy.longwise_fit <- function(x, effects = c("fixed", "ran_pars"), conf.int = TRUE, conf.level = 0.95, ...) {
  if (!all(effects %in% c("fixed", "ran_pars"))) {
    signal_error("ModelError", "effects must be \"fixed\", \"ran_pars\" or both. For each level's effects, use ranef().")
  }
  rows <- summary(x, conf.level, ...)
  rows <- data.frame(
    effect = ifelse(rows$kind == "coefficient", "fixed", "ran_pars"),
    rows[c("kind", "group", "outcome", "term", "outcome2", "term2")],
    estimate = rows$mean, std.error = rows$sd, conf.low = rows$lower, conf.high = rows$upper
  )
  rows <- rows[rows$effect %in% effects, conf.int | !startsWith(names(rows), "conf.")]
  rownames(rows) <- NULL
  rows
}

#' Get the posterior draws
#'
#' @param x A fit from [longwise()].
#' @param variable Labels of parameters, such as `"arm[drug]"` or `"sd residual"`. The default is all of them.
#' @param ... Not used.
#' @return A `draws_df` of the package 'posterior', whose other formats and summaries also accept a fit.
#' @examples
#' \dontrun{
#' mean(as_draws_df(fit, "Days")$Days > 10)
#' }
#' @export
as_draws_df.longwise_fit <- function(x, variable = NULL, ...) {
  chkDots(...)
  draws <- call_method(x, "draws", list(variable))
  names(draws)[1:2] <- c(".chain", ".iteration")
  as_draws_df(draws)
}

#' @exportS3Method posterior::as_draws
as_draws.longwise_fit <- as_draws_df.longwise_fit

#' Predict outcomes
#'
#' @param object A fit from [longwise()].
#' @param newdata A data frame of new rows. The default is the fitted rows.
#' @param ... `kind = "draw"` predicts the outcome itself instead of its mean. `subjects` is `"known"`, `"new"` or
#'   `"typical"`. `summary = FALSE` returns every draw. Also `draws`, `seed` and `units`.
#' @return A data frame with a row for each outcome and row. Its attribute `notices` lists the assumptions made.
#' @examples
#' \dontrun{
#' predict(fit, data.frame(Subject = 308, Days = 10), kind = "draw")
#' }
#' @importFrom stats predict
#' @export
predict.longwise_fit <- function(object, newdata = NULL, ...) {
  call_method(object, "predict", c(if (!is.null(newdata)) list(newdata), list(...)))
}

#' Plot a fit
#'
#' Draws posterior medians and intervals on the current graphics device, as an image.
#'
#' @param x A fit from [longwise()].
#' @param kind `"profile"` for the means over time, `"effects"` for the means along one covariate, or `"forest"`.
#' @param along The covariate to vary, which is `x` in Python. For a profile, the default is the time.
#' @param ... `by`, `observed`, and the keywords of [quantity()].
#' @return The figure, invisibly, for [save_figure()].
#' @examples
#' \dontrun{
#' plot(fit, "effects", "Days")
#' }
#' @export
plot.longwise_fit <- function(x, kind = "profile", along = NULL, ...) {
  call_method(x, "plot", list(kind, along, ...))
}

#' @export
print.longwise_fit <- function(x, ...) {
  writeLines(call_function("builtins:repr", list(x)))
  invisible(x)
}
