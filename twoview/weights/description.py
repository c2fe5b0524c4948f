"""The JSON file beside exported weights, which says how to feed them."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np

from networks import VITS
from twoview.data.history import TODAYS_FORMAT, History
from twoview.full_config import FullConfig
from twoview.weights.upgrade import upgrade
from utils import FORMAT_VERSION, UserError

# The settings that have another name in the file.
_KEYS = {"eval_resize": "resize", "eval_size": "crop", "eval_whole": "whole", "eval_squash": "squash"}
_AUDIO_SETTINGS = ("sample_rate", "window")
_IMAGE_SETTINGS = (
    *("small_stem", "eval_resize", "eval_size", "eval_whole", "eval_squash", "interpolation", "mean", "std"),
    *("pixel_range", "found_pixel_range", "ignore_alpha", "data_rules"),
)


def description_path(weights: Path) -> Path:
    return weights.parent / f"{weights.stem}.json"


def describe(config: FullConfig, width: int, seen: History) -> dict[str, Any]:
    facts = {"format_version": FORMAT_VERSION, "arch": config.arch, "features": width}
    for name in _AUDIO_SETTINGS if config.audio else _IMAGE_SETTINGS:
        facts[_KEYS.get(name, name)] = getattr(config, name)
    if config.arch in VITS:
        facts["patch_size"] = config.patch
    if config.arch_config:
        facts["arch_config"] = json.loads(config.arch_config)
    if len(seen.labelled):
        keys = base64.b64encode(seen.labelled.astype("<i8").tobytes()).decode()
        facts["labelled"] = {"format": seen.oldest_format, "keys": keys}
    return facts


def history_in(description: dict[str, Any]) -> History:
    """Exported weights remember only the items whose labels the backbone has learnt."""
    labelled = description.get("labelled", {"format": TODAYS_FORMAT, "keys": ""})
    keys = np.frombuffer(base64.b64decode(labelled["keys"]), "<i8").astype(np.int64)
    return History(trained=keys, labelled=keys, incomplete=True, oldest_format=labelled["format"])


def read_description(weights: Path) -> dict[str, Any] | None:
    """What `describe` wrote, with its settings under "config". None if there is no such file of ours."""
    if not (path := description_path(weights)).is_file():
        return None
    try:
        facts = json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged: export the weights again") from None
    if not isinstance(facts, dict) or "format_version" not in facts:
        return None

    settings: dict[str, Any] = {"method": "cpc" if "sample_rate" in facts else "simclr", "data": ""}
    for name in "arch", "patch_size", *_AUDIO_SETTINGS, *_IMAGE_SETTINGS:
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
