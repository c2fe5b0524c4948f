"""The same experiment on any number of processes, through any interruption, and in less memory.

python -m benchmarks.guarantees processes interruptions micro-batches
"""

import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.common import Results, command, logged, parser, run

_METHODS = ("simclr", "moco", "byol")
_FLOAT64 = "benchmarks/in_float64.py"
_ON_CPU = ("--recipe", "quick", "--device", "cpu", "--precision", "fp32", "--eval-every", 0)


def _model(out: Path) -> dict[str, Tensor]:
    return torch.load(out / "checkpoint.pt")["model"]


def _difference(ours: Path, theirs: Path) -> float:
    """The largest |a - b| / |b| over the tensors, with a floor for those that are still near zero."""
    a, b = _model(ours), _model(theirs)
    return max(((a[name] - x).double().norm() / x.double().norm().clamp(min=1e-2)).item() for name, x in b.items())


def _torchrun(nodes: int, processes: int, training: list[str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    launcher += [f"--nnodes={nodes}", f"--nproc_per_node={processes}"]
    with ThreadPoolExecutor(nodes) as pool:
        list(pool.map(run, [[*launcher, f"--node-rank={node}", *training[1:]] for node in range(nodes)]))


def processes(data: str, results: Results) -> None:
    """Three SGD steps in float64 on nodes x processes, against one process."""
    for method in _METHODS:
        words = ["--method", method, "--data", data, *_ON_CPU, "--max-steps", 3, "--optimizer", "sgd", "--lr", 0.002]
        run(command(_FLOAT64, *words, "--out", alone := results.out / f"{method}-alone"))
        for nodes, each in (1, 2), (1, 4), (1, 8), (2, 2):
            out = results.out / f"{method}-{nodes}x{each}"
            _torchrun(nodes, each, command(_FLOAT64, *words, "--out", out))
            results[f"{method}, {nodes} x {each} processes"] = _difference(out, alone)


def interruptions(data: str, results: Results) -> None:
    """Twenty signals at random moments of a run that saves several times a second."""
    chance = random.Random(0)
    for method in _METHODS:
        words = ["--method", method, "--data", data, *_ON_CPU, "--batch-size", 32, "--max-steps", 500]
        unbroken, broken = results.out / f"{method}-unbroken", results.out / f"{method}-broken"
        typical = run(command("train.py", *words, "--out", unbroken)).seconds / 50  # twenty of these leave work to do
        resume, stops = command("train.py", *words, "--out", broken, "--resume", "--save-every", 0.1), 0
        for how in [signal.SIGTERM, signal.SIGKILL] * 10:
            with subprocess.Popen(resume, stdout=subprocess.PIPE, text=True) as job:
                assert job.stdout
                next(line for line in job.stdout if line.startswith("monitor"))  # the end of the start-up
                time.sleep(chance.uniform(0, 2 * typical))
                job.send_signal(how)
                job.communicate()
            stops += job.returncode in (-how, 128 + how)
        reached = torch.load(broken / "checkpoint.pt")["step"]
        run(resume)
        same = all(map(torch.equal, _model(broken).values(), _model(unbroken).values()))
        results[f"{method}, interrupted"] = {"stops": stops, "last stop after step": reached, "bit for bit": same}


def micro_batches(data: str, results: Results) -> None:
    """One step of the cifar recipe at a batch of 1024. Without micro-batches it needs over 10 GB."""
    for method in _METHODS:
        words = ["--method", method, "--data", data, *_ON_CPU, "--recipe", "cifar", "--batch-size", 1024]
        for name, more in {"whole": [], "micro": ["--micro-batch-size", 64]}.items():
            out = results.out / f"{method}-{name}"
            peak = run(command("train.py", *words, "--max-steps", 1, *more, "--out", out)).peak_mb
            results[f"{method}, {name}"] = {"peak_mb": peak, "step seconds": 1024 / logged(out, "images_per_second")[0]}


if __name__ == "__main__":
    parts = {"processes": processes, "interruptions": interruptions, "micro-batches": micro_batches}
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=parts)
    args = flags.parse_args()
    results = Results(args.out, "guarantees")
    for part in args.parts:
        parts[part](args.data, results)
