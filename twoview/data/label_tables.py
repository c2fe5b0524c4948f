"""Label tables to file names, classes, splits and groups."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from twoview import console
from twoview.console import some
from twoview.data.file_table import Entry, file_table, loose, split_name
from twoview.data.folders import media_suffixes, suffix_of, walk
from twoview.data.items import TRAIN, Items
from twoview.data.table_rows import ONE_HOT, NoHeaderError, Row, read_rows, refuse_unnamed_groups
from twoview.full_config import FullConfig
from utils import UserError

BESIDE = "metadata.csv", ONE_HOT  # the tables that are read among a folder's files
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "-", "?"}


def is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt")) and not os.path.isdir(name)


class Finder:
    """Finds a table's files: by their path from its folder, or else by their name, anywhere below it."""

    def __init__(self, root: str, audio: bool) -> None:
        self._root, self._suffixes = root, media_suffixes(audio)
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)
        self._listed, self._dropped, self._anywhere = False, 0, True

    def learn(self, names: list[str]) -> None:
        """One reading holds for the whole table, so a missing file is never replaced by a namesake elsewhere."""
        sample = [name.replace("\\", "/") for name in names[:: len(names) // 200 + 1]]

        def in_place(dropped: int) -> int:
            return sum(os.path.isfile(os.path.join(self._root, _without(dropped, name))) for name in sample)

        def anywhere(dropped: int) -> int:
            return sum(bool(self._search(_without(dropped, name))) for name in sample)

        counts = range(1 + max((name.count("/") for name in sample), default=0))
        self._anywhere = max(map(in_place, counts)) <= len(sample) / 2
        self._dropped = max(counts, key=anywhere if self._anywhere else in_place)

    def __call__(self, name: str) -> list[str]:
        name = name.replace("\\", "/")
        for path in os.path.join(self._root, name), os.path.join(self._root, _without(self._dropped, name)):
            if os.path.isfile(path):
                return [os.path.relpath(path, self._root).replace(os.sep, "/")]
        return self._search(_without(self._dropped, name))

    def _search(self, name: str) -> list[str]:
        if not self._listed:
            self._list()
        name = name.removeprefix("./")
        return self._exact.get(name) or self._loose.get(loose(name), [])

    def _list(self) -> None:
        self._listed = True
        for file in (file for file in walk(self._root) if suffix_of(file) in self._suffixes):
            parts = unicodedata.normalize("NFC", file).split("/")
            for first in range(len(parts) if self._anywhere else 1):
                ending = "/".join(parts[first:])
                for name in ending, os.path.splitext(ending)[0]:
                    self._exact[name].append(file)
                    self._loose[loose(name)].append(file)


def _without(count: int, name: str) -> str:
    """An absolute path, which may be another machine's, without its first parts."""
    return "/".join(name.split("/")[count:]) if re.match(r"/|[A-Za-z]:/", name) else name


def read_table(path: str, config: FullConfig, labelled: bool = True) -> Items:
    """Unless `labelled`, every file that it lists is unlabelled training data."""
    by_file, left_out = rows_by_file(path, config, labelled)
    entries = _entries_of(path, by_file) if labelled else list(map(Entry, by_file))
    return file_table(path, os.path.dirname(path), entries, left_out)


def _entries_of(path: str, by_file: dict[str, Row]) -> list[Entry]:
    has_splits, entries = any(row.split for row in by_file.values()), []
    for file, row in by_file.items():
        role = split_name(row.split).role if row.split or (has_splits and row.label) else "train"
        if role is None:
            raise UserError(f"{path}, line {row.line}: the split is {row.split or 'empty'}. Write train, val or test")
        label, split = row.label if role != "unlabelled" else "", role if role in ("test", "val") else TRAIN
        entries.append(Entry(file, label or None, split, loose(row.group), row.picked == "typical"))
    return entries


def read_beside(root: str, found: list[str], config: FullConfig) -> dict[str, Entry]:
    """What the tables among a folder's files say of them, as Hugging Face and Roboflow export those.

    An entry's label is "" if its table has no classes, so that its folder's class holds.
    """
    listed: dict[str, Entry] = {}
    for table in (file for file in found if file.rpartition("/")[2] in BESIDE):
        path, folder = os.path.join(root, table), table.removesuffix(os.path.basename(table))
        try:
            entries = _entries_of(path, rows_by_file(path, config)[0])
        except NoHeaderError:  # it may hold captions, or groups and splits for the class folders
            if any(column.startswith(("path=", "label=")) for column in config.columns):
                raise
            rows: dict[str, Row] = {}
            with console.quiet(), suppress(NoHeaderError):
                rows = rows_by_file(path, config, labelled=False)[0]
            depth = os.path.commonprefix(list(rows)).count("/")  # noqa: RUF071 (of the classes, the first to differ)
            _check_groups(path, [(row, file.split("/")[depth]) for file, row in rows.items()], config)
            entries = [entry._replace(label="") for entry in _entries_of(path, rows)]
        listed |= {folder + entry.file: entry for entry in entries}
    return listed


def rows_by_file(path: str, config: FullConfig, labelled: bool = True) -> tuple[dict[str, Row], list[str]]:
    """The rows as they are written, by each file's path from the table's folder; and a phrase for any others."""
    rows = read_rows(path, config.columns, labelled, asks=not config.trust_layout)
    (find := Finder(os.path.dirname(path), config.audio)).learn([row.name for row in rows])
    by_file, left_out = _with_their_files(path, rows, find, labelled)
    ungrouped = [row.line for row in by_file.values() if not row.group]
    if labelled and 0 < len(ungrouped) < len(by_file) and not config.trust_layout:
        fix = "write the group in every row, with a name of its own for a file that is in none"
        raise UserError(f"{path}, line {min(ungrouped)}, has no group, as merged cells leave it: {fix}")
    _check_groups(path, [(row, row.label) for row in by_file.values() if labelled and row.label], config)
    return by_file, left_out


def _check_groups(path: str, labelled: list[tuple[Row, str]], config: FullConfig) -> None:
    if not (config.trust_layout or "group=" in config.columns or any(row.group for row, _ in labelled)):
        refuse_unnamed_groups(path, labelled)


def _with_their_files(path: str, rows: list[Row], find: Finder, labelled: bool) -> tuple[dict[str, Row], list[str]]:
    """Sorted, so that the order of the rows has no say."""
    by_file: dict[str, Row] = {}
    missing, clashes = [], []
    for row in rows:
        found = find(row.name)
        if len(found) > 1:
            raise UserError(f"{path}, line {row.line}: {row.name} could be {some(found)}. Give its path")
        if not found:
            missing.append(f"{row.name or 'no name'} (line {row.line})")
            continue
        first = by_file.setdefault(found[0], row)
        if labelled and (first.label, first.split, first.group) != (row.label, row.split, row.group):
            clashes.append(f"{found[0]} (lines {first.line} and {row.line})")
    if clashes:
        raise UserError(f"{path} has rows that disagree about one file: {some(clashes)}. Keep one of each")
    if len(missing) >= len(by_file):
        lacks = f"most of its files are not found: {some(missing)}" if missing else "it has no rows"
        raise UserError(f"cannot use {path}, as {lacks}. Put the table in a folder above its files")
    if missing:
        console.warn(f"{path} names {len(missing):,} files that are not found: {some(missing, most=20)}")
    by_file = dict(sorted(by_file.items()))
    if labelled:
        _check_labels(path, by_file.values())
    return by_file, [f"{len(missing):,} rows whose files are not found"] if missing else []


def _check_labels(path: str, rows: Iterable[Row]) -> None:
    """Refuse a class that is written in two ways, and a word that may mean "unlabelled"."""
    first_row: dict[str, Row] = {}
    for row in rows:
        if row.label.lower() in _NO_VALUE:
            raise UserError(f"{path}, line {row.line}: is {row.label} a class? Empty the cell if not, or rename it")
        first = first_row.setdefault(loose(row.label), row)
        if first.label != row.label:
            both = f"{first.label} (line {first.line}) and {row.label} (line {row.line})"
            raise UserError(f"{path} has the classes {both}: write them alike if they are one, or else rename one")
