"""A frozen network's features, through the cache, so that it sees each plain image once.

A network is known by its weights, its preprocessing and what it makes of a test pattern, and an image by all of its
bytes. So nothing is ever stale, and a copy of either in another place finds the same features. Each network has a
folder in the cache, with an entry for every few seconds of work.
"""

import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from config import Config
from twoview import console, hardware
from twoview.data.dataset import Split
from twoview.data.plain import plain_batches, plain_images
from twoview.data.unreadable import UnreadableError
from twoview.weights.saved import PREPROCESSING

_KEEP_EVERY = 10  # seconds, which is the most work that a kill loses
_NO_KEY = bytes(16)


@torch.no_grad()
def embed_images(
    backbone: Any, split: Split, config: Config, workers: int, precision: str
) -> tuple[Tensor, np.ndarray]:
    """The features of the readable images, and which those are. The backbone must be in evaluation mode."""
    vectors = torch.zeros(len(split), backbone.width).numpy()  # NumPy is much the quicker at one row at a time
    record = np.dtype([("key", "V16"), ("vector", vectors.dtype, backbone.width)])
    folder = _folder_of(backbone, split, config, precision) if len(split) else None
    keys = _keys(split) if folder else [_NO_KEY] * len(split)
    rows_of: dict[bytes | int, list[int]] = {}  # copies of an image share their work
    for row, key in enumerate(keys):
        rows_of.setdefault(row if key == _NO_KEY else key, []).append(row)

    is_known = np.zeros(len(split), dtype=bool)
    for entry in folder.glob("*.pixels") if folder else []:
        for key, vector in kept.array.view(record).tolist() if (kept := split.cache.load(entry)) else []:
            if rows := rows_of.pop(key, None):
                vectors[rows], is_known[rows] = vector, True

    wanted = list(rows_of.values())
    firsts = np.array([rows[0] for rows in wanted], dtype=int)
    for done, features in _in_stretches(backbone, split[firsts], config, workers, precision):
        for i, vector in zip(done, features.numpy(), strict=True):
            vectors[wanted[i]], is_known[wanted[i]] = vector, True
        if folder:
            records = np.zeros(len(done), record)
            records["key"], records["vector"] = [keys[row] for row in firsts[done]], features.numpy()
            is_unchanged = records["key"] == np.array(_keys(split[firsts[done]]), "V16")  # while it was being read
            records = records[is_unchanged & (records["key"] != np.void(_NO_KEY))]
            split.cache.keep(folder / f"{_digest(records['key'].tobytes()).hex()}.pixels", records.view(np.uint8))
    device = next(backbone.parameters()).device
    return torch.from_numpy(vectors if is_known.all() else vectors[is_known]).to(device), np.flatnonzero(is_known)


def _in_stretches(
    backbone: Any, split: Split, config: Config, workers: int, precision: str
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """(rows, features), every few seconds."""
    device, since = next(backbone.parameters()).device, time.monotonic()
    size, rows, features = batch_size(config, device), [], []
    with console.progress(total=len(split), desc="features", unit=" images") as bar:
        for (images,), items in plain_batches(split, config, device, workers, size):
            # Every batch is as large as every other, so an image's features round alike whatever the cache held.
            padded = images.new_zeros(size, *images.shape[1:]).contiguous(memory_format=torch.channels_last)
            padded[: len(images)] = images
            features.append(_answer(backbone, padded, precision)[: len(images)])
            rows.append(items)
            bar.update(items[-1] + 1 - bar.n)
            if time.monotonic() > since + _KEEP_EVERY:
                yield np.concatenate(rows), torch.cat(features)
                since, rows, features = time.monotonic(), [], []
    if rows:
        yield np.concatenate(rows), torch.cat(features)


def _answer(backbone: Any, images: Tensor, precision: str) -> Tensor:
    with hardware.autocast(images.device, precision):
        return backbone(images).to("cpu", images.dtype)


def batch_size(config: Config, device: torch.device) -> int:
    """On a CPU, few enough images that their activations stay in its cache."""
    most, pixels = (32, 2**19) if device.type == "cpu" else (256, 2**22)
    return max(1, min(most, pixels // config.eval_size**2))


def _digest(*parts: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(part)
    return digest.digest()


def _folder_of(backbone: Any, split: Split, config: Config, precision: str) -> Path | None:
    """None if the cache is off. The pattern's features tell of the code, the precision and the hardware."""
    if not split.cache.entry():
        return None
    split.cache.announce()
    pattern = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 70, 3), dtype=np.uint8))
    answer = _answer(backbone, plain_images([pattern], config, next(backbone.parameters()).device), precision)
    tensors = [answer, *backbone.state_dict().values()]
    weights = _digest(*(x.cpu().contiguous().flatten().view(torch.uint8).numpy() for x in tensors))
    entry = split.cache.entry("features", weights, [getattr(config, name) for name in PREPROCESSING], split.options)
    return entry and entry.with_suffix("")


def _keys(split: Split) -> list[bytes]:
    """A held image is resized by torch and a file's by Pillow, which rounds otherwise. So their keys differ too."""
    if split.images is not None:
        return [_digest(f"held {image.shape}".encode(), image.tobytes()) for image in split.images.cpu().numpy()]

    def key(row: int) -> bytes:
        with suppress(OSError, UnreadableError):  # it is named when it is decoded
            if split.source:
                return _digest(repr((image := split.read_image(row)).size).encode(), image.tobytes())
            with open(split.path(row), "rb") as file:
                return hashlib.file_digest(file, lambda: hashlib.blake2b(digest_size=16)).digest()
        return _NO_KEY

    rows = range(len(split))
    if split.source:  # the user's Dataset may be tied to its thread
        return list(map(key, rows))
    with ThreadPoolExecutor(8) as threads:
        return [each for start in rows[::4096] for each in threads.map(key, rows[start : start + 4096])]
