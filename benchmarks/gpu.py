"""The tests, the speed and the accuracy on one GPU, in commands sized for ten minutes each. It needs no network.

python -m benchmarks.gpu --data CIFAR10_FOLDER                      # the tests, and the speed beside the peers
python -m benchmarks.gpu --data CIFAR10_FOLDER --parts published    # three whole runs: repeat it until they end
python -m benchmarks.gpu --data CIFAR10_FOLDER --parts training     # the accuracy that a few minutes reach
python -m benchmarks.gpu --tiny                                     # the same code on the CPU, measuring nothing

Each result is saved at once, so a time limit costs the least.
"""

import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import utils
from benchmarks import baselines
from benchmarks.baselines import Training
from benchmarks.common import (
    CORES,
    ROOT,
    Finished,
    Results,
    clock,
    command,
    load,
    logged,
    parser,
    run,
    seconds,
    summary,
)
from recipes import RECIPES
from run import Monitor, is_finite
from twoview import commands, full_config
from twoview.console import flag
from twoview.data.history import History
from twoview.data.items import Items
from twoview.full_config import FullConfig
from twoview.weights.checkpoint import save_backbone

_SPEED = ("tests", "peers", "compiled", "methods", "memory")
# Beside `cifar`'s methods: of each other recipe, the method whose log costs the most, as its embedding is the widest.
_OTHER_RECIPES = [("quick", "barlow"), ("fast", "simclr"), ("speedrun", "simclr"), ("adapt", "simclr")]
_OTHER_RECIPES += [("adapt", "distill"), ("stl10", "simclr"), ("photos", "barlow"), ("imagenet", "barlow")]
_OTHER_RECIPES += [("librispeech", "cpc")]
# For the most accuracy in a few minutes: the speedrun, with four times the channels, larger views and twice the batch.
_SPRINT: dict[str, Any] = dict(recipe="speedrun", arch="speedrun-wide", image_size=24, eval_size=32, batch_size=512)
_SPRINT |= dict(lr=1e-2, warmup_epochs=2)
# For 200 epochs of `cifar`: the flags that match the source, the features that its kNN takes, and its accuracy.
_PUBLISHED: dict[str, tuple[tuple[object, ...], str, float | None]] = {
    "moco": (("--no-symmetric", "--loss-weight", 1), "projection", 82.6),  # its authors' demo
    "byol": ((), "backbone", 86.8),  # lightly's benchmark
    "simclr": ((), "backbone", None),  # its authors' figure is for 1,000 epochs
}


@dataclass(frozen=True)
class Benchmark:
    data: str
    split: Items
    epochs: int
    tiny: bool
    device: torch.device
    results: Results
    runs: Path  # the folder of the published runs, which outlasts one command's results

    @property
    def _precision(self) -> str:
        return utils.pick_precision("auto", self.device)

    @property
    def _workers(self) -> int:
        """lightly's: one for each core but the loop's."""
        return 0 if self.tiny else max(1, CORES - 1)

    def _smaller(self, method: str = "simclr") -> dict[str, Any]:
        if not self.tiny:
            return {}
        if method == "cpc":
            return {"arch": "quick-audio", "window": 2400}
        arch = "vit-quick" if method == "ibot" else "quick"
        return {"arch": arch, "batch_size": 16, "image_size": 8, "hidden_dim": 64}

    def _settings(self, method: str = "simclr", recipe: str = "cifar") -> FullConfig:
        share = {"batch_size": 128} if recipe == "imagenet" else {}  # of one GPU in 16
        c = full_config.resolve(method, recipe, **share | self._smaller(method))
        narrower = {name: 64 for name in ("embedding_dim", "prototypes") if self.tiny and hasattr(c, name)}
        return replace(c, **narrower)  # type: ignore[arg-type]

    def _ours(self, c: FullConfig, precision: str | None = None, compiled: bool = False) -> Training:
        return baselines.ours(c, self.split, self.device, precision or self._precision, compiled=compiled)

    def _speed(self, work: Iterator[Any], c: FullConfig, steps: int = 30, queued: int = 0) -> dict[str, float]:
        """Three rounds, after cuDNN's search and any compiling, and after the batches that workers `queued`."""
        steps = 1 if self.tiny else steps
        seconds(work, 3 + queued, self.device)
        return summary([steps * c.batch_size / seconds(work, steps, self.device) for _ in range(3)])

    def tests(self) -> None:
        in_parallel = ["-n", str(min(CORES, 8))] if find_spec("xdist") and not self.tiny else []
        words = [sys.executable, "-m", "pytest", "-q", *in_parallel, "tests/package/test_gpu.py"]
        done = subprocess.run(words, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "2"})
        self.results["GPU tests"] = "failed" if done.returncode else "skipped" if self.tiny else "passed"

    def peers(self) -> None:
        """SimCLR's images a second."""
        c, workers = self._settings(), self._workers
        for precision in dict.fromkeys([self._precision, "fp16", "fp32"]):
            self.results[f"twoview, {precision}"] = self._speed(self._ours(c, precision).steps, c)
        self.results["bare network"] = self._speed(baselines.bare(c, self.device, self._precision), c)
        self.results["lightly with kornia"] = self._speed(baselines.kornia(c, self.split, self.device).steps, c)
        for form, tuned in ("tuned", True), ("usual", False):
            work = baselines.lightly(c, self.split, self.device, tuned, workers).steps
            self.results[f"{form} lightly"] = self._speed(work, c, steps=2 * workers, queued=4 * workers)
            del work  # ends its workers

    def compiled(self) -> None:
        c = self._settings()
        work = self._ours(c, compiled=True).steps
        self.results["seconds of compiling"] = round(seconds(work, 1, self.device))
        self.results["twoview, compiled"] = self._speed(work, c)
        self.results["bare network, compiled"] = self._speed(baselines.bare(c, self.device, self._precision, True), c)
        work = baselines.kornia(c, self.split, self.device, compiled=True).steps
        self.results["lightly with kornia, compiled"] = self._speed(work, c)

    def methods(self) -> None:
        """Images or clips a second at each recipe's own batch size, and the share of a run that its logs take."""
        full_config.relatives_settings()  # so that RECIPES has theirs
        on_cifar = [row for row in RECIPES if row[0] == "cifar" and row[1] != "supervised"]
        for recipe, method in [*on_cifar, *_OTHER_RECIPES]:
            c = self._settings(method, recipe)
            training = self._on_noise(c) if c.audio else self._ours(c)
            speed = self._speed(training.steps, c, steps=10)
            share = 100 * self._seconds_of_logs_a_step(training, c) * speed["median"] / c.batch_size
            self.results[f"{method}, {recipe}, batch {c.batch_size}"] = speed | {"logs, %": round(share, 2)}

    def _on_noise(self, c: FullConfig) -> Training:
        clips = [torch.randn(c.batch_size, c.window) / 20, torch.full((c.batch_size,), c.window)]
        return baselines.on_one_batch(c, [x.to(self.device) for x in clips], self.device, self._precision)

    def _seconds_of_logs_a_step(self, training: Training, c: FullConfig) -> float:
        """All that a run does for one log, with the GPU idle: the terms, the collapse check, and writing them."""
        model = training.method
        with closing(Monitor(self.results.out / "logs", model, c.batch_size, 0, baselines.ENDLESS)) as monitor:
            (loss, _), interval = next(training.steps), monitor.usual_interval

            def logs() -> Iterator[bool]:
                while True:
                    for _ in range(interval):
                        monitor.count(loss)
                    monitor.write({"step": interval} | monitor.training_metrics(interval))
                    yield is_finite(model)

            return statistics.median(seconds(logs(), 1, self.device) for _ in range(5)) / interval

    def memory(self) -> None:
        """The peak of a step's tensors, and the speed, with and without micro-batches."""
        for method in "simclr", "moco", "byol":
            for size in None, 4 if self.tiny else 64:
                work = self._ours(c := replace(self._settings(method), micro_batch_size=size)).steps
                speed = self._speed(work, c, steps=3)  # first, so that cuDNN's search is not in the peak
                self.results[f"{method}, micro-batch size {size}"] = speed | {"peak MB": self._peak_mb(work)}

    def _peak_mb(self, work: Iterator[Any]) -> float:
        if self.tiny:
            return 0
        gc.collect()  # earlier models
        torch.cuda.reset_peak_memory_stats()
        seconds(work, 1, self.device)
        return round(torch.cuda.max_memory_allocated() / 1e6)

    def published(self) -> None:
        """A stopped run goes on, and a finished one is only scored. Each run's folder has its whole log."""
        for method, (words, features, theirs) in _PUBLISHED.items():
            out = self.runs / method
            self._command({"recipe": "cifar", "method": method, "epochs": 200}, out, *words, "--resume")
            scores = {"knn": self._top1(out, "knn", features), "published knn": theirs}
            self.results[f"{method}, 200 epochs"] = scores | {"linear": self._top1(out, "linear")}
            self.results[f"{method}, 200 epochs, the monitor's kNN"] = logged(out, "knn_top1")

    def training(self) -> None:
        """SimCLR, then a small student of its network, then tuned lightly for as long as the first took."""
        allowed = self._train("twoview", _SPRINT | {"epochs": self.epochs}, *([] if self.tiny else ["--compile"]))
        self._train("student", {"recipe": "quick", "teacher": self.results.out / "twoview", "epochs": 2})

        c = full_config.resolve(**_SPRINT | self._smaller(), epochs=self.epochs)
        lightly = baselines.lightly(c, self.split, self.device, True, self._workers, clock=clock(allowed))
        steps = sum(1 for _ in lightly.steps)
        save_backbone(path := self.results.out / "lightly.pt", lightly.backbone, c, History())
        self.results["tuned lightly, for as long"] = {
            "epochs": round(steps * c.batch_size / len(self.split), 1)
        } | self._accuracies(path)

    def _train(self, name: str, settings: dict[str, Any], *words: object) -> float:
        """A whole command as a user gives it, with its reading, compiling, monitor and saves. Returns its seconds."""
        done = self._command(settings, out := self.results.out / name, *words)
        self.results[f"{name}, the monitor's kNN"] = logged(out, "knn_top1")
        speed = {"seconds": done.seconds, "images a second": summary(logged(out, "images_per_second"))}
        self.results[name] = speed | self._accuracies(out)
        return 0.5 if self.tiny else done.seconds

    def _command(self, settings: dict[str, Any], out: Path, *words: object) -> Finished:
        words += tuple(word for key, value in (settings | self._smaller()).items() for word in (flag(key), value))
        words += ("--max-steps", 2) if self.tiny else ()
        return run(command("train.py", "--data", self.data, "--device", self.device, *words, "--out", out))

    def _accuracies(self, saved: Path) -> dict[str, float]:
        return {mode: self._top1(saved, mode) for mode in ("knn", "linear")}

    def _top1(self, saved: Path, mode: str, features: str = "backbone") -> float:
        """On every test image, as the sources count, with any copies of training images."""
        words = [str(saved), "--data", self.data, "--device", str(self.device), "--mode", mode, "--features", features]
        result = commands.run_evaluation(commands.evaluation_parser().parse_args(words), None, len)
        return round(result.get("with_copies", result)["top1"], 2)


def main(argv: Sequence[str]) -> None:
    flags = parser(__doc__)
    flags.add_argument("--parts", nargs="+", choices=(*_SPEED, "published", "training"), default=_SPEED)
    flags.add_argument("--epochs", type=int, default=80, help="of the training part")
    flags.add_argument("--runs", type=Path, default="runs/published", help="the folder of the published part's runs")
    flags.add_argument("--tiny", action="store_true")
    args = flags.parse_args(argv)
    device = utils.pick_device("cpu" if args.tiny else "cuda")
    results, runs = Results(args.out, "gpu", device), args.runs / "tiny" if args.tiny else args.runs
    benchmark = Benchmark(args.data, load(args.data).train, args.epochs, args.tiny, device, results, runs)
    with torch.compiler.set_stance("force_eager" if args.tiny else "default"):  # compiling for a CPU takes minutes
        for part in args.parts:
            start = time.perf_counter()
            getattr(benchmark, part)()
            benchmark.results[f"seconds of the part {part}"] = round(time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1:])
