"""Notes and warnings that are said once or not at all, and that spell a setting as a command or a program does."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from utils import UserError, is_first_process, logger

_is_quiet = ContextVar("quiet", default=False)
from_python = ContextVar("from_python", default=False)  # whether this is a call from a program, and no command
_said: ContextVar[set[str]] = ContextVar("said")  # the keys of what is said once, in this command or call
_FLAG = re.compile(r"(?<![^\s(])--([a-z][a-z-]*)( (?=\d))?")


def _in_keywords(message: str) -> str:
    """The flat program's messages name flags. In a call from a program, `--batch-size 8` becomes `batch_size=8`."""
    if not from_python.get():
        return message
    return _FLAG.sub(lambda found: found[1].replace("-", "_") + "=" * bool(found[2]), message)


def _is_shown(record: logging.LogRecord) -> bool:
    record.msg = _in_keywords(record.msg)
    return not _is_quiet.get()


logger.addFilter(_is_shown)


def note(message: str, once: str | None = None) -> None:
    if is_first_process() and _is_new(once):
        logger.info(message)


def warn(message: str, once: str | None = None) -> None:
    """The first process warns. With `once`, it is about a file that any process may meet: each warns once a key."""
    if (once or is_first_process()) and _is_new(once):
        logger.warning(message)


def _is_new(key: str | None) -> bool:
    if key is None or key in already_said() or _is_quiet.get():
        return key is None
    already_said().add(key)
    return True


def already_said() -> set[str]:
    return _said.get(set())


@contextmanager
def call(is_from_python: bool) -> Iterator[None]:
    """One command, or one call from a program. Nothing that it has said is remembered afterwards."""
    tokens = from_python.set(is_from_python), _said.set(set())
    try:
        yield
    except UserError as error:
        error.args = (_in_keywords(str(error)),)
        raise
    finally:
        from_python.reset(tokens[0])
        _said.reset(tokens[1])


def flag(name: str, value: Any = None) -> str:
    """A setting as this user writes it: `--batch-size 8` in a command, and `batch_size=8` in a program."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if from_python.get():
        return name if value is None else f"{name}={value!r}"
    dashed = name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return f"--no-{dashed}" if value is False else f"--{dashed}"
    return f"--{dashed} {short(value)}"


def short(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(short, value))
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


@contextmanager
def quiet() -> Iterator[None]:
    """Drops this thread's notes and warnings, for work that is about to be done again."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    words = [" ".join(str(name).splitlines()) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")
