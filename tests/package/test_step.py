"""One training step: on every recipe, on a device that is not the CPU, in micro-batches and in fp16."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import augment
import train
from config import Schedule
from train import LossScaler
from twoview import batching, full_config
from twoview.training import full_run
from twoview.weights.loading import build_method

from helpers import IMAGE_METHODS, METHODS, assert_identical, run, slow, stop_at, sweep
from package_helpers import every_recipe, of_recipe
from stepping import stepper, whole_stepper

CPU = torch.device("cpu")
RECIPES = every_recipe()


def small(method, **more):
    own = {"moco": {"bn_groups": 4, "queue_size": 40}, "cpc": {"steps_ahead": 2}}.get(method, {})
    return full_config.resolve(method, batch_size=16, image_size=16, **own, **more)


def views(c):
    if c.audio:
        return [torch.randn(16, 1600), torch.randint(800, 1600, (16,))]
    return list(torch.randn(len(c.view_policies()), 16, 3, c.image_size, c.image_size))


CASES = [key if RECIPES[key]["arch"] in ("quick", "fast", "speedrun2") else slow(*key) for key in RECIPES]


@pytest.mark.parametrize(("recipe", "method"), CASES)
def test_every_recipe_takes_real_steps(recipe, method):
    """With its own views and optimiser, on few and small images. One method tries each recipe's ResNet."""
    named, smaller = RECIPES[recipe, method], {"moco": {"bn_groups": 2}, "cpc": {"window": 3200}}.get(method, {})
    if named["arch"].startswith("resnet") and method not in ("simclr", "distill"):
        smaller |= {"arch": "quick", "image_size": 16}
    elif named["arch"] in ("vit-tiny", "vit-small"):
        smaller |= {"image_size": 32 if recipe != "cifar" else 8, "prototypes": 64}
    elif named["arch"].startswith("resnet"):
        smaller |= {"image_size": 48 if named["image_size"] > 32 else 16, "small_stem": named["image_size"] <= 64}
    if named.get("hidden_dim", 0) > 4096:
        smaller |= {"hidden_dim": 64, "embedding_dim": 64}
    if named.get("zero_init_residual"):  # a branch must wake up
        smaller |= {"lr": 0.5}
    c = of_recipe(method, recipe, batch_size=4, **smaller, **{"teacher": "any"} if method == "distill" else {})
    model, *_ = parts = full_run.build(c, CPU, "fp32")
    if c.teacher:
        model.set_targets(torch.randn(9, c.embedding_dim))
    start, step = copy.deepcopy(model.encoder.backbone.state_dict()), stepper(parts, c, schedule=Schedule(2, 2, 0))
    images = torch.randint(256, (4, 3, 40, 40), dtype=torch.uint8)
    for seed in 0, 1:
        sounds = c.audio and [torch.randn(4, c.window) / 20, torch.full((4,), c.window)]
        batch = sounds if c.audio else augment.random_views(images, c.view_policies(), np.random.default_rng(seed))
        loss = step(batch, torch.arange(4), torch.arange(4) % 2)
    assert loss.isfinite() and loss != 0
    for name, parameter in model.encoder.backbone.named_parameters():
        is_trained = parameter.requires_grad and (name != "mask_token" or method == "ibot")
        assert torch.equal(parameter, start[name]) != is_trained, name
    for name, statistic in model.encoder.backbone.named_buffers():
        assert torch.equal(statistic, start[name]) == c.freeze_statistics, name


def test_the_loop_alone_trains_a_method_that_needs_to_know_its_items():
    """Each batch has eight of the images, in another order. The student learns which target is whose."""
    c = full_config.resolve("distill", batch_size=8, embedding_dim=16, optimizer="adamw", lr=3e-3)
    model, *_ = parts = full_run.build(c, CPU, "fp32")
    images, chosen = torch.randn(12, 3, 16, 16), [torch.randperm(12)[:8] for _ in range(20)]
    model.set_targets(torch.eye(12, 16))
    batches = [(step, [images[items]], items, items % 2) for step, items in enumerate(chosen)]
    assert len(list(train.training_loop(*parts, batches, c, Schedule(1, 20, 0), "fp32"))) == 20
    assert model.encoder(images).argmax(dim=1).tolist() == list(range(12))
    assert torch.equal(model.labels, chosen[-1] % 2)


class NoFloat64(TorchDispatchMode):
    """Apple's GPU has none."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not (isinstance(result, torch.Tensor) and result.device.type == "meta" and result.dtype == torch.float64)
        return result


@pytest.mark.parametrize(
    ("method", "optimizer"),
    [("moco", "lars"), slow("simclr", "muon"), slow("dino", "lamb")]
    + [slow(method, "lars") for method in [*METHODS, "distill"] if method not in ("moco", "simclr", "dino")],
)
def test_a_step_keeps_to_its_device_and_never_waits_for_it(method, optimizer, monkeypatch):
    """With views and online probe. Fake tensors have a device and no values, so a CPU operand or .item() raises."""
    everything = {"blur_prob": (0.5, 0.5), "solarize_prob": (0.5, 0.5), "turn_prob": 0.5, "vertical_flip_prob": 0.5}
    c, meta = small(method, optimizer=optimizer, **everything), torch.device("meta")
    monkeypatch.setattr(torch.optim, "Adam", lambda weights, fused: torch.optim.SGD(weights))  # meta has no fused Adam
    with meta:
        model = build_method(c)
    step = whole_stepper((model, train.build_optimizer(model, c), LossScaler(model, CPU, False)), c, meta)
    with FakeTensorMode(allow_non_fake_inputs=True), NoFloat64():
        assert step().device == meta


def gradients(model, batch):
    model(batch).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("method", METHODS)
def test_every_trained_parameter_gets_a_gradient(method):
    c = small(method)
    assert all(gradient is not None for gradient in gradients(build_method(c), views(c)).values())


@pytest.mark.parametrize("method", sweep(METHODS))
def test_without_batch_norm_micro_batches_give_the_whole_batchs_gradient(method):
    c = small(method)
    whole = build_method(c).double()
    for name, layer in list(whole.named_modules()):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            whole.set_submodule(name, nn.Identity())
    micro, sizes = copy.deepcopy(whole), []
    for network in micro.find_networks():
        batching.use_micro_batches(network, 5)
    first_layer = next(layer for layer in micro.encoder.modules() if isinstance(layer, nn.Conv1d | nn.Conv2d))
    first_layer.register_forward_hook(lambda layer, inputs, output: sizes.append(len(output)))
    batch = [x.double() if x.is_floating_point() else x for x in views(c)]
    torch.testing.assert_close(gradients(micro, batch), gradients(whole, batch))
    assert max(sizes) <= 5


def test_running_statistics_move_once_towards_the_mean_of_the_micro_batches():
    plain = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    micro, x = copy.deepcopy(plain), torch.randn(12, 3)
    batching.use_micro_batches(micro, 4)
    micro(x).square().sum().backward()
    torch.cat([plain(part) for part in x.chunk(3)]).square().sum().backward()
    torch.testing.assert_close(micro[0].weight.grad, plain[0].weight.grad)
    inputs = plain[0](x).detach().view(3, 4, 4)
    torch.testing.assert_close(micro[1].running_mean, 0.1 * inputs.mean(dim=(0, 1)))
    torch.testing.assert_close(micro[1].running_var, 0.9 + 0.1 * inputs.var(dim=1).mean(dim=0))
    assert micro[1].num_batches_tracked == 1


@pytest.mark.parametrize("method", [method if method == "simclr" else slow(method) for method in METHODS])
def test_mixed_precision_with_micro_batches_gives_about_the_float32_loss(method):
    c = small(method, micro_batch_size=8, optimizer="sgd")
    batch = views(c)
    exact, *mixed = (stepper(full_run.build(c, CPU, name), c, name)(batch).item() for name in ("fp32", "bf16", "fp16"))
    assert mixed == pytest.approx([exact, exact], rel=0.05, abs=0.01) and exact not in mixed


@pytest.mark.parametrize("method", sweep(IMAGE_METHODS[:-1]))
def test_an_overflowed_fp16_step_changes_nothing(method):
    c = small(method)
    model, optimizer, _ = full_run.build(c, CPU, "fp32")
    step = stepper((model, optimizer, LossScaler(model, CPU, True, init_scale=0.25)), c, "fp16")
    untrained = copy.deepcopy(model.state_dict())
    step(views(c))
    before, poisoned = copy.deepcopy(model.state_dict()), views(c)
    assert not any(torch.equal(before[name], untrained[name]) for name in before if name.endswith("layer1.0.weight"))
    poisoned[1][0] = torch.inf
    step(poisoned)
    assert_identical(model.state_dict(), before)


def test_micro_batches_add_up_their_gradients_in_float32():
    """In bf16, a running sum of 512 equal parts stops growing at 256."""
    layer = nn.Linear(1, 1, bias=False)
    batching.use_micro_batches(layer, 2)
    with torch.amp.autocast("cpu", dtype=torch.bfloat16):
        output = layer(torch.ones(1024, 1))
    output.float().sum().backward()
    assert layer.weight.grad.item() == 1024


@pytest.mark.slow
def test_compiled_micro_batches_may_have_two_sizes(images, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))  # needs no C++ compiler
    words = ["--batch-size", 7, "--micro-batch-size", 6, "--optimizer", "sgd", "--lr", 1e-3, "--max-steps", 1]
    compiled, eager = (run("simclr", images, tmp_path / str(more), *words, *more) for more in (["--compile"], []))
    torch.testing.assert_close(compiled["model"], eager["model"])


def test_the_loss_weight_and_the_warm_up_reach_the_step(images, tmp_path):
    """One SGD step moves the weights by lr x weight x gradient, and four warm-up steps start at a quarter."""

    def first_move(name, *more):
        words = ["--optimizer", "sgd", "--lr", 0.1, "--weight-decay", 0, "--max-steps", 16, *more]
        with stop_at(1), pytest.raises(SystemExit):
            run("simclr", images, tmp_path / name, *words)
        saved = torch.load(tmp_path / name / "checkpoint.pt")
        start = build_method(full_config.new_config(**saved["config"])).encoder.head[0].weight
        return saved["model"]["encoder.head.0.weight"] - start.detach()

    plain = first_move("plain", "--warmup-epochs", 0)
    assert plain.abs().max() > 1e-3
    torch.testing.assert_close(first_move("weighted", "--warmup-epochs", 0, "--loss-weight", 3), 3 * plain)
    torch.testing.assert_close(first_move("warming", "--warmup-epochs", 4 / 3), plain / 4)


@pytest.mark.parametrize(("flag", "second"), [("--rising-momentum", 0.7), ("--no-rising-momentum", 0.6)])
def test_the_ema_schedule_reaches_the_step(flag, second, images, tmp_path):
    """A third of the way along its cosine, the momentum has risen a quarter of the way from 0.6 to 1."""
    models = []
    for step in 1, 2:
        with stop_at(step), pytest.raises(SystemExit):
            run("byol", images, tmp_path, "--momentum", 0.6, flag, "--resume")
        models.append(torch.load(tmp_path / "checkpoint.pt")["model"])
    expected = second * models[0]["target.head.0.weight"] + (1 - second) * models[1]["encoder.head.0.weight"]
    torch.testing.assert_close(models[1]["target.head.0.weight"], expected)


def test_simsiams_predictor_keeps_its_learning_rate_and_barlows_biases_have_their_own(images, tmp_path):
    groups = run("simsiam", images, tmp_path / "simsiam", "--lr", 0.04)["optimizer"]["param_groups"]
    assert {group["name"]: group["lr"] for group in groups} == pytest.approx({"": 0.01, "predictor": 0.04})
    saved = run("barlow", images, tmp_path / "barlow", "--lr", 0.04, "--bias-lr-scale", 0.1)
    assert [group["lr"] for group in saved["optimizer"]["param_groups"]] == pytest.approx([0.01, 0.001])
