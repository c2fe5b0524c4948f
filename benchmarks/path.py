"""The README's path on some photos with 50 chosen labels, against what its classifiers then get on the other photos.

python -m benchmarks.path verdict typical --data WASTE

`verdict` runs the path's commands, for each of three draws of 600 photos. `typical` repeats its first two steps on the
teacher's features for many draws, and compares the printed accuracy with the true one, for chosen and random labels.
"""

import argparse
import csv
import json
import shutil
import statistics
from pathlib import Path
from typing import Any

import numpy as np

import export
import train
import twoview
from benchmarks.common import Results, open_backbone, parser
from twoview import console, tables
from twoview.data.readers import Reader
from twoview.data.sampling import fold_numbers
from twoview.evaluation import labelling
from twoview.evaluation.features import Embedded, embed_checked
from twoview.evaluation.logistic import logistic_regression
from twoview.evaluation.metrics import accuracy_interval


def _rows(table: Path) -> list[dict[str, str]]:
    with open(table, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _class_of(row: dict[str, str]) -> str:
    return Path(row["path"]).name.partition(" ")[0]


def verdict(args: argparse.Namespace, draw: int, out: Path) -> dict[str, Any]:
    files = sorted(Path(args.data).glob("*/*"))
    for place, i in enumerate(np.random.default_rng(draw).permutation(len(files))):
        (folder := out / ("photos" if place < args.photos else "new")).mkdir(parents=True, exist_ok=True)
        shutil.copy(files[i], folder / f"{files[i].parent.name} {files[i].name}")

    table, run = out / "labels.csv", out / "small"
    export.main([args.teacher, "--data", str(out / "photos"), "--to-label", str(args.labels), str(table)])
    rows = [[row["path"], _class_of(row) if i < args.labels else ""] for i, row in enumerate(_rows(table))]
    table.write_bytes(tables.as_csv([["path", "label"], *rows]))
    train.main(["--data", str(table), "--teacher", args.teacher, "--init", args.init, "--out", str(run)])

    facts = json.loads((run / "verdict.json").read_text())
    found = {name: facts.get(name) for name in ("use", "n_test", "lead_of_teacher", "labels_needed")}
    for name in "checkpoint", "teacher":
        result = twoview.evaluate(run / f"{name}.pt", folds=5, save=out / f"{name}.pt")
        export.main([str(out / f"{name}.pt"), "--data", str(out / "new"), "--predictions", str(out / f"{name}.csv")])
        true = 100 * statistics.mean(row["class"] == _class_of(row) for row in _rows(out / f"{name}.csv"))
        found[name] = {"printed": result["top1"], "interval": result["top1_interval"], "true": round(true, 1)}
    return found


def _printed_and_true(labelled: Embedded, new: Embedded) -> tuple[float, float]:
    def right(bank: Embedded, test: Embedded) -> int:
        head, _ = logistic_regression(bank.vectors, bank.items.labels, len(bank.items.classes))
        return int((head(test.vectors).argmax(dim=1) == test.items.labels).sum())

    folds = fold_numbers(labelled.items.labels, None, 5, 0)
    printed = sum(right(labelled[folds != fold], labelled[folds == fold]) for fold in range(5))
    return 100 * printed / len(folds), 100 * right(labelled, new) / len(new.items)


def typical(args: argparse.Namespace, results: Results) -> None:
    backbone, config = open_backbone(args.teacher)
    everything = embed_checked(backbone, Reader(config).read(args.data), config, 0)
    for how in "chosen", "random":
        figures = []
        for draw in range(args.typical_draws):
            order = np.random.default_rng(draw).permutation(len(everything.items))
            photos, new = everything[order[: args.photos]], everything[order[args.photos :]]
            rows = labelling.choose(photos.vectors, photos.vectors[:0], args.labels)
            figures.append(_printed_and_true(photos[rows if how == "chosen" else np.arange(args.labels)], new))
        intervals = [(*accuracy_interval(printed, args.labels), true) for printed, true in figures]
        printed, true = np.mean(figures, axis=0).round(1).tolist()
        held = sum(low <= true <= high for low, high, true in intervals)
        results[f"{how} labels"] = {"printed": printed, "true": true, "in the interval": f"{held} of {len(figures)}"}


if __name__ == "__main__":
    flags = parser(__doc__, data=None)
    flags.add_argument("parts", nargs="+", choices=("verdict", "typical"))
    flags.add_argument("--teacher", default="hf:facebook/dinov2-small")
    flags.add_argument("--init", default="timm:resnet18.a1_in1k")
    flags.add_argument("--photos", type=int, default=600)
    flags.add_argument("--labels", type=int, default=50)
    flags.add_argument("--draws", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--typical-draws", type=int, default=20)
    options = flags.parse_args()
    kept = Results(options.out, "path")
    for number in options.draws if "verdict" in options.parts else []:
        kept[f"draw {number}"] = verdict(options, number, kept.out / f"draw-{number}")
    if "typical" in options.parts:
        with console.quiet():
            typical(options, kept)
