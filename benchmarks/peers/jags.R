# A job in JAGS with its glm module, under the priors in jobs.py or diaries.py.
script_directory <- dirname(sub("--file=", "", grep("--file=", commandArgs(), value = TRUE)))
source(file.path(script_directory, "exchange.R"))
suppressMessages(library(rjags))
load.module("glm", quiet = TRUE)

# The answered beeps, each with the previous one and the gap to it. A series starts with the gap max_gap + 1.
build_diary_data <- function(data) {
  data <- data[!is.na(data$happy), ]
  data <- data[order(data$id, data$slot), ]
  y <- cbind(data$happy, data$sad)
  gap <- ifelse(duplicated(data$id), c(NA, diff(data$slot)), NA)
  max_gap <- max(gap, na.rm = TRUE)
  list(y1 = y[, 1], y2 = y[, 2], previous = rbind(0, y[-nrow(y), ]), id = as.integer(factor(data$id)),
       gap = ifelse(is.na(gap), max_gap + 1, gap), max_gap = max_gap, I = diag(2), is_stable = 1)
}

job <- switch(case,
  # JAGS samples a Wishart only where it is conjugate, so the innovation's precision is Bartlett's B B' / 100.
  # L is the stationary covariance, in closed form by the Cayley-Hamilton theorem, and P[h, , ] is A^h.
  "affect-var1" = list(
    data = build_diary_data(data),
    model = "
      for (i in 1:length(y1)) {
        for (k in 1:2) {
          m[i, k] <- (mu[id[i], k] - P[gap[i], k, 1] * mu[id[i], 1] - P[gap[i], k, 2] * mu[id[i], 2]) +
                     inprod(P[gap[i], k, ], previous[i, ])
        }
        y1[i] ~ dnorm(m[i, 1], tau[gap[i], 1])
        y2[i] ~ dnorm(m[i, 2] + slope[gap[i]] * (y1[i] - m[i, 1]), tau[gap[i], 2])
      }
      P[1, 1:2, 1:2] <- A
      for (h in 2:max_gap) { P[h, 1:2, 1:2] <- P[h - 1, , ] %*% A }
      P[max_gap + 1, 1:2, 1:2] <- 0 * I
      for (h in 1:(max_gap + 1)) {
        V[h, 1:2, 1:2] <- L - P[h, , ] %*% L %*% t(P[h, , ])
        slope[h] <- V[h, 1, 2] / V[h, 1, 1]
        tau[h, 1] <- 1 / V[h, 1, 1]
        tau[h, 2] <- 1 / (V[h, 2, 2] - slope[h] * V[h, 1, 2])
      }
      for (j in 1:max(id)) {
        mu[j, 1] ~ dnorm(alpha[1], 1 / s[1]^2)
        mu[j, 2] ~ dnorm(alpha[2] + r * s[2] / s[1] * (mu[j, 1] - alpha[1]), 1 / (s[2]^2 * (1 - r^2)))
      }
      for (k in 1:2) {
        alpha[k] ~ dnorm(0, 1e-4)
        s[k] ~ dnorm(0, 1 / 50^2) T(0, )
        chi[k] ~ dchisqr(5 - k)
        for (l in 1:2) { A[k, l] ~ dnorm(0, 4) }
      }
      r ~ dunif(-1, 1)
      z ~ dnorm(0, 1)
      Sigma[1, 1] <- 100 * (1 + z^2 / chi[2]) / chi[1]
      Sigma[1, 2] <- -100 * z / (sqrt(chi[1]) * chi[2])
      Sigma[2, 1] <- Sigma[1, 2]
      Sigma[2, 2] <- 100 / chi[2]
      trace <- A[1, 1] + A[2, 2]
      det <- A[1, 1] * A[2, 2] - A[1, 2] * A[2, 1]
      is_stable ~ dbern(step(1 - abs(det)) * step(1 + det - abs(trace)))
      M <- A - trace * I
      L <- ((1 + det) * (Sigma + M %*% Sigma %*% t(M)) + trace * (M %*% Sigma + Sigma %*% t(M))) /
           ((1 - det) * ((1 + det)^2 - trace^2))
      spread <- c(s, r, sqrt(L[1, 1]), sqrt(L[2, 2]), L[1, 2] / sqrt(L[1, 1] * L[2, 2]), A[1, ], A[2, ])"),
  "cd4-ddi" = list(
    data = with(data, list(y = sqrt(cd4), X = cbind(1, obstime, drug == "ddI", obstime * (drug == "ddI")),
                           id = as.integer(factor(patient)), R = diag(c(20, 0.05)), zero = c(0, 0))),
    model = "
      for (i in 1:length(y)) { y[i] ~ dnorm(inprod(X[i, ], alpha) + b[id[i], 1] + b[id[i], 2] * X[i, 2], tau) }
      for (j in 1:max(id)) { b[j, 1:2] ~ dmnorm(zero, Omega) }
      for (k in 1:4) { alpha[k] ~ dnorm(0, 1e-6) }
      tau ~ dgamma(0.001, 0.001)
      Omega ~ dwish(R, 4)
      V <- inverse(Omega)
      spread <- c(1 / sqrt(tau), sqrt(V[1, 1]), sqrt(V[2, 2]), V[1, 2] / sqrt(V[1, 1] * V[2, 2]))"),
  "epil" = list(
    data = with(data, list(y = y, X = cbind(1, log_base4, trt, log_base4 * trt, log_age, v4), id = as.integer(factor(patient)))),
    model = "
      for (i in 1:length(y)) {
        y[i] ~ dpois(rate[i])
        log(rate[i]) <- inprod(X[i, ], alpha) + b[id[i]] + e[i]
        e[i] ~ dnorm(0, tau[2])
      }
      for (j in 1:max(id)) { b[j] ~ dnorm(0, tau[1]) }
      for (k in 1:6) { alpha[k] ~ dnorm(0, 1e-4) }
      for (k in 1:2) { tau[k] ~ dgamma(0.001, 0.001) }
      spread <- 1 / sqrt(tau)"),
  "toenail" = list(
    data = with(data, list(y = y, X = cbind(1, treatment == "terbinafine", time, time * (treatment == "terbinafine")),
                           id = as.integer(factor(patientID)))),
    model = "
      for (i in 1:length(y)) {
        y[i] ~ dbern(p[i])
        logit(p[i]) <- inprod(X[i, ], alpha) + b[id[i]]
      }
      for (j in 1:max(id)) { b[j] ~ dnorm(0, 1 / spread^2) }
      for (k in 1:4) { alpha[k] ~ dnorm(0, 0.01) }
      spread ~ dnorm(0, 0.01) T(0, )"))

fit <- jags.model(textConnection(paste("model {", job$model, "}")), job$data, n.adapt = 0, quiet = TRUE,
                  inits = list(.RNG.name = "base::Mersenne-Twister", .RNG.seed = seed))
start_time <- get_cpu_seconds()
invisible(adapt(fit, 250, end.adaptation = TRUE, progress.bar = "none"))
update(fit, 250, progress.bar = "none")
warm_up_end <- get_cpu_seconds()
values <- as.matrix(coda.samples(fit, c("alpha", "spread"), draws, progress.bar = "none"))
sampling_end <- get_cpu_seconds()
write_results(values, warm_up_end - start_time, sampling_end - warm_up_end)
