"""DINO and LeJEPA against their formulas and closed forms. test_lightly.py has their steps."""

import math

import numpy as np
import pytest
import torch

import losses
import models
import train
import twoview
from train import LossScaler
from twoview import full_config
from twoview.training import full_run
from twoview.weights.loading import build_method

from helpers import assert_identical, metrics, run, stop_at
from stepping import stepper


def test_dino_follows_its_formula():
    student, teacher = torch.randn(4, 3, 5).double(), torch.randn(2, 3, 5).double().softmax(dim=2)
    terms = []
    for g, v, n in np.ndindex(2, 4, 3):
        weights = [math.exp(score / 0.1) for score in student[v, n].tolist()]
        if g != v:
            terms.append(-sum(p * math.log(w / sum(weights)) for p, w in zip(teacher[g, n], weights, strict=True)))
    assert losses.dino(student, teacher, 0.1).item() == pytest.approx(np.mean(terms))
    assert losses.dino(torch.zeros(4, 3, 5), teacher.float(), 0.1).item() == pytest.approx(math.log(5))


def test_sigreg_has_its_closed_forms():
    assert losses.sigreg(torch.zeros(50, 4), torch.randn(4, 3)).item() == pytest.approx(0.40205 * 50, rel=1e-4)
    assert losses.sigreg(torch.randn(200, 64, 32), torch.eye(32)).item() == pytest.approx(1.0525, abs=0.04)


def test_sigreg_of_a_wider_normal_is_the_integral_of_two_gaussians_difference():
    """For N(0, s^2), it is N times the integral of (exp(-s^2 t^2 / 2) - exp(-t^2 / 2))^2 exp(-t^2 / 2)."""
    n, s = 20_000, 2.0
    z = s * torch.special.ndtri((torch.arange(n).double() + 0.5) / n)[:, None]
    expected = math.sqrt(2 * math.pi) * ((2 * s**2 + 1) ** -0.5 - 2 * (s**2 + 2) ** -0.5 + 3**-0.5)
    assert losses.sigreg(z, torch.tensor([[-7.0]]).double()).item() / n == pytest.approx(expected, rel=1e-4)


def test_lejepa_weighs_its_terms_and_pulls_towards_the_global_views():
    z, directions = torch.randn(3, 6, 4), torch.randn(4, 5)
    invariance = np.mean([(z[v, n, d] - (z[0, n, d] + z[1, n, d]) / 2) ** 2 for v, n, d in np.ndindex(z.shape)])
    sigreg = np.mean([losses.sigreg(view, column[:, None]) for view in z for column in directions.T])
    loss = losses.lejepa(z, directions, sigreg_weight=0.3, n_global=2)
    assert loss.item() == pytest.approx(0.7 * invariance + 0.3 * sigreg, rel=1e-5)


def test_lejepas_directions_are_new_at_each_step_and_the_same_at_the_same_step():
    model, views = build_method(full_config.resolve("lejepa")), list(torch.randn(2, 8, 3, 24, 24))
    first, second, again = (model.begin_step(0, step, 0.0) or model(views).item() for step in (0, 1, 0))
    assert first == again != second


def test_the_teacher_is_evaluated_and_exported(images, tmp_path):
    saved = run("dino", images, tmp_path)["model"]
    weight = twoview.load(tmp_path, device="cpu").backbone.layer1[0].weight
    assert_identical(weight, saved["teacher.backbone.layer1.0.weight"])
    assert not torch.equal(weight, saved["encoder.backbone.layer1.0.weight"])
    assert all(0 < line["teacher_entropy"] <= line["usage_entropy"] < math.log(256) for line in metrics(tmp_path))


def test_the_prototypes_sit_out_their_epochs_and_the_decay_follows_its_cosine(images, tmp_path):
    words = ["--frozen-prototype-epochs", 1, "--weight-decay", 0.1, "--final-weight-decay", 0.5, "--max-steps", 6]
    moved = []
    for step in 3, 4:  # an epoch has three
        with stop_at(step), pytest.raises(SystemExit):
            run("dino", images, tmp_path, *words, "--resume")
        saved = torch.load(tmp_path / "checkpoint.pt")
        start = build_method(full_config.new_config(**saved["config"])).prototypes.weight
        moved.append(not torch.equal(saved["model"]["prototypes.weight"], start))
    assert moved == [False, True]
    assert [group["weight_decay"] for group in saved["optimizer"]["param_groups"]] == pytest.approx([0.3, 0, 0.3])


@pytest.mark.parametrize(
    ("more", "said"),
    [([], None), (["--teacher-temperature", 5], "all prototypes alike"), (["--center-momentum", 1], "one prototype")],
)
def test_each_kind_of_collapse_gets_its_warning(more, said, images, tmp_path, capsys, monkeypatch):
    if said == "one prototype":  # a centre that favours one and never moves

        def lopsided(c, backbone):
            model = build_method(c)
            model.center[0] = -5
            return model

        monkeypatch.setattr(full_run, "build_method", lopsided)
    run("dino", images, tmp_path, *more)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "is a collapse" in line]
    assert len(warnings) == bool(said) and all(said in line for line in warnings)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_clipping_is_for_each_tensor_and_of_the_unscaled_gradient(name):
    class Linear(models.Method):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def forward(self, views):
            return self.layer(views).float().sum() * 2

        def before_step(self):
            self.seen = [parameter.grad.norm().item() for parameter in self.parameters()]

    model, c = Linear(), full_config.resolve(optimizer=name, weight_decay=0.0, clip_norm=3.0)
    optimizer, scaler = train.build_optimizer(model, c), LossScaler(model, torch.device("cpu"), True, init_scale=64.0)
    stepper((model, optimizer, scaler), c, "fp16")(torch.full((4,), 5.0))
    first_moment = {"sgd": lambda state: state["momentum_buffer"], "adamw": lambda state: state["exp_avg"] * 10}[name]
    norms = [first_moment(optimizer.state[parameter]).norm().item() for parameter in model.parameters()]
    assert norms == pytest.approx([3, 2], rel=1e-5) == model.seen  # from 20 and 2
