"""What is sent to workers, and the checks of a Dask cluster. Clusters here run in this process, on loopback."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Client, LocalCluster
from distributed.diagnostics.plugin import SchedulerPlugin
from small_fits import run_small_fit, simulate_growth

import longwise
from longwise.errors import LongwiseError
from longwise.tasks import cluster as cluster_module
from longwise.tasks.runner import run_tasks
from longwise.tasks.workers import WorkerOptions

pytestmark = pytest.mark.filterwarnings("ignore::longwise.ConvergenceWarning")
SECRET = "SECRET"
SECRET_NUMBER = 918_273_000


class RecordingExecutor(ThreadPoolExecutor):
    """Runs each task from its pickle, as a remote worker would."""

    def __init__(self):
        super().__init__(1)
        self.payloads = []

    def submit(self, *call):
        self.payloads.append(pickle.dumps(call))
        function, *arguments = pickle.loads(self.payloads[-1])
        return super().submit(function, *arguments)


def assert_no_ids(payloads):
    assert payloads
    number = SECRET_NUMBER + 3
    for pattern in SECRET.encode(), b"918273", np.int64(number).tobytes(), np.float64(number).tobytes():
        assert not any(pattern in payload for payload in payloads), pattern


@pytest.fixture(scope="module", params=["text", "numbers"])
def pilot(request):
    data = simulate_growth(14, 4, seed=1)
    index = np.arange(56) // 4
    data.loc[index == 0, "y"] += [9, 13, 8, 12]  # an outlier, so that a comparison needs a refit
    ids = SECRET_NUMBER + index if request.param == "numbers" else [f"{SECRET}{value}" for value in index]
    data = data.assign(id=ids, site=[f"{SECRET} site {value % 5}" for value in index], name=SECRET)
    data["dose"] = np.random.default_rng(0).normal(size=56)
    formula = "y ~ t + center(dose, by=id) + (1 | site) + (1 | id)"
    return data, run_small_fit(formula, data, subject="id", draws=100)


def test_compare_sends_no_id(pilot):
    with RecordingExecutor() as executor:
        result = longwise.compare(pilot[1], folds=1, draws=100, executor=executor, progress=False)
    assert result.subjects["refitted"].any()
    assert_no_ids(executor.payloads)


@pytest.mark.parametrize("source", ["fit", "frame"])
def test_power_sends_no_id(pilot, source):
    data, fit = pilot
    keys = {"rows": data} if source == "frame" else {}
    options = {"replicates": 2, "chains": 1, "max_draws": 50, "seed": 1, "progress": False}
    with RecordingExecutor() as executor:
        result = longwise.power(fit, contrast="t", subjects=20, executor=executor, **keys, **options)
    assert not result.failed
    assert_no_ids(executor.payloads)


@pytest.fixture
def cluster():
    options = {"host": "127.0.0.1", "protocol": "tcp", "processes": False, "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=1, **options) as local:
        yield local


class TaskSizes(SchedulerPlugin):
    def __init__(self):
        self.sizes = {}

    def update_graph(self, scheduler, *, tasks, **_):
        self.sizes |= {key: len(pickle.dumps(scheduler.tasks[key].run_spec)) for key in tasks}


@pytest.mark.parametrize("option", ["scheduler", "executor"])
def test_data_are_sent_once(cluster, option):
    data, plugin = np.arange(20_000.0), TaskSizes()
    cluster.scheduler.add_plugin(plugin)
    with Client(cluster, set_as_default=False) as client:
        value = cluster.scheduler_address if option == "scheduler" else client.get_executor()
        records = run_tasks(lambda index: {"value": data[index]}, 5, WorkerOptions(**{option: value}))
    assert records == [{"value": index} for index in range(5)]
    assert sorted(size > data.nbytes for size in plugin.sizes.values()) == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("method", "response", "message"),
    [
        ("run_on_scheduler", "0.0.1", "scheduler has longwise 0.0.1"),
        ("run", {"node-2": "0.0.1"}, "worker at node-2 has longwise 0.0.1"),
        ("run", {"node-2": ImportError("absent")}, "worker at node-2 has no usable longwise"),
    ],
)
def test_version_mismatch_raises_before_data_are_sent(cluster, monkeypatch, method, response, message):
    monkeypatch.setattr(Client, method, lambda *_, **__: response)
    with pytest.raises(LongwiseError, match=message):
        run_tasks(lambda index: {}, 2, WorkerOptions(scheduler=cluster.scheduler_address))
    assert not cluster.scheduler.transition_log


def test_worker_that_joins_later_checks_its_version_before_unpickling():
    with pytest.raises(LongwiseError, match=r"this process has 0\.0\.1"):
        cluster_module.call_with_version(b"not a pickle", "0.0.1", 0)


def test_cluster_without_workers_warns_and_then_waits(cluster):
    cluster.scale(0)
    cluster.sync(cluster._correct_state)

    def start_worker(_):
        cluster.scale(1)

    with pytest.warns(UserWarning, match="No worker is connected"):
        records = run_tasks(
            lambda index: {"index": index},
            1,
            WorkerOptions(scheduler=cluster.scheduler_address),
            progress=start_worker,
        )
    assert records == [{"index": 0}]
