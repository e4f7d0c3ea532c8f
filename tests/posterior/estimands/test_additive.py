"""The effects of many covariates, averaged over subjects, are compared with direct g-computation."""

import numpy as np
import pytest
from known_posteriors import make_known_fit, make_visit_data
from scipy.special import expit

from longwise.posterior.estimands.means.reference_grid import ReferenceGrid

RNG = np.random.default_rng(5)
NAMES = [f"x{index}" for index in range(12)]
SLOPES = dict(zip(NAMES, RNG.normal(0, 0.3, len(NAMES)), strict=True))
DATA = make_visit_data().assign(
    **{name: np.repeat(RNG.normal(size=40), 4) for name in NAMES}, y=RNG.integers(0, 2, 160)
)
DATA.loc[DATA["id"] == "person003", "x0"] = np.nan
SUBJECTS = DATA.dropna().query("week == 0")
VALUES = {f"coefficient y {name}": slope for name, slope in SLOPES.items()}
INTERACTION = 0.7


def compute_average(inverse_link, name, value):
    rows = SUBJECTS.assign(**{name: value})
    interaction = INTERACTION * rows["x0"] * (rows["arm"] == "drug")
    return inverse_link(rows[NAMES] @ np.array([*SLOPES.values()]) + interaction).mean()


@pytest.mark.parametrize(
    ("family", "contrast", "inverse_link", "transform", "is_constant"),
    [
        ("gaussian", "difference", np.positive, np.positive, True),
        ("poisson", "ratio", np.exp, np.log, True),
        ("poisson", "difference", np.exp, np.positive, False),
        ("bernoulli", "odds ratio", expit, lambda p: np.log(p / (1 - p)), False),
    ],
)
def test_each_matches_average_over_subjects(
    monkeypatch, family, contrast, inverse_link, transform, is_constant
):
    fit = make_known_fit(
        f"y ~ arm * x0 + {' + '.join(NAMES[1:])} + (1 | id)",
        DATA,
        VALUES | {"coefficient y arm[drug]:x0": INTERACTION},
        family=family,
    )
    row_counts, encode_response = [], ReferenceGrid.encode_response

    def record_row_count(grid, *arguments):
        row_counts.append(len(grid))
        return encode_response(grid, *arguments)

    monkeypatch.setattr(ReferenceGrid, "encode_response", record_row_count)
    table = fit.quantity("y", each=NAMES, over="subjects", mean="typical", contrast=contrast)
    bases = DATA.query("week == 0")[NAMES].mean()
    changes = np.array(
        [
            transform(compute_average(inverse_link, name, base + 1))
            - transform(compute_average(inverse_link, name, base))
            for name, base in bases.items()
        ]
    )
    assert table["covariate"].tolist() == NAMES
    expected = changes if contrast == "difference" else np.exp(changes)
    assert table["estimate"].to_numpy() == pytest.approx(expected, rel=1e-4)
    assert max(row_counts) == len(SUBJECTS) * 2 * (2 if is_constant else len(NAMES))


def test_additive_factor_and_polynomial_have_their_own_contrasts():
    values = VALUES | {
        "coefficient y site[b]": 2.0,
        "coefficient y site[c]": -1.0,
        "coefficient y I(x1^2)": 0.5,
    }
    fit = make_known_fit(f"y ~ site + I(x1^2) + {' + '.join(NAMES)} + (1 | id)", DATA, values)
    table = fit.quantity("y", each=["site", *NAMES], over="subjects", at={"x1": 3})
    expected = SLOPES | {"x1": SLOPES["x1"] + 0.5 * (16 - 9)}
    assert table["estimate"].to_numpy() == pytest.approx([2, -1, *expected.values()])
