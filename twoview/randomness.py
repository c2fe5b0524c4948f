"""The process's own random generators, which the user's code draws from and the calling program owns."""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

ITEM_STREAM = 4  # follows the streams in utils.py
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a worker could be born waiting for a thread that it does not have
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@contextmanager
def restored(device: torch.device | None = None) -> Iterator[None]:
    """Afterwards the generators of torch, NumPy and `random` are as they were, and so are those of the GPUs in use."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    if device and device.type == "cpu" and torch.cuda.is_initialized():  # `utils.seed_dropout` seeds that one too
        device = torch.device("cuda", torch.cuda.current_device())
    gpus = [device] if device and device.type != "cpu" else []
    try:
        with torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def borrowed() -> Iterator[None]:
    """`restored`, for short work that threads then take turns at."""
    with _lock, restored():
        yield


def seed_all(*key: int) -> None:
    """Make the three generators a function of these numbers."""
    for_torch, for_numpy, for_python = np.random.SeedSequence(key).generate_state(3).tolist()
    torch.default_generator.manual_seed(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)
