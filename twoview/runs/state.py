"""A run's state: taking it from a checkpoint or from `--init`, and saving it."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from config import Config
from models import Method
from twoview import console, distributed
from twoview.data.holdout import SeenFiles
from twoview.runs.setup import Experiment
from twoview.weights.saved import Saved, SavedRun, load_into
from twoview.weights.tensors import load_weights, misfits, save_tensors
from twoview.weights.upgrade import FORMAT_VERSION
from utils import UserError


class State:
    """All that a resumed run needs. The schedules, the order of the data and the views are functions of the step."""

    def __init__(self, experiment: Experiment, model: Method, optimizer: Optimizer, scaler: GradScaler) -> None:
        self.model, self.optimizer, self.scaler = model, optimizer, scaler
        self.step = 0  # the number of steps that are done
        self.attachments: dict[str, Any] = {}  # saved too: the online probe, facts of the monitor, --keep-every
        self._fixed: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "config": asdict(experiment.config),
            "backbone": model.evaluated_backbone,
            "data_fingerprint": experiment.dataset.train.fingerprint(),
            "eval_data": experiment.eval_data,
        }
        if experiment.seen:
            self._fixed["seen"] = experiment.seen.to_saved()
        self._labelled_files = experiment.dataset.files_used.trained if experiment.dataset.classes else frozenset()
        if experiment.checkpoint:
            self._restore(experiment.checkpoint)
        elif experiment.init:
            load_initial_weights(model, experiment.init, experiment.config)

    def _restore(self, checkpoint: SavedRun) -> None:
        if checkpoint.data_fingerprint != self._fixed["data_fingerprint"]:
            raise UserError(
                f"--data has changed, from {checkpoint.data_fingerprint} to {self._fixed['data_fingerprint']}: "
                "restore it, or start a new run with this one as --init and --like"
            )
        assert checkpoint.optimizer
        self.step = checkpoint.step
        load_weights(self.model, checkpoint.model, "the checkpoint")
        self.optimizer.load_state_dict(checkpoint.optimizer)
        if checkpoint.scaler:  # empty unless the run was in fp16
            self.scaler.load_state_dict(checkpoint.scaler)
        self._fixed["config"] |= checkpoint.fork_settings
        attachments = {name: getattr(checkpoint, name) for name in ("probe", "monitor", "guess", "keep_every")}
        self.attachments = {name: value for name, value in attachments.items() if value is not None}

    def save(self, path: Path) -> None:
        self._remember_labelled_files()
        parts = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scaler")}
        distributed.on_rank_zero(
            lambda: save_tensors(path, self._fixed | {"step": self.step} | parts | self.attachments)
        )

    def _remember_labelled_files(self) -> None:
        """Files whose labels a method has read can never test it, even if the run held nothing out."""
        if self._labelled_files and self.model.has_read_labels and "seen" in self._fixed:
            seen = SeenFiles.from_saved(self._fixed["seen"])
            self._fixed["seen"] = seen.with_labels_of(self._labelled_files, in_backbone=True).to_saved()
            self._labelled_files = frozenset()


@torch.no_grad()
def is_finite(model: Method) -> bool:
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    return bool(torch.stack(torch._foreach_norm(tensors, 1)).isfinite().all())


def load_initial_weights(model: Method, init: Saved, config: Config) -> None:
    """A checkpoint of the same method and heads gives the whole model. Any other file gives the backbone."""
    if isinstance(init, SavedRun):
        if init.config.method == config.method and not misfits(init.model, model):
            return load_weights(model, init.model, init.path)
        console.note(f"{init.path} has another method or other heads, so only its backbone is used")
    backbones = [
        m for name, m in model.named_modules() if name.endswith(".backbone") or name == model.evaluated_backbone
    ]
    load_into(backbones, init, config)  # a momentum encoder starts as a copy of the trained one
