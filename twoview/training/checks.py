"""Settings that cannot go together, or do not suit the data, the processes or a resumed run."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim.optimizer import register_optimizer_step_pre_hook

from config import AUDIO_ARCHS, IMAGE_ARCHS, RELEASED_SETTINGS, Config, from_recipe
from networks import HOP, VITS, is_hub_name
from twoview import console
from twoview.console import flag
from twoview.flags import check_pixel_range
from twoview.training import code
from twoview.weights.checkpoint import Checkpoint
from twoview.weights.custom_backbone import is_custom
from utils import UserError

_MAX_WEIGHTS = 2**31


def check_given(c: Config, given: dict[str, Any]) -> None:
    """What the user's settings alone show, so that it is refused before any data is read."""
    if "recipe" in given:
        from_recipe(c.method, c.recipe)
    if c.is_a("distill") != bool(c.teacher):
        refusal = f"{c.method} takes no {flag('teacher')}: leave {flag('method')} out"
        raise UserError(refusal if c.teacher else f"distill needs a {flag('teacher')}")
    if c.teacher and "embedding_dim" in given:
        raise UserError(f"the student's head is as wide as the teacher's features: leave {flag('embedding_dim')} out")
    for name in given:
        if not c.reads(name) and not code.may_read(c.method, name):
            if c.audio or Config(method="cpc").reads(name):
                raise UserError(f"{flag(name)} has no meaning for {c.method}: leave it out")
            as_given = flag(name, False if given[name] is False else None)
            console.warn(f"{as_given} has no effect on {c.method}")  # harmless in a sweep over methods
    check_pixel_range(c.pixel_range)
    if c.jitter[3] > 0.5:
        raise UserError(f"the hue range in {flag('jitter')} is {c.jitter[3]}: use at most 0.5, which is half a turn")


def check_combination(c: Config, given: dict[str, Any]) -> None:
    archs = AUDIO_ARCHS if c.audio else IMAGE_ARCHS
    if is_custom(c.arch) and not c.reads("head_norm"):
        raise UserError(f"{c.method} looks inside its backbone, so that must be one of {', '.join(archs)}")
    if c.arch not in archs and not ((is_hub_name(c.arch) or is_custom(c.arch)) and c.reads("head_norm")):
        raise UserError(f"{c.method} cannot use {flag('arch', c.arch)}: choose from {', '.join(archs)}")
    if c.arch in VITS and c.is_a("dim"):
        raise UserError(f"dim needs a convolutional backbone, and not {c.arch}: leave {flag('arch')} out")
    if not c.head_layers and (c.is_a("dim") or c.is_a("byol")):
        raise UserError(f"{c.method} needs a head with layers: use {flag('head_layers', 1)} or more")
    if c.blur_kernel and (c.blur_kernel % 2 == 0 or c.blur_kernel > c.image_size):
        raise UserError(f"{flag('blur_kernel', c.blur_kernel)} must be odd, and at most {flag('image_size')}")
    if c.small_stem and not c.arch.startswith("resnet"):
        raise UserError(f"{flag('small_stem')} is for ResNets, and the backbone is {c.arch}: leave it out")
    if c.patch_size and c.arch not in VITS and not is_custom(c.arch):
        raise UserError(f"{flag('patch_size')} is for {', '.join(VITS)}, and the backbone is {c.arch}: leave it out")
    for name in ("image_size", "eval_size", "local_size") if c.patch_size or c.arch in VITS else ():
        if (size := getattr(c, name)) and size % c.patch:
            raise UserError(f"{flag(name, size)} is not whole patches of {c.patch} px: use {c.in_whole_patches(size)}")
    for name in "local_crop", "masked_fraction":
        if (limits := getattr(c, name))[0] > limits[1]:
            raise UserError(f"{flag(name, limits)} is empty: give the lower fraction first")
    if c.local_views and c.local_size and c.local_size > c.image_size:
        raise UserError(f"{flag('local_size', c.local_size)} exceeds the full-size views: use {c.image_size} or less")
    for name in "prototypes", "queue_size":
        if c.reads(name) and getattr(c, name) * c.embedding_dim > _MAX_WEIGHTS:
            raise UserError(f"{flag(name)} x {flag('embedding_dim')} is past the limit of {_MAX_WEIGHTS:,}: lower one")
    if sum(a * b for a, b in pairwise([2048, *c.head_widths, c.predictor_dim])) > _MAX_WEIGHTS:
        fix = f"lower {flag('hidden_dim')} or {flag('embedding_dim')}"
        raise UserError(f"the heads pass the limit of {_MAX_WEIGHTS:,} weights: {fix}")
    if c.eval_size > c.eval_resize:
        resize = flag("eval_resize", c.eval_resize)
        raise UserError(f"{resize} is less than the central square: use {c.eval_size} or more")
    if c.audio and c.window // HOP <= c.steps_ahead:
        least = HOP * (c.steps_ahead + 1)
        raise UserError(f"{flag('window')} is too short to predict {c.steps_ahead} frames: use {least} or more")
    _warn_of_idle_settings(c, given)


def _warn_of_idle_settings(c: Config, given: dict[str, Any]) -> None:
    if (c.trained_blocks or c.freeze_statistics) and not (c.init or is_custom(c.arch)):
        console.warn(f"part of the backbone is frozen, and with no {flag('init')} that part stays random")
    for name in "embedding_scale", "embedding_shift":
        if given.get(name) and not c.embedding_norm:
            console.warn(f"{flag(name)} has no effect without {flag('embedding_norm')}")
    if "adam_beta1" in given and c.optimizer not in ("adam", "adamw"):
        console.warn(f"{flag('adam_beta1')} has no effect on {flag('optimizer', c.optimizer)}")
    if given.get("lr_in_momentum") and c.optimizer != "lars":
        console.warn(f"{flag('lr_in_momentum')} has no effect on {flag('optimizer', c.optimizer)}")
    if c.reads("bn_groups") and c.bn_groups == 1 and (c.head_norm or not c.freeze_statistics):
        console.warn(f"with {flag('bn_groups', 1)} the shuffle does nothing, and batch statistics can give a key away")
    if {"local_size", "local_crop", "local_solarize_prob"} & set(given) and c.reads("views") and not c.local_views:
        console.warn(f"the settings of small crops have no effect without {flag('local_views')}")
    if "first_teacher_temperature" in given and not c.teacher_warmup_epochs:
        console.warn(f"{flag('first_teacher_temperature')} has no effect without {flag('teacher_warmup_epochs')}")


def check_shards(c: Config, processes: int) -> None:
    """Refuse a batch that the processes, the batch-norm groups or the micro-batches cannot share."""
    parts, who, least = processes, f"{processes} processes", 2 if c.micro_batch_size else 1
    if c.reads("bn_groups"):
        if c.bn_groups % processes:
            works = math.ceil(c.bn_groups / processes) * processes
            raise UserError(f"{who} cannot share {flag('bn_groups', c.bn_groups)}: use {works} or {works + processes}")
        parts, who, least = c.bn_groups, flag("bn_groups", c.bn_groups), 2  # batch norm needs two images
    if c.batch_size % parts or c.batch_size < least * parts:
        works = max(c.batch_size // parts, least) * parts
        raise UserError(f"{who} cannot share {flag('batch_size', c.batch_size)}: use {works} or {works + parts}")
    shard, micro = c.batch_size // processes, flag("micro_batch_size", c.micro_batch_size)
    if c.micro_batch_size == 2 and shard % 2:
        raise UserError(f"{micro} leaves one image alone, and batch norm needs two: use 3 or more")
    if processes > 1 and c.micro_batch_size and shard % c.micro_batch_size and not c.uneven_micro_batches:
        works = max(size for size in range(1, min(shard, c.micro_batch_size) + 1) if shard % size == 0)
        raise UserError(
            f"{micro} does not divide each process's {shard} images, so the result would depend on the number of "
            f"processes: use {works if works > 1 else shard}"
        )


def check_data_size(c: Config, n: int) -> None:
    """Refuse a batch, and warn of a queue, that n training items cannot fill."""
    if n < 2:
        raise UserError(f"{c.data} leaves {n} items to train on, beside any that are kept for testing: add others")
    if n < c.batch_size:
        raise UserError(f"{flag('batch_size', c.batch_size)} is more than the {n} training items: use {n} or less")
    if c.reads("queue_size") and n < c.queue_size:
        queue = flag("queue_size", c.queue_size)
        console.warn(f"{queue} exceeds the {n} images, so each is its own negative: try {n // 4 or 1}")


def check_unchanged(saved: Config, given: dict[str, Any]) -> None:
    """Refuse settings that would change a resumed experiment. (Data may move, and is checked by its fingerprint.)"""
    if changed := [f"{flag(name, given[name])} (it has {getattr(saved, name)})" for name in changes(saved, given)]:
        raise UserError(
            f"{flag('resume')} cannot change the run to {', '.join(changed)}: drop that. To train for longer or "
            f"otherwise, use a new {flag('out')}, with this run as {flag('like')} for its settings and as "
            f"{flag('init')} for its weights"
        )


def changes(saved: Config, given: dict[str, Any]) -> list[str]:
    return [name for name in given if name != "data" and getattr(saved, name) not in _spellings(given[name])]


def _spellings(value: Any) -> list[Any]:
    """What the value may have stood for at the start. A resumed run needs no folder of weights, so one may be gone."""
    if not isinstance(value, str):
        return [value]
    folder = os.path.realpath(os.path.expanduser(value.removeprefix("hf:")))
    return [value, f"hf:{folder}" if value.startswith("hf:") else os.path.join(folder, "checkpoint.pt")]


def check_alike(run: Checkpoint, like: Config, given: dict[str, Any]) -> None:
    """Refuse a --like that would change a resumed run. Some of its settings came from its data and its weights."""
    c, found = run.config, {*RELEASED_SETTINGS, "pixel_range", "custom_views", "custom_input", "item_form", *given}
    found |= {"holdout"} if run.eval_data else set()
    found |= {"embedding_dim", "unlabelled_only"} if c.teacher else set()
    if c.init or "arch" in given:
        found |= {
            "arch",
            "small_stem",
            "patch_size",
            "mean",
            "std",
            "ignore_alpha",
            "image_size",
            "eval_size",
            "eval_resize",
        }
    check_unchanged(c, {name: value for name, value in like.in_use().items() if name not in found})


@contextmanager
def refusing_unsaved_optimizers(saved: Callable[[], list[Any]], step: Callable[[], int]) -> Iterator[None]:
    """One that carries its state from step to step, and that no checkpoint holds, would make a resumed run another."""
    first_steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
    thread = threading.current_thread()

    def check(optimizer: Any, *arguments: Any) -> None:
        if threading.current_thread() is not thread or optimizer in saved():
            return
        is_wrapped = any(getattr(each, "state", None) is optimizer.state for each in saved())
        if first_steps.setdefault(optimizer, step()) != step() and any(optimizer.state.values()) and not is_wrapped:
            raise UserError(
                f"a second optimiser, {type(optimizer).__name__}, would not be saved: after making it, add "
                "model.keep(second=that_optimiser), or self.keep in a method"
            )

    with register_optimizer_step_pre_hook(check):
        yield


def check_same_views(saved: Config, custom_views: str | None) -> None:
    if custom_views != saved.custom_views:
        raise UserError(
            f"{flag('resume')} cannot change the data or the views, which were {saved.custom_views or 'ours'} and are "
            f"now {custom_views or 'ours'}: give twoview.pretrain the run's own data and transform"
        )
