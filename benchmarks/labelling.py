"""After --to-label, does the accuracy that --folds prints come true on new images?

python -m benchmarks.labelling --data CLASS_FOLDERS

Each network embeds 2,000 of the images once. In a draw, 50 of 600 are picked and get their labels, `--folds 5 --save`
scores them, and its classifier then names all the images beyond the 600. Beside that stand 50 typical images that all
test, and 50 random ones.
"""

import statistics
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import twoview
from benchmarks.common import Results, parser
from linear_eval import Embedded, accuracy
from twoview import commands, console
from twoview.data.items import Items, Source
from twoview.evaluation import fitting, labelling

NETWORKS = {"ResNet-18 at 64 px": ("timm:resnet18.a1_in1k", 64), "DINOv2-small": ("hf:facebook/dinov2-small", None)}


def printed_and_true(x: Tensor, labels: Tensor, picks: dict[int, str], new: np.ndarray) -> tuple[float, float]:
    rows, is_typical = list(picks), np.array([how == "typical" for how in picks.values()])
    classes, their_labels = labels[rows].unique(return_inverse=True)
    items = Items.of(Source(), their_labels, classes=list(map(str, classes.tolist())), is_typical=is_typical)
    options = commands.evaluation_parser().parse_args(["-", "--mode", "linear", "--folds", "5", "--save", "-"])
    task: Any = SimpleNamespace(backbone=None, options=options, untestable=items.clusters[is_typical])
    task.data, task.embed = SimpleNamespace(train=items, classes=items.classes), lambda *_: Embedded(items, x[rows])
    with console.quiet():
        classifier, test, scores = fitting.cross_validate(task)
    is_right = classes[classifier.head(x[new]).argmax(dim=1)] == labels[new]
    return accuracy(scores, test.table.labels), 100 * is_right.double().mean().item()


def measure(x: Tensor, labels: Tensor, n_draws: int, pool: int = 600, count: int = 50) -> dict[str, dict[str, float]]:
    figures: dict[str, list[tuple[float, float]]] = {}
    for seed in range(n_draws):
        some, new = np.split(np.random.default_rng(seed).permutation(len(x)), [pool])
        ways = {
            "--to-label": labelling.pick(x[some], x[:0], count),
            "typical alone": dict.fromkeys(labelling.choose(x[some], x[:0], count).tolist(), ""),
            "random alone": dict.fromkeys(range(count), ""),
        }
        for name, picks in ways.items():
            by_row = {int(some[place]): how for place, how in picks.items()}
            figures.setdefault(name, []).append(printed_and_true(x, labels, by_row, new))
    results = {}
    for name, pairs in figures.items():
        gaps, true = [printed - true for printed, true in pairs], statistics.mean(true for _, true in pairs)
        error = statistics.stdev(gaps) / len(gaps) ** 0.5
        results[name] = {"true": round(true, 1), "gap": round(statistics.mean(gaps), 1), "its error": round(error, 1)}
    return results


if __name__ == "__main__":
    flags = parser(__doc__, data=None)
    flags.add_argument("--draws", type=int, default=100)
    args = flags.parse_args()
    every = sorted(Path(args.data).glob("*/*"))
    files = [every[i] for i in np.random.default_rng(0).permutation(len(every))[:2000]]
    numbers = torch.from_numpy(np.unique([file.parent.name for file in files], return_inverse=True)[1])
    results = Results(args.out, "labelling")
    for network, (source, size) in NETWORKS.items():
        features = torch.from_numpy(twoview.load(source, image_size=size).embed(files))
        for way, found in measure(features, numbers, args.draws).items():
            results[f"{network}, {way}"] = found
