"""Micro-batches, which are applied to a finished model from outside and change no state-dict key."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.checkpoint import checkpoint

from networks import batch_norm_buffers, remember_statistics, split_evenly
from twoview.console import flag
from utils import UserError


def use_micro_batches(network: nn.Module, size: int, is_guarded: bool = False) -> None:
    """Make the network take at most `size` rows at a time, and keep nothing but its outputs.

    The loss still gets the whole batch. The backward pass runs each micro-batch forward once more. The running
    statistics move once, to the mean of where each micro-batch would take them: one update after another would weigh
    the last most, and so depend on the number of processes.

    Every tensor among its arguments and its outputs has a row for each image. If it `is_guarded`, a larger batch that
    goes round its `forward` is refused.
    """
    forward, depth = network.forward, [0]

    def inside(*args: Any, **options: Any) -> Any:
        depth[0] += 1
        try:
            return forward(*args, **options)
        finally:
            depth[0] -= 1

    def guard(name: str, layer: nn.Module, inputs: Any) -> None:
        if not torch.compiler.is_compiling() and not depth[0] and network.training and len(inputs[0]) > size:
            raise UserError(
                f"{flag('micro_batch_size')} cannot reach the backbone's {name}, which the method calls directly: move "
                "that into the backbone's forward, which may take further arguments"
            )

    for name, layer in network.named_modules() if is_guarded else []:
        if isinstance(layer, nn.Linear | _ConvNd):
            layer.register_forward_pre_hook(partial(guard, name))

    @contextmanager
    def second_pass() -> Iterator[None]:
        restore = remember_statistics(network)  # the first pass has moved them already
        try:
            yield
        finally:
            restore()

    recomputed = partial(checkpoint, inside, use_reentrant=False, context_fn=lambda: (nullcontext(), second_pass()))

    def in_micro_batches(*args: Any, **options: Any) -> Any:
        if not network.training:
            return forward(*args, **options)
        arguments, layout = tree_flatten((args, options))
        count = math.ceil(_rows(network, filter(_has_rows, arguments)) / size)
        parts = [split_evenly(x, count) if _has_rows(x) else [x] * count for x in arguments]
        outputs, moved, buffers = [], [], batch_norm_buffers(network)
        restore = remember_statistics(network)
        for part in zip(*parts, strict=True):
            restore()
            args, options = tree_unflatten(part, layout)
            with _no_weight_cache():
                outputs.append(recomputed(*args, **options))
            _rows(network, [*filter(_has_rows, part), *tree_leaves(outputs[-1])])
            moved.append([buffer.clone() for buffer in buffers])
        for buffer, *values in zip(buffers, *moved, strict=True):
            if buffer.is_floating_point():
                buffer.data.copy_(torch.stack(values).mean(dim=0))
        return tree_map(lambda *each: torch.cat(each) if isinstance(each[0], Tensor) else each[0], *outputs)

    network.forward = in_micro_batches


def _has_rows(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 0


def _rows(network: nn.Module, values: Iterable[Any]) -> int:
    """The number of rows, which all the tensors among these must have."""
    shapes = [tuple(x.shape) for x in values if isinstance(x, Tensor)]
    if len({shape[:1] for shape in shapes}) != 1:
        raise UserError(
            f"{flag('micro_batch_size')} cannot split {type(network).__name__}, which takes and gives {shapes}: give "
            "each of those a row for every image, or leave that network out of the method's find_networks()"
        )
    return shapes[0][0]


@contextmanager
def _no_weight_cache() -> Iterator[None]:
    """If micro-batches shared autocast's half-precision copy of a weight, their gradients would add up in half too."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
