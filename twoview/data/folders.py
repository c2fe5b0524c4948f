"""Folders to file names, classes and splits. No file is opened here."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from twoview import console
from twoview.console import flag, some
from twoview.data.audio import AUDIO_SUFFIXES
from twoview.data.file_table import FILLERS, Entry, class_key, file_table, loose, split_name
from twoview.data.images import HEIF_SUFFIXES, IMAGE_SUFFIXES
from twoview.data.items import TRAIN, Items
from twoview.extras import import_extra
from utils import LOCK, UserError


def walk(root: str, inside: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Relative paths in a fixed order. Links are followed, except in circles. Hidden names and runs are left out."""
    folder = os.path.realpath(os.path.join(root, inside))
    if folder in above:
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    except OSError as error:
        return console.warn(f"skipping {folder}: {error.strerror}")
    if inside and any(name in ("metrics.jsonl", LOCK) for name, _ in entries):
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


def is_media(file: str) -> bool:
    return file.lower().endswith(media_suffixes(audio=False) + AUDIO_SUFFIXES)


def suffix_of(file: str) -> str:
    return os.path.splitext(file)[1].lower()


def usable_files(root: str, found: list[str], audio: bool) -> tuple[list[str], list[str]]:
    """The images or sounds among the files that were `found`, and a phrase that counts any others."""
    usable = media_suffixes(audio)
    files = [file for file in found if file.lower().endswith(usable)]
    others = Counter(suffix_of(file) or "without a suffix" for file in sorted(set(found) - set(files)))
    kinds = some((f"{count:,} {suffix}" for suffix, count in others.most_common()), most=12)
    kind = "audio" if audio else "images"
    if not files and set(others) & set(media_suffixes(not audio)):
        other_kind = "images" if audio else "audio"
        raise UserError(f"{root} holds {other_kind}, not {kind}: cpc takes audio, and the other methods images")
    if not files:
        has = f", only {kinds}" if others else ""
        raise UserError(f"{root} holds no {kind}{has}: give a folder of {'WAV' if audio else 'JPEG or PNG'} files")
    if any(file.lower().endswith(HEIF_SUFFIXES) for file in files):
        import_extra("pillow_heif")
    return files, [f"files that cannot be read as {kind} ({kinds})"] if others else []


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
        paths = paths | {path: () for path, rest in paths.items() if rest and split_name(rest[0]).role == "unlabelled"}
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


def read_folder(root: str, files: list[str], left_out: list[str], listed: dict[str, Entry], grouped: bool) -> Items:
    """`listed` is what tables inside the folder say of its files. `grouped` is whether subfolders may be groups."""
    folders = {file: file.rpartition("/")[0] for file in files}
    paths = _splits_first(_unwrap({folder: tuple(filter(None, folder.split("/"))) for folder in folders.values()}))

    def inside(top: str) -> _Paths:
        return {path: rest[1:] for path, rest in paths.items() if rest[:1] == (top,)}

    splits: dict[str, str] = {}  # of the folders that are not for training
    if not (has_splits := _are_splits(tops := _tops(paths))):
        from_class, doubt = paths, _splits_among_classes(paths)
    else:
        trains = sorted(top for top in tops if split_name(top).role == "train")
        doubt = f"{some(trains)} are all training splits: merge them, or rename all but one" if len(trains) > 1 else ""
        trained_classes = _tops(from_class := _unwrap(inside(trains[0])))
        for top in sorted(top for top in tops if split_name(top).role in ("test", "val")):
            tested = _unwrap(inside(top), trained_classes)
            from_class, splits = from_class | tested, splits | dict.fromkeys(tested, top)
        if others := sorted(top for top in tops if not split_name(top).role):
            console.warn(f"{some(others)}, beside {trains[0]}, is pre-trained on without labels: move any test set")

    tables_decide = any(entry.group or entry.split != TRAIN for entry in listed.values())
    groups, entries = _subfolders_as_groups(from_class) if grouped and not tables_decide else {}, []
    if both := {groups.get(path) for path in splits} & {groups[path] for path in groups.keys() - splits.keys()}:
        groups, doubt = {}, f"{some(sorted(filter(None, both)))} lie in training and in testing: move or rename groups"
    elif groups:
        decline = f"{flag('columns', ['group='])} says that they are none"
        console.note(f"{root}: the classes' {len(set(groups.values())):,} subfolders are groups; {decline}")
    for file, folder in folders.items():
        entry, rest = listed.get(file, Entry(file, "")), from_class.get(folder)
        label = unicodedata.normalize("NFC", rest[0]) if rest else None
        label = label if entry.label == "" or rest is None else entry.label
        split = splits.get(folder, TRAIN) if has_splits else entry.split
        entries.append(entry._replace(file=file, label=label, split=split, group=entry.group or groups.get(folder, "")))
    return file_table(root, root, entries, left_out, doubt)


def _subfolders_as_groups(paths: _Paths) -> dict[str, str]:
    """Each folder's group, as in CLASS/patient_7/: its name at the first depth where most classes have three."""
    for depth in range(2, 1 + max(map(len, paths.values()))):
        counts = Counter(rest[0] for rest in {rest[:depth] for rest in paths.values() if len(rest) >= depth})
        if sum(count >= 3 for count in counts.values()) > len(_tops(paths)) / 2:
            return {path: loose("/".join(rest[1:depth])) for path, rest in paths.items() if len(rest) >= depth}
    return {}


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
        if role and not other_words and re.search("|".join(FILLERS), top.lower()):  # IMAGES and Validation_Images
            return f"{top} looks like a split, but would be a class: rename to train/CLASS and test/CLASS"
    for parent, names in sorted(children.items()):
        if parent and _are_splits(names):
            return f"{'/'.join(parent)} holds splits ({some(sorted(names))}): rename to train/CLASS and test/CLASS"
    return ""
