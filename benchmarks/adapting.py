"""`adapt` against its initial weights at its size and their own, and against the `photos` recipe and lightly.

python -m benchmarks.adapting --data sample --init timm:resnet18.a1_in1k --image-size 64
python -m benchmarks.adapting --data CIFAR10_FOLDER --init hf:facebook/dinov2-small --image-size 56

Each trains on 5,000 images without labels. The other two get the time that `adapt` took. They are evaluated by kNN
with 3,000 of their labels, and by the mean of four probes on 200, on 2,000 test images. Flags that it does not know go
to `adapt`, such as `--max-steps 40`. To choose settings, add `--held-out`, which uses other training images.
"""

import argparse
import copy
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from benchmarks import baselines
from benchmarks.common import CPU, Results, clock, load, open_backbone, parser, seconds
from config import Config, Schedule
from twoview import hardware
from twoview.data.items import Items
from twoview.data.sampling import stratified
from twoview.data.splitting import Splits
from twoview.evaluation.knn import KnnCheck, knn_scores
from twoview.evaluation.logistic import logistic_regression
from twoview.evaluation.metrics import accuracy
from twoview.flags import add_settings, given_settings
from twoview.training import settings

_PARTS = ("own-size", "adapt", "photos", "lightly")
_LABELS, _FEW_LABELS, _DRAWS, _TESTED = 3000, 200, 4, 2000


def _evaluate(backbone: nn.Module, check: KnnCheck) -> dict[str, float]:
    labelled, tested = check.features(backbone, 0, hardware.pick_precision("auto", CPU))
    bank, bank_labels, queries, labels = labelled.vectors, labelled.items.labels, tested.vectors, tested.items.labels
    if not (bank.isfinite().all() and queries.isfinite().all()):
        return {"kNN": math.nan, "probe": math.nan}  # the training diverged
    probes = []
    for draw in range(_DRAWS):
        few = stratified(bank_labels, _FEW_LABELS / len(bank), draw)
        head, _ = logistic_regression(bank[few], bank_labels[few], check.n_classes)
        probes.append(accuracy(head(queries), labels))
    knn = accuracy(knn_scores(queries, bank, bank_labels, check.n_classes, k=min(200, len(bank))), labels)
    return {"kNN": round(knn, 2), "probe": round(statistics.mean(probes), 2)}


def _for_a_time(start: Callable[[Iterator[float]], baselines.Training], limit: float) -> tuple[nn.Module, int]:
    """Train for `limit` seconds, with a schedule that follows the clock. Returns the backbone and its steps."""
    training = start(clock(limit))
    return training.backbone, sum(1 for _ in training.steps)


def _mean_and_range(runs: list[dict[str, float]]) -> dict[str, str]:
    columns = {name: [run[name] for run in runs] for name in runs[0]}
    return {name: f"{np.mean(x):.1f} ({np.min(x):.1f} to {np.max(x):.1f})" for name, x in columns.items()}


def compare(c: Config, dataset: Splits, args: argparse.Namespace, results: Results) -> None:
    def shuffled(split: Items) -> Items:
        return split[np.random.default_rng(0).permutation(len(split))]

    train, precision = shuffled(dataset.train), hardware.pick_precision("auto", CPU)
    images, tested = train[np.arange(args.images)], shuffled(dataset.test)[np.arange(_TESTED)]
    if args.held_out:
        tested = train[np.arange(len(train) - _TESTED, len(train))]
    check = KnnCheck(train[np.arange(_LABELS)], tested, len(dataset.classes), c)
    start, _ = open_backbone(c.init, c.eval_size)
    results["start"] = _evaluate(start, check)

    if "own-size" in args.parts:
        original, native = open_backbone(c.init)
        results[f"start at {native.eval_size} px"] = _evaluate(original, replace(check, config=native))

    runs: dict[str, list[dict[str, float]]] = defaultdict(list)

    def record(name: str, seed: int, backbone: nn.Module, **facts: float) -> None:
        runs[name].append(_evaluate(backbone, check) | facts)
        results[f"{name}, seed {seed}"] = runs[name][-1]

    total = Schedule.of(c, len(images)).total_steps
    network: dict[str, Any] = {name: getattr(c, name) for name in ("arch", "small_stem", "init", "image_size")}
    limit = args.seconds
    for seed in args.seeds:
        if "adapt" in args.parts:
            training = baselines.ours(replace(c, seed=seed), images, CPU, precision, total)
            took = seconds(training.steps, total)
            record("adapt", seed, training.backbone, steps=total, seconds=round(took))
            limit = args.seconds or took
        photos = settings.of_recipe("simclr", "photos", seed=seed, **network)
        photos = replace(photos, warmup_epochs=photos.epochs)  # so short a run has the longest warm-up that there is
        peers: dict[str, Any] = {
            "photos": partial(baselines.ours, photos, images, CPU, precision, baselines.ENDLESS, False),
            "lightly": partial(baselines.usual_lightly_from, copy.deepcopy(start), photos, images),
        }
        for name in (name for name in peers if name in args.parts):
            backbone, steps = _for_a_time(peers[name], limit)
            record(name, seed, backbone, steps=steps)
    for name, each in runs.items():
        results[name] = _mean_and_range(each)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--images", type=int, default=5000)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    flags.add_argument("--seconds", type=float, help="the other two's time, to run them apart from adapt")
    flags.add_argument("--held-out", action="store_true")
    flags.allow_abbrev = False
    args, for_adapt = flags.parse_known_args()
    if "adapt" not in args.parts and {"photos", "lightly"} & set(args.parts) and not args.seconds:
        flags.error("without adapt, give --seconds")
    add_settings(setting_flags := argparse.ArgumentParser())
    given = given_settings(setting_flags.parse_args(for_adapt))
    adapt = settings.of_recipe(recipe="adapt", arch=given["init"], **given)
    compare(adapt, load(args.data), args, Results(args.out, "adapting"))
