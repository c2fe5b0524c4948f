"""The features of a frozen backbone are cached, so that it sees each image once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

import utils
from linear_eval import Embedded, check_finite, embed, in_shards
from twoview import console
from twoview.data import inputs
from twoview.data.items import Items
from twoview.data.records import hash_of
from twoview.full_config import PREPROCESSING, FullConfig
from utils import UserError

Features = tuple[Tensor, np.ndarray]  # (n, width) for the readable items, and which rows those are


@torch.no_grad()
def embed_frozen(backbone: Any, items: Items, config: FullConfig, workers: int, precision: str = "fp32") -> Features:
    """`embed` for a network that has stopped changing. An image is known by its content, so nothing is ever stale."""
    sees_its_batch = any(isinstance(m, _BatchNorm) and not m.track_running_stats for m in backbone.modules())
    if sees_its_batch or not inputs.are_images(config):
        return embed(backbone, items, config, workers, precision)
    device, was_training = utils.device_of(backbone), backbone.training
    size, vectors = frozen_batch_size(config, device), torch.zeros(len(items), backbone.width).numpy()

    def compute(wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """In batches of one size, an image's features round alike whatever the cache held."""
        some = items if len(wanted) == len(items) else items[wanted]
        with utils.progress(total=len(some), desc="features") as bar:
            for (images,), rows in some.plain_batches(config, device, workers, size):
                if len(rows) < size:
                    padding = images.new_zeros(size - len(rows), *images.shape[1:])
                    images = torch.cat([images, padding]).contiguous(memory_format=torch.channels_last)
                yield wanted[rows], _answer(backbone, [images], precision)[: len(rows)].cpu().numpy()
                bar.update(rows[-1] + 1 - bar.n)

    items.cache.announce()
    key = _key_of(backbone, items, config, precision) if items.cache.is_on else None
    is_read = items.cache.cached_rows(key, items.records["content"], vectors, compute, items.are_unchanged)
    backbone.train(was_training)
    return torch.from_numpy(vectors if is_read.all() else vectors[is_read]).to(device), np.flatnonzero(is_read)


def frozen_batch_size(config: FullConfig, device: torch.device) -> int:
    """On a CPU, few enough images that their activations stay in its cache."""
    most, pixels = (32, 2**19) if device.type == "cpu" else (256, 2**22)
    return max(1, min(most, pixels // config.eval_size**2))


def _answer(backbone: Any, batch: list[Tensor], precision: str) -> Tensor:
    with utils.autocast(batch[0].device, precision):
        return backbone.eval()(*batch).to(torch.get_default_dtype())


def _key_of(backbone: Any, items: Items, config: FullConfig, precision: str) -> object:
    """Its weights and its preprocessing. Its answer to a test pattern tells of the code and the hardware."""
    noise = np.random.default_rng(0).integers(256, size=(1, 3, config.eval_size, config.eval_size), dtype=np.uint8)
    pattern = inputs.Images(config).finish_plain([torch.from_numpy(noise).to(next(backbone.parameters()).device)])
    tensors = [_answer(backbone, pattern, precision), *backbone.state_dict().values()]
    hashes = [hash_of(x.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()) for x in tensors]
    return "features", hashes, precision, [getattr(config, name) for name in PREPROCESSING], items.options


def embed_checked(backbone: Any, items: Items, config: FullConfig, workers: int, precision: str = "fp32") -> Embedded:
    readable, vectors = in_shards(embed_frozen, backbone, items, config, workers, precision)
    if len(readable) == 0:
        raise UserError(f"none of {len(items):,} files in {items.title} can be read: see the warnings above")
    if len(readable) < len(items):
        console.warn(f"{len(items) - len(readable):,} of {len(items):,} files cannot be read, and are left out")
    return Embedded(readable, check_finite(vectors))
