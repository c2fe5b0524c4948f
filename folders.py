"""A run's folder: finding a new one, and making sure that one live run has it to itself."""

import errno
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cli
import layouts
import media
from cli import UserError


def new_folder(method: str) -> Path:
    """runs/METHOD-1, or the next number that no other run has taken."""
    number = 1
    while True:
        try:
            (folder := Path("runs", f"{method}-{number}")).mkdir(parents=True)
            return folder
        except FileExistsError:
            number += 1


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Hold the folder's lock. The system frees it when this process ends, however that happens.

    It is a POSIX record lock, which works over NFS, and which the loader's workers do not inherit.
    """
    out.mkdir(parents=True, exist_ok=True)
    with open(out / layouts.RUN_LOCK, "ab") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UserError(f"another run is training in {out}: stop it first, or choose another --out") from None
            cli.warn(f"{out} cannot be locked ({error.strerror}), so take care to start only one run in it")
        yield


def check_not_live(out: Path) -> None:
    """An early refusal, before the data is read."""
    if (out / layouts.RUN_LOCK).exists():
        with cli.quiet(), locked(out):
            pass


def stamp(out: Path | None) -> list[int]:
    """Changes whenever a run writes to the folder."""
    files = [out / "checkpoint.pt", out / "metrics.jsonl"] if out else []
    return [file.stat().st_mtime_ns for file in files if file.is_file()]


def check_apart(out: Path | None, data: str | None) -> None:
    """A run's own folder inside the data is never read as data. So it must not be one that holds any."""
    if not (out and data and out.is_dir() and Path(data).is_absolute()):
        return
    root = Path(data).parent if layouts.is_table(data) else Path(data)
    if not out.resolve().is_relative_to(root) or (out.resolve() != root and (out / layouts.RUN_LOCK).exists()):
        return
    files = (file for file in layouts.walk(str(out)) if file not in ("views.png", "neighbours.png"))
    if any(file.lower().endswith(media.IMAGE_SUFFIXES + media.AUDIO_SUFFIXES) for file in files):
        raise UserError(f"--out {out} holds files of {data}: give the run a new folder of its own")
