"""What happens around the training loop: the checkpoint, the logs, the kNN check and stopping, all in one folder.

Every process makes the same calls, and only rank 0 prints and writes. Only a step that is logged waits for the device.
"""

import ast
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import timeit
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from importlib.util import resolve_name
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import filelock
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter
from torchvision.utils import save_image

import utils
from augment import to_device
from config import Config, Schedule, flag_of
from linear_eval import accuracy, embed, guessing, in_shards, shared_knn, zeroed
from loader import UNLABELLED, Data, TrainingBatches
from models import Method
from utils import LOCK, UserError, digest, gather, on_rank_zero, print0

FILES = ("checkpoint.pt", "settings.json", "code.json", "code.diff", "views.png", "metrics.jsonl", "evaluations.jsonl")
_OWN_TERMS = "step loss lr images_per_second embedding_std effective_rank knn_top1 probe_top1 probe_train_top1 diverged"
_COLLAPSE = "the embeddings have collapsed. If they stay so, lower --lr, or raise --momentum if the method has one"


class Stopped(SystemExit):
    """A run has saved and stopped on a signal. Its status is 128 plus the signal's number."""


def find_checkpoint(out: Path | None, resume: bool, given: dict[str, Any]) -> dict[str, Any] | None:
    """The checkpoint to resume from, if there is one. A run that never took a step is replaced by a new command."""
    if resume and not out:
        raise UserError("--resume continues the run in --out: give that folder too")
    if not (out and resume and (out / "checkpoint.pt").exists()):
        return None
    saved = utils.load_checkpoint(out / "checkpoint.pt")
    had = saved["config"]
    changed = [name for name in given if name != "data" and given[name] != had.get(name)]
    # A command that leaves out the run's data or its method is meant to resume it, and must not replace it.
    is_whole_command = all(name in given or had[name] == getattr(Config, name) for name in ("data", "method"))
    if changed and (saved["step"] or not is_whole_command):
        changes = ", ".join(f"{flag_of(name)} {given[name]} (it has {had.get(name)})" for name in changed)
        raise UserError(f"--resume cannot change the run to {changes}: drop that, or choose another --out")
    return None if changed else saved


def check_folder(out: Path, step: int, new_files: tuple[str, ...]) -> None:
    """Refuse a folder in which a run at this step, with these files to write, would destroy something."""
    path, was_a_runs = out / "checkpoint.pt", (out / LOCK).exists() and (out / "settings.json").exists()
    has_trained = any(line.get("step") for line in utils.read_lines(out / "metrics.jsonl"))
    if not path.exists() and (has_trained or any(out.glob("checkpoint-[0-9]*.pt"))):
        raise UserError(f"{out} holds a run whose checkpoint.pt is gone: put that back, or choose another --out")
    if not was_a_runs and (taken := [name for name in new_files if (out / name).exists()]):
        raise UserError(f"{out / taken[0]} exists already: add --resume to continue a run, or choose another --out")
    if path.exists() and utils.load_checkpoint(path, mapped=True).get("step") != step:
        raise UserError(f"{out} holds a run already: add --resume to continue it, or choose another --out")


class Run:
    """A context around the loop, which takes `batches()` and calls `record_step` after each."""

    def __init__(self, config: Any, data: Data, parts: Any, options: Namespace, saved: Any = None) -> None:
        """`parts` is what `train.build` returns, and `saved` the checkpoint to resume from."""
        self.config, self.data, self.options, self.is_new = config, data, options, not saved
        self.model, self.optimizer, self.scaler = parts
        self.backbone = self.model.get_submodule(self.model.evaluated_backbone)
        self.step, self.schedule = 0, Schedule.of(config, len(data.train))
        self.facts: dict[str, Any] = {"data_fingerprint": data.train.fingerprint()}  # saved beside the state
        self.probe = None
        if len(data.train.classes) > 1 and (data.train.labels != UNLABELLED).any() and not options.no_online_probe:
            self.probe = OnlineProbe(self.model, len(data.train.classes))
        if saved:
            self.restore(saved)
        self.facts["flags"] = self.facts.get("flags", options.flags)  # those that a fork has added
        self.facts["keep_every"] = options.keep_every or self.facts.get("keep_every")
        self.check_every = math.ceil(self.schedule.total_steps / 4)
        self.facts |= {} if options.eval_every is None else {"eval_every": options.eval_every}
        if "eval_every" in self.facts:
            self.check_every = round(self.facts["eval_every"] * self.schedule.steps_per_epoch)
        self.sample = self.knn_sample(data)
        self.signal, self._next_save, self._next_poll = 0, 0.0, 0  # what asks us to stop; a time; a step
        self.failure: Exception | None = None
        self._is_checking, self.device = False, utils.device_of(self.model)

    def is_finished(self) -> bool:
        return self.step == self.schedule.total_steps

    # The checkpoint. The data's order, the views and the schedules are functions of the step, so it needs no more.

    def state(self) -> dict[str, Any]:
        return self.facts | {
            "format_version": utils.FORMAT_VERSION,
            "config": asdict(self.config),
            "step": self.step,
            "schedule": asdict(self.schedule),
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "kept": self.model.saved_states | {name: thing.state_dict() for name, thing in self.model.kept.items()},
            "backbone": self.model.evaluated_backbone,
            "width": self.backbone.width,
            "has_read_labels": self.model.has_read_labels,
            **({"probe": self.probe.state()} if self.probe else {}),
        }

    def save(self) -> None:
        if epoch := self.epoch_to_keep():  # first, as a run that resumes from the next file never comes back here
            on_rank_zero(lambda: utils.save_tensors(self.folder / f"checkpoint-{epoch:04}.pt", self.state()))
        on_rank_zero(lambda: utils.save_tensors(self.folder / "checkpoint.pt", self.state()))

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["data_fingerprint"] != (now := self.facts["data_fingerprint"]):
            raise UserError(f"--data has changed, from {saved['data_fingerprint']} to {now}: restore it")
        self.facts = saved  # so that a caller's keys are saved again. The large ones are popped, to free their memory.
        self.step, self.schedule = saved["step"], Schedule(**saved["schedule"])
        utils.load_state(self.model, saved.pop("model"))
        self.optimizer.load_state_dict(saved.pop("optimizer"))
        if saved.get("scaler"):  # empty unless the run was in fp16
            self.scaler.load_state_dict(saved["scaler"])
        if self.probe and "probe" in saved:
            self.probe.restore(saved["probe"])
        self.model.has_read_labels = saved.get("has_read_labels", False)
        self.model.saved_states = saved.pop("kept", {})
        self.model.keep(**self.model.kept)  # loads those that it keeps already

    def epoch_to_keep(self) -> int:
        """The number of the epoch that ends with this step, if --keep-every wants its checkpoint; or else 0."""
        every, steps = self.facts["keep_every"], self.facts.get("kept_epoch_steps") or self.schedule.steps_per_epoch
        epoch = round(self.step / steps)
        return epoch if every and self.step == round(epoch * steps) and epoch % every == 0 else 0

    def _refuse_if_unsaved(self, first_steps: Any, thread: int, optimizer: Any, *arguments: Any) -> None:
        """An optimiser whose state lasts from step to step, and is in no checkpoint, would change a resumed run."""
        saved = self.optimizer, self.probe and self.probe.optimizer, *self.model.kept.values()
        if threading.get_ident() != thread or any(getattr(each, "state", None) is optimizer.state for each in saved):
            return
        if first_steps.setdefault(optimizer, self.step) != self.step and any(optimizer.state.values()):
            kind = type(optimizer).__name__
            raise UserError(f"a second optimiser, {kind}, would not be saved: add model.keep(second=that_optimiser)")

    # The steps.

    def batches(self) -> Iterator[tuple[int, list[Tensor], Tensor, Tensor]]:
        """Each remaining step's number; and this process's views, their rows in the data, and their labels."""
        if self.was_complete:
            return
        self.start_watching()
        c, steps, device = self.config, range(self.step, self.schedule.total_steps), self.device
        shard, policies = utils.my_rows(c.batch_size), self.model.view_policies(c)
        loader = TrainingBatches(self.data.train, c, shard, policies, self.options.compile, self.model.sample_rows)
        batches = self._open.enter_context(closing(loader(steps, device, self.options.workers)))
        upcoming: Any = next(batches, None)
        for step in steps:
            if self.failure:  # between two polls
                raise self.failure
            views, rows = upcoming
            with self.stopping_if_it_fails():  # a step early, so that all processes can still save and stop together
                upcoming = next(batches, None)
            items, self._labels = to_device(np.stack([rows, self.data.train.labels.numpy()[rows]]), device)
            self._step_began = time.monotonic()
            if self.probe:  # in a long run, it learns from only some of the steps
                self.probe.is_listening = step % min(8, 1 + steps.stop // 2000) == 0
            yield step, views, items, self._labels

    def record_step(self, loss: Tensor, lr: float) -> None:
        self.step += 1
        next(self._sharing, None)
        self.monitor.count(loss, self.probe.learn(self._labels, lr / self.config.lr) if self.probe else None)
        with self.stopping_if_it_fails():
            self.monitor.bar.update()

        save_due, stop_signal = self.poll() if self.step >= self._next_poll else (0, 0)
        stops = stop_signal > 0 and not self.is_finished()
        saves = save_due or stops or self.is_finished() or self.is_check_due() or self.epoch_to_keep()
        if saves or self.step % (self.options.log_every or self.monitor.usual_interval) == 0:
            metrics = self.monitor.training_metrics(self.step) | {"lr": lr}
            may_recover = self.scaler.get_scale() > 1  # from an fp16 overflow, while the scale can still fall
            if not (is_finite(self.model) and (math.isfinite(metrics["loss"]) or may_recover)):
                self.log({"diverged": 1})
                raise UserError(f"the loss is not finite by step {self.step}, so nothing more is saved: lower --lr")
            if saves:
                self.save()
                self._next_save = time.monotonic() + self.options.save_every
            self.log(metrics | (self.check() if self.is_check_due() and not stops else {}))

        failures = utils.gather_objects(self.failure) if stops or self.is_finished() else []
        if stops and any(failures):
            print0(f"Stopped and saved at step {self.step:,}.")
        if stops or any(failures):
            raise next(filter(None, failures), Stopped(128 + stop_signal))

    def poll(self) -> tuple[int, int]:
        """Whether a save is due, and any signal, as all the processes agree. Quick steps ask only once in twenty."""
        if self._launcher and os.getppid() != self._launcher:  # torchrun dies of SIGUSR1, and passes nothing on
            self.signal = self.signal or signal.SIGTERM
        can_wait = utils.world_size() > 1 and self.data.train.in_memory(self.config) is not None  # a file can fail
        is_slow, is_due = time.monotonic() - self._step_began > 0.05, time.monotonic() >= self._next_save
        save_due, stop_signal, is_urgent = utils.maxima(is_due, self.signal, is_slow or not can_wait)
        self._next_poll = self.step + (1 if is_urgent else 20)
        return save_due, stop_signal

    def share_the_cores(self) -> Iterator[None]:
        """Take one thread for each free core. One that had to share its core would keep all the others waiting."""
        most, is_ours = torch.get_num_threads(), self.device.type == "cpu" and "OMP_NUM_THREADS" not in os.environ
        self._open.callback(torch.set_num_threads, most)
        for i, cores in enumerate(utils.free_cores() if is_ours and sys.platform == "linux" else []):
            torch.set_num_threads(max(1, min(most, int(cores + 0.35))) if i else most)
            next_look = time.monotonic() + 1
            yield
            while time.monotonic() < next_look:
                yield

    def log(self, metrics: dict[str, float]) -> None:
        self.lines.append({"step": self.step} | {name: x for name, x in metrics.items() if math.isfinite(x)})
        with self.stopping_if_it_fails():
            self.monitor.write(self.lines[-1])

    def start_watching(self) -> None:
        for number in utils.stop_signals() if threading.current_thread() is threading.main_thread() else []:
            handler = signal.getsignal(number)  # None if it is not Python's, and so could not be put back
            if handler is not None and (number.name, handler) != ("SIGHUP", signal.SIG_IGN):  # as under nohup
                signal.signal(number, self._on_signal)
                self._open.callback(signal.signal, number, handler)
        self._launcher = os.getppid() if torch.distributed.is_torchelastic_launched() else None
        refuse = partial(self._refuse_if_unsaved, WeakKeyDictionary(), threading.get_ident())
        self._open.enter_context(register_optimizer_step_pre_hook(refuse))
        self.monitor = Monitor(self.folder, self.model, self.config.batch_size, self.step, self.schedule.total_steps)
        self._open.callback(self.monitor.close)
        self._sharing = self.share_the_cores()
        if self.lacks_its_check():  # the one before training, or one that was cut short
            if self.device.type == "cpu" and (hours := self.least_seconds() / 3600) > 0.2:  # so the check is long too
                advice = ". For a CPU, use --recipe speedrun or quick" if hours > 24 else ""
                print0(f"{'time':9}at least {hours:,.1f} hours more of training{advice}")
            self.log(self.check())

    def least_seconds(self) -> float:
        """A guess at the rest of the run, from a few images. A step costs at least three passes over its views."""
        c, some = self.config, self.sample.train[: max(2, min(32, 2**18 // self.config.eval_size**2))]
        pass_seconds = 0.0
        for batch, rows in itertools.islice(some.plain_batches(c, self.device, workers=0), 1):
            with torch.no_grad(), utils.autocast(self.device, self.options.precision):
                pass_seconds = min(timeit.repeat(partial(self.backbone.eval(), *batch), number=1, repeat=2)) / len(rows)
            self.backbone.train()
        views = sum((policy.size / c.eval_size) ** 2 for policy in self.model.view_policies(c)) * c.batch_size
        return 3 * pass_seconds * views / utils.world_size() * (self.schedule.total_steps - self.step)

    def _on_signal(self, number: int, frame: Any) -> None:
        self.signal = number
        if self._is_checking and utils.world_size() == 1:  # which can take minutes, and comes after a save
            raise Stopped(128 + number)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C ends the run at once

    @contextmanager
    def stopping_if_it_fails(self) -> Iterator[None]:
        """For what can fail in one process alone: reading a file, or writing to an output that has been closed."""
        try:
            yield
        except Exception as error:
            self.failure, self.signal = self.failure or error, self.signal or signal.SIGTERM

    # The kNN check, which changes no weight.

    def knn_sample(self, data: Data) -> Any:
        """A bank and queries: half as many images as are trained on between two checks, which costs under a tenth."""
        bank, queries, rng = data.train.labelled(), data.test, np.random.default_rng(0)
        if not (self.check_every and len(bank) and len(queries := queries.of_the_classes_in(bank))):
            return None
        budget = min(self.check_every, self.schedule.total_steps) * self.config.batch_size // 2
        fraction = min(max(budget, 200), 60_000) / (len(bank) + len(queries))
        bank, queries = (each.some(math.ceil(fraction * len(each)), rng) for each in (bank, queries))
        self.facts["monitor"] = f"bank of {bank.fingerprint(True)}; queries of {queries.fingerprint(True)}"
        self.facts["guess"] = guessing(bank.labels, queries.labels)
        return Data(bank, queries)

    def is_check_due(self) -> bool:
        return bool(self.sample) and (self.step % self.check_every == 0 or self.is_finished())

    def lacks_its_check(self) -> bool:
        return self.is_check_due() and not any(line["step"] == self.step for line in self.lines)

    @torch.no_grad()
    def check(self) -> dict[str, float]:
        """The accuracies of the kNN vote and of the online probe."""
        how = self.config, self.options.workers, self.options.precision
        with utils.replacing(self, {"_is_checking": True}):
            if self.signal and not self.is_finished():  # it came since the last poll
                self._on_signal(self.signal, None)
            bank, bank_features = in_shards(embed, self.backbone, self.sample.train, *how)
            queries, features = in_shards(embed, self.backbone, self.sample.test, *how)
        if not (len(bank) and len(queries)):  # no file could be read, which is no reason to end the training
            return {}
        scores = {"knn_top1": shared_knn(features, bank_features, bank.labels, len(bank.classes))}
        if self.probe and self.probe.weight.any() and bank.classes == self.data.train.classes:
            scores["probe_top1"] = self.probe(features)
        return {name: accuracy(each, queries.labels) for name, each in scores.items()}

    # The folder.

    def __enter__(self) -> Self:
        with ExitStack() as self._open:
            self.folder: Path = self.options.out or on_rank_zero(lambda: _new_folder(self.config.method))
            self.lines: list[dict[str, Any]] = on_rank_zero(self.claim_folder)  # those of metrics.jsonl
            self.was_complete = self.is_finished() and not self.lacks_its_check()
            if not self.was_complete:
                print0("\n".join(f"{name:9}{text}" for name, text in self.summary().items()))
                on_rank_zero(self.write_first_files)
            self._open = self._open.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._open.close()
        if isinstance(error, Stopped):
            print0(f"Stopped and saved at step {self.step:,}.\nTo go on, add: --out {self.folder} --resume")
        elif self.was_complete:
            print0(f"The run in {self.folder} has finished already, and stays as it is")
        elif not error and (checks := [line["knn_top1"] for line in self.lines if "knn_top1" in line]):
            print0(f"kNN accuracy: {checks[0]:.1f}% before, {checks[-1]:.1f}% after")
            if checks[-1] < checks[0]:
                views = "lower --jitter and --gray-prob if that is a colour, --flip-prob if a side, or raise --min-crop"
                utils.warn(f"this run ended below its start. Its views may hide the label: {views}")

    def claim_folder(self) -> list[dict[str, Any]]:
        """Lock it, and return the lines of metrics.jsonl that still hold. Later steps will run again."""
        if self.is_new and not (self.folder / LOCK).exists():  # before the lock marks it as a run's
            check_folder(self.folder, 0, FILES)
        self._open.enter_context(locked(self.folder))
        check_folder(self.folder, self.step, FILES if self.is_new else ())
        return [x for x in utils.read_lines(self.folder / "metrics.jsonl") if self.step and x["step"] <= self.step]

    def write_first_files(self) -> None:
        for name in FILES if self.is_new else ():
            (self.folder / name).unlink(missing_ok=True)
        if not (self.folder / "settings.json").exists():
            settings = asdict(self.config) | self.facts["flags"]
            (self.folder / "settings.json").write_text(json.dumps(settings, indent=2) + "\n")
        self.record_code()
        utils.save_tensors(self.folder / "checkpoint.pt", self.state())
        metrics = "".join(json.dumps(line) + "\n" for line in self.lines)
        utils.write_atomically(self.folder / "metrics.jsonl", metrics.encode())
        if not (self.folder / "views.png").exists():
            self.draw_views()

    def draw_views(self) -> None:
        """The first images of the run, each above its views."""
        c, cpu, policies = self.config, torch.device("cpu"), self.model.view_policies(self.config)
        first = TrainingBatches(self.data.train, c, slice(12), policies, order=self.model.sample_rows)
        ((views, rows),) = first(range(1), cpu, 0)
        plain = torch.cat([x for (x,), _ in self.data.train[rows].plain_batches(c, cpu, 0)])
        tiles = torch.cat([F.interpolate(x, max(64, c.eval_size), mode="nearest-exact") for x in (plain, *views)])
        mean, std = torch.tensor([c.mean, c.std])[:, :, None, None]
        save_image(tiles * std + mean, self.folder / "views.png", nrow=len(rows), pad_value=1)

    def code_hashes(self) -> dict[str, str]:
        """The flat program, and the files of the model's classes."""
        kinds = {kind for part in (*self.model.modules(), self.scaler) for kind in type(part).__mro__}
        return hashes_of(*(kind.__module__ for kind in kinds))  # the scaler's is train.py, which imports the rest

    def record_code(self) -> None:
        """Write the code's hashes, and its difference from the commit. Other code on resuming gets further files."""
        hashes, earlier = self.code_hashes(), self.facts.get("code") or "unrecorded"
        if earlier.endswith(now := digest(hashes)):
            return
        self.facts["code"], stem = (f"{earlier}, then {now}", f"code-{self.step}") if self.step else (now, "code")
        if self.step:
            utils.warn(f"the run goes on with other code than before: {now}, after {earlier}")
        tracked = _git("ls-files").splitlines()
        commit = "models.py" in tracked and _git("rev-parse", "--verify", "HEAD").strip()
        record = {"hash": now, "commit": commit or None, "files": hashes}
        (self.folder / f"{stem}.json").write_text(json.dumps(record, indent=2) + "\n")
        if commit:
            diff = "diff", "--no-ext-diff", "--no-color", "--relative"
            ours = (name for name in hashes if name.startswith("methods/"))  # a script may hold a secret
            new = "".join(_git(*diff, "--no-index", os.devnull, name) for name in ours if name not in tracked)
            (self.folder / f"{stem}.diff").write_text(_git(*diff, "HEAD", "--", "twoview", *hashes) + new, "utf-8")

    def summary(self) -> dict[str, str]:
        c, train, millions = self.config, self.data.train, sum(w.numel() for w in self.backbone.parameters()) / 1e6
        sizes = " + ".join(str(policy.size) for policy in self.model.view_policies(c))
        place, steps = "streamed" if train.pixels is None else "in memory", self.schedule.total_steps
        lines = {
            "data": f"{train.title}: {len(train):,} training items, {place}",
            "method": f"{c.method}, with the {c.recipe} recipe and seed {c.seed}",
            "network": f"{c.arch} ({millions:.1f} million weights) on views of {sizes} px",
            "steps": f"{steps:,} of {c.batch_size:,} items, by {c.optimizer} at a learning rate of {c.lr:.3g}",
            "hardware": f"{utils.world_size()} x {self.device.type} in {self.options.precision}",
            "folder": f"{self.folder}" + (f", resuming after step {self.step:,}" if self.step else ""),
        }
        if sample := self.sample:
            lines["monitor"] = f"kNN of {len(sample.test):,} queries in a bank of {len(sample.train):,}"
            lines["monitor"] += f"; always guessing the largest class gives {self.facts['guess']:.1f}%"
        return lines


class Monitor:
    """The progress bar, metrics.jsonl and TensorBoard. It collects each step's terms without waiting for the device."""

    def __init__(self, folder: Path, model: Method, batch_size: int, step: int, total_steps: int) -> None:
        self.folder, self.model, self.batch_size = folder, model, batch_size
        self.usual_interval = 100 if utils.device_of(model).type == "cuda" else 20  # a log costs a small network's step
        self.terms: dict[str, list[Tensor]] = defaultdict(list)  # since the last log
        self.embeddings: Tensor | None = None  # of the latest step
        self.warnings: set[Any] = set()  # of the latest log
        self.board = SummaryWriter(str(folder), purge_step=step and step + 1) if utils.rank() == 0 else None
        self.bar = utils.progress(delay=0, initial=step, total=total_steps, desc="training", unit="step")
        self._clock = time.perf_counter()
        # The last of these to run in a step gives the embeddings, whether a method calls the encoder or its parts.
        for network in getattr(model.encoder, "backbone", None), getattr(model.encoder, "head", None), model.encoder:
            if network is not None:
                network.register_forward_hook(self._keep_embeddings)

    def _keep_embeddings(self, network: nn.Module, inputs: Any, output: Any) -> None:
        if network.training:
            self.embeddings = (output[0] if isinstance(output, tuple) else output).detach()

    def count(self, loss: Tensor, probe_top1: Tensor | None = None) -> None:
        self.terms["loss"].append(loss)
        if probe_top1 is not None:
            self.terms["probe_train_top1"].append(probe_top1)
        for name, value in self.model.logged_terms:
            if name in _OWN_TERMS.split():
                raise UserError(f"the monitor logs {name} itself: give the method's term another name")
            self.terms[name].append(value)

    def training_metrics(self, step: int) -> dict[str, float]:
        """The mean of each term and the speed since the last log, and the signs of collapse."""
        metrics, n_images = {}, len(self.terms["loss"]) * self.batch_size
        each = [torch.stack(values).to(utils.device_of(self.model)) for values in self.terms.values()]
        means = iter(utils.all_reduce_mean(torch.cat(each)).tolist())  # of each term in each step
        for name, values in self.terms.items():
            finite = [x for x in itertools.islice(means, len(values)) if math.isfinite(x)]  # fp16 skips some steps
            metrics[name] = sum(finite) / len(finite) if finite else math.nan
        self.terms.clear()

        warnings: set[Any] = {self.model.diagnose(metrics)}
        if self.embeddings is not None and (z := gather(self.embeddings.float()).flatten(0, -2)).isfinite().all():
            metrics["embedding_std"], metrics["effective_rank"] = signs = spread(z)
            warnings.add(has_collapsed(*signs, *z.shape) and _COLLAPSE)
        for warning in filter(None, warnings - self.warnings):
            utils.warn(f"at step {step}, {warning}")
        self.warnings, then, self._clock = warnings, self._clock, time.perf_counter()
        speed = n_images / (self._clock - then)  # which pays for the logs and the saves
        self.bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {speed:,.0f} images/s", refresh=False)
        return metrics | {"images_per_second": speed}

    def write(self, line: dict[str, Any]) -> None:
        if self.board:
            with open(self.folder / "metrics.jsonl", "a") as file:
                file.write(json.dumps(line) + "\n")
            for name in line.keys() - {"step"}:
                self.board.add_scalar(name, line[name], line["step"])
            self.board.flush()
        if "knn_top1" in line:
            self._clock = time.perf_counter()  # a check is no part of training
            probe = f", online probe {line['probe_top1']:.1f}%" if "probe_top1" in line else ""
            print0(f"step {line['step']:,}: kNN accuracy {line['knn_top1']:.1f}%{probe}")

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()


class OnlineProbe(nn.Linear):
    """A linear classifier on the detached features of each step's first view. It has no effect on the run.

    Every process gathers the global batch and takes the same step, so the probe needs no DistributedDataParallel.
    """

    mean: Tensor
    variance: Tensor

    def __init__(self, model: Any, n_classes: int) -> None:
        backbone = getattr(model.encoder, "backbone", None) or model.get_submodule(model.evaluated_backbone)
        super().__init__(backbone.width, n_classes)
        self.register_buffer("mean", torch.zeros(backbone.width))
        self.register_buffer("variance", torch.ones(backbone.width))
        self.optimizer = torch.optim.Adam(zeroed(self).to(utils.device_of(model)).parameters(), fused=True)
        self.steps, self.is_listening = 0, True
        self._seen: list[Tensor] = []  # what the backbone has put out in this step
        getattr(model.encoder, "feature_layer", backbone).register_forward_hook(torch.compiler.disable(self._keep))

    def _keep(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if layer.training and self.is_listening:
            x = (output[0] if isinstance(output, tuple) else output).detach()  # the features, before any tokens
            self._seen.append(x.mean(dim=1) if isinstance(layer, nn.GRU) else x)

    def forward(self, features: Tensor) -> Tensor:
        floor = 1e-4 * self.variance.mean() + 1e-12  # a feature that is nearly constant must not blow up
        return super().forward((features - self.mean) * (self.variance + floor).rsqrt())

    def learn(self, labels: Tensor, lr_fraction: float) -> Tensor | None:
        """Take a step on this batch. Returns the accuracy on it from before."""
        seen, self._seen = list(itertools.takewhile(lambda x: x.shape[1:] == self.mean.shape, self._seen)), []
        if sum(map(len, seen)) < len(labels):
            return None  # it was not listening, or the method does not call its backbone on whole images
        x = gather(torch.cat(seen)[: len(labels)].to(self.mean.dtype)).nan_to_num_(0, 0, 0)  # fp16 can overflow
        labels, self.steps = gather(labels), self.steps + 1
        variance, mean = torch.var_mean(x, dim=0)
        self.mean.lerp_(mean, max(0.1, 1 / self.steps))
        self.variance.lerp_(variance, max(0.1, 1 / self.steps))

        scores, n_labelled = self(x), (labels != UNLABELLED).sum()
        (F.cross_entropy(scores, labels, ignore_index=UNLABELLED, reduction="sum") / n_labelled.clamp(min=1)).backward()
        self.optimizer.param_groups[0]["lr"] = 0.2 / math.sqrt(self.in_features) * lr_fraction
        self.optimizer.step()
        self.optimizer.zero_grad()
        return 100 * (scores.argmax(dim=1) == labels).sum() / n_labelled

    def state(self) -> dict[str, Any]:
        return self.state_dict() | {"steps": self.steps, "optimizer": self.optimizer.state_dict()}

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["weight"].shape == self.weight.shape:  # or else the labels have other classes now, and it starts again
            self.load_state_dict(saved, strict=False)
            self.optimizer.load_state_dict(saved["optimizer"])
            self.steps = saved["steps"]


def spread(embeddings: Tensor) -> tuple[float, float]:
    """Two signs of collapse, for up to 256 of the (N, D) embeddings, after normalising them.

    The mean standard deviation of a dimension is near 1 / sqrt(D) when healthy, and near 0 if all are one point.
    The effective rank (exp of the entropy of the singular values) is near 1 if they lie on one line, which a
    final batch norm hides from the first figure.
    """
    rows = np.random.default_rng(0).permutation(len(embeddings))[:256]  # a stride would repeat images' views
    z = F.normalize(embeddings[rows].cpu().double(), dim=1)
    z -= z.mean(dim=0)
    # The squared singular values are the eigenvalues of the smaller Gram matrix. In float32, the roots of its rounding
    # errors would add up to a second dimension.
    gram = z @ z.T if len(z) < z.shape[1] else z.T @ z
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    fractions = singular / singular.sum().clamp(min=1e-12)
    return z.std(dim=0).mean().item(), torch.special.entr(fractions).sum().exp().item()


def has_collapsed(std: float, rank: float, N: int, D: int) -> bool:
    """One of the two signs is near its floor, or both have fallen far. A small batch or embedding caps the rank."""
    of_healthy, few = std * math.sqrt(D), min(N, D) / 8
    return of_healthy < 0.1 or rank < min(2, few) or (of_healthy < 0.4 and rank < min(5, few))


@torch.no_grad()
def is_finite(model: nn.Module) -> bool:
    tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]
    return bool(torch.stack(torch._foreach_norm(tensors, 1)).isfinite().all())


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """One live run has a folder to itself. The system frees the lock however this process ends."""
    out.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(out / LOCK, blocking=False, preserve_lock_file=True, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock)
        except filelock.Timeout:
            raise UserError(f"another run is training in {out}: stop it first, or choose another --out") from None
        except OSError as error:
            utils.warn(f"{out} cannot be locked ({error.strerror}), so take care to start only one run in it")
        yield


def _new_folder(method: str) -> Path:
    """runs/METHOD-1, or the next number that no other run has taken."""
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (folder := Path("runs", f"{method}-{number}")).mkdir(parents=True)
            break
    return folder


def hashes_of(*names: str, in_package: bool = False) -> dict[str, str]:
    """Of these modules' files and those that they import, but for libraries. The names tell nothing of any folder."""
    hashes, pending, seen = {}, [*names], set()
    stdlib = Path(sysconfig.get_path("stdlib")).resolve()
    while pending:
        module: Any = sys.modules.get(pending.pop())
        if (file := Path(getattr(module, "__file__", None) or "").resolve()) in seen or not file.is_file():
            continue
        seen.add(file)
        is_ours = file.is_relative_to(utils.PACKAGE) or file.parent in (utils.TOP, utils.TOP / "methods")
        is_flat = file.parent.name == "methods" or (file.parent == utils.TOP and file.stem in utils.TOP_FILES)
        is_library = file.is_relative_to(stdlib) or {"site-packages", "dist-packages"} & {*file.parts}
        is_package = file.is_relative_to(utils.PACKAGE) and not is_flat
        is_skipped = file.suffix != ".py" or file == utils.PACKAGE / "__init__.py"  # whose imports depend on the caller
        if (is_library and not is_ours) or is_skipped or is_package != in_package:
            continue
        name = file.relative_to(utils.TOP).as_posix() if file.is_relative_to(utils.TOP) else f".../{module.__name__}.py"
        hashes[name] = digest(source := file.read_text("utf-8", "replace"))
        pending += _imports(source, module.__package__)
    return dict(sorted(hashes.items()))


def _imports(source: str, package: str | None) -> Iterator[str]:
    with suppress(SyntaxError, ImportError):  # it may be in the middle of an edit
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (each.name for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield (parent := resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{parent}.{each.name}" for each in node.names)


def _git(*words: str) -> str:
    with suppress(OSError):  # there is no git
        return subprocess.run(["git", *words], cwd=utils.TOP, capture_output=True).stdout.decode(errors="replace")
    return ""
