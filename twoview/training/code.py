"""Code that a run's hash must cover in a program or a notebook, and comparing the code of several runs."""

import inspect
import json
import sys
from pathlib import Path
from typing import Any

from models import Method
from run import hashes_of
from utils import digest

_AT_IMPORT = hashes_of(Method)


def in_use(kind: type[Method]) -> dict[str, str]:
    """`hashes_of` a method. A file edited since its import may be running in either version, so it has both."""
    hashes = {name: "-".join(dict.fromkeys([_AT_IMPORT.get(name, x), x])) for name, x in hashes_of(kind).items()}
    for each in kind.__mro__[: kind.__mro__.index(Method)]:
        if not hasattr(sys.modules.get(each.__module__), "__file__"):  # it is from a notebook
            members = (inspect.unwrap(getattr(member, "fget", member)) for member in vars(each).values())
            instructions = [_instructions(f.__code__) for f in filter(inspect.isfunction, members)]
            hashes[f"class {each.__name__}"] = digest(instructions)
    return hashes


def _instructions(code: Any) -> object:
    return code.co_code, code.co_names, [_instructions(x) if inspect.iscode(x) else x for x in code.co_consts]


def differing_files(folders: list[Path], shared_only: bool = False) -> list[str]:
    """Among the records of these runs. Unless it is `shared_only`, a file that some lack differs too."""
    records = [json.loads(file.read_bytes())["files"] for each in folders for file in sorted(each.glob("code*.json"))]
    names = (name for name in set().union(*records) if not shared_only or all(name in each for each in records))
    return sorted(name for name in names if len({record.get(name) for record in records}) > 1)
