"""Missing counts given a total of which an enrolment rule selects a part, against enumeration."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.samples import Samples
from longwise.inference.settings import Settings
from longwise.posterior.prediction.predict import Prediction
from longwise.posterior.result import Posterior

DRAW_COUNT = 20_000
INTERCEPT, MAIN_COEFFICIENT = -1.0, 1.5
ROWS = pd.DataFrame({"id": list("aab"), "t": [0, 1, 0], "n": [3, 1, 2], "sum": [2, None, 3]})
PARTNERS = pd.DataFrame(
    {
        "id": list("aaaabb"),
        "t": [0, 0, 0, 1, 0, 0],
        "partner": [1, 2, 3, 1, 1, 2],
        "main": [0, 1, 1, 0, 0, 1],
        "acts": [None] * 4 + [1, 2],
    }
)


def make_posterior():
    model = {
        "subject": "id",
        "units": {"partner": {"within": ["id", "t"], "counts": "n", "unlisted": {"main": 0}}},
        "outcome": {"formula": "acts ~ main", "family": "poisson", "per": "partner", "total": "sum"},
        "enrolled": {"at_least_one": "acts", "where": "main == 0"},
    }
    prepared_model = load_and_prepare_model(model, ROWS, {"partner": PARTNERS})
    values = np.array([[[INTERCEPT, MAIN_COEFFICIENT]]])
    return Posterior(prepared_model, Samples(Settings(chains=1), values, None, {}, {}, np.arange(1), 0), {})


def enumerate_counts():
    """Return the possible counts of subject a's four partners, and their probabilities."""
    counts = np.array(list(product(range(3), range(3), range(3), range(15))))
    counts = counts[(counts[:, :3].sum(axis=1) == 2) & (counts[:, 0] + counts[:, 3] > 0)]
    weights = stats.poisson.pmf(counts, np.exp(INTERCEPT + MAIN_COEFFICIENT * np.array([0, 1, 1, 0])))
    return counts, weights.prod(axis=1) / weights.prod(axis=1).sum()


def predict_acts(is_new_subject, **options):
    new_ids = {"id": lambda frame: frame["id"] + "_new"}
    data = {"data": ROWS.assign(**new_ids), "units": {"partner": PARTNERS.assign(**new_ids)}}
    table = Prediction(make_posterior(), **(data if is_new_subject else {}), **options).build_table()
    return table[(table["outcome"] == "acts") & (table["row"] <= 4)]


@pytest.mark.parametrize("is_new_subject", [False, True])
def test_means_are_conditional_on_total_and_rule(is_new_subject):
    counts, probabilities = enumerate_counts()
    assert predict_acts(is_new_subject, draws=2)["mean"].to_numpy() == pytest.approx(probabilities @ counts)


@pytest.mark.parametrize("is_new_subject", [False, True])
def test_draws_are_conditional_on_total_and_rule(is_new_subject):
    table = predict_acts(is_new_subject, kind="draw", summary=False, draws=DRAW_COUNT)
    draws = table["value"].to_numpy().reshape(4, DRAW_COUNT).T
    counts, probabilities = enumerate_counts()
    frequencies = (draws[:, None] == counts).all(axis=2).sum(axis=0)
    assert frequencies.sum() == DRAW_COUNT
    assert (stats.binom.cdf(frequencies, DRAW_COUNT, probabilities) > 1e-5).all()
    assert (stats.binom.sf(frequencies - 1, DRAW_COUNT, probabilities) > 1e-5).all()
