"""What keeping near-identical images on one side does to an accuracy, and what finding them costs.

python -m benchmarks.splits accuracy --data FOLDER_OR_TABLE
python -m benchmarks.splits cost --data CIFAR10_FOLDER --files 50000

`accuracy` is the balanced accuracy of a linear probe on ImageNet's ResNet-18 at 64 px, with twoview's split and with
one that knows only a table's groups. `cost`, for Linux, writes new images, of which a tenth are second shots.
"""

import os
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.common import CORES, CPU, Results, parser
from twoview import hardware
from twoview.data import sources
from twoview.data.cache import ImageCache
from twoview.data.dataset import Split
from twoview.data.folders import read_folder
from twoview.data.holdout import SeenFiles, hold_out, keys_of, units_of
from twoview.data.identity import identify
from twoview.data.images import DecodeOptions
from twoview.data.label_tables import is_table, read_table
from twoview.data.layout import Files, Layout
from twoview.data.similar import PAIR, similar_pairs
from twoview.data.splitting import Reserved, Splitter
from twoview.evaluation import classifiers
from twoview.evaluation.features import embed_checked
from twoview.evaluation.metrics import class_weights
from twoview.weights.saved import load_backbone, open_source

_SPLITS = 5


def accuracy_of_splits(data: str, results: Results) -> None:
    saved = open_source(Path("timm:resnet18.a1_in1k"), image_size=64)
    backbone = hardware.place(load_backbone(saved), CPU)
    dataset = sources.load(data, holdout=0, workers=CORES)
    train = embed_checked(backbone, dataset.train, saved.config, 0)

    def balanced(vectors: Tensor, split: Split, queries: Tensor, labels: Tensor) -> float:
        head, _ = classifiers.linear_probe(vectors, split.labels, len(dataset.classes), groups=split.groups)
        return round(100 * float((head(queries).argmax(dim=1) == labels).numpy() @ class_weights(labels)), 2)

    if len(dataset.test):  # its own split, which only loses its copies
        parts = [embed_checked(backbone, part, saved.config, 0) for part in (dataset.test, dataset.copies) if part]
        everything = torch.cat([part.vectors for part in parts]), torch.cat([part.split.labels for part in parts])
        results["copies"] = len(everything[0]) - len(dataset.test)
        results["twoview's split"] = balanced(train.vectors, train.split, parts[0].vectors, parts[0].split.labels)
        results["the plain split"] = balanced(train.vectors, replace(train.split, groups=None), *everything)
        return

    split, name = train.split, sources.locate(data)
    layout = read_table(name, False, ()) if is_table(name) else read_folder(name, False, Layout(name))
    files = [os.fsdecode(file) for file in cast(Any, split.files)]
    records = identify([split.path(row) for row in range(len(split))], DecodeOptions(), ImageCache(), CORES)
    keys = list(keys_of(layout, files, records).values())
    for how, pairs in ("twoview's split", similar_pairs(records)), ("the plain split", np.zeros(0, PAIR)):
        units, figures = units_of(keys, pairs), []
        for salt in range(_SPLITS):  # the names decide the split, so other names give another
            names = [f"{salt}-{row}" for row in range(len(files))]
            labels: Files = {name: layout.train[file] for name, file in zip(names, files, strict=True)}
            by_name = dict(zip(names, keys, strict=True)), dict(zip(names, units, strict=True))
            held_out = hold_out(labels, *by_name, 0.2, SeenFiles())
            tested = np.array([name in held_out for name in names])
            rest = replace(split, groups=np.array(units))[~tested]
            figures.append(balanced(train.vectors[~tested], rest, train.vectors[tested], split.labels[tested]))
        results[how] = {"mean": round(statistics.mean(figures), 1), "each": figures}


def _write(source: Split, count: int, folder: Path) -> list[str]:
    """Blends of two images. File 10 i + 1 is file 10 i again: shifted by up to 2 px, darker, and with noise."""
    assert source.images is not None
    rng, pixels, paths = np.random.default_rng(0), source.images.permute(0, 2, 3, 1).numpy(), []
    image = pixels[0] * 1.0
    for i in range(count):
        if i % 10 == 1:
            top, left = rng.integers(5, size=2)
            shifted = np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge")[top : top + len(image), left : left + len(image)]
            image = shifted * rng.uniform(0.7, 1) + rng.normal(0, 2, image.shape)
        else:
            first, second = pixels[rng.integers(len(pixels), size=2)]
            image = (np.rot90(first, int(rng.integers(4))) / 2) + (np.rot90(second, int(rng.integers(4))) / 2)
        (path := folder / str(i // 10 % 10) / f"{i}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.clip(0, 255).astype(np.uint8)).save(path)
        paths.append(str(path))
    return paths


def _peak_mb() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return round(int(line.split()[1]) * 1024 / 1e6)


def cost(data: str, count: int, results: Results) -> None:
    """Reading the files for their identities, and the search: at first, and then from the cache."""
    with tempfile.TemporaryDirectory() as scratch:
        paths = _write(sources.load(data, workers=CORES).train, count, Path(scratch, "data"))
        time.sleep(2)  # the cache takes no file that is newer
        splitter = Splitter(0.2, False, SeenFiles(), Reserved(), DecodeOptions(), ImageCache(10, Path(scratch)), CORES)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = _peak_mb()
        for turn in "first", "second":
            start = time.perf_counter()
            records = identify(paths, splitter.options, splitter.cache, CORES)
            read = time.perf_counter()
            pairs = splitter.similar_pairs(records)
            results[f"seconds, {turn} run"] = {
                "reading": round(read - start, 1),
                "search": round(time.perf_counter() - read, 1),
            }
            del records
        results["MB added to the peak"] = _peak_mb() - before

        def shots(found: np.ndarray) -> int:
            return int(((found["first"] % 10 == 0) & (found["second"] == found["first"] + 1)).sum())

        results["second shots found, %"] = round(100 * shots(pairs) / (count // 10), 1)
        results["other pairs"] = len(pairs) - shots(pairs)
        if count <= 50_000:
            exact = similar_pairs(identify(paths, splitter.options, splitter.cache, CORES), cell=count)
            results["by an exact search, %"] = round(100 * shots(exact) / (count // 10), 1)


if __name__ == "__main__":
    flags = parser(__doc__, data=None)
    flags.add_argument("part", choices=("accuracy", "cost"))
    flags.add_argument("--files", type=int, default=50_000)
    args = flags.parse_args()
    if args.part == "accuracy":
        accuracy_of_splits(args.data, Results(args.out, "splits"))
    else:
        cost(args.data, args.files, Results(args.out, "splits"))
