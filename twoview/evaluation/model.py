"""A saved network, ready to embed and to classify images from Python."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn

from config import Config
from twoview import cli, console, hardware
from twoview.data.audio import check_audio_extra
from twoview.data.dataset import Split
from twoview.data.folders import usable_files
from twoview.data.images import DecodeOptions, as_rgb, has_high_depth
from twoview.data.layout import Layout
from twoview.data.plain import plain_images, read_plain_image
from twoview.data.unreadable import UnreadableError
from twoview.evaluation import features, verdict
from twoview.flags import check_pixel_range
from twoview.weights.saved import Saved, load_backbone, load_head, open_source
from utils import UserError

_Item = str | os.PathLike[str] | Image.Image | np.ndarray
_BATCH_SIZE = 64


@dataclass(frozen=True)
class Model:
    """A frozen backbone that prepares its own input, and a linear `head` with its `classes` if it is a classifier.

    An image is a path, a PIL image or a uint8 array, (H, W, 3) or gray (H, W), of any size. An audio model takes
    paths. A single image counts as a list of one, and a folder as its files in the order of their paths.
    """

    backbone: Any
    config: Config
    head: nn.Linear | None = None
    classes: list[str] | None = None

    @torch.no_grad()
    def embed(self, images: _Item | Iterable[_Item]) -> np.ndarray:
        """The backbone's features: float32, with one row for each image."""
        device = next(self.backbone.parameters()).device
        rows = [torch.empty(0, self.backbone.width)]
        for batch in _batches(images, self.config.audio):
            if self.config.audio:
                rows.append(self._embed_sounds(batch))
            else:
                decoded = (self._decode(image) for image in batch)
                with torch.autocast(device.type, enabled=False):  # the caller's is for the caller's own network
                    rows.append(self.backbone(plain_images(decoded, self.config, device)).cpu())
            features.check_finite(rows[-1])
        return torch.cat(rows).numpy()

    def probabilities(self, images: _Item | Iterable[_Item]) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        if self.head is None:
            raise UserError("this model is no classifier: load one from linear_eval.py --save (twoview-eval)")
        with torch.autocast("cpu", enabled=False):
            return self.head(torch.from_numpy(self.embed(images))).softmax(dim=1).numpy()

    def predict(self, images: _Item | Iterable[_Item]) -> list[str]:
        """The name of each image's likeliest class."""
        labels = self.probabilities(images).argmax(axis=1)
        assert self.classes
        return [self.classes[label] for label in labels]

    def _decode(self, image: _Item) -> Image.Image:
        if isinstance(image, str | os.PathLike):
            try:
                self._check_range(has_high_depth(path := os.path.expanduser(image)), path)
                return read_plain_image(path, self.config)
            except UnreadableError as error:
                raise UserError(f"cannot read {error}") from None
        if isinstance(image, Image.Image):
            self._check_range(image.mode.startswith(("I", "F")), "an image")
            self._check_not_cut(image)
            return as_rgb(ImageOps.exif_transpose(image), DecodeOptions.of(self.config))
        is_bytes = isinstance(image, np.ndarray) and image.dtype == np.uint8
        if (
            isinstance(image, np.ndarray)
            and is_bytes
            and image.size
            and image.ndim > 1
            and image.shape[2:] in ((), (3,))
        ):
            return Image.fromarray(image).convert("RGB")
        found = f"a {image.dtype} array {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UserError(f"an image must be a path, a PIL image or a uint8 array (H, W, 3) or (H, W), not {found}")

    def _check_range(self, is_wide: bool, name: str) -> None:
        if is_wide and not self.config.pixel_range and self.config.data_rules > 1:
            raise UserError(
                f"{name} is not 8-bit, and the model has no range for it: load it with pixel_range=(LOW, HIGH)"
            )

    def _check_not_cut(self, image: Image.Image) -> None:
        """Pillow keeps only the high byte of 16-bit colour, which is not what the model's pixel range gives."""
        if self.config.pixel_range and image.mode in ("RGB", "RGBA"):
            path = getattr(image, "filename", "")
            if not os.path.isfile(path) or has_high_depth(os.fsdecode(path)):
                raise UserError(
                    "this model is for files of a high bit depth, and Pillow may have cut this image to 8 bits: "
                    "pass its path, or a uint8 array if it is 8-bit already"
                )

    def _embed_sounds(self, paths: list[Any]) -> torch.Tensor:
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise UserError("this model takes audio: give it the paths of sound files")
        check_audio_extra()
        files = Split(torch.zeros(len(paths)), files=np.array([os.fsencode(path) for path in paths]))
        with torch.autocast(next(self.backbone.parameters()).device.type, enabled=False):
            vectors, readable = features.embed(self.backbone, files, self.config, workers=0)
        if unreadable := set(range(len(paths))) - set(readable):
            raise UserError(f"cannot read {paths[min(unreadable)]} as sound")
        return vectors.cpu()


def _batches(images: Any, audio: bool) -> Iterator[list[Any]]:
    if isinstance(images, str | os.PathLike) and os.path.isdir(folder := os.path.expanduser(images)):
        images = [os.path.join(folder, file) for file in sorted(usable_files(Layout(folder), audio))]
    is_pixels = isinstance(images, np.ndarray | torch.Tensor) and 1 < images.ndim < 4
    remaining = iter([images] if is_pixels or isinstance(images, str | os.PathLike | Image.Image) else images)
    while batch := list(islice(remaining, _BATCH_SIZE)):
        yield batch


def load(
    source: str | os.PathLike[str],
    *,
    arch: str | None = None,
    device: str | torch.device = "auto",
    image_size: int | None = None,
    pixel_range: tuple[float, float] | None = None,
) -> Model:
    """Open a run's folder, a classifier, any tool's weights, `timm:NAME` or `hf:NAME_OR_FOLDER`.

    Another tool's weights need `arch` unless they are a ResNet's. `image_size` and `pixel_range` replace the model's.
    """
    check_pixel_range(pixel_range)
    with torch.random.fork_rng(devices=[]):  # building a network draws random numbers, and the caller's are not ours
        saved = open_to_use(cli.checkpoint(os.fspath(source)), arch, image_size)
        backbone = load_backbone(saved)
        head = load_head(saved, backbone.width)
    backbone = hardware.place(backbone, hardware.pick_device(str(device))).eval().requires_grad_(False)
    config = replace(saved.config, pixel_range=pixel_range or saved.config.pixel_range)
    return Model(backbone, config, head, saved.classes)


def open_to_use(source: Path, arch: str | None, image_size: int | None, as_trained: bool = True) -> Saved:
    """`open_source`, with what the user should know before relying on its features."""
    saved = open_source(source, arch, image_size)
    if as_trained:
        verdict.warn_if_worse(source)
    if saved.kind == "foreign" and not image_size:
        size = saved.config.eval_size
        console.note(f"{source} does not say what size of image it takes: using {size} px; --image-size sets it")
    return saved
