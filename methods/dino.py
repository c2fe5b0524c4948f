"""Sort images into prototypes as a teacher, an EMA of this student, sorts their other views.

Caron et al. (2021), algorithm 1: https://arxiv.org/abs/2104.14294
"""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

import losses
from config import _NOT_NEGATIVE, _POSITIVE, _SHARE, _TWO_OR_MORE, Config, setting
from models import Method, build_encoder, ema_update, forward_together
from recipes import _BYOL_VIEWS, _CIFAR, _IMAGENET, _PHOTOS, _QUICK, RECIPES
from utils import all_reduce_mean, cosine_schedule


class Settings(Config):
    also_reads = ("views", "temperature", "momentum", "rising_momentum")

    prototypes: int = setting(65536, _TWO_OR_MORE, "the number of prototypes that images are sorted into (K)")
    teacher_temperature: float = setting(0.04, _POSITIVE, "sharpens the teacher; keep it below --temperature")
    first_teacher_temperature: float = setting(0.04, _POSITIVE, "where that starts, if it has a warm-up")
    teacher_warmup_epochs: float = setting(0.0, _NOT_NEGATIVE, "the length of that warm-up")
    center_momentum: float = setting(0.9, _SHARE, "the EMA of the centre of the teacher's scores")
    frozen_prototype_epochs: float = setting(1.0, _NOT_NEGATIVE, "the prototypes are not trained for this long")
    final_weight_decay: float | None = setting(None, _NOT_NEGATIVE, "--weight-decay goes to this by a cosine")

    def faults(self) -> dict[str, Any]:
        is_too_large = self.prototypes * self.embedding_dim > 2**31
        return super().faults() | {"--prototypes x --embedding-dim is past the limit of 2^31": is_too_large}


class DINO(Method, name="dino", settings=Settings):
    evaluated_backbone = "teacher.backbone"
    center: Tensor  # (K,) the running mean of the teacher's scores

    def __init__(self, encoder: nn.Module, config: Settings) -> None:
        super().__init__()
        self.encoder = encoder  # the student
        self.prototypes = nn.Linear(config.embedding_dim, config.prototypes, bias=False)  # its weight is (K, D)
        self.teacher = copy.deepcopy(encoder).requires_grad_(False)
        self.teacher_prototypes = copy.deepcopy(self.prototypes).requires_grad_(False)
        self.register_buffer("center", torch.zeros(config.prototypes))
        self.config = config

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone, nn.GELU), config)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = torch.stack(forward_together(self.encoder, views))  # (V, n, D)
        with torch.no_grad():
            z_teacher = torch.stack(forward_together(self.teacher, views[: self.n_global]))  # (G, n, D)
        return self.image_loss(z, z_teacher)

    def image_loss(self, z: Tensor, z_teacher: Tensor) -> Tensor:
        student_scores = losses.prototype_scores(z, self.prototypes.weight)  # (V, n, K)
        with torch.no_grad():
            scores = losses.prototype_scores(z_teacher, self.teacher_prototypes.weight)
            # Centring keeps one prototype from taking all images, and sharpening keeps them from being all alike.
            targets = ((scores - self.center) / self.teacher_temperature()).softmax(dim=2)
            self.batch_center = all_reduce_mean(scores.mean(dim=(0, 1)))
            usage = all_reduce_mean(targets.mean(dim=(0, 1)))
            self.log(teacher_entropy=losses.entropy(targets), usage_entropy=losses.entropy(usage))
        return losses.dino(student_scores, targets, self.config.temperature)

    def teacher_temperature(self) -> float:
        c = self.config
        warmed = min(1, self.epochs_done / c.teacher_warmup_epochs) if c.teacher_warmup_epochs else 1
        return (1 - warmed) * c.first_teacher_temperature + warmed * c.teacher_temperature

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"prototypes": self.prototypes.parameters()}  # apart, as they sit out the first steps

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        if group["decays"] and self.config.final_weight_decay is not None:
            group["weight_decay"] = cosine_schedule(self.config.weight_decay, self.config.final_weight_decay, progress)

    def before_step(self) -> None:
        if self.epochs_done < self.config.frozen_prototype_epochs:
            self.prototypes.weight.grad = None

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        c = self.config
        momentum = cosine_schedule(c.momentum, 1.0 if c.rising_momentum else c.momentum, progress)
        ema_update(self.teacher, self.encoder, momentum)
        ema_update(self.teacher_prototypes, self.prototypes, momentum)
        self.center.mul_(c.center_momentum).add_(self.batch_center, alpha=1 - c.center_momentum)

    def diagnose(self, terms: dict[str, float]) -> str | None:
        """The two collapses of section 5.3. An untrained teacher is near the first, so it gets the warm-up's time."""
        is_uniform = terms["teacher_entropy"] > 0.98 * math.log(len(self.center))
        if is_uniform and self.epochs_done >= self.config.warmup_epochs:
            return "the teacher finds all prototypes alike, which is a collapse: lower --teacher-temperature or --lr"
        if terms["usage_entropy"] < 0.5:
            return "the teacher gives all images one prototype, which is a collapse: lower --center-momentum or --lr"
        return None


# fmt: off
# The paper's head and schedules.
_DINO = dict(head_layers=3, hidden_dim=2048, embedding_dim=256, head_norm=False, head_init_std=0.02, temperature=0.1)
_DINO |= dict(prototypes=65536, teacher_temperature=0.04, frozen_prototype_epochs=1.0, clip_norm=3.0)

# facebookresearch/dino, ViT-S/16: lr = 0.0005 batch / 256. The teacher's warm-up is that of its longer runs.
RECIPES["imagenet", "dino"] = dict(
    _IMAGENET | _BYOL_VIEWS | _DINO, arch="vit-small", batch_size=512, epochs=100, optimizer="adamw", lr=1e-3,
    weight_decay=0.04, final_weight_decay=0.4, decay_tokens=True, momentum=0.996, first_teacher_temperature=0.04,
    teacher_temperature=0.07, teacher_warmup_epochs=30, min_crop=0.4, local_views=8, local_size=96,
    interpolation="bicubic")
# Adapted: solo-learn's head and two views, with the paper's optimiser.
RECIPES["cifar", "dino"] = dict(
    _CIFAR | _DINO, batch_size=256, epochs=1000, optimizer="adamw", lr=5e-4, weight_decay=0.04, final_weight_decay=0.4,
    prototypes=4096, momentum=0.9995)
# Adapted: the paper's views, with an optimiser that suits a small batch.
RECIPES["photos", "dino"] = dict(
    _PHOTOS | _BYOL_VIEWS | _DINO, min_crop=0.4, local_views=4, head_norm=True, prototypes=4096, momentum=0.99)
# Ours, chosen on held-out training data.
RECIPES["quick", "dino"] = dict(
    _QUICK | _DINO, batch_size=128, lr=1.4e-2, min_crop=0.3, head_layers=1, hidden_dim=512, head_norm=True,
    embedding_dim=64, prototypes=256, frozen_prototype_epochs=0.0, teacher_temperature=0.06, momentum=0.9,
    center_momentum=0.0)
