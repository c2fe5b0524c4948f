"""Streaming photos: the speed beside ImageFolder, a run on large photos, and the cost of many files.

python -m benchmarks.loading --data FOLDER_OF_PHOTOS
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import augment
import config
from benchmarks.common import CORES, CPU, Results, command, load, parser, rate, run, summary
from config import Config
from twoview.data.cache import Cache
from twoview.data.loader import TrainingBatches
from twoview.data.readers import Reader, list_everything

_TIMED_STEPS = 16


def _multiply(photos: list[Path], count: int, folder: Path, as_links: bool) -> str:
    """`count` files in one class folder.

    Links take no space, but share their photo's entry in the cache. Copies each end in other bytes, and so do not.
    """
    (folder / "all").mkdir(parents=True)
    for i, photo in zip(range(count), cycle(photos)):
        file = folder / "all" / f"{i}{photo.suffix}"
        if as_links:
            file.hardlink_to(photo)
        else:
            file.write_bytes(photo.read_bytes() + b"%d" % i)
    return str(folder)


def _image_folder(folder: str, c: Config, workers: int) -> Iterator[Any]:
    """The same views in the usual way. Blur is quicker on floats than on Pillow's images, so it comes after."""
    view = v2.Compose(
        [
            v2.RandomResizedCrop(c.image_size, (c.min_crop, 1.0)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(*c.jitter)], c.jitter_prob),
            v2.RandomGrayscale(c.gray_prob),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.RandomApply([v2.GaussianBlur(c.image_size // 10 | 1)], c.blur_prob[0]),
            v2.Normalize(augment.MEAN, augment.STD),
        ]
    )
    files = torchvision.datasets.ImageFolder(folder, lambda image: (view(image), view(image)))
    return iter(DataLoader(files, c.batch_size, shuffle=True, num_workers=workers))


def speed(photos: list[Path], scratch: Path, results: Results) -> None:
    """Pairs of views a second. Each round has an empty cache for one epoch, and then a full one."""
    folder = _multiply(photos, 20 * 128, scratch / "speed", as_links=False)
    time.sleep(2)  # the cache takes no file that is newer
    c, split = config.resolve("simclr", "photos"), load(folder, CORES).train
    rates: dict[str, list[float]] = {"cold": [], "warm": [], "ImageFolder": []}
    for _ in range(3):
        shutil.rmtree(split.cache.folder, ignore_errors=True)
        for name, epoch in ("cold", range(20)), ("warm", range(20, 40)):
            rates[name].append(rate(TrainingBatches(split, c)(epoch, CPU, CORES), _TIMED_STEPS, c.batch_size))
        rates["ImageFolder"].append(rate(_image_folder(folder, c, CORES), _TIMED_STEPS, c.batch_size))
    for name, values in rates.items():
        ratios = [ours / theirs for ours, theirs in zip(values, rates["ImageFolder"], strict=True)]
        results[f"pairs a second, {name}"] = summary(values) | {"against ImageFolder": summary(ratios)}


def large(photos: list[Path], scratch: Path, results: Results) -> None:
    """Whole commands on 200 JPEGs of 12 megapixels, each with an empty cache or with none."""
    (folder := scratch / "large").mkdir()
    for i, photo in zip(range(200), cycle(photos)):
        _like_a_cameras(photo, i).save(folder / f"{i}.jpg", quality=90)
    results["MB in a large photo"] = summary([file.stat().st_size / 1e6 for file in folder.iterdir()])
    words = ["--data", folder, "--recipe", "quick", "--epochs", 20, "--batch-size", 64, "--device", "cpu"]
    times: dict[int, list[float]] = {0: [], 10: []}
    for i, gigabytes in enumerate(3 * list(times)):
        shutil.rmtree(Cache().folder, ignore_errors=True)
        done = run(command("train.py", *words, "--cache-gb", gigabytes, "--out", scratch / f"run-{i}"))
        times[gigabytes].append(done.seconds)
    results["seconds with no cache"], results["seconds"] = map(summary, times.values())
    results["fraction of that time"] = summary([cached / plain for plain, cached in zip(*times.values(), strict=True)])


def _like_a_cameras(photo: Path, seed: int) -> Image.Image:
    """Enlarged, with grain. A smooth enlargement would be far smaller, and quicker to decode, than a real photo."""
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((4000, 3000), Image.Resampling.BILINEAR))
    grain = np.random.default_rng(seed).integers(20, size=(3000, 4000, 1), dtype=np.uint8)
    return Image.fromarray(np.minimum(pixels, 235) + grain)


def growth(photos: list[Path], scratch: Path, results: Results) -> None:
    """The start-up and the memory as the files multiply."""
    for count in 5_000, 50_000:
        folder, out = _multiply(photos, count, scratch / str(count), as_links=True), scratch / f"run-of-{count}"
        start = time.perf_counter()
        Reader(cache=Cache(0), workers=CORES).read(folder)  # with no cache, so that the command starts cold too
        reading = round(time.perf_counter() - start, 2)
        done = run(command("train.py", "--data", folder, "--recipe", "quick", "--max-steps", 20, "--out", out))
        results[f"{count} files"] = {"seconds to read": reading, "for 20 steps": done.seconds, "peak_mb": done.peak_mb}


if __name__ == "__main__":
    parts = {"speed": speed, "large": large, "growth": growth}
    flags = parser(__doc__, data=None)
    flags.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = flags.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TWOVIEW_CACHE"] = scratch
        results, originals = Results(args.out, "loading"), list_everything(args.data, Config())
        photos = [Path(shutil.copy(originals.read(row), scratch)) for row in range(min(len(originals), 1000))]
        for part in args.parts:
            parts[part](photos, Path(scratch), results)
