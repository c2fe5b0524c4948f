"""The settings of an experiment, each with its default, its range and its meaning. `batch_size` makes --batch-size.

`resolve("moco", "cifar", batch_size=128)` takes a recipe, and changes what is given and what follows from that.
"""

import argparse
import json
import math
import os
from collections.abc import Iterable
from dataclasses import Field, dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import utils
from augment import MEAN, STD, Policy, quarter_turns, vertical_flip
from networks import MIRROR_BLIND, VITS, image_archs
from recipes import OPTIMIZERS, RECIPES
from utils import UserError

PARENTS: dict[str, list[str]] = {}  # the methods that each one inherits from; `models.Method` fills it in
SETTINGS: dict[str, type["Config"]] = {}  # and each one's class of settings
AnyConfig = TypeVar("AnyConfig", bound="Config")
as_dataclass = dataclass(frozen=True, kw_only=True)  # as `Config` is


@dataclass(frozen=True)
class Range:
    """The finite numbers that a flag accepts: from `low`, or from just `above` it, to `high`."""

    kind: type
    low: float
    high: float = math.inf
    above: bool = False

    def __call__(self, text: str) -> Any:
        value = self.kind(text)
        if not (self.low <= value <= self.high and abs(value) < math.inf) or (self.above and value == self.low):
            limit = f" and at most {self.high:,}" if self.high < math.inf else " and finite"
            bound = "above" if self.above else "at least"
            raise argparse.ArgumentTypeError(f"must be {bound} {self.low}{limit}, not {text}")
        return value

    def __repr__(self) -> str:
        return self.kind.__name__  # for argparse's "invalid int value"


_COUNT = Range(int, 1, 2**24)
_TWO_OR_MORE = Range(int, 2, 2**20)
_LENGTH = Range(int, 1, 2**31)
_PIXELS = Range(int, 8, 8192)
_POSITIVE = Range(float, 0, above=True)
_NOT_NEGATIVE = Range(float, 0)
_SHARE = Range(float, 0, 1)  # a fraction or a probability
_AREA = Range(float, 0, 1, above=True)
SEED = Range(int, 0, 2**32 - 1)  # torch's CPU generator ignores higher bits


@dataclass(eq=False)
class Topic:
    """A group of settings. Calling it makes one of them. `Config.reads` has the rule for which methods read it."""

    title: str
    not_for: tuple[str, ...] = ()  # the methods that never read these
    opt_in: bool = False  # whether a method reads one only if the setting or one of the method's recipes says so

    def __call__(self, default: Any, accepts: Any, help: str, *methods: str) -> Any:
        """`accepts` is a `Range`, a tuple of choices, `bool` or `str`; or None for a setting that has no flag."""
        return field(default=default, metadata={"topic": self, "accepts": accepts, "help": help, "methods": methods})


_experiment = Topic("the experiment")
_method = Topic("settings of single methods", opt_in=True)
_training = Topic("length, batch and optimiser")
_backbone = Topic("backbone")
_heads = Topic("projection head")  # its sizes
_projector = Topic("projection head")  # and its layers, which a method with other heads does not read
_views = Topic("views")
_local = Topic("multi-crop", opt_in=True)
_evaluation = Topic("reading and evaluating images")
setting = Topic("this method's own settings")  # for a file in methods/


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Config:
    """All that defines an experiment. A recipe overrides these defaults, and the checkpoint stores every field."""

    also_reads: ClassVar[tuple[str, ...]] = ()  # in a relative's subclass: the opt-in settings that it shares
    usual_views: ClassVar[int] = 2  # of a method that does not read `views`
    needs_the_package: ClassVar[bool] = False
    optimizers: ClassVar = OPTIMIZERS

    method: str = _experiment("simclr", str, "simclr (the default), moco, byol, or the name of a file in methods/")
    data: str = _experiment("sample", str, "sample (default), cifar10, cifar100, stl10, FILE.npz, imagefolder:ROOT")
    recipe: str = _experiment("quick", str, "the named settings that the other flags change (default: suits the data)")
    arch: str = _experiment("resnet18", str, f"the backbone: {', '.join(image_archs())}")
    seed: int = _experiment(0, SEED, "fixes the initial weights, the order of the data and the views")

    # Each of these ends with the methods that read it.
    temperature: float = _method(0.5, _POSITIVE, "the loss's temperature; lower is sharper", "simclr", "moco")
    momentum: float = _method(0.99, _SHARE, "the momentum encoder's EMA; lower it for short runs", "moco", "byol")
    rising_momentum: bool = _method(True, bool, "raise --momentum to 1 over the run, along a cosine", "byol")
    queue_size: int = _method(4096, _COUNT, "the negatives in the queue; keep it well below the data's size", "moco")
    bn_groups: int = _method(8, _COUNT, "shuffling BN's groups in the global batch: the paper's GPUs", "moco")
    symmetric: bool = _method(True, bool, "use each view both as query and as key", "moco")

    epochs: int = _training(100, _LENGTH, "the length of the run; every schedule spans it")
    max_steps: int | None = _training(None, _LENGTH, "the length of the run in steps, in place of --epochs")
    min_steps: int = _training(0, Range(int, 0, 2**31), "with little data, stretch the run to this many steps")
    batch_size: int = _training(256, _TWO_OR_MORE, "the global batch, whatever the number of processes")
    optimizer: str = _training("lars", str, f"{', '.join(OPTIMIZERS)}; a change also resets --lr and --weight-decay")
    lr: float = _training(1.0, _POSITIVE, "the peak learning rate (default: the recipe's, scaled to the batch size)")
    lr_exponent: float = _training(1.0, _SHARE, "the default --lr grows as this power of the batch size")
    warmup_epochs: float = _training(10, _NOT_NEGATIVE, "the learning rate's linear warm-up; at most 1/4 of the run")
    lr_decay: str = _training("cosine", ("cosine", "linear", "none"), "how the learning rate falls to 0, if it does")
    bias_lr_scale: float = _training(1.0, _POSITIVE, "multiplies the learning rate of norm layers and biases")
    lr_in_momentum: bool = _training(False, bool, "LARS applies --lr before its momentum, as SimCLR's code does")
    adam_beta1: float = _training(0.9, Range(float, 0, 0.999), "the momentum of adam and adamw")
    weight_decay: float = _training(1e-6, _NOT_NEGATIVE, "decoupled for adamw and muon; otherwise part of the gradient")
    spare_norm_and_bias: bool = _training(True, bool, "exclude norm layers and biases from weight decay and from LARS")
    decay_tokens: bool = _training(False, bool, "weight decay on a ViT's class token and position embeddings too")
    clip_norm: float | None = _training(None, _POSITIVE, "the largest norm that each tensor's gradient may have")
    loss_weight: float = _training(1.0, _POSITIVE, "multiplies the loss's gradient, to match another code's scale")

    small_stem: bool = _backbone(False, bool, "a ResNet starts with a 3x3 convolution and no pool (default: to 64 px)")
    zero_init_residual: bool = _backbone(False, bool, "start the last norm of each of a ResNet's branches at zero")
    patch_size: int | None = _backbone(None, Range(int, 1, 224), "a ViT's patches (default: 16 px, or 4 for vit-quick)")
    backbone_lr_scale: float = _backbone(1.0, _POSITIVE, "multiplies the backbone's learning rate, and not the heads'")

    head_layers: int = _heads(2, Range(int, 0, 64), "linear layers in a head; with 0 the loss sees the first features")
    hidden_dim: int = _heads(512, _COUNT, "the hidden width of the projection head and BYOL's predictor")
    embedding_dim: int = _heads(128, _COUNT, "the size of the embedding that the loss sees")
    head_norm: bool = _projector(True, bool, "batch norm after the heads' hidden layers")
    embedding_norm: bool = _projector(False, bool, "batch norm at the end of the projection head")
    embedding_bias: bool = _projector(True, bool, "a bias in each head's last layer, unless a batch norm follows it")
    embedding_scale: bool = _projector(False, bool, "give --embedding-norm a learned scale")
    embedding_shift: bool = _projector(False, bool, "give --embedding-norm a learned scale and a learned shift")
    head_init_std: float | None = _projector(None, _POSITIVE, "the std of the projection head's initial weights")

    image_size: int = _views(224, _PIXELS, "the side of a view in pixels; --eval-resize and --eval-size follow it")
    min_crop: float = _views(0.08, _AREA, "the least fraction of an image's area that a random crop keeps")
    flip_prob: float = _views(0.5, _SHARE, "probability of a horizontal flip")
    jitter: tuple[float, ...] = _views((0.4, 0.4, 0.4, 0.1), _SHARE, "of brightness, contrast, saturation and hue")
    jitter_prob: float = _views(0.8, _SHARE, "probability of colour jitter")
    gray_prob: float = _views(0.2, _SHARE, "probability of grayscale")
    blur_prob: tuple[float, ...] = _views((0.0, 0.0), _SHARE, "probability of blur: for odd views, and for even ones")
    blur_kernel: int | None = _views(None, _COUNT, "the odd side of the blur kernel (default: a tenth of the view's)")
    solarize_prob: tuple[float, ...] = _views((0.0, 0.0), _SHARE, "probability of solarisation, as for --blur-prob")
    vertical_flip_prob: float = _views(0.0, _SHARE, "probability of a vertical flip; 0.5 for rotation-invariant images")
    turn_prob: float = _views(0.0, _SHARE, "probability of 0 to 3 quarter turns; 1 for rotation-invariant images")
    interpolation: str = _views("bilinear", ("bilinear", "bicubic"), "how images are resized, in evaluation too")
    mean: tuple[float, ...] = _views(MEAN, Range(float, -math.inf), "is taken from the input's RGB values of 0 to 1")
    std: tuple[float, ...] = _views(STD, _POSITIVE, "and they are then divided by this")

    views: int = _local(2, Range(int, 2, 64), "the number of full-size views of each image", "simclr", "moco", "byol")
    local_views: int = _local(0, Range(int, 0, 64), "the number of small crops beside the --views")
    local_size: int | None = _local(None, _PIXELS, "the side of a small crop in pixels (default: half of --image-size)")
    local_crop: tuple[float, ...] = _local((0.05, 0.4), _AREA, "the least and the greatest area of a small crop")
    local_solarize_prob: float = _local(0.0, _SHARE, "probability of solarisation, for a small crop")

    eval_resize: int = _evaluation(256, _PIXELS, "resize an image's shorter side to this many pixels")
    eval_size: int = _evaluation(224, _PIXELS, "and then cut out a central square of this side")
# fmt: on

    def reads(self, name: str) -> bool:
        """Whether a setting is for this method. An opt-in setting that no method and no recipe names is for all."""
        topic = self.__dataclass_fields__[name].metadata["topic"]
        if not topic.opt_in:
            return not any(map(self.is_a, topic.not_for))
        multi_crop = {f.name for f in fields(self) if f.metadata["topic"] is _local}
        names = multi_crop if name in multi_crop else {name}  # a method reads all of those, or none
        owners = [method for each in names for method in self.__dataclass_fields__[each].metadata["methods"]]
        owners += [method for (_, method), recipe in RECIPES.items() if names & recipe.keys()]
        return not owners or any(map(self.is_a, owners)) or not names.isdisjoint(self.also_reads)

    def for_classes(self, classes: list[str]) -> Self:
        """A method's setting `n_classes`, if it has one, comes from the data."""
        found: dict[str, Any] = {"n_classes": len(classes)} if hasattr(self, "n_classes") else {}
        return replace(self, **found)

    def is_a(self, method: str) -> bool:
        """Whether this is that method, or a subclass of it."""
        return method == self.method or method in PARENTS.get(self.method, ())

    @property
    def patch(self) -> int:
        """The side of the network's patches, or 1 if it has none."""
        return self.patch_size or VITS.get(self.arch, {}).get("patch_size", 1)

    def in_whole_patches(self, size: int) -> int:
        """The largest side up to `size` that the network takes."""
        return max(self.patch, size - size % self.patch)

    @property
    def head_widths(self) -> list[int]:
        """The output width of each linear layer of the projection head."""
        return [self.hidden_dim] * (self.head_layers - 1) + [self.embedding_dim]

    def view_policies(self) -> list[Policy]:
        """The views that these settings describe, with any local ones last."""
        if not self.reads("views"):
            return [self._global_view(i) for i in range(self.usual_views)]
        return [self._global_view(i) for i in range(self.views)] + [self._local_view()] * self.local_views

    def _global_view(self, index: int) -> Policy:
        extras = {vertical_flip: self.vertical_flip_prob, quarter_turns: self.turn_prob}
        return Policy(
            size=self.image_size,
            min_crop=self.min_crop,
            flip_prob=self.flip_prob,
            jitter=self.jitter,
            jitter_prob=self.jitter_prob,
            gray_prob=self.gray_prob,
            blur_prob=self.blur_prob[index % 2],
            solarize_prob=self.solarize_prob[index % 2],
            interpolation=self.interpolation,
            blur_kernel=self.blur_kernel,
            extras=tuple(partial(extra, probability=chance) for extra, chance in extras.items() if chance),
            mean=self.mean,
            std=self.std,
        )

    def _local_view(self) -> Policy:
        return replace(
            self._global_view(0),
            size=self.local_size or self.in_whole_patches(max(8, self.image_size // 2)),
            min_crop=self.local_crop[0],
            max_crop=self.local_crop[1],
            blur_prob=min(0.5, max(self.blur_prob)),  # DINO's, in a recipe that blurs at all
            blur_kernel=None,
            solarize_prob=self.local_solarize_prob,
        )

    def faults(self) -> dict[str, Any]:
        """Each message, with whether it is due. A relative's subclass adds its own."""
        local_size, head_weights = self.local_size or 0, sum(map(math.prod, pairwise([2048, *self.head_widths])))
        has_no_patches = self.arch in image_archs() and self.arch not in VITS
        faults: dict[str, Any] = {
            "the hue's range in --jitter must be at most 0.5, which is half a turn": self.jitter[3] > 0.5,
            "--blur-kernel must be odd": self.blur_kernel and self.blur_kernel % 2 == 0,
            "--blur-kernel must be at most --image-size": (self.blur_kernel or 0) > self.image_size,
            "--local-crop is empty: give the lower fraction first": self.local_crop[0] > self.local_crop[1],
            f"--local-size must be {self.image_size} or less": self.local_views and local_size > self.image_size,
            f"--eval-resize must be at least --eval-size {self.eval_size}": self.eval_resize < self.eval_size,
            f"--small-stem is for ResNets, not {self.arch}": self.small_stem and not self.arch.startswith("resnet"),
            f"--patch-size is for our ViTs, not {self.arch}": self.patch_size and has_no_patches,
            f"{self.arch} is blind to a flip: use --arch speedrun": self.arch in MIRROR_BLIND and not self.flip_prob,
            "--hidden-dim is past the limit of 2^31 weights": head_weights > 2**31,
            "--queue-size x --embedding-dim is past the limit of 2^31": self.queue_size * self.embedding_dim > 2**31,
        }
        smallest = min(policy.size for policy in self.view_policies())
        name = "--image-size" if smallest == self.image_size else "--local-size"
        faults[f"{self.arch} needs views of at least 12 px: raise {name}"] = "speedrun" in self.arch and smallest < 12
        for name in "image_size", "eval_size", "local_size":
            size = getattr(self, name) or 0
            fix = f"use {self.in_whole_patches(size)} or {self.in_whole_patches(size) + self.patch}"
            faults[f"{flag_of(name)} {size} is not whole patches of {self.patch} px: {fix}"] = size % self.patch
        return faults

    def check(self, given: dict[str, Any]) -> None:
        """Refuse settings that cannot go together, and warn of any given one that does nothing."""
        for fault, is_due in self.faults().items():
            if is_due:
                raise UserError(fault)
        needs = {
            "--embedding-norm": (not self.embedding_norm, ["embedding_scale", "embedding_shift"]),
            "--optimizer adam or adamw": ("adam" not in self.optimizer, ["adam_beta1"]),
            "--optimizer lars": (self.optimizer != "lars", ["lr_in_momentum"]),
            "--local-views": (not self.local_views, ["local_size", "local_crop", "local_solarize_prob"]),
        }
        lacks = {name: need for need, (is_lacking, names) in needs.items() if is_lacking for name in names}
        for name, value in given.items():
            if not self.reads(name):  # which is harmless in a sweep over methods
                utils.warn(f"{flag_of(name)} is not a setting of {self.method}")
            elif value and name in lacks:
                utils.warn(f"{flag_of(name)} has no effect without {lacks[name]}")

    def check_batch(self, processes: int, n_items: int) -> None:
        """Refuse a batch that the training items cannot fill, or that the processes or MoCo's groups cannot share."""
        parts, who, least = processes, f"{processes} processes", 1
        if self.reads("bn_groups"):
            if self.bn_groups % processes:
                works = math.ceil(self.bn_groups / processes) * processes
                raise UserError(f"{who} cannot share --bn-groups {self.bn_groups}: use {works} or {works + processes}")
            parts, who, least = self.bn_groups, f"--bn-groups {self.bn_groups}", 2  # batch norm needs two images
        if self.batch_size % parts or self.batch_size < least * parts:
            works = max(self.batch_size // parts, least) * parts
            raise UserError(f"{who} cannot share --batch-size {self.batch_size}: use {works} or {works + parts}")
        if n_items < self.batch_size:
            raise UserError(f"--batch-size {self.batch_size} is more than the training items: use {n_items} or less")
        if self.reads("queue_size") and n_items < self.queue_size:
            utils.warn(f"--queue-size {self.queue_size} exceeds the {n_items} images, so each is its own negative")
        if self.reads("bn_groups") and self.bn_groups == 1:
            utils.warn("with --bn-groups 1 the shuffle does nothing, and batch statistics can give a key away")


@dataclass(frozen=True)
class Schedule:
    """A run's length, in steps."""

    steps_per_epoch: float  # an epoch is one pass over the data, or with `min_steps` and little data several
    total_steps: int
    warmup_steps: int

    @classmethod
    def of(cls, config: Config, n_items: int) -> Self:
        steps_per_pass = n_items // config.batch_size  # the last, short batch is left out
        steps_per_epoch = max(steps_per_pass, config.min_steps / config.epochs)
        total_steps = config.max_steps or round(config.epochs * steps_per_epoch)
        return cls(steps_per_epoch, total_steps, round(config.warmup_epochs * steps_per_epoch))


def settings_class(method: str) -> type[Config]:
    module, kind = utils.import_relative(method), SETTINGS.get(method, Config)
    if module and (method not in SETTINGS or getattr(module, "Settings", kind) is not kind):
        raise UserError(f'methods/{method}.py needs `class NAME(Method, name="{method}", settings=Settings)`')
    return kind


def beyond_the_flat_program(values: dict[str, Any]) -> list[str]:
    """Those of these settings that only the package can serve, as flags."""
    kind = settings_class(values.get("method", Config.method))
    known = {"recipe": [recipe for recipe, _ in RECIPES], "arch": image_archs(), "optimizer": OPTIMIZERS}
    names = [name for name in values if name not in kind.__dataclass_fields__]
    names += [name for name in known if name in values and values[name] not in known[name]]
    return [f"{flag_of(name)} {values[name]}" for name in (["method"] if kind.needs_the_package else names)]


def resolve(method: str = "simclr", recipe: str = "quick", **given: Any) -> Any:
    """A recipe's settings, overridden by those given."""
    return override(settings_class(method)(method=method, recipe=recipe, **find_recipe(method, recipe)), **given)


def find_recipe(method: str, recipe: str, recipes: dict[tuple[str, str], Any] = RECIPES) -> dict[str, Any]:
    if (recipe, method) in recipes:
        return recipes[recipe, method]
    if its_recipes := [name for name, owner in recipes if owner == method]:
        raise UserError(f"{method} has no recipe {recipe}: use {' or '.join(its_recipes)}")
    methods = dict.fromkeys([owner for _, owner in recipes] + utils.relatives())
    raise UserError(f"there is no method {method} with a recipe: use one of {', '.join(methods)}")


def default_recipe(method: str, suited: str) -> str:
    """`suited` is the recipe that suits the data."""
    if (suited, method) in RECIPES or ("quick", method) not in RECIPES:
        return suited
    utils.warn(f"this data suits the {suited} recipe, which {method} lacks: it gets quick, with its tiny network")
    return "quick"


def override(base: AnyConfig, **given: Any) -> AnyConfig:
    """Change the given settings. Those that depend on them follow, unless they are given too."""
    following = _scale_lr(base, given) | _scale_sizes(base, given)
    if "epochs" in given or "max_steps" in given:
        following["min_steps"] = 0
    return replace(base, **(following | given))


def _scale_lr(base: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The learning rate grows with the batch. Another optimiser brings its own, and its own weight decay."""
    usual, usual_batch_size = {"lr": base.lr, "lr_exponent": base.lr_exponent}, base.batch_size
    if given.get("optimizer", base.optimizer) != base.optimizer:
        usual, usual_batch_size = base.optimizers[given["optimizer"]], 256
    growth = given.get("batch_size", base.batch_size) / usual_batch_size
    return usual | {"lr": usual["lr"] * growth ** given.get("lr_exponent", usual["lr_exponent"])}


def _scale_sizes(base: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The sizes are whole patches, and keep their ratio to the views'. Small views get the small stem."""
    patch_size = base.patch_size if given.get("arch", base.arch) in VITS else None
    wanted = replace(replace(base, patch_size=patch_size), **given)
    size = given.get("image_size", wanted.in_whole_patches(base.image_size))
    eval_size = given.get("eval_size", wanted.in_whole_patches(round(base.eval_size * size / base.image_size)))
    local_size = base.local_size and max(8, round(base.local_size * size / base.image_size))
    return {
        "patch_size": patch_size,
        "image_size": size,
        "eval_size": eval_size,
        "eval_resize": round(base.eval_resize * eval_size / base.eval_size),
        "local_size": local_size and wanted.in_whole_patches(local_size),
        "small_stem": wanted.arch.startswith("resnet") and size <= 64,
    }


# The command line.


class Parser(argparse.ArgumentParser):
    """It reports a mistake in one line, and has the flags for the hardware."""

    def __init__(self, description: str | None, epilog: str = "", hardware: bool = True, **options: Any) -> None:
        layout = partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=120)
        options |= {"usage": "%(prog)s ...", "formatter_class": layout, "allow_abbrev": False}
        super().__init__(description=description, epilog=epilog, **options)
        if hardware:
            workers = min(32, max(1, utils.usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
            add = self.add_argument_group("hardware").add_argument
            add("--device", type=str, default="auto", help="cpu, cuda, cuda:N or mps (default: cuda if there is one)")
            add("--workers", type=Range(int, 0, 1024), default=workers, metavar="N", help="processes that decode files")
            add("--precision", choices=["auto", *utils.DTYPES], help="default: auto to train, and fp32 for features")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see --help")

    def added_flags(self, options: argparse.Namespace, ours: Iterable[str]) -> dict[str, Any]:
        """The values of the flags that a fork has added with a plain `add_argument`, as JSON would have them."""
        names = {action.dest for action in self._actions} - {*ours, "help", "device", "workers", "precision"}
        return json.loads(json.dumps({x: getattr(options, x) for x in sorted(names) if x in options}, default=str))

    def add_settings(self, settings: Any) -> None:
        """A flag for each of these fields of `Config`, grouped by topic. One that is not given sets no option."""
        groups: dict[str, Any] = {}
        flagged = [each for each in settings if each.metadata["accepts"]]
        for each in sorted(flagged, key=lambda each: each.metadata["topic"] is not setting):  # a relative's come first
            title, help, methods = each.metadata["topic"].title, each.metadata["help"], each.metadata["methods"]
            if title not in groups:
                groups[title] = self.add_argument_group(title, argument_default=argparse.SUPPRESS)
            help += f" [{', '.join(methods)}]" if methods else ""
            groups[title].add_argument(flag_of(each.name), help=help, **_how_to_read(each))


def _how_to_read(setting: Field[Any]) -> dict[str, Any]:
    accepts = setting.metadata["accepts"]
    if accepts is bool:
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(accepts, tuple):
        return {"choices": accepts}
    count = (len(setting.default) or "+") if isinstance(setting.default, tuple) else None
    metavar = "NAME" if accepts is str else "N" if accepts.kind is int else "X"
    return {"type": accepts, "nargs": count, "metavar": metavar}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def given_settings(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of these settings that the user chose."""
    given = {name: getattr(options, name) for name in names if name in options}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def checkpoint_path(text: str | Path) -> Path:
    """A run's folder stands for its checkpoint."""
    path = Path(text).expanduser()
    return path / "checkpoint.pt" if path.is_dir() else path
