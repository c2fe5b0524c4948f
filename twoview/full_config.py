"""The package's settings, which extend the flat program's."""

import json
import math
from dataclasses import Field, dataclass, fields, make_dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import config
import models  # noqa: F401 (it tells `Config` which methods inherit which settings)
import utils
from config import _PIXELS, _TWO_OR_MORE, Config, Range, Topic, _backbone, _evaluation, _experiment, _method, _training
from recipes import OPTIMIZERS, RECIPES
from twoview.adapt import ADAPT_RECIPES

FROM_PYTHON = "python:"  # the `data` that `twoview.pretrain` was handed, and the start of such a backbone's `arch`

_custom = Topic("what `twoview.pretrain` found in the user's data and transforms")
_released = Topic("what an earlier release did otherwise, and its runs go on doing")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class FullConfig(Config):
    """`class_for` adds a relative's settings to these."""

    optimizers = OPTIMIZERS | {"lamb": dict(lr=1e-2, lr_exponent=0.5, weight_decay=0.05)}
    if TYPE_CHECKING:  # of methods/cpc.py
        sample_rate: int = 0
        window: int = 0

    init: str | None = _experiment(
        None, str, "start from these weights: timm:NAME, hf:NAME_OR_FOLDER, a run, or any tool's checkpoint")
    holdout: float = _experiment(
        0.2, Range(float, 0, 0.9),
        "the fraction of a labelled folder with no split that is held out (default: 0.2; 0 with --eval-data)")
    group_similar: bool = _experiment(
        True, bool, "find repeat shots of an object, and keep them on one side of a split as a group is kept")
    columns: tuple[str, ...] = _experiment(
        (), str, "a label table's headings, as in: path=image_name label=target group=patient split=fold")
    trust_layout: bool = _experiment(False, bool, "read data that is refused for what its folders or columns look like")
    micro_batch_size: int | None = _training(
        None, _TWO_OR_MORE,
        "to save memory, the most images that a network and its batch norm take at once; the loss still sees all")

    arch_config: str | None = _backbone(None, None, "how to build a network of timm or transformers, as JSON")
    heads: int | None = _backbone(None, None, "the attention heads of our ViT, if another tool's weights have others")
    stem_padding: int | None = _backbone(None, None, "likewise, the padding of a ResNet's first convolution")
    trained_blocks: int = _backbone(
        0, Range(int, 0), "train only this many of the backbone's last residual or transformer blocks; 0 for all")
    freeze_statistics: bool = _backbone(False, bool, "keep the backbone's batch-norm statistics as they are")

    eval_whole: bool = _evaluation(False, bool, "evaluate on the whole image, squeezed to a square, and not its centre")
    eval_squash: bool = _evaluation(False, None, "resize both sides to eval_resize, and not the shorter alone")
    pixel_range: tuple[float, ...] | None = _evaluation(
        None, Range(float, -math.inf),
        "the values that are black and white in files that are not plain 8-bit (default: found from the data)")
    found_pixel_range: bool = _evaluation(False, None, "whether that range was found from the data, and not given")
    ignore_alpha: bool = _evaluation(False, bool, "drop a fourth channel, such as infrared, that is no transparency")

    custom_views: str | None = _custom(None, None, "the shapes and a checksum of the user's views, which replace ours")
    custom_input: str | None = _custom(None, None, "what replaces our evaluation input: item, or eval_transform")
    item_form: str | None = _custom(None, None, "what those two take: image:MODE, floats:NDIM, integers:NDIM or other")
    item_size: tuple[int, ...] | None = _custom(None, None, "the views' height and width, if the items are images")
    item_rms: float | None = _custom(None, None, "the root mean square of the first items, if they are the input")

    data_rules: int = _released(4, None, "the version of the rules by which its data is listed and decoded")
    range_of_type: bool = _released(False, None, "with no pixel range, integers are read from 0 to 65535")
    one_window_a_file: bool = _released(False, None, "a pass over the data takes one window of each recording")
    uneven_micro_batches: bool = _released(False, None, "a micro-batch need not divide a process's shard")
    freezes_unreached: bool = _released(False, None, "weights that a plain pass does not reach are never trained")

    teacher: str | None = _method(None, str, "distil this network: anything that --init takes", "distill")
    teacher_arch: str | None = _method(None, str, "its network, if it is another tool's file and no ResNet", "distill")
    unlabelled_only: bool = _method(False, None, "it learns from the unlabelled images alone", "distill")
    teacher_size: int | None = _method(None, _PIXELS, "feed it this size, to save time (default: its own)", "distill")
# fmt: on

    def in_use(self) -> dict[str, Any]:
        """The settings that have a value and that this method reads."""
        idle = ["arch_config", "item_rms", "unlabelled_only", "found_pixel_range"]
        idle += [] if self.local_views else ["local_size", "local_crop", "local_solarize_prob"]
        values = {name: value for name, value in vars(self).items() if value is not None and name not in idle}
        return {name: value for name, value in values.items() if self.reads(name)}

    @property
    def audio(self) -> bool:
        return self.is_a("cpc")

    @property
    def patch(self) -> int:
        return json.loads(self.arch_config)["patch_size"] if self.arch_config else super().patch

    def __reduce__(self) -> tuple[Any, ...]:
        """A class that `_joined` has made has no name that another process could import."""
        return _unpickled, (getattr(self, "_parts", ()), vars(self))


def _unpickled(parts: tuple[type, ...], values: dict[str, Any]) -> FullConfig:
    return _joined(parts)(**values)


@cache
def _joined(parts: tuple[type, ...]) -> type[FullConfig]:
    """`FullConfig`, with the fields of these classes of settings too."""
    if not parts:
        return FullConfig
    bases = *parts, FullConfig
    return make_dataclass("FullConfig", [], bases=bases, namespace={"_parts": parts}, frozen=True, kw_only=True)


def class_for(method: str) -> type[FullConfig]:
    """The settings of a method: the package's, its own, and those of any relative whose settings its recipes name."""
    own = config.settings_class(method)
    parts: list[Any] = [] if own is Config else [own]
    for name in (name for (_, owner), recipe in list(RECIPES.items()) if owner == method for name in recipe):
        if name not in _joined(tuple(parts)).__dataclass_fields__:
            parts += [kind for kind in relatives_settings() if name in kind.__annotations__][:1]
    return _joined(tuple(parts))


def new_config(method: str = "simclr", **values: Any) -> FullConfig:
    return class_for(method)(method=method, **values)


def relatives_settings() -> list[type[Config]]:
    """This imports every file in methods/."""
    names = filter(utils.import_relative, utils.relatives())
    return [kind for name in names if (kind := config.SETTINGS.get(name, Config)) is not Config]


def every_setting(method: str) -> dict[str, Field[Any]]:
    """By name: the method's, and then the other relatives', which a sweep over methods may give it."""
    own = {f.name: f for f in fields(class_for(method))}
    return own | {f.name: f for kind in relatives_settings() for f in fields(kind)} | own


def all_recipes() -> dict[tuple[str, str], dict[str, Any]]:
    return ADAPT_RECIPES | RECIPES


def from_recipe(method: str, recipe: str) -> FullConfig:
    return class_for(method)(method=method, recipe=recipe, **config.find_recipe(method, recipe, all_recipes()))


def resolve(method: str = "simclr", recipe: str = "quick", **given: Any) -> FullConfig:
    return config.override(from_recipe(method, recipe), **given)


def at_eval_size(c: FullConfig, size: int) -> FullConfig:
    """The settings for evaluating at another size, with the same fraction of the image cut away."""
    if size != c.eval_size and size % c.patch:
        fix = f"use {c.in_whole_patches(size)} or {c.in_whole_patches(size) + c.patch}"
        raise utils.UserError(f"--image-size {size} is not whole patches of {c.patch} px: {fix}")
    return replace(c, eval_size=size, eval_resize=round(c.eval_resize * size / c.eval_size))


PREPROCESSING = ("eval_size", "eval_resize", "eval_whole", "eval_squash", "interpolation", "mean", "std")
RELEASED_SETTINGS = [f.name for f in fields(FullConfig) if f.metadata["topic"] is _released]
VIEW_SETTINGS = [f.name for f in fields(Config) if f.metadata["topic"] is config._views] + ["local_size", "local_crop"]
