"""Code that a run's hash must cover in a program or a notebook, and comparing the code of several runs."""

import inspect
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

import train
from run import hashes_of
from utils import digest

_AT_IMPORT = hashes_of(train.LossScaler.__module__)


def in_use(files: dict[str, str], model: nn.Module, backbone: nn.Module | None) -> dict[str, str]:
    """With what no file shows. A file that was edited since its import may run in either version, so it has both."""
    hashes = {name: "-".join(dict.fromkeys([_AT_IMPORT.get(name, x), x])) for name, x in files.items()}
    for kind in {kind for part in model.modules() for kind in type(part).__mro__}:
        if kind is not object and not hasattr(sys.modules.get(kind.__module__), "__file__"):  # it is from a notebook
            hashes[f"class {kind.__name__}"] = digest(_functions(vars(kind).values(), kind.__module__, set()))
    if backbone is not None:  # its strides, its dropout and the like
        hashes["your backbone"] = digest(re.sub("0x[0-9a-fA-F]+", "", repr(backbone)))
    return dict(sorted(hashes.items()))


def _functions(things: Iterable[Any], notebook: str, seen: set[Any]) -> list[object]:
    """The instructions of the notebook's functions among these things, and of those that they call."""
    found: list[object] = []
    for each in (inspect.unwrap(getattr(x, "fget", x)) for x in things if callable(getattr(x, "fget", x))):
        if inspect.isfunction(each) and each.__module__ == notebook and each not in seen:
            seen.add(each)
            called = map(each.__globals__.get, each.__code__.co_names)
            found += [_instructions(each.__code__), *_functions(called, notebook, seen)]
    return found


def _instructions(code: Any) -> object:
    return code.co_code, code.co_names, [_instructions(x) if inspect.iscode(x) else x for x in code.co_consts]


def of_the_package(earlier: str | None) -> str:
    """The hash of as much of it as training imports, after any others that the run has had."""
    now = digest(hashes_of("twoview.commands", in_package=True))
    return now if not earlier else earlier if earlier.endswith(now) else f"{earlier}, then {now}"


def files_of(folder: Path) -> list[dict[str, str]]:
    """The hashes in each of a run's records."""
    return [json.loads(file.read_bytes())["files"] for file in sorted(folder.glob("code*.json"))]


def differing_files(folders: list[Path], shared_only: bool = False) -> list[str]:
    """Among the records of these runs. Unless it is `shared_only`, a file that some lack differs too."""
    records = [record for folder in folders for record in files_of(folder)]
    names = (name for name in set().union(*records) if not shared_only or all(name in each for each in records))
    return sorted(name for name in names if len({record.get(name) for record in records}) > 1)
