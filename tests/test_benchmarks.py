"""The benchmarks still run, at sizes that measure nothing."""

import json
import os
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import train
from benchmarks import common, rank, scale
from benchmarks.common import Finished, Results
from twoview import full_config

from helpers import METHODS, metrics, random_image, save_image, stop_at
from package_helpers import load, names

pytestmark = pytest.mark.slow


def saved(out):
    return json.loads((out / "results.json").read_text())


@pytest.fixture
def peers(monkeypatch):
    """The development extras, on one core."""
    if not (find_spec("lightly") and find_spec("kornia") and find_spec("matplotlib")):
        pytest.skip("needs lightly, kornia and matplotlib")
    for module in "baselines", "versus_lightly":
        monkeypatch.setattr(f"benchmarks.{module}.CORES", 1)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_gpu_benchmark_in_its_tiny_mode(peers, images, tmp_path, monkeypatch):
    from benchmarks import gpu

    def in_this_process(words):
        train.main(words[2:])
        return Finished("", seconds=1, peak_mb=0)

    monkeypatch.setattr(gpu, "run", in_this_process)
    parts = ["peers", "compiled", "methods", "memory", "training"]
    gpu.main(["--tiny", "--data", str(images), "--out", str(tmp_path), "--parts", *parts])
    results = saved(tmp_path)
    assert results["byol, cifar, batch 16"]["logs, %"] > 0
    assert all(results[name]["linear"] > 50 for name in ("twoview", "student", "tuned lightly, for as long"))
    assert {name.split(",")[0] for name in results} > {*METHODS, "distill", "lightly with kornia", "tuned lightly"}


def test_the_published_runs_go_in_order_and_resume(peers, images, tmp_path, monkeypatch):
    from benchmarks import gpu

    def part(out):
        gpu.main(["--tiny", "--data", str(images), "--runs", str(tmp_path), "--out", str(out), "--parts", "published"])

    monkeypatch.setattr(gpu, "run", lambda words: train.main(words[2:]))
    with stop_at(1), pytest.raises(SystemExit):
        part(tmp_path / "stopped")
    assert [run.name for run in (tmp_path / "tiny").iterdir()] == ["moco"]
    before = metrics(tmp_path / "tiny" / "moco")
    part(tmp_path / "ended")
    scored = {name.split(",")[0]: x for name, x in saved(tmp_path / "ended").items() if name.endswith("200 epochs")}
    assert list(scored) == ["moco", "byol", "simclr"] and all(each["linear"] > 50 for each in scored.values())
    *earlier, last = metrics(tmp_path / "tiny" / "moco")
    assert earlier == before and (before[-1]["step"], last["step"]) == (1, 2)
    moco = torch.load(tmp_path / "tiny" / "moco" / "checkpoint.pt")["config"]
    assert (moco["recipe"], moco["epochs"], moco["symmetric"], moco["loss_weight"]) == ("cifar", 200, False, 1)


def test_the_gpu_benchmarks_own_network_takes_a_step(peers, images):
    from benchmarks import baselines, gpu

    c = full_config.resolve(**gpu._SPRINT | {"batch_size": 4, "optimizer": "adamw"})
    training = baselines.ours(c, load(images).train, common.CPU, "bf16", total=1)
    assert next(training.steps)[0].isfinite() and training.backbone.width == 7424 and c.eval_resize == 32


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_the_comparison_with_lightly_gives_every_entry_one_precision(peers, images, tmp_path, precision, dtype):
    from benchmarks import versus_lightly

    split, results, seen = load(images).train, Results(tmp_path, "test"), set()
    versus_lightly.views(split, 8, 1, results)

    def note(module, _, output):
        if isinstance(module, torch.nn.Conv2d):
            seen.add(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        versus_lightly.training(
            full_config.resolve(batch_size=8, image_size=8, optimizer="sgd"), split, 1, precision, results
        )
    assert seen == {dtype}
    assert saved(tmp_path)[f"images a second, quick, batch 8, {precision}"]["lightly with kornia"]["median"] > 0


def test_a_peer_that_follows_the_clock_warms_up_for_the_recipes_share_of_its_time(peers, images):
    from benchmarks import baselines

    c, split = full_config.resolve(batch_size=8, epochs=100, warmup_epochs=4, lr=1.0), load(images).train
    rates = baselines._learning_rates(c, split, baselines.ENDLESS, iter([0.01, 0.04, 0.52]))
    assert list(rates) == pytest.approx([0.25, 1, 0.5], abs=1e-3)


def test_the_trials_hold_out_training_images_alone(images):
    whole = load(images)
    held_out = common.held_out(whole)
    everything, trained, tested = (set(names(items)) for items in (whole.train, held_out.train, held_out.test))
    assert len(tested) == 9 and not trained & tested and trained | tested == everything


def test_a_commands_peak_memory_is_its_own_and_not_the_benchmarks():
    done = common.run([sys.executable, "-c", "print(len(b'x' * 50_000_000))"])  # with torch, this process has far more
    assert done.output == "50000000\n" and 50 < done.peak_mb < 100
    with pytest.raises(SystemExit, match=r"(?s)this failed.*42"):
        common.run([sys.executable, "-c", "print(6 * 7); exit(1)"])


def test_the_speedrun_benchmark_measures_each_part_and_draws_it(peers, images, tmp_path, monkeypatch, evaluate):
    from benchmarks import speedrun

    caches = []

    def in_this_process(words, **environment):
        caches.append([os.listdir(folder) for folder in environment.values()])
        train.main([*words[2:], "--batch-size", "8", "--max-steps", "2"])
        return Finished("", seconds=90, peak_mb=0)

    monkeypatch.setattr(speedrun, "run", in_this_process)
    monkeypatch.setattr(speedrun, "top1", lambda *words: round(evaluate(*words)["top1"], 2))
    monkeypatch.setattr(speedrun, "clock", lambda _: iter([0.0, 0.5]))
    monkeypatch.setattr(speedrun, "_settings", lambda *a, f=speedrun._settings, **k: f(*a, **k | {"batch_size": 8}))
    for name, value in {"_SEEDS": [0], "_SHORTER": {"speedrun": [18]}, "_TURNS": 1}.items():
        monkeypatch.setattr(speedrun, name, value)
    parts = ["record", "methods", "step", "shorter", "lightly", "choices", "trials"]
    speedrun.main(["--data", str(images), "--out", str(tmp_path), "--parts", *parts])
    results = saved(tmp_path)
    assert caches == [[[]]] * 3 + [[], []]  # each whole run starts with an empty one
    by_linear_eval, by_the_benchmark = results["speedrun, seed 0"], results["speedrun, 18 epochs"]
    assert by_linear_eval == by_the_benchmark | {"peak MB": 0}
    assert all(results[f"held out, {name}"]["steps"] == 2 for name in speedrun._CHOICES)
    speedrun.main(["--plot", str(tmp_path), "--out", str(tmp_path / "plot")])
    assert (tmp_path / "plot" / "speedrun.png").read_bytes().startswith(b"\x89PNG")
    long = tmp_path / "long"
    speedrun.main(["--data", str(images), "--out", str(long), "--parts", "record", "step", "--recipe", "speedrun-long"])
    assert json.loads((long / "seed-0" / "settings.json").read_text())["arch"] == "speedrun3"
    assert saved(long)["TFLOP"] > 2 * results["TFLOP"]


def test_mocos_curve_has_each_epochs_mean_loss_and_knn(peers, images, tmp_path, evaluate):
    from benchmarks import published

    words = ["--batch-size", 8, "--bn-groups", 2, "--queue-size", 16, "--epochs", 2, "--keep-every", 1]
    words += ["--method", "moco", "--data", images, "--recipe", "quick"]
    for every in 1, 4:
        folder = tmp_path / f"every-{every}"
        train.main(list(map(str, [*words, "--log-every", every, "--out", folder])))
    published.main(["--moco", str(folder), "--out", str(tmp_path)])
    losses = torch.tensor([line["loss"] for line in metrics(tmp_path / "every-1") if "loss" in line])
    for epoch, of_its_steps in enumerate(losses.chunk(2), start=1):
        knn = evaluate(folder / f"checkpoint-000{epoch}.pt", "--mode", "knn", "--features", "projection")["top1"]
        result = saved(tmp_path)[f"MoCo, epoch {epoch}"]
        assert (result["loss"], result["knn"]) == pytest.approx((of_its_steps.mean().item(), knn), abs=0.006)
    assert (tmp_path / "moco.png").read_bytes().startswith(b"\x89PNG")


def test_the_probes_curve_has_a_point_for_each_count_of_labels(peers, checkpoint, images, tmp_path, monkeypatch):
    from benchmarks import published

    monkeypatch.setattr(published, "_DINOV2", checkpoint)
    monkeypatch.setattr(published, "_LABEL_FRACTIONS", (0.5, 1.0))
    published.main(["--dinov2", "--data", str(images), "--out", str(tmp_path)])
    assert list(saved(tmp_path))[1:] == ["DINOv2, 24 labels", "DINOv2, 48 labels"]


def test_a_students_knn_is_the_balanced_accuracy_of_linear_eval(checkpoint, tmp_path, evaluate):
    from benchmarks import distillation

    data, rng = tmp_path / "alike", np.random.default_rng(0)
    for split, name, count in ("train", "a", 30), ("train", "b", 30), ("test", "a", 25), ("test", "b", 6):
        for i in range(count):
            save_image(data / split / name / f"{i}.png", np.array(random_image(rng)))
    words = ["--data", data, "--teacher", checkpoint, "--init", checkpoint, "--seeds", 0, "--out", tmp_path]
    distillation.main(list(map(str, [*words, "--batch-size", 16, "--max-steps", 2, "--workers", 0])))
    result = evaluate(tmp_path / "student-0", "--mode", "knn")
    assert saved(tmp_path)["student-0"]["kNN"] == round(result["balanced"], 2) != round(result["top1"], 2)
    assert {"initial", "teacher", "verdict", "adapt"} <= set(saved(tmp_path))


def test_labelling_on_features_that_tell_the_classes_apart():
    from benchmarks import labelling

    labels = torch.arange(200) % 2
    found = labelling.measure(torch.eye(8)[labels] + torch.randn(200, 8) / 10, labels, n_draws=2, pool=60, count=20)
    assert len(found) == 3 and all(each["true"] > 95 and abs(each["gap"]) < 10 for each in found.values())


def test_the_benchmarks_of_scale_and_of_a_rank(tmp_path):
    for i in range(64):
        save_image(tmp_path / "photos" / "a" / f"{i}.jpg", np.asarray(random_image(np.random.default_rng(i))))
    words = "--data", str(tmp_path / "photos"), "--per-class", "2", "--rounds", "1", "--out", str(tmp_path)
    scale.main(["streaming", "listing", *words])
    assert all(
        saved(tmp_path)[name]["ratio"]["median"] > 0 for name in ("streaming, for a GPU", "listing, imagefolder:")
    )
    assert rank.measure({"eager": [common.ROOT, "ours"]}, rounds=1)["eager"]["ms"]["median"] > 0
