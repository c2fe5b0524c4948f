"""What a sample of a split's files shows: their pixel range, their shapes, and whether some are masks."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from config import Config
from twoview import console
from twoview.data.dataset import Dataset, Split
from twoview.data.images import (
    UNCLEAR_ALPHA,
    DecodeOptions,
    find_pixel_range,
    has_alpha,
    image_size,
    read_high_depth_values,
    read_image,
    recording_warnings,
)
from twoview.data.layout import Layout
from twoview.data.unreadable import UnreadableError
from utils import UserError

_SAMPLED = 100  # files that the pixel range is found from
_MASK_ENDING = re.compile(r"[ _.-](masks?|gt|seg|segmentation|labels?)$", re.IGNORECASE)
_ANNOTATIONS = {"mask", "masks", "label", "labels", "annotation", "annotations", "gt", "segmentation", "segmentations"}


def _evenly(rows: Any, count: int) -> Any:
    return rows[:: len(rows) // count + 1]


def decode_options(split: Split, config: Config, may_find: bool) -> DecodeOptions:
    """How to decode the split for this model. The pixel range is the model's, so no file's depends on its neighbours.

    A model that has none gets one from a fixed sample of its training files, if it `may_find` one.
    """
    options, values = DecodeOptions.of(config), []
    not_jpegs = [row for row in range(len(split)) if not split.path(row).lower().endswith((".jpg", ".jpeg"))]
    for row in _evenly(not_jpegs, _SAMPLED):
        with suppress(UnreadableError), console.quiet():
            if (wide := read_high_depth_values(split.path(row))) is not None:
                values.append(np.random.default_rng(0).choice(wide.ravel(), min(wide.size, 50_000), replace=False))
    found = find_pixel_range(np.concatenate(values)) if values else None
    if not found or (config.data_rules == 1 and not config.pixel_range):  # format 1 reads by the type's range
        return options

    theirs = f"{found[0]:g} {found[1]:g}"
    if not config.pixel_range:
        if not may_find:
            raise UserError(
                f"these files are not 8-bit, and the model has no range for them: add --pixel-range {theirs}"
            )
        console.note(
            f"  pixel range {found[0]:g} to {found[1]:g}, found from {len(values)} files; --pixel-range sets it"
        )
        return replace(options, pixel_range=found)
    low, high = config.pixel_range
    overlap = min(high, found[1]) - max(low, found[0])
    if config.found_pixel_range and overlap < (found[1] - found[0]) / 4:
        raise UserError(
            f"these files lie mostly outside the model's pixel range of {low:g} to {high:g}: if they are in other "
            f"units, add --pixel-range {theirs}"
        )
    console.note(f"  pixel range {low:g} to {high:g}; a sample of the files spans {found[0]:g} to {found[1]:g}")
    if overlap < (high - low) / 4:
        console.warn("these files fill less than a quarter of the pixel range, and lose contrast: give --pixel-range")
    return options


def with_range_of(dataset: Dataset, config: Config) -> Config:
    """The settings, with any pixel range that `decode_options` found."""
    found = None if config.pixel_range else dataset.train.options.pixel_range
    return replace(config, pixel_range=found, found_pixel_range=True) if found else config


def sample_sizes(split: Split) -> list[tuple[int, int]]:
    sizes = []
    for row in _evenly(range(len(split)), 25):
        with suppress(UnreadableError):
            sizes.append(image_size(split.path(row)))
    return sizes


def is_mostly_long(split: Split) -> bool:
    """Whether a central square loses over a third of most of the images."""
    sizes = [] if split.files is None else sample_sizes(split)
    return sum(min(size) / max(size) < 0.66 for size in sizes) > len(sizes) / 2


def warn_of_cut_edges(split: Split, config: Config) -> None:
    """A saved model keeps its preprocessing, whatever it is shown."""
    if not (config.audio or config.eval_whole or config.eval_squash) and is_mostly_long(split):
        console.warn(
            "this model's central square loses over a third of most of these images: add --eval-whole to keep it"
        )


def refuse_unclear_alpha(split: Split) -> None:
    """A fourth channel that is mostly neither clear nor opaque is as likely to be data, such as infrared."""
    sample = [] if split.files is None else _evenly(range(len(split)), 25)
    with recording_warnings() as problems, console.quiet():
        for row in sample:
            with suppress(UnreadableError):
                if has_alpha(split.path(row)):
                    split.read_image(row)
    if problems.count(UNCLEAR_ALPHA) > len(sample) / 2:
        raise UserError(
            f"most images in {split.root} have a fourth channel: add --ignore-alpha if it is data, such as infrared, "
            "or --no-ignore-alpha if it is transparency"
        )


def refuse_masks(layout: Layout) -> None:
    """Segmentation masks would be trained on and scored as if they were images."""
    files = {file: label for split in (layout.train, *layout.tests.values()) for file, label in split.items()}

    def is_mask(file: str) -> bool:
        """Nearly all its pixels have one of a few values."""
        with suppress(UnreadableError), console.quiet():
            counts = sorted(read_image(os.path.join(layout.root, file), 64).convert("L").histogram())
            return sum(counts[-4:]) > 0.9 * sum(counts)
        return False

    namesakes = defaultdict(list)
    for file in files:
        namesakes[_MASK_ENDING.sub("", os.path.splitext(file)[0])].append(file)
    sample = _evenly([pair for pair in namesakes.values() if len(pair) == 2], 10)
    masks = [pair for pair in sample if is_mask(pair[0]) != is_mask(pair[1])]
    if len(masks) > len(sample) / 2:
        image, mask = sorted(masks[0], key=is_mask)
        raise UserError(
            f"in {layout.root}, files such as {mask} look like masks of their namesakes, such as {image}: "
            "move the masks elsewhere, or list the images in a label table"
        )
    for name in sorted({label for label in files.values() if label and label.lower() in _ANNOTATIONS}):
        sample = _evenly([file for file, label in files.items() if label == name], 10)
        if sum(map(is_mask, sample)) > len(sample) / 2:
            raise UserError(f"in {layout.root}, {name} holds masks, and is no class: give the images' folder alone")
