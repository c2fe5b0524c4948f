"""Workers never hang and never outlive their trainer, and they read what a plain DataLoader reads."""

import functools
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import twoview
from twoview import calls
from twoview.data import python_data, workers

import signals_data
from helpers import ENVIRONMENT, ROOT, assert_identical, descendants, flags, run, slow
from package_helpers import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's fork, limits and /proc")
CPU = torch.device("cpu")


@pytest.fixture
def start_method():
    before = multiprocessing.get_start_method()
    yield functools.partial(multiprocessing.set_start_method, force=True)
    multiprocessing.set_start_method(before, force=True)


def no_space(*args, **more):
    raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")


def test_full_shared_memory_slows_a_run_and_changes_nothing(photos, tmp_path, monkeypatch, start_method, capsys):
    start_method("fork")
    expected = run("simclr", photos, tmp_path / "large", "--workers", 2)["model"]
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", no_space)
    assert_identical(run("simclr", photos, tmp_path / "small", "--workers", 2)["model"], expected)
    assert capsys.readouterr().err.count("--shm-size") == 1


def stuck_on_the_second(job):
    time.sleep(600 * job)
    return [torch.zeros(1)], [job]


@pytest.mark.slow
def test_a_stuck_worker_ends_with_its_stream(start_method):
    start_method("fork")
    results = workers.stream(stuck_on_the_second, range(3), CPU, 2)
    next(results)
    results.close()
    assert not multiprocessing.active_children()


def test_a_signal_to_the_job_spares_a_worker_that_is_just_starting(start_method, monkeypatch):
    start_method("fork")
    start = workers._start_worker
    monkeypatch.setattr(workers, "_start_worker", lambda *given: signal.raise_signal(signal.SIGTERM) or start(*given))
    results = workers.stream(lambda job: ([], [job]), range(3), CPU, 2)
    assert [row for _, (row,) in results] == [0, 1, 2]
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("how", [slow("fork"), slow("forkserver")])
def test_the_workers_of_a_killed_trainer_end(how, photos, tmp_path):
    program = f"import multiprocessing, train; multiprocessing.set_start_method({how!r}); train.main()"
    words = flags("simclr", photos, tmp_path, "--max-steps", 10**6, "--workers", 2)
    with subprocess.Popen([sys.executable, "-c", program, *words], cwd=ROOT, env=ENVIRONMENT) as job:
        log = tmp_path / "metrics.jsonl"
        while job.poll() is None and not (log.exists() and '"step": 20' in log.read_text()):
            time.sleep(0.1)
        others = descendants(job.pid)
        job.kill()
    deadline = time.monotonic() + 60
    while (alive := list(filter(is_running, others))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in alive:
        os.kill(pid, 9)
    assert len(others) >= 2 and not alive


class Zipped(signals_data.Signals):
    """It opens its file at the first item, and uses that in no other process, as with a database's connection."""

    def __init__(self, path):
        super().__init__()
        self.path, self.opened = path, None
        with zipfile.ZipFile(path, "w") as archive:
            for row, x in enumerate(self.x):
                with archive.open(str(row), "w") as file:
                    np.save(file, x)

    def archive(self):
        self.opened = self.opened or (os.getpid(), zipfile.ZipFile(self.path))
        assert self.opened[0] == os.getpid()
        return self.opened[1]

    def __getitem__(self, row):
        return torch.from_numpy(np.load(io.BytesIO(self.archive().read(str(row))))), row % 3


class ZippedInAGlobal(Zipped):
    opener = staticmethod(functools.cache(zipfile.ZipFile))

    def archive(self):
        return self.opener(self.path)


class OpenAtOnce(Zipped):
    def __init__(self, path):
        super().__init__(path)
        self.file = zipfile.ZipFile(path)

    def archive(self):
        return self.file


@pytest.mark.parametrize(
    ("kind", "how"), [(Zipped, "fork"), (ZippedInAGlobal, "fork"), (OpenAtOnce, "fork"), slow(Zipped, "spawn")]
)
def test_a_dataset_that_keeps_its_file_open_is_read_rightly(kind, how, tmp_path, start_method):
    start_method(how)
    data, more = torch.utils.data.Subset(kind(tmp_path / "x.zip"), range(60)), {"max_steps": 12}
    model = signals_data.train(tmp_path / "zip", data=data, workers=None if kind is ZippedInAGlobal else 2, **more)
    expected = signals_data.train(tmp_path / "memory", **more)
    assert_identical(model.backbone.state_dict(), expected.backbone.state_dict())
    assert data.dataset.opened is None


def test_a_dataset_that_is_open_already_gets_no_workers_to_share_its_place_in_the_file(tmp_path):
    def workers_of(data):
        return calls.workers_for({"data": data, "workers": 2})

    closed = Zipped(tmp_path / "x.zip")
    assert (workers_of(closed), workers_of(OpenAtOnce(tmp_path / "y.zip"))) == (2, 0)
    with open(closed.path, "rb") as closed.file:
        assert workers_of(closed) == 0


def test_reading_many_items_holds_few_files(monkeypatch, start_method):
    start_method("fork")
    monkeypatch.setattr(python_data, "_CHUNK", 1)
    counts, results = [], workers._results

    def counting(loader):
        for result in results(loader):
            counts.append(len(os.listdir("/proc/self/fd")))
            yield result

    monkeypatch.setattr(workers, "_results", counting)
    assert len(load(signals_data.Signals(300), workers=2).train) == 240
    assert len(counts) == 300 and max(counts) < min(counts) + 20


def test_the_callers_own_loader_still_gets_torchs_alarm(start_method, tmp_path):
    start_method("fork")
    list(torch.utils.data.DataLoader(range(2), num_workers=1))
    alarm = signal.getsignal(signal.SIGCHLD)
    twoview.evaluate(signals_data.train(tmp_path, workers=2), signals_data.Signals(), mode="knn")
    assert callable(alarm) and signal.getsignal(signal.SIGCHLD) is alarm


def read_a_missing_file(job):
    return open("no such file"), [job]


@pytest.mark.parametrize("count", [0, 2])
def test_a_missing_file_of_the_users_is_no_dead_worker(count, start_method):
    start_method("fork")
    with pytest.raises(FileNotFoundError, match="no such file"):
        list(workers.stream(read_a_missing_file, range(3), CPU, count))
