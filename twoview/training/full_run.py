"""The flat program's model and `Run`, with what the package adds: other networks, further files and a history."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

import loader
import networks
import train
import utils
from linear_eval import accuracy_interval
from run import Run, Stopped
from twoview import batching, console
from twoview.adapt import LAMB
from twoview.cli import Options
from twoview.console import flag
from twoview.data import inputs, legacy
from twoview.data.history import TODAYS_FORMAT, History
from twoview.data.readers import RECORDS
from twoview.evaluation import verdict
from twoview.full_config import FullConfig
from twoview.training import baselines, code, folder
from twoview.training.reading import Data
from twoview.training.start import Start
from twoview.weights import hubs
from twoview.weights.loading import build_method, load_initial_weights


def build(
    config: FullConfig, device: torch.device, precision: str, compiled: bool = False, backbone: Any = None
) -> tuple[Any, Any, Any]:
    """As `train.build`, for any backbone, in micro-batches, or with LAMB."""
    model = build_method(config, backbone)
    backbone = getattr(model.encoder, "backbone", None)
    if isinstance(backbone, hubs.LibraryBackbone):
        for size in {policy.size for policy in model.view_policies(config)}:
            backbone.check_size(size)
        backbone.find_unreached(config.image_size)
    for name in getattr(backbone, "unreached", ()) if config.freezes_unreached else ():
        model.encoder.backbone.get_parameter(name).requires_grad_(False)
    if not config.micro_batch_size:  # a micro-batch is normalised by its own statistics
        networks.global_batch_norm(model)
    train.prepare(model, device, compiled)
    if config.micro_batch_size:
        for network in model.find_networks():  # the loss and its gathers stay on the whole batch
            batching.use_micro_batches(network, config.micro_batch_size, is_guarded=network is backbone)
        if config.method not in batching.NEED_NO_SHUFFLE:
            batching.shuffle_views(model, config.batch_size // utils.world_size(), len(model.view_policies(config)))
    if config.optimizer == "lamb":
        groups = utils.parameter_groups(model, config, model.parameter_groups())
        optimizer: Any = LAMB(groups, config.lr, config.weight_decay)
    else:
        optimizer = train.build_optimizer(model, config, precision)
    return model, optimizer, train.LossScaler(model, device, enabled=precision == "fp16")


class FullRun(Run):
    def __init__(self, config: FullConfig, data: Data, parts: Any, options: Options, start: Start) -> None:
        self._start, self._data = start, data
        self._fork_settings = start.checkpoint.fork_settings if start.checkpoint else {}
        if start.init:
            load_initial_weights(parts[0], start.init, config)
        if start.teacher:
            theirs = baselines.for_the_runs_data(start.teacher.checkpoint.config, config)
            start.teacher = start.teacher._replace(checkpoint=replace(start.teacher.checkpoint, config=theirs))
        saved = start.checkpoint and start.checkpoint.content()
        super().__init__(config, loader.Data(data.train, data.splits.test), parts, options, saved)
        self.facts["package_code"] = code.of_the_package(self.facts.get("package_code"))

    def restore(self, saved: dict[str, Any]) -> None:
        is_old = self.config.data_rules < TODAYS_FORMAT
        if is_old and legacy.matches(saved["data_fingerprint"], self.data.train, self._data.earlier):
            self.facts["data_fingerprint"] = saved["data_fingerprint"]
        super().restore(saved)

    def state(self) -> dict[str, Any]:
        seen, trained = self._data.history, self._data.splits.used.trained
        if self.model.has_read_labels and self.data.train.classes:  # those items can never test it
            seen = seen.with_labels_of(trained, in_backbone=True)
        if self.config.teacher:
            seen = seen.with_teacher_on(trained)
        config = asdict(self.config) | self._fork_settings
        return super().state() | {"config": config, "seen": seen.to_saved(), "eval_data": self._data.eval_data}

    def write_first_files(self) -> None:
        if self.is_new:
            folder.clear_failed_start(self.folder, self.config)
            (self.folder / folder.SETTINGS).write_text(json.dumps(asdict(self.config)))  # marks the next files as ours
            history = self._data.earlier.after(History(held_out=self._data.splits.used.held_out))  # the run's test
            baselines.save(self.folder, self._start, self.backbone, self.config, history)
        super().write_first_files()
        if (found := self._data.labelled.found | self._data.splits.found) and not (self.folder / RECORDS).exists():
            utils.write_atomically(self.folder / RECORDS, lambda file: np.savez_compressed(file, **found))

    def draw_views(self) -> None:
        if inputs.are_images(self.config):
            super().draw_views()

    def code_hashes(self) -> dict[str, str]:
        return code.in_use(super().code_hashes(), self.model, self.options.backbone)

    def summary(self) -> dict[str, str]:
        lines, c = super().summary(), self.config
        if c.audio or c.custom_views:
            shapes = str(c.custom_views).partition(",")[0]
            views = f"clips of {c.window:,} samples" if c.audio else f"your views of {shapes}"
            lines["network"] = lines["network"].partition(") on ")[0] + f") on {views}"
        lines["network"] += f", from {c.init}" if c.init else ""
        if (passes := self.schedule.steps_per_epoch / (len(self.data.train) // c.batch_size)) > 1:
            lines["steps"] += f"; with so little data, an epoch is {passes:.3g} passes"
        return lines | ({"teacher": c.teacher} if c.teacher else {})

    def knn_sample(self, data: loader.Data) -> loader.Data | None:
        return super().knn_sample(loader.Data(self._data.labelled.train, self._data.labelled.test))

    def check(self) -> dict[str, float]:
        accuracies = super().check()
        first = next((line["knn_top1"] for line in self.lines if "knn_top1" in line), 0)
        clearly_lower = min(accuracy_interval(first, len(self.sample.test))[0], first - 2)
        if verdict.adapts(self.config) and accuracies.get("knn_top1", 100) < clearly_lower:
            fix = "a lower --lr" if self.config.recipe == "adapt" else f"{flag('recipe', 'adapt')} or a lower --lr"
            console.warn(f"the kNN accuracy has fallen, so this run is harming its initial weights: try {fix}")
        return accuracies

    def log(self, metrics: dict[str, float]) -> None:
        super().log(metrics)
        if "diverged" in metrics:
            verdict.give_up(self.folder, self.config, self._data.eval_data, self.step)

    @contextmanager
    def stopping_if_it_fails(self) -> Iterator[None]:
        """A Dataset or a transform may handle Ctrl-C itself, and raise it."""
        try:
            with super().stopping_if_it_fails():
                yield
        except KeyboardInterrupt:
            if self.signal:  # a second Ctrl-C
                raise
            self.signal = signal.SIGINT

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Stopped) and console.from_python.get():
            utils.print0(f"Stopped and saved at step {self.step:,}.")
            utils.print0(f"To go on, add: out={str(self.folder)!r}, resume=True")
            self._open.close()
        else:
            super().__exit__(kind, error, traceback)
