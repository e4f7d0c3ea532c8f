"""Every public function and `Fit` method documents exactly the parameters that it accepts."""

import inspect
import re
from annotationlib import Format

import pytest

import longwise
from longwise import derived
from longwise.api.studies import run_study
from longwise.evaluation.cross_validation.risks import RiskValidator
from longwise.evaluation.predictive_checks import check_model
from longwise.posterior.prediction.predict import Prediction
from longwise.posterior.prediction.risks import RiskPredictor

PUBLIC_FUNCTIONS = [
    member
    for member in (
        *(getattr(module, name) for module in (longwise, derived) for name in module.__all__),
        *(method for name, method in vars(longwise.Fit).items() if not name.startswith("_")),
    )
    if inspect.isfunction(member)
]
# These functions forward keywords to another callable, and document its keyword-only parameters too.
FORWARDING_TARGETS = {
    longwise.Fit.predict: Prediction,
    longwise.Fit.predict_risk: RiskPredictor,
    longwise.Fit.validate_risk: RiskValidator,
    longwise.Fit.checks: check_model,
    longwise.power: run_study,
}


def list_documented_parameters(docstring):
    """Return the names in the NumPy-style "Parameters" section that have a description."""
    section = docstring.partition("\nParameters\n----------\n")[2].partition("\n\n")[0]
    headings = re.findall(r"^(\S.*?)(?: : .*)?\n +\S", section, re.MULTILINE)
    return [name.lstrip("*") for heading in headings for name in heading.split(", ")]


def get_parameters(function):
    # Annotations are not evaluated, since some name types that are imported only for type checking.
    return inspect.signature(function, annotation_format=Format.STRING).parameters


def list_accepted_parameters(function):
    names = [name for name in get_parameters(function) if name != "self"]
    if function in FORWARDING_TARGETS:
        forwarded = get_parameters(FORWARDING_TARGETS[function]).values()
        names += [parameter.name for parameter in forwarded if parameter.kind is parameter.KEYWORD_ONLY]
    return names


def test_public_function_list_includes_functions_and_methods():
    assert {longwise.fit, longwise.simulate, longwise.Fit.save, derived.quantity} <= set(PUBLIC_FUNCTIONS)


def test_parameter_without_description_is_not_documented():
    docstring = "Summary.\n\nParameters\n----------\na : int\nb, c : str\n    Text.\n**keys\n    Text.\n\nd\n    Text."
    assert list_documented_parameters(docstring) == ["b", "c", "keys"]


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__qualname__)
def test_docstring_documents_every_parameter(function):
    docstring = inspect.getdoc(function)
    assert docstring
    assert sorted(list_documented_parameters(docstring)) == sorted(list_accepted_parameters(function))
