"""Names, folders and tables to training and test splits, ready to be read."""

import os
import pickle
import sys
import zlib
from collections import Counter
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor
from tqdm import tqdm

import cli
import layouts
import media
import splits
import utils
from cache import PictureCache
from cli import UserError
from layouts import Files, Layout
from media import Reading
from splits import Seen

NAMED = {"sample": "quick", "cifar10": "cifar", "cifar100": "cifar", "stl10": "stl10"}  # and their default recipes
UNLABELLED = -1
# The fixed rule: a folder is held in memory if its images share one size and fit both limits. Otherwise it streams.
_MAX_HELD_SIDE, _MAX_HELD_BYTES = 96, 2**30
_MAX_COMPARED = 200_000  # a larger data set with its own split is not searched for copies
_SAMPLED = 100  # files that the pixel range is found from


@dataclass(frozen=True)
class Split:
    """Labelled or unlabelled items: images held in memory, files to stream, or images with their files."""

    labels: Tensor  # (N,) class indices, or UNLABELLED
    images: Tensor | None = None  # (N, 3, H, W) uint8
    files: np.ndarray | None = None  # (N,) paths below `root`, as bytes: workers would copy a list of strings
    root: str = ""
    reading: Reading = field(default_factory=Reading)
    cache: PictureCache = field(default_factory=PictureCache)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Split":
        images = None if self.images is None else self.images[rows]
        files = None if self.files is None else self.files[rows]
        return replace(self, labels=self.labels[rows], images=images, files=files)

    def labelled(self) -> "Split":
        known = (self.labels != UNLABELLED).numpy()
        return self if known.all() else self[known]

    def to(self, device: torch.device) -> "Split":
        return self if self.images is None else replace(self, images=self.images.to(device))

    def path(self, row: int) -> str:
        assert self.files is not None
        return os.path.join(self.root, os.fsdecode(self.files[row]))

    def read_image(self, row: int, least_side: float = float("inf")) -> Any:
        return media.read_image(self.path(row), least_side, self.reading)

    def read_pixels(self, row: int, least_side: float) -> np.ndarray:
        """The same picture as an array (H, W, 3), through the cache."""
        return self.cache.read(self.path(row), least_side, self.reading)

    def fingerprint(self) -> str:
        """Changes with the pixels, or for streamed files with their names, and not with the place of the folder."""
        content = self.files if self.images is None else self.images.cpu().numpy()
        return f"{len(self)} items, checksum {zlib.crc32(np.ascontiguousarray(content).data):08x}"

    def labelled_fingerprint(self) -> str:
        """Changes with the labels too."""
        return f"{self.fingerprint()}-{zlib.crc32(np.ascontiguousarray(self.labels.numpy()).data):08x}"


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split  # labelled, and empty if the data has no labels
    classes: list[str]
    made_split: bool = False  # the data has no test split of its own, so `test` was held out here
    files_used: Seen = field(default_factory=Seen)  # what training on it adds to a model's history


def locate(name: str) -> str:
    """A data set's own name, or a folder's or table's absolute path. (For a folder called cifar10, write ./cifar10.)"""
    if name in NAMED:
        return name
    path = Path(name).expanduser()
    if path.is_file() and layouts.is_table(name):
        return str(path.parent.resolve() / path.name)  # if it is a link, its files lie beside the link
    if path.is_file():
        raise UserError(f"{name} is neither a folder nor a CSV table: unpack it, or save it as CSV")
    if not path.is_dir():
        raise UserError(f"there is no folder or table {name}: give one, or one of {', '.join(NAMED)}")
    return str(path.resolve())


def default_recipe(name: str) -> str:
    """A named set's own recipe; otherwise `cifar` if most of the images are tiny, and else `photos`."""
    if name in NAMED:
        return NAMED[name]
    with cli.quiet():  # `load` says it all
        layout = layouts.read_unsorted(name, audio=False)
    sizes = _sizes(_streamed(layout.root, layout.train, [], Reading()))
    return "cifar" if sum(max(size) <= 64 for size in sizes) > len(sizes) / 2 else "photos"


def check_labelled(dataset: Dataset, name: str) -> None:
    """Refuse data that no accuracy can be measured on."""
    if not dataset.classes:
        raise UserError(f"{name} has no labels: give a folder with two or more class folders, or a label table")
    if not len(dataset.test):
        raise UserError(
            f"{name} has too few files to test on that are different and new to the model: add files, or a test folder"
        )


def load(
    name: str,
    audio: bool = False,
    holdout: float = 0.2,
    prefer_val: bool = False,
    *,
    reading: Reading | None = None,
    find_range: bool = True,
    seen: Seen | None = None,
    keep_out: frozenset[int] = frozenset(),
    cache_gb: float = cli.CACHE_GB,
) -> Dataset:
    """Read the data, and say how it was understood.

    holdout: the share to test on, for labelled data with no split. prefer_val: for data with both val and test.
    find_range: if `reading` has no pixel range and there are deep files, find one. The splits then carry it.
    seen: the history of the model that will be tested. keep_out: contents that training must not get.
    cache_gb: the disk space for the decoded pictures of streamed files.
    """
    reading = reading or Reading()
    if name in NAMED:
        dataset = _load_named(name, audio)
        _describe(name, dataset, "test", [])
        return dataset

    def list_files() -> Dataset:
        if reading.format_1:
            return list_as_format_1(locate(name), audio, holdout, prefer_val)
        dataset = _listed(locate(name), audio, holdout, prefer_val, seen or Seen(), keep_out)
        settled = reading if audio else _settled(replace(dataset.train, reading=reading), find_range)
        return replace(
            dataset, train=replace(dataset.train, reading=settled), test=replace(dataset.test, reading=settled)
        )

    dataset = utils.on_rank_zero(list_files)
    if audio:
        media.check_audio_extra()
        return dataset
    train, test = (_cached(hold_if_small(split), cache_gb) for split in (dataset.train, dataset.test))
    return replace(dataset, train=train, test=test)


def _cached(split: Split, gigabytes: float) -> Split:
    cache = PictureCache(gigabytes)
    if len(split) and split.images is None and os.environ.get("LOCAL_RANK", "0") == "0":  # once on each node
        cache.make_room()
    return replace(split, cache=cache)


def held_out_of(name: str, audio: bool, seen: Seen) -> frozenset[int]:
    """The contents of the files that `load` would keep for testing."""
    if name in NAMED:
        return frozenset()
    return utils.on_rank_zero(lambda: _listed(name, audio, 0.2, True, seen, frozenset()).files_used.held_out)


def _load_named(name: str, audio: bool) -> Dataset:
    if audio:
        raise UserError(f"{name} holds images, and cpc needs audio: give --data a folder of sound files")
    if name == "sample":
        with np.load(Path(__file__).parent / "assets" / "sample.npz") as arrays:
            gray = [(arrays[f"{part}_images"][:, None], arrays[f"{part}_labels"]) for part in ("train", "test")]
            train, test = (_held(images.repeat(3, axis=1), labels) for images, labels in gray)
            return Dataset(train, test, arrays["classes"].tolist())
    return utils.in_turns(lambda: _load_torchvision(name))


def _held(images: np.ndarray, labels: Any) -> Split:
    return Split(torch.as_tensor(labels, dtype=torch.long), torch.from_numpy(np.ascontiguousarray(images)))


def _load_torchvision(name: str) -> Dataset:
    root = Path(os.environ.get("TWOVIEW_DATA", "~/.cache/twoview")).expanduser()
    kind = getattr(torchvision.datasets, name.upper())
    parts = ("train+unlabeled", "test") if name == "stl10" else (True, False)
    try:
        with redirect_stdout(sys.stderr):  # torchvision's remarks must not end up in --json
            sets = [kind(root, part, download=True) for part in parts]
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"could not fetch {name} ({error}): download {kind.url} and put it in {root}") from None
    train, test = (
        _held(s.data, s.labels) if name == "stl10" else _held(s.data.transpose(0, 3, 1, 2), s.targets) for s in sets
    )
    return Dataset(train, test, list(sets[0].classes))


def _streamed(root: str, files: Files, classes: list[str], reading: Reading) -> Split:
    index: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
    labels = torch.tensor([index.get(name, UNLABELLED) for name in files.values()], dtype=torch.long)
    return Split(labels, None, np.array([os.fsencode(file) for file in files], dtype=bytes), root, reading)


def _dataset(root: str, train: Files, test: Files, reading: Reading) -> Dataset:
    classes = sorted(set(filter(None, [*train.values(), *test.values()])))
    return Dataset(_streamed(root, train, classes, reading), _streamed(root, test, classes, reading), classes)


def everything_in(
    name: str, audio: bool, reading: Reading | None = None, find_range: bool = True, cache_gb: float = cli.CACHE_GB
) -> Split:
    """Every file of a folder or a table, whatever its layout, without labels."""
    if name in NAMED:
        raise UserError(f"{name} has no files to name: give --data a folder")
    layout = layouts.read_unsorted(name := locate(name), audio)
    dataset = _dataset(layout.root, layout.train, {}, reading or Reading())
    _describe(name, dataset, "", layout.left_out)
    if audio:
        media.check_audio_extra()
        return dataset.train
    return _cached(replace(dataset.train, reading=_settled(dataset.train, find_range)), cache_gb)


def _listed(name: str, audio: bool, holdout: float, prefer_val: bool, seen: Seen, keep_out: frozenset[int]) -> Dataset:
    """The splits of a folder or a table, before any picture is decoded."""
    layout = layouts.read(name, audio)
    if layout.doubt and holdout:
        raise UserError(f"in {name}, {layout.doubt}. (--holdout 0 pre-trains on it without labels.)")
    if layout.doubt:
        cli.warn(f"{name} is read without labels, as {layout.doubt}")
        layout.left_out += [f"{split} ({len(files):,} files)" for split, files in layout.tests.items()]
        layout.train, layout.tests = dict.fromkeys(layout.train), {}

    test_name = layout.best_test(prefer_val)
    made_split = bool(holdout and not test_name and any(layout.train.values()))
    keys = {}
    if made_split or keep_out or len(layout.train) <= _MAX_COMPARED:
        keys = splits.identify(layout)
    else:
        cli.note(f"{name} has over {_MAX_COMPARED:,} files, so they are not compared with the test files")
    if kept_out := {file for file in layout.train if keep_out and not made_split and keys[file].content in keep_out}:
        layout.train = {file: label for file, label in layout.train.items() if file not in kept_out}
        layout.left_out.append(f"{len(kept_out):,} files that are kept for testing")

    if made_split:
        test_name = "held out"
        seen = replace(seen, held_out=seen.held_out | keep_out)
        _make_split(layout, keys, holdout, seen)
    elif test_name and keys:
        _check_own_split(layout, test_name, keys, seen)
    test = layout.tests.get(test_name or "", {})
    layout.left_out += [
        f"{split} ({len(files):,} files)" for split, files in layout.tests.items() if split != test_name
    ]
    if count := sum(not seen.pretrained.isdisjoint(keys[file]) for file in test if keys):
        cli.warn(
            f"pre-training held nothing out, so it saw these test images, without labels: {count:,} of {len(test):,}"
        )

    tested = [file for files in layout.tests.values() for file in files]
    used = (
        Seen.of(map(keys.__getitem__, layout.train), map(keys.__getitem__, tested)) if keys else Seen(incomplete=True)
    )
    dataset = replace(_dataset(layout.root, layout.train, test, Reading()), made_split=made_split, files_used=used)
    _describe(name, dataset, test_name or "", layout.left_out)
    return dataset


def _make_split(layout: Layout, keys: dict[str, splits.Keys], holdout: float, seen: Seen) -> None:
    """Move a share of the training files to a split called "held out"."""
    held_out = splits.hold_out(layout.train, keys, holdout, seen)
    test: Files = {file: label for file, label in layout.train.items() if label and file in held_out}
    layout.train = {file: label for file, label in layout.train.items() if file not in held_out}
    layout.tests = {"held out": test}
    if len(held_out) > len(test):
        layout.left_out.append(f"{len(held_out) - len(test):,} unlabelled files that are tied to held-out ones")
    cli.note(f"The data below has no test split to score on: holding out {len(test):,} of its files.")
    if seen.incomplete:
        cli.warn("this model does not record all the files that it trained on, so some may be among those held out")


def _check_own_split(layout: Layout, test_name: str, keys: dict[str, splits.Keys], seen: Seen) -> None:
    """Count test files that are in training too. Leave out those that the model trained on before they moved."""
    test, in_training = layout.tests[test_name], {keys[file].content for file in layout.train}
    if copies := [file for file in test if keys[file].content in in_training]:
        cli.warn(
            f"{len(copies):,} of the {len(test):,} files in {test_name} are copies of training files, "
            f"which inflates the accuracy: {layouts.some(copies)}"
        )
    if moved := {file for file in test if not seen.trained.isdisjoint(keys[file])} - set(copies):
        layout.tests[test_name] = {file: label for file, label in test.items() if file not in moved}
        layout.left_out.append(f"{len(moved):,} files of {test_name} that this model has trained on")


def list_as_format_1(root: str, audio: bool, holdout: float, prefer_val: bool = True) -> Dataset:
    """The splits that a format-1 run has, before any picture is decoded."""
    layout = layouts.read_as_format_1(root, audio, prefer_val)
    dataset = _dataset(root, layout.train, next(iter(layout.tests.values()), {}), Reading(format_1=True))
    if dataset.classes and holdout and not layout.tests:
        held_out = stratified(dataset.train.labels, holdout, seed=0, least=0, spare=1)
        return Dataset(dataset.train[~held_out], dataset.train[held_out], dataset.classes, made_split=True)
    return dataset


def _describe(name: str, dataset: Dataset, test_name: str, left_out: list[str]) -> None:
    train, test = Counter(dataset.train.labels.tolist()), Counter(dataset.test.labels.tolist())
    if not dataset.classes:
        cli.note(f"{name}: {len(dataset.train):,} files, read without labels")
    else:
        unlabelled = f", {train[UNLABELLED]:,} of them unlabelled" if train[UNLABELLED] else ""
        tested = f"{len(dataset.test):,} to test on ({test_name})" if test_name else "none to test on"
        cli.note(f"{name}: {len(dataset.train):,} to train on{unlabelled}, and {tested}")
        counts = (f"{label} {train[i]:,} + {test[i]:,}" for i, label in enumerate(dataset.classes))
        cli.note(f"  {len(dataset.classes):,} classes (training + test): {layouts.some(counts, most=20)}")
        if untested := [label for i, label in enumerate(dataset.classes) if len(dataset.test) and not test[i]]:
            cli.note(f"  no test file for: {layouts.some(untested)}")
    for phrase in left_out:
        cli.note(f"  left out: {phrase}")


def _evenly(rows: Any, count: int) -> Any:
    return rows[:: len(rows) // count + 1]


def _settled(split: Split, find_range: bool) -> Reading:
    """The split's reading, with one pixel range for all its deep files, found from a fixed sample of them."""
    may_be_deep = [row for row in range(len(split)) if not split.path(row).lower().endswith((".jpg", ".jpeg"))]
    values = []
    for row in _evenly(may_be_deep, _SAMPLED):
        with suppress(media.UnreadableError):
            if (deep := media.read_deep_values(split.path(row))) is not None:
                values.append(np.random.default_rng(0).choice(deep.ravel(), min(deep.size, 50_000), replace=False))
    reading = split.reading
    found = media.find_pixel_range(np.concatenate(values)) if values else None
    if found and find_range and not reading.pixel_range:
        reading = replace(reading, pixel_range=found)
        cli.note(f"  pixel range {found[0]:g} to {found[1]:g}, found from {len(values)} files; --pixel-range sets it")
    elif found and reading.pixel_range:
        low, high = reading.pixel_range
        cli.note(f"  pixel range {low:g} to {high:g}; a sample of the files spans {found[0]:g} to {found[1]:g}")
        if min(high, found[1]) - max(low, found[0]) < (high - low) / 4:
            cli.warn("these files fill less than a quarter of the pixel range, and lose contrast: give --pixel-range")
    return reading


def _sizes(split: Split) -> list[tuple[int, int]]:
    sizes = []
    for row in _evenly(range(len(split)), 25):
        with suppress(media.UnreadableError):
            sizes.append(media.image_size(split.path(row)))
    return sizes


def warn_of_cut_edges(split: Split) -> None:
    """For evaluation on the central square."""
    sizes = _sizes(split) if split.files is not None else []
    if sum(min(size) / max(size) < 0.66 for size in sizes) > len(sizes) / 2:
        cli.warn(
            "evaluation's central square loses over a third of most of these pictures: add --eval-whole to keep it"
        )


def stratified(labels: Tensor, share: float, seed: int, least: int = 1, spare: int = 0) -> np.ndarray:
    """A seeded mask of `share` of each class: at least `least` items, and leaving at least `spare`."""
    order = np.random.default_rng(seed).permutation(len(labels))
    shuffled, chosen = labels.numpy()[order], np.zeros(len(labels), dtype=bool)
    for label in np.unique(shuffled[shuffled != UNLABELLED]):
        members = order[shuffled == label]
        chosen[members[: min(max(least, round(share * len(members))), len(members) - spare)]] = True
    return chosen


def hold_if_small(split: Split) -> Split:
    """Decode the files now if the fixed rule allows it. The first large or odd-sized image ends the attempt."""
    images = None
    kept: list[int] = []
    for row in cli.progress(range(len(split)), desc="reading", unit=" files"):
        try:
            pixels = np.asarray(split.read_image(row, _MAX_HELD_SIDE + 1)).transpose(2, 0, 1)
        except media.UnreadableError as error:
            report_unreadable(str(error))
            continue
        if images is None:
            if max(pixels.shape) > _MAX_HELD_SIDE or pixels.size * len(split) > _MAX_HELD_BYTES:
                return split
            images = np.empty((len(split), *pixels.shape), dtype=np.uint8)
        if pixels.shape != images.shape[1:]:
            return split
        images[len(kept)] = pixels
        kept.append(row)
    if images is None and len(split):
        raise UserError(f"none of {len(split):,} files in {split.root} can be read: see the warnings above")
    return split if images is None else replace(split[np.array(kept)], images=torch.from_numpy(images[: len(kept)]))


_reported: set[str] = set()


def report_unreadable(problem: str) -> None:
    """Name a skipped file once in each process that meets it."""
    if problem not in _reported:
        _reported.add(problem)
        tqdm.write(f"warning: skipping {problem}", file=sys.stderr)


def unreadable_in(split: Split) -> set[str]:
    """The problems that this process has reported for files below the split's folder."""
    return {problem for problem in _reported if split.root and problem.startswith(os.path.join(split.root, ""))}
