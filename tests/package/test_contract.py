"""What a forker may count on: the `Method` contract, the docs' examples, and checkpoints with extra settings."""

import re

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import linear_eval
import models
import networks
import train
import twoview
from recipes import RECIPES
from twoview import full_config
from twoview.training import full_run

import demanding
from helpers import assert_identical, call, flags, metrics, refusal, run, slow, stop_at
from package_helpers import of_recipe


@pytest.fixture(autouse=True)
def its_recipe(monkeypatch):
    monkeypatch.setitem(RECIPES, ("quick", "demanding"), demanding.ROW)


@pytest.mark.parametrize("kind", ["images", slow("photos")])
def test_views_terms_groups_and_the_evaluated_backbone(kind, request, tmp_path):
    saved = run("demanding", request.getfixturevalue(kind), tmp_path, "--eval-every", 1, "--save-every", 0)
    lines = metrics(tmp_path)[1:]
    assert [line["pixels"] for line in lines] == [24 + 16 + 20] * 3
    assert [line["epoch"] for line in lines] == pytest.approx([0, 1 / 3, 2 / 3])
    assert len({line["noise"] for line in lines}) == 3 and all("effective_rank" in line for line in lines)
    board = EventAccumulator(str(tmp_path)).Reload().Scalars("noise")
    assert [event.value for event in board] == pytest.approx([line["noise"] for line in lines])
    assert Image.open(tmp_path / "views.png").height == 4 * 66 + 2

    untrained, weights = models.build_method(full_config.new_config(**saved["config"])).state_dict(), saved["model"]
    assert_identical(weights["frozen.weight"], untrained["frozen.weight"])
    assert not torch.equal(weights["distance.scale"], untrained["distance.scale"])
    loaded = twoview.load(tmp_path, device="cpu").backbone.layer1[0].weight
    assert torch.equal(loaded, weights["average.layer1.0.weight"])
    assert not torch.equal(loaded, weights["encoder.backbone.layer1.0.weight"])


def test_a_backbone_that_is_called_apart_runs_in_micro_batches_and_the_loss_module_does_not():
    c = full_config.resolve("demanding", batch_size=16, micro_batch_size=4)
    model, sizes = full_run.build(c, torch.device("cpu"), "fp32")[0], {}
    for module in model.encoder.backbone.layer1, model.encoder.head[0], model.distance, model.norm:
        module.register_forward_pre_hook(lambda module, inputs: sizes.setdefault(module, set()).add(len(inputs[0])))
    model(list(torch.randn(3, 16, 3, 16, 16))).backward()
    assert list(sizes.values()) == [{4}, {4}, {16}, {16}]


@pytest.mark.parametrize("more", [[], slow(["--micro-batch-size", 4])], ids=str)
def test_a_methods_random_numbers_and_a_backbones_dropout_resume_exactly(more, photos, tmp_path, monkeypatch):
    def with_dropout(*arguments):
        backbone = networks.build_backbone(*arguments)
        backbone.layer2.append(nn.Dropout(0.5))
        return backbone

    monkeypatch.setattr(models, "build_backbone", with_dropout)
    words = ["--max-steps", 5, "--resume", *more]
    unbroken = run("demanding", photos, tmp_path / "unbroken", *words)
    with stop_at(2), pytest.raises(SystemExit):
        run("demanding", photos, tmp_path / "broken", *words)
    assert_identical(run("demanding", photos, tmp_path / "broken", *words)["model"], unbroken["model"])


def test_each_step_has_other_dropout_masks():
    model, masks = models.Method(), []
    for seed, step in (0, 0), (0, 1), (1, 0), (0, 0):
        model.begin_step(seed, step, 0)
        masks.append(tuple(nn.functional.dropout(torch.ones(64)).tolist()))
    assert len(set(masks)) == 3 and masks[0] == masks[3]


def test_a_method_has_the_settings_that_its_recipes_name(capsys):
    assert "temperature" in of_recipe("demanding", temperature=0.3).in_use()
    assert not capsys.readouterr().err
    assert len(of_recipe("demanding", views=3).view_policies()) == 2
    assert "--views is not a setting of demanding" in capsys.readouterr().err


def test_falling_back_to_quick_is_never_silent(images, tmp_path, capsys):
    call(train, "--method", "demanding", "--data", images, "--out", tmp_path, "--batch-size", 4, "--max-steps", 1)
    assert "suits the cifar recipe, which demanding lacks" in capsys.readouterr().err


def test_a_recipe_without_a_class_and_a_term_with_the_monitors_name_are_refused(images, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, ("quick", "classless"), demanding.ROW)
    assert 'name="classless"' in refusal(train.main, flags("classless", images, tmp_path / "a"))
    monkeypatch.setattr(demanding.Demanding, "after_step", lambda self, progress: self.log(lr=1.0))
    assert "another name" in refusal(train.main, flags("demanding", images, tmp_path / "b"))


@pytest.mark.slow
def test_a_forks_extra_setting_gives_a_warning_and_stays_in_its_checkpoint(images, tmp_path, capsys):
    with stop_at(1), pytest.raises(SystemExit):
        run("simclr", images, tmp_path)
    saved = torch.load(tmp_path / "checkpoint.pt")
    saved["config"]["sinkhorn_steps"] = 3
    torch.save(saved, tmp_path / "checkpoint.pt")
    assert run("simclr", images, tmp_path, "--resume")["config"]["sinkhorn_steps"] == 3
    assert re.search("warning: .* sinkhorn_steps", capsys.readouterr().err)

    saved["config"]["method"] = "swav"
    torch.save(saved, tmp_path / "fork.pt")
    call(linear_eval, tmp_path / "fork.pt", "--mode", "knn")
    assert "top-1" in capsys.readouterr().out


def test_a_subclass_has_its_parents_settings(capsys, monkeypatch):
    class Child(models.BYOL, name="child"):
        pass

    monkeypatch.setitem(RECIPES, ("quick", "child"), RECIPES["quick", "byol"])
    assert of_recipe("child", rising_momentum=False).in_use()["rising_momentum"] is False
    assert not capsys.readouterr().err
