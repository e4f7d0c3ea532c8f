"""The subject, time, visit order, baseline and arm that a model and its data determine."""

import json
from dataclasses import asdict
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from design_helpers import list_coefficient_terms, make_design

import longwise
from longwise.design import Roles, StoredDesign, build_design, extract_stored_design, load_tables
from longwise.design.roles.names import is_time_name, score_arm_name
from longwise.design.roles.visit_labels import find_baseline_label, sort_visit_labels
from longwise.errors import LongwiseError
from longwise.spec import load_model_spec


def make_trial(visits=(0, 4, 8), site_count=4, replicates=1):
    """Six patients in each site. `patient` restarts in each site, and `id` does not."""
    site, patient, visit, _ = (axis.ravel() for axis in np.indices((site_count, 6, len(visits), replicates)))
    rng, subject = np.random.default_rng(1), 6 * site + patient
    return pd.DataFrame(
        {
            "site": site,
            "patient": patient,
            "id": subject,
            "code": subject,
            "visit": np.array(visits)[visit],
            "x": visit,
            "day": visit,
            "eye": np.arange(len(site)) % 2,
            "rater": (subject + visit) % 5,
            "arm": np.where(patient % 2, "drug", "control"),
            "sex": np.where(patient < 3, "f", "m"),
            "age": rng.uniform(20, 80, 6 * site_count)[subject] + visit,
            "sleep_time": rng.normal(8, 1, len(site)),
            "stress": rng.normal(size=len(site)),
            "y": rng.normal(size=len(site)),
        }
    )


def get_roles(formula, data=None, **keys):
    return make_design(formula, make_trial() if data is None else data, **keys).roles


def rebuild_design(formula, data, stored):
    model = load_model_spec(formula)
    return build_design(model, load_tables(model, data), stored=stored)


@pytest.mark.parametrize("site_count", [2, 19, 20, 21, 40])
@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ("(1 | site/patient)", ("site", "patient")),
        ("(1 | site) + (1 | code)", ("code",)),
        ("ar1(visit | site) + (1 | code)", ("code",)),
    ],
)
def test_roles_do_not_depend_on_site_count(site_count, groups, expected):
    roles = get_roles(f"y ~ visit * arm + {groups}", make_trial(site_count=site_count))
    assert (roles.subject, roles.time, roles.baseline, roles.arm) == (expected, "visit", 0, "arm")


@pytest.mark.parametrize(
    ("right_side", "expected"),
    [
        ("(1 | code:day)", ("code",)),
        ("(1 | code/day)", ("code",)),
        ("x + (1 | code/x)", ("code",)),
        ("(1 | id/eye)", ("id",)),
        ("(1 | code) + (1 | day)", ("code",)),
        ("(1 | rater) + (1 | id)", ("id",)),
        ("arm + (1 | rater) + (1 | code)", ("code",)),
        ("ar1(eye | code:day)", ("code",)),
        ("(1 | rater) + (1 | code)", ()),
    ],
)
def test_subject_is_selected_among_several_groups(right_side, expected):
    assert get_roles(f"y ~ {right_side}", make_trial(replicates=2)).subject == expected


def test_group_of_replicates_at_one_time_is_no_subject():
    data = make_trial(replicates=2).assign(
        sample=lambda rows: rows.index // 2, year=lambda rows: rows["code"] % 3
    )
    assert get_roles("y ~ visit + (1 | code) + (1 | sample)", data).subject == ("code",)
    assert get_roles("y ~ x * arm + year + (1 | site) + (1 | code)", data).subject == ("code",)


def test_patient_who_changes_site_is_still_the_subject():
    data = make_trial()
    data.loc[0, "site"] = 3
    assert get_roles("y ~ (1 | site) + (1 | code)", data).subject == ("code",)


def test_roles_do_not_depend_on_term_or_row_order():
    data, terms = (
        make_trial(["pre", "post"]),
        ["sleep_time", "sex * visit", "arm * visit", "(1 | site/patient)"],
    )
    expected = get_roles("y ~ " + " + ".join(terms), data)
    assert (expected.time, expected.arm, expected.groups) == ("visit", "arm", ("sex",))
    for seed, order in enumerate(permutations(terms)):
        assert get_roles("y ~ " + " + ".join(order), data.sample(frac=1, random_state=seed)) == expected


@pytest.mark.parametrize(
    ("right_side", "expected"),
    [
        ("sleep_time + age + visit + (1 | id)", "visit"),
        ("sleep_time + age + (1 | id)", None),
        ("x * arm + sleep_time + (1 | id)", "x"),
        ("age + (1 + age | id)", "age"),
        ("age * arm + visit + (1 | id)", "age"),
        ("visit + stress + (1 + stress | id)", "visit"),
        ("visit * arm + stress * arm + (1 | id)", "visit"),
        ("factor(visit) * arm + (1 + day | id)", "visit"),
        ("x * arm + stress * arm + (1 | id)", None),
        ("offset(log(day + 1)) + (1 | id)", None),
        ("day + offset(log(day + 1)) + (1 | id)", None),
        ("visit + ar1(x | id)", "x"),
    ],
)
def test_time_follows_the_evidence(right_side, expected):
    assert get_roles(f"y ~ {right_side}").time == expected


def test_stated_time_and_arm_need_no_term():
    roles = get_roles("y ~ (1 | id)", make_trial(["pre", "post"]), time="visit", arm="sex")
    assert (roles.time, roles.visit_order, roles.baseline, roles.arm) == (
        "visit",
        ("pre", "post"),
        "pre",
        "sex",
    )


def test_covariate_that_interacts_with_time_is_a_group():
    design = make_design("y ~ visit * sex + (1 | id)", make_trial())
    assert (design.roles.arm, design.roles.groups) == (None, ("sex",))
    assert ['arm = "sex"' in warning for warning in design.warnings] == [True]


@pytest.mark.parametrize(
    "formula", ["y ~ arm + sex + age", "y ~ stress + (1 | id)", "y ~ visit * arm + (1 | id)"]
)
def test_no_warning_unless_required_role_is_missing(formula):
    assert make_design(formula, make_trial()).warnings == ()


def test_role_patterns_match_entire_names():
    assert all(map(is_time_name, ["week", "Days", "AVISITN", "visit_no", "StudyDay", "months_since_entry"]))
    assert not any(map(is_time_name, ["sleep_time", "age", "birth_year", "weekend", "reaction_time"]))
    assert all(map(score_arm_name, ["arm", "TRT01P", "ARMCD", "treatment_group", "Group", "study_arm"]))
    assert not any(
        map(score_arm_name, ["age_group", "prior_treatment", "drug_use", "farm", "treatment_days"])
    )


@pytest.mark.parametrize(
    ("labels", "baseline"),
    [
        (["pre", "post"], "pre"),
        (["Before", "After"], "Before"),
        (["Baseline", "Mid", "Endpoint"], "Baseline"),
        (["Pre-test", "Post-test", "Follow-up"], "Pre-test"),
        (["pre", "post", "follow-up 2", "follow-up 10"], "pre"),
        (["Week 2", "Week 12", "Week 100"], None),
        (["Week -4", "Week -2", "Week 0", "Week 2"], "Week 0"),
        (["Screening", "Baseline", "Week 2", "Week 12"], "Baseline"),
        (["Week -2", "Baseline", "Week 1"], "Baseline"),
        (["Baseline", "Day 10", "Week 2", "Month 1"], "Baseline"),
        (["1 month", "3 months", "12 months"], None),
        (["T0", "T1", "T10"], "T0"),
        (["Visit-1", "Visit-2"], None),
        (["Visit 1", "Visit 2 (baseline)", "Visit 3"], "Visit 2 (baseline)"),
    ],
)
def test_labels_determine_order_and_baseline(labels, baseline):
    for shuffled in labels[::-1], sorted(labels):
        assert sort_visit_labels(shuffled) == tuple(labels)
        assert find_baseline_label(shuffled) == baseline


@pytest.mark.parametrize(
    "labels",
    [
        ["a", "b"],
        ["End", "Follow-up"],
        ["spring", "autumn"],
        ["pre", "post", "Week 8"],
        ["Q4 2020", "Q1 2021"],
        ["2 days before", "9 days before"],
    ],
)
def test_ambiguous_labels_have_no_order(labels):
    design = make_design("y ~ visit + (1 | id)", make_trial(labels))
    assert (design.roles.visit_order, design.roles.is_time_ordered) == (None, False)
    assert ["levels.visit = [" in warning for warning in design.warnings] == [True]


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        (["start", "end"], ("start", "end")),
        (["end", "start"], None),
        (["post", "pre"], ("pre", "post")),
        (["Week 4", "Week 0", "Week 2"], ("Week 0", "Week 2", "Week 4")),
    ],
)
def test_declared_order_is_used_unless_alphabetical(categories, expected):
    data = make_trial(categories).astype({"visit": pd.CategoricalDtype(categories)})
    assert get_roles("y ~ visit + (1 | id)", data).visit_order == expected


@pytest.mark.parametrize(
    ("visits", "profile", "expected"),
    [
        ([-1, 0, 1], {}, 0),
        ([1, 2, 3], {}, None),
        ([1, 2, 3], {"visit": 1}, 1),
        (["Screening", "Week 1"], {}, None),
        (["a", "b"], {"visit": "b"}, "b"),
        (pd.to_datetime(["2020-01-01", "2020-02-01"]), {"visit": "2020-01-01"}, "2020-01-01"),
    ],
)
def test_baseline_follows_the_evidence(visits, profile, expected):
    roles = get_roles(
        "y ~ factor(visit) * arm + (1 | id)", make_trial(visits), profile=profile, time_unit="days"
    )
    assert roles.baseline == expected
    assert Roles.from_dict(json.loads(json.dumps(asdict(roles)))) == roles


def test_zero_of_a_centred_time_is_no_baseline():
    roles = get_roles("y ~ day_c * arm + (1 | id)", make_trial([-7, 0, 7]).rename(columns={"visit": "day_c"}))
    assert (roles.time, roles.baseline) == ("day_c", None)


def test_coefficients_follow_visit_order():
    data = make_trial(["Baseline", "Week 2", "Week 12"])
    design = make_design("y ~ visit + (1 | id)", data)
    assert list_coefficient_terms(design) == ["Intercept", "visit[Week 2]", "visit[Week 12]"]
    np.testing.assert_array_equal(design.responses[0].predictors[0].matrix[:, 2], data["visit"] == "Week 12")


def test_levels_order_any_factor():
    levels = {"visit": ["z", "unused", "a"], "sex": ["m", "f"], "day": [1, 0]}
    design = make_design("y ~ visit + sex + (0 + factor(day) | id)", make_trial(["a", "z"]), levels=levels)
    assert list_coefficient_terms(design) == ["Intercept", "visit[a]", "sex[f]"]
    assert [effect.term for effect in design.groups["id"].effects] == ["day[1]", "day[0]"]


@pytest.mark.parametrize("levels", [["none", "mild", "bad"], {"pain": ["none", "mild", "bad"]}])
def test_levels_order_an_ordinal_outcome(levels):
    data = pd.DataFrame({"pain": ["bad", "mild", "none"] * 4})
    (response,) = make_design("pain ~ 1", data, family="ordinal", levels=levels).responses
    assert list(response.y[:3]) == [3, 2, 1]


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ({"vist": ["pre", "post"]}, "levels.vist: .*Did you mean 'visit'"),
        ({"visit": ["pre", "Post"]}, "levels.visit does not list the level 'post'.*'Post'"),
        ({"visit": ["pre", "post", "pre"]}, "levels.visit lists 'pre' more than once"),
        ({"visit": []}, "levels.visit is empty"),
        ({"visit": "pre"}, "levels.visit is 'pre': it must be a list"),
        ({"stress": [1, 2]}, "'stress' enters as a number"),
        ({"sex": ["f"]}, "levels.sex does not list the level 'm'"),
    ],
)
def test_invalid_levels_are_rejected(levels, message):
    with pytest.raises(LongwiseError, match=message):
        make_design("y ~ visit + stress + (1 | id)", make_trial(["pre", "post"]), levels=levels)


def test_stored_levels_and_roles_are_used_unchanged():
    formula, data = "y ~ visit + (1 | id)", make_trial(["pre", "post"])
    format_1 = rebuild_design(formula, data, StoredDesign(None, None))
    assert (list_coefficient_terms(format_1), format_1.roles.visit_order) == (
        ["Intercept", "visit[pre]"],
        ("pre", "post"),
    )
    assert list_coefficient_terms(
        rebuild_design(formula, data, extract_stored_design(format_1))
    ) == list_coefficient_terms(format_1)
    assert list_coefficient_terms(
        make_design(formula, data, reference_design=format_1)
    ) == list_coefficient_terms(format_1)
    stored = StoredDesign(Roles(subject=("site",)), {"visit": ("pre", "post")})
    assert extract_stored_design(rebuild_design(formula, data, stored)) == stored


def test_new_rows_inherit_the_roles_of_the_fit():
    formula, data = "y ~ visit * arm + (1 | id)", make_trial()
    fitted = make_design(formula, data)
    assert (
        make_design(formula, data.tail(1), read_outcomes=False, reference_design=fitted).roles == fitted.roles
    )


def test_check_prints_the_roles():
    printed = repr(longwise.check("y ~ visit * arm + (1 | id)", make_trial(["pre", "post"])))
    for line in "Subject: id", "Time: visit", "Visit order: pre, post", "Baseline: visit = pre", "Arm: arm":
        assert f"- {line} (" in printed
