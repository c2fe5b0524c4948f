"""Good data is not refused, and a message names the true cause and a way that works."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import config
import linear_eval
import models
import networks
import train
import twoview
from recipes import RECIPES

from helpers import ROOT, call, flags, garments, metrics, refusal, run, save_image, write_images
from signals_data import SMALL

KNN = dict(mode="knn", workers=0, device="cpu")


def test_a_class_called_label_is_read_and_a_refusal_of_a_layout_can_be_overridden(checkpoint, tmp_path):
    for i in range(6):
        for name, rows in ("label", 2), ("invoice", 3):  # white pages, with lines of print
            page = np.full((64, 64), 255, "u1")
            page[10 + i : 50 : 40 // rows, 5 : 30 + 5 * i] = 0
            save_image(tmp_path / "scans" / name / f"{i}.png", page)
        for data, name in ("dark", "masks"), ("exams", "test"):
            save_image(tmp_path / data / name / f"{i}.png", 255 * np.tri(32, k=-3 * i, dtype="u1"))
            save_image(tmp_path / data / "bags" / f"{i}.png", garments(8)[i])
    assert list(twoview.evaluate(checkpoint, tmp_path / "scans", **KNN)["per_class"]) == ["invoice", "label"]
    for data in tmp_path / "dark", tmp_path / "exams":
        assert "--trust-layout" in refusal(call, linear_eval, checkpoint, "--data", data)
        assert len(twoview.evaluate(checkpoint, data, trust_layout=True, **KNN)["per_class"]) == 2


def test_only_the_exact_name_means_unlabelled(checkpoint, tmp_path):
    for label, name in enumerate(["can", "unlabeled_bottle", "Unlabeled"]):
        for i in range(5):
            save_image(tmp_path / name / f"{i}.png", garments(label)[i])
    assert list(twoview.evaluate(checkpoint, tmp_path, **KNN)["per_class"]) == ["can", "unlabeled_bottle"]


def test_a_val_with_no_classes_points_to_a_table(checkpoint, tmp_path, capsys):
    write_images(tmp_path / "train", 5)
    save_image(tmp_path / "val" / "images" / "0.png", garments(0)[0])
    twoview.evaluate(checkpoint, tmp_path, **KNN)
    assert re.search("left out: val.*label table", capsys.readouterr().err)


def test_the_monitors_bank_has_some_of_each_of_many_classes(tmp_path):
    """Each of 200 classes is a colour, so only a bank that lacks it can miss."""
    colours = np.random.default_rng(0).integers(256, size=(200, 2, 2, 3), dtype="u1").repeat(4, 1).repeat(4, 2)
    data = {"train": (colours.repeat(6, 0), np.arange(200).repeat(6)), "test": (colours | 1, np.arange(200))}
    data["train"][0][:, 0, 0, 0] += np.arange(1200, dtype="u1") % 6
    model = twoview.pretrain(data, out=tmp_path, group_similar=False, **SMALL | dict(max_steps=1, eval_every=1))
    assert model.history[0]["knn_top1"] > 90


@pytest.mark.slow
def test_a_run_that_ends_below_its_start_names_the_views(tmp_path, capsys):
    """The class is a tint, which the default views teach the network to ignore."""
    rng, shapes = np.random.default_rng(0), np.concatenate([garments(label)[:50] for label in range(10)])
    labels, order = rng.integers(2, size=500), rng.permutation(500)
    tints = np.array([[1, 0.55, 0.2], [1, 0.8, 0.2]])[labels] * rng.uniform(0.7, 1, (500, 1))
    pixels = (shapes[order, :, :, None] * tints[:, None, None]).astype("u1")
    for i, (x, label) in enumerate(zip(pixels, labels, strict=True)):
        save_image(tmp_path / "data" / ("train" if i < 400 else "test") / str(label) / f"{i}.png", x)
    run("simclr", tmp_path / "data", tmp_path / "run", "--batch-size", 64, "--max-steps", 120, "--eval-every", 20)
    first, last = (line["knn_top1"] for line in metrics(tmp_path / "run") if "knn_top1" in line)
    assert last < first and re.search("ended below its start.*--jitter", capsys.readouterr().err)


def test_the_projection_of_a_method_with_no_head_is_its_features(images, tmp_path):
    with mock.patch.dict(RECIPES), mock.patch.dict(models.METHODS), mock.patch.dict(config.PARENTS):

        class Headless(models.SimCLR, name="headless"):
            @classmethod
            def from_config(cls, config, backbone):
                return cls(networks.Encoder(backbone, nn.Identity()), 0.5)

        RECIPES["quick", "headless"] = RECIPES["quick", "simclr"]
        run("headless", images, tmp_path)
        both = [twoview.evaluate(tmp_path, features=each, workers=0) for each in ("projection", "backbone")]
    assert both[0]["calibration_error"] == pytest.approx(both[1]["calibration_error"], abs=1e-4)


def test_a_path_is_never_a_data_sets_name(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_images(Path("sample"), 5, seed=3)
    assert list(twoview.evaluate(checkpoint, Path("./sample"), **KNN)["per_class"]) == ["blue", "green", "red"]


def test_a_vit_is_not_evaluated_at_a_size_that_drops_the_edge(images, tmp_path):
    run("simclr", images, tmp_path, "--arch", "vit-quick", "--max-steps", 1)
    assert "use 20 or 24" in refusal(lambda: twoview.load(tmp_path, image_size=23))
    assert "use 20 or 24" in refusal(lambda: twoview.evaluate(twoview.load(tmp_path), image_size=23))


@pytest.mark.parametrize(
    ("method", "words", "named"),
    [
        ("ibot", ["--patch-size", 1], "2 px or more: give their side as --patch-size"),
        ("simclr", ["--recipe", "speedrun", "--local-views", 2], "raise --local-size"),
    ],
)
def test_the_flag_at_fault_is_named(method, words, named, images, tmp_path):
    assert named in refusal(train.main, flags(method, images, tmp_path, *words))


def test_the_docs_say_that_positions_are_a_grid_and_no_receptive_field():
    assert "not where a cell's receptive field" in " ".join((ROOT / "docs" / "extending.md").read_text("utf-8").split())


def test_the_advice_for_a_teacher_of_your_own_network_works(images, tmp_path, monkeypatch):
    def build():
        network = nn.Sequential(nn.Conv2d(3, 8, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        network.width = 8
        return network

    data, settings = images / "train" / "red", SMALL | dict(recipe="quick", max_steps=1)
    mine = twoview.pretrain(data, backbone=build(), out=tmp_path / "mine", **settings)
    message = refusal(lambda: twoview.pretrain(data, teacher=mine, out=tmp_path / "student", **settings))
    assert re.search("cannot teach.*IMAGE_BACKBONES.*teacher_arch", message)
    monkeypatch.setitem(networks.IMAGE_BACKBONES, "mine", build)
    torch.save(mine.backbone.state_dict(), tmp_path / "mine.pt")
    teacher = dict(teacher=tmp_path / "mine.pt", teacher_arch="mine", teacher_size=24)
    twoview.pretrain(data, out=tmp_path / "student", **teacher, **settings)
    kept = twoview.load(tmp_path / "student" / "teacher.pt", device="cpu").backbone
    torch.testing.assert_close(kept.state_dict(), mine.backbone.state_dict())
