"""The ablations of examples/ablations.py, and the benchmark that runs them."""

import importlib
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import config
import losses
import models
from config import given_settings
from recipes import RECIPES
from twoview import commands, full_config
from utils import read_lines

from helpers import ROOT, metrics, stop_at
from package_helpers import of_recipe


@pytest.fixture
def findings(monkeypatch):
    """The benchmark, whose methods and recipes are gone again after the test."""
    pytest.importorskip("matplotlib")
    for name in "benchmarks.findings", "examples.ablations":
        monkeypatch.delitem(sys.modules, name, raising=False)
    with mock.patch.dict(RECIPES), mock.patch.dict(models.METHODS), mock.patch.dict(config.PARENTS):
        yield importlib.import_module("benchmarks.findings")


def gradient(loss, model):
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, model.encoder.backbone.parameters())])


def test_each_ablation_takes_out_what_it_names(findings):
    x1, x2 = views = torch.randn(2, 16, 3, 16, 16, dtype=torch.double)

    def check(method, reference):
        model = models.build_method(full_config.resolve(method, batch_size=16)).double()
        torch.testing.assert_close(gradient(model(views), model), gradient(reference(model), model))

    def dot_products(model):
        z = model.encoder(torch.cat([x1, x2]))
        scores = z @ z.T / 0.1
        return sum(row[torch.arange(32) != i].logsumexp(0) - row[(i + 16) % 32] for i, row in enumerate(scores)) / 32

    def both_ways(term):
        return lambda model: term(model, x1, x2) + term(model, x2, x1)

    check("simclr-no-l2", dot_products)
    check("simclr-no-head", lambda m: losses.nt_xent(*m.encoder.backbone(torch.cat([x1, x2])).chunk(2), 0.1))
    check(
        "moco-no-shuffle", both_ways(lambda m, q, k: losses.info_nce(m.encoder(q), m.key_encoder(k), m.queue, 0.1) / 2)
    )
    check("byol-no-predictor", both_ways(lambda m, a, b: -2 * F.cosine_similarity(m.encoder(a), m.target(b)).mean()))
    agreement = lambda m, a, b: -F.cosine_similarity(m.predictor(m.encoder(a)), m.encoder(b)).mean() / 2  # noqa: E731
    check("simsiam-no-stop-gradient", both_ways(agreement))


def test_the_switched_loss_runs_from_byol_to_simclr(findings):
    x1, x2 = views = torch.randn(2, 16, 3, 16, 16, dtype=torch.double)
    corners = set()
    for name in findings.SWITCHED:
        model = models.build_method(full_config.resolve(name, batch_size=16)).double()
        with torch.no_grad():
            for weight in model.target.parameters():
                weight.add_(0.1 * torch.randn_like(weight))
        target = model.encoder if "no-target" in name else model.target
        predictor = torch.nn.Identity() if "no-predictor" in name else model.predictor
        expected = 0
        for a, b in (x1, x2), (x2, x1):  # the paper's eq. 6, row by row
            same, other = target(a), target(b)
            for i, p in enumerate(predictor(model.encoder(a))):
                others = F.cosine_similarity(p, torch.cat([same[:i], same[i + 1 :], other]))
                pushed = 0.1 * (others / 0.1).exp().sum().log() if "negatives" in name else 0
                expected = expected + 2 * (pushed - F.cosine_similarity(p, other[i], dim=0)) / 16
        torch.testing.assert_close(gradient(model(views), model), gradient(expected, model))
        corners.add(round(model(views).item(), 6))
    assert len(corners) == 8 and name == "byol-no-predictor-no-target-negatives"
    simclr = losses.nt_xent(model.encoder(x1), model.encoder(x2), 0.1)
    torch.testing.assert_close(model(views), 4 + 0.4 * simclr)


def test_every_variant_is_another_experiment_in_another_folder(findings, tmp_path):
    variants = {variant for claim in findings.CLAIMS.values() for variant in claim}
    parser, experiments = commands.training_parser(), set()
    for variant in variants:
        args = parser.parse_args([*findings.COMMON.split(), "--method", *variant.split()])
        experiments.add(of_recipe(**given_settings(args, full_config.every_setting(args.method))))
    assert len(experiments) == len({findings.folder_of(tmp_path, variant, 0) for variant in variants}) == len(variants)


def test_flags_for_train_need_no_claim_before_them(findings, capsys):
    args, more = findings.parse(["--data", "d", "--epochs", "5"])
    assert args.claims == list(findings.CLAIMS) and more == ["--epochs", "5"]
    assert findings.parse(["head", "length", "--data", "d", *more])[0].claims == ["head", "length"]
    with pytest.raises(SystemExit):
        findings.parse(["--data", "d", "head"])
    assert "put the claim head before the flags" in capsys.readouterr().err


def test_the_augmentations_picture_leaves_out_a_run_with_no_evaluation(findings, tmp_path):
    a, b, diverged = (tmp_path / name for name in "abc")
    for folder, top1 in (a, 50), (b, 60):
        folder.mkdir()
        (folder / "evaluations.jsonl").write_text(f'{{"top1": {top1}}}\n')
    pairs = {("x", "x"): [a, b, diverged], ("x", "y"): [diverged], ("y", "y"): [a]}
    with mock.patch("matplotlib.axes.Axes.text") as text:
        findings.pictures.matrix(pairs, tmp_path / "picture.png")
    assert [call.args[2] for call in text.call_args_list] == ["55.0", "nan", "nan", "50.0"]


@pytest.mark.slow
def test_a_claim_goes_on_where_it_stopped(findings, images, tmp_path, monkeypatch):
    small = ["--batch-size", "16", "--image-size", "8", "--hidden-dim", "32", "--predictor-dim", "32"]
    with stop_at(2), pytest.raises(SystemExit):
        findings.train_and_evaluate("simsiam", 0, tmp_path, str(images), "cpu", small)
    for _ in range(2):
        findings.train_and_evaluate("simsiam", 0, tmp_path, str(images), "cpu", small)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    words = ["stop-gradient", "--data", images, "--seeds", 0, "--jobs", 1, "--device", "cpu", "--out", tmp_path, *small]
    findings.main(list(map(str, words)))
    first = findings.folder_of(tmp_path, "simsiam", 0)
    assert [line["step"] for line in metrics(first)] == [1, 2, 3, 6]  # each start saves after its first step
    assert [line["mode"] for line in read_lines(first / "evaluations.jsonl")] == ["linear", "knn"]
    table = (tmp_path / "stop-gradient.md").read_text()
    assert "| simsiam-no-stop-gradient | 0 |" in table and "not evaluated" not in table
    assert Image.open(tmp_path / "stop-gradient.png").width > 500
