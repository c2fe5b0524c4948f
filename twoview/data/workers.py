"""Reading batches in worker processes. It guards the flat program's `DataLoader`, so that it cannot hang."""

import multiprocessing
import os
import pickle
import signal
import stat
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from loader import Batches, data_loader
from twoview import cli, console
from twoview.data.unreadable import collecting_problems, report_unreadable
from utils import UserError, stop_signals

_MORE_SHARED_MEMORY = "enlarge /dev/shm, as by docker run --shm-size=8g"


def stream(
    read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int, skipped: set[str] | None = None
) -> Batches:
    """`read` each job in worker processes, in order. It returns tensors, and their rows.

    The tensors are moved to the device, and the broken files are named.
    """
    read = partial(_with_problems, read)
    with ExitStack() as stack:
        results = _started(read, jobs, device, workers, stack) if workers and len(jobs) > 1 else None
        for tensors, rows, problems in results or _unpacked(data_loader(read, jobs, device, 0)):
            for problem in problems:
                report_unreadable(problem)
                if skipped is not None:
                    skipped.add(problem)
            yield [_moved(x, device) for x in tensors], np.array(rows)


def _with_problems(read: Callable[[Any], Any], job: Any) -> tuple[Any, ...]:
    with collecting_problems() as problems:
        return *read(job), problems


def _started(
    read: Callable[[Any], Any], jobs: Any, device: torch.device, count: int, stack: ExitStack
) -> Iterator[Any] | None:
    """The workers' results, or None if there is not even the memory for their queues. They end with the `stack`."""
    loader = data_loader(partial(_packed, read), jobs, device, count)
    loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn, _files_being_read())
    others = multiprocessing.active_children()
    try:
        with _without_worker_alarm(), _holding_signals():
            results: Any = iter(loader)
    except BaseException as error:
        _kill([child for child in multiprocessing.active_children() if child not in others])
        for frame, _ in traceback.walk_tb(error.__traceback__):  # or the half-made iterator's own end would fail too
            if isinstance(half_made := frame.f_locals.get("self"), _MultiProcessingDataLoaderIter):
                half_made._shutdown = True
        if not (isinstance(error, OSError | RuntimeError) and "No space left" in str(error)):
            raise
        console.warn(f"shared memory is full, so there are no workers: {_MORE_SHARED_MEMORY}", once="no workers")
        return None
    stack.callback(_kill, results._workers)
    stack.callback(results._shutdown_workers)
    return _unpacked(results)


def _kill(workers: list[Any]) -> None:
    """They ignore SIGTERM, so Python would wait for ever for one that is stuck."""
    for worker in workers:
        worker.kill()
        worker.join()


def _packed(read: Callable[[Any], Any], job: Any) -> Any:
    """Left to the queue's own thread, a batch that shared memory cannot take would be dropped in silence."""
    result = read(job)
    try:
        for tensor in result[0]:
            tensor.share_memory_()
    except RuntimeError:
        return pickle.dumps(result)
    return result


def _unpacked(results: Iterable[Any]) -> Iterator[Any]:
    try:
        for result in results:
            if isinstance(result, UserError):
                raise result
            if isinstance(result, bytes):
                console.warn(f"shared memory is full, which slows the workers: {_MORE_SHARED_MEMORY}", once="slow")
            yield pickle.loads(result) if isinstance(result, bytes) else result
    except (ConnectionError, EOFError, FileNotFoundError) as error:  # it died while it handed a batch over
        raise RuntimeError(f"DataLoader worker exited unexpectedly: {error}") from error


@contextmanager
def _without_worker_alarm() -> Iterator[None]:
    """DataLoader's signal handler would raise in the middle of a step, when nothing can be saved.

    Without it, a dead worker is noticed within seconds of waiting for its batch.
    """
    was_set, signal_handling._SIGCHLD_handler_set = signal_handling._SIGCHLD_handler_set, True
    try:
        yield
    finally:
        signal_handling._SIGCHLD_handler_set = was_set


@contextmanager
def _holding_signals() -> Iterator[None]:
    """A forked worker is then born with them held, and none can end it before it has begun to ignore them."""
    if multiprocessing.get_start_method() != "fork":  # a fork server would go on holding them for the caller's children
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _files_being_read() -> dict[int, tuple[int, int]]:
    """On Linux: the descriptor, the inode and the offset of each file that is open for reading alone."""
    found = {}
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            if link.is_file() and not link.lstat().st_mode & stat.S_IWUSR:
                found[int(link.name)] = link.stat().st_ino, os.lseek(int(link.name), 0, os.SEEK_CUR)
    return found


def _start_worker(usual_start: Any, files: dict[int, tuple[int, int]], worker: int) -> None:
    usual_start(worker)
    cli.ignore_remarks_of_pillow()

    # Forked workers share each file's offset, so a Dataset that keeps its file open would read the wrong bytes.
    for descriptor, (inode, offset) in files.items():
        with suppress(OSError), open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as own:
            if os.fstat(descriptor).st_ino == inode:
                own.seek(offset)
                os.dup2(own.fileno(), descriptor, inheritable=False)

    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()


def _end_with(trainer: Any) -> None:
    trainer.join()
    os._exit(0)


def _moved(x: Tensor, device: torch.device) -> Tensor:
    """Without a wait for the GPU. Sound and custom views follow torch's default type, as the networks do."""
    x = x.to(torch.get_default_dtype()) if x.is_floating_point() else x
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)
