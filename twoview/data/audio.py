"""Decoding a sound: a file or an array -> mono samples."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from twoview.data.images import Array, as_numpy, describe, is_path
from twoview.data.unreadable import naming_errors
from twoview.extras import import_extra
from utils import UserError

AUDIO_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc"),
    *(".au", ".snd", ".caf", ".w64", ".rf64", ".sph", ".nist", ".voc"),
)


def check_audio_extra() -> None:
    import_extra("soundfile")
    import_extra("soxr")


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    check_audio_extra()
    import soundfile

    with naming_errors(path), open(path, "rb") as raw, soundfile.SoundFile(raw) as file:
        if file.frames >= 2**62:  # the library's "unknown"
            raise ValueError("its header has no length, as a streaming encoder leaves it: encode it again")
        yield file


def sound_length(x: Any, rate: int) -> int:
    """The number of samples at `rate`. A file's is in its header."""
    if not is_path(x):
        return len(_mono(x))
    with _opened(os.fspath(x)) as file:
        return round(file.frames * rate / file.samplerate)


def read_sound(x: Any, rate: int, window: int | None = None, position: float = 0.0) -> np.ndarray:
    """Mono float32 samples at `rate`: all of them, or at most `window` from a `position` in [0, 1).

    An array is taken to be at that rate.
    """
    if is_path(x):
        return _read_file(os.fspath(x), rate, window, position)
    sound = _mono(x)
    start = int(position * (max(0, len(sound) - (window or len(sound))) + 1))
    return sound[start:][:window]


def _mono(x: Any) -> np.ndarray:
    """Mono float32 samples, from (samples,) or (channels, samples)."""
    sound = as_numpy(x) if isinstance(x, Array) else np.zeros(0)
    if sound.dtype.kind != "f" or not sound.size or sound.ndim not in (1, 2) or len(np.atleast_2d(sound)) > 8:
        raise UserError(f"a sound must be floats, (samples,) or (channels, samples), and not {describe(x)}")
    return np.atleast_2d(sound).mean(axis=0, dtype=np.float32)


def _read_file(path: str, rate: int, window: int | None, position: float) -> np.ndarray:
    import soxr

    with _opened(path) as file:
        count = file.frames if window is None else min(file.frames, math.ceil(window * file.samplerate / rate))
        start = int(position * (file.frames - count + 1))
        run_up = min(start, 2**15) if file.format == "MP3" else 0  # it decodes as silence for a while after a seek
        file.seek(start - run_up)
        mono = file.read(run_up + count, dtype="float32", always_2d=True)[run_up:].mean(axis=1)
        samples = (mono if file.samplerate == rate else soxr.resample(mono, file.samplerate, rate))[:window]
        if len(samples) == 0 or not np.isfinite(samples).all():
            raise ValueError("it has no samples, or some are not numbers")
        return samples
