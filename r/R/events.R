# Translates `Surv(time, event) ~ terms` and `Surv(entry, time, event) ~ terms` into the keys of an event.

is_event_formula <- function(formula) {
  is.call(formula) && length(formula) == 3 && is_call_to(rewrite_expression(formula[[2]], NULL, NULL), "Surv")
}

# Returns the arguments of `call` under the keys `entry`, `time` and `indicator`.
match_surv_arguments <- function(call) {
  arguments <- tryCatch(as.list(match.call(function(time, time2, event) NULL, call))[-1], error = function(error) NULL)
  times <- arguments[-length(arguments)]
  if (length(arguments) < 2 || !all(vapply(times, is.name, NA)) || !length(all.vars(arguments[[length(arguments)]]))) {
    signal_error(
      "ModelError", format_expression(call),
      ": write Surv(time, event) or Surv(entry, time, event), where the times are columns."
    )
  }
  stats::setNames(arguments, utils::tail(c("entry", "time", "indicator"), length(arguments)))
}

# The event's name is its own key, or else `name`, or else the first column of its indicator.
translate_event <- function(event, name, columns, data) {
  if (nzchar(name)) event[["name"]] <- event[["name"]] %||% name
  if (!is_event_formula(event[["formula"]])) {
    return(event)
  }
  formula <- rewrite_expression(event[["formula"]], columns, environment(event[["formula"]]))
  arguments <- match_surv_arguments(formula[[2]])
  indicator <- arguments$indicator
  status <- if (is.name(indicator) && is.data.frame(data)) data[[as.character(indicator)]]
  if (is.numeric(status) && setequal(unclass(status)[!is.na(status)], 1:2)) {
    indicator <- call("==", indicator, 2) # Surv() reads 1 as censored here
  }
  times <- lapply(arguments[names(arguments) != "indicator"], as.character)
  event[["name"]] <- event[["name"]] %||% all.vars(indicator)[1]
  event[c(names(times), "indicator", "formula")] <- c(times, format_expression(indicator), format_expression(formula[[3]]))
  event
}
