"""Did it help? The weights that a run began with against those that it ended with, on the same held-out items."""

import json
import math
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from config import Config
from twoview import cli, console, distributed, hardware
from twoview.console import flag
from twoview.data import inputs, survey
from twoview.data.items import Items
from twoview.data.loader import plain_batches
from twoview.data.splitting import Splits
from twoview.evaluation import features
from twoview.evaluation.knn import KnnCheck, knn_scores
from twoview.evaluation.logistic import logistic_regression
from twoview.evaluation.metrics import accuracy_interval, class_weights, effective_count, group_sums
from twoview.files import free_name, write_atomically
from twoview.weights.checkpoint import INITIAL, ORIGINAL, TEACHER, open_checkpoint
from twoview.weights.custom_backbone import is_custom
from twoview.weights.loading import load_backbone

VERDICT = "verdict.json"
_MAX_BANK, _MAX_QUERIES = 5000, 5000
_WORTH_KNOWING = 5  # points: a test whose intervals reach further than this is too small to tell
_MEASURES = "kNN", "linear probe"
_NAMES = {INITIAL: "the initial weights", ORIGINAL: "the original weights", TEACHER: "the teacher"}


@dataclass(frozen=True)
class Change:
    """Two balanced accuracies, and the 95% interval of their paired difference, in per cent."""

    before: float
    after: float
    low: float
    high: float

    @classmethod
    def of(cls, right_before: Tensor, right_after: Tensor, labels: Tensor, groups: np.ndarray | None) -> Self:
        """A group counts as one, and only those that one model gets right and the other wrong tell. A half is added
        to each of the four outcomes (Agresti and Min, 2005), which keeps the interval honest when there are few."""
        weights = class_weights(labels)
        before, after = (right.double().numpy() * weights for right in (right_before, right_after))
        count = effective_count(weights, groups)
        gains, n = count * group_sums(after - before, groups), count + 2
        std = math.sqrt(max(1, np.square(gains).sum() + 1 - gains.sum() ** 2 / n)) / n
        centre, margin = gains.sum() / n, (1.959964 + 2.5 / count) * std  # Student's t, to the first order
        return cls(
            *(100 * float(x) for x in (before.sum(), after.sum(), max(-1, centre - margin), min(1, centre + margin)))
        )


def decide(changes: list[Change]) -> str:
    """Worse if any measure clearly fell. Better if one clearly rose, and none fell at all."""
    if any(change.high < 0 for change in changes):
        return "worse"
    if any(change.low > 0 for change in changes) and all(change.after >= change.before for change in changes):
        return "better"
    return "no clear difference"


@dataclass(frozen=True)
class Candidate:
    """Weights that the user could go on with."""

    name: str
    backbone: nn.Module
    config: Config
    path: Path


@dataclass(frozen=True)
class _Answers:
    tested: Items
    right: dict[str, Tensor]  # for each measure, which of those it gets right

    def balanced(self, measure: str) -> float:
        return 100 * float(self.right[measure].double().numpy() @ class_weights(self.tested.labels))


def _answers(candidate: Candidate, sample: KnnCheck, workers: int) -> _Answers:
    bank, queries = replace(sample, config=candidate.config).features(candidate.backbone, workers)
    labels, n_classes = bank.items.labels, sample.n_classes
    if not all(x.vectors.norm(dim=1).isfinite().all() for x in (bank, queries)):
        return _Answers(queries.items, dict.fromkeys(_MEASURES, torch.zeros(len(queries.items), dtype=torch.bool)))

    def classify() -> dict[str, Tensor]:
        head, _ = logistic_regression(bank.vectors, labels, n_classes, clusters=bank.items.clusters)
        scores = knn_scores(queries.vectors, bank.vectors, labels, n_classes), head(queries.vectors)
        return {name: x.argmax(dim=1).cpu() == queries.items.labels for name, x in zip(_MEASURES, scores, strict=True)}

    return _Answers(queries.items, distributed.on_rank_zero(classify))


def adapts(config: Config) -> bool:
    """Whether the run begins with weights that are worth something."""
    return bool(config.init) or (is_custom(config.arch) and config.recipe == "adapt")


def gets_a_verdict(config: Config) -> bool:
    return adapts(config) or bool(config.teacher)


def can_be_given(folder: Path, config: Config, labelled: Splits) -> bool:
    has_labels = len(labelled.test) > 0 and len(labelled.train.labelled()) > 0
    return gets_a_verdict(config) and has_labels and distributed.on_rank_zero((folder / INITIAL).exists)


def give(folder: Path, labelled: Splits, eval_data: str | None, options: cli.Options, device: torch.device) -> None:
    """Compare the networks in a finished run's folder, print the verdict, and write verdict.json."""

    def candidate(file: str) -> Candidate | None:
        path = folder / file
        if not (checkpoint := distributed.on_rank_zero(lambda: open_checkpoint(path) if path.exists() else None)):
            return None
        c, backbone = checkpoint.config, load_backbone(replace(checkpoint, module=options.backbone))
        name = _NAMES.get(file, "the student" if c.teacher else "the new weights")
        name += f" at {c.eval_size} px" if inputs.are_images(c) else ""
        return Candidate(name, hardware.place(backbone, device), c, path)

    initial, original, end, teacher = map(candidate, (INITIAL, ORIGINAL, "checkpoint.pt", TEACHER))
    assert end
    weigh(list(filter(None, (initial, original))), end, labelled, eval_data, options.workers, teacher)


def give_up(folder: Path, config: Config, eval_data: str | None, step: int) -> None:
    """The verdict on a run that has diverged."""
    files = distributed.on_rank_zero(lambda: [name for name in (INITIAL, ORIGINAL) if (folder / name).exists()])
    if gets_a_verdict(config) and files:
        _announce("worse", _NAMES[files[-1]], folder / files[-1], eval_data, diverged_by_step=step)


def weigh(
    starts: list[Candidate],
    end: Candidate,
    labelled: Splits,
    data: str | None,
    workers: int,
    teacher: Candidate | None = None,
) -> None:
    """The one place that chooses among the networks. `starts` are the initial weights, at one size or two."""
    sample = KnnCheck.limited(labelled, end.config, _MAX_BANK, _MAX_QUERIES)
    assert sample
    console.print0(f"Balanced accuracy with {len(sample.bank):,} labels, on {len(sample.queries):,} held-out items:")
    answers, figures, speeds = {}, {}, {}
    for each in *starts, end, *([teacher] if teacher else []):
        answers[each.name] = _answers(each, sample, workers)
        figures[each.name] = {measure: answers[each.name].balanced(measure) for measure in _MEASURES}
        line = f"  {each.name}: " + ", ".join(f"{name} {x:.1f}%" for name, x in figures[each.name].items())
        if teacher:
            speeds[each.name] = _images_per_second(each, sample.queries)
            line += f"; {speeds[each.name]:,.0f} images a second ({each.config.arch})"
        console.print0(line)
    tested = answers[end.name].tested
    guess = 100 / len(tested.labels.unique())
    console.print0(f"  always guessing one class: {guess:.1f}%")

    def merit(candidate: Candidate) -> float:
        return sum(figures[candidate.name].values())

    def changes_between(first: Candidate, second: Candidate) -> dict[str, Change]:
        before, after = answers[first.name].right, answers[second.name].right
        return {name: Change.of(before[name], after[name], tested.labels, tested.clusters) for name in _MEASURES}

    start = max(starts, key=merit)
    changes = changes_between(start, end)
    console.print0(f"Against {start.name}:")
    for name, c in changes.items():
        console.print0(f"  {name}: {c.after - c.before:+.1f} (95% interval {c.low:+.1f} to {c.high:+.1f})")

    word, reach = decide(list(changes.values())), min(c.high - c.low for c in changes.values()) / 2
    best = end if word == "better" or (word != "worse" and merit(end) > merit(start)) else start
    facts: dict[str, Any] = {"n_test": len(tested), "guess": guess, "accuracies": figures}
    remark = ""
    if word == "no clear difference" and reach > _WORTH_KNOWING:
        n_labels = (len(labelled.train.labelled()) + len(labelled.test)) * (reach / _WORTH_KNOWING) ** 2
        facts["labels_needed"] = int(float(f"{n_labels:.2g}"))
        remark = ". The test is too small to tell: "
        remark += f"about {facts['labels_needed']:,} labelled items would show a difference of {_WORTH_KNOWING} points"
    if teacher:
        facts["images_per_second"] = speeds
        lead = changes_between(best, teacher)
        is_slower = speeds[teacher.name] < speeds[best.name]
        if decide(list(lead.values())) == "better" or (not is_slower and merit(teacher) >= merit(best)):
            remark += _lead_of_teacher(lead, best, speeds[best.name] / speeds[teacher.name])
            if size := _size_worth_trying(end, teacher, [merit(each) for each in starts], sample.bank):
                remark += f"\nThe student may lack pixels, so {flag('image_size', size)} is worth a try"
                facts["try_image_size"] = size
            best = teacher
        elif is_slower:
            times = speeds[best.name] / speeds[teacher.name]
            remark += f"\nThe teacher is not clearly better than {best.name}, and takes {times:,.1f} times as long"
    _announce(word, best.name, best.path, data, remark, **facts, **{name: asdict(c) for name, c in changes.items()})


@torch.no_grad()
def _images_per_second(candidate: Candidate, items: Items) -> float:
    """Of the network alone, in float32: the best of the batches in half a second, and of at least two."""
    backbone, device = candidate.backbone.eval(), next(candidate.backbone.parameters()).device
    size = features.frozen_batch_size(candidate.config, device)
    batch, rows = next(plain_batches(items[:size], candidate.config, device, workers=0))
    times: list[float] = []
    while len(times) < 2 or (sum(times) < 0.5 and len(times) < 10):
        start = time.perf_counter()
        backbone(*batch).cpu()
        times.append(time.perf_counter() - start)
    return distributed.on_rank_zero(lambda: len(rows) / min(times))


def _lead_of_teacher(lead: dict[str, Change], best: Candidate, slower: float) -> str:
    points = " and ".join(f"{c.after - c.before:+.1f} by {name}" for name, c in lead.items())
    text = f"\nThe teacher is ahead of {best.name}: {points}"
    return text + (f". If it is too slow, {best.path} is {slower:,.1f} times as fast" if slower > 1 else "")


def _size_worth_trying(
    student: Candidate, teacher: Candidate, merits_of_starts: list[float], items: Items
) -> int | None:
    """Twice the student's, if the original weights beat the initial ones; or with none, if the images are larger."""
    size = student.config.eval_size
    if student.config.custom_views or size >= teacher.config.eval_size:
        return None
    if len(merits_of_starts) > 1:
        gains = merits_of_starts[1] > merits_of_starts[0]
    else:
        gains = bool((survey.sizes_of(items).min(axis=1) > 1.5 * size).any())
    return min(2 * size, teacher.config.eval_size) if gains else None


def _announce(word: str, name: str, path: Path, data: str | None, remark: str = "", **facts: Any) -> None:
    """The verdict ends with the model to use, and the command for it."""
    console.print0(f"Verdict: {word}{remark}")
    console.print0(f"Use {name}" + (f", or try again with a lower {flag('lr')}:" if word == "worse" else ":"))
    labels = ["--data", data] if data else []
    if console.from_python.get():
        console.print0(f'Next: twoview.evaluate({str(path)!r}, labelled_data, save="classifier.pt")')
    else:
        console.print0("Next: " + cli.command("linear_eval.py", path, *labels, "--save", free_name("classifier.pt")))
    content = json.dumps({"verdict": word, "use": path.name, **facts}, indent=2) + "\n"
    distributed.on_rank_zero(lambda: write_atomically(path.with_name(VERDICT), content.encode()))


def warn_if_worse(source: Path) -> None:
    """Before a run's weights are used, recall a verdict against them."""
    with suppress(OSError, ValueError):
        facts = json.loads(source.with_name(VERDICT).read_bytes()) if source.name.startswith("checkpoint") else {}
        if facts.get("verdict") == "worse":
            better = source.with_name(facts.get("use", INITIAL))
            which = "its teacher" if better.name == TEACHER else "its initial weights"
            console.warn(f"this run ended worse than it began: use {which}, {better}")


def warn_of_harm(start: float, now: float, queries: Items, config: Config) -> None:
    """When a run's kNN accuracy is below the 95% interval of its start, and by at least two points."""
    if now < min(accuracy_interval(start, effective_count(np.ones(len(queries)), queries.clusters))[0], start - 2):
        fix = ("" if config.recipe == "adapt" else f"{flag('recipe', 'adapt')} or ") + f"a lower {flag('lr')}"
        console.warn(
            f"the kNN accuracy has fallen from {start:.1f}% to {now:.1f}%, so this run is harming the weights "
            f"that it began with. Stop it, and try {fix}"
        )
