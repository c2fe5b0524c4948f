"""The five methods. Each `forward` takes this process's share of a batch and returns the loss.

n is that share, N the global batch and D the size of an embedding. `gather` goes from n rows to N, and
`my_rows` back; in a single process neither does anything.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

import losses
from batching import group_batch_norm
from config import Config
from networks import Encoder, PatchEncoder, SequenceEncoder, build_backbone, mlp
from utils import gather, my_rows


class Method(nn.Module):
    """All that the training loop knows of a method. Each child module is a network that maps a batch row by row."""

    encoder: Any  # the trained network; its `backbone` is what remains after training

    def after_step(self, progress: float) -> None:
        """Called after each optimiser step, with the share of the run that came before that step."""


class SimCLR(Method):
    """Chen et al. (2020): tell a view's twin from every other view in the batch."""

    def __init__(self, encoder: nn.Module, temperature: float) -> None:
        super().__init__()
        self.encoder, self.temperature = encoder, temperature

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        z1, z2 = self.encoder(torch.cat(list(views))).chunk(2)  # (n, D) each
        z1, z2 = gather(z1), gather(z2)  # (N, D): other processes' images are negatives too
        return losses.nt_xent(z1, z2, self.temperature, anchors=my_rows(len(z1)))


class MoCo(Method):
    """He et al. (2020): tell a query's key from a queue of earlier keys, made by a slowly moving encoder."""

    queue: Tensor  # (K, D) raw keys, oldest first; the loss normalises them
    new_keys: list[Tensor]  # this step's, which join the queue after it

    def __init__(
        self, encoder: nn.Module, dim: int, queue_size: int, momentum: float, temperature: float, symmetric: bool
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.key_encoder = copy.deepcopy(encoder).requires_grad_(False)
        self.register_buffer("queue", torch.randn(queue_size, dim))
        self.momentum, self.temperature, self.symmetric = momentum, temperature, symmetric

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        x1, x2 = views
        terms, self.new_keys = [], []
        for x_query, x_key in [(x1, x2), (x2, x1)] if self.symmetric else [(x1, x2)]:
            queries = self.encoder(x_query)  # (n, D)
            keys = self.shuffled_keys(x_key)  # (N, D)
            # The logits are [own key, queue], so the right answer is always column 0: the targets are all zero.
            terms.append(losses.info_nce(queries, keys[my_rows(len(keys))], self.queue, self.temperature))
            self.new_keys.append(keys)
        return torch.stack(terms).mean()

    @torch.no_grad()
    def shuffled_keys(self, x: Tensor) -> Tensor:
        """Encode each key in other company than its query, or their shared batch statistics give the answer away."""
        x = gather(x)
        shuffle = _fixed_shuffle(len(x), x.device)
        keys = gather(self.key_encoder(x[shuffle[my_rows(len(x))]]))
        return keys[shuffle.argsort()]

    def after_step(self, progress: float) -> None:
        ema_update(self.key_encoder, self.encoder, self.momentum)
        self.queue = torch.cat([self.queue, *self.new_keys])[-len(self.queue) :].clone()  # the oldest drop out


def _fixed_shuffle(n: int, device: torch.device) -> Tensor:
    """In place of `randperm`: every batch arrives in a new random order, so one permutation serves them all.

    Multiples of the golden ratio, modulo 1, send neighbours as far apart as can be.
    """
    return (torch.arange(n, device=device) * ((1 + 5**0.5) / 2) % 1).argsort(stable=True)


class BYOL(Method):
    """Grill et al. (2020): predict what a slowly moving copy of the network makes of the other view."""

    def __init__(self, encoder: nn.Module, predictor: nn.Module, momentum: float) -> None:
        super().__init__()
        self.encoder, self.predictor = encoder, predictor
        self.target = copy.deepcopy(encoder).requires_grad_(False)
        self.momentum = momentum

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        p1, p2 = (self.predictor(self.encoder(x)) for x in views)  # (n, D) each
        with torch.no_grad():  # the stop-gradient
            z1, z2 = (self.target(x) for x in views)
        return losses.byol(p1, z2) + losses.byol(p2, z1)

    def after_step(self, progress: float) -> None:
        momentum = 1 - (1 - self.momentum) * (1 + math.cos(math.pi * progress)) / 2  # rises to 1
        ema_update(self.target, self.encoder, momentum)


@torch.no_grad()
def ema_update(target: nn.Module, online: nn.Module, momentum: float) -> None:
    """target = momentum * target + (1 - momentum) * online, for every parameter."""
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), 1 - momentum)


class DeepInfoMax(Method):
    """Hjelm et al. (2019): from an image's summary, tell its own patches from the patches of other images."""

    def __init__(self, encoder: PatchEncoder, bound: str) -> None:
        super().__init__()
        self.encoder, self.bound = encoder, bound

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        (x,) = views
        summary, patches = map(gather, self.encoder(x))  # (N, D) and (N, M, D)
        return losses.deep_infomax(summary, patches, self.bound, anchors=my_rows(len(summary)))


class CPC(Method):
    """van den Oord et al. (2018): from the sound so far, tell the next frames from all other frames."""

    def __init__(self, encoder: SequenceEncoder) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        waveforms, lengths = views
        frames, predictions = self.encoder(waveforms)  # (n, T, D) and (n, T, K, D)
        valid = self.encoder.backbone.valid_frames(gather(lengths), frames.shape[1])  # (N, T)
        return losses.cpc(predictions, gather(frames), valid, anchors=my_rows(len(valid)))


def build_method(c: Config) -> Method:
    """The untrained model of a run. The same seed gives the same weights."""
    torch.manual_seed(c.seed)
    backbone: Any = build_backbone(c.arch, c.small_stem)
    head = [c.hidden_dim] * (c.head_layers - 1) + [c.embedding_dim]

    def encoder() -> Encoder:
        return Encoder(backbone, mlp([backbone.width, *head], c.head_norm, c.embedding_norm))

    match c.method:
        case "simclr":
            return SimCLR(encoder(), c.temperature)
        case "moco":
            grouped = group_batch_norm(encoder(), group_size=c.batch_size // c.bn_groups)
            return MoCo(grouped, c.embedding_dim, c.queue_size, c.momentum, c.temperature, c.symmetric)
        case "byol":
            return BYOL(encoder(), mlp([c.embedding_dim, *head], c.head_norm), c.momentum)
        case "dim":
            return DeepInfoMax(PatchEncoder(backbone, c.local_layer, head), c.bound)
        case "cpc":
            return CPC(SequenceEncoder(backbone, c.steps_ahead))
    raise ValueError(f"unknown method {c.method!r}")
