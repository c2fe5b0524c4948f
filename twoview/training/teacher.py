"""Distillation's teacher: opening it, and its features of the training images, which the run's folder keeps."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from config import Config
from twoview import console, distributed, hardware
from twoview.console import flag
from twoview.data import inputs
from twoview.data.items import Items
from twoview.evaluation import features
from twoview.weights.checkpoint import TEACHER, Checkpoint, open_checkpoint
from twoview.weights.custom_backbone import is_custom
from twoview.weights.loading import load_backbone
from twoview.weights.tensors import load_tensors, save_tensors
from utils import UserError

TARGETS = "targets.pt"


class Teacher(NamedTuple):
    checkpoint: Checkpoint
    backbone: Any


def open_teacher(config: Config) -> Teacher:
    """With its own preprocessing, and by default at its own size."""
    checkpoint = open_checkpoint(str(config.teacher), config.teacher_arch, config.teacher_size)
    theirs = checkpoint.config
    if not inputs.are_images(theirs) or is_custom(theirs.arch):
        raise UserError(f"the teacher {config.teacher} is for audio, or needs your code: use a network for images")
    if theirs.pixel_range and config.pixel_range not in (None, theirs.pixel_range):
        fix = flag("pixel_range", theirs.pixel_range)
        raise UserError(f"the teacher knows images by another range than the student: give {fix}")
    return Teacher(replace(checkpoint, model={}, optimizer=None), load_backbone(checkpoint))


def targets(folder: Path, train: Items, device: torch.device, workers: int, opened: Teacher | None) -> Tensor:
    """A row for each training item, from the run's folder; or else from its teacher, and then kept there."""
    path = folder / TARGETS
    kept = distributed.on_rank_zero(lambda: load_tensors(path)["features"] if path.exists() else None)
    if kept is not None:
        return kept
    checkpoint = opened.checkpoint if opened else distributed.on_rank_zero(lambda: open_checkpoint(folder / TEACHER))
    backbone = hardware.place(opened.backbone if opened else load_backbone(checkpoint), device)
    console.print0(f"The teacher sees each of the {len(train):,} images once, at {checkpoint.config.eval_size} px")
    vectors, readable = features.in_shards(features.embed_frozen, backbone, train, checkpoint.config, workers)
    features.check_finite(vectors)
    if len(readable) == 0:
        raise UserError(f"no training file in {train.title} can be read: see the warnings above")
    kept = vectors.mean(dim=0).repeat(len(train), 1)  # so an unreadable file's centred target is 0, and pulls nowhere
    kept[readable] = vectors
    distributed.on_rank_zero(lambda: save_tensors(path, {"features": kept}))
    return kept
