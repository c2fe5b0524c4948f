"""Two published results on CIFAR-10 beside ours: the log of MoCo's own demo, and DINOv2's linear probe.

python train.py --recipe cifar --method moco --no-symmetric --loss-weight 1 --keep-every 1 --data CIFAR10 --out RUN
python -m benchmarks.published --moco RUN    # its epochs so far
python -m benchmarks.published --dinov2 --data CIFAR10
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import twoview
from benchmarks import pictures
from benchmarks.common import Results, parser
from twoview.weights.checkpoint import open_checkpoint
from utils import read_lines

# By epoch, from the output that colab/moco_cifar10_demo.ipynb keeps in facebookresearch/moco, at commit f736491.
_EPOCHS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 50, 100, 200)
_LOSS = (6.96, 7.25, 7.29, 7.10, 6.86, 6.72, 6.59, 6.37, 6.22, 5.99, 4.34, 3.19, 2.73, 2.27)
_KNN = (31.98, 33.52, 34.71, 36.98, 37.95, 39.87, 41.86, 44.18, 46.34, 48.03, 61.38, 73.30, 78.06, 82.58)
_MOCO_LOG = {epoch: {"loss": loss, "knn": knn} for epoch, loss, knn in zip(_EPOCHS, _LOSS, _KNN, strict=True)}

# The demo has no seed. These are the lowest and the highest of four runs in epochs 1 to 5: that one, and those that the
# notebook keeps in zzp-seeker/VM_web (b7bea33), hugoheh/Master (5eecaad) and Curry30Messi/branch-try (e2156d7).
_MOCO_RANGE = {
    "loss": ((6.75, 6.94, 6.93, 6.82, 6.66), (7.11, 7.34, 7.34, 7.16, 6.90)),
    "knn": ((30.75, 31.43, 34.71, 36.98, 37.58), (33.79, 35.55, 37.15, 39.22, 40.39)),
}

_DINOV2 = "hf:facebook/dinov2-small"
_LABEL_FRACTIONS = (0.002, 0.01, 0.04, 0.2, 0.5, 1.0)


def _on_the_whole_test(result: dict[str, Any]) -> float:
    """The sources count every test image, where linear_eval.py leaves out any copies of training images."""
    return round(result.get("with_copies", result)["top1"], 2)


def _mean_loss(run: Path, first_step: int, last_step: int) -> float:
    """A logged loss is the mean since the line before it, and a kept checkpoint always has a line."""
    total, previous = 0.0, first_step
    for line in read_lines(run / "metrics.jsonl"):
        if first_step < line["step"] <= last_step:
            total, previous = total + line["loss"] * (line["step"] - previous), line["step"]
    return round(total / (last_step - first_step), 2)


def moco(run: Path, results: Results) -> None:
    ours = {}
    for file in sorted(run.glob("checkpoint-*.pt")):
        epoch, step = int(file.stem.removeprefix("checkpoint-")), open_checkpoint(file).step
        assert step
        knn = _on_the_whole_test(twoview.evaluate(file, mode="knn", features="projection"))
        ours[epoch] = {"loss": _mean_loss(run, step - step // epoch, step), "knn": knn}
        results[f"MoCo, epoch {epoch}"] = ours[epoch] | {"published": _MOCO_LOG.get(epoch)}
    pictures.by_epoch({"MoCo's own log": _MOCO_LOG, "twoview": ours}, _MOCO_RANGE, results.out / "moco.png")


def dinov2(data: str, results: Results) -> None:
    """Each fraction holds the smaller ones, so the cache has their features.

    Its authors' logistic regression sees the whole image, where the hub's preprocessing cuts a border off.
    """
    for fraction in _LABEL_FRACTIONS:
        result = twoview.evaluate(_DINOV2, data, label_fraction=fraction, eval_whole=True, precision="auto")
        results[f"DINOv2, {result['n_train']} labels"] = _on_the_whole_test(result)


def main(argv: Sequence[str]) -> None:
    flags = parser(__doc__, data="cifar10")
    flags.add_argument("--moco", type=Path, metavar="RUN", help="a run of MoCo that keeps its epochs' checkpoints")
    flags.add_argument("--dinov2", action="store_true", help="probe DINOv2-small on --data, with ever more labels")
    args = flags.parse_args(argv)
    if not (args.moco or args.dinov2):
        flags.error("give --moco or --dinov2")
    if args.moco and not any(args.moco.glob("checkpoint-*.pt")):
        flags.error(f"{args.moco} has no checkpoint of a whole epoch: train it with --keep-every 1")
    results = Results(args.out, "published")
    if args.moco:
        moco(args.moco, results)
    if args.dinov2:
        dinov2(args.data, results)


if __name__ == "__main__":
    main(sys.argv[1:])
