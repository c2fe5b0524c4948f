"""BYOL without the momentum encoder.

Chen and He (2021), algorithm 1: https://arxiv.org/abs/2011.10566
"""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from torch import Tensor, nn

import losses
from config import _COUNT, Config, setting
from models import Method, average, build_encoder, forward_together
from networks import mlp
from recipes import _CIFAR, _IMAGENET, _MOCO_VIEWS, _PHOTOS, _PLAIN_SGD, _QUICK, RECIPES


class Settings(Config):
    also_reads = ("views",)

    predictor_dim: int = setting(512, _COUNT, "the width of the predictor's hidden layer")
    constant_predictor_lr: bool = setting(True, bool, "keep the predictor's learning rate at its peak")


class SimSiam(Method, name="simsiam", settings=Settings):
    def __init__(self, encoder: nn.Module, predictor: nn.Module, predictor_lr: float | None = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.predictor = predictor
        self.predictor_lr = predictor_lr

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        encoder = build_encoder(config, backbone)
        widths = [config.embedding_dim, config.predictor_dim, config.embedding_dim]
        predictor = mlp(widths, config.head_norm, last_bias=config.embedding_bias)
        return cls(encoder, predictor, config.lr if config.constant_predictor_lr else None)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        if len(views) > 2:
            return self.multi_crop(views)
        x1, x2 = views
        z1, z2 = self.encoder(x1), self.encoder(x2)  # (n, D) each
        p1, p2 = self.predictor(z1), self.predictor(z2)
        return (losses.simsiam(p1, z2.detach()) + losses.simsiam(p2, z1.detach())) / 2  # detach is the stop-gradient

    def multi_crop(self, views: Sequence[Tensor]) -> Tensor:
        """Each view predicts the mean of the other global views (FastSiam)."""
        z = forward_together(self.encoder, views)
        terms = []
        for i in range(len(views)):
            target = average(z[j] for j in range(self.n_global) if j != i).detach()
            terms.append(losses.simsiam(self.predictor(z[i]), target))
        return average(terms)

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"predictor": self.predictor.parameters()}

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        if group["name"] == "predictor" and self.predictor_lr:  # section 4.2: a constant learning rate does better
            group["lr"] = self.predictor_lr


# fmt: off
_HEADS = dict(hidden_dim=2048, embedding_dim=2048, embedding_norm=True, predictor_dim=512)

# facebookresearch/simsiam: lr = 0.05 batch / 256.
RECIPES["imagenet", "simsiam"] = dict(
    _IMAGENET | _MOCO_VIEWS | _PLAIN_SGD | _HEADS, batch_size=512, epochs=100, lr=0.1, weight_decay=1e-4,
    head_layers=3, zero_init_residual=True)
# lightly's CIFAR-10 benchmark. With `views=4`, it is its FastSiam.
RECIPES["cifar", "simsiam"] = dict(
    _CIFAR | _PLAIN_SGD | _HEADS, batch_size=128, epochs=200, lr=0.06, lr_exponent=0.0, min_crop=0.2,
    embedding_scale=True, constant_predictor_lr=False)
# Adapted: the paper's views, with an optimiser that suits a small batch.
RECIPES["photos", "simsiam"] = dict(_PHOTOS | _MOCO_VIEWS | _HEADS)
# Ours, chosen on held-out training data.
RECIPES["quick", "simsiam"] = dict(
    _QUICK, lr=4e-2, hidden_dim=1024, embedding_dim=64, embedding_norm=True, predictor_dim=1024, min_crop=0.3)
