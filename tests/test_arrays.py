import numpy as np
import pytest

from longwise import arrays


@pytest.mark.parametrize("row_count", [2, 8, 9, 51])
def test_blocked_r_factor_has_cross_products_of_matrix(monkeypatch, row_count):
    monkeypatch.setattr(arrays, "_QR_BLOCK_ENTRIES", 1)
    matrix = np.random.default_rng(1).normal(size=(row_count, 4))
    factor = arrays.compute_r_factor(matrix.__getitem__, matrix.shape)
    assert factor.shape == (min(row_count, 4), 4)
    assert not np.tril(factor, -1).any()
    np.testing.assert_allclose(factor.T @ factor, matrix.T @ matrix, atol=1e-12)
