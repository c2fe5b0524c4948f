"""Messages and progress bars. Results go to standard output, and notes and warnings to the logger `twoview`."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_logger = logging.getLogger("twoview")
already_warned: set[str] = set()  # the keys of `warn(once=...)`


class _Handler(logging.Handler):
    """Writes to standard error, clear of any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


_logger.addHandler(_Handler())
_logger.setLevel(logging.INFO)
_logger.propagate = False


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print0(message: str) -> None:
    """Print in the first process alone."""
    if _is_first_process():
        tqdm.write(message)
        sys.stdout.flush()


def note(message: str) -> None:
    if _is_first_process():
        _logger.info(message)


def warn(message: str, once: str | None = None) -> None:
    """The first process warns. With `once`, it is about a file that any process may meet: each warns once a key."""
    if once is None and _is_first_process():
        _logger.warning(message)
    elif once is not None and once not in already_warned and _logger.isEnabledFor(logging.WARNING):
        already_warned.add(once)
        _logger.warning(message)


@contextmanager
def quiet() -> Iterator[None]:
    """Drops the notes and warnings of work that is about to be done again."""
    level = _logger.level
    _logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _logger.setLevel(level)


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    words = [" ".join(str(name).splitlines()) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


class _Bar(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        self.delay = 0  # a warning can draw the bar before its delay is over, and tqdm would then never clear it
        return super().display(msg, pos)


def progress(iterable: Any = None, **options: Any) -> tqdm:
    """A progress bar, which short passes never show and which goes easy on log files."""
    options = {"delay": 2, "mininterval": 0.2 if sys.stderr.isatty() else 10, **options}
    return _Bar(iterable, disable=not _is_first_process(), leave=False, dynamic_ncols=True, **options)
