import math
import re

import pytest
from design_helpers import make_formula_model, make_survey_model

from longwise.errors import LimitError, ModelError
from longwise.spec import Model, load_model_spec, read_model

MODEL_TEXT = """
data = "data.csv"
[[outcome]]
formula = "y ~ t + (1 | id)"
[priors]
coefficients = "normal(mean=0, sd=10)"
"a:b".sd.y = "half_normal(sd=1)"
"""


def test_model_file_sets_base_directory_and_priors(tmp_path):
    (tmp_path / "m.toml").write_text(MODEL_TEXT, encoding="utf-8-sig")
    model = load_model_spec(str(tmp_path / "m.toml"), time_unit="days")
    assert (model.origin, model.base_directory, model.time_unit) == ("m.toml", tmp_path, "days")
    assert model.flatten_priors() == {
        ("coefficients",): "normal(mean=0, sd=10)",
        ("a:b", "sd", "y"): "half_normal(sd=1)",
    }
    assert Model.model_validate_json(model.model_dump_json()) == model


def test_formula_keywords_are_routed_to_outcome_or_model():
    model = load_model_spec("y ~ arm", known_sd="se", reference={"arm": "b"})
    assert model == load_model_spec(
        {"outcome": [{"formula": "y ~ arm", "known_sd": "se"}], "reference": {"arm": "b"}}
    )


@pytest.mark.parametrize(
    "keys",
    [
        make_survey_model(
            enrolled={"at_least_one": "acts", "where": "visit == 0"}, reference={"a": 1, "b": "1", "c": True}
        ),
        {"outcome": {"formula": "y ~ 1", "known_sd": math.inf}},
    ],
)
def test_model_round_trips_through_json(keys):
    model = load_model_spec(keys)
    assert Model.model_validate_json(model.model_dump_json()) == model


def make_model_with_outcome_keys(**keys):
    return {"outcome": [{"formula": "y ~ x"}, {"formula": "z ~ x", **keys}]}


def make_model_with_unit_keys(**keys):
    model = make_survey_model()
    model["units"]["partner"] |= keys
    return model


def make_model_with_acts_keys(**keys):
    model = make_survey_model()
    model["outcome"][2] |= keys
    return model


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"outcomes": []}, "unknown key 'outcomes'. Did you mean 'outcome'?"),
        ({"outcome": []}, "no outcome"),
        ({"outcome": [{"fromula": "y ~ x"}]}, "outcome 1: the key 'formula' is missing. Is 'fromula' meant"),
        (
            make_model_with_outcome_keys(famliy="poisson"),
            "outcome 2: unknown key 'famliy'. Did you mean 'family'?",
        ),
        (make_model_with_outcome_keys(family="possion"), "Did you mean 'poisson'?"),
        (make_model_with_outcome_keys(family=3), "outcome 2: family is 3: it must be text in quotes."),
        (make_model_with_outcome_keys(family="poisson", known_sd="s"), "belongs to the family gaussian"),
        (make_model_with_outcome_keys(known_sd=[1]), "a column's name in quotes, or one number"),
        (make_model_with_outcome_keys(total="n"), "'total' is for an outcome on units"),
        (make_model_with_outcome_keys(formula="y ~ 1"), "already an outcome"),
        (make_model_with_unit_keys(count={}), "units.partner: unknown key 'count'. Did you mean 'counts'?"),
        (
            make_model_with_unit_keys(counts=3),
            "units.partner.counts is 3: it must be text in quotes or a table of keys.",
        ),
        (make_model_with_unit_keys(type=None), "the key 'type'"),
        (make_model_with_acts_keys(per="partners"), "Did you mean 'partner'?"),
        (make_model_with_acts_keys(by="steady"), "must be the type"),
        (make_model_with_acts_keys(family="gaussian"), "no exact likelihood under the family gaussian"),
        (make_model_with_acts_keys(total={"pos": "a"}), "one for each type"),
        (make_model_with_acts_keys(formula="I(2 * acts) ~ 1"), "plain column"),
        (make_model_with_acts_keys(formula="acts ~ ar1(visit | partner)"), "cannot have a latent process"),
        (make_survey_model(enrolled=[{"at_least_one": ["act"]}]), "Did you mean 'acts'?"),
        (make_survey_model(enrolled=[{"at_least_one": ["acts"], "where": "visit = 0"}]), "write '=='"),
        (make_formula_model("y ~ (1 | id)", enrolled=[{"at_least_one": ["y"]}]), "family gaussian"),
        (make_formula_model("y ~ (1 | a/b)", enrolled=[{"at_least_one": ["y"]}]), "who the subjects are"),
        (make_formula_model("y ~ ar1(t | id)", "z ~ car1(u | id)"), "the same times and ids"),
        (make_formula_model("y ~ (1 | id)", independent=["ids"]), "Did you mean 'id'?"),
        (make_formula_model("y ~ x", priors={"id": {"sd": 2}}), "priors.id.sd: a prior is text"),
        (make_formula_model("y ~ x", time_unit="day"), "time_unit is 'day': it must be 'seconds'"),
        (
            make_formula_model("y ~ x", join={"people": {"on": "id", "shet": 1}}),
            "join.people: unknown key 'shet'",
        ),
    ],
)
def test_invalid_model_error_names_key(keys, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        Model(**keys)


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (b"data = data.csv", ModelError, "line 1"),
        (b"# \xe9", ModelError, "UTF-8"),
        (b"x = " + b"[" * 100_000, LimitError, "nested"),
        (b"#" * 2_000_000, LimitError, "limit"),
        (b"[[outcome]]\nformula = 'y ~'", ModelError, "m.toml: outcome 1: formula: "),
    ],
    ids=range(5),
)
def test_invalid_model_file_is_rejected(tmp_path, content, error, message):
    (tmp_path / "m.toml").write_bytes(content)
    with pytest.raises(error, match=message):
        read_model(tmp_path / "m.toml")


def test_text_that_is_neither_file_nor_formula_is_rejected():
    with pytest.raises(ModelError, match="needs a '~'"):
        load_model_spec("y = x")
