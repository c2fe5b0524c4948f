"""Labelled items in groups: seeded splits that keep a group whole, and how much each item counts."""

from typing import Any

import numpy as np
from torch import Tensor

from loader import stratified


def validation_rows(labels: Tensor, groups: np.ndarray, seed: int) -> np.ndarray:
    """A seeded mask of about a fifth of each class, in whole groups. Empty if no class has two groups."""
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    chosen = np.zeros(len(groups), dtype=bool)
    chosen[np.sort(firsts)] = stratified(labels[np.sort(firsts)], 0.2, seed, least=1, leave=1)
    return chosen[firsts][group_of]


def fold_numbers(labels: Tensor, groups: np.ndarray | None, n_folds: int, seed: int, spared: Any = ()) -> np.ndarray:
    """A seeded fold for each item. Whole groups go, the largest first, to the fold that has least of their classes.

    The `spared` groups are in no fold, and get -1.
    """
    names, group_of = np.unique(np.arange(len(labels)) if groups is None else groups, return_inverse=True)
    classes = labels.numpy()
    members = np.split(np.argsort(group_of, kind="stable"), np.bincount(group_of).cumsum()[:-1])
    shuffled = (members[i] for i in np.random.default_rng(seed).permutation(np.flatnonzero(~np.isin(names, spared))))
    folds, counts = np.full(len(labels), -1), np.zeros((n_folds, classes.max() + 1), dtype=int)
    for rows in sorted(shuffled, key=len, reverse=True):
        folds[rows] = fold = np.lexsort([counts.sum(axis=1), counts[:, classes[rows]].sum(axis=1)])[0]
        np.add.at(counts[fold], classes[rows], 1)
    return folds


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
