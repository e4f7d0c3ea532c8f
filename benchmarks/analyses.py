"""Benchmarks of everything that is computed from a stored fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from benchmarks import cases, inputs
from benchmarks.calls import Call, prepare_call
from benchmarks.cases import CaseFactory
from benchmarks.feature_table import Feature, print_feature_table
from benchmarks.features import DRAW_COUNT, make_short_fit_call
from benchmarks.options import Options
from benchmarks.worker import run_task

_STRATEGIES = ["missing_at_random", "jump_to_reference", "copy_reference", "copy_increments"]
_POISSON = cases.STRUCTURES["slopes, poisson"]
_POISSON_WITHOUT_SLOPES = cases.make_panel_factory("(1 | id)", "poisson", "slope")


@cache
def _store_fit(make_case: CaseFactory, options: Options, subject_count: int) -> Path:
    call, directory = make_short_fit_call(make_case, options, subject_count), options.make_directory()
    run_task(
        prepare_call, [replace(call, keywords={**call.keywords, "out": directory}).bind_output(directory)]
    )
    return directory


def _make_analysis_call(make_case: CaseFactory, call: Call, options: Options, subject_count: int) -> Call:
    directory = _store_fit(make_case, options, subject_count)
    match call.function:
        case "load":
            return replace(call, arguments=(directory,))
        case "compare":  # the argument is the other model's factory
            directories = directory, _store_fit(*call.arguments, options, subject_count)
            return Call("compare", directories, {"workers": 1} | ({"folds": 0} if options.tiny else {}))
    return replace(call, fit_directory=directory)


def _make_section(
    title: str, make_case: CaseFactory, subject_counts: tuple[int, int], calls: Mapping[str, Call]
) -> Callable[[Options], None]:
    return partial(
        print_feature_table,
        title=f"After a fit: {title}",
        method=f"From a stored fit of {DRAW_COUNT} draws, whose loading only the command counts.",
        features={
            name: Feature(partial(_make_analysis_call, make_case, call), subject_counts)
            for name, call in calls.items()
        },
    )


_COMMON_CALLS = {
    "load": Call("load"),
    "save": Call("save", keywords={"report": False}),
    "mean over subjects": Call("quantity", keywords={"vary": "arm", "over": "subjects"}),
    "effects": Call("effects"),
    "curves": Call("curves"),
    "predict": Call("predict"),
    "predict new subjects": Call("predict", keywords={"kind": "draw", "subjects": "new"}),
    "derived tables": Call("results"),
    "checks": Call("checks"),
    "report": Call("save_report"),
}
_POISSON_CALLS = _COMMON_CALLS | {
    "compare": Call("compare", (_POISSON_WITHOUT_SLOPES,)),
    "draws": Call("draws"),
    "plot": Call("plot"),
    "prior sensitivity, with 20 replicates of the checks": Call("checks", keywords={"replicates": 20}),
    "to_datatree, all groups": Call("to_datatree", ("all",)),
    "forecast from a landmark": Call("predict", keywords={"landmark": 2}),
}
_MMRM_CALLS = {
    "least-squares means": Call("quantity", keywords={"vary": ["visit", "arm"], "weights": "proportional"}),
    "estimands, four strategies": Call("estimand", keywords={"strategy": _STRATEGIES}),
    "tipping point, 11 deltas": Call(
        "estimand", keywords={"strategy": "jump_to_reference", "delta": [index / 5 for index in range(11)]}
    ),
    "20 imputed data sets": Call("imputed_data", (20,), {"strategy": "copy_reference"}),
    "report, with Word": Call("save_report", keywords={"format": "docx"}),
}
_JOINT_CALLS = {
    "hazard ratios": Call("hazard_ratios"),
    "survival curves": Call("survival"),
    "predict_risk": Call("predict_risk", keywords={"landmark": 2, "horizon": 3}),
    "validate_risk, without refits": Call(
        "validate_risk", keywords={"landmark": 2, "horizon": 3, "folds": 0}
    ),
    "checks": Call("checks"),
    "report": Call("save_report"),
}
_VAR1_CALLS = {name: Call(name) for name in ("cross_lags", "networks", "predict")}

SECTIONS: dict[str, Callable[[Options], None]] = {
    "analyses": _make_section("Poisson with slopes", _POISSON, (100, 1_000), _POISSON_CALLS),
    "trial-analyses": _make_section(
        "the trial",
        partial(inputs.simulate_trial_case, requests=True),
        (100, 936),
        _COMMON_CALLS | {"imputations": Call("imputations", keywords={"seed": 1})},
    ),
    "mmrm-analyses": _make_section("MMRM with dropout", cases.MMRM, (100, 1_000), _MMRM_CALLS),
    "joint-analyses": _make_section("a joint model", cases.JOINT, (100, 1_000), _JOINT_CALLS),
    "var1-analyses": _make_section("residual `var1`", cases.RESIDUAL_VAR1, (100, 1_000), _VAR1_CALLS),
    "stacked-analyses": _make_section(
        f"{cases.IMPUTATION_COUNT} stacked imputations",
        cases.STACKED_IMPUTATIONS,
        (100, 1_000),
        {"derived tables": Call("results"), "predict": Call("predict")},
    ),
}
