"""A run's folder and its checkpoint: starting, saving, stopping on a signal, and resuming."""

import argparse
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import cli
import config as settings
import features
import sources
import utils
from config import Config
from models import Method
from recipes import RECIPES

_SHAPE_THE_HEADS = [
    *("method", "head_layers", "hidden_dim", "embedding_dim", "head_norm", "embedding_norm"),
    *("queue_size", "local_layer", "steps_ahead"),
]


def settle(args: argparse.Namespace) -> tuple[Config, dict[str, Any] | None]:
    """The run's settings, and the checkpoint if it resumes from one. Writes nothing."""
    given = settings.given_flags(args)
    if "data" in given:
        given["data"] = sources.locate(given["data"])
    checkpoint = utils.on_rank_zero(lambda: _find_checkpoint(args.out, args.resume))
    if checkpoint:
        config = features.saved_config(checkpoint, args.out)
        settings.check_unchanged(config, given)
        config = replace(config, data=given.get("data", config.data))
        args.eval_data = args.eval_data or checkpoint["eval_data"]
    else:
        if "recipe" not in given:
            recipe = sources.default_recipe(given.get("data", Config.data))
            given["recipe"] = recipe if (recipe, given.get("method", Config.method)) in RECIPES else "quick"
        if args.eval_data:
            given.setdefault("holdout", 0.0)
        config = settings.resolve(**given)
    args.eval_data = args.eval_data and sources.locate(args.eval_data)
    settings.check_shares(config, utils.world_size())
    return config, checkpoint


def _find_checkpoint(out: Path | None, resume: bool) -> dict[str, Any] | None:
    if out is None:
        if resume:
            raise SystemExit("--resume continues the run in --out: add --out with that folder")
        return None
    path = out / "checkpoint.pt"
    if not resume and (path.exists() or (out / "metrics.jsonl").exists()):
        raise SystemExit(f"{out} holds a run already: add --resume to continue it, or choose another --out")
    if not path.exists():
        cli.check_new_files(path)
        return None
    checkpoint = utils.load(path)
    if missing := {"step", "optimizer", "scaler", "data_fingerprint", "eval_data"} - set(checkpoint):
        raise SystemExit(f"{path} lacks {', '.join(sorted(missing))}: start a new run, with this file as --init")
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
        ours, theirs = config.in_use(), features.saved_config(saved, path).in_use()
        differing = [name for name in _SHAPE_THE_HEADS if ours.get(name) != theirs.get(name)]
        if not differing:
            return utils.load_weights(model, saved["model"], path)
        cli.note(f"{path} has another {settings.flag(differing[0])}, so only its backbone is used")
    for name, module in model.named_modules():
        if name.endswith(".backbone"):  # a slow encoder starts as a copy of the trained one
            utils.load_weights(module, features.backbone_weights(saved), path)


@dataclass(frozen=True)
class State:
    """All that a resumed run needs besides the step, of which the schedules, order and views are functions."""

    config: Config
    model: nn.Module
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    data_fingerprint: str
    eval_data: str | None

    def is_finite(self) -> bool:
        return bool(torch.stack([tensor.isfinite().all() for tensor in self.model.state_dict().values()]).all())

    def save(self, out: Path, step: int) -> None:
        content = {
            "format_version": utils.FORMAT_VERSION,
            "config": asdict(self.config),
            "step": step,
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "data_fingerprint": self.data_fingerprint,
            "eval_data": self.eval_data,
        }
        utils.on_rank_zero(lambda: utils.save(out / "checkpoint.pt", content))

    def restore(self, checkpoint: dict[str, Any]) -> int:
        """Returns the number of steps that are done."""
        if checkpoint["data_fingerprint"] != self.data_fingerprint:
            raise SystemExit(
                f"--data has changed, from {checkpoint['data_fingerprint']} to {self.data_fingerprint}: "
                "restore it, or start a new run with this checkpoint as --init"
            )
        utils.load_weights(self.model, checkpoint["model"], "the checkpoint")
        self.optimizer.load_state_dict(checkpoint["optimizer"])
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
