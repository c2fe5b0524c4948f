"""The optional packages, which are imported where they are used."""

import importlib
from typing import Any

from utils import UserError

_TOGETHER = ["onnx onnxscript onnxruntime", "soundfile soxr"]  # one is of no use without the others


def import_extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0].replace("_", "-")
        packages = next((names for names in _TOGETHER if package in names.split()), package)
        raise UserError(f"this needs {package}: pip install {packages}") from None
