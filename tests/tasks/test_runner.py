import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import pytest

from longwise.errors import DataError, LongwiseError, ModelError, StoreError
from longwise.storage.checkpoints import open_run
from longwise.tasks.runner import ERROR_KEY, make_task_rng, run_tasks
from longwise.tasks.workers import WorkerOptions

IN_PROCESS = WorkerOptions(1)


def draw_noise(index):
    return {"noise": make_task_rng(7, index).normal(size=2)}


def test_records_are_independent_of_executor():
    def run_task(index):
        return {"noise": make_task_rng(7, index).normal(size=2), "process": os.getpid()}

    with ThreadPoolExecutor(3) as threads:
        runs = [
            run_tasks(run_task, 9, workers)
            for workers in (IN_PROCESS, WorkerOptions(2), WorkerOptions(executor=threads))
        ]
    expected = [draw_noise(index)["noise"].tolist() for index in range(9)]
    assert [[record["noise"] for record in run] for run in runs] == [expected] * 3
    assert os.getpid() not in {record["process"] for record in runs[1]}


def test_task_exception_is_recorded_at_its_index():
    def run_task(index):
        if index == 1:
            raise DataError("No values.")
        return {"inverse": 1 / (index - 2)}

    records = run_tasks(run_task, 3, IN_PROCESS)
    assert records[:2] == [{"inverse": -0.5}, {ERROR_KEY: "No values."}]
    assert records[2][ERROR_KEY].startswith("ZeroDivisionError")


def test_worker_crash_raises_longwise_error():
    with pytest.raises(LongwiseError, match="A worker could not"):
        run_tasks(lambda index: os._exit(1), 4, WorkerOptions(2))


def raise_interrupt(progress):
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("error")
def test_interrupt_stops_local_workers_without_warnings():
    with pytest.raises(KeyboardInterrupt):
        run_tasks(lambda index: time.sleep(60 * index) or {}, 50, WorkerOptions(2), progress=raise_interrupt)


def test_interrupt_cancels_tasks_without_shutting_down_external_executor():
    started_indices, release = [], Event()
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(KeyboardInterrupt):
            run_tasks(
                lambda index: started_indices.append(index) or (index and release.wait()),
                50,
                WorkerOptions(executor=threads),
                progress=raise_interrupt,
            )
        release.set()
        assert threads.submit(len, started_indices).result() <= 2


def test_malformed_scheduler_address_raises():
    with pytest.raises(LongwiseError, match="dask scheduler"):
        run_tasks(draw_noise, 2, WorkerOptions(scheduler="nonsense://"))


@contextmanager
def open_study(path, seed=7, resume=True):
    with open_run(path, "study", overwrite=False, resume=resume) as checkpoint:
        checkpoint.set_fingerprint({}, {"seed": seed})
        yield checkpoint


def interrupt_after_five_tasks(path):
    def run_task(index):
        if index == 5:
            raise KeyboardInterrupt
        return draw_noise(index)

    with pytest.raises(KeyboardInterrupt), open_study(path, resume=False) as checkpoint:
        run_tasks(run_task, 8, IN_PROCESS, checkpoint=checkpoint)


def test_interrupted_study_resumes_from_checkpoint(tmp_path):
    interrupt_after_five_tasks(tmp_path)
    executed_indices, updates = [], []
    with open_study(tmp_path) as checkpoint:
        assert [checkpoint.resolve_seed(seed, 0) for seed in (None, 8)] == [7, 8]
        records = run_tasks(
            lambda index: executed_indices.append(index) or draw_noise(index),
            8,
            IN_PROCESS,
            checkpoint=checkpoint,
            progress=updates.append,
        )
    assert executed_indices == [5, 6, 7]
    assert records == run_tasks(draw_noise, 8, IN_PROCESS)
    assert [update.text for update in updates] == ["6 of 8 fits", "7 of 8 fits", "8 of 8 fits"]
    assert updates[1].remaining_seconds > updates[-1].remaining_seconds == 0


def test_changed_seed_or_corrupt_checkpoint_raises(tmp_path):
    interrupt_after_five_tasks(tmp_path)
    with (
        pytest.raises(StoreError, match="change in the option seed"),
        open_study(tmp_path, seed=8) as checkpoint,
    ):
        run_tasks(draw_noise, 8, IN_PROCESS, checkpoint=checkpoint)
    next(tmp_path.rglob("finished-0.json")).write_text("{", encoding="utf-8")
    with pytest.raises(StoreError, match="damaged"), open_study(tmp_path) as checkpoint:
        run_tasks(draw_noise, 8, IN_PROCESS, checkpoint=checkpoint)


@pytest.mark.parametrize(
    "options",
    [{"process_count": 0}, {"process_count": 1.5}, {"process_count": 2, "scheduler": "a"}, {"executor": 3}],
)
def test_invalid_worker_options_raise(options):
    with pytest.raises(ModelError):
        WorkerOptions(**options)
