"""A trial's decision rule: success on a posterior probability, and interim looks for efficacy and futility."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from longwise.arrays import FloatArray
from longwise.errors import ModelError
from longwise.inference.settings import Settings
from longwise.studies.plan import PowerPlan

# A decision near a boundary b uses enough draws to expect this many beyond it. Monte Carlo error then inflates
# the probability of crossing by a few percent of itself at most.
_MIN_TAIL_DRAWS = 25
_BOUNDARY_MARGIN = 4  # in binomial standard errors


class Look(NamedTuple):
    """One analysis, of `fraction` of the subjects. The trial stops if the probability passes either boundary."""

    fraction: float
    efficacy: float | None  # success above this probability
    futility: float | None  # failure below this probability

    def is_success(self, probability: float) -> bool:
        return self.efficacy is not None and probability > self.efficacy

    def is_futile(self, probability: float) -> bool:
        return self.futility is not None and probability < self.futility

    def refine_settings(self, settings: Settings, probability: float, draw_count: int) -> Settings | None:
        """Return settings with more draws, if `draw_count` draws are too few to compare `probability` with a boundary."""
        required_counts = [
            _MIN_TAIL_DRAWS / min(boundary, 1 - boundary)
            for boundary in (self.efficacy, self.futility)
            if boundary is not None
            and abs(probability - boundary)
            < _BOUNDARY_MARGIN * math.sqrt(boundary * (1 - boundary) / draw_count)
        ]
        draws = min(math.ceil(max(required_counts, default=0) / settings.chains), settings.max_draws)
        return replace(settings, draws=draws) if draws * settings.chains > 1.5 * draw_count else None


@dataclass(frozen=True)
class DecisionRule:
    threshold: float
    sign: int  # 1 if success requires a contrast above `threshold`, and -1 if below
    looks: tuple[Look, ...]  # the last is the final analysis

    def compute_probability(self, draws: FloatArray) -> float:
        return float(np.mean(self.sign * (draws - self.threshold) > 0))

    def format_event(self, contrast_name: str) -> str:
        return f"P({contrast_name} {'>' if self.sign > 0 else '<'} {self.threshold:g})"

    def describe_looks(self) -> list[str]:
        lines = []
        for look in self.looks[:-1]:
            boundaries = [f"for efficacy above {look.efficacy:g}"] if look.efficacy else []
            boundaries += [f"for futility below {look.futility:g}"] if look.futility else []
            lines.append(
                f"At {100 * look.fraction:.3g}% of the subjects, with complete follow-up, the trial stops "
                f"{' and '.join(boundaries)}."
            )
        return lines


def build_decision_rule(plan: PowerPlan) -> DecisionRule | None:
    """Return the rule of `success` and `interim`, or None if success is a 95% interval that excludes no effect."""
    success = plan.success
    if success is None:
        if plan.interim:
            raise ModelError("interim needs a rule, as in success = { above = 0, probability = 0.975 }.")
        return None
    threshold = success.below if success.above is None else success.above
    if threshold is None or None not in (success.above, success.below):
        raise ModelError(
            "success: give exactly one of above and below, as in { above = 0, probability = 0.975 }."
        )
    looks = [Look(look.fraction, look.efficacy, look.futility) for look in plan.interim]
    if (np.diff([look.fraction for look in looks]) <= 0).any():
        raise ModelError("interim: each look's fraction must be above the previous one.")
    for number, look in enumerate(looks, 1):
        if look.efficacy is None and look.futility is None:
            raise ModelError(f"interim {number}: give efficacy, futility or both.")
        if (look.futility or 0) > (look.efficacy or 1):
            raise ModelError(
                f"interim {number}: futility, {look.futility:g}, exceeds efficacy, {look.efficacy:g}."
            )
    sign = -1 if success.above is None else 1
    return DecisionRule(threshold, sign, (*looks, Look(1.0, success.probability, None)))
