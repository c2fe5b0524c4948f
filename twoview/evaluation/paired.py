"""Several networks' answers on the same items, and the intervals of their differences."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import utils
from linear_eval import in_shards, knn_scores, logistic_regression
from loader import Data
from twoview.data.groups import class_weights, effective_count, fold_numbers, group_sums, validation_rows
from twoview.evaluation.features import embed_frozen
from twoview.full_config import FullConfig

FOLDS = 5


@dataclass(frozen=True)
class Change:
    """Two balanced accuracies, and the 95% interval of their paired difference, in per cent."""

    before: float
    after: float
    low: float
    high: float

    @classmethod
    def of(cls, right_before: Tensor, right_after: Tensor, labels: Tensor, groups: Any, by_folds: bool = False) -> Self:
        """A group counts as one, and only those that one model gets right and the other wrong tell. A half is added
        to each of the four outcomes (Agresti and Min, 2005), which keeps the interval honest when there are few."""
        weights = class_weights(labels)
        before, after = (right.double().numpy() * weights for right in (right_before, right_after))
        count = effective_count(weights, groups)
        gains, n = count * group_sums(after - before, groups), count + 2
        std = math.sqrt(max(1, np.square(gains).sum() + 1 - gains.sum() ** 2 / n)) / n
        std *= math.sqrt(2) if by_folds else 1  # two items then train each other's classifier, and tend to err together
        centre, margin = gains.sum() / n, (1.959964 + 2.5 / count) * std  # Student's t, to the first order
        low, high = max(-1, centre - margin), min(1, centre + margin)
        return cls(*(100 * float(x) for x in (before.sum(), after.sum(), low, high)))

    @property
    def reach(self) -> float:
        return (self.high - self.low) / 2

    def __str__(self) -> str:
        return f"{self.after - self.before:+.1f} (95% interval {self.low:+.1f} to {self.high:+.1f})"


def decide(changes: Collection[Change]) -> str:
    """Worse if any measure clearly fell. Better if one clearly rose, and none fell at all."""
    if any(change.high < 0 for change in changes):
        return "worse"
    if any(change.low > 0 for change in changes) and all(change.after >= change.before for change in changes):
        return "better"
    return "no clear difference"


@dataclass(frozen=True)
class Answers:
    labels: Tensor  # of the tested items
    clusters: np.ndarray
    right: dict[str, Tensor]  # for each measure, which of those it gets right
    by_folds: bool

    @property
    def guess(self) -> float:
        return 100 / len(self.labels.unique())

    def balanced(self) -> dict[str, float]:
        return {name: 100 * float(x.double().numpy() @ class_weights(self.labels)) for name, x in self.right.items()}

    def changes_to(self, other: "Answers") -> dict[str, Change]:
        test = self.labels, self.clusters, self.by_folds
        return {name: Change.of(right, other.right[name], *test) for name, right in self.right.items()}


def answers_of(
    backbone: nn.Module, sample: Data, config: FullConfig, workers: int, spared: np.ndarray | None
) -> Answers:
    """On the sample's queries; or, given the clusters that are `spared` from testing, on all others by folds."""
    bank, queries = (in_shards(embed_frozen, backbone, items, config, workers) for items in (sample.train, sample.test))
    n_classes = len(sample.train.classes)
    x, labels = torch.cat([bank.vectors, queries.vectors]), torch.cat([bank.table.labels, queries.table.labels])
    clusters = np.concatenate([bank.table.clusters, queries.table.clusters])
    folds = np.repeat([-1, 0], [len(bank.table), len(queries.table)])
    folds = folds if spared is None else fold_numbers(labels, clusters, FOLDS, 0, spared)
    rows = np.flatnonzero(folds >= 0).tolist()

    def classify() -> dict[str, Tensor]:
        by_knn, by_probe = torch.full((2, len(labels)), -1)  # a network that has diverged gets none right
        for fold in np.unique(folds[rows]) if x.norm(dim=1).isfinite().all() else []:
            tested, others = folds == fold, folds != fold
            held_out = validation_rows(labels[others], clusters[others], seed=0)
            head, *_ = logistic_regression(x[others], labels[others], n_classes, held_out)
            by_knn[tested] = knn_scores(x[tested], x[others], labels[others], n_classes).argmax(dim=1).cpu()
            by_probe[tested] = head(x[tested]).argmax(dim=1).cpu()
        return {"kNN": (by_knn == labels)[rows], "linear probe": (by_probe == labels)[rows]}

    return Answers(labels[rows], clusters[rows], utils.on_rank_zero(classify), spared is not None)
