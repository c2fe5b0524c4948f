"""Reading finished runs for `compare.py`, and finding which of them are one experiment."""

import json
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from twoview import console
from twoview.console import short
from twoview.evaluation.verdict import VERDICT
from twoview.full_config import FullConfig
from twoview.training import code, settings
from twoview.weights.checkpoint import open_checkpoint
from utils import UserError, read_lines


class Measure(NamedTuple):
    """A column. Two figures share one only if all of this is equal."""

    name: str
    protocol: str = ""


SECONDS = Measure("training, s")
MONITORED = {"knn_top1": "monitor kNN", "probe_top1": "online probe"}  # the accuracies on the monitor's sample


@dataclass(frozen=True)
class RunSummary:
    folder: Path
    config: FullConfig
    data: str  # the fingerprint of what it trained on
    code: str | None  # its hash, which earlier releases did not record
    fork_settings: dict[str, Any]
    step: int
    total_steps: int
    diverged: bool
    verdict: str | None
    figures: dict[Measure, float]  # of its last step
    guesses: dict[Measure, float]  # what always naming the largest class scores in those
    curves: dict[str, list[tuple[int, float, float]]]  # (step, seconds, value) for each logged term

    @property
    def finished(self) -> bool:
        return self.step == self.total_steps

    @property
    def state(self) -> str:
        return "finished" if self.finished else "diverged" if self.diverged else "unfinished"

    @property
    def experiment(self) -> dict[str, Any]:
        """All that defines it but the seed. Its data counts by content, as a folder may move.

        Its code may read any setting, so one that is meant for other methods counts too, unless it is the default.
        """
        c = self.config
        unread = {name: x for name, x in vars(c).items() if self.code and not c.reads(name)}
        others = {name: x for name, x in unread.items() if x != getattr(type(c), name)}
        in_use = c.in_use() | others | self.fork_settings | {"data": self.data, "code": self.code}
        return {name: value for name, value in in_use.items() if name != "seed"}


def read_run(checkpoint: Path) -> RunSummary:
    saved, folder = open_checkpoint(checkpoint), checkpoint.parent
    if checkpoint.name != "checkpoint.pt" or not saved.schedule:
        raise UserError(f"{checkpoint} is not the checkpoint.pt of a run: give the folders that train.py wrote")
    config, data, step = saved.config, str(saved.data_fingerprint), saved.step or 0
    lines = read_lines(folder / "metrics.jsonl")
    diverged, lines = any("diverged" in line for line in lines), [line for line in lines if line["step"] <= step]

    timed = [{"step": 0}, *(line for line in lines if "images_per_second" in line)]
    spans = ((b["step"] - a["step"]) * config.batch_size / b["images_per_second"] for a, b in pairwise(timed))
    seconds = dict(zip((line["step"] for line in timed), accumulate(spans, initial=0.0), strict=True))
    checks = [line for line in lines if "knn_top1" in line and line["step"] in seconds]

    figures = {SECONDS: seconds[step]} if step in seconds else {}
    guesses: dict[Measure, float] = {}
    for last in (line for line in checks if line["step"] == step):
        budget = config.batch_size * next(line["step"] for line in checks if line["step"])  # sets the sample's size
        unrecorded = f"a sample for {budget:,} training images of {saved.eval_data or data}"  # by format 1
        protocol = f"{_input(vars(config))}; {saved.monitor or unrecorded}"
        for key, name in MONITORED.items():
            figures |= {Measure(name, protocol): last[key]} if key in last else {}
            guesses |= {} if saved.guess is None else {Measure(name, protocol): saved.guess}
    facts = json.loads((folder / VERDICT).read_bytes()) if (folder / VERDICT).exists() else {}
    figures |= _of_verdict(facts, f"{_input(vars(config))}; {saved.eval_data or data}")
    for result in read_lines(folder / "evaluations.jsonl"):  # a later one replaces an earlier one of the same protocol
        if result["step"] == step or result["initial"] or result["random_init"]:
            figures[_measure(result)] = result["top1"]
            guesses |= {_measure(result): result["guess"]} if "guess" in result else {}

    curves = defaultdict(list)
    for line in (line for line in lines if line["step"] in seconds):
        for name in line.keys() - {"step"}:
            curves[name].append((line["step"], seconds[line["step"]], line[name]))
    progress = step, saved.schedule.total_steps, diverged, facts.get("verdict")
    return RunSummary(folder, config, data, saved.code, saved.fork_settings, *progress, figures, guesses, dict(curves))


def _of_verdict(facts: dict[str, Any], data: str) -> dict[Measure, float]:
    """Its linear probe, with the initial weights beside the new ones."""
    if not {"linear probe", "n_test"} <= set(facts):
        return {}
    protocol, probe = f"balanced accuracy on {facts['n_test']:,} items; {data}", facts["linear probe"]
    return {Measure(f"verdict, {when}", protocol): probe[when] for when in ("before", "after")}


def _input(facts: dict[str, Any]) -> str:
    if facts["method"] == "cpc":
        return f"{facts['sample_rate']} Hz"
    words = f"{facts['eval_size']} px of " + ("the whole" if facts.get("eval_whole") else str(facts["eval_resize"]))
    words += f", pixel range {short(facts['pixel_range'])}" if facts.get("pixel_range") else ""
    return words + (", alpha ignored" if facts.get("ignore_alpha") else "")


def _measure(result: dict[str, Any]) -> Measure:
    used = result["settings"]
    name = result["mode"] + (", untrained" if result["random_init"] else ", at the start" if result["initial"] else "")
    name += ", projection" if result.get("features") == "projection" else ""
    rest = {name: value for name, value in used.items() if name not in ("data", "test_data", "train_data", "input")}
    rest |= {"epochs": 10} if rest.get("epochs", 0) is None else {}  # as format 3 recorded fine-tuning's default
    if used["label_fraction"] == 1:  # the seed then picks no labels, and is one more source of the spread
        del rest["seed"], rest["label_fraction"]
    words = [f"{name} {short(value)}" for name, value in sorted(rest.items())]
    protocol = ", ".join([*words, _input(used["input"])])
    return Measure(name, f"{protocol}; labels of {used['train_data']}; tested on {used['test_data']}")


def group(runs: list[RunSummary]) -> list[list[RunSummary]]:
    groups = defaultdict(list)
    for run in runs:
        groups[repr(run.experiment)].append(run)
    return list(groups.values())


def differing_settings(groups: list[list[RunSummary]]) -> dict[str, list[Any]]:
    """Each group's value of the settings that differ. Those that differ only with the method or recipe are implied."""
    firsts = [runs[0] for runs in groups]
    experiments, usual = [run.experiment for run in firsts], [_recipe(run.config) for run in firsts]
    columns = {}
    for name in dict.fromkeys(name for run in firsts for name in vars(run.config) | run.fork_settings):
        values = [experiment.get(name) for experiment in experiments]
        methods = {run.config.method for value, run in zip(values, firsts, strict=True) if value is not None}
        is_a_forks = any(name in run.fork_settings for run in firsts)
        is_read = [is_a_forks or _reads(run.config, name, methods) for run in firsts]
        read_values = set(map(repr, compress(values, is_read)))
        implied = all(value == recipe.get(name) for value, recipe in zip(values, usual, strict=True))
        if len(read_values) > 1 and (name in ("method", "recipe", "init", "teacher") or not implied):
            columns[name] = values
    if _code_differs(firsts):
        columns["code"] = [run.code or "unrecorded" for run in firsts]
        columns["first run"] = [run.folder.as_posix() for run in firsts]  # a hash does not say whose edit it is
    if "data" in columns:
        names = [run.config.data for run in firsts]
        is_ambiguous = len(set(names)) < len(set(zip(names, columns["data"], strict=True)))
        columns["data"] = [f"{run.config.data} ({run.data})" if is_ambiguous else run.config.data for run in firsts]
    return columns or {"method": [firsts[0].config.method] * len(firsts)}


def _reads(c: FullConfig, name: str, methods: set[str]) -> bool:
    """`methods` are those of which some run has a value for this setting."""
    return c.method in methods or (name in vars(c) and c.reads(name))


def _code_differs(runs: list[RunSummary]) -> bool:
    """In more than that one method has a file of its own, which the method's name implies."""
    versions = {(run.config.method, run.code) for run in runs}
    if len(versions) > len({method for method, _ in versions}) or len({run.code is None for run in runs}) > 1:
        return True
    return bool(code.differing_files([run.folder for run in runs], shared_only=True))


def _recipe(c: FullConfig) -> dict[str, Any]:
    taught = {"teacher": c.teacher} if c.teacher else {}
    try:
        with console.quiet():
            return settings.of_recipe(c.method, c.recipe, init=c.init, **taught).in_use()
    except UserError:  # a fork's
        return {}
