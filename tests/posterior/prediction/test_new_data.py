"""New data whose columns differ from the fit's in type or spelling, or came from joins in the fit."""

import numpy as np
import pandas as pd
import pytest
from small_fits import run_small_fit, simulate_growth

import longwise

SUBJECT_INDEX = np.arange(48) // 4
DATA = simulate_growth(12, 4, seed=1).assign(
    id=[f"{index:02}" for index in SUBJECT_INDEX],
    smoker=np.where(SUBJECT_INDEX % 2, "True", "False"),
    treated=(SUBJECT_INDEX % 3 == 0).astype(int),
    dose=pd.Categorical(np.array(["1", "2", "2.5", "10"])[SUBJECT_INDEX // 3]),
    date=pd.date_range("2023-01-01", periods=48).strftime("%Y-%m-%d"),
)


@pytest.fixture(scope="module")
def fit():
    formula = "y ~ t + smoker + treated + dose + center(date) + (1 | id)"
    return run_small_fit(formula, DATA, time_unit="days", draws=20)


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("smoker", DATA["smoker"] == "True"),
        ("smoker", DATA["smoker"].str.lower()),
        ("smoker", (DATA["smoker"] == "True").astype(int)),
        ("treated", DATA["treated"] == 1),
        ("treated", pd.Categorical(DATA["treated"])),
        ("t", DATA["t"].astype(str)),
        ("dose", DATA["dose"].astype(float)),
        ("dose", DATA["dose"].astype(float).astype(str)),
        ("date", pd.to_datetime(DATA["date"])),
        ("date", pd.Categorical(DATA["date"])),
        ("id", SUBJECT_INDEX),
    ],
)
def test_unambiguous_type_is_converted(fit, column, values):
    actual = fit.predict(DATA.assign(**{column: values}), draws=40)
    assert actual["mean"].to_numpy() == pytest.approx(fit.predict(draws=40)["mean"].to_numpy())


@pytest.mark.parametrize(
    ("column", "value"),
    [("date", 44964), ("date", "soon"), ("t", "2023-01-01"), ("t", "late"), ("smoker", 2), ("dose", 3.0)],
)
def test_inconvertible_type_is_rejected_by_name(fit, column, value):
    with pytest.raises(longwise.DataError, match=f"column '{column}'"):
        fit.predict(DATA.assign(**{column: value}))


def test_number_that_matches_two_fitted_ids_is_rejected():
    data = DATA.assign(id=DATA["id"].replace({"02": "1"}))
    fit = run_small_fit("y ~ t + (1 | id)", data, types={"id": "exact"}, draws=20)
    assert fit.predict(data.head(1).assign(id="001"))["subject_is"].tolist() == ["new"]
    with pytest.raises(longwise.DataError, match="could be '01' or '1'"):
        fit.predict(data.assign(id=1))


def test_text_id_matches_fitted_number():
    fit = run_small_fit("y ~ t + (1 | id)", DATA.assign(id=SUBJECT_INDEX), draws=20)
    assert fit.predict(DATA)["mean"].to_numpy() == pytest.approx(fit.predict()["mean"].to_numpy())
    with pytest.raises(longwise.DataError, match="column 'id'"):
        fit.predict(DATA.head(2).assign(id=["01", "001"]))


def test_text_id_without_its_leading_zero_is_rejected(fit):
    with pytest.raises(longwise.DataError, match="but has '01'"):
        fit.predict(DATA.assign(id="1"))


@pytest.mark.parametrize("source", ["sheets", "paths", "frames"])
def test_joined_column_keeps_its_own_missing_codes(source, tmp_path):
    """The value 99 is a valid age, and is the missing code of the scores."""
    ids = DATA["id"].unique()
    frames = {
        "ages": pd.DataFrame({"id": ids, "age": 88 + np.arange(12)}),
        "scores": pd.DataFrame({"id": ids, "score": np.arange(12) % 5}),
    }
    joins = {"ages": {"on": "id"}, "scores": {"on": "id", "missing": [99]}}
    join_sources = frames if source == "frames" else {}
    if source == "sheets":
        with pd.ExcelWriter(tmp_path / "baseline.xlsx") as writer:
            for sheet_number, (name, frame) in enumerate(frames.items(), 1):
                frame.to_excel(writer, sheet_name=name, index=False)
                joins[name] |= {"data": str(tmp_path / "baseline.xlsx"), "sheet": sheet_number}
    for name, frame in frames.items() if source == "paths" else ():
        (tmp_path / name).mkdir()
        join_sources[name] = tmp_path / name / "data.csv"
        frame.to_csv(join_sources[name], index=False)
    model = {"outcome": [{"formula": "y ~ age + score"}], "join": joins}
    run_small_fit(model, DATA[["id", "y"]], units=join_sources, draws=20).save(tmp_path / "fit", report=False)
    rows = pd.DataFrame({"id": "new", "age": [99, 70], "score": [3, 99]})
    assert longwise.load(tmp_path / "fit").predict(rows)["mean"].isna().tolist() == [False, True]
