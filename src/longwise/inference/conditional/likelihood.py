"""Each subject's marginal likelihood at given globals, by importance sampling of its whitened effects."""

from collections.abc import Mapping

import numpy as np
from scipy.special import gammaln

from longwise.arrays import FloatArray, IntArray
from longwise.design import Design
from longwise.errors import ModelError
from longwise.families.base import get_weights
from longwise.inference.conditional.adaptation import fit_sites
from longwise.inference.conditional.density import ConditionalDensity
from longwise.inference.density.subjects import cluster_subjects
from longwise.model.parameters import ParameterValues
from longwise.priors.structure import Priors
from longwise.simulation.effects import draw_group_effects


class SubjectLikelihood(ConditionalDensity):
    """The effects of `shared_groups` are given to `set_globals`, and all others are integrated out."""

    def __init__(self, design: Design, priors: Priors, subject_index: IntArray) -> None:
        if cluster_subjects(design, subject_index).max() + 1 < len(np.unique(subject_index)):
            raise ModelError(
                "An [[enrolled]] rule sums over several subjects, so none can be left out alone. "
                "Name the rule's own subject as the subject."
            )
        super().__init__(design, priors, subject_index)
        # Groups that cross the tree within a subject are proposed from their prior.
        self._inner_groups = [group for group in self.crossed_groups if group.name not in self.shared_groups]
        dimension = np.bincount(self.z_subject, minlength=self.subject_count)
        # Student's t tails bound the weights. The higher the dimension, the closer to normal they must be.
        self._df = 4 + 4 * np.sqrt(dimension)
        proposal_constant = gammaln((self._df + 1) / 2) - gammaln(self._df / 2) - np.log(self._df / 2) / 2
        self._constants = _compute_log_constants(design, subject_index) - dimension * proposal_constant

    def set_globals(self, values: ParameterValues, crossed_effects: Mapping[str, FloatArray]) -> None:
        super().set_globals(values, crossed_effects)
        self._values = values

    def fit_sites(self, rng: np.random.Generator) -> None:
        """Fit the sites at the current global parameters. They determine the weights' variance, and not their mean."""
        fit_sites(self, rng)

    def draw_log_weights(self, rng: np.random.Generator, pair_count: int) -> FloatArray:
        """Return (pair_count, subjects) logs of independent unbiased estimates, each from an antithetic pair."""
        if not self._inner_groups and not len(self.z_subject):
            return np.tile(self.compute_log_densities(0.0) + self._constants, (pair_count, 1))
        log_weights, df = np.empty((pair_count, self.subject_count)), self._df[self.z_subject]
        for pair in log_weights:
            self.set_crossed_effects(
                {group.name: draw_group_effects(group, self._values, rng) for group in self._inner_groups}
            )
            z = rng.standard_t(df)
            log_tails = np.bincount(self.z_subject, np.log1p(z * z / df), self.subject_count)
            pair[:] = np.logaddexp(self.compute_log_densities(z), self.compute_log_densities(-z))
            pair += (self._df + 1) / 2 * log_tails
        return log_weights + self._constants - np.log(2)


def _compute_log_constants(design: Design, subject_index: IntArray) -> FloatArray:
    """The part of each subject's log likelihood that the kernel omits."""
    subject_count = int(subject_index.max()) + 1
    constants, remainder_subject = np.zeros(subject_count), np.full(len(design.remainders) + 1, subject_count)
    for response in design.responses:
        subjects = subject_index[design.records[response.table].row[response.records]]
        is_observed = ~np.isnan(response.y)
        data = {key: column[is_observed] for key, column in response.data.items()}
        terms = get_weights(response.y[is_observed], data) * (
            response.family.compute_log_constant(response.y[is_observed], data)
            + response.log_jacobian[is_observed]
        )
        constants += np.bincount(subjects[is_observed], terms, subject_count)
        remainder_subject[response.remainder] = subjects
    return (
        constants
        - np.bincount(remainder_subject[:-1], gammaln(design.remainders + 1), subject_count + 1)[
            :subject_count
        ]
    )
