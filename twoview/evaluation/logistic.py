"""Logistic regression on frozen features, by L-BFGS. It is the default of `linear_eval.py`, and quick.

It chooses its weight decay on a held-out fifth of the training labels, in whole groups, and then trains on all of them.
Held-out labels also calibrate its confidence. It never sees the test split.
"""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from twoview import console
from twoview.data.sampling import fold_numbers, validation_rows
from twoview.evaluation.calibration import calibrate_
from twoview.evaluation.heads import merit, on_raw_features, zero_head

_DECAYS = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
_ENOUGH_TO_CALIBRATE = 400  # held-out labels; with fewer, cross-validation lets every label take part
_FOLDS = 10  # of that
_MAX_WEIGHTS = 2**17  # of all its probes. Where they are large, fewer folds are solved, and the held-out fifth helps.
_MAX_COPIED = 2**25  # numbers


class _Standardized:
    """(N, D) features with mean 0 and about std 1. The problem is then convex and has no learning rate to get wrong."""

    def __init__(self, vectors: Tensor) -> None:
        self.vectors, self.mean, std = vectors, vectors.mean(dim=0), vectors.std(dim=0)
        std = std + 0.01 * std.mean() + 1e-30  # a feature that is nearly constant must not blow up
        self.std = std.maximum(1e-6 * self.mean.abs())  # nor the rounding error of its mean, if all are constant

    def chunks(self, mask: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the rows in the mask at a time, and their features. On a CPU, few enough to stay in its cache."""
        size = 2**16 if self.vectors.is_cuda else max(1, 2**21 // max(256, self.vectors.shape[1]))
        for rows in torch.from_numpy(np.flatnonzero(mask)).split(size):
            yield rows, self.vectors[rows].sub_(self.mean).div_(self.std)

    @torch.no_grad()
    def scores(self, head: nn.Linear, mask: np.ndarray) -> Tensor:
        return torch.cat([head(x) for _, x in self.chunks(mask)])


def logistic_regression(
    vectors: Tensor,
    labels: Tensor,
    n_classes: int,
    seed: int = 0,
    clusters: np.ndarray | None = None,
    calibrated: bool = False,
) -> tuple[nn.Linear, float]:
    """A linear layer that takes these (N, D) features, and its weight decay."""
    x, held_out = _Standardized(vectors), validation_rows(labels, clusters, seed)
    everything, solve = np.ones(len(labels), dtype=bool), partial(_solutions, x, labels.to(vectors.device), n_classes)

    decay, scores = 1e-2, {}
    if held_out.any():
        trials = zip(_DECAYS, solve(~held_out[:, None], _DECAYS), strict=True)
        scores = {each: x.scores(head, held_out) for each, head in trials}
        decay = max(_DECAYS, key=lambda each: (merit(scores[each], labels[held_out]), each))
    decays = [larger for larger in _DECAYS if larger >= decay]
    *_, head = solve(everything[:, None], decays)

    if calibrated and held_out.sum() >= _ENOUGH_TO_CALIBRATE:
        calibrate_(head, scores[decay], labels[held_out])
    elif calibrated:  # each item is scored by the probe that lacks its fold, unless that never met its class
        folds = fold_numbers(labels, clusters, _FOLDS, seed)
        count = max(1, min(_FOLDS, _MAX_WEIGHTS // head.weight.numel()))
        trains, is_scored = folds[:, None] != np.arange(count), folds < count
        *_, heads = solve(trains, decays)
        known, folds = labels[torch.from_numpy(is_scored)], folds[is_scored]
        out_of_fold = x.scores(heads, is_scored).view(len(known), count, n_classes)[np.arange(len(known)), folds]
        is_met = (F.one_hot(labels, n_classes).T @ torch.from_numpy(trains).long())[known, folds] > 0
        pairs = [(out_of_fold[is_met], known[is_met])]
        pairs += [(scores[decay], labels[held_out])] if scores and count < _FOLDS else []
        calibrate_(head, *map(torch.cat, zip(*pairs, strict=True)))
    return on_raw_features(head, x.mean, x.std), decay


def _solutions(
    x: _Standardized, labels: Tensor, n_classes: int, trains: np.ndarray, decays: Sequence[float]
) -> Iterator[nn.Linear]:
    """Minimise the mean cross-entropy + decay / 2 |W|^2 for each decay in turn, each from the last one's solution.

    `trains` (N, P) says which items each of P probes learns from. They are solved as one problem, which is quicker, and
    lie side by side in one layer. That is on the CPU: on a GPU, L-BFGS would wait for it 40 times in each iteration.
    """
    device, n_probes, is_used = x.vectors.device, trains.shape[1], trains.sum(axis=1) > 0
    heads = zero_head(x.vectors.shape[1], n_probes * n_classes, torch.device("cpu"))
    weights = torch.from_numpy(trains / trains.sum(axis=0).clip(min=1)).to(x.vectors.dtype).to(device)
    # Small features are standardised once. Large ones are at every pass, so that no second copy is held.
    once = list(x.chunks(is_used)) if x.vectors.numel() <= _MAX_COPIED else None

    def objective(decay: float) -> Tensor:
        heads.zero_grad()
        total = decay / 2 * heads.weight.square().sum()
        total.backward()
        for rows, features in once or x.chunks(is_used):
            # (P, classes, n). With the items last, the softmax of a few classes is faster on a CPU.
            scores = torch.addmm(heads.bias.to(device)[:, None], heads.weight.to(device), features.T)
            scores = scores.view(n_probes, n_classes, len(rows))
            each = F.cross_entropy(scores, labels[rows].expand(n_probes, -1), reduction="none")
            loss = (each * weights[rows].T).sum().cpu()
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    for decay in console.progress(decays, desc="linear probe"):
        solver = torch.optim.LBFGS(heads.parameters(), max_iter=100, history_size=20, line_search_fn="strong_wolfe")
        solver.step(partial(objective, decay))
        yield copy.deepcopy(heads).to(device)
