"""`compare.py`'s table, spreadsheet and plot."""

import io
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from twoview import tables
from twoview.console import short, some
from twoview.extras import import_extra
from twoview.training import code
from twoview.training.comparison import MONITORED, SECONDS, Measure, RunSummary, differing_settings
from utils import UserError


def _titles(groups: list[list[RunSummary]]) -> dict[Measure, str]:
    """The columns, in order. A heading has what sets it apart: the data, parts of the protocol, or else a number."""
    found = dict.fromkeys(measure for runs in groups for run in runs if run.finished for measure in run.figures)
    measures, tests = sorted(found, key=lambda measure: measure == SECONDS), {each.data for each in found} - {""}
    titles = {each: f"{each.data}: {each.name}" if each.data and len(tests) > 1 else each.name for each in measures}
    for title in set(titles.values()):
        alike = [each for each in measures if titles[each] == title]
        for each in alike:
            titles[each] = ", ".join([title, *(x for x in each.details if any(x not in y.details for y in alike))])
    count, numbered = Counter(titles.values()), Counter[str]()
    for measure, title in titles.items():
        numbered[title] += 1
        titles[measure] += f" ({numbered[title]})" if count[title] > 1 else ""
    return titles


def _figures(runs: list[RunSummary], measure: Measure) -> list[float]:
    return [value for run in runs if run.finished for value in run.figures.get(measure, {}).values()]


def _draw(run: RunSummary) -> tuple[int, float]:
    """A supervised row has a run of each seed for each fraction of the labels."""
    return run.config.seed, 1 if run.is_untrained else getattr(run.config, "label_fraction", 1)


def _seeds(runs: list[RunSummary]) -> str:
    seeds = [f"{run.config.seed}{'' if run.finished else f' ({run.state})'}" for run in runs]
    return ", ".join(dict.fromkeys(seeds) if len({_draw(run)[1] for run in runs}) > 1 else seeds)


def _cell(runs: list[RunSummary], measure: Measure) -> str:
    if not (values := _figures(runs, measure)):
        if runs[0].is_untrained and not measure.data:  # a figure of training
            return ""
        return "not evaluated" if any(run.finished for run in runs) else " or ".join(sorted({x.state for x in runs}))
    digits = 0 if measure == SECONDS and min(values) >= 10 else 1
    text = f"{statistics.mean(values):.{digits}f}"
    text += f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    have = sum(run.finished and measure in run.figures for run in runs)
    most = max(Counter(_draw(run)[1] for run in runs).values())
    return text + (f" ({have} of {most})" if have < most else "")


def markdown(groups: list[list[RunSummary]]) -> str:
    columns, titles = differing_settings(groups), _titles(groups)
    rows = [
        [*(short(values[i]) for values in columns.values()), _seeds(runs), *(_cell(runs, each) for each in titles)]
        for i, runs in enumerate(groups)
    ]
    guesses = {m: f"; always guessing gives {x:.1f}" for runs in groups for run in runs for m, x in run.guesses.items()}
    notes = [f"{title}: {each.protocol}{guesses.get(each, '')}" for each, title in titles.items() if each.protocol]
    if "code" in columns and (files := code.differing_files([runs[0].folder for runs in groups])):
        notes.append(f"The code differs in {some(files, 12)}: see code.json and code.diff, or add --ignore-code")
    for runs in groups:
        seeds = Counter(map(_draw, runs))
        for run in runs:
            if not run.finished:
                notes.append(f"{run.folder} is {run.state}, at step {run.step:,} of {run.total_steps:,}, and left out")
            elif not set(run.figures) - {SECONDS}:
                notes.append(f"{run.folder} is not evaluated: run linear_eval.py on it")
            if seeds[_draw(run)] > 1:
                notes.append(f"{run.folder} has the seed of another run in its row, so the std is too small")
            if run.verdict:
                notes.append(f"{run.folder}: the verdict on its training is {run.verdict}")
    table = tables.as_markdown([*columns, "seeds", *titles.values()], rows)
    legend = "Top-1 accuracy in per cent, as the mean ± the standard deviation over the seeds and the draws of labels."
    return "\n".join([table, "", legend, "", *(f"- {tables.escaped(note)}" for note in notes)]).rstrip()


def spreadsheet(groups: list[list[RunSummary]]) -> bytes:
    columns, titles = differing_settings(groups), _titles(groups)
    header = [*columns, "runs", "seeds"]
    for title in titles.values():
        header += [title, f"{title}: deviation", f"{title}: runs", f"{title}: protocol"]
    rows: list[list[Any]] = [header]
    for i, runs in enumerate(groups):
        row = [values[i] for values in columns.values()]
        row = [value if isinstance(value, int | float) else tables.as_text(short(value)) for value in row]
        row += [tables.as_text("; ".join(str(run.folder) for run in runs)), tables.as_text(_seeds(runs))]
        for measure in titles:
            values = _figures(runs, measure)
            mean = round(statistics.mean(values), 3) if values else ""
            std = round(statistics.stdev(values), 3) if len(values) > 1 else ""
            row += [mean, std, len(values), tables.as_text(measure.protocol)]
        rows.append(row)
    return tables.as_csv(rows)


def mean_curve(runs: list[RunSummary], metric: str = "knn_top1") -> np.ndarray:
    """(points, 5): the step, the mean seconds, and the least, mean and greatest value, at the shared steps."""
    points = defaultdict(list)
    for run in runs:
        for step, seconds, value in run.curves[metric]:
            points[step].append((seconds, value))
    shared = {step: np.array(values).T for step, values in sorted(points.items()) if len(values) == len(runs)}
    return np.array([(step, time.mean(), y.min(), y.mean(), y.max()) for step, (time, y) in shared.items()])


def _curves(groups: list[list[RunSummary]], metric: str) -> Iterator[tuple[str, list[RunSummary]]]:
    """Each curve's label and its runs. Those whose monitors had other samples are kept apart."""
    columns, titles = differing_settings(groups), _titles(groups)
    monitors = {measure: title for measure, title in titles.items() if measure.name == MONITORED.get(metric)}
    for i, runs in enumerate(groups):
        shown = {name: short(values[i]) for name, values in columns.items() if values[i] is not None}
        label = ", ".join(value if name == "method" else f"{name} {value}" for name, value in shown.items())
        runs = [run for run in runs if run.finished and metric in run.curves]
        if len(monitors) < 2:
            yield label, runs
        else:
            for measure, title in monitors.items():
                yield f"{label}: {title}", [run for run in runs if measure in run.figures]


def plot(groups: list[list[RunSummary]], suffix: str, metric: str) -> bytes:
    if not (curves := [(label, runs) for label, runs in _curves(groups, metric) if runs]):
        logged = sorted({name for runs in groups for run in runs if run.finished for name in run.curves})
        fix = f"choose a --metric from {', '.join(logged)}" if logged else "leave --plot out"
        raise UserError(f"no finished run has {'kNN checks' if metric == 'knn_top1' else metric} to plot: {fix}")
    figure = import_extra("matplotlib.figure").Figure(figsize=(11, 4.2), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for label, runs in curves:
        steps, seconds, low, mean, high = mean_curve(runs, metric).reshape(-1, 5).T
        for axes, x in (by_time, seconds), (by_step, steps):
            (line,) = axes.plot(x, mean, marker=".", label=label.replace("$", r"\$") if axes is by_step else None)
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    title = "kNN accuracy, %" if metric == "knn_top1" else metric.replace("$", r"\$")
    by_step.set(xlabel="steps", ylabel=f"{title} (mean and range of the seeds)")
    by_time.set(xlabel="seconds of training")
    figure.legend(loc="outside right upper")
    image = io.BytesIO()
    figure.savefig(image, format=suffix, dpi=110)
    return image.getvalue()
