"""Does the printed 95% interval hold the accuracy that the saved classifier then has on new objects?

python -m benchmarks.intervals --cifar CIFAR10_TRAIN_FOLDER --waste FOLDER --steel FOLDER

Each draw of each kind of data in kinds.py goes through `--folds 5 --save`, with ImageNet's ResNet-18 at 64 px, and
with no word on its objects. The classifier then names about 400 new objects.
"""

import math
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import twoview
from benchmarks import kinds
from benchmarks.common import Results, parser
from benchmarks.kinds import Shots, World
from linear_eval import accuracy_interval
from twoview import console
from twoview.data.groups import effective_count


def one_draw(network: Any, labelled: Shots, new: Shots) -> dict[str, float]:
    items = [(shot.image, shot.label) for shot in labelled]
    with tempfile.TemporaryDirectory() as scratch, console.quiet():
        result = twoview.evaluate(network, items, folds=5, save=Path(scratch, "c.pt"), workers=0)
        names = twoview.load(Path(scratch, "c.pt")).predict([shot.image for shot in new])
    true = 100 * statistics.mean(name == str(shot.label) for name, shot in zip(names, new, strict=True))

    low, high = result["top1_interval"]
    noise = 1.96 * math.sqrt(true * (100 - true) / len(new))  # of the true figure; independent errors add in squares
    error, reach = result["top1"] - true, result["top1"] - low if true < result["top1"] else high - result["top1"]
    objects = effective_count(np.ones(len(labelled)), np.array([shot.object for shot in labelled]))
    return {
        "printed": result["top1"],
        "true": true,
        "is in the interval": low <= true <= high + 1e-9,
        "is in it, allowing for noise": abs(error) <= math.hypot(reach, noise) + 1e-9,
        "width over Wilson's": (high - low) / float(np.ptp(accuracy_interval(result["top1"], objects))),
    }


def measure(
    some: dict[str, Callable[[World], tuple[Shots, Shots]]],
    folders: dict[str, Path],
    n_draws: int,
    results: Results,
    source: Any = "timm:resnet18.a1_in1k",
) -> None:
    network, every = twoview.load(source, image_size=64), []
    for name, kind in some.items():
        every += (draws := [one_draw(network, *kind(World(seed, folders))) for seed in range(n_draws)])
        widest = max(draw["width over Wilson's"] for draw in draws)
        means = {key: round(statistics.mean(map(float, (draw[key] for draw in draws))), 2) for key in draws[0]}
        results[name] = means | {"widest": round(widest, 2)}
    results["all draws"] = {key: round(float(np.mean([draw[key] for draw in every])), 3) for key in every[0]}


if __name__ == "__main__":
    flags = parser(__doc__, data="")
    for folder in "cifar", "waste", "steel":
        flags.add_argument(f"--{folder}", type=Path, required=True, help="its class folders")
    flags.add_argument("--kinds", choices=("development", "set-aside", "all"), default="all")
    flags.add_argument("--draws", type=int, default=5)
    args = flags.parse_args()
    chosen = {
        "development": kinds.DEVELOPMENT,
        "set-aside": kinds.SET_ASIDE,
        "all": kinds.DEVELOPMENT | kinds.SET_ASIDE,
    }
    folders = {name: getattr(args, name) for name in ("cifar", "waste", "steel")}
    measure(chosen[args.kinds], folders, args.draws, Results(args.out, "intervals"))
