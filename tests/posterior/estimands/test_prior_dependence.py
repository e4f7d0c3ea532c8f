import numpy as np
import pandas as pd
from scipy.special import expit
from small_fits import run_small_fit

from longwise.model.parameters import unflatten_values
from longwise.posterior.estimands.quantities.prior_dependence import find_prior_dependent_estimates


def find_dependent_names(active_events, evaluate):
    """Fit 100 rows in each of three arms, of which placebo has no events and control has 20."""
    counts = {"active": active_events, "control": 20, "placebo": 0}
    data = pd.DataFrame(
        [(arm, int(row < count)) for arm, count in counts.items() for row in range(100)], columns=["arm", "y"]
    )
    fit = run_small_fit("y ~ 0 + arm", data, family="bernoulli")
    values = unflatten_values(fit.design, fit.samples.values.reshape(-1, 3))

    def compute_draws(values):
        return [np.column_stack(list(evaluate(*values.coefficients.T).values()))]

    (mask,) = find_prior_dependent_estimates(
        fit.prepared_model.priors.separation, values, compute_draws, compute_draws(values), [0.0]
    )
    return {name for name, is_dependent in zip(evaluate(0, 0, 0), mask, strict=True) if is_dependent}


def compute_contrasts(active, control, placebo):
    return {
        "log odds ratio with placebo": active - placebo,
        "risk difference with placebo": expit(active) - expit(placebo),
        "log odds ratio with control": active - control,
    }


def test_contrast_of_four_events_with_zero_is_prior_dependent():
    """Fisher's exact test gives p = 0.12 for 4 against 0 in 100."""
    expected = {"log odds ratio with placebo", "risk difference with placebo"}
    assert find_dependent_names(4, compute_contrasts) == expected


def test_large_risk_difference_is_not_prior_dependent():
    assert find_dependent_names(50, compute_contrasts) == {"log odds ratio with placebo"}
