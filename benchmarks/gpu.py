"""The GPU tests, then SimCLR's cifar recipe (ResNet-18, batch 512) on one GPU. It needs no network.

python -m benchmarks.gpu [--data CIFAR10_FOLDER]
python -m benchmarks.gpu --tiny     # the same code on the CPU, at sizes that measure nothing

The slow compiled runs come last, and each result is saved at once, so a time limit costs the least.
"""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import cli
import config
import sources
from benchmarks import contestants
from benchmarks.common import CORES, ROOT, Results, command, logged, parser, rate, run, seconds, summary, top1

_TRAINING_SECONDS = 90


def measure(data: str, tiny: bool, device: torch.device, results: Results) -> None:
    small: dict[str, Any] = {"arch": "quick", "batch_size": 4, "image_size": 8} if tiny else {}
    c, split, steps = config.resolve("simclr", "cifar", **small), sources.load(data).train, 1 if tiny else 40
    best = cli.pick_precision("auto", device)
    precisions = [name for name in ("fp32", "bf16", "fp16") if tiny or name != "bf16" or best == "bf16"]

    def speed(work: Iterator[Any]) -> dict[str, float]:
        return summary([rate(work, steps, c.batch_size, device) for _ in range(3)])

    def speeds(precision: str, compiled: bool) -> dict[str, Any]:
        torch.compiler.reset()
        return {
            "twoview": speed(contestants.ours(c, split, device, precision, compiled=compiled).steps),
            "bare network": speed(contestants.bare(c, device, precision, compiled)),
        }

    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/test_gpu.py"], cwd=ROOT)
    results["GPU tests"] = "failed" if tests.returncode else "passed" if torch.cuda.is_available() else "skipped"
    eager = {}
    for precision in precisions:
        results[f"images a second, {precision}, eager"] = eager[precision] = speeds(precision, compiled=False)
    for form, tuned in ("usual", False), ("tuned", True):
        workers, threads = (0, CORES) if tiny else contestants.best_for_lightly(c, split, device, tuned, steps)
        torch.set_num_threads(threads)
        results[f"images a second, {form} lightly"] = speed(contestants.lightly(c, split, device, tuned, workers).steps)
        torch.set_num_threads(CORES)

    for size in None, max(2, c.batch_size // 8):
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds(contestants.ours(replace(c, micro_batch_size=size), split, device, best).steps, 2, device)
        peak = round(torch.cuda.max_memory_allocated() / 1e6) if device.type == "cuda" else None
        results[f"peak MB, micro-batch size {size}"] = peak

    per_second, out = eager[best]["twoview"]["median"], results.out / "run"
    results["minutes for 200 epochs of 50,000 images, at the eager speed"] = round(200 * 50_000 / per_second / 60, 1)
    length = 2 if tiny else round(_TRAINING_SECONDS * per_second / c.batch_size)
    words = [word for name, value in small.items() for word in (config.flag(name), value)]
    words += ["--recipe", "cifar", "--data", data, "--device", device, "--max-steps", length, "--out", out]
    results["training"] = {"steps": length, "seconds": run(command("train.py", *words)).seconds}
    results["the monitor's kNN"] = logged(out, "knn_top1")
    results["accuracy"] = {mode: top1(out / "checkpoint.pt", "--mode", mode) for mode in ("knn", "linear")}

    for precision in sorted(precisions, key=lambda name: name != best):
        results[f"images a second, {precision}, compiled"] = speeds(precision, compiled=True)


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--tiny", action="store_true")
    args = flags.parse_args()
    device = cli.pick_device("cpu" if args.tiny else "cuda")
    with torch.compiler.set_stance("force_eager" if args.tiny else "default"):  # compiling for a CPU takes minutes
        measure(args.data, args.tiny, device, Results(args.out, "gpu", device))
