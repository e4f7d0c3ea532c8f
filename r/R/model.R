# Builds a model file's keys from R's formulas and families.

# With these keys, the model has columns that the main data frame lacks.
COLUMN_SOURCE_KEYS <- c("units", "join", "wide", "columns", "redcap")

# Returns `model`, which is a path or a model file's keys; `totals`, the numbers of trials to add to the data; and
# `r_outcomes`, the outcomes before their translation.
build_model <- function(model, family, columns, data) {
  is_path <- is.character(model) && length(model) == 1 && grepl("^[^~]*$|\\.toml$", path.expand(model), ignore.case = TRUE)
  if (is_path || inherits(model, "longwise_fit")) {
    if (!is.null(family)) signal_error("ModelError", "family: a model file or a fit states its own families.")
    return(list(model = if (is_path) path.expand(model) else model))
  }
  if (!is.list(model) || !any(c("outcome", "event") %in% names(model))) model <- list(outcome = model)
  outcomes <- wrap_entries(model[["outcome"]])
  is_event <- vapply(outcomes, function(outcome) is_event_formula(outcome$formula), NA)
  events <- c(wrap_entries(model[["event"]]), outcomes[is_event])
  event_names <- names(events) %||% character(length(events))
  events <- unname(Map(translate_event, events, event_names, MoreArgs = list(columns = columns, data = data)))
  r_outcomes <- assign_families(unname(outcomes[!is_event]), family)
  outcomes <- lapply(r_outcomes, translate_outcome, columns)
  totals <- unlist(lapply(outcomes, attr, "total"))
  model[["outcome"]] <- if (length(outcomes)) outcomes
  model[["event"]] <- if (length(events)) events
  list(model = model, totals = totals, r_outcomes = r_outcomes)
}

# Returns a list of entries, each a list with a `formula`, from one or several formulas or entries.
wrap_entries <- function(entries) {
  if (is.language(entries) || "formula" %in% names(entries)) entries <- list(entries)
  lapply(entries, function(entry) if (is.list(entry)) entry else list(formula = entry))
}

assign_families <- function(outcomes, family) {
  is_single <- is.function(family) || is.list(family) && !is.null(family[["link"]])
  families <- if (is_single) list(family) else as.list(family)
  if (!length(families) %in% c(0, 1, length(outcomes)) || length(families) > 1 && !is.null(names(families))) {
    signal_error(
      "ModelError", "family: give one family, or an unnamed list of one for each of the ", length(outcomes), " outcomes."
    )
  }
  Map(outcomes, if (length(families)) rep_len(families, length(outcomes)) else list(NULL), f = function(outcome, family) {
    outcome[["family"]] <- outcome[["family"]] %||% family
    outcome
  })
}

# Translates `cbind(successes, failures)`. Trials that are not a column are recorded in the attribute "total".
translate_outcome <- function(outcome, columns) {
  formula <- outcome[["formula"]]
  if (!is.call(formula)) {
    return(outcome)
  }
  formula <- rewrite_expression(formula, columns, environment(formula))
  if (length(formula) == 3 && is_call_to(formula[[2]], "cbind")) {
    family <- describe_family(outcome[["family"]])
    is_binomial <- length(family) && grepl("^(beta_?|quasi)?binomial$", family[[1]])
    if (length(formula[[2]]) != 3 || !is_binomial || !is.null(outcome[["trials"]])) {
      signal_error(
        "ModelError", format_expression(formula[[2]]), ": cbind(successes, failures) needs a binomial family and no ",
        "`trials`. For several outcomes, give a list of formulas."
      )
    }
    successes <- formula[[2]][[2]]
    failures <- formula[[2]][[3]]
    is_difference <- is_call_to(failures, "-") && length(failures) == 3 && identical(failures[[3]], successes)
    total <- if (is_difference) failures[[2]] else call("+", successes, failures)
    formula[[2]] <- successes
    outcome[["trials"]] <- switch(mode(total), numeric = total, name = as.character(total), format_expression(total))
    if (is.call(total)) attr(outcome, "total") <- stats::setNames(list(total), outcome[["trials"]])
  }
  outcome[["formula"]] <- format_expression(formula)
  outcome
}

# Adds each of `totals`, which are expressions named by their text, to `data` if it has their columns.
add_totals <- function(data, totals) {
  for (name in names(totals)) {
    if (is.data.frame(data) && all(all.vars(totals[[name]]) %in% names(data))) {
      data[[name]] <- eval(totals[[name]], data, baseenv())
    }
  }
  data
}

# Calls the Python function `name`, whose parameters are `model`, the table `data_key`, and `keys`.
call_with_model <- function(name, model, data, family, keys, data_key = "data") {
  if (!is.null(data) && !is.data.frame(data) && !(is.character(data) && length(data) == 1)) {
    signal_error("DataError", data_key, " must be a data frame or a path, not an object of class ", class(data)[1], ".")
  }
  has_other_columns <- any(COLUMN_SOURCE_KEYS %in% c(names(keys), if (is.list(model)) names(model)))
  has_all_columns <- is.data.frame(data) && data_key == "data" && !has_other_columns
  translation <- build_model(model, family, if (has_all_columns) names(data), data)
  if (is.data.frame(data) && data_key == "data" && length(translation$r_outcomes)) {
    keys <- add_factor_keys(keys, translation$model, translation$r_outcomes, data)
  }
  if (is.character(data)) data <- path.expand(data)
  if (!is.null(data)) keys[[data_key]] <- add_totals(data, translation$totals)
  result <- call_function(name, c(list(model = translation$model), keys))
  if (inherits(result, "longwise_fit")) attr(result, "totals") <- translation$totals
  result
}
