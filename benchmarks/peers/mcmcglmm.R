# An everyday job in MCMCglmm.
# cd4-ddi and epil have the priors in jobs.py: MCMCglmm's (V, nu) is inverse_wishart(nu, scale = nu V).
# toenail differs. MCMCglmm insists on a residual, fixed here at variance 1, so the estimates are rescaled by the
# usual approximation; and the half-normal prior on the sd is a half-t with 1000 degrees of freedom.
script_directory <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
source(file.path(script_directory, "exchange.R"))
suppressMessages(library(MCMCglmm))
set.seed(seed)

WARMUP <- 1000
normal <- function(size, variance) list(mu = rep(0, size), V = diag(size) * variance)
vague <- list(V = 1, nu = 0.002)
scale_factor <- sqrt(1 + (16 * sqrt(3) / (15 * pi))^2)
data$id <- factor(data[[if (case == "toenail") "patientID" else "patient"]])
if (case == "cd4-ddi") data$root <- sqrt(data$cd4)

job <- switch(case,
  "cd4-ddi" = list(
    call = list(root ~ obstime * drug, random = ~ us(1 + obstime):id, family = "gaussian",
                prior = list(B = normal(4, 1e6), R = vague, G = list(G1 = list(V = diag(c(20, 0.05)) / 4, nu = 4)))),
    reported = function(b, v) cbind(b, sqrt(v[, c(5, 1, 4)]), v[, 2] / sqrt(v[, 1] * v[, 4]))),
  "epil" = list(
    call = list(y ~ log_base4 * trt + log_age + v4, random = ~ id, family = "poisson",
                prior = list(B = normal(6, 1e4), R = vague, G = list(G1 = vague))),
    reported = function(b, v) cbind(b[, c(1, 2, 3, 6, 4, 5)], sqrt(v))),
  "toenail" = list(
    call = list(y ~ treatment * time, random = ~ id, family = "categorical", slice = TRUE,
                prior = list(B = normal(4, 100 * scale_factor^2), R = list(V = 1, fix = 1),
                             G = list(G1 = list(V = 1, nu = 1000, alpha.mu = 0, alpha.V = 100 * scale_factor^2)))),
    reported = function(b, v) cbind(b, sqrt(v[, 1])) / scale_factor))

start_time <- get_cpu_seconds()
fit <- do.call(MCMCglmm, c(job$call, list(data = data, nitt = WARMUP + draws, burnin = WARMUP, thin = 1, verbose = FALSE)))
per_iteration <- (get_cpu_seconds() - start_time) / (WARMUP + draws)  # one call does both, so its time is split by iterations
write_results(job$reported(as.matrix(fit$Sol), as.matrix(fit$VCV)), WARMUP * per_iteration, draws * per_iteration)
