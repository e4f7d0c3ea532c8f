"""`longwise report --format docx`"""

import zipfile

import docx
import pytest
from known_posteriors import make_visit_data
from small_fits import run_small_fit

from longwise import ModelError

MARKUP = '<w:b/> & {PAGE} "x" \x07'


@pytest.fixture(scope="module")
def fit():
    keys = {
        "labels": {"arm[drug]": MARKUP},
        "quantity": {"title": "Without person001", "compare": "arm", "vary": "week", "weights": "equal"},
        "where": "id != 'person002'",
    }
    return run_small_fit("y ~ week * arm + (1 | id)", make_visit_data(), draws=20, **keys)


def read_xml(path):
    with zipfile.ZipFile(path) as archive:
        return "".join(archive.read(name).decode() for name in archive.namelist() if name.endswith(".xml"))


def test_document_has_methods_tables_and_figures_without_ids(fit, tmp_path):
    fit.save_report(tmp_path, format="docx")
    document, report = docx.Document(tmp_path / "report.docx"), fit.report()
    assert report.methods in [paragraph.text for paragraph in document.paragraphs]
    assert len(document.inline_shapes) == len(report.figure_names)
    assert "NOT CONVERGED" in document.sections[0].header.paragraphs[0].text

    header, *rows = ([cell.text for cell in row.cells] for row in document.tables[0].rows)
    wide = fit.results()[0].wide
    assert header[1:] == [name.replace("\x07", "\N{REPLACEMENT CHARACTER}") for name in wide.columns]
    assert any(MARKUP[:-1] in name for name in header)
    assert [row[1:] for row in rows if len(set(row)) > 1] == wide.to_numpy().tolist()

    xml = read_xml(tmp_path / "report.docx")
    assert "person0" not in xml
    assert str(tmp_path) not in xml


def test_new_report_removes_document_that_named_participants(fit, tmp_path, run_cli):
    fit.save(tmp_path, report=False)
    assert "report.docx" in run_cli("report", str(tmp_path), "--format", "docx", "--subjects").out
    assert "Confidential" in read_xml(tmp_path / "report.docx")
    run_cli("report", str(tmp_path))
    assert not (tmp_path / "report.docx").exists()


def test_unknown_format_is_rejected(fit, tmp_path):
    with pytest.raises(ModelError, match="html, docx"):
        fit.save_report(tmp_path, format="odt")
