"""The table of items, which is the one form that any data has past its reader."""

import math
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

import utils
from loader import Batch, Batches, Draw, Table
from twoview.data import inputs
from twoview.data.cache import Cache
from twoview.data.groups import validation_rows
from twoview.data.images import DecodeOptions
from twoview.data.records import RECORD, reduction, stamp_of
from twoview.data.transforms import Transforms
from twoview.data.unreadable import skipping_unreadable
from twoview.data.workers import stream
from utils import UserError

TRAIN, LEFT_OUT = "train", "left out"
_MAX_SIDE_IN_MEMORY, _MAX_BYTES_IN_MEMORY = 96, 2**30
_MAX_UNREADABLE = 0.1  # the fraction of the files past which training stops, unless they are only three


class Source:
    """Where a table's items come from. Each reader has its own, which it numbers from 0."""

    root = ""  # the folder that the items' names start from, if they are files
    size = 0  # the number of its items, if those may be files
    recipes = "quick", "photos"  # the defaults for small images or other data, and for larger ones; files have others

    def read(self, index: int) -> Any:
        """The item, which is the same every time: a path, an image, an array, or whatever a transform takes."""
        raise NotImplementedError

    def draw(self, index: int) -> Any:
        """`read`, but a `Dataset` that draws random numbers gets them from the process's generators as they are."""
        return self.read(index)

    def is_random(self) -> bool:
        """Whether `draw` gives other items from one time to the next."""
        return False

    def name(self, index: int) -> str:
        """What the user knows it by."""
        return str(index)


@dataclass(frozen=True, kw_only=True)
class Items(Table):
    """N items of any kind. Audio and custom items give their views by inputs.py, and a broken file is skipped."""

    source: Source
    index: np.ndarray  # (N,) each item's number in the source
    splits: np.ndarray  # (N,) TRAIN, LEFT_OUT, or the name of one of the user's test and val splits
    records: np.ndarray  # (N,) of `records.RECORD`: its identity, its group and what it is like
    clusters: np.ndarray  # (N,) from the split on: equal within a group, and for copies and repeat shots
    is_typical: np.ndarray  # (N,) --to-label chose it as typical of the others, so it would flatter a test
    thumbnails: np.ndarray | None = None  # (N,) of `records.THUMBNAIL`: before the split, in the first process
    ties: np.ndarray | None = None  # (N, 2) in their place: what `similar.search` found in those for an earlier run
    listing: int = 0  # a hash of the files' names, labels, sizes and times, by which a run's folder keeps their records

    left_out: tuple[str, ...] = ()  # what the reader passed over, in phrases for the user
    doubt: str = ""  # why the labels must not be scored, and what to rename
    goes_by_name: bool = False  # there are too many files to read them all first
    is_reread: bool = False  # as a run's checks do, where an evaluation reads each image once

    options: DecodeOptions = field(default_factory=DecodeOptions)
    transforms: Transforms = field(default_factory=Transforms)
    cache: Cache = field(default_factory=lambda: Cache(0))

    @classmethod
    def of(cls, source: Source, labels: Tensor, **more: Any) -> Self:
        """All of the source, for training and with blank records unless `more` says otherwise."""
        n = len(labels)
        blank: dict[str, Any] = {"splits": np.array([TRAIN], object).repeat(n), "records": np.zeros(n, RECORD)}
        blank |= {"index": np.arange(n), "clusters": np.arange(n), "is_typical": np.zeros(n, dtype=bool)}
        return cls(source=source, labels=labels, **blank | more)

    def __getitem__(self, rows: Any) -> Self:
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
            if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
                rows = slice(rows[0], rows[-1] + 1)  # which copies no pixels
        return super().__getitem__(rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"thumbnails": None}

    def held_out(self, seed: int) -> np.ndarray:
        return validation_rows(self.labels, self.clusters, seed)

    def name(self, row: int) -> str:
        return self.source.name(int(self.index[row]))

    def full_name(self, row: int) -> str:
        return os.path.join(self.source.root, self.name(row))

    def read(self, row: int) -> Any:
        return self.source.read(int(self.index[row]))

    def image(self, row: int, least_side: float = math.inf, share: float = 1.0) -> np.ndarray:
        """(H, W, 3) uint8, with a large JPEG reduced as far as leaves it `least_side`. `share` is of the cache."""
        record = self.records[row]
        is_at_hand = self.pixels is not None and reduction(record, least_side) == reduction(record, math.inf)
        if is_at_hand or self.files is not None:
            return super().image(row, least_side)
        if isinstance(x := self.read(row), np.ndarray) and x.dtype == np.uint8 and x.shape[2:] == (3,) and x.size:
            return x
        is_cached = least_side < math.inf and record["stamp"] and record["stamp"] == stamp_of(x)
        return self.cache.cached(
            ("pixels", int(record["content"]), reduction(record, least_side), self.options) if is_cached else None,
            lambda: np.array(self.options.rgb(x, least_side)),
            keep_if=lambda pixels: share and self.cache.fits(pixels.nbytes * self.source.size / share, self.index[row]),
        )

    def are_unchanged(self, rows: np.ndarray) -> np.ndarray:
        """Whether each is still what its record describes, so that what was computed from it may be cached."""
        stamps = zip(rows.tolist(), self.records["stamp"][rows].tolist(), strict=True)
        return np.array([not stamp or stamp == stamp_of(self.read(row)) for row, stamp in stamps], dtype=bool)

    def is_small(self) -> bool:
        """Whether the images have one size and fit both limits. Free memory has no say, so any machine trains alike."""
        sizes = self.records["size"][~self.records["is_broken"]]
        is_small = all(0 < side <= _MAX_SIDE_IN_MEMORY for side in sizes[:1].flat) and (sizes == sizes[:1]).all()
        return bool(is_small) and 3 * int(sizes[:1].prod()) * len(self) <= _MAX_BYTES_IN_MEMORY

    def in_memory_if_small(self) -> Self:
        """Decoded, and without any broken file."""
        if self.pixels is not None or not len(self) or not self.is_small():
            return self
        is_broken = self.records["is_broken"]
        for row in np.flatnonzero(is_broken).tolist():
            with skipping_unreadable():
                self.options.rgb(self.read(row))  # for the warning that says what is wrong with it
        if not len(items := self[~is_broken]):
            raise UserError(f"none of {len(self):,} files in {self.title} can be read: see the warnings above")
        key = ("in memory", items.records["content"].tobytes(), self.options) if items.records["stamp"].all() else None
        rows, fits = np.arange(len(items)), self.cache.fits
        pixels = self.cache.cached(key, items._decoded, lambda x: fits(x.nbytes) and items.are_unchanged(rows).all())
        return replace(items, pixels=torch.from_numpy(pixels))

    def _decoded(self) -> np.ndarray:
        pixels = np.empty((len(self), 3, *self.records["size"][0]), np.uint8)
        for row in utils.progress(range(len(self)), desc="reading", unit=" images"):
            pixels[row] = np.asarray(self.options.rgb(self.read(row))).transpose(2, 0, 1)
        return pixels

    def fingerprint(self, with_labels: bool = False) -> str:
        """Changes with the items and their order, and not with their names or their place."""
        return Table(labels=self.labels, ids=self.records["id"]).fingerprint(with_labels)

    # What `loader.TrainingBatches` and `linear_eval.embed` call.

    def in_memory(self, config: Any) -> Any:
        return self.pixels if isinstance(inputs.for_training(config), inputs.Images) else None

    def read_views(self, draw: Draw) -> Batch:
        return inputs.for_training(draw.config).read_views(self, draw)

    def finish_views(self, crops: list[Tensor], draw: Draw) -> list[Tensor]:
        are_ours = isinstance(inputs.for_training(draw.config), inputs.Images)
        return super().finish_views(crops, draw) if are_ours and crops else crops

    def stream(self, read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int) -> Batches:
        """For training, which stops if too many files cannot be read."""
        skipped: set[str] = set()
        with closing(stream(read, jobs, device, workers, skipped)) as results:
            for tensors, rows in results:
                if not tensors or len(skipped) > max(3, _MAX_UNREADABLE * len(self)):
                    raise UserError(
                        f"{len(skipped):,} of the {len(self):,} training files in {self.title} cannot be read, which "
                        f"is over {_MAX_UNREADABLE:.0%}: restore the files named above, or start anew without them"
                    )
                yield tensors, rows

    def plain_batches(self, c: Any, device: torch.device, workers: int, size: int | None = None) -> Batches:
        """Every readable item, in order. A long recording comes several times."""
        kind = inputs.for_evaluation(c)
        is_plain = self.pixels is not None and self.pixels.shape[2:] == (c.eval_size,) * 2 == (c.eval_resize,) * 2
        if is_plain and isinstance(kind, inputs.Images):
            return super().plain_batches(c, device, workers, size)
        return kind.plain_batches(self, device, workers, size)
