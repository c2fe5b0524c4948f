"""Kinds of labelled data whose true objects are known, for `benchmarks.intervals`.

Each kind takes a `World` and returns two lists of shots: those that a user has labelled, and some of new objects.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.common import ROOT


class Shot(NamedTuple):
    image: Image.Image
    label: int
    object: int


Shots = list[Shot]
Camera = Callable[[int], list[Image.Image]]  # a label -> the shots of one new object of that class


class World:
    """Random numbers, and real images, of which none is given twice."""

    def __init__(self, seed: int, folders: dict[str, Path], n_new: int = 400) -> None:
        self._n_new = n_new
        self.rng, self._folders, self._numbers = np.random.default_rng(seed), folders, itertools.count()
        self._left: dict[tuple[str, int], list[Any]] = {}

    def real(self, name: str, label: int) -> Image.Image:
        if (name, label) not in self._left:
            if name == "garments":
                with np.load(ROOT / "assets" / "sample.npz") as sample:
                    everything = list(sample["train_images"][sample["train_labels"] == label])
            else:
                everything = sorted(sorted(self._folders[name].iterdir())[label].iterdir())
            self._left[name, label] = [everything[i] for i in self.rng.permutation(len(everything))]
        x = self._left[name, label].pop()
        return Image.open(x).convert("RGB") if isinstance(x, Path) else Image.fromarray(x)

    def shots(self, camera: Camera, counts: Sequence[int]) -> tuple[Shots, Shots]:
        """`counts` objects of each class; and one shot each of about `n_new` others, in the same proportions."""

        def objects(counts: Sequence[int], most: int | None) -> Shots:
            labels = np.repeat(np.arange(len(counts)), counts).tolist()
            numbered = zip(labels, self._numbers, strict=False)
            return [Shot(image, label, number) for label, number in numbered for image in camera(label)[:most]]

        return objects(counts, None), objects([round(self._n_new * count / sum(counts)) for count in counts], 1)

    def noisy(self, image: Image.Image, std: float, gain: float = 1) -> Image.Image:
        pixels = gain * np.asarray(image, float)
        return Image.fromarray((pixels + self.rng.normal(0, std, pixels.shape)).clip(0, 255).astype(np.uint8))

    def scene(self) -> Image.Image:
        """Blobs of colour, which say nothing of a label."""
        return Image.fromarray(self.rng.integers(256, size=(9, 9, 3), dtype=np.uint8))

    def burst(self, scene: Image.Image, count: int, drift: float = 0, noise: float = 8) -> list[Image.Image]:
        """Frames of 64 px by a shaking hand, at other exposures. The camera moves by `drift` px from first to last."""
        scene, frames = scene.resize((80, 80), Image.Resampling.BICUBIC), []
        for moved in np.linspace(-drift / 2, drift / 2, count):
            x, y = (8 + self.rng.normal((moved, 0), 1)).clip(0, 16)
            frame = scene.resize((64, 64), Image.Resampling.BILINEAR, box=(x, y, x + 64, y + 64))
            frames.append(self.noisy(frame, noise, gain=self.rng.uniform(0.8, 1)))
        return frames


def _plain(name: str, counts: list[int]) -> Callable[[World], tuple[Shots, Shots]]:
    return lambda w: w.shots(lambda label: [w.real(name, label)], counts)


def printed_digits(w: World) -> tuple[Shots, Shots]:
    def camera(label: int) -> list[Image.Image]:
        image, font = (
            Image.new("L", (48, 48), int(w.rng.integers(190, 255))),
            ImageFont.load_default(w.rng.uniform(34, 39)),
        )
        x, y = 24 + w.rng.uniform(-2, 2, 2)
        ImageDraw.Draw(image).text((x, y), str(label), fill=int(w.rng.integers(60)), anchor="mm", font=font)
        return [w.noisy(image, 6)]

    return w.shots(camera, [30] * 10)


def forms(w: World) -> tuple[Shots, Shots]:
    """Five kinds of form, each scan with other entries."""
    layouts = w.rng.integers((8, 80, 200), (70, 130, 256), size=(5, 8, 3)).tolist()

    def camera(label: int) -> list[Image.Image]:
        draw = ImageDraw.Draw(image := Image.new("L", (210, 297), 255))
        for line, (left, width, shade) in enumerate(layouts[label]):
            top = 20 + 33 * line
            draw.rectangle((left, top, left + width, top + 16), fill=shade, outline=0)
            draw.text((left + 3, top + 2), str(w.rng.integers(10 ** w.rng.integers(3, 13))), fill=0)
        shift = tuple(w.rng.integers(-3, 4, 2).tolist())
        return [image.rotate(w.rng.uniform(-0.7, 0.7), Image.Resampling.BILINEAR, translate=shift, fillcolor=255)]

    return w.shots(camera, [30] * 5)


def _inspection(n_products: int, counts: list[int], shake: float) -> Callable[[World], tuple[Shots, Shots]]:
    """A fixed camera over some products. Each piece is good, or has a dark spot."""

    def kind(w: World) -> tuple[Shots, Shots]:
        boards = w.rng.integers(60, 255, (n_products, 8, 8), dtype=np.uint8)

        def camera(label: int) -> list[Image.Image]:
            image = Image.fromarray(boards[w.rng.integers(n_products)]).resize((96, 96), Image.Resampling.NEAREST)
            if label:
                x, y = w.rng.integers(10, 80, 2).tolist()
                ImageDraw.Draw(image).ellipse((x, y, x + 6, y + 6), fill=0)
            shift = tuple(w.rng.normal(0, shake, 2).tolist())
            return [w.noisy(image.rotate(0, Image.Resampling.BILINEAR, translate=shift, fillcolor=128), 3)]

        return w.shots(camera, counts)

    return kind


def short_bursts(w: World) -> tuple[Shots, Shots]:
    return w.shots(lambda label: w.burst(w.scene(), 5), [50, 50])


def long_bursts(w: World) -> tuple[Shots, Shots]:
    return w.shots(lambda label: w.burst(w.scene(), 60, drift=3, noise=14), [10, 10])


def bursts_of_photos(w: World) -> tuple[Shots, Shots]:
    return w.shots(lambda label: w.burst(w.real("cifar", label), 5), [4] * 10)


def clips_of_waste(w: World) -> tuple[Shots, Shots]:
    return w.shots(lambda label: w.burst(w.real("waste", label), int(w.rng.integers(2, 25)), drift=6), [7] * 6)


def some_shot_again(w: World) -> tuple[Shots, Shots]:
    counts = [40, 30, 20, 15, 10, 8, 6, 5, 4, 3]
    return w.shots(lambda label: w.burst(w.real("cifar", label), w.rng.choice([1, 1, 2, 6]), noise=3), counts)


DEVELOPMENT = {
    "garments, 5 a class": _plain("garments", [5] * 10),
    "garments, 10 a class": _plain("garments", [10] * 10),
    "garments, a long tail": _plain("garments", [100, 50, 25, 15, 10, 6, 4, 3, 2, 2]),
    "waste photos, 15 a class": _plain("waste", [15] * 6),
    "printed digits": printed_digits,
    "a fixed camera": _inspection(3, [90, 90], shake=0),
    "100 bursts of 5": short_bursts,
    "20 bursts of 60": long_bursts,
    "40 bursts of CIFAR-10": bursts_of_photos,
}
SET_ASIDE = {  # these had no say in the rule
    "steel, 5 a class": _plain("steel", [5] * 6),
    "CIFAR-10, 20 a class": _plain("cifar", [20] * 10),
    "forms": forms,
    "a shaking camera, few defects": _inspection(5, [200, 25], shake=0.5),
    "clips of waste, 2 to 24 frames": clips_of_waste,
    "a long tail, half shot again": some_shot_again,
}
