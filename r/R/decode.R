# Turns the tagged lists of longwise/rbridge/results.py into R values.

decode_value <- function(encoded) {
  switch(encoded$type,
    plain = encoded$value,
    strings = as.character(encoded$value),
    list = lapply(encoded$value, decode_value),
    mapping = stats::setNames(lapply(encoded$value, decode_value), as.character(encoded$names)),
    frame = decode_frame(encoded),
    fit = make_object(decode_value(encoded$members), "longwise_fit", encoded),
    result = make_object(decode_value(encoded$members), c(paste0("longwise_", encoded$class), "longwise_result"), encoded),
    figure = make_object(list(), "longwise_figure", encoded)
  )
}

make_object <- function(members, classes, encoded) {
  # The state's parent is this namespace, so readRDS loads the package and registers the object's methods.
  state <- list2env(list(handle = encoded$handle, text = encoded$text), parent = topenv())
  if (encoded$type == "fit") defer_archive(state)
  structure(members, class = classes, state = state)
}

decode_frame <- function(encoded) {
  frame <- list2DF(stats::setNames(lapply(encoded$value, decode_column), as.character(encoded$names)), encoded$row_count)
  extra_attributes <- decode_value(encoded$attributes)
  for (name in names(extra_attributes)) attr(frame, name) <- extra_attributes[[name]]
  frame
}

decode_column <- function(column) {
  values <- as.vector(column$values)
  values[is.na(values)] <- NA
  levels <- as.character(column$levels)
  switch(column$type,
    double = values,
    integer = as.integer(values),
    logical = as.logical(values),
    text = levels[values],
    factor = factor(as.integer(values), seq_along(levels), levels, ordered = column$is_ordered),
    date = .Date(values / 86400),
    time = .POSIXct(values, column$zone),
    duration = .difftime(values, "secs")
  )
}
