"""The objectives, as pure functions on tensors.

Each one takes raw embeddings and computes in float32, whatever autocast is doing around it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _in_float32(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Widen half-precision arguments and turn autocast off, or it would narrow them again."""

    def widen(x: Any) -> Any:
        return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x

    @wraps(loss)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        device = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)).device.type
        with torch.amp.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext():
            return loss(*map(widen, args), **{name: widen(x) for name, x in kwargs.items()})

    return wrapped


@_in_float32
def nt_xent(z1: Tensor, z2: Tensor, temperature: float, *, anchors: slice = slice(None)) -> Tensor:
    """SimCLR's loss: each of the 2N views must pick its twin from the other 2N - 1.

        loss_i = -log( exp(cos(z_i, z_twin) / T) / sum_{k != i} exp(cos(z_i, z_k) / T) )

    z1, z2: (N, D), where row i of both comes from image i.
    anchors: the images to average over. A process passes its own; all N still serve as negatives.
    """
    n = len(z1)
    z = F.normalize(torch.cat([z1, z2]), dim=1)  # (2N, D)
    first = torch.arange(n, device=z.device)[anchors]
    rows = torch.cat([first, first + n])  # (2A,): both views of each anchor image
    logits = (z[rows] / temperature) @ z.T  # (2A, 2N)
    logits = logits.scatter(1, rows[:, None], -torch.inf)  # a view is not its own negative
    return F.cross_entropy(logits, (rows + n) % (2 * n))


@_in_float32
def info_nce(query: Tensor, key: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """MoCo's loss: each query must pick its own key from that key and K negatives.

        loss_i = -log( exp(cos(q_i, k_i) / T) / sum_{x in {k_i} + negatives} exp(cos(q_i, x) / T) )

    query, key: (N, D). negatives: (K, D).
    """
    query, key, negatives = (F.normalize(x, dim=1) for x in (query, key, negatives))
    query = query / temperature
    positive = (query * key).sum(dim=1, keepdim=True)  # (N, 1)
    logits = torch.cat([positive, query @ negatives.T], dim=1)  # (N, 1 + K)
    # A cross-entropy target is the index of the right column, and every row has its positive in column 0.
    targets = torch.zeros(len(logits), dtype=torch.long, device=logits.device)
    return F.cross_entropy(logits, targets)


@_in_float32
def byol(prediction: Tensor, target: Tensor) -> Tensor:
    """BYOL's loss: the squared distance between unit vectors. There are no negatives.

        loss_i = 2 - 2 cos(p_i, z_i)

    prediction, target: (N, D). The stop-gradient on the target is the caller's: see `models.BYOL`.
    """
    cosine = (F.normalize(prediction, dim=1) * F.normalize(target, dim=1)).sum(dim=1)
    return (2 - 2 * cosine).mean()


@_in_float32
def deep_infomax(summary: Tensor, patches: Tensor, bound: str = "jsd", *, anchors: slice = slice(None)) -> Tensor:
    """Deep InfoMax's local loss: an image's summary must tell its own patches from other images' patches.

    With scores s = summary . patch / sqrt(D), s+ within an image and s- between images:

        jsd:      mean softplus(-s+) + mean softplus(s-)
        infonce:  mean -log( exp(s+) / (exp(s+) + sum exp(s-)) )

    summary: (N, D). patches: (N, M, D), for the M positions of a feature map. anchors: as in `nt_xent`.
    """
    n, m, d = patches.shape
    rows = torch.arange(n, device=patches.device)[anchors]
    scores = ((summary[anchors] / d**0.5) @ patches.flatten(0, 1).T).view(-1, n, m)  # (A, N, M)
    own = rows[:, None, None].expand(-1, 1, m)
    positive = scores.gather(1, own).flatten(1)  # (A, M)
    negative = scores.scatter(1, own, -torch.inf).flatten(1)  # (A, N M); -inf adds nothing to either bound
    if bound == "jsd":  # softplus(-s) is -log sigmoid(s), and stays finite where the sigmoid saturates
        return F.softplus(-positive).mean() + F.softplus(negative).sum(dim=1).mean() / ((n - 1) * m)
    if bound == "infonce":
        return F.softplus(negative.logsumexp(dim=1, keepdim=True) - positive).mean()
    raise ValueError(f"bound must be 'jsd' or 'infonce', not {bound!r}")


@_in_float32
def cpc(predictions: Tensor, frames: Tensor, valid: Tensor, *, anchors: slice = slice(None)) -> Tensor:
    """CPC's loss: the prediction made at time t for k steps ahead must pick frame t + k from all frames.

        loss_{t,k} = -log( exp(p_{t,k} . z_{t+k}) / sum_z exp(p_{t,k} . z) )

    frames: (N, T, D). valid: (N, T), false for padding, which is neither a target nor a negative.
    predictions: (A, T, K, D), for the A clips in `anchors`. Equal slices average to the whole batch's loss.
    """
    n, t, _ = frames.shape
    candidates = frames.flatten(0, 1)  # (N T, D)
    padding = torch.where(valid.flatten(), 0.0, -torch.inf).to(frames.dtype)
    columns = torch.arange(n * t, device=frames.device).view(n, t)
    total = count = frames.new_zeros(())
    for k in range(1, predictions.shape[2] + 1):
        logits = torch.addmm(padding, predictions[:, :-k, k - 1].flatten(0, 1), candidates.T)  # (A (T - k), N T)
        targets = torch.where(valid, columns, -1)[anchors, k:].flatten()
        total = total + F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
        count = count + valid[:, k:].sum()
    # `count` is the whole batch's, so this is one process's part of a sum. DDP will average the parts: undo that.
    return total / count.clamp(min=1) * (n / len(predictions))
