"""What keeping repeat shots on one side does to an accuracy, and what finding them costs.

python -m benchmarks.splits accuracy --data FOLDER_OR_TABLE
python -m benchmarks.splits copies --data FOLDER
python -m benchmarks.splits cost --data CIFAR10_FOLDER --files 50000

`accuracy` is the balanced accuracy of a linear probe on ImageNet's ResNet-18 at 64 px, with twoview's split and with
one that knows only a table's groups. `copies` counts how many recoded and resized training images are found in a
test split. `cost`, for Linux, writes new images, of which a tenth are second shots.
"""

import shutil
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import CORES, Results, load, open_backbone, parser
from config import Config
from twoview import console
from twoview.data.cache import Cache
from twoview.data.items import TRAIN, Items
from twoview.data.readers import Reader, list_labelled
from twoview.data.records import hash_of
from twoview.data.similar import clusters_of, search
from twoview.evaluation.features import embed_checked
from twoview.evaluation.logistic import logistic_regression
from twoview.evaluation.metrics import class_weights

_SPLITS = 5


def accuracy_of_splits(data: str, results: Results, network: str = "timm:resnet18.a1_in1k") -> None:
    backbone, config = open_backbone(network, image_size=64)
    items = Reader(workers=CORES).read(data)

    def balanced(train: Items, *tests: Items) -> float:
        bank, *parts = (embed_checked(backbone, part, config, 0) for part in (train, *tests) if len(part))
        head, _ = logistic_regression(bank.vectors, bank.items.labels, len(train.classes), 0, bank.items.clusters)
        predicted = torch.cat([head(part.vectors).argmax(dim=1) for part in parts])
        labels = torch.cat([part.items.labels for part in parts])
        return round(100 * float((predicted == labels).numpy() @ class_weights(labels)), 2)

    if (items.splits != TRAIN).any():  # the data has a test split, which only loses its copies
        splits = load(items)
        results["copies"] = len(splits.copies)
        results["twoview's split"] = balanced(splits.train, splits.test)
        results["the plain split"] = balanced(
            replace(splits.train, clusters=clusters_of(splits.train.records)), splits.test, splits.copies
        )
        return

    for how, looks in ("twoview's split", items.looks), ("the plain split", None):  # no thumbnails, no search
        with console.quiet():
            draws = (load(_reshuffled(replace(items, looks=looks), draw)) for draw in range(_SPLITS))
            figures = [balanced(splits.train, splits.test) for splits in draws]
        results[how] = {"mean": round(statistics.mean(figures), 1), "each": figures}


def _reshuffled(items: Items, draw: int) -> Items:
    """A hash of each image's pattern decides the split, so other hashes give another."""
    records = items.records.copy()
    records["pattern"] ^= hash_of(bytes([draw]))
    return replace(items, records=records)


def copies(data: str, results: Results) -> None:
    """Of up to 1,500 files in class folders, a tenth are in the test again in each of these forms."""
    forms = {"equal.bmp": (1, 0), "recoded-90.jpg": (1, 90), "recoded-50.jpg": (1, 50), "half.png": (0.5, 0)}
    forms |= {"larger.jpg": (1.5, 90)}
    files = sorted(Path(data).glob("*/*"))
    with tempfile.TemporaryDirectory() as scratch:
        written: Counter[str] = Counter()
        for i, file in enumerate(files[:: len(files) // 1500 + 1]):
            train, test = (Path(scratch, split, file.parent.name) for split in ("train", "test"))
            for folder in train, test:
                folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, train)
            for form, (scale, quality) in list(forms.items())[i % 10 : i % 10 + 1]:
                image = Image.open(file).convert("RGB")
                size = round(scale * image.width), round(scale * image.height)
                image.resize(size, Image.Resampling.LANCZOS).save(test / f"{i} {form}", quality=quality)
                written[form] += 1
        taken = load(scratch, CORES).copies
    found = Counter(taken.name(row).rpartition(" ")[2] for row in range(len(taken)))
    results["copies found"] = {form: f"{found[form]} of {count}" for form, count in written.items()}


def _write(source: Items, count: int, folder: Path) -> None:
    """Blends of two images. File 10 i + 1 is file 10 i again: shifted by up to 2 px, darker, and with noise."""
    assert source.pixels is not None
    rng, pixels = np.random.default_rng(0), source.pixels.permute(0, 2, 3, 1).numpy()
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


def _peak_mb() -> int:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return round(int(line.split()[1]) * 1024 / 1e6)


def _search(items: Items) -> np.ndarray:
    """A number for each file's object, through the cache, as in a split."""
    looks, labels = items.looks, items.labels.numpy()
    assert looks is not None
    return items.cache.cached("objects", lambda: search(items.records, looks, labels)[0].copy().view("u1")).view("i8")


def _second_shots(items: Items, objects: np.ndarray) -> int:
    """How many files have the same number as their second shot."""
    by_name = objects[np.argsort([int(Path(items.name(row)).stem) for row in range(len(items))])]
    return int((by_name[:-1:10] == by_name[1::10]).sum())


def cost(data: str, count: int, results: Results) -> None:
    """Reading the files for their records, and the search: at first, and then from the cache."""
    with tempfile.TemporaryDirectory() as scratch:
        _write(load(data, CORES).train, count, folder := Path(scratch, "data"))
        time.sleep(2)  # the cache takes no file that is newer
        files = list_labelled(str(folder), Config())
        reader = Reader(cache=Cache(10, Path(scratch, "cache")), workers=CORES, list_files=lambda *_: files)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = _peak_mb()
        for turn in "first", "second":
            start = time.perf_counter()
            items = reader.read(folder)
            read = time.perf_counter()
            objects = _search(items)
            results[f"seconds, {turn} run"] = {
                "reading": round(read - start, 1),
                "search": round(time.perf_counter() - read, 1),
            }
            del items
        results["MB added to the peak"] = _peak_mb() - before

        found = _second_shots(files, objects)
        results["second shots found, %"] = round(100 * found / (count // 10), 1)
        results["other images joined"] = count - len(np.unique(objects)) - found
        if count <= 50_000:
            items = reader.read(folder)
            assert items.looks is not None
            exact = search(items.records, items.looks, items.labels.numpy(), cell=count)[0]
            results["by an exact search, %"] = round(100 * _second_shots(files, exact) / (count // 10), 1)


if __name__ == "__main__":
    flags = parser(__doc__, data=None)
    flags.add_argument("part", choices=("accuracy", "copies", "cost"))
    flags.add_argument("--files", type=int, default=50_000)
    args = flags.parse_args()
    if args.part == "accuracy":
        accuracy_of_splits(args.data, Results(args.out, "splits"))
    elif args.part == "copies":
        copies(args.data, Results(args.out, "splits"))
    else:
        cost(args.data, args.files, Results(args.out, "splits"))
