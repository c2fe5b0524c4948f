"""The speedrun: what half an hour of two cores learns from CIFAR-10, what lightly does, and what each choice is worth.

python -m benchmarks.speedrun --data CIFAR10_FOLDER --parts record methods step   # on the test split
python -m benchmarks.speedrun --data CIFAR10_FOLDER --parts record step --recipe speedrun-long
python -m benchmarks.speedrun --data CIFAR10_FOLDER --parts shorter lightly
python -m benchmarks.speedrun --data CIFAR10_FOLDER --parts choices trials   # on held-out training images
python -m benchmarks.speedrun --plot FOLDER_OF_RESULTS ...
"""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import networks
from benchmarks import baselines, pictures
from benchmarks.baselines import Training
from benchmarks.common import (
    CPU,
    Finished,
    Results,
    clock,
    command,
    held_out,
    load,
    open_backbone,
    parser,
    run,
    seconds,
    summary,
    top1,
)
from config import Schedule
from linear_eval import accuracy, knn_scores, logistic_regression
from networks import ImageBackbone
from twoview import full_config
from twoview.data.items import Items
from twoview.data.splitting import Splits
from twoview.evaluation.features import embed_checked
from twoview.full_config import FullConfig

_SEEDS = (0, 1)
_SHORTER = {"speedrun": (1, 4), "fast": (1, 5, 15)}  # epochs
_TRIAL_LABELS = 10_000
_TURNS = 40


def _settings(recipe: str = "speedrun", **changes: Any) -> FullConfig:
    return full_config.resolve("simclr", recipe, **changes)


def _fasts_layers(_: ImageBackbone) -> ImageBackbone:
    fast = networks.build_backbone("fast")
    layers = dict(fast.named_children()) | {"pool": networks._Regions(fast.width, 64)}
    return ImageBackbone([4 * (64 + fast.width)], **layers)


def _learned_first_layer(backbone: ImageBackbone) -> ImageBackbone:
    backbone.layer1 = networks._stage(nn.Conv2d(3, backbone.widths[0], 2, bias=False))
    return backbone


def _one_mean(backbone: Any) -> ImageBackbone:
    backbone.width = backbone.pool.embed.in_features
    backbone.pool = nn.Sequential(backbone.pool.layer, networks._MeanPool())
    return backbone


# Each takes one choice away, by other settings or by a change to the network.
_CHOICES: dict[str, tuple[dict[str, Any], Callable[[ImageBackbone], ImageBackbone] | None]] = {
    "the recipe": ({}, None),
    "fast's convolutions and views": (dict(image_size=24, eval_size=32, views=3), _fasts_layers),
    "one mean, and a projection head": (dict(head_layers=1, embedding_norm=True), _one_mean),
    "the last layer alone, and no mirror image": (dict(arch="speedrun"), None),
    "a projection head": (dict(head_layers=2, embedding_norm=True), None),
    "a learned first layer": ({}, _learned_first_layer),
    "views of 32 px": (dict(image_size=32, eval_size=32), None),
    "two views": (dict(views=2), None),
    "AdamW": (dict(optimizer="adamw", lr=4e-3), None),
}


def _for_lightly() -> dict[str, FullConfig]:
    """From its own CIFAR-10 benchmark to all of our recipe that its two views allow."""
    resnet = partial(_settings, "quick", arch="resnet18", eval_size=32)
    return {
        "its own settings": baselines.usual(resnet(image_size=32, batch_size=128)),
        "a ResNet-18, with small views and our optimiser": resnet(image_size=16, batch_size=128, lr=5e-3),
        "fast's network and settings": _settings("fast", head_layers=2, batch_size=256),
        "speedrun's network, with its own settings": baselines.usual(_settings(head_layers=2, embedding_dim=128)),
        "speedrun's network and settings": _settings(),
    }


def _accuracies(backbone: nn.Module, c: FullConfig, data: Splits) -> dict[str, float]:
    """What linear_eval.py reports by default and with `--mode knn`, from one pass over the images."""
    n_classes = len(data.classes)
    bank, test = (embed_checked(backbone, items, c, workers=0) for items in (data.train.labelled(), data.test))
    probe, *_ = logistic_regression(bank.vectors, bank.table.labels, n_classes, bank.table.held_out(seed=0))
    votes = knn_scores(test.vectors, bank.vectors, bank.table.labels, n_classes)
    scores = {"linear": probe(test.vectors), "knn": votes}
    return {mode: round(accuracy(each, test.table.labels), 2) for mode, each in scores.items()}


@dataclass(frozen=True)
class Benchmark:
    source: str
    data: Splits
    recipe: str
    epochs: int
    minutes: float
    trial_minutes: float
    results: Results

    def _train(self, out: Path, recipe: str, *words: object, **environment: str) -> Finished:
        """The whole command, from its start to its checkpoint."""
        rules = ("--recipe", recipe, "--data", self.source, "--precision", "fp32", "--eval-every", 0)
        return run(command("train.py", *rules, *words, "--out", out), **environment)

    def _scored(self, training: Training, c: FullConfig, data: Splits) -> dict[str, float]:
        return {"steps": sum(1 for _ in training.steps)} | _accuracies(training.backbone, c, data)

    def _whole_run(self, out: Path, recipe: str, *words: object) -> dict[str, float]:
        with TemporaryDirectory() as empty:  # so that the time includes decoding the images
            done = self._train(out, recipe, *words, TWOVIEW_CACHE=empty)
        cost = {"minutes": done.minutes, "peak MB": done.peak_mb}
        return cost | {mode: top1(out, "--mode", mode) for mode in ("linear", "knn")}

    def record(self) -> None:
        for seed in _SEEDS:
            out, words = self.results.out / f"seed-{seed}", ("--seed", seed, "--epochs", self.epochs)
            self.results[f"speedrun, seed {seed}"] = self._whole_run(out, self.recipe, *words)
        self.results["untrained"] = {m: top1(out, "--mode", m, "--random-init") for m in ("linear", "knn")}

    def methods(self) -> None:
        for method in "moco", "byol":
            self.results[method] = self._whole_run(self.results.out / method, "speedrun", "--method", method)

    def step(self) -> None:
        """Its speed against the bare network's, in turns, and the operations of its products and convolutions."""
        c = _settings(self.recipe, epochs=self.epochs)
        ours, bare = baselines.ours(c, self.data.train, CPU, "fp32").steps, baselines.bare(c, CPU, "fp32")
        ratios = [seconds(bare, 3) / seconds(ours, 3) for _ in range(1 + _TURNS)][1:]  # the first turn warms up
        self.results["speed against the bare network"] = summary(ratios)
        with FlopCounterMode(display=False) as counter:
            next(ours)
        self.results["TFLOP"] = counter.get_total_flops() * Schedule.of(c, len(self.data.train)).total_steps / 1e12

    def shorter(self) -> None:
        for recipe, lengths in _SHORTER.items():
            with TemporaryDirectory() as scratch:  # fills the cache, so that no timed run decodes the images
                self._train(Path(scratch), recipe, "--max-steps", 1)
            for epochs in lengths:
                out = self.results.out / f"{recipe}-{epochs}"
                cost = {"minutes": self._train(out, recipe, "--epochs", epochs).minutes}
                self.results[f"{recipe}, {epochs} epochs"] = cost | _accuracies(*open_backbone(out), self.data)

    def lightly(self) -> None:
        """Its minutes are all training: starting and reading the images cost it nothing."""
        own, *_, best = _for_lightly().values()
        for name, c in {"its own settings": own, "our network and settings": best}.items():
            training = baselines.kornia(c, self.data.train, CPU, precision="fp32", clock=clock(60 * self.minutes))
            self.results[f"lightly at {name}"] = {"minutes": self.minutes} | self._scored(training, c, self.data)

    def _for_trials(self) -> tuple[Items, Splits]:
        """Images to train on, and those to score by: some of their labels, for speed, and the held-out fifth."""
        data = held_out(self.data)
        return data.train, replace(data, train=data.train[:_TRIAL_LABELS])

    def choices(self) -> None:
        images, scored = self._for_trials()
        for name, (changes, change) in _CHOICES.items():
            c = _settings(**changes)
            torch.manual_seed(c.seed)
            backbone = change(networks.build_backbone(c.arch)) if change else None
            training = baselines.ours(c, images, CPU, "fp32", clock=clock(60 * self.trial_minutes), backbone=backbone)
            self.results[f"held out, {name}"] = self._scored(training, c, scored)

    def trials(self) -> None:
        images, scored = self._for_trials()
        for name, c in _for_lightly().items():
            training = baselines.kornia(c, images, CPU, precision="fp32", clock=clock(60 * self.trial_minutes))
            self.results[f"held out, lightly, {name}"] = self._scored(training, c, scored)


def main(argv: Sequence[str]) -> None:
    flags = parser(__doc__)
    parts = "record", "methods", "step", "shorter", "lightly", "choices", "trials"
    flags.add_argument("--parts", nargs="+", choices=parts, default=())
    flags.add_argument("--recipe", default="speedrun", help="of record and step")
    flags.add_argument("--epochs", type=int, help="of record and step (default: the recipe's)")
    flags.add_argument("--minutes", type=float, default=30, help="of each of lightly's two runs")
    flags.add_argument("--trial-minutes", type=float, default=2, help="of each run of choices and trials")
    flags.add_argument("--plot", type=Path, nargs="+", default=[], metavar="DIR", help="earlier results to draw")
    args = flags.parse_args(argv)
    if not args.parts and not args.plot:
        flags.error("give --parts or --plot")
    results = Results(args.out, "speedrun")
    if args.parts:
        data, epochs = load(args.data), args.epochs or _settings(args.recipe).epochs
        benchmark = Benchmark(args.data, data, args.recipe, epochs, args.minutes, args.trial_minutes, results)
        for part in args.parts:
            getattr(benchmark, part)()
    if args.plot:
        saved = [json.loads((folder / "results.json").read_text()) for folder in args.plot]
        pictures.race({name: result for each in saved for name, result in each.items()}, results.out / "speedrun.png")


if __name__ == "__main__":
    main(sys.argv[1:])
