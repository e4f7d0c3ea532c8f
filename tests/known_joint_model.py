"""A small joint model with known parameters, and its probabilities by dense quadrature."""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.integrate import cumulative_trapezoid

from longwise.api.fit import Fit
from longwise.api.fitting import load_and_prepare_model
from longwise.inference.samples import Samples
from longwise.inference.settings import Settings
from longwise.model.parameters import list_parameters

INTERCEPT, SLOPE, EFFECT_SD, RESIDUAL_SD = 0.2, 0.3, 0.9, 1.2
# By event: the intercept, the coefficients of x and of value(y), and the shape.
HAZARDS = {"death": (-2.6, 0.5, 0.9, 1.4), "transplant": (-1.8, -0.4, -0.6, 0.7)}
EFFECT_GRID = np.linspace(-7, 7, 281)
PARAMETER_VALUES = {
    ("coefficient", "y", "Intercept"): INTERCEPT,
    ("coefficient", "y", "t"): SLOPE,
    ("sd", "y", "Intercept"): EFFECT_SD,
    ("sd", "y", ""): RESIDUAL_SD,
} | {
    (kind, name, term): value
    for name, values in HAZARDS.items()
    for kind, term, value in zip(
        ["coefficient"] * 3 + ["shape"], ["Intercept", "x", "value(y)", ""], values, strict=True
    )
}


def make_model(family="gaussian", formula="x + value(y)", names=tuple(HAZARDS), **event_keys):
    events = [
        {
            "name": name,
            "time": "end",
            "indicator": f"status == '{name}'",
            "formula": formula,
            "baseline": "weibull",
        }
        | event_keys
        for name in names
    ]
    outcome = {"formula": "y ~ t + (1 | id)", "family": family}
    return {"subject": "id", "time": "t", "outcome": outcome, "event": events}


def compute_log_hazard(name, x, effect, time):
    intercept, coefficient, association, shape = HAZARDS[name]
    marker = INTERCEPT + SLOPE * time + effect
    return np.log(shape) + (shape - 1) * np.log(time) + intercept + coefficient * x + association * marker


def integrate_hazards(x, effect, start, stop):
    """Return a grid of times, and by event the hazard per step and its integral, each (effects, times)."""
    u = np.linspace(max(start, 1e-30) ** 0.25, stop**0.25, 1501)
    rates = {
        name: np.exp(compute_log_hazard(name, x, effect[:, None], u**4)) * 4 * u**3 * (u[1] - u[0])
        for name in HAZARDS
    }
    return u**4, rates, {name: cumulative_trapezoid(rate, initial=0) for name, rate in rates.items()}


def compute_joint_density(rows, end, status="censored", family="gaussian", entry=0):
    """Return, on `EFFECT_GRID`, the prior mass times the likelihood of one subject's `rows` and follow-up."""
    x, measured = rows["x"].iloc[0], rows.dropna(subset="y")
    eta, y = (
        INTERCEPT + SLOPE * measured["t"].to_numpy() + EFFECT_GRID[:, None],
        measured["y"].to_numpy(float),
    )
    log_terms = (
        stats.norm.logpdf(y, eta, RESIDUAL_SD)
        if family == "gaussian"
        else stats.poisson.logpmf(y, np.exp(eta))
    )
    log_density = log_terms.sum(axis=1) + stats.norm.logpdf(EFFECT_GRID, 0, EFFECT_SD)
    if end > entry:
        log_density -= sum(
            integral[:, -1] for integral in integrate_hazards(x, EFFECT_GRID, entry, end)[2].values()
        )
    if status in HAZARDS:
        log_density += compute_log_hazard(status, x, EFFECT_GRID, end)
    return np.exp(log_density) * (EFFECT_GRID[1] - EFFECT_GRID[0])


def compute_incidence(name, x, landmark, horizon):
    """Return the cumulative incidence of `name` at each effect of `EFFECT_GRID`."""
    _, rates, integrals = integrate_hazards(x, EFFECT_GRID, landmark, landmark + horizon)
    return np.trapezoid(rates[name] * np.exp(-sum(integrals.values())))


def simulate_subjects(subject_count, seed, family="gaussian"):
    rng, frames = np.random.default_rng(seed), []
    for index in range(subject_count):
        x, effect = index % 2, rng.normal(0, EFFECT_SD, 1)
        times, _, integrals = integrate_hazards(x, effect, 0, 8)
        ends = {
            name: np.interp(rng.exponential(), integral[0], times, right=9)
            for name, integral in integrals.items()
        }
        status, end = min([*ends.items(), ("censored", rng.uniform(2, 8))], key=lambda item: item[1])
        t = np.arange(np.ceil(end))
        eta = INTERCEPT + SLOPE * t + effect
        y = rng.normal(eta, RESIDUAL_SD) if family == "gaussian" else rng.poisson(np.exp(eta))
        frames.append(
            pd.DataFrame({"id": f"s{index:03}", "t": t, "x": x, "y": y, "end": end, "status": status})
        )
    return pd.concat(frames, ignore_index=True)


def make_point_mass_fit(model, data, parameter_values=PARAMETER_VALUES):
    """Return a fit whose draws are all equal. Its stored effects are 100, so that any use of them is evident."""
    prepared_model = load_and_prepare_model(model, data)
    parameters = list_parameters(prepared_model.design)
    values = np.tile([parameter_values[key.kind, key.outcome, key.term] for key in parameters], (1, 100, 1))
    effects = {
        name: np.full((1, 100, len(group.labels), len(group.effects)), 100.0)
        for name, group in prepared_model.design.groups.items()
    }
    samples = Samples(
        Settings(chains=1), values, np.ones(len(parameters), bool), {}, effects, np.arange(100), 0
    )
    return Fit(prepared_model, samples, {})
