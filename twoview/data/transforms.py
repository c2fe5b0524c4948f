"""The user's `transform` and `eval_transform`, in place of our views and our preprocessing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map

from twoview import console
from twoview.data.images import Array, DecodeOptions, describe
from twoview.full_config import FullConfig
from utils import UserError


@dataclass(frozen=True)
class Transforms:
    """Both take an item's `x`, in the `item_form` that the run began with."""

    transform: Callable[[Any], Any] | None = None
    eval_transform: Callable[[Any], Any] | None = None

    def views(self, x: Any, count: int, config: FullConfig) -> list[Tensor]:
        """`count` views, or as many as come ready-made. With no transform, each is the plain input."""
        if not self.transform and isinstance(x, tuple | list):
            return [_as_tensor(view, "an item") for view in x]
        if not self.transform:
            return [self.plain(x, config)] * count
        x = _in_form(x, config)
        made = self.transform(copied(x))
        if not isinstance(made, tuple | list):
            made = [made, *(self.transform(copied(x)) for _ in range(count - 1))]
        return [_as_tensor(view, "the transform") for view in made]

    def plain(self, x: Any, config: FullConfig) -> Tensor:
        """The backbone's input for evaluation. Of ready-made views, that is the first."""
        x = _in_form(x, config)
        if self.eval_transform:
            return _as_tensor(self.eval_transform(x), "the eval_transform")
        if config.custom_input == "eval_transform":
            raise UserError("this model's items need preparing: give twoview.load or evaluate the eval_transform")
        x = x[0] if isinstance(x, tuple | list) else x
        if config.custom_input and config.item_form not in (form_of(x), "other"):
            kind, _, ndim = str(config.item_form).partition(":")
            fix = "pass items like those, or give it an eval_transform that makes them"
            raise UserError(f"this model trained on {kind} of {ndim} dimensions, and an item is {describe(x)}: {fix}")
        tensor = TF.to_tensor(x) if isinstance(x, Image.Image) else _as_tensor(x, "an item")
        if config.item_size and tensor.shape[-2:] != config.item_size:
            tensor = TF.resize(tensor, list(config.item_size), antialias=True)
        if (config.mean, config.std) == ((0,), (1,)):
            return tensor
        return TF.normalize(tensor.to(torch.get_default_dtype()), config.mean, config.std)


def copied(x: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to("cpu", copy=True)
        return leaf.copy() if isinstance(leaf, np.ndarray | Image.Image) else leaf

    return tree_map(copy, x)


def form_of(x: Any) -> str:
    if isinstance(x, Image.Image):
        return f"image:{x.mode}"
    if not isinstance(x, Array):
        return "other"
    is_float = x.is_floating_point() if isinstance(x, Tensor) else x.dtype.kind == "f"
    return f"{'floats' if is_float else 'integers'}:{x.ndim}"


def rms(x: Tensor) -> float:
    return x.cpu().double().square().mean().sqrt().item()


def check_scale(batch: Tensor, config: FullConfig) -> None:
    """Of items that are taken as they are, against those that the model trained on. A few may differ more than many."""
    if config.custom_input != "item" or not config.item_rms or not batch.is_floating_point():
        return
    ratio = rms(batch) / config.item_rms
    problem = f"these items are {ratio:.3g} times as large as those that the model trained on: give them in their units"
    if ratio > 100:
        raise UserError(problem)
    if len(batch) >= 8 and not 1 / 4 < ratio < 4:
        console.warn(problem + ", and do not normalise them twice", once=f"scale {config.item_rms}")


def _in_form(x: Any, config: FullConfig) -> Any:
    kind, _, mode = str(config.item_form).partition(":")
    if kind != "image" or getattr(x, "mode", None) == mode:
        return x
    return DecodeOptions.of(config).rgb(x).convert(mode)


def _as_tensor(x: Any, origin: str) -> Tensor:
    if not isinstance(x, Array):
        fix = "end it with ToTensor" if isinstance(x, Image.Image) else "it must be a tensor"
        fix = "give a transform that makes a tensor of it" if origin == "an item" else fix
        raise UserError(f"{origin} gives {describe(x)}: {fix}")
    tensor = torch.from_numpy(np.array(x)) if isinstance(x, np.ndarray) else x.detach().cpu().as_subclass(Tensor)
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor


def stacked(samples: Sequence[Sequence[Any]]) -> list[Tensor]:
    """Each item's tensors or arrays -> batches."""
    shapes = list(dict.fromkeys(tuple(tuple(np.shape(x)) for x in sample) for sample in samples))
    if len(shapes) > 1:
        first, second = (" and ".join(map(str, each)) for each in shapes[:2])
        fix = "crop, pad or resize them to one shape, in the transform and in the eval_transform"
        raise UserError(f"one item gives {first} and another {second}: {fix}")
    columns = zip(*samples, strict=True)
    return [torch.stack(x) if isinstance(x[0], Tensor) else torch.from_numpy(np.stack(x)) for x in columns]


def with_eval_transform(config: FullConfig, eval_transform: object) -> FullConfig:
    """A saved model's settings, where that replaces its preprocessing. A model of images gives it PIL images."""
    if not eval_transform:
        return config
    return replace(config, custom_input="eval_transform", item_form=config.item_form or "image:RGB")
