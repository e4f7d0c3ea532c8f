import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from file_modes import list_shared_paths
from small_studies import run_short_fit, simulate_growth_data, write_study

import longwise
from longwise.posterior import estimands
from longwise.report import canvas, document, page
from longwise.report.content import ReportTable

pytestmark = pytest.mark.filterwarnings("error:The report is incomplete")
SCRIPT = "<script>alert(1)</script>"
LEVELS = [SCRIPT, r"$\frac{a$ and $5", "=1+1", "_São Tomé 東京", "very long name " * 20]
OUTLIER = 98765.4321


class ParsedPage(HTMLParser):
    def __init__(self, output_directory):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed((output_directory / "report.html").read_text("utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self.texts.append(data)


def read_report_files(output_directory):
    paths = [
        output_directory / "report.html",
        *output_directory.glob("tables/*"),
        *output_directory.glob("figures/*.svg"),
    ]
    return "\n".join(path.read_text("utf-8") for path in paths)


@pytest.fixture(scope="module")
def fit(tmp_path_factory):
    """A fit with markup in names, a single-subject level, an outlier, an id in a formula and a private path."""
    data = simulate_growth_data(subject_count=40)
    subject_index = data["id"].str[1:].astype(int)
    data["id"] = "PID" + data["id"]
    data["site"] = np.where(subject_index == 3, "Smallville", np.array(LEVELS)[subject_index % 5])
    data["arm"] = data["arm"].replace({"drug": "$<b>drug$", "control": "_control"})
    data.loc[5, "x"], data.loc[9, "y"], data.loc[20, "x"] = OUTLIER, np.nan, np.nan
    path = tmp_path_factory.mktemp("secret-folder") / "visits.csv"
    path.write_text(data.to_csv(index=False).replace("\n", "\n,,,,,,\n", 2), "utf-8")
    formula = "y ~ t * arm + site + I(id == 'PIDs007') + (1 + t | id)"
    return run_short_fit(
        {"outcome": [{"formula": formula}, {"formula": "x ~ t + (1 | id)"}], "data": str(path)}, draws=20
    )


@pytest.fixture(scope="module")
def output_directory(fit, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "fit"
    fit.save(path)
    return path


@pytest.fixture(scope="module")
def small_fit():
    return run_short_fit("y ~ t + (1 | id)", simulate_growth_data(subject_count=4), draws=20)


def test_user_text_is_escaped(output_directory):
    parsed_page = ParsedPage(output_directory)
    assert {SCRIPT, LEVELS[1], LEVELS[3]} <= set(parsed_page.texts)
    assert not {"script", "b", "link", "img", "iframe"} & {tag for tag, _ in parsed_page.elements}
    assert "$&lt;b&gt;drug$" in next(output_directory.glob("figures/*profiles*")).read_text("utf-8")
    assert ">_control<" in next(output_directory.glob("figures/*profiles*")).read_text("utf-8")
    assert "'=1+1" in pd.read_csv(next(output_directory.glob("tables/*baseline*")))["level"].tolist()


def test_page_forbids_scripts_and_has_no_external_links(output_directory):
    elements = ParsedPage(output_directory).elements
    (policy,) = (
        attributes["content"]
        for _, attributes in elements
        if attributes.get("http-equiv") == "Content-Security-Policy"
    )
    assert policy.startswith("default-src 'none';")
    assert "script" not in policy
    ids = [attributes["id"] for _, attributes in elements if "id" in attributes]
    links = {
        attributes[key]
        for _, attributes in elements
        for key in ("href", "src", "clip-path")
        if key in attributes
    }
    assert len(ids) == len(set(ids))
    assert links
    assert {link.removeprefix("url(").rstrip(")") for link in links} <= {
        f"#{element_id}" for element_id in ids
    }


def test_report_omits_ids_and_directory_paths(fit, output_directory):
    assert "Smallville" in (output_directory / "summary.csv").read_text("utf-8")
    assert any("secret-folder" in notice for notice in fit.notices)
    text = read_report_files(output_directory)
    assert not re.search(r"PIDs|Smallville|secret-folder|98,?765\.?4|<dc:", text)
    assert "2 parameters that describe a single participant are withheld" in text
    assert "visits.csv: empty rows skipped: 2." in text


@pytest.mark.parametrize("formula", ["y ~ t + id", "y ~ t + id + (0 + t | id)"])
def test_ids_as_fixed_effects_are_withheld(formula, tmp_path):
    run_short_fit(formula, simulate_growth_data(subject_count=8), draws=20).save_report(tmp_path / "report")
    text = read_report_files(tmp_path / "report")
    assert not re.search(r"s00\d", text)
    assert "values alone are withheld" in text
    parameters = pd.read_csv(tmp_path / "report" / "tables" / "parameters.csv")
    assert parameters.loc[parameters["kind"] == "coefficient", "term"].tolist() == ["t"]


def test_coefficient_of_single_subject_indicator_is_withheld():
    data = simulate_growth_data(subject_count=8)
    fit = run_short_fit(
        "y ~ t + pregnant + (1 | id)", data.assign(pregnant=1 * (data["id"] == "s003")), draws=20
    )
    for subjects in False, True:
        tables = fit.report(subjects=subjects).tables
        for name in "parameters", "prior-sensitivity":
            assert ("pregnant" in set(tables[name]["term"])) == subjects


def test_report_files_have_owner_only_permissions(output_directory):
    paths = [output_directory, *output_directory.rglob("*")]
    assert {"tables", "figures", "report.html"} <= {path.name for path in paths}
    assert not list_shared_paths(paths)


def test_default_report_has_standard_figures_and_checks(output_directory):
    names = " ".join(path.name for path in output_directory.glob("*/*"))
    for expected_name in (
        "profiles-over-time",
        "effects-of-the-covariates",
        "total-correlations",
        "traces",
    ):
        assert f"{expected_name}.svg" in names
    for expected_name in "posterior-overall", "prior-overall", "prior-sensitivity", "parameters":
        assert f"{expected_name}.csv" in names


def test_tables_and_figures_match_results(fit, output_directory):
    report, text = fit.report(), ParsedPage(output_directory).text
    for result in estimands.compute_requested_results(fit)[1:]:
        stored = pd.read_csv(output_directory / "tables" / f"{result.name}.csv")
        np.testing.assert_allclose(stored["estimate"], result.table["estimate"])
        assert all(
            " ".join(cell.split()) in " ".join(text.split()) for cell in result.wide.to_numpy().ravel()
        )
    name = next(figure_name for figure_name in report.figure_names if "profiles" in figure_name)
    rows = report.tables[name]
    expected = rows.loc[(rows["quantity"] == "y") & (rows["arm"] == rows["arm"].iloc[0]), ["t", "estimate"]]
    np.testing.assert_allclose(report.figure(name).axes[0].lines[0].get_xydata(), expected.to_numpy(float))
    with pytest.raises(longwise.ModelError, match="Did you mean 'traces'"):
        report.figure("trace")


def test_heat_map_is_symmetric_and_omits_autocorrelations():
    formulas = [{"formula": f"{name} ~ t + ar1(t | id)"} for name in "xy"]
    report = run_short_fit({"outcome": formulas}, simulate_growth_data(subject_count=8), draws=20).report()
    name = next(figure_name for figure_name in report.figure_names if "correlations" in figure_name)
    correlation = report.tables[name].set_index(["kind", "outcome", "outcome2"])["estimate"][
        "correlation", "x", "y"
    ]
    (axes,) = report.figure(name).axes
    np.testing.assert_allclose(axes.collections[0].get_array(), [[1, correlation], [correlation, 1]])


@pytest.mark.filterwarnings("ignore:Glyph")
def test_long_labels_stay_within_figure_bounds(fit):
    report = fit.report()
    figure = report.figure(next(name for name in report.figure_names if "covariates" in name))
    figure.draw_without_rendering()
    labels = [label for axes in figure.axes for label in axes.get_yticklabels()]
    assert any("…" in label.get_text() for label in labels)
    assert all(label.get_window_extent().x0 >= 0 for label in labels)
    assert not any(label.get_parse_math() for label in labels)


def test_convergence_message_precedes_sections(output_directory, tmp_path):
    unconverged_text = ParsedPage(output_directory).text
    assert unconverged_text.index("The fit has NOT converged") < unconverged_text.index("Data")
    assert "THE CHAINS DID NOT CONVERGE" in unconverged_text
    converged_fit = run_short_fit("y ~ x", simulate_growth_data(subject_count=4), draws=None, seed=20417)
    converged_fit.save(tmp_path / "fit")
    text = ParsedPage(tmp_path / "fit").text
    assert "The fit has converged" in text
    assert "NOT" not in text
    assert re.search(rf"Hamiltonian Monte Carlo in longwise {longwise.__version__} .* seed 20417", text)


def test_methods_text_names_gibbs_sampler(small_fit):
    samples = replace(small_fit.samples, settings=replace(small_fit.samples.settings, method="gibbs"))
    methods = longwise.Fit(small_fit.prepared_model, samples, small_fit.versions).report().methods
    assert "Gibbs sampling" in methods
    assert "Hamiltonian" not in methods


def test_rebuilding_report_adds_and_removes_subject_files(small_fit, tmp_path, run_cli):
    small_fit.save(tmp_path / "first")
    moved_directory = shutil.move(tmp_path / "first", tmp_path / "moved")
    original_files = {path: path.read_bytes() for path in moved_directory.rglob("*") if path.is_file()}
    assert run_cli("report", moved_directory, "--subjects", "--figures", "pdf").status == 3
    assert "s003" in ParsedPage(moved_directory).text
    assert "Confidential" in ParsedPage(moved_directory).text
    assert len(pd.read_csv(moved_directory / "tables" / "subject-curves.csv")) == 16
    assert (moved_directory / "figures" / "subject-effects.pdf").read_bytes().startswith(b"%PDF")
    assert run_cli("report", moved_directory).status == 3
    assert {
        path: path.read_bytes() for path in moved_directory.rglob("*") if path.is_file()
    } == original_files


def test_report_command_validates_options_and_writes_separate_directory(small_fit, tmp_path, run_cli):
    small_fit.save(tmp_path / "fit", report=False)
    assert not (tmp_path / "fit" / "report.html").exists()
    assert "no format 'jpeg'" in run_cli("report", tmp_path / "fit", "--figures", "jpeg").err
    assert "no stored fit" in run_cli("report", tmp_path / "absent").err
    run_cli("report", tmp_path / "fit", "--out", tmp_path / "shared")
    assert sorted(path.name for path in (tmp_path / "shared").glob("[!.]*")) == [
        "figures",
        "report.html",
        "tables",
    ]
    assert "--overwrite" in run_cli("report", tmp_path / "fit", "--out", tmp_path / "shared").err


def raise_runtime_error(*_, **__):
    raise RuntimeError("about s003")


def test_fit_is_saved_when_report_fails(tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr(document.Report, "write", raise_runtime_error)
    model, output_directory = write_study(tmp_path), tmp_path / "fit"
    result = run_cli("fit", model, "--out", output_directory, "--draws", 20, "--chains", 1, "--threads", 1)
    assert "but has no report (RuntimeError: about s003)" in result.err
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == ["posterior.nc", "summary.csv"]
    assert len(longwise.load(output_directory).summary) == len(pd.read_csv(output_directory / "summary.csv"))


def test_report_is_written_when_one_section_fails(small_fit, tmp_path, monkeypatch):
    monkeypatch.setattr(document, "check_model", raise_runtime_error)
    with pytest.warns(UserWarning, match="incomplete.*Checks.*about s003"):
        small_fit.save_report(tmp_path / "report")
    text = ParsedPage(tmp_path / "report").text
    assert "This report is incomplete" in text
    assert "Trace plots" in text
    assert "s003" not in text


def test_figures_neither_use_nor_change_global_settings(small_fit):
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        original_rc_params = repr(matplotlib.rcParams)
        figure = small_fit.report().figure("traces")
        assert figure.axes[0].xaxis.label.get_size() == canvas.FONT_SIZE
        assert not figure.axes[0].title.get_usetex()
        assert repr(matplotlib.rcParams) == original_rc_params


def test_drawing_does_not_import_pyplot():
    script = (
        "import sys; from longwise.report import canvas, estimates; "
        "canvas.export_figure(canvas.create_panels(['a']).figure, 'svg'); "
        "sys.exit('matplotlib.pyplot' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_row_label_is_not_repeated_as_heading():
    wide = pd.DataFrame({"n": ["40.1", "2"]}, pd.MultiIndex.from_tuples([("", "Age"), ("Age", "Missing")]))
    (html_table,) = page.split_table(ReportTable(wide))
    assert [(row.depth, row.label) for row in html_table.rows] == [(0, "Age"), (1, "Missing")]


def test_wide_table_is_split_without_losing_cells():
    index = pd.MultiIndex.from_tuples([("A", "a"), ("A", "b"), ("", "c")])
    wide = pd.DataFrame(np.arange(30).reshape(3, 10).astype(str), index)
    html_tables = list(page.split_table(ReportTable(wide)))
    assert [len(html_table.columns) for html_table in html_tables] == [5, 5]
    assert [(row.depth, row.label) for row in html_tables[0].rows] == [(0, "A"), (1, "a"), (1, "b"), (0, "c")]
    assert sorted(
        int(cell) for html_table in html_tables for row in html_table.rows for (cell,) in row.cells
    ) == list(range(30))
    assert "the first 2 of 3 rows" in page.format_truncation_note(ReportTable(wide, max_rows=2))
