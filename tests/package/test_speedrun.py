"""The `speedrun` recipe: its network's parts, its head with no layers, and whole runs."""

import math
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import config
import losses
import models
import networks
import train
import twoview
from networks import build_backbone

from helpers import assert_identical, refusal, run, stop_at

SPEEDRUN = ["--recipe", "speedrun"]


@pytest.mark.parametrize("kernel", [1, 2, 3])
def test_the_matrix_product_is_torchs_convolution(kernel):
    conv, x = networks._MatmulConv(5, 7, kernel).double(), torch.randn(2, 5, 3, 4, dtype=torch.float64)
    inputs, outputs = (x.requires_grad_(), conv.weight), (conv(x), F.conv2d(x, conv.weight))
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in outputs))


def test_the_regions_are_gaussian_means_that_a_mirror_does_not_change():
    pool, maps = networks._Regions(channels=3, dim=2), torch.rand(6, 3, 5, 4)
    centres = {"centre": (0, 0), "top": (-1, None), "bottom": (1, None)}
    means = [maps.mean(dim=(2, 3))]
    for row, column in centres.values():
        weights = torch.zeros(5, 4)
        for (i, y), (j, x) in product(enumerate([-0.8, -0.4, 0, 0.4, 0.8]), enumerate([-0.75, -0.25, 0.25, 0.75])):
            distance = math.dist((y, x), (row, x if column is None else column))
            weights[i, j] = math.exp(-4 * distance**2)
        means.append((maps * weights).sum(dim=(2, 3)) / weights.sum())
    embeddings = F.batch_norm(pool.embed(torch.cat(means)), None, None, training=True).chunk(4)
    torch.testing.assert_close(pool(maps), torch.cat([*embeddings, *(0.1 * each for each in means)], dim=1))
    torch.testing.assert_close(pool(maps.flip(3)), pool(maps))


def test_the_network_has_2048_features_and_each_place_sees_12_px():
    backbone, images = build_backbone("speedrun").eval(), torch.randn(1, 3, 32, 32, requires_grad=True)
    features, grid = backbone.tokens(images)
    assert features.shape == (1, 2048) and backbone.width == 2048 and grid.shape[1:3] == (6, 6)
    grid[0, 2, 3].sum().backward()
    rows, columns = images.grad[0].abs().sum(dim=0).nonzero().T
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (8, 19, 12, 23)
    assert backbone(images[:, :, :12, :12]).isfinite().all()
    assert "at least 12 px" in refusal(backbone, images[:, :, :11])


def test_the_second_network_reads_two_layers_and_evaluates_both_ways_round():
    backbone, x = build_backbone("speedrun2"), torch.randn(3, 3, 32, 32)
    backbone(x)  # which gives batch norm some statistics
    places = torch.linspace(-5 / 6, 5 / 6, 6)

    def mean(maps, of_row, of_column):
        weights = torch.exp(-4 * of_row**2)[:, None] * torch.exp(-4 * of_column**2)
        return (maps * weights).sum(dim=(2, 3)) / weights.sum()

    def plain(images):
        early = nn.Sequential(*list(backbone.eval())[:4])(images)
        late, even = backbone.pool.layer(early), torch.zeros(6)
        top, bottom = mean(early, places + 1, even), mean(early, places - 1, even)
        return torch.cat([top, bottom, mean(late, places, places), mean(late, even, 1 - places.abs())], dim=1)

    features = backbone.eval()(x)
    assert features.shape == (3, 2048) and backbone.width == 2048
    torch.testing.assert_close(features[:, 256:], 0.1 * (plain(x) + plain(x.flip(3))) / 2)
    torch.testing.assert_close(backbone(x.flip(3)), features)
    assert not torch.allclose(backbone.train()(x), backbone(x.flip(3)), atol=1e-3)  # training takes one pass


def test_the_second_network_whitens_by_its_running_covariance_in_training_as_in_evaluation():
    pool, mixing = networks._RegionsOfTwoLayers(channels=32, dim=16), torch.randn(32, 32) * 0.7 ** torch.arange(32.0)
    pool.layer = nn.Identity()
    maps = (torch.randn(2000, 32) @ mixing.T)[:, :, None, None]  # with one place, the four regions are the same
    for _ in range(100):
        in_training = pool(maps)
    features = pool.eval()(maps)
    torch.testing.assert_close(features, in_training, atol=5e-3, rtol=5e-3)
    before, after = (torch.linalg.eigvalsh(z.T.cov()).flip(0) for z in (10 * features[:, :16], features[:, 16:32]))
    assert before[0] > 10 * before[4] and before[-1] < 1e-3
    torch.testing.assert_close(after[:5], torch.ones(5), atol=0.02, rtol=0)
    assert after[-1] < 0.1  # a direction of mere noise is not raised to the others' size


def test_the_third_network_adds_a_residual_layer_and_is_as_blind_to_a_flip():
    backbone, x = build_backbone("speedrun3"), torch.randn(3, 3, 16, 16)
    maps = nn.Sequential(*list(backbone)[:3])(x)
    residual, wide, narrow = (conv.weight for conv in backbone.layer4.modules() if isinstance(conv, nn.Conv2d))

    def stage(x, weight, padding=0):
        return F.gelu(F.batch_norm(F.conv2d(x, weight, padding=padding), None, None, training=True))

    expected = stage(stage(maps + stage(maps, residual, padding=1), wide), narrow)
    torch.testing.assert_close(backbone.tokens(x)[1], expected.permute(0, 2, 3, 1), atol=1e-4, rtol=1e-4)
    features = backbone.eval()(x)
    assert features.shape == (3, 2048) and backbone.width == 2048
    torch.testing.assert_close(backbone(x.flip(3)), features)


def test_a_momentum_encoder_whitens_as_the_network_that_it_copies():
    model, x = models.build_method(config.resolve("byol", "speedrun", head_layers=2)), torch.randn(8, 3, 16, 16)
    train.prepare(model, torch.device("cpu"), compiled=False)
    torch.testing.assert_close(model.target(x), model.encoder(x))


def test_byol_with_no_layers_in_its_head_still_has_a_predictor_of_two():
    model = models.build_method(config.resolve("byol", "speedrun"))
    shapes = [layer.weight.shape for layer in model.predictor if isinstance(layer, nn.Linear)]
    assert shapes == [(512, 64), (64, 512)] and not list(model.encoder.head.parameters())


def test_with_no_layers_in_the_head_the_loss_sees_the_first_features():
    model = models.build_method(config.resolve("simclr", head_layers=0, embedding_dim=5, temperature=0.3))
    views = torch.randn(2, 4, 3, 16, 16)
    first, second = model.encoder.backbone(views.flatten(0, 1))[:, :5].chunk(2)
    torch.testing.assert_close(model(list(views)), losses.nt_xent(first, second, 0.3))
    assert not any(isinstance(layer, nn.Linear) for layer in model.modules())


@pytest.mark.parametrize(
    ("method", "words", "said"),
    [
        ("simclr", ["--head-layers", 0, "--embedding-dim", 257], "257 of 256 features"),
        ("simclr", [*SPEEDRUN, "--flip-prob", 0], "blind to a flip"),
        ("simclr", ["--recipe", "speedrun-long", "--flip-prob", 0], "speedrun3 is blind to a flip"),
        ("dim", ["--head-layers", 0], "--head-layers 1"),
        ("simclr", [*SPEEDRUN, "--image-size", 8], "at least 12 px"),
    ],
)
def test_what_cannot_work_is_refused(method, words, said, images, tmp_path):
    assert said in refusal(run, method, images, tmp_path, *words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "method"), [*product(["speedrun"], ["simclr", "moco", "byol"]), ("speedrun-long", "simclr")]
)
def test_a_run_resumes_exactly_and_is_evaluated_like_any_other(recipe, method, images, tmp_path, evaluate):
    words = ["--recipe", recipe]
    whole = run(method, images, tmp_path / "whole", *words)
    with stop_at(1), pytest.raises(SystemExit):
        run(method, images, tmp_path / "stopped", *words)
    assert_identical(run(method, images, tmp_path / "stopped", *words, "--resume")["model"], whole["model"])
    assert twoview.load(tmp_path / "whole").embed(images).shape[1] == 2048
    for mode in ["linear"], ["finetune", "--epochs", 3], ["knn", "--features", "projection"]:
        assert evaluate(tmp_path / "whole", "--mode", *mode)["top1"] > 50  # of three colours
