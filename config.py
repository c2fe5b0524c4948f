"""The settings of an experiment, and how flags and a recipe become them."""

import argparse
import math
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import cli
from networks import HOP
from recipes import OPTIMIZERS, RECIPES

_TWO_VIEW_METHODS = ("simclr", "moco", "byol")
IMAGE_METHODS = (*_TWO_VIEW_METHODS, "dim")
METHODS = (*IMAGE_METHODS, "cpc")
IMAGE_ARCHS = ("quick", "resnet18", "resnet34", "resnet50", "dcgan")
AUDIO_ARCHS = ("quick-audio", "audio")
_RECIPE_NAMES = tuple(dict.fromkeys(recipe for recipe, _ in RECIPES))
_COUNT, _SHARE, _POSITIVE = cli.number(int, 1), cli.number(float, 0, 1), cli.number(float, 0, above=True)
_NOT_NEGATIVE = cli.number(float, 0)


def _setting(default: Any, accepts: Any, help: str, methods: tuple[str, ...] = METHODS) -> Any:
    """A field with a flag. `accepts` is a parser of one value, or the tuple of choices."""
    return field(default=default, metadata={"accepts": accepts, "help": help, "methods": methods})


# fmt: off
@dataclass(frozen=True)
class Config:
    """All that defines an experiment. Every field has a flag, and the checkpoint stores them all."""

    method: str = _setting("simclr", METHODS, "the method (default: simclr)")
    data: str = _setting("sample", str, "sample (the default), cifar10, cifar100, stl10, or a folder")
    recipe: str = _setting("quick", _RECIPE_NAMES, "gives the settings below their values (default: suits the data)")
    holdout: float = _setting(
        0.2, cli.number(float, 0, 0.9),
        "the share of a labelled folder with no split that is kept out of training (default: 0.2; 0 with --eval-data)")
    seed: int = _setting(0, cli.SEED, "fixes the weights, the order and the views")
    init: str | None = _setting(None, str, "start from the weights in this checkpoint or torchvision state dict")

    epochs: int = _setting(100, _COUNT, "the length of the run; the schedules span it")
    max_steps: int | None = _setting(None, _COUNT, "the length of the run in steps, in place of --epochs")
    batch_size: int = _setting(256, cli.number(int, 2), "the global batch, whatever the number of processes")
    micro_batch_size: int | None = _setting(
        None, cli.number(int, 2), "the most images that go through the network at once; every negative is kept")
    optimizer: str = _setting("lars", tuple(OPTIMIZERS), "another than the recipe's brings its own rate and decay")
    lr: float = _setting(1.0, _POSITIVE, "the peak learning rate (default: the recipe's, scaled to the batch size)")
    lr_exponent: float = _setting(1.0, _SHARE, "the default rate grows as this power of the batch size")
    warmup_epochs: float = _setting(10, _NOT_NEGATIVE, "the linear warm-up, at most a quarter of the run")
    weight_decay: float = _setting(1e-6, _NOT_NEGATIVE, "decoupled for adamw and muon, else part of the gradient")
    spare_norm_and_bias: bool = _setting(True, bool, "no decay and no LARS scaling for norm layers and biases")
    loss_weight: float = _setting(1.0, _POSITIVE, "multiplies the gradient, to match a source's scale of the loss")

    arch: str = _setting("resnet18", IMAGE_ARCHS + AUDIO_ARCHS, "the backbone")
    small_stem: bool = _setting(
        False, bool, "a ResNet starts with a 3x3 convolution and no pool (default: up to 64 px)", IMAGE_METHODS)
    head_layers: int = _setting(2, _COUNT, "the linear layers of a head", IMAGE_METHODS)
    hidden_dim: int = _setting(512, _COUNT, "the width inside a head", IMAGE_METHODS)
    embedding_dim: int = _setting(128, _COUNT, "the size of the embedding that the loss sees", IMAGE_METHODS)
    head_norm: bool = _setting(True, bool, "batch norm inside the heads", _TWO_VIEW_METHODS)
    embedding_norm: bool = _setting(False, bool, "batch norm on the embedding itself", _TWO_VIEW_METHODS)

    temperature: float = _setting(0.5, _POSITIVE, "lower puts more weight on the hardest negatives", ("simclr", "moco"))
    momentum: float = _setting(0.99, _SHARE, "of the slow encoder; short runs need a lower one", ("moco", "byol"))
    queue_size: int = _setting(4096, _COUNT, "the negatives; keep it well below the size of the data", ("moco",))
    bn_groups: int = _setting(8, _COUNT, "batch-norm groups in the global batch", ("moco",))
    symmetric: bool = _setting(True, bool, "each view serves as query and as key", ("moco",))
    bound: str = _setting("jsd", ("jsd", "infonce"), "the bound on mutual information", ("dim",))
    local_layer: int = _setting(2, cli.number(int, 1, 3), "the backbone stage that gives the patches", ("dim",))
    steps_ahead: int = _setting(12, _COUNT, "the frames that each context predicts", ("cpc",))

    image_size: int = _setting(224, cli.number(int, 8), "the side of a view; scales the next two", IMAGE_METHODS)
    eval_resize: int = _setting(256, cli.number(int, 8), "evaluation resizes the shorter side to this", IMAGE_METHODS)
    eval_size: int = _setting(224, cli.number(int, 8), "and then cuts out a central square this size", IMAGE_METHODS)
    min_crop: float = _setting(0.08, cli.number(float, 0, 1, above=True), "a crop's least area share", IMAGE_METHODS)
    flip_prob: float = _setting(0.5, _SHARE, "the chance of a mirror image", IMAGE_METHODS)
    jitter: tuple[float, ...] = _setting(
        (0.4, 0.4, 0.4, 0.1), _SHARE, "the ranges of brightness, contrast, saturation and hue", IMAGE_METHODS)
    jitter_prob: float = _setting(0.8, _SHARE, "the chance of colour jitter", IMAGE_METHODS)
    gray_prob: float = _setting(0.2, _SHARE, "the chance of grayscale", IMAGE_METHODS)
    blur_prob: tuple[float, ...] = _setting((0.0, 0.0), _SHARE, "the chance of blur in each view", IMAGE_METHODS)
    solarize_prob: tuple[float, ...] = _setting((0.0, 0.0), _SHARE, "and of solarisation", IMAGE_METHODS)
    sample_rate: int = _setting(16000, cli.number(int, 1000), "audio is resampled to this many Hz", ("cpc",))
    window: int = _setting(20480, cli.number(int, 2 * HOP), f"the samples in a clip, {HOP} to a frame", ("cpc",))
# fmt: on

    @property
    def audio(self) -> bool:
        return self.method == "cpc"

    @property
    def n_views(self) -> int:
        return 1 if self.method == "dim" else 2

    def in_use(self) -> dict[str, Any]:
        """The settings that have a value and that this method reads."""
        values = {f.name: getattr(self, f.name) for f in fields(self) if self.method in f.metadata["methods"]}
        return {name: value for name, value in values.items() if value is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `Config`."""
    group = parser.add_argument_group("the experiment", argument_default=argparse.SUPPRESS)
    for setting in fields(Config):
        accepts, help, methods = (setting.metadata[key] for key in ("accepts", "help", "methods"))
        how: dict[str, Any] = {"choices": accepts} if isinstance(accepts, tuple) else {"type": accepts, "metavar": "X"}
        if accepts is bool:
            how = {"action": argparse.BooleanOptionalAction}
        if isinstance(setting.default, tuple):
            how["nargs"] = len(setting.default)
        only = "" if methods in (METHODS, IMAGE_METHODS) else f" [{', '.join(methods)}]"
        group.add_argument(flag(setting.name), help=help + only, **how)


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    """The settings that were on the command line."""
    given = {f.name: getattr(args, f.name) for f in fields(Config) if hasattr(args, f.name)}
    if "init" in given:
        given["init"] = str(Path(given["init"]).expanduser().resolve())
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def resolve(method: str = "simclr", recipe: str = "quick", **given: Any) -> Config:
    """A recipe's settings, overridden by those given. What depends on an overridden setting follows it."""
    if (recipe, method) not in RECIPES:
        known = " or ".join(name for name, other in RECIPES if other == method)
        raise SystemExit(f"{method} has no recipe {recipe}: use --recipe {known}")
    base = Config(method=method, recipe=recipe, **RECIPES[recipe, method])
    wanted = replace(base, **given)
    follow: dict[str, Any] = {"lr": base.lr}
    rate_is_for = base.batch_size
    if wanted.optimizer != base.optimizer:
        follow, rate_is_for = dict(OPTIMIZERS[wanted.optimizer]), 256
    exponent = given.get("lr_exponent", follow.get("lr_exponent", base.lr_exponent))
    follow["lr"] *= (wanted.batch_size / rate_is_for) ** exponent
    follow["eval_size"] = given.get("eval_size", round(base.eval_size * wanted.image_size / base.image_size))
    follow["eval_resize"] = round(base.eval_resize * follow["eval_size"] / base.eval_size)
    follow["small_stem"] = wanted.arch.startswith("resnet") and wanted.image_size <= 64
    config = replace(base, **(follow | given))
    _check_combination(config, given)
    return config


def _check_combination(c: Config, given: dict[str, Any]) -> None:
    archs = AUDIO_ARCHS if c.audio else IMAGE_ARCHS
    if c.arch not in archs:
        raise SystemExit(f"{c.method} cannot use --arch {c.arch}: choose from {', '.join(archs)}")
    for setting in fields(Config):
        methods = setting.metadata["methods"]
        if setting.name in given and c.method not in methods:
            if c.audio or methods == ("cpc",):
                raise SystemExit(f"{flag(setting.name)} has no meaning for {c.method}: leave it out")
            cli.warn(f"{flag(setting.name)} has no effect on {c.method}")  # harmless in a sweep over methods
    if c.method == "moco" and c.bn_groups == 1:
        cli.warn("with --bn-groups 1 the shuffle does nothing, and batch statistics can give a query's key away")
    if c.small_stem and not c.arch.startswith("resnet"):
        raise SystemExit(f"--small-stem is for ResNets, and the backbone is {c.arch}: leave it out")
    if c.jitter[3] > 0.5:
        raise SystemExit(f"the hue range in --jitter is {c.jitter[3]}: use at most 0.5, which is half a turn")
    if c.eval_size > c.eval_resize:
        raise SystemExit(f"--eval-resize {c.eval_resize} is less than the central square: use {c.eval_size} or more")
    if c.audio and c.window // HOP <= c.steps_ahead:
        raise SystemExit(f"--window is too short to predict {c.steps_ahead} frames: use {HOP * (c.steps_ahead + 1)}+")


def check_shares(c: Config, processes: int) -> None:
    """Refuse a batch that the processes, the batch-norm groups or the micro-batches cannot share."""
    parts, who, least = processes, f"{processes} processes", 2 if c.micro_batch_size else 1
    if c.method == "moco":
        if c.bn_groups % processes:
            works = math.ceil(c.bn_groups / processes) * processes
            raise SystemExit(f"{who} cannot share --bn-groups {c.bn_groups}: use {works} or {works + processes}")
        parts, who, least = c.bn_groups, f"--bn-groups {c.bn_groups}", 2  # batch norm needs two images
    if c.batch_size % parts or c.batch_size < least * parts:
        works = max(c.batch_size // parts, least) * parts
        raise SystemExit(f"{who} cannot share --batch-size {c.batch_size}: use {works} or {works + parts}")
    if c.micro_batch_size == 2 and c.batch_size // processes % 2:
        raise SystemExit("--micro-batch-size 2 leaves one image alone, and batch norm needs two: use 3 or more")


def check_data_size(c: Config, n: int) -> None:
    """Refuse a batch, and warn of a queue, that n training items cannot fill."""
    if n < c.batch_size:
        raise SystemExit(f"--batch-size {c.batch_size} is more than the {n} training items: use {n} or less")
    if c.method == "moco" and n < c.queue_size:
        cli.warn(f"with {n} images, --queue-size {c.queue_size} makes each its own negative: try {max(1, n // 4)}")


def check_unchanged(saved: Config, given: dict[str, Any]) -> None:
    """Refuse flags that would change a resumed experiment. (Data may move, and is checked by its fingerprint.)"""
    was = asdict(saved)
    changed = [f"{flag(k)} {v} (it has {was[k]})" for k, v in given.items() if k != "data" and v != was[k]]
    if changed:
        raise SystemExit(f"--resume cannot change the run to {', '.join(changed)}: drop that, or use a new --out")
