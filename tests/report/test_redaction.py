"""No spelling of a comparison with an id, and no title or label, puts an id into the report."""

import re

import pytest
from small_studies import run_short_fit, simulate_growth_data

from longwise.api.fitting import load_and_prepare_model
from longwise.posterior.estimands.context import EstimandContext
from longwise.report.data_text import build_assumption_blocks
from longwise.report.privacy import PrivacyFilter

pytestmark = pytest.mark.filterwarnings("error:The report is incomplete")
DATA = simulate_growth_data(subject_count=12)
NUMERIC_IDS = DATA["id"].str[1:].astype(int) + 710
NUMERIC_DATA = DATA.assign(id=NUMERIC_IDS, chart=NUMERIC_IDS)


@pytest.mark.parametrize(
    ("term", "terms"),
    [
        ("I(id in [712, 715])", {}),
        ("I(`id`  not in c(712,715))", {}),
        ("I(id %in% (712, 715))", {}),
        ("I(712 == id | (id) == 715.0)", {}),
        ("I(id >= 712 & id <= 715)", {}),
        ("I(abs(id - 712) < 2)", {}),
        ("I(chart in [712, 715])", {}),
        ("I(id in {listed})", {"listed": "712, 715"}),
        ("I({who} in [712, 715])", {"who": "id"}),
        ("{flag}", {"flag": "I(id in [712, 715])", "unused": "I(id == 717)"}),
    ],
)
def test_numeric_ids_are_redacted_in_every_spelling(term, terms):
    formula = f"y ~ I(t > 2) + {term} + (1 | id)"
    prepared_model = load_and_prepare_model(formula, NUMERIC_DATA, terms=terms)
    privacy_filter = PrivacyFilter(EstimandContext(prepared_model, is_private=True))
    names = [privacy_filter(coefficient.term) for coefficient in prepared_model.design.coefficients]
    sources = list(map(privacy_filter.redact_source, [formula, *terms.values()]))
    assert not re.search(r"71\d", " ".join(names + sources))
    assert "I(t > 2)" in names
    assert "I(t > 2)" in sources[0]


def test_numeric_ids_are_redacted_in_prose_and_other_numbers_are_kept():
    labels = {
        "y": "Table 2. Without patients 3 and 11",
        "t": "Week 5, without 5 or 7",
        "arm": "Dose of 10 mg",
    }
    prepared_model = load_and_prepare_model(
        "y ~ t + arm + I(id in [5, 7]) + (1 | id)", DATA.assign(id=NUMERIC_IDS - 710), labels=labels
    )
    privacy_filter = PrivacyFilter(EstimandContext(prepared_model, is_private=True))
    assert [re.findall(r"\d+", privacy_filter(label)) for label in labels.values()] == [["2"], ["5"], ["10"]]


def test_text_ids_reach_no_file_or_file_name(tmp_path):
    first, second = 'I(id in ["s002", "s005"])', "I(id in ['s001', 's008'])"
    DATA.to_csv(tmp_path / "without_s009.csv", index=False)
    fit = run_short_fit(
        f"y ~ t * arm + {first} + {second} + (1 | id)",
        tmp_path / "without_s009.csv",
        priors={"coefficients": {first: "normal(mean=0, sd=3)"}},
        labels={"t": "Time (S004 was late)", "y": "y but for s003", "arm[drug]": "drug, as s007"},
        draws=20,
    )
    fit.save_report(tmp_path / "report")
    for path in (tmp_path / "report").rglob("[!.]*.*"):
        assert not re.search(r"(?i)s00\d", path.name + path.read_text("utf-8")), path.name
    terms = fit.report().tables["parameters"]["term"]
    assert terms[terms.str.contains("withheld")].nunique() == 2


def test_title_with_id_changes_file_name(tmp_path):
    quantity = {"title": "Without s003", "of": {"mean but for s004": "y"}, "vary": "t"}
    run_short_fit("y ~ t + (1 | id)", DATA, quantity=quantity, draws=20).save_report(tmp_path / "report")
    for path in (tmp_path / "report").rglob("[!.]*.*"):
        assert not re.search(r"s00\d", path.name + path.read_text("utf-8")), path.name


@pytest.mark.parametrize("is_ordered", [True, False])
def test_roles_are_stated_without_visit_of_one_subject(is_ordered):
    names = ["dosing", "recovery", "discharge", "review"]
    data = DATA.assign(visit=[names[index] for index in DATA["t"]])
    data.loc[3, "visit"] = "transplant"
    levels = {"visit": [*names, "transplant"]} if is_ordered else {}
    fit = run_short_fit("y ~ visit + arm + (1 | id)", data, time="visit", levels=levels, draws=20)
    text = " ".join(
        item
        for block in build_assumption_blocks(fit, EstimandContext(fit.prepared_model, is_private=True))
        for item in block.items
    )
    assert all(expected in text for expected in ("Subject: id", "Time: visit", "Arm: arm", "recovery"))
    assert "transplant" not in text


def test_crossed_groups_are_protected_where_no_subject_is_identified():
    data = DATA.assign(left=DATA["id"], right=[f"r{index % 13:03}" for index in DATA.index]).drop(
        columns="id"
    )
    prepared_model = load_and_prepare_model(
        "y ~ I(left in ['s001', 's002']) + (1 | left) + (1 | right)", data
    )
    assert not prepared_model.design.subject
    assert "s001" not in PrivacyFilter(EstimandContext(prepared_model, is_private=True))(
        prepared_model.design.coefficients[1].term
    )
