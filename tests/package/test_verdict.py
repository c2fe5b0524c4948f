"""The verdict: its interval, its baselines, and what it advises."""

import json
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import networks
import train
import twoview
from run import Run
from twoview import full_config
from twoview.data.groups import effective_count
from twoview.evaluation import paired, verdict
from utils import save_tensors

from helpers import adapt, call, garments, random_image, refusal, run, save_image, write_shots
from package_helpers import load, names


def change(outcome, labels=None, groups=None):
    """An outcome is 0 for right both times, 1 for only before, 2 for only after, and 3 for neither."""
    outcome = torch.from_numpy(outcome)
    return paired.Change.of(
        outcome < 2, outcome % 2 == 0, torch.zeros(len(outcome)) if labels is None else labels, groups
    )


def test_the_paired_interval_covers_the_truth_and_decides():
    rng = np.random.default_rng(0)
    changes = [change(rng.choice(4, 300, p=[0.7, 0.04, 0.08, 0.18])) for _ in range(1000)]  # a true gain of 4 points
    assert 935 <= sum(each.low <= 4 <= each.high for each in changes) <= 970
    up, down, flat, dip = (paired.Change(70, 70 + d, d - 2, d + 2) for d in (3, -3, 1, -1))
    said = [paired.decide(pair) for pair in ([up, flat], [up, down], [flat, flat], [up, dip])]
    assert said == ["better", "worse", "no clear difference", "no clear difference"]


def test_a_group_is_one_unit_however_many_items_it_has():
    outcome = np.random.default_rng(0).choice(4, 50)
    alone, repeated = change(outcome), change(outcome.repeat(6), groups=np.arange(50).repeat(6))
    assert astuple(repeated) == pytest.approx(astuple(alone))
    assert effective_count(np.ones(300), np.arange(50).repeat(6)) == pytest.approx(50)


def test_the_change_is_in_balanced_accuracy():
    labels = (torch.arange(100) < 10).long()
    assert astuple(change(np.where(labels, 2, 0), labels))[:2] == pytest.approx((50, 100))


def test_a_real_gain_of_ten_points_on_200_groups_is_better():
    rng, groups = np.random.default_rng(0), np.arange(200).repeat(6)
    outcome = np.repeat([0, 1, 2, 3], [120, 10, 30, 40])
    changes = [change(rng.permutation(outcome)[groups], torch.from_numpy(groups % 2), groups) for _ in range(2)]
    assert paired.decide(changes) == "better" and changes[0].after - changes[0].before == pytest.approx(10)


class Projection(nn.Module):
    """A backbone that costs nothing: random features of the pixels."""

    width = 32

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3 * 8 * 8, self.width)

    def forward(self, x):
        return self.layer(x.flatten(1)).relu()


@pytest.mark.slow
def test_on_groups_with_meaningless_labels_at_most_4_of_40_verdicts_are_sure(tmp_path, capsys):
    c, words = full_config.resolve(eval_size=8, eval_resize=8), []
    write_shots(tmp_path / "shots", seed=0, n_objects=100, n_shots=4)
    shots = load(tmp_path / "shots" / "grouped.csv")

    def labelled(labels, items):
        objects = [int(Path(name).name.partition("-")[0]) for name in names(items)]
        return replace(items, labels=labels[objects])

    for seed in range(40):
        dataset = shots.map(partial(labelled, torch.from_numpy(np.random.default_rng(seed).permutation(100) % 2)))
        torch.manual_seed(seed)
        start, end = (verdict.Candidate(name, Projection(), c, tmp_path / name) for name in ("start", "end"))
        verdict.weigh([start], end, dataset, None, 0)
        words.append(json.loads((tmp_path / "verdict.json").read_text())["verdict"])
    assert 40 - words.count("no clear difference") <= 4


def test_a_small_test_says_so_and_names_the_weights_that_are_ahead(tmp_path, capsys):
    for i in range(30):
        save_image(tmp_path / "data" / str(i % 2) / f"{i}.png", garments([0, 6][i % 2])[i])
    c, dataset = full_config.resolve(eval_size=8, eval_resize=8), load(str(tmp_path / "data"))
    start, end = (verdict.Candidate(name, Projection(), c, tmp_path / name) for name in ("start", "end"))
    verdict.weigh([start], end, dataset, None, 0)
    facts, said = json.loads((tmp_path / "verdict.json").read_text()), capsys.readouterr().out
    ahead = max(facts["accuracies"], key=lambda name: sum(facts["accuracies"][name].values()))
    assert "too small to tell" in said and facts["n_test"] == 30 and "guessing one class: 50.0%" in said
    assert facts["use"] == ahead and f"{tmp_path / ahead} --folds 5 --save" in said.splitlines()[-1]


@pytest.mark.slow
def test_the_verdict_tells_what_the_image_size_lost_from_what_training_changed(tmp_path, capsys, evaluate):
    """The classes are stripes of two directions, which vanish when an image shrinks to the run's size."""
    rng = np.random.default_rng(0)
    for i in range(200):
        stripes = np.resize([0, 0, 60, 60], (32, 32))
        pixels = np.asarray(random_image(rng))[:, :, 0] * 0.7 + (stripes.T if i % 2 else stripes)
        save_image(tmp_path / "data" / str(i % 2) / f"{i}.png", pixels.astype("u1"))
    run("simclr", tmp_path / "data", tmp_path / "start", "--max-steps", 1)  # which is evaluated at 32 px
    words = ["--init", tmp_path / "start", "--image-size", 8, "--eval-size", 8]
    run("simclr", tmp_path / "data", tmp_path / "run", *words)
    facts = json.loads((tmp_path / "run" / "verdict.json").read_text())
    assert (facts["verdict"], facts["use"]) == ("no clear difference", "original.pt")
    said, size = capsys.readouterr().out, facts["image_size"]["linear probe"]
    assert "--lr" not in said and "What the image size changed" in said and size["high"] < 0
    assert "original.pt --folds 5 --save" in said.splitlines()[-1] and size["after"] == facts["linear probe"]["before"]
    assert evaluate(tmp_path / "run" / "original.pt", "--folds", 5)["balanced"] == pytest.approx(size["before"], abs=2)
    assert size["before"] > 90

    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").iterdir()}
    call(train, "--out", tmp_path / "run", "--resume")
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "run").iterdir()} == before


@pytest.fixture(scope="module")
def clothes(tmp_path_factory):
    """A seventh of the bundled sample in class folders, and the untrained `quick` network as a file."""
    root, sample = tmp_path_factory.mktemp("clothes"), load("sample").train
    for i in range(0, len(sample), 7):
        (folder := root / "data" / str(sample.labels[i].item())).mkdir(parents=True, exist_ok=True)
        Image.fromarray(sample.image(i)[:, :, 0]).save(folder / f"{i}.png")
    torch.manual_seed(0)
    save_tensors(root / "start.pt", networks.build_backbone("quick").state_dict())
    return root


HARMED = ["--trained-blocks", 0]


def keep_two_filters(optimizer, *_):
    """Harm that is the same on every CPU. What too high a learning rate does depends on the rounding."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.ndim == 4:
                weight.data[2:] = 0


@pytest.mark.parametrize(
    ("more", "word"),
    [
        (["--lr", 1e-9, "--max-steps", 2], "no clear difference"),
        (["--recipe", "quick", "--batch-size", 64, "--max-steps", 80, "--eval-every", 0], "better"),
        (HARMED, "worse"),
        (["--lr", 1e30], "worse"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_run_ends_with_a_verdict(more, word, clothes, tmp_path, capsys, monkeypatch, evaluate, request):
    if more == HARMED:
        request.addfinalizer(register_optimizer_step_post_hook(keep_two_filters).remove)
    # So short a run would get 40 queries, which cannot tell harm from chance.
    sample = Run.knn_sample
    monkeypatch.setattr(Run, "knn_sample", lambda run, data: sample(run, data) and data)
    words = ["--init", clothes / "start.pt", "--image-size", 24, "--max-steps", 10, "--eval-every", 1, *more]
    if more[1] == 1e30:
        assert "not finite" in refusal(adapt, "simclr", clothes / "data", tmp_path, *words)
    else:
        adapt("simclr", clothes / "data", tmp_path, *words)
    said = capsys.readouterr()
    assert f"Verdict: {word}" in said.out and json.loads((tmp_path / "verdict.json").read_text())["verdict"] == word
    assert ("is harming its initial weights" in said.err) == (more == HARMED)
    to_use = {"better": "checkpoint.pt", "worse": "initial.pt"}.get(word, ".pt")
    folds = "" if more[1] == 1e30 else " --folds 5"
    assert said.out.count("Next: ") == 1 and f"{to_use}{folds} --save" in said.out.splitlines()[-1]
    twoview.load(tmp_path, device="cpu")
    assert ("ended worse than it began" in capsys.readouterr().err) == (word == "worse")
    if more == HARMED:  # --initial gives the verdict's figure for the initial weights
        before = json.loads((tmp_path / "verdict.json").read_text())["linear probe"]["before"]
        assert evaluate(tmp_path, "--initial", "--folds", 5)["balanced"] == pytest.approx(before, abs=2)
