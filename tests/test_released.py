"""Programs and files of a release keep working. The release's own code is run to say what they are."""

import importlib
import inspect
import json
import shutil
import subprocess
import sys
from functools import reduce
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import export
import linear_eval
import losses
import models
import sources
import train
import twoview
from networks import Encoder, build_backbone, mlp
from utils import gather, my_rows

from helpers import ENVIRONMENT, ROOT, assert_identical, call, flags, metrics, run
from released.use_release import flags_of

RELEASED = ROOT / "tests" / "released"
RUNS = {method: (method, "images", []) for method in ("simclr", "moco", "byol", "dim")}
RUNS |= {
    "cpc": ("cpc", "sounds", []),
    "streamed": ("byol", "photos", ["--blur-prob", 0.5, 0.5, "--solarize-prob", 0.5, 0.5, "--optimizer", "adamw"]),
    "micro": ("byol", "images", ["--micro-batch-size", 4, "--optimizer", "sgd", "--blur-prob", 1, 0.1]),
    "bf16": ("byol", "images", ["--precision", "bf16"]),
    "published": ("simclr", "images", ["--recipe", "cifar", "--arch", "quick"]),  # whose row has new settings now
    "held-out": ("simclr", "unsplit", []),
    "awkward": ("simclr", "awkward", []),  # today, its files would be listed, split and decoded otherwise
    "long": ("simclr", "long", []),
}


@pytest.fixture(scope="module")
def old(request, tmp_path_factory, images, photos):
    """A folder that release 8a66019 has filled."""
    root = tmp_path_factory.mktemp("released")
    data = {"images": images, "photos": photos, "unsplit": shutil.copytree(images / "train", root / "unsplit")}
    for i in range(40):
        pixels = np.random.default_rng(i).integers(4096, size=(20, 200), dtype="u2")
        for path in f"awkward/seg_{'train' if i % 2 else 'test'}/{i % 3}/{i}.tif", f"awkward/{i}.pgm", f"long/{i}.tif":
            (path := root / "files" / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels if "long" in path.parts else pixels[:, :30]).save(path, tiffinfo={274: 6})
    data |= {"awkward": root / "files" / "awkward", "long": root / "files" / "long"}
    if find_spec("soundfile"):
        data["sounds"] = request.getfixturevalue("sounds")
    jobs = []
    for name, (method, kind, more) in RUNS.items():
        for folder, stop in [(name, None), (f"stopped-{name}", 2)] if kind in data else []:
            jobs.append(("train", flags(method, data[kind], root / folder, "--max-steps", 5, *more), stop))
    for script, *words in [
        ("linear_eval", root / "simclr", "--save", root / "classifier.pt"),
        ("export", root / "classifier.pt", "--weights", root / "weights.pt", "--predictions", root / "predictions.csv"),
        ("export", root / "simclr", "--embeddings", root / "embeddings.npz"),
    ]:
        jobs.append((script, [*map(str, words), "--data", str(photos), "--device", "cpu", "--workers", "0"], None))
    (root / "jobs.json").write_text(json.dumps(jobs))
    # The same threads as here, since another count rounds differently.
    settings = {"PYTHONPATH": str(RELEASED / "8a66019.zip"), "OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, RELEASED / "use_release.py", root / "jobs.json", root / "public.json"]
    done = subprocess.run(command, env=ENVIRONMENT | settings, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


def test_every_released_name_still_takes_the_released_calls(old):
    released = json.loads((old / "public.json").read_text())["names"]
    assert sum(map(len, released.values())) == 247  # of the release, so that the listing cannot go quietly empty
    for module, names in released.items():
        for name, parameters in names.items():
            value = reduce(getattr, name.split("."), importlib.import_module(module))
            if parameters is None or not callable(value):
                continue
            now = inspect.signature(value).parameters
            positional = [was for was, kind, _ in parameters if kind.startswith("POSITIONAL")]
            assert list(now)[: len(positional)] == positional, (module, name)
            optional = {was for was, kind, has_default in parameters if has_default or kind.startswith("VAR")}
            required = {p.name for p in now.values() if p.default is p.empty and not p.kind.name.startswith("VAR")}
            assert required <= {was for was, *_ in parameters} - optional, (module, name)
            assert all(now[was].kind.name == kind for was, kind, _ in parameters), (module, name)


def test_every_released_flag_and_choice_remains(old):
    for script, released in json.loads((old / "public.json").read_text())["flags"].items():
        now = flags_of(script)
        for flag, choices in released.items():
            assert not now[flag] or set(choices) <= set(now[flag]), (script, flag)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_the_release_stopped_resumes_to_the_weights_that_it_would_have_reached(name, old, tmp_path):
    if not (old / name).exists():
        pytest.skip("needs the audio extra")
    out = shutil.copytree(old / f"stopped-{name}", tmp_path / "run")
    assert torch.load(out / "checkpoint.pt")["step"] == 2
    precision = "bf16" if name == "bf16" else "fp32"
    call(train, "--out", out, "--resume", "--device", "cpu", "--precision", precision, "--workers", 0)
    assert_identical(*(torch.load(folder / "checkpoint.pt")["model"] for folder in (out, old / name)))


@pytest.mark.parametrize("source", ["simclr", "classifier.pt", "weights.pt"])
def test_released_files_give_the_released_embeddings(source, old, photos):
    released = np.load(old / "embeddings.npz")
    ours = twoview.load(old / source, device="cpu").embed([photos / path for path in released["paths"]])
    np.testing.assert_allclose(ours, released["embeddings"], atol=1e-5)


def test_a_released_classifier_gives_the_released_predictions(old, photos, tmp_path):
    call(export, old / "classifier.pt", "--predictions", tmp_path / "now.csv", "--data", photos, "--device", "cpu")
    assert (tmp_path / "now.csv").read_bytes() == (old / "predictions.csv").read_bytes()


def test_a_released_run_is_judged_and_started_from(old, images, tmp_path, capsys):
    call(linear_eval, old / "moco", "--mode", "knn", "--json")
    assert json.loads(capsys.readouterr().out)["top1"] > 90
    started = run("moco", images, tmp_path, "--init", old / "moco" / "checkpoint.pt", "--lr", 1e-20)["model"]
    released = torch.load(old / "moco" / "checkpoint.pt")["model"]
    assert_identical(started["encoder.head.0.weight"], released["encoder.head.0.weight"])


def test_a_released_run_keeps_its_split_and_warns_if_its_data_has_changed(old, tmp_path, capsys, monkeypatch):
    datasets, load = [], sources.load
    monkeypatch.setattr(sources, "load", lambda *args, **more: datasets.append(load(*args, **more)) or datasets[-1])
    call(linear_eval, old / "held-out", "--mode", "knn")
    assert "warning" not in capsys.readouterr().err
    assert datasets[0].train.fingerprint() == torch.load(old / "held-out" / "checkpoint.pt")["data_fingerprint"]

    call(linear_eval, old / "classifier.pt", "--mode", "knn", "--data", old / "unsplit")
    assert "does not record all the files that it trained on" in capsys.readouterr().err
    new = old / "unsplit" / "red" / "new.png"
    Image.new("RGB", (32, 32), "red").save(new)
    try:
        call(linear_eval, old / "held-out", "--mode", "knn")
    finally:
        new.unlink()
    assert "has changed since" in capsys.readouterr().err


class ReleasedStyle(models.Method):
    """All that the first release asked of a method: children that are networks, `forward` and `after_step`."""

    def __init__(self):
        super().__init__()
        self.encoder = Encoder(build_backbone("quick"), mlp([256, 32, 8]))
        self.extra = nn.Linear(8, 8)
        self.seen = []

    def forward(self, views):
        z1, z2 = (gather(self.extra(self.encoder(x))) for x in views)
        return losses.nt_xent(z1, z2, 0.5, anchors=my_rows(len(z1)))

    def after_step(self, progress):
        self.seen.append(progress)


def test_a_subclass_written_for_the_release_trains_as_it_is(images, tmp_path, monkeypatch):
    model = ReleasedStyle()
    monkeypatch.setattr(train, "build_method", lambda config: model)
    run("simclr", images, tmp_path, "--micro-batch-size", 4, "--eval-every", 1)
    assert model.seen == [0, 1 / 3, 2 / 3] and {"loss", "effective_rank", "knn_top1"} <= set(metrics(tmp_path)[-1])
