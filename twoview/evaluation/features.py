"""A frozen backbone's features for a split."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

import utils
from config import Config
from twoview import console, distributed, hardware
from twoview.data.dataset import Split
from twoview.data.plain import plain_batches
from twoview.evaluation import feature_cache
from utils import UserError


@torch.no_grad()
def embed(
    backbone: Any, split: Split, config: Config, workers: int, precision: str = "fp32"
) -> tuple[Tensor, np.ndarray]:
    """The features of the readable items, and which items those are. The backbone is left exactly as it was."""
    device = next(backbone.parameters()).device
    sums, counts = torch.zeros(len(split), backbone.width, device=device), np.zeros(len(split))
    was_training = backbone.training
    backbone.eval()
    with console.progress(total=len(split), desc="features", unit=" items") as bar:
        for inputs, items in plain_batches(split, config, device, workers):
            with hardware.autocast(device, precision):
                features = backbone(*inputs)
            sums.index_add_(0, torch.from_numpy(items).to(device), features.to(sums))  # a long recording has many rows
            np.add.at(counts, items, 1)
            bar.update(items[-1] + 1 - bar.n)
    backbone.train(was_training)
    kept = np.flatnonzero(counts)
    return (sums if len(kept) == len(sums) else sums[kept]).div_(torch.from_numpy(counts[kept, None]).to(sums)), kept


def embed_frozen(
    backbone: Any, split: Split, config: Config, workers: int, precision: str = "fp32"
) -> tuple[Tensor, np.ndarray]:
    """`embed` for a network that has stopped changing, whose features of images the cache keeps."""
    sees_its_batch = any(isinstance(m, _BatchNorm) and not m.track_running_stats for m in backbone.modules())
    if config.audio or config.own_input or sees_its_batch:
        return embed(backbone, split, config, workers, precision)
    was_training = backbone.training
    try:
        return feature_cache.embed_images(backbone.eval(), split, config, workers, precision)
    finally:
        backbone.train(was_training)


def in_shards(embed: Callable[[Split], tuple[Tensor, np.ndarray]], split: Split) -> tuple[Tensor, np.ndarray]:
    """The processes share the work, and each gets all of the result, on the CPU."""
    rows = utils.my_rows(len(split))
    vectors, kept = embed(split[rows])
    shards, readable = zip(*distributed.gather_objects((vectors.cpu(), kept + rows.start)), strict=True)
    return torch.cat(shards), np.concatenate(readable)


@dataclass(frozen=True)
class Embedded:
    """The readable items of a split, and their features."""

    split: Split
    vectors: Tensor  # (N, width)

    def __getitem__(self, rows: np.ndarray) -> "Embedded":
        return Embedded(self.split[rows], self.vectors[rows])


def check_finite(vectors: Tensor, precision: str = "fp32") -> None:
    if vectors.norm(dim=1).isfinite().all():
        return
    if precision == "fp16":
        raise UserError("the features are not finite in fp16, whose range is small: use --precision bf16 or fp32")
    raise UserError("the features are not finite, so training has diverged: train or fine-tune at a lower --lr")


def embed_checked(backbone: Any, split: Split, config: Config, workers: int, precision: str = "fp32") -> Embedded:
    vectors, readable = embed_frozen(backbone, split, config, workers, precision)
    if len(readable) == 0:
        raise UserError(f"no file of a split in {split.root} can be read: see the warnings above")
    check_finite(vectors, precision)
    if len(readable) == len(split):
        return Embedded(split, vectors)
    console.warn(f"{len(split) - len(readable):,} of a split's {len(split):,} files cannot be read, and are left out")
    return Embedded(split[readable], vectors)
