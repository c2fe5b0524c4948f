"""What only a GPU can show. These skip without one."""

import json
import os

import numpy as np
import pytest
import torch

import export
import linear_eval
import utils
from loader import TrainingBatches
from networks import build_backbone
from twoview import full_config
from twoview.evaluation import verdict
from twoview.training import full_run
from twoview.weights.loading import build_method

from helpers import (
    IMAGE_METHODS,
    METHODS,
    ROOT,
    call,
    flags,
    in_float64,
    metrics,
    relative_error,
    run,
    stop_at,
    torchrun,
)
from package_helpers import every_recipe, load, table_of_pixels
from stepping import whole_stepper

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU, CUDA = torch.device("cpu"), torch.device("cuda")
OUR_RECIPES = [key for key in every_recipe() if key[0] in ("quick", "fast", "speedrun", "speedrun-long", "adapt")]


@pytest.mark.parametrize("compiled", [False, True])
def test_views_are_the_cpus(compiled):
    c = full_config.resolve(batch_size=32, blur_prob=(0.5, 0.5), solarize_prob=(0.5, 0.5))
    items = table_of_pixels(torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8), torch.zeros(64).long())
    on_cpu = [views for views, _ in TrainingBatches(items, c)(range(4), CPU, 0)]
    on_gpu = [views for views, _ in TrainingBatches(items, c, compiled=compiled)(range(4), CUDA, 0)]
    torch.testing.assert_close(on_gpu, on_cpu, atol=2e-3, rtol=0, check_device=False)


def update(saved):
    """How far a run has moved the backbone's weights, as one vector."""
    c = full_config.new_config(**saved["config"])
    start = torch.load(c.init) if c.init else build_method(c).encoder.backbone.state_dict()
    names = [name for name in start if name.endswith(("weight", "bias"))]
    return torch.cat([(saved["model"][f"encoder.backbone.{name}"] - start[name]).flatten() for name in names])


def error(ours, theirs):
    return ((ours - theirs).norm() / theirs.norm()).item()


@pytest.mark.parametrize(("recipe", "method"), OUR_RECIPES)
def test_in_float64_a_resumed_run_has_the_cpus_updates(recipe, method, data, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "give", lambda *_: None)  # at 224 px, it would take the most time
    words = ["--recipe", recipe, "--eval-every", 1, *(["--teacher", checkpoint] if method == "distill" else [])]
    words += ["--bound", "jsd"] if method == "dim" else []  # InfoNCE leaves a bias no gradient, but Muon takes its sign
    with in_float64():
        if recipe == "adapt":
            arch = "vit-quick" if method == "ibot" else "resnet18"
            torch.save(build_backbone(arch).state_dict(), tmp_path / "start.pt")
            words += ["--init", tmp_path / "start.pt", "--arch", arch, "--image-size", 32]
        on_cpu = run(method, data, tmp_path / "cpu", *words)
        with stop_at(1), pytest.raises(SystemExit):
            run(method, data, tmp_path / "gpu", *words, "--device", "cuda")
        on_gpu = run(method, data, tmp_path / "gpu", *words, "--device", "cuda", "--resume")
        assert error(update(on_gpu), update(on_cpu)) < 1e-6
    assert relative_error(on_gpu["model"], on_cpu["model"]) < 1e-6


def gradient(c, batch, device, precision, dtype=torch.float32, compiled=False):
    model = full_run.build(c, device, precision, compiled)[0].to(dtype)
    model.begin_step(0, 0, 0.0)
    with utils.autocast(device, precision):
        loss = model([x.to(device, dtype if x.is_floating_point() else x.dtype) for x in batch])
    loss.backward()
    return torch.cat([p.grad.flatten().cpu().double() for p in model.parameters() if p.requires_grad])


def small(method, **more):
    """Settings, and a batch of views that have something in common."""
    if method == "cpc":
        return full_config.resolve(method, steps_ahead=2, **more), [torch.randn(16, 1600) / 20, torch.full((16,), 1600)]
    c = full_config.resolve(method, batch_size=32, **more)
    return c, next(TrainingBatches(load("sample").train, c)(range(1), CPU, 0))[0]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_the_gradient_is_as_near_float64s_as_its_precision_allows(method, precision):
    """The CPU shows what each precision costs. A GPU's float32 convolutions are TF32, which has fp16's digits."""
    (c, batch), precision = small(method, micro_batch_size=16), utils.pick_precision(precision, CUDA)
    exact = gradient(c, batch, CPU, "fp32", torch.float64)
    allowed = 2 * error(gradient(c, batch, CPU, "fp16" if precision == "fp32" else precision), exact) + 0.01
    assert error(gradient(c, batch, CUDA, precision), exact) < min(allowed, 0.5)


@pytest.mark.parametrize("method", ["simclr", "moco"])
def test_compiling_keeps_the_gradient(method):
    c, batch = small(method)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert error(gradient(c, batch, CUDA, "fp32", compiled=True), gradient(c, batch, CPU, "fp32")) < 0.01


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_mixed_precision_trains_from_streamed_files(method, precision, request, tmp_path):
    """fp16 skips its first steps, while it looks for a scale."""
    data = request.getfixturevalue("sounds" if method == "cpc" else "photos")
    words = ["--device", "cuda", "--precision", precision, "--max-steps", 24, "--eval-every", 8, "--workers", 2]
    assert update(run(method, data, tmp_path, *words)).norm() > 0.1
    assert metrics(tmp_path)[-1]["effective_rank"] > 2


@pytest.mark.parametrize(("recipe", "method"), [*OUR_RECIPES, *(("cifar", method) for method in IMAGE_METHODS)])
def test_a_step_never_waits_for_the_gpu(recipe, method):
    own = {"cpc": {"steps_ahead": 2}, "supervised": {"n_classes": 4}}.get(method, {})
    c = full_config.resolve(method, recipe, batch_size=16, **own)
    precision = "bf16" if utils.pick_precision("auto", CUDA) == "bf16" else "fp32"
    step = whole_stepper(full_run.build(c, CUDA, precision), c, CUDA, precision)
    step()  # cuDNN's search does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("mode", ["linear", "knn", "sgd", "finetune"])
def test_evaluation_runs_on_the_gpu(mode, checkpoint, photos, capsys):
    call(linear_eval, checkpoint, "--data", photos, "--mode", mode, "--device", "cuda", "--workers", 0, "--json")
    assert json.loads(capsys.readouterr().out)["top1"] > 80


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", 5e-3), ("fp16", 5e-3), ("auto", 2e-2)])
def test_exported_embeddings_are_the_cpus(precision, allowed, checkpoint, photos, tmp_path):
    for device, more in ("cpu", []), ("cuda", ["--precision", precision]):
        call(
            export, checkpoint, "--data", photos, "--embeddings", tmp_path / f"{device}.npz", "--device", device, *more
        )
    on_cpu, on_gpu = (torch.from_numpy(np.load(tmp_path / f"{name}.npz")["embeddings"]) for name in ("cpu", "cuda"))
    assert error(on_gpu, on_cpu) < allowed


@pytest.mark.parametrize(("processes", "job"), [(1, "simclr"), (2, "simclr"), (2, "simclr --compile"), (2, "moco")])
def test_nccl_trains_the_same_model_as_one_process(processes, job, images, tmp_path):
    if torch.cuda.device_count() < processes:
        pytest.skip("needs two GPUs")
    method, *more = job.split()
    words = ["--device", "cuda", "--optimizer", "sgd", "--lr", 0.002, "--eval-every", 1, *more]
    torchrun(processes, ROOT / "train.py", *flags(method, images, tmp_path / "nccl", *words), environment=os.environ)
    alone = run(method, images, tmp_path / "alone", *words)
    assert error(update(torch.load(tmp_path / "nccl" / "checkpoint.pt")), update(alone)) < 0.1  # TF32 again
