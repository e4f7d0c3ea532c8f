# Encodes R values as the tagged lists that longwise/rbridge/arguments.py decodes.

# The entries of these keys are values, so names such as those of quantile() are dropped.
VALUE_TABLE_KEYS <- c("at", "vary", "profile", "reference", "levels", "values", "null_values")

encode_value <- function(x, key = "") {
  if (inherits(x, c("longwise_fit", "longwise_figure"))) {
    return(list(type = "handle", value = get_handle(x)))
  }
  if (is.data.frame(x)) {
    return(list(type = "frame", names = as.list(convert_to_utf8(names(x))), value = unname(lapply(x, encode_column))))
  }
  if (key == "family") x <- describe_family(x)
  if (is.language(x)) x <- format_formula(x)
  if (is.factor(x) || inherits(x, c("Date", "POSIXt"))) x <- stats::setNames(as.character(x), names(x))
  if (!is.null(x) && !is.atomic(x) && !is.list(x) || inherits(x, "difftime")) {
    signal_error("ModelError", key, if (nzchar(key)) ": ", "an argument cannot have the class ", class(x)[1], ".")
  }
  if (is.matrix(x)) {
    encode_sequence(lapply(seq_len(nrow(x)), function(row) as.list(unname(x[row, ]))))
  } else if (!is.null(names(x)) || identical(x, list())) {
    encode_mapping(if (key %in% VALUE_TABLE_KEYS) lapply(x, unname) else as.list(x), key)
  } else if (is.null(x) || is.atomic(x) && length(x) == 1 && !inherits(x, "AsIs")) {
    list(type = "scalar", value = if (!anyNA(x)) if (is.character(x)) convert_to_utf8(x) else as.vector(x))
  } else {
    encode_sequence(as.list(unclass(x)))
  }
}

encode_sequence <- function(items) {
  list(type = "list", value = unname(lapply(items, encode_value)))
}

encode_mapping <- function(items, key = "arguments") {
  keys <- convert_to_utf8(names(items))
  if (!all(nzchar(keys)) || anyDuplicated(keys)) {
    signal_error("ModelError", key, ": each element needs a name of its own, but the names are ", deparse1(keys), ".")
  }
  list(type = "mapping", names = as.list(keys), value = unname(Map(encode_value, items, keys)))
}

describe_family <- function(family) {
  if (is.function(family)) family <- family()
  if (!is.list(family) || is.null(family[["link"]])) {
    return(family)
  }
  if (!identical(family[["threshold"]] %||% "flexible", "flexible")) {
    signal_error("ModelError", "family: threshold = \"", family[["threshold"]], "\" is not available.")
  }
  list(name = family[["family"]], link = family[["link"]])
}

# A byte that is invalid in the string's encoding is shown as in R's console, such as <e9>.
convert_to_utf8 <- function(text) {
  text <- as.character(text)
  if (!l10n_info()$`Latin-1` && length(text)) {
    is_unmarked_utf8 <- Encoding(text) == "unknown" & validUTF8(text) # as when read in the C locale
    if (any(is_unmarked_utf8)) Encoding(text)[is_unmarked_utf8] <- "UTF-8"
  }
  iconv(enc2utf8(text), "UTF-8", "UTF-8", sub = "byte")
}

# Every column is sent as one array of doubles, in which each kind of NA is NaN.
make_column <- function(type, values, ...) {
  values <- as.double(values)
  values[is.na(values)] <- NaN
  list(type = type, values = array(values), ...)
}

encode_column <- function(x) {
  if (inherits(x, "POSIXlt")) x <- as.POSIXct(x)
  if (!is.atomic(x) || is.complex(x) || is.raw(x) || length(x) != NROW(x)) {
    reason <- paste0("it has the class ", class(x)[1], ", but each cell must hold one number, text or date.")
    make_column("double", rep(NA, NROW(x)), reason = reason)
  } else if (inherits(x, "haven_labelled")) {
    encode_labelled_column(x)
  } else if (is.factor(x)) {
    levels <- convert_to_utf8(replace(levels(x), is.na(levels(x)), "<NA>")) # addNA() makes NA a level
    codes <- match(levels, unique(levels))[unclass(x)]
    make_column("factor", codes, levels = as.list(unique(levels)), is_ordered = is.ordered(x))
  } else if (inherits(x, "integer64")) {
    loadNamespace("bit64")
    encode_text_column(as.character(x)) # a double would round a long id
  } else if (is.character(x)) {
    distinct <- unique(as.vector(x[!is.na(x)]))
    numbers <- suppressWarnings(as.numeric(convert_to_utf8(distinct)))
    # Text is categorical in R, whereas Python would read a column of numerals as numbers.
    is_numeral <- length(distinct) && all(!is.na(numbers) | trimws(distinct) %in% c("", ".", "NA"))
    if (is_numeral) encode_column(factor(x, distinct[order(numbers)])) else encode_text_column(x)
  } else if (inherits(x, "Date")) {
    make_column("time", floor(unclass(x)) * 86400, zone = "")
  } else if (inherits(x, "POSIXct")) {
    make_column("time", unclass(x), zone = get_time_zone(x))
  } else if (inherits(x, "difftime")) {
    make_column("duration", as.double(as.difftime(as.double(unclass(x)), units = attr(x, "units")), units = "secs"))
  } else {
    make_column(typeof(x), unclass(x))
  }
}

encode_text_column <- function(x) {
  distinct <- unique(as.vector(x[!is.na(x)]))
  make_column("text", match(x, distinct), levels = as.list(convert_to_utf8(distinct)))
}

# As in an SPSS or Stata file, value labels become levels, and declared missing codes become NA.
encode_labelled_column <- function(x) {
  is_declared_missing <- function(codes) {
    range <- attr(x, "na_range")
    is.na(codes) | codes %in% attr(x, "na_values") | (if (is.null(range)) FALSE else codes >= range[1] & codes <= range[2])
  }
  values <- as.vector(unclass(x))
  values[is_declared_missing(values)] <- NA
  labels <- attr(x, "labels", exact = TRUE)
  labels <- labels[!is_declared_missing(labels)]
  is_text <- is.character(values)
  c(
    if (is_text) encode_text_column(values) else make_column("double", values),
    list(
      codes = as.list(if (is_text) convert_to_utf8(labels) else as.double(labels)),
      labels = as.list(convert_to_utf8(names(labels)))
    )
  )
}

# Returns the name of the zone in which R displays `times`, or "UTC" if that is no name of the IANA database.
get_time_zone <- function(times) {
  zone <- attr(times, "tzone")[1] %||% ""
  if (!nzchar(zone)) zone <- suppressWarnings(Sys.timezone())
  if (zone %in% OlsonNames()) zone else "UTC"
}
