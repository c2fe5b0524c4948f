"""What export.py writes works without this project."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
import torchvision

import export
import linear_eval
from twoview import tables

from helpers import ROOT, call, refusal, run

SHORT = ["--max-steps", 1, "--batch-size", 4, "--optimizer", "sgd"]


def snippet(page):
    return re.search(r"```python\n(import json\n.*?)```", (ROOT / page).read_text(), re.DOTALL).group(1)


@pytest.mark.parametrize("stem", ["--small-stem", "--no-small-stem"])
@pytest.mark.slow
def test_the_docs_lines_load_the_weights_and_give_the_exported_embedding(stem, photos, tmp_path, monkeypatch):
    run("simclr", photos, tmp_path / "run", "--recipe", "photos", "--image-size", 32, stem, *SHORT)
    (tmp_path / "one").mkdir()
    shutil.copy(shutil.copy(photos / "test" / "red" / "0.png", tmp_path / "photo.jpg"), tmp_path / "one")
    monkeypatch.chdir(tmp_path)
    call(export, "run/checkpoint.pt", "--weights", "backbone.pt")
    call(export, "run/checkpoint.pt", "--embeddings", "e.npz", "--data", "one", "--device", "cpu", "--workers", 0)
    exec(snippet("docs/files.md"), names := {})
    np.testing.assert_allclose(names["embedding"].detach(), np.load("e.npz")["embeddings"], atol=1e-4)


@pytest.mark.parametrize("method", ["simclr", "cpc"])
def test_exported_weights_are_fed_as_their_checkpoint_was(method, data, tmp_path):
    run(method, data, tmp_path, "--max-steps", 1)
    call(export, tmp_path / "checkpoint.pt", "--weights", tmp_path / "weights.pt")
    for name in "checkpoint", "weights":
        call(export, tmp_path / f"{name}.pt", "--embeddings", tmp_path / f"{name}.npz", "--data", data)
    np.testing.assert_array_equal(*(np.load(tmp_path / f"{n}.npz")["embeddings"] for n in ("checkpoint", "weights")))


@pytest.mark.slow
def test_a_classifiers_weights_are_a_whole_torchvision_resnet(images, tmp_path):
    run("simclr", images, tmp_path, "--arch", "resnet18", "--no-small-stem", *SHORT)
    call(linear_eval, tmp_path / "checkpoint.pt", "--label-fraction", 0.1, "--save", tmp_path / "classifier.pt")
    call(export, tmp_path / "classifier.pt", "--weights", tmp_path / "whole.pt")
    model = torchvision.models.resnet18(num_classes=len(json.loads((tmp_path / "whole.json").read_text())["classes"]))
    model.load_state_dict(torch.load(tmp_path / "whole.pt"))
    assert torch.equal(model.fc.weight, torch.load(tmp_path / "classifier.pt")["head"]["weight"])


def test_predictions_name_the_right_files_and_stay_text(checkpoint, photos, tmp_path, capsys):
    labelled = shutil.copytree(photos / "train", tmp_path / "labelled")
    for old, new in ("red", "=rouge"), ("green", "007"), ("blue", 'синий, "a"'):
        (labelled / old).rename(labelled / new)
    (new := tmp_path / "new").mkdir()
    for colour, name in ("red", "+1.png"), ("green", "a.png"), ("blue", "猫.PNG"):
        shutil.copy(photos / "test" / colour / "0.png", new / name)
    (new / "0-broken.jpg").touch()
    call(linear_eval, checkpoint, "--data", labelled, "--workers", 0, "--save", tmp_path / "classifier.pt")
    call(export, tmp_path / "classifier.pt", "--predictions", tmp_path / "out.csv", "--data", new)
    with open(tmp_path / "out.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["path"]: row["class"] for row in rows} == {
        "'+1.png": "'=rouge",
        "a.png": "'007",
        "猫.PNG": 'синий, "a"',
    }
    assert all(1 / 3 < float(row["confidence"]) <= 1 for row in rows)
    assert "0-broken.jpg" in capsys.readouterr().err


def test_only_names_that_a_spreadsheet_would_change_get_an_apostrophe():
    for name in (
        "=1+1",
        "+a",
        "-a",
        "@a",
        " =a",
        "\ta",
        "'a",
        "007",
        "1e5",
        "3-4",
        "1/2",
        "-1+2",
        "00.5",
        "12:30",
        "1" * 16,
    ):
        assert tables.as_text(name) == "'" + name
    for name in "cat", "7", "0", "120", "0.5", "1.0", "-1", "a=b", "2024/1.jpg", "e":
        assert tables.as_text(name) == name


def test_audio_of_any_length_gets_one_embedding_for_each_file(sounds, tmp_path):
    run("cpc", sounds, tmp_path, "--max-steps", 1)
    (folder := tmp_path / "new").mkdir()
    for length in 10, 1600, 70_000:
        pytest.importorskip("soundfile").write(folder / f"{length}.flac", np.sin(np.arange(length)) / 2, 8000)
    call(export, tmp_path / "checkpoint.pt", "--embeddings", tmp_path / "e.npz", "--data", folder)
    saved = np.load(tmp_path / "e.npz")
    assert saved["paths"].tolist() == ["10.flac", "1600.flac", "70000.flac"]
    assert len(saved["embeddings"]) == 3 and np.isfinite(saved["embeddings"]).all()


def test_bad_input_gets_one_line_and_writes_nothing(checkpoint, images, tmp_path):
    for words, named in [
        ([], "nothing to export"),
        (["--embeddings", tmp_path / "e.npz"], "--data"),
        (["--predictions", tmp_path / "p.csv", "--data", images], "no classifier"),
        (["--weights", checkpoint], "exists already"),
        (["--weights", tmp_path / "w.json"], "two outputs"),
        (["--weights", checkpoint / "w.pt"], "no writable folder"),
        (["--weights", tmp_path / "w.pt", "--embeddings", tmp_path / "e.npz", "--data", "nowhere"], "nowhere"),
    ]:
        assert named in refusal(call, export, checkpoint, *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_half_precision_is_asked_for_and_never_served_in_place_of_full(checkpoint, photos, tmp_path, evaluate):
    def embeddings(name, *words):
        call(
            export,
            checkpoint,
            "--data",
            photos,
            "--embeddings",
            tmp_path / name,
            "--device",
            "cpu",
            "--workers",
            0,
            *words,
        )
        return np.load(tmp_path / name)["embeddings"]

    half, full = embeddings("half.npz", "--precision", "bf16"), embeddings("full.npz")
    np.testing.assert_array_equal(full, embeddings("anew.npz", "--cache-gb", 0))
    assert half.dtype == np.float32 and 1e-4 < np.linalg.norm(half - full) / np.linalg.norm(full) < 2e-2
    copy = shutil.copy(checkpoint, tmp_path)
    results = [evaluate(copy, *words) for words in ([], ["--precision", "bf16"])]
    assert [result["settings"].get("precision") for result in results] == [None, "bf16"]
    assert results[0]["calibration_error"] != results[1]["calibration_error"]
    assert "--precision" in refusal(call, export, checkpoint, "--weights", tmp_path / "w.pt", "--precision", "fp16")
