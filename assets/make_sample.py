"""Make sample.npz from Fashion-MNIST: the first 1,000 training and 200 test images of each class.

python assets/make_sample.py FOLDER

FOLDER holds the four *-ubyte.gz files, as Debian's package dataset-fashion-mnist installs them.
"""

import gzip
import sys
from pathlib import Path
from typing import Any

import numpy as np

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def _read(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), dtype=np.uint8, offset=header_bytes)


def main(folder: Path) -> None:
    arrays: dict[str, Any] = {"classes": np.array(CLASSES)}
    for part, prefix, per_class in [("train", "train", 1000), ("test", "t10k", 200)]:
        images = _read(folder / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = _read(folder / f"{prefix}-labels-idx1-ubyte.gz", 8)
        rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        arrays |= {f"{part}_images": images[rows], f"{part}_labels": labels[rows]}
    np.savez_compressed(Path(__file__).with_name("sample.npz"), **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
