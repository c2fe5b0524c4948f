"""Judge a backbone by how well its features classify labelled data.

python linear_eval.py runs/simclr-1/checkpoint.pt
python linear_eval.py runs/simclr-1/checkpoint.pt --data LABELLED --mode finetune --save classifier.pt
"""

import argparse
import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import checkpoints
import classifiers
import cli
import config as settings
import evaluations
import features
import pictures
import sources
from cli import UserError
from config import Config
from sources import Dataset, Split
from splits import Seen

_CLASSES_SHOWN = 20


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    """Returns what `--json` prints, and writes the files that were asked for."""
    args = argparse.Namespace(**dict(initial=False, image_size=None, knn_k=None, knn_temperature=None) | vars(args))
    _check_flags(args)
    saved, untrained = checkpoints.open_source(args.checkpoint, args.image_size), args.random_init
    is_run = {"step", "format_version"} <= set(saved)
    origin = {name: saved["config"][name] if is_run else None for name in ("method", "seed")}
    origin |= {"checkpoint": str(args.checkpoint), "step": saved["step"] if is_run else None}
    if args.initial and not is_run:
        raise UserError(f"--initial is for a run, and {args.checkpoint} is none: leave it out")
    if args.initial and saved["config"].get("init"):
        saved = checkpoints.with_initial_weights(saved, args.checkpoint)
    elif args.initial:
        untrained = True
    if not (args.initial or untrained):
        checkpoints.warn_if_worse(args.checkpoint)
    backbone, config = checkpoints.load_backbone(saved, args.checkpoint, args.arch, untrained, args.image_size)
    if args.random_init and config.init:
        cli.warn("this run began from pretrained weights, so random ones are no fair baseline: use --initial")
    backbone = features.place(backbone, cli.use_device(args.device))
    picture = _picture_path(args, config, is_run=is_run and not args.initial and args.mode != "sgd")
    dataset, config, seen = _load_labelled(args, settings.with_file_flags(config, args), saved)
    del saved
    n_classes = len(dataset.classes)

    def embed(split: Split) -> tuple[Split, Tensor]:
        vectors, readable = features.embed(backbone, split, config, args.workers)
        if len(readable) == 0:
            raise UserError(f"no file of a split in {split.root} can be read: see the warnings above")
        if not vectors.sum(dim=1).isfinite().all():
            raise UserError("the features are not finite: use another checkpoint, or fine-tune at a lower --lr")
        if len(readable) == len(split):
            return split, vectors
        cli.warn(f"{len(split) - len(readable):,} of a split's {len(split):,} files cannot be read, and are left out")
        return split[readable], vectors

    # The probe by SGD keeps no features, so that its memory does not grow with the labels.
    train, train_vectors = embed(dataset.train) if args.mode != "sgd" or picture else (dataset.train, torch.empty(0))
    if len(train.labels.unique()) < 2:
        raise UserError("the readable training files are all of one class: add files of another")
    protocol, seeded = _protocol(args, len(train)), replace(config, seed=args.seed)
    chosen: dict[str, float] = {}
    if args.mode == "linear":
        head, chosen["weight_decay"] = classifiers.linear_probe(train_vectors, train.labels, n_classes, args.seed)
    elif args.mode == "sgd":
        head, chosen["lr"] = classifiers.sgd_probe(backbone, train, n_classes, seeded, args.workers, **protocol)
    elif args.mode == "finetune":
        backbone, head, chosen["lr"] = classifiers.finetune(
            backbone, train, n_classes, seeded, args.workers, **protocol
        )
        if picture:
            train, train_vectors = embed(train)
    if args.save:
        checkpoints.save_classifier(args.save, backbone, head, dataset.classes, config, seen.after(dataset.files_used))

    test, vectors = embed(dataset.test)
    if args.mode == "knn":
        scores = features.knn_scores(vectors, train_vectors, train.labels, n_classes, exact_k=True, **protocol)
    else:
        scores = head(vectors)
    if picture:
        pictures.save_neighbours(picture, train, train_vectors, test, vectors, config)
        cli.note(f"Test images beside their nearest training images: {picture}")
    members = {dataset.classes[label]: test.labels == label for label in test.labels.unique().tolist()}
    per_class = {name: features.accuracy(scores[rows], test.labels[rows]) for name, rows in members.items()}
    top1 = features.accuracy(scores, test.labels)
    result = {
        "top1": top1,
        "top1_interval": features.accuracy_interval(top1, len(test)),
        "balanced": sum(per_class.values()) / len(per_class),
        "top5": features.accuracy(scores, test.labels, top=5),
        "n_train": len(train),
        "n_test": len(test),
        "mode": args.mode,
        "random_init": untrained,
        "initial": args.initial,
        "image_size": None if config.audio else config.eval_size,
        "chosen": chosen,
        "per_class": per_class,
        **origin,
        "settings": protocol | _conditions(args, config, dataset),
    }
    if is_run:
        evaluations.record(args.checkpoint, result)
    return result


def _protocol(args: argparse.Namespace, n_labels: int) -> dict[str, Any]:
    """The mode's own settings, with their defaults filled in."""
    if args.mode == "knn":
        if args.knn_k and args.knn_k > n_labels:
            raise UserError(f"--knn-k {args.knn_k} is more than the {n_labels:,} labelled items: use fewer")
        return {"k": args.knn_k or features.usual_k(n_labels), "temperature": args.knn_temperature or 0.1}
    if args.mode == "sgd":
        rates = classifiers.SGD_RATES if args.lr is classifiers.RATES else args.lr
        return {"epochs": args.epochs or classifiers.SGD_EPOCHS, "rates": list(rates)}
    return {"epochs": args.epochs, "rates": list(args.lr)} if args.mode == "finetune" else {}


def _conditions(args: argparse.Namespace, config: Config, dataset: Dataset) -> dict[str, Any]:
    """All else that decides the figure: the labels, and how the files are read."""
    read = "method", "sample_rate", "eval_size", "eval_resize", "eval_whole", "pixel_range", "ignore_alpha"
    return {
        "data": sources.locate(args.data or config.data),
        "train_data": dataset.train.labelled_fingerprint(),
        "test_data": dataset.test.labelled_fingerprint(),
        "label_fraction": args.label_fraction,
        "seed": args.seed,
        "input": {name: getattr(config, name) for name in read},
    }


def _check_flags(args: argparse.Namespace) -> None:
    if args.initial and args.random_init:
        raise UserError("--initial and --random-init are two baselines: give one")
    if args.save and args.mode == "knn":
        raise UserError("--mode knn makes no classifier to --save: use --mode linear, sgd or finetune")
    if args.mode not in ("sgd", "finetune") and (args.epochs or args.lr != classifiers.RATES):
        raise UserError(f"--mode {args.mode} has no use for --epochs or --lr: they are for --mode finetune and sgd")
    if args.mode != "knn" and (args.knn_k or args.knn_temperature):
        raise UserError(f"--mode {args.mode} has no use for --knn-k or --knn-temperature: they are for --mode knn")
    cli.check_new_files(args.save, args.neighbours)


def _picture_path(args: argparse.Namespace, config: Config, is_run: bool) -> Path | None:
    if config.audio and args.neighbours:
        raise UserError("--neighbours shows images, and this backbone takes audio: leave it out")
    default = args.checkpoint.with_name("neighbours.png")
    free = not default.exists() and os.access(default.parent, os.W_OK)
    return args.neighbours or (default if is_run and free and not (config.audio or args.random_init) else None)


def _load_labelled(args: argparse.Namespace, config: Config, saved: dict[str, Any]) -> tuple[Dataset, Config, Seen]:
    """The labelled part of the data, the settings with any pixel range that was found, and the model's history."""
    if not (name := args.data or config.data):
        raise UserError(f"{args.checkpoint} does not say which data it is for: add --data")
    seen = checkpoints.seen_by(saved, args.checkpoint, sources.locate(name))
    holdout, find_range = config.holdout or Config.holdout, config.data_rules > 1
    cache_gb = getattr(args, "cache_gb", cli.CACHE_GB)
    dataset = sources.load(
        name, config.audio, holdout, reading=config.reading, find_range=find_range, seen=seen, cache_gb=cache_gb
    )
    sources.check_labelled(dataset, f"--data {name}")
    if not (config.audio or config.eval_whole):
        sources.warn_of_cut_edges(dataset.test)
    config = replace(config, pixel_range=dataset.train.reading.pixel_range or config.pixel_range)
    chosen = sources.stratified(dataset.train.labels, args.label_fraction, args.seed)
    return replace(dataset, train=dataset.train if chosen.all() else dataset.train[chosen]), config, seen


def _report(result: dict[str, Any]) -> None:
    ranked = sorted(result["per_class"].items(), key=lambda pair: pair[1])
    cli.say("Accuracy by class" + (f", the {_CLASSES_SHOWN} worst" if len(ranked) > _CLASSES_SHOWN else "") + ":")
    for name, accuracy in ranked[:_CLASSES_SHOWN]:
        cli.say(f"{accuracy:7.1f}%  {name}")
    chosen = "".join(f", {name} {value:g}" for name, value in result["chosen"].items())
    low, high = result["top1_interval"]
    protocol = result["mode"]
    if result["random_init"] or result["initial"]:
        protocol += ", untrained backbone" if result["random_init"] else ", starting weights"
    cli.say(
        f"{protocol}: "
        f"top-1 {result['top1']:.2f}% (95% interval {low:.1f} to {high:.1f}), "
        f"balanced {result['balanced']:.2f}%, top-5 {result['top5']:.2f}% "
        f"({result['n_train']:,} training and {result['n_test']:,} test items{chosen})"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    share, positive = cli.number(float, 0, 1, above=True), cli.number(float, 0, above=True)

    add = parser.add_argument_group("the backbone").add_argument
    add("checkpoint", type=cli.checkpoint, help="a run, a classifier, any tool's weights, timm:NAME or hf:NAME")
    add("--arch", type=settings.arch_name, help="the network of another tool's weights, if they are not a ResNet's")
    add("--image-size", type=cli.number(int, 8, 8192), metavar="PX", help="feed it this size (default: its own)")
    add("--initial", action="store_true", help="judge the weights that the run began with: the baseline after --init")
    add("--random-init", action="store_true", help="judge the same network untrained, as a baseline")

    add = parser.add_argument_group("the labels").add_argument
    add("--data", help="a labelled folder, a LABELS.csv or a named data set (default: the checkpoint's)")
    add("--label-fraction", type=share, default=1.0, metavar="X", help="use this share of each class's training labels")
    add("--seed", type=cli.SEED, default=0, help="fixes which training labels are used, and which choose the settings")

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
        default=classifiers.RATES,
        help="the rates to try (default: ten from 0.001 to 30 for sgd, and 1e-4, 1e-3 and 1e-2 for finetune)",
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
        help="draw test images beside their nearest training images (default: into the run, if it has no such picture)",
    )
    settings.add_file_flags(parser)
    with cli.one_line_errors(out_of_memory="lower --label-fraction, or use --device cpu"):
        args = parser.parse_args(argv)
        result = evaluate(args)
        if args.json:
            print(json.dumps(result))
        else:
            _report(result)
        if args.save:
            predict = ("--predictions", "predictions.csv", "--data", "FOLDER")
            cli.note("Next: " + cli.command("export.py", args.save, *predict))
        elif not (args.json or args.random_init or args.mode == "knn"):
            cli.note("To keep this classifier for export.py, add: --save classifier.pt")


if __name__ == "__main__":
    main()
