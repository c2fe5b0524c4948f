"""Seeded choices among labelled items: a validation split, and folds, in whole groups."""

from typing import Any

import numpy as np
from torch import Tensor

from loader import stratified


def validation_rows(labels: Tensor, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """A seeded mask of about a fifth of each class, in whole groups. Empty if no class has two groups."""
    if groups is None:
        return stratified(labels, 0.2, seed, least=1, leave=1)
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
