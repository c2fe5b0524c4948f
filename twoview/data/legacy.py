"""The data of earlier releases, as today's table and today's history. What is here must never change.

A stopped run goes on with the items, the order and the pixels that it had, and a saved model knows what it has seen.
"""

import math
import os
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from torch.utils._pytree import tree_leaves

import utils
from loader import NAMED, UNLABELLED, checksum, stratified
from twoview import console
from twoview.data.file_table import Entry, Files, file_table
from twoview.data.folders import walk
from twoview.data.history import SETS, TODAYS_FORMAT, History, among, keys_of
from twoview.data.images import Decoded, DecodeOptions, is_path, loaded
from twoview.data.items import TRAIN, Items
from twoview.data.python_data import Collections
from twoview.data.readers import Reader
from twoview.data.records import content_of, hash_of
from twoview.data.unreadable import naming_errors
from twoview.full_config import FullConfig


def reader_of_a_run(reader: Reader, for_monitor: bool = False) -> Reader:
    """Format 1 has a reader of its own, as it kept no history. Later runs find their items by `as_the_run_had_them`."""
    c = reader.config
    list_files = _list_format_1 if c.data_rules == 1 and not for_monitor else reader.list_files
    config = replace(c, range_of_type=c.range_of_type or c.data_rules < TODAYS_FORMAT)
    return replace(reader, config=config, list_files=list_files, is_resuming=True)


def as_the_run_had_them(items: Items, history: History, config: FullConfig, fingerprint: str) -> Items:
    """A stopped run trains on what its history says, whatever today's rules make of its folders and columns."""
    if config.data_rules == 1 or items.goes_by_name or not isinstance(items.source, Files):
        return items
    if config.data_rules == 2:  # which read fewer kinds of file
        items = items[among(items, history.everything()) | (items.splits != TRAIN)]
    is_free = ~among(items, history.held_out)
    was_trained, is_trained = history.has_trained_on(items) & is_free, (items.splits == TRAIN) & is_free
    is_no_copy = ~np.isin(items.records["id"], items.records["id"][is_trained])
    if is_trained.sum() < int(fingerprint.split()[0]) and (was_trained & is_no_copy).any():
        return replace(items, splits=np.array([TRAIN], object).repeat(len(items)))  # it knew of no split
    return items


def matches(fingerprint: str, train: Items, history: History) -> bool:
    """Whether a fingerprint of formats 1 to 3 is of these items: by their pixels, their names, or the run's history."""
    arrays = [] if train.pixels is None else [train.pixels.numpy()]
    if isinstance(train.source, Files):
        arrays += [names := train.source.files[train.index], np.array(names.tolist())]  # padded in two ways
    is_known = history.has_trained_on(train).all() or fingerprint[-8:] in (f"{checksum(x):08x}" for x in arrays)
    return is_known and fingerprint.startswith(f"{len(train)} items")


def recognising(history: History, items: Items) -> History:
    """The history, with today's keys for those of the items that it knows by older ones. Every process calls it."""
    if not 1 < history.oldest_format < TODAYS_FORMAT:
        return history
    return utils.on_rank_zero(lambda: _with_todays_keys(history, items))


def _with_todays_keys(history: History, items: Items) -> History:
    rows = np.flatnonzero(~np.isin(items.records["id"], history.everything()))
    old = np.array([_old_keys(items, row) for row in rows.tolist()], np.int64).reshape(len(rows), 2)
    sets: dict[str, Any] = {}
    for name in SETS:
        by_content, by_group = np.isin(old, getattr(history, name)).T
        found = [keys_of(items)[rows[by_content], :2].ravel(), items.records["group"][rows[by_group]]]
        sets[name] = np.union1d(getattr(history, name), np.concatenate(found))
    sets["held_out"] = np.setdiff1d(sets["held_out"], sets["trained"])
    return replace(history, **sets)


def _old_keys(items: Items, row: int) -> tuple[int, int]:
    """A hash of some of a file's bytes, or of an array's values; and one of its group, which held in one folder."""
    source, index = items.source, int(items.index[row])
    x = source.origin(index) if isinstance(source, Collections) else None
    x = items.read(row) if x is None else x
    if isinstance(x, Image.Image):  # whatever its depth
        image = DecodeOptions(range_of_type=True).rgb(x)
        return hash_of(repr(image.size).encode(), image.tobytes()), 0
    is_file = is_path(x) and os.path.isfile(os.path.expanduser(x))
    content = hash_of(*(_some_bytes(os.path.expanduser(x)) if is_file else map(content_of, tree_leaves(x))))
    group = source.groups[index] if isinstance(source, Files) else b""
    return content, hash_of(b"group", os.fsencode(source.root), group) if group else 0


def _some_bytes(path: str, pieces: int = 16, length: int = 8192) -> list[bytes]:
    try:
        with open(path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) <= pieces * length:
                return [file.read() or os.fsencode(path)]
            starts = ((size - length) * piece // (pieces - 1) for piece in range(pieces))
            return [str(size).encode(), *(file.read(length) for start in starts if file.seek(start) == start)]
    except OSError:
        return [os.fsencode(path)]


@dataclass(frozen=True)
class _Format1Options(DecodeOptions):
    def decode(self, x: Any, least_side: float = math.inf, content: bytes | None = None) -> Decoded:
        with naming_errors(x), Image.open(x) as file:
            image = _scrambled(file) or loaded(file, least_side)
            if image.mode.startswith(("I", "F")):
                values = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
                image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
            return Decoded(self._on_white(image)[0], jpeg_side=0)


def _scrambled(file: Any) -> Image.Image | None:
    """A turned, uncompressed TIFF as Pillow 12 gave it to format 1: with its rows cut at the turned width."""
    if file.format != "TIFF" or file.mode not in ("L", "P", "RGBA", "CMYK", "I;16", "I;16B") or len(file.tile) != 1:
        return None
    (codec, _, offset, layout), orientation = file.tile[0], file.getexif().get(Tag.Orientation)
    if (codec, layout[0]) != ("raw", file.mode) or orientation not in (5, 6, 7, 8):
        return None
    image = Image.frombytes(file.mode, file.size, Path(file.filename).read_bytes()[offset:], "raw", *layout)
    if file.palette:
        image.putpalette(file.palette)
    image.getexif()[Tag.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def _list_format_1(root: str, config: FullConfig) -> Items:
    images = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"
    train_names, unlabelled_names = {"train", "training"}, {"unlabelled", "unlabeled"}
    test_names = ["test", "testing", "dev", "val", "valid", "validation"]  # the last that it finds is its test
    files = [file for file in walk(root) if file.lower().endswith((".wav", ".flac") if config.audio else images)]
    tops = {file.partition("/")[0].lower() for file in files if "/" in file} - unlabelled_names
    is_split = tops & train_names and (len(tops) == 1 or tops & set(test_names))

    entries = []
    for file in files:
        folders = file.split("/")[:-1]
        part = folders.pop(0).lower() if is_split and folders else "train"
        has_class = folders and folders[0].lower() not in unlabelled_names
        name = unicodedata.normalize("NFC", folders[0]) if has_class else None
        if part not in test_names:
            entries.append(Entry(file, name if part in train_names else None))
        elif name:
            entries.append(Entry(file, name, part))
    test = max({entry.split for entry in entries} - {TRAIN}, key=test_names.index, default=None)
    entries = [entry for entry in entries if entry.split in (TRAIN, test)]

    classes = sorted({entry.label for entry in entries if entry.label})
    if config.holdout and not test and len(classes) > 1:
        labels = torch.tensor([classes.index(entry.label) if entry.label else UNLABELLED for entry in entries])
        held_out = stratified(labels, config.holdout, seed=0, least=0, leave=1)
        entries = [e._replace(split="held out") if out else e for e, out in zip(entries, held_out, strict=True)]
    return replace(file_table(root, root, entries, []), doubt="", options=_Format1Options())


def history_of_format_1(model: object, config: FullConfig, fingerprint: str | None, data: str, items: Items) -> History:
    """Format 1 kept no record of a model's files, so deal those of `data`, which `items` lists, as it did.

    A run has a `fingerprint`, which tells whether that gives its split. A classifier has none.
    """
    if fingerprint and config.data in NAMED:
        return History()
    if not os.path.isdir(data) or data in NAMED:
        return History(incomplete=True)
    config = replace(config, data_rules=1, holdout=config.holdout if fingerprint else config.holdout or 0.2)
    with console.quiet():
        dealt = Reader(config, items.cache, list_files=_list_format_1).read(data)
        train = dealt[dealt.splits == TRAIN]
        held = train if config.audio or not fingerprint else train.in_memory_if_small()
    is_unchanged = fingerprint is not None and matches(fingerprint, held, History())
    if fingerprint and not is_unchanged:
        if data != config.data:
            return History(incomplete=True)
        console.warn(f"{data} has changed since {model} was trained, so it may have trained on some test files")

    def keys(part: Items) -> np.ndarray:
        return np.unique(keys_of(items)[np.isin(items.records["place"], part.records["place"])])

    return History(incomplete=not is_unchanged).after(History(keys(train), keys(dealt[dealt.splits != TRAIN])))
