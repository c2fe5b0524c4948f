"""What a sample of a split's files shows: their pixel range and their shapes."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from config import Config
from twoview import console
from twoview.data.dataset import Split
from twoview.data.images import DecodeOptions, find_pixel_range, image_size, read_high_depth_values
from twoview.data.unreadable import UnreadableError

_SAMPLED = 100  # files that the pixel range is found from


def _evenly(rows: Any, count: int) -> Any:
    return rows[:: len(rows) // count + 1]


def decode_options(split: Split, find_range: bool) -> DecodeOptions:
    """The split's options, with one pixel range for all its files of high bit depth, from a fixed sample of them."""
    not_jpegs = [row for row in range(len(split)) if not split.path(row).lower().endswith((".jpg", ".jpeg"))]
    values = []
    for row in _evenly(not_jpegs, _SAMPLED):
        with suppress(UnreadableError):
            if (wide := read_high_depth_values(split.path(row))) is not None:
                values.append(np.random.default_rng(0).choice(wide.ravel(), min(wide.size, 50_000), replace=False))
    options = split.options
    found = find_pixel_range(np.concatenate(values)) if values else None
    if found and find_range and not options.pixel_range:
        options = replace(options, pixel_range=found)
        console.note(
            f"  pixel range {found[0]:g} to {found[1]:g}, found from {len(values)} files; --pixel-range sets it"
        )
    elif found and options.pixel_range:
        low, high = options.pixel_range
        console.note(f"  pixel range {low:g} to {high:g}; a sample of the files spans {found[0]:g} to {found[1]:g}")
        if min(high, found[1]) - max(low, found[0]) < (high - low) / 4:
            console.warn(
                "these files fill less than a quarter of the pixel range, and lose contrast: give --pixel-range"
            )
    return options


def sample_sizes(split: Split) -> list[tuple[int, int]]:
    sizes = []
    for row in _evenly(range(len(split)), 25):
        with suppress(UnreadableError):
            sizes.append(image_size(split.path(row)))
    return sizes


def warn_of_cut_edges(split: Split, config: Config) -> None:
    """For evaluation on the central square."""
    if config.audio or config.eval_whole or split.files is None:
        return
    sizes = sample_sizes(split)
    if sum(min(size) / max(size) < 0.66 for size in sizes) > len(sizes) / 2:
        console.warn(
            "evaluation's central square loses over a third of most of these images: add --eval-whole to keep it"
        )
