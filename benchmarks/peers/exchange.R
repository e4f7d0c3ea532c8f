# Shared by the R scripts: the arguments JOB DIRECTORY DRAWS SEED, the CPU clock, and the files for race.py.
arguments <- commandArgs(trailingOnly = TRUE)
case <- arguments[1]
directory <- arguments[2]
draws <- as.integer(arguments[3])
seed <- as.integer(arguments[4])
data <- read.csv(file.path(directory, "data.csv"))

get_cpu_seconds <- function() sum(proc.time()[-3])

# `values` has a column for each line of parameters.txt, in that order.
write_results <- function(values, warm_up, sampling) {
  colnames(values) <- readLines(file.path(directory, "parameters.txt"))
  write.csv(values, file.path(directory, "draws.csv"), row.names = FALSE)
  writeLines(sprintf('{"warm_up": %f, "sampling": %f}', warm_up, sampling), file.path(directory, "times.json"))
}
