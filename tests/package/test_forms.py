"""The form of the data has no say: the same pixels get the same clusters, split and evaluation input in every form."""

import builtins
import io
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.datasets import ImageFolder

import twoview
from twoview import full_config

from helpers import assert_identical, garments, run, save_image, slow, stop_at, write_images, write_table
from package_helpers import load, names

SMALL = dict(recipe="quick", batch_size=8, max_steps=1, eval_every=0, device="cpu", workers=0)


class Shots(NamedTuple):
    x: np.ndarray  # (N, H, W, 3), or (N, H, W) if they are gray; uint8
    y: np.ndarray  # in rising order, which is also that of their files
    objects: np.ndarray  # which one each image shows


def shots_of(seed, size, channels):
    """24 objects with labels that mean nothing. Some have repeat shots, and some shots have an exact copy."""
    rng, images, objects = np.random.default_rng(seed), [], []
    for number in range(24):
        coarse = Image.fromarray(rng.integers(256, size=(6, 6, 3), dtype="u1")).convert("L" if channels == 1 else "RGB")
        scene = 3 * np.asarray(coarse.resize(size, Image.Resampling.BICUBIC), float) - 256  # with black and white
        for _ in range(rng.integers(1, 4)):
            shot = scene * rng.uniform(0.85, 1) + rng.normal(0, 3, scene.shape)
            copies = 1 + (rng.random() < 0.2)
            images += [shot.clip(0, 255).astype("u1")] * copies
            objects += [number] * copies
    return Shots(np.stack(images), np.array(objects) // 12, np.array(objects))


def files(shots, folder, suffix="png", convert=np.copy):
    """(path, label) for each."""
    pairs = enumerate(zip(shots.x, shots.y.tolist(), strict=True))
    return [(save_image(folder / str(y) / f"{i:03}.{suffix}", convert(x)), y) for i, (x, y) in pairs]


def folder_of(shots, folder, *how):
    files(shots, folder, *how)
    return folder


def tensor(shots):
    return torch.from_numpy(shots.x).reshape(*shots.x.shape[:3], -1).permute(0, 3, 1, 2)


def twelve_bits(x):
    return x.astype("u2") * 16


class Pairs(torch.utils.data.Dataset):
    def __init__(self, shots):
        self.shots = shots

    def __len__(self):
        return len(self.shots.x)

    def __getitem__(self, row):
        return transforms.ToTensor()(self.shots.x[row]), self.shots.y[row]


FORMS = {
    "folder": folder_of,
    "label table": lambda s, folder: write_table(folder / "labels.csv", "path,label", files(s, folder, "bmp")),
    "paths": files,
    "ImageFolder": lambda s, folder: ImageFolder(folder_of(s, folder)),
    "PIL images": lambda s, _: (list(map(Image.fromarray, s.x)), s.y),
    "Dataset": lambda s, _: Pairs(s),
    "uint8 array": lambda s, _: (s.x, s.y),
    "uint16 array": lambda s, _: (twelve_bits(s.x), s.y),
    "int16 array": lambda s, _: (s.x.astype("i2") * 8 - 1024, s.y),
    "array in 0 to 1": lambda s, _: (s.x / 255, s.y),
    "array in 0 to 255": lambda s, _: (s.x.astype("f4"), s.y),
    "normalised array": lambda s, _: ((s.x / 255 - 0.45) / 0.22, s.y),
    "uint8 tensor": lambda s, _: (tensor(s), torch.from_numpy(s.y)),
    "uint16 tensor": lambda s, _: ((tensor(s).int() * 257).to(torch.uint16), s.y),
    "int16 tensor": lambda s, _: (tensor(s).short() - 128, s.y),
    "int64 tensor": lambda s, _: (tensor(s).long(), s.y),
    "tensor in 0 to 1": lambda s, _: (tensor(s) / 255, s.y),
    "float16 tensor in 0 to 1": lambda s, _: ((tensor(s) / 255).half(), s.y),
    "tensor in 0 to 0.01": lambda s, _: (tensor(s) / 25_500, s.y),
    "normalised tensor": lambda s, _: ((tensor(s) / 255 - 0.45) / 0.22, s.y),
}
GRAY_FORMS = {  # Pillow has no such colour images
    "16-bit folder": lambda s, folder: folder_of(s, folder, "png", twelve_bits),
    "16-bit paths": lambda s, folder: files(s, folder, "png", twelve_bits),
    "16-bit PIL images": lambda s, _: (list(map(Image.fromarray, twelve_bits(s.x))), s.y),
    "float folder": lambda s, folder: folder_of(s, folder, "tif", lambda x: (x / 255).astype("f4")),
}


def partition(rows, groups):
    return sorted(rows[groups == group].tolist() for group in np.unique(groups))


def assert_split_alike(splits, shots, of_bytes):
    """Each object is one cluster, and the test is the one that the images get as uint8."""
    rows = np.concatenate([splits.train.index, splits.test.index])
    clusters = np.concatenate([splits.train.clusters, splits.test.clusters])
    assert partition(rows, clusters) == partition(np.arange(len(shots.x)), shots.objects)
    assert set(shots.objects[splits.train.index]).isdisjoint(shots.objects[splits.test.index])
    assert splits.test.index.tolist() == of_bytes.test.index.tolist()
    assert (
        splits.test.labels.tolist() == shots.y[splits.test.index].tolist() and 0.1 < len(splits.test) / len(rows) < 0.3
    )


@pytest.mark.parametrize(
    ("seed", "size", "channels"),
    [(0, (24, 20), 3), slow(1, (32, 32), 1), slow(2, (30, 100), 3)],
    ids=str,
)
def test_every_form_gets_the_same_clusters_split_and_evaluation_input(seed, size, channels, tmp_path):
    shots, c = shots_of(seed, size, channels), full_config.resolve()
    steps = transforms.Resize(c.eval_resize), transforms.CenterCrop(c.eval_size), transforms.ToTensor()
    prepare = transforms.Compose([*steps, transforms.Normalize(c.mean, c.std)])
    expected = torch.stack([prepare(Image.fromarray(x).convert("RGB")) for x in shots.x])
    of_bytes = load((shots.x, shots.y))
    for name, form in (FORMS | GRAY_FORMS if channels == 1 else FORMS).items():
        print(name)  # for a failure's report
        splits = load(form(shots, tmp_path / name), c)
        assert_split_alike(splits, shots, of_bytes)
        for items in splits.train, splits.test:
            (((inputs,), _),) = items.plain_batches(c, torch.device("cpu"), workers=0)
            torch.testing.assert_close(inputs, expected[items.index])


def test_the_order_of_the_items_has_no_say_in_the_split():
    x, y, _ = shots_of(5, (32, 32), 3)
    order = np.random.default_rng(0).permutation(len(x))
    assert sorted(order[load((x[order], y[order])).test.index]) == load((x, y)).test.index.tolist()


@pytest.mark.slow
def test_other_forms_train_the_same_network_and_get_the_same_features(tmp_path):
    shots, results = shots_of(6, (24, 24), 1), []
    for name in "folder", "label table", "Dataset", "int16 array", "normalised tensor", "16-bit PIL images":
        data = (FORMS | GRAY_FORMS)[name](shots, tmp_path / name)
        model = twoview.pretrain(data, out=tmp_path / "runs" / name, **SMALL)
        results.append((model.backbone.state_dict(), model.embed(data.parent if name == "label table" else data)))
        assert_identical(results[-1], results[0])


def noisy(x):
    return x + 0.02 * torch.randn_like(x)


@pytest.mark.parametrize(
    "convert",
    [transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), lambda x: torch.cat([x, x], dim=1)],
    ids=["normalised by channel", "six channels"],
)
def test_repeat_shots_for_a_custom_network_stay_on_one_side(convert, tmp_path, loaded):
    shots = shots_of(7, (32, 32), 3)
    data = convert(tensor(shots) / 255), shots.y
    backbone = nn.Sequential(nn.Conv2d(data[0].shape[1], 4, 8, 8), nn.ReLU(), nn.Flatten())
    model = twoview.pretrain(data, backbone=backbone, transform=noisy, out=tmp_path, **SMALL)
    twoview.evaluate(model, data, mode="knn", workers=0)
    assert len(loaded) == 2
    for splits in loaded:
        assert_split_alike(splits, shots, load((shots.x, shots.y)))


def test_sensor_windows_are_not_merged_at_any_scale(tmp_path, loaded):
    """They are independent, and each activity has its own offset in each of the six channels."""
    rng, y = np.random.default_rng(0), np.repeat(np.arange(4), 25)
    x = torch.tensor(rng.uniform(0.2, 0.8, (4, 6, 1))[y] + rng.normal(0, 0.03, (100, 6, 256))).float().clamp(0, 1)
    backbone = nn.Sequential(nn.Conv1d(6, 16, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    for i, windows in enumerate([x, 2 * x - 1]):
        model = twoview.pretrain((windows, y), backbone=backbone, transform=noisy, out=tmp_path / str(i), **SMALL)
        result = twoview.evaluate(model, (windows, y), mode="knn", workers=0)
        assert (result["top1"], result["n_test"]) == (100, 20) and len(set(loaded[-1].train.clusters)) == 80
    assert loaded[0].test.index.tolist() == loaded[-1].test.index.tolist()


def test_16_bit_files_in_a_list_are_those_of_their_folder(tmp_path):
    shots = Shots(np.concatenate([garments(4)[:10], garments(8)[:10]]), np.arange(20) // 10, np.arange(20))
    pairs = files(shots, tmp_path / "data", "png", lambda x: x.astype("u2") * 2 + 20)
    of_folder = twoview.pretrain(tmp_path / "data", out=tmp_path / "a", **SMALL)
    of_list = twoview.pretrain(pairs, out=tmp_path / "b", **SMALL)
    assert of_list.config.pixel_range == of_folder.config.pixel_range == (20, 530)
    assert_identical(of_list.backbone.state_dict(), of_folder.backbone.state_dict())
    assert_identical(of_list.embed(pairs), of_folder.embed(shots.x))


@pytest.mark.slow
def test_large_files_that_differ_in_a_few_bytes_are_told_apart(tmp_path, loaded, evaluate):
    for i in range(10):
        pixels = np.zeros((1024, 1024), "u1")  # 1 MB
        top, left = 90 + 256 * (i // 3), 300 + 256 * (i % 3)
        pixels[top : top + 16, left : left + 16] = 255
        save_image(tmp_path / "data" / str(i % 2) / f"{i}.tif", pixels)
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", tmp_path / "data", tmp_path / "run", "--batch-size", 2, "--max-steps", 2, "--holdout", 0.4)
    run("simclr", tmp_path / "data", tmp_path / "run", "--batch-size", 2, "--max-steps", 2, "--resume")
    evaluate(tmp_path / "run", "--mode", "knn")
    first, resumed, evaluated = ((names(splits.train), names(splits.test)) for splits in loaded)
    assert first == resumed == evaluated and list(map(len, first)) == [6, 4]
    records = np.concatenate([loaded[0].train.records, loaded[0].test.records])
    assert len(set(records["id"])) == len(set(records["content"])) == 10


@pytest.mark.parametrize(
    ("kind", "eval_data"), [("small", None), ("streamed", "other"), slow("streamed", None), slow("small", "data")]
)
@pytest.mark.slow
def test_a_cold_run_opens_a_file_at_most_three_times_and_splits_once(
    kind, eval_data, checkpoint, tmp_path, monkeypatch, loaded
):
    monkeypatch.setenv("TWOVIEW_CACHE", str(tmp_path / "cache"))
    for seed, name in enumerate(["data", "other"] if eval_data == "other" else ["data"]):
        write_images(tmp_path / name, 8, mixed_sizes=kind == "streamed", seed=seed)
    paths, opened, real_open = list(tmp_path.rglob("*.png")), Counter(), open
    for module in builtins, io:
        monkeypatch.setattr(
            module, "open", lambda file, *a, **k: opened.update([str(file)]) or real_open(file, *a, **k)
        )

    loaded.clear()
    more = ["--teacher", checkpoint, "--eval-data", tmp_path / eval_data] if eval_data else []
    words = ["--batch-size", 8, "--max-steps", 5, "--eval-every", 1, *more]
    run("distill" if eval_data else "simclr", tmp_path / "data", tmp_path / "run", *words)
    assert {opened[str(path)] for path in paths} <= {1, 2, 3}
    assert [splits.train.title for splits in loaded] == [str(tmp_path / name) for name in (eval_data, "data") if name]
