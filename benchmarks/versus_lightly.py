"""twoview beside lightly on the CPU: the same network, data and cores, one after the other.

python -m benchmarks.versus_lightly --data CIFAR10_FOLDER
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

import cli
import config
import sources
from benchmarks import contestants
from benchmarks.common import CORES, CPU, Results, parser, rate, seconds, summary
from config import Config
from data import TrainingBatches
from monitor import KnnCheck

_USUAL_BUDGET = 8  # usual lightly may train this many times as long as we do


def _speeds(entries: dict[str, tuple[int, Callable[[], Iterator[Any]]]], steps: int, batch: int) -> dict[str, Any]:
    """Each entry is a thread count and a source of batches. They take turns, so that a slow spell hits them all."""
    rates: dict[str, list[float]] = {name: [] for name in entries}
    for name, (threads, start) in list(entries.items()) * 3:
        torch.set_num_threads(threads)
        rates[name].append(rate(start(), steps, batch))
    return {name: summary(values) for name, values in rates.items()}


def _augmentation(split: sources.Split, batch: int, steps: int) -> dict[str, Any]:
    c, pairs = config.resolve("simclr", "cifar", batch_size=batch), contestants.LightlyPairs(split, 32, 0.08)
    entries: dict[str, Any] = {
        "twoview": (1, lambda: TrainingBatches(split, c)(range(2 * steps), CPU, 0)),
        "lightly": (1, lambda: ([pairs[i] for i in range(batch)] for _ in range(2 * steps))),
    }
    return _speeds(entries, steps, batch)


def _curve(training: contestants.Training, total: int, threads: int, knn: KnnCheck) -> list[tuple[float, float]]:
    """(seconds of training, kNN accuracy) after each quarter of the run. The checks are not on the clock."""
    points, elapsed = [], 0.0
    for start, stop in pairwise(np.linspace(0, total, 5).round().astype(int).tolist()):
        torch.set_num_threads(threads)
        elapsed += seconds(training.steps, stop - start)
        torch.set_num_threads(CORES)
        points.append((round(elapsed, 1), knn(training.backbone, 0, "fp32")))
    return points


def _plot(curves: dict[str, list[tuple[float, float]]], untrained: float, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip((0, untrained), *points, strict=True), marker="o", label=name)
    axes.axhline(curves["twoview"][-1][1], color="gray", linestyle=":")
    axes.set(xlabel="training time (s)", ylabel="kNN accuracy (%)", title="SimCLR on the quick network")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def compare(c: Config, dataset: sources.Dataset, timed_steps: int, results: Results) -> None:
    split, precision = dataset.train, cli.pick_precision("auto", CPU)
    results["augmented pairs a second, one thread, 32 px"] = _augmentation(split, c.batch_size, timed_steps)

    counts = {tuned: contestants.best_for_lightly(c, split, CPU, tuned, timed_steps) for tuned in (False, True)}
    results["lightly's workers and threads"] = {"usual": counts[False], "tuned": counts[True]}

    def lightly(tuned: bool, total: int = contestants.ENDLESS) -> contestants.Training:
        return contestants.lightly(c, split, CPU, tuned, counts[tuned][0], total)

    entries: dict[str, Any] = {
        "twoview": (CORES, lambda: contestants.ours(c, split, CPU, precision).steps),
        "bare network": (CORES, lambda: contestants.bare(c, CPU, precision)),
        "tuned lightly": (counts[True][1], lambda: lightly(True).steps),
        "usual lightly": (counts[False][1], lambda: lightly(False).steps),
    }
    results["training images a second"] = speeds = _speeds(entries, 2 * timed_steps, c.batch_size)

    knn = KnnCheck(split.labelled(), dataset.test, len(dataset.classes), c)
    total = c.max_steps or 2 * (len(split) // c.batch_size)
    training = contestants.ours(c, split, CPU, precision, total)
    results["untrained kNN"] = untrained = knn(training.backbone, 0, "fp32")
    curves = {"twoview": _curve(training, total, CORES, knn)}
    curves["tuned lightly"] = _curve(lightly(True, total), total, counts[True][1], knn)
    longer = max(4, round(_USUAL_BUDGET * curves["twoview"][-1][0] * speeds["usual lightly"]["median"] / c.batch_size))
    curves["usual lightly"] = _curve(lightly(False, longer), longer, counts[False][1], knn)
    results["steps"] = {"twoview": total, "tuned lightly": total, "usual lightly": longer}
    results["seconds and kNN"] = curves
    _plot(curves, untrained, results.out / "knn_against_time.png")


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    compare(config.resolve("simclr", "quick"), sources.load(args.data), 12, Results(args.out, "versus-lightly"))
