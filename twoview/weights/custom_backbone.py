"""A backbone that is the user's module."""

import copy
import zlib
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from networks import HasTokens
from twoview import console
from twoview.data.images import describe
from twoview.full_config import FROM_PYTHON
from twoview.weights.hubs import LibraryBackbone
from utils import UserError


class CustomBackbone(HasTokens, nn.Module):
    """A copy of the module, so that the user's stays as it is, with the `width` that the heads ask for."""

    keeps_its_layout = True  # see `utils.place`

    def __init__(self, model: nn.Module, width: int) -> None:
        super().__init__()
        self.model, self.width = _copy_on_cpu(model), width
        self.unreached: list[str] = []  # the trainable parameters that a plain pass gives no gradient
        # Parts that the user has frozen and put in `eval()`. They stay so, and keep their statistics.
        self._fixed = [name for name, part in model.named_modules() if not part.training and _is_frozen(part)]
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self._fixed:
            self.model.get_submodule(name).eval()
        return self

    def forward(self, x: Tensor, *more: Any, with_tokens: bool = False, **options: Any) -> Any:
        if with_tokens and not hasattr(self.model, "tokens"):
            raise UserError("this method asks for tokens: give your backbone `tokens(x, mask)`, as networks.py has it")
        call: Any = self.model.tokens if with_tokens else self.model
        return call(x.contiguous(), *more, **options)


def unwrapped(backbone: nn.Module) -> nn.Module:
    """The network as its library or its author knows it, which is what files of weights fit."""
    return backbone.model if isinstance(backbone, LibraryBackbone | CustomBackbone) else backbone


def _is_frozen(part: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in part.parameters()} == {False}


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take what a module has computed and kept, as `weight_norm` and some hooks do."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def _copy_on_cpu(model: nn.Module) -> nn.Module:
    with _Detaching():
        model = copy.deepcopy(model)
    return model.to("cpu", torch.get_default_dtype())


def is_custom(arch: str) -> bool:
    return arch.startswith(FROM_PYTHON)


def arch_of(model: Any) -> str:
    """Its class's name and a checksum of its layers and shapes, by which runs of one network are recognised."""
    if not isinstance(model, nn.Module):
        fix = f"call it, as in {model.__name__}()" if isinstance(model, type) else "give a torch.nn.Module"
        raise UserError(f"the backbone is {describe(model)}: {fix}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UserError("the backbone has lazy layers, whose shapes are not known yet: call it on a batch first")
    if any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules()):
        raise UserError("the backbone is TorchScript, whose layers cannot be reached: give the module before scripting")
    layers = [type(layer).__name__ for layer in model.modules()]
    shapes = [(name, tuple(tensor.shape)) for name, tensor in model.state_dict().items()]
    return f"{FROM_PYTHON}{type(model).__name__}-{zlib.crc32(repr((layers, shapes)).encode()):08x}"


def try_out(model: nn.Module, views: Sequence[Tensor], plain: Sequence[Tensor]) -> CustomBackbone:
    """Finds the width from these inputs, and refuses a module that does not map each to (N, width)."""
    trial, widths = _copy_on_cpu(model), set()
    for is_training in True, False:
        for batch in views:
            features = _features(trial.train(is_training), batch)
            widths.add(features.shape[1])
            if features.requires_grad:
                features.sum().backward()
    try:
        widths |= {_features(trial, batch).shape[1] for batch in plain}
    except UserError as error:
        raise UserError(f"{error}. That is the input for evaluation: give an eval_transform that fits it") from None
    if isinstance(last := list(model.modules())[-1], nn.Linear) and last.out_features == 1000:
        console.warn("the backbone ends in 1,000 outputs, like an ImageNet classifier: make that layer nn.Identity()")
    if len(widths) > 1:
        raise UserError(f"the backbone gives from {min(widths)} to {max(widths)} features, by its input: pool them")
    backbone = CustomBackbone(model, widths.pop())
    backbone.unreached = [name for name, p in trial.named_parameters("model") if p.requires_grad and p.grad is None]
    if all(parameter.grad is None for parameter in trial.parameters()):
        raise UserError("the backbone has no weight that gets a gradient: call backbone.requires_grad_(True)")
    return backbone


def _features(model: nn.Module, batch: Tensor) -> Tensor:
    try:
        features = model(batch.clone(memory_format=torch.contiguous_format))
    except (RuntimeError, ValueError, TypeError, AssertionError, LookupError, AttributeError) as error:
        raise UserError(f"the backbone fails on {describe(batch)}: {error}") from error
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(batch):
        is_map = isinstance(features, Tensor) and features.ndim > 2
        fix = "end it with a pooling layer and nn.Flatten()" if is_map else "wrap it in a module that returns those"
        raise UserError(f"the backbone maps {describe(batch)} to {describe(features)}, not to features (N, D): {fix}")
    return features
