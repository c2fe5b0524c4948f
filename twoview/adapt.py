"""Continuing from pretrained weights: the `adapt` recipes, their optimiser, and freezing part of a backbone."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any, Self

import torch
from torch import nn

from networks import CustomBatchNorm, replace_batch_norm
from utils import scale_to_norm_, with_gradients

_ADAPT = dict(arch="resnet18", image_size=128, eval_resize=128, eval_size=128, batch_size=64, epochs=4, min_crop=0.3)
_ADAPT |= dict(optimizer="lamb", lr=2e-2, lr_exponent=0.5, weight_decay=0.0, warmup_epochs=0.3, min_steps=100)
_ADAPT |= dict(trained_blocks=4, freeze_statistics=True, backbone_lr_scale=0.018, spare_norm_and_bias=False)
_DINO = dict(embedding_dim=256, head_init_std=0.02, temperature=0.1, momentum=0.9, clip_norm=3.0, prototypes=1024)
_DINO |= dict(frozen_prototype_epochs=0.25)

# SimCLR's and distillation's were chosen on held-out training data.
# fmt: off
ADAPT_RECIPES: dict[tuple[str, str], dict[str, Any]] = {
    ("adapt", "simclr"): dict(_ADAPT, temperature=0.5, embedding_norm=True),
    ("adapt", "moco"): dict(_ADAPT, temperature=0.2, momentum=0.9, queue_size=256, bn_groups=4),
    ("adapt", "byol"): dict(_ADAPT, momentum=0.9, hidden_dim=1024, embedding_dim=128, embedding_norm=True),
    ("adapt", "simsiam"): dict(_ADAPT, hidden_dim=1024, embedding_dim=256, embedding_norm=True, predictor_dim=512),
    ("adapt", "barlow"): dict(_ADAPT, embedding_dim=256, embedding_bias=False, redundancy_weight=0.02),
    ("adapt", "vicreg"): dict(_ADAPT, embedding_dim=256, embedding_bias=False, invariance_weight=8.0),
    ("adapt", "dino"): dict(_ADAPT | _DINO),
    ("adapt", "ibot"): dict(_ADAPT | _DINO, arch="vit-small"),
    ("adapt", "lejepa"): dict(_ADAPT, embedding_dim=32, sigreg_weight=0.05, directions=128),
    ("adapt", "supervised"): _ADAPT,
    ("adapt", "distill"): dict(
        arch="resnet18", image_size=64, eval_resize=64, eval_size=64, batch_size=64, epochs=9, min_steps=150,
        optimizer="lamb", lr=2e-2, lr_exponent=0.5, weight_decay=0.0, warmup_epochs=0.6, spare_norm_and_bias=False,
        backbone_lr_scale=0.2, trained_blocks=6, head_layers=1, min_crop=0.5, jitter_prob=0.0, gray_prob=0.0),
}
# fmt: on


class LAMB(torch.optim.Optimizer):
    """Adam whose step to each tensor is `lr` times that tensor's norm (You et al., 2020).

    u = Adam's update + weight_decay w
    w = w - lr u |w| / |u|            in groups with `adapt`, unless either norm is zero

    Pretrained networks have weights of very different sizes, so this is what lets one learning rate suit them all.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, betas=(0.9, 0.999), adapt=True, step=0))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, weights, grads, means, squares in with_gradients(self, "mean", "square"):
            beta1, beta2 = group["betas"]
            group["step"] += 1
            torch._foreach_lerp_(means, grads, 1 - beta1)
            torch._foreach_mul_(squares, beta2)
            torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

            stds = torch._foreach_div(squares, 1 - beta2 ** group["step"])
            torch._foreach_sqrt_(stds)
            torch._foreach_add_(stds, 1e-8)
            updates = torch._foreach_div(means, stds)
            torch._foreach_div_(updates, 1 - beta1 ** group["step"])
            torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            if group["adapt"]:
                scale_to_norm_(updates, weights, 1.0)
            torch._foreach_add_(weights, updates, alpha=-group["lr"])


def train_only_last_blocks(backbone: nn.Module, count: int) -> None:
    """Freeze all that precedes the last `count` blocks. The backward pass then ends where they begin."""
    blocks = _blocks(backbone) or _layers(backbone)
    first_trained = next(blocks[-min(count, len(blocks))].parameters())
    for name, parameter in takewhile(lambda named: named[1] is not first_trained, backbone.named_parameters()):
        if "mask_token" not in name:  # which pretrained weights may lack, and only a method that masks reaches
            parameter.requires_grad_(False)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The repeated units, such as residual or transformer blocks: the innermost list items with two weight matrices."""
    found = []
    for child in module.children():
        is_item = isinstance(module, nn.Sequential | nn.ModuleList)
        is_block = is_item and sum(parameter.ndim > 1 for parameter in child.parameters()) >= 2
        found += _blocks(child) or ([child] if is_block else [])
    return found


def _layers(module: nn.Module) -> list[nn.Module]:
    """The children that have parameters, looking through any wrapper."""
    layers = [child for child in module.children() if list(child.parameters())]
    return (len(layers) == 1 and _layers(layers[0])) or layers


class FrozenBatchNorm(CustomBatchNorm):
    """Keeps its running statistics, and normalises by them in training too."""

    is_frozen = True

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def freeze_statistics(model: nn.Module) -> None:
    replace_batch_norm(model, FrozenBatchNorm)
