"""What grows with the data or suffers on a shared machine, each beside the plain alternative.

python -m benchmarks.scale streaming --data PHOTOS    # a folder of class folders of JPEGs
python -m benchmarks.scale listing classes busy
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import config
import linear_eval
import loader
from benchmarks.common import CPU, Results, command, logged, parser, run, seconds, summary
from twoview.data.cache import Cache
from twoview.data.readers import Reader


def in_turns(entries: dict[str, Callable[[], float]], rounds: int) -> dict[str, Any]:
    """Each entry's seconds, and their ratio to the last entry's in the same round."""
    times = np.array([[entry() for entry in entries.values()] for _ in range(rounds)])
    pairs = zip(entries, times.T, strict=True)
    return {name: {"s": summary(list(x)), "ratio": summary(list(x / times[:, -1]))} for name, x in pairs}


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def entry() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return entry


def streaming(args: Any, scratch: Path) -> dict[str, Any]:
    """One core's seconds for 512 photos' two views of 224 px, by MoCo v2's recipe."""
    (scratch / "train").symlink_to(Path(args.data).resolve())
    table, c = loader.load(f"imagefolder:{scratch}").train, config.resolve("moco", "imagenet", batch_size=64)
    ours = loader.TrainingBatches(table, c)

    def for_a_gpu() -> Iterator[Any]:
        """A worker only crops, and the device does the colours."""
        return (table.read_views(ours.draw(step)) for step in range(10**6))

    def blur(image: Image.Image) -> Image.Image:
        return image.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2)))

    steps = [transforms.RandomResizedCrop(224, scale=(0.2, 1))]
    steps += [transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)]
    steps += [transforms.RandomGrayscale(0.2), transforms.RandomApply([blur], 0.5), transforms.RandomHorizontalFlip()]
    view = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(c.mean, c.std)])
    theirs = DataLoader(ImageFolder(scratch / "train", lambda x: (view(x), view(x))), 64, shuffle=True, drop_last=True)
    work = {"for a GPU": for_a_gpu(), "for a CPU": ours(range(10**6), CPU, 0)}
    work["ImageFolder"] = (batch for _ in range(10**6) for batch in theirs)
    with loader.one_thread():
        return in_turns({name: partial(seconds, each, 8) for name, each in work.items()}, args.rounds)


def listing(args: Any, scratch: Path) -> dict[str, Any]:
    """As many names as ImageNet has, which are links to one image of each class."""
    for label in range(1000):
        for split, count in ("train", args.per_class), ("val", 1):
            (folder := scratch / split / f"n{label:08}").mkdir(parents=True)
            Image.new("RGB", (8, 8), (label % 256, label // 256, count % 256)).save(folder / "0.JPEG")
            for number in range(1, count):
                os.link(folder / "0.JPEG", folder / f"n{label:08}_{number}.JPEG")
    entries = {"a plain folder": timed(lambda: Reader(cache=Cache(0)).read(str(scratch)))}
    entries["imagefolder:"] = timed(lambda: loader.load(f"imagefolder:{scratch}"))
    return in_turns(entries | {"ImageFolder": timed(lambda: ImageFolder(scratch / "train"))}, args.rounds)


def classes(args: Any, scratch: Path) -> dict[str, Any]:
    """The default probe on 5 items of each class, with 512 features. Its products grow as classes times items."""

    def probe(count: int) -> None:
        labels, rng = torch.arange(count).repeat(5), torch.Generator().manual_seed(0)
        x = (torch.randn(count, 512, generator=rng)[labels] + 2 * torch.randn(len(labels), 512, generator=rng)).relu()
        head, _, trial = linear_eval.logistic_regression(x, labels, count, loader.Table(labels=labels).held_out(0))
        linear_eval.calibrate_(head, *trial)

    return in_turns(
        {"1,000 classes": timed(lambda: probe(1000)), "100 classes": timed(lambda: probe(100))}, args.rounds
    )


def busy(args: Any, scratch: Path) -> dict[str, Any]:
    """The first run's seconds a step, beside one busy process."""

    def step(**environment: str) -> float:
        words = "--max-steps", 81, "--log-every", 40, "--eval-every", 0, "--out", (out := tempfile.mkdtemp(dir=scratch))
        run(command("train.py", *words), **environment)
        return 256 / logged(Path(out), "images_per_second")[2]

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            fixed = {f"{count} thread(s)": partial(step, OMP_NUM_THREADS=count) for count in "21"}
            return in_turns({"by default": step, **fixed}, args.rounds)
        finally:
            other.kill()


def main(argv: Sequence[str]) -> None:
    parts = {part.__name__: part for part in (streaming, listing, classes, busy)}
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=parts)
    flags.add_argument("--per-class", type=int, default=1281, help="training files, for the listing")
    flags.add_argument("--rounds", type=int, default=3)
    args = flags.parse_args(argv)
    results = Results(args.out, "scale")
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            for entry, figures in parts[name](args, Path(scratch)).items():
                results[f"{name}, {entry}"] = figures


if __name__ == "__main__":
    main(sys.argv[1:])
