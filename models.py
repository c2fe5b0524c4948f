"""The methods: SimCLR, MoCo and BYOL first, and then their relatives.

Each `forward` takes a list of views, and returns the loss. A view is a batch of augmented images, (n, 3, H, W), and
row i of every view comes from image i. n is this process's shard of the global batch of N, and D the size of an
embedding. `gather` goes from n rows to N, and `my_rows` back; in a single process neither does anything.

The papers use two views. More are multi-crop, whose helpers end this file. docs/extending.md shows how to add a method.
"""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import losses
import networks
import utils
from augment import Policy, Views, to_device
from config import PARENTS, Config
from networks import Encoder, PatchEncoder, SequenceEncoder, build_backbone, group_batch_norm, mlp
from utils import UserError, all_reduce_mean, cosine_schedule, gather, my_rows

METHODS: dict[str, type["Method"]] = {}


class Method(nn.Module):
    """All that the training loop knows of a method. `class New(Method, name="new")` makes it `--method new`.

    A method needs an `encoder`, `from_config` and `forward`. MoCo and BYOL add `after_step`. The hooks below that are
    for their relatives, so on a first reading skip from there to `SimCLR`.
    """

    encoder: Any  # the trained network: a backbone and its projection head
    evaluated_backbone = "encoder.backbone"  # the submodule that is evaluated and exported
    n_global = 2  # multi-crop's "global views": how many are full-size; any others follow them

    def __init_subclass__(cls, name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if name:
            PARENTS[name] = [other for other, kind in METHODS.items() if issubclass(cls, kind)]
            METHODS[name] = cls

    def __init__(self) -> None:
        super().__init__()
        self.step_rng = np.random.default_rng(0)  # for the method's own random numbers; see `begin_step`
        self.epochs_done = 0.0
        self.has_read_labels = False
        self.logged_terms: list[tuple[str, Tensor]] = []  # those of the latest forward pass
        self.kept: dict[str, Any] = {}  # see `keep`
        self.saved_states: dict[str, Any] = {}  # a checkpoint's, of what is yet to be kept
        self.register_forward_pre_hook(Method._before_forward)

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        """The untrained method around an untrained backbone."""
        raise NotImplementedError

    def begin_step(self, seed: int, step: int, epochs_done: float) -> None:
        """Called before `forward`. It makes all randomness a function of the step, so a resumed run draws the same."""
        self.epochs_done = epochs_done
        self.step_rng = utils.step_rng(seed, step)  # the same in every process
        utils.seed_dropout(seed, step)  # another in each process

    def after_step(self, progress: float) -> None:
        """Called after the optimiser step, with the fraction of the run that came before it. Autograd is on here."""

    def before_step(self) -> None:
        """Called between the backward pass and the optimiser step. May change the gradients."""

    def set_batch(self, items: Tensor, labels: Tensor) -> None:
        """Called before `forward`, with (n,) each: its rows' places in the training split, and their classes."""
        self.items, self._labels = items, labels

    @property
    def labels(self) -> Tensor:
        """The class of each row, or -1. No method here reads them. One that does is never tested on those images."""
        self.has_read_labels = True
        return self._labels

    def view_policies(self, config: Config) -> list[Policy]:
        """The size and the augmentations of each view that `forward` gets."""
        return config.view_policies()

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        """Parameters that `schedule_group` should know by a name. All others are in groups named ""."""
        return {}

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        """Called in each step, for each of the optimiser's groups. May change the group's "lr" or "weight_decay"."""

    def find_networks(self) -> list[nn.Module]:
        """The modules that give one output for each input row, and so can be compiled and run in micro-batches."""
        return networks.networks_in(self)

    def diagnose(self, terms: dict[str, float]) -> str | None:
        """Called with the means of the logged terms at each report. Returns a warning for the user, if one is due."""
        return None

    def log(self, **terms: Tensor | float) -> None:
        """Send the mean of each term to metrics.jsonl and TensorBoard. This does not wait for the device."""
        for name, value in terms.items():
            self.logged_terms.append((name, torch.as_tensor(value).detach().float().mean()))

    def positions(self, view: Tensor | int, height: int, width: int) -> Tensor:
        """(n, height, width, 2): where in its image, as (y, x) from 0 to 1, each cell of a grid over this view lies."""
        places = [view] if isinstance(view, int) else [i for i, each in enumerate(self._views) if each is view]
        if not (isinstance(self._views, Views) and places):
            raise UserError("positions are known for our own views alone: give it one of `views`, and use no transform")
        return self._views.positions(places[0], height, width)

    def keep(self, **things: Any) -> None:
        """Save these in the checkpoint too, and restore them if it resumes. Each has a `state_dict`."""
        self.kept |= things
        for name in things.keys() & self.saved_states.keys():
            things[name].load_state_dict(self.saved_states.pop(name))

    def _before_forward(self, inputs: Any) -> None:
        self.logged_terms, self._views = [], inputs[0] if inputs else []


class SimCLR(Method, name="simclr"):
    """Distinguish an image's other view from every other view in the batch.

    Chen et al. (2020), algorithm 1: https://arxiv.org/abs/2002.05709
    On ImageNet it has a batch of 4096, a temperature of 0.1, LARS, and batch norm over all processes.
    """

    def __init__(self, encoder: nn.Module, temperature: float) -> None:
        super().__init__()
        self.encoder = encoder  # the paper's backbone f, followed by its projection head g
        self.temperature = temperature

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone), config.temperature)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        if len(views) > 2:
            return self.multi_crop(views)
        z1, z2 = forward_together(self.encoder, views)  # (n, D) each; one pass, so batch norm sees both views
        z1, z2 = gather(z1), gather(z2)  # (N, D) each: other processes' images are negatives too
        return losses.nt_xent(z1, z2, self.temperature, anchors=my_rows(len(z1)), log=self.log)

    def multi_crop(self, views: Sequence[Tensor]) -> Tensor:
        z = [gather(each) for each in forward_together(self.encoder, views)]
        return average(
            losses.nt_xent(z[i], z[j], self.temperature, anchors=my_rows(len(z[i])), log=self.log)
            for i, j in pairs(len(views), self.n_global)
        )


class MoCo(Method, name="moco"):
    """Distinguish a query's key from a queue of earlier keys, which a momentum encoder made.

    He et al. (2020), algorithm 1: https://arxiv.org/abs/1911.05722
    On ImageNet, v2 has a batch of 256, a queue of 65,536, a momentum of 0.999, a temperature of 0.2, and SGD.
    """

    queue: Tensor  # (K, D) keys, oldest first; the loss normalises them
    new_keys: list[Tensor]  # this step's, which join the queue after it

    def __init__(
        self, encoder: nn.Module, dim: int, queue_size: int, momentum: float, temperature: float, symmetric: bool
    ) -> None:
        super().__init__()
        self.encoder = encoder  # the paper's f_q
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)  # f_k, which only the EMA changes
        self.register_buffer("queue", torch.randn(queue_size, dim))
        self.momentum = momentum
        self.temperature = temperature
        self.symmetric = symmetric

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        # Runs of consecutive rows get their own batch-norm statistics. These groups stand for the paper's 8 GPUs, so
        # that the shuffle has an effect on one device too.
        encoder = group_batch_norm(build_encoder(config, backbone), group_size=config.batch_size // config.bn_groups)
        return cls(
            encoder, config.embedding_dim, config.queue_size, config.momentum, config.temperature, config.symmetric
        )

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        self.new_keys = []
        if len(views) > 2:
            return self.multi_crop(views)
        x1, x2 = views
        if self.symmetric:  # not in the paper, but in its authors' CIFAR-10 demo; both views' keys are enqueued
            return (self.contrast(x1, x2) + self.contrast(x2, x1)) / 2
        return self.contrast(x1, x2)

    def contrast(self, x_q: Tensor, x_k: Tensor) -> Tensor:
        """Algorithm 1, up to its loss. `after_step` has the rest."""
        q = self.encoder(x_q)  # (n, D)
        k = self.shuffled_keys(x_k)  # (n, D), with no gradient
        self.new_keys.append(k)
        return losses.info_nce(q, k, self.queue, self.temperature, log=self.log)

    @torch.no_grad()
    def shuffled_keys(self, x_k: Tensor) -> Tensor:
        """`key_encoder(x_k)` with shuffling BN (section 3.3): a key gets other BN statistics than its query.

        Otherwise the two would share a trace of their group's statistics, which would give the right key away.
        """
        x_k = gather(x_k)  # (N, 3, H, W)
        N = len(x_k)
        shuffle = to_device(self.step_rng.permutation(N), x_k.device)  # the same in every process
        unshuffle = shuffle.argsort()
        k = self.key_encoder(x_k[shuffle[my_rows(N)]])  # this process's shard of the shuffled batch
        return gather(k)[unshuffle[my_rows(N)]]  # the keys of its own images again

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        ema_update(self.key_encoder, self.encoder, self.momentum)
        K = len(self.queue)
        enqueued = torch.cat([self.queue] + [gather(k) for k in self.new_keys])
        self.queue = enqueued[-K:].clone()  # dequeue the oldest

    def multi_crop(self, views: Sequence[Tensor]) -> Tensor:
        if self.symmetric:
            key_views = list(reversed(range(self.n_global)))
            query_views = list(range(len(views)))
        else:
            key_views = [1]
            query_views = [i for i in range(len(views)) if i != 1]
        queries = forward_views(self.encoder, [views[i] for i in query_views])
        self.new_keys = [self.shuffled_keys(views[j]) for j in key_views]
        return average(
            losses.info_nce(q, k, self.queue, self.temperature, log=self.log)
            for i, q in zip(query_views, queries, strict=True)
            for j, k in zip(key_views, self.new_keys, strict=True)
            if i != j
        )


@torch.no_grad()
def ema_update(target: nn.Module, online: nn.Module, m: float) -> None:
    """The exponential moving average: target = m * target + (1 - m) * online.

    It moves the parameters alone. The target's batch norm keeps its own running statistics.
    """
    for target_weight, online_weight in zip(target.parameters(), online.parameters(), strict=True):
        target_weight.mul_(m).add_(online_weight, alpha=1 - m)


class BYOL(Method, name="byol"):
    """Predict the embedding that a target network, an EMA of the online one, gives the other view.

    Grill et al. (2020), algorithm 1: https://arxiv.org/abs/2006.07733
    On ImageNet it has a batch of 4096, a momentum that rises from 0.996 to 1, and LARS.
    """

    def __init__(self, encoder: nn.Module, predictor: nn.Module, momentum: float, final_momentum: float = 1.0) -> None:
        super().__init__()
        self.encoder = encoder  # the online network: the paper's backbone f and projector g
        self.predictor = predictor  # q
        self.target = copy.deepcopy(encoder).requires_grad_(False)  # only the EMA changes it
        self.momentum = momentum  # the paper's tau, at the start
        self.final_momentum = final_momentum

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        encoder = build_encoder(config, backbone)
        predictor = mlp([config.embedding_dim, *config.head_widths], config.head_norm, last_bias=config.embedding_bias)
        return cls(encoder, predictor, config.momentum, 1.0 if config.rising_momentum else config.momentum)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        if len(views) > 2:
            return self.multi_crop(views)
        x1, x2 = views
        p1 = self.predictor(self.encoder(x1))  # (n, D)
        p2 = self.predictor(self.encoder(x2))
        with torch.no_grad():  # the stop-gradient
            z1, z2 = self.target(x1), self.target(x2)
        return losses.byol(p1, z2) + losses.byol(p2, z1)

    def after_step(self, progress: float) -> None:
        momentum = cosine_schedule(self.momentum, self.final_momentum, progress)
        ema_update(self.target, self.encoder, momentum)

    def multi_crop(self, views: Sequence[Tensor]) -> Tensor:
        p = forward_together(lambda x: self.predictor(self.encoder(x)), views)
        with torch.no_grad():
            z = forward_views(self.target, views[: self.n_global])
        return 2 * average(losses.byol(p[i], z[j]) for i, j in predictions(len(p), len(z)))  # 2, as in the sum above


class SimSiam(Method, name="simsiam"):
    """BYOL without the momentum encoder.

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
        if len(views) > 2:
            return self.multi_crop(views)
        x1, x2 = views
        z1, z2 = self.encoder(x1), self.encoder(x2)  # (n, D) each
        p1, p2 = self.predictor(z1), self.predictor(z2)
        return (losses.simsiam(p1, z2.detach()) + losses.simsiam(p2, z1.detach())) / 2  # detach is the stop-gradient

    def multi_crop(self, views: Sequence[Tensor]) -> Tensor:
        """Each view predicts the mean of the other global views (FastSiam)."""
        z = forward_together(self.encoder, views)
        terms = []
        for i in range(len(views)):
            target = average(z[j] for j in range(self.n_global) if j != i).detach()
            terms.append(losses.simsiam(self.predictor(z[i]), target))
        return average(terms)

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        return {"predictor": self.predictor.parameters()}

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        if group["name"] == "predictor" and self.predictor_lr:  # section 4.2: a constant learning rate does better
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
        with torch.no_grad():
            z_teacher = torch.stack(forward_together(self.teacher, views[: self.n_global]))  # (G, n, D)
        return self.image_loss(z, z_teacher)

    def image_loss(self, z: Tensor, z_teacher: Tensor) -> Tensor:
        student_scores = losses.prototype_scores(z, self.prototypes.weight)  # (V, n, K)
        with torch.no_grad():
            scores = losses.prototype_scores(z_teacher, self.teacher_prototypes.weight)
            # Centring keeps one prototype from taking all images, and sharpening keeps them from being all alike.
            targets = ((scores - self.center) / self.teacher_temperature()).softmax(dim=2)
            self.batch_center = all_reduce_mean(scores.mean(dim=(0, 1)))
            usage = all_reduce_mean(targets.mean(dim=(0, 1)))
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
        self.center.mul_(c.center_momentum).add_(self.batch_center, alpha=1 - c.center_momentum)

    def diagnose(self, terms: dict[str, float]) -> str | None:
        """The two collapses of section 5.3. An untrained teacher is near the first, so it gets the warm-up's time."""
        is_uniform = terms["teacher_entropy"] > 0.98 * math.log(len(self.center))
        if is_uniform and self.epochs_done >= self.config.warmup_epochs:
            return "the teacher finds all prototypes alike, which is a collapse: lower --teacher-temperature or --lr"
        if terms["usage_entropy"] < 0.5:
            return "the teacher gives all images one prototype, which is a collapse: lower --center-momentum or --lr"
        return None


class IBOT(DINO, name="ibot"):
    """DINO, where the student also predicts the teacher's prototypes for patches that are hidden from it.

    Zhou et al. (2022): https://arxiv.org/abs/2111.07832
    """

    patch_center: Tensor  # (K,) as `center`, for the patches

    def __init__(self, encoder: Any, config: Config) -> None:
        backbone = encoder.backbone
        if not networks.has_mask_token(backbone) or config.patch == 1:
            raise UserError(f"ibot needs a ViT with a mask token and a patch size, as vit-quick is: not {config.arch}")
        backbone.unreached = [name for name in getattr(backbone, "unreached", []) if "mask_token" not in name]
        super().__init__(encoder, config)
        self.register_buffer("patch_center", torch.zeros(config.prototypes))

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        G = self.n_global
        x = torch.cat(list(views[:G]))  # (G n, 3, H, W); local views are never masked
        mask, places, is_masked = (to_device(each, x.device) for each in self.draw_masks(*views[0].shape))

        def embed(encoder: Any, mask: Tensor | None) -> tuple[Tensor, Tensor]:
            """One head embeds the patches at the M places, as (G n M, D), and the whole views, as (G, n, D)."""
            features, grid = encoder.backbone.tokens(x, mask)
            patches = grid.flatten(1, 2).take_along_dim(places[:, :, None], dim=1)
            return encoder.head(patches.flatten(0, 1)), encoder.head(features).unflatten(0, (G, -1))

        z_patches, z = embed(self.encoder, mask)
        z = torch.stack([*z, *forward_together(self.encoder, views[G:])])  # (V, n, D)
        with torch.no_grad():
            z_teacher_patches, z_teacher = embed(self.teacher, None)  # the teacher sees every patch
            scores = losses.prototype_scores(z_teacher_patches, self.teacher_prototypes.weight)
            targets = ((scores - self.patch_center) / self.teacher_temperature()).softmax(dim=1)
            self.batch_patch_center = all_reduce_mean(scores.mean(dim=0))
        student_scores = losses.prototype_scores(z_patches, self.prototypes.weight)
        patch_loss = losses.ibot(student_scores, targets, is_masked, self.config.temperature)
        self.log(patch_loss=patch_loss)
        return self.image_loss(z, z_teacher) + patch_loss

    def draw_masks(self, n: int, channels: int, height: int, width: int) -> tuple[np.ndarray, ...]:
        """Half of the views lose a block: the patches nearest to a random point.

        Returns the masks (G n, h, w); the M nearest patches of each view, for the most that any can lose, (G n, M); and
        which of those it does lose. With M fixed, no shape depends on chance.
        """
        (low, high), h, w = self.config.masked_fraction, height // self.config.patch, width // self.config.patch
        N = n * utils.world_size()
        y, x, coin, size = self.step_rng.random((4, self.n_global, N))[:, :, my_rows(N)].reshape(4, -1, 1)
        rows, columns = np.indices((h, w)).reshape(2, -1) + 0.5
        nearest_first = np.hypot(rows - y * h, columns - x * w).argsort(axis=1)  # (G n, h w)
        count, M = np.ceil((low + (high - low) * size) * h * w) * (coin < 0.5), math.ceil(high * h * w)
        return (nearest_first.argsort(axis=1) < count).reshape(-1, h, w), nearest_first[:, :M], np.arange(M) < count

    @torch.no_grad()
    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.patch_center.lerp_(self.batch_patch_center, 1 - self.config.center_momentum)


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


class Distill(Method, name="distill"):
    """From a view, predict the features that a frozen teacher gave the whole image.

    Navaneet et al. (2021), SimReg: https://arxiv.org/abs/2201.05131
    The teacher is no part of the model. It sees each image once, before training, and `set_targets` keeps its answers.
    """

    targets: Tensor  # (M, D), for the M training images
    center: Tensor  # (D,) what they all share. It is taken away, or a constant answer would have a high cosine.

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder  # the student, with a head that maps its features to the teacher's size

    @classmethod
    def from_config(cls, config: Config, backbone: Any) -> Self:
        return cls(build_encoder(config, backbone))

    def set_targets(self, features: Tensor) -> None:
        self.register_buffer("targets", features, persistent=False)
        self.register_buffer("center", features.mean(dim=0), persistent=False)

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        t = self.targets[self.items] - self.center  # (n, D)
        predicted = forward_together(self.encoder, views)  # (n, D) for each view, of which there is usually one
        return average(losses.byol(s, t) for s in predicted)  # 2 - 2 cos(s, t), as in BYOL


class DeepInfoMax(Method, name="dim"):
    """From an image's summary, distinguish its own patches from the patches of other images.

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
    """Contrastive Predictive Coding: from the sound so far, distinguish the next frames from all other frames.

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
    if not config.head_layers:
        return Encoder(backbone, networks.FirstFeatures(backbone.width, config.embedding_dim))
    head = mlp(
        [backbone.width, *config.head_widths],
        norm=config.head_norm,
        last_norm=config.embedding_norm,  # a final batch norm; the losses do the L2 normalisation
        last_bias=config.embedding_bias,
        last_scale=config.embedding_scale,
        last_shift=config.embedding_shift,
        init_std=config.head_init_std,
        activation=activation,
    )
    return Encoder(backbone, head)


def build_method(config: Config, backbone: Any = None) -> Method:
    """The untrained model of a run. The same seed gives the same weights. A custom `backbone` needs a `width`."""
    if config.method not in METHODS:
        raise UserError(f'models.py has no method {config.method}: add `class NAME(Method, name="{config.method}")`')
    torch.default_generator.manual_seed(config.seed)
    if backbone is None:
        c = config
        backbone = build_backbone(c.arch, c.small_stem, c.zero_init_residual, c.arch_config, c.eval_size, c.patch_size)
    if config.trained_blocks:
        networks.train_only_last_blocks(backbone, config.trained_blocks)
    if config.freeze_statistics:
        networks.freeze_statistics(backbone)
    method = METHODS[config.method].from_config(config, backbone)
    if config.reads("views"):
        method.n_global = config.views
    return method


# Multi-crop (Caron et al., 2020). The first `n_global` views are full-size, and any after them are small local crops.
# Every view is compared with the global ones, and no two local ones with each other.


def pairs(n_views: int, n_global: int) -> list[tuple[int, int]]:
    """For a symmetric loss: (a global view, a later view). Two views give [(0, 1)]."""
    return [(i, j) for i in range(n_global) for j in range(i + 1, n_views)]


def predictions(n_views: int, n_global: int) -> list[tuple[int, int]]:
    """For a loss with a target: (any view, another view that is global). Two views give [(0, 1), (1, 0)]."""
    return [(i, j) for i in range(n_views) for j in range(n_global) if i != j]


def forward_together(network: Callable[[Tensor], Tensor], views: Sequence[Tensor]) -> list[Tensor]:
    """The output for each view. Views of one size are concatenated, and so share batch norm's statistics."""
    outputs: list[Tensor] = []
    for _, group in groupby(views, key=lambda view: view.shape):
        same_size = list(group)
        outputs += network(torch.cat(same_size)).chunk(len(same_size))
    return outputs


def forward_views(network: Callable[[Tensor], Tensor], views: Sequence[Tensor]) -> list[Tensor]:
    """The output for each view. A plain pair takes two passes, as in most papers, and more take one for each size."""
    return [network(view) for view in views] if len(views) <= 2 else forward_together(network, views)


def average(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(terms)).mean(dim=0)
