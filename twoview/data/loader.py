"""Data loading for training.

A batch is a function of (seed, step, position in the global batch). No process, worker or earlier step has a say in it,
which is why a run survives any change to those.
"""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import augment
import utils
from config import Config
from twoview import compiling, randomness
from twoview.data.dataset import Split
from twoview.data.transforms import stacked
from twoview.data.unreadable import UnreadableError
from twoview.data.workers import Batch, as_floats, one_thread, padded, stack, stream
from utils import UserError

_MAX_UNREADABLE = 0.1  # the fraction of the files past which training stops, unless they are only three
_PREFETCH_BYTES = 2**29  # the most that one process's workers read ahead


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, n: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, utils.ORDER_STREAM]).permutation(n)


@dataclass(frozen=True)
class TrainingBatches:
    """Rows `rows` of each global batch. A batch is a list of image views, or for audio [waveforms, lengths]."""

    split: Split
    config: Config
    rows: slice = field(default_factory=lambda: slice(None))
    view_policies: Sequence[augment.Policy] | None = None  # by default, those of the settings
    compiled: bool = False  # for the views that are made on the device, and not by workers

    def __call__(self, steps: range, device: torch.device, workers: int) -> Generator[Batch, None, None]:
        making_views = compiling.compiled_views() if self.compiled else nullcontext
        if self.split.images is not None and not self.config.own_views:
            for step in steps:
                items = self.items(step)
                images = self.split.images[augment.to_device(items, self.split.images.device)].to(device)
                with making_views():
                    views = list(map(partial(augment.make_view, images), self.policies(), self.choices(step)))
                yield views, items
            return
        skipped: set[str] = set()
        for batch, items in self._streamed(steps, device, workers, skipped, making_views):
            if not batch or len(skipped) > max(3, _MAX_UNREADABLE * len(self.split)):
                raise UserError(
                    f"{len(skipped):,} of the {len(self.split):,} training files in {self.split.root} cannot be read, "
                    f"which is over {_MAX_UNREADABLE:.0%}: restore the files named above, or start anew without them"
                )
            yield batch, items

    def _streamed(
        self, steps: range, device: torch.device, workers: int, skipped: set[str], making_views: Callable[[], Any]
    ) -> Iterator[Batch]:
        """Each worker reads two jobs ahead. So that those fit in the budget, a large batch is several jobs."""
        c, n_rows = self.config, len(range(self.config.batch_size)[self.rows])
        are_crops = not (c.audio or c.own_views)  # which are yet to get their colours
        finish = are_crops and device.type == "cpu"  # whether the workers do those too
        job_rows = max(1, _PREFETCH_BYTES // (2 * max(1, workers) * self._row_bytes(finish)))
        n_parts = math.ceil(n_rows / job_rows)
        read, jobs = partial(self._read_job, steps, n_parts, finish), range(len(steps) * n_parts)
        with closing(stream(read, jobs, device, workers, skipped)) as results:
            for step in steps:
                tensors, items = zip(*islice(results, n_parts), strict=True)
                columns = zip(*tensors, strict=False)  # none, if a part could read nothing
                batch = [torch.cat(parts) if n_parts > 1 else parts[0] for parts in columns]
                if are_crops and not finish:
                    crops = map(as_floats, batch)
                    with making_views():
                        batch = list(map(augment.finish_view_, crops, self.policies(), self.choices(step)))
                yield batch, np.concatenate(items)

    def _row_bytes(self, finish: bool) -> int:
        if self.config.own_views:
            return max(1, sum(view.nbytes for view in replace(self, rows=slice(1)).read(0)[0]))
        if self.config.audio:
            return 4 * self.config.window
        return sum(3 * policy.size**2 for policy in self.policies()) * (4 if finish else 1)

    def _read_job(
        self, steps: range, n_parts: int, finish: bool, job: int
    ) -> tuple[list[Tensor], list[int], list[str]]:
        index, part = divmod(job, n_parts)
        mine = range(self.config.batch_size)[self.rows]
        rows = mine[len(mine) * part // n_parts : len(mine) * (part + 1) // n_parts]
        reader = replace(self, rows=slice(rows.start, rows.stop, rows.step))
        tensors, items, problems = reader.read(steps[index])
        if finish:
            tensors = list(map(_finished_on_cpu, tensors, self.policies(), reader.choices(steps[index])))
        return tensors, items, problems

    def policies(self) -> list[augment.Policy]:
        return list(self.view_policies or self.config.view_policies())

    def items(self, step: int) -> np.ndarray:
        size = self.config.batch_size
        epoch, batch = divmod(step, len(self.split) // size)  # an epoch's last, short batch is left out
        return _epoch_order(self.config.seed, epoch, len(self.split))[batch * size : (batch + 1) * size][self.rows]

    def choices(self, step: int) -> list[augment.Choices]:
        rng = np.random.default_rng([self.config.seed, step, utils.VIEWS_STREAM])
        return [augment.draw(policy, rng, self.config.batch_size, self.rows) for policy in self.policies()]

    def read(self, step: int) -> tuple[list[Tensor], list[int], list[str]]:
        """A worker's part: decode and crop. A broken file gives way to another, so that every batch stays full."""
        if not self.config.own_views:
            return self._read_with(partial(self._sample, self.policies(), self.choices(step)), stack, step)
        with randomness.borrowed(), one_thread():
            return self._read_with(partial(self._own_sample, len(self.policies()), step), stacked, step)

    def _read_with(
        self, sample: Callable[[int, int], Sequence[Any]], collate: Callable[[Any], list[Tensor]], step: int
    ) -> tuple[list[Tensor], list[int], list[str]]:
        samples, items, problems = [], [], []
        for position, item in enumerate(self.items(step).tolist()):
            for candidate in self._with_stand_ins(item, step):
                try:
                    samples.append(sample(candidate, position))
                    items.append(candidate)
                    break
                except UnreadableError as error:
                    problems.append(str(error))
            else:
                return [], [], problems
        return collate(samples), items, problems

    def _with_stand_ins(self, item: int, step: int) -> Iterator[int]:
        yield item
        rng = np.random.default_rng([self.config.seed, step, utils.VIEWS_STREAM, item + 1])
        yield from rng.choice(len(self.split), min(len(self.split), 1000), replace=False).tolist()

    def _own_sample(self, n_views: int, step: int, item: int, position: int) -> list[Tensor]:
        """The user's `Dataset` and transform draw from the process's generators, so those are seeded for each row."""
        in_global_batch = range(self.config.batch_size)[self.rows][position]
        randomness.seed_all(self.config.seed, step, utils.VIEWS_STREAM, in_global_batch)
        views = self.split.transforms.views(self.split.read_item(item), n_views, self.config)
        if not all(view.isfinite().all() for view in views):
            name = item if self.split.rows is None else self.split.rows[item]
            raise UserError(f"a view of item {name} holds values that are not finite: mend the item or the transform")
        return views

    def _sample(
        self, policies: list[augment.Policy], choices: list[augment.Choices], item: int, position: int
    ) -> Sequence[Any]:
        c = self.config
        if c.audio:
            start = choices[0].crop[position, 0]  # a window is a crop in one dimension: one uniform number places it
            return padded(self.split.read_sound(item, c.sample_rate, c.window, start), c.window)
        enough_for_any_crop = max(policy.size / math.sqrt(0.75 * policy.min_crop) for policy in policies)
        pixels = self.split.read_pixels(item, enough_for_any_crop)
        return [_crop(pixels, policy, view, position) for policy, view in zip(policies, choices, strict=True)]


def _crop(pixels: np.ndarray, policy: augment.Policy, choices: augment.Choices, position: int) -> np.ndarray:
    """The crop and the flip of one view of one (H, W, 3) uint8 image, as (3, size, size)."""
    uniform = choices.crop[position, None]
    image_height, image_width, _ = pixels.shape
    boxes = augment.crop_boxes(uniform, image_height, image_width, policy.min_crop, policy.max_crop)
    top, left, height, width = boxes[0].tolist()
    # On channels-last bytes, torch's antialiased resize is several times as fast as Pillow's.
    crop = torch.from_numpy(pixels[None, top : top + height, left : left + width].copy()).permute(0, 3, 1, 2)
    crop = F.interpolate(crop, policy.size, mode=policy.interpolation, antialias=True)[0].contiguous()
    return (crop.flip(2) if choices.flip[position] else crop).numpy()


def _finished_on_cpu(crops: Tensor, policy: augment.Policy, choices: augment.Choices) -> Tensor:
    """uint8 crops -> views, a few at a time, which then stay in the processor's cache through all the steps."""
    size = max(16, 2**18 // policy.size**2)
    parts = [slice(start, start + size) for start in range(0, len(crops), size)]
    with one_thread():
        return torch.cat([augment.finish_view_(as_floats(crops[rows]), policy, choices[rows]) for rows in parts])
