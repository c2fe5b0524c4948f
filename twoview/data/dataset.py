"""A data set's splits: images that are held in memory, or files to stream."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from twoview import console
from twoview.data.audio import audio_length, read_audio
from twoview.data.cache import ImageCache, version_of
from twoview.data.holdout import SeenFiles
from twoview.data.images import DecodeOptions, recording_warnings
from twoview.data.in_hand import as_image, as_sound
from twoview.data.items import Items
from twoview.data.layout import Files
from twoview.data.transforms import Transforms
from twoview.data.unreadable import UnreadableError, report_unreadable
from utils import UserError

UNLABELLED = -1
# The fixed rule: a folder is held in memory if its images share one size and fit both limits. Otherwise it streams.
_MAX_HELD_SIDE, _MAX_HELD_BYTES = 96, 2**30


@dataclass(frozen=True)
class Split:
    """Labelled or unlabelled items: images held in memory, files to stream or a program's own data, or both."""

    labels: Tensor  # (N,) class indices, or UNLABELLED
    images: Tensor | None = None  # (N, 3, H, W) uint8
    files: np.ndarray | None = None  # (N,) paths below `root`, as bytes: workers would copy a list of strings
    root: str = ""
    options: DecodeOptions = field(default_factory=DecodeOptions)
    cache: ImageCache = field(default_factory=ImageCache)
    ids: np.ndarray | None = None  # (N,) hashes of the files' pixels
    groups: np.ndarray | None = None  # (N,) equal for a table's group, and for copies and near-identical images
    source: Items | None = None  # a program's own data, which `rows` (N,) are places in
    rows: np.ndarray | None = None
    transforms: Transforms = field(default_factory=Transforms)

    @classmethod
    def of_files(cls, root: str, files: Files, classes: list[str], options: DecodeOptions) -> Self:
        index: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
        labels = torch.tensor([index.get(name, UNLABELLED) for name in files.values()], dtype=torch.long)
        return cls(labels, None, np.array([os.fsencode(file) for file in files], dtype=bytes), root, options)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Split":
        columns = {name: getattr(self, name) for name in ("labels", "images", "files", "ids", "groups", "rows")}
        return replace(self, **{name: column[rows] for name, column in columns.items() if column is not None})

    def labelled(self) -> "Split":
        known = (self.labels != UNLABELLED).numpy()
        return self if known.all() else self[known]

    def to(self, device: torch.device) -> "Split":
        """Held images go to where their views are made, which for the user's transform is the CPU."""
        if self.images is None or self.transforms != Transforms():
            return self
        return replace(self, images=self.images.to(device))

    def path(self, row: int) -> str:
        assert self.files is not None
        return os.path.join(self.root, os.fsdecode(self.files[row]))

    def name(self, row: int) -> str:
        """What the user knows an item by: its path below the root, or its place in its data."""
        return (
            os.fsdecode(self.files[row])
            if self.files is not None
            else str(row if self.rows is None else self.rows[row])
        )

    def read_image(self, row: int, least_side: float = float("inf")) -> Any:
        return as_image(self._plain_item(row), self.options, least_side)

    def read_pixels(self, row: int, least_side: float) -> np.ndarray:
        """The same image as an array (H, W, 3), through the cache."""
        if self.source:
            return np.asarray(self.read_image(row, least_side))
        return self.cache.read(self.path(row), least_side, self.options)

    def read_item(self, row: int) -> Any:
        """What the user's transforms get: the program's own item, or else a PIL image."""
        if self.source and self.rows is not None:
            return self.source.read(int(self.rows[row]))[0]
        if self.images is not None:
            return Image.fromarray(self.images[row].permute(1, 2, 0).numpy())
        return self.read_image(row)

    def sound_length(self, row: int, rate: int) -> int:
        x = self._plain_item(row)
        return audio_length(os.fspath(x), rate) if isinstance(x, str | os.PathLike) else len(as_sound(x))

    def read_sound(self, row: int, rate: int, window: int | None, position: float) -> np.ndarray:
        """As `read_audio`. A program's own samples are taken to be at that rate."""
        if isinstance(x := self._plain_item(row), str | os.PathLike):
            return read_audio(os.fspath(x), rate, window, position)
        sound = as_sound(x)
        start = int(position * (max(0, len(sound) - (window or len(sound))) + 1))
        return sound[start:][:window]

    def _plain_item(self, row: int) -> Any:
        return self.source.read_plain(int(self.rows[row])) if self.source and self.rows is not None else self.path(row)

    def fingerprint(self) -> str:
        """Changes with the pixels, and not with the place of the folder. Without `ids`, streamed files go by name."""
        content = self.images.cpu().numpy() if self.images is not None else self.files if self.ids is None else self.ids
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
    copies: Split | None = None  # what was taken out of the data's own test split, as copies of training images
    copies_list: Path | None = None  # a table of those, each beside its training image
    files_used: SeenFiles = field(default_factory=SeenFiles)  # what training on it adds to a model's history

    @classmethod
    def of_files(cls, root: str, train: Files, test: Files, options: DecodeOptions) -> Self:
        classes = sorted(set(filter(None, [*train.values(), *test.values()])))
        return cls(Split.of_files(root, train, classes, options), Split.of_files(root, test, classes, options), classes)

    def map(self, change: Callable[[Split], Split]) -> Self:
        copies = self.copies and change(self.copies)
        return replace(self, train=change(self.train), test=change(self.test), copies=copies)


def stratified(labels: Tensor, fraction: float, seed: int, least: int = 1, leave: int = 0) -> np.ndarray:
    """A seeded mask of `fraction` of each class: at least `least` items, and leaving at least `leave`."""
    order = np.random.default_rng(seed).permutation(len(labels))
    shuffled, chosen = labels.numpy()[order], np.zeros(len(labels), dtype=bool)
    for label in np.unique(shuffled[shuffled != UNLABELLED]):
        members = order[shuffled == label]
        chosen[members[: min(max(least, round(fraction * len(members))), len(members) - leave)]] = True
    return chosen


def validation_rows(labels: Tensor, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """A seeded mask of about a fifth of each class, in whole groups. Empty if no class has two groups."""
    if groups is None:
        return stratified(labels, 0.2, seed, least=1, leave=1)
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    chosen = np.zeros(len(groups), dtype=bool)
    chosen[np.sort(firsts)] = stratified(labels[np.sort(firsts)], 0.2, seed, least=1, leave=1)
    return chosen[firsts][group_of]


def fold_numbers(labels: Tensor, groups: np.ndarray | None, n_folds: int, seed: int) -> np.ndarray:
    """A seeded fold for each item. Whole groups go, the largest first, to the fold that has least of their classes."""
    _, group_of = np.unique(np.arange(len(labels)) if groups is None else groups, return_inverse=True)
    classes = labels.numpy()
    members = np.split(np.argsort(group_of, kind="stable"), np.bincount(group_of).cumsum()[:-1])
    shuffled = (members[i] for i in np.random.default_rng(seed).permutation(len(members)))
    folds, counts = np.zeros(len(labels), dtype=int), np.zeros((n_folds, classes.max() + 1), dtype=int)
    for rows in sorted(shuffled, key=len, reverse=True):
        folds[rows] = fold = np.lexsort([counts.sum(axis=1), counts[:, classes[rows]].sum(axis=1)])[0]
        np.add.at(counts[fold], classes[rows], 1)
    return folds


def hold_if_small(split: Split, cache: ImageCache | None = None) -> Split:
    """Decode the files now if the fixed rule allows it. The first large or odd-sized image ends the attempt.

    A `cache` keeps the whole split as one entry, unless a file has something to warn of.
    """
    images, entry = None, None
    kept: list[int] = []
    with recording_warnings() as problems:
        for row in console.progress(range(len(split)), desc="reading", unit=" files"):
            try:
                pixels = np.asarray(split.read_image(row, _MAX_HELD_SIDE + 1)).transpose(2, 0, 1)
            except UnreadableError as error:
                report_unreadable(str(error))
                continue
            if images is None:
                if max(pixels.shape) > _MAX_HELD_SIDE or pixels.size * len(split) > _MAX_HELD_BYTES:
                    return split
                if cache and (known := cache.load(entry := _entry_of(split, cache))):
                    return replace(split, images=torch.from_numpy(known.array))
                images = np.empty((len(split), *pixels.shape), dtype=np.uint8)
            if pixels.shape != images.shape[1:]:
                return split
            images[len(kept)] = pixels
            kept.append(row)
    if images is None and len(split):
        raise UserError(f"none of {len(split):,} files in {split.root} can be read: see the warnings above")
    if images is None:
        return split
    if cache and len(kept) == len(split) and not problems:
        cache.keep(entry, images)
    return replace(split[np.array(kept)], images=torch.from_numpy(images[: len(kept)]))


def _entry_of(split: Split, cache: ImageCache) -> Path | None:
    paths = [split.path(row) for row in range(len(split))]
    versions = [version_of(path) for path in paths]
    has_settled = all(version and version.has_settled for version in versions)
    return cache.entry("held", paths, versions, split.options) if has_settled else None
