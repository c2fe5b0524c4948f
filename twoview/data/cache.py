"""Items' records, decoded images and features, kept on disk. No result depends on what is kept.

An entry is a file: a checksum, a line of JSON with an array's shape, and its bytes. Its name is a hash of a key, which
holds all that the array depends on. Workers, ranks and runs share the folder without a lock, and it may be deleted at
any time.
"""

import hashlib
import json
import math
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL
from PIL import ImageFile

from loader import download_folder
from twoview import cli, console
from twoview.console import flag
from twoview.data.records import as_bytes

_BLOCK = 4096  # bytes. The file `ledger` has one byte for each block in use, as appending is atomic and adding is not.
_SPARE_BYTES = 2 * 10**9  # of the disk, which are left for checkpoints
_KEEP_EVERY = 10  # seconds, which is the most work that a kill loses
_DECODER = PIL.__version__, 1  # raise the number whenever images.py comes to decode a file otherwise


def cache_home() -> Path:
    return download_folder("TWOVIEW_CACHE")


@dataclass(frozen=True)
class Cache:
    gigabytes: float = cli.CACHE_GB  # 0 turns it off
    folder: Path = field(default_factory=lambda: cache_home() / "decoded")

    @property
    def is_on(self) -> bool:
        return self.gigabytes > 0 and self.folder.parts[0] != "~"  # which stays as it is for a user with no home folder

    def cached(
        self, key: object, compute: Callable[[], np.ndarray], keep_if: Callable[[], object] = lambda: True
    ) -> np.ndarray:
        """The uint8 array that `compute` gives, from the disk if it has been kept. A key of None keeps nothing."""
        entry = self._entry(key)
        if entry and (array := self._load(entry)) is not None:
            return array
        array = compute()
        if entry and keep_if():
            self._keep(entry, array)
        return array

    def cached_rows(
        self,
        key: object,
        row_keys: np.ndarray,
        results: np.ndarray,
        compute: Callable[[np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]],
        keep_if: Callable[[np.ndarray], np.ndarray] = np.ones_like,
    ) -> np.ndarray:
        """`cached` for `results` whose rows each have a key of their own, so that any other table can find them.

        `compute` gets the rows that are not kept, and yields some of them at a time, with their results. A row's key
        of 0 keeps nothing, and rows with equal keys share their work. Returns which rows have a result.
        """
        entry, everyone = self._entry(key), np.arange(len(results))
        keys, firsts, kinds = np.unique(row_keys, return_index=True, return_inverse=True)
        original, is_known = np.where(row_keys != 0, firsts[kinds], everyone), np.zeros(len(results), dtype=bool)

        for file in _entries_in(entry.with_suffix("")) if entry and len(keys) else []:
            if (kept := self._load(file)) is not None:
                its_keys = kept[:, :8].copy().view(np.int64)[:, 0]
                places = np.searchsorted(keys, its_keys).clip(max=len(keys) - 1)
                is_wanted = keys[places] == its_keys
                rows = firsts[places[is_wanted]]
                as_bytes(results)[rows], is_known[rows] = kept[is_wanted, 8:], True

        def keep(rows: np.ndarray) -> None:
            if entry and len(rows := rows[(row_keys[rows] != 0) & keep_if(rows).astype(bool)]):
                file = entry.with_suffix("") / f"{_digest(row_keys[rows].tobytes())}.pixels"
                content = np.hstack([as_bytes(row_keys[rows]), as_bytes(results)[rows]])
                if not self._keep(file, content):
                    self.make_room()
                    self._keep(file, content)

        new, since = everyone[:0], time.monotonic()
        for rows, some_results in compute(np.flatnonzero((original == everyone) & ~is_known)):
            results[rows], is_known[rows], new = some_results, True, np.concatenate([new, rows])
            if time.monotonic() > since + _KEEP_EVERY or len(new) * results[0].nbytes > 2**25:
                keep(new)
                new, since = everyone[:0], time.monotonic()
        keep(new)
        copies = np.flatnonzero(original != everyone)
        results[copies] = results[original[copies]]
        return is_known[original]

    def announce(self) -> None:
        """Say where things are kept, or why they cannot be."""
        if not self.is_on:
            return
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            (self.folder / "ledger").touch()
        except OSError as error:
            why = f"nothing more can be cached in {self.folder} ({error.strerror})"
            console.warn(f"{why}: set TWOVIEW_CACHE elsewhere", once="cache")
        else:
            budget = flag("cache_gb", self.gigabytes)
            console.note(f"Decoded images and features are kept in {self.folder}, up to {budget}", once="cache")

    def _entry(self, key: object) -> Path | None:
        if key is None or not self.is_on:
            return None
        return self.folder / f"{_digest(repr((key, _DECODER, ImageFile.LOAD_TRUNCATED_IMAGES)).encode())}.pixels"

    def _load(self, entry: Path) -> np.ndarray | None:
        try:
            with open(entry, "rb") as file:
                checksum, header, content = file.read(4), file.readline(), np.fromfile(file, np.uint8)
        except OSError:
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(entry)  # for `make_room`
        if not header or int.from_bytes(checksum) != zlib.crc32(content.data, zlib.crc32(header)):
            return None  # a power cut can leave a name without its content
        return content.reshape(json.loads(header))

    def _keep(self, entry: Path, array: np.ndarray) -> bool:
        header = json.dumps(array.shape).encode() + b"\n"
        with suppress(OSError):  # with a full or read-only disk, the work is done again next time
            if self._reserve(4 + len(header) + array.size):
                entry.parent.mkdir(exist_ok=True)
                descriptor, partial = tempfile.mkstemp(".pixels", "partial-", self.folder)
                with open(descriptor, "wb") as file:
                    file.writelines([zlib.crc32(array.data, zlib.crc32(header)).to_bytes(4), header, array.data])
                os.replace(partial, entry)
                return True
        return False

    def _reserve(self, n_bytes: int) -> bool:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
        blocks, limit = math.ceil(n_bytes / _BLOCK), self.gigabytes * 1e9 / _BLOCK
        with open(self.folder / "ledger", "ab", buffering=0) as ledger:
            if ledger.tell() + blocks > limit or shutil.disk_usage(self.folder).free < _SPARE_BYTES + n_bytes:
                return False
            ledger.write(bytes(blocks))
            return ledger.tell() <= limit  # another process may have come first

    def make_room(self) -> None:
        """Free half of the budget. The entries that were used longest ago go, and those of `cached_rows` last.

        Such rows, as features are, cost the most and weigh the least.
        """
        half = self.gigabytes * 1e9 / _BLOCK / 2
        with suppress(OSError):
            if not self.gigabytes or (self.folder / "ledger").stat().st_size <= half:
                return
            entries = []
            for entry in _entries_in(self.folder):
                with suppress(FileNotFoundError):  # another command is at work too
                    file = entry.stat()
                    blocks = math.ceil(file.st_size / _BLOCK)
                    entries.append((entry.parent != self.folder, file.st_mtime_ns, blocks, entry))
            in_use = sum(blocks for *_, blocks, _ in entries)
            for *_, blocks, entry in sorted(entries):
                if in_use > half:
                    entry.unlink(missing_ok=True)
                    in_use -= blocks
            os.truncate(self.folder / "ledger", in_use)


def _entries_in(folder: Path) -> list[Path]:
    """At any depth. A folder that cannot be read, such as another user's, has none."""
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names if name.endswith(".pixels")]


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()
