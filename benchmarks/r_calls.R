# Reads one call from each line of the standard input, as JSON, and prints its CPU seconds.
library(longwise)

# The R functions whose names differ from Python's.
R_FUNCTION_NAMES <- c(
  calibrate = "calibrate_model", check = "check_model", compare = "compare_fits", draws = "as_draws_df",
  effects = "ranef", fit = "longwise", load = "load_fit", power = "estimate_power", save = "save_fit"
)
grDevices::pdf(NULL)

measure_call <- function(request) {
  name <- request[["function"]]
  if (name %in% names(R_FUNCTION_NAMES)) name <- R_FUNCTION_NAMES[[name]]
  if (name %in% c("estimate_power", "calibrate_model")) names(request$arguments) <- c("model", "plan")
  arguments <- c(request$arguments, request$keywords)
  if (!is.null(request$fit_directory)) arguments <- c(list(load_fit(request$fit_directory)), arguments)
  if (name == "longwise") {
    data_path <- file.path(dirname(arguments[[1]]), "data.csv")
    if (file.exists(data_path)) arguments$data <- utils::read.csv(data_path)
  }
  sum(summary(system.time(suppressWarnings(do.call(name, arguments))))[c("user", "system")])
}

input <- file("stdin", "r")
while (length(line <- readLines(input, 1))) {
  cat(measure_call(jsonlite::parse_json(line)), "\n")
  flush(stdout())
}
