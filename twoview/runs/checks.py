"""Settings that cannot go together, or do not suit the data or the processes."""

import math
from dataclasses import asdict
from itertools import pairwise
from typing import Any

from config import AUDIO_ARCHS, IMAGE_ARCHS, Config
from networks import HOP, is_hub_name
from twoview import console
from twoview.flags import check_pixel_range, flag
from twoview.weights.own_backbone import is_own
from utils import UserError

_MAX_WEIGHTS = 2**31


def check_combination(c: Config, given: dict[str, Any]) -> None:
    archs = AUDIO_ARCHS if c.audio else IMAGE_ARCHS
    if is_own(c.arch) and not c.reads("head_norm"):
        raise UserError(f"{c.method} looks inside its backbone, so that must be one of {', '.join(archs)}")
    if c.arch not in archs and not ((is_hub_name(c.arch) or is_own(c.arch)) and c.reads("head_norm")):
        raise UserError(f"{c.method} cannot use --arch {c.arch}: choose from {', '.join(archs)}")
    if c.is_a("distill") != bool(c.teacher):
        raise UserError(
            f"{c.method} takes no --teacher: leave --method out" if c.teacher else "distill needs a --teacher"
        )
    if c.teacher and "embedding_dim" in given:
        raise UserError("the student's head is as wide as the teacher's features: leave --embedding-dim out")
    for name in given:
        if not c.reads(name):
            if c.audio or Config(method="cpc").reads(name):
                raise UserError(f"{flag(name)} has no meaning for {c.method}: leave it out")
            console.warn(f"{flag(name)} has no effect on {c.method}")  # harmless in a sweep over methods
    if (c.trained_blocks or c.freeze_statistics) and not c.init:
        console.warn("part of the backbone is frozen, and with no --init that part stays random")
    for name in "embedding_scale", "embedding_shift":
        if given.get(name) and not c.embedding_norm:
            console.warn(f"{flag(name)} has no effect without --embedding-norm")
    if "adam_beta1" in given and c.optimizer not in ("adam", "adamw"):
        console.warn(f"--adam-beta1 has no effect on --optimizer {c.optimizer}")
    if given.get("lr_in_momentum") and c.optimizer != "lars":
        console.warn(f"--lr-in-momentum has no effect on --optimizer {c.optimizer}")
    if c.reads("bn_groups") and c.bn_groups == 1 and (c.head_norm or not c.freeze_statistics):
        console.warn("with --bn-groups 1 the shuffle does nothing, and batch statistics can give a query's key away")
    if c.blur_kernel and (c.blur_kernel % 2 == 0 or c.blur_kernel > c.image_size):
        raise UserError(f"--blur-kernel is {c.blur_kernel}: use an odd number of at most --image-size")
    if c.small_stem and not c.arch.startswith("resnet"):
        raise UserError(f"--small-stem is for ResNets, and the backbone is {c.arch}: leave it out")
    check_pixel_range(c.pixel_range)
    if c.local_crop[0] > c.local_crop[1]:
        raise UserError(f"--local-crop {c.local_crop[0]:g} {c.local_crop[1]:g} is empty: give the lower fraction first")
    if c.local_views and c.local_size and c.local_size > c.image_size:
        raise UserError(f"--local-size {c.local_size} exceeds the full-size views: use {c.image_size} or less")
    if {"local_size", "local_crop", "local_solarize_prob"} & set(given) and c.reads("views") and not c.local_views:
        console.warn("the settings of small crops have no effect without --local-views")
    if "first_teacher_temperature" in given and not c.teacher_warmup_epochs:
        console.warn("--first-teacher-temperature has no effect without --teacher-warmup-epochs")
    if c.reads("prototypes") and c.prototypes * c.embedding_dim > _MAX_WEIGHTS:
        raise UserError(f"--prototypes x --embedding-dim is past the limit of {_MAX_WEIGHTS:,} numbers: lower one")
    if c.reads("queue_size") and c.queue_size * c.embedding_dim > _MAX_WEIGHTS:
        raise UserError(f"--queue-size x --embedding-dim is past the limit of {_MAX_WEIGHTS:,} numbers: lower one")
    if sum(a * b for a, b in pairwise([2048, *c.head_widths, c.predictor_dim])) > _MAX_WEIGHTS:
        raise UserError(f"the heads pass the limit of {_MAX_WEIGHTS:,} weights: lower --hidden-dim or --embedding-dim")
    if c.jitter[3] > 0.5:
        raise UserError(f"the hue range in --jitter is {c.jitter[3]}: use at most 0.5, which is half a turn")
    if c.eval_size > c.eval_resize:
        raise UserError(f"--eval-resize {c.eval_resize} is less than the central square: use {c.eval_size} or more")
    if c.audio and c.window // HOP <= c.steps_ahead:
        least = HOP * (c.steps_ahead + 1)
        raise UserError(f"--window is too short to predict {c.steps_ahead} frames: use {least} or more")


def check_shards(c: Config, processes: int) -> None:
    """Refuse a batch that the processes, the batch-norm groups or the micro-batches cannot share."""
    parts, who, least = processes, f"{processes} processes", 2 if c.micro_batch_size else 1
    if c.reads("bn_groups"):
        if c.bn_groups % processes:
            works = math.ceil(c.bn_groups / processes) * processes
            raise UserError(f"{who} cannot share --bn-groups {c.bn_groups}: use {works} or {works + processes}")
        parts, who, least = c.bn_groups, f"--bn-groups {c.bn_groups}", 2  # batch norm needs two images
    if c.batch_size % parts or c.batch_size < least * parts:
        works = max(c.batch_size // parts, least) * parts
        raise UserError(f"{who} cannot share --batch-size {c.batch_size}: use {works} or {works + parts}")
    if c.micro_batch_size == 2 and c.batch_size // processes % 2:
        raise UserError("--micro-batch-size 2 leaves one image alone, and batch norm needs two: use 3 or more")
    shard = c.batch_size // processes
    if processes > 1 and c.micro_batch_size and shard % c.micro_batch_size and c.data_rules > 2:
        works = max(size for size in range(1, min(shard, c.micro_batch_size) + 1) if shard % size == 0)
        raise UserError(
            f"--micro-batch-size {c.micro_batch_size} does not divide each process's {shard} images, so the result "
            f"would depend on the number of processes: use {works if works > 1 else shard}"
        )


def check_data_size(c: Config, n: int) -> None:
    """Refuse a batch, and warn of a queue, that n training items cannot fill."""
    if n < c.batch_size:
        raise UserError(f"--batch-size {c.batch_size} is more than the {n} training items: use {n} or less")
    if c.reads("queue_size") and n < c.queue_size:
        console.warn(
            f"--queue-size {c.queue_size} exceeds the {n} images, so each is its own negative: try {n // 4 or 1}"
        )


def check_unchanged(saved: Config, given: dict[str, Any]) -> None:
    """Refuse flags that would change a resumed experiment. (Data may move, and is checked by its fingerprint.)"""
    was = asdict(saved)
    if given.get("own_views", saved.own_views) != saved.own_views:
        raise UserError(
            f"--resume cannot change the data or the views, which were {saved.own_views or 'ours'} and are now "
            f"{given['own_views'] or 'ours'}: give the run's own data and transform, or use a new --out"
        )
    changed = [f"{flag(k)} {v} (it has {was[k]})" for k, v in given.items() if k != "data" and v != was[k]]
    if changed:
        raise UserError(
            f"--resume cannot change the run to {', '.join(changed)}: drop that. To train for longer or otherwise, "
            "use a new --out with --like RUN for this run's settings and --init RUN for its weights"
        )
