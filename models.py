"""The methods. Each `forward` takes this process's share of a batch and returns the loss.

n is that share, N the global batch and D the size of an embedding. `gather` goes from n rows to N, and
`my_rows` back; in a single process neither does anything. docs/extending.md shows how to add a method.
"""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import losses
import utils
from augment import Policy
from batching import freeze_statistics, group_batch_norm
from cli import UserError
from config import Config
from networks import Encoder, PatchEncoder, SequenceEncoder, build_backbone, mlp, networks_in, train_only_last_blocks
from optim import cosine_schedule
from pretrained import LibraryBackbone
from utils import gather, my_rows

_METHODS: dict[str, type["Method"]] = {}


class Method(nn.Module):
    """All that the training loop knows of a method. `class New(Method, name="new")` makes it `--method new`.

    A method needs an `encoder`, `from_config` and `forward`. The rest has defaults.
    """

    encoder: Any  # the trained network: a backbone and its projection head
    evaluated_backbone = "encoder.backbone"  # the submodule that is judged and exported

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
        z1, z2 = self.encoder(torch.cat(list(views))).chunk(2)  # (n, D) each; one pass, so batch norm sees both
        z1, z2 = gather(z1), gather(z2)  # (N, D): other processes' images are negatives too
        return losses.nt_xent(z1, z2, self.temperature, anchors=my_rows(len(z1)), log=self.log)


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
        x1, x2 = views
        directions = [(x1, x2), (x2, x1)] if self.symmetric else [(x1, x2)]
        terms = []
        self.new_keys = []
        for x_query, x_key in directions:
            queries = self.encoder(x_query)  # (n, D)
            keys = self.shuffled_keys(x_key)  # (N, D)
            my_keys = keys[my_rows(len(keys))]  # (n, D)
            terms.append(losses.info_nce(queries, my_keys, self.queue, self.temperature, log=self.log))
            self.new_keys.append(keys)
        return torch.stack(terms).mean()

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
        p1, p2 = (self.predictor(self.encoder(x)) for x in views)  # (n, D) each
        with torch.no_grad():  # the stop-gradient
            z1, z2 = (self.target(x) for x in views)
        return losses.byol(p1, z2) + losses.byol(p2, z1)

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
        z = [self.encoder(x) for x in views]  # (n, D) each
        terms = []
        for i in range(len(views)):
            others = torch.stack(z[:i] + z[i + 1 :]).detach()  # the stop-gradient
            terms.append(losses.simsiam(self.predictor(z[i]), others.mean(dim=0)))
        return torch.stack(terms).mean()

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
        z1, z2 = (gather(self.encoder(x)) for x in views)  # (N, D): the correlations are the global batch's
        return losses.barlow_twins(z1, z2, redundancy_weight=self.redundancy_weight, log=self.log)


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
        z1, z2 = (gather(self.encoder(x)) for x in views)  # (N, D): the variances are the global batch's
        return losses.vicreg(z1, z2, **self.weights, log=self.log)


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
        frames, predictions = self.encoder(waveforms)  # (n, L, D) and (n, L, K, D), for L frames and K steps ahead
        valid = self.encoder.backbone.valid_frames(gather(lengths), frames.shape[1])  # (N, L)
        return losses.cpc(predictions, gather(frames), valid, anchors=my_rows(len(valid)), log=self.log)


def build_encoder(config: Config, backbone: Any) -> Encoder:
    """The backbone, followed by the projection head that the settings describe."""
    head = mlp(
        [backbone.width, *config.head_widths],
        norm=config.head_norm,
        last_norm=config.embedding_norm,
        last_bias=config.embedding_bias,
        last_scale=config.embedding_scale,
        init_std=config.head_init_std,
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
        backbone.check_size(c.image_size)
        backbone.freeze_unused(c.image_size)
    return _METHODS[c.method].from_config(c, backbone)
