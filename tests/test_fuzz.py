"""Random formulas, priors and conditions, built into a design, succeed or raise `LongwiseError`.

`pytest -m slow -s tests/test_fuzz.py` runs each for LONGWISE_FUZZ_SECONDS (600), from LONGWISE_FUZZ_SEED (0).
"""

import os
import random
import signal
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import cache

import numpy as np
import pytest
from design_helpers import make_design, make_formula_model, make_survey_data, make_survey_model
from formula.test_arbitrary_text import ATOMS, CALL_TEMPLATES, DATA, FUNCTIONS, OPERATORS
from priors.test_parser import DISTRIBUTION_NAMES, KEYWORDS

from longwise.design.priors.resolution import resolve_priors
from longwise.errors import LongwiseError
from longwise.spec import load_model_spec

TIMEOUT_CPU_SECONDS = 10
NUMBERS = ["0", "1", "2", "3", "7", "0.5", "-1", "99", "1e-9", "1e18", "1e-320", "1e308", "1e999", "9" * 30]
SPECIAL_TOKENS = [
    *"()[]{},=`'\"\\#%.~|- \n\t\0",
    "é",
    "²",
    "٣",
    "\u2212",
    "\u202e",
    "\ud800",
    "``",
    "''",
    "NA",
    "df=",
]
VALID_TERMS = """x w t a b arm x:a a*b a/b (x+w+a)^2 {k} 0 factor(t) log(w) sqrt(w) I(x^2) I(t>1) center(day)
    offset(w) shared(x) poly(x,2,raw=TRUE) ns(x,df=3) bs(w,knots=[1.5],degree=1) scale(x,by=id) (1|id) (1+t|id)
    (0+b||id) (1|site/id) (1|id:b) ar1(t|id) car1(day|id)""".split()  # noqa: SIM905
VALID_CONDITIONS = [
    *("visit == 0", "visit in [0, 1]", "status not in ['pos']", "steady <= 1", "id != 'B'", "TRUE"),
    *("day >= '2020-01-01'", "!(visit > 0) | steady == 0", "log1p(visit) * 2 ^ n_pos < 9", "status == 'neg'"),
]
_SCALE_PRIORS = [
    *("half_normal(sd=#)", "half_t(df=#, scale=#)", "half_cauchy(scale=#)", "gamma(shape=#, rate=#)"),
    *("inverse_gamma(shape=#, scale=#)", "log_normal(meanlog=#, sdlog=#)", "exponential(rate=#)"),
]
_SCALAR_PRIORS = [
    *("normal(mean=#, precision=#)", "student_t(df=#, scale=#, location=#)", "cauchy(scale=#)", "flat()"),
    *("uniform(lower=0, upper=#)", "uniform(lower=#, upper=#)", "beta(a=#, b=#)", "fixed(value=#)"),
]
_MATRIX_PRIORS = [
    *("inverse_wishart(df=#, scale=#)", "inverse_wishart(df=#, mean=#)", "dwish(R=[[#, 0], [0, #]], df=#)"),
    *("wishart(df=#, scale=[[#, 0.5], [0.5, #]])", "fixed(value=[[#, 0], [0, #]])"),
]
VALID_PRIORS = {
    "coefficients": [*_SCALAR_PRIORS, "multivariate_normal(mean=[#, #, #, #], covariance=#)"],
    "coefficients.y": [*_SCALAR_PRIORS, "multivariate_normal(precision=[[#, 0], [0, #]])"],
    "ar1.autocorrelation": _SCALAR_PRIORS,
    **dict.fromkeys(
        ["id.sd", "id.sd.t", "residual.variance", "ar1.sd", "ar1.precision"], _SCALE_PRIORS + _SCALAR_PRIORS
    ),
    **dict.fromkeys(["id.covariance", "id.precision", "ar1.innovation"], _MATRIX_PRIORS + _SCALE_PRIORS),
    **dict.fromkeys(
        ["id.correlation", "ar1.correlation"], ("lkj(eta=#)", "fixed(value=#)", _MATRIX_PRIORS[-1])
    ),
}


def generate_expression(rng, atoms, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice(atoms)
    operand = generate_expression(rng, atoms, depth - 1)
    binary_expression = operand + rng.choice(OPERATORS) + generate_expression(rng, atoms, depth - 1)
    return rng.choice(
        [
            binary_expression,
            binary_expression,
            f"{rng.choice(FUNCTIONS)}({operand})",
            rng.choice(CALL_TEMPLATES) % operand,
        ]
    )


def mutate_text(rng, text, tokens):
    """Return `text` unchanged with probability 0.5, or else with substrings deleted, replaced, inserted or
    repeated.
    """
    while rng.random() < 0.5:
        start = rng.randrange(len(text) + 1)
        end = start + rng.choice([0, 1, 1, 2, 5])
        repeated = text[start:end] * rng.choice([2, 60, 3000])
        replacement = rng.choice(
            ["", repeated, *map(rng.choice, (SPECIAL_TOKENS, NUMBERS, OPERATORS, tokens))]
        )
        text = text[:start] + replacement + text[end:]
    return text


def generate_formula(rng):
    atoms = ATOMS + VALID_TERMS
    terms = [*rng.sample(VALID_TERMS, rng.randrange(4)), generate_expression(rng, atoms, rng.randrange(4))]
    left_side = rng.choice(["y", "y", "y", "log(w)", f"I({generate_expression(rng, ATOMS + NUMBERS)})"])
    return mutate_text(rng, f"{left_side} ~ {' + '.join(terms)}", atoms)


def build_from_formula(text):
    design = make_design(make_formula_model(text, terms={"k": "x + a"}, time_unit="days"), DATA)
    assert all(
        np.isfinite(predictor.matrix).all()
        for response in design.responses
        for predictor in response.predictors
    )
    resolve_priors(design, design.model.flatten_priors())


def generate_priors(rng):
    priors, tokens = {}, DISTRIBUTION_NAMES.split() + KEYWORDS.split()
    for key in rng.sample(list(VALID_PRIORS), rng.choice([1, 1, 2])):
        text = rng.choice(VALID_PRIORS[key if rng.random() < 0.9 else rng.choice(list(VALID_PRIORS))])
        while "#" in text:
            text = text.replace("#", rng.choice(rng.choice([NUMBERS, ["0.5", "4", "6"]])), 1)
        priors[mutate_text(rng, key, ATOMS) if rng.random() < 0.2 else key] = mutate_text(rng, text, tokens)
    return priors


@cache
def get_prior_test_design():
    return make_design(make_formula_model("y ~ t + (1 + t | id) + ar1(t | id)", "z ~ w + ar1(t | id)"), DATA)


def build_from_priors(priors):
    resolve_priors(get_prior_test_design(), load_model_spec("y ~ 1", priors=priors).flatten_priors())


def generate_condition(rng):
    atoms = [*VALID_CONDITIONS, *NUMBERS, "visit", "status", "steady", "id", "day", "acts", "total", "'pos'"]
    parts = [rng.choice(VALID_CONDITIONS), generate_expression(rng, atoms, rng.randrange(4))]
    return mutate_text(rng, rng.choice([" and ", " or "]).join(rng.sample(parts, rng.choice([1, 2]))), atoms)


def build_from_condition(text):
    visits, partners = make_survey_data()
    visits["day"] = visits["visit"].map({0: "2020-01-01", 1: "2020-02-01"})
    model = make_survey_model(enrolled=[{"at_least_one": ["acts"], "where": text}], time_unit="days")
    make_design(model, visits, {"partner": partners})


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("text", ["scale(1e308, by=id) > 0", "scale(1e200 * visit) >= 0"])
def test_overflowing_scale_is_rejected(text):
    with pytest.raises(LongwiseError, match="scale"):
        build_from_condition(text)


class CpuTimeout(BaseException):
    """A `BaseException`, so that `except Exception` does not catch it."""


@contextmanager
def limit_cpu_time(seconds):
    """Raise `CpuTimeout` after `seconds` of CPU time, which does not depend on the machine's load."""

    def raise_timeout(*_):
        raise CpuTimeout

    previous_handler = signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous_handler)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGPROF"), reason="needs a CPU timer, which Windows lacks")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("generate_input", "build_from_input"),
    [
        (generate_formula, build_from_formula),
        (generate_priors, build_from_priors),
        (generate_condition, build_from_condition),
    ],
    ids=["formula", "prior", "where"],
)
def test_arbitrary_input_succeeds_or_raises_longwise_error(generate_input, build_from_input):
    rng, result_counts, crashes = random.Random(int(os.getenv("LONGWISE_FUZZ_SEED", "0"))), Counter(), {}
    deadline, start_cpu_time = (
        time.monotonic() + float(os.getenv("LONGWISE_FUZZ_SECONDS", "600")),
        time.process_time(),
    )
    while time.monotonic() < deadline:
        fuzz_input = generate_input(rng)
        try:
            with limit_cpu_time(TIMEOUT_CPU_SECONDS):
                build_from_input(fuzz_input)
            result_counts["accepted"] += 1
        except LongwiseError:
            result_counts["rejected"] += 1
        except (Exception, CpuTimeout) as error:
            result_counts["crashed"] += 1
            last_frame = [
                frame
                for frame in traceback.extract_tb(error.__traceback__)
                if "site-packages" not in frame[0]
            ][-1]
            if (key := (last_frame.filename, last_frame.lineno)) not in crashes:
                crashes[key] = (
                    f"{fuzz_input!a:.300} gave {error!a:.200} at {last_frame.filename}:{last_frame.lineno}"
                )
                print(crashes[key], flush=True)
    print(
        f"{result_counts.total():,} inputs in {time.process_time() - start_cpu_time:.0f} CPU s: {dict(result_counts)}"
    )
    assert not crashes, "\n".join(crashes.values())
    assert result_counts["accepted"] > 0
    assert result_counts["rejected"] > 0
