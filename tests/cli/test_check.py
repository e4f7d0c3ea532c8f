"""`longwise check` and `longwise.check`."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_survey_data, make_survey_model
from random_models import STRUCTURES, simulate_ragged_panel, simulate_ragged_survey
from small_studies import COUNTS_MODEL, simulate_growth_data, write_study

import longwise
from longwise.compiled.cache import CompiledFunction


def test_check_prints_summary_without_compiling_or_writing(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        CompiledFunction, "address", property(lambda self: pytest.fail("something was compiled"))
    )
    data = simulate_growth_data().astype({"count": float, "t": float}).iloc[:-1]
    data.loc[[1, 2, 3], "count"], data.loc[[8, 9], "t"] = np.nan, np.nan
    result = run_cli("check", write_study(tmp_path, COUNTS_MODEL + '[reference]\narm = "drug"', data))
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.status == 0
    assert {
        "- visits.csv: 119 rows",
        "- 30 subjects (id), with 3 to 4 rows each",
        "t number 0 to 3 2",
        "arm factor control, drug drug 0",
        "id count: Intercept 30",
        "count Intercept, t, arm[control] 3",
        "Priors",
        "Notes",
        "Ready to fit, with 4 parameters.",
    } <= set(lines)
    assert any(line.startswith("count poisson 114 3 2 ") for line in lines)
    assert "s000" not in result.out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.toml", "visits.csv"]


def test_units_totals_and_enrolment_are_counted():
    visits, partners = make_survey_data()
    partners.loc[1, "acts"] = np.nan
    model = make_survey_model(enrolled={"at_least_one": ["n_pos", "n_neg"], "where": "visit == 0"})
    summary = longwise.check(model, visits, units={"partner": partners})
    assert summary.sizes[2:] == [
        "3 subjects (id), with 1 to 2 rows each",
        "Visits with no row, which the counts of missing values exclude: 1 of 6 (3 subjects at 2 times)",
        "partner[pos]: 3 listed units, 1 unlisted",
        "partner[neg]: 3 listed units, 3 unlisted",
        "2 totals cover counts that were not listed",
        "enrolment on n_pos + n_neg applies to 3 subjects",
    ]
    counts = summary.outcomes.set_index("outcome").loc[["acts[pos]", "acts[neg]"]]
    assert counts[["values", "missing", "left out", "greatest"]].to_numpy().tolist() == [
        [3, 0, 0, 4],
        [2, 1, 0, 3],
    ]


def test_summary_reports_visit_counts_and_date_range():
    data = simulate_growth_data(5).assign(
        day=lambda frame: pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * frame["t"], "D")
    )
    summary = longwise.check("y ~ center(day) + ar1(t | id)", data.iloc[1:], time_unit="weeks")
    assert "19 visits, 3 to 4 for each id, at 4 values of t (0 to 3)" in summary.sizes
    assert summary.covariates.loc[0, "values"] == "2020-01-06 to 2020-01-27"


def test_summary_renders_for_every_model_structure():
    rng = np.random.default_rng(1)
    panel, (visits, tables) = simulate_ragged_panel(rng), simulate_ragged_survey(rng)
    for model in STRUCTURES.values():
        units = {name: tables[name] for name in model.get("units", ())}
        assert "Ready to fit" in repr(longwise.check(model, visits if units else panel, units=units))


def test_reference_level_skips_level_without_outcome_values():
    data = simulate_growth_data()
    data = data.assign(visit=data["t"].map(dict(enumerate("abcd"))), y=data["y"].mask(data["t"] == 0))
    summary = longwise.check("y ~ visit + (1 | id)", data)
    assert summary.coefficients.loc[0, "terms"] == "Intercept, visit[c], visit[d]"
    assert summary.covariates.loc[0, "reference"] == "b"
