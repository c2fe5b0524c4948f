"""The papers' ablations that no flag gives, each as a subclass of a few lines. This takes the flags of train.py.

python -m examples.ablations --method byol-no-predictor --epochs 2

docs/findings.md has what each of them does to the features.
"""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import losses
import train
from config import PARENTS, Config
from models import BYOL, MoCo, SimCLR, SimSiam, forward_together
from networks import Encoder
from recipes import RECIPES
from utils import gather


class NoHead(SimCLR, name="simclr-no-head"):
    """The loss sees the backbone's own features."""

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(Encoder(backbone, nn.Identity()), config.temperature)


class NoNormalisation(SimCLR, name="simclr-no-l2"):
    """Dot products take the place of the cosines."""

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z1, z2 = map(gather, forward_together(self.encoder, views))
        return dot_product_xent(torch.cat([z1, z2]), self.temperature, log=self.log)


@losses.in_float32
def dot_product_xent(z: Tensor, temperature: float, log: losses.Log) -> Tensor:
    """`losses.nt_xent` without its `F.normalize`. z: (2N, D), with image i in rows i and N + i."""
    logits = (z @ z.T / temperature).fill_diagonal_(-torch.inf)
    positive_index = torch.arange(len(z), device=z.device).roll(len(z) // 2)
    log(positive_wins=logits.argmax(dim=1) == positive_index)
    return F.cross_entropy(logits, positive_index)


class NoShuffle(MoCo, name="moco-no-shuffle"):
    """A key is normalised with the same group of images as its query."""

    @torch.no_grad()
    def shuffled_keys(self, x_k: Tensor) -> Tensor:
        return self.key_encoder(x_k)


class NoPredictor(BYOL, name="byol-no-predictor"):
    """The online network's embedding itself must match the target's."""

    def __init__(self, encoder: nn.Module, predictor: nn.Module, *momenta: float) -> None:
        super().__init__(encoder, nn.Identity(), *momenta)


class NoStopGradient(SimSiam, name="simsiam-no-stop-gradient"):
    """`SimSiam.forward` without its two `detach`."""

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z1, z2 = map(self.encoder, views)
        return (losses.simsiam(self.predictor(z1), z2) + losses.simsiam(self.predictor(z2), z1)) / 2


# Each has the recipes of the method that it takes apart.
for name, parents in PARENTS.items():
    for (recipe, method), row in list(RECIPES.items()):
        if method in parents:
            RECIPES.setdefault((recipe, name), row)

if __name__ == "__main__":
    train.main()
