"""BYOL with and without its predictor, its stop-gradient and its slow target.

python -m benchmarks.byol_ablation --data CIFAR10_FOLDER
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import config
import losses
import train
from benchmarks.common import CPU, Results, parser
from config import Config, Schedule
from models import BYOL, build_method
from twoview import hardware, optim
from twoview.data import sources
from twoview.data.dataset import Dataset, Split
from twoview.data.loader import TrainingBatches
from twoview.evaluation.knn import KnnCheck
from twoview.runs.monitor import spread
from twoview.scaler import LossScaler

_VARIANTS = ("BYOL", "no predictor", "no slow target", "no stop-gradient")
_MEASURES = ("embedding std", "effective rank", "kNN accuracy (%)")


class _NoSlowTarget(BYOL):
    """The target is the trained network itself. With the stop-gradient, this is SimSiam."""

    stop_gradient = True

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z1, z2 = (self.encoder(x) for x in views)
        p1, p2 = self.predictor(z1), self.predictor(z2)
        if self.stop_gradient:
            z1, z2 = z1.detach(), z2.detach()
        return losses.byol(p1, z2) + losses.byol(p2, z1)


def _build(variant: str, c: Config) -> BYOL:
    full: Any = build_method(c)
    if variant in ("BYOL", "no predictor"):
        return BYOL(full.encoder, full.predictor if variant == "BYOL" else nn.Identity(), c.momentum)
    model = _NoSlowTarget(full.encoder, full.predictor, c.momentum)
    model.stop_gradient = variant == "no slow target"  # a slow target takes no gradient, so both must go
    return model


def _history(model: BYOL, c: Config, split: Split, knn: KnnCheck, total: int) -> list[tuple[float, ...]]:
    """(step, std, effective rank, kNN accuracy) at the start and after each eighth of the run."""
    hardware.place(model, CPU)
    precision, history = hardware.pick_precision("auto", CPU), []

    def batches() -> Iterator[tuple[int, list[Tensor]]]:
        for step, (views, _) in enumerate(TrainingBatches(split, c)(range(total + 1), CPU, 0)):
            if step % (total // 8) == 0:
                top1 = knn.accuracies(model.encoder.backbone, 0, precision)["knn_top1"]
                with torch.no_grad():
                    history.append((step, *spread(model.encoder(views[0])), top1))
            if step < total:
                yield step, views

    optimizer, scaler = optim.for_method(model, c), LossScaler(model, CPU, enabled=False)
    for _ in train.training_loop(
        model, optimizer, scaler, batches(), c, Schedule(total, total, total // 10), precision
    ):
        pass
    return list(history)


def _plot(histories: dict[str, list[tuple[float, ...]]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for column, (axes, measure) in enumerate(zip(figure.subplots(1, 3), _MEASURES, strict=True), start=1):
        for variant, history in histories.items():
            axes.plot([row[0] for row in history], [row[column] for row in history], marker=".", label=variant)
        axes.set(xlabel="step", title=measure)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(histories))
    figure.savefig(path, dpi=100)


def compare(c: Config, dataset: Dataset, total: int, results: Results) -> None:
    knn = KnnCheck.sample(dataset, c, budget=12_000)
    assert knn, "this benchmark needs labels"
    histories = {}
    for variant in _VARIANTS:
        results[variant] = histories[variant] = _history(_build(variant, c), c, dataset.train, knn, total)
    _plot(histories, results.out / "byol_ablation.png")


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    compare(config.resolve("byol", "quick"), sources.load(args.data), 240, Results(args.out, "byol-ablation"))
