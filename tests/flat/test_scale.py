"""Global batch norm, evaluations that are stopped, and a laptop."""

import itertools
import signal
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision import datasets

import config
import linear_eval
import loader
import networks
import train
import utils
from models import Method, build_method, ema_update
from run import Run

from helpers import assert_identical, call, metrics, refusal, run, slow, stop_at


@pytest.fixture
def global_norm():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield networks._GlobalBatchNorm(nn.BatchNorm2d(3, momentum=1.0))
    dist.destroy_process_group()


@pytest.mark.parametrize(("dtype", "mean"), [(torch.bfloat16, 100), (torch.float16, 1000), (torch.float32, 10_000)])
def test_global_batch_norm_keeps_a_small_variance_beside_a_large_mean(dtype, mean, global_norm):
    x, dy = (torch.randn(16, 3, 8, 8) + mean).to(dtype).requires_grad_(), torch.randn(16, 3, 8, 8).to(dtype)
    exact = x.detach().double().requires_grad_()
    (y := global_norm(x)).backward(dy)
    (expected := F.batch_norm(exact, None, None, training=True)).backward(dy.double())
    torch.testing.assert_close(global_norm.running_var, exact.var(dim=(0, 2, 3)).float(), rtol=1e-5, atol=0)
    assert y.dtype == dtype and (y - expected).abs().max() < 0.02 and (x.grad - exact.grad).abs().max() < 0.03


def test_global_batch_norm_keeps_no_more_activations_than_torchs(global_norm):
    x, kept = torch.randn(16, 3, 8, 8).bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        global_norm(x)
    assert [tensor.data_ptr() for tensor in kept if tensor.numel() > 3] == [x.data_ptr()]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.__name__.split(".")[0], args))
        return function(*args, **kwargs or {})


def test_the_ema_of_a_resnet_is_two_calls():
    target, online = networks.build_backbone("resnet18"), networks.build_backbone("resnet18")
    with Recording() as recording:
        ema_update(target, online, 0.9)
        ema_update(nn.Identity(), nn.Identity(), 0.9)
    assert len(recording.calls) == 2


@pytest.mark.parametrize(("method", "count"), [("simclr", 0), ("byol", 0), ("moco", 2 * 2 * 5)])
def test_only_statistics_that_can_differ_are_averaged(method, count, monkeypatch):
    """MoCo has two encoders, each with a mean and a variance in four stages and the head."""
    monkeypatch.setattr(networks, "world_size", lambda: 2)
    networks.global_batch_norm(model := build_method(config.resolve(method)))
    assert len(networks.own_statistics(model)) == count


def test_a_vits_idle_mask_token_starts_no_search_in_each_step():
    options = utils.ddp_options(build_method(config.resolve(arch="vit-quick")))
    assert options["static_graph"] and not options.get("find_unused_parameters")


def test_muon_multiplies_in_the_runs_precision_and_takes_nearly_the_same_step():
    gradient, steps = torch.randn(64, 96), {}
    for precision, dtype in utils.DTYPES.items():
        (weight := nn.Parameter(torch.zeros(64, 96))).grad = gradient.clone()
        with Recording() as recording:
            utils.Muon([weight], 1.0, precision=precision).step()
        assert {args[0].dtype for name, args in recording.calls if name in ("mm", "addmm")} == {dtype}
        steps[precision] = weight.detach()
    assert all((each - steps["fp32"]).norm() < 0.03 * each.norm() for each in steps.values())
    assert train.build(config.resolve(), torch.device("cpu"), "bf16")[1].dtype == torch.bfloat16


@pytest.mark.parametrize("words", [["sgd", "--epochs", 6], slow(["finetune", "--epochs", 1, "--lr", 1e-3, 1e-2])])
def test_a_killed_evaluation_resumes_to_the_same_classifier(words, few, tmp_path, monkeypatch, evaluate):
    run("simclr", few, tmp_path, "--image-size", 8)
    fitted, steps, fit = [], [], linear_eval.fit
    monkeypatch.setattr(linear_eval, "fit", lambda *args: fitted.append(fit(*args)) or fitted[-1])
    monkeypatch.setattr(utils, "seed_dropout", lambda seed, step: steps.append(step))
    words, total = [tmp_path, "--mode", *words, "--save-every", 0], 6 if "sgd" in words else 3 * 20
    unbroken = evaluate(*words)
    assert len(steps) == total

    dying = mock.patch.object(utils, "seed_dropout", side_effect=[None] * (total - 2) + [MemoryError])
    with dying, pytest.raises(MemoryError):
        evaluate(*words)
    evaluate(*words, "--seed", 1)  # another evaluation neither takes that one's progress nor deletes it
    with mock.patch("linear_eval.added_flags", return_value={"smoothing": 0.5}):  # nor one with a fork's other flag
        evaluate(*words)
    assert len(steps) == 3 * total and list(tmp_path.glob("unfinished-*"))
    assert evaluate(*words) == unbroken and len(steps) == 3 * total + 2 and not list(tmp_path.glob("unfinished-*"))
    assert_identical(*([part.state_dict() for part in each[:2]] for each in (fitted[0], fitted[-1])))


def test_the_estimate_of_a_long_run_comes_before_its_check_which_a_signal_ends(few, tmp_path, monkeypatch, capsys):
    def signalling(*args):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the check went on")

    words = "--max-steps", 10**9, "--eval-every", 1, "--resume"
    with mock.patch("run.in_shards", signalling), pytest.raises(SystemExit, match="143"):
        run("simclr", few, tmp_path, *words)
    said = capsys.readouterr().out
    assert "hours more of training. For a CPU, use --recipe speedrun" in said and "saved at step 0" in said
    monkeypatch.setattr(Run, "record_step", mock.Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        run("simclr", few, tmp_path, *words)
    assert [line["step"] for line in metrics(tmp_path) if "knn_top1" in line] == [0]


@pytest.mark.parametrize(("variable", "expected"), [(None, [4, 4, 4, 3, 1, 4]), ("4", [4] * 6)])
def test_a_run_takes_a_thread_for_each_free_core(variable, expected, few, tmp_path, monkeypatch):
    threads, seen, clock, begin_step = [4], [], itertools.count(), Method.begin_step
    monkeypatch.setenv("OMP_NUM_THREADS", variable) if variable else monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("run.sys", mock.Mock(platform="linux", modules={}))
    monkeypatch.setattr("run.time", mock.Mock(monotonic=clock.__next__, perf_counter=clock.__next__))
    monkeypatch.setattr(utils, "free_cores", lambda: iter([0, 3.9, 3.2, 0.4, 16, 2]))
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(
        Method, "begin_step", lambda *args, **more: seen.append(threads[-1]) or begin_step(*args, **more)
    )
    run("simclr", few, tmp_path, "--max-steps", 6)
    assert seen == expected and threads[-1] == 4


def test_free_cores_are_the_idle_ones_and_those_that_we_use(monkeypatch):
    """In two seconds, core 0 is idle for one, and ours for one. Another program has core 1, and core 2 is not ours."""
    later = "cpu 9 9 9 9 9 9 9 9\ncpu0 150 0 0 110 0 0 0 0\ncpu1 250 0 0 10 0 0 0 0\ncpu2 50 0 0 210 0 0 0 0"
    texts = ["\n".join(f"cpu{core} 50 0 0 10 0 0 0 0" for core in range(3)), later]
    monkeypatch.setattr(utils, "Path", lambda name: mock.Mock(read_text=lambda: texts.pop(0)))
    monkeypatch.setattr(utils, "os", mock.Mock(sched_getaffinity=lambda _: {0, 1}, sysconf=lambda _: 100))
    monkeypatch.setattr(utils, "time", mock.Mock(process_time=iter([3, 4]).__next__, monotonic=iter([7, 9]).__next__))
    assert list(itertools.islice(utils.free_cores(), 2))[1] == pytest.approx(1)


def test_a_long_runs_online_probe_learns_from_one_step_in_eight(few, tmp_path):
    with stop_at(10), pytest.raises(SystemExit):
        run("simclr", few, tmp_path, "--max-steps", 10**6)
    assert torch.load(tmp_path / "checkpoint.pt")["probe"]["steps"] == 2


def test_stl10_is_held_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOVIEW_DATA", str(tmp_path))
    monkeypatch.setattr(datasets.stl10, "check_integrity", lambda *args: True)
    (folder := tmp_path / "stl10_binary").mkdir()
    for part, count in ("train", 10), ("test", 16), ("unlabeled", 200):
        np.zeros((count, 3, 96, 96), np.uint8).tofile(folder / f"{part}_X.bin")
        np.ones(count, np.uint8).tofile(folder / f"{part}_y.bin")
    (folder / "class_names.txt").write_text("cat\ndog\n")
    tracemalloc.start()
    try:
        data = loader.load("stl10")
        assert data.train.pixels.nbytes < tracemalloc.get_traced_memory()[1] < 1.3 * data.train.pixels.nbytes
    finally:
        tracemalloc.stop()


def test_the_way_to_fetch_cifar10_by_hand_is_said_before_the_download(tmp_path, monkeypatch, capsys):
    def offline(*args, **more):
        assert f"{datasets.CIFAR10.url} in {tmp_path}" in capsys.readouterr().err
        raise OSError("no network")

    monkeypatch.setenv("TWOVIEW_DATA", str(tmp_path))
    monkeypatch.setattr(datasets.cifar, "download_and_extract_archive", offline)
    assert "no network" in refusal(call, train, "--data", "cifar10")


def test_a_failure_between_two_polls_never_repeats_a_batch(few, tmp_path, monkeypatch):
    draw = loader.TrainingBatches.draw
    monkeypatch.setattr(loader.TrainingBatches, "draw", lambda self, step: draw(self, step) if step < 2 else 1 / 0)
    monkeypatch.setattr(Run, "poll", lambda self: (0, 0))
    monkeypatch.setattr(Method, "after_step", after_step := mock.Mock())
    with pytest.raises(ZeroDivisionError):
        run("simclr", few, tmp_path, "--max-steps", 9)
    assert after_step.call_count == 2
