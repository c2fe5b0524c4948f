"""Distillation's teacher: opening it, and its features of the training images, which the run's folder keeps."""

import math
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import utils
from linear_eval import check_finite, in_shards
from twoview import distributed
from twoview.cli import Options
from twoview.console import flag
from twoview.data import inputs
from twoview.data.items import Items
from twoview.evaluation import features
from twoview.full_config import FullConfig, at_eval_size
from twoview.weights.checkpoint import TEACHER, Checkpoint, open_for_all
from twoview.weights.custom_backbone import is_custom
from twoview.weights.loading import load_backbone
from twoview.weights.tensors import load_tensors
from utils import UserError, save_tensors

TARGETS, UNFINISHED_TARGETS = "targets.pt", "targets.partial"
_FIRST_ROWS, _MOST_ROWS = 256, 2**15  # of one stretch of the pass


class Teacher(NamedTuple):
    checkpoint: Checkpoint
    backbone: Any


def open_teacher(config: FullConfig, opened: Checkpoint | None) -> Teacher:
    """With its own preprocessing, and by default at its own size."""
    checkpoint = opened or open_for_all(str(config.teacher), config.teacher_arch, config.teacher_size)
    theirs = at_eval_size(checkpoint.config, config.teacher_size or checkpoint.config.eval_size)
    if is_custom(theirs.arch):
        raise UserError(
            f"{config.teacher} cannot teach, as no file holds your network's code. Add a function that builds it, with "
            "a `width`, to networks.IMAGE_BACKBONES; then give that name as teacher_arch and its state dict as teacher"
        )
    if not inputs.are_images(theirs):
        raise UserError(f"the teacher {config.teacher} does not take images as they are: use a network that does")
    if theirs.pixel_range and config.pixel_range not in (None, theirs.pixel_range):
        fix = flag("pixel_range", theirs.pixel_range)
        raise UserError(f"the teacher knows images by another range than the student: give {fix}")
    return Teacher(replace(checkpoint, config=theirs, model={}, optimizer=None), load_backbone(checkpoint))


def targets(folder: Path, train: Items, device: torch.device, options: Options, opened: Teacher | None) -> Tensor:
    """A row for each training item. It is mapped from the run's file, so a node's processes share one copy."""
    if not utils.on_rank_zero((folder / TARGETS).exists):
        checkpoint = opened.checkpoint if opened else open_for_all(folder / TEACHER)
        backbone = utils.place(opened.backbone if opened else load_backbone(checkpoint), device)
        _embed_the_rest(folder / UNFINISHED_TARGETS, backbone, train, checkpoint.config, options)
        utils.on_rank_zero(lambda: _finish(folder, train))
    with distributed.on_each_node(folder / TARGETS) as path:
        return load_tensors(path, mapped=True)["features"]


def _embed_the_rest(path: Path, backbone: Any, train: Items, config: FullConfig, options: Options) -> None:
    """Append float32 rows to the file, about as often as a run saves. An unreadable image's are NaN."""
    row_bytes = 4 * backbone.width
    done = utils.on_rank_zero(lambda: path.stat().st_size // row_bytes if path.exists() else 0)
    earlier = f"; {done:,} are done" if done else ""
    utils.print0(f"The teacher sees each of the {len(train):,} images once, at {config.eval_size} px{earlier}")

    def append(rows: Tensor) -> None:
        with open(path, "ab") as file:
            file.truncate(done * row_bytes)  # a kill can leave part of a row
            file.write(rows.float().numpy().data)

    count = _FIRST_ROWS * utils.world_size()
    with utils.progress(initial=done, total=len(train), desc="teacher", unit=" images") as bar:
        while len(some := train[done : done + count]):
            start, rows = time.monotonic(), torch.full((len(some), backbone.width), math.nan)
            readable, vectors = in_shards(features.embed_frozen, backbone, some, config, options.workers)
            rows[torch.from_numpy(np.isin(some.index, readable.index))] = check_finite(vectors).cpu()
            utils.on_rank_zero(partial(append, rows))
            done += len(some)
            bar.update(len(some))
            (is_slow,) = utils.maxima(int(time.monotonic() - start > options.save_every / 2))
            count = count if is_slow else min(2 * count, _MOST_ROWS)


def _finish(folder: Path, train: Items) -> None:
    rows = torch.from_numpy(np.fromfile(folder / UNFINISHED_TARGETS, np.float32)).view(len(train), -1)
    if (is_unread := rows[:, 0].isnan()).all():
        (folder / UNFINISHED_TARGETS).unlink()
        raise UserError(f"no training file in {train.title} can be read: see the warnings above")
    rows[is_unread] = 0
    rows[is_unread] = rows.sum(dim=0) / (~is_unread).sum()  # so that such a centred target is 0, and pulls nowhere
    save_tensors(folder / TARGETS, {"features": rows})
    (folder / UNFINISHED_TARGETS).unlink()
