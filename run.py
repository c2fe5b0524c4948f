"""A run's settings, data and state: starting, saving, stopping on a signal, and resuming."""

import argparse
import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

import checkpoints
import cli
import config as settings
import folders
import pretrained
import sources
import utils
from cli import UserError
from config import Config
from folders import new_folder  # noqa: F401 (programs import it from here too)
from layouts import listing_once, some
from models import Method
from networks import unwrapped
from recipes import RECIPES
from splits import Seen


def prepare(args: argparse.Namespace) -> tuple[Config, "Data", dict[str, Any] | None]:
    """The run's settings, its data, and the checkpoint if it resumes from one."""
    with listing_once():  # the default recipe and the splits both need the files
        config, checkpoint = settle(args)
        config, data = load_data(config, args.eval_data, checkpoint, getattr(args, "cache_gb", cli.CACHE_GB))
    return config, data, checkpoint


def settle(args: argparse.Namespace) -> tuple[Config, dict[str, Any] | None]:
    """The run's settings, and the checkpoint if it resumes from one. Writes nothing."""
    given = settings.given_flags(args)
    if "data" in given:
        given["data"] = sources.locate(given["data"])
    args.folder_stamp = utils.on_rank_zero(lambda: folders.stamp(args.out))
    checkpoint = utils.on_rank_zero(lambda: _find_checkpoint(args.out, args.resume))
    if checkpoint:
        config = checkpoints.saved_config(checkpoint, args.out)
        settings.check_unchanged(config, given)
        config = replace(config, data=given.get("data", config.data))
        args.eval_data = args.eval_data or checkpoint["eval_data"]
    elif like := getattr(args, "like", None):
        other = utils.load(like)
        network = _start(given).network if "init" in given else {}
        config = settings.resolve_like(checkpoints.saved_config(other, like), **network | given)
        args.eval_data = args.eval_data or other.get("eval_data")
    else:
        if args.eval_data:
            given.setdefault("holdout", 0.0)
        config = utils.on_rank_zero(lambda: _new_config(given))
    args.eval_data = args.eval_data and sources.locate(args.eval_data)
    settings.check_shares(config, utils.world_size())
    for data in config.data, args.eval_data:
        utils.on_rank_zero(partial(folders.check_apart, args.out, data))
    return config, checkpoint


@dataclass(frozen=True)
class _Start:
    """What the weights of `--init` say about a run."""

    network: dict[str, Any]  # the settings that they need
    from_elsewhere: bool
    run: Config | None = None  # the settings of the run that they are from


def _start(given: dict[str, Any]) -> _Start:
    init, arch = given["init"], given.get("arch")
    if pretrained.is_named(init):
        return _Start({"arch": init}, from_elsewhere=True)
    saved = utils.load(path := Path(init))
    if not (ours := checkpoints.is_ours(saved, path)) and pretrained.is_named(arch):
        return _Start({}, from_elsewhere=True)
    with cli.quiet():
        theirs = checkpoints.network_of(saved, path, arch)
    names = ["arch"] if theirs.audio else ["arch", "small_stem"]  # a ResNet keeps its stem at any image size
    names += ["arch_config", "mean", "std"] if theirs.arch_config else []
    from_elsewhere = not ours or theirs.recipe == "adapt" or bool(theirs.arch_config and "step" not in saved)
    return _Start(
        {name: getattr(theirs, name) for name in names}, from_elsewhere, theirs if "step" in saved and ours else None
    )


def _new_config(given: dict[str, Any]) -> Config:
    method, data = given.get("method", Config.method), given.get("data", Config.data)
    start = _start(given) if "init" in given else _Start({}, from_elsewhere=False)
    recipe = given.get("recipe") or _default_recipe(method, data, start.from_elsewhere)
    wanted: dict[str, Any] = start.network | given | {"recipe": recipe}
    config = settings.resolve(**wanted)
    if recipe == "adapt" and "image_size" not in given and sources.default_recipe(data) != "photos":  # small pictures
        with cli.quiet():
            size = settings.in_whole_patches(config.image_size // 2, config.arch_config)
            config = settings.resolve(**wanted, image_size=size)
    if start.run:
        _warn_of_other_settings(start.run, config, given)
    return config


def _warn_of_other_settings(earlier: Config, config: Config, given: dict[str, Any]) -> None:
    """`--init RUN` takes weights alone, which surprises those who want to train that run for longer."""
    path, theirs, ours = config.init, earlier.in_use(), config.in_use()
    unasked = [name for name in theirs if name in ours and name not in (*given, *settings._TODAY)]
    if differing := [f"{settings.flag(n)} {ours[n]} (it had {theirs[n]})" for n in unasked if ours[n] != theirs[n]]:
        cli.warn(f"--init takes only weights, so this run has {some(differing)}. For its settings, add --like {path}")


def _default_recipe(method: str, data: str, from_elsewhere: bool) -> str:
    if from_elsewhere and ("adapt", method) in RECIPES:
        return "adapt"
    if from_elsewhere:
        cli.warn(f"{method} has no adapt recipe, and one for training from scratch can ruin pretrained weights")
    recipe = "quick" if Config(method).audio else sources.default_recipe(data)
    if (recipe, method) in RECIPES or ("quick", method) not in RECIPES:
        return recipe
    cli.warn(
        f"this data suits the {recipe} recipe, which {method} lacks. It gets quick, with a tiny network and tiny "
        "views: choose with --recipe, or add the row to recipes.py"
    )
    return "quick"


@dataclass(frozen=True)
class Data:
    """What a run reads."""

    dataset: sources.Dataset  # to train on
    labelled: sources.Dataset  # for the monitor
    seen: Seen | None  # the model's history with this run in it; a format-1 run keeps none


def load_data(
    config: Config, eval_data: str | None, checkpoint: dict[str, Any] | None, cache_gb: float = cli.CACHE_GB
) -> tuple[Config, Data]:
    """The run's data, and its settings with any pixel range that was found."""
    seen = Seen()
    if checkpoint and "seen" in checkpoint:
        seen = Seen.from_saved(checkpoint["seen"])
    elif config.init and not checkpoint and not pretrained.is_named(config.init):
        seen = checkpoints.seen_by(utils.load(Path(config.init)), Path(config.init), config.data)
    load = partial(
        sources.load, audio=config.audio, prefer_val=True, find_range=config.data_rules > 1, cache_gb=cache_gb
    )

    keep_out = seen.held_out if checkpoint else frozenset[int]()
    if eval_data and not checkpoint:  # the monitor's test files may lie among the training data too
        with cli.quiet():
            keep_out = sources.held_out_of(eval_data, config.audio, seen)
        seen = replace(seen, held_out=seen.held_out | keep_out)
    reading = replace(config.reading, format_1=config.data_rules == 1)
    dataset = labelled = load(config.data, holdout=config.holdout, reading=reading, seen=seen, keep_out=keep_out)
    settings.check_data_size(config, len(dataset.train))
    config = replace(config, pixel_range=dataset.train.reading.pixel_range or config.pixel_range)
    seen = seen.after(dataset.files_used)

    if eval_data:
        labelled = load(eval_data, reading=config.reading, seen=seen)
        sources.check_labelled(labelled, f"--eval-data {eval_data}")
    if len(labelled.test) and not (config.audio or config.eval_whole):
        sources.warn_of_cut_edges(labelled.test)
    return config, Data(dataset, labelled, seen if config.data_rules > 1 else None)


def _find_checkpoint(out: Path | None, resume: bool) -> dict[str, Any] | None:
    if out is None:
        if resume:
            raise UserError("--resume continues the run in --out: add --out with that folder")
        return None
    folders.check_not_live(out)
    path = out / "checkpoint.pt"
    if not resume and (path.exists() or (out / "metrics.jsonl").exists()):
        raise UserError(f"{out} holds a run already: add --resume to continue it, or choose another --out")
    if not path.exists():
        cli.check_new_files(path)
        return None
    checkpoint = utils.load(path)
    if missing := {"step", "optimizer", "scaler", "data_fingerprint", "eval_data"} - set(checkpoint):
        raise UserError(f"{path} lacks {', '.join(sorted(missing))}: start a new run, with this file as --init")
    return checkpoint


def load_initial_weights(model: Method, config: Config) -> None:
    """A checkpoint of the same method and heads gives the whole model. Any other file gives the backbone."""
    assert config.init
    path = Path(config.init)
    saved: Any
    if pretrained.is_named(config.init):
        blueprint = (
            config.arch_config if config.init == config.arch else pretrained.describe(config.init)["arch_config"]
        )
        saved = checkpoints.download(config.init, str(blueprint))
    else:
        saved = utils.load(path)
    if "step" in saved and "format_version" in saved:
        same_method = checkpoints.saved_config(saved, path).method == config.method
        if same_method and _shapes(saved["model"]) == _shapes(model.state_dict()):
            return utils.load_weights(model, saved["model"], path)
        cli.note(f"{path} has another method or other heads, so only its backbone is used")
    backbones = [
        m for name, m in model.named_modules() if name.endswith(".backbone") or name == model.evaluated_backbone
    ]
    is_exact = config.init == config.arch
    weights = saved if is_exact else checkpoints.weights_for(backbones[0], saved, path, config)
    for backbone in backbones:  # a momentum encoder starts as a copy of the trained one
        utils.load_weights(unwrapped(backbone), weights, path)


def _shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


@dataclass(frozen=True)
class State:
    """All that a resumed run needs besides the step, of which the schedules, order and views are functions."""

    config: Config
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    data_fingerprint: str
    eval_data: str | None
    seen: Seen | None = None
    foreign_settings: dict[str, Any] = field(default_factory=dict)  # a fork's, which stay in its checkpoint
    attachments: dict[str, Any] = field(default_factory=dict)  # the supervisor's, such as the online probe

    def begin(self, checkpoint: dict[str, Any] | None) -> int:
        """Take up the checkpoint, or else any `--init` weights. Returns the number of steps that are done."""
        if checkpoint:
            return self.restore(checkpoint)
        if self.config.init:
            load_initial_weights(cast(Method, self.model), self.config)
        return 0

    def is_finite(self) -> bool:
        tensors = [tensor for tensor in (*self.model.parameters(), *self.model.buffers()) if tensor.is_floating_point()]
        with torch.no_grad():
            return bool(torch.stack(torch._foreach_norm(tensors, 1)).isfinite().all())

    def save(self, out: Path, step: int, name: str = "checkpoint.pt") -> None:
        content = {
            "format_version": utils.FORMAT_VERSION,
            "config": asdict(self.config) | self.foreign_settings,
            "step": step,
            "model": self.model.state_dict(),
            "backbone": getattr(self.model, "evaluated_backbone", Method.evaluated_backbone),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "data_fingerprint": self.data_fingerprint,
            "eval_data": self.eval_data,
        }
        utils.on_rank_zero(lambda: utils.save(out / name, content | self._history | self.attachments))

    @cached_property
    def _history(self) -> dict[str, Any]:
        return {"seen": self.seen.to_saved()} if self.seen else {}

    def restore(self, checkpoint: dict[str, Any]) -> int:
        """Returns the number of steps that are done."""
        if checkpoint["data_fingerprint"] != self.data_fingerprint:
            raise UserError(
                f"--data has changed, from {checkpoint['data_fingerprint']} to {self.data_fingerprint}: "
                "restore it, or start a new run with this one as --init and --like"
            )
        utils.load_weights(self.model, checkpoint["model"], "the checkpoint")
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        for group in self.optimizer.param_groups:
            group.setdefault("name", "")  # format 1 has no names
        self.foreign_settings.update(checkpoints.foreign_settings(checkpoint))
        self.attachments.update({name: checkpoint[name] for name in ("probe", "monitor") if name in checkpoint})
        if checkpoint["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(checkpoint["scaler"])
        return checkpoint["step"]


class Interruptions:
    """Tells all processes, at the same step, that it is time to save or to stop."""

    def __init__(self, save_every: float) -> None:
        self._save_every, self._due, self._signal = save_every, 0.0, 0  # the first step is saved

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """A closed standard output or error counts as a signal too."""

        def remember(number: int, frame: Any) -> None:
            self._signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C ends the run at once

        numbers = utils.stop_signals()
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            numbers.remove(signal.SIGHUP)
        before = {number: signal.signal(number, remember) for number in numbers}
        try:
            with redirect_stdout(_Output(sys.stdout, self.stop)), redirect_stderr(_Output(sys.stderr, self.stop)):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def stop(self) -> None:
        """Stop as if this process had been sent SIGTERM."""
        self._signal = self._signal or signal.SIGTERM

    def poll(self) -> tuple[bool, int]:
        """Whether a checkpoint is due, and the signal that any process has received (0 for none)."""
        due, stop = utils.largest(time.monotonic() >= self._due, self._signal)
        if due:
            self._due = time.monotonic() + self._save_every
        return bool(due), stop


class _Output(io.TextIOBase):
    """A text stream that calls `on_closed` when its reader has gone, and from then on writes to nowhere."""

    def __init__(self, stream: Any, on_closed: Callable[[], None]) -> None:
        self._stream, self._on_closed = stream, on_closed

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            self._on_closed()
        return len(text)

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding
