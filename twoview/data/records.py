"""An item's record: what it is known by, and what it is like. It is made in one reading, whatever the item's form."""

import hashlib
import math
import os
import pickle
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils._pytree import tree_leaves

from twoview.data import images
from twoview.data.images import Array, Decoded, DecodeOptions, ImageFile, as_numpy, is_path
from utils import UserError

EIGHT_BITS, FROM_0_TO_1, NEEDS_A_RANGE = range(3)
RECORD = np.dtype(
    [
        # A model's history knows an item by any of these three.
        ("id", "i8"),  # a hash of its pixels; or, if it is no image, of all of its values or bytes
        ("place", "i8"),  # of its path, which still matches after it has been edited
        ("group", "i8"),  # of its group's name; its place again, if it has none
        ("position", "i8"),  # of its row in a program's data, which is the `place` of a Dataset that augments its items
        # The cache goes by these.
        ("content", "i8"),  # a hash of all that there is to it, which for a file is its bytes
        ("stamp", "i8"),  # a file's `stamp_of` when it was read
        ("jpeg_side", "i4"),  # as in `images.Decoded`
        # What it is like.
        ("pattern", "i8"),  # a hash of where its values rise, which is the same in any type and scale
        ("size", "i4", 2),  # the height and the width of an image, which for a large JPEG are reduced; otherwise 0
        ("depth", "u1"),  # EIGHT_BITS, FROM_0_TO_1 or NEEDS_A_RANGE
        ("median", "f4"),  # of values that are not 8-bit
        ("oddity", "u1"),  # an `images.Oddity`
        ("is_broken", "?"),  # an image file that cannot be decoded
    ]
)
SIDE = 32  # of a thumbnail
THUMBNAIL = np.dtype(
    [
        ("tone", "f4", 4),  # the means of red, green and blue, and the thumbnail's std, in the item's own units
        ("gray", "u1", (SIDE, SIDE)),  # stretched from 0 to 255
    ]
)
EXAMINED = np.dtype([("record", RECORD), ("thumbnail", THUMBNAIL)])
_LEAST_DECODED_SIDE = 256  # a large JPEG is known by a reduced decoding
_LEAST_SEARCHED_SIDE = 16  # what has fewer rows, such as a few sensors' signals, gets no thumbnail
_SETTLING_SECONDS = 2  # a file system's clock can be this coarse, so a newer file could still change unnoticed


def hash_of(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest(), signed=True)


def stamps_of(path: Any, if_settled: bool = True) -> tuple[int, int]:
    """Two hashes that are 0 if there is no such file.

    The first changes whenever the file does, as no tool can set its ctime back. The second survives `rsync -a`.
    """
    try:
        file = os.stat(path := os.path.expanduser(path))
    except OSError:
        return 0, 0
    stamp = hash_of(os.fsencode(path), b"%d %d %d %d" % (file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_ino))
    is_new = min(abs(time.time() - file.st_mtime), abs(time.time() - file.st_ctime)) < _SETTLING_SECONDS
    return 0 if if_settled and is_new else stamp, hash_of(b"%d %d" % (file.st_size, file.st_mtime_ns))


def stamp_of(path: Any) -> int:
    return stamps_of(path, if_settled=False)[0]


def reduction(record: np.void, least_side: float) -> float:
    """Equal for those `least_side`s at which the image decodes to the same pixels."""
    side = int(record["jpeg_side"])
    return min(8, max(1, side // math.ceil(min(least_side, side)))).bit_length() if side else least_side


def examine(x: Any, options: DecodeOptions | None, known_as: Any = None) -> np.void:
    """An item's `EXAMINED`, but for its place and its group. Sounds have no `options`.

    If it was made from another item, by which it is `known_as`, it takes that one's identity and look.
    """
    examined = np.zeros(1, EXAMINED)[0]
    record, parts = examined["record"], [x] if isinstance(x, ImageFile) else tree_leaves(x)
    decoded, content = None, None
    if is_file := isinstance(x, ImageFile) or (is_path(x) and os.path.isfile(os.path.expanduser(x))):
        record["stamp"], content = stamp_of(x), read_or_nothing(x)
    with suppress(UserError):  # it is no image
        decoded = options.decode(parts[0], _LEAST_DECODED_SIDE, content) if options and parts else None

    if is_file:
        record["is_broken"] = options and not decoded and str(x).lower().endswith(images.IMAGE_SUFFIXES)
        record["content"] = hash_of(content or os.fsencode(os.path.basename(x)))  # an empty file is no one's copy
        record["id"] = _describe(examined, decoded, is_file) if decoded else record["content"]
    else:
        of_image = _describe(examined, decoded, is_file) if decoded else 0
        record["id"] = of_image if decoded and len(parts) == 1 else hash_of(*map(content_of, parts))
        record["content"] = hash_of(record["id"].tobytes(), bytes([bool(decoded and isinstance(decoded[0], Array))]))
    record["pattern"] = record["pattern"] or record["id"]

    if known_as is not None and options:
        origin = examine(known_as, options)
        record["id"], record["pattern"] = origin["record"]["id"], origin["record"]["pattern"]
        examined["thumbnail"] = origin["thumbnail"]
    return examined


def read_or_nothing(path: Any) -> bytes:
    try:
        return Path(os.path.expanduser(path)).read_bytes()
    except OSError:  # it is named when it is decoded for use
        return b""


def content_of(x: Any) -> bytes:
    if not isinstance(x, Array | Image.Image):
        return pickle.dumps(x, protocol=4)
    values = np.asarray(x) if isinstance(x, Image.Image) else as_numpy(x)
    return repr(values.shape).encode() + (values.astype(np.float32) if values.dtype.kind == "f" else values).tobytes()


def _describe(examined: np.void, decoded: Decoded, is_file: bool) -> int:
    """Fill in what an image is like, and return the hash of its pixels. No pixel range has a say in either."""
    record, values = examined["record"], np.asarray(decoded.values)
    if is_file:
        values = values[:, :, :3]  # a fourth channel is alpha
    height, width, channels = values.shape
    record["size"] = (height, width) if channels in images.CHANNELS else 0
    record["oddity"], record["jpeg_side"] = decoded.oddity, decoded.jpeg_side

    if not is_file and values.dtype.kind == "f":
        values = values.astype(np.float32)
        if channels in (1, 3) and _are_8_bit_levels(values):
            values = np.broadcast_to((255 * values).round().astype(np.uint8), (height, width, 3))
    if values.dtype == np.uint8 and values.shape[2] == 3:
        identity = hash_of(repr((width, height)).encode(), values.tobytes())
    else:
        identity = hash_of(repr(values.shape).encode(), values.astype(np.float64).tobytes())
        record["depth"] = FROM_0_TO_1 if images.lie_in_0_to_1(values) else NEEDS_A_RANGE
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        record["median"] = np.median(values[:: height // 32 + 1, :: width // 32 + 1])

    some = np.ascontiguousarray(values[:: height // 256 + 1, :: width // 256 + 1].transpose(2, 0, 1))
    record["pattern"] = hash_of(np.packbits((some[:, :, 1:] > some[:, :, :-1]).any(axis=0)).tobytes())
    if min(height, width) >= _LEAST_SEARCHED_SIDE:
        means = some[:3].reshape(len(some[:3]), -1).mean(axis=1)
        examined["thumbnail"]["gray"], std = _thumbnail(values)
        examined["thumbnail"]["tone"] = *(means.tolist() * 3)[:3], std
    return identity


def _are_8_bit_levels(values: np.ndarray) -> bool:
    """As `ToTensor` leaves them. Values that are merely tiny would all round to black."""
    return images.lie_in_0_to_1(values) and np.allclose(255 * values, (255 * values).round(), rtol=1e-6, atol=0)


def _thumbnail(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Of (H, W, channels), and its std. It is made in floats, so that it rounds alike for every type."""
    gray = values[:, :, 0].astype(np.float32)
    for channel in range(1, values.shape[2]):
        gray += values[:, :, channel]
    if gray.shape != (SIDE, SIDE):
        gray = np.array(Image.fromarray(gray).resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    gray -= gray.min()
    return (gray * (255 / (gray.max() or 1))).round(), float(gray.std()) / values.shape[2]
