import numpy as np
import pytest

from longwise.model.processes import PROCESSES

NOISE = np.array([[1, 0.9], [0.9, 1]])
DIAGONAL = np.diag([0.9, 0.2])


def test_ar1_innovation_over_two_steps_matches_closed_form():
    process = PROCESSES["ar1"]
    stationary = process.compute_stationary_covariance(NOISE, DIAGONAL)
    np.testing.assert_allclose(
        process.compute_innovation_covariance(stationary, DIAGONAL, 2), NOISE + DIAGONAL @ NOISE @ DIAGONAL
    )


def test_car1_process_noise_is_innovation_rate():
    process = PROCESSES["car1"]
    stationary = process.compute_stationary_covariance(NOISE, DIAGONAL)
    np.testing.assert_allclose(
        process.compute_innovation_covariance(stationary, DIAGONAL, 1e-7) / 1e-7, NOISE, rtol=1e-5
    )


@pytest.mark.parametrize("name", PROCESSES)
def test_infinite_gap_gives_stationary_distribution(name):
    process = PROCESSES[name]
    stationary = process.compute_stationary_covariance(NOISE, DIAGONAL)
    np.testing.assert_allclose(
        process.compute_innovation_covariance(stationary, DIAGONAL, np.inf), stationary
    )
    np.testing.assert_allclose(process.compute_process_noise(stationary, DIAGONAL), NOISE)
    assert not process.compute_transition(DIAGONAL, np.inf).any()


@pytest.mark.parametrize(
    ("elapsed", "date_unit", "is_expected_whole"),
    [(59 / 30.4375, "months", True), (2.2, "months", False), (2.05, "years", False), (2.05, None, False)],
)
def test_step_tolerance_depends_on_date_unit(elapsed, date_unit, is_expected_whole):
    assert PROCESSES["ar1"].convert_to_steps(np.array(elapsed), 2.0, date_unit) == (1, is_expected_whole)
