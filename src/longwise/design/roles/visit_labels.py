"""Infers the order of text visits, and their baseline, from the labels."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from longwise.design.roles.names import split_words

_SUFFIX = r"(?: ?(?:test|treatment|intervention|therapy|op|dose|study|visit))?"
_SCREENING, _RUN_IN, _BASELINE, _MIDPOINT, _POST, _FOLLOW_UP, _END = range(7)
_PHASES = {
    _SCREENING: re.compile(rf"screen(?:ing)?{_SUFFIX}"),
    _RUN_IN: re.compile(r"run ?in"),
    _BASELINE: re.compile(rf"(?:base ?line|base|bl|pre|before){_SUFFIX}"),
    _MIDPOINT: re.compile(rf"(?:mid|during){_SUFFIX}"),
    _POST: re.compile(rf"(?:post|after){_SUFFIX}|end of treatment|eot"),
    _FOLLOW_UP: re.compile(rf"(?:follow ?up|fu){_SUFFIX}"),
    _END: re.compile(rf"(?:end(?: ?point| ?line| of study)?|final){_SUFFIX}"),
}
# A hyphen is a minus sign only at the start of a word: `Week -2`, but not `Week-2`.
_NUMBER = re.compile(r"((?:(?<![^\s(])-)?\d+(?:\.\d+)?)")
_COUNTS_BACKWARDS = re.compile(r"\b(?:before|pre|prior|ago|minus)\b")
_DAYS_PER_UNIT = {"hour": 1 / 24, "day": 1.0, "week": 7.0, "month": 30.4375, "year": 365.25}


def sort_visit_labels(labels: Sequence[str]) -> tuple[str, ...] | None:
    """Return `labels` from the earliest to the latest, or None unless they determine a unique order."""
    phases = {label: phase for label in labels if (phase := _get_phase(label)) is not None}
    numbered_labels = [label for label in labels if label not in phases]
    times = _parse_times(numbered_labels)
    # `End` can be the end of treatment or of follow-up, so it orders only the phases before `post`.
    if times is None or (
        _END in phases.values() and (numbered_labels or {_POST, _FOLLOW_UP} & set(phases.values()))
    ):
        return None
    keys: dict[str, tuple[float, ...]] = {label: (phase,) for label, phase in phases.items()}
    if numbered_labels and all(_get_phase(_NUMBER.sub("", label)) == _FOLLOW_UP for label in numbered_labels):
        if _FOLLOW_UP in phases.values():
            return None
        keys |= {label: (_FOLLOW_UP, *time) for label, time in times.items()}
    elif numbered_labels:
        if any(phase > _BASELINE for phase in phases.values()):  # `post` can precede or follow `Week 8`
            return None
        keys = {
            label: (0 if phase == _BASELINE else -math.inf, -math.inf, phase)
            for label, phase in phases.items()
        }
        keys |= {label: (*time, 0) for label, time in times.items()}
    return tuple(sorted(labels, key=keys.__getitem__)) if len(set(keys.values())) == len(labels) else None


def find_baseline_label(labels: Sequence[str]) -> str | None:
    """Return the unique label such as `Baseline` or `pre`; if there is none, the one such as `Week 0`."""
    baseline_labels = [
        label for label in labels if _get_phase(label) == _BASELINE or "(baseline)" in label.casefold()
    ]
    if len(baseline_labels) > 1:
        baseline_labels = [
            label for label in baseline_labels if label.casefold().startswith(("base", "bl"))
        ] or baseline_labels
    times = _parse_times([label for label in labels if _get_phase(label) is None]) or {}
    matches = baseline_labels or [label for label, time in times.items() if not any(time)]
    return matches[0] if len(matches) == 1 else None


def _get_phase(label: str) -> int | None:
    words = " ".join(split_words(label))
    return next((phase for phase, pattern in _PHASES.items() if pattern.fullmatch(words)), None)


def _parse_times(labels: Sequence[str]) -> dict[str, tuple[float, ...]] | None:
    """Return each label's numbers if `labels` share one pattern or differ only in the time unit, or else None."""
    times, patterns = {}, {}
    for label in labels:
        parts = _NUMBER.split(label.casefold().replace("\N{MINUS SIGN}", "-").replace("(baseline)", ""))
        times[label] = tuple(map(float, parts[1::2]))
        patterns[label] = tuple(text.strip(" _").removesuffix("s") for text in parts[::2])
        if not times[label] or _COUNTS_BACKWARDS.search(" ".join(split_words(label))):
            return None
    if len(set(patterns.values())) > 1:
        units = {label: "".join(pattern) for label, pattern in patterns.items()}
        if any(units[label] not in _DAYS_PER_UNIT or len(times[label]) > 1 for label in labels):
            return None
        return {label: (times[label][0] * _DAYS_PER_UNIT[units[label]],) for label in labels}
    # With several numbers, as in `Q4 2020` and `Q1 2021`, each must give the same order.
    for earlier, later in pairwise(sorted(times.values())):
        if any(first > second for first, second in zip(earlier, later, strict=True)):
            return None
    return times
