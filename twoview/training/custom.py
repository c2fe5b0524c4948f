"""Custom transforms and backbones: trying them on a few items, and the settings that follow from that."""

import inspect
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import utils
from loader import TrainingBatches, one_thread
from twoview import console, randomness
from twoview.console import flag
from twoview.data import inputs
from twoview.data.images import Array, ImageFile, as_numpy, describe, is_path
from twoview.data.items import Items
from twoview.data.records import EIGHT_BITS
from twoview.data.transforms import Transforms, form_of, rms, stacked
from twoview.data.unreadable import UnreadableError
from twoview.full_config import VIEW_SETTINGS, FullConfig
from twoview.training.reading import Data
from twoview.weights.custom_backbone import CustomBackbone, try_out
from utils import UserError

_N_TRIED = 16  # items
_OURS: dict[str, Any] = dict.fromkeys(["custom_views", "custom_input", "item_form", "item_size", "item_rms"])


def settings_for(table: Items, c: FullConfig, given: dict[str, Any]) -> dict[str, Any]:
    """`c` has the method. `given` are the user's settings, which those returned join."""
    transform, eval_transform = table.transforms.transform, table.transforms.eval_transform
    if c.audio:
        if transform or eval_transform:
            raise UserError("cpc cuts its own windows, and takes no transform: do that work in your Dataset")
        return dict(_OURS)
    if transform or isinstance(first := table.read(0), tuple | list):
        return _OURS | _for_custom_views(table, replace(c, **_OURS), given)
    if not is_path(first):
        table.options.rgb(first)  # which refuses anything but an image
    if not eval_transform:
        return dict(_OURS)
    return _OURS | {"custom_input": "eval_transform", "item_form": _form(_first_items(table)[0], eval_transform)}


def _first_items(table: Items) -> list[Any]:
    """As the user's transforms will get them."""
    items = []
    for row in range(len(table)):
        with suppress(UnreadableError):
            items.append(Image.fromarray(table.image(row)) if isinstance(x := table.read(row), ImageFile) else x)
        if len(items) == _N_TRIED:
            break
    if not items:
        raise UserError(f"the first files in {table.title} cannot be read as images: give a transform a Dataset")
    return items


def _for_custom_views(table: Items, c: FullConfig, given: dict[str, Any]) -> dict[str, Any]:
    items, transform = _first_items(table), table.transforms.transform
    for name in set(given) & set(VIEW_SETTINGS):
        raise UserError(f"{flag(name)} is for our views, and you give your own: leave it out")
    has_parts = isinstance(items[0], tuple | list)
    if has_parts and len(set(map(form_of, items[0]))) > 1 and (not transform or _steps(transform)):
        raise UserError(
            f"an item holds {' and '.join(map(describe, items[0]))}: make it x, (x, label) or views of one kind, where "
            "a label is one whole number or a name, and not one-hot. Or give a function that takes all of those parts"
        )
    mean, std = _normalisation(transform)
    found: dict[str, Any] = {"item_form": _form(items[0], transform), "mean": mean, "std": std}
    c, transforms = replace(c, **found), Transforms(transform)
    with randomness.borrowed(), one_thread():
        randomness.seed_all(0)
        views = stacked([transforms.views(x, c.usual_views, c) for x in items])
        is_list = not transform or len(transforms.views(items[0], 1, c)) > 1
    found["custom_views"] = _checksum(views)
    if is_list and has_parts:
        console.note(f"  each item's {len(items[0])} parts are taken as its views: leave out any that is a mask")
    found |= _counts(views, c, given) if is_list else {}

    shape = views[0].shape[1:]
    is_rgb = len(shape) == 3 and shape[0] == 3 and shape[1] == shape[2] and views[0].is_floating_point()
    found |= {"image_size": shape[1]} if is_rgb else {}
    if table.transforms.eval_transform:
        return found | {"custom_input": "eval_transform"}
    is_ours = is_rgb and _is_8_bit(items[0])  # a network takes no such image as it is, so it gets our resize and crop
    if is_ours:
        items = [table.options.rgb(x).resize((shape[1], shape[1])) for x in items]
        c = replace(c, item_form="other")
        found |= {"mean": mean * 3, "std": std * 3} if len(mean) == 1 else {}
    elif transform and len(shape) == 3 and _are_images(table, items[0]):
        c, found["item_size"] = replace(c, item_size=tuple(shape[1:])), tuple(shape[1:])
    values = _if_alike(items, views[0], c)
    if values is None:
        console.warn(
            "the items as they are do not look like their views, in kind or in scale. So there is no monitor, and the "
            "model cannot embed them, unless you give an eval_transform"
        )
        return found | {"custom_input": "eval_transform"}
    return found if is_ours else found | {"custom_input": "item", "item_rms": float(f"{rms(values):.2g}")}


def _is_8_bit(x: Any) -> bool:
    """Whether it is a PIL image, or an array of bytes in an image's shape."""
    if not isinstance(x, Array):
        return isinstance(x, Image.Image)
    return as_numpy(x).dtype == np.uint8 and (x.ndim == 2 or (x.ndim == 3 and bool({1, 3, 4} & set(x.shape[::2]))))


def _are_images(table: Items, first: Any) -> bool:
    """PIL images, or what `ToTensor` makes of them. Other arrays, such as spectrograms, are not to be resized."""
    records = table.records[:_N_TRIED]
    were_8_bit = (records["depth"] == EIGHT_BITS).all() and records["size"].all()
    return isinstance(first, Image.Image) or (isinstance(first, Tensor) and first.ndim == 3 and bool(were_8_bit))


def _steps(transform: Any) -> list[Any]:
    """Those of a torchvision transform, in order."""
    if not type(transform).__module__.startswith("torchvision."):
        return []
    inner = transform.transforms if type(transform).__name__ == "Compose" else None
    return [step for each in inner for step in _steps(each)] if inner else [transform]


def _form(x: Any, transform: Any) -> str:
    """torchvision's transforms take no NumPy array, so they get its image."""
    names = [type(step).__name__ for step in _steps(transform)]
    if isinstance(x, np.ndarray) and _is_8_bit(x) and names and names[0] != "ToPILImage":
        return "image:RGB"
    return form_of(x[0] if isinstance(x, tuple | list) and not transform else x)


def _normalisation(transform: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and std of its `Normalize`, which evaluation then applies too."""
    for step in _steps(transform):
        if type(step).__name__ == "Normalize":
            return tuple(np.ravel(step.mean).astype(float).tolist()), tuple(np.ravel(step.std).astype(float).tolist())
    return (0.0,), (1.0,)


def _checksum(views: list[Tensor]) -> str:
    """Tells one transform from another by what it does, and is too coarse for rounding to change it."""
    values = torch.cat([view.flatten() for view in views]).double()
    if not values.isfinite().all():
        raise UserError("the first views hold values that are not finite, such as the log of 0: mend the transform")
    weights = torch.from_numpy(np.random.default_rng(0).standard_normal(len(values)))
    direction = (values - values.mean()) @ weights / (values - values.mean()).norm().clamp(min=1e-30)
    shapes = " + ".join("x".join(map(str, view.shape[1:])) for view in views)
    return f"{shapes}, checksum {values.abs().mean():.3g}/{direction:.2f}"


def _counts(views: list[Tensor], c: FullConfig, given: dict[str, Any]) -> dict[str, Any]:
    """The numbers of global and local views. Those of the first one's shape are global, unless `views` is given."""
    if c.is_a("distill"):
        return {}
    if c.is_a("dim") or len(views) < 2:
        if len(views) != 1 or not c.is_a("dim"):
            raise UserError(f"{c.method} cannot train on a list of {len(views)} view(s)")
        return {}
    leading = next((i for i, view in enumerate(views) if view.shape != views[0].shape), len(views))
    n_global = given.get("views", max(2, leading))
    if n_global > len(views) or given.get("local_views", len(views) - n_global) != len(views) - n_global:
        raise UserError(f"each item has {len(views)} views: --views and --local-views must add up")
    return {"views": n_global, "local_views": len(views) - n_global} if c.reads("views") else {}


def _if_alike(items: list[Any], views: Tensor, c: FullConfig) -> Tensor | None:
    """The items' values, if they could stand for their views. None if the transform changes their type or scale."""
    try:
        plain = [Transforms().plain(x, c) for x in items]
    except (UserError, RuntimeError, ValueError):
        return None
    if plain[0].ndim != views.ndim - 1 or plain[0].is_floating_point() != views.is_floating_point():
        return None
    values = torch.cat([x.flatten() for x in plain])
    if not views.is_floating_point():  # tokens
        return values
    (std, mean), (view_std, view_mean) = torch.std_mean(values), torch.std_mean(views)
    is_centred = values.min() >= 0 and (views < -values.max() / 4).double().mean() > 0.1  # as by normalising
    is_shifted = abs(mean - view_mean) > 2 * max(std, view_std)
    return values if not (is_centred or is_shifted) and std / 3 <= view_std <= 3 * std else None


def _library_network(module: nn.Module | None) -> Any:
    """The network of timm or transformers that the module is, or holds."""
    parts = module.modules() if module is not None else []
    return next((m for m in parts if hasattr(m, "pretrained_cfg") or hasattr(m, "from_pretrained")), None)


def normalisation_of(module: nn.Module | None) -> dict[str, Any]:
    """The mean and std that a custom backbone declares, as timm's do."""
    declared = getattr(_library_network(module), "pretrained_cfg", {})
    return {name: tuple(declared[name]) for name in ("mean", "std") if len(declared.get(name, ())) == 3}


def note_if_from_a_library(module: nn.Module | None, config: FullConfig) -> None:
    if _library_network(module) is not None and config.recipe != "adapt":
        console.note(
            f"The {config.recipe} recipe trains this module as from scratch, which can ruin pretrained weights. For "
            'those, give recipe="adapt", or init="timm:NAME" or "hf:NAME" in place of the module.'
        )


def wrap_custom_backbone(module: nn.Module | None, data: Data, config: FullConfig) -> CustomBackbone | None:
    """Try the backbone on two items. Returns the user's module, wrapped, with the first process's weights."""
    if module is None and not (config.custom_views or config.custom_input):
        return None
    cpu, test = torch.device("cpu"), data.labelled.test
    views, _ = next(TrainingBatches(data.train, config, slice(2))(range(1), cpu, workers=0))
    plain = [x for (x,), _ in test[:2].plain_batches(config, cpu, workers=0) if len(x) > 1]
    if module is None:
        for batch in (x for x in views + plain if x.ndim != 4 or x.shape[1] != 3 or not x.is_floating_point()):
            fix = "give a backbone of your own, or a transform that makes those"
            raise UserError(f"{config.arch} takes floats (N, 3, H, W), and your batch is {describe(batch)}: {fix}")
        return None
    try:
        backbone = try_out(module, list({batch.shape: batch for batch in views}.values()), plain)
    except UserError as error:
        are_ours = isinstance(inputs.for_training(config), inputs.Images) and error.__cause__
        why = ". Those are our views of the items as images: other data needs a transform" if are_ours else ""
        if any(inspect.isfunction(hook) for layer in module.modules() for hook in layer._forward_hooks.values()):
            why = ". A copy of it is trained, which a hook reaches only if that is a method of the module"
        raise UserError(f"{error}{why}") from error.__cause__
    backbone.load_state_dict(utils.on_rank_zero(backbone.state_dict))
    return backbone
