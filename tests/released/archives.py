"""The releases' archives, each unpacked once, when a test first needs it."""

import functools
import shutil
import tempfile
from pathlib import Path

FIRST, SECOND, THIRD, FOURTH = "8a66019", "88d819e", "28f4fc9", "199f035"  # of formats 1 to 4
SECOND_TABLES = f"{SECOND}-tables"
_UNPACKED = tempfile.TemporaryDirectory()


@functools.cache
def old(name):
    """The folder of an archive. Tests share it, so copy a run before a command writes into it."""
    folder = Path(_UNPACKED.name, name).resolve()
    shutil.unpack_archive(Path(__file__).with_name(f"{name}.tar.xz"), folder, filter="data")
    return folder


def copy_of_run(release, name, to):
    return shutil.copytree(old(release) / "stopped" / name, to)
