"""Weighing items by their classes and groups."""

import numpy as np
from torch import Tensor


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
