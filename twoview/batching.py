"""Micro-batches, which are applied to a finished model from outside and change no state-dict key."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.checkpoint import checkpoint

from augment import to_device
from networks import batch_norm_buffers, remember_statistics, split_evenly
from utils import UserError, device_of, gather, my_rows, world_size

# MoCo shuffles its keys itself, and the other losses here never compare one image with another.
NEED_NO_SHUFFLE = ("moco", "byol", "simsiam", "dino", "ibot", "distill")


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
                f"--micro-batch-size cannot reach the backbone's {name}, which the method calls directly: move "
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
        restore, device = remember_statistics(network), device_of(network).type
        for part in zip(*parts, strict=True):
            restore()
            args, options = tree_unflatten(part, layout)
            # If they shared autocast's half-precision copy of a weight, their gradients would add up in half too.
            with torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False):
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
            f"--micro-batch-size cannot split {type(network).__name__}, which takes and gives {shapes}: give "
            "each of those a row for every image, or leave that network out of the method's find_networks()"
        )
    return shapes[0][0]


def shuffle_views(model: Any, n: int, n_views: int) -> None:
    """Give each view after a step's first its own order of the global batch, inside every network with batch norm.

    Otherwise an image's views would share their micro-batch's statistics, which give the right pair away (section 2.2
    of SimCLR's paper). n is the size of this process's shard.
    """
    has_run: set[nn.Module] = set()  # in this step
    model.register_forward_pre_hook(lambda *_: has_run.clear())

    def shuffled(network: nn.Module, forward: Any, *args: Any, **options: Any) -> Any:
        count, rest = divmod(_rows(network, filter(_has_rows, tree_leaves((args, options)))), n)
        has_batch_norm = any(isinstance(layer, _BatchNorm) and layer.training for layer in network.modules())
        if rest or count > n_views or not has_batch_norm:  # such rows are no whole views, but patches
            return forward(*args, **options)
        later = range(0 if network in has_run else 1, count)
        has_run.add(network)
        rng = model.step_rng.spawn(1)[0]  # which leaves the method's own numbers as they are
        orders = {i: to_device(rng.permutation(n * world_size()), device_of(network)) for i in later}

        def reordered(x: Any, undo: bool = False) -> Any:
            if not _has_rows(x):
                return x
            views = list(x.chunk(count))
            for i, order in orders.items():
                views[i] = gather(views[i])[(order.argsort() if undo else order)[my_rows(len(order))]]
            return torch.cat(views)

        args, options = tree_map(reordered, (args, options))
        return tree_map(partial(reordered, undo=True), forward(*args, **options))

    for network in model.find_networks():
        network.forward = partial(shuffled, network, network.forward)
