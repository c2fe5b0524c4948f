"""Networks and weights from elsewhere: in, through adapting, and out again. Nothing here needs a hub."""

import argparse
import json
import shutil
import sys

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import augment
import export
import linear_eval
import networks
import train
import twoview
from config import Schedule
from twoview import full_config
from twoview.adapt import LAMB
from twoview.training import full_run
from twoview.weights.loading import build_method

from helpers import adapt, assert_identical, call, flags, refusal, stop_at
from package_helpers import of_recipe

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
VIT = "timm:test_vit"  # three narrow blocks, made for 160 px in patches of 16


def under(prefix, state):
    return {prefix + key: value for key, value in state.items() if not key.startswith("fc.")}


def stand_in(architecture):
    """A state dict in which each tensor repeats one random number, so that its file is tiny."""
    with torch.device("meta"):
        state = architecture().state_dict()
    return {name: (100 * torch.rand(())).to(x.dtype).expand(x.shape) for name, x in state.items()}


@pytest.fixture(scope="module")
def resnets():
    return [stand_in(torchvision.models.resnet18) for _ in range(2)]


@pytest.fixture(scope="module")
def resnet_file(tmp_path_factory):
    torch.save(torchvision.models.resnet18().state_dict(), path := tmp_path_factory.mktemp("resnet") / "resnet.pth")
    return path


def as_sequential(state):
    numbers = {"conv1": 0, "bn1": 1, "layer1": 4, "layer2": 5, "layer3": 6, "layer4": 7}
    return {f"backbone.{numbers[k.partition('.')[0]]}.{k.partition('.')[2]}": v for k, v in under("", state).items()}


TOOLS = {
    "moco": lambda right, wrong: {
        "state_dict": under("module.encoder_k.", wrong) | under("module.encoder_q.", right) | {"queue": torch.ones(2)}
    },
    "moco-v3": lambda right, wrong: {"state_dict": under("momentum_encoder.", wrong) | under("base_encoder.", right)},
    "dino": lambda right, wrong: {
        "student": under("module.backbone.", wrong),
        "teacher": under("backbone.", right),
        "args": argparse.Namespace(arch="resnet18"),
        "lr": np.float64(0.03),
        "schedule": np.arange(3),
        "step": 5,
    },
    "swav": lambda right, wrong: under("module.", right) | {"module.prototypes.weight": torch.ones(3, 3)},
    "solo-learn": lambda right, wrong: {"state_dict": under("momentum_backbone.", wrong) | under("backbone.", right)},
    "lightly": lambda right, wrong: as_sequential(right) | {"projection_head.0.weight": torch.ones(3, 3)},
}


@pytest.mark.parametrize("tool", TOOLS)
def test_another_tools_checkpoint_gives_its_backbone_and_says_which(tool, resnets, tmp_path, capsys):
    torch.save(TOOLS[tool](*resnets), tmp_path / "theirs.pth.tar")
    model = twoview.load(tmp_path / "theirs.pth.tar", device="cpu")
    assert_identical(dict(model.backbone.state_dict()), under("", resnets[0]))
    assert "took the 120 tensors under" in capsys.readouterr().err


def test_a_file_that_does_not_fit_gets_the_true_reason(resnets, tmp_path):
    lacking = {key: value for key, value in resnets[0].items() if key != "layer2.0.bn1.bias"}
    for content, arch, named in [
        (stand_in(torchvision.models.resnet34), "resnet18", "it holds a resnet34"),
        (lacking, "resnet18", "for layer2.0.bn1.bias it has none"),
        ({"blocks.0.attn.qkv.weight": torch.ones(3, 3)}, None, "such as blocks.0.attn.qkv.weight: name its network"),
        ({"model": nn.Linear(2, 2)}, None, "pickles whole Python objects (torch.nn.modules.linear.Linear)"),
        (resnets[0] | {"attnpool.k_proj.weight": torch.ones(3, 3)}, None, "has attnpool.k_proj.weight, for which"),
        ({"epoch": 3}, None, "no tensors"),
    ]:
        torch.save(content, tmp_path / "w.pt")
        assert named in refusal(lambda arch: twoview.load(tmp_path / "w.pt", arch=arch), arch)


@pytest.mark.parametrize("method", ["simclr", "moco", "supervised"])
def test_adapt_is_the_default_and_keeps_the_stem_the_statistics_and_the_early_blocks(
    method, resnet_file, images, tmp_path
):
    """test_step.py holds every method's row to what it trains and what it freezes."""
    words = ["--init", resnet_file, "--image-size", 32, "--max-steps", 2, "--batch-size", 8]
    saved = adapt(method, images if method == "supervised" else images / "train" / "red", tmp_path, *words)
    assert (saved["config"]["recipe"], saved["config"]["small_stem"]) == ("adapt", False)
    start, end = under("", torch.load(resnet_file)), twoview.load(tmp_path, device="cpu").backbone.state_dict()
    changed = {name for name in start if not torch.equal(start[name], end[name])}
    assert "layer4.1.conv2.weight" in changed
    assert not any("running" in name or name.startswith(("conv1", "bn1", "layer1")) for name in changed)


def test_little_data_is_adapted_to_for_enough_steps_unless_the_length_is_given():
    def plan(n_images, **given):
        return Schedule.of(full_config.resolve(recipe="adapt", init="any", **given), n_images)

    assert plan(6400) == Schedule(steps_per_epoch=100, total_steps=400, warmup_steps=30)
    assert plan(320) == Schedule(steps_per_epoch=25, total_steps=100, warmup_steps=8)  # five passes an epoch
    assert (plan(320, epochs=3).total_steps, plan(320, max_steps=7).total_steps) == (15, 7)


def test_a_frozen_part_is_not_in_the_backward_pass():
    model = build_method(full_config.resolve(recipe="adapt", image_size=32, trained_blocks=4, init="any"))
    has_graph = {}
    for name, layer in model.encoder.backbone.named_children():
        layer.register_forward_hook(lambda _, inputs, output, name=name: has_graph.update({name: output.requires_grad}))
    model(list(torch.randn(2, 4, 3, 32, 32)))
    assert [name for name in has_graph if has_graph[name]] == ["layer3", "layer4", "pool"]


def test_vertical_flips_and_quarter_turns():
    image, uniform = torch.arange(4.0).view(1, 1, 2, 2), torch.rand(4000, 8)
    turned = augment.quarter_turns(image.expand(4000, 1, 2, 2), uniform, 0.8)
    fractions = [(turned == image.rot90(k, (2, 3))).flatten(1).all(dim=1).float().mean().item() for k in range(4)]
    assert fractions == pytest.approx([0.4, 0.2, 0.2, 0.2], abs=0.03)
    c = full_config.resolve(vertical_flip_prob=0.3, flip_prob=0.0, min_crop=1.0, jitter_prob=0.0)
    policy, images = c.view_policies()[0], torch.zeros(1000, 3, 8, 8, dtype=torch.uint8)
    images[:, :, :4] = 255
    views = augment.make_view(images, policy, augment.draw(policy, np.random.default_rng(0), 1000))
    assert (views[:, 0, 0, 0] < 0).float().mean().item() == pytest.approx(0.3, abs=0.04)


def test_a_missing_extra_is_named(images, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in refusal(train.main, flags("simclr", images, tmp_path, "--arch", VIT))


@pytest.fixture(scope="module")
def hf_folder(tmp_path_factory):
    """A tiny pretrained DINOv2, as transformers saves it, with a mean and std of its own."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("hf")
    shape = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, image_size=56, patch_size=14)
    transformers.Dinov2Model(transformers.Dinov2Config(**shape, drop_path_rate=0.2)).save_pretrained(folder)
    sizes = dict(size={"shortest_edge": 48}, crop_size={"height": 42, "width": 42})
    transformers.BitImageProcessor(**sizes, image_mean=[0.2, 0.4, 0.6], image_std=[0.3] * 3).save_pretrained(folder)
    return folder


def test_a_transformers_network_gives_its_librarys_features_with_its_own_preprocessing(hf_folder, photos):
    transformers, image = (
        pytest.importorskip("transformers"),
        Image.open(photos / "test" / "red" / "0.png").resize((48, 60)),
    )
    inputs = transformers.AutoImageProcessor.from_pretrained(hf_folder)(image, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(hf_folder)(**inputs).pooler_output.detach()
    np.testing.assert_allclose(twoview.load(f"hf:{hf_folder}", device="cpu").embed(image), expected, atol=1e-4)
    from_file = twoview.load(hf_folder / "model.safetensors", arch=f"hf:{hf_folder}", device="cpu")
    np.testing.assert_allclose(from_file.embed(image), expected, atol=1e-4)
    assert f"hf:{hf_folder}" in refusal(twoview.load, hf_folder / "model.safetensors")


@pytest.mark.parametrize("kind", ["vit", "resnet", "clip"])
def test_other_kinds_of_transformers_network_take_any_size(kind, tmp_path):
    t, images = pytest.importorskip("transformers"), torch.randn(2, 3, 48, 48)
    vit = dict(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16, image_size=32, patch_size=8
    )
    if kind == "vit":  # saved with a classifier, and so without its pooler
        model = t.ViTForImageClassification(t.ViTConfig(**vit)).eval()
        expected = model.vit(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    elif kind == "resnet":
        model = t.ResNetForImageClassification(
            t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ).eval()
        expected = model.resnet(images).pooler_output.flatten(1)
    else:
        model = t.CLIPModel(
            t.CLIPConfig(vision_config=vit, text_config=dict(hidden_size=16, num_hidden_layers=1))
        ).eval()
        expected = model.vision_model(images, interpolate_pos_encoding=True).pooler_output
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(twoview.load(f"hf:{tmp_path}", device="cpu", image_size=48).backbone(images), expected)


def test_code_from_a_repository_is_never_run(hf_folder, tmp_path):
    folder = shutil.copytree(hf_folder, tmp_path / "custom")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    assert "never run" in refusal(twoview.load, f"hf:{folder}") and not (tmp_path / "ran").exists()


def test_an_adapted_run_outlives_its_source_and_loads_back_into_transformers(hf_folder, images, tmp_path, capsys):
    transformers, load_file = pytest.importorskip("transformers"), pytest.importorskip("safetensors.torch").load_file
    source = shutil.copytree(hf_folder, tmp_path / "source")
    unbroken = adapt(
        "byol", images, tmp_path / "unbroken", "--init", f"hf:{source}", "--keep-every", 1, "--max-steps", 7
    )
    assert (unbroken["config"]["image_size"], unbroken["config"]["mean"]) == (56, (0.2, 0.4, 0.6))
    assert [torch.load(file)["step"] for file in sorted((tmp_path / "unbroken").glob("checkpoint-*.pt"))] == [3, 6]
    with stop_at(2), pytest.raises(SystemExit):
        adapt("byol", images, tmp_path / "run", "--init", f"hf:{source}", "--max-steps", 7)
    shutil.rmtree(source)
    call(train, "--out", tmp_path / "run", "--resume", "--device", "cpu", "--precision", "fp32")
    assert_identical(torch.load(tmp_path / "run" / "checkpoint.pt")["model"], unbroken["model"])  # with drop-path
    assert "Verdict: " in capsys.readouterr().out

    theirs = transformers.AutoModel.from_pretrained(hf_folder)
    call(linear_eval, tmp_path / "run", "--initial", "--save", tmp_path / "initial.pt")
    assert_identical(
        twoview.load(tmp_path / "initial.pt", device="cpu").backbone.model.state_dict(), theirs.state_dict()
    )

    call(export, tmp_path / "run", "--weights", tmp_path / "out.safetensors")
    theirs.load_state_dict(load_file(tmp_path / "out.safetensors"))
    x = torch.randn(2, 3, 56, 56)
    for source in "run", "out.safetensors":
        torch.testing.assert_close(twoview.load(tmp_path / source, device="cpu").backbone(x), theirs(x).pooler_output)
    assert adapt("simclr", images, tmp_path / "more", "--init", tmp_path / "run")["config"]["recipe"] == "adapt"


def test_a_timm_classifier_loads_back_into_timm_and_runs_as_onnx(images, tmp_path):
    timm, onnxruntime = pytest.importorskip("timm"), pytest.importorskip("onnxruntime")
    pytest.importorskip("safetensors.torch").save_model(
        timm.create_model("test_vit"), start := str(tmp_path / "v.safetensors")
    )
    saved = adapt("moco", images, tmp_path / "run", "--arch", VIT, "--init", start, "--micro-batch-size", 8)
    assert saved["config"]["mean"] == timm.get_pretrained_cfg("test_vit").mean != augment.MEAN
    call(linear_eval, tmp_path / "run", "--save", tmp_path / "classifier.pt")
    for name in "out.safetensors", "out.onnx":
        call(export, tmp_path / "classifier.pt", "--weights", tmp_path / name)

    ours, x = twoview.load(tmp_path / "out.safetensors", device="cpu"), torch.randn(5, 3, 64, 64)
    options = dict(num_classes=3, dynamic_img_size=True, checkpoint_path=tmp_path / "out.safetensors")
    expected = timm.create_model("test_vit", **options).eval()(x).detach()
    torch.testing.assert_close(ours.head(ours.backbone(x)), expected)
    _, logits = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, {"images": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=1e-3, atol=1e-3)


def test_sizes_and_names_that_a_library_lacks_are_refused(images, tmp_path):
    pytest.importorskip("timm")
    for words, named in [
        (["--arch", VIT, "--image-size", 40], "use 32 or 48"),
        (["--arch", "timm:resnet19"], "no network called resnet19"),
        (["--arch", VIT, "--method", "dim"], "dim looks inside a convolutional"),
    ]:
        assert named in refusal(train.main, flags("simclr", images, tmp_path, *words))


@pytest.mark.parametrize("exclude", [True, False])
def test_position_embeddings_and_tokens_get_no_decay_and_what_gets_no_gradient_is_known(exclude, hf_folder):
    pytest.importorskip("timm")
    of_transformers = {"cls_token", "position_embeddings", "mask_token"}
    for arch, names in (VIT, {"cls_token", "pos_embed"}), (f"hf:{hf_folder}", of_transformers):
        c = of_recipe(arch=arch, spare_norm_and_bias=exclude)
        model, optimizer, _ = full_run.build(c, CPU, "fp32")
        excluded = {p for group in optimizer.param_groups if not group["weight_decay"] for p in group["params"]}
        assert {key.split(".")[-1] for key, p in model.named_parameters() if p in excluded and p.ndim > 1} == names
        model(list(torch.randn(2, 4, 3, c.image_size, c.image_size))).backward()
        backbone = model.encoder.backbone
        assert [name for name, p in backbone.named_parameters() if p.grad is None] == backbone.unreached


def test_grouped_batch_norm_keeps_the_activation_that_timm_puts_inside_its_norm():
    layer = pytest.importorskip("timm.layers").BatchNormAct2d(3)
    x = torch.randn(8, 3, 2, 2)
    expected = torch.cat([layer(part) for part in x.chunk(2)])
    torch.testing.assert_close(networks.group_batch_norm(nn.Sequential(layer), 4)(x), expected)


def test_the_backbone_has_its_own_learning_rate():
    c = full_config.resolve(backbone_lr_scale=0.1)
    model, optimizer, scaler = full_run.build(c, CPU, "fp32")
    batch = 0, list(torch.randn(2, 4, 3, 24, 24)), torch.arange(4), torch.arange(4)
    ((_, lr),) = train.training_loop(model, optimizer, scaler, [batch], c, Schedule(1, 1, 0), "fp32")
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    assert {rates[p] for p in model.encoder.backbone.parameters()} == {0.1 * lr}
    assert {rates[p] for p in model.encoder.head.parameters()} == {lr} and lr > 0


def test_lamb_moves_in_adams_direction_by_a_fraction_of_the_weights_norm():
    ours, theirs = (nn.Parameter(torch.tensor([[30.0, -40.0, 1.0]], dtype=torch.double)) for _ in range(2))
    lamb, adam = LAMB([ours], lr=0.01), torch.optim.Adam([theirs], lr=1.0)
    for gradient in torch.randn(4, 1, 3, dtype=torch.double):
        ours.grad, theirs.grad = gradient, gradient
        our_start, their_start = ours.detach().clone(), theirs.detach().clone()
        lamb.step()
        adam.step()
        direction = nn.functional.normalize(theirs - their_start)
        torch.testing.assert_close(ours - our_start, 0.01 * our_start.norm() * direction)
