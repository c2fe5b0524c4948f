"""A label table's text to rows of file, class, split and group."""

import csv
import os
import re
import unicodedata
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from twoview import console
from twoview.console import flag, some
from twoview.data.folders import is_media
from utils import UserError

USUAL_HEADINGS = {
    "path": ["path", "filepath", "imagepath", "file", "filename", "image", "id"],
    "label": ["label", "class"],
    "split": ["split"],
    "group": ["group", "groupid", "groupname"],
}
_MAYBE_GROUP = re.compile(
    r"(patient|subject|person|speaker|specimen|object|lesion|case|session|video)(id|name|no|number)?"
)
ONE_HOT = "_classes.csv"  # as Roboflow exports it
_TITLE_LINES = 100  # at most, above the header


class Row(NamedTuple):
    line: int
    name: str
    label: str
    split: str
    group: str


class NoHeaderError(UserError):
    """The table lacks a file column or a class column."""


def _plain(heading: str) -> str:
    return re.sub(r"[\s_]", "", heading.lower())


class Sheet(NamedTuple):
    path: str
    rows: list[Row]
    used: dict[str, str | None]  # for each kind of column, its heading
    ignored: list[str]  # the other headings
    first_cells: list[dict[str, str]]  # by heading


def given_headings(columns: tuple[str, ...]) -> dict[str, list[str]]:
    """What --columns says. A kind with no heading has no column."""
    pairs = (each.partition("=") for each in columns)
    return {kind: [_plain(heading)] if heading else [] for kind, _, heading in pairs}


def read_sheet(path: str, wanted: dict[str, list[str]], labelled: bool) -> Sheet:
    """`wanted` has the headings that each kind of column may have."""
    headings, records = _records(path, wanted, labelled)
    header = list(map(_plain, headings))
    used = {kind: next((name for name in names if name in header), None) for kind, names in wanted.items()}
    if twice := [name for name in used.values() if header.count(name or "?") > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}: rename one")

    cells = [(line, dict(zip(header, record, strict=False))) for line, record in records]
    rows = [Row(line, *(_text(row.get(name or "?", "")) for name in used.values())) for line, row in cells]
    rows = [row for row in rows if any(row[1:]) and [_plain(cell) or None for cell in row[1:]] != [*used.values()]]
    ignored = [name for name in header if name and name not in used.values()]
    if labelled and not used["label"]:
        rows, ignored = _from_one_hot(path, headings, used["path"], cells), []
    unused = f", and not {some(ignored)}" if ignored else ""
    console.note(f"{path}: using the columns {some(filter(None, used.values()))}{unused}")
    return Sheet(path, rows, used, ignored, [row for _, row in cells[:100]])


def _text(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).removeprefix("'")


def _records(path: str, wanted: dict[str, list[str]], labelled: bool) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header, which is the first line that names the columns, and the cells of each line below it."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            lines = file.readlines()
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text: save it as "CSV UTF-8"') from None

    widest: list[str] = []
    for above, line in enumerate(lines[:_TITLE_LINES]):
        delimiter, headings = ",", []
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff(line.strip(" \r\n"), ",;\t|").delimiter
        table = csv.reader(islice(lines, above, None), delimiter=delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            headings = [cell.strip() for cell in next(table)]
        header, widest = set(map(_plain, headings)), max(widest, [each for each in headings if each], key=len)
        has_labels = header & set(wanted["label"]) or os.path.basename(path) == ONE_HOT
        if header & set(wanted["path"]) and (has_labels or not labelled):
            break
    else:
        raise NoHeaderError(
            f"{path} has no header with a file column ({', '.join(wanted['path'])}) and a class column "
            f"({' or '.join(wanted['label'])}), but {some(widest, 20) or 'nothing'}: "
            f"add {flag('columns', ['path=A', 'label=B'])}"
        )

    records, width = [], max(i for i, name in enumerate(headings) if name) + 1
    try:
        for cells in table:
            records.append((above + table.line_num, [cell.strip() for cell in cells]))
            if any(records[-1][1][width:]):
                line_number = records[-1][0]
                raise UserError(f"{path}, line {line_number}, has more cells than the header: quote any {delimiter!r}")
    except csv.Error as error:
        raise UserError(f"{path}, line {above + table.line_num}: {error}. Check the quotation marks") from None
    return headings, records


def _from_one_hot(
    path: str, headings: list[str], files: str | None, cells: list[tuple[int, dict[str, str]]]
) -> list[Row]:
    """A column for each class, with a 1 in the file's own."""
    rows = []
    for line, row in cells:
        marks = {name: row.get(_plain(name), "") for name in headings if name and _plain(name) != files}
        labels = [name for name, mark in marks.items() if mark == "1"]
        if len(labels) > 1 or set(marks.values()) - {"0", "1", ""}:
            raise UserError(f"{path}, line {line}, does not mark one class with a 1: give each file at most one")
        if name := _text(row.get(files or "?", "")):
            rows.append(Row(line, name, "" if labels == ["Unlabeled"] else "".join(labels), "", ""))  # Roboflow's none
    return rows


def refuse_doubts(sheet: Sheet, given: dict[str, list[str]], labelled: bool) -> None:
    """An unused column may be the one that names the files, or their groups."""
    path, _, used, ignored, sample = sheet

    def has_file_names(name: str | None) -> bool:
        return any(is_media(row.get(name or "?", "")) for row in sample)

    if absent := [names[0] for kind, names in given.items() if names and not used[kind]]:
        headings = [*filter(None, used.values()), *ignored]
        raise UserError(f"{path} has no column {absent[0]}, but {some(headings, 20)}: correct {flag('columns')}")
    if "path" not in given and not has_file_names(used["path"]) and (better := list(filter(has_file_names, ignored))):
        fix = flag("columns", [f"path={better[0]}"])
        raise UserError(f"in {path}, {used['path']} or {better[0]} could name the files: add {fix}")
    if not labelled:
        return
    if not used["group"] and "group" not in given and (maybe := list(filter(_MAYBE_GROUP.fullmatch, ignored))):
        raise UserError(
            f"in {path}, {maybe[0]} looks like a group, whose files must stay on one side of the test: "
            f"add {flag('columns', [f'group={maybe[0]}'])}, or {flag('columns', ['group='])} if it is none"
        )
