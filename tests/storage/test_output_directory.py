import errno
import json
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from longwise.errors import DataError, StoreError
from longwise.storage.output_directory import lock_output_directory

RESULT_FILES = ("summary.csv", "posterior.nc", "tables/a.csv")


def write_files(staging_directory, text, names=RESULT_FILES):
    for name in names:
        (staging_directory / name).parent.mkdir(exist_ok=True)
        (staging_directory / name).write_text(text)


def publish_run(output_directory, text, names=RESULT_FILES, error=None, **options):
    with lock_output_directory(output_directory, **options) as directory:
        with directory.write_checkpoint("state") as path:
            path.write_text(text)
        with directory.publish_results() as staging_directory:
            write_files(staging_directory, text, names)
            if error:
                raise error


def read_visible_files(output_directory):
    files = [path for path in output_directory.rglob("*") if path.is_file() and ".longwise" not in path.parts]
    return {path.relative_to(output_directory).as_posix(): path.read_text(encoding="utf-8") for path in files}


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "new" / "out"


def test_published_results_are_private_and_checkpoints_are_deleted(output_directory):
    publish_run(output_directory, "one")
    assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "one")
    assert not list(output_directory.rglob("state"))
    for path in (output_directory, *output_directory.rglob("*")):
        assert (
            stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
            or sys.platform == "win32"
        )


def test_invalid_input_creates_no_directory(output_directory, tmp_path):
    with pytest.raises(DataError), lock_output_directory(output_directory):
        raise DataError
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("resume", "pattern"), [(False, "an earlier fit"), (True, "nothing to resume")])
def test_existing_fit_is_not_overwritten_by_default(output_directory, resume, pattern):
    publish_run(output_directory, "one")
    with pytest.raises(StoreError, match=pattern):
        publish_run(output_directory, "two", resume=resume)
    assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "one")


@pytest.mark.parametrize("resume", [False, True])
def test_nonempty_directory_is_rejected_and_unchanged(tmp_path, resume):
    write_files(tmp_path, "user", ["notes.txt"])
    with pytest.raises(StoreError, match=r"notes\.txt"):
        publish_run(tmp_path, "one", resume=resume)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(StoreError, match="not a directory"):
        publish_run(tmp_path / "notes.txt", "one", overwrite=True)


def test_overwrite_removes_only_files_in_manifest(output_directory):
    publish_run(output_directory, "one", [*RESULT_FILES, "figures/old.svg"])
    write_files(output_directory, "user", ["tables/mine.csv", "report.html"])
    with pytest.warns(UserWarning, match="report-kept-1.html"):
        publish_run(output_directory, "two", [*RESULT_FILES, "report.html"], overwrite=True)
    user_files = {"tables/mine.csv": "user", "report-kept-1.html": "user"}
    assert (
        read_visible_files(output_directory)
        == dict.fromkeys([*RESULT_FILES, "report.html"], "two") | user_files
    )


def test_manifest_path_outside_directory_is_ignored(output_directory):
    publish_run(output_directory, "one")
    write_files(output_directory.parent, "user", ["thesis.txt"])
    (output_directory / ".longwise" / "files.json").write_text(json.dumps([*RESULT_FILES, "../thesis.txt"]))
    publish_run(output_directory, "two", overwrite=True)
    assert (output_directory.parent / "thesis.txt").read_text(encoding="utf-8") == "user"


def test_amend_retains_other_results(output_directory):
    publish_run(output_directory, "one")
    with (
        lock_output_directory(output_directory, overwrite=True) as directory,
        directory.publish_results(amend=True) as staging_directory,
    ):
        write_files(staging_directory, "two", ["report.html"])
    assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "one") | {"report.html": "two"}
    publish_run(output_directory, "three", overwrite=True)
    assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "three")


def test_full_disk_preserves_previous_fit_and_checkpoint(output_directory):
    publish_run(output_directory, "one")
    with pytest.raises(StoreError, match=r"out/summary\.csv.*No space"):
        publish_run(output_directory, "two", ["summary.csv"], OSError(errno.ENOSPC, "full"), overwrite=True)
    assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "one")
    with pytest.raises(StoreError, match="unfinished"):
        publish_run(output_directory, "three")
    with pytest.raises(DataError), lock_output_directory(output_directory, overwrite=True):
        raise DataError
    with lock_output_directory(output_directory, overwrite=True) as directory:
        assert directory.find_checkpoint("state") is None
    with lock_output_directory(output_directory, resume=True) as directory:
        assert directory.find_checkpoint("state").read_text(encoding="utf-8") == "two"


def test_failed_checkpoint_write_preserves_previous_checkpoint(output_directory):
    def write_failing_checkpoint(directory):
        with directory.write_checkpoint("state") as path:
            path.write_text("ha")
            raise OSError(errno.ENOSPC, "full")

    with lock_output_directory(output_directory) as directory:
        with directory.write_checkpoint("state") as path:
            path.write_text("complete")
        with pytest.raises(StoreError, match="state"):
            write_failing_checkpoint(directory)
        assert [
            path.read_text(encoding="utf-8") for path in directory.find_checkpoint("state").parent.iterdir()
        ] == ["complete"]


CRASH_DURING_RENAME_SCRIPT = """
import os, pathlib, sys
from test_output_directory import publish_run
rename, remaining = pathlib.Path.rename, [int(sys.argv[2])]
def rename_or_exit(source, target):
    remaining[0] -= 1
    return rename(source, target) if remaining[0] >= 0 else os._exit(9)
pathlib.Path.rename = rename_or_exit
publish_run(pathlib.Path(sys.argv[1]), "two", overwrite=True)
"""


@pytest.mark.parametrize("rename_count", [0, 2, 5, 7])
def test_crash_during_publish_is_rolled_back(output_directory, rename_count):
    publish_run(output_directory, "one")
    command = [
        sys.executable,
        "-B",
        "-c",
        CRASH_DURING_RENAME_SCRIPT,
        str(output_directory),
        str(rename_count),
    ]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == 9
    files = read_visible_files(output_directory)
    assert "summary.csv" not in files or files == dict.fromkeys(RESULT_FILES, "one")
    with lock_output_directory(output_directory, resume=True) as directory:
        assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "one")
        assert directory.find_checkpoint("state").read_text(encoding="utf-8") == "two"
    publish_run(output_directory, "two", resume=True)
    assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "two")


def test_lock_excludes_second_run_until_owner_process_exits(output_directory):
    code = (
        "from longwise.storage.output_directory import lock_output_directory\n"
        f"with lock_output_directory({str(output_directory)!r}): print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as lock_owner:
        lock_owner.stdout.readline()
        with pytest.raises(StoreError, match="out is in use"):
            publish_run(output_directory, "one", overwrite=True)
        lock_owner.kill()
        lock_owner.wait()
    publish_run(output_directory, "one")
    assert read_visible_files(output_directory) == dict.fromkeys(RESULT_FILES, "one")
