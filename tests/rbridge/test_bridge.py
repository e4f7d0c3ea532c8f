"""The Python half of the R package, without R. `make test-r` tests the two halves together."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import longwise
from longwise.rbridge.archive import pack_fit, unpack_fit
from longwise.rbridge.arguments import decode_value, resolve_family

ROOT = Path(__file__).parents[2]
STORED_FITS = sorted((ROOT / "tests" / "posterior" / "stored").rglob("*.nc"))


def test_r_package_has_the_versions_of_the_library_and_of_python():
    description, source = (
        (ROOT / "r" / name).read_text(encoding="utf-8") for name in ("DESCRIPTION", "R/python.R")
    )
    assert re.search("^Version: (.*)", description, re.MULTILINE)[1] == longwise.__version__
    assert re.search('PYTHON_VERSION <- "(.*)"', source)[1] == (ROOT / ".python-version").read_text().strip()


@pytest.mark.parametrize("path", STORED_FITS, ids=lambda path: path.parent.name)
def test_archive_restores_the_draws_and_data_of_a_stored_fit(path):
    expected = longwise.load(path)
    actual = unpack_fit(pack_fit(expected))
    pd.testing.assert_frame_equal(actual.draws(), expected.draws(), check_exact=True)
    np.testing.assert_equal(actual.samples.effects, expected.samples.effects)
    for actual_response, response in zip(actual.design.responses, expected.design.responses, strict=True):
        np.testing.assert_array_equal(actual_response.y, response.y)


def test_truncated_archive_is_refused():
    with pytest.raises(longwise.StoreError, match="damaged"):
        unpack_fit(pack_fit(longwise.load(STORED_FITS[0]))[:1000])


def test_frame_from_r_has_value_labels_and_one_based_rows():
    columns = [
        {"type": "integer", "values": np.array([1, 2, np.nan, -4, 5, 3])},
        {"type": "double", "values": np.array([1.0, 2] * 3), "codes": [2.0, 1.0], "labels": ["high", "low"]},
    ]
    frame = decode_value({"type": "frame", "names": ["y", "dose"], "value": columns})
    assert frame["y"].dtype == pd.Int64Dtype()
    assert longwise.check("y ~ dose", frame).coefficients["terms"].tolist() == ["Intercept, dose[high]"]
    with pytest.raises(longwise.DataError, match="row 4 of the data"):
        longwise.check("y ~ dose", frame, family="poisson")


@pytest.mark.parametrize(
    ("name", "link", "expected"),
    [
        ("binomial", "cloglog", {"family": "bernoulli", "link": "cloglog"}),
        ("cumulative", "logit", {"family": "ordinal"}),
        ("lognormal", "identity", {"family": "log_normal"}),
    ],
)
def test_family_object_is_translated(name, link, expected):
    assert resolve_family({"family": {"name": name, "link": link}}) == expected


def test_log_normal_with_a_predictor_for_the_log_of_the_mean_is_refused():
    with pytest.raises(longwise.ModelError, match="different model"):
        resolve_family({"family": {"name": "lognormal", "link": "log"}})
