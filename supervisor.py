"""What happens around each training step: logging, saving, the kNN check and stopping, and when each is due."""

import argparse
import math
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

import checkpoints
import cli
import features
import folders
import pictures
import run
import sources
import utils
import verdict
from cli import UserError
from config import Config
from data import Batch
from models import Method
from monitor import LOG_EVERY, KnnCheck, Monitor
from probe import OnlineProbe


@dataclass(frozen=True)
class Plan:
    """A run's length, in steps."""

    steps_per_epoch: int
    total_steps: int
    warmup_steps: int

    @classmethod
    def of(cls, config: Config, n_items: int) -> Self:
        steps_per_epoch = n_items // config.batch_size
        stretched_epoch = max(steps_per_epoch, config.min_steps / config.epochs)
        total_steps = config.max_steps or round(config.epochs * stretched_epoch)
        return cls(steps_per_epoch, total_steps, round(config.warmup_epochs * stretched_epoch))


class Supervisor:
    """Looks after a run, as a context around the loop. After each step, call `count_step` and the next three.

    Every process makes the same calls. Only a step that is logged, saved or checked waits for the device.
    """

    def __init__(
        self, args: argparse.Namespace, state: run.State, plan: Plan, start: int, data: run.Data, precision: str
    ) -> None:
        self._args, self._state, self._plan, self._dataset, self._precision = args, state, plan, data.dataset, precision
        self._labelled = data.labelled
        self._model = cast(Method, state.model)
        self._backbone = self._model.get_submodule(self._model.evaluated_backbone)
        self._step = start  # the number of steps that are done
        self._metrics: dict[str, float] = {}
        self._save_due, self._stop_signal = False, 0
        self._failure: Exception | None = None
        self._interruptions = run.Interruptions(args.save_every)

        if args.eval_every is None:
            self._check_every = math.ceil(plan.total_steps / 4)
        else:
            self._check_every = args.eval_every * plan.steps_per_epoch
        # A check embeds half as many images as were trained on since the last, which costs under a tenth of the run.
        budget = min(self._check_every, plan.total_steps) * state.config.batch_size // 2
        self._knn = KnnCheck.sample(data.labelled, state.config, budget) if self._check_every else None
        if self._knn:  # so that compare.py knows which figures belong together
            state.attachments["monitor"] = self._knn.fingerprint()

        self._diagnosis: str | None = None
        self._probe: OnlineProbe | None = None
        train, classes = data.dataset.train, data.dataset.classes
        has_labels = len(classes) > 1 and bool((train.labels != sources.UNLABELLED).any())
        if has_labels and not getattr(args, "no_online_probe", False):
            self._probe = OnlineProbe(self._model, train.labels, len(classes))
            if "probe" in state.attachments:
                self._probe.load_state_dict(state.attachments["probe"])

    def __enter__(self) -> Self:
        config, model = self._state.config, self._model
        self._out = self._args.out or utils.on_rank_zero(lambda: folders.new_folder(config.method))
        with ExitStack() as stack:
            utils.on_rank_zero(lambda: self._claim_folder(stack))
            stack.enter_context(self._interruptions.catching_signals())
            self._describe()
            if utils.rank() == 0 and not config.audio and not (self._out / "views.png").exists():
                pictures.save_views(self._out / "views.png", self._dataset.train, config, model.view_policies(config))
            if config.init and self._step == 0:
                initial = self._out / checkpoints.INITIAL
                utils.on_rank_zero(lambda: checkpoints.save_backbone(initial, self._backbone, config, self._state.seen))
            monitor = Monitor(self._out, model.encoder, config.batch_size, self._step, self._plan.total_steps)
            self._monitor = stack.enter_context(closing(monitor))
            if not self._monitor.has_line(self._step):  # the check before training, or one that a kill cut short
                self.report_if_due()
            self._open = stack.pop_all()
        return self

    def _claim_folder(self, stack: ExitStack) -> None:
        stack.enter_context(folders.locked(self._out))
        if folders.stamp(self._args.out) != self._args.folder_stamp:
            raise UserError(f"another run wrote to {self._out} while this one was starting: start it again")

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._open.close()
        if error is None:
            self._conclude()

    def _conclude(self) -> None:
        if skipped := set().union(*utils.gather_objects(sources.unreadable_in(self._dataset.train))):
            cli.say(f"{len(skipped):,} unreadable files were skipped, and are named above")
        config, path = self._state.config, self._out / checkpoints.INITIAL
        initial = utils.on_rank_zero(lambda: utils.load(path) if config.init and path.exists() else None)
        if initial:
            start = features.place(checkpoints.load_backbone(initial, path, None)[0], self._device())
            verdict.give(start, self._backbone, self._labelled, config, self._args.workers, self._out)
        self._monitor.summarise(bool(self._dataset.classes), self._args.eval_data, bool(initial))

    def _device(self) -> torch.device:
        return next(self._model.parameters()).device

    def ahead(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The batches, each read one step early. If reading fails, all processes can then save and stop together."""
        upcoming = next(batches, None)
        while (batch := upcoming) is not None:
            try:
                upcoming = next(batches, None)
            except (UserError, RuntimeError, OSError) as error:
                self._failure, upcoming = error, None
                self._interruptions.stop()
            yield batch

    def count_step(self, loss: Tensor, lr: float, items: np.ndarray) -> None:
        """Note a finished step. Now and then, fetch its figures from the device and make sure that they are finite."""
        self._step += 1
        probe_terms = self._probe.step(items, lr / self._state.config.lr) if self._probe else []
        self._monitor.count(loss, self._model.logged_terms, probe_terms)
        timer_due, self._stop_signal = self._interruptions.poll()
        self._save_due = timer_due or self._stop_signal > 0 or self._finished() or self._check_due()
        self._save_due |= self._keep_due()
        if self._save_due or self._step % LOG_EVERY == 0:
            self._metrics = self._monitor.training_metrics(self._step) | {"lr": lr}
            may_recover = self._state.scaler.get_scale() > 1  # from an fp16 overflow, while the scale can still fall
            if not self._state.is_finite() or not (math.isfinite(self._metrics["loss"]) or may_recover):
                if self._state.config.init:
                    verdict.announce("worse", self._out, diverged_by_step=self._step)
                raise UserError(f"the loss is not finite by step {self._step}, so nothing more is saved: lower --lr")
            diagnosis = self._model.diagnose(self._metrics)
            if diagnosis and diagnosis != self._diagnosis:
                cli.warn(f"at step {self._step}, {diagnosis}")
            self._diagnosis = diagnosis

    def save_if_due(self) -> None:
        if self._probe and self._save_due:
            self._state.attachments["probe"] = self._probe.state_dict()
        if self._keep_due():  # first, as a run that resumes from the next file never comes back to this step
            self._state.save(self._out, self._step, f"checkpoint-{self._step // self._plan.steps_per_epoch:04}.pt")
        if self._save_due:
            self._state.save(self._out, self._step)

    def report_if_due(self) -> None:
        """Run the kNN check, and write the step's line to metrics.jsonl and TensorBoard."""
        stopping = self._stop_signal and not self._finished()
        if self._knn and self._check_due() and not stopping:
            probe = self._probe if self._step and self._labelled.classes == self._dataset.classes else None
            knn = self._knn if self._step else self._knn.sparing_the_cache()
            self._metrics |= knn.accuracies(self._backbone, self._args.workers, self._precision, probe)
        if self._metrics:
            self._monitor.write(self._step, self._metrics)
        if self._knn and "knn_top1" in self._metrics and self._state.config.init:
            self._warn_of_harm(len(self._knn.queries))
        self._metrics = {}

    def _warn_of_harm(self, n_queries: int) -> None:
        """When the monitor is below the 95% interval of its start, and by at least two points."""
        if len(accuracies := self._monitor.accuracies()) < 2:
            return
        start, now = accuracies[0], accuracies[-1]
        if now < min(features.accuracy_interval(start, n_queries)[0], start - 2):
            fix = "a lower --lr" if self._state.config.recipe == "adapt" else "--recipe adapt or a lower --lr"
            cli.warn(
                f"the kNN accuracy has fallen from {start:.1f}% to {now:.1f}%, so this run is harming the weights "
                f"that it began with. Stop it, and try {fix}"
            )

    def stop_if_asked(self) -> None:
        if self._stop_signal and not self._finished():
            cli.say(f"Stopped and saved at step {self._step:,}. To go on, add: --out {self._out} --resume")
            for failure in filter(None, utils.gather_objects(self._failure)):
                raise failure
            raise SystemExit(128 + self._stop_signal)

    def _finished(self) -> bool:
        return self._step == self._plan.total_steps

    def _keep_due(self) -> bool:
        epochs = getattr(self._args, "keep_every", None)
        return bool(epochs and self._step % (epochs * self._plan.steps_per_epoch) == 0)

    def _check_due(self) -> bool:
        return self._knn is not None and (self._step % self._check_every == 0 or self._finished())

    def _describe(self) -> None:
        settings = " ".join(f"{name}={_short(value)}" for name, value in self._state.config.in_use().items())
        cli.say(textwrap.fill(settings, 110, break_long_words=False, break_on_hyphens=False))
        train, device = self._dataset.train, self._device()
        held = "streamed" if train.images is None else "in memory"
        hardware = f"{utils.world_size()} x {device.type} in {self._precision}"
        cli.say(f"{len(train):,} training items, {held}; {self._plan.total_steps:,} steps on {hardware}")
        if train.images is None and not self._state.config.audio:
            train.cache.announce()
        if self._step:
            cli.say(f"Resuming after step {self._step:,}")
        if self._knn:
            cli.say(f"kNN monitor: {len(self._knn.queries):,} queries in a bank of {len(self._knn.bank):,}")
        else:
            cli.say("kNN monitor: off")


def _short(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value).replace(", ", ",")
