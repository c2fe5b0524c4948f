"""The time that --recipe fast takes to the kNN accuracy of SimCLR's quick recipe, and of lightly with kornia.

python -m benchmarks.fast --data CIFAR10_FOLDER

The runs of a seed take turns, a fiftieth of each at a time, so that a slow spell of the machine hits them all.
To choose settings, add `--held-out`, which trains on four fifths of the training split and evaluates on the rest.
"""

import argparse
from statistics import median

import config
from benchmarks import baselines
from benchmarks.common import CPU, Results, held_out, load, parser, seconds, summary
from twoview import hardware
from twoview.data.splitting import Splits
from twoview.evaluation.knn import KnnCheck

_TURNS = 50


def _race(dataset: Splits, lengths: dict[str, int], seed: int) -> dict[str, dict[str, float]]:
    """Each run's seconds of training, and its kNN accuracy at the end."""
    split, precision, runs = dataset.train, hardware.pick_precision("auto", CPU), {}
    for name, total in lengths.items():
        c = config.resolve("simclr", "fast" if name.startswith("fast") else "quick", seed=seed)
        if name.startswith("kornia"):
            runs[name] = c, baselines.kornia(c, split, CPU, total)
        else:
            runs[name] = c, baselines.ours(c, split, CPU, precision, total)
    elapsed = dict.fromkeys(runs, 0.0)
    for turn in range(_TURNS):
        for name, (_, training) in runs.items():
            elapsed[name] += seconds(training.steps, len(range(turn, lengths[name], _TURNS)))
    outcome = {}
    for name, (c, training) in runs.items():
        knn = KnnCheck(split.labelled(), dataset.test, len(dataset.classes), c)
        top1 = knn.accuracies(training.backbone, 0, "fp32")["knn_top1"]
        outcome[name] = {"seconds": round(elapsed[name], 2), "kNN": top1}
    return outcome


def compare(dataset: Splits, args: argparse.Namespace, results: Results) -> None:
    epoch = len(dataset.train) // config.resolve("simclr", "quick").batch_size
    lengths: dict[str, int] = {}
    if "short" in args.parts:
        lengths |= {"quick, 2 epochs": 2 * epoch, "kornia, 2 epochs": 2 * epoch, "fast, short": args.steps[0]}
    if "long" in args.parts:
        lengths |= {"quick, 10 epochs": 10 * epoch, "fast, long": args.steps[1]}
    results["steps"], races = lengths, []
    for seed in args.seeds:
        races.append(_race(dataset, lengths, seed))
        results[f"seed {seed}"] = races[-1]
    for rival in (name for name in lengths if not name.startswith("fast")):
        ours = "fast, short" if rival.endswith("2 epochs") else "fast, long"
        results[f"against {rival}"] = {
            "fraction of its time": summary([race[ours]["seconds"] / race[rival]["seconds"] for race in races]),
            "its kNN": median(race[rival]["kNN"] for race in races),
            "fast's kNN": median(race[ours]["kNN"] for race in races),
        }


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--parts", nargs="+", choices=("short", "long"), default=("short", "long"))
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--steps", type=int, nargs=2, default=[190, 1300], help="of fast's short and long run")
    flags.add_argument("--held-out", action="store_true")
    args = flags.parse_args()
    dataset = load(args.data)
    compare(held_out(dataset) if args.held_out else dataset, args, Results(args.out, "fast"))
