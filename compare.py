"""One table and one plot of several runs. Runs that differ only in their seed share a row.

python compare.py runs/*
python compare.py runs/* --csv table.csv --plot curves.png
"""

import argparse
import io
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import checkpoints
import cli
import config as settings
import evaluations
import tables
import utils
from cli import UserError
from config import Config
from supervisor import Plan


class Measure(NamedTuple):
    """A column. Two figures share one only if all of this is equal."""

    name: str
    protocol: str = ""


_SECONDS = Measure("training, s")


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Config
    data: str  # the fingerprint of what it trained on
    step: int
    total_steps: int
    figures: dict[Measure, float]  # of its last step
    curve: list[tuple[int, float, float]]  # the monitor's (step, seconds, kNN accuracy)

    @property
    def finished(self) -> bool:
        return self.step == self.total_steps

    @property
    def experiment(self) -> dict[str, Any]:
        """All that defines it but the seed. Its data counts by content, as a folder may move."""
        in_use = self.config.in_use() | {"data": self.data}
        return {name: value for name, value in in_use.items() if name != "seed"}


def read_run(checkpoint: Path) -> Run:
    saved, folder = utils.load(checkpoint), checkpoint.parent
    if checkpoint.name != "checkpoint.pt" or not {"step", "data_fingerprint"} <= set(saved):
        raise UserError(f"{checkpoint} is not the checkpoint.pt of a run: give the folders that train.py wrote")
    config, data, step = checkpoints.saved_config(saved, checkpoint), saved["data_fingerprint"], saved["step"]
    lines = [line for line in evaluations.read_lines(folder / "metrics.jsonl") if line["step"] <= step]

    timed = [{"step": 0}, *(line for line in lines if "images_per_second" in line)]
    spans = ((b["step"] - a["step"]) * config.batch_size / b["images_per_second"] for a, b in pairwise(timed))
    seconds = dict(zip((line["step"] for line in timed), accumulate(spans, initial=0.0), strict=True))
    checks = [line for line in lines if "knn_top1" in line and line["step"] in seconds]

    figures = {_SECONDS: seconds[step]} if step in seconds else {}
    for last in (line for line in checks if line["step"] == step):
        budget = config.batch_size * next(line["step"] for line in checks if line["step"])  # sets the sample's size
        unrecorded = f"a sample for {budget:,} training images of {saved.get('eval_data') or data}"  # by format 1
        protocol = f"{_input(vars(config))}; {saved.get('monitor', unrecorded)}"
        for key, name in ("knn_top1", "monitor kNN"), ("probe_top1", "online probe"):
            figures |= {Measure(name, protocol): last[key]} if key in last else {}
    for result in evaluations.read(folder):  # a later one replaces an earlier one of the same protocol
        if result["step"] == step or result["initial"] or result["random_init"]:
            figures[_measure(result)] = result["top1"]

    total_steps = Plan.of(config, int(data.split()[0])).total_steps
    curve = [(line["step"], seconds[line["step"]], line["knn_top1"]) for line in checks]
    return Run(folder, config, data, step, total_steps, figures, curve)


def _input(facts: dict[str, Any]) -> str:
    if facts["method"] == "cpc":
        return f"{facts['sample_rate']} Hz"
    words = f"{facts['eval_size']} px of " + ("the whole" if facts["eval_whole"] else str(facts["eval_resize"]))
    words += f", pixel range {_short(facts['pixel_range'])}" if facts["pixel_range"] else ""
    return words + (", alpha ignored" if facts["ignore_alpha"] else "")


def _measure(result: dict[str, Any]) -> Measure:
    used = result["settings"]
    name = result["mode"] + (", untrained" if result["random_init"] else ", at the start" if result["initial"] else "")
    rest = {name: value for name, value in used.items() if name not in ("data", "test_data", "train_data", "input")}
    if used["label_fraction"] == 1:  # the seed then picks no labels, and is one more source of the spread
        del rest["seed"], rest["label_fraction"]
    words = [f"{name} {_short(value)}" for name, value in rest.items()]
    protocol = ", ".join([*words, _input(used["input"])])
    return Measure(name, f"{protocol}; labels of {used['train_data']}; tested on {used['test_data']}")


def group(runs: list[Run]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[repr(run.experiment)].append(run)
    return list(groups.values())


def differing_settings(groups: list[list[Run]]) -> dict[str, list[Any]]:
    """Each group's value of the settings that differ. Those that differ only with the method or recipe are implied."""
    firsts = [runs[0] for runs in groups]
    experiments, usual = [run.experiment for run in firsts], [_recipe(run.config) for run in firsts]
    columns = {}
    for name in vars(firsts[0].config):
        values = [experiment.get(name) for experiment in experiments]
        read_values = {value for value, run in zip(values, firsts, strict=True) if run.config.reads(name)}
        implied = all(value == recipe.get(name) for value, recipe in zip(values, usual, strict=True))
        if len(read_values) > 1 and (name in ("method", "recipe") or not implied):
            columns[name] = values
    if "data" in columns:
        names = [run.config.data for run in firsts]
        is_ambiguous = len(set(names)) < len(set(zip(names, columns["data"], strict=True)))
        columns["data"] = [f"{run.config.data} ({run.data})" if is_ambiguous else run.config.data for run in firsts]
    return columns or {"method": [firsts[0].config.method] * len(firsts)}


def _recipe(c: Config) -> dict[str, Any]:
    try:
        return settings.resolve(c.method, c.recipe, init=c.init).in_use()
    except UserError:  # a fork's
        return {}


def _short(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_short, value))
    return "" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def _titles(groups: list[list[Run]]) -> dict[Measure, str]:
    """The columns, in order. Those that would share a title get numbers."""
    found = dict.fromkeys(measure for runs in groups for run in runs if run.finished for measure in run.figures)
    measures = sorted(found, key=lambda measure: measure == _SECONDS)
    count, numbered = Counter(measure.name for measure in measures), Counter[str]()
    titles = {}
    for measure in measures:
        numbered[measure.name] += 1
        titles[measure] = measure.name + (f" ({numbered[measure.name]})" if count[measure.name] > 1 else "")
    return titles


def _figures(runs: list[Run], measure: Measure) -> list[float]:
    return [run.figures[measure] for run in runs if run.finished and measure in run.figures]


def _seeds(runs: list[Run]) -> str:
    return " ".join(f"{run.config.seed}{'' if run.finished else ' (unfinished)'}," for run in runs).rstrip(",")


def _cell(runs: list[Run], measure: Measure) -> str:
    values, finished = _figures(runs, measure), sum(run.finished for run in runs)
    if not values:
        return "not evaluated" if finished else "unfinished"
    digits = 0 if measure == _SECONDS and min(values) >= 10 else 1
    text = f"{statistics.mean(values):.{digits}f}"
    text += f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return text + (f" ({len(values)} of {len(runs)})" if len(values) < len(runs) else "")


def markdown(groups: list[list[Run]]) -> str:
    columns, titles = differing_settings(groups), _titles(groups)
    rows = [
        [*(_short(values[i]) for values in columns.values()), _seeds(runs), *(_cell(runs, each) for each in titles)]
        for i, runs in enumerate(groups)
    ]
    notes = [f"{title}: {measure.protocol}" for measure, title in titles.items() if measure.protocol]
    for runs in groups:
        seeds = Counter(run.config.seed for run in runs)
        for run in runs:
            if not run.finished:
                notes.append(f"{run.folder} is unfinished, at step {run.step:,} of {run.total_steps:,}, and left out")
            elif not set(run.figures) - {_SECONDS}:
                notes.append(f"{run.folder} is not evaluated: run linear_eval.py on it")
            if seeds[run.config.seed] > 1:
                notes.append(f"{run.folder} has the seed of another run in its row, so the deviation is too small")
    table = tables.as_markdown([*columns, "seeds", *titles.values()], rows)
    legend = "Top-1 accuracy in per cent, as the mean ± the standard deviation of the seeds."
    return "\n".join([table, "", legend, "", *(f"- {tables.escaped(note)}" for note in notes)]).rstrip()


def spreadsheet(groups: list[list[Run]]) -> bytes:
    columns, titles = differing_settings(groups), _titles(groups)
    header = [*columns, "runs", "seeds"]
    for title in titles.values():
        header += [title, f"{title}: deviation", f"{title}: runs", f"{title}: protocol"]
    rows: list[list[Any]] = [header]
    for i, runs in enumerate(groups):
        row = [values[i] for values in columns.values()]
        row = [value if isinstance(value, int | float) else tables.as_text(_short(value)) for value in row]
        row += [tables.as_text("; ".join(str(run.folder) for run in runs)), tables.as_text(_seeds(runs))]
        for measure in titles:
            values = _figures(runs, measure)
            mean = round(statistics.mean(values), 3) if values else ""
            deviation = round(statistics.stdev(values), 3) if len(values) > 1 else ""
            row += [mean, deviation, len(values), tables.as_text(measure.protocol)]
        rows.append(row)
    return tables.as_csv(rows)


def mean_curve(runs: list[Run]) -> np.ndarray:
    """(checks, 5): the step, the mean seconds, and the least, mean and greatest accuracy, at the shared steps."""
    points = defaultdict(list)
    for run in runs:
        for step, seconds, accuracy in run.curve:
            points[step].append((seconds, accuracy))
    shared = {step: np.array(values).T for step, values in sorted(points.items()) if len(values) == len(runs)}
    return np.array([(step, time.mean(), y.min(), y.mean(), y.max()) for step, (time, y) in shared.items()])


def plot(groups: list[list[Run]], suffix: str) -> bytes:
    figure = cli.extra("matplotlib.figure").Figure(figsize=(11, 4.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    columns = differing_settings(groups)
    monitors = {measure: title for measure, title in _titles(groups).items() if measure.name == "monitor kNN"}
    for i, runs in enumerate(groups):
        shown = {name: _short(values[i]) for name, values in columns.items() if values[i] is not None}
        label = ", ".join(value if name == "method" else f"{name} {value}" for name, value in shown.items())
        for measure, title in monitors.items():
            if not (checked := [run for run in runs if run.finished and measure in run.figures]):
                continue
            steps, seconds, low, mean, high = mean_curve(checked).T
            name = (label + (f": {title}" if len(monitors) > 1 else "")).replace("$", r"\$")
            for axes, x in (by_time, seconds), (by_step, steps):
                (line,) = axes.plot(x, mean, marker=".", label=name if axes is by_step else None)
                axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    if not monitors:
        raise UserError("no finished run has kNN checks to plot: leave --plot out, or train with labels to monitor by")
    by_step.set(xlabel="steps", ylabel="kNN accuracy, % (mean and range of the seeds)")
    by_time.set(xlabel="seconds of training")
    figure.legend(loc="outside right upper")
    picture = io.BytesIO()
    figure.savefig(picture, format=suffix, dpi=110)
    return picture.getvalue()


def compare(args: argparse.Namespace) -> None:
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {args.plot} has an unknown format: use .png, .svg or .pdf")
    cli.check_new_files(args.csv, args.plot)
    runs = []
    for path in {path.resolve(): path for path in args.runs}.values():
        if not path.exists() and path.with_name("metrics.jsonl").exists():
            cli.warn(f"{path.parent} is unfinished, with no checkpoint yet, and is left out")
        else:
            runs.append(read_run(path))
    if not runs:
        raise UserError("no run has a checkpoint yet: try again when one has")
    groups = group(runs)
    print(markdown(groups))
    if args.csv:
        utils.write_atomically(args.csv, spreadsheet(groups))
    if args.plot:
        utils.write_atomically(args.plot, plot(groups, args.plot.suffix.lower()[1:]))


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(__doc__, hardware=False)
    parser.add_argument("runs", type=cli.checkpoint, nargs="+", metavar="RUN", help="the folder of a run")
    parser.add_argument("--csv", type=Path, metavar="OUT.csv", help="also write the table for a spreadsheet")
    parser.add_argument("--plot", type=Path, metavar="OUT.png", help="plot the kNN monitor against steps and time")
    with cli.one_line_errors(out_of_memory="free some memory, as each checkpoint is opened whole"):
        compare(parser.parse_args(argv))


if __name__ == "__main__":
    main()
