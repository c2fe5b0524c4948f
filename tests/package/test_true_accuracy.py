"""The printed accuracy is what new objects get: look-alikes stay apart, repeat shots together, and answers unseen."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision.transforms as T
from PIL import Image

import compare
import export
import linear_eval
import twoview
from benchmarks import kinds
from linear_eval import guessing
from twoview import commands
from twoview.evaluation.task import load_task

from helpers import call, garments, metrics, refusal, run, save_image, write_images, write_table
from package_helpers import load, names

pytestmark = pytest.mark.slow

QUIET = {"workers": 0, "device": "cpu"}


def shots_of(kind, seed=0):
    return kind(kinds.World(seed, {}, n_new=0))[0]


def items_of(shots):
    return [(shot.image, shot.label) for shot in shots]


def clusters_of(items):
    """In the items' own order."""
    splits = load(items)
    parts = splits.train, splits.test
    assert sum(map(len, parts)) == len(items)
    return np.concatenate([p.clusters for p in parts])[np.concatenate([p.index for p in parts]).argsort()]


def bursts(n_objects, n_shots, seed=0):
    """With labels that mean nothing."""
    return shots_of(lambda w: w.shots(lambda label: w.burst(w.scene(), n_shots), [n_objects // 2] * 2), seed)


@pytest.mark.parametrize("kind", ["garments, 5 a class", "garments, 10 a class", "printed digits", "a fixed camera"])
def test_objects_that_merely_look_alike_stay_apart(kind):
    shots = shots_of(kinds.DEVELOPMENT[kind])
    sizes = np.unique(clusters_of(items_of(shots)), return_counts=True)[1]
    assert len(sizes) > 0.9 * len(shots) and sizes.max() <= 6


@pytest.mark.parametrize(("n_objects", "n_shots"), [(12, 5), (8, 60)])
def test_a_burst_of_any_length_is_one_cluster(n_objects, n_shots):
    shots = bursts(n_objects, n_shots)
    clusters = clusters_of(items_of(shots)).tolist()
    assert len(set(clusters)) == len(set(zip(clusters, (shot.object for shot in shots), strict=True))) == n_objects


def test_a_fixed_cameras_shots_are_no_copies():
    items = items_of(shots_of(kinds.DEVELOPMENT["a fixed camera"]))
    splits = load({"train": items[::3] + items[1::3], "test": items[2::3]})
    assert (len(splits.test), len(splits.copies)) == (60, 0)


def test_unlabelled_shots_of_a_test_object_are_not_trained_on_and_so_cannot_leak_once_labelled():
    shots = bursts(20, 4)
    splits = load([(shot.image, shot.label if i % 4 == 0 else None) for i, shot in enumerate(shots)])
    trained, tested = ({shots[i].object for i in part.index} for part in (splits.train, splits.test))
    assert len(tested) == 4 and len(splits.train) == 64 and not trained & tested


def test_the_plain_split_stands_beside_a_figure_that_grouping_has_changed(checkpoint, capsys):
    items, keywords = items_of(bursts(40, 5)), {"folds": 5, "mode": "knn", "knn_k": 1, **QUIET}
    grouped = twoview.evaluate(checkpoint, items, **keywords)
    plain = twoview.evaluate(checkpoint, items, group_similar=False, **keywords)
    assert grouped["top1_interval"][0] < 50 < grouped["top1_interval"][1] and plain["top1"] > 90
    assert grouped["ungrouped"] == {name: plain[name] for name in ("top1", "balanced")} and "ungrouped" not in plain
    assert "ungrouped" not in twoview.evaluate(checkpoint, items[::5], **keywords)


def test_the_plain_split_is_not_given_where_it_would_test_trained_images_and_a_run_remembers_its_choice(tmp_path):
    items, settings = items_of(bursts(40, 5)), {"batch_size": 16, "max_steps": 1, "eval_every": 0, **QUIET}
    keywords = {"mode": "knn", "knn_k": 1, **QUIET}
    grouped = twoview.pretrain(items, out=tmp_path / "a", **settings)
    plain = twoview.pretrain(items, group_similar=False, out=tmp_path / "b", **settings)
    for folds in None, 5:
        assert "ungrouped" not in twoview.evaluate(grouped, items, folds=folds, **keywords)
    assert twoview.evaluate(plain.folder, items, folds=5, **keywords)["top1"] > 90
    kept = twoview.evaluate(grouped, items, group_similar=False, **keywords)  # a saved split stands
    assert kept["top1"] == twoview.evaluate(grouped, items, **keywords)["top1"] < 80


def test_the_users_own_split_stands_with_the_accuracy_on_items_that_have_no_twin(checkpoint):
    items = items_of(bursts(60, 3))
    is_tested = [i % 3 == 0 or i % 12 < 3 for i in range(180)]  # all of every fourth object, and one shot of the others
    data = {
        name: [x for x, t in zip(items, is_tested, strict=True) if t == (name == "test")] for name in ("train", "test")
    }
    result = twoview.evaluate(checkpoint, data, mode="knn", knn_k=1, **QUIET)
    alone = twoview.evaluate(
        checkpoint, data | {"test": [x for i, x in enumerate(items) if i % 12 < 3]}, mode="knn", knn_k=1, **QUIET
    )
    assert result["n_test"] + result.get("with_copies", {"n_copies": 0})["n_copies"] == 90
    assert result["without_twins"] == {"top1": alone["top1"], "n_test": 45} and result["top1"] > alone["top1"] + 10
    assert "without_twins" not in alone


def test_equal_pixels_under_two_labels_are_named(tmp_path, capsys):
    folder = write_images(tmp_path, 4)
    Image.open(folder / "red" / "1.png").save(folder / "blue" / "again.bmp")
    load(folder)
    assert "likely wrong: blue/again.bmp and red/1.png\n" in capsys.readouterr().err


def test_exported_weights_remember_whose_labels_they_have_learnt(checkpoint, images, photos, tmp_path, evaluate):
    tuning = "--mode", "finetune", "--lr", 0.003, "--epochs", 1
    evaluate(checkpoint, "--data", images, *tuning, "--save", tmp_path / "tuned.pt")
    call(export, tmp_path / "tuned.pt", "--weights", tmp_path / "weights.pt")
    words = tmp_path / "weights.pt", "--folds", 3, "--data"
    assert "may have learnt from some of these labels" in refusal(call, linear_eval, *words, images)
    assert evaluate(*words, photos)["n_test"] == 63


class Garments(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 100

    def __getitem__(self, i):
        return self.transform(Image.fromarray(garments(5 + i % 2)[i])), i % 2


@pytest.mark.parametrize("augment", [T.RandomHorizontalFlip(), T.RandomCrop(28, padding=4)], ids=["flip", "crop"])
def test_a_dataset_that_augments_for_training_alone_keeps_its_test(augment, tmp_path, loaded):
    augmented = Garments(T.Compose([augment, T.ToTensor()]))
    model = twoview.pretrain(augmented, batch_size=16, max_steps=1, eval_every=0, out=tmp_path, **QUIET)
    twoview.evaluate(model, Garments(T.ToTensor()), mode="knn", **QUIET)
    assert names(loaded[1].test) == names(loaded[0].test) != []


def write_garments(folder, count, first_label=0):
    return [save_image(folder / f"{i}.png", garments(first_label + i % 2)[i]).name for i in range(count)]


def test_groups_that_only_share_their_names_are_left_out_with_that_cause(tmp_path, capsys, evaluate):
    first, second = write_garments(tmp_path / "a", 40), write_garments(tmp_path / "b", 40, first_label=7)
    one = write_table(tmp_path / "a" / "t.csv", "path,label,group", [(f, i % 2, i // 4) for i, f in enumerate(first)])
    rows = [(f, i % 2, i // 4 if i < 20 else f"new {i}", "test" if i < 24 else "train") for i, f in enumerate(second)]
    run("simclr", one, tmp_path / "run", "--max-steps", 1)
    other = write_table(tmp_path / "b" / "t.csv", "path,label,group,split", rows)
    call(linear_eval, tmp_path / "run", "--data", other, "--mode", "knn", "--workers", 0)
    said = capsys.readouterr().err
    assert "in groups with the names of those" in said and "rename them" in said and "has trained on" not in said


def test_rows_that_were_unlabelled_can_test_a_classifier_later(checkpoint, tmp_path, evaluate):
    files = write_garments(tmp_path, 40)
    some = write_table(tmp_path / "a.csv", "path,label", [(f, i % 2 if i < 20 else "") for i, f in enumerate(files)])
    more = [(f, i % 2, "train" if i < 20 else "test") for i, f in enumerate(files)]
    evaluate(checkpoint, "--data", some, "--folds", 2, "--save", tmp_path / "c.pt")
    later = write_table(tmp_path / "b.csv", "path,label,split", more)
    assert evaluate(tmp_path / "c.pt", "--data", later, "--mode", "knn")["n_test"] == 20


@pytest.mark.parametrize(("n_labelled", "n_taught", "n_tested"), [(30, 50, 30), (50, 70, 10)])
def test_a_student_is_tested_only_on_images_that_it_never_saw(
    n_labelled, n_taught, n_tested, checkpoint, tmp_path, capsys, evaluate, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    rows = [(file, i % 2 if i < n_labelled else "") for i, file in enumerate(write_garments(tmp_path / "data", 80))]
    table, out = write_table(tmp_path / "data" / "t.csv", "path,label", rows), tmp_path / "run"
    for more in [], ["--resume"]:
        run("distill", table, out, "--teacher", checkpoint, "--no-group-similar", *more)
    facts, said = json.loads((out / "verdict.json").read_text()), capsys.readouterr().out
    assert len(torch.load(out / "targets.pt")["features"]) == n_taught and facts["n_test"] == n_tested

    result = evaluate(out, "--folds", 3, "--save", "student.pt")
    assert (result["n_test"], result["n_train"]) == (n_tested, n_labelled)
    assert evaluate(out / "teacher.pt", "--folds", 3, "--mode", "knn")["n_test"] == n_labelled
    _, _, _, *words = shlex.split(next(line for line in said.splitlines() if line.startswith("Next: ")))
    assert evaluate(*words)["n_train"] == n_labelled and Path("classifier.pt").exists()

    call(compare, out)
    before, after = (f"{facts['linear probe'][when]:.1f}" for when in ("before", "after"))
    said = capsys.readouterr().out
    assert (
        "| verdict, before | verdict, after |" in said
        and f"| {before} | {after} |" in said
        and facts["verdict"] in said
    )


def test_a_student_that_saw_every_label_cannot_be_cross_validated(checkpoint, tmp_path):
    data = write_images(tmp_path / "data", 8, seed=5)
    run("distill", data, tmp_path / "run", "--teacher", checkpoint, "--holdout", 0, "--max-steps", 1)
    assert "label some others" in refusal(call, linear_eval, tmp_path / "run", "--folds", 3)
    assert "too few items to test on" in refusal(call, linear_eval, tmp_path / "run")


def test_the_command_after_to_label_feeds_the_network_in_the_same_way(checkpoint, images, tmp_path, capsys):
    words = "--image-size", 20, "--pixel-range", -1, 9, "--eval-whole"
    call(export, checkpoint, *words, "--data", images / "test", "--to-label", 2, tmp_path / "t.csv", "--workers", 0)
    _, _, _, *then = shlex.split(capsys.readouterr().err.splitlines()[-1])
    options = commands.evaluation_parser().parse_args(then)
    assert (options.image_size, options.pixel_range, options.eval_whole, options.folds) == (20, [-1, 9], True, 5)


def test_classes_that_tie_in_training_do_not_lower_the_guess():
    assert guessing(torch.tensor([0, 0, 1, 1, 2]), torch.tensor([0, 1, 1, 2, 2, 2, 2, 2])) == 25


def test_an_online_probe_that_has_met_no_label_has_no_figure(tmp_path):
    rows = [(file, i % 2 if i < 10 else "") for i, file in enumerate(write_garments(tmp_path, 100))]
    table = write_table(tmp_path / "t.csv", "path,label", rows)
    has_figure = set()
    for seed in range(4):
        run(
            "simclr",
            table,
            tmp_path / str(seed),
            "--batch-size",
            6,
            "--max-steps",
            1,
            "--eval-every",
            1,
            "--seed",
            seed,
        )
        last = metrics(tmp_path / str(seed))[-1]
        assert ("probe_top1" in last) == ("probe_train_top1" in last)
        has_figure.add("probe_top1" in last)
    assert has_figure == {True, False}


def test_the_untrained_baseline_measures_its_batch_norm_for_knn_alone(checkpoint, evaluate):
    def first_layers(*words):
        options = commands.evaluation_parser().parse_args(
            [str(checkpoint), "--workers", "0", "--device", "cpu", *words]
        )
        layers = load_task(options).backbone.modules()
        return [layer for layer in layers if isinstance(layer, torch.nn.Conv2d | torch.nn.BatchNorm2d)][:2]

    convolution, norm = first_layers("--random-init", "--mode", "knn")
    c = twoview.load(checkpoint).config
    images = T.Normalize(c.mean, c.std)(load(c.data).train.pixels / 255)
    torch.testing.assert_close(norm.running_mean, convolution(images).mean(dim=(0, 2, 3)), atol=1e-4, rtol=1e-4)
    assert evaluate(checkpoint, "--random-init", "--mode", "knn")["settings"]["batch_norm"] == "measured"
    for words in ["--initial", "--mode", "knn"], ["--random-init"]:
        assert not first_layers(*words)[1].running_mean.any()
        assert "batch_norm" not in evaluate(checkpoint, *words)["settings"]
