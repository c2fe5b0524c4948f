"""loader.py: the data sets on disk, and batches that depend on the seed, the step and the position alone."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets, transforms

import config
import loader
from loader import TrainingBatches

from helpers import assert_identical, refusal

CPU = torch.device("cpu")
CONFIG = config.resolve(batch_size=16)


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 1), (5, 7, 3)])
def test_arrays_are_gray_or_rgb_and_need_no_labels(shape, tmp_path):
    images = np.random.default_rng(0).integers(256, size=(4, *shape), dtype="u1")
    np.savez(tmp_path / "mine.npz", train_images=images)
    data = loader.load(str(tmp_path / "mine.npz"))
    assert (data.train.image(2) == np.atleast_3d(images[2])).all() and data.train.pixels.shape == (4, 3, 5, 7)
    assert (len(data.train.labelled()), len(data.test), data.train.classes) == (0, 0, [])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train_images": np.zeros((48, 8, 8))}, "uint8"),
        ({"train_images": np.zeros((48, 3, 8, 8), "u1")}, "(N, H, W, 3)"),
        ({"train_labels": np.zeros(47, int)}, "for each image"),
        ({"test_labels": np.arange(30)}, "only 3 classes"),
    ],
)
def test_arrays_that_could_be_misread_are_refused(change, named, few, tmp_path):
    np.savez(tmp_path / "mine.npz", **dict(np.load(few)) | change)
    assert named in refusal(loader.load, str(tmp_path / "mine.npz"))


def test_an_image_folder_gives_torchvisions_images_and_labels(photos):
    steps = [transforms.Resize(36), transforms.CenterCrop(32), transforms.ToTensor()]
    prepare = transforms.Compose([*steps, transforms.Normalize(CONFIG.mean, CONFIG.std)])
    data, c = loader.load(f"imagefolder:{photos}"), config.resolve(eval_resize=36)
    for ours, split in (data.train, "train"), (data.test, "test"):
        images, labels = zip(*(theirs := datasets.ImageFolder(photos / split, prepare)), strict=True)
        torch.testing.assert_close(torch.cat([x for (x,), _ in ours.plain_batches(c, CPU, 0)]), torch.stack(images))
        assert (ours.labels.tolist(), ours.classes) == (list(labels), theirs.classes)


def test_only_the_files_of_the_batches_are_decoded(photos, monkeypatch):
    decoded, convert = set(), Image.Image.convert
    monkeypatch.setattr(Image.Image, "convert", lambda file, mode: decoded.add(file.filename) or convert(file, mode))
    train = loader.load(f"imagefolder:{photos}").train
    ((_, rows),) = TrainingBatches(train, CONFIG)(range(1), CPU, 0)
    assert decoded == {path.decode() for path in train.files[rows]} and len(decoded) == 16


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_that_is_not_8_bit_is_refused_by_name(workers, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    Image.fromarray(np.full((40, 40), 999, "u2")).save(folder / "train" / "red" / "3.png")
    batches = TrainingBatches(loader.load(f"imagefolder:{folder}").train, CONFIG)(range(3), CPU, workers)
    assert "3.png (it is not 8-bit): try --data ROOT" in refusal(list, batches)


def test_an_epoch_shows_each_image_once_and_the_next_has_another_order(few):
    batches = TrainingBatches(loader.load(str(few)).train, CONFIG)(range(6), CPU, 0)
    first, second = np.reshape([rows for _, rows in batches], (2, 48))
    assert sorted(first) == sorted(second) == list(range(48)) and (first != second).any()


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_shard_of_a_batch_is_those_rows_of_the_whole(is_streamed, few, photos, monkeypatch):
    train = loader.load(f"imagefolder:{photos}" if is_streamed else str(few)).train
    *_, (views, rows) = TrainingBatches(train, CONFIG)(range(3), CPU, 0)
    monkeypatch.setattr(loader, "PREFETCH_BYTES", 200_000)  # so that the shard is several jobs
    ((my_views, my_rows),) = TrainingBatches(train, CONFIG, slice(4, 12))(range(2, 3), CPU, 2)
    torch.testing.assert_close(list(my_views), [view[4:12] for view in views])
    assert_identical(my_rows, rows[4:12])
