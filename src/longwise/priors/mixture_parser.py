"""Parses RBesT's notation for mixture priors, such as `mixnorm(inf=c(0.8, -49, 20), rob=c(0.2, -49, 88))`."""

import math
from collections.abc import Collection

from longwise.errors import ModelError
from longwise.formula.constants import evaluate_constant, evaluate_number, split_arguments
from longwise.formula.syntax import SyntaxNode
from longwise.priors.mixtures import LogGamma, LogitBeta, Mixture, MixtureComponent
from longwise.priors.scalars import Normal

# The values of `param`, the default first. Each letter names one of the two numbers that follow a weight.
_PARAMETERIZATIONS = {"mixnorm": ("ms", "mn"), "mixbeta": ("ab", "ms", "mn"), "mixgamma": ("ab", "ms", "mn")}
_PARAMETER_NAMES = {"m": "mean", "s": "sd", "n": "n", "a": "a", "b": "b"}
MIXTURE_FUNCTIONS = (*_PARAMETERIZATIONS, "robustify")
MAX_COMPONENT_COUNT = 20
_WEIGHT_SUM_TOLERANCE = 0.011  # allows for weights that were rounded to two decimals
_MAX_MAGNITUDE = 1e12


def parse_mixture(call: SyntaxNode) -> Mixture:
    """Build the mixture of a call to one of `MIXTURE_FUNCTIONS`."""
    return _parse_robustify(call) if call.value == "robustify" else _parse_components(call)[0]


def _parse_components(call: SyntaxNode) -> tuple[Mixture, float | None]:
    """Return the mixture and its `sigma`, the sd of one observation."""
    name, (positional, keywords) = call.value, split_arguments(call)
    parameterization = _PARAMETERIZATIONS[name][0]
    if "param" in keywords:
        parameterization = str(evaluate_constant(keywords.pop("param")))
        if parameterization not in _PARAMETERIZATIONS[name]:
            raise ModelError(f"'param' of {name} must be one of: {', '.join(_PARAMETERIZATIONS[name])}.")
    sigma = (
        _read_positive(keywords.pop("sigma"), "sigma") if name == "mixnorm" and "sigma" in keywords else None
    )
    usage = f"c(weight, {', '.join(_PARAMETER_NAMES[letter] for letter in parameterization)})"
    if positional or not keywords or {"w", "weight", "weights"} & keywords.keys():
        raise ModelError(f"name each component with a keyword, as in {name}(inf={usage}, rob={usage}).")
    if len(keywords) > MAX_COMPONENT_COUNT:
        raise ModelError(f"a mixture has at most {MAX_COMPONENT_COUNT} components, not {len(keywords)}.")
    weights, components = [], []
    for label, node in keywords.items():
        if not (node.kind == "list" or _is_call(node, ["c"])) or len(node.children) != 3:
            raise ModelError(f"the component '{label}' must be three numbers: {usage}.")
        weights.append(_read_positive(node.children[0], f"the weight of {label}"))
        first, second = map(evaluate_number, node.children[1:])
        components.append(_build_component(name, label, parameterization, first, second, sigma))
    if abs(sum(weights) - 1) > _WEIGHT_SUM_TOLERANCE:
        raise ModelError(f"the components' weights must sum to 1, not to {sum(weights):g}.")
    return Mixture(tuple(weight / sum(weights) for weight in weights), tuple(components)), sigma


def _parse_robustify(call: SyntaxNode) -> Mixture:
    """Add a component with `weight`, centred at `mean` and worth `n` observations (n + 1 for a beta)."""
    positional, keywords = split_arguments(call)
    sources = [*positional, *([keywords.pop("priormix")] if "priormix" in keywords else [])]
    if (
        len(sources) != 1
        or not _is_call(sources[0], _PARAMETERIZATIONS)
        or not {"weight", "mean"} <= keywords.keys() <= {"weight", "mean", "n", "sigma"}
    ):
        raise ModelError(
            "robustify takes a mixnorm, mixbeta or mixgamma; weight=; mean=; and optionally n= and sigma=."
        )
    name, (mixture, sigma) = sources[0].value, _parse_components(sources[0])
    weight = _read_positive(keywords["weight"], "weight")
    if weight >= 1:
        raise ModelError(f"'weight' must be below 1, not {weight:g}.")
    if "sigma" in keywords:
        if name != "mixnorm":
            raise ModelError(f"'sigma' applies to a mixnorm, not to a {name}. Leave it out.")
        sigma = _read_positive(keywords["sigma"], "sigma")
    sample_size = (_read_positive(keywords["n"], "n") if "n" in keywords else 1) + (name == "mixbeta")
    component = _build_component(name, "robust", "mn", evaluate_number(keywords["mean"]), sample_size, sigma)
    return Mixture(
        (*((1 - weight) * other_weight for other_weight in mixture.weights), weight),
        (*mixture.components, component),
    )


def _build_component(
    name: str, label: str, parameterization: str, first: float, second: float, sigma: float | None
) -> MixtureComponent:
    first_name, second_name = (f"the {_PARAMETER_NAMES[letter]} of {label}" for letter in parameterization)
    _check_range(second, second_name)
    if name == "mixnorm":
        _check_range(first, first_name, -_MAX_MAGNITUDE)
        if parameterization == "ms":
            return Normal(first, second)
        if sigma is None:
            raise ModelError(f"the component '{label}' needs sigma=, the sd of one observation.")
        return Normal(first, sigma / math.sqrt(second))
    _check_range(first, first_name)
    if parameterization == "ab":
        return LogitBeta(first, second) if name == "mixbeta" else LogGamma(first, second)
    if name == "mixgamma":
        sample_size = second if parameterization == "mn" else first / second**2
        return LogGamma(first * sample_size, sample_size)
    if first >= 1:
        raise ModelError(f"{first_name} is a probability, so it must be below 1, not {first:g}.")
    sample_size = second if parameterization == "mn" else first * (1 - first) / second**2 - 1
    if sample_size <= 0:
        raise ModelError(f"{second_name} must be below {math.sqrt(first * (1 - first)):g} at that mean.")
    return LogitBeta(first * sample_size, (1 - first) * sample_size)


def _is_call(node: SyntaxNode, names: Collection[str]) -> bool:
    return node.kind == "call" and node.value in names


def _read_positive(node: SyntaxNode, name: str) -> float:
    _check_range(value := evaluate_number(node), name)
    return value


def _check_range(value: float, name: str, minimum: float = 1 / _MAX_MAGNITUDE) -> None:
    if not minimum <= value <= _MAX_MAGNITUDE:
        raise ModelError(f"{name} must lie between {minimum:g} and {_MAX_MAGNITUDE:g}, not at {value:g}.")
