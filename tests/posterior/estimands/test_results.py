import pandas as pd
import pytest

from longwise.posterior.estimands.results import DerivedResult, format_estimates, pivot_texts


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((0.04, 0.003, 0.42), "0.04 (0.003, 0.42)"),
        ((-0.2, -0.42, -0.0012), "-0.20 (-0.42, -0.001)"),
        ((0.001, -0.3, 0.3), "0.00 (-0.30, 0.30)"),
    ],
)
def test_interval_excluding_zero_is_not_rounded_to_zero(numbers, expected):
    table = pd.DataFrame([numbers], columns=["estimate", "lower", "upper"]).assign(marked=False)
    assert format_estimates(table) == [expected]


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((0.0412, 0.0296, 0.0534), "0.041 (0.030, 0.053)"),
        ((-0.0041, -0.0172, 0.0094), "-0.004 (-0.017, 0.009)"),
        ((0.00412, 0.00296, 0.00534), "0.0041 (0.0030, 0.0053)"),
        ((1.0412, 1.0296, 1.0534), "1.04 (1.03, 1.05)"),
    ],
)
def test_larger_interval_limit_has_at_least_two_significant_digits(numbers, expected):
    table = pd.DataFrame([numbers], columns=["estimate", "lower", "upper"]).assign(marked=False)
    assert format_estimates(table) == [expected]


def test_row_without_heading_is_printed_at_top_level():
    wide = pivot_texts(
        [["Gender", "Gender", "Age"], ["Female", "Male", ""]], ["Total"] * 3, ["9", "31", "38.5"]
    )
    lines = repr(DerivedResult("", "Baseline", "", pd.DataFrame(), wide)).splitlines()
    assert [line.split(" ")[0] for line in lines[2:]] == ["Gender", "", "Age"]
