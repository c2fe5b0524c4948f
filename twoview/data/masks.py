"""Segmentation masks among a folder's images, which would be trained on and scored as if they were images."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from functools import cache

from twoview.data.images import IMAGE_SUFFIXES, DecodeOptions
from twoview.data.unreadable import UnreadableError
from utils import UserError

_MASK_ENDING = re.compile(r"[ _.-](masks?|gt|seg|segmentation|labels?)$", re.IGNORECASE)
_ANNOTATIONS = {"mask", "masks", "label", "labels", "annotation", "annotations", "gt", "segmentation", "segmentations"}


def refuse_masks(root: str, files: list[str]) -> None:
    """Their names raise the suspicion, and the pixels of about ten decide."""

    @cache
    def is_mask(file: str, most_white: float = 1.0) -> bool:
        """Nearly all its pixels have one of a few values. So do a scanned page's, but those are mostly white."""
        with suppress(UnreadableError):
            image = DecodeOptions(range_of_type=True).rgb(os.path.join(root, file), 64)
            counts = image.convert("L").histogram()
            return sum(sorted(counts)[-4:]) > 0.9 * sum(counts) and sum(counts[200:]) <= most_white * sum(counts)
        return False

    namesakes, by_folder = defaultdict(list), defaultdict(list)
    for file in (file for file in files if file.lower().endswith(IMAGE_SUFFIXES)):
        namesakes[_MASK_ENDING.sub("", file.rpartition(".")[0])].append(file)
        by_folder[file.rpartition("/")[0]].append(file)

    pairs = [pair for pair in namesakes.values() if len(pair) == 2]
    sample = pairs[:: len(pairs) // 10 + 1]
    masks = [pair for pair in sample if is_mask(pair[0]) != is_mask(pair[1])]
    if len(masks) > len(sample) / 2:
        image, mask = sorted(masks[0], key=is_mask)
        fix = "move the masks elsewhere, or if they are none, add --trust-layout"
        raise UserError(f"in {root}, files such as {mask} look like masks of their namesakes, such as {image}: {fix}")
    names = {name for folder in by_folder for name in folder.split("/") if name.lower() in _ANNOTATIONS}
    for name in sorted(names):
        inside = [file for folder, its in by_folder.items() if name in folder.split("/") for file in its]
        some = inside[:: len(inside) // 10 + 1]
        if len(inside) < len(files) and sum(is_mask(file, most_white=0.75) for file in some) > len(some) / 2:
            raise UserError(f"in {root}, {name} holds masks: give the images' folder alone, or add --trust-layout")
