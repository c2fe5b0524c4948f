"""The releases' archives, each unpacked once, when a test first needs it."""

import functools
import shutil
import tempfile
from pathlib import Path

FIRST, SECOND, THIRD = "8a66019", "88d819e", "28f4fc9"  # of formats 1, 2 and 3
SECOND_TABLES = f"{SECOND}-tables"
_UNPACKED = tempfile.TemporaryDirectory()


@functools.cache
def old(name):
    """The folder of an archive. Tests share it, so copy a run before a command writes into it."""
    folder = Path(_UNPACKED.name, name).resolve()
    shutil.unpack_archive(Path(__file__).with_name(f"{name}.tar.xz"), folder, filter="data")
    return folder


def without_pictures(run):
    """A run's first evaluation would take most of its time to draw these."""
    for name in "neighbours.png", "confusion.png":
        (run / name).touch()
    return run


def copy_of_run(release, name, to):
    return without_pictures(shutil.copytree(old(release) / "stopped" / name, to))
