"""What only a GPU can show. These skip without one."""

import os

import pytest
import torch

import config
import train
from data import TrainingBatches
from sources import Split

from helpers import IMAGE_METHODS, METHODS, ROOT, flags, metrics, relative_error, run, stop_at, torchrun

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda")


def noise():
    return Split(torch.zeros(64), torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8))


def test_views_are_the_cpus():
    c, split = config.resolve(batch_size=32, blur_prob=(0.5, 0.5), solarize_prob=(0.5, 0.5)), noise()
    on_cpu, on_gpu = (next(TrainingBatches(split.to(d), c)(range(1), d, 0))[0] for d in (torch.device("cpu"), CUDA))
    torch.testing.assert_close([view.cpu() for view in on_gpu], on_cpu, atol=2e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
def test_the_first_loss_is_the_cpus_and_the_run_resumes(method, precision, data, tmp_path):
    run(method, data, tmp_path / "cpu", "--micro-batch-size", 8)
    words = ["--micro-batch-size", 8, "--device", "cuda", "--precision", precision, "--eval-every", 1, "--resume"]
    with stop_at(1), pytest.raises(SystemExit):
        run(method, data, tmp_path / "gpu", *words)
    assert run(method, data, tmp_path / "gpu", *words)["step"] == 3
    assert metrics(tmp_path / "gpu")[1]["loss"] == pytest.approx(metrics(tmp_path / "cpu")[0]["loss"], rel=0.05)


@pytest.mark.parametrize("method", IMAGE_METHODS)
def test_a_step_never_waits_for_the_gpu(method):
    c = config.resolve(method, "cifar", batch_size=16)
    step = train.make_step(*train.build(c, CUDA, "fp32"), "fp32", 1.0)
    batches = TrainingBatches(noise().to(CUDA), c)(range(2), CUDA, 0)
    step(next(batches)[0], 0.01, 0.0)  # cuDNN's search does wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step(next(batches)[0], 0.01, 0.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(("processes", "job"), [(1, "simclr"), (2, "simclr"), (2, "simclr --compile"), (2, "moco")])
def test_nccl_trains_the_same_model_as_one_process(processes, job, images, tmp_path):
    if torch.cuda.device_count() < processes:
        pytest.skip("needs two GPUs")
    method, *more = job.split()
    words = ["--device", "cuda", "--optimizer", "sgd", "--lr", 0.002, "--eval-every", 1, *more]
    torchrun(processes, ROOT / "train.py", *flags(method, images, tmp_path / "nccl", *words), environment=os.environ)
    alone = run(method, images, tmp_path / "alone", *words)["model"]
    assert relative_error(torch.load(tmp_path / "nccl" / "checkpoint.pt")["model"], alone) < 2e-2  # TF32 again
