"""Joining the processes that torchrun started, and sharing work between them that is no part of a step."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from utils import UserError, rank, world_size

# For waiting while one process downloads or lists files. A training step keeps torch's timeout, which ends a hang.
_patient: dict[str, Any] = {}
_starts = itertools.count()


def start_processes(device: torch.device) -> None:
    """Join the other processes, if torchrun started any. CPU tensors always travel by gloo."""
    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        store, my_rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"twoview-{next(_starts)}", store)  # a program's second run must not meet stale keys
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=size)
        _patient["group"] = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    elif "WORLD_SIZE" not in os.environ and _started_as_one_of_several_tasks():
        raise UserError(
            "this is one of several tasks, which would all train the same run alone: start one task on each node, "
            "with torchrun (docs/scaling.md has the script). For separate runs, set WORLD_SIZE=1"
        )


def _started_as_one_of_several_tasks() -> bool:
    """By srun or mpirun. SLURM_NTASKS would not tell, as a batch script's single process has it too."""
    tasks = max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    return tasks > 1 or int(os.environ.get("SLURM_PROCID", 0)) > 0


def stop_processes() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    _patient.clear()


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """For a call from a program, which may have joined its processes itself."""
    if dist.is_initialized():
        yield
        return
    start_processes(device)
    try:
        yield
    finally:
        stop_processes()


def gather_objects(value: Any) -> list[Any]:
    """Every process's value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, **_patient)
    return values


def check_same_data(count: int | None, signature: int | None) -> None:
    """The first process splits the data for all, so they must have the same. A process with nothing to add has None."""
    first, *others = gather_objects((count, signature))
    for number, theirs in enumerate(others, start=1):
        if theirs not in (first, (None, None)):
            raise UserError(
                f"process {number} has other data than process 0 ({theirs[0]:,} items and {first[0]:,}): give all the "
                "same items in the same order, and seed any random split"
            )


def on_rank_zero(action: Callable[[], Any]) -> Any:
    """Only rank 0 does it. Every process gets the result, or ends with the same error."""
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [action()]
        except UserError as error:
            outcome = [error]
    if world_size() > 1:
        dist.broadcast_object_list(outcome, **_patient)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def in_turns(action: Callable[[], Any]) -> Any:
    """Rank 0 does it, then each other node's first process, then the rest. So one process fills each disk's cache."""
    my_turn = min(rank(), 1) if os.environ.get("LOCAL_RANK", "0") == "0" else 2
    result = failure = None
    for turn in range(3):
        try:
            result = action() if turn == my_turn else result
        except UserError as error:
            failure = error
        if failures := [error for error in gather_objects(failure) if error]:
            raise failures[0]
    return result
