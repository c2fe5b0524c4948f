"""Decoding an image: a file, a PIL image, an array or a tensor -> upright 8-bit RGB."""

import io
import math
import os
import re
import sys
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from torch import Tensor

from twoview.console import flag
from twoview.data.unreadable import UnreadableError, naming_errors
from twoview.extras import import_extra
from twoview.full_config import FullConfig
from utils import UserError

# Pillow knows these, but has no decoder of its own for them, or none that keeps their values.
_NOT_DECODED = ("BUFR", "EPS", "FITS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
IMAGE_SUFFIXES = tuple(
    suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN and kind not in _NOT_DECODED
)
HEIF_SUFFIXES = (".heic", ".heif")  # with the pillow-heif extra
MAX_PIXELS = 120_000_000
CHANNELS = (1, 3, 4)
Array = np.ndarray | Tensor


class ImageFile(str):
    """A path that one of our readers found. A transform gets its image, where it gets a program's own path as it is."""


class Oddity(IntEnum):
    """What the user should hear of an image that can be read."""

    NONE, ANIMATION, EXTRA_CHANNEL, UNCLEAR_ALPHA = range(4)


class Decoded(NamedTuple):
    values: Image.Image | np.ndarray  # 8-bit RGB; or else (H, W, channels), in the data's own units
    oddity: Oddity = Oddity.NONE
    jpeg_side: int = 1  # the shorter side of a JPEG before any reduction; 0 if it may be reduced in another way
    white_is_zero: bool = False


@dataclass(frozen=True)
class DecodeOptions:
    """How a data set's values become 8-bit RGB."""

    pixel_range: tuple[float, ...] | None = None  # black and white for values that are not 8-bit; by default 0 and 1
    ignore_alpha: bool = False
    range_of_type: bool = False  # by default integers go from 0 to 65535, and no value is refused

    @classmethod
    def of(cls, config: FullConfig) -> Self:
        return cls(config.pixel_range, config.ignore_alpha, config.range_of_type)

    def rgb(self, x: Any, least_side: float = math.inf) -> Image.Image:
        """The upright 8-bit RGB image, on white where it is transparent.

        A large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, which is far quicker, if both sides keep `least_side`.
        """
        values, _, _, white_is_zero = self.decode(x, least_side)
        if isinstance(values, Image.Image):
            return values
        channels = values.shape[2]
        if channels not in CHANNELS or (channels == 4 and not (self.ignore_alpha or is_path(x))):
            raise _no_image(x)
        image = self._on_white(self._to_8_bits(values, os.fspath(x) if is_path(x) else "an image"))[0]
        return ImageOps.invert(image) if white_is_zero else image

    def decode(self, x: Any, least_side: float = math.inf, content: bytes | None = None) -> Decoded:
        """All that no pixel range has a say in. A file's `content` is read, unless it is given."""
        if is_path(x):
            with naming_errors(path := os.path.expanduser(x)):
                return self._decode_file(path, Path(path).read_bytes() if content is None else content, least_side)
        if isinstance(x, Image.Image) and not x.mode.startswith(("I", "F")):
            return Decoded(*self._on_white(ImageOps.exif_transpose(x)))
        values = channels_last(np.asarray(ImageOps.exif_transpose(x)) if isinstance(x, Image.Image) else x)
        if values.dtype == np.uint8 and values.shape[2] in CHANNELS:
            return Decoded(*self._on_white(_from_array(values)))
        return Decoded(values)

    def _decode_file(self, path: str, content: bytes, least_side: float) -> Decoded:
        if path.lower().endswith(HEIF_SUFFIXES) and ".heic" not in Image.EXTENSION:
            import_extra("pillow_heif").register_heif_opener()
        file, oddity = _opened(content)
        if has_high_depth(file):
            white_is_zero = _tags(file).get(Tag.PhotometricInterpretation) == 0
            return Decoded(np.atleast_3d(_high_depth_values(content)), oddity, 1, white_is_zero)
        jpeg_side = {"JPEG": min(file.size), "MPO": min(file.size), "HEIF": 0}.get(file.format, 1)
        image, of_alpha = self._on_white(loaded(file, least_side))
        return Decoded(image, of_alpha or oddity, jpeg_side)

    def _on_white(self, image: Image.Image) -> tuple[Image.Image, Oddity]:
        if self.ignore_alpha or not image.has_transparency_data:
            return image.convert("RGB"), Oddity.NONE
        image = image.convert("RGBA")
        _, *partly_transparent, opaque = image.getchannel("A").histogram()
        oddity = Oddity.UNCLEAR_ALPHA if sum(partly_transparent) > opaque else Oddity.NONE
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"), oddity

    def _to_8_bits(self, values: np.ndarray, name: str) -> Image.Image:
        """A value that is not a number becomes black."""
        if not (self.pixel_range or self.range_of_type or lie_in_0_to_1(values)):
            raise UnreadableError(
                f"{name}: its {values.dtype} values go from {np.nanmin(values):.3g} to {np.nanmax(values):.3g}, and "
                f"the model has no range for them. Say what is black and white, as in {flag('pixel_range', (0, 4095))}"
            )
        low, high = self.pixel_range or ((0, 65535) if self.range_of_type and values.dtype.kind != "f" else (0, 1))
        levels = (values.astype(np.float64) - low) * (255 / (high - low))
        if levels.shape[2] == 4:
            levels[:, :, 3] = values[:, :, 3] / 257  # alpha has its own scale
        return _from_array(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8))


def is_path(x: Any) -> bool:
    return isinstance(x, str | os.PathLike)


def lie_in_0_to_1(values: np.ndarray) -> bool:
    return not ((values < 0) | (values > 1)).any()


def describe(x: Any) -> str:
    """For a message."""
    if isinstance(x, Array):
        return f"a {str(x.dtype).removeprefix('torch.')} array {tuple(x.shape)}"
    return f"a {type(x).__name__}"


def as_numpy(x: Array) -> np.ndarray:
    if isinstance(x, Tensor):
        return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    return x


def channels_last(x: Any) -> np.ndarray:
    """An array (H, W), (H, W, C) or (C, H, W) -> (H, W, C). Of two ends that could be channels, a tensor's is first."""
    has_the_shape = isinstance(x, Array) and x.ndim in (2, 3) and min(x.shape) > 0
    if not has_the_shape or (values := as_numpy(x)).dtype.kind not in "buif":
        raise _no_image(x)
    if values.ndim == 2:
        return values[:, :, None]
    first, _, last = values.shape
    if first in CHANNELS or last in CHANNELS:
        are_first = first in CHANNELS and (isinstance(x, Tensor) or last not in CHANNELS)
    else:
        are_first = first <= last
    return values.transpose(1, 2, 0) if are_first else values


def _no_image(x: Any) -> UserError:
    return UserError(
        f"an image must be a path, a PIL image, or an array (H, W), (H, W, 3) or (3, H, W), and not {describe(x)}. "
        "Other data needs a transform and a backbone of your own"
    )


def _from_array(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)


def _opened(content: bytes) -> tuple[Any, Oddity]:
    """Refuses a file of which Pillow would give a part as if it were the whole.

    It opens bytes: given a path, Pillow before 13 maps the file into memory, and scrambles a turned TIFF.
    """
    try:
        file: Any = Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        raise ValueError("it is damaged, is no image, or is a TIFF of 64 bits or of other channels than RGB") from None
    if file.format == "TIFF" and file.is_animated:
        first_size = file.size
        file.seek(1)
        if file.size == first_size:  # a smaller second page is a preview
            raise ValueError(f"it has {file.n_frames} pages: save each image as a file of its own")
        file.seek(0)
    in_planes = _tags(file).get(Tag.PlanarConfiguration) == 2 and len(file.getbands()) > 1
    if in_planes and (has_high_depth(file) or file.mode == "LA"):  # Pillow can lose the low bytes, or the alpha
        raise ValueError("its channels are in separate planes that cannot be read: save it with interleaved channels")
    if file.format in ("GIF", "PNG", "WEBP", "AVIF") and file.is_animated:
        return file, Oddity.ANIMATION
    has_more_channels = _tags(file).get(Tag.SamplesPerPixel, 1) > len(file.getbands())
    return file, Oddity.EXTRA_CHANNEL if has_more_channels else Oddity.NONE


def _tags(file: Any) -> Any:
    return getattr(file, "tag_v2", {})


def loaded(file: Any, least_side: float = math.inf) -> Image.Image:
    if file.width * file.height > MAX_PIXELS:
        raise ValueError(f"{file.width} x {file.height} is past the limit of {MAX_PIXELS:,} pixels")
    if least_side < min(file.size):
        file.draft(None, (math.ceil(least_side),) * 2)
    file.load()
    ImageOps.exif_transpose(file, in_place=True)
    return file


def _raw_mode(file: Any) -> str:
    """Pillow's name for how the file's bytes are laid out, such as RGB;16B."""
    if file.format not in ("PNG", "TIFF"):
        return file.mode
    arguments = file.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]


def has_high_depth(file: Any) -> bool:
    signed = _tags(file).get(Tag.SampleFormat, (1,))[0] == 2
    wide = ";16" in _raw_mode(file) or max(_tags(file).get(Tag.BitsPerSample, (8,))) > 8
    return file.mode.startswith(("I", "F")) or signed or wide


def _read_as(content: bytes, raw_mode: str) -> np.ndarray:
    file, _ = _opened(content)
    if raw_mode != _raw_mode(file):
        file.tile = [t._replace(args=raw_mode if file.format == "PNG" else (raw_mode, *t.args[1:])) for t in file.tile]
    return np.asarray(loaded(file))


def _high_depth_values(content: bytes) -> np.ndarray:
    """(H, W) or (H, W, channels), in the file's own units."""
    file, _ = _opened(content)
    mode, raw_mode, tags = file.mode, _raw_mode(file), _tags(file)
    if colour := re.fullmatch(r"(RGB[AX]?;16)([BLN])", raw_mode):
        # Pillow keeps only the high byte of each value. Told the opposite byte order, it keeps the low one.
        order = colour[2].replace("N", sys.byteorder[0].upper())
        high, low = _read_as(content, raw_mode), _read_as(content, colour[1] + ("L" if order == "B" else "B"))
        return high.astype(np.uint16) * 256 + low
    if not mode.startswith(("I", "F")) and raw_mode != "L":
        raise ValueError("its 16-bit channels are in a form that cannot be read: save it as gray or interleaved RGB")
    if getattr(file, "use_load_libtiff", False):  # which has put the bytes into this machine's order already
        raw_mode = re.sub(r"B(?=[SF])", "N", raw_mode)
    values = _read_as(content, raw_mode)
    if raw_mode == "L":
        return values.view(np.int8)
    unsigned = tags.get(Tag.BitsPerSample, (8,))[0] == 32 and tags.get(Tag.SampleFormat, (1,))[0] == 1
    return values.view(np.uint32) if unsigned else values  # Pillow keeps every 32-bit integer as a signed one
