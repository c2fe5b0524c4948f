"""Accuracies and their intervals."""

import math

from torch import Tensor


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows whose label is among the `top` scores."""
    best = scores.topk(min(top, scores.shape[1])).indices.cpu()
    return 100 * (best == labels.cpu()[:, None]).any(dim=1).sum().item() / len(labels)


def accuracy_interval(percent: float, n: int) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy on n independent items, in per cent."""
    fraction, z = percent / 100, 1.959964
    centre = (fraction + z**2 / (2 * n)) / (1 + z**2 / n)
    half_width = z * math.sqrt(fraction * (1 - fraction) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return 100 * max(0, centre - half_width), 100 * min(1, centre + half_width)
