"""From a `Checkpoint` to a network that has its weights."""

from typing import Any

import torch
from torch import nn

import networks
from models import Method, method_around
from networks import Encoder
from twoview import adapt, console
from twoview.console import flag
from twoview.flags import is_hub_name
from twoview.full_config import FullConfig
from twoview.weights import foreign, hubs
from twoview.weights.checkpoint import Checkpoint, download
from twoview.weights.custom_backbone import CustomBackbone, is_custom, unwrapped
from twoview.weights.description import description_path
from twoview.weights.tensors import load_weights, misfits
from utils import UserError


def build_backbone(c: FullConfig) -> Any:
    """Untrained: one of ours, or of a hub."""
    if c.heads and networks.VITS.get(c.arch, {}).get("width", 1) % c.heads:
        raise UserError(f"{c.arch} cannot have {c.heads} heads: they are for our ViTs, and must divide the width")
    if c.stem_padding is not None and c.arch not in networks.RESNETS:
        raise UserError(f"stem_padding is for our ResNets, and not for {c.arch}: leave it out")
    if is_hub_name(c.arch):
        return hubs.build(c.arch, c.arch_config, c.eval_size)
    backbone = networks.build_backbone(c.arch, c.small_stem, c.zero_init_residual, c.patch_size)
    for block in backbone.blocks if c.heads else []:
        block.heads = c.heads
    if c.stem_padding is not None:
        backbone.conv1.padding = c.stem_padding, c.stem_padding
    return backbone


def build_method(c: FullConfig, backbone: Any = None) -> Method:
    """`models.build_method` around any backbone, of which the settings may freeze a part."""
    torch.default_generator.manual_seed(c.seed)
    backbone = build_backbone(c) if backbone is None else backbone
    if c.trained_blocks:
        adapt.train_only_last_blocks(backbone, c.trained_blocks)
    if c.freeze_statistics:
        adapt.freeze_statistics(backbone)
    return method_around(backbone, c)


def load_backbone(checkpoint: Checkpoint, random_init: bool = False) -> Any:
    c = checkpoint.config
    torch.default_generator.manual_seed(c.seed)  # as in `models.build_method`, so a random init is the run's own
    backbone = _custom_backbone(checkpoint) if is_custom(c.arch) else build_backbone(c)
    if not random_init:
        _load_into([backbone], checkpoint, c)
    return backbone


def load_encoder(run: Checkpoint, random_init: bool = False) -> Any:
    """The evaluated backbone, followed by its projection head."""
    c = run.config
    model = build_method(c, _custom_backbone(run) if is_custom(c.arch) else None)
    if not random_init:
        load_weights(model, run.model, run.path)
    encoder: Any = model.get_submodule(model.evaluated_backbone.rpartition(".")[0])
    if not (head := getattr(encoder, "head", None) or getattr(encoder, "summary_head", None)):
        raise UserError(f"{c.method} has no projection head on its evaluated backbone: leave --features out")
    encoder = Encoder(model.get_submodule(model.evaluated_backbone), head)
    encoder.width = head.eval()(torch.zeros(1, encoder.backbone.width)).shape[1]
    return encoder


def load_head(checkpoint: Checkpoint, width: int) -> nn.Linear | None:
    """The linear layer of a classifier, or of the weights that were exported from one."""
    if not checkpoint.classes:
        return None
    head = nn.Linear(width, len(checkpoint.classes)).requires_grad_(False)
    load_weights(head, checkpoint.head or {}, checkpoint.path)
    return head


def load_initial_weights(model: Method, init: Checkpoint, config: FullConfig) -> None:
    """A run of the same method and heads gives the whole model. Any other checkpoint gives the backbone."""
    if init.kind == "run":
        if init.config.method == config.method and not misfits(init.model, model):
            return load_weights(model, init.model, init.path)
        console.note(f"{init.path} has another method or other heads, so only its backbone is used")
    is_as_downloaded = init.kind == "hub" and not init.backbone
    if is_as_downloaded and init.config.arch == config.arch and init.config.arch_config != config.arch_config:
        init = download(config)  # it is built for one image size, and its library adapts the weights to that
    names = {model.evaluated_backbone, *(name for name, _ in model.named_modules() if name.endswith(".backbone"))}
    _load_into(list(map(model.get_submodule, sorted(names))), init, config)  # a momentum encoder starts as a copy


def _custom_backbone(checkpoint: Checkpoint) -> Any:
    """A copy of the module that the user gave for these weights."""
    path, module = checkpoint.path, checkpoint.module
    if module is None or not checkpoint.width:
        fix = "open it in Python, and give twoview.load or twoview.evaluate that module as backbone="
        raise UserError(f"{path} is of your own network, {checkpoint.config.arch}: {fix}")
    if differences := misfits(checkpoint.tensors, module):
        raise UserError(f"{path} does not fit this backbone: {differences[0]}. Give the module that it trained")
    return CustomBackbone(module, checkpoint.width)


def _load_into(backbones: list[Any], checkpoint: Checkpoint, config: FullConfig) -> None:
    """Give the weights to each of these copies of the network that `config` describes."""
    weights = checkpoint.tensors
    were_renamed = is_hub_name(checkpoint.config.arch) and misfits(weights, unwrapped(backbones[0]))  # by the library
    if checkpoint.kind in ("export", "foreign") or were_renamed:
        weights = foreign.weights_for(backbones[0], weights, checkpoint.path, config.arch, config.arch_config)
    if checkpoint.kind == "foreign":
        c, first, beside = config, backbones[0], description_path(checkpoint.path).name
        used = f"{c.eval_size} px, {flag('mean', c.mean)}, {flag('std', c.std)}"
        used += f", {first.blocks[0].heads} heads" if c.arch in networks.VITS else ""
        used += f", a stem that pads by {first.conv1.padding[0]}" if c.arch in networks.RESNETS else ""
        console.note(f"{checkpoint.path} is assumed to take {used}: {beside} beside it can set these", once=used)
    for backbone in backbones:
        load_weights(unwrapped(backbone), weights, checkpoint.path)
