"""Streaming photos: the speed beside ImageFolder, and the memory and start-up as the files multiply.

python -m benchmarks.loading --data FOLDER_OF_PHOTOS
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import augment
import config
import sources
from benchmarks.common import CORES, CPU, Results, command, parser, rate, run, summary
from config import Config
from data import TrainingBatches

_TIMED_STEPS = 16


def _multiply(photos: list[Path], count: int, folder: Path) -> str:
    """`count` files in one class folder, as links so that they take no space."""
    (folder / "all").mkdir(parents=True)
    for i, photo in zip(range(count), cycle(photos)):
        (folder / "all" / f"{i}{photo.suffix}").hardlink_to(photo)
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


def _speeds(folder: str, results: Results) -> None:
    c, split = config.resolve("simclr", "photos"), sources.load(folder).train
    rates: dict[str, list[float]] = {"twoview": [], "ImageFolder": []}
    for _ in range(3):
        rates["twoview"].append(rate(TrainingBatches(split, c)(range(99), CPU, CORES), _TIMED_STEPS, c.batch_size))
        rates["ImageFolder"].append(rate(_image_folder(folder, c, CORES), _TIMED_STEPS, c.batch_size))
    results[f"pairs a second at {c.image_size} px"] = {name: summary(values) for name, values in rates.items()}


def _growth(folder: str, out: Path) -> dict[str, float]:
    start = time.perf_counter()
    sources.load(folder).train.fingerprint()
    listing = time.perf_counter() - start
    done = run(command("train.py", "--data", folder, "--recipe", "quick", "--max-steps", 20, "--out", out))
    return {"seconds to list": round(listing, 3), "seconds for 20 steps": done.seconds, "peak_mb": done.peak_mb}


if __name__ == "__main__":
    args = parser(__doc__, data=None).parse_args()
    results, originals = Results(args.out, "loading"), sources.everything_in(args.data, audio=False)
    with tempfile.TemporaryDirectory() as scratch:
        photos = [Path(shutil.copy(originals.path(row), scratch)) for row in range(min(len(originals), 1000))]
        folders = {count: _multiply(photos, count, Path(scratch, str(count))) for count in (5_000, 50_000)}
        _speeds(folders[5_000], results)
        for count, folder in folders.items():
            results[f"{count} files"] = _growth(folder, results.out / str(count))
