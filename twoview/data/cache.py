"""Items' records, decoded images and features, kept on disk. No result depends on what is kept.

An entry is a file of arrays and their checksum. Its name is a hash of a key that holds all that they depend on.
Workers, ranks and runs share the folder without a lock, and it may be deleted at any time.
"""

import hashlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import PIL
from PIL import ImageFile

from loader import checksum, download_folder
from twoview import cli, console

VERSION = 5  # raise it whenever a file comes to be decoded, examined or compared otherwise
_SPARE_BYTES = 2 * 10**9  # of the disk, which are left for checkpoints
_KEEP_EVERY = 10  # seconds, which is the most work that a kill loses


def cache_home() -> Path:
    return download_folder("TWOVIEW_CACHE")


@dataclass(frozen=True)
class Cache:
    """A command first clears it down to half of its size, and then keeps of any one table what fits the other half."""

    gigabytes: float = cli.CACHE_GB  # 0 turns it off
    folder: Path = field(default_factory=lambda: cache_home() / "decoded")

    @property
    def is_on(self) -> bool:
        return self.gigabytes > 0 and self.folder.parts[0] != "~"  # which stays as it is for a user with no home folder

    def fits(self, n_bytes: float, row: int = -1) -> bool:
        """Whether a table of this size fits. If it is k times too large, every k-th `row` of it does."""
        return self.is_on and row % max(1, math.ceil(n_bytes / (self.gigabytes * 1e9 / 2))) == 0

    def cached(self, key: object, compute: Callable[[], np.ndarray], keep_if: Callable[..., object]) -> np.ndarray:
        """The array that `compute` gives, from the disk if it is there. A key of None keeps nothing."""
        if not (path := self._path(key)):
            return compute()
        if kept := _load(path, 1):
            return kept[0]
        if keep_if(array := compute()):
            self._keep(path, array)
        return array

    def cached_rows(
        self,
        key: object,
        row_keys: np.ndarray,
        results: np.ndarray,
        compute: Callable[[np.ndarray], Iterable[tuple[np.ndarray, np.ndarray]]],
        keep_if: Callable[[np.ndarray], np.ndarray] = np.ones_like,
    ) -> np.ndarray:
        """Fill in `results`, whose rows each have a key of their own, so that any other table can find them.

        `compute` gets the rows that are not kept, and yields some of them at a time, with their results. A row's key
        of 0 keeps nothing, and rows with equal keys share their work. Returns which rows have a result.
        """
        folder, everyone = self._path(key), np.arange(len(results))
        keys, firsts, kinds = np.unique(row_keys, return_index=True, return_inverse=True)
        original, is_known = np.where(row_keys != 0, firsts[kinds], everyone), np.zeros(len(results), dtype=bool)
        for its_keys, its_results in filter(None, (_load(path, 2) for path in (_files_in(folder) if folder else []))):
            _, ours, theirs = np.intersect1d(keys, its_keys, assume_unique=True, return_indices=True)
            results[firsts[ours]], is_known[firsts[ours]] = its_results[theirs], True

        def keep(rows: np.ndarray) -> None:
            if folder and self.fits(results.nbytes) and len(rows := rows[(row_keys[rows] != 0) & (keep_if(rows) > 0)]):
                self._keep(folder / _name(row_keys[rows].tobytes()), row_keys[rows], results[rows])

        new, since = everyone[:0], time.monotonic()
        for rows, some_results in compute(np.flatnonzero((original == everyone) & ~is_known)):
            results[rows], is_known[rows], new = some_results, True, np.concatenate([new, rows])
            if time.monotonic() > since + _KEEP_EVERY:
                keep(new)
                new, since = everyone[:0], time.monotonic()
        keep(new)
        copies = np.flatnonzero(original != everyone)
        results[copies] = results[original[copies]]
        return is_known[original]

    def announce(self) -> None:
        """Say where things are kept, or why they cannot be."""
        try:
            if self.is_on:
                self.folder.mkdir(0o700, parents=True, exist_ok=True)
                console.note(f"The cache is {self.folder}, with --cache-gb {self.gigabytes:g}", once="cache")
        except OSError as error:
            console.warn(f"nothing can be cached in {self.folder} ({error.strerror}): set TWOVIEW_CACHE", once="cache")

    def make_room(self) -> None:
        """The entries that were used longest ago go first, and features and records last, as they weigh the least."""
        room = self.gigabytes * 1e9 / 2
        with suppress(OSError):  # as when another command clears it too
            files = {path: path.stat() for path in (_files_in(self.folder) if self.is_on else [])}
            for path in sorted(files, key=lambda path: (path.parent == self.folder, -files[path].st_mtime)):
                if (room := room - files[path].st_size) < 0:
                    path.unlink()

    def _path(self, key: object) -> Path | None:
        name = _name((key, VERSION, PIL.__version__, ImageFile.LOAD_TRUNCATED_IMAGES))
        return self.folder / name if self.is_on and key is not None else None

    def _keep(self, path: Path, *arrays: np.ndarray) -> None:
        with suppress(OSError):  # with a full or read-only disk, the work is done again next time
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # the images may be private
            if shutil.disk_usage(self.folder).free > _SPARE_BYTES + sum(x.nbytes for x in arrays):
                path.parent.mkdir(exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".npy", delete=False) as file:
                    for array in arrays:
                        np.save(file, array)
                    file.write(b"%d" % sum(map(checksum, arrays)))
                os.replace(file.name, path)


def _load(path: Path, count: int) -> list[np.ndarray]:
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)  # for `make_room`
    with suppress(Exception), open(path, "rb") as file:  # it may be missing, or damaged in any way
        arrays = [np.load(file) for _ in range(count)]
        return arrays if int(file.read()) == sum(map(checksum, arrays)) else []
    return []


def _files_in(folder: Path) -> list[Path]:
    """At any depth, with the .pixels of earlier releases. A folder that cannot be read has none."""
    found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in found if path.suffix in (".npy", ".pixels")]


def _name(key: object) -> str:
    return hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest() + ".npy"
