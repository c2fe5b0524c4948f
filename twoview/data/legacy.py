"""The data of earlier releases, as today's table and today's history. What is here must never change.

A stopped run goes on with the items, the order and the pixels that it had, and a saved model knows what it has seen.
"""

import math
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

import utils
from loader import NAMED, UNLABELLED, checksum, stratified
from twoview import console
from twoview.data import label_tables, readers, table_rows
from twoview.data.file_table import Entry, Files, file_table
from twoview.data.folders import read_folder, usable_files, walk
from twoview.data.history import SETS, TODAYS_FORMAT, History, keys_of
from twoview.data.images import HEIF_SUFFIXES, Decoded, DecodeOptions, is_path, loaded
from twoview.data.items import TRAIN, Items
from twoview.data.python_data import Collections
from twoview.data.readers import Reader
from twoview.data.records import EIGHT_BITS, content_of, hash_of
from twoview.data.unreadable import naming_errors
from twoview.full_config import FullConfig


def reader_of_a_run(reader: Reader, for_monitor: bool = False) -> Reader:
    """How the release that began this run read its data. Format 1's monitor gets the next one's rules."""
    c = reader.config
    if c.data_rules >= TODAYS_FORMAT:
        return reader
    list_files = {1: _list_format_2 if for_monitor else _list_format_1, 2: _list_format_2, 3: reader.list_files}
    return replace(reader, config=replace(c, range_of_type=True), list_files=list_files[c.data_rules])


def items_of_the_trial(items: Items, config: FullConfig) -> Items:
    """Format 3 tried a custom transform on the first files of any split, before it had found a pixel range."""
    if config.data_rules >= TODAYS_FORMAT:
        return items
    options = replace(items.options, pixel_range=None if config.found_pixel_range else config.pixel_range)
    if isinstance(items.source, Files):
        with console.quiet():
            items = replace(readers.list_everything(items.title, config), transforms=items.transforms)
    return replace(items, options=options)


def fingerprints(train: Items, config: FullConfig) -> Iterator[str]:
    """What a run's release may have saved for these training items: a checksum of their pixels, names or hashes."""
    if config.data_rules >= TODAYS_FORMAT:
        yield train.fingerprint()
        return
    start = f"{len(train)} items, checksum "
    if train.pixels is not None:
        yield start + _checksum(train.pixels.numpy())
    if isinstance(train.source, Files):
        names = train.source.files[train.index]
        yield from (start + _checksum(each) for each in (names, np.array(names.tolist())))  # padded in two ways
    yield start + _checksum(np.array([_format_3_id(train, row) for row in range(len(train))], np.int64))


def _checksum(array: np.ndarray) -> str:
    return f"{checksum(array):08x}"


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


def _format_3_id(items: Items, row: int) -> int:
    """Today's for an image file and for an 8-bit image, and for an empty file, which goes by its name."""
    record, x = items.records[row], items.read(row)
    origin = items.source.origin(int(items.index[row])) if isinstance(items.source, Collections) else None
    if is_path(x if origin is None else origin):
        is_the_same = origin is not None or record["size"].all() or (record["stamp"] and not os.path.getsize(x))
    else:
        is_an_image = record["size"].all() and record["depth"] == EIGHT_BITS and len(tree_leaves(x)) == 1
        is_the_same = is_an_image if origin is None else str(origin.dtype).endswith("uint8") and origin.ndim > 1
    return int(record["id"]) if is_the_same else _old_keys(items, row)[0]


def _list_format_2(name: str, config: FullConfig) -> Items:
    """It knew fewer headings, no HEIC and no table among the files, and it refused less."""
    if label_tables.is_table(name):
        headings = {"path": ["path", "file", "filename", "image", "id"], "group": ["group"]}
        rows = table_rows.read_sheet(name, table_rows.USUAL_HEADINGS | headings, labelled=True).rows
        root = os.path.dirname(name)
        by_file, left_out = label_tables.with_their_files(name, rows, label_tables.Finder(root, config.audio), True)
        return file_table(name, root, label_tables.entries_of(name, by_file), left_out)
    found = [file for file in walk(name) if not file.lower().endswith(HEIF_SUFFIXES)]
    items = read_folder(name, *usable_files(name, found, config.audio), listed={})
    return replace(items, doubt="") if config.holdout else items  # with one, it could not have started


@dataclass(frozen=True)
class _Format1Options(DecodeOptions):
    def decode(self, x: Any, least_side: float = math.inf, content: bytes | None = None) -> Decoded:
        with naming_errors(x), Image.open(x) as file:
            image = loaded(file, least_side)
            if image.mode.startswith(("I", "F")):
                values = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
                image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
            return Decoded(self._on_white(image)[0], jpeg_side=0)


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
    is_unchanged = fingerprint is not None and fingerprint in fingerprints(held, config)
    if fingerprint and not is_unchanged:
        if data != config.data:
            return History(incomplete=True)
        console.warn(f"{data} has changed since {model} was trained, so it may have trained on some test files")

    def keys(part: Items) -> np.ndarray:
        return np.unique(keys_of(items)[np.isin(items.records["place"], part.records["place"])])

    return History(incomplete=not is_unchanged).after(History(keys(train), keys(dealt[dealt.splits != TRAIN])))
