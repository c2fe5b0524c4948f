"""`linear_eval.fit` for the package's backbones and data, with a confidence that holds for few labels too."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

import linear_eval
from linear_eval import DECAYS, Classifier, Embedded
from networks import ViT
from twoview.data.groups import fold_numbers
from twoview.data.items import Items
from twoview.evaluation.task import Task
from twoview.weights.hubs import LibraryBackbone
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
    if options.mode == "finetune":
        lrs = options.lr or finetune_lrs(task.backbone)
        n_trainings = len(lrs) + 1 if len(lrs) > 1 or options.save else 1
        task = replace(task, options=Namespace(**vars(options) | {"lr": lrs}), n_trainings=n_trainings)

    classifier = linear_eval.fit(task, train, bank)
    trial, held_out = classifier.trial, train.held_out(options.seed)
    if bank and options.mode == "linear" and held_out.sum() < _ENOUGH_TO_CALIBRATE:
        trial = out_of_fold(bank, classifier.chosen["weight_decay"], options.seed, trial)
    elif options.mode == "finetune" and options.save and not trial and held_out.any():  # it had one rate, so no trial
        trial = linear_eval.finetune_trial(task, train, held_out, classifier.protocol["epochs"], lrs[0])
    if trial:
        linear_eval.calibrate_(classifier.head, *trial)
    return classifier


def finetune_lrs(backbone: torch.nn.Module) -> tuple[float, ...]:
    """Batch norm makes a network tolerant of large steps. One without it, such as a ViT, needs far smaller ones."""
    has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in backbone.modules())
    is_delicate = isinstance(backbone, LibraryBackbone | ViT) and not has_batch_norm
    return linear_eval.TRANSFORMER_LRS if is_delicate else linear_eval.FINETUNE_LRS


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
