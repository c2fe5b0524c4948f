"""train.py: what a run learns, leaves and refuses, and that neither stopping nor more processes change it."""

import json
import re
import shutil
import signal

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import losses
import train
from run import locked

from helpers import (
    ROOT,
    assert_identical,
    call,
    flags,
    in_float64,
    metrics,
    refusal,
    relative_error,
    run,
    slow,
    stop_at,
    torchrun,
)

THE_THREE = ["simclr", "moco", "byol"]


def test_the_default_run_learns_from_the_bundled_sample(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    call(train, "--method", "simclr", "--batch-size", 64, "--image-size", 16, "--max-steps", 80)
    out, said = tmp_path / "runs" / "simclr-1", capsys.readouterr().out
    lines, logged = [line for line in metrics(out) if "loss" in line], [1, 20, 40, 60, 80]
    assert [line["step"] for line in lines] == logged
    assert all(line["images_per_second"] > 0 and line["effective_rank"] > 5 for line in lines)
    assert 0 <= lines[0]["positive_wins"] < lines[-1]["positive_wins"] - 0.2 < 0.8
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.5
    before, after = map(float, re.search(r"([\d.]+)% before, ([\d.]+)% after", said).groups())
    assert after > before + 2
    assert json.loads((out / "settings.json").read_text())["temperature"] == 0.1 and "temperature" not in said
    assert re.match(r"data +sample.*\nmethod +simclr.* quick .*\nnetwork +quick.*\nsteps +80 ", said)
    assert "linear_eval.py runs/simclr-1/checkpoint.pt" in said
    assert [event.step for event in EventAccumulator(str(out)).Reload().Scalars("loss")] == logged
    assert Image.open(out / "views.png").width > 500
    saved = torch.load(out / "checkpoint.pt")
    assert (saved["format_version"], saved["step"], saved["config"]["batch_size"]) == (5, 80, 64)


@pytest.mark.parametrize("method", THE_THREE)
def test_a_stopped_run_resumes_bit_for_bit_and_no_check_changes_it(method, few, tmp_path):
    unbroken = run(method, few, tmp_path / "unbroken", "--max-steps", 5, "--no-online-probe")
    with stop_at(2), pytest.raises(SystemExit, match="143"):
        run(method, few, tmp_path / "run", "--max-steps", 5, "--eval-every", 1, "--keep-every", 1)
    call(train, "--out", tmp_path / "run", "--resume", "--precision", "fp32", "--eval-every", 1, "--device", "cpu")
    resumed = torch.load(tmp_path / "run" / "checkpoint.pt")
    assert_identical(*((saved["model"], saved["optimizer"]["state"]) for saved in (resumed, unbroken)))
    assert [line["step"] for line in metrics(tmp_path / "run") if "knn_top1" in line] == [0, 3, 5]
    assert resumed["probe"]["steps"] == 5 and torch.load(tmp_path / "run" / "checkpoint-0001.pt")["step"] == 3


def test_streamed_files_resume_with_any_number_of_workers(photos, tmp_path):
    data, words = f"imagefolder:{photos}", ["--image-size", 16, "--max-steps", 4, "--resume"]
    unbroken = run("simclr", data, tmp_path / "unbroken", *words)
    with stop_at(1, signal.SIGINT), pytest.raises(SystemExit, match="130"):
        run("simclr", data, tmp_path / "run", *words, "--workers", 2)
    moved = f"imagefolder:{shutil.copytree(photos, tmp_path / 'moved')}"
    assert_identical(run("simclr", moved, tmp_path / "run", *words, "--workers", 1)["model"], unbroken["model"])


@pytest.mark.slow
def test_two_processes_train_the_same_weights_as_one(few, tmp_path):
    words = "--optimizer", "sgd", "--lr", 0.002, "--image-size", 12, "--eval-every", 1
    jobs = [flags(method, few, tmp_path / method, *words) for method in THE_THREE]
    program = f"import sys, torch; sys.path[0] = {str(ROOT)!r}; import train; torch.set_default_dtype(torch.float64)"
    (tmp_path / "jobs.py").write_text(f"{program}\nfor job in {jobs}: train.main(job)")
    assert torchrun(2, tmp_path / "jobs.py").stdout.count("2 x cpu") == 3  # only the first process prints
    for method in THE_THREE:
        with in_float64():
            alone = run(method, few, tmp_path / f"{method}-alone", *words)
        assert relative_error(torch.load(tmp_path / method / "checkpoint.pt")["model"], alone["model"]) < 1e-9


@pytest.mark.parametrize("precision", ["bf16", slow("fp16")])
def test_mixed_precision_gives_about_the_float32_loss(precision, few, tmp_path):
    for name in "fp32", precision:
        run("simclr", few, tmp_path / name, "--max-steps", 1, "--precision", name)
    exact, mixed = (metrics(tmp_path / name)[0]["loss"] for name in ("fp32", precision))
    assert mixed == pytest.approx(exact, rel=0.05) and mixed != exact


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--method", "simclear"], "simclr, moco, byol"),
        (["--method", "moco", "--recipe", "fast"], "imagenet or cifar"),
        (["--batch-size", 0], "--batch-size"),
        (["--batch-size", 64], "use 48 or less"),
        (["--lr", "nan"], "--lr"),
        (["--jitter", 0, 0, 0, 0.9], "at most 0.5"),
        (["--method", "moco", "--batch-size", 20], "use 16 or 24"),
        (["--arch", "vit-quick", "--image-size", 18], "use 16"),
        (["--data", "missing.npz"], "missing.npz"),
        (["--data", "imagefolder:missing"], "train/CLASS"),
        (["--device", "cuda:99"], "--device cpu"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(words, named, few, tmp_path):
    assert named in refusal(train.main, flags("simclr", few, tmp_path / "run", *words))
    assert not (tmp_path / "run").exists()


def test_nothing_in_a_folder_is_lost(few, tmp_path):
    (tmp_path / "views.png").write_text("mine")
    assert "views.png exists" in refusal(train.main, flags("simclr", few, tmp_path))
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", few, out := tmp_path / "run")
    before = {path: path.read_bytes() for path in out.iterdir()}
    assert "add --resume" in refusal(train.main, flags("simclr", few, out))
    assert "--lr 0.5" in refusal(train.main, flags("simclr", few, out, "--resume", "--lr", 0.5))
    assert "--data has changed" in refusal(train.main, flags("simclr", "sample", out, "--resume"))
    with locked(out):
        assert "another run is training" in refusal(train.main, flags("simclr", few, out, "--resume"))
    assert {path: path.read_bytes() for path in out.iterdir()} == before
    (out / "checkpoint.pt").unlink()
    assert "checkpoint.pt is gone" in refusal(train.main, flags("simclr", few, out, "--resume"))


def test_a_diverged_run_keeps_its_last_good_checkpoint_and_one_with_no_step_is_replaced(few, tmp_path, monkeypatch):
    nt_xent, factors = losses.nt_xent, iter([torch.nan, 1, 1, torch.nan])
    monkeypatch.setattr(losses, "nt_xent", lambda *args, **more: nt_xent(*args, **more) * next(factors))
    for lr, step in (0.1, 0), (0.01, 2):
        assert "not finite" in refusal(train.main, flags("simclr", few, tmp_path, "--save-every", 0, "--lr", lr))
        saved = torch.load(tmp_path / "checkpoint.pt")
        assert (saved["step"], saved["config"]["lr"]) == (step, lr)
        assert all(tensor.isfinite().all() for tensor in saved["model"].values())


def test_the_help_is_short_and_says_where_the_other_flags_are(capsys):
    with pytest.raises(SystemExit):
        train.main(["--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 180 and "--method dino --help" in lines[-1] and "--help-all" in lines[-1]
    assert any("--queue-size" in line for line in lines) and not any("--prototypes" in line for line in lines)
