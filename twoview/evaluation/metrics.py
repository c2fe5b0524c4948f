"""Accuracies and their intervals."""

import math

import numpy as np
from torch import Tensor


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows whose label is among the `top` scores."""
    best = scores.topk(min(top, scores.shape[1])).indices.cpu()
    return 100 * (best == labels.cpu()[:, None]).any(dim=1).sum().item() / len(labels)


def accuracy_interval(percent: float, n: float) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy on n independent items, in per cent."""
    fraction, z = percent / 100, 1.959964
    centre = (fraction + z**2 / (2 * n)) / (1 + z**2 / n)
    half_width = z * math.sqrt(fraction * (1 - fraction) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return 100 * max(0, centre - half_width), 100 * min(1, centre + half_width)


def guessing(train_labels: Tensor, test_labels: Tensor) -> float:
    """The accuracy of always naming the largest training class, or the best of those that tie."""
    sizes = train_labels.bincount()
    hits = test_labels.bincount(minlength=len(sizes))[: len(sizes)]
    return 100 * hits[sizes == sizes.max()].max().item() / len(test_labels)


def class_weights(labels: Tensor) -> np.ndarray:
    """Each item's weight in the balanced accuracy. They add up to 1."""
    _, label_of, sizes = np.unique(labels.numpy(), return_inverse=True, return_counts=True)
    return 1 / (sizes[label_of] * len(sizes))


def group_sums(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    return values if groups is None else np.bincount(np.unique(groups, return_inverse=True)[1], values)


def effective_count(weights: np.ndarray, groups: np.ndarray | None) -> float:
    """How many independent items of equal weight would tell as much (Kish), if a group's items all answer alike."""
    sums = group_sums(weights, groups)
    return float(sums.sum() ** 2 / np.square(sums).sum())
