"""DINO, where the student also predicts the teacher's prototypes for patches that are hidden from it.

Zhou et al. (2022): https://arxiv.org/abs/2111.07832
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import losses
import utils
from augment import to_device
from config import _AREA, setting
from methods import dino
from models import forward_together
from recipes import RECIPES
from utils import UserError, all_reduce_mean, my_rows


class Settings(dino.Settings):
    masked_fraction: tuple[float, ...] = setting((0.1, 0.5), _AREA, "the least and the most that a masked view hides")

    def faults(self) -> dict[str, Any]:
        low, high = self.masked_fraction
        return super().faults() | {"--masked-fraction is empty: give the lower fraction first": low > high}


class IBOT(dino.DINO, name="ibot", settings=Settings):
    config: Settings
    patch_center: Tensor  # (K,) as `center`, for the patches

    def __init__(self, encoder: Any, config: Settings) -> None:
        if not any("mask_token" in name for name, _ in encoder.backbone.named_parameters()):
            raise UserError(f"ibot needs a ViT with a mask token, such as vit-quick: not {config.arch}")
        if config.patch == 1:
            raise UserError("ibot needs patches of 2 px or more: give their side as --patch-size")
        super().__init__(encoder, config)
        self.register_buffer("patch_center", torch.zeros(config.prototypes))

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        G = self.n_global
        x = torch.cat(list(views[:G]))  # (G n, 3, H, W); local views are never masked
        mask, places, is_masked = (to_device(each, x.device) for each in self.draw_masks(*views[0].shape))

        def embed(encoder: Any, mask: Tensor | None) -> tuple[Tensor, Tensor]:
            """One head embeds the patches at the M places, as (G n M, D), and the whole views, as (G, n, D)."""
            features, grid = encoder.backbone.tokens(x, mask)
            patches = grid.flatten(1, 2).take_along_dim(places[:, :, None], dim=1)
            return encoder.head(patches.flatten(0, 1)), encoder.head(features).unflatten(0, (G, -1))

        z_patches, z = embed(self.encoder, mask)
        z = torch.stack([*z, *forward_together(self.encoder, views[G:])])  # (V, n, D)
        with torch.no_grad():
            z_teacher_patches, z_teacher = embed(self.teacher, None)  # the teacher sees every patch
            scores = losses.prototype_scores(z_teacher_patches, self.teacher_prototypes.weight)
            targets = ((scores - self.patch_center) / self.teacher_temperature()).softmax(dim=1)
            self.batch_patch_center = all_reduce_mean(scores.mean(dim=0))
        student_scores = losses.prototype_scores(z_patches, self.prototypes.weight)
        patch_loss = losses.ibot(student_scores, targets, is_masked, self.config.temperature)
        self.log(patch_loss=patch_loss)
        return self.image_loss(z, z_teacher) + patch_loss

    def draw_masks(self, n: int, channels: int, height: int, width: int) -> tuple[np.ndarray, ...]:
        """Half of the views lose a block: the patches nearest to a random point.

        Returns the masks (G n, h, w); the M nearest patches of each view, for the most that any can lose, (G n, M); and
        which of those it does lose. With M fixed, no shape depends on chance.
        """
        (low, high), h, w = self.config.masked_fraction, height // self.config.patch, width // self.config.patch
        N = n * utils.world_size()
        uniform = self.step_rng.random((4, self.n_global, N))[:, :, my_rows(N)]  # drawn for the global batch
        y, x, coin, size = uniform.reshape(4, -1, 1)  # (G n, 1) each
        rows, columns = np.indices((h, w)).reshape(2, -1) + 0.5
        distance = np.hypot(rows - y * h, columns - x * w)  # (G n, h w), of each patch from the point
        nearest_first = distance.argsort(axis=1)
        rank = nearest_first.argsort(axis=1)
        count = np.ceil((low + (high - low) * size) * h * w) * (coin < 0.5)
        mask, M = rank < count, math.ceil(high * h * w)
        return mask.reshape(-1, h, w), nearest_first[:, :M], np.arange(M) < count

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.patch_center.lerp_(self.batch_patch_center, 1 - self.config.center_momentum)


# fmt: off
# bytedance/ibot, ViT-S/16: lr = 0.0005 batch / 256.
RECIPES["imagenet", "ibot"] = dict(
    RECIPES["imagenet", "dino"], prototypes=8192, batch_size=1024, epochs=800, lr=2e-3, min_crop=0.25, local_views=10,
    local_crop=(0.05, 0.25))
# DINO's recipes, each with a ViT. The last one's other changes were chosen on held-out training data.
RECIPES["cifar", "ibot"] = dict(RECIPES["cifar", "dino"], arch="vit-tiny", patch_size=4)
RECIPES["photos", "ibot"] = dict(RECIPES["photos", "dino"], arch="vit-tiny")
RECIPES["quick", "ibot"] = dict(
    RECIPES["quick", "dino"], arch="vit-quick", image_size=16, eval_resize=20, eval_size=20, lr=7e-3,
    teacher_temperature=0.04, momentum=0.97)
