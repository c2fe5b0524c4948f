"""The speed of twoview beside lightly and kornia on the CPU, with the same networks, settings, data and cores.

python -m benchmarks.versus_lightly --data CIFAR10_FOLDER
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

import utils
from benchmarks import baselines
from benchmarks.common import CORES, CPU, Results, load, parser, rate, summary
from loader import TrainingBatches
from twoview import full_config
from twoview.data.items import Items
from twoview.full_config import FullConfig


def _speeds(entries: dict[str, tuple[int, Callable[[], Iterator[Any]]]], steps: int, batch: int) -> dict[str, Any]:
    """Each entry is a thread count and a source of batches. They take turns, so that a slow spell hits them all."""
    rates: dict[str, list[float]] = {name: [] for name in entries}
    for name, (threads, start) in list(entries.items()) * 3:
        torch.set_num_threads(threads)
        rates[name].append(rate(start(), steps, batch))
    torch.set_num_threads(CORES)
    ratios = {name: [a / b for a, b in zip(rates["twoview"], rates[name], strict=True)] for name in rates}
    return {name: summary(rates[name]) | {"twoview's against it": summary(ratios[name])} for name in rates}


def views(split: Items, batch: int, steps: int, results: Results) -> None:
    c, pairs = full_config.resolve("simclr", "cifar", batch_size=batch), baselines.LightlyPairs(split, 32, 0.08)
    entries: dict[str, Any] = {
        "twoview": (1, lambda: TrainingBatches(split, c)(range(2 * steps), CPU, 0)),
        "kornia": (1, lambda: baselines.kornia_views(c, split, CPU)),
        "lightly": (1, lambda: ([pairs[i] for i in range(batch)] for _ in range(2 * steps))),
    }
    results["pairs of views a second, one thread, 32 px"] = _speeds(entries, steps, batch)


def training(c: FullConfig, split: Items, steps: int, precision: str, results: Results) -> None:
    name = f"{c.arch}, batch {c.batch_size}, {precision}"
    workers, threads = baselines.best_for_lightly(c, split, CPU, max(1, steps // 3), precision)
    results[f"lightly's workers and threads, {name}"] = workers, threads
    entries: dict[str, Any] = {
        "twoview": (CORES, lambda: baselines.ours(c, split, CPU, precision).steps),
        "lightly with kornia": (CORES, lambda: baselines.kornia(c, split, CPU, precision=precision).steps),
        "tuned lightly": (threads, lambda: baselines.lightly(c, split, CPU, True, workers, precision=precision).steps),
        "bare network": (CORES, lambda: baselines.bare(c, CPU, precision)),
    }
    results[f"images a second, {name}"] = _speeds(entries, steps, c.batch_size)


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    split, results = load(args.data).train, Results(args.out, "versus-lightly")
    views(split, 256, 12, results)
    for precision in dict.fromkeys(["fp32", utils.pick_precision("auto", CPU)]):  # bf16 too, if the CPU has it
        training(full_config.resolve("simclr", "quick"), split, 24, precision, results)
        training(full_config.resolve("simclr", "cifar", batch_size=32), split, 4, precision, results)
