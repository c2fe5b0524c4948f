"""What `linear_eval.py` evaluates: a backbone, and labelled data that it has not seen."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import linear_eval
import loader
import utils
from linear_eval import Embedded
from loader import stratified
from twoview import console, flags
from twoview.cli import Options
from twoview.console import flag
from twoview.data import inputs, survey
from twoview.data.history import History, among, keys_of
from twoview.data.readers import Reader, locate
from twoview.data.splitting import Splits, check_labelled, split
from twoview.data.transforms import with_eval_transform
from twoview.evaluation.features import embed_checked
from twoview.evaluation.model import open_to_use
from twoview.files import check_new_files
from twoview.full_config import FROM_PYTHON, FullConfig, at_eval_size
from twoview.weights.checkpoint import INITIAL, Checkpoint, open_checkpoint
from twoview.weights.custom_backbone import is_custom
from twoview.weights.loading import load_backbone, load_encoder
from utils import UserError


@dataclass(frozen=True)
class Task(linear_eval.Task):
    data: Splits  # with only those training items whose labels are used
    data_name: str
    history: History  # the backbone's
    answered: np.ndarray  # its `answered_clusters` of the data
    untrained: bool
    origin: dict[str, Any]  # the checkpoint; and the method, seed and step of its run, which are None if it has none
    n_trainings: int = 1  # for the estimate of the time

    @property
    def is_run(self) -> bool:
        return self.origin["step"] is not None

    def history_afterwards(self) -> History:
        """That of a classifier from this task. Unlabelled items have had no part in it."""
        learnt = np.unique(keys_of(self.data.train))
        history = self.history.after(replace(self.data.used, trained=learnt))
        return history.with_labels_of(learnt, in_backbone=self.options.mode == "finetune")

    def embed(self, backbone: Any, table: Any) -> Embedded:
        """The frozen features of the readable items, from the cache if it has them."""
        precision = utils.pick_precision(self.options.precision or "fp32", utils.device_of(backbone))
        return embed_checked(backbone, table, self.config, self.options.workers, precision)

    def batches(self, table: Any, min_crop: float, batch_size: int, n_steps: int) -> Iterator[loader.Batch]:
        """Custom inputs get their `transform`, and no crop. It says how long all the training will take."""
        config = replace(self.config, custom_views=self.config.custom_input)  # the views are of the input's kind
        batches = linear_eval.Task(self.backbone, config, self.options).batches(table, min_crop, batch_size, n_steps)
        n_trainings = self.n_trainings * (self.options.folds + bool(self.options.save) if self.options.folds else 1)
        for step, (views, rows) in enumerate(batches):
            if step == 1:  # the first one warms up
                then = time.perf_counter()
            elif step == 4:
                takes = utils.duration((time.perf_counter() - then) / 3 * n_steps * n_trainings)
                length = f"{n_steps:,} steps, or {n_steps / (len(table) // batch_size):,.0f} passes over the labels"
                times = f", {n_trainings} times over" if n_trainings > 1 else ""
                console.note(f"Training for {length}{times}, takes about {takes}", once="length")
            yield views[: inputs.for_training(config).tensors_in_a_view], rows


def load_task(options: Options, opened: Checkpoint | None = None) -> Task:
    """`opened` stands for the file that the options name, if a program has that open already."""
    _check_options(options)
    is_baseline = options.initial or options.random_init
    if opened is None:
        checkpoint = open_to_use(options.checkpoint, options.arch, options.image_size, options.backbone, is_baseline)
    else:
        checkpoint = replace(opened, config=at_eval_size(opened.config, options.image_size or opened.config.eval_size))
    c, is_run = checkpoint.config, checkpoint.kind == "run"
    if options.neighbours and not inputs.are_images(c):
        raise UserError(f"{flag('neighbours')} shows images, and this backbone takes other inputs: leave it out")

    untrained, device = options.random_init or (options.initial and not c.init), utils.use_device(options.device)
    backbone = utils.place(_backbone(checkpoint, options, untrained), device)
    data, name, config, history = _labelled_data(options, checkpoint)
    if measures_statistics(options, c):
        linear_eval.measure_statistics(linear_eval.Task(backbone, config, options), data.train)
    answered = history.answered_clusters(data.train)
    data = replace(data, train=data.train[stratified(data.train.labels, options.label_fraction, options.seed)])
    origin = {"method": c.method if is_run else None, "seed": c.seed if is_run else None}
    origin |= {"checkpoint": str(options.checkpoint), "step": checkpoint.step}
    return Task(backbone, config, options, data, name, history, answered, untrained, origin)


def measures_statistics(options: Options, config: FullConfig) -> bool:
    """Untrained batch norm that has seen the data makes a stronger baseline for kNN, and a weaker one for a probe."""
    return options.random_init and options.mode == "knn" and not is_custom(config.arch)


def _backbone(checkpoint: Checkpoint, options: Options, untrained: bool) -> Any:
    c, is_run = checkpoint.config, checkpoint.kind == "run"
    # No seed gives a custom network its first weights again, so its run keeps them.
    takes_initial = (options.initial or options.random_init) if is_custom(c.arch) else options.initial and c.init
    if not is_run and (options.initial or takes_initial):
        which = flag("initial") if options.initial else f"{flag('random_init')} of your own network"
        raise UserError(f"{which} is for a run, and {checkpoint.path} is none: leave it out")
    if options.random_init and c.init:
        console.warn(f"this run began from pretrained weights, so random ones are no baseline: use {flag('initial')}")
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
        raise UserError(f"{checkpoint.path} does not say which data it is for: add {flag('data')}")
    given, pooled = checkpoint.config.data if options.data is None else options.data, bool(options.folds)
    name = locate(given)
    config = flags.with_data_flags(checkpoint.config, options, name in (checkpoint.config.data, checkpoint.eval_data))
    config, holdout = with_eval_transform(config, options.eval_transform), config.holdout or FullConfig.holdout

    items = Reader.of(replace(config, holdout=holdout), options).read(given, must_compare=pooled)
    history = checkpoint.history_on(items, name)
    data = split(items, history, holdout, pooled=pooled, group_similar=config.group_similar)
    survey.warn_if_random(items)
    _check_unseen(history, data, checkpoint, name, pooled)
    check_labelled(data, pooled)

    if inputs.decodes_images(config):
        span = survey.span_of(data.train)
        if (found := survey.range_for(data.train, span, config)) != config.pixel_range:
            config = replace(config, pixel_range=found, found_pixel_range=True)
        survey.check_range(span, config)
        if checkpoint.kind in ("hub", "foreign") and "ignore_alpha" not in options:  # ours have decided
            survey.refuse_unclear_alpha(data.train)
        survey.warn_of_cut_edges(data.train if pooled else data.test, config)
        data = data.map(partial(survey.ready, pixel_range=config.pixel_range))
    return data, name, config, history


def _check_unseen(history: History, data: Splits, checkpoint: Checkpoint, name: str, pooled: bool) -> None:
    """What the split cannot see to: items that have been changed, and cross-validation, which tests on everything."""
    known, labelled = history.everything(), data.train.labelled()
    may_be_its_data = len(known) and FROM_PYTHON in (name, checkpoint.config.data)
    if may_be_its_data and not any(among(part, known).any() for part in (data.train, data.test)):
        console.warn(
            "the model knows none of these items. If they are its training items in another form, it is tested on "
            "some that it has seen: give the data as it was, and change it with an eval_transform"
        )
    if pooled and among(labelled, history.labelled).any():
        fix = f"leave {flag('folds')} out, or give the weights that it began with"
        raise UserError(f"{checkpoint.path} may have learnt from some of these labels, so they cannot test it: {fix}")
    if pooled and history.incomplete:
        console.warn("this model does not record all the files that it trained on, so some may be among those tested")
    if pooled and (history.has_trained_on(labelled) & ~among(labelled, history.taught)).any():
        console.warn(
            "this backbone trained on some of these images, though not on their labels. So the figure is for images "
            "like those that it has seen, such as the rest of this data, and new ones may score lower"
        )


def _check_options(options: Options) -> None:
    knn = flag("mode", "knn")
    if options.initial and options.random_init:
        raise UserError(f"{flag('initial')} and {flag('random_init')} are two baselines: give one")
    if options.save and options.mode == "knn":
        raise UserError(f"{knn} makes no classifier to save: use {flag('mode', 'linear')}, sgd or finetune")
    linear_eval.check_options(options)
    if options.features == "projection" and (options.save or options.mode == "finetune"):
        raise UserError(f"{flag('features', 'projection')} is for measuring, and a classifier has no such head")
    if options.folds and options.label_fraction < 1:
        raise UserError(f"{flag('folds')} uses all the labels: leave {flag('label_fraction')} out")
    if options.folds and options.neighbours:
        raise UserError(f"{flag('neighbours')} needs one test split, and {flag('folds')} has several: leave one out")
    if utils.is_first_process():  # of a program under torchrun, the only one that writes
        check_new_files(options.save, options.neighbours, options.confusion, options.errors)
