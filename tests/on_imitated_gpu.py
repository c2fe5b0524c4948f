"""What test_devices.py runs on imitated_gpu.py's device: on_imitated_gpu.py FOLDER. It writes FOLDER/found.json."""

import importlib.util
import json
import os
import sys
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import export
import linear_eval
import train
import twoview
from run import Run

import imitated_gpu
import signals_data
from helpers import IMAGE_METHODS, adapt, call, relative_error, run, stop_at, write_images, write_sounds
from imitated_gpu import DEVICE, EVENTS

ON_IT = "--device", "toy:0", "--workers", 0
in_steps = set()  # the events of second steps, which neither log nor save


def watched(batches):
    def noting(*args):
        counts = []
        for batch in batches(*args):
            counts.append(len(EVENTS))
            yield batch
        in_steps.update(EVENTS[counts[1] : counts[2]] if len(counts) > 3 else [])

    return noting


def commands():
    images, photos = write_images(Path("images"), 16), write_images(Path("photos"), 16, mixed_sizes=True)
    for method in IMAGE_METHODS:
        run(method, images, Path(method), *ON_IT, "--max-steps", 4)
    if importlib.util.find_spec("soxr"):
        run("cpc", write_sounds(Path("sounds"), 16), Path("cpc"), *ON_IT, "--max-steps", 4)
        call(linear_eval, "cpc", *ON_IT)
    with stop_at(1), suppress(SystemExit):
        run("moco", photos, Path("streamed"), *ON_IT, "--micro-batch-size", 8, "--optimizer", "lars", "--max-steps", 5)
    call(train, "--out", "streamed", "--resume", "--eval-every", 9, *ON_IT)
    adapt("distill", photos, Path("student"), *ON_IT, "--teacher", "simclr", "--init", "byol", "--max-steps", 4)

    for mode, *more in ["linear", "--folds", 2], ["knn", "--random-init"], ["sgd", "--epochs", 4]:
        call(linear_eval, "simclr", "--mode", mode, *more, *ON_IT)
    tuning = "--mode", "finetune", "--epochs", 1, "--lr", 0.001, "--errors", "errors.csv"
    call(linear_eval, "simclr", *tuning, "--save", "tuned.pt", *ON_IT)
    outputs = "--weights", "w.pt", "--embeddings", "e.npz", "--predictions", "p.csv", "--to-label", 3, "labels.csv"
    outputs += "--patches", "patches.png"
    call(export, "tuned.pt", "--data", photos, *outputs, *ON_IT)

    sgd = "--optimizer", "sgd", "--max-steps", 1
    here, there = run("simclr", images, Path("here"), *sgd), run("simclr", images, Path("there"), *sgd, *ON_IT)
    return relative_error(there["model"], here["model"])


def from_python():
    data = signals_data.Signals()
    model = signals_data.train(Path("own"), device=DEVICE, eval_every=1)
    assert model.device == DEVICE and len(model.embed(data)) == len(data)
    twoview.evaluate(model, data, workers=0)
    twoview.evaluate(model, data, mode="finetune", transform=signals_data.mask, epochs=1, lr=0.001, workers=0)
    assert len(twoview.load("tuned.pt", device=DEVICE).predict("photos")) == 48


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    Run.batches, linear_eval.Task.batches = watched(Run.batches), watched(linear_eval.Task.batches)
    with imitated_gpu.Rules(), torch.autograd.set_multithreading_enabled(False):
        error = commands()
        from_python()
    Path("found.json").write_text(json.dumps({"all": sorted(set(EVENTS)), "steps": sorted(in_steps), "error": error}))
