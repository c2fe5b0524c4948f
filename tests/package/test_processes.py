"""The number of processes does not change the experiment. These are real processes, joined by gloo.

They train in float64, where a real difference cannot hide among rounding errors.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from recipes import RECIPES
from twoview import full_config
from twoview.training import checks

import demanding
import dense
from helpers import (
    ENVIRONMENT,
    METHODS,
    RELATIVES,
    ROOT,
    assert_identical,
    descendants,
    flags,
    in_float64,
    metrics,
    refusal,
    relative_error,
    run,
    sweep,
    torchrun,
)

MICRO = ("simclr", "moco", "byol", "barlow", "dino", "ibot", "lejepa", "dim", "demanding")
SGD = ["--optimizer", "sgd", "--lr", 0.002, "--eval-every", 1]
SMALL = ["--image-size", 12, "--hidden-dim", 64]  # float64 is slow
JOBS = {method: (method, SGD) for method in (*METHODS, "demanding")}
JOBS |= {"fastsiam": ("simsiam", [*SGD, "--views", 3])}
JOBS |= {f"crops-{method}": (method, [*SGD, "--local-views", 2]) for method in ("simclr", "moco", "dino", "lejepa")}
JOBS |= {"streamed": ("simclr", [*SGD, "--workers", 1])}
JOBS |= {f"compiled-{method}": (method, [*SGD, "--compile"]) for method in ("simclr", "moco", "byol")}
JOBS |= {f"micro-{method}": (method, [*SGD, "--micro-batch-size", 4]) for method in MICRO}
JOBS |= {"distill": ("distill", SGD), "micro-distill": ("distill", [*SGD, "--micro-batch-size", 4])}
JOBS |= {"dense": ("dense", SGD), "dino-vit": ("dino", [*SGD, "--arch", "vit-quick"])}
JOBS |= {"speedrun": ("simclr", [*SGD, "--recipe", "speedrun"])}
JOBS |= {"streamed-dense": ("dense", [*SGD, "--arch", "vit-quick", "--micro-batch-size", 4, "--turn-prob", 1])}
# Each launch is a number of processes and its jobs. Four are slow, so they take one job for each way of sharding.
FIRST = [method for method in METHODS if method not in RELATIVES]
FOR_FOUR = ["simclr", "vicreg", "dim", "cpc", "demanding", "crops-dino", "micro-moco", "micro-simclr"]
STOPPED = [*FIRST, "dino"]  # test_resume.py stops every method in one process
LAUNCHES = {"first": (2, FIRST), "rest": (2, [job for job in JOBS if job not in FIRST]), "four": (4, FOR_FOUR)}
CASES = [
    pytest.param(processes, job, marks=[] if launch == "first" else pytest.mark.slow)
    for launch, (processes, jobs) in LAUNCHES.items()
    for job in jobs
]


@pytest.fixture(autouse=True)
def as_on_each_rank(monkeypatch):
    monkeypatch.setitem(RECIPES, ("quick", "demanding"), demanding.ROW)
    monkeypatch.setitem(RECIPES, ("quick", "dense"), dense.ROW)
    with in_float64():
        yield


@pytest.fixture(scope="module")
def extra(checkpoint):
    """A method's further flags: small sizes, and the teacher that `distill` needs."""
    special = {"cpc": [], "dense": ["--hidden-dim", 64], "distill": [*SMALL, "--teacher", checkpoint]}
    return lambda method: special.get(method, SMALL)


@pytest.fixture(scope="module")
def launch(request, tmp_path_factory, images, photos, extra):
    """launch(processes, job) gives the folder of that job's run, and the flags to train it with here."""
    root = tmp_path_factory.mktemp("processes")
    sounds = find_spec("soundfile") and request.getfixturevalue("sounds")
    data = {"cpc": sounds, "streamed": photos, "streamed-dense": photos}

    def folder(processes, job):
        if job.endswith("cpc"):
            pytest.importorskip("soundfile")
        launch = "four" if processes == 4 else "first" if job.removeprefix("stopped-") in FIRST else "rest"
        here = root / launch
        if not here.exists():
            jobs = {}
            for name in LAUNCHES[launch][1]:
                (method, more), source = JOBS[name], data.get(name, images)
                more = [*more, *extra(method)]
                if source:
                    jobs[str(here / name)] = flags(method, source, here / name, *more), None
                if source and processes == 2 and name in STOPPED:
                    jobs[str(here / f"stopped-{name}")] = flags(method, source, here / f"stopped-{name}", *more), 2
            here.mkdir()
            (here / "jobs.json").write_text(json.dumps(jobs))
            words = [ROOT / "tests" / "on_each_rank.py", here / "jobs.json"]
            if launch == "rest" or sys.platform != "linux":
                torchrun(processes, *words)
            else:
                subprocess.run([sys.executable, *words, str(processes)], env=ENVIRONMENT, check=True, timeout=600)
        return here / job, data.get(job.removeprefix("stopped-"), images)

    return folder


@pytest.mark.parametrize(("processes", "job"), CASES)
def test_several_processes_train_the_same_model_as_one(processes, job, launch, extra, tmp_path):
    (out, data), (method, more) = launch(processes, job), JOBS[job]
    more = [*(word for word in more if word != "--compile"), *extra(method)]
    alone, together = run(method, data, tmp_path, *more), torch.load(out / "checkpoint.pt")
    assert relative_error(together["model"], alone["model"]) < 1e-9
    torch.testing.assert_close(together["probe"]["weight"], alone["probe"]["weight"], rtol=0, atol=1e-7)
    for rank in range(1, processes):  # weights, statistics, queue and target
        assert_identical(torch.load(out / f"rank{rank}.pt"), torch.load(out / "rank0.pt"))
    for ours, theirs in zip(metrics(out), metrics(tmp_path), strict=True):
        assert ours.get("loss", 0) == pytest.approx(theirs.get("loss", 0), rel=1e-9)
        for term in set(theirs) & {"positive_wins", "noise", "redundancy", "covariance", "usage_entropy"}:  # float32
            assert ours[term] == pytest.approx(theirs[term], rel=1e-5, abs=1e-7)
        assert ours.get("knn_top1") == theirs.get("knn_top1")  # over an odd number of queries


@pytest.mark.parametrize("method", sweep(STOPPED))
def test_a_signal_to_one_process_saves_a_run_that_another_count_can_resume(method, launch):
    out, data = launch(2, f"stopped-{method}")
    assert torch.load(out / "checkpoint.pt")["step"] == 2
    resumed = run(method, data, out, *SGD, "--resume")
    assert relative_error(resumed["model"], torch.load(launch(2, method)[0] / "checkpoint.pt")["model"]) < 1e-9


def test_each_process_masks_its_own_rows(launch):
    folder = launch(2, "simclr")[0].parent
    assert [json.loads((folder / f"loss{rank}.json").read_text()) for rank in (0, 1)] == pytest.approx([0.594438] * 2)


def test_processes_with_other_data_are_all_refused(launch):
    folder = launch(2, "simclr")[0].parent
    first, second = (json.loads((folder / f"refusals{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and "seed any random split" in first[0] and "(36 items and 40)" in first[1]


def test_one_process_downloads_while_the_others_wait_past_a_steps_timeout(launch):
    folder = launch(2, "simclr")[0].parent
    assert [json.loads((folder / f"filled{rank}.json").read_text()) for rank in (0, 1)] == [True, False]


def test_what_the_processes_cannot_share_is_refused_with_values_that_work():
    assert "use 255 or 258" in refusal(full_config.resolve("simclr").check_batch, 3, 10**6)
    assert "--bn-groups 8: use 9 or 12" in refusal(full_config.resolve("moco").check_batch, 3, 10**6)
    assert "128 images" in refusal(checks.check_micro_batches, full_config.resolve(micro_batch_size=48), 2)
    checks.check_micro_batches(full_config.resolve(micro_batch_size=48), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the processes in /proc")
@pytest.mark.parametrize("victim", ["launcher", "rank", "SIGUSR1"])
@pytest.mark.slow
def test_torchrun_ends_on_sigterm_with_a_checkpoint_and_on_a_dead_rank_without_hanging(victim, photos, tmp_path):
    words = ["--data", photos, "--recipe", "quick", "--batch-size", "8", "--epochs", "100000", "--eval-every", "0"]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc_per_node=2", ROOT / "train.py", *words]
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as job:
        try:
            while not any(map(Path.read_text, tmp_path.glob("runs/*/metrics.jsonl"))) and job.poll() is None:
                time.sleep(0.1)
            if victim == "launcher":
                job.terminate()
            elif victim == "SIGUSR1":  # which torchrun itself dies of
                job.send_signal(signal.SIGUSR1)
            else:
                os.kill(descendants(job.pid)[0], signal.SIGKILL)
            said = job.communicate(timeout=90)[0]
        finally:
            job.terminate()
    (out,) = (tmp_path / "runs").iterdir()
    assert job.returncode != 0 and said.count("simclr, with the quick recipe") == 1
    if victim != "rank":
        assert f"saved at step {torch.load(out / 'checkpoint.pt')['step']:,}." in said


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses fork and /proc")
def test_a_programs_own_group_on_two_nodes_of_which_one_has_the_teacher(checkpoint, images, tmp_path):
    shutil.copytree(images, tmp_path / "images")
    shutil.copytree(checkpoint.parent, tmp_path / "0" / "teacher")
    (tmp_path / "1").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        words = [sys.executable, ROOT / "tests" / "on_two_nodes.py", tmp_path, str(free.getsockname()[1])]
    subprocess.run(words, env=ENVIRONMENT, check=True, timeout=300)
    for node in tmp_path / "0", tmp_path / "1":
        found = json.loads((node / "found.json").read_text())
        assert found["file of the targets"][0].endswith("/targets.pt")
        assert "cannot share cuda:0" in found["on one node and one GPU"]
        assert found["its group stays"] and found["a stopped command leaves its group"]
        assert_identical(torch.load(node / "targets.pt"), torch.load(tmp_path / "0/student/targets.pt")["features"])
    assert found["accuracy"] == 100 and not (tmp_path / "1" / "student").exists()
