"""Equivalent inputs give equal default tables, at draws that are a function of the data alone."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from known_posteriors import make_known_fit

from longwise.api.fit import Fit

NAMES = {name: name for name in ("id", "visit", "arm", "sex", "age", "weight", "days", "y")}
LEVELS = {"visit": ["Baseline", "Week 2", "Week 12"], "arm": ["control", "drug"], "sex": ["female", "male"]}
MODELS = {
    "gaussian": ["{visit} * {arm} * {sex}", "{age}", "{weight}", "(1 | {id})"],
    "poisson": ["{visit} * {arm}", "{sex}", "{age}", "{weight}", "offset(log({days}))", "(1 | {id})"],
    "bernoulli": ["{visit} * {arm}", "{sex}", "{age}", "{weight}", "(1 | {id})"],
}
NUMERIC_COLUMNS = [
    "estimate",
    "lower",
    "upper",
    "n",
    "mean",
    "arm_n",
    "arm_mean",
    "reference_n",
    "reference_mean",
]
WRITERS = {
    "csv": lambda data, path: data.to_csv(path, index=False),
    "parquet": lambda data, path: data.to_parquet(path, index=False),
    "dta": lambda data, path: data.to_stata(path, write_index=False),
}


def simulate_data(rng, family):
    subject_index = np.arange(48).repeat(3)
    row_count = len(subject_index)
    data = pd.DataFrame(
        {
            "id": [f"P{index:02}" for index in subject_index],
            "visit": np.tile(LEVELS["visit"], 48),
            "arm": np.take(LEVELS["arm"], subject_index % 2),
            "sex": np.take(LEVELS["sex"], subject_index >= 18),
            "age": rng.normal(50, 9, 48).round(1)[subject_index],
            "weight": rng.normal(80, 9, row_count).round(1),
            "days": rng.integers(7, 29, row_count),
            "y": rng.integers(0, 2 if family == "bernoulli" else 9, row_count),
        }
    )
    return data[rng.random(row_count) > 0.1]


def compute_tables(family, terms, data, names=NAMES, level_names=LEVELS, **keys):
    """Return the numeric columns of the default tables, indexed by their original labels.

    Each draw is a least-squares fit to a function of the outcome, so its fitted values do not depend on the
    coding of the design.
    """
    fit = make_known_fit(f"{{y}} ~ {' + '.join(terms)}".format(**names), data, {}, family=family, **keys)
    response = fit.design.responses[0]
    (predictor,) = response.predictors
    targets = np.log(response.y[:, None] + np.linspace(0.2, 1, 8))
    draws = fit.samples.values.copy()
    draws[..., predictor.coefficients] = np.linalg.lstsq(predictor.matrix, targets)[0].T.reshape(2, 4, -1)
    results = Fit(fit.prepared_model, replace(fit.samples, values=draws), {}).results()
    originals = {new: old for old, new in names.items()}
    originals |= {new: old for key in LEVELS for old, new in zip(LEVELS[key], level_names[key], strict=True)}
    tables = {}
    for result in (result for result in results if {"quantity", "variable"} & set(result.table)):
        table = result.table.rename(columns=originals).replace(originals)
        if "group" in table:
            table["group"] = table["group"].str.split().str[0].replace(originals)
        labels = table.columns.intersection([*LEVELS, "covariate", "variable", "level", "group"]).tolist()
        title = " ".join(originals.get(word, word) for word in result.title.split())
        tables[title] = table.set_index(labels).filter(NUMERIC_COLUMNS).sort_index()
    return tables


def assert_same_tables(actual, expected):
    assert list(actual) == list(expected)
    for title, table in expected.items():
        pd.testing.assert_frame_equal(actual[title], table, rtol=1e-7, atol=1e-9, obj=title)


@pytest.mark.parametrize(("seed", "family"), list(enumerate(MODELS)))
def test_default_tables_are_invariant(seed, family, tmp_path):
    rng = np.random.default_rng(seed)
    data, terms = simulate_data(rng, family), MODELS[family]
    expected = compute_tables(family, terms, data)
    assert {"Arms compared", "Arms compared in change from baseline", "Profiles over time"} <= set(expected)

    reordered_terms = [" * ".join(term.split(" * ")[::-1]) for term in rng.permutation(terms)]
    assert_same_tables(
        compute_tables(family, reordered_terms, data.sample(frac=1, random_state=rng)), expected
    )

    suffix, write = list(WRITERS.items())[seed]
    write(data, tmp_path / f"visits.{suffix}")
    assert_same_tables(compute_tables(family, terms, tmp_path / f"visits.{suffix}"), expected)

    names = dict(zip(NAMES, (f"c{index}" for index in rng.permutation(len(NAMES))), strict=True))
    levels = {key: [f"{letter}{key}" for letter in "zam"[: len(old)]] for key, old in LEVELS.items()}
    renamed = data.replace({key: dict(zip(LEVELS[key], levels[key], strict=True)) for key in LEVELS})
    keys = {
        "subject": names["id"],
        "time": names["visit"],
        "arm": names["arm"],
        "levels": {names[key]: new for key, new in levels.items()},
        "profile": {names["visit"]: levels["visit"][0]},
        "reference": {names[key]: levels[key][0] for key in ("arm", "sex")},
    }
    actual = compute_tables(family, terms, renamed.rename(columns=names), names, levels, **keys)
    assert_same_tables(actual, expected)


@pytest.mark.parametrize("formula", ["y ~ arm + weight + (1 | id)", "y ~ visit * arm + weight + (1 | id)"])
def test_row_order_is_irrelevant_without_a_first_visit(formula):
    data = simulate_data(np.random.default_rng(3), "gaussian")
    data = data.replace({"visit": dict(zip(LEVELS["visit"], ["red", "green", "blue"], strict=True))})
    expected = data.groupby("id")["weight"].mean().mean()
    for rows in (data, data[::-1]):
        fit = make_known_fit(formula, rows, {"coefficient y weight": 1.0})
        assert fit.quantity(over="subjects")["estimate"].item() == pytest.approx(expected)
        assert fit.baseline(columns="weight")["mean"].iloc[-1] == pytest.approx(expected)
