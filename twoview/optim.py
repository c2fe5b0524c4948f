"""Optimisers, and their parameter groups."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from config import Config
from models import Method

_POSITIONS_AND_TOKENS = re.compile(r"pos_embed|position_embed|position_bias|rel_pos|_tokens?$|class_embedding")


class LARS(torch.optim.Optimizer):
    """SGD with momentum, where each tensor's step is scaled to that tensor's norm (You et al., 2017).

    g = gradient + weight_decay w
    g = g trust |w| / |g|             in groups with `adapt`, unless either norm is zero
    v = momentum v + g
    w = w - lr v

    With `lr_in_momentum`, as in SimCLR's code, the last two are v = momentum v + lr g and w = w - v.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        trust: float = 0.001,
        lr_in_momentum: bool = False,
    ) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum, trust=trust, adapt=True))
        self.lr_in_momentum = lr_in_momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        # torch._foreach_X(tensors) is X on each tensor, in a few GPU kernels and not hundreds.
        for group in self.param_groups:
            weights = [w for w in group["params"] if w.grad is not None]
            if not weights:
                continue
            grads = torch._foreach_add([w.grad for w in weights], weights, alpha=group["weight_decay"])
            if group["adapt"]:
                _scale_to_norm_(grads, weights, group["trust"])
            velocities = _state_of(self, weights, "velocity")
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, grads, alpha=group["lr"] if self.lr_in_momentum else 1)
            torch._foreach_add_(weights, velocities, alpha=-1 if self.lr_in_momentum else -group["lr"])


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
        for group in self.param_groups:
            weights = [w for w in group["params"] if w.grad is not None]
            if not weights:
                continue
            grads = [w.grad for w in weights]
            means, squares = _state_of(self, weights, "mean"), _state_of(self, weights, "square")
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
                _scale_to_norm_(updates, weights, 1.0)
            torch._foreach_add_(weights, updates, alpha=-group["lr"])


def _state_of(optimizer: torch.optim.Optimizer, weights: list[Tensor], name: str) -> list[Tensor]:
    """A tensor for each weight, which starts at zero."""
    for w in weights:
        if name not in optimizer.state[w]:
            optimizer.state[w][name] = torch.zeros_like(w)
    return [optimizer.state[w][name] for w in weights]


def _scale_to_norm_(updates: Any, weights: list[Tensor], fraction: float) -> None:
    """Give each update `fraction` of its weight's norm, unless either norm is zero."""
    w_norm, u_norm = torch.stack(torch._foreach_norm(weights)), torch.stack(torch._foreach_norm(updates))
    ratio = torch.where((w_norm > 0) & (u_norm > 0), fraction * w_norm / u_norm, 1.0)
    # This is a launch for each tensor. Floats would wait for the GPU, and one flat tensor would copy all the updates.
    torch._foreach_mul_(updates, ratio.unbind())


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update to each weight matrix is made orthogonal (Jordan et al., 2024).

    A gradient is dominated by a few directions. Giving all directions one size makes a short run learn much more.
    Biases and norm layers, which are no matrices, move by the sign of their momentum.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.9) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=momentum))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [w for w in group["params"] if w.grad is not None]
            if not weights:
                continue
            grads, velocities = [w.grad for w in weights], _state_of(self, weights, "velocity")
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


def for_method(model: Method, config: Config) -> torch.optim.Optimizer:
    return build_optimizer(
        model,
        config.optimizer,
        config.lr,
        config.weight_decay,
        config.spare_norm_and_bias,
        named_groups=model.parameter_groups(),
        bias_lr_scale=config.bias_lr_scale,
        lr_in_momentum=config.lr_in_momentum,
        backbone_lr_scale=config.backbone_lr_scale,
        decay_tokens=config.decay_tokens,
        adam_beta1=config.adam_beta1,
    )


def build_optimizer(
    model: nn.Module,
    name: str,
    lr: float,
    weight_decay: float,
    exclude_norm_and_bias: bool = True,
    *,
    named_groups: Mapping[str, Iterable[nn.Parameter]] | None = None,
    bias_lr_scale: float = 1.0,
    lr_in_momentum: bool = False,
    backbone_lr_scale: float = 1.0,
    decay_tokens: bool = False,
    adam_beta1: float = 0.9,
) -> torch.optim.Optimizer:
    """An optimiser whose groups have a "name", which is "" outside `named_groups`, a flag "decays" and an "lr_scale".

    Norm layers and biases are the one-dimensional parameters, whatever their layers are called. With
    `exclude_norm_and_bias` they get neither weight decay nor LARS's scaling. Nor do position embeddings and tokens,
    unless `decay_tokens`.
    """
    group_of = {p: group_name for group_name, members in (named_groups or {}).items() for p in members}
    members: dict[tuple[str, bool, float], list[nn.Parameter]] = defaultdict(list)
    for key, parameter in model.named_parameters():
        if parameter.requires_grad:
            is_bias = parameter.ndim <= 1
            is_token = bool(_POSITIONS_AND_TOKENS.search(key))
            excluded = (is_bias and exclude_norm_and_bias) or (is_token and not decay_tokens)
            lr_scale = (bias_lr_scale if is_bias else 1) * (backbone_lr_scale if "backbone" in key.split(".") else 1)
            members[group_of.get(parameter, ""), excluded, lr_scale].append(parameter)

    groups: list[dict[str, Any]] = []
    for (group_name, excluded, lr_scale), parameters in sorted(members.items(), key=lambda item: item[0][:2]):
        exemptions = {"weight_decay": 0.0, "adapt": False} if excluded else {}
        groups.append({"name": group_name, "params": parameters, "lr_scale": lr_scale, "decays": not excluded})
        groups[-1].update(exemptions)

    return _by_name(name, groups, lr, weight_decay, lr_in_momentum, adam_beta1)


def _by_name(
    name: str, groups: Any, lr: float, weight_decay: float, lr_in_momentum: bool, adam_beta1: float
) -> torch.optim.Optimizer:
    if name == "lars":
        return LARS(groups, lr, weight_decay, lr_in_momentum=lr_in_momentum)
    if name == "lamb":
        return LAMB(groups, lr, weight_decay)
    if name == "muon":
        return Muon(groups, lr, weight_decay)
    if name == "sgd":
        return torch.optim.SGD(groups, lr, momentum=0.9, weight_decay=weight_decay, foreach=True)
    adam = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name]
    return adam(groups, lr, betas=(adam_beta1, 0.999), weight_decay=weight_decay, fused=True)


def clip_each_gradient(model: nn.Module, max_norm: float) -> None:
    """As in DINO's code, the limit holds for each tensor, and not for all of them together."""
    grads = [w.grad for w in model.parameters() if w.grad is not None]
    norms = torch.stack(torch._foreach_norm(grads))
    torch._foreach_mul_(grads, (max_norm / (norms + 1e-6)).clamp(max=1).unbind())


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]
