"""train.py as a user meets it: what a run leaves, what it says, and what it refuses."""

import functools
import re
import shutil
import sys

import pytest
import torch
import torchvision
from PIL import Image

import losses
import train
from config import Schedule
from linear_eval import accuracy, embed, knn_scores
from loader import TrainingBatches
from recipes import RECIPES
from twoview import full_config
from twoview.training import full_run

from helpers import IMAGE_METHODS, adapt, call, flags, metrics, refusal, run, slow
from package_helpers import load, names
from stepping import stepper


@functools.cache
def knn_after_training(method, lr):
    """A few small steps on the bundled sample, evaluated on 1,000 other training images."""
    steps = 180 if method in ("dim", "dino", "ibot") else 60  # these learn less in a step
    steps = 1 if method == "ibot" and not lr else steps  # a ViT has no statistics
    c, sample = full_config.resolve(method, batch_size=64, lr=lr), load("sample").train
    model, *_ = parts = full_run.build(c, cpu := torch.device("cpu"), "fp32")
    step = stepper(parts, c, schedule=Schedule(max(1, steps // 10), steps, 6))
    sample = sample[torch.randperm(len(sample), generator=torch.Generator().manual_seed(0)).numpy()]
    for views, _ in TrainingBatches(sample[1000:], c)(range(steps), cpu, workers=0):
        step(views)
    features, _ = embed(model.get_submodule(model.evaluated_backbone), sample[:3000], c, workers=0)
    return accuracy(knn_scores(features[:1000], features[1000:], sample.labels[1000:3000], 10), sample.labels[:1000])


@pytest.mark.slow
@pytest.mark.parametrize("method", IMAGE_METHODS)
def test_every_image_method_learns(method):
    """The control has a learning rate of 0, as batch norm's statistics alone move the accuracy."""
    assert knn_after_training(method, 0.01) > knn_after_training("ibot" if method == "ibot" else "simclr", 0.0) + 3


def test_eval_data_feeds_the_monitor_of_an_unlabelled_run(images, tmp_path):
    run("simclr", images / "train" / "red", tmp_path, "--eval-data", images, "--eval-every", 9)
    assert metrics(tmp_path)[0]["knn_top1"] > 80


def test_only_collapse_gets_a_warning(images, tmp_path, capsys):
    run("byol", images, tmp_path / "healthy")
    assert "collapsed" not in capsys.readouterr().err
    (tmp_path / "black").mkdir()
    for i in range(16):
        Image.new("RGB", (32, 32)).save(tmp_path / "black" / f"{i}.png")
    run("byol", tmp_path / "black", tmp_path / "collapsed", "--no-head-norm")
    assert "collapsed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--method", "simclear"], "simclr"),
        (["--data", "no/such/folder"], "no/such/folder"),
        (["--batch-size", 0], "--batch-size"),
        (["--batch-size", 64], "use 48 or less"),
        (["--lr", "nan"], "--lr"),
        (["--temperature", 0], "--temperature"),
        (["--seed", 2**32], "--seed"),
        (["--jitter", 0, 0, 0, 0.9], "at most 0.5"),
        (["--device", "cuda:99"], "--device cpu"),
        (["--device", "tpu"], "cuda"),
        (["--init", "missing.pt"], "missing.pt"),
        (["--arch", "audio"], "resnet18"),
        (["--window", 4000], "--window"),
        (["--method", "cpc"], "audio"),
        (["--method", "cpc", "--recipe", "imagenet"], "librispeech"),
        (["--method", "cpc", "--image-size", 32], "--image-size"),
        (["--method", "moco", "--batch-size", 20], "use 16 or 24"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(words, named, images, tmp_path):
    assert named in refusal(train.main, flags("simclr", images, tmp_path / "run", *words))
    assert not (tmp_path / "run").exists()


def test_audio_is_refused_by_image_methods(sounds, tmp_path):
    assert "holds audio" in refusal(train.main, flags("byol", sounds, tmp_path))


def test_the_missing_audio_extra_is_named(sounds, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    assert "pip install soundfile soxr" in refusal(train.main, flags("cpc", sounds, tmp_path))


def test_an_existing_run_is_never_overwritten(images, tmp_path):
    run("simclr", images, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "--resume" in refusal(train.main, flags("simclr", images, tmp_path))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("name", ["settings.json", "initial.pt", "verdict.json", "views.png", "evaluations.jsonl"])
def test_a_file_of_the_users_is_never_overwritten(name, checkpoint, images, tmp_path):
    (tmp_path / name).write_text("mine")
    if name != "settings.json":  # as if an earlier run's folder had been emptied
        (tmp_path / ".twoview-lock").touch()
    assert f"{name} exists already" in refusal(train.main, flags("simclr", images, tmp_path, "--init", checkpoint))
    assert (tmp_path / name).read_text() == "mine"


def test_a_loss_that_is_not_finite_ends_the_run_and_leaves_the_last_good_checkpoint(images, tmp_path, monkeypatch):
    nt_xent, factors = losses.nt_xent, iter([1, 1, torch.nan])
    monkeypatch.setattr(losses, "nt_xent", lambda *args, **more: nt_xent(*args, **more) * next(factors))
    assert "not finite" in refusal(train.main, flags("simclr", images, tmp_path, "--max-steps", 9, "--save-every", 0))
    saved = torch.load(tmp_path / "checkpoint.pt")
    assert saved["step"] == 2 and all(tensor.isfinite().all() for tensor in saved["model"].values())


def test_running_out_of_memory_names_the_flag_that_helps(images, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "nt_xent", lambda *args, **more: torch.empty(2**60, dtype=torch.uint8))
    assert "--micro-batch-size" in refusal(train.main, flags("simclr", images, tmp_path))


@pytest.mark.parametrize("source", ["checkpoint", slow("torchvision")])
def test_init_starts_both_encoders_from_the_given_backbone(source, checkpoint, images, tmp_path):
    if source == "checkpoint":
        path, more, key = checkpoint, [], "layer1.0.weight"
        expected = torch.load(path)["model"][f"encoder.backbone.{key}"]
    else:
        path, more, key = tmp_path / "resnet.pt", ["--arch", "resnet18", "--no-small-stem"], "conv1.weight"
        torch.save(weights := torchvision.models.resnet18().state_dict(), path)
        expected = weights[key]
    words = ["--init", path, "--optimizer", "sgd", "--max-steps", 1, "--lr", 1e-9, "--seed", 5, *more]
    model = run("byol", images / "train" / "red", tmp_path / "run", *words)["model"]  # no labels, so no verdict
    for network in "encoder", "target":
        torch.testing.assert_close(model[f"{network}.backbone.{key}"], expected)


@pytest.mark.parametrize(("more", "whole"), [([], True), (["--hidden-dim", 32], False)])
def test_init_takes_the_heads_too_unless_their_settings_differ(more, whole, checkpoint, images, tmp_path):
    before, words = torch.load(checkpoint)["model"], ["--lr", 1e-20, "--seed", 5, "--max-steps", 1, *more]
    after = run("simclr", images / "train" / "red", tmp_path, "--init", checkpoint, *words)["model"]
    assert torch.equal(*(model["encoder.backbone.layer1.0.weight"] for model in (before, after)))
    assert torch.equal(*(model["encoder.head.0.weight"] for model in (before, after))) == whole


@pytest.mark.parametrize(("flag", "value"), [("--queue-size", 49), ("--bn-groups", 1)])
def test_settings_that_defeat_moco_get_a_warning(flag, value, images, tmp_path, capsys):
    run("moco", images, tmp_path, flag, value, "--max-steps", 1)
    assert re.search(f"warning: .*{flag} {value}", capsys.readouterr().err)


def test_one_renamed_key_is_fatal(checkpoint, images, tmp_path):
    saved = torch.load(checkpoint)
    saved["model"]["encoder.backbone.renamed"] = saved["model"].pop("encoder.backbone.layer1.0.weight")
    torch.save(saved, tmp_path / "renamed.pt")
    words = flags("simclr", images, tmp_path / "run", "--init", tmp_path / "renamed.pt")
    assert "layer1.0.weight" in refusal(train.main, words)


def test_the_default_recipe_follows_the_data(images, tmp_path):
    shutil.copytree(images / "test" / "red", tmp_path / "large")
    for path in (tmp_path / "large").iterdir():
        Image.open(path).resize((200, 150)).save(path)
    for folder, recipe in (images, "cifar"), (tmp_path / "large", "photos"):
        saved = adapt("simclr", folder, tmp_path / recipe, "--arch", "quick", "--batch-size", 2, "--max-steps", 1)
        assert saved["config"]["recipe"] == recipe


@pytest.mark.slow
def test_init_warns_of_other_settings_and_like_takes_them(images, tmp_path, capsys):
    first = run("byol", images, tmp_path / "first", "--momentum", 0.7, "--lr", 0.003)["config"]
    init, other = ["--init", tmp_path / "first", "--workers", 0], images / "train" / "red"
    words = ["--data", other, "--recipe", "quick", "--max-steps", 1, "--batch-size", 4]
    call(train, *init, *words, "--out", tmp_path / "plain")
    assert "--method simclr (it had byol)" in (said := capsys.readouterr().err) and "--like" in said
    call(train, *init, "--like", tmp_path / "first", "--out", tmp_path / "more", "--epochs", 2)
    more = torch.load(tmp_path / "more" / "checkpoint.pt")
    assert {name for name in first if first[name] != more["config"][name]} == {"init", "epochs", "max_steps"}
    assert more["step"] == 6 and "--like" not in capsys.readouterr().err
    message = refusal(call, train, "--out", tmp_path / "first", "--resume", "--epochs", 9)
    assert "--like" in message and "--init" in message


def test_like_with_eval_data_holds_nothing_out_of_the_training_data(checkpoint, images, tmp_path):
    saved = run("simclr", images / "train", tmp_path, "--like", checkpoint, "--eval-data", images)
    assert saved["config"]["holdout"] == 0


def like(earlier, out, *more):
    call(train, "--like", earlier, "--out", out, "--eval-every", 0, "--workers", 0, *more)
    return torch.load(out / "checkpoint.pt")


@pytest.mark.slow
def test_like_at_another_size_keeps_the_stem_of_the_initial_weights(images, tmp_path):
    torch.save(torchvision.models.resnet18().state_dict(), tmp_path / "resnet18.pt")
    words = ["--init", tmp_path / "resnet18.pt", "--image-size", 72, "--batch-size", 2, "--max-steps", 1]
    adapt("simclr", images / "test" / "red", tmp_path / "first", *words)
    saved = like(tmp_path / "first", tmp_path / "smaller", "--image-size", 48)
    assert saved["config"]["image_size"] == 48
    assert saved["model"]["encoder.backbone.conv1.weight"].shape == (64, 3, 7, 7)


def test_like_with_another_method_takes_the_data_split_network_sizes_and_length(images, tmp_path, loaded):
    shared = {"holdout": 0.4, "seed": 3, "arch": "fast", "image_size": 16, "batch_size": 8, "max_steps": 2}
    words = [word for name, value in shared.items() for word in ("--" + name.replace("_", "-"), value)]
    first = run("simclr", images / "train", tmp_path / "simclr", *words, "--embedding-dim", 7, "--min-crop", 0.9)
    second = like(tmp_path / "simclr", tmp_path / "byol", "--method", "byol")
    assert {name: second["config"][name] for name in shared} == shared and second["step"] == 2
    assert all(second["config"][name] == first["config"][name] for name in ("data", "eval_size", "eval_resize"))
    assert names(loaded[0].test) == names(loaded[1].test) != []
    byols = "embedding_dim", "hidden_dim", "min_crop", "momentum"
    assert all(second["config"][name] == RECIPES["quick", "byol"][name] for name in byols)
    assert any(name.startswith("predictor.") for name in second["model"])
    assert like(tmp_path / "simclr", tmp_path / "byol", "--method", "byol", "--resume")["step"] == 2
