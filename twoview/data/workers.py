"""Reading batches in worker processes: the flat program's `DataLoader`, for data that may be broken or stuck."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from loader import Batches, data_loader
from twoview import cli, console
from twoview.data.unreadable import on_problem, report_unreadable
from utils import UserError, stop_signals


def stream(
    read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int, skipped: set[str] | None = None
) -> Batches:
    """`read` each job, in order. It returns tensors, which go to the device, and their rows. Broken files are named."""
    loader = data_loader(partial(_do, read), jobs, device, workers)
    loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
    with closing(_results(loader)) as results:
        for result in results:
            if isinstance(result, UserError):
                raise result
            if isinstance(result, bytes):
                fix = "enlarge /dev/shm, as by docker run --shm-size=8g"
                console.warn(f"shared memory is full, which slows the workers: {fix}", once="shm")
            tensors, rows, problems = pickle.loads(result) if isinstance(result, bytes) else result
            for problem in problems:
                report_unreadable(problem)
            if skipped is not None:
                skipped.update(problems)
            types = [torch.get_default_dtype() if x.is_floating_point() else x.dtype for x in tensors]  # as networks do
            yield [x.to(device, kind, non_blocking=True) for x, kind in zip(tensors, types, strict=True)], rows


def _do(read: Callable[[Any], Any], job: Any) -> Any:
    """Left to the queue's own thread, a batch that shared memory cannot take would be dropped in silence."""
    problems: list[str] = []
    (context := copy_context()).run(on_problem.set, problems.append)
    tensors, rows = context.run(read, job)
    try:
        for tensor in tensors if get_worker_info() else []:
            tensor.share_memory_()
    except RuntimeError:
        return pickle.dumps((tensors, rows, problems))
    return tensors, rows, problems


def _results(loader: Any) -> Generator[Any, None, None]:
    others = multiprocessing.active_children()
    with ExitStack() as stack:
        with ExitStack() as starting:
            if loader.num_workers and multiprocessing.get_start_method() == "fork":  # until a worker can ignore them
                held = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
                starting.callback(signal.pthread_sigmask, signal.SIG_SETMASK, held)
            results = iter(loader)
        # torch's handler would raise in the middle of a step. Without it, a dead worker is noticed at its next batch.
        if loader.num_workers and hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))
        for worker in set(multiprocessing.active_children()) - set(others) if loader.num_workers else []:
            stack.callback(worker.join)
            stack.callback(worker.kill)  # it ignores SIGTERM, so Python would wait for ever for one that is stuck
        try:
            yield from results
        except (ConnectionError, EOFError, FileNotFoundError) as error:
            if not loader.num_workers or "DataLoader worker" in str(error):  # the user's own code raised it
                raise
            raise RuntimeError(f"DataLoader worker died while it handed a batch over: {error}") from error
        finally:
            del results  # which asks the workers to end


def _start_worker(usual_start: Any, worker: int) -> None:
    def end_with(trainer: Any) -> None:
        trainer.join()
        os._exit(0)

    usual_start(worker)
    cli.ignore_remarks_of_pillow()
    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()
