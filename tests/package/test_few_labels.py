"""Choosing what to label, cross-validation, a classifier's mistakes, and its confidence."""

import csv
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import export
import linear_eval
import train
import twoview
from linear_eval import calibrate_, calibration_error
from twoview import commands
from twoview.data.groups import fold_numbers
from twoview.evaluation import fitting, labelling

from helpers import call, garments, refusal, save_image, write_shots, write_table
from package_helpers import table_of_pixels
from signals_data import SMALL


def read(table):
    with open(table, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("n_labelled", [0, 5])
def test_each_choice_adds_the_most_coverage(n_labelled):
    x = torch.randn(70 + n_labelled, 6, dtype=torch.float64) + 5
    unit = F.normalize(x - x.mean(dim=0), dim=1)
    kernel, chosen = torch.exp(-torch.cdist(unit[:70], unit).square()), list(range(70, len(x)))
    for _ in range(12):
        chosen.append(max(range(70), key=lambda row: kernel[:, [*chosen, row]].amax(dim=1).sum()))
    assert labelling.choose(x[:70], x[70:], 12).tolist() == chosen[n_labelled:]


@pytest.mark.slow
def test_a_sample_stands_for_many_images():
    cluster = torch.arange(200_000) // 25_000
    chosen = labelling.choose(torch.eye(8)[cluster] + torch.randn(200_000, 8) / 10, torch.zeros(0, 8), 8)
    assert sorted(cluster[chosen].tolist()) == list(range(8))


@pytest.mark.slow
def test_from_a_flat_folder_through_two_tables_to_a_classifier(checkpoint, photos, tmp_path, evaluate):
    (flat := tmp_path / "flat").mkdir()
    for file in (photos / "train").glob("*/*"):
        shutil.copy(file, flat / f"={file.parent.name} {file.name}")
    (flat / "broken.png").write_text("no image")

    def to_label(data, out, count):
        call(export, checkpoint, "--to-label", count, out, "--data", data, "--workers", 0)
        return read(out)

    def colour(row):
        return row["path"].rpartition("=")[2].split()[0]

    def fill_in(table, rows, wanted):
        filled = [(row["path"], row["label"] or (colour(row) if wanted(i, row) else "")) for i, row in enumerate(rows)]
        return write_table(table, "path,label", filled)

    def picked(rows, how):
        return [colour(row) for row in rows if row["picked"] == how]

    rows = to_label(flat, first := tmp_path / "tables" / "first.csv", 5)
    assert len(rows) == 49 and not any(row["label"] for row in rows) and len(set(picked(rows[:5], "typical"))) == 3
    sheet = np.asarray(Image.open(first.with_suffix(".png")))
    brightest = [
        ["red", "green", "blue"][tile[10:120, 10:120].mean(axis=(0, 1)).argmax()] for tile in np.split(sheet, 5, axis=1)
    ]
    assert brightest == list(map(colour, rows[:5]))

    fill_in(first, rows, lambda i, row: "red " in row["path"])  # a single class so far
    rows = to_label(first, second := flat / "second.csv", 8)
    assert "red" not in picked(rows, "typical") and [row["label"] for row in rows[:25]] == [""] * 8 + ["red"] * 16 + [
        ""
    ]
    assert rows[0]["path"].startswith("'=")
    result = evaluate(
        checkpoint, "--data", fill_in(second, rows, lambda i, row: i < 8), "--folds", 3, "--save", tmp_path / "c.pt"
    )
    assert (result["n_test"], result["n_train"], result["top1"]) == (24, 24, 100)
    assert "too few" in refusal(call, linear_eval, tmp_path / "c.pt", "--data", second)  # it has had every label
    second.with_suffix(".png").unlink()
    to_label(flat, flat / "inside.csv", 2)
    assert len(to_label(flat, tmp_path / "again.csv", 2)) == 49  # the sheet is no data
    for words, named in [
        ([99, tmp_path / "x.csv"], "fewer"),
        ([3, first], "exists"),
        ([tmp_path / "x.csv", 3], "a count"),
    ]:
        assert named in refusal(call, export, checkpoint, "--data", flat, "--workers", 0, "--to-label", *words)


def test_a_tables_groups_and_split_are_kept_and_its_test_files_are_never_chosen(checkpoint, photos, tmp_path):
    files = sorted(photos.glob("*/*/*.png"))
    rows = [(f, f.parent.name if "test" in f.parts else "", f.parts[-3], f"{f.parts[-3]} {f.stem}") for f in files]
    table = write_table(tmp_path / "in.csv", "path,label,split,group", rows)
    call(export, checkpoint, "--to-label", 40, tmp_path / "out.csv", "--data", table, "--workers", 0)
    written = [
        ((tmp_path / row["path"]).resolve(), row["label"], row["split"], row["group"])
        for row in read(tmp_path / "out.csv")
    ]
    assert sorted(written) == rows and {row[2] for row in written[:40]} == {"train"}


def test_masks_beside_the_images_are_refused_and_never_offered_for_labelling(checkpoint, images, tmp_path):
    folder = shutil.copytree(images / "train" / "red", tmp_path / "scans")
    for i in range(16):
        save_image(folder / f"{i}_mask.png", 255 * np.tri(32, k=i, dtype="u1"))
    said = refusal(call, export, checkpoint, "--to-label", 3, tmp_path / "labels.csv", "--data", folder, "--workers", 0)
    assert "look like masks" in said and said == refusal(call, train, "--data", folder, "--out", tmp_path / "run")
    assert list(tmp_path.iterdir()) == [folder]


def test_folds_are_whole_groups_and_share_out_each_class():
    groups = np.repeat(np.arange(60), np.arange(60) % 3 + 1)
    labels = torch.from_numpy(groups % 4)
    folds = fold_numbers(labels, groups, 5, seed=0)
    assert len(set(zip(groups, folds, strict=True))) == 60
    assert all(np.bincount(folds[labels == label]).tolist() == [6] * 5 for label in range(4))


def test_cross_validation_scores_each_label_once_and_lists_the_mistakes(checkpoint, evaluate, tmp_path):
    write_shots(tmp_path / "shots", seed=0, n_objects=40, n_shots=4)
    words = [
        "--folds",
        4,
        "--mode",
        "knn",
        "--knn-k",
        1,
        "--errors",
        tmp_path / "errors.csv",
        "--confusion",
        tmp_path / "c.png",
    ]
    result = evaluate(checkpoint, "--data", tmp_path / "shots" / "grouped.csv", *words)
    assert result["n_test"] == 160 and result["top1"] < 75  # the labels mean nothing, and a leak gives about 100
    errors = read(tmp_path / "errors.csv")
    assert len(errors) == round(160 * (1 - result["top1"] / 100)) == sum(each["count"] for each in result["confusions"])
    assert all(row["path"][0] == row["true"] != row["predicted"] for row in errors)
    assert Image.open(tmp_path / "c.png").width > 200


@pytest.mark.slow
def test_the_errors_are_those_of_the_saved_classifier(checkpoint, evaluate, tmp_path):
    for split, rows in ("train", range(20)), ("test", range(20, 50)):
        for label, name in (0, "=shirt"), (2, "007"), (6, "top"):
            for row in rows:
                save_image(tmp_path / "data" / split / name / f"{row}.png", garments(label)[row])
    result = evaluate(
        checkpoint, "--data", tmp_path / "data", "--errors", tmp_path / "errors.csv", "--save", tmp_path / "c.pt"
    )
    model, files = twoview.load(tmp_path / "c.pt"), sorted(tmp_path.glob("data/test/*/*"))
    wrong = [(f, name) for f, name in zip(files, model.predict(files), strict=True) if name != f.parent.name]
    errors = read(tmp_path / "errors.csv")
    assert sorted((tmp_path / "data" / row["path"], row["predicted"].removeprefix("'")) for row in errors) == wrong
    assert {row["true"] for row in errors} == {"'=shirt", "'007", "top"}
    pairs = Counter((f.parent.name, name) for f, name in wrong)
    assert {(each["true"], each["predicted"]): each["count"] for each in result["confusions"]} == pairs
    assert result["confusions"][0]["count"] == max(pairs.values())


@pytest.mark.slow
def test_labels_that_a_backbone_has_learnt_never_test_it(checkpoint, images, evaluate, tmp_path):
    tuning = ["--mode", "finetune", "--epochs", 1, "--lr", 1e-3, "--folds", 2, "--save", tmp_path / "tuned.pt"]
    assert evaluate(checkpoint, "--data", images, "--image-size", 8, *tuning)["n_test"] == 63
    assert "learnt from" in refusal(call, linear_eval, tmp_path / "tuned.pt", "--data", images, "--folds", 2)


def test_the_calibration_error_of_two_bins():
    scores = torch.tensor([[0.95, 0.05]] * 6 + [[0.35, 0.65]] * 4).log()
    labels = torch.tensor([0, 0, 0, 1, 1, 1, 1, 1, 1, 0])
    assert calibration_error(scores, labels) == pytest.approx(0.6 * abs(0.95 - 0.5) + 0.4 * abs(0.65 - 0.75))


def probe_of(x, labels, calibrated):
    classes = list(map(str, labels.unique().tolist()))
    items = table_of_pixels(torch.zeros(len(x), 3, 1, 1, dtype=torch.uint8), labels, classes)
    task = linear_eval.Task(None, None, commands.evaluation_parser().parse_args(["-", "--mode=linear", "--seed=0"]))
    return (fitting.fit if calibrated else linear_eval.fit)(task, items, linear_eval.Embedded(items, x)).head


@pytest.mark.parametrize(("n", "draws"), [(200, 5), (2500, 1)])
@pytest.mark.slow
def test_confidence_is_the_chance_of_being_right_and_changes_no_prediction(n, draws):
    labels, errors = torch.arange(n + 4000) % 4, []
    for _ in range(draws):
        x = (
            torch.randn(len(labels), 30)
            + 2.5 * F.one_hot(labels, 30)
            + 3 * torch.randn(len(labels), 5) @ torch.randn(5, 30)
        )
        both = [probe_of(x[:n], labels[:n], each)(x[n:]) for each in (False, True)]
        assert torch.equal(both[0].argmax(dim=1), both[1].argmax(dim=1))
        errors.append([calibration_error(scores, labels[n:]) for scores in both])
    plain, calibrated = np.mean(errors, axis=0)
    assert calibrated < 0.05 and (n > 200 or calibrated < plain / 1.5)


def test_calibrating_finds_the_true_temperature():
    scores, head = 2 * torch.randn(20_000, 4), torch.nn.Linear(4, 4)
    before = head.weight.clone()
    calibrate_(head, 5 * scores, torch.multinomial(scores.softmax(dim=1), 1)[:, 0])
    torch.testing.assert_close(head.weight, before / 5, rtol=0.05, atol=0)


@pytest.mark.slow
def test_a_named_sets_test_split_cannot_test_a_classifier_of_all_its_labels(images, tmp_path):
    cheap = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2))
    model = twoview.pretrain(images, backbone=cheap, image_size=28, out=tmp_path / "run", **SMALL)
    result = twoview.evaluate(model, "sample", folds=2, mode="sgd", epochs=1, lr=0.1, save=tmp_path / "c.pt", workers=0)
    assert result["n_test"] == 12_000
    with pytest.raises(twoview.UserError, match="too few"):
        twoview.evaluate(tmp_path / "c.pt", "sample", backbone=cheap)


@pytest.mark.slow
def test_calibrating_many_classes_costs_less_than_the_fit():
    labels = torch.arange(500) % 100
    x, flops = 0.3 * torch.randn(100, 1024)[labels] + torch.randn(500, 1024), []
    for calibrated in False, True:
        with FlopCounterMode(display=False) as counter:
            probe_of(x, labels, calibrated)
        flops.append(counter.get_total_flops())
    assert flops[0] < flops[1] < 2 * flops[0]
