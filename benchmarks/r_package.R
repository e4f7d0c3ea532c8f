# Prints the CPU seconds of fits from R and from Python as JSON. The arguments are the seed, the number of
# repetitions and the number of subjects in the trial.
arguments <- stats::setNames(as.list(as.integer(commandArgs(TRUE))), c("seed", "repetitions", "subjects"))

measure_cpu_seconds <- function(expression) {
  sum(summary(system.time(expression))[c("user", "system")])
}

timings <- list(
  library = measure_cpu_seconds(library(longwise)),
  python = measure_cpu_seconds(longwise:::start_python())
)
python_library <- reticulate::import("longwise", convert = FALSE)

measure_model <- function(formula, data, family) {
  path <- tempfile(fileext = ".csv")
  utils::write.csv(data, path, row.names = FALSE)
  frame <- reticulate::import("pandas", convert = FALSE)$read_csv(path)
  options <- list(family = family, seed = arguments$seed, threads = 1L, progress = FALSE)
  seconds <- replicate(arguments$repetitions + 1, c(
    measure_cpu_seconds(do.call(python_library$fit, c(list(deparse1(formula), frame), options))),
    measure_cpu_seconds(do.call(longwise, c(list(formula, data), options)))
  ))
  list(python = I(seconds[1, -1]), r = I(seconds[2, -1]))
}

visits <- simulate_trial(subjects = arguments$subjects, seed = arguments$seed)$data
visits$partners_pos[seq(1, nrow(visits), by = 20)] <- NA
timings$models <- list(
  "sleepstudy" = measure_model(Reaction ~ Days + (Days | Subject), lme4::sleepstudy, "gaussian"),
  "the trial's partner counts, with NA" = measure_model(partners_pos ~ visit * arm + (1 | subject), visits, "poisson")
)
cat(jsonlite::toJSON(timings, auto_unbox = TRUE))
