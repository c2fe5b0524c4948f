"""Contact sheets: images beside their views, and test images beside their nearest neighbours."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.utils import save_image

from augment import Policy
from config import Config
from twoview.data.dataset import Split
from twoview.data.loader import TrainingBatches
from twoview.data.plain import plain_batches
from twoview.evaluation.features import Embedded
from twoview.evaluation.knn import nearest
from twoview.files import write_atomically

_CPU = torch.device("cpu")


def _plain(split: Split, items: np.ndarray, config: Config) -> Tensor:
    return torch.cat([inputs[0] for inputs, _ in plain_batches(split[items], config, _CPU, workers=0)])


def _save_sheet(path: Path, rows: list[Tensor], c: Config) -> None:
    """Each row is (N, 3, H, W), normalised. Small images are enlarged."""
    side = max(64, rows[0].shape[-1])
    tiles = torch.cat([F.interpolate(row, (side, side), mode="nearest-exact") for row in rows])
    buffer = io.BytesIO()
    pixels = tiles * torch.tensor(c.std)[:, None, None] + torch.tensor(c.mean)[:, None, None]
    save_image(pixels, buffer, nrow=len(rows[0]), pad_value=1, format="png")
    write_atomically(path, buffer.getbuffer())


def save_views(path: Path, split: Split, config: Config, policies: list[Policy] | None = None) -> None:
    """The first images of the run, each above its views."""
    ((views, items),) = TrainingBatches(split, config, slice(12), view_policies=policies)(range(1), _CPU, workers=0)
    _save_sheet(path, [_plain(split, items, config), *views], config)


def save_neighbours(path: Path, bank: Embedded, test: Embedded, c: Config) -> None:
    """Each row is a test image, and then its nearest training images."""
    c = replace(c, eval_size=min(c.eval_size, 128), eval_resize=min(c.eval_resize, 128))
    chosen = np.random.default_rng(0).permutation(len(test.split))[:10]
    _, neighbours = nearest(test.vectors[chosen], bank.vectors, k=8)
    pairs = zip(_plain(test.split, chosen, c), neighbours.cpu().numpy(), strict=True)
    _save_sheet(path, [torch.cat([image[None], _plain(bank.split, items, c)]) for image, items in pairs], c)
