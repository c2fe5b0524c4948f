"""Frozen features: a backbone's features for a split, and the kNN vote on them."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import cli
from checkpoints import (  # noqa: F401 (programs import these from here too)
    backbone_weights,
    describe,
    description_path,
    load_backbone,
    load_head,
    save_classifier,
    saved_config,
)
from config import Config
from data import plain_batches
from sources import Split


def place(model: Any, device: torch.device) -> Any:
    """Move to the device, in the memory layout that its convolutions run fastest in."""
    return model.to(device, memory_format=torch.channels_last)


@torch.no_grad()
def embed(
    backbone: Any, split: Split, config: Config, workers: int, precision: str = "fp32"
) -> tuple[Tensor, np.ndarray]:
    """The features of the readable items, and which items those are. The backbone is left exactly as it was."""
    device = next(backbone.parameters()).device
    sums, counts = torch.zeros(len(split), backbone.width, device=device), np.zeros(len(split))
    was_training = backbone.training
    backbone.eval()
    with cli.progress(total=len(split), desc="features", unit=" items") as bar:
        for inputs, items in plain_batches(split, config, device, workers):
            with cli.autocast(device, precision):
                features = backbone(*inputs)
            sums.index_add_(0, torch.from_numpy(items).to(device), features.to(sums))  # a long recording has many rows
            np.add.at(counts, items, 1)
            bar.update(items[-1] + 1 - bar.n)
    backbone.train(was_training)
    kept = np.flatnonzero(counts)
    return (sums if len(kept) == len(sums) else sums[kept]).div_(torch.from_numpy(counts[kept, None]).to(sums)), kept


def _neighbours(queries: Tensor, bank: Tensor, k: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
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
def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines and the indices of each query's k nearest rows of the bank, (Q, k) each."""
    cosines = queries.new_empty(len(queries), min(k, len(bank)))
    indices = torch.empty_like(cosines, dtype=torch.long)
    for rows, some_cosines, some_indices in _neighbours(queries, bank, k):
        cosines[rows], indices[rows] = some_cosines, some_indices
    return cosines, indices


@torch.no_grad()
def knn_scores(
    queries: Tensor,
    bank: Tensor,
    bank_labels: Tensor,
    n_classes: int,
    k: int = 200,
    temperature: float = 0.1,
    exact_k: bool = False,
) -> Tensor:
    """(Q, classes): each of the k nearest neighbours votes for its class with the weight exp(cosine / T).

    Unless `exact_k`, a small bank gets a smaller k, a tenth of its size, or the vote would only count the classes.
    """
    votes, bank_labels = queries.new_zeros(len(queries), n_classes), bank_labels.to(queries.device)
    for rows, cosines, indices in _neighbours(queries, bank, k if exact_k else usual_k(len(bank), k)):
        highest = cosines[:, :1] if temperature < 0.05 else 1  # or all of a row's weights could underflow to 0
        votes[rows].scatter_add_(1, bank_labels[indices], ((cosines - highest) / temperature).exp())
    return votes


def usual_k(bank_size: int, k: int = 200) -> int:
    return max(1, min(k, bank_size // 10))


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows whose label is among the `top` scores."""
    best = scores.topk(min(top, scores.shape[1])).indices.cpu()
    return 100 * (best == labels.cpu()[:, None]).any(dim=1).sum().item() / len(labels)


def accuracy_interval(percent: float, n: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy on n independent items, in per cent."""
    share, z = percent / 100, 1.959964
    centre = (share + z**2 / (2 * n)) / (1 + z**2 / n)
    half_width = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return 100 * max(0, centre - half_width), 100 * min(1, centre + half_width)
