"""The methods: SimCLR, MoCo and BYOL. Each of their relatives is a file in methods/.

Each `forward` takes a list of views, and returns the loss. A view is a batch of augmented images, (n, 3, H, W), and
row i of every view comes from image i. n is this process's shard of the global batch of N, and D the size of an
embedding. `gather` goes from n rows to N, and `my_rows` back; in a single process neither does anything.

The papers use two views. More are multi-crop, whose helpers end this file. docs/extending.md shows how to add a method.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

import loader
import losses
import networks
import utils
from augment import Policy, Views, to_device
from config import PARENTS, SETTINGS, Config, as_dataclass
from networks import Encoder, build_backbone, group_batch_norm, mlp
from utils import UserError, cosine_schedule, gather, my_rows

METHODS: dict[str, type["Method"]] = {}


class Method(nn.Module):
    """All that the training loop knows of a method. `class New(Method, name="new")` makes it `--method new`."""

    encoder: Any  # the trained network: a backbone and its projection head
    evaluated_backbone = "encoder.backbone"  # the submodule that is evaluated and exported
    n_global = 2  # how many of the views are full-size; any others follow them
    settings = Config  # or a subclass with further ones: `class New(Method, name="new", settings=Settings)`

    @classmethod
    def from_config(cls, config: Any, backbone: Any) -> Self:
        """The untrained method around an untrained backbone."""
        raise NotImplementedError

    def after_step(self, progress: float) -> None:
        """Called after the optimiser step, with the fraction of the run that came before it. Autograd is on here."""

    def log(self, **terms: Tensor | float) -> None:
        """Send the mean of each term to metrics.jsonl and TensorBoard. This does not wait for the device."""
        self.logged_terms += [(name, torch.as_tensor(value).detach().float().mean()) for name, value in terms.items()]

    # SimCLR, MoCo and BYOL override none of the rest. docs/extending.md has an example of each hook.

    def __init_subclass__(cls, name: str | None = None, settings: Any = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if settings:
            cls.settings = settings if "__dataclass_fields__" in vars(settings) else as_dataclass(settings)
        if name:
            PARENTS[name] = [other for other, kind in METHODS.items() if issubclass(cls, kind)]
            METHODS[name], SETTINGS[name] = cls, cls.settings

    def __init__(self) -> None:
        super().__init__()
        self.step_rng = np.random.default_rng(0)  # for the method's own random numbers
        self.epochs_done, self.has_read_labels = 0.0, self.sample_rows is not loader.shuffled  # which gets them
        self.logged_terms: list[tuple[str, Tensor]] = []  # those of the latest forward pass
        self.kept: dict[str, Any] = {}  # see `keep`
        self.saved_states: dict[str, Any] = {}  # a checkpoint's, of what is yet to be kept
        self.register_forward_pre_hook(Method._before_forward)

    def _before_forward(self, inputs: Any) -> None:
        self.logged_terms, self._views = [], inputs[0] if inputs else []

    def begin_step(self, seed: int, step: int, epochs_done: float) -> None:
        """Make all randomness a function of the step, so that a resumed run draws the same."""
        self.epochs_done, self.step_rng = epochs_done, utils.step_rng(seed, step)  # the same in every process
        utils.seed_dropout(seed, step)  # another in each process

    def set_batch(self, items: Tensor, labels: Tensor) -> None:
        """(n,) each: the rows' places in the training split, and their classes."""
        self.items, self._labels = items, labels

    @property
    def labels(self) -> Tensor:
        """The class of each row, or -1. A method that reads them is never tested on those images."""
        self.has_read_labels = True
        return self._labels

    def before_step(self) -> None:
        """Called between the backward pass and the optimiser step. May change the gradients."""

    def view_policies(self, config: Config) -> list[Policy]:
        return config.view_policies()

    sample_rows = staticmethod(loader.shuffled)  # static, as workers call it ahead of the steps, and have no model

    def parameter_groups(self) -> dict[str, Iterable[nn.Parameter]]:
        """Parameters that `schedule_group` should know by a name. All others are in groups named ""."""
        return {}

    def schedule_group(self, group: dict[str, Any], progress: float) -> None:
        """Called in each step, for each of the optimiser's groups. May change the group's "lr" or "weight_decay"."""

    def find_networks(self) -> list[nn.Module]:
        """The modules that give one output for each input row, and so can be compiled and run in micro-batches."""
        return networks.networks_in(self)

    def diagnose(self, terms: dict[str, float]) -> str | None:
        """Called with the means of the logged terms at each report. May return a warning for the user."""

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
    target_weights, online_weights = list[Tensor](target.parameters()), list[Tensor](online.parameters())
    if target_weights:  # `_foreach_X` is X on each of the tensors, in a few GPU kernels and not in hundreds
        torch._foreach_mul_(target_weights, m)
        torch._foreach_add_(target_weights, online_weights, alpha=1 - m)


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
        widths = config.head_widths if config.head_layers else [config.hidden_dim, config.embedding_dim]
        predictor = mlp([config.embedding_dim, *widths], config.head_norm, last_bias=config.embedding_bias)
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


def build_method(config: Config) -> Method:
    """The untrained model of a run. The same seed gives the same weights."""
    torch.default_generator.manual_seed(config.seed)
    backbone = build_backbone(config.arch, config.small_stem, config.zero_init_residual, config.patch_size)
    return method_around(backbone, config)


def method_around(backbone: Any, config: Config) -> Method:
    """`backbone` is any module that maps a batch to (N, `backbone.width`)."""
    if config.method not in METHODS:
        raise UserError(f'models.py has no method {config.method}: add `class NAME(Method, name="{config.method}")`')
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
