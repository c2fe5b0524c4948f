"""What a classifier gets wrong: a table of the items, and pictures."""

from typing import Any

import numpy as np
from torch import Tensor

from linear_eval import Embedded
from twoview import console, tables
from twoview.data.items import Items
from twoview.evaluation import sheets
from twoview.evaluation.task import Task
from utils import write_atomically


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


def show_mistakes(task: Task, scores: Tensor, test: Embedded, backbone: Any) -> None:
    """Write the files that were asked for."""
    options, classes = task.options, task.data.classes
    if options.errors:
        write_atomically(options.errors, _errors_csv(scores, test.table, classes, are_votes=options.mode == "knn"))
        console.note(f"Wrong items are listed in {options.errors}")
    if path := options.confusion:
        counts = np.zeros((len(classes),) * 2, dtype=int)  # by the true class, and then the predicted one
        np.add.at(counts, (test.table.labels.numpy(), scores.argmax(dim=1).cpu().numpy()), 1)
        sheets.save_confusion(path, counts, classes)
        console.note(f"The confusion matrix: {path}")
    if path := options.neighbours:
        bank = task.embed(backbone, task.data.train)
        sheets.save_neighbours(path, bank, test, classes, task.config)
        console.note(f"Test images beside their nearest training images: {path}")
