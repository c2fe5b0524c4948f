"""From an image's summary, distinguish its own patches from the patches of other images.

Hjelm et al. (2019), section 3.2, without the global and the prior term: https://arxiv.org/abs/1808.06670
"""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

import losses
from config import Config, Range, _projector, setting
from models import Method
from networks import IMAGE_BACKBONES, VITS, ImageBackbone, _conv, image_archs, mlp
from recipes import _CIFAR, _QUICK, RECIPES
from utils import gather, my_rows


class Settings(Config):
    usual_views = 1

    bound: str = setting("jsd", ("jsd", "infonce"), "the bound on mutual information")
    local_layer: int = setting(2, Range(int, 1, 3), "the backbone stage whose feature map gives the patches")

    def faults(self) -> dict[str, Any]:
        archs = [arch for arch in image_archs() if arch not in VITS]
        fits = self.arch in archs
        return super().faults() | {
            f"{self.method} looks inside a convolutional backbone: use one of {', '.join(archs)}": not fits,
            f"{self.method} needs a head with layers: use --head-layers 1 or more": not self.head_layers,
        }


class DeepInfoMax(Method, name="dim", settings=Settings):
    def __init__(self, encoder: nn.Module, bound: str, in_micro_batches: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        self.bound = bound
        self.in_micro_batches = in_micro_batches

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        encoder = PatchEncoder(backbone, config.local_layer, config.head_widths)
        return cls(encoder, config.bound, in_micro_batches=bool(getattr(config, "micro_batch_size", None)))

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        (x,) = views
        summary, patches = self.encoder(x)  # (n, D) and (n, M, D)
        if self.in_micro_batches:  # a second pass is shuffled, so shared batch statistics cannot give the patches away
            _, patches = self.encoder(x)
        summary, patches = gather(summary), gather(patches)
        return losses.deep_infomax(summary, patches, self.bound, anchors=my_rows(len(summary)), log=self.log)


class PatchEncoder(nn.Module):
    """Images -> a summary of each (N, D), and the M positions of one stage's feature map (N, M, D)."""

    def __init__(self, backbone: ImageBackbone, local_layer: int, head_widths: list[int]) -> None:
        super().__init__()
        self.backbone, self.local_layer = backbone, f"layer{local_layer}"
        self.summary_head = _ResidualHead([backbone.width, *head_widths])
        self.patch_head = _ResidualHead([backbone.widths[local_layer - 1], *head_widths])

    @property
    def feature_layer(self) -> nn.Module:
        """Where the online probe reads the features, as the backbone runs in pieces."""
        return list(self.backbone.children())[-1]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        for name, layer in self.backbone.named_children():
            x = layer(x)
            if name == self.local_layer:
                positions = x.permute(0, 2, 3, 1).flatten(0, 2)  # (N M, C)
        return self.summary_head(x), self.patch_head(positions).unflatten(0, (len(x), -1))


class _ResidualHead(nn.Module):
    """An MLP beside a linear shortcut. Applied to every position of a map, it is a 1 x 1 convolutional network."""

    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.mlp, self.shortcut = mlp(widths), nn.Linear(widths[0], widths[-1], bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x) + self.shortcut(x)


def _dcgan() -> ImageBackbone:
    """Deep InfoMax's CIFAR encoder. At 32 px, layer2 gives its 8 x 8 x 128 local map."""
    dense = nn.Sequential(nn.Linear(256 * 4 * 4, 1024, bias=False), nn.BatchNorm1d(1024), nn.ReLU())
    return ImageBackbone(
        [64, 128, 256, 1024],
        layer1=_conv(3, 64, kernel=4, stride=2),
        layer2=_conv(64, 128, kernel=4, stride=2),
        layer3=_conv(128, 256, kernel=4, stride=2),
        layer4=nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), *dense),
    )


# fmt: off
_projector.not_for += ("dim",)
IMAGE_BACKBONES["dcgan"] = _dcgan

# rdevon/DIM: the local term on whole images. The head widths and the epochs are ours.
RECIPES["cifar", "dim"] = dict(
    _CIFAR, arch="dcgan", batch_size=64, epochs=200, optimizer="adam", lr=1e-4, lr_exponent=0.5, adam_beta1=0.5,
    lr_decay="none", weight_decay=0.0, warmup_epochs=0, embedding_dim=512,
    min_crop=1.0, flip_prob=0.0, jitter_prob=0.0, gray_prob=0.0)
# Ours, chosen on held-out training data.
RECIPES["quick", "dim"] = dict(_QUICK, bound="infonce", local_layer=2, hidden_dim=128, embedding_dim=32, min_crop=0.5)
