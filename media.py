"""One file to pixels or to samples."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from cli import UserError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff")
AUDIO_SUFFIXES = (".wav", ".flac")
UNSUPPORTED_IMAGES = (".heic", ".heif", ".avif", ".gif", ".dng", ".cr2", ".cr3", ".nef", ".arw")  # these get a warning
UNSUPPORTED_AUDIO = (".mp3", ".m4a", ".ogg", ".opus", ".aiff")
MAX_PIXELS = 120_000_000


class UnreadableError(Exception):
    """The message names the file and what is wrong with it."""


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow's remarks on odd metadata, which do not name the file
            yield
    except Exception as error:  # decoders raise many kinds on damaged data
        raise UnreadableError(f"{path}: {error}") from None


def read_image(path: str, least_side: float = math.inf) -> Image.Image:
    """The upright 8-bit RGB picture, on white where it is transparent.

    A large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, which is far quicker, if both sides keep `least_side`.
    """
    with _reading(path), Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is past the limit of {MAX_PIXELS:,} pixels")
        if least_side < min(file.size):
            file.draft(None, (math.ceil(least_side),) * 2)
        file.load()
        ImageOps.exif_transpose(file, in_place=True)
        return as_rgb(file)


def as_rgb(image: Image.Image) -> Image.Image:
    """A picture of any mode as 8-bit RGB, on white where it is transparent."""
    if image.mode.startswith(("I", "F")):  # 16-bit or floating-point gray, which convert() would clip
        values = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def check_audio_extra() -> None:
    try:
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    except ImportError:
        raise UserError("reading audio needs two more packages: pip install soundfile soxr") from None


def read_audio(path: str, rate: int, window: int | None = None, position: float = 0.0) -> np.ndarray:
    """Mono float32 samples at `rate`: all of them, or at most `window` from a `position` in [0, 1)."""
    import soundfile
    import soxr

    with _reading(path), open(path, "rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
        count = file.frames if window is None else min(file.frames, math.ceil(window * file.samplerate / rate))
        file.seek(int(position * (file.frames - count + 1)))
        mono = file.read(count, dtype="float32", always_2d=True).mean(axis=1)
        samples = (mono if file.samplerate == rate else soxr.resample(mono, file.samplerate, rate))[:window]
        if len(samples) == 0 or not np.isfinite(samples).all():
            raise ValueError("it has no samples, or some are not numbers")
        return samples
