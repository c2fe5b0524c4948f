"""With 1% of the labels: a pre-trained network against the same network from scratch.

python -m benchmarks.few_labels CHECKPOINT --data CIFAR10_FOLDER

Both get the same search, which is scored on 5,000 other training images. Only its winner meets the test split.
"""

from itertools import product
from pathlib import Path

import numpy as np
from torch import nn

import linear_eval
from benchmarks.common import Results, parser
from twoview.data.items import Items
from twoview.data.sampling import stratified
from twoview.evaluation.features import embed
from twoview.evaluation.logistic import logistic_regression
from twoview.evaluation.metrics import accuracy
from twoview.evaluation.task import Task, load_task

_EPOCHS, _LRS = (30, 100), (3e-4, 3e-3, 1e-2)


def _search(task: Task, few: Items) -> dict[str, tuple[nn.Module, nn.Linear]]:
    """Each way to learn from these labels, with the backbone and the head that it gives."""
    vectors, _ = embed(task.backbone, few, task.config, workers=0)
    tried = {"linear probe": (task.backbone, logistic_regression(vectors, few.labels, len(few.classes))[0])}
    for epochs, lr in product(_EPOCHS, _LRS):
        tried[f"{epochs} epochs at {lr}"] = linear_eval.finetune(task, few, epochs, lr)
    return tried


def _score(task: Task, items: Items, backbone: nn.Module, head: nn.Linear) -> float:
    return accuracy(head(embed(backbone, items, task.config, workers=0)[0]), items.labels)


def compare(checkpoint: Path, data: str, results: Results) -> None:
    for name, flags in ("pre-trained", []), ("from scratch", ["--random-init"]):
        words = [str(checkpoint), "--data", data, "--device", "cpu", "--workers", "0", *flags]
        task = load_task(linear_eval.build_parser().parse_args(words))
        chosen = stratified(task.data.train.labels, 0.01, seed=0)
        few, rest = task.data.train[chosen], task.data.train[~chosen]
        held_out = rest[np.random.default_rng(0).permutation(len(rest))[:5000]]

        tried = _search(task, few)
        results[f"{name}, held out"] = scores = {how: _score(task, held_out, *tried[how]) for how in tried}
        best = max(scores, key=scores.__getitem__)
        results[name] = {"labels": len(few), "best": best, "test": _score(task, task.data.test, *tried[best])}


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("checkpoint", type=Path)
    args = flags.parse_args()
    compare(args.checkpoint, args.data, Results(args.out, "few-labels"))
