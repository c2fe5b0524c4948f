"""The flags of the package's settings, and those that several of its commands share."""

import argparse
import os
from collections.abc import Iterable
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

import networks
from config import _PIXELS, Parser, checkpoint_path, given_settings
from twoview import cli
from twoview.console import flag
from twoview.full_config import FullConfig, relatives_settings
from utils import UserError

# Evaluation and export can override these.
_DATA_SETTINGS = ("columns", "pixel_range", "trust_layout", "ignore_alpha", "eval_whole", "mean", "std")


def is_hub_name(source: object) -> bool:
    """Whether this names a network of timm or transformers, and not one of ours or a file."""
    return str(source).startswith(("timm:", "hf:"))


def image_archs() -> list[str]:
    """With those of the relatives."""
    relatives_settings()
    return networks.image_archs()


def hub_name(source: str) -> str:
    """One spelling for each of a hub's networks: a folder by its absolute path, and timm's without the hub's prefix."""
    library, _, name = source.partition(":")
    if library == "hf" and name and (folder := Path(name).expanduser()).is_dir():
        return f"hf:{folder.resolve()}"
    name = name.replace("\\", "/")  # on Windows, a name that has been a `Path` has backslashes
    return f"timm:{name.removeprefix('timm/')}" if library == "timm" else f"hf:{name}"


def arch_name(text: str) -> str:
    if is_hub_name(text):
        return hub_name(text)
    if text not in (ours := [*image_archs(), *networks.AUDIO_BACKBONES]):
        raise argparse.ArgumentTypeError(f"use {', '.join(ours)}, timm:NAME or hf:NAME, not {text}")
    return text


def weights_name(source: Any) -> str:
    """One spelling for each source of weights: a hub's name, or a file's absolute path."""
    if isinstance(source, nn.Module):
        raise argparse.ArgumentTypeError(
            "a module has no preprocessing or history that could be read. Save its state dict and give that file, with "
            "its network as arch or teacher_arch; or, to train the module itself, give it as backbone="
        )
    return hub_name(os.fspath(source)) if is_hub_name(source) else str(checkpoint_path(source).resolve())


def _column(text: str) -> str:
    if text.partition("=")[:2] not in [(kind, "=") for kind in ("path", "label", "group", "split")]:
        raise argparse.ArgumentTypeError(f"give path=, label=, group= or split= with a heading, not {text}")
    return text


def add_settings(parser: Parser, settings: Iterable[Field[Any]]) -> None:
    """A flag for each of these settings that lacks one. Those that take more than a plain value are told how."""
    known = cli.actions_of(parser)
    parser.add_settings([each for each in settings if each.name not in known])
    special: dict[str, dict[str, Any]] = {
        **{name: {"type": arch_name} for name in ("arch", "teacher_arch")},
        **{name: {"type": weights_name} for name in ("init", "teacher")},
        "data": {"type": None},  # a program's data stays as it is
        "optimizer": {"choices": list(FullConfig.optimizers)},
        "columns": {"type": _column, "nargs": "+", "metavar": "KIND=HEADING"},
        "pixel_range": {"nargs": 2, "metavar": ("LOW", "HIGH")},
    }
    for name, action in cli.actions_of(parser).items():
        vars(action).update(special.get(name, {}))


def add_source(parser: Parser, *more_settings: str) -> Any:
    """The flags that say how to feed a saved network. Returns their group."""
    group = parser.add_argument_group("the backbone")
    if "checkpoint" not in cli.actions_of(parser):
        group.add_argument("checkpoint", type=checkpoint_path)
    cli.actions_of(parser)["checkpoint"].help = "a run, a classifier, any tool's weights, timm:NAME or hf:NAME"
    group.add_argument("--arch", help="the network of another tool's weights, if they are not a ResNet's")
    group.add_argument("--image-size", type=_PIXELS, metavar="PX", help="feed it this size (default: its own)")
    add_settings(parser, [each for each in fields(FullConfig) if each.name in (*_DATA_SETTINGS, *more_settings)])
    return group


def source_words(options: cli.Options) -> list[str]:
    """Those flags again, for a command that is to feed the same network in the same way, from a table of ours."""
    names = "arch", "image_size", "pixel_range", "ignore_alpha", "eval_whole", "mean", "std"
    words = [str(options.checkpoint)]
    for name in (name for name in names if getattr(options, name, None) is not None):
        value = getattr(options, name)
        words += [flag(name, value)] if isinstance(value, bool) else [flag(name), *map(str, np.ravel(value))]
    return words


def with_data_flags(config: FullConfig, options: cli.Options, is_its_data: bool = False) -> FullConfig:
    """A saved model's settings, with those that `add_source`'s flags override. Headings are for its own table."""
    given = given_settings(options, [*_DATA_SETTINGS, "group_similar"])
    check_pixel_range(given.get("pixel_range"))
    found_pixel_range = config.found_pixel_range and "pixel_range" not in given
    config = config if is_its_data else replace(config, columns=(), trust_layout=False)
    return replace(config, found_pixel_range=found_pixel_range, **given)


def check_pixel_range(pixel_range: tuple[float, ...] | None) -> None:
    if pixel_range and not pixel_range[0] < pixel_range[1]:
        raise UserError(f"{flag('pixel_range', pixel_range)} is empty: give the lower value first")
