"""What `linear_eval.py` evaluates: a backbone, and labelled data that it has not seen."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import linear_eval
import loader
import utils
from linear_eval import Embedded
from loader import stratified
from twoview import console, flags
from twoview.cli import Options
from twoview.console import flag, some
from twoview.data import inputs, survey
from twoview.data.file_table import class_key
from twoview.data.history import History, among, keys_of
from twoview.data.items import TRAIN, Items
from twoview.data.readers import Reader, locate
from twoview.data.splitting import Splits, check_labelled, of_unknown_classes, split
from twoview.data.transforms import with_eval_transform
from twoview.evaluation.features import embed_checked
from twoview.evaluation.model import open_to_use
from twoview.files import check_new_files
from twoview.full_config import FROM_PYTHON, FullConfig, at_eval_size
from twoview.weights.checkpoint import INITIAL, Checkpoint, open_checkpoint
from twoview.weights.custom_backbone import is_custom
from twoview.weights.loading import load_backbone, load_encoder, load_head
from utils import UserError


@dataclass(frozen=True)
class Task(linear_eval.Task):
    data: Splits  # with only those training items whose labels are used
    data_name: str
    history: History  # the backbone's
    untestable: np.ndarray  # its `untestable_clusters` of the data
    untrained: bool
    origin: dict[str, Any]  # the checkpoint; and the method, seed and step of its run, which are None if it has none
    head: Any = None  # of a saved classifier that is scored as it is

    def history_afterwards(self) -> History:
        """That of a classifier from this task. Unlabelled items have had no part in it."""
        learnt = np.unique(keys_of(self.data.train))
        history = self.history.after(replace(self.data.used, trained=learnt))
        return history.with_labels_of(learnt, in_backbone=self.options.mode == "finetune")

    def embed(self, backbone: Any, table: Any) -> Embedded:
        """The frozen features of the readable items, from the cache if it has them."""
        precision = utils.pick_precision(self.options.precision or "fp32", utils.device_of(backbone))
        return embed_checked(backbone, table, self.config, self.options.workers, precision)

    def batches(self, table: Any, min_crop: float, batch_size: int, steps: range) -> Iterator[loader.Batch]:
        """Custom inputs get their `transform`, and no crop. Images that evaluation squeezes are squeezed here too."""
        c = replace(self.config, custom_views=self.config.custom_input)  # the views are of the input's kind
        is_square = table.pixels is not None and table.pixels.shape[2] == table.pixels.shape[3]
        if inputs.are_images(c) and (c.eval_whole or c.eval_squash) and not is_square:
            table = _Squeezed(**vars(table))
        passes = steps.stop // (len(table) // batch_size)
        console.note(f"Training for {steps.stop:,} steps, or {passes:,} passes", once="n")
        flat = linear_eval.Task(self.backbone, c, self.options)
        for views, rows in flat.batches(table, min_crop, batch_size, steps):
            yield views[: inputs.for_training(c).tensors_in_a_view], rows

    def file_for(self, table: Any, *settings: object) -> Path | None:
        """None with the user's own code, which no hash covers."""
        is_custom_code = self.config.custom_input or is_custom(self.config.arch)
        return None if is_custom_code else super().file_for(table, *settings)


class _Squeezed(Items):
    def image(self, row: int, least_side: float = math.inf, share: float = 1.0) -> np.ndarray:
        image = Image.fromarray(super().image(row, least_side, share))
        return np.asarray(image.resize((math.ceil(min(least_side, max(image.size))),) * 2))

    def in_memory(self, config: Any) -> None:
        return None


def load_task(options: Options, opened: Checkpoint | None = None) -> Task:
    """`opened` stands for the file that the options name, if a program has that open already."""
    _check_options(options)
    is_baseline = options.initial or options.random_init
    if opened is None:
        checkpoint = open_to_use(options, is_baseline)
    else:
        checkpoint = replace(opened, config=at_eval_size(opened.config, options.image_size or opened.config.eval_size))
    c, is_run = checkpoint.config, checkpoint.kind == "run"
    fits_anew = is_baseline or options.folds or options.save or options.neighbours or (options.label_fraction or 1) < 1
    options.mode = options.mode or ("saved" if checkpoint.classes and not fits_anew else "linear")
    if options.neighbours and not inputs.are_images(c):
        raise UserError("--neighbours shows images, and this backbone takes other inputs: leave it out")

    untrained, device = options.random_init or (options.initial and not c.init), utils.use_device(options.device)
    backbone = utils.place(_backbone(checkpoint, options, untrained), device)
    data, name, config, history = _labelled_data(options, checkpoint)
    is_its_data = among(data.train, history.labelled).any() or data.train.fingerprint() == checkpoint.data_fingerprint
    linear_eval.choose_labels(options, c, is_its_data and options.mode != "saved")
    if measures_statistics(options, c):
        linear_eval.measure_statistics(linear_eval.Task(backbone, config, options), data.train)
    untestable = history.untestable_clusters(data.train)
    head = load_head(checkpoint, backbone.width) if options.mode == "saved" else None
    is_dropped = data.train.records["is_broken"] & data.train.is_small()  # by `ready`, which names those files
    is_used = is_dropped.copy()
    is_used[~is_dropped] = stratified(data.train.labels[~is_dropped], options.label_fraction, options.seed)
    data = replace(data, train=data.train[is_used])
    data = data.map(partial(survey.ready, pixel_range=config.pixel_range)) if inputs.decodes_images(config) else data
    origin = {"method": c.method if is_run else None, "seed": c.seed if is_run else None}
    origin |= {"checkpoint": str(options.checkpoint), "step": checkpoint.step}
    return Task(backbone, config, options, data, name, history, untestable, untrained, origin, head and head.to(device))


def pools(options: Options) -> bool:
    """Whether every labelled item may be tested on, whatever its split."""
    return bool(options.folds) or options.mode == "saved"


def measures_statistics(options: Options, config: FullConfig) -> bool:
    """Untrained batch norm that has seen the data makes a stronger baseline for kNN, and a weaker one for a probe."""
    return options.random_init and options.mode == "knn" and not is_custom(config.arch)


def _backbone(checkpoint: Checkpoint, options: Options, untrained: bool) -> Any:
    c, is_run = checkpoint.config, checkpoint.kind == "run"
    # No seed gives a custom network its first weights again, so its run keeps them.
    takes_initial = (options.initial or options.random_init) if is_custom(c.arch) else options.initial and c.init
    if not is_run and (options.initial or takes_initial):
        which = "--initial" if options.initial else "--random-init of your own network"
        raise UserError(f"{which} is for a run, and {checkpoint.path} is none: leave it out")
    if options.random_init and c.init:
        console.warn("this run began from pretrained weights, so random ones are no baseline: use --initial")
    if options.features == "projection":
        if takes_initial or not is_run:
            raise UserError(f"{flag('features', 'projection')} needs a run's head, which these weights lack")
        return load_encoder(checkpoint, untrained)
    if not takes_initial:
        return load_backbone(checkpoint, untrained)
    if not (path := checkpoint.path.with_name(INITIAL)).is_file():
        raise UserError(f"there is no {path}: evaluate the run's initial weights, which were {c.init or 'your module'}")
    initial = open_checkpoint(path)
    return load_backbone(replace(checkpoint, model=initial.model, backbone=initial.backbone))


def _labelled_data(options: Options, checkpoint: Checkpoint) -> tuple[Splits, str, FullConfig, History]:
    """The data and its name, the settings with any pixel range that was found, and what the model has seen."""
    if options.data is None and not checkpoint.config.data:
        raise UserError(f"{checkpoint.path} does not say which data it is for: add --data")
    given, pooled = checkpoint.config.data if options.data is None else options.data, pools(options)
    name = locate(given)
    config = flags.with_data_flags(checkpoint.config, options, name in (checkpoint.config.data, checkpoint.eval_data))
    config, holdout = with_eval_transform(config, options.eval_transform), config.holdout or FullConfig.holdout

    reader = Reader.of(replace(config, holdout=holdout), options)
    items = replace(reader, run_folder=checkpoint.path.parent).read(given, must_compare=pooled)
    history = checkpoint.history_on(items, name)
    if options.mode == "saved" and not among(items, history.trained).any() and (items.splits != TRAIN).any():
        items = items[items.splits != TRAIN]  # the rest may be its own training items, in a form that it cannot know
    data = split(items, history, holdout, pooled=pooled, group_similar=config.group_similar)
    survey.warn_if_random(items)
    check_labelled(data, pooled)
    data = _new_to(checkpoint, history, data) if options.mode == "saved" else data
    _check_unseen(history, data, checkpoint, name, pooled)

    if inputs.decodes_images(config):
        span = survey.span_of(data.train)
        if (found := survey.range_for(data.train, span, config)) != config.pixel_range:
            config = replace(config, pixel_range=found, found_pixel_range=True)
        survey.check_range(span, config)
        if checkpoint.kind in ("hub", "foreign") and "ignore_alpha" not in options:  # ours have decided
            survey.refuse_unclear_alpha(data.train)
        survey.warn_of_cut_edges(data.train if pooled else data.test, config)
        data = data.map(partial(survey.with_range, pixel_range=config.pixel_range))
    return data, name, config, history


def _new_to(classifier: Checkpoint, history: History, data: Splits) -> Splits:
    """All the items that can test a saved classifier, with its numbers for their classes."""
    items, classes = data.train, list(classifier.classes or ())
    numbers = {class_key(name): number for number, name in enumerate(classes)} | {x: i for i, x in enumerate(classes)}
    labels = torch.tensor([*(numbers.get(name, numbers.get(class_key(name), -1)) for name in items.classes), -1])
    labels, is_learnt = labels[items.labels], np.isin(items.clusters, items.clusters[among(items, history.trained)])
    console.note(f"The saved classifier is scored as it is; {flag('mode', 'linear')} fits a new one")
    if count := (is_spent := (is_learnt | items.is_typical) & (labels >= 0).numpy()).sum():
        console.note(f"  left out: {count:,} items that it has learnt, are tied to those by group, or are typical")
    if (is_unknown := (labels < 0) & (items.labels >= 0)).any():
        console.note(f"  left out: {of_unknown_classes(items[is_unknown.numpy()])}")
    if not len(test := replace(items, labels=labels, classes=classes)[~is_spent].labelled()):
        raise UserError(f"{items.title} has too few items to test on: give new ones of the classes {some(classes)}")
    return replace(data, train=test, test=test)


def _check_unseen(history: History, data: Splits, checkpoint: Checkpoint, name: str, pooled: bool) -> None:
    """What the split cannot see to: items that have been changed, and cross-validation, which tests on everything."""
    known, tested = history.everything(), data.train.labelled() if pooled else data.test
    knows_none = len(known) and not any(among(part, known).any() for part in (data.train, data.test))
    has_learnt = (len(history.labelled) or data.train is data.test) and not among(tested, history.held_out).all()
    if has_learnt or (knows_none and (len(history.taught) or FROM_PYTHON in (name, checkpoint.config.data))):
        groups = ", and as an export it cannot know groups" if checkpoint.kind == "export" else ""
        console.warn(
            f"the model knows its training items only as they were{groups}. If some of these are those, saved again, "
            "resized or transformed, its accuracy is too high"
        )
    if pooled and history.incomplete:
        console.warn("this model does not record all the files that it trained on, so some may be among those tested")
    if pooled and among(tested, history.labelled).any():
        fix = "leave --folds out, or give the weights that it began with"
        raise UserError(f"{checkpoint.path} may have learnt from some of these labels, so they cannot test it: {fix}")
    if pooled and (history.has_trained_on(tested) & ~among(tested, history.taught)).any():
        console.warn("this backbone trained on some of these images, without their labels: new ones may score lower")


def _check_options(options: Options) -> None:
    knn = flag("mode", "knn")
    if options.initial and options.random_init:
        raise UserError("--initial and --random-init are two baselines: give one")
    if options.save and options.mode == "knn":
        raise UserError(f"{knn} makes no classifier to save: use {flag('mode', 'linear')}, sgd or finetune")
    linear_eval.check_options(options)
    if options.features == "projection" and (options.save or options.mode == "finetune"):
        raise UserError(f"{flag('features', 'projection')} is for measuring, and a classifier has no such head")
    if options.folds and (options.label_fraction or 1) < 1:
        raise UserError("--folds uses all the labels: leave --label-fraction out")
    if options.folds and options.neighbours:
        raise UserError("--neighbours needs one test split, and --folds has several: leave one out")
    outputs = options.save, options.neighbours, options.confusion, options.errors
    utils.on_rank_zero(lambda: check_new_files(*outputs) if utils.is_first_process() else None)  # which alone writes
