"""How a folder or a table was understood: its files, their classes and their splits.

docs/data.md has the rules as a user sees them.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from twoview import console
from twoview.console import some

_ROLES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("unlabelled", "unlabeled"), "unlabelled"),
}
FILLERS = ("set", "data", "dataset", "images", "split")  # as in train_set or TestImages


Files = dict[str, str | None]  # a path from the root -> its class, or None if it is unlabelled


@dataclass
class Layout:
    """How a folder or a table was understood."""

    root: str
    train: Files = field(default_factory=dict)
    tests: dict[str, Files] = field(default_factory=dict)  # the user's own test and val splits, by name
    groups: dict[str, str] = field(default_factory=dict)  # file -> its group, such as a patient
    left_out: list[str] = field(default_factory=list)  # phrases for the user
    doubt: str = ""  # why its labels must not be scored, and what to rename

    def best_test(self, prefer_val: bool) -> str | None:
        """The name of the split to score on."""
        wanted = "val" if prefer_val else "test"
        return min(
            self.tests,
            key=lambda name: (split_name(name).role != wanted, not name.lower().startswith(wanted)),
            default=None,
        )


class SplitName(NamedTuple):
    role: str | None  # train, test, val or unlabelled, if one of its words says so
    rest: tuple[str, ...]  # its other words: ("seg",) for seg_train


def split_name(name: str) -> SplitName:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub(f"({'|'.join(FILLERS)})$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    roles = {_ROLES[word] for word in words if word in _ROLES}
    return SplitName(roles.pop() if len(roles) == 1 else None, tuple(w for w in words if w and w not in _ROLES))


def class_key(name: str) -> str:
    """Equal for names that differ only in letter case or in the spaces around them."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def match_classes(layout: Layout) -> Layout:
    """Give the test splits the training split's class names, and leave out the splits that cannot be scored."""
    known = set(filter(None, layout.train.values()))
    if len(known) < 2:
        layout.train, known = dict.fromkeys(layout.train), set()
    spellings = Counter(map(class_key, known))
    spelt = {class_key(name): name for name in known if spellings[class_key(name)] == 1}

    foreign = ""
    for split, files in list(layout.tests.items()):
        names = {name: spelt.get(class_key(name), name) for name in set(files.values()) if name}
        unseen, absent = sorted(set(names.values()) - known), sorted(known - set(names.values()))
        if not known & set(names.values()):
            why = "no class in common with the training split" if names else "no classes"
            layout.left_out.append(f"{split} ({len(layout.tests.pop(split)):,} files), which has {why}")
            if known and names:
                foreign = f"{split} has {some(unseen)}, and training has {some(absent)}: rename them to match"
            continue
        if unseen and absent:
            layout.doubt = (
                f"only {split} has {some(unseen)}, and only training has {some(absent)}: rename them to match"
            )
        elif unseen:
            console.warn(f"{split} has classes that training lacks, which will count as errors: {some(unseen)}")
        layout.tests[split] = {file: names[name] for file, name in files.items() if name}
        if unlabelled := len(files) - len(layout.tests[split]):
            layout.left_out.append(f"{unlabelled:,} files of {split} that have no class")
    if not layout.tests:
        layout.doubt = layout.doubt or foreign
    return layout
