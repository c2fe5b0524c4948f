"""What a classifier gets wrong: its commonest confusions, a table of the items, and pictures."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from twoview import console, tables
from twoview.data import inputs
from twoview.data.items import Items
from twoview.evaluation import sheets
from twoview.evaluation.features import Embedded
from twoview.evaluation.task import Task
from twoview.files import write_atomically


def confusion_counts(scores: Tensor, labels: Tensor) -> np.ndarray:
    """(true class, predicted class)."""
    counts = np.zeros((scores.shape[1],) * 2, dtype=int)
    np.add.at(counts, (labels.numpy(), scores.argmax(dim=1).cpu().numpy()), 1)
    return counts


def commonest(counts: np.ndarray, classes: list[str], most: int = 10) -> list[dict[str, Any]]:
    wrong = [(true, predicted) for true, predicted in np.argwhere(counts).tolist() if true != predicted]
    wrong.sort(key=lambda pair: -counts[pair])
    return [{"true": classes[a], "predicted": classes[b], "count": int(counts[a, b])} for a, b in wrong[:most]]


def _errors_csv(scores: Tensor, test: Items, classes: list[str], are_votes: bool) -> bytes:
    """The surest come first, as those are the likeliest to be wrongly labelled."""
    fractions = scores / scores.sum(dim=1, keepdim=True) if are_votes else scores.softmax(dim=1)
    confidence, predicted = fractions.cpu().max(dim=1)
    rows = [["path", "true", "predicted", "confidence"]]
    for row in confidence.argsort(descending=True, stable=True).tolist():
        if predicted[row] != test.labels[row]:
            names = test.name(row), classes[test.labels[row]], classes[predicted[row]]
            rows.append([*map(tables.as_text, names), f"{confidence[row]:.4f}"])
    return tables.as_csv(rows)


def show_mistakes(task: Task, scores: Tensor, test: Embedded, backbone: Any, bank: Embedded | None) -> None:
    """Write the files that were asked for. `bank` has this backbone's training features, if they are at hand."""
    options, classes = task.options, task.data.classes
    if options.errors:
        write_atomically(options.errors, _errors_csv(scores, test.items, classes, are_votes=options.mode == "knn"))
        console.note(f"Wrong items are listed in {options.errors}")
    if path := options.confusion or _in_run("confusion.png", task):
        sheets.save_confusion(path, confusion_counts(scores, test.items.labels), classes)
        console.note(f"The confusion matrix: {path}")
    is_cheap = inputs.are_images(task.config) and not (options.mode == "sgd" or options.folds)
    if path := options.neighbours or (is_cheap and _in_run("neighbours.png", task)):
        bank = bank or task.embed(backbone, task.data.train)
        sheets.save_neighbours(path, bank, test, classes, task.config)
        console.note(f"Test images beside their nearest training images: {path}")


def _in_run(name: str, task: Task) -> Path | None:
    """A run's first evaluation draws its pictures unasked."""
    options = task.options
    path = options.checkpoint.with_name(name)
    is_usual = task.is_run and not (options.initial or options.random_init) and options.features == "backbone"
    return path if is_usual and not path.exists() and os.access(path.parent, os.W_OK) else None
