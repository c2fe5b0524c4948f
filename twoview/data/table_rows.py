"""A label table's text to rows of file, class, split and group."""

import csv
import os
import re
import unicodedata
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from twoview import console
from twoview.console import flag, some
from twoview.data.file_table import split_name
from twoview.data.folders import is_media
from utils import UserError

USUAL_HEADINGS = {
    "path": ["path", "filepath", "imagepath", "file", "filename", "image", "id"],
    "label": ["label", "class"],
    "split": ["split"],
    "group": ["group", "groupid", "groupname"],
    "picked": ["picked"],  # as --to-label writes it
}
ONE_HOT = "_classes.csv"  # as Roboflow exports it
_TITLE_LINES = 100  # at most, above the header


class Row(NamedTuple):
    line: int
    name: str
    label: str
    split: str
    group: str
    picked: str
    others: dict[str, str]  # the cells of the unused columns, by their headings as written


class NoHeaderError(UserError):
    """The table lacks a file column or a class column."""


def _plain(heading: str) -> str:
    return re.sub(r"[\s_]", "", heading.lower())


def read_rows(path: str, columns: tuple[str, ...], labelled: bool, asks: bool) -> list[Row]:
    """`columns` are those of --columns. If it `asks`, a table is refused where an unused column may be meant."""
    given = {kind: [_plain(name)] if name else [] for kind, _, name in (each.partition("=") for each in columns)}
    headings, records = _records(path, wanted := USUAL_HEADINGS | given, labelled)
    header = list(map(_plain, headings))
    used = {kind: next((name for name in names if name in header), None) for kind, names in wanted.items()}
    if twice := [name for name in used.values() if header.count(name or "?") > 1]:
        raise UserError(f"{path} has two columns called {twice[0]}: rename one")
    if absent := [names[0] for kind, names in given.items() if names and not used[kind]]:
        raise UserError(f"{path} has no column {absent[0]}, but {some(filter(None, header), 20)}: correct --columns")

    cells = [(line, dict(zip(header, record, strict=False))) for line, record in records]
    cells = [(line, row) for line, row in cells if any(_plain(row.get(x, "")) != x for x in used.values() if x)]
    if labelled and not used["label"]:
        return _from_one_hot(path, headings, used["path"], cells)
    unused = [name for name in header if name and name not in used.values()]
    if not used["split"] and "split" not in given:
        splits = [name for name in unused if _are_split_words({row.get(name, "") for _, row in cells} - {""})]
        if len(splits) > 1 and labelled and asks:
            raise UserError(f"in {path}, {some(splits)} could each be the split: add {_advice('split', splits[0])}")
        used["split"] = unused.pop(unused.index(splits[0])) if len(splits) == 1 else None
    has_files = [name for name in header if any(is_media(row.get(name, "")) for _, row in cells[:100])]
    other = next((name for name in unused if name in has_files), None)
    if asks and other and "path" not in given and used["path"] not in has_files:
        raise UserError(f"in {path}, {used['path']} or {other} could name the files: add {_advice('path', other)}")

    ignored = f", and not {some(unused)}" if unused else ""
    console.note(f"{path}: using the columns {some(filter(None, used.values()))}{ignored}")
    rows, written = [], dict(zip(header, map(_text, headings), strict=True))
    for line, row in cells:
        if any(values := [_text(row.get(name or "?", "")) for name in used.values()]):
            rows.append(Row._make([line, *values, {written[x]: _text(row.get(x, "")) for x in unused}]))
    return rows


def _advice(kind: str, heading: str) -> str:
    return flag("columns", [f"{kind}={_plain(heading)}"])


def _are_split_words(cells: set[str]) -> bool:
    """A stray word among them, such as a misspelt one, is then refused by its line."""
    return len(cells) <= 6 and {"train"} < {split_name(cell).role for cell in cells} - {"unlabelled", None}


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
            label = "" if labels == ["Unlabeled"] else "".join(labels)  # Roboflow's word for none
            rows.append(Row(line, name, label, "", "", "", {}))
    return rows


def refuse_unnamed_groups(path: str, labelled: list[tuple[Row, str]]) -> None:
    """Ask about an unused column whose many values each repeat, mostly within one class, as patients' numbers do."""

    def agreement(counts: Counter[str]) -> float:
        """The chance that two of these rows have one class."""
        return sum(n * (n - 1) for n in counts.values()) / (counts.total() * (counts.total() - 1))

    classes = Counter(label for _, label in labelled)
    for heading in labelled[0][0].others if len(classes) > 1 else []:
        by_value: dict[str, Counter[str]] = defaultdict(Counter)
        for row, label in labelled:
            by_value[row.others[heading]][label] += 1
        repeated = [counts for value, counts in by_value.items() if value and counts.total() > 1]
        n_repeats = sum(counts.total() - 1 for counts in repeated)
        if len(repeated) <= max(3, len(classes)) or n_repeats < len(labelled) / 10:
            continue
        within = sum(agreement(counts) * (counts.total() - 1) for counts in repeated) / n_repeats
        if (within - agreement(classes)) / (1 - agreement(classes)) > 0.15 + 2 / n_repeats**0.5:  # Cohen's kappa
            raise UserError(
                f"in {path}, {heading} looks like a group, whose files must stay on one side of the test: "
                f"add {_advice('group', heading)}, or {_advice('group', '')} if it is none"
            )
