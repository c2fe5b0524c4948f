"""Evaluate a backbone by how well its features classify labelled data.

python linear_eval.py runs/simclr-1/checkpoint.pt               # logistic regression on fixed features: quick
python linear_eval.py runs/simclr-1/checkpoint.pt --mode sgd    # the papers' protocol, to compare with their figures
python linear_eval.py runs/simclr-1/checkpoint.pt --data LABELLED --mode finetune --save classifier.pt
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from config import SEED
from twoview import cli, console, flags
from twoview.evaluation import classifiers, records, sheets
from twoview.evaluation.features import Embedded, embed_checked
from twoview.evaluation.knn import knn_scores, usual_k
from twoview.evaluation.metrics import accuracy, accuracy_interval
from twoview.evaluation.task import Task, check_flags, describe_evaluation, load_task, neighbours_path
from twoview.weights.saved import save_classifier
from utils import UserError

_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class Classifier:
    backbone: Any
    head: Any  # features (N, width) -> scores (N, classes): a linear layer, or the kNN vote
    n_train: int
    protocol: dict[str, Any]  # the mode's own settings
    chosen: dict[str, float]  # those that a held-out fifth of the training labels chose; the test split has no say
    bank: Embedded | None = None  # this backbone's features of the training split, if fitting needed them


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    """Load, fit and score. Returns what `--json` prints, and writes the files that were asked for."""
    check_flags(args)
    task = load_task(args)  # the backbone, and the labelled training and test splits

    classifier = fit(task, args)
    if args.save:  # with the files that the model has seen, so that it is never tested on one of them
        save_classifier(args.save, classifier.backbone, classifier.head, task.classes, task.config, task.seen)

    test = embed_checked(classifier.backbone, task.test, task.config, args.workers)
    result = score(classifier.head(test.vectors), test.split.labels, task.classes)
    result |= {"n_train": classifier.n_train, "chosen": classifier.chosen}
    result |= describe_evaluation(args, task, classifier.protocol)

    if task.is_run:
        records.record(args.checkpoint, result)
    if path := neighbours_path(args, task):
        bank = classifier.bank or embed_checked(classifier.backbone, task.train, task.config, args.workers)
        sheets.save_neighbours(path, bank, test, task.config)
        console.note(f"Test images beside their nearest training images: {path}")
    return result


def fit(task: Task, args: argparse.Namespace) -> Classifier:
    backbone, n_classes, config = task.backbone, len(task.classes), replace(task.config, seed=args.seed)

    if args.mode == "sgd":  # the papers' probe: a linear layer on the frozen features of random crops and flips
        epochs, lrs = args.epochs or classifiers.SGD_EPOCHS, args.lr or classifiers.SGD_LRS
        head, lr = classifiers.sgd_probe(backbone, task.train, n_classes, config, args.workers, epochs, lrs)
        return Classifier(backbone, head, len(task.train), {"epochs": epochs, "rates": list(lrs)}, {"lr": lr})

    bank = embed_checked(backbone, task.train, config, args.workers)  # frozen features, without unreadable files
    train = bank.split
    if len(train.labels.unique()) < 2:
        raise UserError("the readable training files are all of one class: add files of another")

    if args.mode == "linear":  # logistic regression on those features
        head, weight_decay = classifiers.linear_probe(bank.vectors, train.labels, n_classes, args.seed)
        return Classifier(backbone, head, len(train), {}, {"weight_decay": weight_decay}, bank)

    if args.mode == "knn":  # the k nearest of them vote
        k, temperature = args.knn_k or usual_k(len(train)), args.knn_temperature or 0.1
        if k > len(train):
            raise UserError(f"--knn-k {k} is more than the {len(train):,} labelled items: use fewer")
        protocol: dict[str, Any] = {"k": k, "temperature": temperature}
        vote = partial(knn_scores, bank=bank.vectors, bank_labels=train.labels, n_classes=n_classes, **protocol)
        return Classifier(backbone, vote, len(train), protocol, {}, bank)

    lrs = args.lr or classifiers.FINETUNE_LRS  # fine-tuning trains a copy of the whole network
    tuned, head, lr = classifiers.finetune(backbone, train, n_classes, config, args.workers, args.epochs, lrs)
    return Classifier(tuned, head, len(train), {"epochs": args.epochs, "rates": list(lrs)}, {"lr": lr})


def score(scores: Tensor, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    """Accuracies in per cent, from the test items' scores (N, classes) and labels (N,)."""
    per_class = {}
    for label in labels.unique().tolist():
        members = labels == label
        per_class[classes[label]] = accuracy(scores[members], labels[members])
    top1 = accuracy(scores, labels)
    return {
        "top1": top1,
        "top1_interval": accuracy_interval(top1, len(labels)),
        "balanced": sum(per_class.values()) / len(per_class),
        "top5": accuracy(scores, labels, top=5),
        "per_class": per_class,
        "n_test": len(labels),
    }


def report(result: dict[str, Any]) -> None:
    ranked = sorted(result["per_class"].items(), key=lambda pair: pair[1])
    which = f", the {_CLASSES_SHOWN} worst" if len(ranked) > _CLASSES_SHOWN else ""
    console.print0(f"Accuracy by class{which}:")
    for name, percent in ranked[:_CLASSES_SHOWN]:
        console.print0(f"{percent:7.1f}%  {name}")
    chosen = "".join(f", {name} {value:g}" for name, value in result["chosen"].items())
    low, high = result["top1_interval"]
    protocol = result["mode"]
    if result["random_init"] or result["initial"]:
        protocol += ", untrained backbone" if result["random_init"] else ", starting weights"
    console.print0(
        f"{protocol}: "
        f"top-1 {result['top1']:.2f}% (95% interval {low:.1f} to {high:.1f}), "
        f"balanced {result['balanced']:.2f}%, top-5 {result['top5']:.2f}% "
        f"({result['n_train']:,} training and {result['n_test']:,} test items{chosen})"
    )


def parse_flags(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    fraction, positive = cli.number(float, 0, 1, above=True), cli.number(float, 0, above=True)

    add = flags.add_source(parser).add_argument
    add("--initial", action="store_true", help="take the weights that the run began with: the baseline after --init")
    add("--random-init", action="store_true", help="take the same network untrained, as a baseline")

    add = parser.add_argument_group("the labels").add_argument
    add("--data", help="a labelled folder, a LABELS.csv or a named data set (default: the checkpoint's)")
    add("--label-fraction", type=fraction, default=1.0, metavar="X", help="use this fraction of each class's labels")
    seed = cli.number(*astuple(SEED))
    add("--seed", type=seed, default=0, help="fixes which training labels are used, and which choose the settings")

    add = parser.add_argument_group("the classifier").add_argument
    add(
        "--mode",
        choices=("linear", "sgd", "knn", "finetune"),
        default="linear",
        help="how to classify (default: linear); sgd is the papers' linear probe, on augmented images",
    )
    add("--epochs", type=cli.number(int, 1), help="the length of sgd (default: 90) or finetune (10, or 200 steps)")
    add(
        "--lr",
        type=positive,
        nargs="+",
        help="the learning rates to try (default: ten from 0.001 to 30 for sgd, and 1e-4, 1e-3 and 1e-2 for finetune)",
    )
    add("--knn-k", type=cli.number(int, 1), metavar="K", help="neighbours that vote (default: 200, or 1/10 of labels)")
    add("--knn-temperature", type=positive, metavar="T", help="a vote weighs exp(cosine / T) (default: 0.1)")

    add = parser.add_argument_group("the results").add_argument
    add("--json", action="store_true", help="print the results as one JSON object")
    add("--save", type=Path, metavar="CLASSIFIER.pt", help="keep the classifier, for export.py and twoview.load")
    add(
        "--neighbours",
        type=Path,
        metavar="OUT.png",
        help="draw test images beside their nearest training images (default: into the run, if it has none yet)",
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.one_line_errors(out_of_memory="lower --label-fraction, or use --device cpu"):
        args = parse_flags(argv)
        result = evaluate(args)
        if args.json:
            print(json.dumps(result))
        else:
            report(result)
        if args.save:
            predict = ("--predictions", "predictions.csv", "--data", "FOLDER")
            console.note("Next: " + cli.command("export.py", args.save, *predict))
        elif not (args.json or args.random_init or args.mode == "knn"):
            console.note("To keep this classifier for export.py, add: --save classifier.pt")


if __name__ == "__main__":
    main()
