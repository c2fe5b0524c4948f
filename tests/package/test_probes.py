"""The online probe, the probe by SGD, and kNN's settings."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import linear_eval
from loader import TrainingBatches
from twoview import commands, full_config
from twoview.evaluation import features
from twoview.evaluation.task import load_task

from helpers import assert_identical, call, metrics, refusal, run, stop_at


@pytest.mark.parametrize("method", ["simclr", "dim"])
@pytest.mark.slow
def test_the_online_probe_learns_and_resumes_exactly(method, images, tmp_path):
    words = ["--max-steps", 21, "--eval-every", 7, "--gray-prob", 0, "--micro-batch-size", 8, "--resume"]
    unbroken = run(method, images, tmp_path / "unbroken", *words)
    with stop_at(8), pytest.raises(SystemExit):
        run(method, images, tmp_path / "broken", *words)
    resumed = run(method, images, tmp_path / "broken", *words)
    for saved in unbroken, resumed:
        saved["probe"]["optimizer"] = saved["probe"]["optimizer"]["state"]
    assert_identical(resumed["probe"], unbroken["probe"])
    last = metrics(tmp_path / "broken")[-1]
    assert last["probe_top1"] > 90 and last["probe_train_top1"] > 80


def test_data_without_labels_gets_no_probe(images, tmp_path):
    assert "probe" not in run("simclr", images / "train" / "red", tmp_path, "--max-steps", 1)


class MeanColour(nn.Module):
    width = 3

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x.mean(dim=(2, 3)) * self.scale


def test_the_sgd_probe_equals_one_head_trained_alone_at_the_learning_rate_that_it_chose(checkpoint):
    task = load_task(commands.evaluation_parser().parse_args([str(checkpoint), "--workers=0", "--device=cpu"]))
    split = task.data.train
    chosen = linear_eval.best_linear_probe(replace(task, backbone=MeanColour()), split, epochs=6, lrs=[1e-7, 0.5])

    views = full_config.resolve(batch_size=48, image_size=32, min_crop=0.08, jitter_prob=0.0, gray_prob=0.0)
    alone = nn.Linear(3, 3)
    for parameter in alone.parameters():
        nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(alone.parameters(), 0.5 * 48 / 256, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    for (x,), items in TrainingBatches(split, views, policies=views.view_policies()[:1])(
        range(6), torch.device("cpu"), 0
    ):
        optimizer.zero_grad()
        F.cross_entropy(alone(x.mean(dim=(2, 3))), split.labels[items]).backward()
        optimizer.step()
        schedule.step()
    assert chosen.chosen == {"lr": 0.5} and len(chosen.trial[1]) == 9
    torch.testing.assert_close(chosen.head.state_dict(), alone.state_dict())


def test_the_sgd_probe_keeps_no_training_features_and_makes_a_classifier(checkpoint, tmp_path, monkeypatch, capsys):
    sizes = []
    for module, name in (linear_eval, "embed"), (features, "embed_frozen"):
        counting = partial(lambda embed, *given: sizes.append(len(given[1])) or embed(*given), getattr(module, name))
        monkeypatch.setattr(module, name, counting)
    call(linear_eval, checkpoint, "--mode", "sgd", "--epochs", 10, "--json", "--save", tmp_path / "classifier.pt")
    result = json.loads(capsys.readouterr().out)
    assert result["top1"] > 90 and result["chosen"]["lr"] in linear_eval.PROBE_LRS and sizes == [9, 15]
    assert torch.load(tmp_path / "classifier.pt")["head"]["weight"].shape == (3, 256)


def test_knn_takes_its_k_and_temperature_as_given(checkpoint, capsys):
    def top1(*words):
        call(linear_eval, checkpoint, "--mode", "knn", "--json", *words)
        return json.loads(capsys.readouterr().out)["top1"]

    assert top1("--knn-k", 48, "--knn-temperature", 1e9) == pytest.approx(100 / 3)  # all vote alike
    assert top1("--knn-k", 48, "--knn-temperature", 1e-9) == top1("--knn-k", 1) > 90
    assert "more than the 48" in refusal(top1, "--knn-k", 49)
    assert "--mode knn" in refusal(call, linear_eval, checkpoint, "--knn-k", 5)


@pytest.mark.slow
def test_each_evaluation_is_saved_in_its_run_and_nowhere_else(images, tmp_path, capsys):
    run("byol", images, out := tmp_path / "run", "--seed", 7, "--max-steps", 1)
    (out / "evaluations.jsonl").write_text('{"cut sho')
    capsys.readouterr()
    for words in ["--mode", "knn", "--knn-k", 3], ["--label-fraction", 0.5, "--mode", "knn"]:
        call(linear_eval, out, "--json", *words)
    printed = capsys.readouterr().out.splitlines()
    assert (out / "evaluations.jsonl").read_text().splitlines()[1:] == printed
    first, second = map(json.loads, printed)
    assert (first["method"], first["seed"], first["checkpoint"]) == ("byol", 7, str(out / "checkpoint.pt"))
    assert (first["settings"]["k"], second["settings"]["label_fraction"]) == (3, 0.5)
    call(linear_eval, shutil.copy(out / "checkpoint.pt", tmp_path), "--mode", "knn")
    assert not (tmp_path / "evaluations.jsonl").exists()
