"""What `--data` names, as training and test splits that are ready to be read."""

import copy
import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from config import FROM_PYTHON, Config
from twoview import cli, console, distributed
from twoview.console import some
from twoview.data import format1
from twoview.data.audio import check_audio_extra
from twoview.data.cache import ImageCache
from twoview.data.dataset import UNLABELLED, Dataset, Split, hold_if_small
from twoview.data.folders import read_folder, usable_files
from twoview.data.holdout import SeenFiles
from twoview.data.images import DecodeOptions
from twoview.data.items import Items, row_of
from twoview.data.label_tables import is_table, read_beside, read_table
from twoview.data.layout import Layout
from twoview.data.named import NAMED, load_named
from twoview.data.splitting import Reserved, Splitter
from twoview.data.survey import decode_options, refuse_masks, sample_sizes
from twoview.data.transforms import Transforms
from twoview.data.unreadable import UnreadableError
from twoview.own import Own
from utils import UserError


def locate(name: str) -> str:
    """A data set's own name, or a folder's or table's absolute path. (For a folder called cifar10, write ./cifar10.)"""
    if name in NAMED or name == FROM_PYTHON:
        return name
    path = Path(name).expanduser()
    if path.is_file() and is_table(name):
        return str(path.parent.resolve() / path.name)  # if it is a link, its files lie beside the link
    if path.is_file():
        raise UserError(f"{name} is neither a folder nor a CSV table: unpack it, or save it as CSV")
    if not path.is_dir():
        raise UserError(f"there is no folder or table {name}: give one, or one of {', '.join(NAMED)}")
    return str(path.resolve())


def _read_unsorted(name: str, audio: bool, columns: tuple[str, ...]) -> Layout:
    """Every file of a folder or a table as unlabelled training data, whatever the layout."""
    if is_table(name):
        return read_table(name, audio, columns, labelled=False)
    layout = Layout(name)
    layout.train = dict.fromkeys(usable_files(layout, audio))
    return layout


def default_recipe(name: str, columns: tuple[str, ...] = ()) -> str:
    """A named set's own recipe; otherwise `cifar` if most of the images are tiny, and else `photos`."""
    if name in NAMED:
        return NAMED[name]
    with console.quiet():  # `load` says it all
        layout = _read_unsorted(name, False, columns)
    sizes = sample_sizes(Split.of_files(layout.root, layout.train, [], DecodeOptions()))
    return "cifar" if sum(max(size) <= 64 for size in sizes) > len(sizes) / 2 else "photos"


def check_labelled(dataset: Dataset, name: str, pooled: bool = False) -> None:
    """Refuse data that no accuracy can be measured on."""
    if not dataset.classes and dataset.train.source:
        raise UserError(
            "the data has no labels: give items (x, label) of two or more classes. A negative label is none"
        )
    if not dataset.classes:
        raise UserError(f"{name} has no labels: give a folder with two or more class folders, or a label table")
    if pooled:
        return
    if not len(dataset.test) and dataset.copies:
        raise UserError(
            f"every test file of {name} is a copy of a training image: give it a test split of other images"
        )
    if not len(dataset.test):
        raise UserError(
            f"{name} has too few files to test on. They must be new to the model, and neither in a group with a "
            "training file nor near-identical to one: add files, or a test folder"
        )


def load(
    name: str | Items,
    config: Config | None = None,
    *,
    holdout: float | None = None,
    prefer_val: bool = False,
    seen: SeenFiles | None = None,
    reserved: Reserved | None = None,
    rules: int = Config.data_rules,
    cache_gb: float = cli.CACHE_GB,
    workers: int = 0,
    pooled: bool = False,
) -> Dataset:
    """Read the data as these settings do, and say how it was understood. Its splits carry any pixel range found.

    `rules` are older only for a run that resumes. `Splitter` explains the arguments before it.
    """
    config = config or Config()
    fraction, cache = config.holdout if holdout is None else holdout, ImageCache(cache_gb)
    splitter = Splitter(
        fraction, prefer_val, seen or SeenFiles(), reserved or Reserved(), _options(config), cache, workers, pooled
    )
    if isinstance(name, Items):
        return _load_items(name, config, splitter).map(lambda split: _cached(split, cache_gb))
    if name in NAMED:
        dataset = load_named(name, config.audio, pooled)
        _describe(name, dataset, "" if pooled else "test", [])
        return dataset.map(lambda split: _cached(split, cache_gb))
    name = locate(name)

    def list_files() -> Dataset:
        if rules == 1:
            return format1.list_files(name, config.audio, fraction)
        layout = _read(name, config, rules)
        dataset, test_name, _ = splitter.split(name, layout)
        _describe(name, dataset, test_name, layout.left_out)
        options = DecodeOptions.of(config) if config.audio else decode_options(dataset.train, config, may_find=True)
        dataset = dataset.map(lambda split: replace(split, options=options))
        return dataset if rules > 2 else replace(dataset, train=replace(dataset.train, ids=None))

    dataset = distributed.on_rank_zero(list_files)
    if config.audio:
        check_audio_extra()
        return dataset
    return dataset.map(lambda split: _cached(hold_if_small(split, cache), cache_gb))


def _load_items(items: Items, config: Config, splitter: Splitter) -> Dataset:
    """A program's own data is split by the same rules as files are."""

    def split_rows() -> Dataset:
        survey = items.survey(splitter.workers)
        layout = copy.deepcopy(survey.layout)
        dataset, test_name, _ = splitter.split("the data", layout, survey.records)
        labels = torch.tensor([*map(survey.classes.index, dataset.classes), UNLABELLED])  # in the user's own order

        def by_rows(split: Split) -> Split:
            rows = np.array(list(map(row_of, np.asarray(split.files))), dtype=int)
            return replace(split, labels=labels[split.labels], files=None, rows=rows, options=DecodeOptions.of(config))

        dataset = replace(dataset.map(by_rows), classes=survey.classes)
        _describe("the data", dataset, test_name, layout.left_out)
        return dataset

    dataset = distributed.on_rank_zero(split_rows).map(lambda split: replace(split, source=items))
    return dataset if config.audio or (config.own_views and config.own_input) else dataset.map(hold_if_small)


def first_items(name: str | Items, count: int, config: Config) -> list[Any]:
    """A few items as the user's transforms will get them, from before any split is made."""
    if isinstance(name, Items):
        return [name.read_plain(row) for row in range(min(count, len(name)))]
    if name in NAMED:
        return list(map(load_named(name, audio=False).train.read_item, range(count)))
    with console.quiet():  # `load` says it all
        layout, images = _read_unsorted(locate(name), False, config.columns), []
        for file in islice(layout.train, 10 * count):
            with suppress(UnreadableError):
                images.append(DecodeOptions.of(config).read(os.path.join(layout.root, file)))
            if len(images) == count:
                break
    if not images:
        raise UserError(f"the first files in {name} cannot be read as images: give a transform a Dataset of other data")
    return images


def _read(name: str, config: Config, rules: int) -> Layout:
    """A run of format 2 must resume on the files that it had, so it gets none of the later rules."""
    if name == FROM_PYTHON:
        raise UserError("this run's data came from a program: pass it to twoview.pretrain or twoview.evaluate again")
    strict = rules > 2
    if is_table(name):
        return read_table(name, config.audio, config.columns, strict)
    layout = read_folder(name, config.audio, read_beside(name, config.audio, config.columns) if strict else None)
    if strict and not config.audio:
        refuse_masks(layout)
    return layout


def _options(config: Config) -> DecodeOptions | None:
    return None if config.audio else DecodeOptions(ignore_alpha=config.ignore_alpha)


def _cached(split: Split, gigabytes: float) -> Split:
    cache = ImageCache(gigabytes)
    if len(split) and os.environ.get("LOCAL_RANK", "0") == "0":  # once on each node
        cache.make_room()
    return replace(split, cache=cache)


def reserved_for(name: str | Items, config: Config, seen: SeenFiles, cache_gb: float, workers: int) -> Reserved:
    """What `load` would keep for testing on this data."""
    if name in NAMED:
        return Reserved()
    splitter = Splitter(Config.holdout, True, seen, Reserved(), _options(config), ImageCache(cache_gb), workers)

    def find() -> Reserved:
        if isinstance(name, Items):
            survey = name.survey(workers)
            with console.quiet():
                return splitter.split("the data", copy.deepcopy(survey.layout), survey.records)[2]
        splitter.cache.announce()
        with console.quiet():  # `load` says it all
            return splitter.split(name, _read(name, config, Config.data_rules))[2]

    return distributed.on_rank_zero(find)


def everything_in(name: str, config: Config, cache_gb: float = cli.CACHE_GB) -> Split:
    """Every file of a folder or a table, whatever its layout, without labels."""
    if name in NAMED:
        raise UserError(f"{name} has no files to name: give --data a folder")
    layout = _read_unsorted(name := locate(name), config.audio, config.columns)
    dataset = Dataset.of_files(layout.root, layout.train, {}, DecodeOptions.of(config))
    _describe(name, dataset, "", layout.left_out)
    if config.audio:
        check_audio_extra()
        return dataset.train
    ImageCache(cache_gb).announce()
    return _cached(replace(dataset.train, options=decode_options(dataset.train, config, may_find=False)), cache_gb)


def in_windows(split: Split, config: Config) -> Split:
    """Each recording once for every window that it holds, so that an epoch hears about all of the sound."""

    def count(row: int) -> int:
        with suppress(UnreadableError):  # training names it
            return max(1, split.sound_length(row, config.sample_rate) // config.window)
        return 1

    counts = distributed.on_rank_zero(lambda: list(map(count, range(len(split)))))
    return split[np.repeat(np.arange(len(split)), counts)]


def with_transforms(dataset: Dataset, own: Own) -> Dataset:
    return dataset.map(lambda split: replace(split, transforms=Transforms(own.transform, own.eval_transform)))


def _describe(name: str, dataset: Dataset, test_name: str, left_out: list[str]) -> None:
    train, test = Counter(dataset.train.labels.tolist()), Counter(dataset.test.labels.tolist())
    if not dataset.classes:
        console.note(
            f"{name}: {len(dataset.train):,} {'files' if dataset.train.rows is None else 'items'}, read without labels"
        )
    else:
        unlabelled = f", {train[UNLABELLED]:,} of them unlabelled" if train[UNLABELLED] else ""
        tested = f"{len(dataset.test):,} to test on ({test_name})"
        sizes = f"to train on{unlabelled}, and {tested}" if test_name else f"items{unlabelled}, with no test split"
        console.note(f"{name}: {len(dataset.train):,} {sizes}")
        counts = (
            f"{label} {train[i]:,}" + (f" + {test[i]:,}" if test_name else "")
            for i, label in enumerate(dataset.classes)
        )
        console.note(
            f"  {len(dataset.classes):,} classes{' (training + test)' if test_name else ''}: {some(counts, most=20)}"
        )
        if untested := [label for i, label in enumerate(dataset.classes) if len(dataset.test) and not test[i]]:
            console.note(f"  no test file for: {some(untested)}")
    for phrase in left_out:
        console.note(f"  left out: {phrase}")
