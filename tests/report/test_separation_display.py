"""The report labels the estimates that only the prior bounds."""

import numpy as np
import pandas as pd
from small_studies import run_short_fit


def test_separated_estimates_are_labelled_and_drawn_hollow(tmp_path):
    data = pd.DataFrame({"id": range(120), "arm": np.repeat(["active", "placebo"], 60)})
    fit = run_short_fit(
        "event ~ arm", data.assign(event=1 * (data["id"] < 25)), family="bernoulli", subject="id"
    )
    fit.save_report(tmp_path / "report")
    header, _, body = (tmp_path / "report" / "report.html").read_text("utf-8").partition("</header>")
    assert "placebo" in header
    assert "arm[placebo] (prior only)" in body
    assert "Intercept (prior only)" not in body
    report = fit.report()
    for keyword, expected_count in ("odds-ratios", 1), ("arms-compared", 0):
        (axes,) = report.figure(next(name for name in report.figure_names if keyword in name)).axes
        assert sum(line.get_markerfacecolor() == "white" for line in axes.lines) == expected_count
