"""The installed commands. The scripts import each other by their flat names, so their folder goes first on the path."""

import importlib
import sys
from pathlib import Path


def _launch(script: str) -> None:
    sys.path.insert(0, str(Path(__file__).parent))
    importlib.import_module(script).main()


def train() -> None:
    _launch("train")


def evaluate() -> None:
    _launch("linear_eval")


def export() -> None:
    _launch("export")
