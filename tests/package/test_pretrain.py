"""twoview.pretrain and twoview.evaluate, on the user's own data, transforms and networks."""

import random
import re
import shutil
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils.data import Subset, TensorDataset
from torchvision.transforms import v2

import compare
import linear_eval
import models
import train
import twoview
from recipes import RECIPES
from twoview.evaluation import task
from utils import UserError

import signals_data
from helpers import (
    ROOT,
    VIEW_METHODS,
    assert_identical,
    call,
    garments,
    in_float64,
    metrics,
    random_image,
    refusal,
    relative_error,
    run,
    save_image,
    stop_at,
    sweep,
    torchrun,
)
from package_helpers import load
from signals_data import SMALL, Network, Signals, mask

pytestmark = pytest.mark.slow

KNN = dict(mode="knn", workers=0)  # the quickest evaluation


def weights(model):
    return torch.load(model.folder / "checkpoint.pt")["model"]


def bags_and_boots(n=30):
    return np.concatenate([garments(8)[:n], garments(9)[:n]]), np.repeat([8, 10], n)


def test_a_folder_gives_the_commands_run_and_evaluation(images, checkpoint, evaluate, tmp_path):
    model = twoview.pretrain(images, recipe="quick", out=tmp_path, **SMALL | dict(max_steps=3))
    assert_identical(weights(model), torch.load(checkpoint)["model"])
    assert model.folder == tmp_path and model.history == metrics(tmp_path) and model.finished
    np.testing.assert_array_equal(model.embed(images), twoview.load(checkpoint, device="cpu").embed(images))
    assert twoview.evaluate(model, **KNN) == evaluate(tmp_path, "--mode", "knn")


@pytest.mark.parametrize(("precision", "inside_autocast"), [("bf16", True), ("fp16", False)])
def test_in_mixed_precision_each_step_computes_with_the_last_ones_weights(images, tmp_path, precision, inside_autocast):
    """Inside any autocast block, even one that is off, torch would reuse the first step's half-precision copies."""
    steps = 8 if precision == "fp16" else 3  # its first steps may overflow
    words = ["--precision", precision, "--max-steps", steps, "--image-size", 8, "--batch-size", 4]
    expected = run("byol", images, tmp_path / "command", *words)["model"]
    settings = SMALL | dict(precision=precision, max_steps=steps, image_size=8, batch_size=4)
    with torch.autocast("cpu", torch.float16) if inside_autocast else nullcontext():
        model = twoview.pretrain(images, "byol", recipe="quick", out=tmp_path / "call", **settings)
        assert torch.is_autocast_enabled("cpu") == inside_autocast
    assert_identical(weights(model), expected)
    assert torch.autocast_increment_nesting() == 1 and torch.autocast_decrement_nesting() == 0


def test_fine_tuning_in_bf16_gives_the_commands_classifier(checkpoint, evaluate, tmp_path):
    settings = dict(mode="finetune", epochs=1, lr=0.01, precision="bf16", image_size=8, label_fraction=0.125)
    words = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    evaluate(checkpoint, *words, "--save", tmp_path / "command.pt")
    twoview.evaluate(checkpoint, **settings, save=tmp_path / "call.pt", workers=0, device="cpu")
    ours, expected = (twoview.load(tmp_path / name, device="cpu").network for name in ("call.pt", "command.pt"))
    assert_identical(ours.state_dict(), expected.state_dict())


@pytest.mark.parametrize("kind", ["images", "photos"])
def test_images_in_any_form_give_the_weights_that_their_files_give(kind, request, tmp_path):
    folder = request.getfixturevalue(kind) / "train"
    expected = run("simclr", folder, tmp_path / "files", "--holdout", 0)["model"]
    paths = sorted(folder.rglob("*.png"))
    arrays = [np.array(Image.open(path)) for path in paths]
    forms = [paths, [(Image.open(path), path.parent.name) for path in paths]]
    if kind == "images":
        forms += [np.stack(arrays), TensorDataset(torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2) / 255)]
    for i, data in enumerate(forms):
        model = twoview.pretrain(data, out=tmp_path / str(i), holdout=0, **SMALL | dict(max_steps=3))
        assert_identical(weights(model), expected)
        np.testing.assert_array_equal(model.embed(data), model.embed(paths))


@pytest.mark.parametrize("method", sweep(VIEW_METHODS))
def test_custom_data_is_stopped_by_ctrl_c_and_resumes_exactly(method, tmp_path):
    more = dict(micro_batch_size=8) if method == "byol" else {}
    unbroken = signals_data.train(tmp_path / "a", method, **more)
    with stop_at(2, signal.SIGINT):
        stopped = signals_data.train(tmp_path / "b", method, **more)
    assert not stopped.finished and stopped.history[-1]["step"] == 2
    resumed = twoview.pretrain(
        Signals(), backbone=Network(seed=5), transform=mask, out=tmp_path / "b", resume=True, **SMALL
    )
    assert resumed.finished
    assert_identical(weights(resumed), weights(unbroken))
    assert not torch.equal(resumed.backbone.conv.weight, Network().conv.weight)


def test_another_transform_network_or_data_cannot_resume_a_run_and_is_another_row(tmp_path, capsys):
    with stop_at(2, signal.SIGTERM), pytest.raises(SystemExit):
        signals_data.train(tmp_path / "a")
    other_transform, changed = dict(transform=lambda x: mask(x).flip(1)), Signals()
    changed.x[40:] *= 1.01
    for change, named in (
        (other_transform, "views"),
        (dict(backbone=nn.Sequential(Network())), "arch"),
        (dict(data=changed), "changed"),
    ):
        with pytest.raises(UserError, match=named):
            signals_data.train(tmp_path / "a", resume=True, **change)
    assert "pretrain" in refusal(call, train, "--out", tmp_path / "a", "--resume")
    assert "backbone=" in refusal(call, linear_eval, tmp_path / "a")

    for name, more in ("a", dict(resume=True)), ("b", dict(seed=1)), ("c", other_transform):
        signals_data.train(tmp_path / name, **more)
    capsys.readouterr()
    call(compare, tmp_path / "*")
    assert len(re.findall(r"^\| .*checksum", capsys.readouterr().out, re.MULTILINE)) == 2


def test_forked_workers_and_a_thread_change_nothing_and_the_program_is_as_it_was(tmp_path):
    def state():
        handlers = [
            signal.getsignal(number) for number in signal.valid_signals() - {signal.SIGCHLD}
        ]  # torch's, for good
        return (
            torch.get_rng_state().tolist(),
            str(np.random.get_state()),
            random.getstate(),
            handlers,
            list(warnings.filters),
        )

    alone = signals_data.train(tmp_path / "alone")  # first, as an import may add a filter of warnings
    data, network, before = Signals(), Network(), state()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        forked = signals_data.train(tmp_path / "forked", data=data, backbone=network, workers=2)
        twoview.evaluate(forked, data)
    with ThreadPoolExecutor(4) as threads:
        threaded = threads.submit(signals_data.train, tmp_path / "thread").result()
        embedded = list(threads.map(lambda _: twoview.load(tmp_path / "alone", backbone=network).embed(data), range(4)))
    assert state() == before and torch.is_grad_enabled()
    assert_identical(network.state_dict(), Network().state_dict())
    np.testing.assert_array_equal(data.x, Signals().x)
    for model, vectors in (forked, embedded[0]), (threaded, embedded[3]):
        assert_identical(weights(model), weights(alone))
        np.testing.assert_array_equal(model.embed(data), vectors)


def test_the_users_script_under_torchrun_gives_the_weights_of_one_process(tmp_path):
    torchrun(2, ROOT / "tests" / "signals_data.py", tmp_path)
    for method in "simclr", "moco":
        with in_float64():
            alone = signals_data.train(tmp_path / f"alone-{method}", method).backbone.state_dict()
        for rank in 0, 1:
            assert relative_error(torch.load(tmp_path / f"{method}-{rank}.pt"), alone) < 1e-9


def test_every_view_has_its_own_random_numbers(tmp_path):
    drawn = []

    def recording(x):
        drawn.append((torch.rand(()).item(), np.random.rand(), random.random()))
        return x

    for seed in 0, 1:
        twoview.pretrain(
            Signals(), backbone=Network(), transform=recording, out=tmp_path / str(seed), seed=seed, **SMALL
        )
    assert all(len(set(numbers)) >= 2 * 4 * 16 * 2 for numbers in zip(*drawn, strict=True))


def test_embedding_and_evaluating_a_custom_network(tmp_path):
    data = Signals()
    model = signals_data.train(tmp_path, eval_every=1, eval_transform=lambda x: 2 * x)
    x = torch.from_numpy(data.x).float()
    assert type(model.backbone) is Network and "probe_top1" in model.history[-1]
    np.testing.assert_allclose(model.embed(data.x), model.backbone(2 * x), atol=1e-6)
    np.testing.assert_allclose(model.embed(x[3]), model.backbone(2 * x[3:4]), atol=1e-6)
    with pytest.raises(UserError, match="eval_transform"):
        twoview.load(tmp_path, backbone=Network()).embed(x)

    own = dict(backbone=Network(seed=7), eval_transform=lambda x: 2 * x)
    for name, flags in (
        ("trained", {}),
        ("untrained", dict(random_init=True)),
        ("tuned", dict(mode="finetune", epochs=1, lr=1e-3)),
    ):
        result = twoview.evaluate(tmp_path, data, save=tmp_path / f"{name}.pt", workers=0, **own, **flags)
        assert (result["n_train"], result["n_test"]) == (48, 12)
        assert twoview.load(tmp_path / f"{name}.pt", **own).predict(x[:6]) == list("012012")
    assert_identical(twoview.load(tmp_path / "untrained.pt", **own).backbone.state_dict(), Network().state_dict())


@pytest.mark.parametrize("form", ["pair", "pair and label", "nested", "by transform"])
def test_ready_made_views_reach_the_method_as_they_are(form, tmp_path, monkeypatch):
    a, b = torch.randn(2, 20, 6, 40)
    data = {
        "pair": (a, b),
        "pair and label": TensorDataset(a, b, torch.arange(20) % 2),
        "nested": [((x, y), "no" if i % 2 else "yes") for i, (x, y) in enumerate(zip(a, b, strict=True))],
        "by transform": torch.stack([a, b], dim=1),
    }[form]
    seen, forward = [], models.SimCLR.forward
    monkeypatch.setattr(
        models.SimCLR, "forward", lambda self, views: seen.append((self.items, views)) or forward(self, views)
    )
    model = signals_data.train(tmp_path, data=data, holdout=0, transform=list if form == "by transform" else None)
    for items, views in seen:
        assert_identical(views, [a[items], b[items]])
    if form == "by transform":
        model = twoview.load(tmp_path, backbone=Network(), eval_transform=lambda pair: pair[0])
    np.testing.assert_allclose(model.embed(data), model.backbone(a), atol=1e-6)


def test_volumes_with_local_views_and_grouped_batch_norm(tmp_path):
    network = nn.Sequential(nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.AdaptiveAvgPool3d(1), nn.Flatten())
    model = twoview.pretrain(
        torch.randn(20, 1, 6, 6, 6), "moco", backbone=network, transform=lambda x: [x, x.flip(1), x[:, :4, :4, :4]],
        out=tmp_path, **SMALL,
    )  # fmt: skip
    assert (model.config.views, model.config.local_views) == (2, 1) and model.embed(torch.ones(1, 6, 6, 6)).shape == (
        1,
        4,
    )


@pytest.mark.parametrize("kind", ["photos", "array"])
def test_a_torchvision_transform_brings_its_size_and_its_normalisation(kind, photos, tmp_path):
    finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    transform = v2.Compose([v2.RandomResizedCrop(16), v2.ColorJitter(0.4), *finish])
    data = photos if kind == "photos" else bags_and_boots()
    model = twoview.pretrain(data, recipe="quick", transform=transform, out=tmp_path, **SMALL | dict(eval_every=1))
    image = Image.open(photos / "test" / "red" / "0.png")
    expected = model.backbone(v2.Compose([v2.Resize(16), v2.CenterCrop(16), *finish])(image)[None])
    np.testing.assert_allclose(model.embed(image), expected, atol=1e-5)
    assert (tmp_path / "views.png").exists() and twoview.evaluate(model, data, workers=0)["top1"] > 80


def test_items_that_are_unlike_their_views_are_never_embedded_as_they_are(tmp_path, capsys):
    model = signals_data.train(tmp_path, transform=lambda x: mask(x) / 255, eval_every=1)
    assert "eval_transform" in capsys.readouterr().err and not any("knn_top1" in line for line in model.history)
    with pytest.raises(UserError, match="eval_transform"):
        model.embed(Signals())


@pytest.mark.parametrize("method", ["dim", "cpc"])
def test_deep_infomax_and_cpc_take_arrays(method, tmp_path):
    data = np.random.default_rng(0).standard_normal((20, 3000)) / 20 if method == "cpc" else bags_and_boots(10)[0]
    more = dict(window=1600, steps_ahead=2) if method == "cpc" else {}
    model = twoview.pretrain(data, method, out=tmp_path, **SMALL, **more)
    np.testing.assert_allclose(model.embed(data)[:1], model.embed(data[0]), atol=1e-5)
    assert model.embed(data).std(axis=0).max() > 0 and model.finished


class Reading(models.SimCLR, name="reading"):
    batches = []  # noqa: RUF012

    def forward(self, views):
        self.batches.append((self.items, self.labels, views[0]))
        return super().forward(views)


def test_a_method_gets_training_labels_alone_and_is_never_tested_on_those(tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, ("quick", "reading"), RECIPES["quick", "simclr"])
    monkeypatch.setattr(Reading, "batches", [])
    x = torch.randn(60, 6, 40)
    x[:, 0, 0], labels = torch.arange(60), [i % 12 if i < 48 else -1 for i in range(60)]
    data = list(zip(x, labels, strict=True))
    model = signals_data.train(tmp_path / "a", "reading", data=data, transform=lambda x: x, max_steps=9)
    items, read, views = map(torch.cat, zip(*Reading.batches, strict=True))
    rows = views[:, 0, 0].long()
    assert read.tolist() == [labels[row] for row in rows] and len(rows.unique()) == 48
    assert torch.equal(rows.unique()[items], rows)

    tested, embed = [], task.embed_checked
    monkeypatch.setattr(task, "embed_checked", lambda *given: tested.append(given[1].index) or embed(*given))
    twoview.evaluate(model, data[::-1], **KNN)
    assert set(59 - tested[-1]) == set(range(60)) - set(rows.tolist())
    with pytest.raises(UserError, match="too few"):
        twoview.evaluate(signals_data.train(tmp_path / "b", "reading", holdout=0), Signals())


def test_copies_stay_on_one_side_and_a_split_of_the_users_is_kept(checkpoint):
    images, labels = bags_and_boots()
    own_split = {"train": (images[::2], labels[::2]), "test": (images[20:40], labels[20:40])}
    result = twoview.evaluate(checkpoint, own_split, **KNN)
    assert (result["n_train"], result["n_test"], result["with_copies"]["n_copies"]) == (30, 10, 10)
    meaningless = np.tile(np.arange(60) % 2, 4)
    darker = np.concatenate([(images * exposure).astype("u1") for exposure in (1, 0.9, 0.8, 0.7)])
    assert twoview.evaluate(checkpoint, (darker, meaningless), mode="knn", knn_k=1, workers=0)["top1"] < 80


def test_an_image_is_known_in_every_form_and_a_class_by_its_name(images, tmp_path, capsys):
    to_tensor, folder = torchvision.transforms.ToTensor(), torchvision.datasets.ImageFolder
    augmented = folder(images / "train", lambda x: [to_tensor(x) + torch.rand(()) / 9 for _ in range(2)])
    model = twoview.pretrain(augmented, out=tmp_path, **SMALL)
    floats = [(x, augmented.classes[label]) for x, label in folder(images / "train", to_tensor)]
    for data in floats, folder(images / "train", lambda x: to_tensor(x) * 0.9):
        result = twoview.evaluate(model, {"train": folder(images / "test", to_tensor), "test": data}, **KNN)
        assert result["n_test"] == 9  # those that it held out

    without_blue = shutil.copytree(images / "test", tmp_path / "test", ignore=shutil.ignore_patterns("blue"))
    data = {"train": Subset(folder(images / "train", to_tensor), range(48)), "test": folder(without_blue, to_tensor)}
    assert twoview.evaluate(model, data, **KNN)["per_class"] == {"green": 100, "red": 100}
    assert "warning" not in capsys.readouterr().err
    twoview.evaluate(model, [(x * 0.9, label) for x, label in floats[::-1]], **KNN)  # nor in their old places
    np.testing.assert_array_equal(model.embed(augmented), model.embed(augmented))
    assert re.search("only as they were.*augments", capsys.readouterr().err, re.DOTALL)
    for wrong in floats[0][0] * 255, (floats[0][0] * 255).byte(), Image.new("RGB", (32, 32)):
        with pytest.raises(UserError, match="trained on"):
            model.embed(wrong)


def test_a_transform_that_fails_later_leaves_a_checkpoint(tmp_path):
    calls = iter(range(130))
    with pytest.raises(ZeroDivisionError):
        signals_data.train(tmp_path, transform=lambda x: x * (1 // (next(calls, 129) < 129)), max_steps=9)
    assert torch.load(tmp_path / "checkpoint.pt")["step"] > 1


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        (dict(batchsize=8), "did you mean batch_size"),
        (dict(lr=-1), "^lr: must be above 0"),
        (dict(batch_size=500), "^batch_size=500 is more than"),
        (dict(min_crop=0.5), "min_crop is for our views"),
        (dict(backbone=nn.Conv1d(6, 4, 3)), r"\(2, 4, 38\).*pooling"),
        (dict(backbone=nn.Conv1d(3, 4, 3)), "fails on .*channels"),
        (dict(backbone=Network), r"Network\(\)"),
        (dict(backbone=Network().requires_grad_(False)), "requires_grad_"),
        (dict(backbone=None), "backbone of your own"),
        (dict(transform=None), "needs a transform"),
        (dict(transform=lambda x: x[:, : random.randint(9, 40)]), "one shape"),
        (dict(transform=lambda x: x.log()), "not finite"),
        (dict(transform=torchvision.transforms.ToPILImage(), data=torch.rand(20, 3, 8, 8)), "ToTensor"),
        (
            dict(transform=lambda x: x[:, :39], backbone=nn.Sequential(nn.Flatten(), nn.Linear(234, 4))),
            "eval_transform",
        ),
        (dict(transform=None, data=(torch.ones(20, 6, 40), torch.eye(20))), "one whole number"),
        (dict(data=iter([1])), "a length"),
        (dict(data=[(torch.ones(6, 40), 0.5)] * 20), "no class"),
        (dict(method="dim"), "looks inside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_name_their_cause_and_write_nothing(mistake, named, tmp_path):
    with pytest.raises(UserError, match=named):
        signals_data.train(tmp_path / "run", **mistake)
    assert not (tmp_path / "run").exists()


def test_features_after_the_head_and_the_logging_interval(tmp_path, monkeypatch):
    model = signals_data.train(tmp_path, "dino", log_every=3, max_steps=7)
    assert [line["step"] for line in model.history] == [1, 3, 6, 7]
    embedded, embed = [], task.embed_checked
    monkeypatch.setattr(task, "embed_checked", lambda *given: embedded.append(embed(*given)) or embedded[-1])
    assert twoview.evaluate(model, Signals(), features="projection", **KNN)["features"] == "projection"
    head = {name: x for name, x in weights(model).items() if name.startswith("teacher.head.")}
    features = torch.from_numpy(model.embed(Signals().x[embedded[0].table.index]))
    torch.testing.assert_close(embedded[0].vectors, nn.functional.linear(features, *head.values()))


def test_a_path_has_the_identity_that_its_file_has(tmp_path):
    large = save_image(tmp_path / "large.jpg", np.array(random_image(np.random.default_rng(0), size=(600, 520))))
    assert load([large]).train.records["id"].tolist() == load(tmp_path).train.records["id"].tolist()


def test_tiny_values_are_no_copies_of_each_other():
    assert len(set(load(torch.rand(5, 8, 8) / 1e9).train.records["id"])) == 5


def test_views_that_are_not_square_set_the_shape_of_the_evaluation_input(photos, tmp_path):
    finish = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    transform = v2.Compose([v2.RandomResizedCrop((64, 32)), *finish])
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 32, 8))  # like a ViT, it takes one shape
    model = twoview.pretrain(photos, backbone=network, transform=transform, out=tmp_path, **SMALL)
    image = Image.open(path := photos / "test" / "red" / "0.png")
    expected = model.backbone(v2.Compose([*finish, v2.Resize((64, 32))])(image)[None])
    for each in model, twoview.load(tmp_path, backbone=network):
        np.testing.assert_allclose(each.embed([image, path]), expected.expand(2, -1), atol=1e-5)
    assert twoview.evaluate(model, **KNN)["top1"] > 80


@pytest.mark.parametrize(("keyword", "fix"), [("teacher", "teacher_arch"), ("init", "backbone="), (None, "backbone=")])
def test_a_module_in_place_of_saved_weights_is_refused_with_the_fix(keyword, fix, images, tmp_path):
    with pytest.raises(UserError, match=fix):
        if keyword:
            twoview.pretrain(images, out=tmp_path / "run", **SMALL, **{keyword: Network()})
        else:
            twoview.load(Network())
    assert not (tmp_path / "run").exists()


def test_evaluate_runs_the_models_backbone_whatever_becomes_of_the_callers_module(tmp_path):
    module = nn.Sequential(Network(), nn.ReLU())
    model = signals_data.train(tmp_path, backbone=module)
    result = partial(twoview.evaluate, model, Signals(300, seed=1), **KNN)
    before = result()
    module[1] = nn.Threshold(1e9, 0)  # which leaves no features
    assert result() == before
    model.backbone[1] = module[1]
    assert result()["balanced"] == pytest.approx(100 / 3) and before["balanced"] > 50


def test_a_pixel_range_may_begin_below_zero(tmp_path):
    """-1024 to 3071 is the usual range of CT."""
    images, labels = bags_and_boots(10)
    scans = (images / 255 * 4095 - 1024).astype(np.float32)
    model = twoview.pretrain(scans, pixel_range=(-1024.0, 3071.0), out=tmp_path, **SMALL | dict(max_steps=1))
    assert model.config.pixel_range == (-1024, 3071)
    np.testing.assert_allclose(model.embed(scans), model.embed(images), atol=1e-5)
    assert twoview.evaluate(model, (scans, labels), mode="knn", pixel_range=(-1024.0, 3071.0), workers=0)["n_test"] == 4


def test_each_call_reports_the_files_that_are_broken_then(photos, tmp_path, capsys):
    folder = shutil.copytree(photos / "train" / "red", tmp_path / "data")
    content, settings = (folder / "3.png").read_bytes(), SMALL | dict(recipe="quick", max_steps=1)
    for number, is_broken in enumerate([True, False, True]):
        (folder / "3.png").write_bytes(content[:50] if is_broken else content)
        twoview.pretrain(folder, out=tmp_path / str(number), **settings)
        said = capsys.readouterr()
        assert ("3.png" in said.err) == ("1 unreadable files were skipped" in said.out) == is_broken
