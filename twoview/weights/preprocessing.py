"""A library's preprocessing as our settings. It is measured on test images, and not read from its configuration."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from twoview.data.inputs import central_square
from utils import UserError

_WIDTH, _HEIGHT = 600, 450
_TOLERANCE = 1.5  # the mean difference from the library's pixels, in levels of 255


def measure_preprocessing(arch: str, prepare: Callable[[Image.Image], Tensor]) -> tuple[dict[str, Any], bool]:
    """The settings with which ours gives what `prepare` does, and whether that puts blue first. Or a refusal."""
    plain = (Image.new("RGB", (_WIDTH, _HEIGHT), colour) for colour in ("black", "white", "red"))
    black, white, red = (prepare(image).double() for image in plain)
    size = black.shape[-1]
    if black.shape != (3, size, size):
        raise UserError(f"{arch} takes input of the shape {tuple(black.shape)}, not a square image: use another")
    low, span = (x[:, size // 2, size // 2, None, None] for x in (black, white - black))
    is_bgr = bool(((red - low) / span)[2].mean() > 0.5)

    def theirs(image: Image.Image) -> Tensor:
        """The library's result as RGB from 0 to 1."""
        pixels = (prepare(image) - low) / span
        return pixels.flip(0) if is_bgr else pixels

    # Green rises from the top to the bottom, so its slope tells how much of the height is kept.
    ramp = theirs(Image.linear_gradient("L").resize((_WIDTH, _HEIGHT)).convert("RGB"))[1, :, size // 2]
    slope = np.polyfit(np.arange(size), ramp.numpy(), 1)[0]
    estimate = round(1 / max(slope, 1 / (4 * size)))
    blobs = np.random.default_rng(0).integers(256, size=(_HEIGHT // 15, _WIDTH // 15, 3), dtype=np.uint8)
    image = Image.fromarray(blobs).resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC)
    expected = theirs(image)

    def error(settings: dict[str, Any]) -> float:
        usual = {"eval_whole": False, "eval_squash": False, "interpolation": "bilinear"}
        ours = to_tensor(central_square(image, SimpleNamespace(**usual | settings)))
        return 255 * (ours - expected).abs().mean().item()

    sides = range(max(size, estimate - 4), max(size, estimate + 4) + 1)
    shapes: list[dict[str, Any]] = [{"eval_whole": True, "eval_resize": size}]
    shapes += [{"eval_resize": side, "eval_squash": squash} for side in sides for squash in (False, True)]
    shape = min(({"eval_size": size} | each for each in shapes), key=error)
    best = min((shape | {"interpolation": name} for name in ("bilinear", "bicubic", "nearest-exact")), key=error)
    if not error(best) < _TOLERANCE:
        raise UserError(
            f"{arch} prepares images otherwise than by a resize and a central crop, which twoview cannot follow "
            f"({error(best):.1f} levels of 255 apart): use another network"
        )
    mean, std = ([float(f"{x:.6g}") + 0.0 for x in each.flatten().tolist()] for each in (-low / span, 1 / span))
    order = slice(None, None, -1 if is_bgr else 1)
    return best | {"mean": tuple(mean[order]), "std": tuple(std[order])}, is_bgr
