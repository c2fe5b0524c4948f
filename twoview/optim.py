"""LAMB and Muon, which our own recipes use, and DINO's clipping. LARS is in utils.py."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from utils import scale_to_norm_, with_gradients


class LAMB(torch.optim.Optimizer):
    """Adam whose step to each tensor is `lr` times that tensor's norm (You et al., 2020).

    u = Adam's update + weight_decay w
    w = w - lr u |w| / |u|            in groups with `adapt`, unless either norm is zero

    Pretrained networks have weights of very different sizes, so this is what lets one learning rate suit them all.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, betas=(0.9, 0.999), adapt=True, step=0))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, weights, grads, means, squares in with_gradients(self, "mean", "square"):
            beta1, beta2 = group["betas"]
            group["step"] += 1
            torch._foreach_lerp_(means, grads, 1 - beta1)
            torch._foreach_mul_(squares, beta2)
            torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)

            stds = torch._foreach_div(squares, 1 - beta2 ** group["step"])
            torch._foreach_sqrt_(stds)
            torch._foreach_add_(stds, 1e-8)
            updates = torch._foreach_div(means, stds)
            torch._foreach_div_(updates, 1 - beta1 ** group["step"])
            torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            if group["adapt"]:
                scale_to_norm_(updates, weights, 1.0)
            torch._foreach_add_(weights, updates, alpha=-group["lr"])


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update to each weight matrix is made orthogonal (Jordan et al., 2024).

    A gradient is dominated by a few directions. Giving all directions one size makes a short run learn much more.
    Biases and norm layers, which are no matrices, move by the sign of their momentum.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.9) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, weights, grads, velocities in with_gradients(self, "velocity"):
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, grads)
            nesterov = torch._foreach_add(grads, velocities, alpha=group["momentum"])
            updates = [_orthogonal(u.flatten(1)).reshape_as(u) if u.ndim > 1 else _sign(u) for u in nesterov]
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-0.2 * group["lr"])  # Adam's size


def _sign(x: Tensor) -> Tensor:
    """A bias before a batch norm has no gradient but rounding error, whose sign would depend on the processes."""
    return F.hardshrink(x, 1e-10).sign_()


def _orthogonal(matrix: Tensor) -> Tensor:
    """U S V^T -> roughly U V^T, by Newton-Schulz iterations, and scaled so that U V^T's entries have size 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(3):  # each takes a singular value s to 3.4445 s - 4.775 s^3 + 2.0315 s^5
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x * x.shape[1] ** 0.5


def clip_each_gradient(model: nn.Module, max_norm: float) -> None:
    """As in DINO's code, the limit holds for each tensor, and not for all of them together."""
    grads = [w.grad for w in model.parameters() if w.grad is not None]
    norms = torch.stack(torch._foreach_norm(grads))
    torch._foreach_mul_(grads, (max_norm / (norms + 1e-6)).clamp(max=1).unbind())
