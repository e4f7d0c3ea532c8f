"""The hyperparameters of the default priors. A fit stores them, so that loading it restores the same priors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PriorRules:
    """Scales are multiples of the outcome's scale, for standardised covariates. None selects the general rule."""

    intercept_sd: float
    coefficient_sd: float
    effect_df: float  # of the half-t prior on the sd of a group's or a process's effect
    effect_scale: float
    # Under a log link the mean grows as exp(variance of the predictor / 2). So the k coefficients of one
    # predictor each get the total sd over sqrt(k), and its m effects each the total scale over sqrt(m).
    log_intercept_sd: float | None
    log_total_coefficient_sd: float | None
    log_total_effect_scale: float | None
    # The half-t's df for a process of a binary or ordinal outcome, before one is added for each other parameter.
    binary_process_df: float | None
    scale_covers_known_sd: bool  # an outcome's scale is at least the root mean square of its `known_sd`
    # Under a log link, the scale is at least the sd of the log rates, and the centre is their median.
    log_scale_covers_dispersion: bool


DEFAULT_PRIOR_RULES = PriorRules(
    intercept_sd=5.0,  # a typical subject can lie far from the data's mean on a link scale
    coefficient_sd=2.5,
    effect_df=3.0,
    effect_scale=2.5,
    log_intercept_sd=2.5,
    log_total_coefficient_sd=2.0,
    log_total_effect_scale=1.0,
    log_scale_covers_dispersion=True,
    binary_process_df=4.0,  # a lighter tail, since the likelihood does not bound this sd from above
    scale_covers_known_sd=True,
)
