"""From a classifier's scores to the result that `--json` prints, with all that it should be read beside."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

import linear_eval
from linear_eval import Classifier, accuracy, accuracy_interval
from twoview import console
from twoview.cli import Options
from twoview.data import inputs
from twoview.data.groups import effective_count
from twoview.data.items import Items
from twoview.data.similar import clusters_of
from twoview.evaluation.task import Task, load_task, measures_statistics, pools
from twoview.weights.checkpoint import Checkpoint
from utils import print0


def result_of(task: Task, classifier: Classifier, scores: Tensor, test: Items) -> dict[str, Any]:
    """The flat program's result, and what the package knows besides. In the interval, a cluster counts as one."""
    result, c, options = linear_eval.result_of(task, task.data, classifier, scores, test), task.config, task.options
    result["top1_interval"] = accuracy_interval(result["top1"], effective_count(np.ones(len(test)), test.clusters))
    read = "eval_whole", "pixel_range", "ignore_alpha", *(["sample_rate"] if c.audio else [])
    read += tuple(name for name in ("mean", "std") if name in options)
    result["settings"]["input"] |= {name: getattr(c, name) for name in read}
    result["settings"] |= {
        "data": task.data_name,
        **({"folds": options.folds} if options.folds else {}),
        **({} if c.group_similar else {"group_similar": False}),
        **({"batch_norm": "measured"} if measures_statistics(options, c) else {}),
    }
    result |= {"random_init": task.untrained, "initial": options.initial, "features": options.features}
    result |= {"image_size": c.eval_size if inputs.are_images(c) else None}
    return result | task.origin | _alternatives(task, classifier, scores, test)


def _alternatives(task: Task, classifier: Classifier, scores: Tensor, test: Items) -> dict[str, Any]:
    """The top-1 accuracies to read this one beside."""
    data, labels = task.data, test.labels
    found: dict[str, Any] = {}
    if len(data.copies):  # what the test split would score with its copies of training images left in
        copies = task.embed(classifier.backbone, data.copies)
        top1 = accuracy(torch.cat([scores, classifier.head(copies.vectors)]), torch.cat([labels, copies.table.labels]))
        found["with_copies"] = {"top1": top1, "n_copies": len(copies.table), "list": str(data.copies_list or "")}
    is_new = torch.from_numpy(~np.isin(test.clusters, data.train.clusters))
    if not (pools(task.options) or is_new.all()):  # repeat shots lie on both sides of the user's split, or a saved one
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
    plain = linear_eval.accuracies(scores, test.table.labels, test.table.classes)
    differs = not low <= plain["top1"] <= high or abs(plain["balanced"] - result["balanced"]) > noise
    return {"ungrouped": {name: plain[name] for name in ("top1", "balanced")}} if differs else {}


def report(result: dict[str, Any]) -> None:
    """The result in words."""
    linear_eval.report(result)
    if folds := result["settings"].get("folds"):
        print0(f"by cross-validation: each item was tested once, in one of {folds} folds")
    if copies := result.get("with_copies"):
        print0(f"with {copies['n_copies']:,} copies of training images in the test: top-1 {copies['top1']:.2f}%")
    if alone := result.get("without_twins"):
        figure = f"on the other {alone['n_test']:,}: top-1 {alone['top1']:.2f}%" if alone["n_test"] else "none is new"
        count = result["n_test"] - alone["n_test"]
        print0(f"{count:,} test items look like repeat shots of training items; {figure}")
    if plain := result.get("ungrouped"):
        print0(f"with repeat shots not grouped: top-1 {plain['top1']:.2f}%, balanced {plain['balanced']:.2f}%")
        print0("Believe that figure if those are separate objects that look alike, and the first if not.")
