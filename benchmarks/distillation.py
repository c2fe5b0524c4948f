"""ResNet-18 at 64 px, taught by DINOv2-small, beside its teacher, its initial weights and SimCLR from those.

python -m benchmarks.distillation --data STEEL                    # and WASTE, and TILES_BY_OBJECT
python -m benchmarks.distillation --data CIFAR10_FOLDER --per-class 300 200

Flags that it does not know go to train.py.
"""

import json
import shutil
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from benchmarks.common import Results, command, load, open_backbone, parser, run
from linear_eval import Embedded, knn_scores, logistic_regression
from loader import stratified
from twoview import console
from twoview.data.groups import class_weights
from twoview.data.splitting import Splits
from twoview.evaluation.features import embed_checked

_DRAWS = 10


def subset(data: Path, out: Path, counts: list[int]) -> str:
    """The first files of each class in train/ and test/."""
    for split, count in zip(("train", "test"), counts, strict=True):
        for folder in sorted((data / split).iterdir()):
            (out / split / folder.name).mkdir(parents=True)
            for file in sorted(folder.iterdir())[:count]:
                shutil.copy(file, out / split / folder.name)
    return str(out)


def balanced(scores: Tensor, test: Embedded) -> float:
    return 100 * float((scores.argmax(dim=1) == test.table.labels).numpy() @ class_weights(test.table.labels))


def scores(source: Path, data: Splits) -> dict[str, float]:
    """Two balanced accuracies: kNN with all the labels, and the mean of some probes on ten labels a class."""
    backbone, config = open_backbone(source)
    with console.quiet():
        bank, test = (embed_checked(backbone, items, config, 0) for items in (data.train, data.test))
    n_classes, probes = len(data.classes), []
    for draw in range(_DRAWS):
        few = bank.table[rows := stratified(bank.table.labels, 0, draw, least=10)]
        head, *_ = logistic_regression(bank.vectors[rows], few.labels, n_classes, few.held_out(seed=0))
        probes.append(balanced(head(test.vectors), test))
    knn = balanced(knn_scores(test.vectors, bank.vectors, bank.table.labels, n_classes), test)
    return {"kNN": round(knn, 2), "ten labels a class": round(statistics.mean(probes), 2)}


def main(argv: Sequence[str]) -> None:
    flags = parser(__doc__)
    flags.add_argument("--teacher", default="hf:facebook/dinov2-small")
    flags.add_argument("--init", default="timm:resnet18.a1_in1k")
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--per-class", type=int, nargs=2, metavar=("TRAIN", "TEST"))
    flags.allow_abbrev = False
    args, for_train = flags.parse_known_args(argv)
    results = Results(args.out, "distillation")
    source = subset(Path(args.data), results.out / "data", args.per_class) if args.per_class else args.data
    data = load(source)
    results["training and test images"] = len(data.train), len(data.test)

    def train(name: str, *words: object) -> Path:
        out = results.out / name
        done = run(command("train.py", "--data", source, "--init", args.init, *words, *for_train, "--out", out))
        results[name] = scores(out, data) | {"minutes": done.minutes}
        return out

    students = [train(f"student-{seed}", "--teacher", args.teacher, "--seed", seed) for seed in args.seeds]
    for file in (students[0] / name for name in ("initial.pt", "original.pt", "teacher.pt")):
        if file.exists():
            results[file.stem] = scores(file, data)
    results["verdict"] = json.loads((students[0] / "verdict.json").read_text())  # it has each network's speed
    train("adapt", "--image-size", 64)


if __name__ == "__main__":
    main(sys.argv[1:])
