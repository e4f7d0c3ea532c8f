"""The encoded hazards equal formulas written by hand, integrated by SciPy."""

import numpy as np
import pytest
from design_helpers import make_design
from event_data import MARKER, make_event_data, make_joint_model
from scipy.integrate import quad

from longwise.api.fitting import load_and_prepare_model
from longwise.model.events import compute_event_log_likelihood, compute_log_hazard, select_row_effects
from longwise.model.structure import MAIN

CURVED_MARKER = {"formula": "y ~ t * arm + sqrt(t) + pmax(t - 1, 0) + offset(x) + (1 + t | id)"}


def test_likelihood_equals_formula():
    data, rng = make_event_data(30), np.random.default_rng(0)
    formula = "strata(site) + age + arm + arm:t + value(y) + arm:slope(y) + area(y) + (1 | id)"
    design = make_design(
        make_joint_model(formula, [CURVED_MARKER], baseline="weibull", entry="entry", nodes=60), data
    )
    coefficients = np.array(
        [rng.uniform(0.8, 1.5) if key.kind == "shape" else rng.normal(0, 0.2) for key in design.coefficients]
    )
    coefficients[[key.term == "age" for key in design.coefficients]] = 0.01
    by_name = {
        (key.kind, key.outcome, key.term): value
        for key, value in zip(design.coefficients, coefficients, strict=True)
    }
    effects = rng.normal(0, 0.3, (30, 3))

    def get_coefficient(outcome, term):
        return by_name.get(("coefficient", outcome, term), 0.0)

    def compute_expected(subject, b):
        arm, site = f"arm[{subject.arm}]", f"site[{subject.site}]"
        level = get_coefficient("y", "Intercept") + get_coefficient("y", arm) + b[0]
        trend = get_coefficient("y", "t") + get_coefficient("y", f"t:{arm}") + b[1]
        root, hinge = get_coefficient("y", "sqrt(t)"), get_coefficient("y", "pmax(t - 1, 0)")
        shape = by_name["shape", "death", site]

        def compute_log_rate(t):
            terms = {
                "Intercept": 1,
                site: 1,
                "age": subject.age,
                arm: 1,
                f"{arm}:t": t,
                "value(y)": level + trend * t + root * t**0.5 + hinge * max(t - 1, 0),
                f"{arm}:slope(y)": trend + root / 2 / t**0.5 + hinge * (t > 1),
                "area(y)": level * t
                + trend * t**2 / 2
                + root * t**1.5 / 1.5
                + hinge * max(t - 1, 0) ** 2 / 2,
            }
            linear = sum(get_coefficient("death", term) * x for term, x in terms.items())
            return np.log(shape) + (shape - 1) * np.log(t) + linear + b[2]

        integral = quad(
            lambda t: np.exp(compute_log_rate(t)), subject.entry + 1e-12, subject.end, points=[1]
        )[0]
        return (subject.status == "dead") * compute_log_rate(subject.end) - integral

    # The slope is infinite at 0, so its coefficients must not make the hazard infinite there.
    for index, key in enumerate(design.coefficients):
        if "slope" in key.term:
            by_name["coefficient", "death", key.term] = coefficients[index] = -0.3 * np.sign(
                get_coefficient("y", "sqrt(t)")
            )
    assert ("coefficient", "death", "arm[control]:t") not in by_name
    (event,) = design.events
    actual = compute_event_log_likelihood(
        event, coefficients, select_row_effects(design, event.rows, {"id": effects})
    )
    expected = list(map(compute_expected, data.drop_duplicates("id").itertuples(), effects, strict=True))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_trajectory_of_a_smooth_equals_the_outcome_predictor():
    marker = {"formula": "y ~ s(t, k=4) + arm + (1 + ns(t, 2) | id)"}
    design = make_design(
        make_joint_model("value(y) + slope(y) + area(y)", [marker]),
        make_event_data(30).assign(t=lambda frame: frame["t"] * (1 - frame.index % 5 / 20)),
    )
    frame, times = design.records[MAIN].frame.iloc[:1], np.linspace(0, 2.5, 2001)
    expected = design.encode("y", frame.iloc[[0] * len(times)].assign(t=times))[0].matrix
    value, slope, area = (
        term.predictor.matrix[0] for term in design.encode_hazard("death", frame, [2.5]).associations
    )
    np.testing.assert_allclose(value, expected[-1], atol=1e-12)
    np.testing.assert_allclose(slope, np.gradient(expected, times, axis=0, edge_order=2)[-1], atol=1e-5)
    np.testing.assert_allclose(area, np.trapezoid(expected, times, axis=0), atol=1e-3)


@pytest.mark.parametrize("baseline", ["weibull", "spline"])
def test_default_priors_do_not_depend_on_the_unit_of_time(baseline):
    """Equal standardised coefficients give hazards that differ by the unit's factor only."""
    model = make_joint_model("strata(arm) + age + value(y) + slope(y) + area(y)", [MARKER], baseline=baseline)
    data, log_hazards, notes = make_event_data(30), [], []
    for unit in 1, 365.25:
        prepared_model = load_and_prepare_model(
            model, data.assign(t=data["t"] * unit, end=data["end"] * unit)
        )
        design, priors = prepared_model.design, prepared_model.priors
        coefficients = priors.shift + priors.basis @ np.random.default_rng(0).uniform(
            0.5, 1, len(priors.shift)
        )
        log_hazards.append(
            compute_log_hazard(design.events[0].quadrature.hazard, coefficients, {}) + np.log(unit)
        )
        notes.append([note.distribution for note in priors.notes if note.key])
    np.testing.assert_allclose(*log_hazards, atol=1e-7)
    assert notes[0] == notes[1]
