"""The flags that `config.Config`'s fields make, and those that several commands share."""

import argparse
import os
from collections.abc import Container
from dataclasses import Field, astuple, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from config import AUDIO_ARCHS, IMAGE_ARCHS, Config, Range
from networks import is_hub_name
from recipes import RECIPES
from twoview import cli, hardware
from twoview.console import flag
from utils import UserError

_DATA_SETTINGS = ("columns", "pixel_range", "ignore_alpha", "eval_whole")  # which evaluation and export can override


def method_names() -> tuple[str, ...]:
    """Every method that has a recipe."""
    return tuple(dict.fromkeys(method for _, method in RECIPES))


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
    if text not in (ours := IMAGE_ARCHS + AUDIO_ARCHS):
        raise argparse.ArgumentTypeError(f"use {', '.join(ours)}, timm:NAME or hf:NAME, not {text}")
    return text


def weights_name(source: Any) -> str:
    """One spelling for each source of weights: a hub's name, or a file's absolute path."""
    if isinstance(source, nn.Module):
        raise argparse.ArgumentTypeError(
            "a module has no preprocessing or history that could be read. Save its state dict and give that file, with "
            "its network as arch or teacher_arch; or, to train the module itself, give it as backbone="
        )
    return hub_name(os.fspath(source)) if is_hub_name(source) else str(cli.checkpoint(source).resolve())


def _column(text: str) -> str:
    if text.partition("=")[:2] not in [(kind, "=") for kind in ("path", "label", "group", "split")]:
        raise argparse.ArgumentTypeError(f"give path=, label=, group= or split= with a heading, not {text}")
    return text


def add_settings(parser: argparse.ArgumentParser, names: Container[str] | None = None) -> None:
    """A flag for each of these fields of `Config`, or for all, grouped by topic."""
    groups: dict[str, Any] = {}
    methods = [Config(method=name) for name in method_names()]
    for setting in fields(Config):
        topic, help = setting.metadata["topic"], setting.metadata["help"]
        if setting.metadata["accepts"] is None or (names is not None and setting.name not in names):
            continue
        if topic.opt_in:
            help += f" [{', '.join(c.method for c in methods if c.reads(setting.name))}]"
        if topic.title not in groups:
            groups[topic.title] = parser.add_argument_group(topic.title, argument_default=argparse.SUPPRESS)
        groups[topic.title].add_argument("--" + setting.name.replace("_", "-"), help=help, **_options(setting))


def _options(setting: Field[Any]) -> dict[str, Any]:
    """How argparse reads the setting's value."""
    recipe_names = tuple(dict.fromkeys(recipe for recipe, _ in RECIPES))
    special = {"method": method_names(), "recipe": recipe_names, "arch": arch_name, "teacher_arch": arch_name}
    special |= {"init": weights_name, "teacher": weights_name, "data": None}  # a program's data stays as it is
    accepts = special.get(setting.name, setting.metadata["accepts"])
    if accepts is bool:
        return {"action": argparse.BooleanOptionalAction}
    if isinstance(accepts, tuple):
        return {"choices": accepts}
    if setting.name == "columns":
        return {"type": _column, "nargs": "+", "metavar": "KIND=HEADING"}
    if not isinstance(accepts, Range):
        return {"type": accepts, "metavar": "NAME"}
    options: dict[str, Any] = {"type": cli.number(*astuple(accepts)), "metavar": "N" if accepts.kind is int else "X"}
    if setting.name == "pixel_range":
        return options | {"nargs": 2, "metavar": ("LOW", "HIGH")}
    return options | {"nargs": len(setting.default) if isinstance(setting.default, tuple) else None}


def given_settings(options: cli.Options) -> dict[str, Any]:
    """Those of the options that are settings of `Config`."""
    given = {f.name: getattr(options, f.name) for f in fields(Config) if hasattr(options, f.name)}
    if "teacher" in given:
        given.setdefault("method", "distill")
    is_list = {name for name, value in given.items() if isinstance(value, list) and name != "data"}
    return {name: tuple(value) if name in is_list else value for name, value in given.items()}


def add_source(parser: cli.Parser) -> Any:
    """The flags that name a saved network and say how to feed it. Returns their group."""
    parser.hardware.add_argument(
        "--precision",
        choices=hardware.PRECISIONS,
        help="of the features (default: fp32); auto takes the fastest, and changes them a little",
    )
    group = parser.add_argument_group("the backbone")
    add = group.add_argument
    add("checkpoint", type=cli.checkpoint, help="a run, a classifier, any tool's weights, timm:NAME or hf:NAME")
    add("--arch", type=arch_name, help="the network of another tool's weights, if they are not a ResNet's")
    add("--image-size", type=cli.number(int, 8, 8192), metavar="PX", help="feed it this size (default: its own)")
    add_settings(parser, _DATA_SETTINGS)
    return group


def source_words(options: cli.Options) -> list[str]:
    """Those flags again, for a command that is to feed the same network in the same way, from a table of ours."""
    names = "arch", "image_size", "pixel_range", "ignore_alpha", "eval_whole"
    words = [str(options.checkpoint)]
    for name in (name for name in names if getattr(options, name, None) is not None):
        value = getattr(options, name)
        words += [flag(name, value)] if isinstance(value, bool) else [flag(name), *map(str, np.ravel(value))]
    return words


def with_data_flags(config: Config, options: cli.Options, is_its_data: bool = False) -> Config:
    """A saved model's settings, with those that `add_source`'s flags override. Headings are for its own table."""
    given = {
        name: value for name, value in given_settings(options).items() if name in (*_DATA_SETTINGS, "group_similar")
    }
    check_pixel_range(given.get("pixel_range"))
    found_pixel_range = config.found_pixel_range and "pixel_range" not in given
    config = replace(config, columns=config.columns if is_its_data else (), found_pixel_range=found_pixel_range)
    return replace(config, **given)


def check_pixel_range(pixel_range: tuple[float, ...] | None) -> None:
    if pixel_range and not pixel_range[0] < pixel_range[1]:
        raise UserError(f"{flag('pixel_range', pixel_range)} is empty: give the lower value first")
