"""A saved model is never tested on a file that it trained on."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import linear_eval
from linear_eval import accuracy, knn_scores

from helpers import COLOURS, call, random_image, run, slow, write_images
from package_helpers import load, names


def contents(split):
    return {Path(split.full_name(row)).read_bytes() for row in range(len(split))}


@pytest.mark.parametrize("seed", [0, *map(slow, [1, 2, 3])])
def test_whatever_files_come_go_and_are_copied(seed, loaded, tmp_path, monkeypatch):
    def unfitted(vectors, labels, n_classes, *more, **named):  # the fit has no say in the split, and takes long
        return torch.nn.Linear(vectors.shape[1], n_classes).requires_grad_(False), 1.0, None

    monkeypatch.setattr(linear_eval, "logistic_regression", unfitted)
    chance, rng = random.Random(seed), np.random.default_rng(seed)
    folder, model = write_images(tmp_path / "data", 15, seed=seed), tmp_path / "0" / "checkpoint.pt"
    run("simclr", folder, model.parent, "--max-steps", 1, "--batch-size", 4)
    trained, removed = contents(loaded[-1].train), []
    for turn in range(1, 6):
        for i in range(chance.randint(1, 8)):
            file, label = chance.choice(sorted(folder.rglob("*.png"))), chance.choice(list(COLOURS))
            new = folder / label / f"{chance.choice('0az')}-{turn}-{i}.png"
            match chance.choice(["add", "remove", "copy", "move", "restore"]):
                case "add":
                    random_image(rng, COLOURS[label]).save(new)
                case "remove":
                    removed.append(file.read_bytes())
                    file.unlink()
                case "copy":
                    shutil.copy(file, new)
                case "move":
                    file.rename(new)
                case "restore" if removed:
                    new.write_bytes(removed.pop())
        if chance.random() < 0.3:
            folder = folder.rename(tmp_path / f"data-{turn}")
        if chance.random() < 0.3:
            run("simclr", folder, tmp_path / str(turn), "--max-steps", 1, "--batch-size", 4, "--init", model)
            model = tmp_path / str(turn) / "checkpoint.pt"
        else:
            call(linear_eval, model, "--data", folder, "--save", model := tmp_path / f"{turn}.pt", "--workers", 0)
        trained |= contents(loaded[-1].train)
        assert len(loaded[-1].test) >= 3 and not contents(loaded[-1].test) & trained


def test_one_new_file_leaves_the_test_as_it_was(loaded, tmp_path):
    folder = write_images(tmp_path / "data", 10)
    run("simclr", folder, tmp_path / "run")
    random_image(np.random.default_rng(9)).save(folder / "blue" / "00.png")
    call(linear_eval, tmp_path / "run", "--mode", "knn")
    assert names(loaded[0].test) == names(loaded[1].test) and len(loaded[1].train) == 25


@pytest.mark.parametrize("per_class", [3, 10])
def test_copies_stay_together_and_every_class_is_tested(per_class, tmp_path):
    for file in list(write_images(tmp_path, per_class).rglob("*.png")):
        shutil.copy(file, file.with_stem(file.stem + " (1)"))
    dataset = load(tmp_path)
    assert not contents(dataset.train) & contents(dataset.test)
    assert dataset.test.labels.bincount().tolist() == [2 * round(per_class / 5)] * 3


def test_a_file_that_moves_from_train_to_test_is_left_out(checkpoint, images, tmp_path, capsys):
    folder = shutil.copytree(images, tmp_path / "data")
    (folder / "train" / "red" / "9.png").rename(folder / "test" / "red" / "9.png")
    call(linear_eval, checkpoint, "--data", folder, "--mode", "knn", "--json")
    said = capsys.readouterr()
    assert json.loads(said.out)["n_test"] == 15 and "1 items of test that this model has trained on" in said.err


def test_the_monitors_test_files_are_kept_out_of_the_training_data(loaded, tmp_path, capsys):
    labelled, photos = write_images(tmp_path / "labelled", 10), tmp_path / "photos"
    photos.mkdir()
    for i, file in enumerate(labelled.rglob("*.png")):
        shutil.copy(file, photos / f"{i}.png")
    run("simclr", photos, tmp_path / "run", "--eval-data", labelled)
    run("simclr", photos, tmp_path / "run", "--resume")
    call(linear_eval, tmp_path / "run", "--data", labelled, "--mode", "knn")
    monitored, trained, _, resumed, evaluated = loaded
    assert len(trained.train) == 24 and contents(resumed.train) == contents(trained.train)
    assert contents(evaluated.test) == contents(monitored.test) and not contents(evaluated.test) & contents(
        trained.train
    )
    assert "saw these" not in capsys.readouterr().err


def test_balanced_accuracy_and_the_interval_expose_a_skewed_test_set(checkpoint, images, tmp_path, capsys):
    folder = shutil.copytree(images, tmp_path / "data")
    for i in range(5):  # the one image left in blue is red
        (folder / "test" / "blue" / f"{i}.png").unlink()
    random_image(np.random.default_rng(5), COLOURS["red"]).save(folder / "test" / "blue" / "0.png")
    call(linear_eval, checkpoint, "--data", folder, "--json")
    result = json.loads(capsys.readouterr().out)
    assert (result["top1"], result["balanced"]) == pytest.approx((100 * 10 / 11, 100 * 2 / 3))
    for end in result["top1_interval"]:  # Wilson's ends are where the score test has z = 1.96
        assert abs(10 / 11 - end / 100) == pytest.approx(1.96 * (end / 100 * (1 - end / 100) / 11) ** 0.5, rel=1e-3)


@pytest.mark.slow
def test_knn_and_the_probe_never_copy_the_features(monkeypatch):
    monkeypatch.setattr(linear_eval, "MAX_COPIED", 0)
    monkeypatch.setattr(linear_eval, "DECAYS", (1.0,))
    bank, labels = torch.randn(400_000, 128), torch.arange(400_000) % 2
    with NewTensors() as watch:
        scores = knn_scores(bank[:200], bank, labels, 2, k=1)
    assert watch.count_over(bank.nbytes / 2) == 1 and watch.count_over(bank.nbytes * 0.7) == 0  # the one buffer
    assert scores.argmax(dim=1).tolist() == labels[:200].tolist()

    bank, labels = bank[:40_000], (bank[:40_000, 0] > 0).long()
    with NewTensors() as watch:
        head, *_ = linear_eval.logistic_regression(bank, labels, 2, np.arange(len(bank)) % 5 == 0)
    assert watch.count_over(bank.nbytes / 4) == 0 and accuracy(head(bank), labels) > 95


class NewTensors(TorchDispatchMode):
    """Notes the size of each new tensor."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and operation._schema.returns[0].alias_info is None:
            self.sizes.append(result.nbytes)
        return result

    def count_over(self, size):
        return sum(each > size for each in self.sizes)


def test_the_same_images_in_another_format_get_the_same_split(tmp_path):
    before = load(write_images(tmp_path, 10)).test.pixels
    for file in list(tmp_path.rglob("*.png")):
        Image.open(file).save(file.with_suffix(".tif"))
        file.unlink()
    assert torch.equal(load(tmp_path).test.pixels, before)
