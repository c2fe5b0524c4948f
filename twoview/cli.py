"""What the commands share: their parser, and errors in one line."""

import argparse
import difflib
import math
import os
import shlex
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from twoview import console, hardware
from twoview.console import flag
from utils import UserError

CACHE_GB = 10.0
Options = argparse.Namespace  # all that a command or a call was given, as attributes


class Parser(argparse.ArgumentParser):
    """Turns flags, or a program's keywords, into `Options`. It has the hardware flags, and reports in one line."""

    def __init__(self, description: str | None, computes: bool = True) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.allow_abbrev = False
        self.set_defaults(backbone=None, transform=None, eval_transform=None)  # which only a program can give
        if not computes:
            return
        self.hardware = self.add_argument_group("hardware")
        add, where = self.hardware.add_argument, "$TWOVIEW_CACHE or ~/.cache/twoview"
        workers = f"processes that decode files; no result depends on it (default: {hardware.usual_workers()})"
        cache = f"disk space for the cache in {where}; 0 for none; no result depends on it (default: {CACHE_GB:g})"
        add("--device", type=str, default="auto", help="cpu, cuda, cuda:N or mps (default: cuda if there is one)")
        add("--workers", type=number(int, 0, 1024), metavar="N", default=hardware.usual_workers(), help=workers)
        add("--cache-gb", type=number(float, 0), metavar="GB", default=CACHE_GB, help=cache)

    def error(self, message: str) -> NoReturn:
        if "--local-rank" in message or "--local_rank" in message:
            raise UserError("--local-rank comes from torch.distributed.launch: start the script with torchrun instead")
        raise UserError(f"{message}; see --help")

    def parse_keywords(self, **keywords: Any) -> Options:
        """Each keyword is checked as its flag is. None stands for the default."""
        actions = {action.dest: action for action in self._actions if action.dest != "help"}
        values = {name: action.default for name, action in actions.items() if action.default is not argparse.SUPPRESS}
        for name, value in keywords.items():
            if name not in actions and name not in self._defaults:
                close = difflib.get_close_matches(name.replace("learning_rate", "lr"), actions, n=1, cutoff=0.75)
                raise UserError(f"there is no setting {name}" + (f": did you mean {close[0]}?" if close else ""))
            if value is not None:
                values[name] = _checked(actions[name], value) if name in actions else value
        return Options(**self._defaults | values)


def _checked(action: argparse.Action, value: Any) -> Any:
    """A keyword's value, as its flag would hold it."""
    if action.nargs == 0:
        if value not in (True, False):
            raise UserError(f"{flag(action.dest)} is True or False, and not {value!r}")
        return bool(value)
    if action.nargs is None:
        return _checked_one(action, value)
    if isinstance(value, dict):  # columns
        value = [f"{kind}={heading}" for kind, heading in value.items()]
    values = list(value) if np.ndim(value) else [value]
    if not values or action.nargs not in ("+", len(values)):
        raise UserError(f"{flag(action.dest)} takes {action.nargs if values else 'some'} values, and not {value!r}")
    return [_checked_one(action, each) for each in values]


def _checked_one(action: argparse.Action, value: Any) -> Any:
    if action.choices and value not in list(action.choices):
        raise UserError(f"{flag(action.dest)} is one of {', '.join(action.choices)}, and not {value!r}")
    try:
        return action.type(value) if callable(action.type) else value
    except argparse.ArgumentTypeError as error:
        raise UserError(f"{flag(action.dest)}: {error}") from None
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{flag(action.dest)} cannot be {' '.join(repr(value).split())[:60]}") from None


def number(kind: type, low: float, high: float = math.inf, above: bool = False) -> Callable[[Any], Any]:
    """A parser of finite numbers from `low` (or from just `above` it) to `high`."""

    def parse(text: Any) -> Any:
        value = kind(text)
        if not abs(value) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a finite number, not {text}")
        if isinstance(text, bool) or (kind is int and not isinstance(text, str) and value != text):
            raise ValueError(text)
        if not low <= value <= high or (above and value == low):
            bounds = f"above {low}" if above else f"at least {low}"
            if high < math.inf:
                bounds += f" and at most {high:,}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__  # for argparse's "invalid int value"
    return parse


def checkpoint(text: str | os.PathLike[str]) -> Path:
    """A run's folder stands for its checkpoint."""
    path = Path(os.path.expanduser(text))
    return path / "checkpoint.pt" if path.is_dir() else path


def command(script: str, *arguments: object) -> str:
    """What to type to run one of the scripts, in a checkout or from an installed package."""
    words = [sys.executable if Path(sys.executable).name not in ("python", "python.exe") else "python", script]
    if sys.prefix != sys.base_prefix and "VIRTUAL_ENV" not in os.environ:  # an environment that is not activated
        words[0] = sys.executable
    if (launched := Path(sys.argv[0])).name.startswith("twoview-"):
        words = [str(launched.with_name("twoview-" + Path(script).stem.removeprefix("linear_")))]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([*words, *map(str, arguments)])


def ignore_remarks_of_pillow() -> None:
    """They are on odd metadata, and do not name the file. This is for our own processes, and never a caller's."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


@contextmanager
def one_line_errors(out_of_memory: str) -> Iterator[None]:
    """End without a traceback when the cause is the user's or the machine's. `out_of_memory` is the fix for that."""
    try:
        with console.call(is_from_python=False), warnings.catch_warnings():
            ignore_remarks_of_pillow()
            yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except OSError as error:
        raise SystemExit(f"error: {error}") from None
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise SystemExit(f"error: out of memory: {out_of_memory}") from None
        if str(error).startswith("DataLoader worker"):
            raise SystemExit("error: a worker died, as when memory or /dev/shm runs out: lower --workers") from None
        raise
    except UserError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # the first process most likely has the same error: let it speak, and torchrun end us
        raise SystemExit(f"error: {error}") from None
