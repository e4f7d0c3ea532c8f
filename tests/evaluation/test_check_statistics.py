"""The statistics of the predictive checks, against direct calculations."""

import numpy as np

from longwise.evaluation.check_statistics import _compute_pairwise_correlations


def test_column_constant_on_complete_pairs_has_no_correlation():
    rng = np.random.default_rng(0)
    is_present = np.ones((30, 3), bool)
    is_present[20:, 1] = False
    x = rng.normal(size=(50, 30, 3)) * is_present
    x[:, :20, 0] = rng.normal(size=(50, 1))
    correlations = _compute_pairwise_correlations(x, is_present)
    assert np.isnan(correlations[:, 0, 1]).all()
    for column, item_count in (0, 30), (1, 20):
        expected = [np.corrcoef(draw[:item_count, column], draw[:item_count, 2])[0, 1] for draw in x]
        np.testing.assert_allclose(correlations[:, column, 2], expected)
