"""The examples in a release's docs still do what it said. They are read from its archive: see released/README.md.

They run as printed, but on tiny data, for a few steps, and with small local networks in place of a hub's.
"""

import copy
import csv
import glob
import json
import re
import runpy
import shlex
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import compare
import export
import linear_eval
import losses
import train
import twoview

from helpers import (
    COLOURS,
    ROOT,
    assert_identical,
    call,
    flags,
    garments,
    importing_from,
    metrics,
    random_image,
    stop_at,
    write_images,
    write_sounds,
    write_table,
)
from released.archives import FIRST, FOURTH, SECOND, THIRD, old
from released.write_files import HARDWARE

SCRIPTS = {"train.py": train, "linear_eval.py": linear_eval, "export.py": export, "compare.py": compare}
SCRIPTS |= {"twoview-train": train, "twoview-eval": linear_eval, "twoview-export": export}
SHORT = ["--batch-size", 8, "--max-steps", 2, "--eval-every", 0, "--precision", "fp32"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def docs(name, release=THIRD):
    return old(release) / "docs" / name


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def example(name, containing, release=THIRD):
    (code,) = [code for code in examples(docs(name, release)) if containing in code]
    return code


def commands(name, containing, release=THIRD):
    """The words of each line of the page's first shell example with this text, without comments."""
    block = next(block for block in examples(docs(name, release), "sh") if containing in block)
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


@pytest.fixture
def shell(capsys):
    """Runs a command in this process, with some of its words swapped and some appended. Returns what it prints."""

    def printed(words, *more, swap=None):
        words = [str((swap or {}).get(word, word)) for word in words]
        assert not [word for word in words if re.match(r"timm:|hf:facebook|cifar10", word)], "that would download"
        script, *words = words[1:] if words[0] == "python" else words
        words = [match for word in words for match in (sorted(glob.glob(word)) if "*" in word else [word])]
        capsys.readouterr()
        call(SCRIPTS[script], *words, *more, *([] if script == "compare.py" else HARDWARE))
        return capsys.readouterr().out

    return printed


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """18 training and 6 test images."""
    folder = tmp_path_factory.mktemp("tiny")
    write_images(folder / "train", 6)
    write_images(folder / "test", 2, seed=1)
    return folder


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Local stand-ins for the two networks that the docs name."""
    transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp("hub")
    torch.manual_seed(0)
    shape = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8)
    transformers.Dinov2Model(transformers.Dinov2Config(**shape)).save_pretrained(folder / "large")
    shape = dict(embedding_size=8, hidden_sizes=[12], depths=[1], layer_type="basic")
    transformers.ResNetModel(transformers.ResNetConfig(**shape)).save_pretrained(folder / "small")
    for name in "large", "small":
        sizes = dict(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
        transformers.BitImageProcessor(**sizes).save_pretrained(folder / name)
    return {"hf:facebook/dinov2-small": f"hf:{folder / 'large'}", "timm:resnet18.a1_in1k": f"hf:{folder / 'small'}"}


def write_photos(count=24):
    """photos/ has no labels, but for the colour in each name."""
    rng = np.random.default_rng(5)
    Path("photos").mkdir()
    for i, colour in enumerate([*COLOURS] * (count // 3)):
        random_image(rng, COLOURS[colour], (40 + i % 2, 36)).save(f"photos/{colour}-{i}.png")


def colour_of(path):
    return Path(path).name.split("-")[0]


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill_in(table, count):
    rows = [(row["path"], colour_of(row["path"]) if i < count else "") for i, row in enumerate(read_table(table))]
    assert len(rows) == len(glob.glob("photos/*"))
    write_table(Path(table), "path,label", rows)


def saved(folder):
    return torch.load(Path(folder, "checkpoint.pt"))


def settings(folder, *names):
    return tuple(map(saved(folder)["config"].get, names))


def evaluations(folder):
    return [json.loads(line) for line in Path(folder, "evaluations.jsonl").read_text().splitlines()]


# Shell commands.


def test_the_first_run_is_evaluated_beside_its_baseline(shell, tiny):
    (first,) = commands("README.md", "train.py --method simclr")
    shell(first[first.index("train.py") :], "--data", tiny, "--recipe", "quick", *SHORT)  # the sample's recipe
    trained, baseline = commands("evaluation.md", "--random-init")
    assert commands("README.md", "linear_eval.py")[0] == trained

    assert "100.0" in shell(trained) and "100.0" in shell(baseline)
    results = [
        (each["random_init"], each["mode"], each["n_test"], each["step"]) for each in evaluations("runs/simclr-1")
    ]
    assert results == [(False, "linear", 6, 2), (True, "linear", 6, 2)]


@pytest.mark.slow
def test_the_readmes_other_runs_and_their_table(shell, tiny):
    _, _, fast, published, table, _ = commands("README.md", "compare.py")
    shell(fast, "--data", tiny, *SHORT)
    shell(published, "--arch", "quick", "--hidden-dim", 8, *SHORT, swap={"cifar10": tiny})
    assert settings("runs/simclr-1", "recipe", "arch", "views") == ("fast", "fast", 3)
    assert settings("runs/byol-1", "method", "recipe") == ("byol", "cifar")
    rows = [line for line in shell(table).splitlines() if line.startswith("|")][2:]
    assert sorted(("byol" in row, "fast" in row) for row in rows) == [(False, True), (True, False)]


@pytest.mark.slow
def test_the_fourth_readmes_runs_the_speedrun_and_mocos_published_run(shell, tiny):
    _, trial, _, fast, published, table, _ = commands("README.md", "compare.py", FOURTH)
    speedrun, evaluating = commands("README.md", "--recipe speedrun", FOURTH)
    moco, _ = commands("benchmarks.md", "--keep-every", FOURTH)
    swap, small = dict.fromkeys(["cifar10", "CIFAR"], f"imagefolder:{tiny}"), ["--arch", "quick", "--hidden-dim", 8]
    for words in trial, fast, speedrun, [*published, *small], [*moco, *small, "--bn-groups", 2]:
        shell(words, *SHORT, swap=swap)
    assert settings("runs/mine", "data", "epochs") == ("sample", 2) and Path("runs/mine/code.json").exists()
    assert (
        settings("runs/moco", "symmetric", "loss_weight") == (False, 1)
        and Path("runs/moco/checkpoint-0001.pt").exists()
    )
    assert "top-1 100.00%" in shell(evaluating) and settings("runs/speedrun", "arch") == ("speedrun2",)
    assert len([line for line in shell(table).splitlines() if line.startswith("|")]) == 2 + 5


def test_the_fourth_releases_fine_tuning_in_a_loop_of_ones_own():
    model = twoview.load(old(FOURTH) / "simclr" / "classifier.pt", device="cpu")
    before, batches = copy.deepcopy(model.backbone.state_dict()), [(torch.randn(4, 3, 16, 16), torch.arange(4))]
    exec(
        example("python.md", "LazyLinear", FOURTH), names := dict(copy=copy, torch=torch, model=model, batches=batches)
    )
    assert_identical(model.backbone.state_dict(), before)
    assert not torch.equal(names["network"][0].layer1[0].weight, before["layer1.0.weight"])


@pytest.mark.slow
def test_the_readmes_minimal_loop(monkeypatch, capsys):
    *_, (_, _, module, method) = commands("README.md", "examples.minimal")
    images, labels = np.stack([garments(1)[:30], garments(8)[:30]], axis=1).reshape(-1, 28, 28), np.arange(60) % 2
    np.savez(
        "few.npz",
        train_images=images.repeat(3, 0),
        train_labels=labels.repeat(3),
        test_images=images,
        test_labels=labels,
    )
    monkeypatch.setattr(sys, "argv", [module, method, "--steps", "1", "--data", "few.npz"])
    runpy.run_module(module, run_name="__main__")
    said = capsys.readouterr().out
    assert float(re.search(r"loss (\S+)", said)[1]) > 0 and float(re.search(r"\ntrained: .* (\S+)%", said)[1]) > 80


@pytest.mark.slow
def test_the_readmes_way_from_photos_to_an_onnx_classifier(shell, hub):
    pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    write_photos()
    (choose,) = commands("README.md", "--to-label")
    shell(choose, swap=hub | {"50": 18})
    assert Image.open("labels.png").width > 100
    fill_in("labels.csv", 18)

    classify, predict = commands("README.md", "--errors")
    result = json.loads(shell(classify, "--folds", 2, "--json", swap=hub))
    assert result["n_test"] == 18 and len(read_table("errors.csv")) == round(18 * (1 - result["top1"] / 100))
    shell(predict)
    assert [row["class"] for row in read_table("predictions.csv")] == list(
        map(colour_of, sorted(glob.glob("photos/*")))
    )

    distil, classify, to_onnx = commands("README.md", "--teacher")
    shell(distil, *SHORT, swap=hub)
    assert settings("runs/small", "method", "recipe", "image_size") == ("distill", "adapt", 64)
    assert Path("runs/small/verdict.json").exists()
    result = json.loads(shell(classify, "--json"))
    assert (result["n_train"], result["n_test"]) == (18, 3)  # it has seen the others, as the unlabelled were too few
    shell(to_onnx)

    # The lines of files.md: how to prepare an image, and then the indented ones for ONNX.
    shutil.copy("small.onnx", "classifier.onnx")
    shutil.copy("photos/red-2.png", "photo.jpg")
    lines = example("files.md", "torchvision").splitlines()
    preparing = [line for line in lines if re.match(r"import|from|resize|steps|prepare|image", line)]
    running = re.search(r"^    import onnxruntime\n(\n|    .*\n)+", docs("files.md").read_text("utf-8"), re.MULTILINE)[
        0
    ]
    names = {"info": json.loads(Path("small.json").read_text())}
    exec("\n".join([*preparing, textwrap.dedent(running)]), names)
    ours = twoview.load("small.pt", device="cpu").probabilities("photo.jpg")
    assert names["name"] == "red"
    np.testing.assert_allclose(torch.from_numpy(names["logits"]).log_softmax(1), np.log(ours), atol=0.02, rtol=0.01)


@pytest.mark.slow
def test_few_labels_make_a_classifier(shell, hub):
    write_photos()
    choose, classify = commands("evaluation.md", "--to-label")
    shell(choose, swap=hub | {"50": 15})
    fill_in("labels.csv", 15)
    assert json.loads(shell(classify, "--folds", 2, "--json", swap=hub))["n_test"] == 15
    assert twoview.load("classifier.pt").predict("photos") == list(map(colour_of, sorted(glob.glob("photos/*"))))


@pytest.mark.slow
@pytest.mark.parametrize(("page", "method"), [("distillation.md", "distill"), ("pretrained.md", "simclr")])
def test_a_pretrained_network_learns_from_photos_and_gets_a_verdict(page, method, shell, hub, tiny):
    write_photos()
    shell(commands(page, "--eval-data")[-1], *SHORT, swap=hub | {"labelled": tiny})
    (folder,) = Path("runs").iterdir()
    assert settings(folder, "method", "recipe") == (method, "adapt")
    assert (folder / json.loads((folder / "verdict.json").read_text())["use"]).is_file()

    start, kept, ended = (
        twoview.load(x, device="cpu").backbone for x in (hub["timm:resnet18.a1_in1k"], folder / "initial.pt", folder)
    )
    with torch.no_grad():
        x = torch.randn(2, 3, 32, 32)
        assert torch.allclose(start(x), kept(x), atol=1e-5) and not torch.allclose(start(x), ended(x), atol=1e-5)
    if method == "distill":
        teacher = twoview.load(hub["hf:facebook/dinov2-small"], device="cpu")
        np.testing.assert_allclose(torch.load(folder / "targets.pt")["features"], teacher.embed("photos"), atol=1e-4)


@pytest.mark.slow
def test_a_sweep_and_its_table(shell, tiny):
    pytest.importorskip("matplotlib")
    methods, _, training, evaluating, _, _, comparing = commands("evaluation.md", "for method in")
    methods = [word.rstrip(";") for word in methods[3:-1]]
    for method, seed in [(method, 0) for method in methods] + [(methods[0], 1)]:
        swap = {"$method": method, "$seed": seed, "runs/sweep/$method-$seed": f"runs/sweep/{method}-{seed}"}
        shell(training, "--data", tiny, "--recipe", "quick", *SHORT, "--max-steps", 1, "--eval-every", 1, swap=swap)
        shell(evaluating, "--mode", "knn", swap=swap)
    assert "±" in next(line for line in shell(comparing).splitlines() if "simclr" in line)
    assert sorted(row["method"] for row in read_table("table.csv")) == ["byol", "dino", "simclr"]
    assert Image.open("curves.png").width > 100


def test_a_run_in_micro_batches(shell, tiny):
    (words,) = commands("scaling.md", "--micro-batch-size")
    small = ["--recipe", "quick", "--max-steps", 1, "--eval-every", 0, "--precision", "fp32"]
    shell(words, *small, swap={"cifar10": tiny, "4096": 16, "256": 4})
    assert settings("runs/simclr-1", "batch_size", "micro_batch_size") == (16, 4)
    assert metrics(Path("runs/simclr-1"))[-1]["loss"] > 0


@pytest.mark.slow
def test_one_command_starts_and_resumes_a_run_and_another_trains_it_for_longer(shell, tiny):
    (words,), (longer,) = commands("scaling.md", "runs/long --resume"), commands("scaling.md", "--like")
    small, swap = ["--recipe", "quick", *SHORT, "--max-steps", 3, "--temperature", 0.3], {"cifar10": tiny}
    with stop_at(1), pytest.raises(SystemExit):
        shell(words, *small, swap=swap)
    assert saved("runs/long")["step"] == 1
    shell(words, *small, swap=swap)
    shell(words, *small, swap=swap | {"runs/long": "unbroken"})
    assert_identical(saved("runs/long")["model"], saved("unbroken")["model"])

    shell(longer, "--eval-every", 0, "--lr", 1e-20, swap={"400": 2})
    assert settings("runs/simclr-1", "temperature", "epochs") == (0.3, 2) and saved("runs/simclr-1")["step"] == 4
    before, after = (saved(folder)["model"]["encoder.head.0.weight"] for folder in ("runs/long", "runs/simclr-1"))
    torch.testing.assert_close(after, before)


# Python.


@pytest.fixture
def short_pretraining(monkeypatch, tiny):
    """`twoview.pretrain` takes one small step, and `tiny` stands for the sample."""
    pretrain = twoview.pretrain

    def short(data, *args, **given):
        given |= dict(batch_size=8, max_steps=1, eval_every=0, device="cpu", workers=0, precision="fp32")
        if isinstance(data, str):
            data, given = {"sample": tiny}[data], given | {"recipe": "quick"}
        model = pretrain(data, *args, **given)
        return model

    monkeypatch.setattr(twoview, "pretrain", short)


def assert_a_copy_was_trained(model, network):
    assert model.finished and type(model.backbone) is type(network)
    assert not torch.equal(next(model.backbone.parameters()).cpu(), next(network.parameters()))


def two_classes(*shape):
    """30 items, which any network tells apart, and their labels."""
    labels = torch.arange(30) % 2
    return torch.rand(30, *shape) + labels.view(-1, *[1] * len(shape)), labels


def test_the_readmes_pretraining_with_ones_own_objects(short_pretraining):
    network = nn.Sequential(nn.Linear(5, 7), nn.ReLU())
    names = dict(data=list(zip(*two_classes(5), strict=True)), my_network=network)
    names["my_transform"] = lambda x: x + 0.1 * torch.randn_like(x)
    exec(example("README.md", "twoview.pretrain"), names)
    assert_a_copy_was_trained(names["model"], network)
    expected = names["model"].backbone(torch.stack([x for x, _ in names["data"]]))
    np.testing.assert_allclose(names["vectors"], expected, atol=1e-6)
    assert names["model"].config.method == "byol" and names["accuracy"] == 100


def test_the_first_example_from_python(short_pretraining, capsys):
    exec(example("python.md", '"sample", "byol"'), names := {})
    assert capsys.readouterr().out.endswith("100.0 against 100.0\n")
    assert (names["model"].config.method, names["model"].config.epochs) == ("byol", 5)
    assert [each["random_init"] for each in evaluations(names["model"].folder)] == [False, True]


@pytest.mark.slow
def test_the_example_of_spectrograms(short_pretraining, capsys):
    write_sounds(Path("digits/train"), 8)
    write_sounds(Path("digits/test"), 3, seed=1)
    exec(example("python.md", "# spectrograms.py"), names := {})
    assert_a_copy_was_trained(names["model"], names["network"])
    (result,) = evaluations(names["model"].folder)
    assert result["n_per_class"] == {"high": 3, "low": 3} and capsys.readouterr().out.endswith("\n100.0\n")


@pytest.mark.slow
def test_the_example_of_six_channels(short_pretraining, capsys):
    torch.save(two_classes(6, 32, 32), "channels.pt")
    exec(example("python.md", "# channels.py"), names := {})
    assert_a_copy_was_trained(names["model"], names["network"])
    (result,) = evaluations(names["model"].folder)
    assert (result["n_train"], result["n_test"]) == (24, 6) and capsys.readouterr().out.endswith("\n100.0\n")


@pytest.mark.slow
def test_the_example_of_pairs(short_pretraining, capsys):
    first, labels = two_classes(3, 24, 24)
    torch.save((first, first.flip(3), labels), "pairs.pt")
    exec(example("python.md", "# pairs.py"), names := {})
    model = names["model"]
    assert capsys.readouterr().out.endswith("\n100.0\n") and model.history[-1]["invariance"] > 0
    np.testing.assert_allclose(model.embed(names["data"]), model.backbone(first), atol=1e-5)  # the first view, as it is


@pytest.mark.parametrize("release", [SECOND, THIRD, FOURTH])
def test_the_readmes_loading_of_a_classifier(release):
    shutil.copy(old(release) / "simclr" / "classifier.pt", ".")
    for name, colour in ("a.jpg", "red"), ("b.png", "blue"):
        shutil.copy(old(release) / "data" / "photos" / "test" / colour / "0.png", name)
    exec(example("README.md", "twoview.load(", release), names := {"twoview": twoview})
    assert names["vectors"].shape == (2, 256) and names["names"] == ["red", "blue"]


def test_the_readmes_import_of_a_core_file():
    exec(re.search(r"`(from twoview\.\w+ import \w+)`", docs("README.md").read_text("utf-8"))[1], names := {})
    assert names["nt_xent"] is losses.nt_xent


@pytest.mark.slow
def test_an_exported_resnet_needs_only_torchvision(tiny):
    words = "--arch", "resnet18", "--max-steps", 1, "--batch-size", 4, "--optimizer", "sgd", "--image-size", 16
    train.main(flags("simclr", tiny, "run", *words))
    call(export, "run", "--weights", "backbone.pt")
    shutil.copy(old(THIRD) / "data" / "photos" / "test" / "red" / "0.png", "photo.jpg")
    expected = twoview.load("run").embed("photo.jpg")
    pages = docs("README.md", FIRST), docs("files.md", SECOND), docs("files.md"), docs("files.md", FOURTH)
    for code in dict.fromkeys(examples(page)[0] for page in pages):
        exec(code, names := {})
        np.testing.assert_allclose(names["embedding"].detach(), expected, atol=1e-4)


@pytest.mark.slow
def test_timm_takes_the_exported_weights_and_another_tools_file_is_evaluated(shell, tiny):
    timm, safetensors = pytest.importorskip("timm"), pytest.importorskip("safetensors.torch")
    start = timm.create_model("resnet18", num_classes=0).state_dict()
    safetensors.save_file(start, "start.safetensors")
    call(export, "start.safetensors", "--arch", "timm:resnet18", "--weights", "backbone.safetensors")
    exec(example("pretrained.md", "timm.create_model").split("\n\n")[0], names := {"timm": timm})
    assert_identical(names["model"].state_dict(), start)

    torch.save({"state_dict": {f"module.encoder_q.{key}": x for key, x in start.items()}}, "moco_v2.pth.tar")
    _, words = commands("evaluation.md", "moco_v2.pth.tar")
    result = json.loads(shell(words, "--image-size", 32, "--mode", "knn", "--json", swap={"LABELLED": tiny}))
    assert (result["n_test"], result["top1"]) == (6, 100)


@pytest.mark.slow
def test_transformers_takes_the_exported_weights(hub, tiny):
    transformers, safetensors = pytest.importorskip("transformers"), pytest.importorskip("safetensors")
    source = hub["hf:facebook/dinov2-small"]
    train.main(flags("simclr", tiny / "train" / "red", "run", "--init", source, "--batch-size", 4))
    call(export, "run", "--weights", "backbone.safetensors")
    code = example("pretrained.md", "timm.create_model").split("\n\n")[1]
    code = code.replace('"facebook/dinov2-small"', repr(source.removeprefix("hf:")))
    exec("import safetensors.torch\n" + code, names := {"transformers": transformers, "safetensors": safetensors})
    with torch.no_grad():
        theirs = names["model"].eval()(x := torch.randn(2, 3, 32, 32)).pooler_output
        torch.testing.assert_close(theirs, twoview.load("run", device="cpu").backbone(x))
        assert not torch.allclose(theirs, twoview.load(source, device="cpu").backbone(x), atol=1e-3)


AGAINST_REFERENCES = """
import math, torch, augment, config, losses, models, twoview
torch.manual_seed(0)
z, labels = torch.nn.functional.normalize(torch.randn(12, 5), dim=1), [0, 1, 0, 2, 1, 0] * 2
e = (z @ z.T / 0.5).exp().tolist()
each = [[-math.log(e[i][p] / (sum(e[i]) - e[i][i])) for p in range(12) if p != i and labels[p] == labels[i]]
        for i in range(12)]
expected = sum(sum(terms) / len(terms) for terms in each) / 12
assert abs(losses.supcon(z[:6], z[6:], torch.tensor(labels[:6]), 0.5) - expected) < 1e-5

supcon, simclr = (models.build_method(config.resolve(name)) for name in ("supcon", "simclr"))
supcon.set_batch(torch.arange(6), torch.full((6,), -1))
views = list(torch.randn(2, 6, 3, 16, 16))
assert abs(supcon(views) - simclr(views)) < 1e-5

noise = augment.gaussian_noise(torch.full((8, 3, 32, 32), 0.5), torch.rand(8, 8)) - 0.5
assert abs(noise.std() - 0.1) < 0.002 and abs((noise.abs() < 0.1).float().mean() - 0.683) < 0.01
assert twoview.load("supcon").embed([torch.zeros(3, 9, 9)]).shape == (1, 64)
"""


@pytest.mark.slow
def test_the_new_method_augmentation_and_setting_work_when_pasted_into_a_fork(images, tmp_path, capsys):
    """Those of the releases' pages, and of today's where they differ."""
    shutil.copytree(ROOT / "twoview", tmp_path / "twoview")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path)
    pages = [folder / "docs" / "extending.md" for folder in (old(SECOND), old(THIRD), old(FOURTH), ROOT)]
    for code in dict.fromkeys(code for page in pages for code in examples(page)):
        with open(tmp_path / re.match(r"# (\w+\.py)", code)[1], "a") as file:
            file.write("\n\n" + code)
    (field,) = {re.search(r"^    sinkhorn_steps: .*\n", page.read_text("utf-8"), re.MULTILINE)[0] for page in pages}
    config = (tmp_path / "config.py").read_text().replace("# fmt: on", field + "# fmt: on")
    (tmp_path / "config.py").write_text(config + "\n_POSITIVE, _NOT_NEGATIVE, _SHARE\n")
    with open(tmp_path / "recipes.py", "a") as file:
        file.write('RECIPES["quick", "uniform"]["sinkhorn_steps"] = 2\n')

    words = ["--max-steps", 9, "--log-every", 4, "--micro-batch-size", 8, "--image-size", 12]
    runs = [
        flags("uniform", images, "uniform", *words, "--sinkhorn-steps", 5),
        flags("cutout", images, "cutout", "--max-steps", 1),
    ]
    runs.append(flags("supcon", images, "supcon", *words, "--arch", "two-layers"))
    program = f"import train\nfor words in {runs}: train.main(words)\n{AGAINST_REFERENCES}"
    with importing_from(tmp_path):
        exec(program, {})
    assert "warning" not in capsys.readouterr().err

    first, *_, last = metrics(tmp_path / "uniform")
    assert last["loss"] == pytest.approx(last["alignment"] + last["uniformity"], abs=1e-5)
    assert last["loss"] < first["loss"]
    assert torch.load(tmp_path / "uniform" / "checkpoint.pt")["config"]["sinkhorn_steps"] == 5
    first, *_, last = metrics(tmp_path / "supcon")
    assert last["loss"] < first["loss"]
    sheet = np.asarray(Image.open(tmp_path / "cutout" / "views.png"))
    black = [(np.abs(row.astype(int)).max(axis=2) < 2).mean() for row in np.array_split(sheet, 3)]
    assert black[0] == 0 and min(black[1:]) > 0.1  # the images, and then their two views
