"""Where a published recipe follows a detail of its source's code, against that detail written out."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import config
import models
import train
import utils
from config import Schedule
from recipes import RECIPES
from twoview import full_config
from twoview.training import full_run
from twoview.weights.loading import build_method
from twoview.weights.upgrade import upgrade

from helpers import in_float64, relative_error
from stepping import stepper

CPU = torch.device("cpu")


def one_step(method, recipe, **more):
    """Our model after a step, the same before it, and the views."""
    c = full_config.resolve(method, recipe, arch="quick", batch_size=16, hidden_dim=32, embedding_dim=8, lr=0.5, **more)
    parts, views = full_run.build(c, CPU, "fp32"), list(torch.randn(2, 16, 3, 16, 16))
    stepper(parts, c, schedule=Schedule(1, 1, 0))(views)
    return parts[0], build_method(c), views


def test_cifar_moco_steps_on_the_sum_of_its_two_directions():
    with in_float64():
        ours, theirs, (x1, x2) = one_step("moco", "cifar", bn_groups=1)
        for x_q, x_k in (x1, x2), (x2, x1):
            q, k = F.normalize(theirs.encoder(x_q)), F.normalize(theirs.key_encoder(x_k))
            logits = torch.cat([(q * k).sum(dim=1, keepdim=True), q @ F.normalize(theirs.queue).T], dim=1)
            F.cross_entropy(logits / 0.1, torch.zeros(16, dtype=torch.long)).backward()
        torch.optim.SGD(theirs.encoder.parameters(), lr=0.5, momentum=0.9, weight_decay=5e-4).step()
    assert relative_error(ours.encoder.state_dict(), theirs.encoder.state_dict()) < 1e-9


def test_imagenet_barlow_twins_steps_as_its_code_does_on_sixteen_gpus():
    """Each GPU's backward pass reaches its own rows of the correlation alone, and DDP then averages the sixteen."""
    with in_float64():
        ours, theirs, views = one_step("barlow", "imagenet")
        z1, z2 = (F.batch_norm(theirs.encoder(x), None, None, training=True) for x in views)
        for a, b in zip(z1, z2, strict=True):
            own = a.outer(b) / 16
            error = (own + (z1.T @ z2 / 16 - own).detach() - torch.eye(8)).square()
            ((error.trace() + 0.0051 * (error.sum() - error.trace())) / 16).backward(retain_graph=True)
        for w in theirs.parameters():
            g = w.grad + 1e-6 * w.data
            w.data -= 0.5 * (0.001 * w.data.norm() / g.norm() * g if w.ndim > 1 else 0.024 * w.grad)
    assert relative_error(ours.state_dict(), theirs.state_dict()) < 1e-9


def test_lejepa_blurs_and_solarises_every_view_and_dino_only_some():
    def chances(method):
        return [
            (view.blur_prob, view.solarize_prob) for view in full_config.resolve(method, "imagenet").view_policies()
        ]

    assert chances("lejepa") == [(0.5, 0.2)] * 8
    assert chances("dino") == [(1, 0), (0.1, 0.2), *[(0.5, 0)] * 8]


def head(method, recipe):
    return build_method(full_config.resolve(method, recipe, arch="quick", hidden_dim=8, embedding_dim=8)).encoder.head


def test_the_heads_have_their_sources_norms():
    assert not any(isinstance(layer, nn.BatchNorm1d) for layer in head("dino", "cifar"))
    assert head("simclr", "stl10")[-1].state_dict().keys() == nn.BatchNorm1d(8).state_dict().keys()


@pytest.mark.parametrize(("method", "decayed"), [("dino", {"cls_token", "pos_embed"}), ("lejepa", set())])
def test_imagenet_dino_alone_decays_the_tokens(method, decayed):
    model = nn.ParameterDict(
        {name: torch.ones(1, 2, 2) for name in ("cls_token", "pos_embed")} | {"bias": torch.ones(2)}
    )
    model.parameter_groups = dict
    for parameter in model.values():
        parameter.grad = torch.zeros_like(parameter)
    train.build_optimizer(model, full_config.resolve(method, "imagenet", weight_decay=1.0)).step()
    assert {name for name, parameter in model.items() if (parameter != 1).any()} == decayed


def test_deep_infomax_has_its_sources_adam_at_a_constant_learning_rate():
    c = full_config.resolve("dim", "cifar", arch="quick")
    assert train.build_optimizer(build_method(c), c).defaults["betas"] == (0.5, 0.999)
    assert {utils.learning_rate(step, 100, c.lr, 0, c.lr_decay) for step in range(100)} == {1e-4}


def test_a_saved_run_keeps_the_recipe_that_it_began_with(tmp_path):
    new = {"adam_beta1": 0.9, "decay_tokens": False, "embedding_shift": False, "local_solarize_prob": 0.0}
    saved = {name: value for name, value in asdict(full_config.resolve("dino", "imagenet")).items() if name not in new}
    opened = upgrade({"format_version": 2, "config": saved | {"loss_weight": 3.0}}, tmp_path)["config"]
    assert opened == saved | new | {"loss_weight": 3.0}


@pytest.mark.slow
def test_deleting_any_recipe_leaves_the_others_settings_and_views_as_they_were(monkeypatch):
    def meaning(recipe, method):
        c = full_config.resolve(method, recipe)
        return c, c.in_use(), c.view_policies()

    full_config.relatives_settings()
    meanings = {key: meaning(*key) for key in RECIPES}
    assert len(meanings["imagenet", "dino"][2]) == 10
    for deleted in meanings:
        rest = {key: recipe for key, recipe in RECIPES.items() if key != deleted}
        monkeypatch.setattr(config, "RECIPES", rest)
        assert [key for key in rest if meaning(*key) != meanings[key]] == [], deleted


def test_the_published_recipes_follow_their_sources():
    simclr = models.build_method(full_config.resolve("simclr", "cifar")).encoder
    assert not simclr.backbone.layer1[0].bn2.weight.any() and simclr.backbone.layer1[0].bn1.weight.all()
    assert simclr.head[0].weight.std().item() == pytest.approx(0.01, rel=0.01)
    assert [name for name, _ in simclr.head[-2:].named_parameters()] == ["8.weight"]  # a scale, and no shift
    byol = models.build_method(full_config.resolve("byol", "imagenet", arch="resnet18"))
    assert byol.encoder.head[-1].bias is None and byol.predictor[-1].bias is None
    assert models.build_method(full_config.resolve("byol", "cifar")).final_momentum == 0.99
    assert full_config.resolve("simclr", "stl10").view_policies()[0].blur_kernel == 3
    assert full_config.resolve("byol", "imagenet").view_policies()[1].interpolation == "bicubic"
