"""Small unbalanced data sets with every kind of column, the model structures to fit to them, and random priors."""

import numpy as np
import pandas as pd
from design_helpers import make_design

from longwise.families import FAMILIES


def _insert_missing_values(rng, values, missing_probability=0.12):
    return np.where(rng.random(len(values)) < missing_probability, np.nan, values)


def simulate_ragged_panel(rng, subjects=7):
    """Simulate subjects in clinics in sites, with missed visits, one or two rows per visit, and crossed raters."""
    rows = [
        (subject, t, repeat)
        for subject in range(subjects)
        for t in [0, *np.flatnonzero(rng.random(5) < 0.45) + 1]
        for repeat in range(1 + (rng.random() < 0.3))
    ]
    subject, t, repeat = np.array(rows).T
    row_count = len(t)
    frame = pd.DataFrame(
        {"id": subject, "t": t, "repeat": repeat, "site": subject % 2, "clinic": subject % 4}
    )
    frame["time"] = 3.0 * t + rng.uniform(0, 2, (subjects, 6))[subject, t]
    frame["rater"], frame["item"] = rng.permutation(row_count) % 4, rng.permutation(row_count) % 3
    frame["x"], frame["w"] = rng.normal(2, 1.5, row_count), rng.uniform(0.5, 2, row_count)
    for name, scale in ("y", 1.0), ("y2", 20.0), ("y3", 0.1):
        frame[name] = _insert_missing_values(rng, scale * rng.normal(3, 1, row_count))
    for name, mean in ("c", 0.5), ("c2", 2.5):
        frame[name] = _insert_missing_values(rng, rng.poisson(np.exp(rng.normal(mean, 1, row_count))))
    return frame.assign(patchy=frame["w"].mask((frame.index % 5 == 1) | (subject == 2)))


def _simulate_units(rng, visits, name, max_unit_count):
    """Simulate all units of each visit. At baseline, each subject's first unit has type neg and positive counts."""
    rows = [
        (row, status)
        for row, t in enumerate(visits["t"])
        for status in ["neg"] * int(t == 0)
        + list(rng.choice(["pos", "neg"], rng.integers(max_unit_count + 1)))
    ]
    units = pd.DataFrame(rows, columns=["row", "status"])
    units[name] = units.groupby("row").cumcount()
    units[["id", "t"]] = visits[["id", "t"]].to_numpy()[units["row"]]
    units["steady"] = rng.uniform(0, 1, len(units))
    for column in "acts", "safe":
        units[column] = rng.poisson(0.8, len(units)) + ((units["t"] == 0) & (units[name] == 0))
    for column in "score", "score2":
        units[column] = rng.normal(5, 2, len(units))
    return units


def _sample_listed_units(rng, units):
    listed = units.loc[rng.random(len(units)) < 0.55].drop(columns="row")
    listed["venue"], listed["age"] = np.arange(len(listed)) % 3, listed["steady"].mask(listed.index % 4 == 1)
    return listed.assign(
        **{name: _insert_missing_values(rng, listed[name], 0.2) for name in ("acts", "safe", "score")}
    )


def simulate_ragged_survey(rng, subjects=6, max_unit_count=4):
    """Simulate the visits and the tables of partners and friends. Some counts and some totals are missing."""
    visits = simulate_ragged_panel(rng, subjects)
    visits = visits.loc[(visits["repeat"] == 0) & (visits["t"] < 4)].reset_index(drop=True)
    partners, friends = (
        _simulate_units(rng, visits, "partner", max_unit_count),
        _simulate_units(rng, visits, "friend", 2),
    )

    def sum_by_visit(units, values):
        return np.bincount(units["row"], values, len(visits))

    for status in "pos", "neg":
        has_status = partners["status"] == status
        visits[f"n_{status}"] = sum_by_visit(partners, has_status)
        visits[f"total_{status}"] = _insert_missing_values(
            rng, sum_by_visit(partners, has_status * partners["acts"]), 0.2
        )
    visits["n"], visits["friends"] = sum_by_visit(partners, None), sum_by_visit(friends, None)
    visits["n_patchy"] = visits["n"].mask(visits.index % 4 == 1)
    visits["total"] = _insert_missing_values(rng, sum_by_visit(partners, partners["acts"]), 0.2)
    visits["total_safe"] = _insert_missing_values(rng, sum_by_visit(partners, partners["safe"]), 0.2)
    visits["total_calls"] = _insert_missing_values(rng, sum_by_visit(friends, friends["acts"]), 0.2)
    friends = _sample_listed_units(rng, friends)[["id", "t", "friend", "acts"]].rename(
        columns={"acts": "calls"}
    )
    return visits, {"partner": _sample_listed_units(rng, partners), "friend": friends}


def make_gaussian_outcome(formula, **keys):
    return {"formula": formula, **keys}


def make_poisson_outcome(formula, **keys):
    return {"formula": formula, "family": "poisson", **keys}


def make_acts_outcome(right_side, outcome="acts", **keys):
    return make_poisson_outcome(f"{outcome} ~ {right_side}", per="partner", **keys)


def make_model_spec(*outcomes, **keys):
    return {"outcome": list(outcomes), **keys}


_WITHIN = {"within": ["id", "t"]}
_UNTYPED = {"partner": {**_WITHIN, "counts": "n", "unlisted": {"steady": 0.3}}}
_TYPED = {"partner": _UNTYPED["partner"] | {"type": "status", "counts": {"pos": "n_pos", "neg": "n_neg"}}}
_BY_TYPE = {"pos": "total_pos", "neg": "total_neg"}
_AT_BASELINE = {"at_least_one": ["acts"], "where": "t == 0"}
_NEGATIVE_AT_BASELINE = {"at_least_one": ["acts"], "where": "t == 0 and status == 'neg'"}

STRUCTURES = {
    "no groups": make_model_spec(
        make_gaussian_outcome("y ~ x * t"), make_poisson_outcome("c ~ x + offset(log(w))")
    ),
    "no groups, gaussian": make_model_spec(make_gaussian_outcome("y ~ x + offset(w)")),
    "smooths": make_model_spec(
        make_gaussian_outcome("y2 ~ s(x, k=5, by=factor(site)) + (1 | id)"),
        make_poisson_outcome("c ~ s(time, k=4, period=7) + (1 | id) + (1 | rater)"),
    ),
    "smooths, gaussian": make_model_spec(make_gaussian_outcome("y ~ s(time, k=5) + (1 + t | id)")),
    "no coefficients": make_model_spec(make_poisson_outcome("c ~ 0 + (1 | id)")),
    "slopes, gaussian": make_model_spec(make_gaussian_outcome("y ~ t + (1 + t + x | id)")),
    "slopes, mixed": make_model_spec(
        make_gaussian_outcome("y2 ~ t + shared(x) + (1 + t | id)"),
        make_poisson_outcome("c ~ shared(x) + (1 + x | id)"),
    ),
    "independent slopes": make_model_spec(
        make_poisson_outcome("c ~ t + (1 + t || id)"), make_poisson_outcome("c2 ~ (1 + t || id)")
    ),
    "independent outcomes": make_model_spec(
        make_gaussian_outcome("y ~ (1 + t | id)"),
        make_poisson_outcome("c ~ (1 | id) + (1 | id:t)"),
        independent=["id"],
    ),
    "an outcome without groups": make_model_spec(
        make_poisson_outcome("c ~ (1 | id)"), make_gaussian_outcome("y ~ x")
    ),
    "known sd": make_model_spec(make_gaussian_outcome("y ~ x + (1 | id)", known_sd="w")),
    "deep nesting": make_model_spec(
        make_poisson_outcome("c ~ x + (1 + x | site) + (1 | clinic) + (1 + t | id) + (1 | id:t)")
    ),
    "deep nesting, gaussian": make_model_spec(
        make_gaussian_outcome("y ~ x + (1 | site/clinic) + (1 | id)"),
        make_gaussian_outcome("y3 ~ (1 + x | site) + (1 | id:t)"),
    ),
    "ar1": make_model_spec(
        make_poisson_outcome("c ~ t + ar1(t | id)"),
        make_poisson_outcome("c2 ~ ar1(t | id)"),
        make_gaussian_outcome("y2 ~ ar1(t | id)"),
    ),
    "ar1, gaussian": make_model_spec(
        make_gaussian_outcome("y ~ x + ar1(t | id)"), make_gaussian_outcome("y2 ~ ar1(t | id)")
    ),
    "var1": make_model_spec(
        make_poisson_outcome("c ~ t + (1 | id) + var1(t | id)"),
        make_poisson_outcome("c2 ~ var1(t | id)"),
        make_gaussian_outcome("y2 ~ (1 | id) + var1(t | id)"),
    ),
    "var1, gaussian": make_model_spec(
        make_gaussian_outcome("y ~ x + var1(t | id)"), make_gaussian_outcome("y2 ~ var1(t | id)")
    ),
    "var1 by a factor": make_model_spec(
        make_poisson_outcome("c ~ x + var1(t | id, by=site)"),
        {"formula": "c2 ~ var1(t | id, by=site)", "family": "negative_binomial"},
    ),
    "var1 with ar1 and car1": make_model_spec(
        make_poisson_outcome("c ~ var1(t | id) + car1(t | id)"),
        make_gaussian_outcome("y ~ var1(t | id) + ar1(t | id)"),
    ),
    "car1": make_model_spec(
        make_poisson_outcome("c ~ x + car1(time | id)"), make_gaussian_outcome("y3 ~ car1(time | id)")
    ),
    "car1, gaussian": make_model_spec(make_gaussian_outcome("y ~ (1 | id) + car1(time | id)")),
    "subjects and a process": make_model_spec(
        make_poisson_outcome("c ~ (1 + t | id) + ar1(t | id)"),
        make_gaussian_outcome("y ~ (1 | id) + ar1(t | id)"),
        independent=["ar1"],
    ),
    "groups above and below a process": make_model_spec(
        make_poisson_outcome("c ~ (1 + x | site) + (1 | id) + ar1(t | id) + (1 | id:t) + (1 | id:t:repeat)")
    ),
    "a group that crosses a process": make_model_spec(
        make_poisson_outcome("c ~ ar1(t | id) + (1 | id:rater) + (1 | t)")
    ),
    "crossed": make_model_spec(make_poisson_outcome("c ~ x + (1 | id) + (1 | rater) + (1 | item)")),
    "crossed slopes": make_model_spec(
        make_gaussian_outcome("y2 ~ x + (1 + t | id) + (1 + x | rater)"),
        make_poisson_outcome("c ~ (1 + t | id) + (1 | rater)"),
    ),
    "crossed, gaussian": make_model_spec(
        make_gaussian_outcome("y ~ x + (1 + t | id) + (1 + x | rater) + (1 | item)")
    ),
    "correlated residuals": make_model_spec(
        make_gaussian_outcome("y ~ x + (1 | id)"),
        make_gaussian_outcome("y2 ~ (1 | id)"),
        make_gaussian_outcome("y3 ~ t"),
        correlated_residuals=True,
    ),
    "correlated residuals, no groups": make_model_spec(
        make_gaussian_outcome("y ~ x"), make_gaussian_outcome("y2 ~ t"), correlated_residuals=True
    ),
    "correlated residuals, mixed": make_model_spec(
        make_gaussian_outcome("y ~ ar1(t | id)"),
        make_poisson_outcome("c ~ ar1(t | id)"),
        make_gaussian_outcome("y2 ~ (1 | rater)"),
        correlated_residuals=True,
    ),
    "all units listed": make_model_spec(
        make_acts_outcome("steady + (1 | id) + (1 | partner)"), units={"partner": _WITHIN}
    ),
    "units, no total": make_model_spec(
        make_acts_outcome("steady + (1 | id) + (1 | partner)"), units=_UNTYPED
    ),
    "units, gaussian": make_model_spec(
        make_gaussian_outcome("score ~ steady + (1 | id) + (1 | partner)", per="partner"),
        make_gaussian_outcome("score2 ~ (1 | partner)", per="partner"),
        make_gaussian_outcome("y ~ (1 | id)"),
        units=_UNTYPED,
        correlated_residuals=True,
    ),
    "total, no effects": make_model_spec(make_acts_outcome("steady", total="total"), units=_UNTYPED),
    "total, no unit effects": make_model_spec(
        make_acts_outcome("steady + (1 | id)", by="status", total="total"), units=_TYPED
    ),
    "total, unit effects alone": make_model_spec(
        make_acts_outcome("1 + (1 | partner)", total="total"), units=_UNTYPED
    ),
    "total, unit slopes": make_model_spec(
        make_acts_outcome("x + (1 + t | id) + (1 + steady | partner)", by="status", total="total"),
        units=_TYPED,
    ),
    "total over types, without by": make_model_spec(
        make_acts_outcome("status + (1 | id) + (1 + status | partner)", total="total"), units=_TYPED
    ),
    "a total for each type": make_model_spec(
        make_acts_outcome("shared(steady) + ar1(t | id) + (1 | partner)", by="status", total=_BY_TYPE),
        units=_TYPED,
    ),
    "both kinds of total": make_model_spec(
        make_acts_outcome("(1 | id) + (1 | partner)", by="status", total=_BY_TYPE),
        make_acts_outcome("(1 | id) + (1 | partner)", "safe", total="total_safe"),
        make_gaussian_outcome("score ~ (1 | partner)", per="partner"),
        units=_TYPED,
    ),
    "total, crossed": make_model_spec(
        make_acts_outcome("(1 | id) + (1 | item) + (1 | partner)", by="status", total="total"), units=_TYPED
    ),
    "groups of units": make_model_spec(
        make_acts_outcome("(1 | id) + (1 | id:venue) + (1 + steady | venue) + (1 | partner)"),
        make_poisson_outcome("c ~ (1 | id)"),
        units={"partner": _WITHIN},
    ),
    "missing covariates": make_model_spec(
        make_poisson_outcome("c ~ patchy + ar1(t | id)"), make_gaussian_outcome("y ~ (1 + patchy | id)")
    ),
    "missing covariates and counts of units": make_model_spec(
        make_acts_outcome("age + patchy + (1 | id) + (1 | partner)", total="total"),
        make_acts_outcome("(1 | id) + (1 | partner)", "safe", total="total_safe"),
        units={"partner": {**_WITHIN, "counts": "n_patchy", "unlisted": {"age": 0.5}}},
        enrolled=[_AT_BASELINE],
    ),
    "two unit tables": make_model_spec(
        make_acts_outcome("(1 | id) + (1 | partner)", total="total"),
        make_poisson_outcome("calls ~ (1 | id) + (1 | friend)", per="friend", total="total_calls"),
        units=_UNTYPED | {"friend": {**_WITHIN, "counts": "friends"}},
    ),
    "enrolment, no groups": make_model_spec(
        make_acts_outcome("x", total="total"), units=_UNTYPED, enrolled=[_AT_BASELINE]
    ),
    "enrolment, no total": make_model_spec(
        make_acts_outcome("(1 | id) + (1 | partner)"), units=_UNTYPED, enrolled=[_AT_BASELINE]
    ),
    "enrolment over visits, under a site": make_model_spec(
        make_acts_outcome("(1 | site) + (1 | partner)", total="total"),
        units=_TYPED,
        enrolled=[{"at_least_one": ["acts"], "where": "status == 'neg'"}],
    ),
    "the trial's shape": make_model_spec(
        make_poisson_outcome("n_pos ~ ar1(t | id)"),
        make_poisson_outcome("n_neg ~ ar1(t | id)"),
        make_acts_outcome("shared(steady) + ar1(t | id) + (1 | partner)", by="status", total="total"),
        make_acts_outcome(
            "shared(steady) + ar1(t | id) + (1 | partner)", "safe", by="status", total="total_safe"
        ),
        units=_TYPED,
        enrolled=[_NEGATIVE_AT_BASELINE, {"at_least_one": ["n_pos", "n_neg"], "where": "t == 0"}],
    ),
}

_POSITIVE_BOUNDS = {"truncate_below": 0.5, "censor_below": 0.8, "censor_above": 1.8, "truncate_above": 2}
_COUNT_BOUNDS = {"censor_below": 1, "censor_above": 4, "truncate_above": 400}
_WITH_ZEROS = [
    f"{kind}_{count}" for kind in ("zero_inflated", "hurdle") for count in ("poisson", "negative_binomial")
]
_FAMILIES = {
    **{name: ("w", {}, _POSITIVE_BOUNDS) for name in ("gaussian", "student_t", "log_normal", "gamma")},
    **{
        name: ("I(c + 1)", {}, {"truncate_below": 0, "censor_above": 3})
        for name in ("poisson", "negative_binomial")
    },
    **{name: ("c", {"zero": "x + (1 | id)"}, _COUNT_BOUNDS) for name in _WITH_ZEROS},
    "binomial": ("t", {"trials": 6}, {"censor_below": 1, "truncate_above": 5}),
    "bernoulli": ("I(c > 1)", {}, {}),
    "ordinal": ("t", {}, {}),
    "nominal": ("t", {}, {}),
    "beta": ("w", {"bounds": [0, 3]}, {}),
    "ordered_beta": ("t", {"bounds": [0, 6]}, {}),
    "beta_binomial": ("t", {"trials": 6}, {}),
    **{name: ("c", {"zero": "x + (1 | id)"}, {}) for name in ("hurdle_gamma", "hurdle_log_normal")},
}
for _name, (_response, _keys, _bounds) in _FAMILIES.items():
    _outcome = {"formula": f"{_response} ~ x + (1 | id)", "family": _name, **_keys}
    STRUCTURES[_name] = make_model_spec(_outcome, make_gaussian_outcome("y ~ (1 | id)"))
    if _bounds:
        STRUCTURES[f"{_name}, bounded"] = make_model_spec(_outcome | _bounds)
    _variants = {"weights": {"weights": "w"}}
    if FAMILIES[_name].dispersion_kernels:
        _variants = {"weights and dispersion": {"weights": "w", "dispersion": "x + (1 | id)"}}
    if "link" in FAMILIES[_name].setting_keys:
        _variants |= {link: {"link": link} for link in ("probit", "cloglog")}
    for _label, _variant in _variants.items():
        STRUCTURES[f"{_name}, {_label}"] = make_model_spec(_outcome | _bounds | _variant)
STRUCTURES["dispersion, crossed and serial"] = make_model_spec(
    make_gaussian_outcome("y ~ x + ar1(t | id)", dispersion="ar1(t | id) + (1 | rater)")
)
STRUCTURES["weights, ordinal and negative binomial"] = make_model_spec(
    {"formula": "t ~ x + (1 | id)", "family": "ordinal", "weights": "w"},
    {"formula": "c ~ x + (1 | id)", "family": "negative_binomial", "weights": "w"},
)
STRUCTURES["cutpoints alone"] = make_model_spec({"formula": "t ~ 1", "family": "ordinal"})
STRUCTURES["ordinal, crossed"] = make_model_spec(
    {"formula": "t ~ x + offset(w) + (1 | id) + (1 | rater)", "family": "ordinal"}
)


def build_random_design(model_spec, rng, **sizes):
    if "units" not in model_spec:
        return make_design(model_spec, simulate_ragged_panel(rng, **sizes))
    visits, tables = simulate_ragged_survey(rng, **sizes)
    return make_design(model_spec, visits, {name: tables[name] for name in model_spec["units"]})


def _draw_covariance_matrix(rng, blocks, unit_diagonal=False):
    """Return a random positive definite matrix, as nested lists, that is 0 between `blocks`."""
    size = sum(map(len, blocks))
    matrix = np.zeros((size, size))
    for block in blocks:
        factor = rng.normal(size=(len(block), len(block) + 3))
        matrix[np.ix_(block, block)] = factor @ factor.T / factor.shape[1]
    sd = np.sqrt(np.diag(matrix)) if unit_diagonal else np.ones(size)
    return (matrix / np.outer(sd, sd)).round(6).tolist()


def list_covariance_priors(rng, name, blocks, is_process=False):
    """Return one prior specification for each supported form of a covariance prior."""
    size, matrix_key = sum(map(len, blocks)), "innovation" if is_process else "covariance"
    choices = [
        {},
        {"sd": "half_normal(sd=2)"},
        {"sd": "uniform(lower=0.1, upper=3)"},
        {"sd": "normal(mean=1, sd=0.7)"},
        {"sd": "fixed(value=0.7)"},
        {"variance": "inverse_gamma(shape=2, scale=1.5)"},
        {"precision": "gamma(shape=2, rate=0.8)"},
        {matrix_key: f"inverse_wishart(df={size + 1.5}, scale={_draw_covariance_matrix(rng, blocks)})"},
        {matrix_key: f"fixed(value={_draw_covariance_matrix(rng, blocks)})"},
    ]
    if not is_process:
        choices.append({"precision": f"dwish(R={_draw_covariance_matrix(rng, blocks)}, df={size + 0.5})"})
    if any(len(block) > 1 for block in blocks):
        choices += [
            {"correlation": "lkj(eta=3)"},
            {"correlation": "lkj(eta=0.7)", "sd": "log_normal(meanlog=0, sdlog=1)"},
            {
                "correlation": f"fixed(value={_draw_covariance_matrix(rng, blocks, True)})",
                "sd": "exponential(rate=1)",
            },
        ]
    return [{f"{name}.{key}": text for key, text in choice.items()} for choice in choices]


def iterate_prior_choices(design, rng):
    """Yield the alternative prior specifications of each set of parameters. The first is the default."""
    if design.smooths:
        yield [{}, {"smooth_sd": "fixed(value=0.4)"}, {"smooth_sd": "log_normal(meanlog=0, sdlog=1)"}]
    if coefficient_count := sum(parameter.kind == "coefficient" for parameter in design.coefficients):
        last_coefficient = f"coefficients.*.{design.coefficients[coefficient_count - 1].term}"
        mean, covariance = (
            rng.normal(size=coefficient_count).round(3).tolist(),
            _draw_covariance_matrix(rng, [range(coefficient_count)]),
        )
        yield [
            {},
            {"coefficients": "normal(mean=0.5, sd=2)"},
            {"coefficients": "flat()"},
            {"coefficients": f"multivariate_normal(mean={mean}, covariance={covariance})"},
            {last_coefficient: "fixed(value=0.3)"}
            if len({coefficient.term for coefficient in design.coefficients}) > 1
            else {},
            {last_coefficient: "uniform(lower=-0.5, upper=0.8)"},
            {last_coefficient: "uniform(lower=-10000, upper=0.1)"},
            {last_coefficient: "half_cauchy(scale=1)", "coefficients": "student_t(df=4, scale=3)"},
        ]
    for name, group in design.groups.items():
        # Each level of `by` gets the same prior.
        blocks = [range(len(group.blocks[0]))] if group.by else group.blocks
        yield list_covariance_priors(rng, name, blocks, group.is_process)
        if group.is_process and not group.process.is_diagonal:
            texts = ["normal(mean=0.1, sd=0.3)", "uniform(lower=-0.6, upper=0.9)", "fixed(value=0.2)"]
            yield [{}, *({f"{name}.transition": text} for text in texts)]
        elif group.is_process:
            texts = ["beta(a=3, b=2)", "uniform(lower=0.2, upper=0.9)", "normal(sd=0.5)", "fixed(value=0.6)"]
            yield [{}, *({f"{name}.autocorrelation": text} for text in texts)]
    responses_with_sd = [
        index
        for index, response in enumerate(design.responses)
        if any(parameter.kind == "sd" for parameter in response.parameters)
    ]
    blocks = [tuple(map(responses_with_sd.index, members)) for members in design.correlated_residuals]
    blocks += [(i,) for i in range(len(responses_with_sd)) if not any(i in block for block in blocks)]
    if blocks:
        yield list_covariance_priors(rng, "residual", blocks)
