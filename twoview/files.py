"""Choosing files to write, so that nothing of the user's is lost."""

import itertools
import os
from pathlib import Path

from utils import UserError


def check_new_files(*paths: Path | None) -> None:
    """Refuse, before the work starts, outputs that exist, that cannot be written or that share a name."""
    taken = set()
    for path in filter(None, paths):
        if path.exists():
            raise UserError(f"{path} exists already: delete it or choose another name")
        if path.resolve() in taken:
            raise UserError(f"two outputs would both be {path}: choose another name for one")
        taken.add(path.resolve())
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(f"cannot write {path}, as {folder} is no writable folder: choose another place")


def free_name(name: str) -> str:
    """For a command that we suggest: `name`, or the first of name-2, name-3 and so on that does not exist."""
    path = Path(name)
    numbered = (str(path.with_stem(f"{path.stem}-{number}")) for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if not os.path.exists(each))
