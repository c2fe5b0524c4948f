"""What is in a saved file: a run's checkpoint, a classifier, or exported weights with their description."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

import cli
import foreign
import layouts
import pretrained
import sources
import splits
import utils
from cli import UserError
from config import Config, at_size
from networks import build_backbone, unwrapped
from splits import Seen

INITIAL = "initial.pt"  # in a run's folder: the backbone that --init gave it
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
    facts |= {"whole": c.eval_whole, "interpolation": c.interpolation, "mean": c.mean, "std": c.std}
    if c.arch_config:
        facts["arch_config"] = json.loads(c.arch_config)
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
            arch_config=json.dumps(facts["arch_config"], sort_keys=True) if "arch_config" in facts else None,
            mean=tuple(facts.get("mean", Config.mean)),
            std=tuple(facts.get("std", Config.std)),
        )
    except KeyError:
        raise UserError(f"{description_path(weights)} is damaged: export the weights again") from None


def open_source(source: Path, image_size: int | None = None) -> dict[str, Any]:
    """A file's content. `timm:NAME` and `hf:NAME` open as if they were a saved backbone, with their preprocessing."""
    if not pretrained.is_named(source):
        return utils.load(source)
    settings = pretrained.describe(name := pretrained.tidy(str(source)), image_size)
    weights = download(name, settings["arch_config"])
    config = Config(data="", image_size=settings["eval_size"], data_rules=2, **settings)
    return _saved_backbone({f"model.{key}": tensor for key, tensor in weights.items()}, config, Seen())


def warn_if_worse(source: Path) -> None:
    """Before a run's weights are used, recall a verdict against them."""
    with suppress(OSError, ValueError):
        is_run = source.name.startswith("checkpoint")
        if is_run and json.loads(source.with_name("verdict.json").read_bytes()).get("verdict") == "worse":
            cli.warn(f"this run ended worse than it began: use its starting weights, {source.with_name(INITIAL)}")


def download(name: str, arch_config: str) -> dict[str, Tensor]:
    weights = utils.in_turns(lambda: pretrained.download(name, arch_config))
    cli.note(f"{name}: took its {len(weights)} pretrained tensors, without any classifier")
    return weights


def network_of(saved: dict[str, Any], path: Path, arch: str | None) -> Config:
    """The settings that say which network an opened file holds, and how to feed it."""
    if "format_version" in saved:
        config = saved_config(saved, path)
    elif exported := _described_config(path):
        config = exported
    elif pretrained.is_named(arch):
        return Config(data="", data_rules=2, **pretrained.describe(str(arch)))
    else:
        if not (network := foreign.network_of(saved, arch) or (arch and {"arch": arch, "small_stem": False})):
            raise foreign.unknown_network(saved, path)
        resize, size = (32, 32) if network["small_stem"] else (256, 224)
        return Config(data="", image_size=size, eval_resize=resize, eval_size=size, data_rules=2, **network)
    if arch not in (None, config.arch):
        raise UserError(f"{path} holds {config.arch}, not {arch}: leave --arch out")
    return config


def is_ours(saved: dict[str, Any], path: Path) -> bool:
    return "format_version" in saved or bool(_description(path))


def weights_for(backbone: nn.Module, saved: dict[str, Any], path: Path, config: Config) -> dict[str, Tensor]:
    """The state dict for `networks.unwrapped(backbone)`, from any opened file."""
    if "format_version" in saved:
        saved = backbone_weights(saved)
        if not pretrained.is_named(config.arch):
            return saved
        saved = {name.removeprefix("model."): tensor for name, tensor in saved.items()}
        if saved.keys() == unwrapped(backbone).state_dict().keys():  # unless its library has renamed them since
            return saved
    return foreign.weights_for(backbone, saved, path, config.arch, config.arch_config)


def load_backbone(
    saved: dict[str, Any], path: Path, arch: str | None, random_init: bool = False, image_size: int | None = None
) -> tuple[Any, Config]:
    """The backbone in an opened file, and the settings that say how to feed it, at `image_size` if that is given."""
    config = at_size(network_of(saved, path, arch), image_size)
    if not (is_ours(saved, path) or image_size):
        cli.note(f"{path} does not say what size of image it takes: using {config.eval_size} px; --image-size sets it")
    torch.manual_seed(config.seed)  # as in `models.build_method`: a random init is the one that the run began with
    c = config
    backbone = build_backbone(c.arch, c.small_stem, c.zero_init_residual, c.arch_config, c.eval_size)
    if not random_init:
        utils.load_weights(unwrapped(backbone), weights_for(backbone, saved, path, config), path)
    return backbone, config


def _saved_backbone(weights: dict[str, Tensor], config: Config, seen: Seen | None) -> dict[str, Any]:
    model = {f"{_BACKBONE}.{name}": tensor for name, tensor in weights.items()}
    content = {"format_version": utils.FORMAT_VERSION, "config": asdict(config), "model": model}
    return content | ({"seen": seen.to_saved()} if seen else {})


def save_backbone(path: Path, backbone: nn.Module, config: Config, seen: Seen | None) -> None:
    utils.save(path, _saved_backbone(backbone.state_dict(), config, seen))


def with_initial_weights(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    """A run's checkpoint, with the backbone that `--init` gave it in place of the trained one."""
    if not (initial := path.with_name(INITIAL)).is_file():
        raise UserError(f"there is no {initial}: judge the run's --init itself, which was {saved['config']['init']}")
    return saved | {"model": utils.load(initial)["model"], "backbone": _BACKBONE}


def save_classifier(
    path: Path, backbone: nn.Module, head: nn.Linear, classes: list[str], config: Config, seen: Seen | None = None
) -> None:
    content = _saved_backbone(backbone.state_dict(), config, seen)
    utils.save(path, content | {"head": head.state_dict(), "classes": classes})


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
        prefix = facts.get("head", "fc") + "."
        head = {name.removeprefix(prefix): tensor for name, tensor in saved.items() if name.startswith(prefix)}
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
