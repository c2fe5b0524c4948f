"""What the benchmarks share: data, timing, running the scripts as a user does, and keeping results."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import utils
from config import checkpoint_path
from twoview.data import survey
from twoview.data.history import History
from twoview.data.items import Items
from twoview.data.readers import Reader
from twoview.data.splitting import Splits, split
from twoview.files import check_new_files
from twoview.full_config import FullConfig
from twoview.weights.checkpoint import open_checkpoint
from twoview.weights.loading import load_backbone
from utils import write_atomically

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
CORES = utils.usable_cores()


def parser(description: str | None, data: str | None = "sample") -> argparse.ArgumentParser:
    """Has --out, and --data, which is required if it has no default."""
    flags = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("--data", default=data, required=data is None, help="as for train.py")
    flags.add_argument("--out", type=Path, help="the folder for results (default: a new one under runs/)")
    return flags


def load(data: str | Items, workers: int = 0) -> Splits:
    """The training and test images that a new run gets of `--data`, or of items that have been read."""
    items = data if isinstance(data, Items) else Reader(workers=workers).read(data)
    splits = split(items, History(), FullConfig.holdout)
    pixel_range = survey.range_for(splits.train, survey.span_of(splits.train), FullConfig())
    return splits.map(lambda part: survey.ready(part, pixel_range))


def held_out(dataset: Splits) -> Splits:
    """To choose settings by: four fifths of the training split in a random order, and the rest as the test split."""
    rows = np.random.default_rng(0).permutation(len(dataset.train))
    trained, tested = np.split(rows, [len(rows) - len(rows) // 5])
    return replace(dataset, train=dataset.train[trained], test=dataset.train[tested])


def open_backbone(source: object, image_size: int | None = None) -> tuple[Any, FullConfig]:
    """The backbone of a run, a file or a hub's name, and the settings to feed it by."""
    checkpoint = open_checkpoint(checkpoint_path(str(source)), image_size=image_size)
    return utils.place(load_backbone(checkpoint), CPU), checkpoint.config


class Results:
    """Prints each result, and adds it to results.json at once, so that an interrupted benchmark loses little."""

    def __init__(self, out: Path | None, name: str, device: torch.device = CPU) -> None:
        self.out = out or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        self._all: dict[str, Any] = {}
        check_new_files(self.out / "results.json")
        kind = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
        self["hardware"] = f"{kind}, {CORES} cores, {utils.pick_precision('auto', device)}, torch {torch.__version__}"

    def __setitem__(self, name: str, value: Any) -> None:
        self._all[name] = value
        print(f"{name}: {json.dumps(value)}", flush=True)
        write_atomically(self.out / "results.json", json.dumps(self._all, indent=2).encode())


def seconds(work: Iterator[Any], count: int, device: torch.device = CPU) -> float:
    """The time that the next `count` items take, with all that they queue on a GPU."""
    start = time.perf_counter()
    done = sum(1 for _ in islice(work, count))
    if device.type == "cuda":
        torch.cuda.synchronize()
    assert done == count
    return time.perf_counter() - start


def rate(work: Iterator[Any], count: int, batch_size: int, device: torch.device = CPU) -> float:
    """Images a second over `count` batches, after a quarter as many to warm up."""
    seconds(work, max(1, count // 4), device)
    return count * batch_size / seconds(work, count, device)


def clock(limit: float) -> Iterator[float]:
    """The fraction of `limit` seconds that has passed since the first, for a schedule that follows the time."""
    start = time.perf_counter()
    while (fraction := (time.perf_counter() - start) / limit) < 1:
        yield fraction


def summary(values: list[float]) -> dict[str, float]:
    return {"median": round(statistics.median(values), 2), "min": round(min(values), 2), "max": round(max(values), 2)}


def command(script: str, *arguments: object) -> list[str]:
    return [sys.executable, str(ROOT / script), *map(str, arguments)]


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_mb: int  # the resident memory of its largest process

    @property
    def minutes(self) -> float:
        return round(self.seconds / 60, 2)


# A process's peak memory begins at its parent's. So a small one starts the command, and prints its peak as a last line.
_STARTER = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, sep="\\n", end="")
sys.exit(status)"""


def run(words: list[str], **environment: str) -> Finished:
    start, starter = time.perf_counter(), [sys.executable, "-c", _STARTER]
    job = subprocess.run(starter + words, stdout=subprocess.PIPE, text=True, env=os.environ | environment, check=False)
    output, _, peak = job.stdout.rpartition("\n")
    if job.returncode:
        raise SystemExit(f"this failed: {' '.join(words)}\n{output}")
    peak_bytes = int(peak) * (1 if sys.platform == "darwin" else 1024)
    return Finished(output, round(time.perf_counter() - start, 1), round(peak_bytes / 1e6))


def top1(checkpoint: Path, *flags: object) -> float:
    """What linear_eval.py reports."""
    return round(json.loads(run(command("linear_eval.py", checkpoint, "--json", *flags)).output)["top1"], 2)


def logged(out: Path, name: str) -> list[float]:
    """One metric of a run, in order."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]
