"""Files that cannot be decoded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from twoview import console
from utils import UserError

_SKIPPING = "skipping "
on_problem: ContextVar[Callable[[str], None]] = ContextVar("on_problem")  # a worker passes them to its trainer


class UnreadableError(UserError):
    """The message names the file and what is wrong with it."""


@contextmanager
def naming_errors(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # decoders raise many kinds on damaged data
        raise UnreadableError(f"{path}: {error}") from None


@contextmanager
def skipping_unreadable() -> Iterator[None]:
    try:
        yield
    except UnreadableError as error:
        on_problem.get(report_unreadable)(str(error))


def report_unreadable(problem: str) -> None:
    """Name a skipped file once in each process that meets it. `problem` is an `UnreadableError`'s message."""
    console.warn(_SKIPPING + problem, once=_SKIPPING + problem)


def skipped_files() -> set[str]:
    """The problems of those that this process has named in this command or call."""
    return {key.removeprefix(_SKIPPING) for key in console.already_said() if key.startswith(_SKIPPING)}
