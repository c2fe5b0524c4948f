"""A library's network gets that library's input and gives its features. Nothing here needs a hub."""

import json
import re
from argparse import Namespace
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms.functional import pil_to_tensor

import export
import linear_eval
import loader
import twoview
from networks import build_backbone
from twoview.full_config import FullConfig
from twoview.training import full_run
from twoview.weights.preprocessing import measure_preprocessing

from helpers import adapt, call, random_image, refusal
from package_helpers import of_recipe, table_of_pixels
from signals_data import SMALL

pytestmark = pytest.mark.slow

VIT = dict(
    hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, image_size=32, patch_size=8
)
PHOTO = random_image(np.random.default_rng(0), size=(150, 100))


@pytest.fixture
def t():
    return pytest.importorskip("transformers")


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def test_a_model_with_no_class_token_gives_the_mean_of_its_patches(t, tmp_path):
    (model := t.IJepaModel(t.IJepaConfig(**VIT)).eval()).save_pretrained(tmp_path)
    x = torch.randn(2, 3, 32, 32)
    ours = twoview.load(f"hf:{tmp_path}", device="cpu").backbone(x)
    torch.testing.assert_close(ours, model(x).last_hidden_state.mean(dim=1))


def test_a_vit_saved_without_its_pooler_gives_its_class_token(t, tmp_path):
    (model := t.ViTModel(t.ViTConfig(**VIT), add_pooling_layer=False).eval()).save_pretrained(tmp_path)
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(
        twoview.load(f"hf:{tmp_path}", device="cpu").backbone(x), model(x).last_hidden_state[:, 0]
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Levit", {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}),
        ("EfficientNet", {"size": {"height": 64, "width": 64}, "resample": 0}),
        ("DeiT", {"size": {"height": 72, "width": 72}, "crop_size": {"height": 64, "width": 64}}),
    ],
)
def test_the_network_gets_what_its_image_processor_gives(name, options, t, tmp_path):
    t.ResNetModel(t.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])).save_pretrained(tmp_path)
    (processor := getattr(t, f"{name}ImageProcessor")(**options)).save_pretrained(tmp_path)
    model, given = twoview.load(f"hf:{tmp_path}", device="cpu"), []
    model.backbone.model.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0]))
    model.embed(PHOTO)
    levels = (given[0] - processor(PHOTO, return_tensors="pt").pixel_values) * 255 * max(model.config.std)
    assert levels.abs().mean() < 0.5


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timms_crop_modes_are_followed_or_refused(mode, timm):
    prepare = timm.data.create_transform(64, crop_pct=0.8, crop_mode=mode, interpolation="bicubic")
    if mode == "border":
        assert "cannot follow" in refusal(measure_preprocessing, "it", prepare)
        return
    items = table_of_pixels(pil_to_tensor(PHOTO)[None], torch.zeros(1))
    (ours,), _ = next(
        items.plain_batches(FullConfig(**measure_preprocessing("it", prepare)[0]), torch.device("cpu"), 0)
    )
    torch.testing.assert_close(ours[0], prepare(PHOTO), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["test_convnext", "deit_tiny_distilled_patch16_224"])
def test_an_exported_classifier_opens_here_and_in_timm(name, timm, images, tmp_path):
    torch.save(timm.create_model(name).state_dict(), tmp_path / "start.pt")
    words = ["--arch", f"timm:{name}", "--image-size", 32, "--data", images, "--workers", 0]
    call(linear_eval, tmp_path / "start.pt", *words, "--save", tmp_path / "classifier.pt")
    call(export, tmp_path / "classifier.pt", "--weights", tmp_path / "out.pt")
    options = json.loads((tmp_path / "out.json").read_text())["arch_config"]["options"]
    theirs = timm.create_model(name, num_classes=3, checkpoint_path=tmp_path / "out.pt", **options).eval()
    ours, x = twoview.load(tmp_path / "out.pt", device="cpu"), torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours.head(ours.backbone(x)), theirs(x), rtol=1e-3, atol=1e-3)


def test_any_container_opens_for_a_librarys_network(timm, images, tmp_path):
    theirs, x = timm.create_model("test_vit", num_classes=0).eval(), torch.randn(2, 3, 160, 160)
    for content in {"model": {"student": theirs.state_dict()}}, {"state_dict": theirs.state_dict(), "epoch": 3}:
        torch.save(content, file := tmp_path / "w.pt")
        torch.testing.assert_close(twoview.load(file, arch="timm:test_vit", device="cpu").backbone(x), theirs(x))
    words = ["--init", file, "--arch", "timm:test_vit", "--teacher", file, "--teacher-arch", "timm:test_vit"]
    adapt("distill", images / "test" / "red", tmp_path / "run", *words, "--batch-size", 2, "--max-steps", 1)
    for name in "initial.pt", "teacher.pt":
        torch.testing.assert_close(twoview.load(tmp_path / "run" / name, device="cpu").backbone(x), theirs(x))


def test_timm_resamples_position_embeddings_but_no_patches(timm, tmp_path):
    torch.save((theirs := timm.create_model("test_vit", img_size=64)).state_dict(), tmp_path / "w.pt")
    expected = timm.layers.resample_abs_pos_embed(theirs.pos_embed, (10, 10))
    assert torch.equal(twoview.load(tmp_path / "w.pt", arch="timm:test_vit").backbone.model.pos_embed.cpu(), expected)
    torch.save(timm.create_model("test_vit", patch_size=8).state_dict(), tmp_path / "w.pt")
    assert "does not fit" in refusal(lambda: twoview.load(tmp_path / "w.pt", arch="timm:test_vit"))


@pytest.mark.parametrize("in_chunks", [False, True])
def test_dinov2s_own_files_load_whole_or_are_refused_by_name(in_chunks, timm, tmp_path, monkeypatch):
    """There, the class token has a position embedding and the registers have none."""
    small = dict(embed_dim=16, depth=2, num_heads=2, img_size=28)
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, **small))
    names = "vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"
    network, registers = timm.create_model(names[0]).eval(), torch.randn(1, 4, 16)
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.3)
    state = network.state_dict() | {"register_tokens": registers, "mask_token": torch.zeros(1, 16)}
    if in_chunks:
        state = {"backbone." + re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key): x for key, x in state.items()}
        state = {"teacher": state | {"dino_head.mlp.0.weight": torch.ones(2, 2)}}
    torch.save(state, file := tmp_path / "dinov2.pth")

    x = network.patch_embed(images := torch.randn(2, 3, 28, 28))
    x = torch.cat([network.cls_token.expand(2, -1, -1), x], dim=1) + network.pos_embed
    x = torch.cat([x[:, :1], registers.expand(2, -1, -1), x[:, 1:]], dim=1)
    model = twoview.load(file, arch=f"timm:{names[1]}", image_size=28, device="cpu")
    torch.testing.assert_close(model.backbone(images), network.norm(network.blocks(x))[:, 0])
    assert "register_tokens, for which" in refusal(lambda: twoview.load(file, arch=f"timm:{names[0]}", image_size=28))


def test_transformers_drops_a_head_but_no_part_of_the_backbone(t, tmp_path):
    t.Dinov2Model(t.Dinov2Config(**VIT)).save_pretrained(tmp_path / "plain")
    torch.save(t.Dinov2ForImageClassification(t.Dinov2Config(**VIT)).state_dict(), tmp_path / "head.pt")
    assert twoview.load(tmp_path / "head.pt", arch=f"hf:{tmp_path / 'plain'}").embed(PHOTO).shape == (1, 16)
    torch.save(t.Dinov2WithRegistersModel(t.Dinov2WithRegistersConfig(**VIT)).state_dict(), tmp_path / "more.pt")
    assert "register_tokens" in refusal(lambda: twoview.load(tmp_path / "more.pt", arch=f"hf:{tmp_path / 'plain'}"))


def test_the_default_size_is_one_that_the_network_takes(t, images, tmp_path):
    shape = dict(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, image_size=224)
    t.SwinModel(t.SwinConfig(**shape)).save_pretrained(tmp_path / "swin")
    words = ["--init", f"hf:{tmp_path / 'swin'}", "--batch-size", 2, "--max-steps", 1]
    assert adapt("simclr", images / "test" / "red", tmp_path / "run", *words)["step"] == 1


@pytest.mark.parametrize(("method", "name"), [("byol", "target"), ("dino", "teacher")])
def test_a_momentum_encoder_has_no_drop_path_and_a_vit_gets_small_learning_rates(method, name, t, tmp_path):
    t.Dinov2Config(**VIT, drop_path_rate=0.5, attention_probs_dropout_prob=0.5).save_pretrained(tmp_path)
    model = full_run.build(of_recipe(method, arch=f"hf:{tmp_path}"), torch.device("cpu"), "fp32")[0].eval().train()
    x, slow_encoder = torch.randn(8, 3, 24, 24), getattr(model, name)
    assert torch.equal(slow_encoder(x), slow_encoder(x)) and not torch.equal(model.encoder(x), model.encoder(x))
    assert all(layer.training for layer in slow_encoder.modules() if isinstance(layer, nn.BatchNorm1d))
    task = linear_eval.Task(None, None, Namespace(mode="finetune", seed=0, epochs=1, lr=None))
    table = loader.Table(labels=torch.arange(8) % 2, classes=["a", "b"])
    with mock.patch("linear_eval.best_finetune") as tuning:
        for backbone in model.encoder.backbone, build_backbone("quick"):
            linear_eval.fit(replace(task, backbone=backbone), table, linear_eval.Embedded(table, torch.randn(8, 2)))
    for_the_vit, with_batch_norm = (min(each.args[3]) for each in tuning.call_args_list)
    assert for_the_vit < 1e-5 < with_batch_norm


class Pooled(nn.Module):
    """A transformers network as a backbone, which must return a tensor."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).pooler_output


@pytest.mark.parametrize("recipe", [None, "adapt"])
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_a_librarys_module_keeps_its_mean_and_std_and_is_adapted_if_asked(library, recipe, images, tmp_path, capsys):
    theirs = pytest.importorskip(library)
    if library == "timm":
        module = theirs.create_model("test_vit", num_classes=0, img_size=32)
    else:
        module = Pooled(theirs.Dinov2Model(theirs.Dinov2Config(**VIT)))
    settings = SMALL | dict(recipe=recipe, image_size=32, max_steps=1)
    model, said = twoview.pretrain(images, backbone=module, out=tmp_path, **settings), capsys.readouterr()
    assert "random" not in said.err
    assert ("as from scratch" in said.err) == ('init="timm:NAME"' in said.err) == (recipe is None)
    assert ("Verdict: " in said.out) == (tmp_path / "verdict.json").exists() == (recipe == "adapt")
    if library == "timm":  # whose mean and std are 0.5, unlike ImageNet's
        image = PHOTO.resize((32, 32))
        expected = model.backbone((pil_to_tensor(image)[None] / 255 - 0.5) / 0.5)
        np.testing.assert_allclose(model.embed(image), expected, atol=1e-5)
