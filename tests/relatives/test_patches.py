"""The ViT, a backbone's tokens, where a view lies in its image, and iBOT."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import augment
import export
import losses
import models
import networks
import train
import twoview
from loader import TrainingBatches
from recipes import RECIPES
from twoview import full_config
from twoview.training import full_run
from twoview.weights import hubs
from twoview.weights.upgrade import upgrade

import dense
from helpers import adapt, assert_identical, call, flags, in_float64, refusal, run, save_image, stop_at
from package_helpers import load, of_recipe
from signals_data import SMALL

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.fixture
def timm():
    return pytest.importorskip("timm")


def shaken(network):
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)
    return network.eval()


def timms_like(ours, timm, **more):
    sizes = dict(embed_dim=ours.width, depth=len(ours.blocks), num_heads=ours.blocks[0].heads)
    return timm.models.VisionTransformer(32, ours.patch_size, dynamic_img_size=True, **sizes, **more).eval()


@pytest.mark.parametrize("shape", [(32, 32), (24, 24), (16, 44)])
def test_the_vit_is_timms_at_any_size(shape, timm):
    ours, x = networks.build_backbone("vit-quick"), torch.randn(2, 3, *shape)
    theirs = shaken(timms_like(ours, timm, num_classes=0))
    assert ours.load_state_dict(theirs.state_dict(), strict=False) == (["mask_token"], [])
    features, grid = ours.tokens(x)
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(torch.cat([features[:, None], grid.flatten(1, 2)], dim=1), theirs.forward_features(x))
    assert grid.shape[1:3] == (shape[0] // 4, shape[1] // 4)


@pytest.mark.parametrize("size", ["tiny", "small"])
def test_the_larger_ones_have_timms_shapes_and_heads(size, timm):
    with torch.device("meta"):
        ours = networks.build_backbone(f"vit-{size}")
        theirs = timm.create_model(f"vit_{size}_patch16_224", num_classes=0)
    shapes = [
        {name: x.shape for name, x in each.state_dict().items() if name != "mask_token"} for each in (ours, theirs)
    ]
    assert shapes[0] == shapes[1] and ours.blocks[0].heads == theirs.blocks[0].attn.num_heads


def test_timms_weights_start_a_run_whose_exports_load_in_timm(timm, images, tmp_path):
    theirs = shaken(timms_like(networks.build_backbone("vit-quick", patch_size=2), timm, num_classes=5))
    torch.save(theirs.state_dict(), file := tmp_path / "timm.pt")
    x = torch.randn(2, 3, 32, 32)
    expected = theirs.forward_head(theirs.forward_features(x), pre_logits=True)
    torch.testing.assert_close(twoview.load(file, arch="vit-quick", device="cpu").backbone(x), expected)
    assert "name its network" in refusal(twoview.load, file)  # its shapes do not show its heads

    words = ["--init", file, "--arch", "vit-quick", "--image-size", 8, "--trained-blocks", 1, "--batch-size", 4]
    saved = adapt("ibot", images / "test" / "red", tmp_path / "run", *words)["model"]
    assert saved["encoder.backbone.mask_token"].any() and torch.equal(
        saved["encoder.backbone.pos_embed"], theirs.pos_embed
    )
    twoview.evaluate(tmp_path / "run", images, save=tmp_path / "classifier.pt", workers=0)
    for source, n_classes in ("run", 0), ("classifier.pt", 3):
        call(export, tmp_path / source, "--weights", file := tmp_path / f"{n_classes}.pt")
        ours = twoview.load(file, device="cpu")
        (theirs := timms_like(ours.backbone, timm, num_classes=n_classes)).load_state_dict(torch.load(file))
        torch.testing.assert_close(theirs(x), (ours.head or nn.Identity())(ours.backbone(x)))
        assert json.loads(file.with_suffix(".json").read_text())["patch_size"] == 2


def test_a_masked_patch_has_no_say():
    vit, x, mask = shaken(networks.build_backbone("vit-quick")), torch.randn(1, 3, 8, 12), torch.zeros(1, 2, 3).bool()
    mask[0, 1, 2], changed = True, x.clone()
    changed[..., 4:, 8:] = 0
    assert all(map(torch.equal, vit.tokens(x, mask), vit.tokens(changed, mask)))
    assert not torch.equal(vit(x), vit(changed))


@pytest.mark.parametrize(("arch", "side"), [("quick", 4), ("fast", 4), ("resnet18", 1)])
def test_a_convolutional_backbones_tokens_average_to_its_features(arch, side):
    backbone, x = networks.build_backbone(arch).eval(), torch.randn(2, 3, 32, 64)
    features, grid = backbone.tokens(x)
    assert grid.shape == (2, side, 2 * side, backbone.width) and torch.equal(features, backbone(x))
    torch.testing.assert_close(grid.mean(dim=(1, 2)), features)
    assert "no mask token" in refusal(backbone.tokens, x, torch.ones(2, side, 2 * side).bool())


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "swin_tiny_patch4_window7_224"])
def test_timms_tokens_are_its_last_feature_map(name, timm):
    backbone = hubs.build(f"timm:{name}", None, 64).eval()
    features, grid = backbone.tokens(x := torch.randn(2, 3, 64, 64))
    (expected,) = backbone.model.forward_intermediates(x, indices=1, norm=True, intermediates_only=True)
    torch.testing.assert_close(features, backbone(x))
    torch.testing.assert_close(grid, expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("name", ["Dinov2WithRegisters", "ViTMAE"])
def test_a_token_of_transformers_lies_where_its_patch_does(name, tmp_path):
    """With no layers, only the token of a patch that changes can change."""
    t = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, num_hidden_layers=0, num_attention_heads=2, image_size=32, patch_size=8)
    getattr(t, f"{name}Model")(getattr(t, f"{name}Config")(**sizes)).save_pretrained(tmp_path)
    backbone, x = shaken(hubs.build(f"hf:{tmp_path}", None, 32)), torch.randn(1, 3, 32, 32)
    changed = x.clone()
    changed[..., 8:16, 24:] = 0
    difference = (backbone.tokens(x)[1] - backbone.tokens(changed)[1]).abs().amax(dim=3)[0]
    assert (difference > 1e-4).nonzero().tolist() == [[1, 3]]


def test_a_librarys_mask_token_is_trained_by_a_method_that_masks(images, tmp_path):
    t = pytest.importorskip("transformers")
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=24, patch_size=8)
    t.Dinov2Model(t.Dinov2Config(**sizes)).save_pretrained(tmp_path / "dinov2")
    for method in "ibot", "dino":
        saved = run(method, images, tmp_path / method, "--arch", f"hf:{tmp_path / 'dinov2'}", "--micro-batch-size", 8)
        assert saved["model"]["encoder.backbone.model.embeddings.mask_token"].any() == (method == "ibot")


def test_the_users_mask_token_is_trained_too(images, tmp_path):
    mine = networks.ViT(16, 1, 2, patch_size=4)
    model = twoview.pretrain(images, "ibot", backbone=mine, patch_size=4, recipe="quick", out=tmp_path, **SMALL)
    assert model.backbone.mask_token.any() and not mine.mask_token.any()


def coordinates(height, width):
    """Red is y and green is x, from 0 to 255."""
    y, x = np.meshgrid((np.arange(height) + 0.5) / height, (np.arange(width) + 0.5) / width, indexing="ij")
    return (255 * np.dstack([y, x, 0 * x])).round().astype(np.uint8)


@pytest.mark.parametrize("streamed", [False, True], ids=["in memory", "streamed"])
def test_positions_are_the_colours_of_images_of_their_coordinates(streamed, tmp_path):
    for i in range(32):
        shape = (300 + 37 * i, 900 - 20 * i) if streamed else (60, 90)
        pixels = coordinates(*shape)
        pixels[..., 2] = i
        save_image(tmp_path / f"{i}.{'jpg' if streamed else 'png'}", pixels, quality=98, subsampling=0)
    plain = dict(jitter_prob=0.0, gray_prob=0.0, mean=(0.0,) * 3, std=(1.0,) * 3, min_crop=0.05, local_views=1)
    c = full_config.resolve(batch_size=32, vertical_flip_prob=0.5, turn_prob=0.8, **plain)
    items, model = load(tmp_path).train, models.SimCLR(nn.Identity(), 0.1)
    assert (items.pixels is None) == streamed
    model.forward = lambda views: [model.positions(view, 3, 4) for view in views] + [model.positions(1, 3, 4)]
    for shard, workers in (slice(None), 0), (slice(16, 32), 2 * streamed):
        for views, _ in TrainingBatches(items, c, shard)(range(3), CPU, workers):
            *positions, by_number = model(views)
            for view, where in zip(views, positions, strict=True):
                colours = nn.functional.adaptive_avg_pool2d(view[:, :2], (3, 4)).permute(0, 2, 3, 1)
                torch.testing.assert_close(where, colours, rtol=0, atol=0.006)
            assert torch.equal(by_number, positions[1])
    assert "our own views" in refusal(model, list(views))


def test_the_cores_own_views_have_positions():
    images = torch.from_numpy(coordinates(40, 40)).permute(2, 0, 1).expand(8, -1, -1, -1)
    policy = replace(augment.Policy(16, 0.2), mean=(0.0,) * 3, std=(1.0,) * 3)
    views = augment.random_views(images, [policy], np.random.default_rng(0))
    torch.testing.assert_close(views.positions(0, 16, 16), views[0][:, :2].permute(0, 2, 3, 1), rtol=0, atol=0.01)


def test_the_dense_example_pairs_the_places_that_two_views_share():
    z, first = torch.eye(3)[None], torch.tensor([[[0.5, 0.1], [0.5, 0.5], [0.5, 0.9]]])
    second = torch.tensor([[[0.5, 0.95], [0.5, 0.7], [0.5, 0.45]]])  # mirrored, and without the first place
    assert dense.loss(z, z.flip(1), first, second, 1.0).item() == pytest.approx(
        (math.log(1 + 2 / math.e) + math.log(2 + math.e)) / 2
    )


@pytest.mark.parametrize("more", [[], ["--arch", "vit-quick", "--micro-batch-size", 4]], ids=str)
def test_the_dense_example_resumes_exactly(more, photos, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, ("quick", "dense"), dense.ROW)
    unbroken = run("dense", photos, tmp_path / "unbroken", *more)
    with stop_at(2), pytest.raises(SystemExit):
        run("dense", photos, tmp_path / "broken", *more)
    assert_identical(run("dense", photos, tmp_path / "broken", "--resume", *more)["model"], unbroken["model"])


def test_ibot_is_its_papers_algorithm():
    """One view and one patch at a time, with the masks that the method drew."""
    with in_float64():
        c = full_config.resolve("ibot", batch_size=4, image_size=12, local_views=1, local_size=8, center_momentum=0.9)
        model = shaken(models.build_method(c)).train()
        model.center.normal_(std=0.1), model.patch_center.normal_(std=0.1)
        views = [torch.randn(4, 3, policy.size, policy.size) for policy in c.view_policies()]
    model.begin_step(0, 1, 0.0)
    masks = torch.from_numpy(model.draw_masks(*views[0].shape)[0]).view(2, 4, 3, 3)
    model.begin_step(0, 1, 0.0)
    loss = model(views)

    def scores(encoder, prototypes, image, mask=None):
        features, grid = encoder.backbone.tokens(image[None], mask)
        z = encoder.head(torch.cat([features, grid[0].flatten(0, 1)]))
        return torch.cosine_similarity(z[:, None], prototypes.weight, dim=2)

    def cross_entropy(teacher, center, student):
        targets = ((teacher.detach() - center) / c.teacher_temperature).softmax(dim=0)
        return -(targets * (student / c.temperature).softmax(dim=0).log()).sum()

    on_images, on_patches = [], []
    for i in range(4):
        teacher = [scores(model.teacher, model.teacher_prototypes, x[i]) for x in views[:2]]
        hidden = [masks[0, i, None], masks[1, i, None], None]
        student = [scores(model.encoder, model.prototypes, x[i], mask) for x, mask in zip(views, hidden, strict=True)]
        for g in 0, 1:
            on_images += [cross_entropy(teacher[g][0], model.center, student[v][0]) for v in range(3) if v != g]
            places = (1 + masks[g, i].flatten().nonzero()[:, 0]).tolist()
            terms = [cross_entropy(teacher[g][p], model.patch_center, student[g][p]) for p in places]
            on_patches.append(sum(terms) / max(1, len(terms)))
    expected = sum(on_images) / len(on_images) + sum(on_patches) / len(on_patches)
    assert 0 < masks.flatten(2).any(dim=2).sum() < 8
    trained = [*model.encoder.parameters(), model.prototypes.weight]
    torch.testing.assert_close(
        (loss, torch.autograd.grad(loss, trained)), (expected, torch.autograd.grad(expected, trained))
    )

    before = model.patch_center.clone()
    model.after_step(0.0)
    torch.testing.assert_close(model.patch_center, 0.9 * before + 0.1 * model.batch_patch_center)


def test_ibots_loss_by_hand():
    scores, targets = torch.tensor([[0.0, math.log(3)]]).expand(4, 2), torch.tensor([[1.0, 0], [0, 1], [1, 0], [1, 0]])
    loss = losses.ibot(scores, targets, torch.tensor([[True, True], [False, False]]), 1.0)
    assert loss.item() == pytest.approx((math.log(4) + math.log(4 / 3)) / 2 / 2)


def test_half_of_the_views_lose_a_block_of_a_tenth_to_a_half():
    masks, *_ = models.build_method(full_config.resolve("ibot")).draw_masks(500, 3, 40, 40)
    counts = masks.sum(axis=(1, 2))
    assert 0.45 < (counts == 0).mean() < 0.55 and 10 <= counts[counts > 0].min() < 13 and counts.max() == 50
    neighbours = (masks[:, 1:] & masks[:, :-1]).sum() / counts.sum()
    assert neighbours > 0.7  # scattered patches would give 0.3


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--arch", "quick"], "needs a ViT with a mask token"),
        (["--image-size", 30], "use 28"),
        (["--method", "simclr", "--patch-size", 4], "is for our ViTs"),
        (["--method", "dim", "--arch", "vit-quick"], "convolutional"),
    ],
)
def test_mistakes(words, named, images, tmp_path):
    assert named in refusal(train.main, flags("ibot", images, tmp_path, *words))


def test_sizes_follow_the_patch():
    c = of_recipe("ibot", "photos", patch_size=14)
    assert [policy.size for policy in c.view_policies()] == [126, 126, *[56] * 4] and c.eval_size == 126


def test_the_picture_of_the_tokens_parts_an_object_from_its_ground(tmp_path):
    run("simclr", save_squares(tmp_path / "squares"), tmp_path / "run", "--arch", "vit-quick", "--max-steps", 1)
    call(export, tmp_path / "run", "--data", tmp_path / "squares", "--patches", tmp_path / "p.png", "--workers", 0)
    sheet = np.asarray(Image.open(tmp_path / "p.png")).astype(int)
    assert sheet.shape == (4 * 130 + 2, 8 * 130 + 2, 3)
    for top in range(2, 4 * 130, 130):
        is_object, first_component = sheet[top : top + 128, 2:130, 0] > 128, sheet[top : top + 128, 132:260, 0]
        assert first_component[is_object].min() > first_component[~is_object].max()
    assert "exists" in refusal(call, export, tmp_path / "run", "--data", tmp_path, "--patches", tmp_path / "p.png")


def save_squares(folder):
    for i in range(16):
        pixels = np.full((32, 32, 3), i, np.uint8)
        pixels[4 * (i // 4) :, 4 * (i % 4) :][:12, :12] = 250
        save_image(folder / f"{i:02}.png", pixels)
    return folder


def test_an_earlier_releases_run_goes_on_with_its_unreached_weights_frozen(tmp_path):
    """Its optimiser's state has no place for them."""
    saved = dict(vars(full_config.resolve(arch="vit-quick")))
    del saved["freezes_unreached"]
    c = full_config.new_config(**upgrade({"format_version": 3, "config": saved}, tmp_path)["config"])
    model = full_run.build(c, CPU, "fp32")[0]
    assert [name for name, x in model.named_parameters() if not x.requires_grad] == ["encoder.backbone.mask_token"]


def test_a_network_of_timms_hub_starts_our_vit_with_its_own_mean(timm, images, tmp_path, monkeypatch):
    theirs = timm.create_model("vit_tiny_patch16_224", num_classes=0)
    monkeypatch.setattr(hubs, "download", lambda *source: theirs.state_dict())
    words = ["--init", "timm:vit_tiny_patch16_224", "--arch", "vit-tiny", "--image-size", 32, "--batch-size", 4]
    saved = adapt("ibot", images / "test" / "red", tmp_path, *words, "--max-steps", 1)
    assert (saved["config"]["arch"], saved["config"]["mean"]) == ("vit-tiny", (0.5, 0.5, 0.5))
    for name in "encoder", "teacher":
        torch.testing.assert_close(saved["model"][f"{name}.backbone.pos_embed"], theirs.pos_embed)
