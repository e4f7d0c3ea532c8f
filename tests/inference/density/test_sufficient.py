"""Sufficient statistics give the same log density, gradient and effects as the original rows."""

import numpy as np
import pandas as pd
import pytest

from longwise.api.fitting import load_and_prepare_model
from longwise.inference.density.model_density import ModelDensity
from longwise.inference.density.target import DensityTarget


def simulate_long_panel():
    rng = np.random.default_rng(0)
    subject = np.repeat(np.arange(20), rng.integers(1, 60, 20))
    row_count = len(subject)
    frame = pd.DataFrame({"id": subject, "site": subject % 3, "visit": rng.integers(0, 3, row_count)})
    # constant for four subjects
    frame["year"] = 2020.0 + np.where(subject < 4, 0, rng.integers(0, 5, row_count))
    frame["x"], frame["sd"] = rng.normal(size=row_count), rng.uniform(0.5, 2, row_count)
    frame["y"] = rng.normal(size=20)[subject] + rng.normal(size=row_count)
    frame["w"] = np.where(rng.random(row_count) < 0.3, np.nan, rng.lognormal(size=row_count))
    return frame


@pytest.mark.parametrize(
    "outcomes",
    [
        [{"formula": "y ~ x + year"}],
        [{"formula": "y ~ x + offset(sd) + (1 + year | id) + (1 | site)"}],
        [{"formula": "y ~ x + (1 | id) + ar1(visit | id)", "known_sd": "sd"}],
        [{"formula": "y ~ shared(x) + (1 + x | id)"}, {"formula": "w ~ shared(x) + (1 | id)"}],
        [{"formula": "w ~ x + (1 | id)", "family": "log_normal"}],
    ],
)
def test_compression_preserves_density_gradient_and_effects(outcomes):
    prepared_model = load_and_prepare_model({"outcome": outcomes}, simulate_long_panel())
    original, compressed = (
        DensityTarget(
            ModelDensity(prepared_model.design, prepared_model.priors, allow_compression=allow_compression)
        )
        for allow_compression in (False, True)
    )
    assert len(compressed.density.design.records[""]) < len(prepared_model.design.records[""]) / 2
    position = np.random.default_rng(1).normal(0, 0.4, len(original.active_mask))
    gradients = np.zeros((2, len(position)))
    assert compressed.evaluate_log_density(position, gradients[0]) == pytest.approx(
        original.evaluate_log_density(position, gradients[1])
    )
    np.testing.assert_allclose(*gradients, rtol=1e-7, atol=1e-7)

    class ZeroGenerator:
        standard_normal = staticmethod(np.zeros)

    for name, expected_means in original.compute_effects(position, ZeroGenerator).items():
        np.testing.assert_allclose(
            compressed.compute_effects(position, ZeroGenerator)[name], expected_means, rtol=1e-6, atol=1e-8
        )
