"""Keeping a test honest: which files a model has seen, and holding out files that it has not.

A file is known by a hash of its content, so a copy is the same file wherever it lies and whatever it is called.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from twoview import console
from twoview.data.layout import Files, Layout

_PIECES, _PIECE_BYTES = 16, 8192  # of a larger file, only this much is hashed


class Keys(NamedTuple):
    """What a file is recognised by. Its place still matches after it has been edited."""

    content: int
    place: int
    group: int  # its place again, if it has no group


def _hash(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest(), signed=True)


def _content(path: str) -> list[bytes]:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size <= _PIECES * _PIECE_BYTES:
                return [file.read() or os.fsencode(path)]  # empty files are broken, not copies of each other
            pieces = [str(size).encode()]
            for piece in range(_PIECES):
                file.seek((size - _PIECE_BYTES) * piece // (_PIECES - 1))
                pieces.append(file.read(_PIECE_BYTES))
            return pieces
    except OSError:  # it is named when it is decoded
        return [os.fsencode(path)]


def identify(layout: Layout) -> dict[str, Keys]:
    """The keys of every file of a layout."""

    def keys(file: str) -> Keys:
        path = os.path.normpath(os.path.join(layout.root, file))
        place = _hash(b"place", os.fsencode(path))
        group = (
            _hash(b"group", os.fsencode(layout.root), layout.groups[file].encode()) if file in layout.groups else place
        )
        return Keys(_hash(*_content(path)), place, group)

    files = [file for split in (layout.train, *layout.tests.values()) for file in split]
    chunks = [files[start : start + 256] for start in range(0, len(files), 256)]
    with ThreadPoolExecutor(8) as pool:  # a network disk is slow to answer, but answers many at once
        results = pool.map(lambda chunk: [keys(file) for file in chunk], chunks)
        done = console.progress(results, total=len(chunks), desc="comparing files")
        return dict(zip(files, (each for chunk in done for each in chunk), strict=True))


@dataclass(frozen=True)
class SeenFiles:
    """A model's history, which its checkpoint or classifier stores."""

    trained: frozenset[int] = frozenset()  # keys of files that must never test it
    held_out: frozenset[int] = frozenset()  # contents that were kept for testing, and stay so
    pretrained: frozenset[int] = frozenset()  # keys from pre-training that held nothing out: tests with a warning
    incomplete: bool = False  # it may have trained on more

    @classmethod
    def of(cls, train: Iterable[Keys], test: Iterable[Keys]) -> Self:
        """What training on one data set would add."""
        return cls(frozenset(key for keys in train for key in keys), frozenset(keys.content for keys in test))

    def after(self, training: "SeenFiles") -> Self:
        held_out = (self.held_out | training.held_out) - training.trained
        history = replace(self, held_out=held_out, incomplete=self.incomplete or training.incomplete)
        if training.held_out:
            return replace(history, trained=self.trained | training.trained)
        return replace(history, pretrained=self.pretrained | training.trained)

    def to_saved(self) -> dict[str, Any]:
        sets = {name: getattr(self, name) for name in ("trained", "held_out", "pretrained")}
        tensors = {name: torch.tensor(sorted(keys), dtype=torch.long) for name, keys in sets.items()}
        return {**tensors, "incomplete": self.incomplete}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        trained, held_out, pretrained = (
            frozenset(saved[name].tolist()) for name in ("trained", "held_out", "pretrained")
        )
        return cls(trained, held_out, pretrained, saved["incomplete"])


def _inseparable(keys: dict[str, Keys]) -> list[list[str]]:
    """The files in sets that must stay on one side: copies of each other, members of a group, and chains of both."""
    leader: dict[int, int] = {}

    def find(key: int) -> int:
        while leader.setdefault(key, key) != key:
            leader[key] = leader[leader[key]]
            key = leader[key]
        return key

    for file_keys in keys.values():
        leader[find(file_keys.group)] = find(file_keys.content)
    members = defaultdict(list)
    for file, file_keys in keys.items():
        members[find(file_keys.content)].append(file)
    return list(members.values())


def hold_out(files: Files, keys: dict[str, Keys], fraction: float, seen: SeenFiles) -> set[str]:
    """The files to keep out of training: those that were before, and unseen ones up to `fraction` of each class."""
    sizes = Counter(filter(None, files.values()))
    wanted = {name: min(round(fraction * size), size - 1) for name, size in sizes.items()}
    taken: Counter[str] = Counter()
    chosen: set[str] = set()

    def priority(members: list[str]) -> tuple[bool, bool, int]:
        """Earlier test files come first. The rest are shuffled by a hash of class and name, whatever the format."""
        was_held_out = any(keys[file].content in seen.held_out for file in members)
        was_pretrained = any(not seen.pretrained.isdisjoint(keys[file]) for file in members)
        names = (f"{files[file]}/{os.path.splitext(os.path.basename(file))[0]}" for file in members)
        return not was_held_out, was_pretrained, min(_hash(os.fsencode(name)) for name in names)

    def helps(counts: Counter[str]) -> bool:
        """Whether taking these leaves each class something to train on, and brings the test nearer its fractions."""
        if any(taken[name] + count >= sizes[name] for name, count in counts.items()):
            return False
        now = sum(abs(taken[name] - wanted[name]) for name in counts)
        then = sum(abs(taken[name] + count - wanted[name]) for name, count in counts.items())
        return then < now or any(wanted[name] and not taken[name] for name in counts)

    for members in sorted(_inseparable({file: keys[file] for file in files}), key=priority):
        if any(not seen.trained.isdisjoint(keys[file]) for file in members):
            continue
        counts = Counter(filter(None, (files[file] for file in members)))
        if any(keys[file].content in seen.held_out for file in members) or helps(counts):
            chosen.update(members)
            taken.update(counts)
    return chosen
