"""Latent effects given observed outcomes and global parameters: draws, and each subject's marginal likelihood.

Both evaluate the log density that the fit sampled, so every family, total and enrolment rule is supported.
"""
