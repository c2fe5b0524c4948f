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

import classifiers
import features
import sources
import utils
from benchmarks.common import CPU, Results, parser
from config import Config

_EPOCHS, _RATES = (30, 100), (3e-4, 3e-3, 1e-2)


def _candidates(backbone: Any, few: sources.Split, n_classes: int, c: Config) -> Iterator[tuple[str, Any, nn.Linear]]:
    vectors, _ = features.embed(backbone, few, c, workers=0)
    yield "linear probe", backbone, classifiers.linear_probe(vectors, few.labels, n_classes)[0]
    for epochs, lr in product(_EPOCHS, _RATES):
        yield f"{epochs} epochs at {lr}", *classifiers.finetune(backbone, few, n_classes, c, 0, epochs, [lr])[:2]


def compare(checkpoint: Path, dataset: sources.Dataset, results: Results) -> None:
    chosen = sources.stratified(dataset.train.labels, 0.01, seed=0)
    few, rest = dataset.train[chosen], dataset.train[~chosen].labelled()
    held_out = rest[np.random.default_rng(0).permutation(len(rest))[:5000]]

    def score(backbone: Any, head: nn.Linear, split: sources.Split) -> float:
        return features.accuracy(head(features.embed(backbone, split, c, workers=0)[0]), split.labels)

    for name, random_init in ("pre-trained", False), ("from scratch", True):
        start, c = features.load_backbone(utils.load(checkpoint), checkpoint, None, random_init)
        tried = {how: pair for how, *pair in _candidates(features.place(start, CPU), few, len(dataset.classes), c)}
        results[f"{name}, held out"] = scores = {how: score(net, head, held_out) for how, (net, head) in tried.items()}
        best = max(scores, key=scores.__getitem__)
        results[name] = {"labels": len(few), "best": best, "test": score(tried[best][0], tried[best][1], dataset.test)}


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("checkpoint", type=Path)
    args = flags.parse_args()
    compare(args.checkpoint, sources.load(args.data), Results(args.out, "few-labels"))
