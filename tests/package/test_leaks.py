"""An image is known by its pixels and a group by its name, so no copy or repeat shot makes a test flatter."""

import csv
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import linear_eval
from twoview.data.cache import Cache
from twoview.data.history import History
from twoview.data.items import Items
from twoview.data.readers import Reader
from twoview.data.similar import search
from twoview.data.splitting import split

from helpers import (
    call,
    garments,
    random_image,
    refusal,
    run,
    save_image,
    slow,
    stop_at,
    write_images,
    write_shots,
    write_table,
)
from package_helpers import load, names, table_of_pixels


def objects(items):
    return {Path(file).name.split("-")[0] for file in names(items)}


def ids(items):
    return set(items.records["id"].tolist())


def pixel_knn(dataset):
    """The accuracy of the nearest neighbour by pixels, which any leak lifts."""
    train, test = (F.normalize(items.pixels.flatten(1).float()) for items in (dataset.train, dataset.test))
    return (dataset.train.labels[(test @ train.T).argmax(dim=1)] == dataset.test.labels).float().mean().item()


@pytest.mark.slow
def test_shots_with_meaningless_labels_score_at_chance(tmp_path):
    accuracies, leaky, crossed = [], [], 0
    for seed in range(6):
        write_shots(tmp_path / str(seed), seed)
        dataset = load(tmp_path / str(seed), cache_gb=0)
        accuracies.append(pixel_knn(dataset))
        crossed += len(objects(dataset.train) & objects(dataset.test))
        assert 54 <= len(dataset.test) <= 90
        mixed = np.random.default_rng(seed).random(len(dataset.train)) < 0.2
        leaky.append(pixel_knn(replace(dataset, train=dataset.train[~mixed], test=dataset.train[mixed])))
    assert crossed <= 2 and abs(np.mean(accuracies) - 0.5) < 0.1 and np.mean(leaky) > 0.7


@pytest.mark.slow
def test_the_validation_split_keeps_shots_together_too(checkpoint, tmp_path, monkeypatch, evaluate):
    write_shots(tmp_path, 0)
    masks, rows = [], Items.held_out
    monkeypatch.setattr(Items, "held_out", lambda *given: masks.append(rows(*given)) or masks[-1])
    evaluate(checkpoint, "--data", tmp_path)
    train = load(tmp_path).train
    assert 0.1 < masks[0].mean() < 0.3 and not objects(train[masks[0]]) & objects(train[~masks[0]])


def test_the_same_pixels_in_other_bytes_stay_on_one_side(tmp_path):
    for i, pixels in enumerate(garments(8)[:40]):
        save_image(tmp_path / str(i % 2) / f"{i}-.jpg", pixels)
        save_image(tmp_path / str(i % 2) / f"{i}- rated.jpg", pixels, comment=b"five stars")
    dataset = load(tmp_path)
    assert len(ids(dataset.train)) == len(dataset.train) // 2 and not objects(dataset.train) & objects(dataset.test)


def test_images_that_all_look_alike_still_get_a_test(tmp_path):
    rng = np.random.default_rng(0)
    first, second = (np.asarray(random_image(rng), float) for _ in range(2))
    for i in range(200):  # frames of one slow change, each like the next
        angle = i / 200 * 2 * np.pi
        pixels = 128 + np.cos(angle) * (first - 128) + np.sin(angle) * (second - 128) + rng.normal(0, 3, first.shape)
        save_image(tmp_path / str(i % 2) / f"{i}.png", pixels.clip(0, 255).astype("u1"))
    dataset = load(tmp_path)
    assert 20 <= len(dataset.test) <= 80


@pytest.mark.slow
def test_the_search_in_cells_finds_nearly_all_that_an_exact_search_does(tmp_path):
    write_shots(tmp_path, 0, n_objects=300, n_shots=2)
    items = Reader(cache=Cache(0)).read(tmp_path)

    def objects_found(cell):
        numbers = search(items.records, items.thumbnails, items.labels.numpy(), cell)[0].tolist()
        return 600 - len({(number, *objects(items[[row]])) for row, number in enumerate(numbers)})

    assert objects_found(cell=600) >= 294 and objects_found(cell=30) >= 288


def test_copies_in_the_users_own_test_split_do_not_count(checkpoint, tmp_path, evaluate):
    """The labels mean nothing. Half of the test files are training images: as they are, or saved anew."""
    large = [np.asarray(Image.fromarray(x).resize((96, 96), Image.Resampling.BICUBIC)) for x in garments(8)[:120]]
    for i, pixels in enumerate(large):
        save_image(tmp_path / ("train" if i < 80 else "test") / str(i % 2) / f"{i}.png", pixels)
        if i < 40:
            save_image(tmp_path / "test" / str(i % 2) / f"copy-{i}.{'png' if i < 20 else 'jpg'}", pixels, quality=90)
    save_image(tmp_path / "test" / "0" / "another exposure.png", large[0] // 2)
    result = evaluate(checkpoint, "--data", tmp_path, "--mode", "knn", "--knn-k", 1)
    assert result["n_test"] == 41 and result["top1"] < 70 and result["with_copies"]["n_copies"] == 40
    assert result["with_copies"]["top1"] == pytest.approx((result["top1"] * 41 + 100 * 40) / 81)
    with open(result["with_copies"]["list"], encoding="utf-8-sig") as file:
        pairs = {Path(row["test"]).stem: Path(row["train"]).stem for row in csv.DictReader(file)}
    assert pairs == {f"copy-{i}": str(i) for i in range(40)}
    assert len(load(tmp_path).test) == 41


def test_a_test_split_of_nothing_but_copies_is_refused(checkpoint, tmp_path):
    (tmp_path / "test").symlink_to(write_images(tmp_path / "train", 4))
    assert "every test item" in refusal(call, linear_eval, checkpoint, "--data", tmp_path)


@pytest.mark.slow
def test_a_group_is_its_name_wherever_the_table_lies(checkpoint, tmp_path, loaded, evaluate):
    for month, label in ("jan", 4), ("feb", 5):  # other images altogether, of the same groups
        rows = [(f"{i // 2}-{month}{i}.png", i // 2 % 2, f"patient {i // 2}") for i in range(60)]
        for (file, *_), pixels in zip(rows, garments(label), strict=False):
            save_image(tmp_path / month / file, pixels)
        write_table(tmp_path / month / "labels.csv", "path,label,group", rows)
    evaluate(checkpoint, "--data", tmp_path / "jan" / "labels.csv", "--save", tmp_path / "classifier.pt")
    evaluate(tmp_path / "classifier.pt", "--data", tmp_path / "feb" / "labels.csv", "--mode", "linear")
    assert len(loaded[1].test) and not objects(loaded[1].test) & objects(loaded[0].train)


@pytest.mark.parametrize("listed", [slow("all, some unlabelled"), "the labelled alone"])
def test_pre_training_leaves_out_every_shot_of_the_monitors_test_objects(listed, tmp_path, loaded):
    rows = write_shots(tmp_path / "shots", 0, n_objects=20)
    rows = [(file, label * (int(file[-5]) < 2), group) for file, label, group in rows]
    table = write_table(tmp_path / "shots" / "t.csv", "path,label,group", [r for r in rows if r[1] or "all" in listed])
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", tmp_path / "shots", tmp_path / "run", "--eval-data", table)
    run("simclr", tmp_path / "shots", tmp_path / "run", "--resume")
    monitored, trained, monitored_again, resumed = loaded
    assert len(objects(monitored.test)) >= 4 and not objects(monitored.test) & objects(trained.train)
    assert len(trained.train) >= 72 and resumed.train.fingerprint() == trained.train.fingerprint()
    assert monitored_again.test.fingerprint() == monitored.test.fingerprint()


def test_init_leaves_out_the_test_files_of_the_run_that_it_starts_from(images, tmp_path, loaded):
    run("simclr", images / "train", tmp_path / "first", "--max-steps", 1)
    (other := tmp_path / "other").mkdir()
    for i, file in enumerate(images.rglob("*.png")):
        Image.open(file).save(other / f"{i}.bmp")
    run("simclr", other, tmp_path / "second", "--init", tmp_path / "first", "--max-steps", 1)
    assert len(loaded[1].train) == 63 - len(loaded[0].test) and not ids(loaded[1].train) & ids(loaded[0].test)


@pytest.mark.slow
def test_init_leaves_out_its_test_files_though_new_groups_tie_them_to_training_files(tmp_path, loaded):
    rows = [(f"{i}.png", i % 2, i // 10) for i in range(40)]
    for (file, *_), pixels in zip(rows, garments(5), strict=False):
        save_image(tmp_path / file, pixels)
    plain = write_table(tmp_path / "plain.csv", "path,label", [row[:2] for row in rows])
    run("simclr", plain, tmp_path / "first", "--max-steps", 1)
    grouped = write_table(tmp_path / "grouped.csv", "path,label,group", rows)
    run("simclr", grouped, tmp_path / "second", "--init", tmp_path / "first", "--max-steps", 1)
    assert len(loaded[0].test) == 8 and not ids(loaded[1].train) & ids(loaded[0].test)


def test_broken_files_are_no_copies_and_let_the_data_move(photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "here")
    for part in "train", "test":
        (folder / part / "red" / "page.jpg").write_text("<html>")
        (folder / part / "red" / "empty.jpg").touch()
    before = load(folder)
    assert not before.copies
    assert load(folder.rename(tmp_path / "there")).train.fingerprint() == before.train.fingerprint()


def test_a_large_group_is_no_likelier_to_be_held_out_than_a_small_one():
    rows = np.arange(10_000)
    items = table_of_pixels(torch.zeros(10_000, 3, 1, 1, dtype=torch.uint8), torch.zeros(10_000).long(), classes=["a"])
    items.records["pattern"] = np.random.default_rng(0).integers(-(2**63), 2**63, 10_000)
    items.records["group"] = np.where(rows < 5000, rows // 10, rows)
    assert (split(items, History(), 0.2).test.index < 5000).sum() == pytest.approx(1000, abs=200)
