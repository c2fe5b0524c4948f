"""With 1% of the labels: a pre-trained network against the same network from scratch.

python -m benchmarks.few_labels CHECKPOINT --data CIFAR10_FOLDER

Both get the same search, which is scored on 5,000 other training images. Only its winner meets the test split.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from benchmarks.common import CPU, Results, parser
from config import Config
from twoview import hardware
from twoview.data import sources
from twoview.data.dataset import Dataset, Split, stratified
from twoview.evaluation import classifiers, features
from twoview.evaluation.metrics import accuracy
from twoview.weights.saved import load_backbone, open_ours

_EPOCHS, _LRS = (30, 100), (3e-4, 3e-3, 1e-2)


def _candidates(backbone: Any, few: Split, n_classes: int, c: Config) -> Iterator[tuple[str, Any, nn.Linear]]:
    vectors, _ = features.embed(backbone, few, c, workers=0)
    yield "linear probe", backbone, classifiers.linear_probe(vectors, few.labels, n_classes)[0]
    for epochs, lr in product(_EPOCHS, _LRS):
        yield f"{epochs} epochs at {lr}", *classifiers.finetune(backbone, few, n_classes, c, 0, epochs, [lr])[:2]


def compare(checkpoint: Path, dataset: Dataset, results: Results) -> None:
    chosen = stratified(dataset.train.labels, 0.01, seed=0)
    few, rest = dataset.train[chosen], dataset.train[~chosen].labelled()
    held_out = rest[np.random.default_rng(0).permutation(len(rest))[:5000]]

    saved = open_ours(checkpoint)
    c = saved.config

    def score(backbone: Any, head: nn.Linear, split: Split) -> float:
        return accuracy(head(features.embed(backbone, split, c, workers=0)[0]), split.labels)

    for name, random_init in ("pre-trained", False), ("from scratch", True):
        start = load_backbone(saved, random_init)
        tried = {how: pair for how, *pair in _candidates(hardware.place(start, CPU), few, len(dataset.classes), c)}
        results[f"{name}, held out"] = scores = {how: score(net, head, held_out) for how, (net, head) in tried.items()}
        best = max(scores, key=scores.__getitem__)
        results[name] = {"labels": len(few), "best": best, "test": score(tried[best][0], tried[best][1], dataset.test)}


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("checkpoint", type=Path)
    args = flags.parse_args()
    compare(args.checkpoint, sources.load(args.data), Results(args.out, "few-labels"))
