"""The k-nearest-neighbour vote on frozen features."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from twoview.data.items import Items
from twoview.data.splitting import Splits
from twoview.evaluation import features
from twoview.evaluation.features import Embedded
from twoview.evaluation.metrics import accuracy, guessing


@torch.no_grad()
def nearest(queries: Tensor, bank: Tensor, k: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For one chunk of the queries at a time: its rows, and the cosines and indices of their k nearest in the bank.

    The bank is never copied, and all chunks share one buffer, so memory does not grow with the queries.
    """
    inverse_norms = 1 / bank.norm(dim=1).clamp_(min=1e-12)
    size = max(1, min(len(queries), 2**25 // len(bank)))
    buffer = bank.new_empty(size, len(bank))
    for start in range(0, len(queries), size):
        chunk = F.normalize(queries[start : start + size], dim=1)
        cosines = torch.mm(chunk, bank.T, out=buffer[: len(chunk)]).mul_(inverse_norms)
        yield slice(start, start + size), *cosines.topk(min(k, len(bank)))


@torch.no_grad()
def knn_scores(
    queries: Tensor,
    bank: Tensor,
    bank_labels: Tensor,
    n_classes: int,
    k: int | None = None,
    temperature: float = 0.1,
) -> Tensor:
    """(Q, classes): each of the k nearest neighbours votes for its class with the weight exp(cosine / T)."""
    votes, bank_labels = queries.new_zeros(len(queries), n_classes), bank_labels.to(queries.device)
    for rows, cosines, indices in nearest(queries, bank, k or usual_k(bank_labels)):
        highest = cosines[:, :1] if temperature < 0.05 else 1  # or all of a row's weights could underflow to 0
        votes[rows].scatter_add_(1, bank_labels[indices], ((cosines - highest) / temperature).exp())
    return votes


def usual_k(labels: Tensor) -> int:
    """200 for plenty of labels. A k beyond a class's size would let the larger classes outvote it everywhere."""
    smallest_class = int(labels.unique(return_counts=True)[1].min())
    return max(1, min(200, len(labels) // 10, max(5, smallest_class // 2)))


def _some(items: Items, count: int, rng: np.random.Generator) -> Items:
    return items[np.sort(rng.permutation(len(items))[:count])]


@dataclass(frozen=True)
class KnnCheck:
    """kNN accuracy on a fixed sample of labelled data, sharded over the processes."""

    bank: Items
    queries: Items
    n_classes: int
    config: Config

    @classmethod
    def sample(cls, data: Splits, config: Config, budget: int) -> "KnnCheck | None":
        """A check that embeds about `budget` items at most, or None if there are no labels."""
        sizes = len(data.train.labelled()), len(data.test)
        fraction = min(max(budget, 200), 60_000) / max(1, sum(sizes))
        return cls.limited(data, config, *(math.ceil(fraction * size) for size in sizes))

    @classmethod
    def limited(cls, data: Splits, config: Config, max_bank: int, max_queries: int) -> "KnnCheck | None":
        """A check with a limit on each side, or None if there are no labels."""
        bank, queries = data.train.labelled(), data.test
        if not len(bank) or not len(queries):
            return None
        rng = np.random.default_rng(0)
        return cls(_some(bank, max_bank, rng), _some(queries, max_queries, rng), len(data.classes), config)

    def with_less_cache(self) -> "KnnCheck":
        """For the check before training, whose large images could leave no room for those that every epoch needs."""
        cache = replace(self.bank.cache, gigabytes=self.bank.cache.gigabytes / 4)
        return replace(self, bank=replace(self.bank, cache=cache), queries=replace(self.queries, cache=cache))

    def fingerprint(self) -> str:
        bank, queries = (items.fingerprint(with_labels=True) for items in (self.bank, self.queries))
        return f"bank of {bank}; queries of {queries}"

    def guess(self) -> float:
        return guessing(self.bank.labels, self.queries.labels)

    def features(self, backbone: nn.Module, workers: int, precision: str | None = None) -> tuple[Embedded, Embedded]:
        """Of the bank and of the queries, in every process. With no `precision`, the network is frozen."""
        how = features.embed if precision else features.embed_frozen

        def embedded(items: Items) -> Embedded:
            vectors, readable = features.in_shards(how, backbone, items, self.config, workers, precision or "fp32")
            return Embedded(items[readable], vectors.to(next(backbone.parameters()).device))

        return embedded(self.bank), embedded(self.queries)

    @torch.no_grad()
    def accuracies(
        self, backbone: nn.Module, workers: int, precision: str, probe: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, float]:
        """Of the kNN vote, and of any probe on the same queries."""
        bank, queries = self.features(backbone, workers, precision)
        if not len(bank.items) or not len(queries.items):
            return {"knn_top1": math.nan}  # no file could be read, which is no reason to end the training
        scores = {"knn_top1": knn_scores(queries.vectors, bank.vectors, bank.items.labels, self.n_classes)}
        scores |= {"probe_top1": probe(queries.vectors)} if probe else {}
        return {name: accuracy(each, queries.items.labels) for name, each in scores.items()}
