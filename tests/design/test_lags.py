"""`lag(x)` follows the time, and the lag of a modelled outcome is rejected."""

import numpy as np
import pandas as pd
import pytest
from design_helpers import make_design
from known_posteriors import make_known_fit, make_visit_data
from small_fits import run_small_fit

import longwise
from longwise import DataError, ModelError
from longwise.model.structure import MAIN

COMPLETE = make_visit_data(subject_count=20, visit_count=7)
DATA = COMPLETE.sample(frac=0.8, random_state=1).reset_index(drop=True)  # shuffled, with missed visits


def look_up_earlier(data, column, weeks):
    earlier = data[["id", "week", column]].assign(week=data["week"] + weeks)
    return data[["id", "week"]].merge(earlier, how="left")[column]


@pytest.mark.parametrize(("term", "weeks"), [("lag(z)", 2), ("lag(z, 2)", 4), ("lag(z, n=3)", 6)])
def test_lag_is_the_value_at_the_earlier_time(term, weeks):
    response = make_design(f"y ~ week + {term} + (1 | id)", DATA).responses[0]
    expected = look_up_earlier(DATA, "z", weeks).dropna()
    assert response.records.tolist() == expected.index.tolist()
    assert response.predictors[0].matrix[:, -1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("times", "keys"),
    [
        (DATA["week"] / 20, {}),
        (DATA["week"].map("Week {:.0f}".format), {}),
        (pd.Timestamp("2021-03-01") + pd.to_timedelta(DATA["week"] * 7, "D"), {"time_unit": "days"}),
        (
            pd.to_datetime(DATA["week"].map(lambda week: f"2021-{1 + week / 2:02.0f}-01")),
            {"time_unit": "months"},
        ),
        (pd.to_datetime(DATA["week"].map(lambda week: f"{2010 + week:.0f}-06-30")), {"time_unit": "years"}),
    ],
)
def test_lag_of_a_factor_is_the_same_for_fractional_text_and_date_times(times, keys):
    data = DATA.assign(when=times, mood=np.where(DATA["b"], "high", "low"))
    design = make_design("y ~ lag(mood) + (1 | id)", data, time="when", **keys)
    lagged = design.records[MAIN].frame["lag(mood)"]
    assert lagged.astype(object).fillna("").tolist() == look_up_earlier(data, "mood", 2).fillna("").tolist()


def test_lag_requires_one_row_for_each_known_time():
    with pytest.raises(ModelError, match="needs the subject and an ordered time"):
        make_design("y ~ lag(z) + (1 | id)", DATA.rename(columns={"week": "q"}))
    with pytest.raises(DataError, match="one row for each subject and time"):
        make_design("y ~ week + lag(z) + (1 | id)", pd.concat([DATA, DATA.head(1)]))


def test_lag_is_a_covariate_of_its_own_in_quantities():
    fit = make_known_fit(
        "y ~ week + z + lag(z) + (1 | id)", DATA, {"coefficient y z": 2, "coefficient y lag(z)": 3}
    )
    assert fit.quantity(at={"z": 1, "lag(z)": 10})["estimate"].item() == pytest.approx(32)


def test_stored_fit_predicts_with_the_fitted_step(tmp_path):
    run_small_fit("y ~ week + lag(z) + (1 | id)", DATA, draws=100).save(tmp_path / "fit")
    fit = longwise.load(tmp_path / "fit")
    rows = pd.DataFrame({"id": "person000", "week": [0, 4, 8], "z": [1.0, 2.0, 3.0]})
    history = pd.concat([rows, rows.assign(week=rows["week"] + 2, z=0.0)], ignore_index=True)
    explicit = history.assign(**{"lag(z)": [np.nan, 0, 0, 1, 2, 3]})
    pd.testing.assert_series_equal(*(fit.predict(data, seed=1)["mean"] for data in (history, explicit)))


@pytest.mark.parametrize(
    "formulas", [["y ~ week + lag(y) + (1 | id)"], ["y ~ week + lag(n)", "log(n) ~ (1 | id)"]]
)
def test_lag_of_a_modelled_outcome_is_rejected(formulas):
    with pytest.raises(ModelError, match=r"lags this modelled outcome.*var1\("):
        make_design({"outcome": [{"formula": formula} for formula in formulas]}, DATA)


@pytest.mark.parametrize(
    "previous",
    [
        look_up_earlier(DATA, "y", 2),
        DATA.sort_values("week").groupby("id")["y"].shift().fillna(0),
        look_up_earlier(DATA, "y", 2) - DATA.groupby("id")["y"].transform("mean"),
    ],
)
def test_column_that_is_the_previous_outcome_is_rejected(previous):
    data = DATA.assign(before=previous)
    with pytest.raises(
        DataError, match=r"'before' is the previous value of the outcome 'y'.*var1\(week \| id\)"
    ):
        make_design("y ~ week + before + (1 | id)", data)
    assert any("var1" in text for text in make_design("y ~ week + before", data, subject="id").warnings)


def test_baseline_value_and_shared_trend_are_not_lags():
    data = COMPLETE.assign(y=COMPLETE["week"] + 1e-4 * COMPLETE["y"], dose=3 * COMPLETE["week"])
    data["base"] = data.groupby("id")["y"].transform("first")
    assert not any("var1" in text for text in make_design("y ~ base + dose + (1 | id)", data).warnings)
