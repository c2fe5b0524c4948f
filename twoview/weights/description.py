"""The JSON file beside exported weights, which says how to feed them."""

import base64
import json
import math
from argparse import ArgumentTypeError
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from config import _PIXELS, _POSITIVE, Range
from networks import VITS
from twoview import console
from twoview.data.history import TODAYS_FORMAT, History
from twoview.full_config import FullConfig
from twoview.weights.upgrade import upgrade
from utils import FORMAT_VERSION, UserError

# The settings that have another name in the file.
_KEYS = {"eval_resize": "resize", "eval_size": "crop", "eval_whole": "whole", "eval_squash": "squash"}
_NAMES = {key: name for name, key in _KEYS.items()}
_AUDIO_SETTINGS = ("sample_rate", "window")
_IMAGE_SETTINGS = (
    *("small_stem", "eval_resize", "eval_size", "eval_whole", "eval_squash", "interpolation", "mean", "std"),
    *("pixel_range", "found_pixel_range", "ignore_alpha", "data_rules"),
)
_OF_OTHER_TOOLS = ("heads", "stem_padding")
_LEARNT = ("labelled", "taught", "trained")  # of a `History`; the last is for a classifier
_SETTABLE: dict[str, Any] = {"arch": str, "mean": Range(float, -math.inf), "std": _POSITIVE, "resize": _PIXELS}
_SETTABLE |= {"crop": _PIXELS, "heads": Range(int, 1, 64), "stem_padding": Range(int, 0, 8)}


def description_path(weights: Path) -> Path:
    return weights.parent / f"{weights.stem}.json"


def describe(source: Any, config: FullConfig, width: int) -> dict[str, Any]:
    """An export is for others. So it names no folder, and knows the images that it has learnt by their pixels alone."""
    library, _, name = config.arch.partition(":")
    arch = f"{library}:{Path(name).name}" if Path(name).is_absolute() else config.arch
    facts = {"format_version": FORMAT_VERSION, "arch": arch, "features": width, "pretrained": source.is_pretrained}
    for name in _AUDIO_SETTINGS if config.audio else _IMAGE_SETTINGS:
        facts[_KEYS.get(name, name)] = getattr(config, name)
    facts |= {name: getattr(config, name) for name in _OF_OTHER_TOOLS if getattr(config, name) is not None}
    if config.arch in VITS:
        facts["patch_size"] = config.patch
    if config.arch_config:
        facts["arch_config"] = json.loads(config.arch_config)
    for name in _LEARNT if source.classes else _LEARNT[:2]:
        if len(keys := np.intersect1d(getattr(source.seen, name), source.seen.of_pixels)):
            facts[name] = {"format": TODAYS_FORMAT, "keys": base64.b64encode(keys.astype("<i8").tobytes()).decode()}
    return facts


def history_in(description: dict[str, Any]) -> History:
    saved = [description.get(name, {"format": TODAYS_FORMAT, "keys": ""}) for name in _LEARNT]
    labelled, taught, _ = sets = [np.frombuffer(base64.b64decode(x["keys"]), "<i8").astype(np.int64) for x in saved]
    trained = np.unique(np.concatenate(sets))
    of_pixels = trained if "pretrained" in description else trained[:0]  # format 4 mixed them with hashes of names
    known: dict[str, Any] = {"labelled": labelled, "taught": taught, "of_pixels": of_pixels}
    return History(trained, incomplete=True, oldest_format=saved[0]["format"], **known)


def settings_beside(weights: Path) -> dict[str, Any]:
    """What the user has written beside another tool's file, under some of an export's keys."""
    facts = _read(path := description_path(weights))
    if unknown := facts.keys() - _SETTABLE.keys():
        console.warn(f"{path} is not read, as it has {console.some(sorted(unknown))}: use only {', '.join(_SETTABLE)}")
        return {}
    settings = {}
    for key, value in facts.items():
        with suppress(ArgumentTypeError, TypeError, ValueError):
            values = tuple(map(_SETTABLE[key], np.ravel(value)))
            if values == tuple(np.ravel(value)) and np.shape(value) == np.shape(getattr(FullConfig, key, 0)):
                settings[_NAMES.get(key, key)] = values if np.ndim(value) else values[0]
                continue
        raise UserError(f"{path} cannot have {value} as {key}: docs/pretrained.md has an example")
    return settings


def _read(path: Path) -> dict[str, Any]:
    try:
        facts = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}): mend it, or export the weights again") from None
    return facts if isinstance(facts, dict) else {}


def read_description(weights: Path) -> dict[str, Any] | None:
    """What `describe` wrote, with its settings under "config". None if there is no such file of ours."""
    if "format_version" not in (facts := _read(path := description_path(weights))):
        return None
    settings: dict[str, Any] = {"method": "cpc" if "sample_rate" in facts else "simclr", "data": ""}
    settings["recipe"] = "adapt" if facts.get("pretrained") else "quick"
    for name in "arch", "patch_size", *_OF_OTHER_TOOLS, *_AUDIO_SETTINGS, *_IMAGE_SETTINGS:
        if (key := _KEYS.get(name, name)) in facts:
            settings[name] = tuple(facts[key]) if isinstance(facts[key], list) else facts[key]
    if "arch_config" in facts:
        settings["arch_config"] = json.dumps(facts["arch_config"], sort_keys=True)
    description = upgrade(facts | {"config": settings}, path)
    needed = _AUDIO_SETTINGS if "sample_rate" in facts else _IMAGE_SETTINGS
    if not {"arch", *needed} <= set(description["config"]):
        raise UserError(f"{path} is damaged: export the weights again")
    layers = facts.get("head", "fc")  # format 2 wrote two such layers as one, under both names
    return description | {"head": [layers] if isinstance(layers, str) else [*layers, str(tuple(layers))]}
