"""From a classifier's scores to the result that `--json` prints, with all that it should be read beside."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from twoview import console
from twoview.cli import Options
from twoview.data import inputs
from twoview.data.items import Items
from twoview.data.similar import clusters_of
from twoview.evaluation import mistakes
from twoview.evaluation.calibration import calibration_error
from twoview.evaluation.heads import Classifier
from twoview.evaluation.metrics import accuracy, accuracy_interval, effective_count, guessing
from twoview.evaluation.task import Task, load_task, measures_statistics
from twoview.weights.checkpoint import Checkpoint


def result_of(task: Task, classifier: Classifier, scores: Tensor, test: Items) -> dict[str, Any]:
    result = accuracies(scores, test.labels, test.classes, test.clusters)
    result |= {"n_train": classifier.n_train, "chosen": classifier.chosen}
    if task.options.mode != "knn":  # whose votes are no probabilities
        result["calibration_error"] = calibration_error(scores, test.labels)
    return result | _alternatives(task, classifier, scores, test) | _conditions(task, classifier.protocol)


def accuracies(scores: Tensor, labels: Tensor, classes: list[str], clusters: np.ndarray | None) -> dict[str, Any]:
    """In per cent, from the test items' scores (N, classes). In the interval, a cluster counts as one."""
    members = {classes[label]: labels == label for label in labels.unique().tolist()}
    per_class = {name: accuracy(scores[rows], labels[rows]) for name, rows in members.items()}
    top1 = accuracy(scores, labels)
    return {
        "top1": top1,
        "top1_interval": accuracy_interval(top1, effective_count(np.ones(len(labels)), clusters)),
        "balanced": sum(per_class.values()) / len(per_class),
        "top5": accuracy(scores, labels, top=5),
        "per_class": per_class,
        "n_per_class": {name: int(rows.sum()) for name, rows in members.items()},
        "n_test": len(labels),
        "confusions": mistakes.commonest(mistakes.confusion_counts(scores, labels), classes),
    }


def _alternatives(task: Task, classifier: Classifier, scores: Tensor, test: Items) -> dict[str, Any]:
    """The top-1 accuracies to read this one beside."""
    data, labels = task.data, test.labels
    found: dict[str, Any] = {"guess": guessing(data.train.labels, labels)}
    if classifier.probe and not task.options.folds:  # fine-tuning can do worse than leaving the backbone frozen
        frozen = task.embed(task.backbone, data.test)
        found["probe_top1"] = accuracy(classifier.probe(frozen.vectors), frozen.items.labels)
    if len(data.copies):  # what the test split would score with its copies of training images left in
        copies = task.embed(classifier.backbone, data.copies)
        top1 = accuracy(torch.cat([scores, classifier.head(copies.vectors)]), torch.cat([labels, copies.items.labels]))
        found["with_copies"] = {"top1": top1, "n_copies": len(copies.items), "list": str(data.copies_list or "")}
    is_new = torch.from_numpy(~np.isin(test.clusters, data.train.clusters))
    if not (task.options.folds or is_new.all()):  # repeat shots lie on both sides of the user's split, or a saved one
        of_new = accuracy(scores[is_new], labels[is_new]) if is_new.any() else None
        found["without_twins"] = {"top1": of_new, "n_test": int(is_new.sum())}
    return found


def ungrouped(
    task: Task, opened: Checkpoint | None, run: Callable[[Task], Any], result: dict[str, Any]
) -> dict[str, Any]:
    """The figures by a split that makes no guess at repeat shots, if they differ from the `result` by over its noise.

    `run` fits and scores a task. It is not repeated for a mode that trains for long, or for a few guessed shots.
    """
    train, (low, high), noise = task.data.train, result["top1_interval"], np.ptp(result["top1_interval"]) / 2
    guessed = 100 * (len(np.unique(clusters_of(train.records))) - len(np.unique(train.clusters))) / len(train)
    if task.options.mode not in ("linear", "knn") or task.data.is_the_users or guessed < noise / 2:
        return {}
    if task.history.has_trained_on(train).any():
        return {}
    with console.quiet():
        _, test, scores = run(load_task(Options(**vars(task.options) | {"group_similar": False, "save": None}), opened))
    plain = accuracies(scores, test.items.labels, test.items.classes, None)
    differs = not low <= plain["top1"] <= high or abs(plain["balanced"] - result["balanced"]) > noise
    return {"ungrouped": {name: plain[name] for name in ("top1", "balanced")}} if differs else {}


def _conditions(task: Task, protocol: dict[str, Any]) -> dict[str, Any]:
    """All that decides the figure: the weights, the mode's own settings, the labels, and how the items are read."""
    options, config = task.options, task.config
    read = "method", "sample_rate", "eval_size", "eval_resize", "eval_whole", "pixel_range", "ignore_alpha"
    trains_as_told = options.precision and options.mode in ("sgd", "finetune")  # otherwise in the fastest
    settings = protocol | {
        **({"folds": options.folds} if options.folds else {}),
        **({"precision": task.precision} if task.precision != "fp32" or trains_as_told else {}),
        **({} if config.group_similar else {"group_similar": False}),
        **({"batch_norm": "measured"} if measures_statistics(options, config) else {}),
        "data": task.data_name,
        "train_data": task.data.train.fingerprint(with_labels=True),
        "test_data": task.data.test.fingerprint(with_labels=True),
        "label_fraction": options.label_fraction,
        "seed": options.seed,
        "input": {name: getattr(config, name) for name in read},
    }
    return {
        "mode": options.mode,
        "random_init": task.untrained,
        "initial": options.initial,
        "features": options.features,
        "image_size": config.eval_size if inputs.are_images(config) else None,
        **task.origin,
        "settings": settings,
    }
