"""Benchmarks of data simulation and of simulation studies."""

from collections.abc import Callable
from functools import partial

from benchmarks import inputs
from benchmarks.calls import Call
from benchmarks.feature_table import Feature, print_feature_table
from benchmarks.features import make_model_call
from benchmarks.inputs import VISIT_COUNT, ModelKeys, make_model, write_toml
from benchmarks.options import Options

_REPLICATE_COUNT = 20
_ARMS = {"arm": {"control": 1, "drug": 1}}
_ROWS = {"time": "time", "times": list(range(VISIT_COUNT)), "arms": _ARMS}
_COEFFICIENTS = {"Intercept": 1, "time": -0.05, "arm[drug]": 0, "time:arm[drug]": -0.1}
_FAMILY_VALUES = {"gaussian": {"sd residual": 0.5}, "negative_binomial": {"shape": 3}}

type Study = tuple[ModelKeys, ModelKeys]  # a model, and a plan without its subject count


def make_power_study(family: str = "gaussian", **plan_keys: object) -> Study:
    values = _COEFFICIENTS | {"sd id Intercept": 0.7} | _FAMILY_VALUES[family]
    plan = {"contrast": "time:arm[drug]", "rows": _ROWS, "values": values}
    return make_model("y ~ time * arm + (1 | id)", family), plan | plan_keys


def make_study_call(
    function: str, study: Study, options: Options, subject_count: int, **keywords: int
) -> Call:
    (model, plan), directory = study, options.make_directory()
    paths = (
        write_toml(directory / "model.toml", model),
        write_toml(directory / "plan.toml", plan | {"subjects": subject_count}),
    )
    return Call(function, paths, _get_study_keywords(options) | keywords)


def _get_study_keywords(options: Options) -> dict[str, int]:
    return {"replicates": options.select_size(_REPLICATE_COUNT, 2), "seed": options.seed, "workers": 1}


_EVENT = {"name": "death", "time": "years", "indicator": "died", "formula": "arm", "baseline": "weibull"}
_POWER_STUDIES: dict[str, Study] = {
    "power": make_power_study(),
    "power, with a decision rule, an interim look and null trials": make_power_study(
        success={"below": 0, "probability": 0.98},
        interim=[{"fraction": 0.5, "efficacy": 0.995, "futility": 0.3}],
    ),
    "power, with outcome-dependent dropout": make_power_study(
        dropout={"probability": 0.05, "center": 1, "previous": -0.5}
    ),
    "power of a hazard ratio": (
        {"event": [_EVENT]},
        {
            "contrast": {"hazard_ratio": "arm"},
            "follow_up": {"duration": 4, "accrual": 2, "loss_rate": 0.05},
            "rows": {"arms": _ARMS},
            "values": {"Intercept": -1.2, "shape": 1, "arm[drug]": -0.4},
        },
    ),
}
_CALIBRATION: Study = (
    make_model("y ~ time * arm + (1 + time | id)")
    | {
        "priors": {
            "coefficients": "normal(mean=0, sd=0.5)",
            "id.sd": "half_normal(sd=1)",
            "residual.sd": "half_normal(sd=1)",
        }
    },
    {"rows": _ROWS},
)
_FEATURES = {
    "simulate the trial": Feature(
        lambda options, count: Call("simulate_trial", keywords={"subjects": count, "seed": options.seed}),
        (936, 9_360),
    ),
    "prior checks of the trial": Feature(
        partial(make_model_call, "prior_checks", inputs.simulate_trial_case), (936, 9_360)
    ),
    **{
        name: Feature(partial(make_study_call, "power", study), (100, 500))
        for name, study in _POWER_STUDIES.items()
    },
    "calibrate": Feature(partial(make_study_call, "calibrate", _CALIBRATION), (100, 1_000)),
    "appendix-a": Feature(
        lambda options, count: Call(
            "appendix_a", keywords={"subjects": count} | _get_study_keywords(options)
        ),
        (12, 300),
    ),
}

SECTIONS: dict[str, Callable[[Options], None]] = {
    "studies": partial(
        print_feature_table,
        title="Simulation and studies",
        method=f"A study has {_REPLICATE_COUNT} replicates and one worker. Power is of a Gaussian model with subjects' "
        "intercepts, or of a Weibull model; calibration adds slopes. Appendix A makes three fits of each replicate.",
        features=_FEATURES,
    )
}
