"""The pictures of the benchmarks. A list of folders is one experiment's seeds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from utils import read_lines

_TITLES = {"positive_wins": "pretext accuracy", "linear": "linear probe, %", "knn": "kNN, %"}


def matrix(pairs: dict[tuple[str, str], list[Path]], path: Path) -> None:
    """The linear probe's mean accuracy for each pair of augmentations, with the single ones on the diagonal."""
    names = list(dict.fromkeys(name for pair in pairs for name in pair))
    accuracies = np.zeros((len(names), len(names)))
    for pair, folders in pairs.items():
        i, j = map(names.index, pair)
        probes = [
            lines[0]["top1"] for lines in (read_lines(each / "evaluations.jsonl") for each in folders) if lines
        ]  # a diverged run has none
        accuracies[i, j] = accuracies[j, i] = np.mean(probes) if probes else np.nan
    figure = Figure(figsize=(4.4, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.imshow(accuracies, cmap="Blues")
    for (i, j), accuracy in np.ndenumerate(accuracies):
        colour = "white" if accuracy > 0.4 * np.nanmin(accuracies) + 0.6 * np.nanmax(accuracies) else "black"
        axes.text(j, i, f"{accuracy:.1f}", ha="center", va="center", color=colour, size=13)
    axes.set_xticks(range(len(names)), names)
    axes.set_yticks(range(len(names)), names)
    axes.set_title("SimCLR with one or two augmentations\nlinear probe, %", size=11)
    figure.savefig(path, dpi=90)


def curves(variants: dict[str, list[Path]], metrics: Sequence[str], path: Path) -> None:
    """A panel for each metric, with the mean and the range of the seeds."""
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, metric in zip(figure.subplots(1, len(metrics)), metrics, strict=True):
        for variant, folders in variants.items():
            logs = [read_lines(folder / "metrics.jsonl") for folder in folders]
            seeds = [{line["step"]: line[metric] for line in log if metric in line} for log in logs]
            steps = [step for step in seeds[0] if all(step in seed for seed in seeds)]
            values = np.array([[seed[step] for step in steps] for seed in seeds])
            (line,) = axes.plot(steps, values.mean(axis=0), label=variant)
            axes.fill_between(steps, values.min(axis=0), values.max(axis=0), color=line.get_color(), alpha=0.2, lw=0)
        axes.set(xlabel="step", title=_TITLES.get(metric, metric))
    _save_with_legend(figure, 3, path)


def by_epoch(logs: dict[str, dict[int, dict[str, float]]], ranges: dict[str, Any], path: Path) -> None:
    """The loss and the kNN accuracy of each named log. `ranges` has each metric's lows and highs, from epoch 1 on."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, (metric, (lows, highs)) in zip(figure.subplots(1, 2), ranges.items(), strict=True):
        for name, log in logs.items():
            axes.plot(list(log), [figures[metric] for figures in log.values()], "o-", markersize=4, label=name)
        axes.fill_between(range(1, len(lows) + 1), lows, highs, alpha=0.2, lw=0, label="public runs of its demo")
        _logarithmic(axes, "epoch", [1, 2, 5, 10, 50, 200], metric)
    _save_with_legend(figure, 3, path)


def race(results: dict[str, Any], path: Path) -> None:
    """Accuracy against minutes. Results whose names are the same up to a comma are joined by a line."""
    lines: dict[str, list[dict[str, float]]] = {}
    for name, result in results.items():
        if isinstance(result, dict) and "minutes" in result:
            lines.setdefault(name.split(",")[0], []).append(result)
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for axes, mode in zip(figure.subplots(1, 2, sharey=True), ("linear", "knn"), strict=True):
        for name, runs in lines.items():
            minutes, accuracies = zip(*sorted((run["minutes"], run[mode]) for run in runs), strict=True)
            axes.plot(minutes, accuracies, "o-" if len(runs) > 1 else "X", label=name)
        _logarithmic(axes, "minutes of two cores", [1, 3, 10, 30], mode)
    _save_with_legend(figure, 4, path)


def _logarithmic(axes: Axes, label: str, ticks: list[int], metric: str) -> None:
    axes.set(xscale="log", xlabel=label, title=_TITLES.get(metric, metric))
    axes.set_xticks(ticks, map(str, ticks))
    axes.grid(alpha=0.3)


def _save_with_legend(figure: Figure, columns: int, path: Path) -> None:
    """The panels all have the same lines."""
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=90)
