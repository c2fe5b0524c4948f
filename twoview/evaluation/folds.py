"""Cross-validation: every label is tested once, by a classifier of the other folds."""

import numpy as np
import torch
from torch import Tensor

from linear_eval import Classifier, Embedded
from twoview import console
from twoview.console import flag
from twoview.data.groups import fold_numbers
from twoview.data.items import Items
from twoview.evaluation.fitting import fit
from twoview.evaluation.task import Task
from utils import UserError


def cross_validate(task: Task) -> tuple[Classifier, Embedded, Tensor]:
    """Returns a classifier, the tested items and their scores. One that is to be saved has learnt from all."""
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
    n_folds, count = task.options.folds, len(np.setdiff1d(items.clusters, task.answered))
    if unscored := np.isin(items.clusters, task.answered).sum():
        why = f"this student has learnt its teacher's features of {unscored:,} of the {len(items):,} labelled images"
        if not count:
            raise UserError(f"{why}, so they cannot test it: label some that it has not seen")
        console.note(f"  {why}, so it is tested on the others")
    elif count < n_folds:
        raise UserError(f"{flag('folds', n_folds)} is more than the {count:,} independent items or groups: use fewer")
    folds = fold_numbers(items.labels, items.clusters, n_folds, task.options.seed, task.answered)
    if any(len(items.labels[folds != fold].unique()) < 2 for fold in range(n_folds)):
        raise UserError("one fold holds all but one class, as those have a single item or group each: label more")
    return folds
