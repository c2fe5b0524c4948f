"""Reading batches in worker processes."""

import os
import signal
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from threading import current_thread, main_thread
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from twoview import cli
from twoview.data.unreadable import report_unreadable
from twoview.signals import stop_signals
from utils import UserError

Batch = tuple[list[Tensor], np.ndarray]  # the tensors, and the row of the table that each of their rows came from


def stream(
    read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int, skipped: set[str] | None = None
) -> Generator[Batch, None, None]:
    """`read` each job in worker processes, in order. It returns tensors, their rows, and any broken files' problems.

    The tensors are moved to the device, and the broken files are named.
    """
    loader = DataLoader(
        jobs,
        batch_size=None,
        collate_fn=partial(_or_mistake, read),  # the "dataset" is the list of jobs, and this does one
        num_workers=min(workers, len(jobs) - 1) if jobs else 0,
        pin_memory=device.type == "cuda",
        worker_init_fn=partial(_start_worker, device, torch.get_default_dtype()),
        generator=torch.Generator(),  # or it would draw from the caller's
    )
    with _without_worker_alarm():
        results: Any = iter(loader)
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            tensors, rows, problems = result
            for problem in problems:
                report_unreadable(problem)
                if skipped is not None:
                    skipped.add(problem)
            yield [_widened(x.to(device, non_blocking=loader.pin_memory)) for x in tensors], np.array(rows)
    except (ConnectionError, EOFError, FileNotFoundError) as error:  # it died while it handed a batch over
        raise RuntimeError(f"DataLoader worker exited unexpectedly: {error}") from error
    finally:
        if loader.num_workers:  # they ignore SIGTERM, so after an error Python would wait for them for ever
            results._shutdown_workers()


def _or_mistake(read: Callable[[Any], Any], job: Any) -> Any:
    """Raised in a worker, it would arrive wrapped in that worker's traceback."""
    try:
        return read(job)
    except UserError as mistake:
        return mistake


@contextmanager
def _without_worker_alarm() -> Iterator[None]:
    """DataLoader's signal handler would raise in the middle of a step, when nothing can be saved.

    Without it, a dead worker is noticed within seconds of waiting for its batch.
    """
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    yield
    if handler is not None and current_thread() is main_thread():
        signal.signal(signal.SIGCHLD, handler)


def _start_worker(device: torch.device, dtype: torch.dtype, worker: int) -> None:
    torch.set_default_dtype(dtype)  # which a spawned worker does not inherit
    cli.ignore_remarks_of_pillow()
    if device.type == "cpu" and hasattr(os, "nice"):
        os.nice(10)  # a training thread that loses its core to a worker keeps all the others waiting
    # A signal to the whole job must leave the workers alive until the training process has saved and ends them.
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def one_thread() -> Iterator[None]:
    """As in a worker, so that the work rounds alike with --workers 0."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _widened(x: Tensor) -> Tensor:
    """Sound and custom views follow torch's default type as the networks do."""
    return x.to(torch.get_default_dtype()) if x.is_floating_point() else x
