"""The settings of an experiment, and how flags and a recipe become them."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import cli
import pretrained
from augment import MEAN, STD, Policy, quarter_turns, vertical_flip
from cli import UserError
from media import Reading
from networks import HOP
from recipes import OPTIMIZERS, RECIPES


def method_names() -> tuple[str, ...]:
    """Every method that has a recipe."""
    return tuple(dict.fromkeys(method for _, method in RECIPES))


def _recipe_names() -> tuple[str, ...]:
    return tuple(dict.fromkeys(recipe for recipe, _ in RECIPES))


METHODS = method_names()
IMAGE_METHODS = tuple(method for method in METHODS if method != "cpc")
IMAGE_ARCHS = ("quick", "resnet18", "resnet34", "resnet50", "dcgan", "fast")
AUDIO_ARCHS = ("quick-audio", "audio")


def arch_name(text: str) -> str:
    if text not in IMAGE_ARCHS + AUDIO_ARCHS and not pretrained.is_named(text):
        raise argparse.ArgumentTypeError(
            f"use {', '.join(IMAGE_ARCHS + AUDIO_ARCHS)}, timm:NAME or hf:NAME, not {text}"
        )
    return pretrained.tidy(text) if pretrained.is_named(text) else text


# What a flag accepts.
_COUNT, _FEW, _LENGTH = cli.number(int, 1, 2**24), cli.number(int, 1, 64), cli.number(int, 1, 2**31)
_TWO_OR_MORE, _PIXELS = cli.number(int, 2, 2**20), cli.number(int, 8, 8192)
_POSITIVE, _NOT_NEGATIVE = cli.number(float, 0, above=True), cli.number(float, 0)
_SHARE, _AREA = cli.number(float, 0, 1), cli.number(float, 0, 1, above=True)

# Which methods read a setting. Each of these takes the method's name and the setting's.
_Readers = Callable[[str, str], bool]


def _all(method: str, setting: str) -> bool:
    return True


def _images(method: str, setting: str) -> bool:
    return method != "cpc"


def _projectors(method: str, setting: str) -> bool:
    return method not in ("cpc", "dim")


def _own(method: str, setting: str) -> bool:
    """A method's own setting, such as a temperature, belongs to the methods that have it in a recipe row."""
    return any(setting in row for (_, owner), row in RECIPES.items() if owner == method)


def _multi_crop(method: str, setting: str) -> bool:
    return _own(method, "views")


def _grouped(method: str, setting: str) -> bool:
    return _own(method, "bn_groups")


def _setting(topic: str, default: Any, accepts: Any, help: str, readers: _Readers = _all) -> Any:
    """A field with a flag. `accepts` is a parser of one value, the tuple of choices, or None for no flag."""
    return field(default=default, metadata={"topic": topic, "accepts": accepts, "help": help, "readers": readers})


_experiment = partial(_setting, "the experiment")
_training = partial(_setting, "length, batch and optimiser")
_network = partial(_setting, "backbone and projection head", readers=_images)
_method = partial(_setting, "settings of single methods", readers=_own)
_views = partial(_setting, "views", readers=_images)
_local = partial(_setting, "views", readers=_multi_crop)
_files = partial(_setting, "reading images", readers=_images)
_adapting = partial(_setting, "adapting pretrained weights", readers=_images)
_FILE_SETTINGS = ("pixel_range", "ignore_alpha", "eval_whole")
_MAX_WEIGHTS = 2**31
_TODAY: dict[str, Any] = {"data_rules": 2, "fold_groups": True}  # what every new run gets, and no old one


# fmt: off
@dataclass(frozen=True)
class Config:
    """All that defines an experiment. The fields have flags, and the checkpoint stores them all."""

    method: str = _experiment("simclr", str, "the self-supervised method (default: simclr)")
    data: str = _experiment(
        "sample", str, "what to train on: sample (the default), cifar10, cifar100, stl10, a folder or a LABELS.csv")
    recipe: str = _experiment("quick", str, "the named settings that the other flags change (default: suits the data)")
    holdout: float = _experiment(
        0.2, cli.number(float, 0, 0.9),
        "the share of a labelled folder with no split that is kept out of training (default: 0.2; 0 with --eval-data)")
    seed: int = _experiment(0, cli.SEED, "fixes the initial weights, the order of the data and the views")
    init: str | None = _experiment(
        None, str, "start from these weights: timm:NAME, hf:NAME_OR_FOLDER, a run, or any tool's checkpoint")

    epochs: int = _training(100, _LENGTH, "the length of the run; every schedule spans it")
    max_steps: int | None = _training(None, _LENGTH, "the length of the run in steps, in place of --epochs")
    batch_size: int = _training(256, _TWO_OR_MORE, "the global batch, whatever the number of processes")
    micro_batch_size: int | None = _training(
        None, _TWO_OR_MORE,
        "to save memory, the most images that a network and its batch norm take at once; the loss still sees all")
    optimizer: str = _training(
        "lars", tuple(OPTIMIZERS), "the optimiser; changing the recipe's also resets --lr and --weight-decay to suit")
    lr: float = _training(1.0, _POSITIVE, "the peak learning rate (default: the recipe's, scaled to the batch size)")
    lr_exponent: float = _training(1.0, _SHARE, "the default --lr grows as this power of the batch size")
    warmup_epochs: float = _training(10, _NOT_NEGATIVE, "the learning rate's linear warm-up; at most 1/4 of the run")
    weight_decay: float = _training(
        1e-6, _NOT_NEGATIVE, "weight decay: decoupled for adamw and muon, and otherwise part of the gradient")
    spare_norm_and_bias: bool = _training(True, bool, "exempt norm layers and biases from weight decay and from LARS")
    loss_weight: float = _training(1.0, _POSITIVE, "multiplies the loss's gradient, to match another code's scale")

    arch: str = _network(
        "resnet18", arch_name,
        f"the backbone: {', '.join(IMAGE_ARCHS + AUDIO_ARCHS)}, timm:NAME or hf:NAME_OR_FOLDER", readers=_all)
    small_stem: bool = _network(
        False, bool, "start a ResNet with a 3x3 convolution and no max-pool (default: for views of up to 64 px)")
    head_layers: int = _network(2, _FEW, "the number of linear layers in the projection head and BYOL's predictor")
    hidden_dim: int = _network(512, _COUNT, "the hidden width of the projection head and BYOL's predictor")
    embedding_dim: int = _network(128, _COUNT, "the size of the embedding that the loss sees")
    head_norm: bool = _network(True, bool, "batch norm after the heads' hidden layers", readers=_projectors)
    embedding_norm: bool = _network(False, bool, "batch norm at the end of the projection head", readers=_projectors)

    temperature: float = _method(0.5, _POSITIVE, "the loss's temperature (DINO: the student's); lower is sharper")
    momentum: float = _method(0.99, _SHARE, "the momentum encoder's EMA, not SGD's momentum; lower it for short runs")
    queue_size: int = _method(4096, _COUNT, "the number of negatives in the queue; keep it well below the data's size")
    bn_groups: int = _method(8, _COUNT, "shuffling BN's groups in the global batch, which stand for the paper's GPUs")
    symmetric: bool = _method(True, bool, "use each view both as query and as key")
    bound: str = _method("jsd", ("jsd", "infonce"), "the bound on mutual information")
    local_layer: int = _method(2, cli.number(int, 1, 3), "the backbone stage whose feature map gives the patches")
    steps_ahead: int = _method(12, _COUNT, "the number of future frames that each context predicts")

    image_size: int = _views(224, _PIXELS, "the side of a view in pixels; --eval-resize and --eval-size follow it")
    eval_resize: int = _views(256, _PIXELS, "evaluation resizes an image's shorter side to this many pixels")
    eval_size: int = _views(224, _PIXELS, "the side of the central square that evaluation cuts from the resized image")
    min_crop: float = _views(0.08, _AREA, "the least share of an image's area that a random crop keeps")
    flip_prob: float = _views(0.5, _SHARE, "probability of a horizontal flip")
    jitter: tuple[float, ...] = _views(
        (0.4, 0.4, 0.4, 0.1), _SHARE, "the strengths of colour jitter: brightness, contrast, saturation and hue")
    jitter_prob: float = _views(0.8, _SHARE, "probability of colour jitter")
    gray_prob: float = _views(0.2, _SHARE, "probability of grayscale")
    blur_prob: tuple[float, ...] = _views(
        (0.0, 0.0), _SHARE, "probability of Gaussian blur, for the first and the second view; further views alternate")
    solarize_prob: tuple[float, ...] = _views(
        (0.0, 0.0), _SHARE, "probability of solarisation, for the first and the second view; further views alternate")
    sample_rate: int = _method(16000, cli.number(int, 1000, 768_000), "audio is resampled to this many Hz")
    window: int = _method(
        20480, cli.number(int, 2 * HOP, 2**24), f"the samples in a training clip; {HOP} make a frame")

    # A new setting goes last, as programs may pass these by position. Its default is what a file without it gets,
    # so the default must be the old behaviour, and the recipes bring the new.
    bias_lr_scale: float = _training(1.0, _POSITIVE, "multiplies the learning rate of norm layers and biases")
    lr_in_momentum: bool = _training(False, bool, "LARS applies the rate before its momentum, as SimCLR's code does")

    zero_init_residual: bool = _network(False, bool, "start the last norm of each of a ResNet's branches at zero")
    embedding_bias: bool = _network(
        True, bool, "a bias in each head's last linear layer, unless a batch norm follows it", readers=_projectors)
    embedding_scale: bool = _network(False, bool, "give --embedding-norm a learned scale", readers=_projectors)
    head_init_std: float | None = _network(
        None, _POSITIVE, "draw the projection head's initial weights with this standard deviation", readers=_projectors)

    interpolation: str = _views("bilinear", ("bilinear", "bicubic"), "how images are resized, in evaluation too")
    blur_kernel: int | None = _views(None, _COUNT, "the odd side of the blur kernel (default: a tenth of the view's)")
    views: int = _views(2, cli.number(int, 2, 64), "the number of full-size views of each image", readers=_own)

    rising_momentum: bool = _method(True, bool, "raise --momentum to 1 over the run, along a cosine")
    predictor_dim: int = _method(512, _COUNT, "the width of the predictor's hidden layer")
    constant_predictor_lr: bool = _method(True, bool, "keep the predictor's learning rate at its peak throughout")
    redundancy_weight: float = _method(0.0051, _NOT_NEGATIVE, "the weight of the off-diagonal correlations (lambda)")
    invariance_weight: float = _method(25.0, _NOT_NEGATIVE, "the weight of the distance between the views (lambda)")
    variance_weight: float = _method(25.0, _NOT_NEGATIVE, "the weight of the hinge on each dimension's deviation (mu)")
    covariance_weight: float = _method(1.0, _NOT_NEGATIVE, "the weight of the off-diagonal covariances (nu)")

    pixel_range: tuple[float, ...] | None = _files(
        None, cli.number(float, -math.inf),
        "the values that are black and white in files that are not plain 8-bit (default: found from the data)")
    ignore_alpha: bool = _files(False, bool, "drop a fourth band, such as infrared, and not take it for transparency")
    eval_whole: bool = _files(False, bool, "evaluate on the whole picture, squeezed to a square, and not on its centre")
    data_rules: int = _experiment(1, None, "1 for a run that lists, splits and crops its files as format 1 did")

    arch_config: str | None = _network(None, None, "how to build a network of timm or transformers, as JSON")
    mean: tuple[float, ...] = _views(MEAN, None, "the mean that the backbone takes from RGB values of 0 to 1")
    std: tuple[float, ...] = _views(STD, None, "the deviation that it then divides by")
    vertical_flip_prob: float = _views(0.0, _SHARE, "probability of a vertical flip; 0.5 for images that have no up")
    turn_prob: float = _views(0.0, _SHARE, "probability of turning by 0 to 3 quarters; 1 for images that have no up")
    trained_blocks: int = _adapting(
        0, cli.number(int, 0), "train only this many of the backbone's last residual or transformer blocks; 0 for all")
    freeze_statistics: bool = _adapting(False, bool, "keep the backbone's batch-norm statistics as they are")
    backbone_lr_scale: float = _adapting(1.0, _POSITIVE, "multiplies the backbone's learning rate, and not the heads'")
    min_steps: int = _training(
        0, cli.number(int, 0, 2**31), "with little data, stretch the epochs to this many steps (--epochs resets it)")

    local_views: int = _local(0, cli.number(int, 0, 64), "multi-crop: the number of small crops beside the --views")
    local_size: int | None = _local(None, _PIXELS, "the side of a small crop in pixels (default: half of --image-size)")
    local_crop: tuple[float, ...] = _local(
        (0.05, 0.4), _AREA, "the least and the greatest share of an image's area that a small crop keeps")
    clip_norm: float | None = _training(None, _POSITIVE, "the largest norm that each tensor's gradient may have")
    prototypes: int = _method(65536, _TWO_OR_MORE, "the number of prototypes that images are sorted into (K)")
    teacher_temperature: float = _method(0.04, _POSITIVE, "sharpens the teacher; keep it below the student's")
    first_teacher_temperature: float = _method(0.04, _POSITIVE, "where the teacher's temperature starts its warm-up")
    teacher_warmup_epochs: float = _method(0.0, _NOT_NEGATIVE, "the length of the teacher temperature's warm-up")
    center_momentum: float = _method(0.9, _SHARE, "the EMA of the centre that is taken from the teacher's scores")
    frozen_prototype_epochs: float = _method(1.0, _NOT_NEGATIVE, "the prototypes are not trained for this long")
    final_weight_decay: float | None = _method(None, _NOT_NEGATIVE, "--weight-decay goes to this along a cosine")
    sigreg_weight: float = _method(0.05, _SHARE, "the weight of SIGReg (lambda); invariance has the rest")
    directions: int = _method(1024, cli.number(int, 1, 2**14), "the random directions that SIGReg tests at each step")

    fold_groups: bool = _method(False, None, "normalise all of shuffling BN's groups in one call", readers=_grouped)
    lr_decay: str = _training("cosine", ("cosine", "linear"), "how the learning rate falls to 0 after its warm-up")
# fmt: on

    @property
    def audio(self) -> bool:
        return self.method == "cpc"

    @property
    def n_views(self) -> int:
        if self.reads("views"):
            return self.views + self.local_views
        return 1 if self.method == "dim" else 2

    @property
    def reading(self) -> Reading:
        return Reading(self.pixel_range, self.ignore_alpha)

    @property
    def head_widths(self) -> list[int]:
        """The output width of each linear layer of the projection head."""
        return [self.hidden_dim] * (self.head_layers - 1) + [self.embedding_dim]

    def view_policies(self, n_views: int | None = None) -> list[Policy]:
        """The views that these settings describe, with any local ones last. `n_views` asks for full-size ones alone."""
        if n_views or not (self.reads("views") and self.local_views):
            return self._global_policies(n_views or self.n_views)
        policies = self._global_policies(self.views)
        local = replace(
            policies[0],
            size=self.local_size or in_whole_patches(max(8, self.image_size // 2), self.arch_config),
            min_crop=self.local_crop[0],
            max_crop=self.local_crop[1],
            blur_prob=min(0.5, max(self.blur_prob)),  # DINO's, in a recipe that blurs at all
            blur_kernel=None,
            solarize_prob=0.0,
        )
        return policies + [local] * self.local_views

    def _global_policies(self, count: int) -> list[Policy]:
        extras = {vertical_flip: self.vertical_flip_prob, quarter_turns: self.turn_prob}
        return [
            Policy(
                size=self.image_size,
                min_crop=self.min_crop,
                flip_prob=self.flip_prob,
                jitter=self.jitter,
                jitter_prob=self.jitter_prob,
                gray_prob=self.gray_prob,
                blur_prob=self.blur_prob[view % 2],
                solarize_prob=self.solarize_prob[view % 2],
                interpolation=self.interpolation,
                blur_kernel=self.blur_kernel,
                central_fallback=self.data_rules == 1,
                extras=tuple(partial(extra, probability=chance) for extra, chance in extras.items() if chance),
                mean=self.mean,
                std=self.std,
            )
            for view in range(count)
        ]

    def reads(self, setting: str) -> bool:
        """Whether a setting has an effect on this method."""
        return self.__dataclass_fields__[setting].metadata["readers"](self.method, setting)

    def in_use(self) -> dict[str, Any]:
        """The settings that have a value and that this method reads."""
        values = {name: value for name, value in vars(self).items() if value is not None and name != "arch_config"}
        idle = () if self.local_views else ("local_size", "local_crop")
        return {name: value for name, value in values.items() if self.reads(name) and name not in idle}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `Config`, grouped by topic."""
    _add_flags(parser, [setting for setting in fields(Config) if setting.metadata["accepts"]])


def add_file_flags(parser: argparse.ArgumentParser) -> None:
    """The flags for reading images, by which evaluation and export can override a saved model's settings."""
    _add_flags(parser, [setting for setting in fields(Config) if setting.name in _FILE_SETTINGS])


def with_file_flags(config: Config, args: argparse.Namespace) -> Config:
    config = replace(config, **{name: value for name, value in given_flags(args).items() if name in _FILE_SETTINGS})
    check_pixel_range(config.pixel_range)
    return config


def check_pixel_range(pixel_range: tuple[float, ...] | None) -> None:
    if pixel_range and not pixel_range[0] < pixel_range[1]:
        raise UserError(f"--pixel-range {pixel_range[0]:g} {pixel_range[1]:g} is empty: give the lower value first")


def _add_flags(parser: argparse.ArgumentParser, settings: list[Any]) -> None:
    topics = dict.fromkeys(setting.metadata["topic"] for setting in settings)
    groups = {topic: parser.add_argument_group(topic, argument_default=argparse.SUPPRESS) for topic in topics}
    named_by_recipes = {"method": method_names(), "recipe": _recipe_names()}
    for setting in settings:
        accepts, help = named_by_recipes.get(setting.name, setting.metadata["accepts"]), setting.metadata["help"]
        options: dict[str, Any]
        if accepts is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif isinstance(accepts, tuple):
            options = {"choices": accepts}
        else:
            options = {"type": accepts, "metavar": {"int": "N", "float": "X"}.get(accepts.__name__, "NAME")}
        if isinstance(setting.default, tuple):
            options["nargs"] = len(setting.default)
        if setting.name == "pixel_range":
            options |= {"nargs": 2, "metavar": ("LOW", "HIGH")}
        if setting.metadata["readers"] is _own:
            help += f" [{', '.join(method for method in method_names() if _own(method, setting.name))}]"
        groups[setting.metadata["topic"]].add_argument(flag(setting.name), help=help, **options)


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were on the command line."""
    given = {f.name: getattr(args, f.name) for f in fields(Config) if hasattr(args, f.name)}
    if pretrained.is_named(given.get("init")):
        given["init"] = pretrained.tidy(given["init"])
    elif "init" in given:
        given["init"] = str(cli.checkpoint(str(Path(given["init"]).expanduser())).resolve())
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def resolve(method: str = "simclr", recipe: str = "quick", **given: Any) -> Config:
    """A recipe's settings, overridden by those given. What depends on an overridden setting follows it."""
    if (recipe, method) not in RECIPES:
        known = " or ".join(name for name, other in RECIPES if other == method)
        fix = f"use --recipe {known}" if known else "add a row for it to recipes.py"
        if owners := " or ".join(other for name, other in RECIPES if name == recipe):
            fix += f", or --method {owners}"
        raise UserError(f"{method} has no recipe {recipe}: {fix}")
    return _overridden(Config(method=method, recipe=recipe, **_TODAY, **RECIPES[recipe, method]), given)


def resolve_like(other: Config, **given: Any) -> Config:
    """Another run's settings, overridden by those given."""
    for name in "method", "recipe":
        if given.get(name, getattr(other, name)) != getattr(other, name):
            raise UserError(f"--like takes that run's {flag(name)}, which is {getattr(other, name)}: leave one out")
    base = replace(other, **_TODAY)
    if "epochs" in given:
        base = replace(base, max_steps=None)
    if given.get("data", other.data) != other.data:
        base = replace(base, pixel_range=None)
    keeps_network = not {"arch", "image_size"} & set(given)
    return _overridden(base, given, {"small_stem": other.small_stem} if keeps_network else {})


def _overridden(base: Config, given: dict[str, Any], kept: dict[str, Any] | None = None) -> Config:
    network = _network_settings(base, given)
    wanted = replace(base, **network | given)
    follow: dict[str, Any] = {"lr": base.lr}
    rate_is_for = base.batch_size
    if wanted.optimizer != base.optimizer:
        follow, rate_is_for = dict(OPTIMIZERS[wanted.optimizer]), 256
    exponent = given.get("lr_exponent", follow.get("lr_exponent", base.lr_exponent))
    follow["lr"] *= (wanted.batch_size / rate_is_for) ** exponent
    if {"epochs", "max_steps"} & set(given):
        follow["min_steps"] = 0
    eval_size = round(base.eval_size * wanted.image_size / base.image_size)
    follow["eval_size"] = given.get("eval_size", in_whole_patches(eval_size, wanted.arch_config))
    follow["eval_resize"] = round(base.eval_resize * follow["eval_size"] / base.eval_size)
    if base.local_size:
        local_size = max(8, round(base.local_size * wanted.image_size / base.image_size))
        follow["local_size"] = in_whole_patches(local_size, wanted.arch_config)
    follow["small_stem"] = wanted.arch.startswith("resnet") and wanted.image_size <= 64
    config = replace(base, **(follow | network | (kept or {}) | given))
    _check_combination(config, given)
    return config


def _network_settings(base: Config, given: dict[str, Any]) -> dict[str, Any]:
    """What follows from another backbone than the base's: its blueprint, its mean and deviation, and a size to fit."""
    arch = given.get("arch", base.arch)
    is_described = base.arch_config or not pretrained.is_named(base.arch)
    if arch == base.arch and is_described and "arch_config" not in given:
        return {}
    settings: dict[str, Any] = {"arch_config": None, "mean": MEAN, "std": STD}
    if pretrained.is_named(arch) and "arch_config" not in given:
        described = pretrained.describe(arch, given.get("image_size", base.image_size))
        settings = {name: described[name] for name in settings}
    size = in_whole_patches(base.image_size, given.get("arch_config", settings["arch_config"]))
    return settings | {"image_size": size}


def in_whole_patches(size: int, arch_config: str | None) -> int:
    """The largest side up to `size` that the network takes."""
    patch = json.loads(arch_config)["patch_size"] if arch_config else 1
    return max(patch, size - size % patch)


def at_size(c: Config, size: int | None) -> Config:
    """The settings for evaluating at another size, with the same share of the picture cut away."""
    return replace(c, eval_size=size, eval_resize=round(c.eval_resize * size / c.eval_size)) if size else c


def _check_combination(c: Config, given: dict[str, Any]) -> None:
    archs = AUDIO_ARCHS if c.audio else IMAGE_ARCHS
    if c.arch not in archs and not (pretrained.is_named(c.arch) and c.reads("head_norm")):
        raise UserError(f"{c.method} cannot use --arch {c.arch}: choose from {', '.join(archs)}")
    for name in given:
        if not c.reads(name):
            if c.audio or _own("cpc", name):
                raise UserError(f"{flag(name)} has no meaning for {c.method}: leave it out")
            cli.warn(f"{flag(name)} has no effect on {c.method}")  # harmless in a sweep over methods
    if (c.trained_blocks or c.freeze_statistics) and not c.init:
        cli.warn("part of the backbone is frozen, and with no --init that part stays random")
    if given.get("embedding_scale") and not c.embedding_norm:
        cli.warn("--embedding-scale has no effect without --embedding-norm")
    if given.get("lr_in_momentum") and c.optimizer != "lars":
        cli.warn(f"--lr-in-momentum has no effect on --optimizer {c.optimizer}")
    if c.reads("bn_groups") and c.bn_groups == 1 and (c.head_norm or not c.freeze_statistics):
        cli.warn("with --bn-groups 1 the shuffle does nothing, and batch statistics can give a query's key away")
    if c.blur_kernel and (c.blur_kernel % 2 == 0 or c.blur_kernel > c.image_size):
        raise UserError(f"--blur-kernel is {c.blur_kernel}: use an odd number of at most --image-size")
    if c.small_stem and not c.arch.startswith("resnet"):
        raise UserError(f"--small-stem is for ResNets, and the backbone is {c.arch}: leave it out")
    check_pixel_range(c.pixel_range)
    if c.local_crop[0] > c.local_crop[1]:
        raise UserError(f"--local-crop {c.local_crop[0]:g} {c.local_crop[1]:g} is empty: give the lower share first")
    if c.local_views and c.local_size and c.local_size > c.image_size:
        raise UserError(f"--local-size {c.local_size} exceeds the full-size views: use {c.image_size} or less")
    if {"local_size", "local_crop"} & set(given) and c.reads("views") and not c.local_views:
        cli.warn("--local-size and --local-crop have no effect without --local-views")
    if "first_teacher_temperature" in given and not c.teacher_warmup_epochs:
        cli.warn("--first-teacher-temperature has no effect without --teacher-warmup-epochs")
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


def check_shares(c: Config, processes: int) -> None:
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


def check_data_size(c: Config, n: int) -> None:
    """Refuse a batch, and warn of a queue, that n training items cannot fill."""
    if n < c.batch_size:
        raise UserError(f"--batch-size {c.batch_size} is more than the {n} training items: use {n} or less")
    if c.reads("queue_size") and n < c.queue_size:
        cli.warn(f"--queue-size {c.queue_size} exceeds the {n} images, so each is its own negative: try {n // 4 or 1}")


def check_unchanged(saved: Config, given: dict[str, Any]) -> None:
    """Refuse flags that would change a resumed experiment. (Data may move, and is checked by its fingerprint.)"""
    was = asdict(saved)
    changed = [f"{flag(k)} {v} (it has {was[k]})" for k, v in given.items() if k != "data" and v != was[k]]
    if changed:
        raise UserError(
            f"--resume cannot change the run to {', '.join(changed)}: drop that. To train for longer or otherwise, "
            "use a new --out with --like RUN for this run's settings and --init RUN for its weights"
        )
