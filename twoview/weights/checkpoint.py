"""Saved networks. Whatever a command is given, `open_checkpoint` opens it as a `Checkpoint`."""

from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

import utils
from config import Schedule
from twoview import console, flags
from twoview.data import legacy
from twoview.data.history import History
from twoview.data.items import Items
from twoview.data.named import history_of_a_flat_run
from twoview.flags import is_hub_name
from twoview.full_config import FullConfig, at_eval_size, class_for, every_setting, new_config
from twoview.weights import foreign, hubs
from twoview.weights.custom_backbone import is_custom
from twoview.weights.description import history_in, read_description, settings_beside
from twoview.weights.tensors import Weights, load_tensors
from twoview.weights.upgrade import upgrade
from utils import FORMAT_VERSION, UserError, save_tensors

INITIAL = "initial.pt"  # in a run's folder: the backbone that --init or the user's module gave it
ORIGINAL = "original.pt"  # the same at its native resolution and with its own preprocessing, if those differ
TEACHER = "teacher.pt"  # and the backbone of --teacher
BACKBONE = "encoder.backbone"  # where a file's model has it, unless the file names another place
_NOT_SAVED = ("kind", "path", "module", "fork_settings")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """Weights, with what is known of them. The fields are the keys of our files, which docs/files.md explains."""

    kind: Literal["run", "classifier", "backbone", "export", "hub", "foreign"]
    path: Path
    module: nn.Module | None = None  # the code of a custom backbone: no file names code to import
    fork_settings: dict[str, Any] = field(default_factory=dict)  # those that this code lacks

    config: FullConfig  # which network it is, and how to feed it
    model: Weights
    backbone: str = BACKBONE  # "" if `model` is as another tool or a library has it
    width: int | None = None  # the number of a custom backbone's features
    seen: History = field(default_factory=History)

    # A classifier's.
    head: Weights | None = None
    classes: list[str] | None = None

    # A run's.
    step: int | None = None
    schedule: Schedule | None = None
    optimizer: dict[str, Any] | None = None
    scaler: dict[str, Any] | None = None
    kept: dict[str, Any] | None = None
    has_read_labels: bool | None = None
    flags: dict[str, Any] | None = None
    code: str | None = None
    package_code: str | None = None
    data_fingerprint: str | None = None
    eval_data: str | None = None
    probe: dict[str, Any] | None = None
    monitor: str | None = None
    guess: float | None = None
    eval_every: int | None = None
    keep_every: int | None = None
    kept_epoch_steps: float | None = None  # the epoch that `keep_every` counts, if it is not the schedule's

    @property
    def tensors(self) -> Weights:
        """The backbone's, under its library's names; or of an export or another tool's file, all that it holds."""
        is_wrapped = is_hub_name(self.config.arch) or is_custom(self.config.arch)
        return under(self.backbone + ".model" * is_wrapped, self.model) if self.backbone else self.model

    @property
    def is_finished(self) -> bool:
        return self.schedule is None or self.step == self.schedule.total_steps

    @property
    def is_pretrained(self) -> bool:
        """Whether others pretrained these weights, even if they have passed through our files since."""
        return self.config.recipe == "adapt" or (self.kind != "run" and is_hub_name(self.config.arch))

    def history_on(self, items: Items, data: str) -> History:
        """What the model has seen, in keys by which these items of `data` are recognised."""
        if self.seen.oldest_format == 1:
            return legacy.history_of_format_1(self.path, self.config, self.data_fingerprint, data, items)
        return legacy.recognising(self.seen, items)

    def content(self) -> dict[str, Any]:
        """As its file has it."""
        content = {name: value for name, value in vars(self).items() if value is not None and name not in _NOT_SAVED}
        content |= {"config": asdict(self.config) | self.fork_settings, "seen": self.seen.to_saved()}
        if self.schedule:
            content |= {"schedule": asdict(self.schedule), "eval_data": self.eval_data}
        return {"format_version": FORMAT_VERSION} | content


def save_backbone(path: Path, backbone: Any, config: FullConfig, seen: History, **classifier: Any) -> None:
    """With a `head` and its `classes`, it is a classifier."""
    model, width = backbone.state_dict(prefix=f"{BACKBONE}."), backbone.width
    saved = Checkpoint(kind="backbone", path=path, config=config, model=model, width=width, seen=seen, **classifier)
    save_tensors(path, saved.content())


def open_checkpoint(source: Path | str, arch: str | None = None, image_size: int | None = None) -> Checkpoint:
    """Any file of weights, `timm:NAME` or `hf:NAME`, to be fed at its own size or at `image_size`."""
    if is_hub_name(source):
        checkpoint = download(_hub_config(flags.hub_name(str(source)), image_size))
    elif "format_version" in (content := load_tensors(path := Path(source))):
        checkpoint = _ours(content, path)
    elif description := read_description(path):
        checkpoint = _exported(foreign.flatten(content), description, path)
    else:
        checkpoint = _foreign(foreign.flatten(content), path, arch)
    if arch not in (None, checkpoint.config.arch):
        raise UserError(f"{source} holds {checkpoint.config.arch}, not {arch}: leave --arch out")
    return replace(checkpoint, config=at_eval_size(checkpoint.config, image_size)) if image_size else checkpoint


def open_for_all(source: Path | str, arch: str | None = None, image_size: int | None = None) -> Checkpoint:
    """`open_checkpoint` in every process of a run. A file need only be on the first node."""
    if is_hub_name(source):
        return open_checkpoint(source, arch, image_size)
    return utils.on_rank_zero(lambda: open_checkpoint(source, arch, image_size))


def _hub_config(name: str, image_size: int | None = None) -> FullConfig:
    settings = hubs.describe(name, image_size)
    return FullConfig(data="", recipe="adapt", image_size=settings["eval_size"], **settings)


def download(config: FullConfig) -> Checkpoint:
    """The pretrained weights of the hub's network that these settings describe."""
    weights = utils.in_turns(lambda: hubs.download(config.arch, str(config.arch_config)))
    console.note(f"{config.arch}: took its {len(weights)} pretrained tensors, without any classifier", once=config.arch)
    return Checkpoint(kind="hub", path=Path(config.arch), config=config, model=weights, backbone="")


def _ours(content: dict[str, Any], path: Path) -> Checkpoint:
    if not all(isinstance(content.get(part), dict) and content[part] for part in ("config", "model")):
        raise UserError(f"{path} lacks its settings or its weights: use a checkpoint that train.py wrote")
    content = upgrade(content, path)
    kind_of_config = class_for(method := content["config"].get("method", "simclr"))
    known = {setting.name for setting in fields(kind_of_config)}
    if unknown := content["config"].keys() - known:
        unknown -= every_setting(method).keys()  # up to format 4, a run saved every relative's settings too
    fork_settings = {name: content["config"][name] for name in sorted(unknown)}
    if fork_settings:
        names = ", ".join(sorted(fork_settings))
        console.warn(f"{path} has settings that this code lacks, and so ignores: {names}", once=names)

    parts = {f.name: content[f.name] for f in fields(Checkpoint) if f.name in content and f.name not in _NOT_SAVED}
    parts["config"] = kind_of_config(**{name: value for name, value in content["config"].items() if name in known})
    if "seen" in content:
        parts["seen"] = History.from_saved(content["seen"])
    else:
        parts["seen"] = history_of_a_flat_run(content["config"]["data"], content.get("has_read_labels", False))
    parts["schedule"] = Schedule(**content["schedule"]) if "schedule" in content else None
    kind: Any = "classifier" if "classes" in content else "run" if parts["schedule"] else "backbone"
    return Checkpoint(kind=kind, path=path, fork_settings=fork_settings, **parts)


def _exported(tensors: Weights, description: dict[str, Any], path: Path) -> Checkpoint:
    layers = description["head"]  # of a classifier
    tensors |= {"mask_token": torch.tensor(description["mask_token"])} if "mask_token" in description else {}
    head = next(filter(None, (under(layer, tensors) for layer in layers)), {})
    return Checkpoint(
        kind="export",
        path=path,
        config=new_config(**description["config"]),
        model={name: x for name, x in tensors.items() if name.rpartition(".")[0] not in layers},
        backbone="",
        head={name: x.flatten(1) if name == "weight" else x for name, x in head.items()},
        classes=description.get("classes"),
        seen=history_in(description),
    )


def _foreign(tensors: Weights, path: Path, arch: str | None) -> Checkpoint:
    told = settings_beside(path)
    if (arch := told.pop("arch", arch)) and is_hub_name(arch):
        config = _hub_config(arch)
    elif (network := foreign.network_of(tensors, arch)) or arch:
        network = network or {"arch": arch, "small_stem": False}  # loading it will say what does not fit
        resize, size = (32, 32) if network["small_stem"] or (network.get("patch_size") or 8) < 8 else (256, 224)
        config = FullConfig(data="", recipe="adapt", image_size=size, eval_resize=resize, eval_size=size, **network)
    else:
        raise foreign.unknown_network(tensors, path)
    config = replace(at_eval_size(config, told.get("eval_size", config.eval_size)), **told)
    if config.eval_resize < config.eval_size:
        raise UserError(f"the resize beside {path} is less than the crop of {config.eval_size}: raise it")
    return Checkpoint(kind="foreign", path=path, config=config, model=tensors, backbone="")


def under(module: str, weights: Weights) -> Weights:
    return {name.removeprefix(f"{module}."): x for name, x in weights.items() if name.startswith(f"{module}.")}
