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
from twoview.data.images import DecodeOptions, as_rgb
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

    An image is a path, a PIL image or a uint8 array (H, W, 3), of any size. An audio model takes paths. A single
    image counts as a list of one.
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
        for batch in _batches(images):
            if self.config.audio:
                rows.append(self._embed_sounds(batch))
            else:
                decoded = (self._decode(image) for image in batch)
                rows.append(self.backbone(plain_images(decoded, self.config, device)).cpu())
        return torch.cat(rows).numpy()

    def probabilities(self, images: _Item | Iterable[_Item]) -> np.ndarray:
        """A row for each image, and a column for each of `classes`."""
        if self.head is None:
            raise UserError("this model is no classifier: load one from linear_eval.py --save (twoview-eval)")
        return self.head(torch.from_numpy(self.embed(images))).softmax(dim=1).numpy()

    def predict(self, images: _Item | Iterable[_Item]) -> list[str]:
        """The name of each image's likeliest class."""
        labels = self.probabilities(images).argmax(axis=1)
        assert self.classes
        return [self.classes[label] for label in labels]

    def _decode(self, image: _Item) -> Image.Image:
        if isinstance(image, str | os.PathLike):
            try:
                return read_plain_image(os.fspath(image), self.config)
            except UnreadableError as error:
                raise UserError(f"cannot read {error}") from None
        if isinstance(image, Image.Image):
            return as_rgb(ImageOps.exif_transpose(image), DecodeOptions.of(self.config))
        if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size:
            return Image.fromarray(image)
        found = f"a {image.dtype} array {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise UserError(f"an image must be a path, a PIL image or a uint8 array (H, W, 3), not {found}")

    def _embed_sounds(self, paths: list[Any]) -> torch.Tensor:
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise UserError("this model takes audio: give it the paths of sound files")
        check_audio_extra()
        files = Split(torch.zeros(len(paths)), files=np.array([os.fsencode(path) for path in paths]))
        vectors, readable = features.embed(self.backbone, files, self.config, workers=0)
        if unreadable := set(range(len(paths))) - set(readable):
            raise UserError(f"cannot read {paths[min(unreadable)]} as sound")
        return vectors.cpu()


def _batches(images: Any) -> Iterator[list[Any]]:
    is_one = isinstance(images, str | os.PathLike | Image.Image) or getattr(images, "ndim", 4) < 4
    is_array_of_paths = isinstance(images, np.ndarray) and images.dtype.kind in "UO"
    remaining = iter([images] if is_one and not is_array_of_paths else images)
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
