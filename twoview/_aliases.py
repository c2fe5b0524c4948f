"""In a checkout, `twoview.losses` is the top-level `losses`, and so for the other files at the top and methods/.

An installed copy has those files inside the package: see tools/installing.py.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import utils


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, stem = name.partition(".")
        is_ours = stem.partition(".")[0] in (*utils.TOP_FILES, "methods")
        return ModuleSpec(name, self) if package == "twoview" and is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix("twoview."))


def install() -> None:
    if utils.__name__ == "utils":
        sys.meta_path.insert(0, _Alias())
