"""With totals and zero-truncation constraints, the probabilities of a subject's possible outcomes sum to 1."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import reference_density
from density_checks import build_target, evaluate_log_density
from design_helpers import make_design
from random_models import make_acts_outcome, make_model_spec
from scipy.special import gammaln

from longwise.design.priors.resolution import resolve_priors
from longwise.errors import DataError
from longwise.model.parameters import unflatten_values

# At these rates, the total probability of counts above MAX_COUNT is below 1e-5.
MAX_COUNT = 4
RATE_PRIORS = {"coefficients.Intercept": "fixed(value=-3.2)", "coefficients.status": "fixed(value=-0.4)"}
MODEL_SPEC = make_model_spec(
    make_acts_outcome("status", total="total"),
    units={"partner": {"within": ["id", "t"], "type": "status", "counts": {"pos": "n_pos", "neg": "n_neg"}}},
    enrolled=[{"at_least_one": ["acts"], "where": "status == 'neg'"}],
)


def compute_log_probabilities(listed_count=None, total=None):
    """Return the log probability from the reference density and from the kernel.

    Subject B's data are constant. Subject A is included if `listed_count` is not None. At A's first visit there
    is one listed count, one missing count, and unlisted partners of both types. At the second there is one
    unlisted partner and no total.
    """
    visits, partners = [("B", 0, 1, 1, 3.0)], [("B", 0, 1, "neg", 1.0), ("B", 0, 2, "pos", 2.0)]
    if listed_count is not None:
        visits += [("A", 0, 2, 3, total), ("A", 1, 0, 1, np.nan)]
        partners += [("A", 0, 1, "neg", listed_count), ("A", 0, 2, "pos", np.nan)]
    design = make_design(
        MODEL_SPEC,
        pd.DataFrame(visits, columns=["id", "t", "n_pos", "n_neg", "total"]),
        {"partner": pd.DataFrame(partners, columns=["id", "t", "partner", "status", "acts"])},
    )
    target = build_target(design, resolve_priors(design, RATE_PRIORS))
    position = np.zeros(len(target.active_mask))
    log_factorials = np.nansum(gammaln(np.append(design.responses[0].y, design.remainders) + 1))
    reference = reference_density.compute_log_likelihood(
        design, unflatten_values(design, target.compute_reported_values(position)), {}
    )
    return np.array([reference, evaluate_log_density(target, position) - log_factorials])


def test_probabilities_sum_to_one_with_total_and_truncation():
    log_probabilities_of_b, probabilities = compute_log_probabilities(), []
    for listed_count, remainder in product(range(MAX_COUNT + 1), repeat=2):
        if listed_count + remainder <= MAX_COUNT:
            probabilities.append(
                np.exp(
                    compute_log_probabilities(listed_count, listed_count + remainder) - log_probabilities_of_b
                )
            )
    np.testing.assert_allclose(np.sum(probabilities, axis=0), 1, atol=2e-5)
    np.testing.assert_allclose(*np.transpose(probabilities), rtol=1e-10)


def test_listed_count_above_total_raises_data_error():
    with pytest.raises(DataError):
        compute_log_probabilities(2, 1)
