"""The package's parser: the flat program's, which also takes a program's keywords."""

import argparse
import difflib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from config import Parser, Range
from twoview import console
from twoview.console import flag
from utils import UserError

CACHE_GB = 10.0
Options = argparse.Namespace  # all that a command or a call was given, as attributes


def extended(parser: Parser) -> Parser:
    """With the options that every command and call of the package has."""
    cache = f"disk space for the cache; 0 for none; no result depends on it (default: {CACHE_GB:g})"
    parser.add_argument("--help-all", action="help", help="show all the flags, with the package's")
    parser.add_argument("--cache-gb", type=Range(float, 0), metavar="GB", default=CACHE_GB, help=cache)
    parser.set_defaults(backbone=None, transform=None, eval_transform=None, opened={})  # which only a program can give
    parser.epilog = None
    return parser


def actions_of(parser: Parser) -> dict[str, argparse.Action]:
    return {action.dest: action for action in parser._actions if not action.dest.startswith("help")}


def parse_keywords(parser: Parser, **keywords: Any) -> Options:
    """Each keyword is checked as its flag is. None stands for the default."""
    actions, objects = actions_of(parser), dict.fromkeys(["backbone", "transform", "eval_transform"])
    values = {name: action.default for name, action in actions.items() if action.default is not argparse.SUPPRESS}
    for name, value in keywords.items():
        if name not in actions and name not in objects:
            close = difflib.get_close_matches(name.replace("learning_rate", "lr"), actions, n=1, cutoff=0.75)
            raise UserError(f"there is no setting {name}" + (f": did you mean {close[0]}?" if close else ""))
        if value is not None:
            values[name] = _checked(actions[name], value) if name in actions else value
    return Options(**objects | values)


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
        if isinstance(action.type, Range) and not isinstance(value, str):
            is_cut = action.type.kind is int and int(value) != value
            if isinstance(value, bool) or is_cut:
                raise ValueError(value)
        return action.type(value) if callable(action.type) else value
    except argparse.ArgumentTypeError as error:
        raise UserError(f"{flag(action.dest)}: {error}") from None
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"{flag(action.dest)} cannot be {' '.join(repr(value).split())[:60]}") from None


def ignore_remarks_of_pillow() -> None:
    """They are on odd metadata, and do not name the file. This is for our own processes, and never a caller's."""
    warnings.filterwarnings("ignore", module=r"PIL\.")


@contextmanager
def command() -> Iterator[None]:
    with console.call(is_from_python=False), warnings.catch_warnings():
        ignore_remarks_of_pillow()
        yield
