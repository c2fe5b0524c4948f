"""The settings of an experiment, by topic, each with its default, what it accepts, and what it means.

`resolve("moco", "cifar", batch_size=128)` takes a recipe, and changes what is given and what follows from that.
"""

import json
import math
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from augment import MEAN, STD, Policy, quarter_turns, vertical_flip
from networks import HOP, IMAGE_BACKBONES, RESNETS, VITS
from recipes import OPTIMIZERS, RECIPES
from utils import UserError

IMAGE_ARCHS = (*IMAGE_BACKBONES, *RESNETS, *VITS)
AUDIO_ARCHS = ("quick-audio", "audio")
FROM_PYTHON = "python:"  # the `data` that `twoview.pretrain` was handed, and the start of such a backbone's `arch`
PARENTS: dict[str, list[str]] = {}  # the methods that each one inherits from; models.py fills it in


@dataclass(frozen=True)
class Range:
    """The numbers that a setting accepts: from `low`, or from just `above` it, to `high`."""

    kind: type
    low: float
    high: float = math.inf
    above: bool = False


_COUNT = Range(int, 1, 2**24)
_FEW = Range(int, 1, 64)
_TWO_OR_MORE = Range(int, 2, 2**20)
_LENGTH = Range(int, 1, 2**31)
_PIXELS = Range(int, 8, 8192)
_POSITIVE = Range(float, 0, above=True)
_NOT_NEGATIVE = Range(float, 0)
_SHARE = Range(float, 0, 1)  # a fraction or a probability
_AREA = Range(float, 0, 1, above=True)
SEED = Range(int, 0, 2**32 - 1)  # torch's CPU generator ignores higher bits


@dataclass(frozen=True)
class Topic:
    """A group of settings. Calling it makes one of them. `Config.reads` has the rule for which methods read it."""

    title: str
    not_for: tuple[str, ...] = ()  # the methods that never read these
    opt_in: bool = False  # whether only some methods do
    only_for: tuple[str, ...] = ()  # which of ours those are, unless each setting names its own

    def __call__(self, default: Any, accepts: Any, help: str, *methods: str) -> Any:
        """`accepts` is a `Range`, a tuple of choices, `bool` or `str`; or None for a setting that has no flag."""
        facts = {"topic": self, "accepts": accepts, "help": help, "methods": methods or self.only_for}
        return field(default=default, metadata=facts)


_experiment = Topic("the experiment")
_training = Topic("length, batch and optimiser")
_backbone = Topic("backbone", not_for=("cpc",))
_heads = Topic("projection head", not_for=("cpc",))
_projector = Topic("projection head", not_for=("cpc", "dim"))
_views = Topic("views", not_for=("cpc",))
_local = Topic(
    "multi-crop", opt_in=True, only_for=("simclr", "moco", "byol", "simsiam", "barlow", "vicreg", "dino", "lejepa")
)
_files = Topic("reading and evaluating images", not_for=("cpc",))
_custom = Topic("what `twoview.pretrain` found in the user's data and transforms")
_released = Topic("what an earlier release did otherwise, and its runs go on doing")
_method = Topic("settings of single methods", opt_in=True)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Config:
    """All that defines an experiment. A recipe overrides these defaults, and the checkpoint stores every field."""

    method: str = _experiment("simclr", str, "the method (default: simclr, or distill with --teacher)")
    data: str = _experiment(
        "sample", str, "what to train on: sample (the default), cifar10, cifar100, stl10, a folder or a LABELS.csv")
    recipe: str = _experiment("quick", str, "the named settings that the other flags change (default: suits the data)")
    arch: str = _experiment(
        "resnet18", str, f"the backbone: {', '.join(IMAGE_ARCHS + AUDIO_ARCHS)}, timm:NAME or hf:NAME_OR_FOLDER")
    init: str | None = _experiment(
        None, str, "start from these weights: timm:NAME, hf:NAME_OR_FOLDER, a run, or any tool's checkpoint")
    holdout: float = _experiment(
        0.2, Range(float, 0, 0.9),
        "the fraction of a labelled folder with no split that is held out (default: 0.2; 0 with --eval-data)")
    group_similar: bool = _experiment(
        True, bool, "find repeat shots of an object, and keep them on one side of a split as a group is kept")
    seed: int = _experiment(0, SEED, "fixes the initial weights, the order of the data and the views")
    columns: tuple[str, ...] = _experiment(
        (), str, "a label table's headings, as in: path=image_name label=target group=patient split=fold")

    epochs: int = _training(100, _LENGTH, "the length of the run; every schedule spans it")
    max_steps: int | None = _training(None, _LENGTH, "the length of the run in steps, in place of --epochs")
    min_steps: int = _training(
        0, Range(int, 0, 2**31), "with little data, an epoch is as many passes as give this many steps in all")
    batch_size: int = _training(256, _TWO_OR_MORE, "the global batch, whatever the number of processes")
    micro_batch_size: int | None = _training(
        None, _TWO_OR_MORE,
        "to save memory, the most images that a network and its batch norm take at once; the loss still sees all")
    optimizer: str = _training(
        "lars", tuple(OPTIMIZERS), "the optimiser; changing the recipe's also resets --lr and --weight-decay to suit")
    lr: float = _training(1.0, _POSITIVE, "the peak learning rate (default: the recipe's, scaled to the batch size)")
    lr_exponent: float = _training(1.0, _SHARE, "the default --lr grows as this power of the batch size")
    warmup_epochs: float = _training(10, _NOT_NEGATIVE, "the learning rate's linear warm-up; at most 1/4 of the run")
    lr_decay: str = _training("cosine", ("cosine", "linear", "none"), "how the learning rate falls to 0, if it does")
    bias_lr_scale: float = _training(1.0, _POSITIVE, "multiplies the learning rate of norm layers and biases")
    lr_in_momentum: bool = _training(False, bool, "LARS applies --lr before its momentum, as SimCLR's code does")
    adam_beta1: float = _training(0.9, Range(float, 0, 0.999), "the momentum of adam and adamw")
    weight_decay: float = _training(
        1e-6, _NOT_NEGATIVE, "weight decay: decoupled for adamw and muon, and otherwise part of the gradient")
    spare_norm_and_bias: bool = _training(True, bool, "exclude norm layers and biases from weight decay and from LARS")
    decay_tokens: bool = _training(False, bool, "weight decay on a ViT's class token and position embeddings too")
    clip_norm: float | None = _training(None, _POSITIVE, "the largest norm that each tensor's gradient may have")
    loss_weight: float = _training(1.0, _POSITIVE, "multiplies the loss's gradient, to match another code's scale")

    small_stem: bool = _backbone(
        False, bool, "start a ResNet with a 3x3 convolution and no max-pool (default: for views of up to 64 px)")
    zero_init_residual: bool = _backbone(False, bool, "start the last norm of each of a ResNet's branches at zero")
    patch_size: int | None = _backbone(
        None, Range(int, 1, 224), "the side of a patch in our ViTs (default: 16 px, or 4 for vit-quick)")
    arch_config: str | None = _backbone(None, None, "how to build a network of timm or transformers, as JSON")
    trained_blocks: int = _backbone(
        0, Range(int, 0), "train only this many of the backbone's last residual or transformer blocks; 0 for all")
    freeze_statistics: bool = _backbone(False, bool, "keep the backbone's batch-norm statistics as they are")
    backbone_lr_scale: float = _backbone(1.0, _POSITIVE, "multiplies the backbone's learning rate, and not the heads'")

    head_layers: int = _heads(
        2, Range(int, 0, 64), "linear layers in the head and BYOL's predictor; with 0 the loss sees the first features")
    hidden_dim: int = _heads(512, _COUNT, "the hidden width of the projection head and BYOL's predictor")
    embedding_dim: int = _heads(128, _COUNT, "the size of the embedding that the loss sees")
    head_norm: bool = _projector(True, bool, "batch norm after the heads' hidden layers")
    embedding_norm: bool = _projector(False, bool, "batch norm at the end of the projection head")
    embedding_bias: bool = _projector(
        True, bool, "a bias in each head's last linear layer, unless a batch norm follows it")
    embedding_scale: bool = _projector(False, bool, "give --embedding-norm a learned scale")
    embedding_shift: bool = _projector(False, bool, "give --embedding-norm a learned scale and a learned shift")
    head_init_std: float | None = _projector(
        None, _POSITIVE, "draw the projection head's initial weights with this standard deviation")

    image_size: int = _views(224, _PIXELS, "the side of a view in pixels; --eval-resize and --eval-size follow it")
    min_crop: float = _views(0.08, _AREA, "the least fraction of an image's area that a random crop keeps")
    flip_prob: float = _views(0.5, _SHARE, "probability of a horizontal flip")
    jitter: tuple[float, ...] = _views(
        (0.4, 0.4, 0.4, 0.1), _SHARE, "the strengths of colour jitter: brightness, contrast, saturation and hue")
    jitter_prob: float = _views(0.8, _SHARE, "probability of colour jitter")
    gray_prob: float = _views(0.2, _SHARE, "probability of grayscale")
    blur_prob: tuple[float, ...] = _views(
        (0.0, 0.0), _SHARE, "probability of Gaussian blur, for the first and the second view; further views alternate")
    blur_kernel: int | None = _views(None, _COUNT, "the odd side of the blur kernel (default: a tenth of the view's)")
    solarize_prob: tuple[float, ...] = _views(
        (0.0, 0.0), _SHARE, "probability of solarisation, for the first and the second view; further views alternate")
    vertical_flip_prob: float = _views(0.0, _SHARE, "probability of a vertical flip; 0.5 for rotation-invariant images")
    turn_prob: float = _views(0.0, _SHARE, "probability of 0 to 3 quarter turns; 1 for rotation-invariant images")
    interpolation: str = _views("bilinear", ("bilinear", "bicubic"), "how images are resized, in evaluation too")
    mean: tuple[float, ...] = _views(MEAN, None, "the mean that the backbone takes from RGB values of 0 to 1")
    std: tuple[float, ...] = _views(STD, None, "the standard deviation that it then divides by")

    views: int = _local(2, Range(int, 2, 64), "the number of full-size views of each image")
    local_views: int = _local(0, Range(int, 0, 64), "multi-crop: the number of small crops beside the --views")
    local_size: int | None = _local(None, _PIXELS, "the side of a small crop in pixels (default: half of --image-size)")
    local_crop: tuple[float, ...] = _local(
        (0.05, 0.4), _AREA, "the least and the greatest fraction of an image's area that a small crop keeps")
    local_solarize_prob: float = _local(0.0, _SHARE, "probability of solarisation, for a small crop")

    eval_resize: int = _files(256, _PIXELS, "evaluation resizes an image's shorter side to this many pixels")
    eval_size: int = _files(224, _PIXELS, "the side of the central square that evaluation cuts from the resized image")
    eval_whole: bool = _files(False, bool, "evaluate on the whole image, squeezed to a square, and not on its centre")
    eval_squash: bool = _files(False, None, "evaluation resizes both sides to eval_resize, and not the shorter alone")
    pixel_range: tuple[float, ...] | None = _files(
        None, Range(float, -math.inf),
        "the values that are black and white in files that are not plain 8-bit (default: found from the data)")
    found_pixel_range: bool = _files(False, None, "whether that range was found from the data, and not given")
    ignore_alpha: bool = _files(False, bool, "drop a fourth channel, such as infrared, that is no transparency")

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

    # Each of the rest ends with the methods of ours that read it.
    temperature: float = _method(
        0.5, _POSITIVE, "the loss's temperature (DINO: the student's); lower is sharper", "simclr", "moco", "dino")
    momentum: float = _method(
        0.99, _SHARE, "the momentum encoder's EMA, not SGD's; lower it for short runs", "moco", "byol", "dino")
    rising_momentum: bool = _method(True, bool, "raise --momentum to 1 over the run, along a cosine", "byol", "dino")

    queue_size: int = _method(4096, _COUNT, "the negatives in the queue; keep it well below the data's size", "moco")
    bn_groups: int = _method(8, _COUNT, "shuffling BN's groups in the global batch: the paper's GPUs", "moco")
    symmetric: bool = _method(True, bool, "use each view both as query and as key", "moco")

    predictor_dim: int = _method(512, _COUNT, "the width of the predictor's hidden layer", "simsiam")
    constant_predictor_lr: bool = _method(True, bool, "keep the predictor's learning rate at its peak", "simsiam")

    redundancy_weight: float = _method(0.0051, _NOT_NEGATIVE, "weighs the off-diagonal correlations (lambda)", "barlow")
    invariance_weight: float = _method(25.0, _NOT_NEGATIVE, "weighs the distance between the views (lambda)", "vicreg")
    variance_weight: float = _method(25.0, _NOT_NEGATIVE, "weighs the hinge on each dimension's std (mu)", "vicreg")
    covariance_weight: float = _method(1.0, _NOT_NEGATIVE, "weighs the off-diagonal covariances (nu)", "vicreg")

    prototypes: int = _method(65536, _TWO_OR_MORE, "the number of prototypes that images are sorted into (K)", "dino")
    teacher_temperature: float = _method(0.04, _POSITIVE, "sharpens the teacher; keep it below the student's", "dino")
    first_teacher_temperature: float = _method(0.04, _POSITIVE, "where that temperature starts its warm-up", "dino")
    teacher_warmup_epochs: float = _method(0.0, _NOT_NEGATIVE, "the length of that warm-up", "dino")
    center_momentum: float = _method(0.9, _SHARE, "the EMA of the centre of the teacher's scores", "dino")
    frozen_prototype_epochs: float = _method(1.0, _NOT_NEGATIVE, "the prototypes are not trained for this long", "dino")
    final_weight_decay: float | None = _method(None, _NOT_NEGATIVE, "--weight-decay goes to this by a cosine", "dino")
    masked_fraction: tuple[float, ...] = _method(
        (0.1, 0.5), _AREA, "the least and the greatest fraction of the patches that a masked view hides", "ibot")

    sigreg_weight: float = _method(0.05, _SHARE, "the weight of SIGReg (lambda); invariance has the rest", "lejepa")
    directions: int = _method(1024, Range(int, 1, 2**14), "the random directions that SIGReg tests in a step", "lejepa")

    teacher: str | None = _method(None, str, "distil this network: anything that --init takes", "distill")
    teacher_arch: str | None = _method(None, str, "its network, if it is another tool's file and no ResNet", "distill")
    unlabelled_only: bool = _method(False, None, "it learns from the unlabelled images alone", "distill")
    teacher_size: int | None = _method(None, _PIXELS, "feed it this size, to save time (default: its own)", "distill")

    bound: str = _method("jsd", ("jsd", "infonce"), "the bound on mutual information", "dim")
    local_layer: int = _method(2, Range(int, 1, 3), "the backbone stage whose feature map gives the patches", "dim")

    steps_ahead: int = _method(12, _COUNT, "the number of future frames that each context predicts", "cpc")
    sample_rate: int = _method(16000, Range(int, 1000, 768_000), "audio is resampled to this many Hz", "cpc")
    window: int = _method(
        20480, Range(int, 2 * HOP, 2**24), f"the samples in a training clip; {HOP} make a frame", "cpc")
# fmt: on

    def reads(self, setting: str) -> bool:
        """Whether a setting is for this method. A new method also reads those that its recipes name.

        A new setting that nothing names is for all.
        """
        facts = self.__dataclass_fields__[setting].metadata
        if not facts["topic"].opt_in:
            return not any(map(self.is_a, facts["topic"].not_for))
        names = settings_of(_local) if facts["topic"] is _local else [setting]  # multi-crop comes as a whole
        owners = [*facts["methods"], *(method for (_, method), row in RECIPES.items() if row.keys() & names)]
        return not owners or any(map(self.is_a, owners))

    def is_a(self, method: str) -> bool:
        """Whether this is that method, or a subclass of it."""
        return method == self.method or method in PARENTS.get(self.method, ())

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
    def takes_one_view(self) -> bool:
        return self.is_a("dim") or self.is_a("distill")

    @property
    def patch(self) -> int:
        """The side of the network's patches, or 1 if it has none."""
        if self.arch_config:
            return json.loads(self.arch_config)["patch_size"]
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
            return [self._global_view(i) for i in range(1 if self.takes_one_view else 2)]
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


def settings_of(topic: Topic) -> list[str]:
    return [setting.name for setting in fields(Config) if setting.metadata["topic"] is topic]


RELEASED_SETTINGS = settings_of(_released)
VIEW_SETTINGS = [*settings_of(_views), "local_size", "local_crop"]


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


def resolve(method: str = "simclr", recipe: str = "quick", **given: Any) -> Config:
    """A recipe's settings, overridden by those given."""
    return override(from_recipe(method, recipe), **given)


def from_recipe(method: str, recipe: str) -> Config:
    if (recipe, method) in RECIPES:
        return Config(method=method, recipe=recipe, **RECIPES[recipe, method])
    its_recipes = " or ".join(name for name, owner in RECIPES if owner == method)
    its_methods = " or ".join(owner for name, owner in RECIPES if name == recipe)
    fix = f"use the recipe {its_recipes}" if its_recipes else "add one for it to recipes.py"
    if its_methods:
        fix += f", or the method {its_methods}"
    raise UserError(f"{method} has no recipe {recipe}: {fix}")


def override(base: Config, **given: Any) -> Config:
    """Change the given settings. Those that depend on them follow, unless they are given too."""
    following = scale_lr(base, given) | scale_sizes(base, given)
    if "epochs" in given or "max_steps" in given:
        following["min_steps"] = 0
    return replace(base, **(following | given))


def scale_lr(base: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The learning rate grows with the batch. Another optimiser brings its own, and its own weight decay."""
    if given.get("optimizer", base.optimizer) == base.optimizer:
        usual, usual_batch_size = {"lr": base.lr, "lr_exponent": base.lr_exponent}, base.batch_size
    else:
        usual, usual_batch_size = OPTIMIZERS[given["optimizer"]], 256
    growth = given.get("batch_size", base.batch_size) / usual_batch_size
    exponent = given.get("lr_exponent", usual["lr_exponent"])
    return usual | {"lr": usual["lr"] * growth**exponent}


def scale_sizes(base: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The sizes of evaluation and of local views keep their ratio to the views'. Small views get the small stem."""
    wanted = replace(base, **given)

    def scaled(size: int) -> int:
        return round(size * wanted.image_size / base.image_size)

    eval_size = given.get("eval_size", wanted.in_whole_patches(scaled(base.eval_size)))
    return {
        "eval_size": eval_size,
        "eval_resize": at_eval_size(base, eval_size).eval_resize,
        "local_size": base.local_size and wanted.in_whole_patches(max(8, scaled(base.local_size))),
        "small_stem": wanted.arch.startswith("resnet") and wanted.image_size <= 64,
    }


def at_eval_size(config: Config, size: int) -> Config:
    """The settings for evaluating at another size, with the same fraction of the image cut away."""
    return replace(config, eval_size=size, eval_resize=round(config.eval_resize * size / config.eval_size))
