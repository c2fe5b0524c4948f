"""No run is lost: not to a second run, a signal, a closed terminal or vanishing files."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch

import export
import linear_eval
import train
from run import Run
from twoview.data.readers import Reader
from utils import UserError

from helpers import ENVIRONMENT, ROOT, assert_identical, call, descendants, flags, metrics, refusal, run, slow, stop_at

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and /proc")


@contextmanager
def live_run(data, out, *more):
    """A long run in another process, which has saved its first step and will not save again unasked."""
    words = [
        sys.executable,
        ROOT / "train.py",
        *flags("simclr", data, out, "--max-steps", 10**6, "--batch-size", 4, *more),
    ]
    with subprocess.Popen(words, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            while job.poll() is None and not ((out / "metrics.jsonl").exists() and '"step": 20' in log_of(out)):
                time.sleep(0.05)
            yield job
        finally:
            job.kill()


def log_of(out):
    return (out / "metrics.jsonl").read_text()


def saved_step(out):
    return torch.load(out / "checkpoint.pt")["step"]


@pytest.mark.slow
def test_a_live_run_keeps_its_folder_and_a_dead_one_blocks_nothing(photos, tmp_path):
    with live_run(photos, tmp_path, "--workers", 1) as job:
        for more in [], ["--resume"]:
            assert "another run is training" in refusal(call, train, "--out", tmp_path, *more)
        job.kill()
        job.wait()
        with stop_at(2), pytest.raises(SystemExit):  # while its orphaned worker is still alive
            call(train, "--out", tmp_path, "--resume", "--workers", 0)
    assert saved_step(tmp_path) == 2


def test_a_run_that_finishes_while_another_starts_is_not_overwritten(images, tmp_path, monkeypatch):
    def slowly(*arguments, **options):
        monkeypatch.undo()
        run("byol", images, tmp_path)
        return Reader.read(*arguments, **options)

    monkeypatch.setattr(Reader, "read", slowly)
    assert "holds a run already" in refusal(train.main, flags("simclr", images, tmp_path))
    assert torch.load(tmp_path / "checkpoint.pt")["config"]["method"] == "byol"


@pytest.mark.parametrize("how", ["SIGHUP", slow("SIGUSR1"), slow("SIGUSR2"), slow("SIGXCPU")])
def test_every_ordinary_signal_saves(how, images, tmp_path):
    number = getattr(signal, how)
    with stop_at(2, number, handler=signal.SIG_DFL), pytest.raises(SystemExit) as stopped:
        run("simclr", images, tmp_path)
    assert stopped.value.code == 128 + number and saved_step(tmp_path) == 2


def test_under_nohup_a_closed_terminal_does_not_stop_it(images, tmp_path):
    with stop_at(2, signal.SIGHUP, handler=signal.SIG_IGN):
        assert run("simclr", images, tmp_path)["step"] == 3


@pytest.mark.slow
def test_a_closed_output_saves_and_stops(images, tmp_path):
    with live_run(images, tmp_path, "--eval-every", 9) as job:
        job.stdout.close()
        assert job.wait(timeout=60) and "Traceback" not in job.stderr.read()
    assert saved_step(tmp_path) == metrics(tmp_path)[-1]["step"] > 20


@pytest.mark.slow
def test_a_dead_worker_saves_and_stops(photos, tmp_path):
    with live_run(photos, tmp_path, "--workers", 2) as job:
        os.kill(descendants(job.pid)[-1], signal.SIGKILL)
        assert job.communicate(timeout=60)[1].endswith("lower --workers\n") and job.returncode == 1
    assert saved_step(tmp_path) >= 20


def test_the_save_comes_before_the_check_and_a_lost_check_is_made_up(images, tmp_path, monkeypatch):
    check = Run.check

    def dying(self, *arguments):
        if saved_step(tmp_path):
            raise RuntimeError("DataLoader worker (pid 1) is killed")
        return check(self, *arguments)

    monkeypatch.setattr(Run, "check", dying)
    assert "a worker died" in refusal(train.main, flags("simclr", images, tmp_path, "--eval-every", 1))
    assert saved_step(tmp_path) == 3
    monkeypatch.undo()
    run("simclr", images, tmp_path, "--eval-every", 1, "--resume")
    assert [line["step"] for line in metrics(tmp_path) if "knn_top1" in line] == [0, 3]


@pytest.mark.parametrize("kept", [0, 3])
@pytest.mark.slow
def test_vanishing_files_save_and_stop_a_run_that_then_resumes_unharmed(kept, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "data")
    unbroken = run("simclr", folder, tmp_path / "unbroken", "--max-steps", 6)

    def vanish(*_):
        for file in sorted(folder.glob("train/*/*"))[kept:]:
            file.unlink()

    with stop_at(2, signal.SIGALRM, handler=vanish):
        assert "over 10%" in refusal(train.main, flags("simclr", folder, tmp_path / "run", "--max-steps", 6))
    assert saved_step(tmp_path / "run") == 3
    shutil.copytree(photos, folder, dirs_exist_ok=True)
    assert_identical(run("simclr", folder, tmp_path / "run", "--max-steps", 6, "--resume")["model"], unbroken["model"])


def test_the_summary_counts_skipped_files(photos, tmp_path, capsys):
    folder = shutil.copytree(photos, tmp_path / "data")
    for i in 7, 8:
        (folder / "train" / "red" / f"{i}.png").write_text(f"broken {i}")
    run("simclr", folder, tmp_path / "run")
    assert "2 unreadable files were skipped" in capsys.readouterr().out


def test_several_tasks_without_torchrun_are_refused(images, tmp_path, monkeypatch):
    assert "torchrun" in refusal(train.main, flags("simclr", images, tmp_path, "--local-rank=0"))
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert "torchrun" in refusal(train.main, flags("simclr", images, tmp_path))


def test_the_workers_follow_the_cores_that_are_granted(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {5})
    assert train.build_parser().parse_args([]).workers == 1


def test_a_run_inside_the_data_never_becomes_data(images, tmp_path):
    folder = shutil.copytree(images, tmp_path / "data")
    for out in folder, folder / "train" / "red":
        assert "a new folder of its own" in refusal(train.main, flags("simclr", folder, out))
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", folder, folder / "train" / "run")
    (folder / "train" / "run" / "metrics.jsonl").unlink()
    assert run("simclr", folder, folder / "train" / "run", "--resume")["data_fingerprint"].startswith("48 items")


@pytest.mark.parametrize(
    "words",
    [
        ["--eval-resize", 100_000],
        ["--method", "moco", "--queue-size", 10**10],
        ["--method", "moco", "--queue-size", 2**24, "--embedding-dim", 4096],
        ["--hidden-dim", 10**7],
        ["--head-layers", 10**5],
        ["--epochs", 10**400],
    ],
    ids=lambda words: words[-2],
)
def test_sizes_past_the_limits_are_refused_by_name(words, images, tmp_path):
    message = refusal(train.main, flags("simclr", images, tmp_path, *words))
    assert words[-2] in message and ("at most" in message or "limit" in message)


def test_evaluation_makes_its_gpu_the_current_one_before_it_computes(checkpoint, monkeypatch):
    def set_device(device):
        raise UserError(f"set {device}")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", set_device)
    assert refusal(call, linear_eval, checkpoint, "--device", "cuda:1").endswith("set cuda:1")
    assert refusal(call, export, checkpoint, "--device", "cuda:1", "--weights", "unused.pt").endswith("set cuda:1")
