import numpy as np
import pytest

from longwise.posterior.estimands import disclosure


@pytest.mark.parametrize("has_single_subject_column", [False, True])
def test_screening_keeps_single_subject_directions(monkeypatch, has_single_subject_column):
    monkeypatch.setattr(disclosure, "_MAX_UNSCREENED_ENTRIES", 100)
    subjects, year = np.arange(200) // 4, 2000.0 + np.arange(200) % 4
    indicator = subjects == 7 if has_single_subject_column else subjects % 2
    matrix = np.column_stack([np.ones(200), year, year**2, 2 * year, indicator])
    directions = list(disclosure.find_single_subject_directions(matrix, subjects))
    changed_subjects = [set(subjects[np.abs(matrix @ direction) > 1e-3]) for direction in directions]
    assert changed_subjects == [{7}] * has_single_subject_column
