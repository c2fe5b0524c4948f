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

import numpy as np
import torch
from torch import Tensor

from config import SEED
from twoview import cli, console, flags
from twoview.data.dataset import Split
from twoview.evaluation import classifiers, mistakes, records, summary
from twoview.evaluation.calibration import calibration_error
from twoview.evaluation.features import Embedded
from twoview.evaluation.knn import knn_scores, usual_k
from twoview.evaluation.metrics import accuracy, accuracy_interval, effective_units, guessing
from twoview.evaluation.mistakes import show_mistakes
from twoview.evaluation.task import Task, check_flags, describe_evaluation, load_task, split_into_folds
from twoview.files import free_name
from twoview.weights.saved import save_classifier
from utils import UserError


@dataclass(frozen=True)
class Classifier:
    backbone: Any
    head: Any  # features (N, width) -> scores (N, classes): a linear layer, or the kNN vote
    n_train: int
    protocol: dict[str, Any]  # the mode's own settings
    chosen: dict[str, float]  # those that a held-out fifth of the training labels chose; the test split has no say
    bank: Embedded | None = None  # this backbone's features of the training split, if fitting needed them
    probe: Any = None  # beside a fine-tuned network: the linear probe on the backbone as it was


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    """Load, fit and score. Returns what `--json` prints, and writes the files that were asked for."""
    check_flags(args)
    task = load_task(args)  # the backbone, and the labelled training and test splits

    if args.folds:
        classifier, test, scores = cross_validate(task, args)
    else:
        classifier = fit(task, args)
        test = task.embed(classifier.backbone, task.test)
        scores = classifier.head(test.vectors)
    result = score(scores, test.split, task.classes) | {"n_train": classifier.n_train, "chosen": classifier.chosen}
    if args.mode != "knn":  # whose votes are no probabilities
        result["calibration_error"] = calibration_error(scores, test.split.labels)
    result |= alternatives(task, args, classifier, scores, test.split.labels)
    result |= describe_evaluation(args, task, classifier.protocol)

    if not console.is_first_process():
        return result
    if args.save:  # with the files that the model has seen, so that it is never tested on one of them
        save_classifier(args.save, classifier.backbone, classifier.head, task.classes, task.config, task.seen)
    if task.is_run:
        records.record(args.checkpoint, result)
    show_mistakes(args, task, scores, test, classifier.backbone, classifier.bank)
    return result


def cross_validate(task: Task, args: argparse.Namespace) -> tuple[Classifier, Embedded, Tensor]:
    """Each fold is scored by a classifier of the others. Returns a classifier of all, the items, and their scores."""
    everything = task.embed(task.backbone, task.train)
    folds = split_into_folds(everything.split, args.folds, args.seed)
    scores = everything.vectors.new_zeros(len(folds), len(task.classes))
    for fold in range(args.folds):
        others, tested = everything[folds != fold], everything[folds == fold]
        classifier = fit(replace(task, train=others.split), args, others)
        if classifier.backbone is not task.backbone:  # it was fine-tuned
            tested = task.embed(classifier.backbone, tested.split)
        scores[folds == fold] = classifier.head(tested.vectors)
    if args.save:
        return fit(replace(task, train=everything.split), args, everything), everything, scores
    return replace(classifier, n_train=len(folds), chosen={}), everything, scores


def fit(task: Task, args: argparse.Namespace, bank: Embedded | None = None) -> Classifier:
    """`bank` has the training split's frozen features, if they are at hand."""
    backbone, n_classes, config = task.backbone, len(task.classes), replace(task.config, seed=args.seed)

    if args.mode == "sgd":  # the papers' probe: a linear layer on the frozen features of random crops and flips
        epochs, lrs = args.epochs or classifiers.SGD_EPOCHS, args.lr or classifiers.SGD_LRS
        head, lr = classifiers.sgd_probe(
            backbone, task.train, n_classes, config, args.workers, epochs, lrs, args.precision
        )
        return Classifier(backbone, head, len(task.train), {"epochs": epochs, "rates": list(lrs)}, {"lr": lr})

    bank = bank or task.embed(backbone, task.train)  # without any unreadable files
    train = bank.split
    if len(train.labels.unique()) < 2:
        raise UserError("the readable training files are all of one class: add files of another")

    if args.mode == "knn":  # the k nearest of them vote
        k, temperature = args.knn_k or usual_k(train.labels), args.knn_temperature or 0.1
        if k > len(train):
            raise UserError(f"--knn-k {k} is more than the {len(train):,} labelled items: use fewer")
        protocol: dict[str, Any] = {"k": k, "temperature": temperature}
        vote = partial(knn_scores, bank=bank.vectors, bank_labels=train.labels, n_classes=n_classes, **protocol)
        return Classifier(backbone, vote, len(train), protocol, {}, bank)

    probe, weight_decay = classifiers.linear_probe(
        bank.vectors, train.labels, n_classes, args.seed, train.groups, calibrated=args.mode == "linear"
    )
    if args.mode == "linear":  # logistic regression on those features
        return Classifier(backbone, probe, len(train), {}, {"weight_decay": weight_decay}, bank)

    lrs = args.lr or classifiers.finetune_lrs(backbone)  # fine-tuning trains a copy of the whole network
    tuned, head, lr = classifiers.finetune(
        backbone, train, n_classes, config, args.workers, args.epochs, lrs, args.precision, calibrated=bool(args.save)
    )
    return Classifier(tuned, head, len(train), {"epochs": args.epochs, "rates": list(lrs)}, {"lr": lr}, probe=probe)


def score(scores: Tensor, test: Split, classes: list[str]) -> dict[str, Any]:
    """Accuracies in per cent, from the test items' scores (N, classes). In the interval, a group counts as one."""
    members = {classes[label]: test.labels == label for label in test.labels.unique().tolist()}
    per_class = {name: accuracy(scores[rows], test.labels[rows]) for name, rows in members.items()}
    top1 = accuracy(scores, test.labels)
    return {
        "top1": top1,
        "top1_interval": accuracy_interval(top1, effective_units(np.ones(len(test)), test.groups)),
        "balanced": sum(per_class.values()) / len(per_class),
        "top5": accuracy(scores, test.labels, top=5),
        "per_class": per_class,
        "n_per_class": {name: int(rows.sum()) for name, rows in members.items()},
        "n_test": len(test),
        "confusions": mistakes.commonest(mistakes.confusion_counts(scores, test.labels), classes),
    }


def alternatives(
    task: Task, args: argparse.Namespace, classifier: Classifier, scores: Tensor, labels: Tensor
) -> dict[str, Any]:
    """The top-1 accuracies to read this one beside."""
    found: dict[str, Any] = {"guess": guessing(task.train.labelled().labels, labels)}
    if classifier.probe and not args.folds:  # fine-tuning can do worse than leaving the backbone frozen
        frozen = task.embed(task.backbone, task.test)
        found["probe_top1"] = accuracy(classifier.probe(frozen.vectors), frozen.split.labels)
    if task.copies:  # what the test split would score with its copies of training images left in
        copies = task.embed(classifier.backbone, task.copies)
        top1 = accuracy(torch.cat([scores, classifier.head(copies.vectors)]), torch.cat([labels, copies.split.labels]))
        found["with_copies"] = {"top1": top1, "n_copies": len(copies.split), "list": str(task.copies_list or "")}
    return found


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    fraction, positive = cli.number(float, 0, 1, above=True), cli.number(float, 0, above=True)

    add = flags.add_source(parser).add_argument
    add("--initial", action="store_true", help="take the weights that the run began with: the baseline after --init")
    add("--random-init", action="store_true", help="take the same network untrained, as a baseline")
    add("--features", choices=("backbone", "projection"), default="backbone", help="before (default) or after the head")

    add = parser.add_argument_group("the labels").add_argument
    add("--data", help="a labelled folder, a LABELS.csv or a named data set (default: the checkpoint's)")
    add("--label-fraction", type=fraction, default=1.0, metavar="X", help="use this fraction of each class's labels")
    add("--folds", type=cli.number(int, 2), metavar="K", help="test on every label once; --save then fits them all")
    seed = cli.number(*astuple(SEED))
    add("--seed", type=seed, default=0, help="fixes which training labels are used, and which choose the settings")

    add = parser.add_argument_group("the classifier").add_argument
    add(
        "--mode",
        choices=("linear", "sgd", "knn", "finetune"),
        default="linear",
        help="how to classify (default: linear); sgd is the papers' linear probe, on augmented images",
    )
    add("--epochs", type=cli.number(int, 1), help="the length of sgd (default: 90) or finetune (10)")
    add(
        "--lr",
        type=positive,
        nargs="+",
        help="the learning rates to try (default: ten from 0.001 to 30 for sgd; three or four for finetune)",
    )
    add("--knn-k", type=cli.number(int, 1), metavar="K", help="neighbours that vote (default: up to 200)")
    add("--knn-temperature", type=positive, metavar="T", help="a vote weighs exp(cosine / T) (default: 0.1)")

    add = parser.add_argument_group("the results").add_argument
    add("--json", action="store_true", help="print the results as one JSON object")
    add("--save", type=Path, metavar="CLASSIFIER.pt", help="keep the classifier, for export.py and twoview.load")
    add("--errors", type=Path, metavar="OUT.csv", help="list the wrong items, with their true and predicted classes")
    add("--confusion", type=Path, metavar="OUT.png", help="draw the confusion matrix (default: as for --neighbours)")
    add(
        "--neighbours",
        type=Path,
        metavar="OUT.png",
        help="draw test images beside their nearest training images (default: into the run, if it has none yet)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    with cli.one_line_errors(out_of_memory="lower --label-fraction, or use --device cpu"):
        args = build_parser().parse_args(argv)
        result = evaluate(args)
        if args.json:
            print(json.dumps(result))
        else:
            summary.report(result)
        if args.save:
            predict = ("--predictions", free_name("predictions.csv"), "--data", "FOLDER")
            console.note(f"Saved {args.save}. Next: " + cli.command("export.py", args.save, *predict))
        elif not (args.json or args.random_init or args.mode == "knn"):
            console.note("To keep this classifier for export.py, add: --save classifier.pt")


if __name__ == "__main__":
    main()
