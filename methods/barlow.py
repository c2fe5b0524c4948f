"""Make each dimension correlate with itself across the two views, and with no other dimension.

Zbontar et al. (2021), algorithm 1: https://arxiv.org/abs/2103.03230
"""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

import losses
from config import _NOT_NEGATIVE, Config, setting
from models import Method, average, build_encoder, forward_views, pairs
from recipes import _BYOL_VIEWS, _CIFAR, _GOOGLE_RESNET, _IMAGENET, _PHOTOS, _PLAIN_SGD, _QUICK, RECIPES
from utils import gather


class Settings(Config):
    also_reads = ("views",)

    redundancy_weight: float = setting(0.0051, _NOT_NEGATIVE, "weighs the off-diagonal correlations (lambda)")


class BarlowTwins(Method, name="barlow", settings=Settings):
    def __init__(self, encoder: nn.Module, redundancy_weight: float = 0.0051) -> None:
        super().__init__()
        self.encoder = encoder
        self.redundancy_weight = redundancy_weight

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone), config.redundancy_weight)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = [gather(each) for each in forward_views(self.encoder, views)]  # (N, D): correlations of the global batch
        return average(
            losses.barlow_twins(z[i], z[j], redundancy_weight=self.redundancy_weight, log=self.log)
            for i, j in pairs(len(views), self.n_global)
        )


# fmt: off
_HEAD = dict(hidden_dim=2048, embedding_dim=2048, embedding_bias=False)

# facebookresearch/barlowtwins: lr = 0.2 batch / 256, and 0.0048 batch / 256 for norm layers and biases.
# Its all-reduce bypasses autograd, so on its 16 GPUs every gradient is a sixteenth of the whole batch's.
RECIPES["imagenet", "barlow"] = dict(
    _IMAGENET | _BYOL_VIEWS | _GOOGLE_RESNET, head_layers=3, hidden_dim=8192, embedding_dim=8192, embedding_bias=False,
    batch_size=2048, epochs=1000, optimizer="lars", lr=1.6, bias_lr_scale=0.024, loss_weight=1 / 16)
# lightly's CIFAR-10 benchmark.
RECIPES["cifar", "barlow"] = dict(
    _CIFAR | _PLAIN_SGD | _HEAD, batch_size=128, epochs=200, lr=0.06, redundancy_weight=0.005)
# Adapted: the paper's views, with an optimiser that suits a small batch.
RECIPES["photos", "barlow"] = dict(_PHOTOS | _BYOL_VIEWS | _HEAD, min_crop=0.2)
# Ours, chosen on held-out training data.
RECIPES["quick", "barlow"] = dict(_QUICK, embedding_dim=256, embedding_bias=False, redundancy_weight=0.02)
