"""Translates the residual covariance terms of mmrm, brms and glmmTMB, for error messages."""

from longwise.formula.constants import split_arguments
from longwise.formula.syntax import SyntaxNode

_BRMS_STRUCTURES = {"unstr": "us", "cosy": "cs", "ar": "ar1"}
_MMRM_STRUCTURES = {"sp_exp": "car1"} | {
    name: name for name in ("us", "cs", "csh", "ar1", "ar1h", "toep", "toeph", "ad", "adh")
}


def format_residual_spelling(call: SyntaxNode) -> str | None:
    """Return the value of the key `residual` that `call` stands for, or None if it is no covariance term."""
    if call.value not in _BRMS_STRUCTURES | _MMRM_STRUCTURES:
        return None
    positional, keywords = split_arguments(call)
    visit, series, by = "visit", "id", keywords["by"].label if "by" in keywords else ""
    if positional and positional[0].operators == ("|",):
        visit_node, series_node = positional[0].children
        visit, series = visit_node.label, series_node.label
        if series_node.operators == ("/",):  # mmrm's `stratum / subject`
            by, series = (node.label for node in series_node.children)
    else:
        arguments = dict(zip(("time", "gr"), positional, strict=False)) | keywords
        labels = {name: node.label for name, node in arguments.items()}
        visit, series = labels.get("time", visit), labels.get("gr", series)
    return f"{(_BRMS_STRUCTURES | _MMRM_STRUCTURES)[call.value]}({visit} | {series}{by and f', by={by}'})"
