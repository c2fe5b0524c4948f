"""Names and folders to training and test splits."""

import os
import pickle
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor
from tqdm import tqdm

import cli
import media
import utils
from cli import UserError

NAMED = {"sample": "quick", "cifar10": "cifar", "cifar100": "cifar", "stl10": "stl10"}  # and their default recipes
UNLABELLED = -1
_TRAIN_FOLDERS = ("train", "training")
_TEST_FOLDERS = ("test", "testing", "dev", "val", "valid", "validation")
_UNLABELLED_FOLDERS = ("unlabelled", "unlabeled")
# The fixed rule: a folder is held in memory if its images share one size and fit both limits. Otherwise it streams.
_MAX_HELD_SIDE, _MAX_HELD_BYTES = 96, 2**30


@dataclass(frozen=True)
class Split:
    """Labelled or unlabelled items: images held in memory, files to stream, or images with their files."""

    labels: Tensor  # (N,) class indices, or UNLABELLED
    images: Tensor | None = None  # (N, 3, H, W) uint8
    files: np.ndarray | None = None  # (N,) paths below `root`, as bytes: workers would copy a list of strings
    root: str = ""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> "Split":
        images = None if self.images is None else self.images[rows]
        files = None if self.files is None else self.files[rows]
        return replace(self, labels=self.labels[rows], images=images, files=files)

    def labelled(self) -> "Split":
        known = (self.labels != UNLABELLED).numpy()
        return self if known.all() else self[known]

    def to(self, device: torch.device) -> "Split":
        return self if self.images is None else replace(self, images=self.images.to(device))

    def path(self, row: int) -> str:
        assert self.files is not None
        return os.path.join(self.root, os.fsdecode(self.files[row]))

    def fingerprint(self) -> str:
        """Changes with the pixels, or for streamed files with their names, and not with the place of the folder."""
        content = self.files if self.images is None else self.images.cpu().numpy()
        return f"{len(self)} items, checksum {zlib.crc32(np.ascontiguousarray(content).data):08x}"


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split  # labelled, and empty if the data has no labels
    classes: list[str]
    made_split: bool = False  # the data has no test split of its own, so `test` was held out here


def locate(name: str) -> str:
    """A data set's own name, or a folder's absolute path. (For a folder called cifar10, write ./cifar10.)"""
    if name in NAMED:
        return name
    if not Path(name).expanduser().is_dir():
        raise UserError(f"there is no folder {name}: give a folder, or one of {', '.join(NAMED)}")
    return str(Path(name).expanduser().resolve())


def default_recipe(name: str) -> str:
    """A named set's own recipe; for a folder, `cifar` if most of its images are tiny, and otherwise `photos`."""
    if name in NAMED:
        return NAMED[name]
    files, tiny = list(_walk(name, media.IMAGE_SUFFIXES)), []
    for file in files[:: len(files) // 25 + 1]:
        with suppress(media.UnreadableError):
            tiny.append(max(media.read_image(os.path.join(name, file), least_side=65).size) <= 64)
    return "cifar" if sum(tiny) > len(tiny) / 2 else "photos"


def check_labelled(dataset: Dataset, name: str) -> None:
    """Refuse data that no accuracy can be measured on."""
    if not dataset.classes:
        raise UserError(f"{name} has no labels: give a folder with two or more folders of one class each")
    if not len(dataset.test):
        raise UserError(f"{name} has too few files to hold any out for testing: add files, or a test folder")


def load(name: str, audio: bool = False, holdout: float = 0.2, prefer_val: bool = False) -> Dataset:
    """`holdout` is for labelled folders with no split, and `prefer_val` for those with both val and test."""
    if name not in NAMED:
        return _load_folder(locate(name), audio, holdout, _TEST_FOLDERS[::-1] if prefer_val else _TEST_FOLDERS)
    if audio:
        raise UserError(f"{name} holds images, and cpc needs audio: give --data a folder of WAV or FLAC files")
    if name == "sample":
        with np.load(Path(__file__).parent / "assets" / "sample.npz") as arrays:
            gray = [(arrays[f"{part}_images"][:, None], arrays[f"{part}_labels"]) for part in ("train", "test")]
            train, test = (_held(images.repeat(3, axis=1), labels) for images, labels in gray)
            return Dataset(train, test, arrays["classes"].tolist())
    return utils.in_turns(lambda: _load_torchvision(name))


def _held(images: np.ndarray, labels: Any) -> Split:
    return Split(torch.as_tensor(labels, dtype=torch.long), torch.from_numpy(np.ascontiguousarray(images)))


def _load_torchvision(name: str) -> Dataset:
    root = Path(os.environ.get("TWOVIEW_DATA", "~/.cache/twoview")).expanduser()
    kind = getattr(torchvision.datasets, name.upper())
    parts = ("train+unlabeled", "test") if name == "stl10" else (True, False)
    try:
        with redirect_stdout(sys.stderr):  # torchvision's remarks must not end up in --json
            sets = [kind(root, part, download=True) for part in parts]
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"could not fetch {name} ({error}): download {kind.url} and put it in {root}") from None
    train, test = (
        _held(s.data, s.labels) if name == "stl10" else _held(s.data.transpose(0, 3, 1, 2), s.targets) for s in sets
    )
    return Dataset(train, test, list(sets[0].classes))


def _walk(root: str, suffixes: tuple[str, ...], inside: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
    """Relative paths in a fixed order. Links are followed, except in circles, and hidden names are left out."""
    folder = os.path.realpath(os.path.join(root, inside))
    if folder in above:
        return
    try:
        with os.scandir(folder) as listing:
            entries = sorted((entry.name, entry.is_dir()) for entry in listing)
    except OSError as error:
        return report_unreadable(f"{folder}: {error.strerror}")
    if inside and ("metrics.jsonl", False) in entries:  # a run's folder, whose pictures are no data
        return
    for name, is_folder in entries:
        if name.startswith(".") or name in ("__MACOSX", "@eaDir"):
            continue
        if is_folder:
            yield from _walk(root, suffixes, f"{inside}{name}/", (*above, folder))
        elif name.lower().endswith(suffixes):
            yield inside + name


def _list_files(root: str, audio: bool) -> list[str]:
    images, sounds = ("images", media.IMAGE_SUFFIXES), ("audio", media.AUDIO_SUFFIXES)
    (kind, suffixes), (other_kind, other_suffixes) = (sounds, images) if audio else (images, sounds)
    unsupported = media.UNSUPPORTED_AUDIO if audio else media.UNSUPPORTED_IMAGES
    found = list(_walk(root, suffixes + unsupported))
    files = [file for file in found if file.lower().endswith(suffixes)]
    if ignored := len(found) - len(files):
        kinds = sorted({os.path.splitext(file)[1].lower() for file in found}.intersection(unsupported))
        cli.warn(
            f"ignoring {ignored:,} {', '.join(kinds)} file(s) in {root}: convert them to {suffixes[0]} to use them"
        )
    if files:
        if audio:
            media.check_audio_extra()
        return files
    if next(_walk(root, other_suffixes), None):
        raise UserError(f"{root} holds {other_kind}, not {kind}: cpc takes audio, and the other methods take images")
    raise UserError(f"{root} holds no {kind}: give a folder with files that end in {', '.join(suffixes)}")


def _streamed(root: str, files: list[str], labels: list[int]) -> Split:
    names = np.array([os.fsencode(file) for file in files], dtype=bytes)
    return Split(torch.tensor(labels, dtype=torch.long), files=names, root=root)


def everything_in(name: str, audio: bool) -> Split:
    """Every file of a folder, whatever its layout, without labels."""
    if name in NAMED:
        raise UserError(f"{name} has no files to name: give --data a folder")
    files = _list_files(root := locate(name), audio)
    return _streamed(root, files, [UNLABELLED] * len(files))


def _load_folder(root: str, audio: bool, holdout: float, test_names: tuple[str, ...]) -> Dataset:
    files = _list_files(root, audio)
    tops = {file.partition("/")[0].lower() for file in files if "/" in file} - set(_UNLABELLED_FOLDERS)
    # Beside other folders that are no test split, "train" is a class of trains.
    is_split = tops & set(_TRAIN_FOLDERS) and (len(tops) == 1 or tops & set(test_names))

    def place(file: str) -> tuple[str, str | None]:
        """The part that a file belongs to, and its class."""
        folders, part = file.split("/")[:-1], "train"
        if is_split and folders:
            part, *folders = folders
            part = "train" if part.lower() in _TRAIN_FOLDERS else part.lower()
            if part not in ("train", *test_names):
                return "train", None
        labelled = folders and folders[0].lower() not in _UNLABELLED_FOLDERS
        return sys.intern(part), sys.intern(unicodedata.normalize("NFC", folders[0])) if labelled else None

    parts, names = zip(*map(place, files), strict=True)
    found = set(zip(parts, names, strict=True))
    test_part = next((name for name in test_names if any(p == name and c for p, c in found)), None)
    known = {c for p, c in found if c and p == "train"}
    classes = sorted({c for p, c in found if c and p in ("train", test_part)}) if len(known) > 1 else []
    if unseen := sorted(set(classes) - known):
        cli.warn(f"{test_part} has classes that train lacks, which will count as errors: {', '.join(unseen)}")
    index = {name: i for i, name in enumerate(classes)}
    everything = _streamed(root, files, [index.get(name, UNLABELLED) for name in names])
    train = everything[np.array([part == "train" for part in parts])]
    test = everything[np.array([part == test_part for part in parts])].labelled()
    if made_split := bool(classes and not test_part and holdout):
        held_out = stratified(train.labels, holdout, seed=0, least=0, spare=1)
        train, test = train[~held_out], train[held_out]
        cli.note(f"{root} has no test or val folder: holding out {len(test):,} files, stratified by class, seed 0")
        some = ", ".join(classes[:5]) + ", ..." * (len(classes) > 5)
        cli.note(f"Its folders are taken for classes: {some}. (To pre-train on every file, use --holdout 0.)")
    if not audio:
        train, test = _hold_if_small(train), _hold_if_small(test)
    return Dataset(train, test, classes, made_split)


def stratified(labels: Tensor, share: float, seed: int, least: int = 1, spare: int = 0) -> np.ndarray:
    """A seeded mask of `share` of each class: at least `least` items, and leaving at least `spare`."""
    order = np.random.default_rng(seed).permutation(len(labels))
    shuffled, chosen = labels.numpy()[order], np.zeros(len(labels), dtype=bool)
    for label in np.unique(shuffled[shuffled != UNLABELLED]):
        members = order[shuffled == label]
        chosen[members[: min(max(least, round(share * len(members))), len(members) - spare)]] = True
    return chosen


def _hold_if_small(split: Split) -> Split:
    """Decode the files now if the fixed rule allows it. The first large or odd-sized image ends the attempt."""
    images = None
    kept: list[int] = []
    for row in cli.progress(range(len(split)), desc="reading", unit=" files"):
        try:
            pixels = np.asarray(media.read_image(split.path(row))).transpose(2, 0, 1)
        except media.UnreadableError as error:
            report_unreadable(str(error))
            continue
        if images is None:
            if max(pixels.shape) > _MAX_HELD_SIDE or pixels.size * len(split) > _MAX_HELD_BYTES:
                return split
            images = np.empty((len(split), *pixels.shape), dtype=np.uint8)
        if pixels.shape != images.shape[1:]:
            return split
        images[len(kept)] = pixels
        kept.append(row)
    if images is None and len(split):
        raise UserError(f"none of {len(split):,} files in {split.root} can be read: see the warnings above")
    return split if images is None else replace(split[np.array(kept)], images=torch.from_numpy(images[: len(kept)]))


_reported: set[str] = set()


def report_unreadable(problem: str) -> None:
    """Name a skipped file once in each process that meets it."""
    if problem not in _reported:
        _reported.add(problem)
        tqdm.write(f"warning: skipping {problem}", file=sys.stderr)
