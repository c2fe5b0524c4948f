"""The flat program's data sets, as tables of the package: those with a name, FILE.npz and imagefolder:ROOT."""

import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image

import loader
from twoview.data.history import History
from twoview.data.items import TRAIN, Items, Source
from twoview.data.records import RECORD, hash_of
from utils import UserError


class _Splits(Source):
    """It counts through the training split, and then through the test split."""

    def __init__(self, data: loader.Data) -> None:
        self._data, self.recipes = data, (data.recipe, data.recipe)

    def _locate(self, index: int) -> tuple[loader.Table, int]:
        train, test = self._data.train, self._data.test
        return (train, index) if index < len(train) else (test, index - len(train))

    def read(self, index: int) -> Image.Image:
        table, row = self._locate(index)
        return Image.fromarray(table.image(row))

    def name(self, index: int) -> str:
        table, row = self._locate(index)
        return str(row) if table.files is None else os.fsdecode(table.files[row])


def read_named(name: str, audio: bool) -> Items:
    """With its published split, which no search for copies changes."""
    if audio:
        raise UserError(f"{name} holds images, and cpc needs audio: give --data a folder of sound files")
    return items_of(loader.load(name))


def items_of(data: loader.Data) -> Items:
    train, test, name = data.train, data.test, data.train.title
    sizes, records = [len(train), len(test)], np.zeros(len(train) + len(test), RECORD)
    records["id"] = records["group"] = np.concatenate([train.ids, test.ids])
    records["place"] = np.repeat([_key_of(split, name) for split in ("train", "test")], sizes)
    columns: dict[str, Any] = {"splits": np.array([TRAIN, "test"], object).repeat(sizes), "records": records}
    if train.pixels is None:
        columns |= {"files": np.array([*train.files, *test.files]), "goes_by_name": True}
    else:
        pixels = columns["pixels"] = torch.cat([train.pixels, test.pixels])
        records["size"], records["jpeg_side"], records["content"] = pixels.shape[2:], 1, records["id"]
        train, test = replace(train, pixels=pixels[: len(train)]), replace(test, pixels=pixels[len(train) :])  # no copy
    labels = torch.cat([train.labels, test.labels])
    source = _Splits(replace(data, train=train, test=test))
    return Items.of(source, labels, title=name, classes=train.classes, **columns)


def _key_of(split: str, name: str) -> int:
    """A model that has seen one of a split's images counts as having seen them all."""
    return hash_of(split.encode(), os.fsencode(name))


def history_of_a_flat_run(name: str, has_read_labels: bool) -> History:
    """The flat program records no items, as it trains on a whole training split."""
    trained, held_out = (np.array([_key_of(split, name)]) for split in ("train", "test"))
    labelled = trained if has_read_labels else trained[:0]
    return History(trained, held_out, labelled=labelled, incomplete=name.startswith("imagefolder:"))
