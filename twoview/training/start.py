"""What a run starts from: its own checkpoint, or the settings of --like and the weights of --init and --teacher."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import utils
from config import override
from networks import VITS
from twoview.cli import Options
from twoview.data.readers import locate
from twoview.flags import is_hub_name
from twoview.full_config import RELEASED_SETTINGS, FullConfig, from_recipe, new_config
from twoview.training import checks, folder
from twoview.training.teacher import Teacher, open_teacher
from twoview.weights.checkpoint import Checkpoint, open_checkpoint, open_for_all
from twoview.weights.custom_backbone import arch_of, is_custom
from utils import UserError

# What --like gives a run of another method.
_NO_METHODS_OWN = (
    *("data", "columns", "holdout", "group_similar", "seed", "pixel_range", "found_pixel_range", "ignore_alpha"),
    *("arch", "arch_config", "init", "small_stem", "patch_size", "heads", "stem_padding", "mean", "std"),
    *("image_size", "eval_resize", "eval_size", "eval_whole", "eval_squash", "custom_views", "trust_layout"),
    *("batch_size", "micro_batch_size", "epochs", "max_steps", "min_steps"),
)


@dataclass
class Start:
    given: dict[str, Any]  # the user's settings, with the data by its name
    from_weights: dict[str, Any]  # those that the weights of --init and --teacher bring
    base: FullConfig | None  # what both of those change: the settings of the checkpoint or of --like, and else a recipe
    data: Any  # a name, a path, or a program's own, as the next is
    eval_data: Any
    checkpoint: Checkpoint | None = None  # to resume from. Otherwise:
    like: Checkpoint | None = None
    init: Checkpoint | None = None
    teacher: Teacher | None = None

    @property
    def asked(self) -> FullConfig:
        """The settings as far as they are known before the data is, which is enough to read it."""
        return replace(self.base or new_config(self.given.get("method", "simclr")), **self.from_weights | self.given)


def open_start(given: dict[str, Any], options: Options) -> Start:
    """It writes nothing, so a mistake leaves no trace. Nor does anything else before `Run`."""
    data, given = given.get("data"), dict(given)
    given |= {} if data is None else {"data": locate(data)}
    given |= {} if options.backbone is None else {"arch": arch_of(options.backbone)}
    sources = {name: given[name] for name in ("init", "teacher") if name in given}
    given |= utils.on_rank_zero(lambda: sources)  # as the node that has their folders spells them
    find = partial(folder.find_checkpoint, options.out, options.resume, given, is_like=bool(options.like))
    checkpoint = utils.on_rank_zero(find)
    like = utils.on_rank_zero(lambda: _open_like(options.like, is_needed=not checkpoint))

    earlier, eval_data = checkpoint or like, options.eval_data
    given = checks.own_settings(given.get("method", earlier.config.method if earlier else "simclr"), given)
    if eval_data is None:
        eval_data = earlier and earlier.eval_data
    elif not checkpoint:
        given.setdefault("holdout", 0.0)
    if checkpoint:
        checks.check_unchanged(checkpoint.config, given)
        if like:
            checks.check_alike(checkpoint, override(_settings_like(like.config, given), **given), given)
        start = Start({"data": given["data"]} if "data" in given else {}, {}, checkpoint.config, data, eval_data)
        start.checkpoint = checkpoint
    else:
        base = _settings_like(like.config, given) if like else None
        start = Start(given, {}, base, data, eval_data, like=like)
        checks.check_given(start.asked, given)

    asked = start.asked
    start.data = asked.data if data is None else data
    if is_custom(asked.arch) and options.backbone is None:  # a checkpoint holds no code
        raise UserError(f"that run's network is your own, {asked.arch}: give it to twoview.pretrain as backbone=")
    for each in start.data, eval_data:
        utils.on_rank_zero(partial(folder.check_apart, options.out, None if each is None else locate(each)))
    if not checkpoint:
        _open_weights(start, options.opened)
    return start


def _open_like(path: Path | None, is_needed: bool) -> Checkpoint | None:
    if not path or not (is_needed or path.exists()):
        return None
    if (like := open_checkpoint(path)).kind in ("export", "hub", "foreign"):
        raise UserError(f"{path} has no settings for --like to take: give a run that train.py wrote")
    return replace(like, model={}, optimizer=None)


def _settings_like(other: FullConfig, given: dict[str, Any]) -> FullConfig:
    """Another run's settings, without those that came from its data or its release."""
    base = replace(other, **{name: getattr(FullConfig, name) for name in RELEASED_SETTINGS})
    if given.get("method", other.method) != other.method:
        recipe = from_recipe(given["method"], given.get("recipe", other.recipe))
        base = override(recipe, **{name: getattr(other, name) for name in _NO_METHODS_OWN})
    elif given.get("recipe", other.recipe) != other.recipe:
        raise UserError(f"--like takes that run's --recipe, which is {other.recipe}: leave one out")
    if "epochs" in given:
        base = replace(base, max_steps=None)
    if given.get("data", other.data) != other.data:
        base = replace(base, columns=(), trust_layout=False)
        if base.found_pixel_range:  # it is found anew, unless --init brings its own
            base = replace(base, pixel_range=None, found_pixel_range=False)
    return base


def _open_weights(start: Start, opened: dict[str, Checkpoint]) -> None:
    """Open those of --init and --teacher, unless a program has `opened` them, and note the settings that they need."""
    asked, given = start.asked, start.given
    if asked.init:
        is_known = "arch" in given or "init" not in given  # the second is by --like
        start.init = _open_init(asked.init, asked.arch if is_known else None, opened.get("init"))
        if not (is_custom(asked.arch) and is_known):
            start.from_weights |= _network_of(start.init, with_normalisation="init" in given)
    if asked.teacher:
        start.teacher = teacher = open_teacher(start.asked, opened.get("teacher"))
        start.from_weights |= {"embedding_dim": teacher.backbone.width}  # the head is as wide as its features
        start.from_weights |= {} if start.asked.pixel_range else _range_of(teacher.checkpoint.config)
    if "pixel_range" in given:
        start.from_weights |= {"found_pixel_range": False}


def _open_init(source: str, arch: str | None, opened: Checkpoint | None) -> Checkpoint:
    if not (arch and is_custom(arch)):
        init = opened or open_for_all(source, None if is_hub_name(source) else arch)
        if is_custom(init.config.arch):
            raise UserError(f"{source} is of your own network: give that module to twoview.pretrain as backbone=")
    elif is_hub_name(source) or not is_custom((init := opened or open_for_all(source)).config.arch):
        raise UserError(f"{source} is no run of your own network: load its weights into your module instead")
    return init


def _network_of(init: Checkpoint, with_normalisation: bool) -> dict[str, Any]:
    c = init.config
    names = ["arch", "mean", "std"] if with_normalisation and len(c.mean) == 3 and not c.audio else ["arch"]
    if init.kind != "hub":
        names += ["patch_size", "heads"] if c.arch in VITS else []
        names += [] if c.audio else ["small_stem", "stem_padding"]  # a ResNet keeps its stem at any image size
        names += ["arch_config"] if c.arch_config and init.kind != "foreign" else []
        names += ["ignore_alpha"] if c.ignore_alpha else []
    return {name: getattr(c, name) for name in names} | _range_of(c)


def _range_of(c: FullConfig) -> dict[str, Any]:
    """Weights know images by the range that they were trained with."""
    return {"pixel_range": c.pixel_range, "found_pixel_range": c.found_pixel_range} if c.pixel_range else {}
