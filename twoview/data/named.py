"""The data sets that `--data` knows by name."""

import pickle
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision

import utils
from twoview import distributed
from twoview.console import flag
from twoview.data.cache import cache_home
from twoview.data.items import Items, table_of_pixels
from twoview.data.records import hash_of
from utils import UserError

NAMED = {"sample": "quick", "cifar10": "cifar", "cifar100": "cifar", "stl10": "stl10"}  # and their default recipes
_Splits = tuple[list[np.ndarray], list[Any], list[str]]  # the images and the labels of both splits, and the classes


def read_named(name: str, audio: bool) -> Items:
    """With its published split, which no search for copies changes."""
    if audio:
        raise UserError(f"{name} holds images, and cpc needs audio: give {flag('data')} a folder of sound files")
    images, labels, classes = _sample() if name == "sample" else distributed.in_turns(lambda: _download(name))
    pixels = torch.from_numpy(np.ascontiguousarray(np.concatenate(images)))
    numbers = torch.from_numpy(np.concatenate(labels)).long()
    items = table_of_pixels(pixels, numbers, len(labels[1]), NAMED[name], title=name, classes=classes)
    for split in "train", "test":  # a model that has seen one of a split's images counts as having seen them all
        items.records["place"][items.splits == split] = hash_of(split.encode(), name.encode())
    return items


def _sample() -> _Splits:
    with np.load(Path(utils.__file__).parent / "assets" / "sample.npz") as arrays:
        images = [arrays[f"{split}_images"][:, None].repeat(3, axis=1) for split in ("train", "test")]
        return images, [arrays["train_labels"], arrays["test_labels"]], arrays["classes"].tolist()


def _download(name: str) -> _Splits:
    root = cache_home("TWOVIEW_DATA")
    kind = getattr(torchvision.datasets, name.upper())
    parts = ("train+unlabeled", "test") if name == "stl10" else (True, False)
    try:
        with redirect_stdout(sys.stderr):  # torchvision's remarks must not end up in --json
            sets = [kind(root, part, download=True) for part in parts]
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"could not fetch {name} ({error}): download {kind.url} and put it in {root}") from None
    if name == "stl10":
        return [each.data for each in sets], [each.labels.astype(np.int64) for each in sets], list(sets[0].classes)
    return [each.data.transpose(0, 3, 1, 2) for each in sets], [each.targets for each in sets], list(sets[0].classes)
