"""--teacher, and the cache of frozen features that it shares with evaluation and export."""

import itertools
import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import export
import linear_eval
import models
import train
import twoview
from twoview import full_config
from twoview.data import cache
from twoview.data.items import Items
from twoview.data.readers import Reader
from twoview.evaluation import features, verdict
from twoview.training import teacher as teaching
from twoview.weights import loading

import signals_data
from helpers import (
    assert_identical,
    call,
    flags,
    garments,
    random_image,
    refusal,
    run,
    save_image,
    stop_at,
    write_images,
)
from package_helpers import load, names

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def passes(monkeypatch):
    """The size of each image that goes through a frozen network."""
    sizes, plain_batches = [], Items.plain_batches

    def counting(items, c, device, workers, size=None):
        sizes.extend([c.eval_size] * len(items) if size else [])  # the monitor gives no size
        return plain_batches(items, c, device, workers, size)

    monkeypatch.setattr(Items, "plain_batches", counting)
    return sizes


def test_the_loss_is_the_distance_to_each_images_centred_target():
    model, teacher = models.build_method(full_config.resolve("distill", embedding_dim=5)), torch.randn(9, 5) + 3
    model.set_targets(teacher)
    model.set_batch(items := torch.tensor([7, 0, 3, 4]), items)
    x = torch.randn(4, 3, 16, 16)
    expected = F.mse_loss(F.normalize(model.encoder(x)), F.normalize(teacher - teacher.mean(0))[items]) * 5
    assert model([x]).item() == pytest.approx(expected.item()) and "targets" not in model.state_dict()


def test_the_student_learns_the_teachers_features_of_new_images(checkpoint, tmp_path):
    images = np.concatenate([garments(label)[:80] for label in range(10)])
    teacher, new = twoview.load(checkpoint), images[1::2]
    student = twoview.pretrain(
        images[::2], teacher=teacher, out=tmp_path, batch_size=32, max_steps=40, image_size=16, eval_size=16, workers=0
    )
    head = {name: x for name, x in torch.load(tmp_path / "checkpoint.pt")["model"].items() if ".head." in name}
    predicted, wanted = (
        F.linear(torch.from_numpy(student.embed(new)), *head.values()),
        torch.from_numpy(teacher.embed(new)),
    )
    assert (
        F.cosine_similarity(predicted, wanted - wanted.mean(dim=0)).mean() > 0.5
    )  # 0 for chance, or for another's target


def test_each_image_meets_the_teacher_once_at_its_size_and_the_run_resumes_without_it(photos, passes, tmp_path, capsys):
    run("simclr", photos, teacher := tmp_path / "teacher", "--eval-size", 40, "--max-steps", 1)
    call(export, teacher, "--data", photos / "train", "--embeddings", tmp_path / "e.npz", "--workers", 0)
    words = ["--teacher", teacher, "--max-steps", 4, "--resume"]
    unbroken = run("distill", photos, tmp_path / "unbroken", *words)
    targets = torch.load(tmp_path / "unbroken" / "targets.pt")["features"]
    np.testing.assert_array_equal(targets, np.load(tmp_path / "e.npz")["embeddings"])
    said, facts = capsys.readouterr().out, json.loads((tmp_path / "unbroken" / "verdict.json").read_text())
    assert list(facts["images_per_second"]) == [
        "the initial weights at 32 px",
        "the student at 32 px",
        "the teacher at 40 px",
    ]
    assert said.count("images a second") == 3

    with stop_at(2), pytest.raises(SystemExit):
        run("distill", photos, tmp_path / "broken", *words)
    call(linear_eval, teacher, "--workers", 0)
    call(linear_eval, tmp_path / "broken" / "teacher.pt", "--workers", 0)
    assert passes.count(40) == 48 + 15
    np.testing.assert_allclose(targets, twoview.load(teacher).embed(photos / "train"), atol=1e-5)
    for gone in teacher, tmp_path / "cache":
        shutil.rmtree(gone)
    (tmp_path / "broken" / "teacher.pt").unlink()
    call(train, "--out", tmp_path / "broken", "--resume", "--workers", 0, "--device", "cpu", "--precision", "fp32")
    assert_identical(torch.load(tmp_path / "broken" / "checkpoint.pt")["model"], unbroken["model"])


def test_the_teacher_is_built_once_to_train_and_at_most_once_more_for_the_verdict(
    checkpoint, images, tmp_path, monkeypatch
):
    sizes, build = [], loading.build_backbone
    monkeypatch.setattr(loading, "build_backbone", lambda c: sizes.append(c.eval_size) or build(c))
    words = ["--teacher", checkpoint, "--teacher-size", 20, "--max-steps", 2]
    with stop_at(1), pytest.raises(SystemExit):
        run("distill", images, tmp_path / "run", *words)
    assert sizes.count(20) == 1
    run("distill", images, tmp_path / "run", *words, "--resume")
    assert sizes.count(20) <= 2 and (tmp_path / "run" / "verdict.json").exists()


def test_the_teacher_sees_long_images_whole_as_evaluation_does(checkpoint, tmp_path, loaded, capsys):
    """The class is a red patch at one end, which a central crop leaves out."""
    rng = np.random.default_rng(0)
    for i in range(40):
        pixels = np.array(random_image(rng, size=(128, 32)))
        if i % 2:
            pixels[:, :32] = 255, 0, 0
        save_image(tmp_path / "data" / ["plain", "marked"][i % 2] / f"{i}.png", pixels)
    run("distill", tmp_path / "data", tmp_path / "run", "--teacher", checkpoint, "--max-steps", 1)
    assert "sees them whole" in capsys.readouterr().err
    targets, items = torch.load(tmp_path / "run" / "targets.pt")["features"], loaded[0].train
    squeezed = [Image.open(items.read(row)).resize((32, 32), Image.Resampling.BILINEAR) for row in range(len(items))]
    np.testing.assert_allclose(targets, twoview.load(checkpoint).embed(squeezed), atol=1e-5)
    np.testing.assert_allclose(targets, twoview.load(tmp_path / "run" / "teacher.pt").embed(squeezed), atol=1e-5)


def test_a_student_is_never_tested_on_what_its_teacher_trained_on(tmp_path, loaded):
    data = write_images(tmp_path / "data", 15)
    run("simclr", data, tmp_path / "teacher", "--holdout", 0.1, "--max-steps", 1)
    run("distill", data, tmp_path / "student", "--teacher", tmp_path / "teacher", "--holdout", 0.5, "--max-steps", 1)
    assert names(loaded[1].test) == names(loaded[0].test) != []


def test_a_custom_network_and_transform_can_be_taught(checkpoint, tmp_path):
    network = nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 8))
    data = torch.from_numpy(np.concatenate([garments(1)[:20], garments(8)[:20]])) / 255, np.repeat([0, 1], 20)
    twoview.pretrain(
        data, backbone=network, transform=lambda x: x.flip(1), teacher=checkpoint, out=tmp_path, **signals_data.SMALL
    )
    assert len(json.loads((tmp_path / "verdict.json").read_text())["accuracies"]) == 3


class Pixels(nn.Module):
    """The image at `side` px, which is all that it has for features."""

    def __init__(self, side):
        super().__init__()
        self.side, self.width, self.scale = side, side**2, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.scale * F.adaptive_avg_pool2d(x[:, :1], self.side).flatten(1) + 3


@pytest.mark.parametrize(
    ("student", "n_test", "use", "reason"),
    [
        (2, 400, "teacher.pt", "more than 5"),
        (14, 400, "checkpoint.pt", "less than 5"),
        (7, 30, "teacher.pt", "may be more than 5"),
    ],
)
def test_the_verdict_names_the_student_only_if_it_is_shown_to_be_near_its_teacher(
    student, n_test, use, reason, tmp_path, monkeypatch, capsys
):
    work = []  # the clock counts pixels, so the teacher is the slowest on any machine
    monkeypatch.setattr(verdict, "time", SimpleNamespace(perf_counter=lambda: sum(work) / 1e6))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "classifier.pt").touch()
    sample = load("sample").map(lambda split: split[:400])
    sample = replace(sample, train=sample.train[:200], test=sample.test[:n_test])

    def candidate(name, side, size):
        (network := Pixels(side)).register_forward_pre_hook(lambda _, inputs: work.append(inputs[0].numel()))
        c = full_config.resolve(eval_size=size, eval_resize=size)
        return verdict.Candidate(name, network, c, tmp_path / f"{name}.pt")

    starts = [candidate("initial", 1, 14), candidate("original", 2, 28)]
    verdict.weigh(starts, candidate("checkpoint", student, 14), sample, None, 0, candidate("teacher", 14, 56))
    facts = json.loads((tmp_path / "verdict.json").read_text())
    said = capsys.readouterr().out
    assert facts["use"] == use and reason in said
    assert re.search(f"{use} --save classifier-2.pt", said)  # with no --folds, as the data has its own test split


def test_mistakes(checkpoint, images, tmp_path):
    assert "needs a --teacher" in refusal(train.main, flags("distill", images, tmp_path))
    assert "takes no --teacher" in refusal(train.main, flags("byol", images, tmp_path, "--teacher", checkpoint))
    assert "no file" in refusal(train.main, flags("distill", images, tmp_path, "--teacher", tmp_path / "gone.pt"))
    torch.save({"weight": torch.ones(3, 3)}, tmp_path / "other.pt")
    assert "--teacher-arch" in refusal(
        train.main, flags("distill", images, tmp_path, "--teacher", tmp_path / "other.pt")
    )


def frozen(backbone, folder, cache_gb=1, **settings):
    c = full_config.resolve(**settings)
    items = Reader(c, cache.Cache(cache_gb)).read(folder)
    return features.embed_frozen(backbone, items, c, workers=0)[0]


def test_cached_features_are_those_without_a_cache_and_are_never_stale(checkpoint, photos, passes, tmp_path):
    folder, backbone = shutil.copytree(photos / "train", tmp_path / "copy"), twoview.load(checkpoint).backbone
    frozen(backbone, photos / "train" / "green")
    assert_identical(frozen(backbone, folder), frozen(backbone, folder, cache_gb=0))
    assert len(passes) == 48 + 48

    def change_the_code():
        backbone.layer4[-1] = nn.Tanh()

    for change, settings, again in [
        (lambda: random_image(np.random.default_rng(0)).save(folder / "red" / "3.png"), {}, 1),
        (lambda: None, {"eval_whole": True}, 48),
        (lambda: backbone.layer4[1].running_mean.add_(0.1), {}, 48),
        (change_the_code, {}, 48),
    ]:
        change()
        passes.clear()
        warm = frozen(backbone, folder, **settings)
        assert len(passes) == again
        assert_identical(warm, frozen(backbone, folder, cache_gb=0, **settings))


def test_a_kill_loses_little_and_a_damaged_entry_or_a_full_cache_changes_nothing(
    checkpoint, photos, passes, tmp_path, monkeypatch
):
    backbone = twoview.load(checkpoint).backbone
    expected, batches = frozen(backbone, photos, cache_gb=0), []
    Reader().read(photos)
    records = list((tmp_path / "cache").rglob("*.npy"))
    monkeypatch.setattr(cache, "time", SimpleNamespace(monotonic=itertools.count(step=3600).__next__))
    hook = backbone.register_forward_pre_hook(
        lambda *_: batches.append(1 / (2 - len(batches)))
    )  # the pattern, and a batch
    with pytest.raises(ZeroDivisionError):
        frozen(backbone, photos)
    hook.remove()
    passes.clear()
    assert_identical(frozen(backbone, photos), expected)
    assert len(passes) == 63 - 32

    entries = list((tmp_path / "cache" / "decoded").glob("*/*.npy"))
    entries = [entry for entry in entries if entry not in records]
    entries[0].write_bytes((content := entries[0].read_bytes())[:999] + b"oops" + content[1003:])
    assert_identical(frozen(backbone, photos), expected)
    assert_identical(frozen(backbone, photos, cache_gb=1e-5), expected)
    assert len(entries) == 2 and not any(entry.exists() for entry in entries)


@pytest.mark.parametrize("again", ["bare", "whole", "with another teacher"])
def test_a_teachers_pass_that_is_cut_short_goes_on(again, checkpoint, photos, passes, tmp_path, monkeypatch):
    monkeypatch.setattr(teaching, "_FIRST_ROWS", 10)
    words, embed_frozen = ["--teacher", checkpoint, "--teacher-size", 40, "--cache-gb", 0], features.embed_frozen
    monkeypatch.setattr(verdict, "give", lambda *args: None)
    unbroken = run("distill", photos, tmp_path / "unbroken", *words)

    def until_thirty_are_done(*args):
        if len(passes) == 48 + 30:
            raise KeyboardInterrupt
        return embed_frozen(*args)

    with mock.patch.object(features, "embed_frozen", until_thirty_are_done), pytest.raises(SystemExit):
        run("distill", photos, out := tmp_path / "run", *words)
    with open(out / "targets.partial", "ab") as file:
        file.write(b"half a row")

    assert "cannot change" in refusal(call, train, "--out", out, "--resume", "--batch-size", 8)
    passes.clear()
    if again == "bare":
        call(train, "--out", out, "--resume", "--workers", 0, "--cache-gb", 0, "--precision", "fp32", "--eval-every", 0)
    else:
        run("distill", photos, out, *words, "--resume", *([] if again == "whole" else ["--teacher-size", 24]))
    if again == "with another teacher":
        assert passes == [24] * 48
        return
    assert passes == [40] * 18 and not (out / "targets.partial").exists()
    assert_identical(torch.load(out / "targets.pt"), torch.load(tmp_path / "unbroken" / "targets.pt"))
    assert_identical(torch.load(out / "checkpoint.pt")["model"], unbroken["model"])


def test_a_start_that_ran_out_of_memory_does_not_cost_the_teachers_pass(
    checkpoint, photos, passes, tmp_path, monkeypatch
):
    monkeypatch.setattr(verdict, "give", lambda *args: None)
    words = "--teacher", checkpoint, "--teacher-size", 36, "--resume"
    with mock.patch("train.train", side_effect=torch.OutOfMemoryError), pytest.raises(SystemExit):
        run("distill", photos, tmp_path / "run", *words)
    assert passes == [36] * 48
    assert run("distill", photos, tmp_path / "run", *words, "--batch-size", 8)["step"] == 3 and len(passes) == 48
