"""Each method's `quick` step at a batch of 256, timed against SimCLR's, and against an earlier commit's.

python -m benchmarks.steps
python -m benchmarks.steps --methods simclr moco byol --against COMMIT

Each entry is a process that runs train.py. They take turns of a few steps, so that a slow spell of the machine hits
them all.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import ROOT, Results, parser, summary
from recipes import RECIPES

_STEPS = 6
# Every step of every version of train.py updates its GradScaler once, so that is where it waits for its turn.
_IN_TURNS = f"""
import itertools, sys, time, torch, train

update, steps, start = torch.amp.GradScaler.update, itertools.count(1), time.perf_counter()

def in_turns(*arguments):
    global start
    update(*arguments)
    if next(steps) % {_STEPS} == 0:
        print("seconds", time.perf_counter() - start, flush=True)
        sys.stdin.readline() or sys.exit()
        start = time.perf_counter()

torch.amp.GradScaler.update = in_turns
train.main()
"""


def _start(code: Path, out: Path, *words: str) -> "subprocess.Popen[str]":
    common = ["--recipe", "quick", "--batch-size", "256", "--epochs", "100", "--eval-every", "0", "--save-every", "1e9"]
    command, pipe = [sys.executable, "-c", _IN_TURNS, *common, "--out", str(out), *words], subprocess.PIPE
    job = subprocess.Popen(command, cwd=code, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
    _seconds(job)  # the start-up, and a turn to warm up
    return job


def _seconds(job: "subprocess.Popen[str]") -> float:
    assert job.stdout
    return float(next(line for line in job.stdout if line.startswith("seconds")).split()[1])


def _turn(job: "subprocess.Popen[str]") -> float:
    print(file=job.stdin, flush=True)
    return _seconds(job)


def _checkout(commit: str, folder: Path) -> Path:
    subprocess.run(["git", "archive", "-o", folder / "code.tar", commit], cwd=ROOT, check=True)
    shutil.unpack_archive(folder / "code.tar", folder / "code")
    return folder / "code"


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument(
        "--methods", nargs="+", default=[m for r, m in RECIPES if r == "quick" and m not in ("cpc", "distill")]
    )
    flags.add_argument("--against", metavar="COMMIT")
    flags.add_argument("--rounds", type=int, default=15)
    args = flags.parse_args()
    results = Results(args.out, "steps")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        earlier = args.against and _checkout(args.against, scratch)
        entries = {"simclr with the online probe": (ROOT, ["--method", "simclr"])}
        for method in dict.fromkeys(["simclr", *args.methods]):
            entries[method] = ROOT, ["--method", method, "--no-online-probe"]
            if earlier:
                entries[f"{method} at {args.against}"] = earlier, entries[method][1]
        jobs = {
            name: stack.enter_context(_start(code, scratch / name, "--data", args.data, *words))
            for name, (code, words) in entries.items()
        }
        rounds = [{name: _turn(job) for name, job in jobs.items()} for _ in range(args.rounds)]
    for name in entries:
        method, _, commit = name.partition(" at ")
        ours, theirs = (method, name) if commit else (name, "simclr")
        results[f"{ours}, time over {theirs}"] = summary([times[ours] / times[theirs] for times in rounds])
