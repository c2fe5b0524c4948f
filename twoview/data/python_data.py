"""The reader of a program's data: an array, a list or a `Dataset`, whose items are `x` or `(x, label)`."""

import bisect
import io
import numbers
import os
import pickle
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset, get_worker_info
from torchvision.datasets import DatasetFolder, VisionDataset

import utils
from loader import UNLABELLED
from twoview import distributed, randomness
from twoview.data.images import Array, DecodeOptions, describe
from twoview.data.items import TRAIN, Items, Source
from twoview.data.records import EXAMINED, content_of, examine, hash_of
from twoview.data.transforms import copied
from twoview.data.workers import stream
from utils import UserError

_CHUNK = 512  # items
_SHARED = (np.ndarray, Tensor, Image.Image, bytes, FunctionType, type)


class Collections(Source):
    """One such collection, or a dict of them under "train", "val" and "test". It counts through them in turn."""

    def __init__(self, data: Any, has_workers: bool = False) -> None:
        parts = dict(data) if isinstance(data, Mapping) else {"train": data}
        if any(isinstance(part, str | os.PathLike) for part in parts.values()):
            raise UserError("a dict of data holds arrays or Datasets: for files, give the folder above train and test")
        if "train" not in parts or not set(parts) <= {"train", "val", "test"}:
            raise UserError(f'a dict of data has "train", and may have "val" and "test", but this has {list(parts)}')
        self.parts = {name: _indexable(parts[name]) for name in ("train", "val", "test") if name in parts}
        self.size = sum(map(len, self.parts.values()))
        # Many a Dataset opens a file or a connection at its first item, and counts on that happening in a worker.
        self._copies = own_copy(self.parts) if has_workers and not is_plain(data) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_copies": None}

    def locate(self, index: int) -> tuple[Any, int]:
        for part in (self._copies if self._copies and not get_worker_info() else self.parts).values():
            if index < len(part):
                return part, index
            index -= len(part)
        raise IndexError(index)

    def name(self, index: int) -> str:
        return str(self.locate(index)[1])

    def read(self, index: int) -> Any:
        with randomness.borrowed():
            return self.seeded(index)[0]

    def draw(self, index: int) -> Any:
        return self._with_label(index)[0]

    def is_random(self) -> bool:
        with randomness.borrowed():
            readings = [(self.seeded(index)[0], self.draw(index)) for index in self._some()]
        return any(_hash(first) != _hash(second) for first, second in readings)

    def signature(self, with_content: bool) -> int:
        """Tells it from another process's data, by some of its items."""
        with randomness.borrowed():
            return _hash([(x if with_content else None, label) for x, label in map(self.seeded, self._some())])

    def _some(self) -> list[int]:
        return np.linspace(0, self.size - 1, 24).astype(int).tolist()

    def seeded(self, index: int) -> tuple[Any, Any]:
        randomness.seed_all(0, 0, randomness.ITEM_STREAM, index)
        return self._with_label(index)

    def _with_label(self, index: int) -> tuple[Any, Any]:
        """A copy of `x`, which a transform may change in place, and the label or None."""
        part, place = self.locate(index)
        x, label = without_label(part[place])
        return copied(x), label

    def origin(self, index: int) -> Any:
        """The file or the array behind an item of torchvision's, by which it is known under any transform; or None."""
        data, place = _innermost(*self.locate(index))
        if isinstance(data, DatasetFolder) and len(data.samples) == len(data):
            return os.fspath(data.samples[place][0])
        is_in_memory = isinstance(data, VisionDataset) and isinstance(getattr(data, "data", None), Array)
        return data.data[place] if is_in_memory and len(data.data) == len(data) else None


def is_plain(data: Any) -> bool:
    """Whether reading it runs no `Dataset` of the user's own, which may keep a file open where no copy can see."""
    parts = data.values() if isinstance(data, Mapping) else data.datasets if type(data) is ConcatDataset else None
    if parts or type(data) in (Subset, tuple):
        return all(map(is_plain, parts or (data if type(data) is tuple else [data.dataset])))
    return type(data).__module__.split(".")[0] in ("builtins", "pathlib", "numpy", "pandas", "torch", "torchvision")


def own_copy(data: Any) -> Any:
    """A deep copy that shares the arrays, the code and anything with a `__del__`. None if it holds something open."""
    shared: list[Any] = []

    class LookingInside(pickle.Pickler):
        """It fails at anything open. Files and archives have a `__del__`, so `Sharing` alone would pass them by."""

        def persistent_id(self, x: Any) -> int | None:
            return 0 if isinstance(x, _SHARED) else None

    class Sharing(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            if not (isinstance(x, _SHARED) or hasattr(type(x), "__del__")):
                return None
            shared.append(x)
            return len(shared) - 1

    class Restoring(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return shared[place]

    try:
        LookingInside(io.BytesIO()).dump(data)
        Sharing(buffer := io.BytesIO()).dump(data)
        return Restoring(io.BytesIO(buffer.getvalue())).load()
    except Exception:  # pickle raises many kinds
        return None


def _hash(x: Any) -> int:
    return hash_of(*map(content_of, tree_leaves(x)))


def read_python(data: Any, options: DecodeOptions | None, workers: int) -> Items:
    """Reads every item once, for its label and its record. Sounds have no `options`."""
    source = Collections(data, has_workers=workers > 0)
    is_random = any(utils.gather_objects(source.is_random()))
    if utils.side_group.get():  # there are several processes
        distributed.check_same_data(source.size, source.signature(with_content=not is_random))
    items = replace(utils.on_rank_zero(lambda: _table(source, options, workers)), source=source)
    items.records["position"] = hash_of(b"position", items.labels.numpy().tobytes()) ^ items.index
    items.records["place"] = items.records["position" if is_random else "id"]  # random pixels are not seen again
    return items


def _table(source: Collections, options: DecodeOptions | None, workers: int) -> Items:
    """It lacks its source, which may not be able to travel to the other processes."""
    examined, given = np.zeros(source.size, EXAMINED), []
    jobs = [range(start, min(start + _CHUNK, source.size)) for start in range(0, source.size, _CHUNK)]
    results = stream(partial(_examine_some, source, options), jobs, torch.device("cpu"), workers)
    for job, (_, (chunk, labels)) in zip(jobs, utils.progress(results, total=len(jobs), desc="reading"), strict=True):
        examined[job.start : job.stop] = chunk
        given += labels.tolist()
    records = examined["record"].copy()
    records["group"] = records["id"]

    names, classes = _class_names(source, given)
    number_of = {name: number for number, name in enumerate(classes)}
    labels = torch.tensor([number_of.get(names.get(index, ""), UNLABELLED) for index in range(source.size)])
    splits = np.array(list(source.parts), object).repeat(list(map(len, source.parts.values())))
    if len(unlabelled := splits[(splits != TRAIN) & (labels == UNLABELLED).numpy()]):
        raise UserError(f'every item of "{unlabelled[0]}" needs a label: make them (x, label)')
    return Items.of(Source(), labels, classes=classes, splits=splits, records=records, thumbnails=examined["thumbnail"])


def _examine_some(source: Collections, options: DecodeOptions | None, job: range) -> tuple[Any, ...]:
    examined, labels = np.zeros(len(job), EXAMINED), np.full(len(job), None)
    with randomness.borrowed():
        for i, index in enumerate(job):
            x, labels[i] = source.seeded(index)
            examined[i] = examine(x, options, known_as=source.origin(index))
    return [], (examined, labels)


def _class_names(source: Collections, labels: list[Any]) -> tuple[dict[int, str], list[str]]:
    """Each labelled item's class, and the classes in their labels' order.

    A number takes its name from the `classes` of its own Dataset, as two ImageFolders may number theirs otherwise.
    """
    given = {index: label for index, label in enumerate(labels) if label is not None}
    names: dict[int, Any] = {index: _name(_innermost(*source.locate(index))[0], given[index]) for index in given}
    if None in names.values():
        if len(set(map(type, given.values()))) > 1:
            raise UserError("some labels are numbers and some are names: use one kind")
        names = {index: str(label) for index, label in given.items()}
    first_label = {names[index]: given[index] for index in reversed(names)}
    classes = sorted(first_label, key=lambda name: (isinstance(first_label[name], str), first_label[name]))
    return (names, classes) if len(classes) > 1 else ({}, [])  # one class is ImageFolder's way of having none


def _innermost(data: Any, index: int) -> tuple[Any, int]:
    """The Dataset that an item comes from, and its place there."""
    if type(data) is Subset:
        return _innermost(data.dataset, int(data.indices[index]))
    if type(data) is ConcatDataset:
        part = bisect.bisect_right(data.cumulative_sizes, index)
        return _innermost(data.datasets[part], index - [0, *data.cumulative_sizes][part])
    return data, index


def _name(data: Any, label: Any) -> str | None:
    if isinstance(label, str):
        return label
    names: Any = None if getattr(data, "target_transform", None) else getattr(data, "classes", None)
    if isinstance(names, Mapping):  # from the numbers to the names, or the other way
        name = names.get(label, next((name for name, number in names.items() if number == label), None))
        return name if isinstance(name, str) else None
    return str(names[label]) if _is_collection(names) and label in range(len(names)) else None


def _indexable(data: Any) -> Any:
    if isinstance(data, tuple) and len(data) == 2 and all(map(_is_collection, data)):  # (images, labels)
        if len(data[0]) != len(data[1]):
            raise UserError(f"the data has {len(data[0]):,} inputs and {len(data[1]):,} labels: give one for each")
        return StackDataset(*map(_indexable, data))
    if not _is_collection(data) or isinstance(data, IterableDataset):
        raise UserError(f"the data is {describe(data)}: give a name, a folder, an array, or a Dataset with a length")
    if not len(data):
        raise UserError("the data is empty")
    if isinstance(data, Tensor):
        return data.cpu()  # a forked worker cannot touch a GPU
    return data.to_numpy() if hasattr(data, "iloc") else data  # pandas' own index need not count from 0


def _is_collection(data: Any) -> bool:
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, str)


def without_label(item: Any) -> tuple[Any, Any]:
    """`x` and its label, which is a whole number or a name; or None, for no label and for a negative one."""
    if not isinstance(item, tuple | list):
        return item, None
    *parts, label = item
    if isinstance(label, Array | np.generic) and parts and np.prod(label.shape) == 1:
        label = label.item()
    is_name = isinstance(label, str) and not (parts and isinstance(parts[0], str) and os.path.isfile(label))
    if not (parts and (is_name or label is None or isinstance(label, numbers.Real))):
        parts, label = list(item), None
    elif isinstance(label, numbers.Real):
        if label == label and label % 1:
            raise UserError(f"an item has the label {label}, which is no class: use whole numbers or names, or none")
        label = int(float(label)) if float(label) >= 0 else None
    return parts[0] if len(parts) == 1 else tuple(parts), None if label == "" else label
