"""Pull an image's views together, and make the embeddings a standard normal distribution. Nothing else.

Balestriero and LeCun (2025), algorithm 2: https://arxiv.org/abs/2511.08544
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

import losses
from augment import to_device
from config import _SHARE, Config, Range, setting
from models import Method, build_encoder, forward_together
from recipes import _BYOL_VIEWS, _CIFAR, _IMAGENET, _PHOTOS, _QUICK, RECIPES
from utils import gather


class Settings(Config):
    also_reads = ("views",)

    sigreg_weight: float = setting(0.05, _SHARE, "the weight of SIGReg (lambda); invariance has the rest")
    directions: int = setting(1024, Range(int, 1, 2**14), "the random directions that SIGReg tests in a step")


class LeJEPA(Method, name="lejepa", settings=Settings):
    def __init__(self, encoder: nn.Module, sigreg_weight: float = 0.05, n_directions: int = 1024) -> None:
        super().__init__()
        self.encoder = encoder
        self.sigreg_weight = sigreg_weight
        self.n_directions = n_directions

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone), config.sigreg_weight, config.directions)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = torch.stack([gather(each) for each in forward_together(self.encoder, views)])  # (V, N, D)
        directions = self.step_rng.standard_normal((z.shape[2], self.n_directions))  # (D, M), new at each step
        directions_here = to_device(directions, z.device).to(torch.promote_types(z.dtype, torch.float32))
        return losses.lejepa(z, directions_here, sigreg_weight=self.sigreg_weight, n_global=self.n_global, log=self.log)


# fmt: off
_VIEWS = dict(_BYOL_VIEWS, min_crop=0.3, local_crop=(0.05, 0.3), blur_prob=(0.5, 0.5))
_VIEWS |= dict(solarize_prob=(0.2, 0.2), local_solarize_prob=0.2)
_HEAD = dict(head_layers=3, hidden_dim=2048, embedding_dim=16, sigreg_weight=0.02, directions=256)

# Adapted: the views and the loss of rbalestr-lab/lejepa, with its minimal example's head at a width of 512.
RECIPES["imagenet", "lejepa"] = dict(
    _IMAGENET | _VIEWS | _HEAD, batch_size=512, epochs=100, optimizer="adamw", lr=5e-4, weight_decay=5e-4,
    embedding_dim=512, sigreg_weight=0.05, directions=1024, local_views=6, local_size=98)
# Adapted: the minimal example of rbalestr-lab/lejepa.
RECIPES["cifar", "lejepa"] = dict(
    _CIFAR | _HEAD, batch_size=256, epochs=800, views=4, optimizer="adamw", lr=2e-3, weight_decay=0.05)
# Adapted: the paper's views, with an optimiser that suits a small batch.
RECIPES["photos", "lejepa"] = dict(_PHOTOS | _VIEWS | _HEAD, local_views=4)
# Ours, chosen on held-out training data.
RECIPES["quick", "lejepa"] = dict(_QUICK, embedding_dim=64, embedding_norm=True, sigreg_weight=0.035, directions=256)
