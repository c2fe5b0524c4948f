"""`linear_eval.fit` for the package's backbones and data, and cross-validation for testing and calibrating."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import linear_eval
from linear_eval import DECAYS, Classifier, Embedded
from twoview import console
from twoview.data.groups import fold_numbers
from twoview.data.items import Items
from twoview.evaluation.task import Task
from utils import UserError

_ENOUGH_TO_CALIBRATE = 400  # held-out labels; with fewer, cross-validation lets every label take part
_FOLDS = 10  # of that
_MAX_WEIGHTS = 2**17  # of all its probes. Where they are large, fewer folds are solved, and the held-out fifth helps.


def fit(task: Task, train: Items, bank: Embedded | None = None) -> Classifier:
    """The classifier that --mode names, calibrated. `bank` has the items' frozen features, if they are at hand."""
    options = task.options
    if options.mode != "sgd":
        bank = bank or task.embed(task.backbone, train)
        if len((train := bank.table).labels.unique()) < 2:
            raise UserError("the readable training files are all of one class: add files of another")

    classifier = linear_eval.fit(task, train, bank)
    trial, held_out = classifier.trial, train.held_out(options.seed)
    if bank and options.mode == "linear" and held_out.sum() < _ENOUGH_TO_CALIBRATE:
        trial = out_of_fold(bank, classifier.chosen["weight_decay"], options.seed, trial)
    elif options.mode == "finetune" and options.save and not trial and held_out.any():  # it had one rate, so no trial
        epochs, lr = classifier.protocol["epochs"], classifier.chosen["lr"]
        trial = linear_eval.finetune_trial(task, train, held_out, epochs, lr)
    if trial:
        linear_eval.calibrate_(classifier.head, *trial)
    return classifier


def out_of_fold(bank: Embedded, decay: float, seed: int, trial: tuple[Tensor, Tensor] | None) -> tuple[Tensor, ...]:
    """Scores and labels. Each item is scored by the probe that lacks its fold, unless that never met its class."""
    x, labels, n_classes = linear_eval.Standardized(bank.vectors), bank.table.labels, len(bank.table.classes)
    folds = fold_numbers(labels, bank.table.clusters, _FOLDS, seed)
    count = max(1, min(_FOLDS, _MAX_WEIGHTS // (n_classes * bank.vectors.shape[1])))
    trains, is_scored = folds[:, None] != np.arange(count), folds < count
    *_, heads = linear_eval.solve(x, labels, n_classes, trains, DECAYS[: DECAYS.index(decay) + 1])
    known, folds = labels[torch.from_numpy(is_scored)], folds[is_scored]
    scores = x.scores(heads, is_scored).view(len(known), count, n_classes)[np.arange(len(known)), folds]
    is_met = (F.one_hot(labels, n_classes).T @ torch.from_numpy(trains).long())[known, folds] > 0
    pairs = [(scores[is_met], known[is_met]), *([trial] if trial and count < _FOLDS else [])]
    return tuple(map(torch.cat, zip(*pairs, strict=True)))


def cross_validate(task: Task) -> tuple[Classifier, Embedded, Tensor]:
    """Returns a classifier, the items and each one's scores by the other folds. One to be saved has learnt from all."""
    items, vectors = task.embed(task.backbone, task.data.train)

    def part(rows: np.ndarray) -> Embedded:
        return Embedded(items[rows], vectors[rows])

    folds = _folds_of(items, task)
    scores = vectors.new_zeros(len(folds), len(task.data.classes))
    for fold in np.unique(folds[folds >= 0]):
        others, tested = part(folds != fold), part(folds == fold)
        classifier = fit(task, others.table, others)
        if classifier.backbone is not task.backbone:  # it was fine-tuned
            tested = task.embed(classifier.backbone, tested.table)
        scores[folds == fold] = classifier.head(tested.vectors)
    classifier = fit(task, items, Embedded(items, vectors)) if task.options.save else classifier._replace(chosen={})
    return classifier._replace(n_train=len(folds), probe=None), part(folds >= 0), scores[torch.from_numpy(folds >= 0)]


def _folds_of(items: Items, task: Task) -> np.ndarray:
    n_folds, count = task.options.folds, len(np.setdiff1d(items.clusters, task.untestable))
    if unscored := np.isin(items.clusters, task.untestable).sum():
        why = f"{unscored:,} of the {len(items):,} labels would flatter a test, as typical picks or a teacher's images"
        if not count:
            raise UserError(f"{why}: label some others, at random")
        console.note(f"  {why}, so only the others are tested")
    elif count < n_folds:
        raise UserError(f"--folds {n_folds} is more than the {count:,} independent items or groups: use fewer")
    folds = fold_numbers(items.labels, items.clusters, n_folds, task.options.seed, task.untestable)
    if any(len(items.labels[folds != fold].unique()) < 2 for fold in range(n_folds)):
        raise UserError("one fold holds all but one class, as those have a single item or group each: label more")
    return folds
