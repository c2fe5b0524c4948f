"""Splits to batches.

A training batch is a function of (seed, step, position in the global batch). No process, worker or earlier
step has a say in it, which is why a run survives any change to those.
"""

import math
import os
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from threading import current_thread, main_thread
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torchvision.transforms.functional as TF
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

import augment
import media
import utils
from cli import UserError
from config import Config
from sources import Split, report_unreadable

Batch = tuple[list[Tensor], np.ndarray]  # the tensors, and which item of the split each row came from
_ORDER, _VIEWS = 0, 1  # the random streams
_MAX_UNREADABLE = 0.1  # the share of the files past which training stops, unless they are only three
_PREFETCH_BYTES = 2**29  # the most that one process's workers read ahead
_WINDOWS_AT_ONCE = 32  # a longer recording is read in blocks


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, n: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, _ORDER]).permutation(n)


@dataclass(frozen=True)
class TrainingBatches:
    """Rows `rows` of each global batch. A batch is a list of image views, or for audio [waveforms, lengths]."""

    split: Split
    config: Config
    rows: slice = field(default_factory=lambda: slice(None))
    n_views: int | None = None  # by default, as many as the method takes
    view_policies: Sequence[augment.Policy] | None = None  # by default, those of the settings

    def __call__(self, steps: range, device: torch.device, workers: int) -> Generator[Batch, None, None]:
        if self.split.images is not None:
            for step in steps:
                items = self.items(step)
                images = self.split.images[augment.to_device(items, self.split.images.device)].to(device)
                views = zip(self.policies(), self.choices(step), strict=True)
                yield [augment.make_view(images, policy, choices) for policy, choices in views], items
            return
        skipped: set[str] = set()
        for batch, items in self._streamed(steps, device, workers, skipped):
            if not batch or len(skipped) > max(3, _MAX_UNREADABLE * len(self.split)):
                raise UserError(
                    f"{len(skipped):,} of the {len(self.split):,} training files in {self.split.root} cannot be read, "
                    f"which is over {_MAX_UNREADABLE:.0%}: restore the files named above, or start anew without them"
                )
            yield batch, items

    def _streamed(self, steps: range, device: torch.device, workers: int, skipped: set[str]) -> Iterator[Batch]:
        """Each worker reads two jobs ahead. So that those fit in the budget, a large batch is several jobs."""
        c, n_rows = self.config, len(range(self.config.batch_size)[self.rows])
        finish = device.type == "cpu" and not c.audio  # whether the workers do the colours too, or only the crops
        row_values = c.window if c.audio else sum(3 * policy.size**2 for policy in self.policies())
        row_bytes = row_values * (4 if finish or c.audio else 1)
        job_rows = max(1, _PREFETCH_BYTES // (2 * max(1, workers) * row_bytes))
        n_parts = math.ceil(n_rows / job_rows)
        read, jobs = partial(self._read_job, steps, n_parts, finish), range(len(steps) * n_parts)
        with closing(_stream(read, jobs, device, workers, skipped)) as results:
            for step in steps:
                tensors, items = zip(*islice(results, n_parts), strict=True)
                columns = zip(*tensors, strict=False)  # none, if a part could read nothing
                batch = [torch.cat(parts) if n_parts > 1 else parts[0] for parts in columns]
                if not (finish or c.audio):
                    batch = list(map(augment.finish_view_, map(_floats, batch), self.policies(), self.choices(step)))
                yield batch, np.concatenate(items)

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
        return list(self.view_policies or self.config.view_policies(self.n_views))

    def items(self, step: int) -> np.ndarray:
        size = self.config.batch_size
        epoch, batch = divmod(step, len(self.split) // size)  # an epoch's last, short batch is left out
        return _epoch_order(self.config.seed, epoch, len(self.split))[batch * size : (batch + 1) * size][self.rows]

    def choices(self, step: int) -> list[augment.Choices]:
        rng = np.random.default_rng([self.config.seed, step, _VIEWS])
        return [augment.draw(policy, rng, self.config.batch_size, self.rows) for policy in self.policies()]

    def read(self, step: int) -> tuple[list[Tensor], list[int], list[str]]:
        """A worker's part: decode and crop. A broken file gives way to another, so that every batch stays full."""
        policies, choices = self.policies(), self.choices(step)
        samples, items, problems = [], [], []
        for position, item in enumerate(self.items(step).tolist()):
            for candidate in self._with_stand_ins(item, step):
                try:
                    samples.append(self._sample(candidate, policies, choices, position))
                    items.append(candidate)
                    break
                except media.UnreadableError as error:
                    problems.append(str(error))
            else:
                return [], [], problems
        return _stack(samples), items, problems

    def _with_stand_ins(self, item: int, step: int) -> Iterator[int]:
        yield item
        rng = np.random.default_rng([self.config.seed, step, _VIEWS, item + 1])
        yield from rng.choice(len(self.split), min(len(self.split), 1000), replace=False).tolist()

    def _sample(
        self, item: int, policies: list[augment.Policy], choices: list[augment.Choices], position: int
    ) -> Sequence[Any]:
        c = self.config
        if c.audio:
            start = choices[0].crop[position, 0]  # a window is a crop in one dimension: one uniform number places it
            return _padded(media.read_audio(self.split.path(item), c.sample_rate, c.window, start), c.window)
        enough_for_any_crop = max(policy.size / math.sqrt(0.75 * policy.min_crop) for policy in policies)
        pixels = self.split.read_pixels(item, enough_for_any_crop)
        return [_crop(pixels, policy, view, position) for policy, view in zip(policies, choices, strict=True)]


def _crop(pixels: np.ndarray, policy: augment.Policy, choices: augment.Choices, position: int) -> np.ndarray:
    """The crop and the flip of one view of one (H, W, 3) uint8 image, as (3, size, size)."""
    uniform = choices.crop[position, None]
    image_height, image_width, _ = pixels.shape
    boxes = augment.crop_boxes(
        uniform, image_height, image_width, policy.min_crop, policy.max_crop, policy.central_fallback
    )
    top, left, height, width = boxes[0].tolist()
    # On channels-last bytes, torch's antialiased resize is several times as fast as Pillow's.
    crop = torch.from_numpy(pixels[None, top : top + height, left : left + width].copy()).permute(0, 3, 1, 2)
    crop = F.interpolate(crop, policy.size, mode=policy.interpolation, antialias=True)[0].contiguous()
    return (crop.flip(2) if choices.flip[position] else crop).numpy()


def _finished_on_cpu(crops: Tensor, policy: augment.Policy, choices: augment.Choices) -> Tensor:
    """uint8 crops -> views, a few at a time, which then stay in the processor's cache through all the steps."""
    size, threads = max(16, 2**18 // policy.size**2), torch.get_num_threads()
    parts = [slice(start, start + size) for start in range(0, len(crops), size)]
    torch.set_num_threads(1)  # as in a worker, so that it rounds alike with --workers 0
    try:
        return torch.cat([augment.finish_view_(_floats(crops[rows]), policy, choices[rows]) for rows in parts])
    finally:
        torch.set_num_threads(threads)


def plain_batches(split: Split, config: Config, device: torch.device, workers: int) -> Iterator[Batch]:
    """Every readable item, in order and without randomness: the tensors are the backbone's arguments.

    An image is resized and cut to its central square. A long recording becomes several rows.
    """
    if config.audio:
        yield from _plain_sounds(split, config, device, workers)
        return
    size = max(1, min(256, 2**21 // config.eval_size**2))
    chunks = [range(start, min(start + size, len(split))) for start in range(0, len(split), size)]
    if split.images is not None:
        for chunk in chunks:
            images = _central_square(split.images[chunk.start : chunk.stop].to(device), config)
            yield [_normalized(images, config)], np.array(chunk)
        return
    for batch, items in _stream(partial(_read_plain_images, split, config), chunks, device, workers):
        if batch:
            yield [_normalized(batch[0], config)], items


def read_plain_image(path: str, config: Config, reading: media.Reading) -> Image.Image:
    """A picture with enough pixels for evaluation."""
    return media.read_image(path, _enough_to_evaluate(config), reading)


def _enough_to_evaluate(c: Config) -> int:
    return 4 * c.eval_resize


def plain_images(images: Iterable[Image.Image], config: Config, device: torch.device) -> Tensor:
    """RGB pictures of any sizes -> the backbone's input, as `plain_batches` makes it from files."""
    (pixels,) = _stack([[_pixels(_central_square(image, config))] for image in images])
    return _normalized(pixels.to(device), config)


def _read_plain_images(split: Split, c: Config, chunk: range) -> tuple[list[Tensor], list[int], list[str]]:
    samples, items, problems = [], [], []
    for item in chunk:
        try:
            image = Image.fromarray(split.read_pixels(item, _enough_to_evaluate(c)))
            samples.append([_pixels(_central_square(image, c))])
            items.append(item)
        except media.UnreadableError as error:
            problems.append(str(error))
    return _stack(samples), items, problems


def _central_square(images: Any, c: Config) -> Any:
    """Of a picture or a batch. With `eval_whole` the square is the whole picture, squeezed."""
    interpolation = TF.InterpolationMode(c.interpolation)
    if c.eval_whole:
        return TF.resize(images, [c.eval_size, c.eval_size], interpolation, antialias=True)
    _, *sides = TF.get_dimensions(images)
    if max(sides) > 16 * min(sides):  # resizing all of a thin strip could take gigabytes
        images = TF.center_crop(images, [min(side, 8 * min(sides) + side % 2) for side in sides])
    return TF.center_crop(TF.resize(images, [c.eval_resize], interpolation, antialias=True), [c.eval_size])


_Block = tuple[int, int | None, float]  # an item, and the `window` and `position` of `media.read_audio`


def _plain_sounds(split: Split, c: Config, device: torch.device, workers: int) -> Iterator[Batch]:
    blocks: list[_Block] = []
    for item in range(len(split)):
        try:
            length = media.audio_length(split.path(item), c.sample_rate)
        except media.UnreadableError as error:
            report_unreadable(str(error))
            continue
        count = math.ceil(length / (_WINDOWS_AT_ONCE * c.window))
        if count <= 1:
            blocks.append((item, None, 0.0))
        else:
            blocks += [(item, length // count, start) for start in np.linspace(0, 1 - 1e-12, count).tolist()]
    jobs = [blocks[start : start + 16] for start in range(0, len(blocks), 16)]
    for batch, items in _stream(partial(_read_plain_sounds, split, c), jobs, device, workers):
        for start in range(0, len(items), _WINDOWS_AT_ONCE):
            rows = slice(start, start + _WINDOWS_AT_ONCE)
            yield [x[rows] for x in batch], items[rows]


def _read_plain_sounds(split: Split, c: Config, blocks: list[_Block]) -> tuple[list[Tensor], list[int], list[str]]:
    samples, items, problems = [], [], []
    for item, length, position in blocks:
        try:
            sound = media.read_audio(split.path(item), c.sample_rate, length, position)
        except media.UnreadableError as error:
            problems.append(str(error))
            continue
        for piece in np.array_split(sound, math.ceil(len(sound) / c.window)):
            samples.append(_padded(piece, c.window))
            items.append(item)
    return _stack(samples), items, problems


def _pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image).transpose(2, 0, 1)


def _floats(images: Tensor) -> Tensor:
    return images.to(torch.get_default_dtype(), memory_format=torch.contiguous_format).div_(255)


def _normalized(images: Tensor, c: Config) -> Tensor:
    return augment.normalize_(_floats(images), c.mean, c.std)


def _widened(x: Tensor) -> Tensor:
    """Sound is read as float32, and follows torch's default type as the networks do."""
    return x.to(torch.get_default_dtype()) if x.is_floating_point() else x


def _padded(sound: np.ndarray, window: int) -> tuple[np.ndarray, int]:
    return np.pad(sound, (0, window - len(sound))), len(sound)


def _stack(samples: Sequence[Sequence[Any]]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(column)) for column in zip(*samples, strict=True)]


def _stream(
    read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int, skipped: set[str] | None = None
) -> Generator[Batch, None, None]:
    """`read` each job in worker processes, in order. Moves the tensors to the device, and names broken files."""
    loader = DataLoader(
        jobs,
        batch_size=None,
        collate_fn=read,
        num_workers=min(workers, len(jobs) - 1) if jobs else 0,
        pin_memory=device.type == "cuda",
        worker_init_fn=partial(_start_worker, device),
    )
    results: Any = iter(loader)
    _remove_worker_alarm()
    try:
        for tensors, items, problems in results:
            for problem in problems:
                report_unreadable(problem)
                if skipped is not None:
                    skipped.add(problem)
            yield [_widened(x.to(device, non_blocking=True)) for x in tensors], np.array(items)
    except (ConnectionError, EOFError, FileNotFoundError) as error:  # it died while it handed a batch over
        raise RuntimeError(f"DataLoader worker exited unexpectedly: {error}") from error
    finally:
        if loader.num_workers:  # they ignore SIGTERM, so after an error Python would wait for them for ever
            results._shutdown_workers()


def _remove_worker_alarm() -> None:
    """DataLoader's signal handler would raise in the middle of a step, when nothing can be saved.

    Without it, a dead worker is noticed within seconds of waiting for its batch.
    """
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if getattr(handler, "__module__", "").startswith("torch.") and current_thread() is main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def _start_worker(device: torch.device, worker: int) -> None:
    if device.type == "cpu" and hasattr(os, "nice"):
        os.nice(10)  # a training thread that loses its core to a worker keeps all the others waiting
    # A signal to the whole job must leave the workers alive until the training process has saved and ends them.
    for number in utils.stop_signals():
        signal.signal(number, signal.SIG_IGN)
