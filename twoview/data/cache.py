"""Decoded images, kept on disk so that a photo is decoded once. No result depends on what is kept.

An entry is a file: a checksum, a line of JSON with the image's shape and its warnings, and the raw pixels. Its name
is a hash of all that the pixels depend on, so a photo that has changed looks for another entry. Workers, ranks and
runs share the folder without a lock, and it may be deleted at any time.
"""

import hashlib
import inspect
import json
import math
import os
import shutil
import tempfile
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL
from PIL import ImageFile

from twoview import cli, console
from twoview.data import images
from twoview.data.images import DecodeOptions, image_size, recording_warnings, warn_of_file
from twoview.data.unreadable import UnreadableError

_BLOCK = 4096  # bytes. The file `ledger` has one byte for each block in use, as appending is atomic and adding is not.
_SPARE_BYTES = 2 * 10**9  # of the disk, which are left for checkpoints
_SETTLING_SECONDS = 2  # a file system's clock can be this coarse, so a newer file could still change unnoticed
_DECODER = (PIL.__version__, zlib.crc32(inspect.getsource(images).encode()))


def _default_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("TWOVIEW_CACHE") or "~/.cache/twoview"), "decoded")


@dataclass(frozen=True)
class ImageCache:
    gigabytes: float = cli.CACHE_GB  # 0 turns it off
    folder: Path = field(default_factory=_default_folder)

    def announce(self) -> None:
        """Say where the images go, or why they cannot."""
        if not self.gigabytes or not self._has_a_home():
            return
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / "ledger").touch()
        except OSError as error:
            console.warn(
                f"no more images can be cached in {self.folder} ({error.strerror}): set TWOVIEW_CACHE elsewhere"
            )
        else:
            console.print0(f"Decoded images are kept in {self.folder}, up to --cache-gb {self.gigabytes:g}")

    def _has_a_home(self) -> bool:
        return self.folder.parts[0] != "~"  # which stays as it is for a user with no home folder

    def read(self, path: str, least_side: float, options: DecodeOptions) -> np.ndarray:
        """The pixels of `read_image`, (H, W, 3), with its warnings and its errors."""
        entry, has_settled = self._entry_for(path, least_side, options)
        if entry and (pixels := _load(entry, path)) is not None:
            return pixels
        with recording_warnings() as problems:
            pixels = np.array(options.read(path, least_side))
        if entry and has_settled:
            with suppress(OSError):  # with a full or read-only disk, the image streams
                self._keep(entry, pixels, problems)
        return pixels

    def _entry_for(self, path: str, least_side: float, options: DecodeOptions) -> tuple[Path | None, bool]:
        if not self.gigabytes or not self._has_a_home():
            return None, False
        try:
            file, size = os.stat(path), image_size(path, least_side)
        except (OSError, UnreadableError):  # `read_image` will say why
            return None, False
        version = (file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_ino)  # no tool can set ctime back
        decoding = (size, options, _DECODER, ImageFile.LOAD_TRUNCATED_IMAGES)
        name = hashlib.blake2b(repr((path, version, decoding)).encode(), digest_size=16).hexdigest()
        has_settled = all(abs(time.time() - then) >= _SETTLING_SECONDS for then in (file.st_mtime, file.st_ctime))
        return self.folder / f"{name}.pixels", has_settled

    def _keep(self, entry: Path, pixels: np.ndarray, problems: list[str]) -> None:
        header = json.dumps({"shape": pixels.shape, "warnings": problems}).encode() + b"\n"
        if not self._reserve(4 + len(header) + pixels.size):
            return
        descriptor, partial = tempfile.mkstemp(".pixels", "partial-", self.folder)
        with open(descriptor, "wb") as file:
            file.writelines([zlib.crc32(pixels.data, zlib.crc32(header)).to_bytes(4), header, pixels.data])
        os.replace(partial, entry)

    def _reserve(self, n_bytes: int) -> bool:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
        blocks, limit = math.ceil(n_bytes / _BLOCK), self.gigabytes * 1e9 / _BLOCK
        with open(self.folder / "ledger", "ab", buffering=0) as ledger:
            if ledger.tell() + blocks > limit or shutil.disk_usage(self.folder).free < _SPARE_BYTES + n_bytes:
                return False
            ledger.write(bytes(blocks))
            return ledger.tell() <= limit  # another process may have come first

    def make_room(self) -> None:
        """Free half of the budget for a command that is starting. The entries that were used longest ago go."""
        half = self.gigabytes * 1e9 / _BLOCK / 2
        with suppress(OSError):
            if not self.gigabytes or (self.folder / "ledger").stat().st_size <= half:
                return
            entries = []
            for entry in self.folder.glob("*.pixels"):
                with suppress(FileNotFoundError):  # another command is at work too
                    file = entry.stat()
                    entries.append((file.st_mtime_ns, math.ceil(file.st_size / _BLOCK), entry))
            in_use = sum(blocks for _, blocks, _ in entries)
            for _, blocks, entry in sorted(entries):
                if in_use > half:
                    entry.unlink(missing_ok=True)
                    in_use -= blocks
            os.truncate(self.folder / "ledger", in_use)


def _load(entry: Path, path: str) -> np.ndarray | None:
    try:
        with open(entry, "rb") as file:
            checksum, header, pixels = file.read(4), file.readline(), np.fromfile(file, np.uint8)
    except OSError:
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(entry)  # for `make_room`
    if not pixels.size or int.from_bytes(checksum) != zlib.crc32(pixels.data, zlib.crc32(header)):
        return None  # a power cut can leave a name without its content
    facts = json.loads(header)
    for problem in facts["warnings"]:
        warn_of_file(path, problem)
    return pixels.reshape(facts["shape"])
