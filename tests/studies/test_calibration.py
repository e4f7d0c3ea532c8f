import io

import pytest
from study_models import STRUCTURES, TRIAL, TRIAL_PLAN, make_outcome

import longwise
from longwise.errors import ConvergenceWarning, LimitError, ModelError

RUN_OPTIONS = {"seed": 1, "chains": 1, "workers": 1, "progress": False}
PRIORS = {"coefficients": "normal(sd=1)", "residual.sd": "fixed(value=1)"}
INTERCEPT_MODEL = {"outcome": make_outcome("`$\\bad{<b>$` ~ 1"), "priors": PRIORS}


def test_correct_model_passes_and_misspecified_prior_fails():
    correct_result = longwise.calibrate(INTERCEPT_MODEL, subjects=3, replicates=40, **RUN_OPTIONS)
    assert correct_result.sound
    assert len(correct_result.summary) == 1  # the fixed sd has no rank
    misspecified_analysis = {"priors": PRIORS | {"coefficients": "normal(mean=2, sd=0.5)"}}
    with pytest.warns(ConvergenceWarning, match="NOT CALIBRATED"):
        result = longwise.calibrate(
            INTERCEPT_MODEL, subjects=3, replicates=20, analysis=misspecified_analysis, **RUN_OPTIONS
        )
    assert result.summary["mean_rank"].item() < 0.2
    result.figure().savefig(io.BytesIO())  # as mathtext, the name would raise
    assert "<b>$" not in result._repr_html_()


def test_unconverged_fits_are_counted_and_ranked():
    with pytest.warns(ConvergenceWarning, match="2 of 2 fits did NOT converge"):
        result = longwise.calibrate(
            *STRUCTURES["missing values"][:1],
            **STRUCTURES["missing values"][1],
            replicates=2,
            max_draws=100,
            **RUN_OPTIONS,
        )
    assert result.replicates.filter(like="rank").notna().all(axis=None)


@pytest.mark.filterwarnings("ignore:NOT CALIBRATED")  # four ranks are too few for a calibration test
def test_data_exceeding_size_limit_are_redrawn_and_counted():
    model = {
        "units": {"partner": {"within": "id", "counts": "partners"}},
        "outcome": [
            make_outcome("partners ~ 1", "poisson"),
            make_outcome("acts ~ 1", "poisson", per="partner"),
        ],
        "priors": {"coefficients": "normal(mean=2, sd=1)"},
    }
    result = longwise.calibrate(model, subjects=5, replicates=4, most_units=15, **RUN_OPTIONS)
    assert result.replicates["redrawn"].sum() > 0
    assert f"together {result.replicates['redrawn'].sum():.0f} times" in repr(result)
    assert "past the size limit" in repr(result)


def test_exceeding_max_redraws_raises(monkeypatch):
    monkeypatch.setattr("longwise.studies.calibration.MAX_REDRAWS", 3)
    large_count_model = TRIAL | {"priors": TRIAL["priors"] | {"coefficients": "normal(mean=9, sd=1)"}}
    with pytest.raises(LimitError, match="3 draws from the priors"):
        longwise.calibrate(large_count_model, **TRIAL_PLAN, **RUN_OPTIONS)


@pytest.mark.parametrize(
    ("priors", "pattern"),
    [
        ({}, "state coefficients, residual.sd"),
        ({"coefficients": "normal(sd=1)"}, "state residual.sd"),
        (PRIORS | {"coefficients": "flat()"}, "proper"),
    ],
)
def test_default_and_improper_priors_raise(priors, pattern):
    with pytest.raises(ModelError, match=pattern):
        longwise.calibrate(INTERCEPT_MODEL | {"priors": priors}, subjects=5, **RUN_OPTIONS)


def test_cutpoint_prior_that_depends_on_random_covariates_raises():
    priors = {"coefficients": "normal(sd=1)", "centred_cutpoints": "normal(sd=1)"}
    model = {"outcome": make_outcome("y ~ x", "ordinal", levels=[1, 2, 3]), "priors": priors}
    with pytest.raises(ModelError, match="same in every replicate"):
        longwise.calibrate(model, subjects=30, rows={"normal": {"x": {"sd": 1}}}, **RUN_OPTIONS)


def test_cli_uses_rows_of_model_data(run_cli, tmp_path):
    (tmp_path / "rows.csv").write_text("Dose\n0\n1\n2\n", encoding="utf-8")
    (tmp_path / "model.toml").write_text(
        'data = "rows.csv"\ncolumns = { x = "Dose" }\n[[outcome]]\nformula = "log(y) ~ x"\n'
        '[priors]\ncoefficients = "normal(sd=1)"\nresidual.sd = "fixed(value=1)"\n',
        encoding="utf-8",
    )
    options = "--replicates", 3, "--workers", 1, "--seed", 1
    command_result = run_cli(
        "study", "calibrate", tmp_path / "model.toml", "--out", tmp_path / "out", *options
    )
    assert command_result.status == 0
    assert "coefficient log(y) x" in command_result.out
