"""The adjustment of a mean for enrolment rules, which zero-truncate a sum of counts.

Given the random effects, a selected count with rate r has the mean r / (1 - exp(-S)) = r + r / (exp(S) - 1),
where S is the sum of the selected rates. The first term is the mean without the rule. The second, the
*adjustment*, lies between 0 and 1 for any variances, so a fixed lattice rule integrates it accurately.
"""

from functools import cache

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import LimitError, ModelError
from longwise.posterior.estimands.means.enrolment_integrand import (
    MAX_EXPLICIT_UNITS,
    EnrolmentIntegrand,
    RuleSelection,
)
from longwise.posterior.estimands.means.lattice import MAX_DIMENSIONS
from longwise.posterior.estimands.means.outcomes import find_count_response, find_response_keys
from longwise.posterior.estimands.means.predictor_distribution import (
    PredictorDistribution,
)
from longwise.posterior.estimands.means.reference_grid import ReferenceGrid, ResponseKey

_DRAW_BLOCK_SIZE = 64


class EnrolmentAdjustment:
    def __init__(self, reference_grid: ReferenceGrid) -> None:
        self.reference_grid, self.context = reference_grid, reference_grid.context
        self._get_rule_selection = cache(self._build_selection)

    def compute_adjustment(
        self, distribution: PredictorDistribution, response_key: ResponseKey, *, is_total: bool
    ) -> FloatArray:
        """Return the adjustment as (draws, profiles), of a mean or, if `is_total`, of a total over units."""
        result = np.zeros((len(distribution), len(self.reference_grid.profiles)))
        for profile_index in range(len(self.reference_grid.profiles)):
            count_key = (
                find_count_response(self.context, response_key, self.reference_grid.location)
                if is_total
                else response_key
            )
            if not self.context.design.responses[count_key.response_index].table and self._find_rules(
                count_key, profile_index
            ):
                result[:, profile_index] += self._integrate(
                    distribution, profile_index, count_key, response_key if is_total else None, is_total=False
                )
            if self.context.design.responses[response_key.response_index].table and self._find_rules(
                response_key, profile_index
            ):
                result[:, profile_index] += self._integrate(
                    distribution, profile_index, response_key, None, is_total=is_total
                )
        return result

    def _integrate(
        self,
        distribution: PredictorDistribution,
        profile_index: int,
        response_key: ResponseKey,
        factor_key: ResponseKey | None,
        *,
        is_total: bool,
    ) -> FloatArray:
        rule_adjustments = []
        for rule_index in self._find_rules(response_key, profile_index):
            integrand = EnrolmentIntegrand(self.reference_grid, profile_index)
            is_unit_level = bool(self.context.design.responses[response_key.response_index].table)
            selection = self.get_selection(rule_index, profile_index)
            count_selections = self._list_count_selections(selection, profile_index) if is_unit_level else []
            blocks = (
                distribution.select_draws(slice(start, start + _DRAW_BLOCK_SIZE))
                for start in range(0, len(distribution), _DRAW_BLOCK_SIZE)
            )
            adjustments = (
                integrand.compute_unit_adjustment(
                    block, response_key, selection, count_selections, is_total=is_total
                )
                if is_unit_level
                else integrand.compute_count_adjustment(block, response_key, selection, factor_key)
                for block in blocks
            )
            rule_adjustments.append(
                np.concatenate([adjustment.mean(axis=1, dtype=float) for adjustment in adjustments])
            )
        return np.sum(rule_adjustments, axis=0)

    def _list_count_selections(self, selection: RuleSelection, profile_index: int) -> list[RuleSelection]:
        """Return the selections of the rules on the numbers of the units that `selection` sums over."""
        design, location = self.context.design, self.reference_grid.location
        count_keys = [find_count_response(self.context, response_key, location) for response_key in selection]
        if not all(
            design.responses[count_key.response_index].family.is_additive for count_key in count_keys
        ) or any(design.responses[count_key.response_index].data for count_key in count_keys):
            raise ModelError(
                f"{location}: enrolled: a rule on units requires their counts to be plain poisson outcomes."
            )
        if self.reference_grid.averaged_unit_columns:
            raise ModelError(
                f"{location}: enrolled: a rule on units requires a value of "
                f"'{self.reference_grid.averaged_unit_columns[0]}' in `at`."
            )
        rule_indices = dict.fromkeys(
            rule_index
            for count_key in count_keys
            for rule_index in self._find_rules(count_key, profile_index)
        )
        return [self.get_selection(rule_index, profile_index) for rule_index in rule_indices]

    def _find_rules(self, response_key: ResponseKey, profile_index: int) -> list[int]:
        outcome = self.context.design.responses[response_key.response_index].outcome
        rule_indices = (
            index for index, rule in enumerate(self.context.rules) if rule.includes_outcome(outcome)
        )
        return [
            rule_index
            for rule_index in rule_indices
            if response_key in self.get_selection(rule_index, profile_index)
        ]

    def get_selection(self, rule_index: int, profile_index: int) -> RuleSelection:
        """Return the responses that the rule sums in one profile.

        For a rule over several visits, the subject is assumed to attend every selected visit in the data.
        """
        profile_time = self.reference_grid.profiles[profile_index].get(self.context.time or "")
        row_indices = self.reference_grid.get_row_indices(profile_index)
        return {
            response_key: mask
            for response_key, mask in self._get_rule_selection(rule_index).items()
            if mask[row_indices].any() and (response_key.time is None or response_key.time != profile_time)
        }

    def _build_selection(self, rule_index: int) -> RuleSelection:
        context = self.context
        location = self.reference_grid.location
        where = self.context.model.enrolled[rule_index].where
        response_keys = [
            response_key
            for name in context.rules[rule_index].outcomes
            for response_key in find_response_keys(context, name)
        ]
        if (
            len(
                {
                    context.design.responses[response_key.response_index].table
                    for response_key in response_keys
                }
            )
            > 1
        ):
            raise ModelError(
                f"{location}: enrolled: rule {rule_index + 1} sums over different tables. Remove the key `enrolled`."
            )
        response_keys += [
            response_key._replace(time=time)
            for time in self._list_selected_times(rule_index)
            for response_key in response_keys
        ]
        if len(response_keys) * (MAX_EXPLICIT_UNITS + 5) >= MAX_DIMENSIONS:
            raise LimitError(
                f"{location}: enrolled: rule {rule_index + 1} sums over too many visits. Remove the key `enrolled`."
            )
        return {
            response_key: self.reference_grid.evaluate_condition(where, response_key)
            if where
            else np.ones(len(self.reference_grid))
            for response_key in response_keys
        }

    def _list_selected_times(self, rule_index: int) -> list[object]:
        """Return the times of the rows that the rule selects, or [] if it selects one row per subject."""
        context, design = self.context, self.context.design
        is_rule_constraint = np.append(design.constraint_rules == rule_index, False)
        selected_rows = [
            design.records[response.table].row[
                response.records[is_rule_constraint[response.constraint_index]]
            ]
            for response in design.responses
        ]
        rows = np.unique(np.concatenate(selected_rows))
        if len(rows) <= is_rule_constraint.sum():
            return []
        if context.time is None:
            raise ModelError(
                f"{self.reference_grid.location}: enrolled: rule {rule_index + 1} sums over visits, "
                "which requires the key `time`."
            )
        return list(context.get_values(context.time).iloc[rows].dropna().unique())
