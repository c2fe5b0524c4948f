"""Sharing data and files between the nodes of a run. Outside `utils.processes`, each process acts alone."""

import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from twoview.console import flag
from utils import UserError, gather_objects, on_rank_zero, rank, side_group


@contextmanager
def alone() -> Iterator[None]:
    token = side_group.set(None)
    try:
        yield
    finally:
        side_group.reset(token)


def _node() -> tuple[str, str | None]:
    return socket.gethostname(), os.environ.get("GROUP_RANK")


def check_own_devices(device: torch.device) -> None:
    places = gather_objects((_node(), os.environ.get("CUDA_VISIBLE_DEVICES"), str(device)))
    if device.type != "cpu" and len(set(places)) < len(places):
        raise UserError(f"the processes cannot share {device}: under torchrun, use {flag('device', device.type)}")


def check_same_data(count: int | None, signature: int | None) -> None:
    """The first process splits the data for all, so they must have the same. A process with nothing to add has None."""
    first, *others = gather_objects((count, signature))
    for number, theirs in enumerate(others, start=1):
        if theirs not in (first, (None, None)):
            counts = f"{theirs[0]:,} items and {first[0]:,}"
            fix = "give all the same items in the same order, and seed any random split"
            raise UserError(f"process {number} has other data than process 0 ({counts}): {fix}")


@contextmanager
def on_each_node(path: Path) -> Iterator[Path]:
    """Rank 0's file, where this process can open it. Each other node gets one temporary copy."""
    nodes, me = gather_objects(_node()), rank() if side_group.get() else 0
    first_here = nodes.index(_node())
    if len(set(nodes)) == 1:
        yield on_rank_zero(path.absolute)
        return
    with tempfile.TemporaryDirectory() as scratch:
        mine = Path(scratch, path.name) if me else path.absolute()
        with open(mine, "wb" if me else "rb") as file:
            while piece := on_rank_zero(lambda: file.read(2**26)):
                if me == first_here != 0:
                    file.write(piece)
        yield gather_objects(mine)[first_here]
        gather_objects(None)  # all have opened it
