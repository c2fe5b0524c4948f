"""How format 1 listed, split and decoded its files. Its runs need that to resume, so it must not change."""

import math
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image

from config import Config
from twoview import console
from twoview.data.cache import ImageCache
from twoview.data.dataset import Dataset, Split, hold_if_small, stratified
from twoview.data.folders import walk
from twoview.data.holdout import Keys, SeenFiles, keys_of
from twoview.data.identity import identify
from twoview.data.images import DecodeOptions, as_rgb, decoded
from twoview.data.label_tables import is_table
from twoview.data.layout import Files, Layout
from twoview.data.named import NAMED
from twoview.data.unreadable import naming_errors


@dataclass(frozen=True)
class Format1Options(DecodeOptions):
    def read(self, path: str, least_side: float = math.inf) -> Image.Image:
        with naming_errors(path), Image.open(path) as file:
            image = decoded(file, least_side)
            if image.mode.startswith(("I", "F")):
                values = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
                image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
            return as_rgb(image)


def list_files(root: str, audio: bool, holdout: float) -> Dataset:
    """The splits that a run has, before any image is decoded."""
    suffixes = (".wav", ".flac") if audio else (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
    train_names, unlabelled_names = {"train", "training"}, {"unlabelled", "unlabeled"}
    test_names = ["test", "testing", "dev", "val", "valid", "validation"]
    files = [file for file in walk(root) if file.lower().endswith(suffixes)]
    tops = {file.partition("/")[0].lower() for file in files if "/" in file} - unlabelled_names
    is_split = tops & train_names and (len(tops) == 1 or tops & set(test_names))

    train: Files = {}
    tests = defaultdict[str, Files](dict)
    for file in files:
        folders = file.split("/")[:-1]
        part = folders.pop(0).lower() if is_split and folders else "train"
        has_class = folders and folders[0].lower() not in unlabelled_names
        name = unicodedata.normalize("NFC", folders[0]) if has_class else None
        if part not in test_names:
            train[file] = name if part in train_names else None
        elif name:
            tests[part][file] = name
    if len(set(filter(None, train.values()))) < 2:
        return Dataset.of_files(root, dict.fromkeys(train), {}, Format1Options())

    test = tests[max(tests, key=test_names.index)] if tests else {}
    dataset = Dataset.of_files(root, train, test, Format1Options())
    if holdout and not tests:
        held_out = stratified(dataset.train.labels, holdout, seed=0, least=0, leave=1)
        return Dataset(dataset.train[~held_out], dataset.train[held_out], dataset.classes, made_split=True)
    return dataset


def seen_files(model: Path, config: Config, fingerprint: str | None, data: str) -> SeenFiles:
    """Format 1 kept no record of a model's files, so deal those of `data` as it did.

    A run has a `fingerprint`, which tells whether that gives its split. A classifier has none.
    """
    if fingerprint and config.data in NAMED:
        return SeenFiles()
    if data in NAMED or is_table(data):
        return SeenFiles(incomplete=True)
    dataset = list_files(data, config.audio, config.holdout if fingerprint else config.holdout or 0.2)
    unchanged = False
    if fingerprint:
        unchanged = (dataset.train if config.audio else hold_if_small(dataset.train)).fingerprint() == fingerprint
        if not unchanged and data != config.data:
            return SeenFiles(incomplete=True)
        if not unchanged:
            console.warn(f"{data} has changed since {model} was trained, so it may have trained on some test files")

    def keys(split: Split) -> Iterable[Keys]:
        files = [os.fsdecode(file) for file in cast(Any, split.files)]
        records = identify([os.path.join(data, file) for file in files], None, ImageCache(0), workers=0)
        return keys_of(Layout(data), files, records).values()

    train, test = keys(dataset.train), keys(dataset.test)
    return SeenFiles(incomplete=not unchanged).after(SeenFiles.of(train, test))
