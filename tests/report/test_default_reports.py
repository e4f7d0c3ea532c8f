"""Every family and structure gets a complete default report."""

import numpy as np
import pandas as pd
import pytest
from small_studies import run_short_fit, simulate_growth_data

import longwise
from longwise.api.fitting import load_and_prepare_model
from longwise.families import FAMILIES
from longwise.inference.samples import Samples
from longwise.inference.settings import Settings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:The report is incomplete")]
OUTCOME_BY_SUPPORT = {
    "binary": "event",
    "ordered": "grade",
    "nominal": "grade",
    "count": "count",
    "continuous": "cost",
}


@pytest.fixture(scope="module")
def data():
    rng, table = np.random.default_rng(0), simulate_growth_data()
    days = 30 * table["t"] + rng.integers(20, size=len(table))
    return table.assign(
        event=(table["y"] > 11).astype(int),
        grade=pd.qcut(table["y"], 3, labels=False),
        cost=np.exp(table["y"] / 5),
        n=40,
        day=days,
        date=pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D"),
        visit=np.array(["baseline", "early follow-up", "late follow-up", "the end"])[table["t"]],
        rater=rng.integers(5, size=len(table)),
    )


def save_and_list_figures(fit, output_directory):
    fit.save_report(output_directory)
    assert (output_directory / "report.html").stat().st_size < 5e6
    return " ".join(path.stem for path in output_directory.glob("figures/*"))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gets_default_figures(name, data, tmp_path):
    family = FAMILIES[name]
    keys = {"trials": "n"} if "trials" in family.required_keys else {}
    column = "count" if keys else OUTCOME_BY_SUPPORT[family.support]
    keys |= {"bounds": [0, 1000]} if "bounds" in family.setting_keys else {}
    fit = run_short_fit(f"{column} ~ t * arm + x + (1 + t | id)", data, family=name, draws=20, **keys)
    names = save_and_list_figures(fit, tmp_path / "report")
    assert all(
        expected in names
        for expected in ("profiles", "covariates", "correlations", "traces", "posterior-means")
    )


@pytest.mark.parametrize(
    ("formula", "keys", "expected_figure"),
    [
        ("y ~ 1", {}, "traces"),
        ("y ~ arm", {}, "arms-compared"),
        ("y ~ 0 + (1 | id)", {}, "traces"),
        ("y ~ visit * arm + (1 | id)", {}, "profiles"),
        ("y ~ ns(day, df=3) + car1(day | id)", {}, "profiles"),
        ("y ~ date + car1(date | id)", {"time_unit": "months"}, "profiles"),
        ("y ~ t + (1 | arm/id) + (1 | rater)", {}, "profiles"),
    ],
)
def test_each_structure_gets_expected_figure(formula, keys, expected_figure, data, tmp_path):
    assert expected_figure in save_and_list_figures(
        run_short_fit(formula, data, draws=20, **keys), tmp_path / "report"
    )


def test_report_handles_two_thousand_coefficients(tmp_path):
    """The draws are synthetic, since only the report's size is tested."""
    rng, item_index = np.random.default_rng(0), np.repeat(np.arange(1999), 3)
    table = pd.DataFrame(
        {"item": [f"i{index:04}" for index in item_index], "x": rng.normal(size=len(item_index))}
    )
    prepared_model = load_and_prepare_model("y ~ x + item", table.assign(y=rng.normal(size=len(item_index))))
    values, statistics = rng.gamma(20, 0.05, (4, 250, 2001)), {"diverging": np.zeros((4, 250))}
    samples = Samples(Settings(), values, np.ones(2001, bool), statistics, {}, np.empty(0, int), 0)
    names = save_and_list_figures(
        longwise.Fit(prepared_model, samples, {"longwise": "0"}), tmp_path / "report"
    )
    assert all(expected in names for expected in ("covariates", "traces"))
    assert "item[i1998]" in (tmp_path / "report" / "report.html").read_text("utf-8")


def test_demo_report_has_tables_of_paper(tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr("longwise.api.demo.fit", run_short_fit)
    run_cli("demo", "--subjects", 100, "--threads", 1, "--out", tmp_path / "demo")
    page = (tmp_path / "demo" / "report.html").read_text("utf-8")
    assert all(f"<h3>{title}." in page for title in ("Table 2", "Table 3", "Table 4", "Table 5", "Figure 1"))
    assert "incomplete" not in page
    assert (tmp_path / "demo" / "model.toml").exists()
