"""Pull the two views together, keep each dimension's variance up, and decorrelate the dimensions.

Bardes et al. (2022), section 4: https://arxiv.org/abs/2105.04906
"""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

import losses
from config import _NOT_NEGATIVE, Config, setting
from models import Method, average, build_encoder, forward_views, pairs
from recipes import _BYOL_VIEWS, _CIFAR, _GOOGLE_RESNET, _IMAGENET, _PHOTOS, _QUICK, RECIPES
from utils import gather


class Settings(Config):
    also_reads = ("views",)

    invariance_weight: float = setting(25.0, _NOT_NEGATIVE, "weighs the distance between the views (lambda)")
    variance_weight: float = setting(25.0, _NOT_NEGATIVE, "weighs the hinge on each dimension's std (mu)")
    covariance_weight: float = setting(1.0, _NOT_NEGATIVE, "weighs the off-diagonal covariances (nu)")


class VICReg(Method, name="vicreg", settings=Settings):
    def __init__(self, encoder: nn.Module, **weights: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.weights = weights  # of the loss's three terms

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        return cls(
            build_encoder(config, backbone),
            invariance_weight=config.invariance_weight,
            variance_weight=config.variance_weight,
            covariance_weight=config.covariance_weight,
        )

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = [gather(each) for each in forward_views(self.encoder, views)]  # (N, D): variances of the global batch
        return average(
            losses.vicreg(z[i], z[j], **self.weights, log=self.log) for i, j in pairs(len(views), self.n_global)
        )


# fmt: off
_HEAD = dict(hidden_dim=2048, embedding_dim=2048, embedding_bias=False)

# facebookresearch/vicreg: lr = 0.2 batch / 256.
RECIPES["imagenet", "vicreg"] = dict(
    _IMAGENET | _BYOL_VIEWS | _GOOGLE_RESNET, head_layers=3, hidden_dim=8192, embedding_dim=8192, embedding_bias=False,
    batch_size=2048, epochs=1000, optimizer="lars", lr=1.6)
# Adapted: solo-learn's head, crops and length, with the paper's optimiser.
RECIPES["cifar", "vicreg"] = dict(_CIFAR | _HEAD, batch_size=256, epochs=1000, lr=0.3, head_layers=3, min_crop=0.2)
# Adapted: the paper's views, with an optimiser that suits a small batch.
RECIPES["photos", "vicreg"] = dict(_PHOTOS | _BYOL_VIEWS | _HEAD, min_crop=0.2)
# Ours, chosen on held-out training data.
RECIPES["quick", "vicreg"] = dict(
    _QUICK, embedding_dim=256, embedding_bias=False, invariance_weight=8.0, variance_weight=25.0, covariance_weight=2.0)
