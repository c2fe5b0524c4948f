"""Local views: what they show, how they pass through the network, and which pairs each method compares."""

import copy
from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import losses
import train
from loader import TrainingBatches
from twoview import full_config
from twoview.weights.loading import build_method

from helpers import VIEW_METHODS, assert_identical, flags, in_float64, refusal, run, stop_at
from package_helpers import load, of_recipe

CROPS = ["--views", 3, "--local-views", 2, "--local-size", 12]


@pytest.mark.parametrize("side", [64, 200], ids=["in memory", "streamed"])
def test_local_views_have_their_own_size_and_area(side, tmp_path):
    """Red rises from left to right and green from top to bottom, so a view's ranges give its fraction of the area."""
    ramp = np.broadcast_to(np.linspace(0, 255, side), (side, side))
    for i in range(64):
        Image.fromarray(np.dstack([ramp, ramp.T, ramp * 0 + i]).astype("u1")).save(tmp_path / f"{i}.png")
    plain = dict(batch_size=64, jitter_prob=0.0, gray_prob=0.0, mean=(0.0,) * 3, std=(1.0,) * 3, min_crop=0.5)
    c = full_config.resolve(local_views=3, local_size=16, local_crop=(0.1, 0.3), **plain)
    split = load(tmp_path).train
    assert (split.pixels is None) == (side == 200)
    views, _ = next(TrainingBatches(split, c)(range(1), torch.device("cpu"), 0))
    assert [view.shape[-1] for view in views] == [24, 24, 16, 16, 16]
    for view, (low, high) in zip(views, [(0.5, 1)] * 2 + [(0.1, 0.3)] * 3, strict=True):
        extent = (view.amax(dim=(2, 3)) - view.amin(dim=(2, 3))) * view.shape[-1] / (view.shape[-1] - 1)
        area = extent[:, 0] * extent[:, 1]
        assert low - 0.03 < area.min() < low + 0.06 and 0.8 * high < area.max() < high + 0.04
    assert not torch.equal(views[2], views[3])


def without_batch_norm(method):
    own = {"bn_groups": 2, "queue_size": 20} if method == "moco" else {}
    model = build_method(full_config.resolve(method, batch_size=4, local_views=2, **own))
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            model.set_submodule(name, nn.Identity())
    return model


@pytest.mark.parametrize("method", ["simclr", "moco", "byol", "simsiam", "barlow", "vicreg"])
@in_float64()
def test_every_view_meets_each_other_global_view_and_no_local_one(method):
    """DINO and LeJEPA meet lightly's multi-crop instead."""
    model, views = without_batch_norm(method), [torch.randn(4, 3, side, side) for side in (24, 24, 12, 12)]
    z = [model.encoder(view) for view in views]  # an untrained momentum encoder gives the same
    unordered, ordered = (
        [(0, 1), (0, 2), (0, 3), (1, 2), (1, 3)],
        [(i, j) for i, j in permutations(range(4), 2) if j < 2],
    )
    terms = {
        "simclr": lambda: [losses.nt_xent(z[i], z[j], 0.1) for i, j in unordered],
        "moco": lambda: [losses.info_nce(z[i], z[j], model.queue, 0.1) for i, j in ordered],
        "byol": lambda: [2 * losses.byol(model.predictor(z[i]), z[j]) for i, j in ordered],
        "simsiam": lambda: [
            losses.simsiam(model.predictor(mine), target)
            for mine, target in zip(z, [z[1], z[0], z[0] + z[1], z[0] + z[1]], strict=True)
        ],
        "barlow": lambda: [losses.barlow_twins(z[i], z[j], redundancy_weight=0.02) for i, j in unordered],
        "vicreg": lambda: [losses.vicreg(z[i], z[j], **model.weights) for i, j in unordered],
    }[method]()
    torch.testing.assert_close(model(views), sum(terms) / len(terms))


@pytest.mark.parametrize("method", VIEW_METHODS)
def test_the_backbone_takes_one_pass_for_each_size(method):
    model, shapes = without_batch_norm(method), []
    model.encoder.backbone.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    model([torch.randn(4, 3, side, side) for side in (24, 24, 12, 12)])
    assert shapes == [(8, 3, 24, 24), (8, 3, 12, 12)]


def test_moco_enqueues_global_views_alone():
    model = without_batch_norm("moco")
    before, views = copy.deepcopy(model), [torch.randn(4, 3, side, side) for side in (24, 24, 12, 12)]
    model(views)
    model.after_step(0.0)
    torch.testing.assert_close(model.queue, torch.cat([before.queue[8:], *map(before.key_encoder, views[1::-1])]))


@pytest.mark.parametrize("method", ["moco", "dino", "lejepa"])
@pytest.mark.slow
def test_a_streamed_multi_crop_run_resumes_exactly_and_draws_all_its_views(method, photos, tmp_path):
    words = [*CROPS, "--micro-batch-size", 16, "--max-steps", 4, "--resume"]
    unbroken = run(method, photos, tmp_path / "unbroken", *words)
    with stop_at(2), pytest.raises(SystemExit):
        run(method, photos, tmp_path / "broken", *words)
    assert_identical(run(method, photos, tmp_path / "broken", *words)["model"], unbroken["model"])
    assert Image.open(tmp_path / "broken" / "views.png").height // 66 == 1 + 5


@pytest.mark.parametrize("method", ["dino", "lejepa"])
@pytest.mark.slow
def test_a_vit_takes_both_sizes(method, images, tmp_path):
    pytest.importorskip("timm")
    words = ["--arch", "timm:test_vit", "--image-size", 48, "--local-views", 2, "--max-steps", 2]
    saved = run(method, images, tmp_path / "run", *words)
    c, key = full_config.new_config(**saved["config"]), "encoder.backbone.model.pos_embed"
    assert [policy.size for policy in c.view_policies()] == [48, 48, 16, 16]
    assert not torch.equal(saved["model"][key], build_method(c).state_dict()[key])
    assert "use 16 or 32" in refusal(train.main, flags(method, images, tmp_path / "no", *words, "--local-size", 20))


def test_local_views_that_make_no_sense_are_refused_or_named(images, tmp_path, capsys):
    for words, named in (["--local-size", 32], "24 or less"), (["--local-crop", 0.4, 0.1], "lower fraction first"):
        assert named in refusal(train.main, flags("dino", images, tmp_path, "--local-views", 2, *words))
    assert len(of_recipe("dim", local_views=2).view_policies()) == 1
    assert "--local-views is not a setting of dim" in capsys.readouterr().err
    of_recipe("byol", local_size=12)
    assert "no effect without --local-views" in capsys.readouterr().err
