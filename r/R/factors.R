# States R's convention for a binary factor as the model's key `recode`.

# Python reads these labels as 1 and 0, in whichever order a factor lists them.
SUCCESS_FAILURE_LABELS <- list(c("yes", "no"), c("y", "n"), c("true", "false"), c("t", "f"), c("1", "0"))

# As in glm(), the first level of a binary outcome is the failure.
get_binary_recode <- function(column, name) {
  levels <- levels(droplevels(column))
  if (any(vapply(SUCCESS_FAILURE_LABELS, identical, NA, tolower(trimws(levels))))) {
    signal_error(
      "DataError", name, ": its first level is '", levels[1], "', so glm() would model the probability of '", levels[2],
      "'. To model that of '", levels[1], "', use relevel(", name, ", \"", levels[2], "\"). Or give each level its 0 or 1 in `recode`."
    )
  }
  stats::setNames(list(0, 1), levels)
}

get_binary_recodes <- function(outcomes, factors) {
  names <- unlist(lapply(outcomes, function(outcome) {
    left_side <- outcome[["formula"]][[2]]
    is_binary <- any(describe_family(outcome[["family"]])[[1]] %in% c("binomial", "bernoulli"))
    if (is_binary && is.name(left_side) && is.null(outcome[["trials"]])) as.character(left_side)
  }))
  factors <- Filter(function(column) nlevels(droplevels(column)) == 2, factors[intersect(names, names(factors))])
  Map(get_binary_recode, factors, names(factors))
}

# Returns `keys` with an entry in `recode` for each binary factor of `data` that the user has not configured.
add_factor_keys <- function(keys, model, outcomes, data) {
  outcomes <- Filter(function(outcome) is.call(outcome[["formula"]]), outcomes)
  get_key <- function(name) as.list(keys[[name]] %||% model[[name]])
  column_keys <- c("reference", "levels", "recode", "types", "missing_in")
  configured <- unlist(lapply(column_keys, function(name) names(get_key(name))))
  factors <- Filter(is.factor, as.list(data)[setdiff(names(data), configured)])
  recodes <- get_binary_recodes(outcomes, factors)
  if (length(recodes)) keys[["recode"]] <- c(get_key("recode"), recodes)
  keys
}
