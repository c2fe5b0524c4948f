"""One table and one plot of several runs. Runs that differ only in their seed share a row.

python compare.py runs/*
python compare.py runs/* --csv table.csv --plot curves.png
python compare.py runs/* --plot loss.png --metric loss
"""

import argparse
import glob
import os
from collections.abc import Sequence
from pathlib import Path

import utils
from config import Parser, checkpoint_path
from twoview import cli, console
from twoview.files import check_new_files
from twoview.training import comparison, report
from utils import UserError, read_lines, write_atomically


def expanded(pattern: str) -> list[Path]:
    """Windows' shells leave runs/* for the program to expand."""
    matches = [] if os.path.exists(pattern) else sorted(glob.glob(os.path.expanduser(pattern)))
    return [checkpoint_path(path) for path in matches or [pattern]]


def compare(args: argparse.Namespace) -> None:
    if args.plot and args.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot {args.plot} has an unknown format: use .png, .svg or .pdf")
    if args.metric and not args.plot:
        raise UserError("--metric chooses what --plot draws: add --plot OUT.png")
    check_new_files(args.csv, args.plot)
    runs = []
    for path in {path.resolve(): path for pattern in args.runs for path in expanded(pattern)}.values():
        if path.name == "checkpoint.pt" and path.exists():
            runs.append(comparison.read_run(path))
        elif lines := read_lines(path.with_name("metrics.jsonl")) if path.name == "checkpoint.pt" else []:
            state = "diverged" if "diverged" in lines[-1] else "is unfinished"
            console.warn(f"{path.parent} {state}, with no checkpoint, and is left out")
        elif path.exists() or path.name == "checkpoint.pt":
            console.warn(f"{path.parent if path.name == 'checkpoint.pt' else path} is no run, and is left out")
        else:
            raise UserError(f"there is no folder {path}: give the folders that train.py wrote")
    if not runs:
        raise UserError("none of these is a run with a checkpoint: give the folders that train.py wrote")
    groups = comparison.group(runs, args.ignore_code)
    utils.print0(report.markdown(groups))
    if args.csv:
        write_atomically(args.csv, report.spreadsheet(groups))
    if args.plot:
        write_atomically(args.plot, report.plot(groups, args.plot.suffix.lower()[1:], args.metric or "knn_top1"))


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(__doc__, hardware=False)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="the folder of a run")
    parser.add_argument("--csv", type=Path, metavar="OUT.csv", help="also write the table for a spreadsheet")
    parser.add_argument("--plot", type=Path, metavar="OUT.png", help="plot a metric against steps and time")
    parser.add_argument("--metric", metavar="NAME", help="loss, or any other key of metrics.jsonl (default: knn_top1)")
    parser.add_argument("--ignore-code", action="store_true", help="pool runs whose code differs")
    with utils.one_line_errors(out_of_memory="free some memory, as each checkpoint is opened whole"), cli.command():
        compare(parser.parse_args(argv))


if __name__ == "__main__":
    main()
