# The joint model of events.py in rstanarm's stan_jm, with its default priors, and as many warm-up iterations as draws.
script_directory <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
source(file.path(script_directory, "exchange.R"))
suppressMessages({library(rstanarm); library(survival)})

data$log_bilirubin <- log(data$bilirubin)
data$treated <- as.integer(data$drug != "placebo")
data$dead <- as.integer(data$status == "dead")
start_times <- c(get_cpu_seconds(), proc.time()[[3]])
fit <- stan_jm(
  formulaLong = log_bilirubin ~ year + (1 + year | id), dataLong = data,
  formulaEvent = Surv(years, dead) ~ treated + age60, dataEvent = data[!duplicated(data$id), ],
  time_var = "year", assoc = "etavalue", basehaz = "weibull",
  chains = 1, iter = 2 * draws, seed = seed, refresh = 0)
# Stan reports wall times, which a busy machine inflates.
cpu_fraction <- (get_cpu_seconds() - start_times[1]) / (proc.time()[[3]] - start_times[2])

values <- as.matrix(fit)
covariance <- values[, grep("^Sigma", colnames(values))]  # the lower triangle, by column
names <- c("Long1|(Intercept)", "Long1|year", "Event|(Intercept)", "Event|treated", "Event|age60",
           "Assoc|Long1|etavalue", "Event|weibull-shape", "Long1|sigma")
seconds <- cpu_fraction * rstan::get_elapsed_time(fit$stanfit)
write_results(
  cbind(values[, names], sqrt(covariance[, c(1, 3)]), covariance[, 2] / sqrt(covariance[, 1] * covariance[, 3])),
  seconds[1, "warmup"], seconds[1, "sample"])
