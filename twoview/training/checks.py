"""Settings that cannot go together, or do not suit the data, the processes or a resumed run."""

import os
from typing import Any

from networks import AUDIO_BACKBONES, VITS
from twoview import console
from twoview.console import flag
from twoview.flags import check_pixel_range, image_archs, is_hub_name
from twoview.full_config import RELEASED_SETTINGS, FullConfig, all_recipes, class_for, from_recipe
from twoview.weights.checkpoint import Checkpoint
from twoview.weights.custom_backbone import is_custom
from utils import UserError


def check_given(c: FullConfig, given: dict[str, Any]) -> None:
    """What the user's settings alone show, so that it is refused before any data is read."""
    if "recipe" in given or not any(method == c.method for _, method in all_recipes()):
        from_recipe(c.method, c.recipe)
    if c.is_a("distill") != bool(c.teacher):
        refusal = f"{c.method} takes no --teacher: leave --method out"
        raise UserError(refusal if c.teacher else "distill needs a --teacher")
    if c.teacher and "embedding_dim" in given:
        raise UserError("the student's head is as wide as the teacher's features: leave --embedding-dim out")
    for name in (name for name in given if c.audio and not c.reads(name)):
        raise UserError(f"{flag(name)} has no meaning for {c.method}: leave it out")
    check_pixel_range(c.pixel_range)


def own_settings(method: str, given: dict[str, Any]) -> dict[str, Any]:
    """Without those of other relatives, which are harmless in a sweep over methods."""
    known = class_for(method).__dataclass_fields__
    for name in (name for name in given if name not in known):
        if name in ("sample_rate", "window", "steps_ahead") or "window" in known:
            raise UserError(f"{flag(name)} has no meaning for {method}: leave it out")
        console.warn(f"{flag(name)} is not a setting of {method}", once=name)
    return {name: value for name, value in given.items() if name in known}


def check_combination(c: FullConfig, given: dict[str, Any]) -> None:
    if is_custom(c.arch) and not c.reads("head_norm"):
        raise UserError(f"{c.method} looks inside its backbone, so that must be one of ours")
    if c.arch in AUDIO_BACKBONES and not c.audio:
        raise UserError(f"{c.method} cannot use {flag('arch', c.arch)}: choose from {', '.join(image_archs())}")
    if c.patch_size and is_hub_name(c.arch):
        raise UserError(f"--patch-size is for {', '.join(VITS)}, and the backbone is {c.arch}: leave it out")
    c.check(given)
    if (c.trained_blocks or c.freeze_statistics) and not (c.init or is_custom(c.arch)):
        console.warn("part of the backbone is frozen, and with no --init that part stays random")


def check_micro_batches(c: FullConfig, processes: int) -> None:
    """Refuse a size that would leave an image alone, or make the result depend on the number of processes."""
    shard, micro = c.batch_size // processes, flag("micro_batch_size", c.micro_batch_size)
    if c.micro_batch_size and shard < 2:
        raise UserError(f"{processes} processes cannot share {flag('batch_size', c.batch_size)}: use {2 * processes}")
    if c.micro_batch_size == 2 and shard % 2:
        raise UserError(f"{micro} leaves one image alone, and batch norm needs two: use 3 or more")
    if processes > 1 and c.micro_batch_size and shard % c.micro_batch_size and not c.uneven_micro_batches:
        works = max(size for size in range(1, min(shard, c.micro_batch_size) + 1) if shard % size == 0)
        fix = f"use {works if works > 1 else shard}, or the result would depend on the number of processes"
        raise UserError(f"{micro} does not divide each process's {shard} images: {fix}")


def check_unchanged(saved: FullConfig, given: dict[str, Any]) -> None:
    """Refuse settings that would change a resumed experiment. (Data may move, and is checked by its fingerprint.)"""
    if changed := [f"{flag(name, given[name])} (it has {getattr(saved, name)})" for name in changes(saved, given)]:
        fix = "To train for longer or otherwise, use a new --out with this run as --like and as --init"
        raise UserError(f"--resume cannot change the run to {', '.join(changed)}: drop that. {fix}")


def changes(saved: FullConfig, given: dict[str, Any]) -> list[str]:
    names = (name for name in given if name != "data" and hasattr(saved, name))
    return [name for name in names if getattr(saved, name) not in _spellings(given[name])]


def _spellings(value: Any) -> list[Any]:
    """What the value may have stood for at the start. A resumed run needs no folder of weights, so one may be gone."""
    if not isinstance(value, str):
        return [value]
    folder = os.path.realpath(os.path.expanduser(value.removeprefix("hf:")))
    return [value, f"hf:{folder}" if value.startswith("hf:") else os.path.join(folder, "checkpoint.pt")]


def check_alike(run: Checkpoint, like: FullConfig, given: dict[str, Any]) -> None:
    """Refuse a --like that would change a resumed run. Some of its settings came from its data and its weights."""
    c, found = run.config, {*RELEASED_SETTINGS, "pixel_range", "custom_views", "custom_input", "item_form", *given}
    found |= {"holdout"} if run.eval_data else set()
    found |= {"embedding_dim", "unlabelled_only"} if c.teacher else set()
    if c.init or "arch" in given:
        found |= {"arch", "small_stem", "patch_size", "heads", "stem_padding", "mean", "std", "ignore_alpha"}
        found |= {"image_size", "eval_size", "eval_resize"}
    check_unchanged(c, {name: value for name, value in like.in_use().items() if name not in found})


def check_same_views(saved: FullConfig, custom_views: str | None) -> None:
    then, now = (str(views) for views in (saved.custom_views, custom_views))
    if now != then and (saved.data_rules >= 4 or now.split(",")[0] != then.split(",")[0]):  # format 3 tried other items
        raise UserError(
            f"--resume cannot change the data or the views, which were {saved.custom_views or 'ours'} and are "
            f"now {custom_views or 'ours'}: give twoview.pretrain the run's own data and transform"
        )
