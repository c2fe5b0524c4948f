"""Files of high bit depth against their 8-bit copies, and the memory of kNN and the probe at ten times CIFAR-10's size.

python -m benchmarks.own_files pixels knn-memory probe-memory
"""

import json
import resource
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.common import Results, command, load, parser, run, top1
from twoview.evaluation.knn import knn_scores
from twoview.evaluation.logistic import logistic_regression

_KINDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "8-bit.png": np.copy,
    "12-bit.png": lambda x: (x * (4095 / 255)).round().astype("u2"),
    "float.tif": lambda x: x.astype("f4"),
    "kelvin.tif": lambda x: (x / 255 * 40 + 280).astype("f4"),
}
_BANK, _QUERIES, _WIDTH = 500_000, 100_000, 256


def pixels(results: Results) -> None:
    """The bundled sample as files of each kind: one epoch of training, and then the probe."""
    sample = load("sample")
    for kind, convert in _KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            for part, split in ("train", sample.train), ("test", sample.test):
                assert split.pixels is not None
                for i, (image, label) in enumerate(zip(split.pixels, split.labels.tolist(), strict=True)):
                    Path(folder, part, str(label)).mkdir(parents=True, exist_ok=True)
                    Image.fromarray(convert(image[0].numpy())).save(Path(folder, part, str(label), f"{i}-{kind}"))
            out = results.out / kind
            words = ["--data", folder, "--recipe", "quick", "--epochs", 1, "--eval-every", 0]
            run(command("train.py", *words, "--out", out))
            results[f"probe, {kind}"] = top1(out)


def memory(task: str, results: Results) -> None:
    """In a fresh process, as a process has only one peak."""
    done = run([sys.executable, "-c", f"from benchmarks.own_files import _added_mb; _added_mb({task!r})"])
    results[task] = {"MB added to the features": json.loads(done.output), "seconds": done.seconds}


def _added_mb(task: str) -> None:
    labels = torch.arange(_BANK) % 10
    bank, queries = torch.randn(_BANK, _WIDTH), torch.randn(_QUERIES, _WIDTH)
    bank[torch.arange(_BANK), labels] += 2
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if task == "knn":
        knn_scores(queries, bank, labels, 10)
    else:
        logistic_regression(bank, labels, 10)
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(round(added * (1 if sys.platform == "darwin" else 1024) / 1e6))


if __name__ == "__main__":
    parts: dict[str, Callable[[Results], None]] = {"pixels": pixels}
    parts |= {f"{task}-memory": partial(memory, task) for task in ("knn", "probe")}
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=parts)
    args = flags.parse_args()
    results = Results(args.out, "own-files")
    for part in args.parts:
        parts[part](results)
