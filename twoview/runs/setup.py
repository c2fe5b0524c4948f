"""What a run needs before its first step: its settings, its data, and a model that suits the hardware."""

import argparse
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from config import Config
from models import Method
from networks import is_hub_name
from twoview import batching, console, distributed, hardware
from twoview.data import format1, sources
from twoview.data.dataset import Dataset
from twoview.data.folders import listing_once
from twoview.data.holdout import SeenFiles
from twoview.data.images import DecodeOptions
from twoview.data.survey import warn_of_cut_edges
from twoview.runs import checks, folder
from twoview.runs.settings import resolve_config
from twoview.weights import hubs
from twoview.weights.saved import Saved, SavedRun, hub_config, open_hub, open_source, seen_by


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


def prepare(args: argparse.Namespace) -> Experiment:
    """Writes nothing, so a mistake leaves no trace."""
    folder_stamp = distributed.on_rank_zero(lambda: folder.stamp(args.out))
    with listing_once():  # the default recipe and the splits both need the files
        config, eval_data, checkpoint = resolve_config(args)
        for data in config.data, eval_data:
            distributed.on_rank_zero(partial(folder.check_apart, args.out, data))

        init = open_init(config) if config.init and not checkpoint else None
        seen = seen_by(init, config.data) if init else SeenFiles()
        keep_out = frozenset[int]()
        if checkpoint and checkpoint.seen:
            seen, keep_out = checkpoint.seen, checkpoint.seen.held_out
        elif eval_data and not checkpoint:  # the monitor's test files may lie among the training data too
            with console.quiet():
                keep_out = sources.held_out_of(eval_data, config.audio, seen)
            seen = replace(seen, held_out=seen.held_out | keep_out)

        is_format_1 = config.data_rules == 1
        load = partial(
            sources.load, audio=config.audio, prefer_val=True, find_range=not is_format_1, cache_gb=args.cache_gb
        )
        options = format1.Format1Options() if is_format_1 else DecodeOptions.of(config)
        dataset = labelled = load(config.data, holdout=config.holdout, options=options, seen=seen, keep_out=keep_out)
        checks.check_data_size(config, len(dataset.train))
        config = replace(config, pixel_range=dataset.train.options.pixel_range or config.pixel_range)
        seen = seen.after(dataset.files_used)
        if eval_data:
            labelled = load(eval_data, options=DecodeOptions.of(config), seen=seen)
            sources.check_labelled(labelled, f"--eval-data {eval_data}")
    warn_of_cut_edges(labelled.test, config)
    return Experiment(
        config, dataset, labelled, eval_data, None if is_format_1 else seen, checkpoint, init, folder_stamp
    )


def open_init(config: Config) -> Saved:
    assert config.init
    if not is_hub_name(config.init):
        return open_source(Path(config.init), config.arch)
    return open_hub(config if config.init == config.arch else hub_config(config.init))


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
    for network in model.find_networks():  # the loss and its gathers stay in plain Python, on the whole batch
        if compiled:
            batching.compile_network(network)
        if config.micro_batch_size:
            batching.use_micro_batches(network, config.micro_batch_size)
    torch.backends.cudnn.benchmark = True
