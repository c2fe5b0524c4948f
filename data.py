"""Splits to batches.

A training batch is a function of (seed, step, position in the global batch). No process, worker or earlier
step has a say in it, which is why a run survives any change to those.
"""

import math
import signal
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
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
from cli import UserError
from config import Config
from sources import Split, report_unreadable

Batch = tuple[list[Tensor], np.ndarray]  # the tensors, and which item of the split each row came from
_ORDER, _VIEWS = 0, 1  # the random streams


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
        policies = self.policies()
        if self.split.images is not None:
            for step in steps:
                items = self.items(step)
                images = self.split.images[augment.to_device(items, self.split.images.device)].to(device)
                views = zip(policies, self.choices(step), strict=True)
                yield [augment.make_view(images, policy, choices) for policy, choices in views], items
            return
        for step, (batch, items) in zip(steps, _stream(self.read, steps, device, workers), strict=True):
            if not batch:
                raise UserError(f"the files in {self.split.root} cannot be read: see the warnings above")
            if not self.config.audio:
                batch = list(map(augment.finish_view_, map(_floats, batch), policies, self.choices(step)))
            yield batch, items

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
        choices, samples, items, problems = self.choices(step), [], [], []
        for position, item in enumerate(self.items(step).tolist()):
            for candidate in self._with_stand_ins(item, step):
                try:
                    samples.append(self._sample(self.split.path(candidate), choices, position))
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

    def _sample(self, path: str, choices: list[augment.Choices], position: int) -> Sequence[Any]:
        c = self.config
        if c.audio:
            start = choices[0].crop[position, 0]  # a window is a crop in one dimension: one uniform number places it
            return _padded(media.read_audio(path, c.sample_rate, c.window, start), c.window)
        policies = self.policies()
        enough_for_any_crop = max(policy.size / math.sqrt(0.75 * policy.min_crop) for policy in policies)
        pixels = TF.pil_to_tensor(media.read_image(path, least_side=enough_for_any_crop))
        return [_crop(pixels, policy, view, position) for policy, view in zip(policies, choices, strict=True)]


def _crop(pixels: Tensor, policy: augment.Policy, choices: augment.Choices, position: int) -> np.ndarray:
    """The crop and the flip of one view of one (3, H, W) uint8 image."""
    uniform = choices.crop[position, None]
    boxes = augment.crop_boxes(uniform, pixels.shape[1], pixels.shape[2], policy.min_crop, policy.max_crop)
    top, left, height, width = boxes[0].tolist()
    # On channels-last bytes, torch's antialiased resize is several times as fast as Pillow's.
    crop = pixels[None, :, top : top + height, left : left + width].contiguous(memory_format=torch.channels_last)
    crop = F.interpolate(crop, policy.size, mode=policy.interpolation, antialias=True)[0].contiguous()
    return (crop.flip(2) if choices.flip[position] else crop).numpy()


def plain_batches(split: Split, config: Config, device: torch.device, workers: int) -> Iterator[Batch]:
    """Every readable item, in order and without randomness: the tensors are the backbone's arguments.

    An image is resized and cut to its central square. A long recording becomes several rows.
    """
    size = 32 if config.audio else max(8, min(256, 2**21 // config.eval_size**2))
    chunks = [range(start, min(start + size, len(split))) for start in range(0, len(split), size)]
    if split.images is not None:
        for chunk in chunks:
            images = _central_square(split.images[chunk.start : chunk.stop].to(device), config)
            yield [augment.normalize_(_floats(images))], np.array(chunk)
        return
    for batch, items in _stream(partial(_read_plain, split, config), chunks, device, workers):
        for start in range(0, len(items), size):
            inputs = [x[start : start + size] for x in batch]
            yield inputs if config.audio else [augment.normalize_(_floats(inputs[0]))], items[start : start + size]


def read_plain_image(path: str, config: Config) -> Image.Image:
    """A picture with enough pixels for evaluation."""
    return media.read_image(path, 4 * config.eval_resize)


def plain_images(images: Iterable[Image.Image], config: Config, device: torch.device) -> Tensor:
    """RGB pictures of any sizes -> the backbone's input, as `plain_batches` makes it from files."""
    (pixels,) = _stack([[_pixels(_central_square(image, config))] for image in images])
    return augment.normalize_(_floats(pixels.to(device)))


def _read_plain(split: Split, c: Config, chunk: range) -> tuple[list[Tensor], list[int], list[str]]:
    samples: list[Sequence[Any]] = []
    items: list[int] = []
    problems = []
    for item in chunk:
        try:
            if c.audio:
                sound = media.read_audio(split.path(item), c.sample_rate)
                pieces = np.array_split(sound, math.ceil(len(sound) / c.window))
                samples += [_padded(piece, c.window) for piece in pieces]
            else:
                samples.append([_pixels(_central_square(read_plain_image(split.path(item), c), c))])
            items += [item] * (len(samples) - len(items))
        except media.UnreadableError as error:
            problems.append(str(error))
    return _stack(samples), items, problems


def _central_square(images: Any, c: Config) -> Any:
    resized = TF.resize(images, [c.eval_resize], TF.InterpolationMode(c.interpolation), antialias=True)
    return TF.center_crop(resized, [c.eval_size])


def _pixels(image: Image.Image) -> np.ndarray:
    return np.asarray(image).transpose(2, 0, 1)


def _floats(images: Tensor) -> Tensor:
    return images.to(torch.get_default_dtype(), memory_format=torch.contiguous_format).div_(255)


def _widened(x: Tensor) -> Tensor:
    """Sound is read as float32, and follows torch's default type as the networks do."""
    return x.to(torch.get_default_dtype()) if x.is_floating_point() else x


def _padded(sound: np.ndarray, window: int) -> tuple[np.ndarray, int]:
    return np.pad(sound, (0, window - len(sound))), len(sound)


def _stack(samples: Sequence[Sequence[Any]]) -> list[Tensor]:
    return [torch.from_numpy(np.stack(column)) for column in zip(*samples, strict=True)]


def _stream(read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int) -> Iterator[Batch]:
    """`read` each job in worker processes, in order. Moves the tensors to the device and names broken files."""
    loader = DataLoader(
        jobs,
        batch_size=None,
        collate_fn=read,
        num_workers=min(workers, len(jobs) - 1) if jobs else 0,
        pin_memory=device.type == "cuda",
        worker_init_fn=_ignore_stop_signals,
    )
    results: Any = iter(loader)
    try:
        for tensors, items, problems in results:
            for problem in problems:
                report_unreadable(problem)
            yield [_widened(x.to(device, non_blocking=True)) for x in tensors], np.array(items)
    except (ConnectionError, EOFError, FileNotFoundError) as error:  # it died while it handed a batch over
        raise RuntimeError(f"DataLoader worker exited unexpectedly: {error}") from error
    finally:
        if loader.num_workers:  # they ignore SIGTERM, so after an error Python would wait for them for ever
            results._shutdown_workers()


def _ignore_stop_signals(worker: int) -> None:
    """A signal to the whole job must leave the workers alive until the training process has saved and ends them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
