"""What a call from Python needs that a command does not: keywords for flags, and leaving no trace in the program."""

import argparse
import difflib
import io
import multiprocessing
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from twoview import console, hardware, randomness
from twoview.own import Own
from utils import UserError


def parse(parser: argparse.ArgumentParser, keywords: dict[str, Any], *positional: str) -> argparse.Namespace:
    """The keywords go through the command's own parser, so they are checked as its flags are. None is the default."""
    actions = {action.dest: action for action in parser._actions if action.option_strings and action.dest != "help"}
    words = []
    for name, value in keywords.items():
        if name not in actions:
            close = difflib.get_close_matches(name.replace("learning_rate", "lr"), actions, n=1, cutoff=0.75)
            raise UserError(f"there is no setting {name}" + (f": did you mean {close[0]}?" if close else ""))
        words += [] if value is None else _words(actions[name], value)
    try:
        return parser.parse_args([*words, *(["--", *positional] if positional else [])])
    except UserError as error:
        raise UserError(str(error).removeprefix("argument ").removesuffix("; see --help")) from None


def _words(action: argparse.Action, value: Any) -> list[str]:
    flag, *opposite = action.option_strings
    if action.nargs == 0:
        if value not in (True, False):
            raise UserError(f"{flag} is True or False, and not {value!r}")
        return [flag] if value else opposite
    if isinstance(value, dict):  # columns
        value = [f"{kind}={heading}" for kind, heading in value.items()]
    if isinstance(value, list | tuple | np.ndarray):
        return [flag, *(np.format_float_positional(x) if isinstance(x, float) else str(x) for x in value)]
    return [f"{flag}={value}"]


@contextmanager
def in_keywords() -> Iterator[None]:
    """Errors name the keywords, and not the flags."""
    try:
        with console.turned_on(console.from_python):
            yield
    except UserError as error:
        text = str(error).strip().splitlines()[-1].removeprefix(f"{UserError.__module__}.UserError: ")  # a worker's
        text = re.sub(r"(?<![\w/\\-])--no-([a-z-]+)", r"--\1=False", text.replace("add --resume", "add resume=True"))
        error.args = (re.sub(r"(?<![\w/\\-])--([a-z][a-z-]*)", lambda flag: flag[1].replace("-", "_"), text),)
        raise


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


def workers_for(own: Own, given: int | None) -> int:
    """A worker that is not forked imports the caller's script again, and gets its objects by pickle. So ask first."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if given is None:
        return hardware.usual_workers() if method == "fork" else 0
    if given and method != "fork":
        for name in "transform", "eval_transform", "data", "eval_data":
            _check_travels(name, getattr(own, name))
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
