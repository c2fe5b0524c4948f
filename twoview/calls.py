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
from twoview import randomness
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
            _outside_autocast(device),
        ):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


@contextmanager
def _outside_autocast(device: torch.device) -> Iterator[None]:
    """Turning it off is not enough: torch keeps its half-precision copies of weights until the outermost block ends.

    So inside any block, even a disabled one, every step would compute with the weights of the first.
    """
    with torch.autocast(device.type, enabled=False, cache_enabled=True):
        blocks = 1
        while torch.autocast_decrement_nesting() > 0:
            blocks += 1
        try:
            yield
        finally:
            for _ in range(blocks):
                torch.autocast_increment_nesting()


def workers_for(keywords: dict[str, Any]) -> int:
    """A worker that is not forked imports the caller's script again, and gets its objects by pickle. So ask first."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if (given := keywords.get("workers")) is None:
        return Parser(None).get_default("workers") if method == "fork" else 0
    if given and method != "fork":
        for name in "transform", "eval_transform", "data", "eval_data":
            _check_travels(name, keywords.get(name))
    return given


def _check_travels(name: str, thing: Any) -> None:
    fix = "define it at the top of a module, or use workers=0"
    try:
        _Trial(io.BytesIO()).dump(thing)
    except UserError:
        raise UserError(f"a spawned worker cannot import the {name} from a notebook: {fix}") from None
    except Exception as error:  # pickle raises many kinds
        raise UserError(f"the {name} cannot be sent to a spawned worker ({error}): {fix}") from None


class _Trial(pickle.Pickler):
    """Pickles as a worker's start would, but for the arrays, and refuses what was defined in a program with no file."""

    def persistent_id(self, thing: Any) -> str | None:
        if getattr(thing, "__module__", None) == "__main__" and not hasattr(sys.modules["__main__"], "__file__"):
            raise UserError
        return "array" if isinstance(thing, np.ndarray | torch.Tensor) else None
