"""What a call from Python needs that a command does not: leaving no trace, and workers that can be started."""

import io
import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from config import Parser
from twoview import console, randomness
from twoview.data.python_data import is_plain, own_copy
from utils import UserError


@contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    """The caller's random state, current GPU and cuDNN choice are put back. Its autocast and no_grad have no say."""
    benchmark = torch.backends.cudnn.benchmark
    try:
        with (
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            randomness.restored(device),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False, cache_enabled=True),
        ):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


def workers_for(keywords: dict[str, Any]) -> int:
    """A forked worker shares the caller's open files. Any other imports its script, and gets its objects by pickle."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    given, data = keywords.get("workers"), (keywords.get("data"), keywords.get("eval_data"))
    if given is None:
        if not is_plain(data):
            console.note("Your Dataset is read in this process: workers=N reads it in parallel")
        return Parser(None).get_default("workers") if method == "fork" and is_plain(data) else 0
    for name in ("transform", "eval_transform", "data", "eval_data") if given and method != "fork" else ():
        try:
            _Trial(io.BytesIO()).dump(keywords.get(name))
        except Exception as error:  # pickle raises many kinds
            fix = "define it at the top of a module, or use workers=0"
            raise UserError(f"the {name} cannot be sent to a spawned worker ({error}): {fix}") from None
    if given and not is_plain(data) and own_copy(data) is None:
        console.warn("your Dataset holds something open, so it gets no workers: open that at its first item instead")
        return 0
    return given


class _Trial(pickle.Pickler):
    """Pickles as a worker's start would, but for the arrays, and refuses what was defined in a program with no file."""

    def persistent_id(self, thing: Any) -> str | None:
        if getattr(thing, "__module__", None) == "__main__" and not hasattr(sys.modules["__main__"], "__file__"):
            raise pickle.PicklingError("it is from a notebook")
        return "array" if isinstance(thing, np.ndarray | torch.Tensor) else None
