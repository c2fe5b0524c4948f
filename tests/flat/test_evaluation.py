"""linear_eval.py: its four modes, and the classifiers under them."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import config
import linear_eval
from linear_eval import accuracy, knn_scores, logistic_regression
from models import build_method
from run import OnlineProbe

from helpers import call, refusal, run, slow

MODES = [["linear"], ["knn"], ["sgd", "--epochs", 10], ["finetune", "--epochs", 1, "--lr", 1e-3]]


@pytest.fixture(scope="module")
def trained(few, tmp_path_factory):
    def trained(method):
        if not (out := tmp_path_factory.getbasetemp() / f"trained-{method}").exists():
            run(method, few, out, "--image-size", 12)
        return out

    return trained


@pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode[0])
@pytest.mark.parametrize("method", ["simclr", slow("moco"), slow("byol")])
def test_each_mode_tells_three_garments_apart_and_records_its_result(method, mode, trained, evaluate):
    result = evaluate(trained(method), "--mode", *mode)
    assert result["top1"] > 70 > 34 > result["guess"] and list(result["per_class"]) == ["Trouser", "Sandal", "Bag"]
    assert (result["method"], result["n_train"], result["n_test"]) == (method, 48, 30)
    assert json.loads((trained(method) / "evaluations.jsonl").read_text().splitlines()[-1]) == result


def test_other_data_a_fraction_of_its_labels_and_the_untrained_baseline(trained, photos, evaluate):
    words = trained("simclr"), "--data", f"imagefolder:{photos}", "--label-fraction", 0.25
    after, before = evaluate(*words), evaluate(*words, "--random-init")
    assert (after["n_train"], after["n_test"], list(after["per_class"])) == (12, 15, ["blue", "green", "red"])
    assert before["random_init"] and before["calibration_error"] != after["calibration_error"]


def test_the_test_labels_choose_nothing(trained, few, tmp_path, evaluate):
    with np.load(few) as arrays:
        np.savez(tmp_path / "wrong.npz", **dict(arrays) | {"test_labels": (arrays["test_labels"] + 1) % 3})
    right, wrong = (evaluate(trained("simclr"), "--data", data) for data in (few, tmp_path / "wrong.npz"))
    assert wrong["chosen"] == right["chosen"] and wrong["top1"] <= 100 - right["top1"]


def test_bad_input_gets_one_line(trained, few, tmp_path):
    np.savez(tmp_path / "bare.npz", train_images=np.load(few)["train_images"])
    for words, named in [
        (["--data", tmp_path / "bare.npz"], "labels"),
        (["--label-fraction", 0], "--label-fraction"),
        (["--epochs", 3], "--mode finetune"),
        (["--flip-prob", 0], "--mode finetune"),
        (["--mode", "knn", "--knn-k", 49], "more than the 48"),
    ]:
        assert named in refusal(call, linear_eval, trained("simclr"), *words)


def blobs(n):
    labels = torch.arange(n) % 3
    return torch.randn(n, 8) + 1.5 * F.one_hot(labels, 8) + 5, labels


def test_knn_matches_a_loop():
    (bank, labels), queries = blobs(100), torch.randn(4, 8)
    expected = torch.zeros(4, 3)
    for i, query in enumerate(queries):
        ranked = sorted(zip(F.cosine_similarity(query[None], bank).tolist(), labels.tolist(), strict=True))
        for cosine, label in ranked[-7:]:
            expected[i, label] += math.exp(cosine / 0.1)
    ours = knn_scores(queries, bank, labels, 3, k=7)
    torch.testing.assert_close(ours / ours.sum(1, keepdim=True), expected / expected.sum(1, keepdim=True))


def test_the_scores_of_a_small_case():
    scores, labels = torch.arange(7.0).repeat(5, 1), torch.tensor([6, 6, 5, 2, 1])
    result = linear_eval.accuracies(scores, labels, list("abcdefg"))
    assert (result["top1"], result["top5"], result["balanced"]) == (40, 80, 25)
    assert result["n_per_class"] == {"b": 1, "c": 1, "f": 1, "g": 2}
    assert result["per_class"] == {"b": 0, "c": 0, "f": 0, "g": 100}


def test_the_probe_is_near_the_best_possible_rule_at_any_feature_scale():
    (x, labels), (test, test_labels) = blobs(900), blobs(3000)
    heads = {scale: logistic_regression(x * scale, labels, 3, np.arange(900) < 180)[0] for scale in (1, 100, 1e-4)}
    plain, *scaled = (accuracy(head(test * scale), test_labels) for scale, head in heads.items())
    assert scaled == pytest.approx([plain, plain], abs=0.1)
    assert plain == pytest.approx(accuracy(test[:, :3], test_labels), abs=2)


def test_knn_finds_a_small_class_beside_a_large_one():
    labels = (torch.arange(2000) < 30).long()
    bank, queries = (
        torch.randn(2000, 8) + 8 * labels[:, None] * torch.eye(8)[0] + 9,
        torch.randn(50, 8) + 8 * torch.eye(8)[0] + 9,
    )
    assert knn_scores(queries, bank, labels, 2).argmax(dim=1).float().mean() > 0.9
    assert knn_scores(queries, bank, labels, 2, k=200).argmax(dim=1).sum() == 0


def test_the_online_probe_takes_the_first_view_and_skips_unlabelled_items():
    model, labels = build_method(config.resolve()), torch.tensor([0, -1, 1, 1])
    probe, views = OnlineProbe(model, 2), list(torch.randn(2, 4, 3, 24, 24))
    model(views)
    assert probe.learn(labels, 1.0) == pytest.approx(100 / 3)  # zeros say class 0
    x = model.encoder.backbone(torch.cat(views))[:4].detach()
    error = (0.5 - F.one_hot(labels[[0, 2, 3]])).T @ (x - x.mean(dim=0))[[0, 2, 3]]
    clear = error.abs() > 1e-3
    assert torch.equal(probe.weight.sign()[clear], -error.sign()[clear])  # Adam's first step
