"""twoview from Python. docs/python.md is the manual.

model = twoview.pretrain(my_dataset, "byol", backbone=my_network, transform=my_transform, epochs=10)
twoview.evaluate(model, my_dataset)["top1"]
twoview.load("classifier.pt").predict(["a.jpg", "b.png"])  # ["cat", "dog"]
"""

import importlib
from typing import TYPE_CHECKING, Any

from twoview import _aliases, console  # noqa: F401 (it sets up the logger `twoview`)
from utils import UserError

if TYPE_CHECKING:
    from twoview.api import Model, evaluate, load, pretrain

__all__ = ["Model", "UserError", "evaluate", "load", "pretrain"]

_aliases.install()


def __getattr__(name: str) -> Any:
    """They are imported at their first use, so that `from twoview.losses import nt_xent` loads little else."""
    if name not in __all__:
        raise AttributeError(f"module 'twoview' has no attribute '{name}'")
    return getattr(importlib.import_module("twoview.api"), name)
