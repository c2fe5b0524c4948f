"""An interrupted run is the same run."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train
from recipes import RECIPES
from utils import save_tensors

import demanding
from helpers import (
    ENVIRONMENT,
    METHODS,
    ROOT,
    assert_identical,
    call,
    flags,
    metrics,
    refusal,
    run,
    slow,
    stop_at,
    sweep,
)


@pytest.mark.parametrize("method", sweep(METHODS))
def test_stopping_in_mid_epoch_the_monitor_and_the_online_probe_change_no_bit(method, data, tmp_path):
    plain = run(method, data, tmp_path / "plain", "--max-steps", 7, "--no-online-probe")
    words = ["--max-steps", 7, "--eval-every", 1, "--resume"]
    for step, how in (2, signal.SIGTERM), (5, signal.SIGINT):
        with stop_at(step, how), pytest.raises(SystemExit) as stopped:
            run(method, data, tmp_path / "broken", *words)
        assert stopped.value.code == 128 + how and torch.load(tmp_path / "broken" / "checkpoint.pt")["step"] == step
    resumed = run(method, data, tmp_path / "broken", *words)
    assert_identical(resumed["model"], plain["model"])
    assert_identical(resumed["optimizer"]["state"], plain["optimizer"]["state"])
    assert resumed["probe"]["steps"] == 7 and resumed["probe"]["weight"].any() and "probe" not in plain
    assert [line["step"] for line in metrics(tmp_path / "broken") if "knn_top1" in line] == [0, 3, 6, 7]


@pytest.mark.parametrize(
    "more",
    [slow(["--precision", "fp16"]), slow(["--optimizer", "lars", "--micro-batch-size", 4]), ["--workers", 2]],
    ids=str,
)
def test_resuming_keeps_the_scaler_and_ignores_the_worker_count(more, photos, tmp_path):
    words = ["--max-steps", 6, "--image-size", 8, "--resume", *more]
    unbroken = run("moco", photos, tmp_path / "unbroken", *words, "--workers", 0)
    with stop_at(4), pytest.raises(SystemExit):
        run("moco", photos, tmp_path / "broken", *words)
    resumed = run("moco", photos, tmp_path / "broken", *words)
    assert_identical(resumed["model"], unbroken["model"])
    assert resumed["scaler"] == unbroken["scaler"]


@pytest.mark.slow
def test_after_a_kill_the_logs_show_no_step_twice(images, tmp_path):
    words = flags("byol", images, tmp_path / "killed", "--max-steps", 70, "--resume", "--save-every", 1000)
    words += ["--batch-size", "4", "--optimizer", "sgd"]
    with stop_at(45, signal.SIGALRM, handler=lambda *_: sys.exit(137)), pytest.raises(SystemExit):
        train.main(words)
    assert torch.load(tmp_path / "killed" / "checkpoint.pt")["step"] < metrics(tmp_path / "killed")[-1]["step"]
    with open(tmp_path / "killed" / "metrics.jsonl", "a") as file:
        file.write('{"step": 46, "lo')
    train.main(words)
    board = EventAccumulator(str(tmp_path / "killed")).Reload().Scalars("loss")
    assert [line["step"] for line in metrics(tmp_path / "killed")] == [e.step for e in board] == [1, 2, 20, 40, 60, 70]


@pytest.mark.slow
def test_sigkill_among_constant_saves_loses_nothing(images, tmp_path, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # as in the other process, so that both round alike
    out, words = tmp_path / "killed", ["--max-steps", 20, "--optimizer", "sgd", "--resume"]
    command = [sys.executable, ROOT / "train.py", *flags("moco", images, out, *words, "--save-every", 0)]
    with subprocess.Popen(command, env=ENVIRONMENT) as doomed:
        while not any(map(Path.read_text, out.glob("metrics.jsonl"))) and doomed.poll() is None:
            time.sleep(0.01)
        time.sleep(0.1)
        doomed.kill()
    assert doomed.returncode == -signal.SIGKILL and torch.load(out / "checkpoint.pt")["step"] < 20
    assert_identical(*(run("moco", images, folder, *words)["model"] for folder in (out, tmp_path / "unbroken")))


def test_a_full_disk_leaves_the_previous_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_tensors(tmp_path / "checkpoint.pt", {"step": 1})
    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal(save_tensors, tmp_path / "checkpoint.pt", {"step": 2})
    assert torch.load(tmp_path / "checkpoint.pt") == {"step": 1} and len(list(tmp_path.iterdir())) == 1


@pytest.fixture(scope="module")
def after_one_step(images, tmp_path_factory):
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", images, out := tmp_path_factory.mktemp("stopped"))
    return out


@pytest.fixture
def stopped(after_one_step, tmp_path):
    return shutil.copytree(after_one_step, tmp_path / "run")


def test_out_and_resume_alone_continue_a_run_and_a_finished_run_stays_as_it_is(stopped):
    call(train, "--out", stopped, "--resume")
    finished = {path: path.stat().st_mtime_ns for path in stopped.glob("[!.]*")}
    assert torch.load(stopped / "checkpoint.pt")["step"] == 3
    call(train, "--out", stopped, "--resume")
    assert {path: path.stat().st_mtime_ns for path in stopped.glob("[!.]*")} == finished


@pytest.mark.parametrize("change", [["--lr", 0.5], ["--batch-size", 8], ["--max-steps", 9], ["--method", "byol"]])
def test_a_flag_that_would_change_the_experiment_is_refused_by_name(change, stopped):
    assert change[0] in refusal(call, train, "--out", stopped, "--resume", *change)


def test_the_data_may_move_but_not_change(stopped, images, tmp_path):
    moved = shutil.copytree(images, tmp_path / "moved")
    (moved / "train" / "red" / "0.png").rename(tmp_path / "0.png")
    assert "--data has changed" in refusal(call, train, "--out", stopped, "--resume", "--data", moved)
    (tmp_path / "0.png").rename(moved / "train" / "red" / "0.png")
    call(train, "--out", stopped, "--resume", "--data", moved)
    assert torch.load(stopped / "checkpoint.pt")["step"] == 3


def test_a_damaged_or_newer_checkpoint_is_refused_and_kept(stopped):
    path = stopped / "checkpoint.pt"
    torch.save(torch.load(path) | {"format_version": 99}, path)
    assert "update twoview" in refusal(call, train, "--out", stopped, "--resume")
    path.write_bytes(path.read_bytes()[:5000])
    assert "damaged" in refusal(call, train, "--out", stopped, "--resume")
    assert path.stat().st_size == 5000


def test_a_run_whose_checkpoint_was_moved_away_is_not_started_again(stopped, tmp_path):
    (stopped / "checkpoint.pt").rename(tmp_path / "best.pt")
    log = (stopped / "metrics.jsonl").read_bytes()
    assert "checkpoint.pt is gone" in refusal(call, train, "--out", stopped, "--resume", "--method", "byol")
    assert (stopped / "metrics.jsonl").read_bytes() == log


def test_like_must_agree_with_the_run_that_resumes(stopped, checkpoint, images, tmp_path):
    run("simclr", images, tmp_path / "other", "--temperature", 0.3)
    assert "--temperature 0.3" in refusal(call, train, "--out", stopped, "--resume", "--like", tmp_path / "other")
    call(train, "--out", stopped, "--resume", "--like", checkpoint)
    assert torch.load(stopped / "checkpoint.pt")["step"] == 3


def test_an_epoch_that_min_steps_stretches_has_one_meaning_and_is_remembered(images, tmp_path, capsys, monkeypatch):
    """Four epochs of three steps are stretched to 24 steps, so each has six."""
    monkeypatch.setitem(RECIPES, ("quick", "demanding"), demanding.ROW)  # a method that logs its `epochs_done`
    words = ["--method", "demanding", "--data", images, "--recipe", "quick", "--batch-size", 16, "--optimizer", "sgd"]
    words += ["--epochs", 4, "--min-steps", 24, "--warmup-epochs", 1, "--lr", 0.006, "--keep-every", 2]
    watching = ["--out", tmp_path, "--log-every", 1, "--eval-every", 3, "--workers", 0]
    with stop_at(1), pytest.raises(SystemExit):
        call(train, *words, *watching)
    assert re.search(r"\nsteps +24 of 16 items.* an epoch is 2 passes\n", capsys.readouterr().out)
    call(train, *watching, "--resume")
    lines = metrics(tmp_path)[1:]
    assert [line["epoch"] for line in lines] == pytest.approx([step / 6 for step in range(24)])
    assert [line["lr"] for line in lines[:7]] == pytest.approx([0.001, 0.002, 0.003, 0.004, 0.005, 0.006, 0.006])
    assert [line["step"] for line in lines if "knn_top1" in line] == [18, 24]
    kept = {path.name: torch.load(path)["step"] for path in tmp_path.glob("checkpoint-*")}
    assert kept == {"checkpoint-0002.pt": 12, "checkpoint-0004.pt": 24}


@pytest.mark.parametrize(("method", "flag"), [slow("simclr", "--init"), ("distill", "--teacher")])
def test_the_same_command_resumes_once_the_folder_of_its_weights_has_gone(method, flag, checkpoint, images, tmp_path):
    weights = shutil.copytree(checkpoint.parent, tmp_path / "weights")
    unbroken = run(method, images, tmp_path / "unbroken", flag, weights, "--resume")
    with stop_at(1), pytest.raises(SystemExit):
        run(method, images, tmp_path / "broken", flag, weights, "--resume")
    shutil.rmtree(weights)
    assert flag in refusal(train.main, flags(method, images, tmp_path / "broken", flag, checkpoint, "--resume"))
    assert_identical(run(method, images, tmp_path / "broken", flag, weights, "--resume")["model"], unbroken["model"])
    assert (tmp_path / "broken" / "verdict.json").exists()


def test_part_of_a_command_never_replaces_a_run_that_has_no_checkpoint(images, tmp_path):
    run("byol", images, tmp_path, "--max-steps", 1)
    for name in "checkpoint.pt", "metrics.jsonl":
        (tmp_path / name).unlink()
    assert "give its whole command" in refusal(call, train, "--out", tmp_path, "--resume")
    assert run("byol", images, tmp_path, "--resume")["step"] == 3
