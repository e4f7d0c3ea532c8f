# Translates R's formulas into text, which Python parses and validates.

FORMULA_NAMESPACES <- c("base", "stats", "splines", "lme4", "mgcv", "survival")
TERM_OPERATORS <- c("~", "+", "-", "*", "/", ":", "^", "(", "|", "||")

is_call_to <- function(x, ...) {
  is.call(x) && is.name(x[[1]]) && as.character(x[[1]]) %in% c(...)
}

format_expression <- function(x) {
  convert_to_utf8(paste(trimws(deparse(x, 500L, backtick = TRUE, control = NULL)), collapse = " "))
}

# Returns the text of a formula, or of the right side of a one-sided one.
format_formula <- function(formula) {
  formula <- rewrite_expression(formula, NULL, environment(formula))
  format_expression(if (is_call_to(formula, "~") && length(formula) == 2) formula[[2]] else formula)
}

make_literal <- function(value) {
  if (is.factor(value) || inherits(value, "Date")) value <- as.character(value)
  value <- as.vector(value)
  if (length(value) != 1) {
    return(as.call(c(quote(c), as.list(value))))
  }
  if (is.numeric(value) && isTRUE(value < 0)) call("(", value) else value
}

# Removes prefixes such as `splines::`, and replaces constants that are defined in `environment` by their values.
# `columns` has the names that are not constants. If it is NULL, any name may be a column, as is any term.
rewrite_expression <- function(x, columns, environment, is_term = TRUE) {
  is_constant <- function(x) !length(all.vars(x)) || !is.null(columns) && !any(all.vars(x) %in% columns)
  if (is.name(x)) {
    value <- if (!is_term && nzchar(x) && is_constant(x) && x != "pi") get0(as.character(x), environment)
    return(if (is.atomic(value) && length(value) == 1) make_literal(value) else x)
  }
  if (!is.call(x) || is_call_to(x, "{")) {
    return(x)
  }
  parts <- as.list(x)
  if (is_call_to(parts[[1]], "::") && as.character(parts[[1]][[2]]) %in% FORMULA_NAMESPACES) parts[[1]] <- parts[[1]][[3]]
  if (identical(parts[[1]], quote(as.factor))) parts[[1]] <- quote(factor)
  for (index in seq_along(parts)[-1]) {
    is_vector <- identical(names(parts)[index], "knots") || is_call_to(x, "%in%") && index == 3
    parts[index] <- list(if (is_vector && is_constant(parts[[index]])) {
      as.call(c(quote(c), lapply(eval(parts[[index]], environment %||% baseenv()), make_literal)))
    } else {
      rewrite_expression(parts[[index]], columns, environment, is_term && is_call_to(x, TERM_OPERATORS))
    })
  }
  as.call(parts)
}
