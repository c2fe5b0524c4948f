"""Frozen features: a backbone's features for a split, and the kNN vote on them."""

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
    return sums[kept].div_(torch.from_numpy(counts[kept, None]).to(sums)), kept


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines and the indices of each query's k nearest rows of the bank, (Q, k) each."""
    bank = F.normalize(bank, dim=1)
    chunks = F.normalize(queries, dim=1).split(max(1, 2**23 // len(bank)))
    cosines, indices = zip(*((chunk @ bank.T).topk(min(k, len(bank))) for chunk in chunks), strict=True)
    return torch.cat(cosines), torch.cat(indices)


def knn_scores(
    queries: Tensor, bank: Tensor, bank_labels: Tensor, n_classes: int, k: int = 200, temperature: float = 0.1
) -> Tensor:
    """(Q, classes): each of the k nearest neighbours votes for its class with the weight exp(cosine / T).

    A small bank gets a smaller k, a tenth of its size, or the vote would only count the classes.
    """
    cosines, indices = nearest(queries, bank, max(1, min(k, len(bank) // 10)))
    votes = queries.new_zeros(len(queries), n_classes)
    return votes.scatter_add_(1, bank_labels.to(votes.device)[indices], ((cosines - 1) / temperature).exp())


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows whose label is among the `top` scores."""
    best = scores.topk(min(top, scores.shape[1])).indices.cpu()
    return 100 * (best == labels.cpu()[:, None]).any(dim=1).sum().item() / len(labels)
