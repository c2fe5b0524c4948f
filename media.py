"""One file to pixels or to samples."""

import math
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from tqdm import tqdm

from cli import UserError

# Pillow knows these, but has no decoder of its own for them, or none that keeps their values.
_NOT_DECODED = ("BUFR", "EPS", "FITS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
IMAGE_SUFFIXES = tuple(
    suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN and kind not in _NOT_DECODED
)
AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc"),
    *(".au", ".snd", ".caf", ".w64", ".rf64", ".sph", ".nist", ".voc"),
)
UNSUPPORTED_IMAGES = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw")  # the commonest that need converting
UNSUPPORTED_AUDIO = (".m4a",)
MAX_PIXELS = 120_000_000


@dataclass(frozen=True)
class Reading:
    """How a data set's values become 8-bit RGB. A *deep* file is one that is not plain 8-bit."""

    pixel_range: tuple[float, ...] | None = None  # a deep file's black and white; by default, its type's
    ignore_alpha: bool = False
    format_1: bool = False  # read as a format-1 run did, faults included, so that it can resume


_PLAIN = Reading()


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


_warned: set[str] = set()
_recordings: list[list[str]] = []


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Collects the problems that `warn_once` hears of, so that a cached picture can warn as its file does."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def warn_once(path: str, problem: str) -> None:
    """Name the first file of each kind that a process meets."""
    for recording in _recordings:
        recording.append(problem)
    if problem not in _warned:
        _warned.add(problem)
        tqdm.write(f"warning: {path} {problem}. Other files like it are not named", file=sys.stderr)


def read_image(path: str, least_side: float = math.inf, reading: Reading = _PLAIN) -> Image.Image:
    """The upright 8-bit RGB picture, on white where it is transparent.

    A large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, which is far quicker, if both sides keep `least_side`.
    """
    with _reading(path):
        if reading.format_1:
            with Image.open(path) as file:
                return _as_format_1(_decoded(file, least_side))
        with _opened(path) as file:
            if not _is_deep(file):
                return as_rgb(_decoded(file, least_side), reading, path)
            white_is_zero = _tags(file).get(Tag.PhotometricInterpretation) == 0
        image = as_rgb(_to_8_bits(_deep_values(path), reading, path), reading, path)
        return ImageOps.invert(image) if white_is_zero else image


def image_size(path: str, least_side: float = math.inf) -> tuple[int, int]:
    """The two sides that `read_image` decodes, from the file's header."""
    with _reading(path), Image.open(path) as file:
        _reduce(file, least_side)
        return file.size


def read_deep_values(path: str) -> np.ndarray | None:
    """The values of a deep file, without any alpha, or None for a plain 8-bit file."""
    with _reading(path), _opened(path) as file:
        return np.atleast_3d(_deep_values(path))[:, :, :3] if _is_deep(file) else None


def as_rgb(image: Image.Image, reading: Reading = _PLAIN, name: str = "a picture") -> Image.Image:
    """A decoded picture of any mode as 8-bit RGB, on white where it is transparent."""
    if image.mode.startswith(("I", "F")):  # convert() would clip these
        image = _to_8_bits(np.asarray(image), reading, name)
    if image.has_transparency_data and not reading.ignore_alpha:
        image = image.convert("RGBA")
        _, *partly_transparent, opaque = image.getchannel("A").histogram()
        if sum(partly_transparent) > opaque:
            warn_once(name, "has a fourth band that is taken for transparency: if it is data, add --ignore-alpha")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image.convert("RGB")


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """Refuses a file of which Pillow would give a part as if it were the whole."""
    with open(path, "rb") as raw:  # given a path, Pillow maps the file into memory, and scrambles a turned TIFF
        try:
            file: Any = Image.open(raw)
        except UnidentifiedImageError:
            raise ValueError(_why_unidentified(raw)) from None
        if file.format == "TIFF" and file.is_animated:
            first_size = file.size
            file.seek(1)
            if file.size == first_size:  # a smaller second page is a preview
                raise ValueError(f"it has {file.n_frames} pages: save each picture as a file of its own")
            file.seek(0)
        elif file.format in ("GIF", "PNG", "WEBP", "AVIF") and file.is_animated:
            warn_once(path, "is an animation, of which only the first frame is read")
        if _tags(file).get(Tag.SamplesPerPixel, 1) > len(file.getbands()):
            warn_once(path, "has an extra band, such as a fourth band for infrared, which is not read")
        yield file


def _why_unidentified(raw: Any) -> str:
    raw.seek(0)
    if not (header := raw.read(8)).startswith((b"II*\0", b"MM\0*")):
        return "it is damaged, or is no image"
    tags = TiffImagePlugin.ImageFileDirectory_v2(header)
    raw.seek(tags.next)
    tags.load(raw)
    bands, bits = tags.get(Tag.SamplesPerPixel, 1), tags.get(Tag.BitsPerSample, (1,))[0]
    return (
        f"it is a TIFF with {bands} band(s) of {bits} bits, in a form that cannot be read: "
        "save it as one band of up to 32 bits, or as RGB of 8 or 16"
    )


def _tags(file: Any) -> Any:
    return getattr(file, "tag_v2", {})


def _reduce(file: Any, least_side: float) -> None:
    if least_side < min(file.size):
        file.draft(None, (math.ceil(least_side),) * 2)


def _decoded(file: Any, least_side: float = math.inf) -> Image.Image:
    if file.width * file.height > MAX_PIXELS:
        raise ValueError(f"{file.width} x {file.height} is past the limit of {MAX_PIXELS:,} pixels")
    _reduce(file, least_side)
    file.load()
    ImageOps.exif_transpose(file, in_place=True)
    return file


def _raw_mode(file: Any) -> str:
    """Pillow's name for how the file's bytes are laid out, such as RGB;16B."""
    if file.format not in ("PNG", "TIFF"):
        return file.mode
    arguments = file.tile[0][3]
    return arguments if isinstance(arguments, str) else arguments[0]


def _is_deep(file: Any) -> bool:
    signed = _tags(file).get(Tag.SampleFormat, (1,))[0] == 2
    wide = ";16" in _raw_mode(file) or max(_tags(file).get(Tag.BitsPerSample, (8,))) > 8
    return file.mode.startswith(("I", "F")) or signed or wide


def _read_as(path: str, raw_mode: str) -> np.ndarray:
    with _opened(path) as file:
        if raw_mode != _raw_mode(file):
            file.tile = [
                t._replace(args=raw_mode if file.format == "PNG" else (raw_mode, *t.args[1:])) for t in file.tile
            ]
        return np.asarray(_decoded(file))


def _deep_values(path: str) -> np.ndarray:
    """(H, W) or (H, W, bands), in the file's own units."""
    with _opened(path) as file:
        mode, raw_mode, tags = file.mode, _raw_mode(file), _tags(file)
        through_libtiff = getattr(file, "use_load_libtiff", False)
    if colour := re.fullmatch(r"(RGB[AX]?;16)([BLN])", raw_mode):
        # Pillow keeps only the high byte of each value. Told the opposite byte order, it keeps the low one.
        order = colour[2].replace("N", sys.byteorder[0].upper())
        high, low = _read_as(path, raw_mode), _read_as(path, colour[1] + ("L" if order == "B" else "B"))
        return high.astype(np.uint16) * 256 + low
    if not mode.startswith(("I", "F")) and raw_mode != "L":
        raise ValueError("its 16-bit bands are in a form that cannot be read: save it as gray, or as interleaved RGB")
    if through_libtiff:  # which has put the bytes into this machine's order already
        raw_mode = re.sub(r"B(?=[SF])", "N", raw_mode)
    values = _read_as(path, raw_mode)
    if raw_mode == "L":
        return values.view(np.int8)
    return values.view(np.uint32) if raw_mode == "I;32N" and tags.get(Tag.SampleFormat, (1,))[0] == 1 else values


def _to_8_bits(values: np.ndarray, reading: Reading, name: str) -> Image.Image:
    """A value that is not a number becomes black."""
    low, high = reading.pixel_range or ((0, 1) if values.dtype.kind == "f" else (0, 65535))
    levels = np.atleast_3d((values.astype(np.float64) - low) * (255 / (high - low)))
    colours = levels[:, :, :3]
    if not reading.pixel_range:
        warn_once(name, f"is not 8-bit, and is read from {low} to {high}: give --pixel-range if that is not its range")
    elif ((colours < -1) | (colours > 256)).mean() > 0.5:
        warn_once(name, f"lies mostly outside the pixel range of {low:g} to {high:g}: give another --pixel-range")
    if levels.shape[2] == 4:
        levels[:, :, 3] = values[:, :, 3] / 257  # alpha has its own scale
    return Image.fromarray(np.nan_to_num(levels).clip(0, 255).round().astype(np.uint8).reshape(values.shape))


def _as_format_1(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
    return as_rgb(image)


def find_pixel_range(values: np.ndarray) -> tuple[float, float] | None:
    """Black and white for a sample of a data set's values: their extremes, unless those are far from the rest."""
    values = values[np.isfinite(values)].astype(np.float64)
    distinct = np.unique(values)
    if len(distinct) < 2:
        return None
    if len(distinct) > 8:  # one value far beyond all the others, such as -9999, means "no data"
        usual_span = np.ptp(np.quantile(distinct[1:-1], [0.01, 0.99]))
        values = values[(values >= distinct[1] - usual_span) & (values <= distinct[-2] + usual_span)]
    low, high = np.quantile(values, [0.001, 0.999])  # what lies far beyond these is hot pixels
    span = high - low or np.inf
    low = values.min() if low - values.min() < span else low
    high = values.max() if values.max() - high < span else high
    return float(low), float(high)


def check_audio_extra() -> None:
    try:
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    except ImportError:
        raise UserError("reading audio needs two more packages: pip install soundfile soxr") from None


def audio_length(path: str, rate: int) -> int:
    """The number of samples at `rate`, from the file's header."""
    import soundfile

    with _reading(path), open(path, "rb") as raw, soundfile.SoundFile(raw) as file:
        return round(file.frames * rate / file.samplerate)


def read_audio(path: str, rate: int, window: int | None = None, position: float = 0.0) -> np.ndarray:
    """Mono float32 samples at `rate`: all of them, or at most `window` from a `position` in [0, 1)."""
    import soundfile
    import soxr

    with _reading(path), open(path, "rb") as raw, soundfile.SoundFile(raw) as file:
        count = file.frames if window is None else min(file.frames, math.ceil(window * file.samplerate / rate))
        start = int(position * (file.frames - count + 1))
        run_up = min(start, 2**15) if file.format == "MP3" else 0  # it decodes as silence for a while after a seek
        file.seek(start - run_up)
        mono = file.read(run_up + count, dtype="float32", always_2d=True)[run_up:].mean(axis=1)
        samples = (mono if file.samplerate == rate else soxr.resample(mono, file.samplerate, rate))[:window]
        if len(samples) == 0 or not np.isfinite(samples).all():
            raise ValueError("it has no samples, or some are not numbers")
        return samples
