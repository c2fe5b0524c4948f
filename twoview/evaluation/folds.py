"""Cross-validation: every label is tested once, by a classifier of the other folds."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from twoview.console import flag
from twoview.data.items import Items
from twoview.data.sampling import fold_numbers
from twoview.evaluation.features import Embedded
from twoview.evaluation.heads import Classifier
from twoview.evaluation.task import Task
from utils import UserError


def cross_validate(task: Task, fit: Callable[..., Classifier]) -> tuple[Classifier, Embedded, Tensor]:
    """Returns a classifier, the items and their scores. One that is to be saved has learnt from all of them."""
    everything = task.embed(task.backbone, task.data.train)
    folds = _folds_of(everything.items, task.options.folds, task.options.seed)
    scores = everything.vectors.new_zeros(len(folds), len(task.data.classes))
    for fold in range(task.options.folds):
        others, tested = everything[folds != fold], everything[folds == fold]
        classifier = fit(task, others.items, others)
        if classifier.backbone is not task.backbone:  # it was fine-tuned
            tested = task.embed(classifier.backbone, tested.items)
        scores[folds == fold] = classifier.head(tested.vectors)
    if task.options.save:
        return fit(task, everything.items, everything), everything, scores
    return replace(classifier, n_train=len(folds), chosen={}), everything, scores


def _folds_of(items: Items, n_folds: int, seed: int) -> np.ndarray:
    count = len(items) if items.clusters is None else len(np.unique(items.clusters))
    if count < n_folds:
        raise UserError(f"{flag('folds', n_folds)} is more than the {count:,} independent items or groups: use fewer")
    folds = fold_numbers(items.labels, items.clusters, n_folds, seed)
    if any(len(items.labels[folds != fold].unique()) < 2 for fold in range(n_folds)):
        raise UserError("one fold holds all but one class, as those have a single item or group each: label more")
    return folds
