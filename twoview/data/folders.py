"""Folders to file names, classes and splits. No file is opened here."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from twoview import console
from twoview.console import some
from twoview.data.audio import AUDIO_SUFFIXES
from twoview.data.images import HEIF_SUFFIXES, IMAGE_SUFFIXES
from twoview.data.layout import FILLERS, Files, Layout, class_key, match_classes, split_name
from twoview.extras import import_extra
from utils import UserError

RUN_LOCK = ".twoview-lock"  # is in a run's folder before any image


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
        return console.warn(f"skipping {folder}: {error.strerror}")
    if inside and any(name in ("metrics.jsonl", RUN_LOCK) for name, _ in entries):
        return
    for name, is_folder in entries:
        if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
            continue
        if is_folder:
            yield from walk(root, f"{inside}{name}/", (*above, folder))
        else:
            yield inside + name


def media_suffixes(audio: bool) -> tuple[str, ...]:
    return AUDIO_SUFFIXES if audio else IMAGE_SUFFIXES + HEIF_SUFFIXES


def suffix_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()


def usable_files(layout: Layout, audio: bool, heif: bool = True) -> list[str]:
    """The images or sounds below the root. Every other kind of file is counted in `left_out`."""
    found, usable = list(walk(layout.root)), set(media_suffixes(audio)) - set(() if heif else HEIF_SUFFIXES)
    files = [file for file in found if suffix_of(file) in usable]
    others = Counter(suffix_of(file) or "without a suffix" for file in found if suffix_of(file) not in usable)
    kinds = some((f"{count:,} {suffix}" for suffix, count in others.most_common()), most=12)
    kind = "audio" if audio else "images"
    if not files and set(others) & set(media_suffixes(not audio)):
        other_kind = "images" if audio else "audio"
        raise UserError(f"{layout.root} holds {other_kind}, not {kind}: cpc takes audio, and the other methods images")
    if not files:
        has = f", only {kinds}" if others else ""
        raise UserError(
            f"{layout.root} holds no {kind}{has}: give a folder of {'WAV' if audio else 'JPEG or PNG'} files"
        )
    if any(file.lower().endswith(HEIF_SUFFIXES) for file in files):
        import_extra("pillow_heif")
    if others:
        layout.left_out.append(f"files that cannot be read as {kind} ({kinds})")
    return files


def _are_splits(names: set[str]) -> bool:
    """Whether folders side by side are splits. Beside "bus", "train" is a class, and so is "test_tube"."""
    read = [name for name in map(split_name, names) if name.role != "unlabelled"]
    trains = {name.rest for name in read if name.role == "train"}
    tests = {name.rest for name in read if name.role in ("test", "val")}
    return bool(trains & tests or (trains and tests and all(name.role for name in read)))


_Paths = dict[str, tuple[str, ...]]  # each folder that holds files -> the part of its path that is not yet explained


def _tops(paths: _Paths) -> set[str]:
    return {rest[0] for rest in paths.values() if rest}


def _unwrap(paths: _Paths, classes: Iterable[str] = ()) -> _Paths:
    """Look through folders that have no sibling, as unzipping makes them, and set unlabelled folders aside."""
    known = {class_key(name) for name in classes}
    while True:
        paths = {
            path: () if rest and split_name(rest[0]).role == "unlabelled" else rest for path, rest in paths.items()
        }
        tops = _tops(paths)
        if len(tops) != 1 or class_key(tops.pop()) in known:
            return paths
        paths = {path: rest[1:] for path, rest in paths.items()}


def _splits_first(paths: _Paths) -> _Paths:
    """CLASS/train and CLASS/test become train/CLASS and test/CLASS."""
    below = [rest for rest in paths.values() if rest]
    if all(len(rest) == 2 and split_name(rest[1]).role for rest in below) and _are_splits({rest[1] for rest in below}):
        return paths if _are_splits(_tops(paths)) else {path: rest[::-1] for path, rest in paths.items()}
    return paths


def read_folder(root: str, audio: bool, listed: Layout | None) -> Layout:
    """`listed` is what tables inside the folder say of its files. It is None by the rules of format 2."""
    layout = Layout(root, groups=listed.groups if listed else {})
    files = usable_files(layout, audio, heif=listed is not None)
    in_tables = listed.train if listed else {}
    folders = {file: file.rpartition("/")[0] for file in files}
    paths = _splits_first(_unwrap({folder: tuple(filter(None, folder.split("/"))) for folder in folders.values()}))

    def classes_of(paths: _Paths) -> Files:
        names = {path: unicodedata.normalize("NFC", rest[0]) if rest else None for path, rest in paths.items()}
        return {file: in_tables.get(file, names[folder]) for file, folder in folders.items() if folder in names}

    def inside(top: str) -> _Paths:
        return {path: rest[1:] for path, rest in paths.items() if rest[:1] == (top,)}

    if not _are_splits(tops := _tops(paths)):
        layout.train, layout.doubt = classes_of(paths), _splits_among_classes(paths)
        if listed and not layout.doubt:
            layout.doubt = _split_beside_no_class(tops)
    else:
        trains = sorted(top for top in tops if split_name(top).role == "train")
        if len(trains) > 1:
            layout.doubt = f"{some(trains)} are all training splits: merge them, or rename all but one"
        labelled = classes_of(_unwrap(inside(trains[0])))
        for top in sorted(top for top in tops if split_name(top).role in ("test", "val")):
            layout.tests[top] = classes_of(_unwrap(inside(top), filter(None, set(labelled.values()))))
        tested = {file for split in layout.tests.values() for file in split}
        layout.train = {file: labelled.get(file) for file in files if file not in tested}
        if others := sorted(top for top in tops if not split_name(top).role):
            console.warn(
                f"{some(others)}, beside {trains[0]}, is pre-trained on without labels: move it if it is a test set"
            )
    trained_groups = {layout.groups.get(file) for file in layout.train} - {None}
    if both := trained_groups & {layout.groups.get(file) for split in layout.tests.values() for file in split}:
        raise UserError(
            f"{root} has the groups {some(sorted(map(str, both)))} both in training and in testing: move them"
        )
    return match_classes(layout)


def _split_beside_no_class(tops: set[str]) -> str:
    """As in IMAGES beside Validation_Images. A bare word, such as train or valid, may well be a class."""
    for top in sorted(tops):
        role, other_words = split_name(top)
        if role and not other_words and re.search("|".join(FILLERS), top.lower()):
            return (
                f"{top} looks like a split, but would be a class: rename to train/CLASS and test/CLASS, or add a table"
            )
    return ""


def _splits_among_classes(paths: _Paths) -> str:
    """Why folders that would be classes look like splits, if they do."""
    children = defaultdict(set)
    for rest in paths.values():
        for depth, name in enumerate(rest):
            children[rest[:depth]].add(name)
    for top in sorted(_tops(paths)):
        (role, other_words), subfolders = split_name(top), children[(top,)]
        like_a_sibling = any(children[(other,)] == subfolders for other in _tops(paths) - {top}) if role else False
        holds_classes = len(subfolders) > 1 and (not other_words or like_a_sibling)
        if role and (holds_classes or top.lower() in ("test", "testing", "val", "validation")):
            return f"{top} looks like a split, but would be a class: call the splits train and test, or rename {top}"
    for parent, names in sorted(children.items()):
        if parent and _are_splits(names):
            return f"{'/'.join(parent)} holds splits ({some(sorted(names))}): rename to train/CLASS and test/CLASS"
    return ""
