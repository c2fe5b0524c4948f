"""Reading finished runs for `compare.py`, and finding which of them are one experiment."""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import Any

from twoview.console import short
from twoview.evaluation.verdict import VERDICT
from twoview.full_config import FullConfig, resolve
from twoview.training import code
from twoview.weights.checkpoint import open_checkpoint
from utils import UserError, read_lines


@dataclass(frozen=True)
class Measure:
    """A column. Two figures share one only if their name and their protocol are equal."""

    name: str
    protocol: str = ""
    data: str = field(default="", compare=False)  # the name of an evaluation's data, which may have moved
    details: tuple[str, ...] = field(default=(), compare=False)  # the parts of the protocol that a heading may show


Figures = dict[Measure, dict[int, float]]  # for each draw of the labels
_NETWORK = ["arch", "arch_config", "small_stem", "zero_init_residual", "patch_size", "mean", "std", "interpolation"]
_NETWORK += ["networks.py", "your backbone"]  # of the code
SECONDS = Measure("training, s")
MONITORED = {"knn_top1": "monitor kNN", "probe_top1": "online probe"}  # the accuracies on the monitor's sample


@dataclass(frozen=True)
class RunSummary:
    folder: Path
    config: FullConfig
    data: str  # the fingerprint of what it trained on
    code: str | None  # its hash, which earlier releases did not record
    package_code: str | None
    fork_settings: dict[str, Any]
    step: int
    total_steps: int
    diverged: bool
    verdict: str | None
    figures: Figures  # of its last step
    untrained: Figures  # of its network before training
    guesses: dict[Measure, float]  # what always naming the largest class scores in those
    curves: dict[str, list[tuple[int, float, float]]]  # (step, seconds, value) for each logged term
    is_untrained: bool = False  # it stands for that network

    @property
    def finished(self) -> bool:
        return self.step == self.total_steps

    @property
    def state(self) -> str:
        return "finished" if self.finished else "diverged" if self.diverged else "unfinished"

    @property
    def experiment(self) -> dict[str, Any]:
        """All that defines it but the seed and the labels, which have columns. Its data counts by content.

        Its code may read any setting, so one that is meant for other methods counts too, unless it is the default.
        """
        c = self.config
        unread = {name: x for name, x in vars(c).items() if self.code and not c.reads(name)}
        others = {name: x for name, x in unread.items() if x != getattr(type(c), name)}
        in_use = c.in_use() | others | self.fork_settings | {"data": self.data, "code": self.code}
        in_use |= {"package": self.package_code}
        return {name: value for name, value in in_use.items() if name not in ("seed", "label_fraction")}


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

    figures: Figures = {SECONDS: {0: seconds[step]}} if step in seconds else {}
    guesses: dict[Measure, float] = {}
    for last in (line for line in checks if line["step"] == step):
        budget = config.batch_size * next(line["step"] for line in checks if line["step"])  # sets the sample's size
        unrecorded = f"a sample for {budget:,} training images of {saved.eval_data or data}"  # by format 1
        protocol = f"{_input(vars(config))}; {saved.monitor or unrecorded}"
        for key, name in MONITORED.items():
            figures |= {Measure(name, protocol): {0: last[key]}} if key in last else {}
            guesses |= {} if saved.guess is None else {Measure(name, protocol): saved.guess}
    facts = json.loads((folder / VERDICT).read_bytes()) if (folder / VERDICT).exists() else {}
    figures |= _of_verdict(facts, f"{_input(vars(config))}; {saved.eval_data or data}")
    learnt = getattr(config, "label_fraction", 1)
    figures = figures if learnt == 1 else {}  # those are for the row's run on all the labels
    untrained: Figures = {}
    for result in read_lines(folder / "evaluations.jsonl"):  # a later one replaces an earlier one of the same protocol
        is_a_row = result["random_init"] and result.get("features") != "projection"
        if result["step"] == step or result["initial"] or result["random_init"]:
            measure = _measure(result, is_a_row, config.data, 1 if result["random_init"] else learnt)
            (untrained if is_a_row else figures).setdefault(measure, {})[result["settings"]["seed"]] = result["top1"]
            guesses |= {measure: result["guess"]} if "guess" in result else {}

    curves = defaultdict(list)
    for line in (line for line in lines if line["step"] in seconds):
        for name in line.keys() - {"step"}:
            curves[name].append((line["step"], seconds[line["step"]], line[name]))
    progress = step, saved.schedule.total_steps, diverged, facts.get("verdict")
    forks = saved.code, saved.package_code, saved.fork_settings | (saved.flags or {})
    return RunSummary(folder, config, data, *(*forks, *progress), figures, untrained, guesses, dict(curves))


def _of_verdict(facts: dict[str, Any], data: str) -> Figures:
    """Its linear probe, with the initial weights beside the new ones."""
    if not {"linear probe", "n_test"} <= set(facts):
        return {}
    protocol, probe = f"balanced accuracy on {facts['n_test']:,} items; {data}", facts["linear probe"]
    return {Measure(f"verdict, {when}", protocol): {0: probe[when]} for when in ("before", "after")}


def _input(facts: dict[str, Any]) -> str:
    if facts["method"] == "cpc":
        return f"{facts['sample_rate']} Hz"
    words = f"{facts['eval_size']} px of " + ("the whole" if facts.get("eval_whole") else str(facts["eval_resize"]))
    words += f", pixel range {short(facts['pixel_range'])}" if facts.get("pixel_range") else ""
    return words + (", alpha ignored" if facts.get("ignore_alpha") else "")


def _measure(result: dict[str, Any], is_a_row: bool, its_data: str, learnt: float) -> Measure:
    """`learnt` is the fraction of `its_data`'s labels that the backbone has learnt from."""
    used, fraction = result["settings"], result["settings"]["label_fraction"]
    name = [result["mode"], *["projection"] * (result.get("features") == "projection")]
    name += [] if is_a_row else ["untrained"] if result["random_init"] else ["at the start"] * result["initial"]
    name += [f"{100 * fraction:g}% of the labels"] * (fraction < 1)
    name += [f"after training on {100 * learnt:g}%"] * (learnt < 1 and used["data"] != its_data)
    others = "data", "test_data", "train_data", "input", "seed", "label_fraction", "batch_norm"
    rest = {name: value for name, value in used.items() if name not in others}
    rest |= {"epochs": 10} if rest.get("epochs", 0) is None else {}  # as format 3 recorded fine-tuning's default
    details = (*(f"{name} {short(value)}" for name, value in sorted(rest.items())), _input(used["input"]))
    labels = used["train_data"] if fraction == 1 else used["train_data"].partition(",")[0]  # whichever were drawn
    protocol = f"{', '.join(details)}; labels of {labels}; tested on {used['test_data']}"
    data = Path(used["data"].removeprefix("imagefolder:")).name.removesuffix(".npz")
    return Measure(", ".join(name), protocol, data, details)


def group(runs: list[RunSummary], ignore_code: bool = False) -> list[list[RunSummary]]:
    """The rows. The package's code counts only if it has several versions, so that flat runs pool with its runs."""
    has_versions = len({run.package_code for run in runs} - {None}) > 1 and not ignore_code
    groups, untrained = defaultdict(list), defaultdict[str, dict[int, RunSummary]](dict)
    for run in runs:
        files = {} if ignore_code else next(iter(code.files_of(run.folder)), {})
        run = replace(run, code="ignored" if ignore_code else run.code)
        run = replace(run, package_code=run.package_code if has_versions else None)
        groups[repr(run.experiment)].append(run)
        if run.untrained:  # the runs of one seed begin with the same network, whatever their method
            network = [vars(run.config).get(name, files.get(name)) for name in _NETWORK]
            first = replace(run, figures={}, step=run.total_steps, verdict=None, curves={}, is_untrained=True)
            figures = untrained[repr(network)].setdefault(run.config.seed, first).figures
            figures |= {measure: figures.get(measure, {}) | draws for measure, draws in run.untrained.items()}
    return [*(list(seeds.values()) for seeds in untrained.values()), *groups.values()]


def differing_settings(groups: list[list[RunSummary]]) -> dict[str, list[Any]]:
    """Each group's value of the settings that differ."""
    untrained, firsts = ([runs[0] for runs in groups if runs[0].is_untrained == kind] for kind in (True, False))
    columns = _differing_settings(firsts)
    if not untrained:
        return columns
    labels = ["untrained" + f", as {run.folder.as_posix()} began" * (len(untrained) > 1) for run in untrained]
    columns = {name: [None] * len(untrained) + values for name, values in columns.items() if name != "method"}
    return {"method": labels + [run.config.method for run in firsts]} | columns


def _differing_settings(firsts: list[RunSummary]) -> dict[str, list[Any]]:
    """Those that differ only with the method or the recipe are implied."""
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
            is_shown = [name != "epochs" or not run.config.max_steps for run in firsts]
            columns[name] = [value if shown else None for value, shown in zip(values, is_shown, strict=True)]
    if _code_differs(firsts):
        columns["code"] = ["+".join(filter(None, (run.code, run.package_code))) or "unrecorded" for run in firsts]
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
    if runs[0].code == "ignored":
        return False
    versions = {(run.config.method, run.code) for run in runs}
    if len(versions) > len({method for method, _ in versions}) or len({run.code is None for run in runs}) > 1:
        return True
    shared = code.differing_files([run.folder for run in runs], shared_only=True)
    return bool(shared) or any(run.package_code for run in runs)


def _recipe(c: FullConfig) -> dict[str, Any]:
    try:
        return resolve(c.method, c.recipe, init=c.init, teacher=c.teacher).in_use()
    except UserError:  # a fork's
        return {}
