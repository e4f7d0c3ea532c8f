"""Posteriors with specified instead of sampled draws, so that estimands have known values."""

import numpy as np
import pandas as pd

from longwise.api.fit import Fit
from longwise.api.fitting import load_and_prepare_model
from longwise.inference.samples import Samples
from longwise.inference.settings import Settings
from longwise.model.parameters import list_parameters
from longwise.simulation.values import format_parameter_label


def make_known_fit(model, data, values, units=None, *, draws=4, jitter=0.0, effects=None, **keys):
    """Return a fit of two chains at `values`, keyed by parameter label. Others are 0, or 1 for an sd or shape.

    `jitter` is the sd of normal noise that is added to the coefficients.
    """
    prepared_model = load_and_prepare_model(model, data, units, **keys)
    labels = [format_parameter_label(parameter) for parameter in list_parameters(prepared_model.design)]
    assert set(values) <= set(labels), labels
    parameter_vector = [values.get(name, float(name.startswith(("sd", "shape")))) for name in labels]
    draw_values = np.tile(parameter_vector, (2, draws, 1)).astype(float)
    coefficient_count = len(prepared_model.design.coefficients)
    draw_values[..., :coefficient_count] += jitter * np.random.default_rng(0).normal(
        size=(2, draws, coefficient_count)
    )
    stored_effects = {
        name: np.tile(group_effects, (2, draws, 1, 1)) for name, group_effects in (effects or {}).items()
    }
    statistics = {"diverging": np.zeros((2, draws))}
    samples = Samples(
        Settings(seed=1),
        draw_values,
        np.ones(len(labels), bool),
        statistics,
        stored_effects,
        np.arange(draws),
        0,
    )
    return Fit(prepared_model, samples, {})


def make_visit_data(subject_count=40, visit_count=4):
    rng, subject_index = np.random.default_rng(3), np.repeat(np.arange(subject_count), visit_count)
    row_count = len(subject_index)
    return pd.DataFrame(
        {
            "id": [f"person{index:03}" for index in subject_index],
            "arm": np.where(subject_index % 2, "drug", "control"),
            "week": np.tile(2.0 * np.arange(visit_count), subject_count),
            "site": np.array(["a", "b", "c"])[subject_index % 3],
            "age": rng.normal(40, 8, subject_count)[subject_index],
            "y": rng.normal(size=row_count),
            "z": rng.normal(size=row_count),
            "n": rng.poisson(3, row_count) + 1,
            "m": rng.poisson(1, row_count),
            "b": rng.integers(0, 2, row_count),
        }
    )


def is_close_to_sample_mean(estimate, sample, tolerance=0.0):
    """Return whether `estimate` is within four standard errors plus `tolerance` of the mean of `sample`."""
    return abs(estimate - sample.mean()) < 4 * sample.std() / np.sqrt(len(sample)) + tolerance
