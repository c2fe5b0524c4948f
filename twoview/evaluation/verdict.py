"""Did it help, and which network should be used? A run's networks are compared on the same labelled items."""

import json
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import utils
from loader import Data
from twoview import cli, console
from twoview.data import inputs
from twoview.data.history import History
from twoview.data.items import Items
from twoview.data.splitting import Splits
from twoview.evaluation import features
from twoview.evaluation.paired import FOLDS, Answers, Change, answers_of, decide
from twoview.files import free_name
from twoview.full_config import FullConfig
from twoview.weights.checkpoint import INITIAL, ORIGINAL, TEACHER, open_checkpoint
from twoview.weights.custom_backbone import is_custom
from twoview.weights.loading import load_backbone
from utils import write_atomically

VERDICT = "verdict.json"
_MAX_ITEMS, _FEW_LABELS = 5000, 2000
_WORTH_KNOWING = 5  # points: a smaller difference decides nothing
_NAMES = {INITIAL: "the initial weights", ORIGINAL: "the original weights", TEACHER: "the teacher"}


@dataclass(frozen=True)
class Candidate:
    """Weights that the user could go on with."""

    name: str
    backbone: nn.Module
    config: FullConfig
    path: Path
    seen: History = field(default_factory=History)


def adapts(config: FullConfig) -> bool:
    """Whether the run begins with weights that are worth something."""
    return bool(config.init) or (is_custom(config.arch) and config.recipe == "adapt")


def gets_a_verdict(config: FullConfig) -> bool:
    return adapts(config) or bool(config.teacher)


def can_be_given(folder: Path, config: FullConfig, labelled: Splits) -> bool:
    has_labels = len(labelled.test) > 0 and len(labelled.train.labelled()) > 0
    return gets_a_verdict(config) and has_labels and utils.on_rank_zero((folder / INITIAL).exists)


def give(folder: Path, labelled: Splits, eval_data: str | None, options: cli.Options, device: torch.device) -> None:
    """Compare the networks in a finished run's folder, print the verdict, and write verdict.json."""

    def candidate(file: str) -> Candidate | None:
        path = folder / file
        if not (checkpoint := utils.on_rank_zero(lambda: open_checkpoint(path) if path.exists() else None)):
            return None
        c, backbone = checkpoint.config, load_backbone(replace(checkpoint, module=options.backbone))
        name = _NAMES.get(file, "the student" if c.teacher else "the new weights")
        name += f" at {c.eval_size} px" if inputs.are_images(c) else ""
        return Candidate(name, utils.place(backbone, device), c, path, checkpoint.seen)

    initial, original, end, teacher = map(candidate, (INITIAL, ORIGINAL, "checkpoint.pt", TEACHER))
    assert end
    weigh(list(filter(None, (initial, original))), end, labelled, eval_data, options.workers, teacher)


def give_up(folder: Path, config: FullConfig, eval_data: str | None, step: int) -> None:
    """The verdict on a run that has diverged."""
    files = utils.on_rank_zero(lambda: [name for name in (INITIAL, ORIGINAL) if (folder / name).exists()])
    if gets_a_verdict(config) and files:
        advice = ["Training diverged: try again with a lower --lr"]
        _announce("worse", advice, _NAMES[files[-1]], folder / files[-1], eval_data, None, diverged_by_step=step)


def weigh(
    starts: list[Candidate], end: Candidate, labelled: Splits, data: str | None, workers: int, teacher: Any = None
) -> None:
    """The one place that chooses. `starts` are the initial weights, and then any at their native resolution."""
    answers, speeds = _test([*starts, end, *filter(None, [teacher])], end.seen, labelled, workers, bool(teacher))
    figures, tested = {name: each.balanced() for name, each in answers.items()}, answers[end.name]
    facts: dict[str, Any] = {"n_test": len(tested.labels), "guess": tested.guess, "accuracies": figures}

    def compare(first: Candidate, second: Candidate, title: str = "") -> dict[str, Change]:
        changes = answers[first.name].changes_to(answers[second.name])
        if title:
            utils.print0(f"{title}: " + "; ".join(f"{name} {change}" for name, change in changes.items()))
        return changes

    def ahead(first: Candidate, second: Candidate) -> Candidate:
        by_sum = max(first, second, key=lambda each: sum(figures[each.name].values()))
        return {"better": second, "worse": first}.get(decide(compare(first, second).values()), by_sum)

    training = compare(starts[0], end, "What training changed")
    word, best, advice = decide(training.values()), ahead(starts[0], end), []
    facts |= {name: asdict(change) for name, change in training.items()}
    if word == "worse":
        advice.append("Training did harm: try again with a lower --lr")
    elif word != "better" and min(change.reach for change in training.values()) > _WORTH_KNOWING:
        advice.append("The test is too small to tell: label more items")

    for original in starts[1:]:
        size = compare(original, starts[0], "What the image size changed")
        facts["image_size"] = {name: asdict(change) for name, change in size.items()}
        is_ahead = ahead(best, original) is original
        if is_ahead and (not teacher or decide(compare(best, original).values()) == "better"):  # a student is for speed
            best = original

    if teacher:
        lead = compare(best, teacher, f"The teacher's lead over {best.name}")["linear probe"]
        times = speeds[best.name] / speeds[teacher.name]
        behind = "is more" if lead.low > _WORTH_KNOWING else "may be more" if lead.high > _WORTH_KNOWING else "is less"
        advice.append(f"{best.path} is {times:,.1f} times as fast as the teacher")
        advice.append(f"It {behind} than {_WORTH_KNOWING} points behind")
        facts |= {"images_per_second": speeds, "lead_of_teacher": asdict(lead)}
        best = teacher if lead.high > _WORTH_KNOWING or (times <= 1 and lead.after >= lead.before) else best

    can_fold = not (labelled.is_the_users or len(end.seen.labelled)) and len(np.unique(tested.clusters)) >= FOLDS
    _announce(word, advice, best.name, best.path, data, FOLDS if can_fold else None, **facts)


def _test(
    networks: list[Candidate], seen: History, labelled: Splits, workers: int, timed: bool
) -> tuple[dict[str, Answers], dict[str, float]]:
    """Each network's answers and speed, by its name. With few labels, all that can test the run do, by folds."""
    rng, spared = np.random.default_rng(0), seen.untestable_clusters(labelled.train)
    sample = Data(labelled.train.labelled().some(_MAX_ITEMS, rng), labelled.test.some(_MAX_ITEMS, rng))
    are_few = len(labelled.train.labelled()) + len(labelled.test) <= _FEW_LABELS
    pools = are_few and not labelled.is_the_users and not np.isin(sample.train.clusters, spared).all()
    answers, speeds, lines = {}, {}, []
    for each in networks:
        answers[each.name] = tested = answers_of(each.backbone, sample, each.config, workers, spared if pools else None)
        lines.append(f"  {each.name}: " + ", ".join(f"{name} {x:.1f}%" for name, x in tested.balanced().items()))
        if timed:
            speeds[each.name] = _images_per_second(each, sample.test)
            lines[-1] += f"; {speeds[each.name]:,.0f} images a second ({each.config.arch})"
    how = f"by {FOLDS}-fold cross-validation" if pools else f"with {len(sample.train):,} other labels"
    utils.print0(f"Balanced accuracy on {len(tested.labels):,} items, {how}:")
    utils.print0("\n".join([*lines, f"  always guessing one class: {tested.guess:.1f}%"]))
    return answers, speeds


@torch.no_grad()
def _images_per_second(candidate: Candidate, items: Items) -> float:
    """Of the network alone, in float32: the best of the batches in half a second, and of at least two."""
    backbone, device = candidate.backbone.eval(), next(candidate.backbone.parameters()).device
    size = features.frozen_batch_size(candidate.config, device)
    batch, rows = next(items[:size].plain_batches(candidate.config, device, workers=0))
    times: list[float] = []
    while len(times) < 2 or (sum(times) < 0.5 and len(times) < 10):
        start = time.perf_counter()
        backbone(*batch).cpu()
        times.append(time.perf_counter() - start)
    return utils.on_rank_zero(lambda: len(rows) / min(times))


def _announce(
    word: str, advice: list[str], name: str, path: Path, data: str | None, folds: int | None, **facts: Any
) -> None:
    """The verdict ends with the model to use, and the command for it. With `folds`, that learns from every label."""
    utils.print0("\n".join([f"Verdict: {word}", *advice, f"Use {name}:"]))
    if console.from_python.get():
        keywords = f"folds={folds}, " * bool(folds) + 'save="classifier.pt"'
        utils.print0(f"Next: twoview.evaluate({str(path)!r}, labelled_data, {keywords})")
    else:
        words = ["--data", data] * bool(data) + ["--folds", str(folds)] * bool(folds)
        utils.print0("Next: " + utils.command("linear_eval.py", path, *words, "--save", free_name("classifier.pt")))
    content = json.dumps({"verdict": word, "use": path.name, **facts}, indent=2) + "\n"
    utils.on_rank_zero(lambda: write_atomically(path.with_name(VERDICT), content.encode()))


def warn_if_worse(source: Path) -> None:
    """Before a run's weights are used, recall a verdict against them."""
    with suppress(OSError, ValueError):
        facts = json.loads(source.with_name(VERDICT).read_bytes()) if source.name.startswith("checkpoint") else {}
        if facts.get("verdict") == "worse":
            better = source.with_name(facts.get("use", INITIAL))
            which = "its teacher" if better.name == TEACHER else "its initial weights"
            console.warn(f"this run ended worse than it began: use {which}, {better}")
