"""Publishing results destroys no edit, and works on file systems without chmod."""

import errno
import json
import os
from pathlib import Path

import pytest

from longwise.errors import StoreError
from longwise.storage.atomic import write_atomically
from longwise.storage.output_directory import lock_output_directory

REPORT_FILES = ("report.html", "tables/a.csv", "figures/a.svg")


def publish_files(directory, names, text, **options):
    with (
        lock_output_directory(directory, overwrite=True) as output,
        output.publish_results(**options) as staging_directory,
    ):
        for name in names:
            (staging_directory / name).parent.mkdir(exist_ok=True)
            (staging_directory / name).write_text(text, encoding="utf-8")


def publish_report(directory, text, names=REPORT_FILES):
    publish_files(directory, names, text, amend=True, replacing=("tables", "figures"))


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and ".longwise" not in path.parts]
    return {path.relative_to(directory).as_posix(): path.read_text(encoding="utf-8") for path in paths}


@pytest.fixture
def directory(tmp_path):
    publish_files(tmp_path, ["summary.csv"], "fit")
    publish_report(tmp_path, "old")
    return tmp_path


def remove_digests(directory):
    manifest = directory / ".longwise" / "files.json"
    manifest.write_text(json.dumps(list(json.loads(manifest.read_text(encoding="utf-8")))), encoding="utf-8")


def test_new_report_renames_edited_files_and_removes_the_others(directory):
    for name in REPORT_FILES[1:]:
        (directory / name).write_text("odd", encoding="utf-8")  # the same size as the original
    with pytest.warns(UserWarning, match="was edited") as captured:
        publish_report(directory, "new", REPORT_FILES[:2])
    assert len(captured) == 2
    retained_files = {"summary.csv": "fit", "tables/a-kept-1.csv": "odd", "figures/a-kept-1.svg": "odd"}
    assert read_files(directory) == retained_files | dict.fromkeys(REPORT_FILES[:2], "new")
    publish_report(directory, "newer")
    assert read_files(directory) == retained_files | dict.fromkeys(REPORT_FILES, "newer")


def test_edit_is_still_detected_after_a_report_that_did_not_replace_the_file(directory):
    (directory / "summary.csv").write_text("edited", encoding="utf-8")
    publish_report(directory, "new")
    with pytest.warns(UserWarning, match="summary-kept-1.csv"):
        publish_files(directory, ["summary.csv"], "refit")
    assert read_files(directory) == {"summary.csv": "refit", "summary-kept-1.csv": "edited"}


def test_report_without_digests_is_moved_to_one_directory(directory):
    remove_digests(directory)
    (directory / "report.html").write_text("new", encoding="utf-8")
    with pytest.warns(UserWarning, match="report-kept-1") as captured:
        publish_report(directory, "new")
    assert len(captured) == 1
    retained_files = {"summary.csv": "fit"} | {f"report-kept-1/{name}": "old" for name in REPORT_FILES[1:]}
    assert read_files(directory) == retained_files | dict.fromkeys(REPORT_FILES, "new")


def test_overwriting_a_fit_without_digests_removes_its_files(directory):
    remove_digests(directory)
    publish_files(directory, ["summary.csv"], "refit")
    assert read_files(directory) == {"summary.csv": "refit"}


@pytest.mark.parametrize("error_code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_results_are_written_with_one_warning_when_chmod_fails(error_code, tmp_path, monkeypatch):
    def raise_unsupported(*_, **__):
        raise OSError(error_code, os.strerror(error_code))

    for name in "chmod", "fchmod":
        monkeypatch.setattr(os, name, raise_unsupported)
    with pytest.warns(UserWarning, match="does not support chmod") as captured:
        publish_files(tmp_path, REPORT_FILES, "new")
    assert len(captured) == 1
    with (
        pytest.warns(UserWarning, match=r"rows\.csv is written"),
        write_atomically(tmp_path / "rows.csv") as path,
    ):
        path.write_text("new", encoding="utf-8")
    assert read_files(tmp_path) == dict.fromkeys([*REPORT_FILES, "rows.csv"], "new")


@pytest.mark.skipif(os.name == "nt", reason="the mode does not control access on Windows")
def test_ignored_chmod_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "chmod", lambda path, _: os.chmod(path, 0o755))  # noqa: PTH101
    with pytest.warns(UserWarning, match="does not support chmod"):
        publish_files(tmp_path, REPORT_FILES, "new")


def test_lock_error_names_the_lock_file(tmp_path):
    with lock_output_directory(tmp_path), pytest.raises(StoreError) as captured:
        publish_files(tmp_path, REPORT_FILES, "new")
    assert str(tmp_path / ".longwise" / "lock") in str(captured.value)
