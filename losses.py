"""The objectives, as pure functions on tensors. N is a batch size, D the size of an embedding, T the temperature.

Each one takes raw embeddings and computes in float32, whatever autocast is doing around it. Two keywords recur:

    anchors   the images to average over. A process passes its own, and the whole batch gives the negatives.
    log       is called with named terms for the monitor, and has no effect on the loss. A method passes `self.log`.
              `positive_wins` is the contrastive top-1 accuracy.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Log = Callable[..., None]


def no_log(**terms: Tensor) -> None:
    """The default `log`, which drops the terms."""


def in_float32(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Upcast half-precision arguments and turn autocast off, or it would downcast them again."""

    def upcast(x: Any) -> Any:
        return x.float() if isinstance(x, Tensor) and x.dtype in (torch.float16, torch.bfloat16) else x

    @wraps(loss)
    def wrapped(*args: Any, **kwargs: Any) -> Tensor:
        device = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)).device.type
        with nullcontext() if device == "meta" else torch.autocast(device, enabled=False):
            return loss(*map(upcast, args), **{name: upcast(x) for name, x in kwargs.items()})

    return wrapped


@in_float32
def nt_xent(z1: Tensor, z2: Tensor, temperature: float, *, anchors: slice = slice(None), log: Log = no_log) -> Tensor:
    """SimCLR's loss (Chen et al., eq. 1): each of the 2N views must pick its positive from the other 2N - 1.

        loss_i = -log( exp(cos(z_i, z_positive) / T) / sum_{k != i} exp(cos(z_i, z_k) / T) )

    z1, z2: (N, D), where row i of both comes from image i.
    """
    N = len(z1)
    z = F.normalize(torch.cat([z1, z2]), dim=1)  # (2N, D): image i is in rows i and N + i
    images = torch.arange(N, device=z.device)[anchors]  # (A,)
    anchor_index = torch.cat([images, images + N])
    positive_index = torch.cat([images + N, images])

    logits = (z[anchor_index] / temperature) @ z.T  # (2A, 2N)
    logits = logits.scatter(1, anchor_index[:, None], -torch.inf)  # a view is not its own negative
    log(positive_wins=logits.argmax(dim=1) == positive_index)
    return F.cross_entropy(logits, positive_index)


@in_float32
def info_nce(query: Tensor, key: Tensor, negatives: Tensor, temperature: float, *, log: Log = no_log) -> Tensor:
    """MoCo's loss (He et al., eq. 1): each query must pick its own key from that key and K negatives.

        loss_i = -log( exp(cos(q_i, k_i) / T) / sum_{x in {k_i} + negatives} exp(cos(q_i, x) / T) )

    query, key: (N, D). negatives: (K, D).
    """
    query, key, negatives = (F.normalize(x, dim=1) for x in (query, key, negatives))
    query = query / temperature
    positive = (query * key).sum(dim=1, keepdim=True)  # (N, 1)
    negative = query @ negatives.T  # (N, K)
    logits = torch.cat([positive, negative], dim=1)  # (N, 1 + K)
    # A cross-entropy target is the index of the right column, and every row has its positive in column 0.
    targets = torch.zeros(len(logits), dtype=torch.long, device=logits.device)
    log(positive_wins=positive > negative.amax(dim=1, keepdim=True))
    return F.cross_entropy(logits, targets)


@in_float32
def byol(prediction: Tensor, target: Tensor) -> Tensor:
    """One direction of BYOL's loss (Grill et al., eq. 2): the squared distance between unit vectors.

        loss_i = 2 - 2 cos(p_i, z_i)

    prediction, target: (N, D). The stop-gradient on the target is the caller's: see `models.BYOL`.
    """
    cosine = (F.normalize(prediction, dim=1) * F.normalize(target, dim=1)).sum(dim=1)
    return (2 - 2 * cosine).mean()


@in_float32
def simsiam(prediction: Tensor, target: Tensor) -> Tensor:
    """One direction of SimSiam's loss (Chen and He, eq. 1): the negative cosine similarity.

        loss_i = -cos(p_i, z_i)

    prediction, target: (N, D). The stop-gradient on the target is the caller's: see methods/simsiam.py.
    """
    cosine = (F.normalize(prediction, dim=1) * F.normalize(target, dim=1)).sum(dim=1)
    return -cosine.mean()


@in_float32
def barlow_twins(z1: Tensor, z2: Tensor, *, redundancy_weight: float = 0.0051, log: Log = no_log) -> Tensor:
    """Barlow Twins' loss (Zbontar et al., eq. 1): the views' cross-correlation matrix C should be the identity.

        loss = sum_i (1 - C_ii)^2 + redundancy_weight sum_{i != j} C_ij^2

    z1, z2: (N, D).
    """
    correlation = _standardize(z1).T @ _standardize(z2) / len(z1)  # (D, D)
    invariance = (1 - correlation.diagonal()).square().sum()
    redundancy = _off_diagonal(correlation).square().sum()
    log(invariance=invariance, redundancy=redundancy)
    return invariance + redundancy_weight * redundancy


def _standardize(z: Tensor) -> Tensor:
    """Give each dimension mean 0 and variance 1 over the batch, as batch norm does."""
    centred = z - z.mean(dim=0)
    return centred / (centred.square().mean(dim=0) + 1e-5).sqrt()


def _off_diagonal(matrix: Tensor) -> Tensor:
    """The matrix with zeros on its diagonal."""
    return matrix - matrix.diagonal().diag()


@in_float32
def vicreg(
    z1: Tensor,
    z2: Tensor,
    *,
    invariance_weight: float = 25.0,
    variance_weight: float = 25.0,
    covariance_weight: float = 1.0,
    log: Log = no_log,
) -> Tensor:
    """VICReg's loss (Bardes et al., eq. 1 to 6): the views agree, each dimension varies, and no two vary together.

        invariance = mean (z1 - z2)^2
        variance   = mean_i max(0, 1 - sqrt(C_ii + 0.0001))     C is one view's covariance matrix; mean of both views
        covariance = sum_{i != j} C_ij^2 / D                    sum of both views

    z1, z2: (N, D). The means are those of the authors' code, which the weights 25, 25 and 1 are for. The paper's
    formulas have sums over the D dimensions for invariance and over the two views for variance.
    """
    N, D = z1.shape
    invariance = F.mse_loss(z1, z2)
    variance = covariance = z1.new_zeros(())
    for z in z1, z2:
        centred = z - z.mean(dim=0)
        C = centred.T @ centred / (N - 1)  # (D, D)
        std = (C.diagonal() + 1e-4).sqrt()
        variance = variance + F.relu(1 - std).mean() / 2
        covariance = covariance + _off_diagonal(C).square().sum() / D
    log(invariance=invariance, variance=variance, covariance=covariance)
    return invariance_weight * invariance + variance_weight * variance + covariance_weight * covariance


@in_float32
def prototype_scores(z: Tensor, prototypes: Tensor) -> Tensor:
    """DINO's last layer: the cosine of each embedding with each of K learned prototypes. (..., D), (K, D) -> (..., K).

    It is the paper's L2 normalisation followed by a weight-normalised linear layer whose gain is 1.
    """
    return F.normalize(z, dim=-1) @ F.normalize(prototypes, dim=-1).T


@in_float32
def dino(student_scores: Tensor, teacher_probabilities: Tensor, temperature: float) -> Tensor:
    """DINO's loss (Caron et al., eq. 3): from each view, the student predicts the teacher's answer for the others.

        loss_{g,v} = -sum_k P_teacher(k | view g) log softmax(student_scores of view v / T)_k      mean over g != v

    student_scores: (V, N, K). teacher_probabilities: (G, N, K), for the first G of the V views, which are global.
    Centring and sharpening the teacher is the caller's: see methods/dino.py.
    """
    G, N, _ = teacher_probabilities.shape
    V = len(student_scores)
    log_student = F.log_softmax(student_scores / temperature, dim=2)
    cross_entropy = -teacher_probabilities.flatten(1) @ log_student.flatten(1).T / N  # (G, V)
    return (cross_entropy.sum() - cross_entropy.diagonal().sum()) / (G * V - G)  # the diagonal is a view with itself


@in_float32
def ibot(student_scores: Tensor, teacher_probabilities: Tensor, is_masked: Tensor, temperature: float) -> Tensor:
    """iBOT's loss on patches (Zhou et al.): for a hidden patch, the student predicts the teacher's answer.

        loss_i = -sum_k P_teacher(k | patch i) log softmax(student_scores of patch i / T)_k

    student_scores, teacher_probabilities: (N M, K), for M patches of each of N views. is_masked: (N, M).
    The mean is over each view's masked patches, and then over the views, where one with none counts as 0.
    """
    cross_entropy = -(teacher_probabilities * F.log_softmax(student_scores / temperature, dim=1)).sum(dim=1)
    per_view = (cross_entropy.view_as(is_masked) * is_masked).sum(dim=1) / is_masked.sum(dim=1).clamp(min=1)
    return per_view.mean()


def entropy(probabilities: Tensor) -> Tensor:
    """-sum_k p_k log p_k, over the last dimension."""
    return torch.special.entr(probabilities).sum(dim=-1)


@in_float32
def sigreg(z: Tensor, directions: Tensor) -> Tensor:
    """SIGReg (Balestriero and LeCun, algorithm 1): how far the embeddings are from a standard normal distribution.

    Along every direction, a standard normal has the characteristic function E exp(i t x) = phi(t) = exp(-t^2 / 2).
    The Epps-Pulley statistic compares the batch's with it:

        N integral |mean_n exp(i t x_n) - phi(t)|^2 phi(t) dt          for t from -3 to 3; mean over the directions

    z: (..., N, D). directions: (D, M), of any lengths. It is about 1.05 for normal input, and 0.402 N for zeros.
    """
    N = z.shape[-2]
    t = torch.linspace(0, 3, 17, dtype=z.dtype, device=z.device)  # the integrand is even: take one half twice
    phi = torch.exp(-t.square() / 2)
    x = z @ F.normalize(directions, dim=0)  # (..., N, M)
    angles = x[..., None] * t  # (..., N, M, 17)
    real, imaginary = angles.cos().mean(dim=-3), angles.sin().mean(dim=-3)
    squared_error = (real - phi).square() + imaginary.square()
    return N * 2 * torch.trapezoid(squared_error * phi, t).mean()


@in_float32
def lejepa(
    z: Tensor, directions: Tensor, *, sigreg_weight: float = 0.05, n_global: int | None = None, log: Log = no_log
) -> Tensor:
    """LeJEPA's loss (Balestriero and LeCun, algorithm 2): the views agree, and each view's batch is standard normal.

        loss = (1 - sigreg_weight) mean (z_view - mean of z over the global views)^2 + sigreg_weight SIGReg

    z: (V, N, D), whose first `n_global` views are global; by default all are. directions: (D, M).
    """
    invariance = (z - z[:n_global].mean(dim=0)).square().mean()
    distance_from_normal = sigreg(z, directions)
    log(invariance=invariance, sigreg=distance_from_normal)
    return (1 - sigreg_weight) * invariance + sigreg_weight * distance_from_normal


@in_float32
def deep_infomax(
    summary: Tensor, patches: Tensor, bound: str = "jsd", *, anchors: slice = slice(None), log: Log = no_log
) -> Tensor:
    """Deep InfoMax's local loss (Hjelm et al., eq. 4 and 5): a summary must tell its own patches from other images'.

    With scores s = summary . patch / sqrt(D), s+ within an image and s- between images:

        jsd:      mean softplus(-s+) + mean softplus(s-)
        infonce:  mean -log( exp(s+) / (exp(s+) + sum exp(s-)) )

    summary: (N, D). patches: (N, M, D), for the M positions of a feature map.
    The paper has no sqrt(D). It keeps the first scores near 1 in size, whatever D is.
    """
    N, M, D = patches.shape
    scores = (summary[anchors] / D**0.5) @ patches.flatten(0, 1).T
    scores = scores.view(-1, N, M)  # (A, N, M): each anchor's summary against each image's patches

    images = torch.arange(N, device=patches.device)[anchors]
    own_image = images[:, None, None].expand(-1, 1, M)
    positive = scores.gather(1, own_image).flatten(1)  # (A, M)
    negative = scores.scatter(1, own_image, -torch.inf).flatten(1)  # (A, N M); -inf adds nothing to either bound
    log(positive_wins=positive > negative.amax(dim=1, keepdim=True))

    if bound == "jsd":  # softplus(-s) is -log sigmoid(s), and stays finite where the sigmoid saturates
        negatives_per_anchor = (N - 1) * M
        return F.softplus(-positive).mean() + F.softplus(negative).sum(dim=1).mean() / negatives_per_anchor
    if bound == "infonce":  # -log( e^p / (e^p + e^q) ) is softplus(q - p)
        return F.softplus(negative.logsumexp(dim=1, keepdim=True) - positive).mean()
    raise ValueError(f"bound must be 'jsd' or 'infonce', not {bound!r}")


@in_float32
def cpc(
    predictions: Tensor, frames: Tensor, valid: Tensor, *, anchors: slice = slice(None), log: Log = no_log
) -> Tensor:
    """CPC's loss (van den Oord et al., eq. 4): the prediction made at t for k steps ahead must pick frame t + k.

        loss_{t,k} = -log( exp(p_{t,k} . z_{t+k}) / sum_z exp(p_{t,k} . z) )

    z runs over the valid frames of all N clips, and k from 1 to K.
    frames: (N, L, D), for clips of L frames. valid: (N, L), false for padding, which is neither target nor negative.
    predictions: (A, L, K, D), for the A clips in `anchors`. The processes' mean is the whole batch's loss.
    """
    N, L, _ = frames.shape
    A, _, K, _ = predictions.shape
    candidates = frames.flatten(0, 1)  # (N L, D)
    hide_padding = torch.where(valid.flatten(), 0.0, -torch.inf).to(frames.dtype)
    frame_index = torch.arange(N * L, device=frames.device).view(N, L)
    frame_index = torch.where(valid, frame_index, -1)  # the `ignore_index` below

    total = wins = count = frames.new_zeros(())
    for k in range(1, K + 1):
        predicted = predictions[:, :-k, k - 1].flatten(0, 1)  # (A (L - k), D): the last k frames have no future
        positive_index = frame_index[anchors, k:].flatten()
        logits = torch.addmm(hide_padding, predicted, candidates.T)  # hide_padding + predicted @ candidates.T
        total = total + F.cross_entropy(logits, positive_index, ignore_index=-1, reduction="sum")
        wins = wins + (logits.argmax(dim=1) == positive_index).sum()
        count = count + valid[:, k:].sum()

    # `count` is the whole batch's, so this is one process's part of a sum. DDP will average the N / A parts: undo that.
    count = count.clamp(min=1)
    log(positive_wins=wins / count * (N / A))
    return total / count * (N / A)
