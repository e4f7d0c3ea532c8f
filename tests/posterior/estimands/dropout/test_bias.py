"""In trials whose dropouts jump to the reference arm, that strategy is unbiased and missing at random is not."""

import numpy as np
import pytest
from dropout_trials import simulate_trial
from small_fits import run_small_fit

REPLICATE_COUNT = 40


def compute_true_contrast(family):
    means = simulate_trial(family, 600_000, 0).query("visit == 4").groupby("arm")["complete"].mean()
    return (
        np.log(means["drug"] / means["placebo"]) if family == "poisson" else means["drug"] - means["placebo"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gaussian", "poisson", "bernoulli"])
def test_jump_to_reference_is_unbiased(family):
    estimates = []
    for seed in range(1, REPLICATE_COUNT + 1):
        fit = run_small_fit(
            "y ~ factor(visit) * arm + x + (1 | id)",
            simulate_trial(family, 400, seed).dropna(),
            family=family,
            reference={"arm": "placebo"},
            seed=seed,
            chains=1,
            draws=200,
        )
        table = fit.estimand(strategy=["jump_to_reference", "missing_at_random"], imputations=50, seed=seed)
        estimates.append(np.log(table["estimate"]) if family == "poisson" else table["estimate"])
    true_contrast = compute_true_contrast(family)
    bias = np.mean(estimates, axis=0) - true_contrast
    bias_se = np.std(estimates, axis=0, ddof=1) / np.sqrt(REPLICATE_COUNT)
    print(f"{family}: true contrast {true_contrast:.3f}, bias {bias.round(3)}, se {bias_se.round(3)}")
    assert abs(bias[0]) < 3.5 * bias_se[0]
    assert abs(bias[1]) > 3.5 * bias_se[1]
