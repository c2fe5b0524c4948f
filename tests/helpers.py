"""Small data and small runs for the tests."""

import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import train
from models import Method
from utils import UserError

ROOT = Path(__file__).parent.parent
VIEW_METHODS = ["simclr", "moco", "byol", "simsiam", "barlow", "vicreg", "dino", "lejepa"]
IMAGE_METHODS = [*VIEW_METHODS, "ibot", "dim"]
METHODS = [*IMAGE_METHODS, "cpc"]
RELATIVES = {"simsiam", "barlow", "vicreg", "dino", "ibot", "lejepa", "dim", "cpc"}  # for `-m slow`
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (210, 50, 40)}
PITCHES = {"high": 1500, "low": 200}
_CACHE = tempfile.TemporaryDirectory()
os.environ["TWOVIEW_CACHE"] = _CACHE.name  # the tests leave the real cache alone
os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))  # or a busy machine would change the rounding
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def sweep(methods):
    """For a guarantee that takes whole runs to check. SimCLR, MoCo, BYOL and a fork's own methods always get it."""
    return [slow(method) if method in RELATIVES else method for method in methods]


def slow(*case):
    """One case of a parametrised test, which only `-m slow` runs."""
    return pytest.param(*case, marks=pytest.mark.slow)


def random_image(rng, colour=(128, 128, 128), size=(32, 32)):
    """Smooth blobs around a colour. `size` is (width, height)."""
    coarse = np.clip(colour + rng.normal(0, 30, (4, 4, 3)), 0, 255).astype(np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def write_images(folder, per_class, mixed_sizes=False, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            size = tuple(rng.integers(36, 64, 2).tolist()) if mixed_sizes else (32, 32)
            random_image(rng, colour, size).save(folder / name / f"{i}.png")
    return folder


@functools.cache
def garments(label):
    """The bundled sample's gray images of one class, (1000, 28, 28)."""
    with np.load(ROOT / "assets" / "sample.npz") as sample:
        return sample["train_images"][sample["train_labels"] == label]


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_table(path, header, rows):
    path.write_text(header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def write_shots(folder, seed, n_objects=60, n_shots=6):
    """Shots of bags, with labels that mean nothing: other exposures, shifts of up to 2 px, noise, and JPEG or PNG.

    grouped.csv lists them with their objects. Returns its rows.
    """
    rng, rows = np.random.default_rng(seed), []
    for number, pixels in enumerate(garments(8)[rng.permutation(1000)[:n_objects]]):
        for shot in range(n_shots):
            top, left = rng.integers(3, size=2)
            shifted = np.pad(pixels, 1)[top : top + 28, left : left + 28]
            noisy = shifted * rng.uniform(0.6, 1) + rng.integers(9, size=(28, 28))
            file = f"{'ab'[number % 2]}/{number}-{shot}.{['png', 'jpg'][shot % 2]}"
            save_image(folder / file, noisy.clip(0, 255).astype("u1"), quality=90)
            rows.append((file, file[0], f"object {number}"))
    write_table(folder / "grouped.csv", "path,label,group", rows)
    return rows


def write_sounds(folder, per_class, seed=0):
    soundfile = pytest.importorskip("soundfile")
    rng = np.random.default_rng(seed)
    for name, pitch in PITCHES.items():
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            time = np.arange(rng.integers(900, 3000)) / 8000
            tone = 0.3 * np.sin(2 * np.pi * pitch * rng.uniform(0.9, 1.1) * time) + rng.normal(0, 0.02, len(time))
            soundfile.write(folder / name / f"{i}.wav", tone, 8000)
    return folder


def flags(method, data, out, *more):
    """A run of a few small steps. Later flags override earlier ones."""
    own = {"moco": ["--bn-groups", 4, "--queue-size", 40], "cpc": ["--window", 1600, "--steps-ahead", 2]}
    own["dino"] = ["--head-layers", 2, "--center-momentum", 0.9, "--frozen-prototype-epochs", 0.25]  # `quick` has none
    common = ["--recipe", "quick", "--batch-size", 16, "--max-steps", 3, "--eval-every", 0, "--workers", 0]
    hardware = ["--device", "cpu", "--precision", "fp32"]
    words = ["--method", method, "--data", data, "--out", out, *common, *hardware, *own.get(method, []), *more]
    return [str(word) for word in words]


def run(method, data, out, *more):
    """Train in this process, and return the checkpoint."""
    train.main(flags(method, data, out, *more))
    return torch.load(out / "checkpoint.pt")


def adapt(method, data, out, *more):
    """`run` without a --recipe."""
    words = flags(method, data, out, *more)
    del words[words.index("--recipe") : words.index("--recipe") + 2]
    train.main(words)
    return torch.load(out / "checkpoint.pt")


@contextmanager
def stop_at(step, how=signal.SIGTERM, handler=None, is_slow=False):
    """A run in this process gets a signal during this step. Several processes stop at once only if it `is_slow`."""
    begin_step = Method.begin_step  # the hook that the loop calls for every method

    def signalling(model, seed, done, epochs_done):
        time.sleep(0.06 if is_slow else 0)
        if done + 1 == step:
            signal.raise_signal(how)
        begin_step(model, seed, done, epochs_done)

    before = signal.getsignal(how)
    signal.signal(how, before if handler is None else handler)
    try:
        with mock.patch.object(Method, "begin_step", signalling):
            yield
    finally:
        signal.signal(how, before)


@contextmanager
def importing_from(fork):
    """The project's modules are imported anew from this folder, which saves starting another Python."""
    names = {"twoview", "methods", *(file.stem for file in fork.glob("*.py"))}

    def taken_out():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in names}

    ours = taken_out()
    try:
        with mock.patch("sys.path", [str(fork), *sys.path]), mock.patch("sys.meta_path", [*sys.meta_path]):
            yield
    finally:
        taken_out()
        sys.modules.update(ours)


@contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def call(script, *arguments):
    return script.main([str(word) for word in arguments])


def refusal(action, *arguments):
    """The one-line message that the action ends with."""
    is_command = action is call or getattr(action, "__name__", "") == "main"
    with pytest.raises(SystemExit if is_command else (UserError, SystemExit)) as caught:
        action(*arguments)
    (message,) = caught.value.args
    assert isinstance(message, str) and "\n" not in message
    return message


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def torchrun(processes, script, *arguments, check=True, environment=ENVIRONMENT):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc_per_node={processes}", *map(str, [script, *arguments])]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert not check or done.returncode == 0, done.stderr[-4000:]
    return done


def descendants(pid):
    """On Linux: the children, each followed by its own descendants."""
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return [each for child in children for each in (child, *descendants(child))]


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def relative_error(ours, theirs):
    """The largest |a - b| / |b| over the tensors of two state dicts. The floor is for tensors that are near zero."""
    assert ours.keys() == theirs.keys()
    pairs = [(ours[name].double(), theirs[name].double()) for name in ours]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-2) for a, b in pairs]).max().item()  # NaN if any is
