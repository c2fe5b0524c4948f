"""From an image of any size to the square that evaluation sees."""

from typing import Any

import torchvision.transforms.functional as TF
from PIL import Image

import loader

# The settings of `Config` that make a network's evaluation input.
PREPROCESSING = ("eval_size", "eval_resize", "eval_whole", "eval_squash", "interpolation", "mean", "std")


def central_square(image: Image.Image, c: Any) -> Image.Image:
    """`c` has those settings. With `eval_whole` the square is the whole image, squeezed."""
    interpolation = TF.InterpolationMode(c.interpolation)
    if c.eval_whole:
        return TF.resize(image, [c.eval_size, c.eval_size], interpolation)
    if c.eval_squash:
        return TF.center_crop(TF.resize(image, [c.eval_resize] * 2, interpolation), [c.eval_size])
    sides = image.height, image.width
    if max(sides) > 16 * min(sides):  # resizing all of a thin strip could take gigabytes
        image = TF.center_crop(image, [min(side, 8 * min(sides) + side % 2) for side in sides])
    return loader.central_square(image, c)
