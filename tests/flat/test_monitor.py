"""The signs of collapse, and the speed that a run reports."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import run
from models import SimCLR
from run import Monitor, has_collapsed, spread

from helpers import metrics


@pytest.mark.parametrize("shape", [(200, 16), (64, 8192)])
def test_spread_is_that_of_a_singular_value_decomposition(shape):
    z = (torch.randn(shape) * torch.rand(shape[1]) + 1).numpy().astype(float)
    unit = z / np.linalg.norm(z, axis=1, keepdims=True)
    singular = np.linalg.svd(unit - unit.mean(axis=0), compute_uv=False)
    p = singular / singular.sum()
    expected = unit.std(axis=0, ddof=1).mean(), np.exp(-(p * np.log(p)).sum())
    assert spread(torch.from_numpy(z)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("width", "healthy_rank"), [(64, 60), (2048, 240)])
def test_spread_tells_health_from_both_kinds_of_collapse(width, healthy_rank):
    std, rank = spread(torch.randn(2000, width))
    assert std == pytest.approx(width**-0.5, rel=0.02) and rank > healthy_rank
    assert spread(torch.ones(100, width))[0] < 1e-9
    std, rank = spread(torch.randn(2000, 1) * torch.randn(width))
    assert std > 0.5 * width**-0.5 and rank < 1.01


def test_the_speed_pays_for_the_logs_and_not_for_the_knn_checks(tmp_path, monkeypatch):
    now = [0]

    def takes(seconds, result=None):
        now[0] += seconds
        return result

    monkeypatch.setattr(run, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(run, "spread", lambda rows: takes(2, (1, 9)))
    watching = Monitor(tmp_path, SimCLR(encoder := nn.Linear(2, 2), 0.5), batch_size=60, step=0, total_steps=3)
    for step, check in (1, {}), (2, {"knn_top1": 50}), (3, {}):
        watching.count(takes(1, encoder(torch.ones(4, 2)).sum().detach()))
        figures = watching.training_metrics(step)
        watching.write({"step": step} | figures | takes(100 if check else 3, check))  # a check, or a save
    watching.close()
    assert [line["images_per_second"] for line in metrics(tmp_path)] == [60 / (1 + 2), 60 / (3 + 1 + 2), 60 / (1 + 2)]


def test_embeddings_that_crowd_into_a_few_directions_have_collapsed_and_an_untrained_heads_have_not():
    """The first is how BYOL ends without its predictor. The second is as close to one point, but in every direction."""
    point, noise = torch.randn(64), torch.randn(256, 64)
    crowded, untrained = point + noise[:, :3] @ torch.randn(3, 64) / 7, point + noise / 4
    assert [has_collapsed(*spread(z), 256, 64) for z in (crowded, untrained, noise)] == [True, False, False]
