"""Which images a network sees together: the global batch, fixed groups, or one micro-batch.

All of it is applied to a finished model from outside, and none of it changes a state-dict key.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from utils import gather, world_size


class _CustomBatchNorm(_BatchNorm):
    """Batch norm whose subclass decides what the batch is during training."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float

    def __init__(self, plain: _BatchNorm) -> None:
        super().__init__(plain.num_features, plain.eps, plain.momentum, plain.affine)
        self._parameters, self._buffers, self._modules = plain._parameters, plain._buffers, plain._modules

    def forward(self, x: Tensor) -> Tensor:
        x = self._with_own_statistics(x) if self.training and self.is_special(x) else super().forward(x)
        for layer in self.children():  # timm keeps the activation inside the norm layer
            x = layer(x)
        return x

    def is_special(self, x: Tensor) -> bool:
        """Whether plain batch norm would not do."""
        return True

    def _with_own_statistics(self, x: Tensor) -> Tensor:
        output, mean, var = self.normalize(x)
        torch._foreach_lerp_([self.running_mean, self.running_var], [mean.detach(), var.detach()], self.momentum)
        self.num_batches_tracked += 1
        return output

    def _check_input_dim(self, input: Tensor) -> None:
        """Vectors and maps are both welcome."""

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the mean and unbiased variance for the running statistics."""
        raise NotImplementedError


class _GlobalBatchNorm(_CustomBatchNorm):
    """Statistics over all processes: `nn.SyncBatchNorm` for the CPU, which that class refuses."""

    @torch.compiler.disable
    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        values = x.movedim(1, -1).to(self.running_mean.dtype)
        rows = values.flatten(0, -2)  # (count, C)
        my_mean = rows.mean(dim=0)
        means, variances = gather(torch.stack([my_mean, (rows - my_mean).square().mean(dim=0)])[None]).unbind(dim=1)
        mean = means.mean(dim=0)
        var = (variances + (means - mean).square()).mean(dim=0)
        output = (values - mean) * torch.rsqrt(var + self.eps)
        if self.affine:
            output = output * self.weight + self.bias
        count = len(rows) * world_size()
        return output.to(x.dtype).movedim(-1, 1), mean, var * count / (count - 1)


class _GroupedBatchNorm(_CustomBatchNorm):
    """Separate statistics for each run of `group_size` images, as if each had a GPU of its own."""

    def __init__(self, plain: _BatchNorm, group_size: int) -> None:
        super().__init__(plain)
        self.group_size = group_size
        self.fold = False

    def is_special(self, x: Tensor) -> bool:
        """A process or a micro-batch with only one group needs plain batch norm, and none of the copies below."""
        return len(x) >= 2 * self.group_size

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        n_groups = len(x) // self.group_size
        if self.fold and len(x) % n_groups == 0:
            return self._folded(x, n_groups)
        groups = _split_evenly(x, n_groups)
        # With momentum 1, batch_norm leaves each group's own statistics in these.
        means, variances = ([torch.zeros_like(self.running_mean) for _ in groups] for _ in range(2))
        outputs = [
            F.batch_norm(group, mean, var, self.weight, self.bias, training=True, momentum=1.0, eps=self.eps)
            for group, mean, var in zip(groups, means, variances, strict=True)
        ]
        return torch.cat(outputs), torch.stack(means).mean(dim=0), torch.stack(variances).mean(dim=0)

    def _folded(self, x: Tensor, n_groups: int) -> tuple[Tensor, Tensor, Tensor]:
        """The same in one call: G groups of n images lie side by side, as n images with G C channels."""
        folded = torch.cat(x.chunk(n_groups), dim=1)
        weight, bias = (self.weight.repeat(n_groups), self.bias.repeat(n_groups)) if self.affine else (None, None)
        statistics = self.running_mean.new_zeros(2, n_groups * self.num_features)
        output = F.batch_norm(folded, statistics[0], statistics[1], weight, bias, True, momentum=1.0, eps=self.eps)
        mean, var = statistics.unflatten(1, (n_groups, -1)).mean(dim=1)
        return torch.cat(output.chunk(n_groups, dim=1)), mean, var


def _split_evenly(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    """`tensor_split`, but with one cheap backward pass for all the parts."""
    return x.split([(len(x) + i) // parts for i in range(parts)])


def _replace_batch_norm(model: nn.Module, replace: Callable[[Any], nn.Module]) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d) and not hasattr(layer, "frozen"):
            model.set_submodule(name, replace(layer))


def group_batch_norm(model: nn.Module, group_size: int) -> nn.Module:
    """Make the model normalise each run of `group_size` images separately. These layers are never made global."""
    _replace_batch_norm(model, lambda layer: _GroupedBatchNorm(layer, group_size))
    return model


def fold_groups(model: nn.Module) -> None:
    """Make grouped batch norm take one call for all groups. Only the rounding changes."""
    for layer in model.modules():
        if isinstance(layer, _GroupedBatchNorm):
            layer.fold = True


def global_batch_norm(model: nn.Module, device: torch.device) -> None:
    """Normalise over the batches of all processes together."""

    def replace(layer: _BatchNorm) -> nn.Module:
        is_plain = not list(layer.children())  # nn.SyncBatchNorm would drop timm's activation
        return (
            nn.SyncBatchNorm.convert_sync_batchnorm(layer)
            if device.type == "cuda" and is_plain
            else _GlobalBatchNorm(layer)
        )

    if world_size() > 1:
        _replace_batch_norm(model, replace)


def freeze_statistics(model: nn.Module) -> None:
    """Make batch norm keep its running statistics, and normalise by them in training too."""
    for layer in model.modules():
        if isinstance(layer, _BatchNorm):
            layer.eval()
            vars(layer).update(frozen=True, train=partial(_stay_as_it_is, layer))


def _stay_as_it_is(layer: nn.Module, mode: bool = True) -> nn.Module:
    return layer


def _batch_norm_buffers(model: nn.Module) -> list[Tensor]:
    live = (layer for layer in model.modules() if isinstance(layer, _BatchNorm) and not hasattr(layer, "frozen"))
    return [buffer for layer in live for buffer in layer.buffers()]


def average_statistics(model: nn.Module) -> None:
    """Give every process the mean of all processes' running statistics, which groups and micro-batches set apart."""
    if world_size() > 1 and (buffers := [b for b in _batch_norm_buffers(model) if b.is_floating_point()]):
        mean = gather(torch.cat(buffers)[None]).mean(dim=0)
        torch._foreach_copy_(buffers, mean.split([len(b) for b in buffers]))


def remember_statistics(model: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the running statistics back as they are now."""
    saved = [(buffer, buffer.clone()) for buffer in _batch_norm_buffers(model)]

    def restore() -> None:
        for buffer, value in saved:
            buffer.data.copy_(value)  # through .data, or autograd takes it for a change to a saved input

    return restore


class OverflowGuard:
    """Made before a step, it tells afterwards whether fp16 overflowed, and can put the running statistics back."""

    def __init__(self, model: nn.Module, scaler: torch.amp.GradScaler) -> None:
        self._scaler, self._scale = scaler, scaler.get_scale()  # without fp16 this is 1, and waits for nothing
        self.undo_statistics = remember_statistics(model) if scaler.is_enabled() else lambda: None

    def happened(self) -> bool:
        return self._scaler.get_scale() < self._scale  # the scaler lowers its scale when it skips a step


def use_micro_batches(network: nn.Module, size: int) -> None:
    """Make the network take at most `size` rows at a time, and keep nothing but its outputs.

    The loss still gets the whole batch. The backward pass runs each micro-batch forward once more.
    """
    forward = network.forward

    @contextmanager
    def second_pass() -> Iterator[None]:
        restore = remember_statistics(network)  # the first pass has moved them already
        try:
            yield
        finally:
            restore()

    def in_micro_batches(x: Any, *more: Any, **options: Any) -> Any:
        if more or options or not isinstance(x, Tensor) or not network.training:
            return forward(x, *more, **options)  # evaluation, or a call that is not one batch of rows
        with _no_weight_cache():
            outputs = [
                checkpoint(forward, part, use_reentrant=False, context_fn=lambda: (nullcontext(), second_pass()))
                for part in _split_evenly(x, math.ceil(len(x) / size))
            ]
        if isinstance(outputs[0], Tensor):
            return torch.cat(outputs)
        return tuple(torch.cat(parts) for parts in zip(*outputs, strict=True))

    network.forward = in_micro_batches


@contextmanager
def _no_weight_cache() -> Iterator[None]:
    """If micro-batches shared autocast's half-precision copy of a weight, their gradients would add up in half too."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def compile_network(network: nn.Module) -> None:
    """`torch.compile` for training. Evaluation, with its other shapes, stays eager, and so compiles nothing.

    Each shape gets a graph of its own, as a dynamic one would differ between a micro-batch's two passes.
    """
    eager, compiled = network.forward, torch.compile(network.forward, dynamic=False)
    torch._dynamo.config.recompile_limit = 64  # the networks share nn.Sequential's code, and so this limit
    network.forward = lambda *inputs, **options: (compiled if network.training else eager)(*inputs, **options)
