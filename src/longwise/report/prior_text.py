"""The report's Priors section: each prior, with the range that it finds plausible."""

from collections.abc import Iterator

import numpy as np

from longwise.errors import ModelError
from longwise.posterior.result import Posterior
from longwise.priors.parser import parse_prior
from longwise.priors.scalars import Distribution
from longwise.report.content import ReportBlock
from longwise.report.phrases import format_prior_group
from longwise.report.privacy import PrivacyFilter

_INTRODUCTION = (
    "A prior states which values of a parameter were plausible before the data were seen. The wider its range, "
    "the more the results rest on the data alone."
)
_DEFAULTS_SENTENCE = " The defaults favour no direction of effect, and are scaled to the data."
_SENSITIVITY_SENTENCE = " The section Checks shows how far each estimate depends on the priors."
_JOINTLY_TRUNCATED_KEYS = {"transition", "cutpoints"}  # To stable matrices, and to increasing values.


def build_prior_blocks(posterior: Posterior, privacy_filter: PrivacyFilter) -> Iterator[ReportBlock]:
    priors = privacy_filter.redact_table(posterior.priors)
    items = [
        f"{prior.applies_to[:1].upper()}{prior.applies_to[1:]}{format_prior_group(prior.key, posterior.design)}: "
        f"{prior.distribution}{', by default' * bool(prior.default and prior.key)}."
        + _describe_range(prior.key, prior.distribution)
        for prior in priors.itertuples()
    ]
    introduction = _INTRODUCTION + _DEFAULTS_SENTENCE * bool(priors["default"].any()) + _SENSITIVITY_SENTENCE
    yield ReportBlock(paragraphs=[introduction], items=items, files={"priors": priors})


def _describe_range(key: str, text: str) -> str:
    """Return a sentence with the central 95% range of a proper scalar prior, or "" for any other `text`."""
    if _JOINTLY_TRUNCATED_KEYS & set(key.split(".")):
        return ""
    try:
        prior = parse_prior("", text)
    except ModelError:  # The row describes a scale, or holds redacted text.
        return ""
    if not (isinstance(prior, Distribution) and prior.is_proper):
        return ""
    lower, upper = (float(f"{limit:.3g}") for limit in prior.quantile(np.array([0.025, 0.975])))
    is_representable = lower < upper and lower != 0 and upper < np.inf
    return f" It gives 95% probability to the range {lower:g} to {upper:g}." if is_representable else ""
