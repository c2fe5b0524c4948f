"""The papers' ablations that no flag gives, each as a subclass of a few lines. This takes the flags of train.py.

python -m examples.ablations --method byol-no-predictor --epochs 2

docs/findings.md has what each of them does to the features.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import losses
import train
from config import PARENTS, Config
from methods.simsiam import SimSiam
from models import BYOL, MoCo, SimCLR, average, forward_together, predictions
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


class Switched(BYOL):
    """Section 5 of BYOL's paper: one loss, with switches for the predictor, the target network and the negatives.

    With the first two it is BYOL, and with the negatives alone it is SimCLR.
    """

    has_predictor: bool
    has_target: bool
    has_negatives: bool

    def __init__(self, encoder: nn.Module, predictor: nn.Module, *momenta: float) -> None:
        super().__init__(encoder, predictor if self.has_predictor else nn.Identity(), *momenta)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        online = [self.encoder(x) for x in views]
        targets = [self.target(x) for x in views] if self.has_target else online  # which has no stop-gradient either
        p, z = [gather(self.predictor(each)) for each in online], [gather(each) for each in targets]
        beta, compared = float(self.has_negatives), predictions(len(views), self.n_global)
        return 2 * average(byol_with_negatives(p[i], z[j], z[i], beta) for i, j in compared)


@losses.in_float32
def byol_with_negatives(p: Tensor, z_other: Tensor, z_same: Tensor, beta: float, temperature: float = 0.1) -> Tensor:
    """Grill et al., eq. 6. p: (N, D), from one view. z_other, z_same: (N, D), the targets of the other view and of it.

    loss_i = 2 - 2 cos(p_i, z_other_i) + 2 beta T log sum_{z != z_same_i} exp(cos(p_i, z) / T)
    """
    cosines = F.normalize(p, dim=1) @ F.normalize(torch.cat([z_same, z_other]), dim=1).T  # (N, 2N)
    negatives = (cosines / temperature).fill_diagonal_(-torch.inf).logsumexp(dim=1).mean()
    return losses.byol(p, z_other) + 2 * beta * temperature * negatives


# byol-negatives, byol-no-target, byol-no-predictor-no-target-negatives, and so on.
SWITCHED = ["byol" + "".join(on) for on in product(("", "-no-predictor"), ("", "-no-target"), ("", "-negatives"))]
for name in SWITCHED[1:]:

    class Variant(Switched, name=name):
        has_predictor = "no-predictor" not in name
        has_target = "no-target" not in name
        has_negatives = "negatives" in name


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
