"""The baseline: cross-entropy on the labels, with SimCLR's network, views, optimiser and steps."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import _AREA, Config, setting
from loader import stratified
from models import Method, forward_together
from networks import Encoder
from recipes import RECIPES


class Settings(Config):
    also_reads = ("views",)

    label_fraction: float = setting(1.0, _AREA, "of each class's labels: linear_eval.py's for this --seed")
    n_classes: int = setting(2, None, "the number of classes, which the data gives")

    def faults(self) -> dict[str, Any]:
        return super().faults() | {"supervised needs two classes of labels: give other --data": self.n_classes < 2}


class Supervised(Method, name="supervised", settings=Settings):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder  # the backbone, with a linear classifier for its head

    @classmethod
    def from_config(cls, config: Settings, backbone: Any) -> Self:
        return cls(Encoder(backbone, nn.Linear(backbone.width, config.n_classes)))

    @staticmethod
    def sample_rows(config: Settings, labels: Tensor, rng: np.random.Generator) -> np.ndarray:
        """Only the images whose labels are used, as often as it takes to fill a pass over all."""
        rows = np.flatnonzero(stratified(labels, config.label_fraction, config.seed))
        return np.concatenate([rng.permutation(rows) for _ in range(math.ceil(len(labels) / len(rows)))])

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        scores = torch.cat(forward_together(self.encoder, views)).to(torch.get_default_dtype())  # (V n, classes)
        labels = self.labels.repeat(len(views))
        self.log(train_top1=100.0 * (scores.argmax(dim=1) == labels))
        return F.cross_entropy(scores, labels)


for (recipe, method), values in list(RECIPES.items()):
    if method == "simclr":
        RECIPES[recipe, "supervised"] = {name: value for name, value in values.items() if name != "temperature"}
