"""compare.py on real, tiny runs."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import compare
import linear_eval
import losses
import train
from twoview import tables
from twoview.training import comparison, report

from helpers import call, flags, metrics, random_image, refusal, run, stop_at, write_images

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def sweep(tmp_path_factory, images):
    root = tmp_path_factory.mktemp("sweep")
    for method in "simclr", "byol":
        for seed in range(3):
            run(method, images, out := root / f"{method}-{seed}", "--seed", seed, "--eval-every", 1)
            for picture in "neighbours.png", "confusion.png":  # which a run's first evaluation would take time to draw
                (out / picture).touch()
            call(linear_eval, out, "--mode", "knn")
            result = json.loads((out / "evaluations.jsonl").read_text())
            (out / "evaluations.jsonl").write_text(json.dumps(result | {"top1": 50 + 10 * seed**2}) + "\n")
    return root


@pytest.fixture
def runs(sweep, tmp_path):
    return shutil.copytree(sweep, tmp_path / "runs")


@pytest.fixture
def table(capsys):
    def rows_and_notes(runs, *words):
        capsys.readouterr()
        call(compare, *sorted(runs.iterdir()), *words)
        text, notes = capsys.readouterr().out.split("\n\n", 1)
        header, _, *rows = ([cell.strip() for cell in line[2:-2].split(" | ")] for line in text.splitlines())
        return [dict(zip(header, row, strict=True)) for row in rows], notes

    return rows_and_notes


def test_seeds_share_a_row_with_their_mean_and_std(runs, table):
    rows, _ = table(runs)
    assert list(rows[0]) == ["method", "seeds", "monitor kNN", "online probe", "knn", "training, s"]
    expected = f"{np.mean([50, 60, 90]):.1f} ± {np.std([50, 60, 90], ddof=1):.1f}"
    assert [(row["method"], row["seeds"], row["knn"]) for row in rows] == [
        (method, "0, 1, 2", expected) for method in ("byol", "simclr")
    ]


def test_only_settings_that_differ_are_shown_and_moved_data_is_the_same_data(runs, images, tmp_path, table):
    moved = shutil.copytree(images, tmp_path / "moved")
    run("simclr", moved, runs / "simclr-3", "--seed", 3, "--eval-every", 1)
    run("simclr", images, runs / "warm", "--temperature", 0.3)
    rows, notes = table(runs)
    assert [(row["method"], row["temperature"], row["seeds"]) for row in rows] == [
        ("byol", "", "0, 1, 2"),
        ("simclr", "0.1", "0, 1, 2, 3"),
        ("simclr", "0.3", "0"),
    ]
    assert not {"data", "batch_size", "momentum", "hidden_dim"} & set(rows[0])
    assert rows[1]["knn"].endswith("(3 of 4)") and rows[2]["knn"] == "not evaluated"
    assert "warm is not evaluated" in notes


def test_an_unfinished_run_is_marked_and_its_early_evaluation_never_counts(runs, images, table):
    with stop_at(1), pytest.raises(SystemExit):
        run("byol", images, runs / "byol-3", "--seed", 3)
    call(linear_eval, runs / "byol-3", "--mode", "knn")
    rows, notes = table(runs)
    assert rows[0]["seeds"] == "0, 1, 2, 3 (unfinished)" and "at step 1 of 3" in notes
    assert rows[0]["knn"] == rows[1]["knn"] + " (3 of 4)"
    run("byol", images, runs / "byol-3", "--seed", 3, "--resume")
    assert table(runs)[0][0]["knn"] == rows[0]["knn"]


@pytest.mark.parametrize("change", ["--knn-k", "--image-size", "--label-fraction", "--data"])
def test_another_protocol_or_data_set_gets_its_own_column(change, runs, tmp_path, table):
    value = {"--knn-k": [2], "--image-size": [24], "--label-fraction": [0.9]}.get(change)
    value = [write_images(tmp_path / "other", 8, seed=5)] if value is None else value
    call(linear_eval, runs / "simclr-0", "--mode", "knn", change, *value)
    rows, notes = table(runs)
    first, second = (name for name in rows[0] if "knn" in name)
    assert rows[0][first] == rows[1][first]
    assert rows[0][second] == "not evaluated"
    assert f"- {first}: " in notes and f"- {second}: " in notes


def test_names_stay_text(runs, images, tmp_path, table, monkeypatch):
    run("simclr", write_images(tmp_path / "a|<b>*$_$", 8, seed=5), runs / "=cmd", "--eval-every", 1)
    monkeypatch.chdir(runs)
    rows, _ = table(runs.relative_to(runs), "--csv", tmp_path / "table.csv")
    assert rows[0]["data"].endswith(r"a\|\<b\>\*\$\_\$")
    with open(tmp_path / "table.csv", encoding="utf-8-sig", newline="") as file:
        cells = list(csv.DictReader(file))
    assert cells[0]["runs"] == "'=cmd" and float(cells[1]["knn"]) == pytest.approx(200 / 3, abs=1e-3)
    assert tables.escaped("batch_size\n_x_") == r"batch_size \_x\_"


def test_the_curve_has_the_seeds_range_and_the_time_of_training(runs, tmp_path, table):
    folders = sorted(runs.glob("byol-*"))
    first = [metrics(folder)[0]["knn_top1"] for folder in folders]
    seconds = [
        16 / lines[1]["images_per_second"] + 32 / lines[2]["images_per_second"] for lines in map(metrics, folders)
    ]
    curve = report.mean_curve([comparison.read_run(folder / "checkpoint.pt") for folder in folders])
    assert curve[0].tolist() == pytest.approx([0, 0, min(first), np.mean(first), max(first)])
    assert curve[1, :2].tolist() == pytest.approx([3, np.mean(seconds)])
    losses = report.mean_curve([comparison.read_run(folder / "checkpoint.pt") for folder in folders], "loss")
    assert losses[-1, 3] == pytest.approx(np.mean([metrics(folder)[-1]["loss"] for folder in folders]))
    pytest.importorskip("matplotlib")
    table(runs, "--plot", tmp_path / "curves.png")
    assert Image.open(tmp_path / "curves.png").width > 1000
    table(runs, "--plot", tmp_path / "loss.svg", "--metric", "loss")
    assert "loss (mean" in (tmp_path / "loss.svg").read_text()
    assert "from effective_rank" in refusal(
        call, compare, runs / "byol-0", "--plot", tmp_path / "x.png", "--metric", "los"
    )


def test_bad_input_gets_one_line(runs, tmp_path):
    (tmp_path / "table.csv").write_text("mine")
    assert "exists already" in refusal(call, compare, runs / "byol-0", "--csv", tmp_path / "table.csv")
    assert "none of these is a run" in refusal(call, compare, tmp_path)
    assert "there is no folder" in refusal(call, compare, tmp_path / "misspelt")
    assert ".png" in refusal(call, compare, runs / "byol-0", "--plot", tmp_path / "curves.txt")


def test_a_folder_that_is_no_run_is_skipped_and_a_diverged_run_is_called_so(runs, images, capsys, monkeypatch):
    (runs / "notes").mkdir()
    (runs / "table.csv").touch()
    nt_xent, factors = losses.nt_xent, iter([1, torch.nan, 1])
    monkeypatch.setattr(losses, "nt_xent", lambda *args, **more: nt_xent(*args, **more) * next(factors))
    refusal(train.main, flags("simclr", images, runs / "hot", "--lr", 9))
    capsys.readouterr()
    call(compare, *sorted(runs.iterdir()))
    said = capsys.readouterr()
    assert "notes is no run" in said.err and "table.csv is no run" in said.err
    assert "| 0 (diverged) | diverged |" in said.out and "always guessing gives 33.3" in said.out


def test_streamed_data_counts_by_its_pixels_and_not_by_its_names(photos, tmp_path, table):
    other = shutil.copytree(photos, tmp_path / "other")
    for seed, file in enumerate(sorted(other.rglob("*.png"))):
        random_image(np.random.default_rng(seed), size=Image.open(file).size).save(file)
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", photos, out := tmp_path / "runs" / "photos")
    assert "--data has changed" in refusal(call, train, "--out", out, "--resume", "--data", other)
    run("simclr", photos, out, "--resume")
    run("simclr", other, tmp_path / "runs" / "other", "--seed", 1)
    for data in photos, other:
        call(linear_eval, out, "--mode", "knn", "--data", data, "--workers", 0)
    rows, _ = table(tmp_path / "runs")
    assert [row["seeds"] for row in rows] == ["1", "0"] and {f"{photos.name}: knn", "other: knn"} < set(rows[0])
