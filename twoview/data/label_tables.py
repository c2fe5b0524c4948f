"""Label tables to file names, classes, splits and groups."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from twoview import console
from twoview.console import some
from twoview.data.folders import media_suffixes, suffix_of, walk
from twoview.data.layout import Layout, match_classes, split_name
from utils import UserError

_FILE_COLUMNS, _CLASS_COLUMNS = ("path", "file", "filename", "image", "id"), ("label", "class")
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "-", "?"}


def is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt")) and not os.path.isdir(name)


class _Row(NamedTuple):
    line: int
    name: str
    label: str
    split: str
    group: str


def _rows(path: str, labelled: bool) -> list[_Row]:
    """The rows below the header, which is the first line that names the columns."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"') from None

    for above, line in enumerate(lines):
        delimiter = ","
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff(line.strip(" \r\n"), ",;\t|").delimiter
        table = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True, strict=True)
        header = []
        with suppress(csv.Error):
            header = [re.sub(r"[\s_]", "", cell.lower()) for cell in next(table)]
        if set(header) & set(_FILE_COLUMNS) and (set(header) & set(_CLASS_COLUMNS) or not labelled):
            break
    else:
        wanted = f"a file column ({', '.join(_FILE_COLUMNS)}) and a class column ({' or '.join(_CLASS_COLUMNS)})"
        raise UserError(f"{path} has no header with {wanted}, between commas, semicolons or tabs: add or rename them")

    kinds = _FILE_COLUMNS, _CLASS_COLUMNS, ("split",), ("group",)
    used = [next((name for name in kind if name in header), None) for kind in kinds]
    if twice := [name for name in used if header.count(name or "?") > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}: rename one")
    ignored = [name for name in header if name and name not in used]
    console.note(
        f"{path}: using the columns {some(filter(None, used))}" + (f", and not {some(ignored)}" if ignored else "")
    )

    rows, width = [], max(i for i, name in enumerate(header) if name) + 1
    try:
        for cells in table:
            number, cells = above + table.line_num, [cell.strip() for cell in cells]
            if any(cells[width:]):
                raise UserError(
                    f"{path}, line {number}, has more cells than the header: quote any that holds {delimiter!r}"
                )
            cell_of = dict(zip(header, cells, strict=False))
            values = [unicodedata.normalize("NFC", cell_of.get(name or "?", "")).removeprefix("'") for name in used]
            if any(values) and [value.lower() or None for value in values] != used:  # not empty, nor the header again
                rows.append(_Row(number, *values))
    except csv.Error as error:
        raise UserError(f"{path}, line {above + table.line_num}: {error}. Check the quotation marks") from None
    return rows


def _loose(name: str) -> str:
    """A name without what typing or a spreadsheet changes: case, spacing, a full stop, and a number's zeros."""
    number = re.fullmatch(r"0*(\d+)([.,]0+)?", name)
    return number[1] if number else " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


class _Finder:
    """Finds a table's files: by their path from its folder, or else by their name, anywhere below it."""

    def __init__(self, root: str, audio: bool) -> None:
        self._root, self._suffixes = root, media_suffixes(audio)
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._loose: dict[str, list[str]] = defaultdict(list)
        self._listed = False

    def __call__(self, name: str) -> list[str]:
        name = name.replace("\\", "/")
        if os.path.isfile(path := os.path.join(self._root, name)):
            return [os.path.relpath(path, self._root).replace(os.sep, "/")]
        if not self._listed:
            self._list()
        name = name.removeprefix("./")
        return self._exact.get(name) or self._loose.get(_loose(name), [])

    def _list(self) -> None:
        self._listed = True
        for file in walk(self._root):
            parts = unicodedata.normalize("NFC", file).split("/")
            for ending in ("/".join(parts[i:]) for i in range(len(parts)) if suffix_of(file) in self._suffixes):
                for name in ending, os.path.splitext(ending)[0]:
                    self._exact[name].append(file)
                    self._loose[_loose(name)].append(file)


def read_table(path: str, audio: bool, labelled: bool = True) -> Layout:
    """Unless `labelled`, every file that it lists is unlabelled training data."""
    layout = Layout(os.path.dirname(path))
    by_file = _rows_by_file(path, _rows(path, labelled), layout, audio, labelled)
    if not labelled:
        layout.train = dict.fromkeys(by_file)
        return layout
    _check_labels(path, by_file.values())
    layout.groups = {file: _loose(row.group) for file, row in by_file.items() if row.group}

    has_splits = any(row.split for row in by_file.values())
    first_of_group: dict[str, tuple[bool, _Row]] = {}
    for file, row in by_file.items():
        role = split_name(row.split).role if row.split or (has_splits and row.label) else "train"
        if role is None:
            raise UserError(f"{path}, line {row.line}: the split is {row.split or 'empty'}. Write train, val or test")
        is_tested = role in ("test", "val")
        side = layout.tests.setdefault(role, {}) if is_tested else layout.train
        side[file] = row.label if row.label and role != "unlabelled" else None
        if row.group:
            first_is_tested, first = first_of_group.setdefault(layout.groups[file], (is_tested, row))
            if first_is_tested != is_tested:
                lines = f"lines {first.line} and {row.line}"
                raise UserError(f"{path} has group {row.group} both in training and in testing ({lines}): move it")
    return match_classes(layout)


def _rows_by_file(path: str, rows: list[_Row], layout: Layout, audio: bool, labelled: bool) -> dict[str, _Row]:
    """Sorted, so that the order of the rows has no say."""
    find = _Finder(layout.root, audio)
    by_file: dict[str, _Row] = {}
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
        layout.left_out.append(f"{len(missing):,} rows whose files are not found")
    return dict(sorted(by_file.items()))


def _check_labels(path: str, rows: Iterable[_Row]) -> None:
    """Refuse a class that is written in two ways, and a word that may mean "unlabelled"."""
    first_row: dict[str, _Row] = {}
    for row in rows:
        if row.label.lower() in _NO_VALUE:
            raise UserError(f"{path}, line {row.line}: is {row.label} a class? Empty the cell if not, or rename it")
        first = first_row.setdefault(_loose(row.label), row)
        if first.label != row.label:
            both = f"{first.label} (line {first.line}) and {row.label} (line {row.line})"
            raise UserError(f"{path} has the classes {both}: write them alike if they are one, or else rename one")
