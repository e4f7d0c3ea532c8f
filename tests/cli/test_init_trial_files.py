"""`longwise init` on ADaM data sets and REDCap exports."""

import tomllib

import pyreadstat
import pytest
from trial_data import make_adam_data, make_redcap_export

from longwise import DataError
from longwise.api.fitting import load_and_prepare_model
from longwise.api.scaffold import write_scaffold


def draft_model(data, tmp_path, suffix="csv"):
    """Return the keys of the model file that `init` writes for `data`, and its design."""
    data_path, model_path = tmp_path / f"data.{suffix}", tmp_path / "model.toml"
    if suffix == "xpt":
        pyreadstat.write_xport(data, data_path)
    else:
        data.to_csv(data_path, index=False)
    write_scaffold(data_path, model_path)
    return tomllib.loads(model_path.read_text("utf-8")), load_and_prepare_model(model_path, None, None).design


@pytest.mark.parametrize("suffix", ["csv", "xpt"])
def test_adam_draft_is_mmrm_of_planned_visits(suffix, tmp_path):
    data = make_adam_data()
    keys, design = draft_model(data, tmp_path, suffix)
    (outcome,) = keys["outcome"]
    assert (outcome["formula"], outcome["residual"]) == (
        "CHG ~ AVISIT * (BASE + TRT01P)",
        "us(AVISIT | USUBJID)",
    )
    assert keys["reference"] == {"TRT01P": "Placebo"}
    expected = data.query("PARAMCD == 'FEV1' and ITTFL == ANL01FL == 'Y' and DTYPE == '' and 0 < AVISITN < 4")
    assert design.responses[0].y.tolist() == pytest.approx(expected["CHG"].tolist())
    assert design.roles.visit_order == ("Titration", "Maintenance", "Follow-up")
    assert (design.roles.subject, design.roles.time, design.roles.arm) == (("USUBJID",), "AVISIT", "TRT01P")


@pytest.mark.parametrize(
    ("dropped", "renamed", "formula", "visit_count"),
    [
        (["CHG"], {"TRT01P": "ARMCD"}, "AVAL ~ AVISIT * (BASE + ARMCD)", 3),
        (["CHG", "BASE"], {}, "AVAL ~ AVISIT * TRT01P", 4),
        (["CHG"], {"AVAL": "FEV", "BASE": "FEV_BL"}, "FEV ~ AVISIT * (FEV_BL + TRT01P)", 3),
        (["AVISITN"], {}, "CHG ~ AVISIT * (BASE + TRT01P)", 3),
        (["AVISIT"], {}, "CHG ~ factor(AVISITN) * (BASE + TRT01P)", 5),
    ],
)
def test_adam_draft_uses_available_columns(dropped, renamed, formula, visit_count, tmp_path):
    keys, design = draft_model(make_adam_data().drop(columns=dropped).rename(columns=renamed), tmp_path)
    assert keys["outcome"][0]["formula"] == formula
    assert len(design.responses[0].residual.visits) == visit_count


@pytest.mark.parametrize(("column", "cell"), [("TRT01P", "placebo"), ("CHG", "(1.5)"), ("PARAMCD", "fev1")])
def test_adam_draft_keeps_column_with_invalid_cell(column, cell, tmp_path):
    data = make_adam_data().astype({column: object})
    data.loc[data.query("ITTFL == 'Y' and AVISITN == 2").index[0], column] = cell
    with pytest.raises(DataError, match=column):
        draft_model(data, tmp_path)
    assert "CHG ~ AVISIT * (BASE + TRT01P)" in (tmp_path / "model.toml").read_text("utf-8")


def test_redcap_draft_uses_every_outcome_value(tmp_path):
    data = make_redcap_export()
    keys, design = draft_model(data, tmp_path)
    assert keys["redcap"]
    assert keys["outcome"][0]["formula"] == "score ~ redcap_event * treatment + (1 | study_no)"
    assert design.responses[0].y.tolist() == data["score"].dropna().tolist()
    assert design.roles.visit_order == ("baseline", "week_4", "week_12")


def test_redcap_export_is_valid_for_mmrm():
    keys = {"residual": "us(redcap_event | study_no)", "redcap": True, "where": "redcap_event != 'baseline'"}
    design = load_and_prepare_model(
        "score ~ age + redcap_event * treatment", make_redcap_export(), **keys
    ).design
    assert tuple(design.responses[0].residual.visits) == ("week_4", "week_12")
    assert len(design.responses[0].y) == 2 * 29


@pytest.mark.parametrize(("baseline_change", "expected_subject_count"), [(None, 29), (0.0, 27)])
def test_adam_draft_accounts_for_subjects_with_only_a_baseline(
    baseline_change, expected_subject_count, tmp_path
):
    data = make_adam_data().query("AVISITN == 0 or USUBJID not in ['01-002', '01-003']").copy()
    data.loc[data["AVISITN"] == 0, "CHG"] = baseline_change
    _, design = draft_model(data, tmp_path)
    assert design.records[""].frame["USUBJID"].nunique() == expected_subject_count
    assert ("whom `where` excludes: 2" in (tmp_path / "model.toml").read_text("utf-8")) == (
        baseline_change == 0
    )
