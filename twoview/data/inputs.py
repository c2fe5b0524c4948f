"""The three kinds of input: images, audio and custom items. Each makes an item's `views`, and its `plain` input.

The plain input is the one without randomness. The teacher, the monitor, evaluation, export and `embed` all get it here.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch import Tensor

import augment
import loader
import utils
from loader import Batch, Batches, Draw, as_floats
from twoview import randomness
from twoview.data.audio import read_sound, sound_length
from twoview.data.images import ImageFile
from twoview.data.transforms import check_scale, stacked
from twoview.data.unreadable import UnreadableError, skipping_unreadable
from twoview.data.workers import stream
from twoview.full_config import FullConfig
from utils import UserError

_WINDOWS_AT_ONCE = 32  # a longer recording is read in blocks
Items = Any  # of items.py, which imports this file
Sample = Sequence[Any]  # one item's row of each of a batch's tensors


@dataclass(frozen=True)
class Input:
    """`views` and `plain` run in a worker, on one item. `finish_plain` then takes the batch."""

    config: FullConfig
    tensors_in_a_view = 1

    def views(self, items: Items, row: int, draw: Draw, position: int) -> tuple[Sample, tuple[int, ...]]:
        """`position` is the item's place in the draw. Returns its views; and its row, with any cropped image's size."""
        raise NotImplementedError

    def plain(self, items: Items, row: int, *piece: Any) -> list[Sample]:
        raise NotImplementedError

    def finish_plain(self, batch: list[Tensor]) -> list[Tensor]:
        return batch

    def read_views(self, items: Items, draw: Draw) -> Batch:
        """A broken file gives way to another, so that every batch stays full."""
        results = []
        with self.reading():
            for position, row in enumerate(draw.rows.tolist()):
                for candidate in self._with_stand_ins(len(items), row, draw.step):
                    with skipping_unreadable():
                        results.append(self.views(items, candidate, draw, position))
                        break
                else:
                    return [], np.zeros(0)
        samples, found = zip(*results, strict=True)
        return stacked(samples), np.array(found)

    def _with_stand_ins(self, n_items: int, row: int, step: int) -> Iterator[int]:
        yield row
        rng = np.random.default_rng([self.config.seed, step, utils.VIEWS_STREAM, row + 1])
        yield from rng.choice(n_items, min(n_items, 1000), replace=False).tolist()

    def plain_batches(self, items: Items, device: torch.device, workers: int, size: int | None) -> Batches:
        size, pieces = size or self.batch_size(), self.pieces(items)
        jobs = [pieces[start : start + size] for start in range(0, len(pieces), size)]
        is_quick = items.pixels is not None and device.type == "cpu"  # beside the network, which needs the cores
        for tensors, rows in stream(partial(self._read_plain, items), jobs, device, 0 if is_quick else workers):
            for start in range(0, len(rows), size):
                yield self.finish_plain([x[start : start + size] for x in tensors]), rows[start : start + size]

    def _read_plain(self, items: Items, pieces: list[tuple[Any, ...]]) -> Batch:
        samples: list[Sample] = []
        rows = []
        with self.reading():
            for row, *piece in pieces:
                with skipping_unreadable():
                    samples += (some := self.plain(items, row, *piece))
                    rows += [row] * len(some)
        return stacked(samples), np.array(rows, int)

    def pieces(self, items: Items) -> list[tuple[Any, ...]]:
        """The arguments of each call of `plain` that it takes to see all of the items."""
        return [(row,) for row in range(len(items))]

    def batch_size(self) -> int:
        """Of the plain input."""
        return 64

    def reading(self) -> AbstractContextManager[Any]:
        """What is open while items are read."""
        return nullcontext()


def central_square(image: Image.Image, c: Any) -> Image.Image:
    """The square that evaluation sees, by `c`'s `PREPROCESSING`. With `eval_whole` it is the whole image, squeezed."""
    interpolation = TF.InterpolationMode(c.interpolation)
    if c.eval_whole:
        return TF.resize(image, [c.eval_size, c.eval_size], interpolation)
    if c.eval_squash:
        return TF.center_crop(TF.resize(image, [c.eval_resize] * 2, interpolation), [c.eval_size])
    sides = image.height, image.width
    if max(sides) > 16 * min(sides):  # resizing all of a thin strip could take gigabytes
        image = TF.center_crop(image, [min(side, 8 * min(sides) + side % 2) for side in sides])
    return loader.central_square(image, c)


class Images(Input):
    def views(self, items: Items, row: int, draw: Draw, position: int) -> tuple[Sample, tuple[int, ...]]:
        return items.crops(row, draw, position)

    def plain(self, items: Items, row: int, *piece: Any) -> list[Sample]:
        c = self.config
        pixels = items.image(row, 4 * c.eval_resize, share=0.25 * items.is_reread)  # training comes first
        if {*pixels.shape[:2], c.eval_resize} != {c.eval_size}:
            pixels = np.asarray(central_square(Image.fromarray(pixels), c))
        return [[pixels.transpose(2, 0, 1)]]

    def finish_plain(self, batch: list[Tensor]) -> list[Tensor]:
        return [augment.normalize_(as_floats(batch[0]), self.config.mean, self.config.std)]

    def batch_size(self) -> int:
        return max(1, min(256, 2**21 // self.config.eval_size**2))


class Audio(Input):
    """Its one view is a window of the sound, with the number of samples in it that are no padding."""

    tensors_in_a_view = 2

    def views(self, items: Items, row: int, draw: Draw, position: int) -> tuple[Sample, tuple[int, ...]]:
        start = draw.choices[0].crop[position, 0]  # a window is a crop in one dimension: one uniform number places it
        return self._padded(read_sound(items.read(row), self.config.sample_rate, self.config.window, start)), (row,)

    def plain(self, items: Items, row: int, *piece: Any) -> list[Sample]:
        sound = read_sound(items.read(row), self.config.sample_rate, *piece)
        return list(map(self._padded, np.array_split(sound, math.ceil(len(sound) / self.config.window))))

    def _padded(self, sound: np.ndarray) -> Sample:
        return np.pad(sound, (0, self.config.window - len(sound))), len(sound)

    def pieces(self, items: Items) -> list[tuple[Any, ...]]:
        """A row, and for a long recording the `window` and the `position` of `read_sound`."""
        pieces: list[tuple[Any, ...]] = []
        for row in range(len(items)):
            with skipping_unreadable():
                length = sound_length(items.read(row), self.config.sample_rate)
                count = math.ceil(length / (_WINDOWS_AT_ONCE * self.config.window))
                starts = np.linspace(0, 1 - 1e-12, count).tolist()
                pieces += [(row, length // count, start) for start in starts] if count > 1 else [(row,)]
        return pieces

    def batch_size(self) -> int:
        return 16

    def windows(self, items: Items) -> Items:
        """Each recording once for every window that it holds, so that an epoch hears about all of the sound."""

        def count(row: int) -> int:
            try:
                return max(1, sound_length(items.read(row), self.config.sample_rate) // self.config.window)
            except UnreadableError:  # training names it
                return 1

        if self.config.one_window_a_file:
            return items
        counts = utils.on_rank_zero(lambda: list(map(count, range(len(items)))))
        return items[np.repeat(np.arange(len(items)), counts)]


class Custom(Input):
    """The user's `Dataset` and transforms draw from the process's generators, so those are seeded for each item."""

    def views(self, items: Items, row: int, draw: Draw, position: int) -> tuple[Sample, tuple[int, ...]]:
        randomness.seed_all(self.config.seed, draw.step, utils.VIEWS_STREAM, draw.positions[position])
        views = items.transforms.views(self.item(items, row), len(draw.policies), self.config)
        if not all(view.isfinite().all() for view in views):
            raise UserError(f"a view of item {items.name(row)} holds values that are not finite: mend the transform")
        return views, (row,)

    def plain(self, items: Items, row: int, *piece: Any) -> list[Sample]:
        randomness.seed_all(0, 0, randomness.ITEM_STREAM, int(items.index[row]))
        return [[items.transforms.plain(self.item(items, row), self.config)]]

    def finish_plain(self, batch: list[Tensor]) -> list[Tensor]:
        check_scale(batch[0], self.config)
        return batch

    def item(self, items: Items, row: int) -> Any:
        x = items.source.draw(int(items.index[row]))
        return Image.fromarray(items.image(row)) if isinstance(x, ImageFile) else x

    def reading(self) -> AbstractContextManager[Any]:
        return randomness.borrowed()


def for_training(config: FullConfig) -> Input:
    return Audio(config) if config.audio else Custom(config) if config.custom_views else Images(config)


def for_evaluation(config: FullConfig) -> Input:
    return Audio(config) if config.audio else Custom(config) if config.custom_input else Images(config)


def are_images(config: FullConfig) -> bool:
    """Whether evaluation takes images, which can then be drawn, cached and given a size."""
    return isinstance(for_evaluation(config), Images)


def decodes_images(config: FullConfig) -> bool:
    """Whether any part of a run reads the items as images, and so needs their pixel range."""
    takes_images = str(config.item_form).startswith("image:") or bool(config.teacher)
    return takes_images or are_images(config) or isinstance(for_training(config), Images)
