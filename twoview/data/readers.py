"""The edge: a name, a folder, a label table or a program's data goes in, and a table of `Items` comes out."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

import loader
import utils
from twoview import cli, console, distributed
from twoview.data import records
from twoview.data.audio import check_audio_extra
from twoview.data.cache import VERSION, Cache
from twoview.data.file_table import Entry, file_table
from twoview.data.folders import read_folder, usable_files, walk
from twoview.data.images import DecodeOptions, is_path
from twoview.data.items import LEFT_OUT, TRAIN, Items
from twoview.data.label_tables import BESIDE, is_table, read_beside, read_table
from twoview.data.masks import refuse_masks
from twoview.data.named import read_named
from twoview.data.python_data import read_python
from twoview.data.transforms import Transforms
from twoview.data.workers import stream
from twoview.full_config import FROM_PYTHON, FullConfig
from utils import UserError

_MAX_EXAMINED = 1_000_000  # files; of more, those that need no split of ours go by name
_CHUNK = 256  # files
RECORDS = "records.npz"  # in a run's folder


def locate(data: Any) -> str:
    """A data set's own name, or a folder's or table's absolute path. (For a folder called cifar10, write ./cifar10.)"""
    if not is_path(data):
        return FROM_PYTHON
    name = data if isinstance(data, str) else os.path.join(".", data)  # a Path is never a data set's name
    if name == FROM_PYTHON or loader.locate(name):
        return loader.locate(name) or name
    path = Path(name).expanduser()
    if path.is_file() and is_table(name):
        return str(path.parent.resolve() / path.name)  # if it is a link, its files lie beside the link
    if path.is_file():
        raise UserError(f"{name} is neither a folder nor a CSV table: unpack it, or save it as CSV")
    if not path.is_dir():
        raise UserError(f"there is no folder or table {name}: give one, or one of {', '.join(loader.NAMED)}")
    return str(path.resolve())


def list_labelled(name: str, config: FullConfig) -> Items:
    """A folder's or a table's files, with their classes, splits and groups."""
    if is_table(name):
        return read_table(name, config)
    found = list(walk(name))
    files, left_out = usable_files(name, [x for x in found if os.path.basename(x) not in BESIDE], config.audio)
    items = read_folder(name, files, left_out, read_beside(name, found, config), "group=" not in config.columns)
    if not config.trust_layout:
        refuse_masks(name, files)
    return items


def list_everything(name: str, config: FullConfig) -> Items:
    """All of them as unlabelled training data, whatever their layout."""
    if is_table(name):
        return read_table(name, config, labelled=False)
    files, left_out = usable_files(name, list(walk(name)), config.audio)
    return file_table(name, name, list(map(Entry, files)), left_out)


@dataclass(frozen=True)
class Reader:
    config: FullConfig = field(default_factory=FullConfig)  # whether it is audio, the headings, and how to decode
    cache: Cache = field(default_factory=Cache)
    workers: int = 0
    transforms: Transforms = field(default_factory=Transforms)
    list_files: Callable[[str, FullConfig], Items] = list_labelled
    is_resuming: bool = False  # it then refuses nothing that the run once took, and lists every file
    may_hold_out: bool = True
    run_folder: Any = None  # its RECORDS may spare reading the files

    @classmethod
    def of(cls, config: FullConfig, options: cli.Options) -> Self:
        transforms = Transforms(options.transform, options.eval_transform)
        return cls(config, Cache(options.cache_gb), options.workers, transforms)

    def read(self, data: Any, must_compare: bool = False) -> Items:
        """Every process calls it. `must_compare` asks for the records of all the files, however many they are."""
        name, options = locate(data), DecodeOptions.of(self.config)
        if os.environ.get("LOCAL_RANK", "0") == "0":  # once on each node
            self.cache.make_room()
        if loader.locate(name):
            items = read_named(name, self.config.audio)
        elif not is_path(data):
            items = read_python(data, None if self.config.audio else options, self.workers)
        elif name == FROM_PYTHON:
            raise UserError("this run's data came from a program: pass it to twoview.pretrain or twoview.evaluate")
        else:
            self._compare_nodes(name)
            items = utils.on_rank_zero(lambda: self._read_files(name, must_compare))
        decoder = replace(items.options, **vars(options))  # the reader of an earlier release may bring its own kind
        return replace(items, options=decoder, cache=self.cache, transforms=self.transforms)

    def _compare_nodes(self, name: str) -> None:
        """By their files' names and some sizes. Each node's first process looks, as does any with another path."""
        names, count, signature = utils.gather_objects(name), None, None
        is_a_node = os.environ.get("LOCAL_RANK", "0") == "0"
        if sum(utils.gather_objects(is_a_node)) == len(set(names)) == 1:
            return
        if is_a_node or name != names[0]:
            with console.quiet():
                items = self._list(name)
            count, files = len(items), list(map(items.name, range(len(items))))
            sizes = [len(records.read_or_nothing(items.read(row))) for row in range(0, count, count // 24 + 1)]
            signature = records.hash_of(repr((files, sizes)).encode())
        distributed.check_same_data(count, signature)

    def _list(self, name: str) -> Items:
        c = self.config
        try:
            items = self.list_files(name, replace(c, trust_layout=c.trust_layout or self.is_resuming))
        except UserError:
            if not self.is_resuming or "split=" in c.columns:
                raise
            return replace(self, config=replace(c, columns=(*c.columns, "split=")))._list(name)  # it may have had none
        items = replace(items, doubt="") if c.trust_layout or (self.is_resuming and c.holdout) else items
        return items if self.is_resuming and is_table(name) else items[items.splits != LEFT_OUT]

    def _read_files(self, name: str, must_compare: bool) -> Items:
        items = self._list(name)
        if self.config.audio:
            check_audio_extra()
        self.cache.announce()
        needs_our_split = self.config.holdout and items.classes and (items.splits == TRAIN).all()
        if needs_our_split and not self.may_hold_out:
            fix = "give imagefolder:ROOT, with train/CLASS/ and any val/CLASS/; or hold some out by --holdout"
            raise UserError(f"{name} has no labelled test split, and the imagenet recipe trains on everything: {fix}")
        if len(items) <= _MAX_EXAMINED or needs_our_split or must_compare:
            return self._examined(items)

        console.warn(f"{name} has over {_MAX_EXAMINED:,} files, so they go by name, and no copies are sought")
        some = slice(None, None, len(items) // 200)  # which show what the data is like
        items.records[some] = self._examined(items[some]).records
        items.records["id"] = [records.hash_of(os.fsencode(items.name(row))) for row in range(len(items))]
        items.records["stamp"] = items.records["content"] = 0  # nor would their pixels or features fit the cache
        return replace(items, goes_by_name=True)

    def _examined(self, items: Items) -> Items:
        """With its records. The cache keeps them, and so does a run, so a file is read for its record once."""
        options = None if self.config.audio else replace(items.options, ignore_alpha=self.config.ignore_alpha)

        def compute(rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
            jobs = [rows[start : start + _CHUNK] for start in range(0, len(rows), _CHUNK)]
            results = stream(partial(_examine_files, items, options), jobs, torch.device("cpu"), self.workers)
            for done, (_, chunk) in zip(jobs, utils.progress(results, total=len(jobs), desc="comparing"), strict=True):
                yield done, chunk

        stamps, versions = np.array([records.stamps_of(items.read(row)) for row in range(len(items))], np.int64).T
        facts = repr((list(map(items.name, range(len(items)))), options, VERSION)).encode(), versions.tobytes()
        items = replace(items, listing=records.hash_of(*facts, items.labels.numpy().tobytes()))
        found, ties = self._saved(items, options)
        if found is not None:
            found["content"] = np.where(found["stamp"] == stamps, found["content"], stamps)  # it may be a copy
            found["stamp"], items = stamps, replace(items, ties=ties)
        else:
            folder = os.path.commonpath([os.path.dirname(items.read(row)) for row in (0, len(items) - 1)])
            examined = np.zeros(len(items), records.EXAMINED)
            self.cache.cached_rows(("records", folder, options), stamps, examined, compute)
            found, items = examined["record"].copy(), replace(items, thumbnails=examined["thumbnail"])
        found["place"], found["group"] = items.records["place"], items.records["group"]
        return replace(items, records=found)

    def _saved(self, items: Items, options: DecodeOptions | None) -> tuple[Any, Any]:
        """The records and the ties that the run's folder has for exactly these files."""
        with suppress(Exception), np.load(self.run_folder / RECORDS) as saved:  # it may be missing, or damaged
            found, ties = saved[f"records {items.listing}"], saved.get(f"ties {items.listing}")
            _, again = _examine_files(items, options, np.flatnonzero(found["is_broken"]))  # an error may have passed
            if (
                len(found) == len(items)
                and again["record"]["is_broken"].all()
                and (ties is not None or self.is_resuming)
            ):
                return found, ties
        return None, None


def _examine_files(items: Items, options: DecodeOptions | None, rows: np.ndarray) -> tuple[Any, ...]:
    return [], np.array([records.examine(items.read(row), options) for row in rows], records.EXAMINED)


def read_everything(data: str, config: FullConfig, options: cli.Options) -> Items:
    """Every file of a folder or a table, without labels; or all of a data set of the flat program."""
    items = replace(Reader.of(config, options), list_files=list_everything).read(data)
    console.note(f"{items.title}: {len(items):,} items")
    for phrase in items.left_out:
        console.note(f"  left out: {phrase}")
    return replace(items, thumbnails=None)
