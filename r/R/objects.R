#' Results with several tables
#'
#' Checks, comparisons, simulations, studies and reports are lists with the attributes of the Python object as their
#' elements. Each table is a plain data frame, and `as.data.frame()` returns the main one. `plot()` draws a study,
#' a shrinkage or risks, and a report's figure by its name.
#'
#' @param x A result.
#' @param row.names,optional Not used. The generic has them.
#' @param ... For a report's plot, one of its `figure_names`.
#' @return A data frame, or invisibly a figure for [save_figure()].
#' @name longwise_result
#' @export
as.data.frame.longwise_result <- function(x, row.names = NULL, optional = FALSE, ...) {
  Find(is.data.frame, c(unclass(x)[c("table", "risks")], unclass(x))) %||%
    signal_error("ModelError", "This result has no main table. Its elements are ", toString(names(x)), ".")
}

#' @rdname longwise_result
#' @export
plot.longwise_result <- function(x, ...) {
  call_method(x, if (inherits(x, c("longwise_report", "longwise_study_result"))) "figure" else "plot", list(...))
}

#' @export
print.longwise_result <- function(x, ...) {
  writeLines(attr(x, "state")$text)
  invisible(x)
}

# An element that is stored in R needs no Python. Any other name is a member of the Python object.
#' @export
`$.longwise_fit` <- function(x, name) {
  if (name %in% names(x)) {
    return(x[[name]])
  }
  handle <- get_handle(x)
  member <- read_reply(get_bridge()$get_attribute(handle, name))
  if (member$type == "method") function(...) call_method(x, name, list(...)) else decode_value(member)
}

#' @export
`$.longwise_result` <- `$.longwise_fit`

#' Save a figure
#'
#' @param figure The value of [plot.longwise_fit()] or of another plotting function. Printing it draws it again.
#' @param path The file to write. Its extension, `.pdf`, `.svg` or `.png`, selects the format.
#' @param dpi The resolution of a PNG file, in dots per inch.
#' @return `path`, invisibly.
#' @examples
#' \dontrun{
#' save_figure(plot(fit), file.path(tempdir(), "profile.pdf"))
#' }
#' @export
save_figure <- function(figure, path, dpi = 300) {
  writeBin(render_figure(figure, tolower(tools::file_ext(path)), dpi), path)
  invisible(path)
}

render_figure <- function(figure, file_format, dpi) {
  call_function("longwise.rbridge.accessors:render_figure", list(figure, file_format, dpi))
}

#' @export
print.longwise_figure <- function(x, ...) {
  image <- png::readPNG(render_figure(x, "png", 200), native = TRUE)
  grid::grid.newpage()
  grid::grid.raster(image)
  invisible(x)
}
