"""The methods. Each `forward` takes this process's share of a batch and returns the loss.

n is that share, N the global batch and D the size of an embedding. `gather` goes from n rows to N, and
`my_rows` back; in a single process neither does anything. There are two views unless the user asks for multi-crop,
and then `pairs` is just [(0, 1)], and `predictions` [(0, 1), (1, 0)]. docs/extending.md shows how to add a method.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import losses
import utils
from augment import Policy, to_device
from batching import freeze_statistics, group_batch_norm
from cli import UserError
from config import Config
from multicrop import average, forward_together, forward_views, pairs, predictions
from networks import Encoder, PatchEncoder, SequenceEncoder, build_backbone, mlp, networks_in, train_only_last_blocks
from optim import cosine_schedule
from pretrained import LibraryBackbone
from utils import gather, mean_of_processes, my_rows

_METHODS: dict[str, type["Method"]] = {}


class Method(nn.Module):
    """All that the training loop knows of a method. `class New(Method, name="new")` makes it `--method new`.

    A method needs an `encoder`, `from_config` and `forward`. The rest has defaults.
    """

    encoder: Any  # the trained network: a backbone and its projection head
    evaluated_backbone = "encoder.backbone"  # the submodule that is judged and exported
    n_global = 2  # how many of the views are full-size; any others follow them

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if name:
            _METHODS[name] = cls

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.step_rng = np.random.default_rng(0)  # for the method's own random numbers; see `begin_step`
        self.epochs_done = 0.0
        self.logged_terms: list[tuple[str, Tensor]] = []  # those of the latest forward pass
        self.register_forward_pre_hook(_forget_terms)

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        """The untrained method around an untrained backbone."""
        raise NotImplementedError

    def before_step(self) -> None:
        """Called between the backward pass and the optimiser step. In fp16 the gradients may still be scaled."""

    def after_step(self, progress: float) -> None:
        """Called after each optimiser step, with the share of the run that came before that step.

        Autograd is on here, so mark an override that changes tensors with `@torch.no_grad()`.
        """

    def view_policies(self, config: Config) -> list[Policy]:
        """The size and the augmentations of each view that `forward` gets."""
        return config.view_policies()

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        """Parameters that `schedule_group` should know by a name. All others are in groups named ""."""
        return {}

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        """Called before each optimiser step, for each of its groups. May change the group's "lr" or "weight_decay"."""

    def find_networks(self) -> list[nn.Module]:
        """The modules that map a batch row by row, and so can be compiled and run in micro-batches."""
        return networks_in(self)

    def log(self, **terms: Tensor | float) -> None:
        """Send the mean of each term to metrics.jsonl and TensorBoard. This does not wait for the device."""
        for name, value in terms.items():
            self.logged_terms.append((name, torch.as_tensor(value).detach().float().mean()))

    def diagnose(self, terms: dict[str, float]) -> str | None:
        """Called with the means of the logged terms at each report. Returns a warning for the user, if one is due."""
        return None

    def begin_step(self, seed: int, step: int, epochs_done: float) -> None:
        """The loop calls this, to make all randomness a function of the step. A resumed run then draws the same."""
        self.epochs_done = epochs_done
        self.step_rng = utils.step_rng(seed, step)  # the same in every process
        utils.seed_dropout(seed, step)  # another in each process


def _forget_terms(method: Method, inputs: Any) -> None:
    method.logged_terms = []


class SimCLR(Method, name="simclr"):
    """Tell an image's other view from every other view in the batch.

    Chen et al. (2020), algorithm 1: https://arxiv.org/abs/2002.05709
    """

    def __init__(self, encoder: nn.Module, temperature: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.temperature = temperature

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone), config.temperature)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = forward_together(self.encoder, views)  # (n, D) each; one pass, so batch norm sees both views
        z = [gather(each) for each in z]  # (N, D): other processes' images are negatives too
        mine = my_rows(len(z[0]))
        return average(
            losses.nt_xent(z[i], z[j], self.temperature, anchors=mine, log=self.log)
            for i, j in pairs(len(views), self.n_global)
        )


class MoCo(Method, name="moco"):
    """Tell a query's key from a queue of earlier keys, which a momentum encoder made.

    He et al. (2020), algorithm 1: https://arxiv.org/abs/1911.05722
    """

    queue: Tensor  # (K, D) raw keys, oldest first; the loss normalises them
    new_keys: list[Tensor]  # this step's, which join the queue after it

    def __init__(
        self, encoder: nn.Module, dim: int, queue_size: int, momentum: float, temperature: float, symmetric: bool
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.register_buffer("queue", torch.randn(queue_size, dim))
        self.momentum = momentum
        self.temperature = temperature
        self.symmetric = symmetric

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        # Each group has its own batch-norm statistics, as each of the paper's GPUs has.
        encoder = group_batch_norm(build_encoder(config, backbone), group_size=config.batch_size // config.bn_groups)
        return cls(
            encoder, config.embedding_dim, config.queue_size, config.momentum, config.temperature, config.symmetric
        )

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        query_views, key_views = list(range(len(views))), list(reversed(range(self.n_global)))
        if not self.symmetric:  # the second view gives the keys, and no queries
            key_views = [query_views.pop(1)]
        queries = forward_views(self.encoder, [views[i] for i in query_views])  # (n, D) each
        self.new_keys = [self.shuffled_keys(views[j]) for j in key_views]  # (N, D) each
        return average(
            losses.info_nce(query, key[my_rows(len(key))], self.queue, self.temperature, log=self.log)
            for i, query in zip(query_views, queries, strict=True)
            for j, key in zip(key_views, self.new_keys, strict=True)
            if i != j
        )

    @torch.no_grad()
    def shuffled_keys(self, x: Tensor) -> Tensor:
        """Shuffling BN (He et al., section 3.3): a key is normalised with other images than its query."""
        x = gather(x)
        shuffle = _fixed_shuffle(len(x), x.device)
        my_images = x[shuffle[my_rows(len(x))]]
        keys = gather(self.key_encoder(my_images))
        unshuffle = shuffle.argsort()
        return keys[unshuffle]

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        ema_update(self.key_encoder, self.encoder, self.momentum)
        queue_size = len(self.queue)
        enqueued = torch.cat([self.queue, *self.new_keys])
        self.queue = enqueued[-queue_size:].clone()  # dequeue the oldest


def _fixed_shuffle(length: int, device: torch.device) -> Tensor:
    """In place of `randperm`: every batch arrives in a new random order, so one permutation serves them all.

    Multiples of the golden ratio, modulo 1, send neighbours as far apart as can be.
    """
    golden_ratio = (1 + 5**0.5) / 2
    return (torch.arange(length, device=device) * golden_ratio % 1).argsort(stable=True)


class BYOL(Method, name="byol"):
    """Predict the embedding that a target network, an EMA of the online one, gives the other view.

    Grill et al. (2020), algorithm 1: https://arxiv.org/abs/2006.07733
    """

    def __init__(self, encoder: nn.Module, predictor: nn.Module, momentum: float, final_momentum: float = 1.0) -> None:
        super().__init__()
        self.encoder = encoder
        self.predictor = predictor
        self.target = copy.deepcopy(encoder).requires_grad_(False)
        self.momentum = momentum
        self.final_momentum = final_momentum

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        encoder = build_encoder(config, backbone)
        predictor = mlp([config.embedding_dim, *config.head_widths], config.head_norm, last_bias=config.embedding_bias)
        return cls(encoder, predictor, config.momentum, 1.0 if config.rising_momentum else config.momentum)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        p = forward_views(lambda x: self.predictor(self.encoder(x)), views)  # (n, D) each
        with torch.no_grad():  # the stop-gradient
            z = forward_views(self.target, views[: self.n_global])
        return 2 * average(losses.byol(p[i], z[j]) for i, j in predictions(len(p), len(z)))  # the paper adds the two

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        ema_update(self.target, self.encoder, cosine_schedule(self.momentum, self.final_momentum, progress))


@torch.no_grad()
def ema_update(target: nn.Module, online: nn.Module, momentum: float) -> None:
    """The exponential moving average: target = momentum * target + (1 - momentum) * online, for every parameter."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), 1 - momentum)


class SimSiam(Method, name="simsiam"):
    """BYOL without the momentum encoder. With more than two views, each predicts the mean of the others (FastSiam).

    Chen and He (2021), algorithm 1: https://arxiv.org/abs/2011.10566
    """

    def __init__(self, encoder: nn.Module, predictor: nn.Module, predictor_lr: float | None = None) -> None:
        super().__init__()
        self.encoder = encoder
        self.predictor = predictor
        self.predictor_lr = predictor_lr

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        encoder = build_encoder(config, backbone)
        widths = [config.embedding_dim, config.predictor_dim, config.embedding_dim]
        predictor = mlp(widths, config.head_norm, last_bias=config.embedding_bias)
        return cls(encoder, predictor, config.lr if config.constant_predictor_lr else None)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = forward_views(self.encoder, views)  # (n, D) each
        terms = []
        for i in range(len(views)):
            target = average(z[j] for j in range(self.n_global) if j != i).detach()  # the stop-gradient
            terms.append(losses.simsiam(self.predictor(z[i]), target))
        return average(terms)

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"predictor": self.predictor.parameters()}

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        if group["name"] == "predictor" and self.predictor_lr:  # section 4.2: a constant rate does better
            group["lr"] = self.predictor_lr


class BarlowTwins(Method, name="barlow"):
    """Make each dimension correlate with itself across the two views, and with no other dimension.

    Zbontar et al. (2021), algorithm 1: https://arxiv.org/abs/2103.03230
    """

    def __init__(self, encoder: nn.Module, redundancy_weight: float = 0.0051) -> None:
        super().__init__()
        self.encoder = encoder
        self.redundancy_weight = redundancy_weight

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone), config.redundancy_weight)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = [gather(each) for each in forward_views(self.encoder, views)]  # (N, D): correlations of the global batch
        return average(
            losses.barlow_twins(z[i], z[j], redundancy_weight=self.redundancy_weight, log=self.log)
            for i, j in pairs(len(views), self.n_global)
        )


class VICReg(Method, name="vicreg"):
    """Pull the two views together, keep each dimension's variance up, and decorrelate the dimensions.

    Bardes et al. (2022), section 4: https://arxiv.org/abs/2105.04906
    """

    def __init__(self, encoder: nn.Module, **weights: float) -> None:
        super().__init__()
        self.encoder = encoder
        self.weights = weights  # of the loss's three terms

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(
            build_encoder(config, backbone),
            invariance_weight=config.invariance_weight,
            variance_weight=config.variance_weight,
            covariance_weight=config.covariance_weight,
        )

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = [gather(each) for each in forward_views(self.encoder, views)]  # (N, D): variances of the global batch
        return average(
            losses.vicreg(z[i], z[j], **self.weights, log=self.log) for i, j in pairs(len(views), self.n_global)
        )


class DINO(Method, name="dino"):
    """Sort images into prototypes as a teacher, an EMA of this student, sorts their other views.

    Caron et al. (2021), algorithm 1: https://arxiv.org/abs/2104.14294
    """

    evaluated_backbone = "teacher.backbone"
    center: Tensor  # (K,) the running mean of the teacher's scores

    def __init__(self, encoder: nn.Module, config: Config) -> None:
        super().__init__()
        self.encoder = encoder  # the student
        self.prototypes = nn.Linear(config.embedding_dim, config.prototypes, bias=False)  # its weight is (K, D)
        self.teacher = copy.deepcopy(encoder).requires_grad_(False)
        self.teacher_prototypes = copy.deepcopy(self.prototypes).requires_grad_(False)
        self.register_buffer("center", torch.zeros(config.prototypes))
        self.config = config

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone, nn.GELU), config)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = torch.stack(forward_together(self.encoder, views))  # (V, n, D)
        student_scores = losses.prototype_scores(z, self.prototypes.weight)  # (V, n, K)
        with torch.no_grad():
            z = torch.stack(forward_together(self.teacher, views[: self.n_global]))  # (G, n, D)
            scores = losses.prototype_scores(z, self.teacher_prototypes.weight)
            # Centring keeps one prototype from taking all images, and sharpening keeps them from being all alike.
            targets = ((scores - self.center) / self.teacher_temperature()).softmax(dim=2)
            self.batch_center = mean_of_processes(scores.mean(dim=(0, 1)))
            usage = mean_of_processes(targets.mean(dim=(0, 1)))
            self.log(teacher_entropy=losses.entropy(targets), usage_entropy=losses.entropy(usage))
        return losses.dino(student_scores, targets, self.config.temperature)

    def teacher_temperature(self) -> float:
        c = self.config
        warmed = min(1, self.epochs_done / c.teacher_warmup_epochs) if c.teacher_warmup_epochs else 1
        return (1 - warmed) * c.first_teacher_temperature + warmed * c.teacher_temperature

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"prototypes": self.prototypes.parameters()}  # apart, as they sit out the first steps

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        if group["decays"] and self.config.final_weight_decay is not None:
            group["weight_decay"] = cosine_schedule(self.config.weight_decay, self.config.final_weight_decay, progress)

    def before_step(self) -> None:
        if self.epochs_done < self.config.frozen_prototype_epochs:
            self.prototypes.weight.grad = None

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        c = self.config
        momentum = cosine_schedule(c.momentum, 1.0 if c.rising_momentum else c.momentum, progress)
        ema_update(self.teacher, self.encoder, momentum)
        ema_update(self.teacher_prototypes, self.prototypes, momentum)
        self.center.lerp_(self.batch_center, 1 - c.center_momentum)

    def diagnose(self, terms: dict[str, float]) -> str | None:
        """The two collapses of section 5.3. An untrained teacher is near the first, so it gets the warm-up's time."""
        is_uniform = terms["teacher_entropy"] > 0.98 * math.log(len(self.center))
        if is_uniform and self.epochs_done >= self.config.warmup_epochs:
            return "the teacher finds all prototypes alike, which is a collapse: lower --teacher-temperature or --lr"
        if terms["usage_entropy"] < 0.5:
            return "the teacher gives all images one prototype, which is a collapse: lower --center-momentum or --lr"
        return None


class LeJEPA(Method, name="lejepa"):
    """Pull an image's views together, and make the embeddings a standard normal distribution. Nothing else.

    Balestriero and LeCun (2025), algorithm 2: https://arxiv.org/abs/2511.08544
    """

    def __init__(self, encoder: nn.Module, sigreg_weight: float = 0.05, n_directions: int = 1024) -> None:
        super().__init__()
        self.encoder = encoder
        self.sigreg_weight = sigreg_weight
        self.n_directions = n_directions

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone), config.sigreg_weight, config.directions)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z = torch.stack([gather(each) for each in forward_together(self.encoder, views)])  # (V, N, D)
        directions = self.step_rng.standard_normal((z.shape[2], self.n_directions))  # (D, M), new at each step
        directions_here = to_device(directions, z.device).to(torch.promote_types(z.dtype, torch.float32))
        return losses.lejepa(z, directions_here, sigreg_weight=self.sigreg_weight, n_global=self.n_global, log=self.log)


class DeepInfoMax(Method, name="dim"):
    """From an image's summary, tell its own patches from the patches of other images.

    Hjelm et al. (2019), section 3.2, without the global and the prior term: https://arxiv.org/abs/1808.06670
    """

    def __init__(self, encoder: PatchEncoder, bound: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.bound = bound

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(PatchEncoder(backbone, config.local_layer, config.head_widths), config.bound)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        (x,) = views
        summary, patches = self.encoder(x)  # (n, D) and (n, M, D)
        summary, patches = gather(summary), gather(patches)
        return losses.deep_infomax(summary, patches, self.bound, anchors=my_rows(len(summary)), log=self.log)


class CPC(Method, name="cpc"):
    """Contrastive Predictive Coding: from the sound so far, tell the next frames from all other frames.

    van den Oord et al. (2018), section 2: https://arxiv.org/abs/1807.03748
    """

    def __init__(self, encoder: SequenceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(SequenceEncoder(backbone, config.steps_ahead))

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        waveforms, lengths = views  # time makes the pairs, so there are no views: only clips and their lengths
        # Convolutions make frames, a GRU sums up those so far, and K linear maps predict the next from that context.
        frames, predicted = self.encoder(waveforms)  # (n, L, D) and (n, L, K, D), for L frames and K steps ahead
        valid = self.encoder.backbone.valid_frames(gather(lengths), frames.shape[1])  # (N, L)
        return losses.cpc(predicted, gather(frames), valid, anchors=my_rows(len(valid)), log=self.log)


def build_encoder(config: Config, backbone: Any, activation: type[nn.Module] = nn.ReLU) -> Encoder:
    """The backbone, followed by the projection head that the settings describe."""
    head = mlp(
        [backbone.width, *config.head_widths],
        norm=config.head_norm,
        last_norm=config.embedding_norm,
        last_bias=config.embedding_bias,
        last_scale=config.embedding_scale,
        init_std=config.head_init_std,
        activation=activation,
    )
    return Encoder(backbone, head)


def build_method(c: Config) -> Method:
    """The untrained model of a run. The same seed gives the same weights."""
    if c.method not in _METHODS:
        raise UserError(f'models.py has no method {c.method}: add `class NAME(Method, name="{c.method}")` to it')
    torch.manual_seed(c.seed)
    backbone = build_backbone(c.arch, c.small_stem, c.zero_init_residual, c.arch_config, c.eval_size)
    if c.trained_blocks:
        train_only_last_blocks(backbone, c.trained_blocks)
    if c.freeze_statistics:
        freeze_statistics(backbone)
    if isinstance(backbone, LibraryBackbone):
        for size in {policy.size for policy in c.view_policies()}:
            backbone.check_size(size)
        backbone.freeze_unused(c.image_size)
    method = _METHODS[c.method].from_config(c, backbone)
    if c.reads("views"):
        method.n_global = c.views
    return method
