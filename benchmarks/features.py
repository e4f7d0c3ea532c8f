"""Benchmarks of reading every file format, and of fitting every kind of model."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from benchmarks import cases, inputs
from benchmarks.calls import Call
from benchmarks.cases import CaseFactory
from benchmarks.feature_table import Feature, print_feature_table
from benchmarks.file_writers import WRITERS
from benchmarks.inputs import VISIT_COUNT, make_model, simulate_panel, write_case
from benchmarks.measure import make_fit_call
from benchmarks.options import Options

DRAW_COUNT = 500


def write_simulated_case(options: Options, make_case: CaseFactory, subject_count: int) -> Path:
    return write_case(options.make_directory(), *make_case(subject_count, options.seed))


def _make_reading_call(file_name: str, options: Options, subject_count: int) -> Call:
    model = make_model(f"{cases.FIXED_FORMULA} + time + (1 | site/id)") | {"data": file_name}
    path = write_case(options.make_directory(), model, {})
    WRITERS[file_name](simulate_panel(subject_count, options.seed), str(path.with_name(file_name)))
    return Call("check", (path,))


def make_model_call(function: str, make_case: CaseFactory, options: Options, subject_count: int) -> Call:
    return Call(function, (write_simulated_case(options, make_case, subject_count),))


def make_short_fit_call(
    make_case: CaseFactory, options: Options, subject_count: int, method: str = "hmc"
) -> Call:
    path = write_simulated_case(options, make_case, subject_count)
    return make_fit_call(options, path, chains=1, draws=options.select_size(DRAW_COUNT, 20), method=method)


def _make_fit_features(factories: Mapping[str, CaseFactory]) -> dict[str, Feature]:
    return {
        name: Feature(partial(make_short_fit_call, make_case), (100, 1_000))
        for name, make_case in factories.items()
    }


_print_fit_table = partial(
    print_feature_table,
    method=f"One chain of {DRAW_COUNT} draws, from the data to the summary, warm-up included. A subject has up to "
    f"{VISIT_COUNT} visits, but 6 in the trial, 14 beside a death and 20 under `var1`. R passes a data frame. The "
    "command also writes its results, without the report.",
    has_ess=True,
)
_SPLINES = cases.make_panel_factory(
    "ns(time, df=5) * arm + scale(y2, by=id) + (1 + visit | id) + (1 | rater)"
)

SECTIONS: dict[str, Callable[[Options], None]] = {
    "reading": partial(
        print_feature_table,
        title="Reading",
        method=f"`check`, on a file of nine columns with {VISIT_COUNT} rows for each subject. The model uses seven.",
        features={name: Feature(partial(_make_reading_call, name), (200, 10_000)) for name in WRITERS},
    ),
    "design": partial(
        print_feature_table,
        title="Design",
        method="`check`: from the files to matrices and priors.",
        features={
            "splines, crossed": Feature(partial(make_model_call, "check", _SPLINES), (2_000, 20_000)),
            "trial": Feature(partial(make_model_call, "check", inputs.simulate_trial_case), (936, 9_360)),
        },
    ),
    "families": partial(_print_fit_table, title="Families", features=_make_fit_features(cases.FAMILIES)),
    "structures": partial(
        _print_fit_table, title="Structures", features=_make_fit_features(cases.STRUCTURES)
    ),
    "residuals": partial(
        _print_fit_table, title="Residual structures and `var1`", features=_make_fit_features(cases.RESIDUALS)
    ),
    "terms": partial(
        _print_fit_table,
        title="Terms, priors and missing covariates",
        features=_make_fit_features(cases.TERMS),
    ),
    "hazards": partial(_print_fit_table, title="Events", features=_make_fit_features(cases.EVENTS)),
    "samplers": partial(
        _print_fit_table,
        title="Samplers",
        features={
            **{
                f"Cowles's model, {method}": Feature(
                    partial(make_short_fit_call, cases.COWLES, method=method), (100, 1_000)
                )
                for method in ("hmc", "gibbs")
            },
            "trial, hmc": Feature(partial(make_short_fit_call, inputs.simulate_trial_case), (50, 200)),
        },
    ),
}
