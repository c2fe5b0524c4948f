"""A run's folder and its checkpoint: starting, saving, stopping on a signal, and resuming."""

import argparse
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

import checkpoints
import cli
import config as settings
import sources
import utils
from cli import UserError
from config import Config
from models import Method
from recipes import RECIPES


def settle(args: argparse.Namespace) -> tuple[Config, dict[str, Any] | None]:
    """The run's settings, and the checkpoint if it resumes from one. Writes nothing."""
    given = settings.given_flags(args)
    if "data" in given:
        given["data"] = sources.locate(given["data"])
    checkpoint = utils.on_rank_zero(lambda: _find_checkpoint(args.out, args.resume))
    if checkpoint:
        config = checkpoints.saved_config(checkpoint, args.out)
        settings.check_unchanged(config, given)
        config = replace(config, data=given.get("data", config.data))
        args.eval_data = args.eval_data or checkpoint["eval_data"]
    else:
        if "recipe" not in given:
            given["recipe"] = _default_recipe(given.get("method", Config.method), given.get("data", Config.data))
        if args.eval_data:
            given.setdefault("holdout", 0.0)
        config = settings.resolve(**given)
    args.eval_data = args.eval_data and sources.locate(args.eval_data)
    settings.check_shares(config, utils.world_size())
    return config, checkpoint


def _default_recipe(method: str, data: str) -> str:
    recipe = "quick" if Config(method).audio else sources.default_recipe(data)
    if (recipe, method) in RECIPES or ("quick", method) not in RECIPES:
        return recipe
    cli.warn(
        f"this data suits the {recipe} recipe, which {method} lacks. It gets quick, with a tiny network and tiny "
        "views: choose with --recipe, or add the row to recipes.py"
    )
    return "quick"


def load_data(config: Config, eval_data: str | None) -> tuple[sources.Dataset, sources.Dataset]:
    """The data to train on, and the data whose labels the monitor uses."""
    dataset = labelled = sources.load(config.data, config.audio, config.holdout, prefer_val=True)
    if eval_data:
        labelled = sources.load(eval_data, config.audio, prefer_val=True)
        sources.check_labelled(labelled, f"--eval-data {eval_data}")
    settings.check_data_size(config, len(dataset.train))
    return dataset, labelled


def _find_checkpoint(out: Path | None, resume: bool) -> dict[str, Any] | None:
    if out is None:
        if resume:
            raise UserError("--resume continues the run in --out: add --out with that folder")
        return None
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


def new_folder(method: str) -> Path:
    """runs/METHOD-1, or the next number that no other run has taken."""
    number = 1
    while True:
        try:
            (folder := Path("runs", f"{method}-{number}")).mkdir(parents=True)
            return folder
        except FileExistsError:
            number += 1


def load_initial_weights(model: Method, config: Config) -> None:
    """A checkpoint of the same method and heads gives the whole model. Any other file gives the backbone."""
    assert config.init
    saved = utils.load(path := Path(config.init))
    if "step" in saved:
        same_method = checkpoints.saved_config(saved, path).method == config.method
        if same_method and _shapes(saved["model"]) == _shapes(model.state_dict()):
            return utils.load_weights(model, saved["model"], path)
        cli.note(f"{path} has another method or other heads, so only its backbone is used")
    for name, module in model.named_modules():
        if name.endswith(".backbone") or name == model.evaluated_backbone:  # a momentum encoder's too
            utils.load_weights(module, checkpoints.backbone_weights(saved), path)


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
    foreign_settings: dict[str, Any] = field(default_factory=dict)  # a fork's, which stay in its checkpoint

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

    def save(self, out: Path, step: int) -> None:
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
        utils.on_rank_zero(lambda: utils.save(out / "checkpoint.pt", content))

    def restore(self, checkpoint: dict[str, Any]) -> int:
        """Returns the number of steps that are done."""
        if checkpoint["data_fingerprint"] != self.data_fingerprint:
            raise UserError(
                f"--data has changed, from {checkpoint['data_fingerprint']} to {self.data_fingerprint}: "
                "restore it, or start a new run with this checkpoint as --init"
            )
        utils.load_weights(self.model, checkpoint["model"], "the checkpoint")
        self.optimizer.load_state_dict(checkpoint["optimizer"])
        for group in self.optimizer.param_groups:
            group.setdefault("name", "")  # format 1 has no names
        self.foreign_settings.update(checkpoints.foreign_settings(checkpoint))
        if checkpoint["scaler"]:  # empty unless the run was in fp16
            self.scaler.load_state_dict(checkpoint["scaler"])
        return checkpoint["step"]


class Interruptions:
    """Tells all processes, at the same step, that it is time to save or to stop."""

    def __init__(self, save_every: float) -> None:
        self._save_every, self._due, self._signal = save_every, 0.0, 0  # the first step is saved

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def remember(number: int, frame: Any) -> None:
            self._signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C ends the run at once

        before = {number: signal.signal(number, remember) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def poll(self) -> tuple[bool, int]:
        """Whether a checkpoint is due, and the signal that any process has received (0 for none)."""
        due, stop = utils.largest(time.monotonic() >= self._due, self._signal)
        if due:
            self._due = time.monotonic() + self._save_every
        return bool(due), stop
