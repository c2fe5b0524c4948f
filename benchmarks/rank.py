"""The host's time for a `cifar` step on one of eight GPUs, as one_rank.py simulates that on a CPU.

python -m benchmarks.rank                      # with --compile, without it, and with nn.SyncBatchNorm
python -m benchmarks.rank --beside CHECKOUT    # the last of those as another version of the code has it
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, Results, command, parser, summary


def measure(entries: dict[str, Sequence[object]], rounds: int) -> dict[str, Any]:
    """The entries take turns. Each ratio is to the last one's time in the same round."""
    with ExitStack() as stack:
        ranks: dict[str, Any] = {}
        for name, words in entries.items():
            pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            job = command("benchmarks/one_rank.py", *words)
            ranks[name] = stack.enter_context(subprocess.Popen(job, env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes))
        found = {name: next_report(rank) for name, rank in ranks.items()}  # this round warms up, and compiles
        times: dict[str, list[float]] = {name: [] for name in ranks}
        for name in [*ranks] * rounds:
            os.write(ranks[name].stdin.fileno(), b"\n")
            times[name].append(next_report(ranks[name])["ms"])
    *_, last = times.values()
    ratios = {name: summary([a / b for a, b in zip(each, last, strict=True)]) for name, each in times.items()}
    return {name: found[name] | {"ms": summary(times[name]), "ratio": ratios[name]} for name in ranks}


def next_report(rank: Any) -> dict[str, Any]:
    for line in rank.stdout:
        if line.startswith(b"{"):
            return json.loads(line)
    raise SystemExit(f"this failed: {' '.join(rank.args)}")


def main(argv: Sequence[str]) -> None:
    flags = parser(__doc__)
    flags.add_argument("--methods", nargs="+", default=["simclr", "moco", "byol"])
    flags.add_argument("--beside", type=Path, default=ROOT, metavar="CHECKOUT")
    flags.add_argument("--rounds", type=int, default=7)
    args = flags.parse_args(argv)
    results, other = Results(args.out, "rank"), args.beside.resolve()
    for method in args.methods:
        entries = {"compiled": [ROOT, "ours", "--compile"], "eager": [ROOT, "ours"]}
        if args.beside != ROOT and method == "moco":  # which has no nn.SyncBatchNorm to break its graphs
            entries["the other's, compiled"] = [other, "torch", "--compile"]
        entries |= {"nn.SyncBatchNorm": [other, "torch"]}
        given = {name: [*words, "--method", method, "--data", args.data] for name, words in entries.items()}
        for name, figures in measure(dict(given), args.rounds).items():
            results[f"{method}, {name}"] = figures


if __name__ == "__main__":
    main(sys.argv[1:])
