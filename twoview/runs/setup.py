"""What a run needs before its first step: its settings, its data, and a model that suits the hardware."""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from config import Config
from models import Method
from networks import is_hub_name
from twoview import batching, compiling, console, distributed, hardware
from twoview.data import sources
from twoview.data.dataset import Dataset
from twoview.data.folders import listing_once
from twoview.data.holdout import SeenFiles
from twoview.data.loader import TrainingBatches
from twoview.data.plain import plain_batches
from twoview.data.splitting import Reserved
from twoview.data.survey import is_mostly_long, refuse_unclear_alpha, with_range_of
from twoview.own import Own
from twoview.runs import checks, folder, own_settings
from twoview.runs.settings import resolve_config
from twoview.runs.teacher import for_run, open_teacher
from twoview.weights import hubs
from twoview.weights.own_backbone import OwnBackbone, is_own, try_out
from twoview.weights.saved import (
    PREPROCESSING,
    Saved,
    SavedRun,
    hub_config,
    load_backbone,
    open_hub,
    open_source,
    seen_by,
)
from utils import UserError


@dataclass
class Experiment:
    config: Config
    dataset: Dataset  # to train on
    labelled: Dataset  # for the monitor
    eval_data: str | None  # the name of that, if it is other data
    seen: SeenFiles | None  # the model's history with this run in it; a format-1 run keeps none
    checkpoint: SavedRun | None  # to resume from
    init: Saved | None  # or else to take the first weights from
    folder_stamp: list[int]  # of --out, from before the checkpoint was read
    own_backbone: OwnBackbone | None
    teacher: Saved | None  # of a run that has yet to keep its copy


def prepare(args: argparse.Namespace) -> Experiment:
    """Writes nothing, so a mistake leaves no trace."""
    folder_stamp = distributed.on_rank_zero(lambda: folder.stamp(args.out))
    with listing_once():  # the default recipe and the splits both need the files
        config, eval_data, checkpoint = resolve_config(args)
        _check_given_again(config, own := args.own)
        for data in config.data, eval_data:
            distributed.on_rank_zero(partial(folder.check_apart, args.out, data))

        init = open_init(config) if config.init and not checkpoint else None
        seen = seen_by(init, config.data) if init else (checkpoint and checkpoint.seen) or SeenFiles()
        teacher = open_teacher(config) if config.teacher and not checkpoint else None
        if teacher:
            seen |= seen_by(teacher, config.data)
            config = _for_teacher(config, teacher)
        reserved = Reserved()
        if eval_data and not checkpoint:  # the monitor's test files may lie among the training data too
            reserved = sources.reserved_for(own.eval_data or eval_data, config, seen, args.cache_gb, args.workers)
            seen = replace(seen, held_out=seen.held_out | reserved.keys)
        reserved = replace(reserved, keys=seen.held_out)

        load = partial(sources.load, prefer_val=True, cache_gb=args.cache_gb, workers=args.workers)
        dataset = load(own.data or config.data, config, seen=seen, reserved=reserved, rules=config.data_rules)
        dataset = labelled = sources.with_transforms(dataset, own)
        config, seen = with_range_of(dataset, config), seen.after(dataset.files_used)
        if eval_data:
            rules = max(2, config.data_rules)
            labelled = load(own.eval_data or eval_data, config, holdout=Config.holdout, seen=seen, rules=rules)
            labelled = sources.with_transforms(labelled, own)
            if args.eval_data or not checkpoint:  # a stopped run goes on, even if its monitor cannot
                sources.check_labelled(labelled, f"--eval-data {eval_data}")

    if config.audio and config.data_rules > 2:
        dataset = replace(dataset, train=sources.in_windows(dataset.train, config))
    if not (config.audio or checkpoint or args.like or "eval_whole" in args) and is_mostly_long(labelled.train):
        console.note("  most of the images are long or tall, so evaluation sees them whole; --no-eval-whole crops them")
        config = replace(config, eval_whole=True)
    if not (config.audio or config.ignore_alpha or checkpoint or args.like or "ignore_alpha" in args):
        refuse_unclear_alpha(dataset.train)
    checks.check_data_size(config, len(dataset.train))
    if config.own_input == "eval_transform" and not own.eval_transform:  # nothing can be evaluated
        labelled = replace(labelled, test=labelled.test[:0])
    backbone = _try_own_inputs(config, own, dataset, labelled)
    config = replace(config, own_width=backbone.width if backbone else None)
    history = seen if config.data_rules > 1 else None
    return Experiment(
        config,
        dataset,
        labelled,
        eval_data,
        history,
        checkpoint,
        init,
        folder_stamp,
        backbone,
        teacher and for_run(teacher, config),
    )


def _for_teacher(config: Config, teacher: Saved) -> Config:
    """The head is as wide as the teacher's features. A teacher that has a pixel range brings it."""
    if teacher.config.pixel_range and not config.pixel_range:
        config = replace(
            config, pixel_range=teacher.config.pixel_range, found_pixel_range=teacher.config.found_pixel_range
        )
    return replace(config, embedding_dim=load_backbone(teacher).width)


def _check_given_again(config: Config, own: Own) -> None:
    """A checkpoint holds no code, so what was the user's own must come with every call that takes its settings."""
    if is_own(config.arch) and own.backbone is None:
        raise UserError(f"that run's network is your own, {config.arch}: give it to twoview.pretrain as backbone=")
    if config.own_views and not (own.transform or own.data):
        raise UserError("that run's views are your own: give twoview.pretrain its transform")


def _try_own_inputs(config: Config, own: Own, dataset: Dataset, labelled: Dataset) -> OwnBackbone | None:
    """Meet any misfit of the inputs and the backbone now. Returns the user's, with the first process's weights."""
    if own.backbone is None and not (config.own_views or config.own_input):
        return None
    cpu = torch.device("cpu")
    ((inputs, _),) = TrainingBatches(dataset.train, config, slice(2))(range(1), cpu, workers=0)
    tested = labelled.test[:2] if len(labelled.test) > 1 else labelled.test[:0]
    plain = [x for (x,), _ in plain_batches(tested, config, cpu, workers=0) if len(x) > 1]
    if own.backbone is None:
        own_settings.check_backbone(config, inputs + plain)
        return None
    backbone = try_out(own.backbone, list({batch.shape: batch for batch in inputs}.values()), plain)
    backbone.load_state_dict(distributed.on_rank_zero(backbone.state_dict))
    return backbone


def open_init(config: Config) -> Saved:
    assert config.init
    if is_own(config.arch):
        saved = None if is_hub_name(config.init) else open_source(Path(config.init))
        if not saved or not is_own(saved.config.arch):
            raise UserError(f"{config.init} is no run of your own network: load its weights into your module instead")
        return saved
    if not is_hub_name(config.init):
        return open_source(Path(config.init), config.arch)
    return open_hub(config if config.init == config.arch else hub_config(config.init))


def as_it_comes(init: Saved, config: Config) -> Saved | None:
    """The weights of `--init` with their own size and preprocessing, where those are known and are not the run's."""
    if config.audio or config.own_input or is_own(config.arch):
        return None
    if init.kind == "foreign" and not (is_hub_name(config.arch) or config.arch.startswith("resnet")):
        return None
    own = hub_config(init.config.arch) if init.kind == "hub" else init.config
    original = replace(config, **{name: getattr(own, name) for name in (*PREPROCESSING, "arch", "arch_config")})
    if original == config:
        return None
    is_built_otherwise = init.kind == "hub" and own.arch_config != init.config.arch_config
    return replace(open_hub(own) if is_built_otherwise else init, config=original)


def prepare_model(model: Method, config: Config, device: torch.device, compiled: bool = False) -> None:
    """Fit the model to the hardware from the outside, so that no method need know of it."""
    backbone = getattr(model.encoder, "backbone", None)
    if isinstance(backbone, hubs.LibraryBackbone):
        for size in {policy.size for policy in model.view_policies(config)}:
            backbone.check_size(size)
        backbone.freeze_unused(config.image_size)
    if not config.micro_batch_size:  # a micro-batch is normalised by its own statistics
        batching.global_batch_norm(model, device)
    hardware.place(model, device)
    for network in model.find_networks():  # the loss and its gathers stay on the whole batch
        if not any(parameter.requires_grad for parameter in network.parameters()):  # a momentum encoder, as in DINO
            batching.turn_off_dropout(network)
        if compiled:
            compiling.compile_network(network)
        if config.micro_batch_size:
            batching.use_micro_batches(network, config.micro_batch_size)
    if compiled:
        compiling.compile_losses(model)
    torch.backends.cudnn.benchmark = True
