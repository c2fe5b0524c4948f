"""Files that cannot be decoded."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from twoview import console
from utils import UserError

_SKIPPING = "skipping "
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)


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
        problems = _collected.get()
        report_unreadable(str(error)) if problems is None else problems.append(str(error))


@contextmanager
def collecting_problems() -> Iterator[list[str]]:
    """For a worker, whose process cannot know which files the others have named."""
    problems: list[str] = []
    token = _collected.set(problems)
    try:
        yield problems
    finally:
        _collected.reset(token)


def report_unreadable(problem: str) -> None:
    """Name a skipped file once in each process that meets it. `problem` is an `UnreadableError`'s message."""
    console.warn(_SKIPPING + problem, once=_SKIPPING + problem)


def skipped_files() -> set[str]:
    """The problems of those that this process has named in this command or call."""
    return {key.removeprefix(_SKIPPING) for key in console.already_said() if key.startswith(_SKIPPING)}
