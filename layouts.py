"""Folders and label tables to file names, classes and splits. No file but a table is opened here.

docs/data.md has these rules as a user sees them.
"""

import csv
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import cli
import media
from cli import UserError

RUN_LOCK = ".twoview-lock"  # is in a run's folder before any picture

_ROLES = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("unlabelled", "unlabeled"), "unlabelled"),
}
_FILLERS = ("set", "data", "dataset", "images", "split")  # as in train_set or TestImages
_ANNOTATIONS = {"mask", "masks", "label", "labels", "annotation", "annotations", "gt", "segmentation", "segmentations"}
_FILE_COLUMNS, _CLASS_COLUMNS = ("path", "file", "filename", "image", "id"), ("label", "class")
_NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "-", "?"}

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
            self.tests, key=lambda name: (_role(name).role != wanted, not name.lower().startswith(wanted)), default=None
        )


def is_table(name: str) -> bool:
    return name.lower().endswith((".csv", ".tsv", ".txt")) and not os.path.isdir(name)


def read(name: str, audio: bool) -> Layout:
    """The layout of a folder or a table."""
    return _read_table(name, audio) if is_table(name) else _read_folder(name, audio)


def read_unsorted(name: str, audio: bool) -> Layout:
    """Every file of a folder or a table as unlabelled training data, whatever the layout."""
    if is_table(name):
        layout = _read_table(name, audio, labelled=False)
    else:
        layout = Layout(name)
        layout.train = dict.fromkeys(_usable_files(layout, audio))
    return layout


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, for a message."""
    words = [" ".join(str(name).splitlines()) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most:,} more" if len(words) > most else "")


# Folders

_remembered: list[dict[str, list[tuple[str, bool]]]] = []


@contextmanager
def listing_once() -> Iterator[None]:
    """Within this, the disk is asked for a folder's names only once."""
    _remembered.append({})
    try:
        yield
    finally:
        _remembered.pop()


def _entries(folder: str) -> list[tuple[str, bool]]:
    """Each name in the folder, and whether it is a folder too."""
    known = _remembered[0] if _remembered else {}
    if folder not in known:
        with os.scandir(folder) as listing:
            known[folder] = sorted((entry.name, entry.is_dir()) for entry in listing)
    return known[folder]


def walk(root: str, inside: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Relative paths in a fixed order. Links are followed, except in circles. Hidden names and runs are left out."""
    folder = os.path.realpath(os.path.join(root, inside))
    if folder in above:
        return
    try:
        entries = _entries(folder)
    except OSError as error:
        return cli.warn(f"skipping {folder}: {error.strerror}")
    if inside and any(name in ("metrics.jsonl", RUN_LOCK) for name, _ in entries):
        return
    for name, is_folder in entries:
        if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
            continue
        if is_folder:
            yield from walk(root, f"{inside}{name}/", (*above, folder))
        else:
            yield inside + name


def _suffixes(audio: bool) -> tuple[str, ...]:
    return media.AUDIO_SUFFIXES if audio else media.IMAGE_SUFFIXES


def _suffix(file: str) -> str:
    return os.path.splitext(file)[1].lower()


def _usable_files(layout: Layout, audio: bool) -> list[str]:
    """The images or sounds below the root. Every other kind of file is counted in `left_out`."""
    found, usable = list(walk(layout.root)), set(_suffixes(audio))
    files = [file for file in found if _suffix(file) in usable]
    others = Counter(_suffix(file) or "without a suffix" for file in found if _suffix(file) not in usable)
    kinds = some((f"{count:,} {suffix}" for suffix, count in others.most_common()), most=12)
    kind = "audio" if audio else "images"
    if not files and set(others) & set(_suffixes(not audio)):
        other_kind = "images" if audio else "audio"
        raise UserError(f"{layout.root} holds {other_kind}, not {kind}: cpc takes audio, and the other methods images")
    if not files:
        has = f", only {kinds}" if others else ""
        raise UserError(
            f"{layout.root} holds no {kind}{has}: give a folder of {'WAV' if audio else 'JPEG or PNG'} files"
        )
    if others:
        layout.left_out.append(f"files that cannot be read as {kind} ({kinds})")
    return files


class _Name(NamedTuple):
    role: str | None  # train, test, val or unlabelled, if one of its words says so
    rest: tuple[str, ...]  # its other words: ("seg",) for seg_train


def _role(name: str) -> _Name:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = [re.sub(f"({'|'.join(_FILLERS)})$", "", word) for word in re.findall(r"[^\W\d_]+", spaced)]
    roles = {_ROLES[word] for word in words if word in _ROLES}
    return _Name(roles.pop() if len(roles) == 1 else None, tuple(w for w in words if w and w not in _ROLES))


def _are_splits(names: set[str]) -> bool:
    """Whether folders side by side are splits. Beside "bus", "train" is a class, and so is "test_tube"."""
    read = [name for name in map(_role, names) if name.role != "unlabelled"]
    trains = {name.rest for name in read if name.role == "train"}
    tests = {name.rest for name in read if name.role in ("test", "val")}
    return bool(trains & tests or (trains and tests and all(name.role for name in read)))


_Paths = dict[str, tuple[str, ...]]  # each folder that holds files -> the part of its path that is not yet explained


def _tops(paths: _Paths) -> set[str]:
    return {rest[0] for rest in paths.values() if rest}


def _unwrap(paths: _Paths, classes: Iterable[str] = ()) -> _Paths:
    """Look through folders that have no sibling, as unzipping makes them, and set unlabelled folders aside."""
    known = {_class_key(name) for name in classes}
    while True:
        paths = {path: () if rest and _role(rest[0]).role == "unlabelled" else rest for path, rest in paths.items()}
        tops = _tops(paths)
        if len(tops) != 1 or _class_key(tops.pop()) in known:
            return paths
        paths = {path: rest[1:] for path, rest in paths.items()}


def _splits_first(paths: _Paths) -> _Paths:
    """CLASS/train and CLASS/test become train/CLASS and test/CLASS."""
    below = [rest for rest in paths.values() if rest]
    if all(len(rest) == 2 and _role(rest[1]).role for rest in below) and _are_splits({rest[1] for rest in below}):
        return paths if _are_splits(_tops(paths)) else {path: rest[::-1] for path, rest in paths.items()}
    return paths


def _read_folder(root: str, audio: bool) -> Layout:
    layout = Layout(root)
    files = _usable_files(layout, audio)
    folders = {file: file.rpartition("/")[0] for file in files}
    paths = _splits_first(_unwrap({folder: tuple(filter(None, folder.split("/"))) for folder in folders.values()}))

    def classes_of(paths: _Paths) -> Files:
        names = {path: unicodedata.normalize("NFC", rest[0]) if rest else None for path, rest in paths.items()}
        return {file: names[folder] for file, folder in folders.items() if folder in names}

    def inside(top: str) -> _Paths:
        return {path: rest[1:] for path, rest in paths.items() if rest[:1] == (top,)}

    if not _are_splits(tops := _tops(paths)):
        layout.train, layout.doubt = classes_of(paths), _splits_among_classes(paths)
    else:
        trains = sorted(top for top in tops if _role(top).role == "train")
        if len(trains) > 1:
            layout.doubt = f"{some(trains)} are all training splits: merge them, or rename all but one"
        labelled = classes_of(_unwrap(inside(trains[0])))
        for top in sorted(top for top in tops if _role(top).role in ("test", "val")):
            layout.tests[top] = classes_of(_unwrap(inside(top), filter(None, set(labelled.values()))))
        tested = {file for split in layout.tests.values() for file in split}
        layout.train = {file: labelled.get(file) for file in files if file not in tested}
        if others := sorted(top for top in tops if not _role(top).role):
            cli.warn(
                f"{some(others)}, beside {trains[0]}, is pre-trained on without labels: move it if it is a test set"
            )
    if suspects := sorted({name for name in set(layout.train.values()) if name and name.lower() in _ANNOTATIONS}):
        cli.warn(
            f"{some(suspects)} is taken for a class. If it holds annotations, give --data the images' folder alone"
        )
    return _matched(layout)


def _splits_among_classes(paths: _Paths) -> str:
    """Why folders that would be classes look like splits, if they do."""
    children = defaultdict(set)
    for rest in paths.values():
        for depth, name in enumerate(rest):
            children[rest[:depth]].add(name)
    for top in sorted(_tops(paths)):
        (role, other_words), subfolders = _role(top), children[(top,)]
        like_a_sibling = any(children[(other,)] == subfolders for other in _tops(paths) - {top}) if role else False
        holds_classes = len(subfolders) > 1 and (not other_words or like_a_sibling)
        if role and (holds_classes or top.lower() in ("test", "testing", "val", "validation")):
            return f"{top} looks like a split, but would be a class: call the splits train and test, or rename {top}"
    for parent, names in sorted(children.items()):
        if parent and _are_splits(names):
            return f"{'/'.join(parent)} holds splits ({some(sorted(names))}): rename to train/CLASS and test/CLASS"
    return ""


def _class_key(name: str) -> str:
    """Equal for names that differ only in letter case or in the spaces around them."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _matched(layout: Layout) -> Layout:
    """Give the test splits the training split's class names, and leave out the splits that cannot be scored."""
    known = set(filter(None, layout.train.values()))
    if len(known) < 2:
        layout.train, known = dict.fromkeys(layout.train), set()
    spellings = Counter(map(_class_key, known))
    spelt = {_class_key(name): name for name in known if spellings[_class_key(name)] == 1}

    foreign = ""
    for split, files in list(layout.tests.items()):
        names = {name: spelt.get(_class_key(name), name) for name in set(files.values()) if name}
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
            cli.warn(f"{split} has classes that training lacks, which will count as errors: {some(unseen)}")
        layout.tests[split] = {file: names[name] for file, name in files.items() if name}
        if unlabelled := len(files) - len(layout.tests[split]):
            layout.left_out.append(f"{unlabelled:,} files of {split} that have no class")
    if not layout.tests:
        layout.doubt = layout.doubt or foreign
    return layout


# Tables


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
    cli.note(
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
        self._root, self._suffixes = root, _suffixes(audio)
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
            for ending in ("/".join(parts[i:]) for i in range(len(parts)) if _suffix(file) in self._suffixes):
                for name in ending, os.path.splitext(ending)[0]:
                    self._exact[name].append(file)
                    self._loose[_loose(name)].append(file)


def _read_table(path: str, audio: bool, labelled: bool = True) -> Layout:
    layout, rows = Layout(os.path.dirname(path)), _rows(path, labelled)
    find = _Finder(layout.root, audio)
    by_file: dict[str, _Row] = {}
    missing, clashes = [], []
    for row in rows:
        found = find(row.name)
        if len(found) > 1:
            raise UserError(f"{path}, line {row.line}: {row.name} could be {some(found)}. Give its path")
        if not found:
            missing.append(f"{row.name or 'no name'} (line {row.line})")
        elif (first := by_file.setdefault(found[0], row))[2:] != row[2:] and labelled:
            clashes.append(f"{found[0]} (lines {first.line} and {row.line})")
    if clashes:
        raise UserError(f"{path} has rows that disagree about one file: {some(clashes)}. Keep one of each")
    if len(missing) >= len(by_file):
        lacks = f"most of its files are not found: {some(missing)}" if missing else "it has no rows"
        raise UserError(f"cannot use {path}, as {lacks}. Put the table in a folder above its files")
    if missing:
        cli.warn(f"{path} names {len(missing):,} files that are not found: {some(missing, most=20)}")
        layout.left_out.append(f"{len(missing):,} rows whose files are not found")

    by_file = dict(sorted(by_file.items()))  # the order of the rows has no say
    if not labelled:
        layout.train = dict.fromkeys(by_file)
        return layout
    _check_labels(path, by_file.values())
    layout.groups = {file: _loose(row.group) for file, row in by_file.items() if row.group}
    has_splits = any(row.split for row in by_file.values())
    sides: dict[str, tuple[bool, int]] = {}
    for file, row in by_file.items():
        role = _role(row.split).role if row.split or (has_splits and row.label) else "train"
        if role is None:
            raise UserError(f"{path}, line {row.line}: the split is {row.split or 'empty'}. Write train, val or test")
        is_tested = role in ("test", "val")
        side = layout.tests.setdefault(role, {}) if is_tested else layout.train
        side[file] = row.label if row.label and role != "unlabelled" else None
        if row.group and (first_side := sides.setdefault(layout.groups[file], (is_tested, row.line)))[0] != is_tested:
            lines = f"lines {first_side[1]} and {row.line}"
            raise UserError(f"{path} has group {row.group} both in training and in testing ({lines}): move it to one")
    return _matched(layout)


def _check_labels(path: str, rows: Iterable[_Row]) -> None:
    """Refuse a class that is written in two ways, and a word that may mean "unlabelled"."""
    first_row: dict[str, _Row] = {}
    for row in rows:
        if row.label.lower() in _NO_VALUE:
            raise UserError(f"{path}, line {row.line}: is {row.label} a class? Empty the cell if not, or rename it")
        if (first := first_row.setdefault(_loose(row.label), row)).label != row.label:
            both = f"{first.label} (line {first.line}) and {row.label} (line {row.line})"
            raise UserError(f"{path} has the classes {both}: write them alike if they are one, or else rename one")


# Format 1


def read_as_format_1(root: str, audio: bool, prefer_val: bool) -> Layout:
    """The rules that a format-1 run listed its files by, which it needs in order to resume. They must not change."""
    suffixes = (".wav", ".flac") if audio else (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
    train_names, unlabelled_names = {"train", "training"}, {"unlabelled", "unlabeled"}
    test_names = ["test", "testing", "dev", "val", "valid", "validation"]
    files = [file for file in walk(root) if file.lower().endswith(suffixes)]
    tops = {file.partition("/")[0].lower() for file in files if "/" in file} - unlabelled_names
    is_split = tops & train_names and (len(tops) == 1 or tops & set(test_names))

    layout, tests = Layout(root), defaultdict[str, Files](dict)
    for file in files:
        folders = file.split("/")[:-1]
        part = folders.pop(0).lower() if is_split and folders else "train"
        has_class = folders and folders[0].lower() not in unlabelled_names
        name = unicodedata.normalize("NFC", folders[0]) if has_class else None
        if part not in test_names:
            layout.train[file] = name if part in train_names else None
        elif name:
            tests[part][file] = name
    if len(set(filter(None, layout.train.values()))) < 2:
        layout.train = dict.fromkeys(layout.train)
    elif tests:
        chosen = (max if prefer_val else min)(tests, key=test_names.index)
        layout.tests = {chosen: tests[chosen]}
    return layout
