"""Saved networks: whatever a command is given is opened here, once, as a `Saved`."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from config import Config, Schedule, at_eval_size
from models import build_method
from networks import Encoder, build_backbone, is_hub_name
from twoview import console, distributed, flags
from twoview.data import format1
from twoview.data.holdout import SeenFiles
from twoview.weights import foreign, hubs
from twoview.weights.description import read_description
from twoview.weights.hubs import unwrapped
from twoview.weights.own_backbone import OwnBackbone, is_own
from twoview.weights.tensors import Weights, load_tensors, load_weights, misfits, save_tensors
from twoview.weights.upgrade import FORMAT_VERSION, upgrade
from utils import UserError

INITIAL = "initial.pt"  # in a run's folder: the backbone that --init or the user's own module gave it
ORIGINAL = "original.pt"  # the same at its own size and with its own preprocessing, if those differ
TEACHER = "teacher.pt"  # and the backbone of --teacher
PREPROCESSING = ("eval_size", "eval_resize", "eval_whole", "eval_squash", "interpolation", "mean", "std")
_BACKBONE = "encoder.backbone"  # where a file's model has it, unless the file names another place


@dataclass(frozen=True, kw_only=True)
class Saved:
    """A backbone's weights, with what is known of them. A "backbone" is one of our files with nothing more."""

    kind: Literal["run", "classifier", "backbone", "export", "hub", "foreign"]
    path: Path
    config: Config  # which network it is, and how to feed it
    tensors: dict[str, Any]  # the backbone's; of an export or another tool's file, all that it holds
    head: Weights = field(default_factory=dict)  # a classifier's linear layer
    classes: list[str] | None = None
    seen: SeenFiles | None  # None if it was trained by the rules of format 1, which kept no record
    module: nn.Module | None = None  # the network's code, if it is the user's own: no file names code to import


@dataclass(frozen=True, kw_only=True)
class SavedRun(Saved):
    """A run's checkpoint."""

    step: int
    model: Weights
    optimizer: dict[str, Any] | None
    scaler: dict[str, Any] | None
    data_fingerprint: str
    eval_data: str | None
    probe: dict[str, Any] | None
    monitor: str | None
    keep_every: int | None
    guess: float | None  # the accuracy on the monitor's queries of always naming the largest class
    fork_settings: dict[str, Any]  # those that this code lacks

    @property
    def total_steps(self) -> int:
        return Schedule.of(self.config, int(self.data_fingerprint.split()[0])).total_steps


def open_source(source: Path, arch: str | None = None, image_size: int | None = None) -> Saved:
    """Any file of weights, `timm:NAME` or `hf:NAME`, to be fed at its own size or at `image_size`."""
    saved = (
        open_hub(hub_config(flags.hub_name(str(source)), image_size)) if is_hub_name(source) else _open(source, arch)
    )
    if arch not in (None, saved.config.arch):
        raise UserError(f"{source} holds {saved.config.arch}, not {arch}: leave --arch out")
    return replace(saved, config=at_eval_size(saved.config, image_size)) if image_size else saved


def open_ours(path: Path) -> Saved:
    """A checkpoint or a classifier."""
    return _parse_ours(load_tensors(path), path)


def hub_config(name: str, image_size: int | None = None) -> Config:
    settings = hubs.describe(name, image_size)
    return Config(data="", image_size=settings["eval_size"], **settings)


def open_hub(config: Config) -> Saved:
    """The pretrained weights of the hub's network that these settings describe."""
    weights = distributed.in_turns(lambda: hubs.download(config.arch, str(config.arch_config)))
    console.note(f"{config.arch}: took its {len(weights)} pretrained tensors, without any classifier")
    return Saved(kind="hub", path=Path(config.arch), config=config, tensors=weights, seen=SeenFiles())


def _open(path: Path, arch: str | None) -> Saved:
    content = load_tensors(path)
    if "format_version" in content:
        return _parse_ours(content, path)
    content = foreign.flatten(content)
    if description := read_description(path):
        return _parse_export(content, description, path)
    return Saved(
        kind="foreign", path=path, config=_foreign_config(content, path, arch), tensors=content, seen=SeenFiles()
    )


def _parse_ours(content: dict[str, Any], path: Path) -> Saved:
    has_parts = all(isinstance(content.get(part), dict) and content[part] for part in ("config", "model"))
    if "format_version" not in content or not has_parts:
        raise UserError(f"{path} lacks its settings or its weights: use a checkpoint that train.py wrote")
    content = upgrade(content, path)
    known = {setting.name for setting in fields(Config)}
    fork_settings = {name: value for name, value in content["config"].items() if name not in known}
    if fork_settings:
        console.warn(f"{path} has settings that this code lacks, and so ignores: {', '.join(sorted(fork_settings))}")
    config = Config(**{name: value for name, value in content["config"].items() if name in known})

    tensors = _under(content.get("backbone", _BACKBONE), content["model"])
    common: dict[str, Any] = {
        "path": path,
        "config": config,
        "tensors": _under("model", tensors) if is_hub_name(config.arch) or is_own(config.arch) else tensors,
        "seen": SeenFiles.from_saved(content["seen"]) if "seen" in content else None,
    }
    if "classes" in content:
        return Saved(kind="classifier", head=content.get("head", {}), classes=content["classes"], **common)
    if "step" not in content or "data_fingerprint" not in content:
        return Saved(kind="backbone", **common)
    names = "step", "model", "optimizer", "scaler", "data_fingerprint", "eval_data", "probe", "monitor"
    state: dict[str, Any] = {name: content.get(name) for name in (*names, "keep_every", "guess")}
    return SavedRun(kind="run", fork_settings=fork_settings, **state, **common)


def _parse_export(content: dict[str, Any], description: dict[str, Any], path: Path) -> Saved:
    layers = description.get(
        "head", "fc"
    )  # of the classifier. Format 2 wrote two such layers as one, under both names.
    layers = [layers] if isinstance(layers, str) else [*layers, str(tuple(layers))]
    head = next(filter(None, (_under(layer, content) for layer in layers)), {})
    return Saved(
        kind="export",
        path=path,
        config=Config(**description["config"]),
        tensors={name: x for name, x in content.items() if name.rpartition(".")[0] not in layers},
        head={name: x.flatten(1) if name == "weight" else x for name, x in head.items()},
        classes=description.get("classes"),
        seen=SeenFiles(incomplete=True),  # exported weights carry no history
    )


def _under(module: str, weights: Weights) -> Weights:
    return {name.removeprefix(f"{module}."): x for name, x in weights.items() if name.startswith(f"{module}.")}


def _foreign_config(content: dict[str, Any], path: Path, arch: str | None) -> Config:
    if arch and is_hub_name(arch):
        return hub_config(arch)
    network = foreign.network_of(content, arch)
    if not network and not arch:
        raise foreign.unknown_network(content, path)
    network = network or {"arch": arch, "small_stem": False}  # loading it will say what does not fit
    resize, size = (32, 32) if network["small_stem"] else (256, 224)
    return Config(data="", image_size=size, eval_resize=resize, eval_size=size, **network)


def with_initial_weights(run: SavedRun) -> SavedRun:
    """The run, with the backbone that `--init` gave it in place of the trained one."""
    if not (initial := run.path.with_name(INITIAL)).is_file():
        raise UserError(
            f"there is no {initial}: evaluate the run's --init itself, which was {run.config.init or 'your module'}"
        )
    with console.quiet():
        return replace(run, tensors=open_ours(initial).tensors)


def load_backbone(saved: Saved, random_init: bool = False) -> Any:
    c = saved.config
    torch.default_generator.manual_seed(c.seed)  # as in `models.build_method`, so a random init is the run's own
    if is_own(c.arch):
        backbone = own_backbone(saved)
    else:
        backbone = build_backbone(c.arch, c.small_stem, c.zero_init_residual, c.arch_config, c.eval_size)
    if not random_init:
        load_into([backbone], saved, c)
    return backbone


def own_backbone(saved: Saved) -> Any:
    """A copy of the module that the user gave for these weights."""
    if saved.module is None or not saved.config.own_width:
        raise UserError(
            f"{saved.path} is of your own network, {saved.config.arch}: open it in Python, and give twoview.load or "
            "twoview.evaluate that module as backbone="
        )
    if differences := misfits(saved.tensors, saved.module):
        raise UserError(f"{saved.path} does not fit this backbone: {differences[0]}. Give the module that it trained")
    return OwnBackbone(saved.module, saved.config.own_width)


def load_encoder(run: SavedRun, random_init: bool = False) -> Any:
    """The evaluated backbone, followed by its projection head."""
    c = run.config
    model = build_method(c, own_backbone(run) if is_own(c.arch) else None)
    if not random_init:
        load_weights(model, run.model, run.path)
    encoder: Any = model.get_submodule(model.evaluated_backbone.rpartition(".")[0])
    if not (head := getattr(encoder, "head", None) or getattr(encoder, "summary_head", None)):
        raise UserError(f"{c.method} has no projection head on its evaluated backbone: leave --features out")
    encoder = Encoder(model.get_submodule(model.evaluated_backbone), head)  # type: ignore[arg-type]
    encoder.width = c.embedding_dim
    return encoder


def load_into(backbones: list[nn.Module], saved: Saved, config: Config) -> None:
    """Give the weights to each of these copies of the network that `config` describes."""
    weights = saved.tensors
    has_other_names = is_hub_name(saved.config.arch) and misfits(
        weights, unwrapped(backbones[0])
    )  # as libraries change
    if saved.kind in ("export", "foreign") or has_other_names:
        weights = foreign.weights_for(backbones[0], weights, saved.path, config.arch, config.arch_config)
    for backbone in backbones:
        load_weights(unwrapped(backbone), weights, saved.path)


def load_head(saved: Saved, width: int) -> nn.Linear | None:
    """The linear layer of a classifier, or of the weights that were exported from one."""
    if not saved.classes:
        return None
    head = nn.Linear(width, len(saved.classes)).requires_grad_(False)
    load_weights(head, saved.head, saved.path)
    return head


def seen_by(saved: Saved, data: str) -> SeenFiles:
    """The files that a model has trained on and held out, as far as they matter for a test on `data`."""
    fingerprint = saved.data_fingerprint if isinstance(saved, SavedRun) else None
    return saved.seen or format1.seen_files(saved.path, saved.config, fingerprint, data)


def save_backbone(path: Path, backbone: nn.Module, config: Config, seen: SeenFiles | None, **more: Any) -> None:
    model = backbone.state_dict(prefix=f"{_BACKBONE}.")
    history = {"seen": seen.to_saved()} if seen else {}
    save_tensors(path, {"format_version": FORMAT_VERSION, "config": asdict(config), "model": model} | history | more)


def save_classifier(
    path: Path, backbone: nn.Module, head: nn.Linear, classes: list[str], config: Config, seen: SeenFiles
) -> None:
    save_backbone(path, backbone, config, seen, head=head.state_dict(), classes=classes)
