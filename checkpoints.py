"""What is in a saved file: a run's checkpoint, a classifier, or exported weights with their description."""

import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

import cli
import layouts
import sources
import splits
import utils
from augment import MEAN, STD
from cli import UserError
from config import Config
from networks import build_backbone
from splits import Seen

_BACKBONE = "encoder.backbone"  # where a file's model has it, unless the file names another place


def saved_config(saved: dict[str, Any], path: Path) -> Config:
    """The settings in a checkpoint or a classifier. One that the file lacks has its default."""
    settings = saved.get("config")
    if not isinstance(settings, dict) or not settings or not isinstance(saved.get("model"), dict):
        raise UserError(f"{path} lacks its settings or its weights: use a checkpoint that train.py wrote")
    if unknown := foreign_settings(saved):
        cli.warn(f"{path} has settings that this code lacks, and so ignores: {', '.join(sorted(unknown))}")
    return Config(**{name: value for name, value in settings.items() if name not in unknown})


def foreign_settings(saved: dict[str, Any]) -> dict[str, Any]:
    """The settings in a file that a fork of this code has added."""
    known = {field.name for field in fields(Config)}
    return {name: value for name, value in saved["config"].items() if name not in known}


def backbone_weights(saved: dict[str, Any]) -> dict[str, Tensor]:
    """The backbone's part of a checkpoint, of a classifier or of a torchvision state dict."""
    if "format_version" not in saved:
        return {name: tensor for name, tensor in saved.items() if name not in ("fc.weight", "fc.bias")}
    model, prefix = saved.get("model", {}), saved.get("backbone", _BACKBONE) + "."
    return {name.removeprefix(prefix): tensor for name, tensor in model.items() if name.startswith(prefix)}


def description_path(weights: Path) -> Path:
    return weights.parent / f"{weights.stem}.json"


def describe(c: Config, width: int) -> dict[str, Any]:
    """How to feed exported weights: what goes into the JSON file beside them."""
    facts = {"format_version": utils.FORMAT_VERSION, "arch": c.arch, "features": width}
    if c.audio:
        return facts | {"sample_rate": c.sample_rate, "window": c.window}
    facts |= {"small_stem": c.small_stem, "resize": c.eval_resize, "crop": c.eval_size}
    facts |= {"whole": c.eval_whole, "interpolation": c.interpolation, "mean": MEAN, "std": STD}
    return facts | {"pixel_range": c.pixel_range, "ignore_alpha": c.ignore_alpha, "data_rules": c.data_rules}


def _description(weights: Path) -> dict[str, Any]:
    """What `describe` wrote beside the weights. Empty if there is no such file, or if it is another program's."""
    if not (path := description_path(weights)).is_file():
        return {}
    try:
        facts = json.loads(path.read_bytes())
    except ValueError:
        raise UserError(f"{path} is damaged: export the weights again") from None
    if not isinstance(facts, dict) or "format_version" not in facts:
        return {}
    if facts["format_version"] > utils.FORMAT_VERSION:
        raise UserError(f"{path} has format version {facts['format_version']}: update twoview to open it")
    return facts


def _described_config(weights: Path) -> Config | None:
    """The reverse of `describe`, or None if the weights have no description."""
    if not (facts := _description(weights)):
        return None
    try:
        if "sample_rate" in facts:
            return Config("cpc", "", arch=facts["arch"], sample_rate=facts["sample_rate"], window=facts["window"])
        return Config(
            data="",
            arch=facts["arch"],
            small_stem=facts["small_stem"],
            eval_resize=facts["resize"],
            eval_size=facts["crop"],
            interpolation=facts.get("interpolation", Config.interpolation),
            eval_whole=facts.get("whole", False),
            pixel_range=tuple(facts.get("pixel_range") or ()) or None,
            ignore_alpha=facts.get("ignore_alpha", False),
            data_rules=facts.get("data_rules", 1),
        )
    except KeyError:
        raise UserError(f"{description_path(weights)} is damaged: export the weights again") from None


def load_backbone(saved: dict[str, Any], path: Path, arch: str | None, random_init: bool = False) -> tuple[Any, Config]:
    """The backbone in an opened file, and the settings that say how to feed it."""
    if "format_version" in saved:
        config = saved_config(saved, path)
    elif exported := _described_config(path):
        config = exported
    elif arch is None:
        raise UserError(f"{path} is no twoview checkpoint: if it is a torchvision state dict, name its --arch")
    else:
        small_stem = getattr(saved.get("conv1.weight"), "shape", ())[2:] == (3, 3)
        resize, size = (32, 32) if small_stem else (256, 224)
        config = Config(
            data="", arch=arch, small_stem=small_stem, image_size=size, eval_resize=resize, eval_size=size, data_rules=2
        )
        cli.note(f"{path} does not say what size of image it takes: using {config.eval_size} px")
    if arch not in (None, config.arch):
        raise UserError(f"{path} holds {config.arch}, not {arch}: leave --arch out")
    torch.manual_seed(config.seed)  # as in `models.build_method`: a random init is the one that the run began with
    backbone = build_backbone(config.arch, config.small_stem, config.zero_init_residual)
    if not random_init:
        utils.load_weights(backbone, backbone_weights(saved), path)
    return backbone, config


def save_classifier(
    path: Path, backbone: nn.Module, head: nn.Linear, classes: list[str], config: Config, seen: Seen | None = None
) -> None:
    model = backbone.state_dict(prefix=_BACKBONE + ".")
    content = {"config": asdict(config), "model": model, "head": head.state_dict(), "classes": classes}
    if seen:
        content["seen"] = seen.to_saved()
    utils.save(path, {"format_version": utils.FORMAT_VERSION, **content})


def load_head(saved: dict[str, Any], path: Path, width: int) -> nn.Linear | None:
    """The linear layer in an opened file, if that file is a classifier."""
    if "classes" not in saved:
        return None
    head = nn.Linear(width, len(saved["classes"])).requires_grad_(False)
    utils.load_weights(head, saved.get("head", {}), path)
    return head


def load_classifier(saved: dict[str, Any], path: Path, width: int) -> tuple[nn.Linear | None, list[str] | None]:
    """The linear layer and the class names of a classifier, or of the weights that were exported from one."""
    if "format_version" not in saved and "classes" in (facts := _description(path)):
        head = {name.removeprefix("fc."): tensor for name, tensor in saved.items() if name.startswith("fc.")}
        saved = {"classes": facts["classes"], "head": head}
    return load_head(saved, path, width), saved.get("classes")


def seen_by(saved: dict[str, Any], path: Path, data: str) -> Seen:
    """The files that a saved model has trained on and held out, as far as they matter for a test on `data`."""
    if "seen" in saved:
        return Seen.from_saved(saved["seen"])
    if "format_version" not in saved:
        return Seen(incomplete=bool(_description(path)))  # exported weights carry no history
    if data in sources.NAMED or layouts.is_table(data):
        return Seen(incomplete=saved["config"]["data"] not in sources.NAMED or "step" not in saved)
    return _seen_in_format_1(saved, path, data)


def _seen_in_format_1(saved: dict[str, Any], path: Path, folder: str) -> Seen:
    """Format 1 has no record, so deal the files as it did. A run's fingerprint tells whether that is its split."""
    with cli.quiet():
        config, is_run = saved_config(saved, path), "step" in saved
    if is_run and config.data in sources.NAMED:
        return Seen()
    dataset = sources.list_as_format_1(folder, config.audio, config.holdout if is_run else config.holdout or 0.2)
    unchanged = False
    if is_run:
        train = dataset.train if config.audio else sources.hold_if_small(dataset.train)
        unchanged = train.fingerprint() == saved.get("data_fingerprint")
        if not unchanged and folder != config.data:
            return Seen(incomplete=True)
        if not unchanged:
            cli.warn(f"{folder} has changed since {path} was trained, so it may have trained on some test files")
    train_keys, test_keys = (
        splits.identify(layouts.Layout(folder, dict.fromkeys(map(os.fsdecode, cast(Any, split.files))))).values()
        for split in (dataset.train, dataset.test)
    )
    return Seen(incomplete=not unchanged).after(Seen.of(train_keys, test_keys))
