"""A run's settings, resolved once: a recipe or an earlier run's, changed by the weights, the data and the user."""

from dataclasses import replace
from typing import Any

import utils
from config import default_recipe, override
from networks import VITS
from twoview import console
from twoview.cli import Options
from twoview.console import flag, some
from twoview.data import inputs, survey
from twoview.flags import is_hub_name
from twoview.full_config import RELEASED_SETTINGS, FullConfig, all_recipes, from_recipe
from twoview.training import checks, custom
from twoview.training.reading import Data
from twoview.training.start import Start
from twoview.weights import hubs
from twoview.weights.custom_backbone import is_custom
from utils import UserError


def for_run(start: Start, data: Data, options: Options) -> FullConfig:
    return utils.on_rank_zero(lambda: (_resumed if start.checkpoint else _new)(start, data, options))


def _resumed(start: Start, data: Data, options: Options) -> FullConfig:
    config = start.asked
    if config.custom_views or options.transform:
        items = survey.with_range(data.first_items, config.pixel_range)
        with console.quiet():
            checks.check_same_views(config, custom.settings_for(items, config, {})["custom_views"])
    return config


def _new(start: Start, data: Data, options: Options) -> FullConfig:
    given, found = start.given, _found_in_data(start, data)
    wanted = start.from_weights | custom.normalisation_of(options.backbone) | found | given
    is_large = inputs.decodes_images(replace(start.asked, **found)) and survey.are_mostly_large(data.train)
    suited = data.train.source.recipes[is_large]

    base = start.base or from_recipe(start.asked.method, given.get("recipe") or _default_recipe(start, suited))
    is_small = not start.base and base.recipe == "adapt" and suited != "photos"
    wanted = _network(base, wanted, largest=64 if is_small else base.image_size, may_grow=not start.base) | wanted
    if start.base and not {"arch", "image_size"} & set(given) and base.reads("small_stem"):
        wanted = {"small_stem": base.small_stem} | wanted
    is_unknown = is_custom(wanted.get("arch", base.arch)) or found["custom_views"]
    if is_unknown and not start.base and not {"eval_size", "eval_resize"} & set(given):
        wanted["eval_size"] = wanted["image_size"]  # a network that we do not know may take one size alone

    config = override(base, **wanted).for_classes(data.train.classes)
    config = replace(config, unlabelled_only=bool(config.teacher) and _can_spare_the_labelled(data, config))
    checks.check_combination(config, given)
    custom.note_if_from_a_library(options.backbone, config)
    if start.init and start.init.kind == "run" and not start.like:  # which surprises those who want a longer run
        theirs, ours = start.init.config.in_use(), config.in_use()
        unasked = (name for name in theirs if name in ours and name not in (*given, *RELEASED_SETTINGS))
        if changed := [f"{flag(n, ours[n])} (it had {theirs[n]})" for n in unasked if ours[n] != theirs[n]]:
            console.warn(f"--init takes only weights, so this run has {some(changed)}: add {flag('like', config.init)}")
    return config


def _can_spare_the_labelled(data: Data, config: FullConfig) -> bool:
    """A student is tested only on images that it has not seen. So it leaves all the labelled ones, if they are few."""
    if data.labelled.is_the_users or not len(data.labelled.test):
        return False
    count = int(data.unlabelled().sum())
    if count < config.batch_size or count <= (len(data.train) + len(data.splits.test)) / 2:
        return False
    console.note(f"  the student learns from the {count:,} unlabelled images alone, so that every label can test it")
    return True


def _found_in_data(start: Start, data: Data) -> dict[str, Any]:
    """What follows from the items, and from any custom transforms."""
    asked, given = start.asked, start.given
    pixel_range = survey.range_for(data.train, data.span, asked)
    found = custom.settings_for(survey.with_range(data.first_items, pixel_range), asked, given)
    if asked.custom_views and not found["custom_views"]:
        raise UserError("that run's views are your own: give twoview.pretrain its transform")
    if not inputs.decodes_images(replace(asked, **found)):
        return found
    if pixel_range != asked.pixel_range:
        found |= {"pixel_range": pixel_range, "found_pixel_range": True}
    is_settled = start.like or "eval_whole" in given or found["custom_input"]
    if not is_settled and survey.are_mostly_long(data.labelled.train):
        why = "most of the images are long or tall, so evaluation sees them whole"
        console.note(f"  {why}; {flag('eval_whole', False)} crops them")
        found["eval_whole"] = True
    if not (start.like or "ignore_alpha" in given):
        survey.refuse_unclear_alpha(data.train)
    return found


def _network(base: FullConfig, wanted: dict[str, Any], largest: int, may_grow: bool) -> dict[str, Any]:
    """What follows from the backbone: its blueprint, and an image size that it takes.

    That size is the `largest` in whole patches. A hub's network that cannot take it gets its own, if it `may_grow`.
    """
    arch, size = wanted.get("arch", base.arch), wanted.get("image_size")
    is_the_bases = arch == base.arch and (base.arch_config or not is_hub_name(arch))

    def described(size: int) -> dict[str, Any]:
        if is_the_bases and "arch_config" not in wanted:
            return {"arch_config": base.arch_config}
        if not is_hub_name(arch) or "arch_config" in wanted:
            return {"arch_config": wanted.get("arch_config")}
        return {"arch_config": hubs.describe(arch, size)["arch_config"]}

    network = described(size or base.image_size)
    network |= {"patch_size": wanted.get("patch_size", base.patch_size if arch in VITS else None)}
    fitting = size or replace(base, arch=arch, **network).in_whole_patches(min(base.image_size, largest))
    if may_grow and not size and is_hub_name(arch) and not hubs.takes_size(arch, network["arch_config"], fitting):
        network |= described(fitting := hubs.describe(arch)["eval_size"])
    return network | {"image_size": fitting}


def _default_recipe(start: Start, suited: str) -> str:
    """`suited` is the one that the data would get."""
    method = start.asked.method
    if start.init and start.init.is_pretrained:
        if ("adapt", method) in all_recipes():
            return "adapt"
        console.warn(f"{method} has no adapt recipe, and one for training from scratch can ruin pretrained weights")
    return default_recipe(method, "quick" if start.asked.audio else suited)
