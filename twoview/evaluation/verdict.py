"""Did it help? The weights that a run began with against those that it ended with, on the same held-out items."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from config import Config
from twoview import console, distributed
from twoview.data.dataset import Dataset
from twoview.evaluation import classifiers
from twoview.evaluation.knn import KnnCheck, knn_scores
from twoview.evaluation.metrics import accuracy_interval
from twoview.files import write_atomically
from twoview.weights.saved import INITIAL

_MAX_BANK, _MAX_QUERIES = 5000, 5000


@dataclass(frozen=True)
class Change:
    """Two accuracies, and the 95% interval of their paired difference, in per cent."""

    before: float
    after: float
    low: float
    high: float

    @classmethod
    def of(cls, right_before: Tensor, right_after: Tensor) -> Self:
        """Only the items that one gets right and the other wrong tell. Half an item is added to each of the four
        outcomes (Agresti and Min, 2005), which keeps the interval honest when there are few."""
        n = len(right_before) + 2
        gained = (right_after & ~right_before).sum().item() + 0.5
        lost = (right_before & ~right_after).sum().item() + 0.5
        centre, margin = (gained - lost) / n, 1.959964 * math.sqrt(gained + lost - (gained - lost) ** 2 / n) / n
        before, after = (100 * right.double().mean().item() for right in (right_before, right_after))
        return cls(before, after, 100 * max(-1, centre - margin), 100 * min(1, centre + margin))


def decide(changes: list[Change]) -> str:
    """Worse if any measure clearly fell. Better if one clearly rose, and none fell at all."""
    if any(change.high < 0 for change in changes):
        return "worse"
    if any(change.low > 0 for change in changes) and all(change.after >= change.before for change in changes):
        return "better"
    return "no clear difference"


def _right_answers(backbone: nn.Module, sample: KnnCheck, workers: int) -> dict[str, Tensor]:
    """For each measure, which of the queries it gets right."""
    (bank, bank_labels), (queries, labels) = sample.features(backbone, workers, "fp32")
    if not (bank.isfinite().all() and queries.isfinite().all() and bank.std(dim=0).isfinite().all()):
        return dict.fromkeys(("kNN", "linear probe"), torch.zeros(len(labels), dtype=torch.bool))

    def classify() -> dict[str, Tensor]:
        head, _ = classifiers.linear_probe(bank, bank_labels, sample.n_classes)
        scores = {
            "kNN": knn_scores(queries, bank, bank_labels, sample.n_classes),
            "linear probe": head(queries),
        }
        return {name: each.argmax(dim=1).cpu() == labels for name, each in scores.items()}

    return distributed.on_rank_zero(classify)


def give(start: nn.Module, end: nn.Module, labelled: Dataset, config: Config, workers: int, out: Path) -> None:
    """Print the verdict and write verdict.json, if there are labels to evaluate on."""
    if not (sample := KnnCheck.limited(labelled, config, _MAX_BANK, _MAX_QUERIES)):
        console.print0(
            "There are no labels to tell whether this helped: with some, compare to linear_eval.py --initial"
        )
        return
    before, after = (_right_answers(backbone, sample, workers) for backbone in (start, end))
    changes = {name: Change.of(before[name], after[name]) for name in before}
    n_test = len(before["kNN"])
    console.print0(f"The starting weights against the new ones: {len(sample.bank):,} labels, {n_test:,} held-out items")
    for name, c in changes.items():
        interval = f"95% interval {c.low:+.1f} to {c.high:+.1f}"
        console.print0(
            f"  {name}: {c.before:.1f}% before, {c.after:.1f}% after ({c.after - c.before:+.1f}, {interval})"
        )
    announce(decide(list(changes.values())), out, n_test=n_test, **{name: asdict(c) for name, c in changes.items()})


def announce(word: str, out: Path, **facts: Any) -> None:
    advice = (
        f". Keep the starting weights, {out / 'initial.pt'}, or try again with a lower --lr" if word == "worse" else ""
    )
    console.print0(f"Verdict: {word}{advice}")
    content = json.dumps({"verdict": word, **facts}, indent=2) + "\n"
    distributed.on_rank_zero(lambda: write_atomically(out / "verdict.json", content.encode()))


def warn_if_worse(source: Path) -> None:
    """Before a run's weights are used, recall a verdict against them."""
    with suppress(OSError, ValueError):
        is_run = source.name.startswith("checkpoint")
        if is_run and json.loads(source.with_name("verdict.json").read_bytes()).get("verdict") == "worse":
            console.warn(f"this run ended worse than it began: use its starting weights, {source.with_name(INITIAL)}")


def warn_of_harm(start: float, now: float, n_queries: int, config: Config) -> None:
    """When a run's kNN accuracy is below the 95% interval of its start, and by at least two points."""
    if now < min(accuracy_interval(start, n_queries)[0], start - 2):
        fix = "a lower --lr" if config.recipe == "adapt" else "--recipe adapt or a lower --lr"
        console.warn(
            f"the kNN accuracy has fallen from {start:.1f}% to {now:.1f}%, so this run is harming the weights "
            f"that it began with. Stop it, and try {fix}"
        )
