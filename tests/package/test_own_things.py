"""A program's modules, Datasets and arrays as people really have them: each works, or the error names the cause."""

import copy
import re

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import export
import twoview
from twoview import UserError

from helpers import ROOT, assert_identical, call, refusal, run, save_image, slow
from package_helpers import load
from signals_data import SMALL

X, Y = np.random.default_rng(0).integers(256, size=(40, 24, 24, 3), dtype=np.uint8), np.arange(40) % 3


def network(*first):
    return nn.Sequential(*first, nn.Conv2d(3, 8, 5, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(2), nn.Flatten())


def train(out, data=(X, Y), **more):
    return twoview.pretrain(data, out=out, **SMALL | {"max_steps": 2} | more)


@pytest.mark.parametrize("more", [{}, {"method": "moco", "bn_groups": 2}, slow({"micro_batch_size": 5})], ids=str)
def test_a_frozen_part_in_eval_mode_stays_as_it_is(more, tmp_path):
    mine = network(nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.BatchNorm2d(3, affine=False)))
    mine(torch.rand(4, 3, 24, 24))
    mine.eval()[0].requires_grad_(False)
    trained = train(tmp_path, backbone=mine, eval_every=1, max_steps=4, **more).backbone
    assert_identical(trained[0].state_dict(), mine[0].state_dict())
    assert not torch.equal(trained[2].running_mean, mine[2].running_mean)  # eval() alone freezes nothing


class Hooked(nn.Module):
    def __init__(self, by_a_method=True):
        super().__init__()
        self.layers = network()
        self.layers[-1].register_forward_hook(self.keep if by_a_method else lambda *given: self.keep(*given))
        self(torch.rand(3, 3, 24, 24))

    def keep(self, layer, inputs, output):
        self.kept = {"features": output}

    def forward(self, x):
        self.layers(x)
        return self.kept["features"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["one norm twice", "weight_norm", "a kept output"])
def test_odd_backbones_train(kind, tmp_path):
    norm, conv = nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)
    first = [conv, norm, nn.Conv2d(3, 3, 1), norm] if kind == "one norm twice" else [nn.utils.weight_norm(conv)]
    mine = Hooked() if kind == "a kept output" else network(*first)
    model = train(tmp_path, method="moco", bn_groups=2, queue_size=16, backbone=mine)
    before, after = (dict(each.named_parameters()) for each in (mine, model.backbone))
    assert not any(torch.equal(before[name], after[name]) for name in before if "weight" in name)
    assert twoview.evaluate(model, (X, Y), mode="knn", workers=0)["n_test"] == 9


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_backbones_that_cannot_be_copied_and_trained_are_refused_with_the_cause(tmp_path):
    if hasattr(torch.jit, "script"):  # until torch 2.16
        assert "TorchScript" in refusal(lambda: train(tmp_path, backbone=torch.jit.script(network())))
    assert "a method of the module" in refusal(lambda: train(tmp_path, backbone=Hooked(by_a_method=False)))


class Listed(list):
    pass


@pytest.mark.parametrize(
    ("classes", "names"),
    [
        ({"c": 0, "a": 1, "b": 2}, "cab"),
        ({0: "c", 1: "a", 2: "b"}, "cab"),
        (3, "012"),
        (np.array(["x", "y", "z"]), "xyz"),
    ],
)
def test_a_datasets_classes(classes, names):
    data = Listed(zip(X, Y, strict=True))
    data.classes = classes
    assert load(data).classes == list(names)


@pytest.mark.parametrize(
    "transform", [torchvision.transforms.ToTensor(), v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32)])]
)
@pytest.mark.parametrize(
    "beside", [(np.eye(3)[0],), (torch.ones(2, 4),), (1, "name")], ids=["one-hot", "boxes", "name"]
)
def test_what_is_no_label_beside_an_image_is_named(beside, transform, tmp_path):
    data = [(Image.fromarray(x), *beside) for x in X]
    assert "a label is one whole number or a name" in refusal(lambda: train(tmp_path, data, transform=transform))


def test_a_transform_may_take_all_the_parts_of_an_item(tmp_path):
    data, first = [(torch.rand(3, 24, 24), torch.ones(2, 4)) for _ in range(20)], lambda parts: parts[0]
    assert train(tmp_path, data, transform=first, eval_transform=first).embed(data).shape == (20, 256)


@pytest.mark.parametrize("x", [torch.rand(3, 28, 28), np.zeros((3, 28, 28), np.uint8)], ids=["tensor", "array"])
def test_one_colour_image_or_three_gray_ones(x, checkpoint):
    model = twoview.load(checkpoint)
    with pytest.raises(UserError, match=r"one image or three gray ones: pass \[x\]"):
        model.embed(x)
    assert (len(model.embed([x])), len(model.embed(list(x)))) == (1, 3)


def test_errors_are_named_by_their_places_in_the_test(checkpoint, tmp_path):
    data = {"train": (X[:30], Y[:30]), "test": (X[30:], Y[30:])}
    result = twoview.evaluate(checkpoint, data, mode="knn", errors=tmp_path / "errors.csv", workers=0)
    rows = [line.split(",") for line in (tmp_path / "errors.csv").read_text("utf-8-sig").split()[1:]]
    assert len(rows) == round(10 - result["top1"] / 10) > 0 and all(Y[30:][int(row[0])] == int(row[1]) for row in rows)


def test_the_one_16_bit_file_among_photos_is_named(checkpoint, tmp_path):
    for i, x in enumerate(X[:5]):
        save_image(tmp_path / "photos" / f"{i}.png", x[:, :, 0].astype(np.uint16) * 99 if i == 3 else x)
    assert "3.png" in refusal(
        call, export, checkpoint, "--data", tmp_path / "photos", "--embeddings", tmp_path / "e.npz"
    )
    assert "3.png" in refusal(twoview.load(checkpoint).embed, tmp_path / "photos")


def test_the_docs_lines_fine_tune_a_models_backbone(checkpoint):
    (lines,) = re.findall(
        r"```python\n(network = copy.*?)```", (ROOT / "docs" / "python.md").read_text("utf-8"), re.DOTALL
    )
    model, images, labels = twoview.load(checkpoint, device="cpu"), torch.rand(4, 3, 24, 24), torch.arange(4)
    names = {"copy": copy, "torch": torch, "model": model, "batches": [(images, labels)]}
    exec(lines, names)
    assert not any(map(torch.equal, names["network"][0].parameters(), model.backbone.parameters()))
    assert not any(parameter.requires_grad for parameter in model.backbone.parameters())


@pytest.mark.slow
def test_exporting_the_small_stem_says_how_torchvision_takes_it(images, tmp_path, capsys):
    run("simclr", images, tmp_path, "--arch", "resnet18", "--image-size", 8, "--max-steps", 1)
    call(export, tmp_path, "--weights", tmp_path / "w.pt")
    said, net = capsys.readouterr().err, torchvision.models.resnet18()
    for line in re.findall("`(net.*?)`", said):
        exec(line, {"net": net, "nn": nn})
    net.fc, x = nn.Identity(), torch.rand(2, 3, 8, 8)
    net.load_state_dict(torch.load(tmp_path / "w.pt"))
    torch.testing.assert_close(net.eval()(x), twoview.load(tmp_path, device="cpu").backbone(x))
    assert "--no-small-stem" in said
