"""The three examples of docs/python.md: what each gains, and that stopping, processes and workers change nothing.

python -m benchmarks.from_python examples guarantees --digits DIGITS --data CIFAR10_FOLDER
python -m benchmarks.from_python speed
"""

import contextlib
import multiprocessing
import os
import re
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

import twoview
import utils
from benchmarks.common import ROOT, Results, command, load, parser, run, summary
from twoview.data.readers import locate

_EXAMPLES = dict(
    re.findall(r"```python\n# (\w+)\.py\n(.*?)```", (ROOT / "docs" / "python.md").read_text("utf-8"), re.S)
)
# "fp32" means no autocast.
_FLOAT64: dict[str, Any] = dict(max_steps=20, epochs=None, eval_every=0, precision="fp32", device="cpu")


def write_data(cifar: str, digits: Path) -> None:
    """Six channels are RGB and HSV. A pair is two fixed crops of an image, each with its own colours."""
    Path("digits").symlink_to(digits)
    split = load(cifar).train
    split = split[np.random.default_rng(0).permutation(len(split))[:10_000]]
    assert split.pixels is not None
    rgb = split.pixels[:5000]
    hsv = torch.stack(
        [v2.functional.pil_to_tensor(Image.fromarray(x.permute(1, 2, 0).numpy()).convert("HSV")) for x in rgb]
    )
    torch.save((torch.cat([rgb, hsv], dim=1) / 255, split.labels[:5000]), "channels.pt")
    torch.manual_seed(0)
    view = v2.Compose(
        [v2.RandomResizedCrop(24, (0.3, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    )
    torch.save((*(torch.stack(list(map(view, split.pixels))) / 255 for _ in range(2)), split.labels), "pairs.pt")


def call_of(example: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that it gives `pretrain`. It runs as this module, so that a spawned worker finds its transform."""
    torch.manual_seed(0)
    with mock.patch("twoview.pretrain") as pretrain, mock.patch("twoview.evaluate"), mock.patch("builtins.print"):
        exec(_EXAMPLES[example], globals())
    return pretrain.call_args.args, dict(pretrain.call_args.kwargs)


def difference(first: Path, second: Path) -> float:
    """The largest, relative to a tensor's norm or to 0.01."""
    ours, theirs = (torch.load(run / "checkpoint.pt")["model"].values() for run in (first, second))
    pairs = ((a.double(), b.double()) for a, b in zip(ours, theirs, strict=True))
    return torch.stack([(a - b).norm() / b.norm().clamp(min=0.01) for a, b in pairs]).max().item()


def examples(results: Results) -> None:
    learning_rate = utils.learning_rate

    def ctrl_c_at_step_25(step: int, *schedule: Any) -> float:
        if step == 24:
            signal.raise_signal(signal.SIGINT)
        return learning_rate(step, *schedule)

    for name, code in _EXAMPLES.items():
        args, keywords = call_of(name)
        model = twoview.pretrain(*args, **keywords, out=f"{name}-unbroken")
        with mock.patch("utils.learning_rate", ctrl_c_at_step_25):
            stopped = twoview.pretrain(*args, **keywords, out=name)
        twoview.pretrain(*args, **keywords, out=name, resume=True)
        results[name] = {
            "lines": len(list(filter(None, code.splitlines()))),
            "untrained": twoview.evaluate(model, args[0], random_init=True)["top1"],
            "trained": twoview.evaluate(model, args[0])["top1"],
            "stopped at": stopped.history[-1]["step"],
            "resumed against unbroken": difference(Path(name), Path(f"{name}-unbroken")),
        }


def spectrograms_in_float64(out: str, workers: int) -> None:
    torch.set_default_dtype(torch.float64)
    multiprocessing.set_start_method("spawn")
    args, keywords = call_of("spectrograms")
    twoview.pretrain(*args, **keywords | _FLOAT64, out=out, workers=workers)


def guarantees(results: Results) -> None:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT)):
        for out, launcher, workers in (
            ("alone", [], "0"),
            ("two processes", torchrun, "0"),
            ("two spawned workers", [], "2"),
        ):
            run([sys.executable, *launcher, "-m", "benchmarks.from_python", "--child", out, workers])
            if out != "alone":
                results[out] = difference(Path(out), Path("alone"))


def speed(results: Results, rounds: int) -> None:
    """The whole of each program, in turns whose order alternates."""
    ratios = []
    for i in range(rounds):
        program = (
            f"import sys; sys.path.insert(0, {str(ROOT)!r}); import twoview; twoview.pretrain('sample', out='call-{i}')"
        )
        both = [("command", command("train.py", "--out", f"command-{i}")), ("call", [sys.executable, "-c", program])]
        took = {name: run(words).seconds for name, words in both[:: -1 if i % 2 else 1]}
        results[f"round {i}"] = took | {"difference": difference(Path(f"call-{i}"), Path(f"command-{i}"))}
        ratios.append(took["call"] / took["command"])
    results["the call's time over the command's"] = summary(ratios)


if __name__ == "__mp_main__":  # a spawned worker needs the example's `mask`
    exec(_EXAMPLES["spectrograms"].partition("data = ")[0], globals())
elif __name__ == "__main__" and sys.argv[1:2] == ["--child"]:
    spectrograms_in_float64(sys.argv[2], int(sys.argv[3]))
elif __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("parts", nargs="+", choices=("examples", "guarantees", "speed"))
    flags.add_argument("--digits", type=Path, default=Path("digits"))
    flags.add_argument("--rounds", type=int, default=2)
    options = flags.parse_args()
    found = Results(options.out and options.out.resolve(), "from-python")
    found.out, cifar, digits = found.out.resolve(), locate(options.data), options.digits.resolve()
    with contextlib.chdir(found.out):
        if options.parts != ["speed"]:
            write_data(cifar, digits)
        parts: dict[str, Any] = {"examples": examples, "guarantees": guarantees}
        parts["speed"] = partial(speed, rounds=options.rounds)
        for part in options.parts:
            parts[part](found)
