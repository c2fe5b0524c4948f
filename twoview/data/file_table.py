"""The table of a folder's or a label table's files. docs/data.md has the rules as a user sees them."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from loader import UNLABELLED
from twoview.console import some
from twoview.data.images import ImageFile
from twoview.data.items import LEFT_OUT, TRAIN, Items, Source
from twoview.data.records import hash_of
from utils import UserError

_ROLES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("unlabelled", "unlabeled"), "unlabelled"),
}
FILLERS = ("set", "data", "dataset", "images", "split")  # as in train_set or TestImages


class Entry(NamedTuple):
    file: str  # its path from the root
    label: str | None = None
    split: str = TRAIN
    group: str = ""
    is_typical: bool = False


class Files(Source):
    recipes = "cifar", "photos"

    def __init__(self, root: str, entries: list[Entry]) -> None:
        self.root, self.size = root, len(entries)
        self.files = np.array([os.fsencode(e.file) for e in entries], dtype=bytes)  # workers would copy a list
        self.groups = np.array([e.group.encode() for e in entries], dtype=bytes)

    def read(self, index: int) -> ImageFile:
        return ImageFile(self.root + os.sep + self.name(index))

    def name(self, index: int) -> str:
        return os.fsdecode(self.files[index])


def file_table(title: str, root: str, entries: list[Entry], left_out: list[str], doubt: str = "") -> Items:
    """Their records have only their places and groups: no file is opened here."""
    trained, tested = ({e.group for e in entries if (e.split == TRAIN) == side} for side in (True, False))
    if both := (trained & tested) - {""}:
        raise UserError(f"{title} has the groups {some(sorted(both))} both in training and in testing: move them")
    entries, unscored, mismatch = _matching_classes(entries)
    classes = sorted({entry.label for entry in entries if entry.label})
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([numbers.get(entry.label, UNLABELLED) for entry in entries], dtype=torch.long)
    splits = np.array([entry.split for entry in entries], object)
    items = Items.of(Files(root, entries), labels, title=title, classes=classes, splits=splits)
    items.records["place"] = items.records["group"] = [place_of(root, entry.file) for entry in entries]
    grouped = [row for row, entry in enumerate(entries) if entry.group]
    items.records["group"][grouped] = [hash_of(b"group", entries[row].group.encode()) for row in grouped]
    items.is_typical[:] = [entry.is_typical for entry in entries]
    return replace(items, left_out=(*left_out, *unscored), doubt=doubt or mismatch)


def place_of(root: str, file: str) -> int:
    return hash_of(b"place", os.fsencode(os.path.normpath(root + os.sep + file)))


class SplitName(NamedTuple):
    role: str | None  # train, test, val or unlabelled, if one of its words says so
    rest: tuple[str, ...]  # its other words: ("seg",) for seg_train


def split_name(name: str) -> SplitName:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name)).lower()
    words = [re.sub(f"({'|'.join(FILLERS)})$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    roles = {_ROLES[word] for word in words if word in _ROLES}
    rest = tuple(word for word in words if word and word not in _ROLES)
    is_a_class = roles == {"unlabelled"} and rest  # such as unlabeled_bottle
    return SplitName(roles.pop() if len(roles) == 1 and not is_a_class else None, rest)


def loose(name: str) -> str:
    """A name without what typing or a spreadsheet changes: case, spacing, a full stop, and a number's zeros."""
    number = re.fullmatch(r"0*(\d+)([.,]0+)?", name)
    return number[1] if number else " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def class_key(name: str) -> str:
    """Equal for names that differ only in letter case or in the spaces around them."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _matching_classes(entries: list[Entry]) -> tuple[list[Entry], list[str], str]:
    """Give the test splits the training split's class names, and mark as LEFT_OUT the files that have none.

    Returns the entries, phrases for those that are left out, and any doubt about the names.
    """
    known = {entry.label for entry in entries if entry.split == TRAIN and entry.label}
    if len(known) < 2:
        entries, known = [e._replace(label=None) if e.split == TRAIN else e for e in entries], set()
    spellings = Counter(map(class_key, known))
    spelt = {class_key(name): name for name in known if spellings[class_key(name)] == 1}

    scored: dict[tuple[str, str | None], str] = {}  # (a split, a class as it is written there) -> that class
    left_out, doubt, foreign = [], "", ""
    for split in dict.fromkeys(entry.split for entry in entries if entry.split != TRAIN):
        labels = [entry.label for entry in entries if entry.split == split]
        names = {name: spelt.get(class_key(name), name) for name in set(labels) if name}
        unseen, absent = sorted(set(names.values()) - known), sorted(known - set(names.values()))
        if not known & set(names.values()):
            why = "no class in common with the training split" if names else "no classes: a label table can give those"
            left_out.append(f"{split} ({len(labels):,} files), which has {why}")
            if known and names:
                foreign = f"{split} has {some(unseen)}, and training has {some(absent)}: rename them to match"
            continue
        if unseen and absent:
            doubt = f"only {split} has {some(unseen)}, and only training has {some(absent)}: rename them to match"
        scored |= {(split, written): name for written, name in names.items()}
        if unlabelled := labels.count(None):
            left_out.append(f"{unlabelled:,} files of {split} that have no class")

    for row, entry in enumerate(entries):
        if entry.split != TRAIN:
            label = scored.get((entry.split, entry.label))
            entries[row] = entry._replace(label=label, split=entry.split if label else LEFT_OUT)
    return entries, left_out, doubt if scored else foreign
