"""From a view, predict the features that a frozen teacher gave the whole image.

Navaneet et al. (2021), SimReg: https://arxiv.org/abs/2201.05131
The teacher is no part of the model. It sees each image once, before training, and `set_targets` keeps its answers.
"""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

import losses
from config import Config
from models import Method, average, build_encoder, forward_together
from recipes import _CIFAR, _PHOTOS, _QUICK, RECIPES


class Settings(Config):
    usual_views = 1
    needs_the_package = True  # which has --teacher, and opens it


class Distill(Method, name="distill", settings=Settings):
    targets: Tensor  # (M, D), for the M training images
    center: Tensor  # (D,) what they all share. It is taken away, or a constant answer would have a high cosine.

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder  # the student, with a head that maps its features to the teacher's size

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone))

    def set_targets(self, features: Tensor) -> None:
        self.register_buffer("targets", features, persistent=False)
        self.register_buffer("center", features.mean(dim=0), persistent=False)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        t = self.targets[self.items] - self.center  # (n, D)
        predicted = forward_together(self.encoder, views)  # (n, D) for each view, of which there is usually one
        return average(losses.byol(s, t) for s in predicted)  # 2 - 2 cos(s, t), as in BYOL


# fmt: off
# Ours. One mild view, and a linear head, whose width the run takes from the teacher.
_DISTILL = dict(head_layers=1, min_crop=0.5, jitter_prob=0.0, gray_prob=0.0)

RECIPES["quick", "distill"] = dict(_QUICK | _DISTILL, batch_size=64, lr=1e-2)
RECIPES["fast", "distill"] = dict(
    _QUICK | _DISTILL, arch="fast", image_size=64, eval_resize=64, eval_size=64, batch_size=64, lr=1e-2)
RECIPES["cifar", "distill"] = dict(
    _CIFAR | _DISTILL, batch_size=128, epochs=100, optimizer="adamw", lr=1e-3, lr_exponent=0.5, weight_decay=0.05)
RECIPES["photos", "distill"] = dict(_PHOTOS | _DISTILL)
