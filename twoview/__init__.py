"""twoview from Python.

model = twoview.load("classifier.pt")
model.embed(["a.jpg", "b.png"])  # (2, features)
model.predict(["a.jpg", "b.png"])  # ["cat", "dog"]
"""

from twoview import _aliases
from twoview.evaluation.model import Model, load
from utils import UserError

__all__ = ["Model", "UserError", "load"]

_aliases.install()
