"""What `linear_eval.py` evaluates, and the conditions that decide its figure."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from config import FROM_PYTHON, Config
from twoview import console, flags, hardware
from twoview.data import sources
from twoview.data.dataset import Dataset, Split, fold_numbers, stratified
from twoview.data.holdout import SeenFiles
from twoview.data.named import NAMED
from twoview.data.survey import refuse_unclear_alpha, warn_of_cut_edges, with_range_of
from twoview.data.transforms import with_eval_transform
from twoview.evaluation.features import Embedded, embed_checked
from twoview.evaluation.model import open_to_use
from twoview.files import check_new_files
from twoview.weights.own_backbone import is_own
from twoview.weights.saved import Saved, SavedRun, load_backbone, load_encoder, seen_by, with_initial_weights
from utils import UserError


@dataclass(frozen=True)
class Task:
    """A backbone, and the labelled data to evaluate it on."""

    backbone: Any
    config: Config  # how to feed the backbone
    train: Split
    test: Split
    copies: Split | None  # of training images, which the data's own test split held too
    copies_list: Path | None
    classes: list[str]
    seen: SeenFiles  # the history that a classifier from this task has
    untrained: bool
    origin: dict[str, Any]  # the checkpoint; and the method, seed and step of its run, which are None if it has none
    workers: int
    precision: str  # of the frozen features

    @property
    def is_run(self) -> bool:
        return self.origin["step"] is not None

    def embed(self, backbone: Any, split: Split) -> Embedded:
        """The frozen features of a split's readable items."""
        return embed_checked(backbone, split, self.config, self.workers, self.precision)


def load_task(args: argparse.Namespace) -> Task:
    is_baseline = args.initial or args.random_init
    saved = args.own.saved or open_to_use(
        args.checkpoint, args.arch, args.image_size, not is_baseline, args.own.backbone
    )
    # No seed gives the user's own network its first weights again, so its run keeps them.
    has_initial = is_baseline if is_own(saved.config.arch) else bool(args.initial and saved.config.init)
    origin: dict[str, Any] = {"method": None, "seed": None, "checkpoint": str(args.checkpoint), "step": None}
    if isinstance(saved, SavedRun):
        origin |= {"method": saved.config.method, "seed": saved.config.seed, "step": saved.step}
        if has_initial:
            saved = with_initial_weights(saved)
    elif args.initial or has_initial:
        which = "--initial" if args.initial else "--random-init of your own network"
        raise UserError(f"{which} is for a run, and {args.checkpoint} is none: leave it out")
    if args.random_init and saved.config.init:
        console.warn("this run began from pretrained weights, so random ones are no fair baseline: use --initial")
    if args.neighbours and (saved.config.audio or saved.config.own_input):
        raise UserError("--neighbours shows images, and this backbone takes audio or inputs of your own: leave it out")

    untrained = args.random_init or (args.initial and not saved.config.init)
    if args.features == "backbone":
        backbone = load_backbone(saved, untrained and not has_initial)
    elif isinstance(saved, SavedRun) and not has_initial:
        backbone = load_encoder(saved, untrained)
    else:
        raise UserError("--features projection needs a run's own head, which these weights lack: leave it out")
    device = hardware.use_device(args.device)
    backbone, precision = hardware.place(backbone, device), hardware.pick_precision(args.precision or "fp32", device)
    dataset, config, seen = _load_labelled(args, saved)
    chosen = stratified(dataset.train.labels, args.label_fraction, args.seed)
    train = dataset.train if chosen.all() else dataset.train[chosen]
    return Task(
        backbone,
        config,
        train,
        dataset.test,
        dataset.copies,
        dataset.copies_list,
        dataset.classes,
        seen,
        untrained,
        origin,
        args.workers,
        precision,
    )


def _load_labelled(args: argparse.Namespace, saved: Saved) -> tuple[Dataset, Config, SeenFiles]:
    """The data, the settings with any pixel range that was found, and the model's history with this data in it."""
    if not (name := args.data or saved.config.data):
        raise UserError(f"{args.checkpoint} does not say which data it is for: add --data")
    name = sources.locate(name)
    is_its_data = name in (saved.config.data, saved.eval_data if isinstance(saved, SavedRun) else None)
    config, seen = flags.with_data_flags(saved.config, args, is_its_data), seen_by(saved, name)
    config = with_eval_transform(config, args.own.eval_transform)
    holdout = config.holdout or Config.holdout
    data = args.own.data or name
    dataset = sources.load(
        data, config, holdout=holdout, seen=seen, cache_gb=args.cache_gb, workers=args.workers, pooled=bool(args.folds)
    )
    dataset = sources.with_transforms(dataset, args.own)
    if args.own.data:
        args.own.data.warn_if_random()
    may_be_its_data = seen.everything() and (args.own.data or saved.config.data == FROM_PYTHON)
    if may_be_its_data and seen.everything().isdisjoint(dataset.files_used.everything()):
        console.warn(
            "the model knows none of these items. If they are its training items in another form, it is tested on "
            "some that it has seen: give the data as it was, and change it with an eval_transform"
        )
    sources.check_labelled(dataset, f"--data {name}", pooled=bool(args.folds))
    if saved.kind in ("hub", "foreign") and not config.audio and "ignore_alpha" not in args:  # ours have decided
        refuse_unclear_alpha(dataset.train)
    warn_of_cut_edges(dataset.train if args.folds else dataset.test, config)
    if not args.folds and not seen.trained.isdisjoint(dataset.files_used.held_out) and name in NAMED:
        raise UserError(f"{args.checkpoint} has learnt from the test split of {name} too: give other --data")
    if args.folds:
        _check_unseen(seen, dataset, args.checkpoint)
    seen = seen.after(dataset.files_used).with_labels_of(dataset.files_used.trained, args.mode == "finetune")
    return dataset, with_range_of(dataset, config), seen


def _check_unseen(seen: SeenFiles, dataset: Dataset, source: Path) -> None:
    """Cross-validation tests on everything, which may include what the backbone trained on."""
    files = dataset.files_used.trained
    if not seen.labelled.isdisjoint(files):
        raise UserError(
            f"{source} may have learnt from some of these labels, so they cannot test it: leave --folds out, or give "
            "the weights that it began with"
        )
    if not (seen.trained | seen.pretrained).isdisjoint(files):
        console.warn(
            "this backbone trained on some of these images, though not on their labels. So the figure is for images "
            "like those that it has seen, such as the rest of this data, and new ones may score lower"
        )


def check_flags(args: argparse.Namespace) -> None:
    if args.initial and args.random_init:
        raise UserError("--initial and --random-init are two baselines: give one")
    if args.save and args.mode == "knn":
        raise UserError("--mode knn makes no classifier to --save: use --mode linear, sgd or finetune")
    if args.mode not in ("sgd", "finetune") and (args.epochs or args.lr):
        raise UserError(f"--mode {args.mode} has no use for --epochs or --lr: they are for --mode finetune and sgd")
    if args.mode != "knn" and (args.knn_k or args.knn_temperature):
        raise UserError(f"--mode {args.mode} has no use for --knn-k or --knn-temperature: they are for --mode knn")
    if args.features == "projection" and (args.save or args.mode == "finetune"):
        raise UserError("--features projection is for measuring, and a classifier has no such head: leave it out")
    if args.folds and args.label_fraction < 1:
        raise UserError("--folds uses all the labels: leave --label-fraction out")
    if args.folds and args.neighbours:
        raise UserError("--neighbours needs one test split, and --folds has several: draw them in a command without it")
    if console.is_first_process():  # of a program under torchrun, the only one that writes
        check_new_files(args.save, args.neighbours, args.confusion, args.errors)


def describe_evaluation(args: argparse.Namespace, task: Task, protocol: dict[str, Any]) -> dict[str, Any]:
    """All that decides the figure: the weights, the mode's own settings, the labels, and how the files are read."""
    read = "method", "sample_rate", "eval_size", "eval_resize", "eval_whole", "pixel_range", "ignore_alpha"
    trains_as_told = args.precision and args.mode in ("sgd", "finetune")  # and otherwise in bf16, where there is that
    settings = protocol | {
        **({"folds": args.folds} if args.folds else {}),
        **({"precision": task.precision} if task.precision != "fp32" or trains_as_told else {}),
        "data": sources.locate(args.data or task.config.data),
        "train_data": task.train.labelled_fingerprint(),
        "test_data": task.test.labelled_fingerprint(),
        "label_fraction": args.label_fraction,
        "seed": args.seed,
        "input": {name: getattr(task.config, name) for name in read},
    }
    return {
        "mode": args.mode,
        "random_init": task.untrained,
        "initial": args.initial,
        "features": args.features,
        "image_size": None if task.config.audio or task.config.own_input else task.config.eval_size,
        **task.origin,
        "settings": settings,
    }


def split_into_folds(split: Split, n_folds: int, seed: int) -> np.ndarray:
    units = len(split) if split.groups is None else len(np.unique(split.groups))
    if units < n_folds:
        raise UserError(f"--folds {n_folds} is more than the {units:,} independent items or groups: use fewer")
    folds = fold_numbers(split.labels, split.groups, n_folds, seed)
    if any(len(split.labels[folds != fold].unique()) < 2 for fold in range(n_folds)):
        raise UserError("one fold holds all but one class, as those have a single item or group each: label more")
    return folds
