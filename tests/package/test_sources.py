"""Named data sets in their real formats, and folders as people keep them."""

import pickle
import zlib
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

import linear_eval
from loader import stratified

from helpers import ROOT, adapt, call, refusal, run
from package_helpers import load, names


def test_the_sample_is_balanced_and_small():
    sample = load("sample")
    assert (
        sample.train.labels.bincount().tolist() == [1000] * 10 and sample.test.labels.bincount().tolist() == [200] * 10
    )
    assert (ROOT / "assets" / "sample.npz").stat().st_size <= 6_000_000


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """torchvision's folder, with its checksums off: these files are in the real formats, but small."""
    monkeypatch.setenv("TWOVIEW_DATA", str(tmp_path))
    for module in datasets.cifar, datasets.stl10:
        monkeypatch.setattr(module, "check_integrity", lambda *args: True)
    return tmp_path


@pytest.mark.parametrize(("name", "key"), [("cifar10", "labels"), ("cifar100", "fine_labels")])
def test_cifar(name, key, cache):
    kind, planes = getattr(datasets, name.upper()), np.random.default_rng(0).integers(256, size=(2, 3, 32, 32))
    (folder := cache / kind.base_folder).mkdir()
    for file, _ in kind.train_list + kind.test_list:
        (folder / file).write_bytes(pickle.dumps({"data": planes.astype(np.uint8).reshape(2, -1), key: [1, 0]}))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: ["cat", "dog"]}))
    dataset = load(name)
    assert dataset.classes == ["cat", "dog"] and dataset.train.labels.tolist() == [1, 0] * len(kind.train_list)
    assert (dataset.test.pixels.numpy() == planes).all()


def test_stl10_trains_on_its_unlabelled_images_and_keeps_them_out_of_the_knn_bank(cache):
    planes = np.random.default_rng(0).integers(256, size=(3, 3, 96, 96)).astype(np.uint8)
    (folder := cache / "stl10_binary").mkdir()
    for part in "train", "test", "unlabeled":
        (folder / f"{part}_X.bin").write_bytes(planes.transpose(0, 1, 3, 2).tobytes())  # stored column by column
        (folder / f"{part}_y.bin").write_bytes(bytes([1, 2, 2]))
    (folder / "class_names.txt").write_text("cat\ndog\n")
    dataset = load("stl10")
    assert dataset.train.labels.tolist() == [0, 1, 1, -1, -1, -1] and (dataset.test.pixels.numpy() == planes).all()
    assert dataset.train.labelled().labels.tolist() == [0, 1, 1]


def test_a_failed_download_says_where_to_put_the_file(tmp_path, monkeypatch):
    def offline(*args, **more):
        raise URLError("no network")

    monkeypatch.setenv("TWOVIEW_DATA", str(tmp_path))
    monkeypatch.setattr(datasets.cifar, "download_and_extract_archive", offline)
    message = refusal(load, "cifar10")
    assert datasets.CIFAR10.url in message and str(tmp_path) in message


def write(folder, files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), zlib.crc32(name.encode()) % 2**24).save(folder / name, format="png")
    return folder


def listing(dataset, items):
    classes = [*dataset.classes, None]  # UNLABELLED is -1
    return {file: classes[label] for file, label in zip(names(items), items.labels, strict=True)}


def test_a_flat_folder_ignores_hidden_and_other_files(tmp_path):
    files = ["a.PNG", "b.Jpeg", "写真 1.webp", "d.TIF", "e.bmp"]
    litter = [
        "._a.PNG",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/a.png",
        "notes.txt",
        "run/views.png",
        "run/metrics.jsonl",
    ]
    dataset = load(write(tmp_path, files + litter))
    assert listing(dataset, dataset.train) == dict.fromkeys(files) and not len(dataset.test)


@pytest.mark.parametrize("test", ["test", "val", "Validation"])
def test_a_split_folder_matches_classes_by_name(test, tmp_path):
    train = {"train/ant/1.png": "ant", "train/bée/deep/1.png": "bée", "train/cat/1.png": "cat", "unlabeled/1.png": None}
    held = {f"{test}/be\u0301e/1.png": "bée", f"{test}/cat/1.png": "cat"}  # as macOS spells it, and with no ant
    dataset = load(write(tmp_path, train | held))
    assert listing(dataset, dataset.train) == train and listing(dataset, dataset.test) == held


@pytest.mark.parametrize("parts", [("Training", "Testing"), ("train", "dev")])
def test_other_names_for_the_splits_are_no_classes(parts, tmp_path):
    dataset = load(write(tmp_path, [f"{part}/{label}/1.png" for part in parts for label in "ab"]))
    assert dataset.classes == ["a", "b"] and len(dataset.train) == len(dataset.test) == 2


def test_one_thumbnail_does_not_choose_the_recipe(tmp_path, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    for name, side in ("a", 32), ("b", 600), ("c", 130):
        Image.new("RGB", (side, side)).save(tmp_path / f"{name}.jpg")
    saved = adapt("simclr", tmp_path, out, "--arch", "quick", "--image-size", 24, "--batch-size", 2, "--max-steps", 1)
    assert saved["config"]["recipe"] == "photos"


def test_too_few_labelled_files_are_not_called_unlabelled(checkpoint, tmp_path):
    assert "too few items" in refusal(call, linear_eval, checkpoint, "--data", write(tmp_path, ["a/1.png", "b/1.png"]))


def test_the_monitor_gets_val_and_the_final_evaluation_gets_test(tmp_path, loaded, evaluate):
    folder = write(tmp_path / "data", [f"{part}/{label}/1.png" for part in ("train", "val", "test") for label in "ab"])
    run("simclr", folder, tmp_path / "run", "--batch-size", 2, "--max-steps", 1)
    evaluate(tmp_path / "run", "--mode", "knn")
    assert [names(splits.test)[0] for splits in loaded] == ["val/a/1.png", "test/a/1.png"]


def test_a_labelled_folder_with_no_split_gets_a_seeded_stratified_one(tmp_path, capsys):
    dataset = load(
        write(tmp_path, [f"{label}/{i}.png" for label, n in [("a", 20), ("b", 10), ("c", 1)] for i in range(n)])
    )
    assert dataset.test.labels.tolist() == [0] * 4 + [1] * 2
    assert len({*names(dataset.train), *names(dataset.test)}) == 31
    assert "holding out 6" in capsys.readouterr().err
    assert names(load(tmp_path).test) == names(dataset.test)


def test_a_circle_of_links_is_walked_once(tmp_path):
    (tmp_path / "again").symlink_to(tmp_path)
    assert len(load(write(tmp_path, ["1.png"])).train) == 1


def test_a_broken_file_is_named_and_shifts_no_label(tmp_path, capsys):
    for label, shade in ("a", 10), ("b", 20):
        (tmp_path / label).mkdir()
        (tmp_path / label / "0.png").touch()
        Image.new("L", (8, 8), shade).save(tmp_path / label / "1.png")
    items = load(tmp_path, holdout=0).train
    assert items.labels.tolist() == [0, 1] and items.pixels[:, 0, 0, 0].tolist() == [10, 20]
    assert str(tmp_path / "b" / "0.png") in capsys.readouterr().err


def test_a_fraction_of_the_labels_is_stratified_and_seeded():
    labels = torch.tensor([0] * 100 + [1] * 50 + [2] * 3 + [-1] * 40)
    first, again, other = (stratified(labels, 0.1, seed) for seed in (0, 0, 1))
    assert labels[first].bincount().tolist() == [10, 5, 1] and (first == again).all() and (first != other).any()


def test_a_folder_with_nothing_to_read_says_so(tmp_path):
    assert "holds no images" in refusal(load, tmp_path)
    (tmp_path / "empty.png").touch()
    assert "can be read" in refusal(load, tmp_path)
