"""What happens around the training loop: logging, saving, the kNN check and stopping, and when each is due."""

import argparse
import json
import math
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

import utils
from augment import to_device
from config import Config, Schedule
from models import Distill, Method
from twoview import console, distributed, hardware
from twoview.data.dataset import UNLABELLED
from twoview.data.loader import TrainingBatches
from twoview.data.unreadable import unreadable_below
from twoview.evaluation import sheets, verdict
from twoview.evaluation.knn import KnnCheck
from twoview.evaluation.verdict import Candidate
from twoview.files import read_lines, write_atomically
from twoview.runs import folder, teacher
from twoview.runs.monitor import Monitor, usual_log_interval
from twoview.runs.probe import OnlineProbe
from twoview.runs.setup import Experiment, as_it_comes
from twoview.runs.state import State, is_finite
from twoview.signals import Interruptions, Stopped
from twoview.weights.own_backbone import is_own
from twoview.weights.saved import INITIAL, ORIGINAL, TEACHER, load_backbone, open_ours, save_backbone
from utils import UserError


class Run:
    """A context around the loop, which takes `remaining_batches` and calls `record_step` after each.

    Every process makes the same calls. Only a step that is logged, saved or checked waits for the device.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        experiment: Experiment,
        model: Method,
        optimizer: Optimizer,
        scaler: GradScaler,
        precision: str,
    ) -> None:
        self._args, self._experiment, self._model, self._precision = args, experiment, model, precision
        self._config, dataset = experiment.config, experiment.dataset
        self.schedule = Schedule.of(self._config, len(dataset.train))
        self._state = State(experiment, model, optimizer, scaler)
        self._original = experiment.init and as_it_comes(experiment.init, self._config)
        experiment.checkpoint = experiment.init = None  # frees a second copy of the weights
        stretch = (
            self.schedule.stretch if self._config.data_rules > 2 else 1
        )  # format 2 numbered its checkpoints by pass
        self._epoch_steps = self.schedule.steps_per_epoch * stretch
        if args.keep_every:
            self._state.attachments["keep_every"] = args.keep_every
        self._backbone = model.get_submodule(model.evaluated_backbone)
        self._device = next(model.parameters()).device
        self._log_every = args.log_every or usual_log_interval(self._device)
        self._interruptions = Interruptions(args.save_every)
        self._failure: Exception | None = None  # of the loader
        self._diagnosis: str | None = None  # the method's latest

        if args.eval_every is None:
            self._check_every = math.ceil(self.schedule.total_steps / 4)
        else:
            self._check_every = args.eval_every * self.schedule.steps_per_epoch
        # A check embeds half as many images as were trained on since the last, which costs under a tenth of the run.
        budget = min(self._check_every, self.schedule.total_steps) * self._config.batch_size // 2
        self._knn = KnnCheck.sample(experiment.labelled, self._config, budget) if self._check_every else None
        if self._knn:  # so that compare.py knows which figures belong together
            self._state.attachments["monitor"] = self._knn.fingerprint()
            self._state.attachments["guess"] = self._knn.guess()

        self._probe: OnlineProbe | None = None
        has_labels = len(dataset.classes) > 1 and bool((dataset.train.labels != UNLABELLED).any())
        if has_labels and not args.no_online_probe:
            self._probe = OnlineProbe(model, dataset.train.labels, len(dataset.classes))
            if "probe" in self._state.attachments:
                self._probe.load_state_dict(self._state.attachments["probe"])

    def __enter__(self) -> Self:
        config, step = self._config, self._state.step
        self.folder = self._args.out or distributed.on_rank_zero(lambda: folder.new_folder(config.method))
        self._open = ExitStack()
        self._was_complete = self._finished() and distributed.on_rank_zero(self._has_all_results)
        if self._was_complete:
            return self
        with ExitStack() as stack:
            distributed.on_rank_zero(lambda: self._claim_folder(stack))
            self._describe()
            distributed.on_rank_zero(self._write_first_files)
            self._original = self._experiment.teacher = None
            if isinstance(self._model, Distill) and not self._finished():
                features = teacher.targets(
                    self.folder, self._experiment.dataset.train, self._device, self._args.workers
                )
                self._model.set_targets(features.to(self._device, torch.get_default_dtype()))
            stack.enter_context(self._interruptions.catching_signals())
            monitor = Monitor(self.folder, self._model.encoder, config.batch_size, step, self.schedule.total_steps)
            self._monitor = stack.enter_context(closing(monitor))
            if self._check_due() and not self._monitor.has_line(step):  # before training, or one that a kill cut short
                self._monitor.write(step, self._check())
            self._open = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._open.close()
        if self._was_complete:
            console.print0(f"The run in {self.folder} has finished already, and stays as it is")
        elif error is None:
            self._conclude()

    def remaining_batches(self, loader: TrainingBatches) -> Iterator[tuple[int, list[Tensor]]]:
        """Each step's views, read one step early. If reading fails, all processes can then save and stop together."""
        steps = range(self._state.step, self.schedule.total_steps)
        batches = self._open.enter_context(closing(loader(steps, self._device, self._args.workers)))
        upcoming, labels = next(batches, None), loader.split.labels.numpy().copy()
        while upcoming is not None:
            views, self._items = upcoming
            try:
                upcoming = next(batches, None)
            except Exception as error:  # the user's own Dataset or transform may raise anything
                self._failure, upcoming = error, None
                self._interruptions.stop()
            except KeyboardInterrupt:
                if self._interruptions.is_stopping:  # a second Ctrl-C
                    raise
                upcoming = None
                self._interruptions.stop(signal.SIGINT)
            self._model.set_batch(*to_device(np.stack([self._items, labels[self._items]]), self._device))
            yield self._state.step, views

    def record_step(self, loss: Tensor, lr: float) -> None:
        self._state.step += 1
        step = self._state.step
        probe_terms = self._probe.step(self._items, lr / self._config.lr) if self._probe else []
        self._monitor.count(loss, self._model.logged_terms, probe_terms)

        timer_due, stop_signal = self._interruptions.poll()
        stopping = stop_signal > 0 and not self._finished()
        save_due = timer_due or stopping or self._finished() or self._check_due() or self._keep_due()
        if save_due or step % self._log_every == 0:
            metrics = self._training_metrics() | {"lr": lr}
            if save_due:
                self._save()
            if self._check_due() and not stopping:
                metrics |= self._check()
            self._monitor.write(step, metrics)
        if stopping:
            again = (
                f"out={str(self.folder)!r}, resume=True"
                if console.from_python.get()
                else f"--out {self.folder} --resume"
            )
            console.print0(f"Stopped and saved at step {step:,}. To go on, add: {again}")
            for failure in filter(None, distributed.gather_objects(self._failure)):
                raise failure
            raise Stopped(stop_signal, self.folder)
        self._monitor.estimate_time()

    def _finished(self) -> bool:
        return self._state.step == self.schedule.total_steps

    def _has_all_results(self) -> bool:
        """A kill after the last step may have cut its check or its verdict short."""
        has_last_line = any(line["step"] == self._state.step for line in read_lines(self.folder / "metrics.jsonl"))
        has_labels = len(self._experiment.labelled.test) > 0
        needs_verdict = self._gets_a_verdict() and (self.folder / INITIAL).exists() and has_labels
        return (has_last_line or not self._knn) and (not needs_verdict or (self.folder / verdict.VERDICT).exists())

    def _gets_a_verdict(self) -> bool:
        return bool(self._config.init or self._config.teacher)

    def _epoch(self) -> int:
        """The nearest whole number of the run's epochs, each of which may be several passes over little data."""
        return round(self._state.step / self._epoch_steps)

    def _keep_due(self) -> bool:
        epochs, epoch = self._state.attachments.get("keep_every"), self._epoch()
        ends_it = self._state.step == round(epoch * self._epoch_steps)
        return bool(epochs and ends_it and epoch % epochs == 0)

    def _check_due(self) -> bool:
        return self._knn is not None and (self._state.step % self._check_every == 0 or self._finished())

    def _training_metrics(self) -> dict[str, float]:
        """Fetch the figures from the device, and make sure that they are finite."""
        step = self._state.step
        metrics = self._monitor.training_metrics(step)
        may_recover = self._state.scaler.get_scale() > 1  # from an fp16 overflow, while the scale can still fall
        if not is_finite(self._model) or not (math.isfinite(metrics["loss"]) or may_recover):
            self._monitor.write(step, {"diverged": 1})
            if starts := self._starts():
                verdict.announce("worse", starts[-1], self._experiment.eval_data, diverged_by_step=step)
            raise UserError(f"the loss is not finite by step {step}, so nothing more is saved: lower --lr")
        diagnosis = self._model.diagnose(metrics)
        if diagnosis and diagnosis != self._diagnosis:
            console.warn(f"at step {step}, {diagnosis}")
        self._diagnosis = diagnosis
        return metrics

    def _save(self) -> None:
        if self._probe:
            self._state.attachments["probe"] = self._probe.state_dict()
        if self._keep_due():  # first, as a run that resumes from the next file never comes back to this step
            self._state.save(self.folder / f"checkpoint-{self._epoch():04}.pt")
        self._state.save(self.folder / "checkpoint.pt")

    def _check(self) -> dict[str, float]:
        """The accuracies of the kNN vote and of the online probe."""
        assert self._knn
        experiment, has_trained = self._experiment, self._state.step > 0
        probe = self._probe if has_trained and experiment.labelled.classes == experiment.dataset.classes else None
        knn = self._knn if has_trained else self._knn.with_less_cache()
        accuracies = knn.accuracies(self._backbone, self._args.workers, self._precision, probe)
        if self._config.init and (earlier := self._monitor.accuracies()):
            verdict.warn_of_harm(earlier[0], accuracies["knn_top1"], knn.queries, self._config)
        return accuracies

    def _claim_folder(self, stack: ExitStack) -> None:
        stack.enter_context(folder.locked(self.folder))
        if folder.stamp(self._args.out) != self._experiment.folder_stamp:
            raise UserError(f"another run wrote to {self.folder} while this one was starting: start it again")

    def _write_first_files(self) -> None:
        config, out = self._config, self.folder
        if self._state.step == 0:
            folder.forget_first_files(out, config)
        if not (out / folder.SETTINGS).exists():
            write_atomically(out / folder.SETTINGS, (json.dumps(asdict(config), indent=2) + "\n").encode())
        if not (config.audio or config.own_input) and not (out / "views.png").exists():
            policies = self._model.view_policies(config)
            sheets.save_views(out / "views.png", self._experiment.dataset.train, config, policies)
        if (self._gets_a_verdict() or is_own(config.arch)) and self._state.step == 0:
            save_backbone(out / INITIAL, self._backbone, config, self._experiment.seen)
        for name, saved in (ORIGINAL, self._original), (TEACHER, self._experiment.teacher):
            if saved:
                with console.quiet():
                    save_backbone(out / name, load_backbone(saved), saved.config, self._experiment.seen)

    def _starts(self) -> list[Candidate]:
        """The weights that the run began with: at its size, and as they came."""
        names = {INITIAL: "the starting weights", ORIGINAL: "the starting weights as they come"}
        return self._candidates(names) if self._gets_a_verdict() else []

    def _candidates(self, names: dict[str, str]) -> list[Candidate]:
        """Those of these files that the run's folder has."""
        paths = [self.folder / name for name in names]
        candidates = []
        for saved in distributed.on_rank_zero(lambda: [open_ours(path) for path in paths if path.exists()]):
            backbone = hardware.place(load_backbone(replace(saved, module=self._args.own.backbone)), self._device)
            name = _at_size(names[saved.path.name], saved.config)
            candidates.append(Candidate(name, backbone, saved.config, saved.path))
        return candidates

    def _describe(self) -> None:
        c, train, knn, steps = self._config, self._experiment.dataset.train, self._knn, self.schedule.total_steps
        millions = sum(parameter.numel() for parameter in self._backbone.parameters()) / 1e6
        sizes = " + ".join(str(policy.size) for policy in self._model.view_policies(c))
        inputs = f"clips of {c.window:,} samples" if c.audio else f"views of {sizes} px"
        inputs = f"your views of {c.own_views.partition(',')[0]}" if c.own_views else inputs
        where = "from Python" if train.source else "streamed" if train.images is None else "in memory"
        lines = {
            "data": ("" if train.source else f"{c.data}: ") + f"{len(train):,} training items, {where}",
            "method": f"{c.method}, with the {c.recipe} recipe and seed {c.seed}",
            "network": f"{c.arch} ({millions:.1f} million weights) on {inputs}"
            + (f", from {c.init}" if c.init else ""),
            **({"teacher": c.teacher} if c.teacher else {}),
            "steps": f"{steps:,} of {c.batch_size:,} items, by {c.optimizer} at a learning rate of {c.lr:.3g}",
            "hardware": f"{utils.world_size()} x {self._device.type} in {self._precision}",
            "folder": f"{self.folder}, where {folder.SETTINGS} has all the settings",
            "monitor": "off",
        }
        if knn:
            sample = f"{len(knn.queries):,} queries in a bank of {len(knn.bank):,}"
            lines["monitor"] = f"kNN of {sample}; always guessing the largest class gives {knn.guess():.1f}%"
        console.print0("\n".join(f"{name:9}{text}" for name, text in lines.items()))
        if self._state.step:
            console.print0(f"Resuming after step {self._state.step:,}")

    def _conclude(self) -> None:
        experiment = self._experiment
        if skipped := set().union(*distributed.gather_objects(unreadable_below(experiment.dataset.train.root))):
            console.print0(f"{len(skipped):,} unreadable files were skipped, and are named above")
        console.print0(f"The checkpoint, metrics.jsonl and TensorBoard events are in {self.folder}")
        starts, path = self._starts(), self.folder / "checkpoint.pt"
        name = "the student" if self._config.teacher else "the new weights"
        end = Candidate(_at_size(name, self._config), self._backbone, self._config, path)
        teachers = self._candidates({TEACHER: "the teacher"}) if self._config.teacher else []
        labels = experiment.labelled, experiment.eval_data
        if not (starts and verdict.give(starts, end, *labels, self._args.workers, *teachers)):
            self._monitor.summarise(bool(experiment.dataset.classes), experiment.eval_data, bool(starts))


def _at_size(name: str, config: Config) -> str:
    return name if config.audio or config.own_input else f"{name} at {config.eval_size} px"
