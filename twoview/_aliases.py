"""In a checkout, `twoview.losses` is the top-level `losses`, and so for the other files at the top.

An installed copy has those files inside the package, where Python finds them first: see tools/installing.py.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

CORE = ("losses", "models", "augment", "utils", "networks", "config", "recipes")
SCRIPTS = ("train", "linear_eval", "export", "compare")


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, stem = name.partition(".")
        return ModuleSpec(name, self) if package == "twoview" and stem in CORE + SCRIPTS else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(module.__name__.removeprefix("twoview."))


def install() -> None:
    sys.meta_path.append(_Alias())
