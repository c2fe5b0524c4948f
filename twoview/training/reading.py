"""A run's data: what it trains on, what its monitor tests on, and the history that keeps the two apart."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from twoview.cli import Options
from twoview.data import inputs, legacy, survey
from twoview.data.history import History, among, keys_of
from twoview.data.images import is_path
from twoview.data.items import Items
from twoview.data.readers import Reader, locate
from twoview.data.splitting import Splits, check_labelled, reserved_in, split
from twoview.full_config import FullConfig
from twoview.training.start import Start
from utils import UserError


@dataclass(frozen=True)
class Data:
    splits: Splits  # to train on
    labelled: Splits  # for the monitor and the verdict: those of --eval-data, or the same again
    eval_data: str | None  # its name
    earlier: History  # the model's, before this run
    first_items: Items  # from before the split, to try custom transforms on
    span: survey.Range | None  # of the training images that are not 8-bit

    @property
    def train(self) -> Items:
        return self.splits.train

    @cached_property
    def history(self) -> History:
        return self.earlier.after(self.splits.used)

    def unlabelled(self) -> np.ndarray:
        """Which training items have no label, here or in --eval-data, and are in no cluster with one that has."""
        has_label = among(self.train, keys_of(self.labelled.train.labelled())) | (self.train.labels.numpy() >= 0)
        return ~np.isin(self.train.clusters, self.train.clusters[has_label])

    def ready_for(self, config: FullConfig) -> Self:
        """With the run's pixel range, and in memory if the images are small."""
        splits, labelled = self.splits, self.labelled
        if inputs.decodes_images(config):
            splits = labelled = _decoded(splits, self.span, config)
            if self.eval_data:
                labelled = _decoded(self.labelled, survey.span_of(self.labelled.train), config)
        if config.unlabelled_only:
            train = splits.train[replace(self, splits=splits).unlabelled()]
            splits = replace(splits, train=train, used=replace(splits.used, trained=np.unique(keys_of(train))))
        if config.custom_input == "eval_transform" and not self.train.transforms.eval_transform:
            labelled = replace(labelled, test=labelled.test[:0])  # nothing can be evaluated
        if config.audio:
            splits = replace(splits, train=inputs.Audio(config).windows(splits.train))
        if len(splits.train) < 2:
            raise UserError(f"{config.data} leaves {len(splits.train)} items to train on, beside any test: add others")
        return replace(self, splits=splits, labelled=labelled)


def _decoded(splits: Splits, span: survey.Range | None, config: FullConfig) -> Splits:
    survey.check_range(span, config)
    is_settled = splits.train.options.range_of_type  # as it is for a run of an earlier release
    pixel_range = config.pixel_range if is_settled else survey.range_for(splits.train, span, config)
    return splits.map(lambda items: survey.ready(replace(items, is_reread=True), pixel_range))


def read_data(start: Start, options: Options) -> Data:
    asked, resumed = start.asked, start.checkpoint
    reader, monitors = Reader.of(asked, options), Reader.of(replace(asked, holdout=FullConfig.holdout), options)
    if resumed:
        reader, monitors = (replace(each, run_folder=options.out) for each in (reader, monitors))
        reader, monitors = legacy.reader_of_a_run(reader), legacy.reader_of_a_run(monitors, for_monitor=True)
    elif start.given.get("recipe") == "imagenet" and "holdout" not in start.given and not start.like:
        reader = replace(reader, may_hold_out=False)
    eval_data = None if start.eval_data is None else locate(start.eval_data)

    other = None if eval_data is None else monitors.read(start.eval_data)
    weights = [each for each in (resumed, start.init, start.teacher and start.teacher.checkpoint) if each]
    has_a_test_to_keep = any(len(each.seen.held_out) for each in weights)
    has_a_test_to_keep |= other is not None and not (resumed or other.goes_by_name)
    is_the_same = start.data is start.eval_data or (is_path(start.data) and asked.data == eval_data)
    items = other if other is not None and is_the_same and not resumed else reader.read(start.data, has_a_test_to_keep)
    history = legacy.recognising(resumed.seen, items) if resumed else _inherited_history(start, items)
    if resumed:
        items = legacy.as_the_run_had_them(items, history, asked, str(resumed.data_fingerprint))

    labelled, split_up = None, partial(split, prefer_val=True, group_similar=asked.group_similar)
    if other is not None:  # its test items may lie among the training data too
        history = legacy.recognising(history, other)
        has_its_test = resumed and among(other, history.held_out).any()
        labelled = split_up(other, history, FullConfig.holdout, may_grow=not has_its_test)
        if options.eval_data is not None or not resumed:  # a stopped run goes on, even if its monitor cannot
            check_labelled(labelled)
        if not resumed:
            history = replace(history, held_out=np.union1d(history.held_out, labelled.used.held_out))
    reserved = reserved_in(items, history, other if asked.group_similar and not resumed else None)
    splits = split_up(items, history, asked.holdout, reserved=reserved, may_grow=not resumed)

    first_items = replace(items[np.arange(min(len(items), 160))], thumbnails=None)
    span = None if asked.audio else survey.span_of(splits.train)
    return Data(splits, labelled or splits, eval_data, history, first_items, span)


def _inherited_history(start: Start, items: Items) -> History:
    """All that the initial weights and the teacher have seen. On the same data, --like gives its test too."""
    history, like, asked = History(), start.like, start.asked
    for each in start.init, start.teacher and start.teacher.checkpoint:
        history |= each.history_on(items, asked.data) if each else History()
    if like and (asked.data, asked.holdout) == (like.config.data, like.config.holdout):
        theirs = like.history_on(items, asked.data)
        history |= History(held_out=theirs.held_out, oldest_format=theirs.oldest_format)
    return history
