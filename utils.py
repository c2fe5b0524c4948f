"""Processes, random numbers and schedules. Every collective here does the right thing in a single process too."""

import inspect
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class UserError(ValueError):
    """A mistake of the user's. Its message names the cause and the fix, and a command prints it as one line."""


# Processes. Each holds one shard of the global batch: n of its N rows.


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_rows(N: int) -> slice:
    """This process's shard of N rows. The shards cover every row exactly once."""
    return slice(N * rank() // world_size(), N * (rank() + 1) // world_size())


def gather(x: Tensor) -> Tensor:
    """(n, ...) from each process -> (N, ...), the global batch in rank order. Gradients flow back to their owners.

    n must be the same in every process.
    """
    return _Gather.apply(x) if world_size() > 1 else x


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.contiguous()
        shards = [torch.empty_like(x) for _ in range(world_size())]
        dist.all_gather(shards, x)
        return torch.cat(shards)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every process's loss depends on our rows, so add up all their gradients before taking ours.
        # DistributedDataParallel then divides by the world size, which gives the gradient of the processes' mean loss.
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient[my_rows(len(gradient))]


def all_reduce_mean(x: Tensor) -> Tensor:
    """From each process's mean over its shard, the mean over the global batch."""
    return gather(x[None]).mean(dim=0)


def all_reduce_max(*values: int) -> list[int]:
    """Each value's maximum over the processes, which wait for each other but not for their GPUs."""
    return gather(torch.tensor([values])).amax(dim=0).tolist()


def ddp_options() -> dict[str, Any]:
    """Tells DistributedDataParallel not to broadcast buffers, such as MoCo's queue: each process computes the same."""
    known = inspect.signature(DistributedDataParallel).parameters  # newer versions of torch have renamed the option
    return {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}


# Random numbers. They are functions of the seed and the step, so there is no random state to share or to save.

ORDER_STREAM, VIEWS_STREAM, METHOD_STREAM, DROPOUT_STREAM, ITEM_STREAM = range(5)  # one for each use


def step_rng(seed: int, step: int) -> np.random.Generator:
    """A method's own random numbers, which are the same in every process and after resuming."""
    return np.random.default_rng([seed, step, METHOD_STREAM])


def seed_dropout(seed: int, step: int) -> None:
    """Seed torch's own generators, which dropout and drop-path use, by the step and this process's rank."""
    value = int(np.random.SeedSequence([seed, step, DROPOUT_STREAM, rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)  # torch.manual_seed is slow, as it visits every kind of device
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


# Schedules.


def learning_rate(step: int, total_steps: int, peak: float, warmup_steps: int, decay: str = "cosine") -> float:
    """The learning rate of a step, counted from 0: a linear rise to the peak, then a cosine or a line to 0, or none.

    The rise takes at most a quarter of the steps, so that a shortened run is not all warm-up.
    """
    warmup_steps = min(warmup_steps, total_steps // 4)
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    if decay == "none":
        return peak
    if decay == "linear":
        return peak * (total_steps - step) / (total_steps - warmup_steps)
    return peak * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def cosine_schedule(start: float, end: float, progress: float) -> float:
    """From `start` to `end` along half a cosine, as `progress` goes from 0 to 1."""
    return end - (end - start) * (1 + math.cos(math.pi * progress)) / 2
