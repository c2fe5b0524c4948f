import math

import numpy as np
import pytest
import torch
from torch import nn

import config
import train
import utils
from models import build_method

from helpers import metrics, run


def test_lars_follows_its_formula():
    w, velocity = np.array([[3.0, -4.0]]), 0
    parameter = nn.Parameter(torch.tensor(w))
    lars = utils.LARS([parameter], lr=0.5, weight_decay=0.1)
    for gradient in np.random.default_rng(0).normal(size=(3, 1, 2)):
        parameter.grad = torch.tensor(gradient)
        lars.step()
        g = gradient + 0.1 * w
        velocity = 0.9 * velocity + g * 0.001 * np.linalg.norm(w) / np.linalg.norm(g)
        w = w - 0.5 * velocity
    np.testing.assert_allclose(parameter.detach(), w, rtol=1e-12)


@pytest.mark.parametrize("shape", [(4, 2, 3, 3), (9, 4)])
def test_muon_keeps_the_gradients_directions_and_evens_out_their_sizes(shape):
    parameter = nn.Parameter(torch.zeros(shape, dtype=torch.double))
    u, _, vh = torch.linalg.svd(torch.randn_like(parameter).flatten(1), full_matrices=False)
    parameter.grad = (u * torch.tensor([100, 30, 10, 3]) @ vh).view(shape)
    utils.Muon([parameter], lr=1.0).step()
    sizes = u.T @ -parameter.detach().flatten(1) @ vh.T / (0.2 * max(u.shape[0], vh.shape[1]) ** 0.5)
    torch.testing.assert_close(sizes, sizes.diag().diag())
    assert 0.65 < sizes.diag().min() <= sizes.diag().max() < 1.25


def test_lars_moves_a_zero_parameter():
    parameter = nn.Parameter(torch.zeros(1, 1))
    parameter.grad = torch.ones(1, 1)
    utils.LARS([parameter], lr=0.1).step()
    assert parameter.item() == pytest.approx(-0.1)


@pytest.mark.parametrize("name", ["lars", "sgd", "adam", "adamw", "muon"])
@pytest.mark.parametrize("exclude", [True, False])
def test_decay_excludes_exactly_the_norm_layers_and_biases(name, exclude):
    model = nn.ModuleDict({"downsample": nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)), "head": nn.Linear(2, 2)})
    for parameter in model.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    model.parameter_groups = dict
    c = config.Config(optimizer=name, lr=0.1, weight_decay=0.1, spare_norm_and_bias=exclude)
    train.build_optimizer(model, c).step()
    moved = {key for key, parameter in model.named_parameters() if (parameter != 1).any()}
    assert moved == (
        {"downsample.0.weight", "head.weight"}
        if exclude
        else set(model.state_dict()) - set(dict(model.named_buffers()))
    )


def test_the_optimiser_leaves_the_slow_encoder_alone():
    model = build_method(c := config.resolve("moco"))
    groups = train.build_optimizer(model, c).param_groups
    assert {p for group in groups for p in group["params"]} == set(model.encoder.parameters())


def test_the_learning_rate_warms_up_and_then_follows_a_cosine():
    rates = [utils.learning_rate(step, 110, 2.0, 10) for step in range(110)]
    assert rates[:10] == pytest.approx(np.linspace(0.2, 2, 10))
    assert rates[10:] == pytest.approx([2 * math.cos(math.pi * t / 200) ** 2 for t in range(100)])
    assert utils.learning_rate(0, 1, 2.0, 1000) == 2.0  # a short run is not all warm-up


def test_another_optimiser_brings_its_own_learning_rate():
    assert config.resolve("simclr", "cifar").lr == 2.0
    assert config.resolve("simclr", "cifar", optimizer="adam", batch_size=256).lr == 1e-3
    assert config.resolve("simclr", "cifar", optimizer="adam", lr=0.5).lr == 0.5


def test_the_default_learning_rate_follows_the_batch_as_the_sources_say():
    assert config.resolve("simclr", "imagenet", batch_size=256).lr == pytest.approx(0.075 * 256**0.5)
    assert config.resolve("byol", "imagenet", batch_size=512).lr == pytest.approx(0.2 * 512 / 256)


def test_simclrs_lars_has_the_learning_rate_inside_the_momentum():
    parameter = nn.Parameter(torch.zeros(1))
    lars = utils.LARS([{"params": [parameter], "adapt": False}], lr=1.0, lr_in_momentum=True)
    for lr in 1.0, 0.1:
        lars.param_groups[0]["lr"] = lr
        parameter.grad = torch.ones(1)
        lars.step()
    assert parameter.item() == pytest.approx(-1 - (0.9 * 1 + 0.1))


def test_a_linear_decay_is_torchs_and_reaches_the_step(few, tmp_path):
    optimizer = torch.optim.SGD([torch.zeros(1)], 2.0)
    line = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=100)
    for step in range(10, 110):
        assert utils.learning_rate(step, 110, 2.0, 10, "linear") == pytest.approx(line.get_last_lr()[0])
        optimizer.step()
        line.step()
    run("simclr", few, tmp_path, "--recipe", "fast", "--lr", 0.03)
    assert metrics(tmp_path)[-1]["lr"] == pytest.approx(0.01)  # of the last of three steps
