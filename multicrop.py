"""More than two views: which of them a method compares, and how they go through a network.

The first views are global, and any after them are small local crops (Caron et al., 2020). Every view is compared with
the global ones, and no two local ones with each other. With the usual two views there is one pair.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

Network = Callable[[Tensor], Tensor]


def pairs(n_views: int, n_global: int) -> list[tuple[int, int]]:
    """For a symmetric loss: (a global view, a later view). Two views give [(0, 1)]."""
    return [(i, j) for i in range(n_global) for j in range(i + 1, n_views)]


def predictions(n_views: int, n_global: int) -> list[tuple[int, int]]:
    """For a loss with a target: (any view, another view that is global). Two views give [(0, 1), (1, 0)]."""
    return [(i, j) for i in range(n_views) for j in range(n_global) if i != j]


def forward_together(network: Network, views: Sequence[Tensor]) -> list[Tensor]:
    """The output for each view. Views of one size share a pass, and so batch norm's statistics."""
    outputs: list[Tensor] = []
    for _, group in groupby(views, key=lambda view: view.shape):
        same_size = list(group)
        outputs += network(torch.cat(same_size)).chunk(len(same_size))
    return outputs


def forward_views(network: Network, views: Sequence[Tensor]) -> list[Tensor]:
    """The output for each view. A plain pair takes two passes, as in most papers, and more take one for each size."""
    return [network(view) for view in views] if len(views) <= 2 else forward_together(network, views)


def average(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(terms)).mean(dim=0)
