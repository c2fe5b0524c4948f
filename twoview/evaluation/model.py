"""A saved network, ready to embed and to classify images from Python."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

import utils
from config import given_settings
from linear_eval import check_finite, embed
from twoview import console, randomness
from twoview.cli import Options
from twoview.data import inputs, readers, survey
from twoview.data.images import Array, DecodeOptions, as_numpy, describe, is_path
from twoview.data.items import Items, Source
from twoview.data.python_data import Collections, without_label
from twoview.data.records import examine
from twoview.data.transforms import Transforms, copied, with_eval_transform
from twoview.data.unreadable import skipped_files
from twoview.evaluation import verdict
from twoview.full_config import FullConfig
from twoview.weights.checkpoint import BACKBONE, Checkpoint, open_checkpoint
from twoview.weights.custom_backbone import CustomBackbone, is_custom
from twoview.weights.loading import load_backbone, load_head
from utils import UserError, read_lines

_BATCH_SIZE = 64


@dataclass(frozen=True)
class Model:
    """A frozen backbone that prepares its own input, and a linear `head` with its `classes` if it is a classifier.

    It takes one item or many: a list, an array, a `Dataset`, or a folder's files in the order of their paths. An image
    is a path, a PIL image, an array or a tensor, of any size. docs/python.md has the details.
    """

    network: Any  # `backbone`, with its `width`
    config: FullConfig
    head: nn.Linear | None
    classes: list[str] | None
    eval_transform: Callable[[Any], Any] | None
    checkpoint: Checkpoint  # all else that its file held, for `evaluate`
    trainable: frozenset[str]  # the parameters that fine-tuning may change
    folder: Path | None = None  # of its run
    history: list[dict[str, Any]] = field(default_factory=list)  # the lines of that run's metrics.jsonl

    def __repr__(self) -> str:
        kind = f"a classifier of {len(self.classes)} classes" if self.classes else f"{self.network.width} features"
        return f"<twoview.Model: {self.config.arch}, {kind}" + (f", in {self.folder}>" if self.folder else ">")

    @property
    def backbone(self) -> Any:
        """The network. A custom one is of its own class."""
        return self.network.model if isinstance(self.network, CustomBackbone) else self.network

    @property
    def finished(self) -> bool:
        """False if its run was stopped before its last step."""
        return self.checkpoint.is_finished

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def as_checkpoint(self) -> Checkpoint:
        """With `backbone` as it is now, whatever has been done to it or to the module that it was copied from."""
        network, place = copy.deepcopy(self.network), self.checkpoint.backbone or BACKBONE
        for name, parameter in network.named_parameters():
            parameter.requires_grad_(name in self.trainable)
        model, now = dict(self.checkpoint.model), network.cpu().state_dict(prefix=f"{place}.")
        if not all(name in model and torch.equal(model[name], x) for name, x in now.items()):  # for every encoder
            for each in {place, *(name.split(".backbone.")[0] + ".backbone" for name in model if ".backbone." in name)}:
                model |= network.state_dict(prefix=f"{each}.")
        module = network.model if isinstance(network, CustomBackbone) else None
        return replace(self.checkpoint, model=model, backbone=place, module=module)

    def embed(self, images: Any) -> np.ndarray:
        """The backbone's features: float32, with one row for each item."""
        rows, c = [torch.empty(0, self.network.width)], self.config
        options, transforms = DecodeOptions.of(c), Transforms(eval_transform=self.eval_transform)
        no_autocast = torch.autocast(self.device.type, enabled=False)  # the caller's is for the caller's own network
        with console.call(is_from_python=True), no_autocast:
            for batch in _batches(images, c):
                items = Items.of(_Batch(batch), torch.zeros(len(batch)), options=options, transforms=transforms)
                if c.pixel_range and inputs.decodes_images(c):
                    _check_values(batch, items, c)
                vectors, _ = embed(self.network, items, c, workers=0)
                if len(vectors) < len(batch):  # each item is owed a row
                    raise UserError(f"cannot read {min(skipped_files(), default='an item')}")
                check_finite(vectors)
                rows.append(vectors.cpu())
        return torch.cat(rows).numpy()

    def probabilities(self, images: Any) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        if self.head is None:
            raise UserError("this model is no classifier: load one from linear_eval.py --save (twoview-eval)")
        with torch.autocast("cpu", enabled=False):
            return self.head(torch.from_numpy(self.embed(images))).softmax(dim=1).numpy()

    def predict(self, images: Any) -> list[str]:
        """The name of each image's likeliest class."""
        labels = self.probabilities(images).argmax(axis=1)
        assert self.classes
        return [self.classes[label] for label in labels]


class _Batch(Source):
    def __init__(self, items: list[Any]) -> None:
        self._items = items

    def read(self, index: int) -> Any:
        return self._items[index]

    def draw(self, index: int) -> Any:
        return copied(self._items[index])  # as an eval_transform may work in place


def _check_values(batch: list[Any], items: Items, config: FullConfig) -> None:
    """Refuse other units than the model's, and 16-bit colour of which Pillow has kept only the high byte."""
    some = items[:8]
    some.records[:] = [examine(x, items.options)["record"] for x in batch[:8]]
    with console.quiet():
        survey.check_range(survey.span_of(some), config)
    for image in (x for x in batch if isinstance(x, Image.Image) and x.mode in ("RGB", "RGBA")):
        path = os.fsdecode(getattr(image, "filename", ""))
        if not os.path.isfile(path) or not isinstance(DecodeOptions().decode(path).values, Image.Image):
            fix = "pass its path, or a uint8 array if it is 8-bit already"
            raise UserError(f"this model is for a high bit depth, and Pillow may have cut this image to 8 bits: {fix}")


def _batches(items: Any, config: FullConfig) -> Iterator[list[Any]]:
    if is_path(items) and os.path.isdir(folder := os.path.expanduser(items)):
        files = readers.list_everything(folder, config)
        items = sorted(map(files.read, range(len(files))))
    if isinstance(items, tuple) and len(items) == 2:
        items = _first_of_two(*items, config)
    if isinstance(items, torch.utils.data.Dataset) and not isinstance(items, Iterable):
        source = Collections(items)
        survey.warn_if_random(Items.of(source, torch.zeros(1)))
        items = ((source.read(index), None) for index in range(source.size))
    elif _is_one(items, config):
        items = [items]
    remaining = (without_label(item)[0] for item in items)
    while batch := list(islice(remaining, _BATCH_SIZE)):
        yield batch


def _first_of_two(first: Any, second: Any, config: FullConfig) -> Any:
    """A tuple may be an item with its label, all the items with their labels or second views, or just two items."""
    is_many = isinstance(first, list | Array) and not _is_one(first, config)
    is_a_name = isinstance(second, str) and not os.path.isfile(second) and not is_path(first)
    is_a_label = is_a_name or isinstance(second, int | np.integer) or getattr(second, "ndim", 1) == 0
    return first if is_many or is_a_label else (first, second)


def _is_one(x: Any, config: FullConfig) -> bool:
    """Whether this is a single item. An array of three dimensions can be one image, or several gray ones."""
    if not isinstance(x, Array) or as_numpy(x[:0]).dtype.kind in "OSU":
        return isinstance(x, str | os.PathLike | Image.Image | Mapping)
    if config.audio:
        return x.ndim == 1
    if config.custom_input and (ndim := str(config.item_form).partition(":")[2]).isdecimal():
        return x.ndim == int(ndim)
    if x.ndim == 3 and len(x) == 3 and x.shape[2] not in (1, 3, 4):
        raise UserError(f"{describe(x)} may be one image or three gray ones: pass [x] for one, or list(x) for three")
    return x.ndim < 3 or (x.ndim == 3 and (x.shape[2] in (1, 3, 4) or len(x) in (1, 3)))


def as_model(checkpoint: Checkpoint, eval_transform: Callable[[Any], Any] | None, device: torch.device) -> Model:
    with randomness.borrowed():  # building a network draws random numbers, and the caller's are not ours
        network = load_backbone(checkpoint)
        head = load_head(checkpoint, network.width)
    trainable = frozenset(name for name, parameter in network.named_parameters() if parameter.requires_grad)
    network = utils.place(network, device).eval().requires_grad_(False)
    config, is_run = with_eval_transform(checkpoint.config, eval_transform), checkpoint.kind == "run"
    heads = checkpoint.model if is_run else {}  # for features="projection"
    checkpoint = replace(checkpoint, config=config, model=heads, optimizer=None, module=None)
    model = Model(network, config, head, checkpoint.classes, eval_transform, checkpoint, trainable)
    if not is_run:
        return model
    lines = read_lines(checkpoint.path.with_name("metrics.jsonl"))
    return replace(model, folder=checkpoint.path.parent, history=[x for x in lines if x["step"] <= checkpoint.step])


def open_to_use(options: Options, is_baseline: bool = False) -> Checkpoint:
    """Open the network that `flags.add_source`'s options name, and recall any verdict against it."""
    with randomness.borrowed():
        checkpoint = open_checkpoint(path := options.checkpoint, options.arch, options.image_size)
    if options.backbone is not None and not is_custom(checkpoint.config.arch):
        raise UserError(f"{path} holds {checkpoint.config.arch}, and no network of your own: leave backbone out")
    if not is_baseline:
        verdict.warn_if_worse(path)
    config = replace(checkpoint.config, **given_settings(options, ["mean", "std"]))
    return replace(checkpoint, module=options.backbone, config=config)
