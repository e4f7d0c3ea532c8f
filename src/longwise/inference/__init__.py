"""Posterior inference: the log density, the HMC and Gibbs samplers, and running their chains to convergence."""
