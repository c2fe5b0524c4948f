"""What `--data` names, as training and test splits that are ready to be read."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from twoview import cli, console, distributed
from twoview.console import some
from twoview.data import format1
from twoview.data.audio import check_audio_extra
from twoview.data.cache import ImageCache
from twoview.data.dataset import UNLABELLED, Dataset, Split, hold_if_small
from twoview.data.folders import read_folder, usable_files
from twoview.data.holdout import Keys, SeenFiles, hold_out, identify
from twoview.data.images import DecodeOptions
from twoview.data.label_tables import is_table, read_table
from twoview.data.layout import Files, Layout
from twoview.data.named import NAMED, load_named
from twoview.data.survey import decode_options, sample_sizes
from utils import UserError

_MAX_COMPARED = 200_000  # a larger data set with its own split is not searched for copies


def locate(name: str) -> str:
    """A data set's own name, or a folder's or table's absolute path. (For a folder called cifar10, write ./cifar10.)"""
    if name in NAMED:
        return name
    path = Path(name).expanduser()
    if path.is_file() and is_table(name):
        return str(path.parent.resolve() / path.name)  # if it is a link, its files lie beside the link
    if path.is_file():
        raise UserError(f"{name} is neither a folder nor a CSV table: unpack it, or save it as CSV")
    if not path.is_dir():
        raise UserError(f"there is no folder or table {name}: give one, or one of {', '.join(NAMED)}")
    return str(path.resolve())


def _read_unsorted(name: str, audio: bool) -> Layout:
    """Every file of a folder or a table as unlabelled training data, whatever the layout."""
    if is_table(name):
        return read_table(name, audio, labelled=False)
    layout = Layout(name)
    layout.train = dict.fromkeys(usable_files(layout, audio))
    return layout


def default_recipe(name: str) -> str:
    """A named set's own recipe; otherwise `cifar` if most of the images are tiny, and else `photos`."""
    if name in NAMED:
        return NAMED[name]
    with console.quiet():  # `load` says it all
        layout = _read_unsorted(name, audio=False)
    sizes = sample_sizes(Split.of_files(layout.root, layout.train, [], DecodeOptions()))
    return "cifar" if sum(max(size) <= 64 for size in sizes) > len(sizes) / 2 else "photos"


def check_labelled(dataset: Dataset, name: str) -> None:
    """Refuse data that no accuracy can be measured on."""
    if not dataset.classes:
        raise UserError(f"{name} has no labels: give a folder with two or more class folders, or a label table")
    if not len(dataset.test):
        raise UserError(
            f"{name} has too few files to test on that are different and new to the model: add files, or a test folder"
        )


def load(
    name: str,
    audio: bool = False,
    holdout: float = 0.2,
    prefer_val: bool = False,
    *,
    options: DecodeOptions | None = None,
    find_range: bool = True,
    seen: SeenFiles | None = None,
    keep_out: frozenset[int] = frozenset(),
    cache_gb: float = cli.CACHE_GB,
) -> Dataset:
    """Read the data, and say how it was understood.

    holdout: the fraction to test on, for labelled data with no split. prefer_val: for data with both val and test.
    find_range: if files have a high bit depth and `options` no pixel range, find one. The splits then carry it.
    seen: the history of the model that will be tested. keep_out: contents that training must not get.
    cache_gb: the disk space for the decoded images of streamed files.
    """
    options = options or DecodeOptions()
    if name in NAMED:
        dataset = load_named(name, audio)
        _describe(name, dataset, "test", [])
        return dataset

    def list_files() -> Dataset:
        if isinstance(options, format1.Format1Options):
            return format1.list_files(locate(name), audio, holdout)
        dataset = _listed(locate(name), audio, holdout, prefer_val, seen or SeenFiles(), keep_out)
        found = options if audio else decode_options(replace(dataset.train, options=options), find_range)
        return replace(dataset, train=replace(dataset.train, options=found), test=replace(dataset.test, options=found))

    dataset = distributed.on_rank_zero(list_files)
    if audio:
        check_audio_extra()
        return dataset
    train, test = (_cached(hold_if_small(split), cache_gb) for split in (dataset.train, dataset.test))
    return replace(dataset, train=train, test=test)


def _cached(split: Split, gigabytes: float) -> Split:
    cache = ImageCache(gigabytes)
    if len(split) and split.images is None and os.environ.get("LOCAL_RANK", "0") == "0":  # once on each node
        cache.make_room()
    return replace(split, cache=cache)


def held_out_of(name: str, audio: bool, seen: SeenFiles) -> frozenset[int]:
    """The contents of the files that `load` would keep for testing."""
    if name in NAMED:
        return frozenset()
    return distributed.on_rank_zero(lambda: _listed(name, audio, 0.2, True, seen, frozenset()).files_used.held_out)


def everything_in(
    name: str,
    audio: bool,
    options: DecodeOptions | None = None,
    find_range: bool = True,
    cache_gb: float = cli.CACHE_GB,
) -> Split:
    """Every file of a folder or a table, whatever its layout, without labels."""
    if name in NAMED:
        raise UserError(f"{name} has no files to name: give --data a folder")
    layout = _read_unsorted(name := locate(name), audio)
    dataset = Dataset.of_files(layout.root, layout.train, {}, options or DecodeOptions())
    _describe(name, dataset, "", layout.left_out)
    if audio:
        check_audio_extra()
        return dataset.train
    return _cached(replace(dataset.train, options=decode_options(dataset.train, find_range)), cache_gb)


def _listed(
    name: str, audio: bool, holdout: float, prefer_val: bool, seen: SeenFiles, keep_out: frozenset[int]
) -> Dataset:
    """The splits of a folder or a table, before any image is decoded."""
    layout = read_table(name, audio) if is_table(name) else read_folder(name, audio)
    if layout.doubt and holdout:
        raise UserError(f"in {name}, {layout.doubt}. (--holdout 0 pre-trains on it without labels.)")
    if layout.doubt:
        console.warn(f"{name} is read without labels, as {layout.doubt}")
        layout.left_out += [f"{split} ({len(files):,} files)" for split, files in layout.tests.items()]
        layout.train, layout.tests = dict.fromkeys(layout.train), {}

    test_name = layout.best_test(prefer_val)
    made_split = bool(holdout and not test_name and any(layout.train.values()))
    keys = {}
    if made_split or keep_out or len(layout.train) <= _MAX_COMPARED:
        keys = identify(layout)
    else:
        console.note(f"{name} has over {_MAX_COMPARED:,} files, so they are not compared with the test files")
    if kept_out := {file for file in layout.train if keep_out and not made_split and keys[file].content in keep_out}:
        layout.train = {file: label for file, label in layout.train.items() if file not in kept_out}
        layout.left_out.append(f"{len(kept_out):,} files that are kept for testing")

    if made_split:
        test_name = "held out"
        seen = replace(seen, held_out=seen.held_out | keep_out)
        _make_split(layout, keys, holdout, seen)
    elif test_name and keys:
        _check_own_split(layout, test_name, keys, seen)
    test = layout.tests.get(test_name or "", {})
    layout.left_out += [
        f"{split} ({len(files):,} files)" for split, files in layout.tests.items() if split != test_name
    ]
    if count := sum(not seen.pretrained.isdisjoint(keys[file]) for file in test if keys):
        console.warn(
            f"pre-training held nothing out, so it saw these test images, without labels: {count:,} of {len(test):,}"
        )

    tested = [file for files in layout.tests.values() for file in files]
    used = (
        SeenFiles.of(map(keys.__getitem__, layout.train), map(keys.__getitem__, tested))
        if keys
        else SeenFiles(incomplete=True)
    )
    dataset = replace(
        Dataset.of_files(layout.root, layout.train, test, DecodeOptions()), made_split=made_split, files_used=used
    )
    _describe(name, dataset, test_name or "", layout.left_out)
    return dataset


def _make_split(layout: Layout, keys: dict[str, Keys], holdout: float, seen: SeenFiles) -> None:
    """Move a fraction of the training files to a split called "held out"."""
    held_out = hold_out(layout.train, keys, holdout, seen)
    test: Files = {file: label for file, label in layout.train.items() if label and file in held_out}
    layout.train = {file: label for file, label in layout.train.items() if file not in held_out}
    layout.tests = {"held out": test}
    if len(held_out) > len(test):
        layout.left_out.append(f"{len(held_out) - len(test):,} unlabelled files that are tied to held-out ones")
    console.note(f"The data below has no test split to score on: holding out {len(test):,} of its files.")
    if seen.incomplete:
        console.warn("this model does not record all the files that it trained on, so some may be among those held out")


def _check_own_split(layout: Layout, test_name: str, keys: dict[str, Keys], seen: SeenFiles) -> None:
    """Count test files that are in training too. Leave out those that the model trained on before they moved."""
    test, in_training = layout.tests[test_name], {keys[file].content for file in layout.train}
    if copies := [file for file in test if keys[file].content in in_training]:
        console.warn(
            f"{len(copies):,} of the {len(test):,} files in {test_name} are copies of training files, "
            f"which inflates the accuracy: {some(copies)}"
        )
    if moved := {file for file in test if not seen.trained.isdisjoint(keys[file])} - set(copies):
        layout.tests[test_name] = {file: label for file, label in test.items() if file not in moved}
        layout.left_out.append(f"{len(moved):,} files of {test_name} that this model has trained on")


def _describe(name: str, dataset: Dataset, test_name: str, left_out: list[str]) -> None:
    train, test = Counter(dataset.train.labels.tolist()), Counter(dataset.test.labels.tolist())
    if not dataset.classes:
        console.note(f"{name}: {len(dataset.train):,} files, read without labels")
    else:
        unlabelled = f", {train[UNLABELLED]:,} of them unlabelled" if train[UNLABELLED] else ""
        tested = f"{len(dataset.test):,} to test on ({test_name})" if test_name else "none to test on"
        console.note(f"{name}: {len(dataset.train):,} to train on{unlabelled}, and {tested}")
        counts = (f"{label} {train[i]:,} + {test[i]:,}" for i, label in enumerate(dataset.classes))
        console.note(f"  {len(dataset.classes):,} classes (training + test): {some(counts, most=20)}")
        if untested := [label for i, label in enumerate(dataset.classes) if len(dataset.test) and not test[i]]:
            console.note(f"  no test file for: {some(untested)}")
    for phrase in left_out:
        console.note(f"  left out: {phrase}")
