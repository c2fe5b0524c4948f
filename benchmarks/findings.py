"""The papers' ablations, at a size that a laptop can run. docs/findings.md has the results.

python -m benchmarks.findings --data CIFAR10_FOLDER                        # every claim
python -m benchmarks.findings stop-gradient --data CIFAR10_FOLDER --seeds 0

Each claim ends as CLAIM.md, which is compare.py's table, and some as CLAIM.png too. Claims share their runs, and the
same command goes on where it stopped. Flags that it does not know go to train.py, unless a variant sets them.
"""

import argparse
import io
import multiprocessing
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import combinations_with_replacement, islice
from pathlib import Path

import torch

import compare
import linear_eval
import train
from benchmarks import pictures
from benchmarks.common import CORES, parser
from config import Range
from examples.ablations import SWITCHED  # importing it adds its methods
from twoview import commands
from utils import read_lines, write_atomically

COMMON = "--recipe quick --epochs 2 --eval-every 0 --log-every 20 --no-online-probe --workers 0 --precision fp32"

# The flags that leave each augmentation in, and those that take it out. Without crops, a network learns from whole
# images at 24 px, so it is evaluated on those.
AUGMENTATIONS = {
    "crop": ("", "--min-crop 1 --eval-size 24"),
    "colour": ("", "--jitter-prob 0 --gray-prob 0"),
    "blur": ("--blur-prob 0.5 0.5", ""),
}


def only(*kept: str) -> str:
    words = [yes if name in kept else no for name, (yes, no) in AUGMENTATIONS.items()]
    return " ".join(filter(None, ["--flip-prob 0", *words]))


# A variant is a method and its flags, which change those of COMMON.
PAIRS = {(a, b): f"simclr {only(a, b)}" for a, b in combinations_with_replacement(AUGMENTATIONS, 2)}
CLAIMS: dict[str, list[str]] = {
    "augmentations": list(PAIRS.values()),
    "head": ["simclr", "simclr --head-layers 1", "simclr-no-head"],
    "temperature": [
        *("simclr --temperature 0.05", "simclr", "simclr --temperature 1", "simclr-no-l2 --temperature 10"),
        # The head's last batch norm fixes the embeddings' length. Without it, only the loss's normalisation does.
        *("simclr --no-embedding-norm", "simclr-no-l2 --no-embedding-norm --temperature 10"),
    ],
    "length": ["simclr --batch-size 32", "simclr", "simclr --batch-size 1024", "simclr --epochs 1"],
    "momentum": [
        *("moco", "moco --momentum 0", "moco --queue-size 16"),
        *("moco --queue-size 8192", "moco --queue-size 8192 --momentum 0"),  # its oldest keys are 16 steps old
    ],
    "shuffling": ["moco", "moco-no-shuffle"],
    "predictor": ["byol", "byol-no-predictor", "byol --momentum 0 --no-rising-momentum", "byol --momentum 0.99"],
    "switches": SWITCHED,
    "robustness": [
        method + change for method in ("simclr", "byol") for change in ("", " --batch-size 32", " " + only("crop"))
    ],
    "stop-gradient": ["simsiam", "simsiam-no-stop-gradient"],
}
CURVES = {
    "shuffling": ("positive_wins", "loss"),
    "predictor": ("embedding_std", "effective_rank"),
    "switches": ("embedding_std", "effective_rank"),
    "stop-gradient": ("loss", "embedding_std", "effective_rank"),
}
EVALUATIONS = ("--mode linear", "--mode knn")
MORE_EVALUATIONS = {  # what follows the head, and the baseline of every claim
    "simclr": ("--features projection", "--mode linear --random-init", "--mode knn --random-init"),
    "simclr --head-layers 1": ("--features projection",),
}


def folder_of(out: Path, variant: str, seed: int) -> Path:
    return out / re.sub(r"[ -]+", "-", variant) / f"seed-{seed}"


def train_and_evaluate(variant: str, seed: int, out: Path, data: str, device: str, more: Sequence[str]) -> None:
    """Whatever of it is not done yet. What the scripts say goes to a file beside the run."""
    folder = folder_of(out, variant, seed)
    folder.parent.mkdir(parents=True, exist_ok=True)
    words = [*COMMON.split(), *more, "--method", *variant.split(), "--data", data, "--seed", str(seed)]
    with open(folder.with_suffix(".log"), "a") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            train.main([*words, "--device", device, "--out", str(folder), "--resume"])
        except SystemExit:
            if any("diverged" in line for line in read_lines(folder / "metrics.jsonl")):
                return  # which is a finding, and the table says so
            raise
        done = {
            (line["mode"], line["features"], line["random_init"]) for line in read_lines(folder / "evaluations.jsonl")
        }
        for flags in *EVALUATIONS, *MORE_EVALUATIONS.get(variant, ()):
            words = [str(folder), *flags.split(), "--device", device, "--workers", "0"]
            args = commands.evaluation_parser().parse_args(words)
            if (args.mode, args.features, args.random_init) not in done:
                linear_eval.main(words)


def in_parallel(work: Callable[[str, int], None], runs: list[tuple[str, int]], jobs: int) -> Iterator[tuple[str, int]]:
    """Yields each run as it ends. None waits in the pool, which would start it even after Ctrl-C."""
    context, threads = multiprocessing.get_context("spawn"), max(1, CORES // jobs)
    with ProcessPoolExecutor(jobs, context, initializer=torch.set_num_threads, initargs=(threads,)) as pool:
        waiting = iter(runs)
        running = {pool.submit(work, *run): run for run in islice(waiting, jobs)}
        while running:
            for job in wait(running, return_when=FIRST_COMPLETED).done:
                job.result()
                yield running.pop(job)
                running |= {pool.submit(work, *run): run for run in islice(waiting, 1)}


def report(claim: str, seeds: Sequence[int], out: Path) -> None:
    runs = {variant: [folder_of(out, variant, seed) for seed in seeds] for variant in CLAIMS[claim]}
    with redirect_stdout(table := io.StringIO()):
        compare.main([str(folder) for folders in runs.values() for folder in folders])
    write_atomically(out / f"{claim}.md", table.getvalue().encode())
    print(f"\n{claim}\n\n{table.getvalue()}")
    if claim == "augmentations":
        pictures.matrix({pair: runs[variant] for pair, variant in PAIRS.items()}, out / f"{claim}.png")
    if claim in CURVES:
        pictures.curves(runs, CURVES[claim], out / f"{claim}.png")


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our arguments, and train.py's. The claims come first, or the value of a flag of its would be taken for one."""
    flags = parser(__doc__, data=None)
    flags.add_argument("claims", nargs="*", metavar="CLAIM", help=f"{', '.join(CLAIMS)} (default: all)")
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument(
        "--jobs", type=Range(int, 1), default=min(CORES, 8), help="runs at a time (default: %(default)s)"
    )
    flags.add_argument("--device", default="auto")
    args, more = flags.parse_known_args(argv if argv and not argv[0].startswith("-") else [*CLAIMS, *argv])
    if unknown := set(args.claims) - set(CLAIMS):
        flags.error(f"there is no claim {min(unknown)}: choose from {', '.join(CLAIMS)}")
    if late := set(more) & set(CLAIMS):
        flags.error(f"put the claim {min(late)} before the flags")
    return args, more


def main(argv: Sequence[str]) -> None:
    args, more = parse(argv)
    claims, out = args.claims, args.out or Path("runs", "findings")
    seeds_left = {variant: len(args.seeds) for claim in claims for variant in CLAIMS[claim]}
    runs = [(variant, seed) for variant in seeds_left for seed in args.seeds]
    work = partial(train_and_evaluate, out=out, data=args.data, device=args.device, more=more)
    for count, (variant, seed) in enumerate(in_parallel(work, runs, args.jobs), start=1):
        print(f"{count} of {len(runs)}: {variant}, seed {seed}", flush=True)
        seeds_left[variant] -= 1
        for claim in claims:
            if variant in CLAIMS[claim] and not any(seeds_left[each] for each in CLAIMS[claim]):
                report(claim, args.seeds, out)


if __name__ == "__main__":
    main(sys.argv[1:])
