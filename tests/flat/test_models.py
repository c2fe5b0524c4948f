"""The methods' moving parts, and the backbones."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import config
import losses
import models
import networks
from networks import build_backbone

from helpers import slow


def moco(encoder, dim, queue_size=8, symmetric=False):
    return models.MoCo(encoder, dim, queue_size, momentum=0.9, temperature=0.2, symmetric=symmetric)


def test_the_queue_need_not_be_a_multiple_of_the_batch():
    model = moco(nn.PReLU(), dim=1, queue_size=5)  # PReLU passes positive numbers through
    for keys in [1.0, 2.0, 3.0], [4.0, 5.0, 6.0]:
        model([torch.tensor(keys)[:, None]] * 2)
        model.after_step(0)
    assert sorted(model.queue.flatten().tolist()) == [2, 3, 4, 5, 6]


def test_moco_contrasts_a_query_with_the_slow_key_and_the_queue():
    model, (x1, x2) = moco(nn.Linear(3, 4), dim=4), torch.randn(2, 6, 3)
    nn.init.normal_(model.key_encoder.weight)
    expected = losses.info_nce(model.encoder(x1), model.key_encoder(x2), model.queue, 0.2)
    torch.testing.assert_close(model([x1, x2]), expected)


def test_swapping_the_views_leaves_the_symmetric_loss_unchanged():
    model, (x1, x2) = moco(nn.Linear(3, 4), dim=4, symmetric=True), torch.randn(2, 6, 3)
    torch.testing.assert_close(model([x1, x2]), model([x2, x1]))


def test_the_shuffle_is_new_at_each_step_and_the_same_at_the_same_step():
    model, seen = moco(nn.Identity(), dim=1), []
    model.key_encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten().tolist()))
    for step in 0, 1, 0:
        model.begin_step(0, step, 0.0)
        model.shuffled_keys(torch.arange(16.0)[:, None])
    assert seen[0] == seen[2] != seen[1] and sorted(seen[1]) == list(range(16))


def test_the_shuffle_changes_keys_only_through_batch_norm_and_is_undone():
    x = torch.randn(16, 3)
    plain = moco(nn.Linear(3, 4), dim=4)
    torch.testing.assert_close(plain.shuffled_keys(x), plain.key_encoder(x))
    encoder = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    networks.group_batch_norm(encoder, group_size=4)
    grouped = moco(encoder, dim=4)
    assert ((grouped.shuffled_keys(x) - grouped.key_encoder(x)).norm(dim=1) > 1e-3).all()


@pytest.mark.parametrize("shape", [(12, 5), (12, 5, 3, 2), (14, 5, 3, 2)])
def test_grouped_batch_norm_is_one_batch_norm_for_each_group(shape):
    layer = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(5)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    ours, copies = nn.Sequential(copy.deepcopy(layer)), [copy.deepcopy(layer) for _ in range(3)]
    networks.group_batch_norm(ours, group_size=4)
    x, weights = torch.randn(shape, requires_grad=True), torch.randn(shape)
    groups = x.split([4, 4, 4] if len(x) == 12 else [4, 5, 5])
    outputs = ours(x), torch.cat([norm(part) for norm, part in zip(copies, groups, strict=True)])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad((y * weights).sum(), x, retain_graph=True) for y in outputs))
    (sum(outputs) * weights).sum().backward()
    for name in "weight", "bias":
        torch.testing.assert_close(getattr(ours[0], name).grad, sum(getattr(norm, name).grad for norm in copies))
    for name in "running_mean", "running_var":
        torch.testing.assert_close(getattr(ours[0], name), sum(getattr(norm, name) for norm in copies) / 3)


def filled(network, value):
    for parameter in network.parameters():
        nn.init.constant_(parameter, value)
    return network


def test_the_ema_moves_every_parameter_even_under_autocast():
    target, online = (filled(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), value) for value in (0, 1))
    with torch.amp.autocast("cpu", dtype=torch.bfloat16):
        models.ema_update(target, online, 0.9)
    for parameter in target.parameters():
        torch.testing.assert_close(parameter, torch.full_like(parameter, 0.1))


@pytest.mark.parametrize(("progress", "momentum"), [(0, 0.99), (0.5, 0.995), (1, 1)])
def test_byols_momentum_rises_to_one(progress, momentum):
    model = models.BYOL(filled(nn.Linear(1, 1), 0), nn.Identity(), 0.99)
    filled(model.target, 1)
    model.after_step(progress)
    assert model.target.weight.item() == pytest.approx(momentum)


def test_byol_predicts_the_other_view_and_stops_the_gradient():
    model, (x1, x2) = models.BYOL(nn.Linear(3, 4), nn.Linear(4, 4), 0.99), torch.randn(2, 6, 3, requires_grad=True)
    nn.init.normal_(model.target.weight)
    cosines = [
        F.cosine_similarity(model.predictor(model.encoder(a)), model.target(b).detach())
        for a, b in [(x1, x2), (x2, x1)]
    ]
    ours, expected = model([x1, x2]), sum(2 - 2 * cosine.mean() for cosine in cosines)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, x1), torch.autograd.grad(expected, x1))


@pytest.mark.parametrize("arch", ["resnet18", slow("resnet34"), slow("resnet50")])
def test_a_resnet_is_torchvisions(arch):
    ours, theirs, x = build_backbone(arch), torchvision.models.get_model(arch), torch.randn(2, 3, 64, 64)
    theirs.fc = nn.Identity()
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(ours.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("size", [(32, 32), (24, 56)])
def test_a_resnet_trains_as_torchvisions_does_on_maps_of_one_or_two_places_a_side(size):
    ours, theirs = build_backbone("resnet18").double(), torchvision.models.resnet18().double()
    theirs.fc, x = nn.Identity(), torch.randn(4, 3, *size, dtype=torch.float64)
    theirs.load_state_dict(ours.state_dict())
    results = [(y := net(x), torch.autograd.grad(y.square().mean(), [*net.parameters()])) for net in (ours, theirs)]
    torch.testing.assert_close(*results)


def test_small_images_get_the_small_stem():
    backbone = models.build_method(config.resolve("simclr", "cifar")).encoder.backbone
    assert nn.Sequential(*list(backbone)[:-1])(torch.randn(2, 3, 32, 32)).shape == (2, 512, 4, 4)
    assert not config.resolve("simclr", "cifar", image_size=96).small_stem


def test_the_fast_networks_first_layer_whitens_patches_and_loses_no_sign():
    """Gray noise whose power falls with the square of the frequency, as a photo's does."""
    frequency = torch.fft.fftfreq(64)[:, None].hypot(torch.fft.fftfreq(64)).clamp(min=1 / 16)
    images = torch.fft.ifft2(torch.fft.fft2(torch.randn(64, 1, 64, 64)) / frequency).real
    layer = build_backbone("fast").layer1
    positive, negative = layer(images.expand(-1, 3, -1, -1))[:, :, 1:-1, 1:-1].chunk(2, dim=1)
    components = (positive - negative).movedim(1, 0).flatten(1)
    components = components[components.std(dim=1) > 0.5]  # gray has no colour

    def condition(rows):
        return torch.linalg.cond(rows.cov())

    patches = F.unfold(images, 4, stride=2).movedim(1, 0).flatten(1)
    assert len(components) > 10 and condition(components) < condition(patches) / 10
    assert not any(parameter.requires_grad for parameter in layer.parameters())
