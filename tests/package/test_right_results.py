"""With no flag asked for, what is scored is what the user named, and what the data says is used."""

import base64
import collections
import csv
import errno
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import augment
import config
import export
import linear_eval
import models
import networks
import train
import twoview
from recipes import RECIPES
from twoview.data.records import hash_of

from helpers import (
    ROOT,
    call,
    flags,
    garments,
    importing_from,
    random_image,
    refusal,
    run,
    save_image,
    slow,
    stop_at,
    write_table,
)
from signals_data import SMALL

CPU = dict(workers=0, device="cpu")
KNN = dict(CPU, mode="knn")
TUNING = dict(CPU, mode="finetune", lr=3e-3, epochs=1, precision="fp32", image_size=16)


@pytest.fixture(autouse=True)
def forgotten_afterwards():
    with mock.patch.dict(RECIPES), mock.patch.dict(models.METHODS), mock.patch.dict(config.PARENTS):
        RECIPES["quick", "mine"] = RECIPES["quick", "simclr"]
        yield


def blobs(count, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(random_image(rng)) for _ in range(count)]


def files_tested(checkpoint, data, **more):
    """The files of the test, and those whose labels train, by what the evaluation embeds."""
    from twoview.evaluation import task

    with mock.patch.object(task, "embed_checked", wraps=task.embed_checked) as embed:
        twoview.evaluate(checkpoint, data, **KNN, **more)
    train, test = (each.args[1] for each in embed.call_args_list[:2])
    return [[items.name(row) for row in range(len(items))] for items in (test, train)]


# Batch norm in micro-batches.


@pytest.mark.parametrize("method", ["simclr", *map(slow, ["barlow", "vicreg", "lejepa", "dim"])])
def test_an_images_views_meet_other_companions_in_their_micro_batches(method, tmp_path, monkeypatch):
    """Each image is one plain gray, so a view tells which it is."""
    for level in range(16):
        save_image(tmp_path / "data" / f"{level}.png", np.full((8, 8), 16 * level, "u1"))
    met, forward = [], nn.Conv2d.forward

    def noting(layer, x):
        if layer.in_channels == 3 and layer.training:
            met.append(frozenset(x[:, 0, 0, 0].round(decimals=2).tolist()))
        return forward(layer, x)

    monkeypatch.setattr(nn.Conv2d, "forward", noting)
    words = "--micro-batch-size", 4, "--max-steps", 1, "--jitter-prob", 0, "--gray-prob", 0
    run(method, tmp_path / "data", tmp_path / "run", *words)
    first, second = met[:4], met[4:8]
    assert len(frozenset.union(*first)) == len(frozenset.union(*second)) == 16 and not set(first) & set(second)


# Saved models.


@pytest.fixture(scope="module")
def classifier(checkpoint, images, tmp_path_factory):
    twoview.evaluate(checkpoint, images, save=(path := tmp_path_factory.mktemp("saved") / "classifier.pt"), **CPU)
    return path


def test_a_saved_classifier_is_scored_as_it_is_on_all_that_it_never_learnt(classifier, images, tmp_path, capsys):
    """In the new data, red and blue have changed places, and there is a class that it has never met."""
    rng, new = np.random.default_rng(5), tmp_path / "new"
    for name, colour in {"red": (40, 60, 200), "Green": (40, 190, 60), "blue": (210, 50, 40), "gray": (9,) * 3}.items():
        for i in range(6):
            save_image(new / name / f"{i}.png", np.asarray(random_image(rng, colour)))
    shutil.copy(images / "train" / "red" / "0.png", new / "red" / "learnt.png")
    call(export, classifier, "--weights", tmp_path / "weights.pt")
    for source in classifier, tmp_path / "weights.pt":
        result = twoview.evaluate(source, new, **CPU)
        assert result["per_class"] == {"blue": 0, "green": 100, "red": 0} and result["n_test"] == 18
        assert "gray 6" in capsys.readouterr().err
    assert twoview.evaluate(classifier, new, mode="linear", **CPU)["top1"] == 100
    assert twoview.evaluate(classifier, **CPU)["n_test"] == 15


def test_a_classifier_that_knows_none_of_the_items_is_scored_on_their_test_split_alone(classifier, images):
    assert twoview.evaluate(classifier, f"imagefolder:{images}", **CPU)["n_test"] == 15


def test_pretrained_weights_get_adapt_after_any_of_our_files(images, checkpoint, tmp_path):
    def recipe(init, name):
        settings = SMALL | dict(max_steps=1, image_size=16, holdout=0)
        return twoview.pretrain(images / "train" / "red", init=init, out=tmp_path / name, **settings).config.recipe

    torch.save(networks.build_backbone("quick").state_dict(), theirs := tmp_path / "theirs.pt")
    twoview.evaluate(theirs, images, image_size=16, save=tmp_path / "classifier.pt", **CPU)
    assert recipe(theirs, "a") == recipe(tmp_path / "classifier.pt", "b") == "adapt"
    for source, name, expected in (tmp_path / "a", "adapted", "adapt"), (checkpoint, "ours", "cifar"):
        call(export, source, "--weights", tmp_path / f"{name}.pt")
        assert recipe(tmp_path / f"{name}.pt", name) == expected


@pytest.mark.parametrize(("method", "keyword"), [("moco", "init"), slow("dino", "init"), slow("simclr", "teacher")])
def test_a_model_is_taken_as_its_backbone_is_now(method, keyword, images, tmp_path):
    settings = SMALL | dict(recipe="quick", max_steps=1, lr=1e-20)
    model = twoview.pretrain(images / "train" / "red", method, out=tmp_path / "first", **settings)
    model.backbone.layer1[0].weight.fill_(0.25)
    method = method if keyword == "init" else None
    twoview.pretrain(images / "train" / "red", method, out=tmp_path / "second", **settings, **{keyword: model})
    saved = torch.load(tmp_path / "second" / ("checkpoint.pt" if keyword == "init" else "teacher.pt"))["model"]
    first_layers = [x for name, x in saved.items() if name.endswith("backbone.layer1.0.weight")]
    assert first_layers and all(x.allclose(torch.tensor(0.25)) for x in first_layers)


@pytest.mark.parametrize("form", ["folder", slow("table"), slow("folds")])
def test_a_model_that_has_learnt_labels_says_that_it_cannot_know_a_copy(form, checkpoint, tmp_path, capsys):
    for i, pixels in enumerate(blobs(20)):
        for folder, suffix in ("png", "png"), ("jpeg", "jpg"):
            save_image(tmp_path / folder / "ab"[i % 2] / f"{i}.{suffix}", pixels)
    twoview.evaluate(checkpoint, tmp_path / "png", save=tmp_path / "tuned.pt", **TUNING)
    twoview.evaluate(tmp_path / "tuned.pt", tmp_path / "png", **KNN)
    assert "warning" not in capsys.readouterr().err
    table = write_table(tmp_path / "t.csv", "path,label", [(f, f.parent.name) for f in tmp_path.glob("jpeg/*/*")])
    data = table if form == "table" else tmp_path / "jpeg"
    twoview.evaluate(tmp_path / "tuned.pt", data, folds=2 if form == "folds" else None, **KNN)
    assert "saved again" in capsys.readouterr().err


# Groups, splits and copies.


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Ten patients with four unlike images each. Returns the folder, and (file, class, patient) for each."""
    folder, rows = tmp_path_factory.mktemp("patients"), []
    for i, pixels in enumerate(blobs(40)):
        rows.append((f"{'ab'[i // 4 % 2]}/patient_{i // 4}/{i % 4}.png", "ab"[i // 4 % 2], f"P{i // 4}"))
        save_image(folder / "data" / rows[-1][0], pixels)
    return folder, rows


def owners(files):
    return {Path(file).parent.name for file in files}


def test_the_subfolders_of_classes_are_groups(patients, checkpoint, capsys):
    test, trained = files_tested(checkpoint, patients[0] / "data")
    assert len(test) == 8 and not owners(test) & owners(trained)
    assert "10 subfolders are groups" in capsys.readouterr().err
    test, trained = files_tested(checkpoint, patients[0] / "data", columns=["group="])
    assert owners(test) & owners(trained)


def test_a_subfolder_on_both_sides_of_your_split_is_asked_about(patients, checkpoint, tmp_path):
    for file, *_ in patients[1]:
        (to := tmp_path / ("test" if file.endswith("0.png") else "train") / file).parent.mkdir(
            exist_ok=True, parents=True
        )
        shutil.copy(patients[0] / "data" / file, to)
    assert re.search(
        "patient_0.* in training and in testing", refusal(call, linear_eval, checkpoint, "--data", tmp_path)
    )
    assert twoview.evaluate(checkpoint, tmp_path, trust_layout=True, **KNN)["n_test"] == 10


@pytest.mark.parametrize("heading", ["Patient No.", "slide_id", "participant_id", "x"])
def test_an_unused_column_whose_values_repeat_within_a_class_must_be_named(heading, patients, checkpoint):
    folder, rows = patients
    table = write_table(folder / f"{heading}.csv", f"path,label,{heading}", [(f"data/{f}", *rest) for f, *rest in rows])
    assert "looks like a group" in refusal(call, linear_eval, checkpoint, "--data", table)
    test, trained = files_tested(checkpoint, table, columns={"group": heading})
    assert not owners(test) & owners(trained)
    assert files_tested(checkpoint, table, columns=["group="])


def test_so_must_one_beside_class_folders_but_no_column_that_says_nothing_of_groups(patients, checkpoint, tmp_path):
    folder, rows = shutil.copytree(patients[0] / "data", tmp_path / "data"), patients[1]
    write_table(folder / "metadata.csv", "file_name,patient_id", [(file, patient) for file, _, patient in rows])
    assert "patient_id looks like a group" in refusal(call, linear_eval, checkpoint, "--data", folder)
    shutil.copytree(patients[0] / "data", tmp_path / "wrapped" / "images")
    write_table(tmp_path / "wrapped" / "metadata.csv", "file_name,x", [(f"images/{f}", x) for f, _, x in rows])
    assert "x looks like a group" in refusal(call, linear_eval, checkpoint, "--data", tmp_path / "wrapped")
    write_table(folder / "metadata.csv", "file_name,label", [row[:2] for row in rows])
    assert not set.intersection(*map(owners, files_tested(checkpoint, folder)))
    harmless = [(file, label, i % 5, ord(label), i, "") for i, (file, label, _) in enumerate(rows)]
    assert files_tested(checkpoint, write_table(folder / "t.csv", "path,label,age,code,number,note", harmless))


@pytest.mark.parametrize("heading", ["set", "subset", "partition", "Usage"])
def test_a_column_of_split_words_is_the_split(heading, patients, checkpoint):
    folder, rows = patients
    rows = [(f"data/{file}", label, "Test" if i >= 28 else "Training") for i, (file, label, _) in enumerate(rows)]
    test, _ = files_tested(checkpoint, write_table(folder / f"{heading}.csv", f"path,label,{heading}", rows))
    assert sorted(test) == sorted(file for file, *_ in rows[28:])
    table = write_table(folder / f"{heading}.csv", f"path,label,{heading}", [(*rows[0][:2], "tarin"), *rows[1:]])
    assert "line 2: the split is tarin" in refusal(call, linear_eval, checkpoint, "--data", table)


@pytest.mark.slow
def test_a_stopped_run_keeps_its_split_where_a_column_or_a_folder_is_now_read(patients, tmp_path):
    """The runs begin with the column and the groups declined, and forget that, as an earlier release's have."""
    folder, rows = patients
    rows = [(f"data/{file}", label, "test" if i >= 28 else "train") for i, (file, label, _) in enumerate(rows)]
    table = write_table(folder / "resumed.csv", "path,label,set", rows)
    gap = write_table(folder / "gap.csv", "path,label,set", [(*rows[0][:2], ""), *rows[1:]])
    monitored = "--eval-data", folder / "data"
    cases = (table, "split"), (gap, "split"), (folder / "data", "group"), (folder / "data", "group", *monitored)
    for number, (data, name, *more) in enumerate(cases):
        words = "--columns", f"{name}=", "--eval-every", 1, "--max-steps", 4, *more
        unbroken = run("simclr", data, tmp_path / f"unbroken-{number}", *words)
        with stop_at(1), pytest.raises(SystemExit):
            run("simclr", data, out := tmp_path / str(number), *words)
        saved = torch.load(out / "checkpoint.pt")
        torch.save(saved | {"config": saved["config"] | {"columns": ()}}, out / "checkpoint.pt")
        with stop_at(2), pytest.raises(SystemExit):
            call(train, "--out", out, "--resume", "--workers", 0, "--precision", "fp32")
        resumed = run("simclr", data, out, "--resume", *words[2:])
        torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)
        assert resumed["monitor"] == unbroken["monitor"]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_mirrored_or_turned_copy_stays_with_its_image(suffix, checkpoint, tmp_path):
    for i, pixels in enumerate(blobs(24)):
        turned = [pixels, pixels[:, ::-1], pixels[::-1], np.rot90(pixels), np.rot90(pixels, 2), pixels.swapaxes(0, 1)]
        for k, each in enumerate(turned):
            save_image(tmp_path / "ab"[i % 2] / f"{i}-{k}.{suffix}", each.copy(), quality=95)
    test, trained = ({Path(file).name.split("-")[0] for file in files} for files in files_tested(checkpoint, tmp_path))
    assert 4 <= len(test) <= 6 and not test & trained


@pytest.mark.parametrize("form", ["folder", "arrays", "npz", "imagefolder"])
def test_classes_that_training_lacks_are_named_and_not_scored(form, checkpoint, images, tmp_path, evaluate, caplog):
    folder = shutil.copytree(images, tmp_path / "data")
    for i, pixels in enumerate(blobs(4)):
        save_image(folder / "test" / "yellow" / f"{i}.png", pixels)
    parts = {part: torchvision.datasets.ImageFolder(folder / part, np.array) for part in ("train", "test")}
    arrays = {f"{part}_images": np.stack([x for x, _ in each]) for part, each in parts.items()}
    arrays |= {f"{part}_labels": each.targets for part, each in parts.items()}
    np.savez(npz := tmp_path / "data.npz", classes=parts["test"].classes, **arrays)
    data = {"folder": folder, "arrays": parts, "npz": npz, "imagefolder": f"imagefolder:{folder}"}[form]
    result = twoview.evaluate(checkpoint, data, **KNN)
    assert (result["top1"], result["n_test"]) == (100, 15) and re.search(
        "4 test items.*yellow|yellow.* 4 ", caplog.text
    )
    if form in ("npz", "imagefolder"):  # by the flat program
        run("simclr", data, tmp_path / "run", "--max-steps", 1)
        assert evaluate(tmp_path / "run", "--mode", "knn")["n_test"] == 15


def test_the_imagenet_recipe_holds_nothing_out_unasked(images, tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "open", lambda *given: pytest.fail("it decoded a file"))
    message = refusal(train.main, flags("simclr", images / "train", tmp_path, "--recipe", "imagenet"))
    assert "imagefolder:" in message and "--holdout" in message


# What evaluation does to an image.


@pytest.fixture
def trained_on(monkeypatch):
    """trained_on(model, data) gives the views of all the steps of an evaluation, as pixels from 0 to 1."""
    views = []

    def noting(task, train, backbone, heads, optimizer, plan):
        batches = task.batches(train, plan.min_crop, plan.batch_size, range(plan.n_steps))
        views.extend(view[0] for view, _ in batches)

    def trained_on(*given, **more):
        views.clear()
        twoview.evaluate(*given, **dict(CPU, mode="sgd", epochs=4, lr=0.1) | more)
        return torch.cat(views)[:, 0] * augment.STD[0] + augment.MEAN[0]

    monkeypatch.setattr(linear_eval, "supervised_loop", noting)
    return trained_on


def ramps(folder, height=32, width=32):
    """Images that grow brighter to the right."""
    for i in range(12):
        ramp = np.linspace(i, 255 - i, width).astype("u1")[None].repeat(height, 0)
        for part in ("train", "val") if i < 2 else ("train",):
            save_image(folder / part / "ab"[i % 2] / f"{i}.png", ramp if part == "train" else ramp // 2)
    return folder


def mirrored(views):
    return (views[:, :, 0].mean(dim=1) > views[:, :, -1].mean(dim=1)).float().mean().item()


@pytest.mark.parametrize("mode", ["sgd", "finetune"])
def test_your_own_images_are_flipped_only_if_you_ask(mode, checkpoint, trained_on, tmp_path):
    data, more = ramps(tmp_path / "data"), dict(mode=mode, epochs=4 if mode == "sgd" else 1)
    assert mirrored(trained_on(checkpoint, data, **more)) == 0
    assert mirrored(trained_on(checkpoint, data, flip_prob=1, **more)) == 1
    assert 0.3 < mirrored(trained_on(checkpoint, f"imagefolder:{data}", **more)) < 0.7
    run("simclr", data, tmp_path / "run", "--flip-prob", 1, "--batch-size", 4, "--max-steps", 1)
    assert mirrored(trained_on(tmp_path / "run", **more)) == 1


@pytest.mark.parametrize("width", [96, 200])
def test_images_that_are_evaluated_whole_are_squeezed_in_training_too(width, checkpoint, trained_on, tmp_path):
    """A crop of half the area spans at least 0.6 of the width. An undistorted one of this strip spans at most 1/6."""
    views = trained_on(checkpoint, ramps(tmp_path, 12, width), mode="finetune", epochs=1, eval_whole=True)
    assert (views.amax(dim=(1, 2)) - views.amin(dim=(1, 2))).min() > 0.5


def test_evaluation_takes_over_a_runs_flips_and_turns_but_no_other_extra(checkpoint, trained_on, tmp_path, monkeypatch):
    view, extras = config.Config._global_view, (lambda x, uniform: 0 * x,)
    monkeypatch.setattr(config.Config, "_global_view", lambda *given: replace(view(*given), extras=extras))
    assert trained_on(checkpoint, ramps(tmp_path)).amax(dim=(1, 2)).min() > 0.1
    extras = (lambda x, uniform: 0 * x, partial(augment.quarter_turns, probability=1))
    assert (trained_on(checkpoint, tmp_path).std(dim=1).amax(dim=1) > 0.01).any()


def test_labels_that_were_picked_as_typical_never_test(checkpoint, tmp_path):
    for label in 1, 8:
        for i, pixels in enumerate(garments(label)[:20]):
            save_image(tmp_path / "photos" / f"{label}-{i}.png", pixels)
    call(
        export, checkpoint, "--data", tmp_path / "photos", "--to-label", 20, table := tmp_path / "t.csv", "--workers", 0
    )
    with open(table, encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    rows = [(path, Path(path).name[0] * (i < 20), *rest) for i, (path, _, *rest) in enumerate(rows)]
    write_table(table, ",".join(header), rows)
    result = twoview.evaluate(checkpoint, table, folds=5, **CPU)
    assert (result["n_train"], result["n_test"]) == (20, 8)
    assert set(files_tested(checkpoint, table)[0]) <= {path for path, _, picked in rows if picked == "random"}
    write_table(tmp_path / "photos" / "metadata.csv", ",".join(header), [(Path(x).name, *rest) for x, *rest in rows])
    assert twoview.evaluate(checkpoint, tmp_path / "photos", folds=5, **CPU)["n_test"] == 8


def test_a_second_round_of_labels_keeps_the_other_columns_and_what_was_declined(patients, checkpoint, tmp_path, capsys):
    folder, rows = patients
    rows = [(folder / "data" / file, label * (i < 30), f"={name}") for i, (file, label, name) in enumerate(rows)]
    table = write_table(tmp_path / "first.csv", "path,label,Scan_Date", rows)
    call(export, checkpoint, "--data", table, "--columns", "group=", "--to-label", 5, tmp_path / "second.csv")
    header, *lines = (tmp_path / "second.csv").read_text("utf-8-sig").splitlines()
    assert header == "path,label,picked,Scan_Date" and all(",'=P" in line for line in lines)
    assert "--columns group= --folds 5" in capsys.readouterr().err


# Other tools' files.


def test_what_another_tools_file_cannot_show_is_said_and_can_be_set(tmp_path, capsys):
    theirs, image = torchvision.models.resnet18().eval(), blobs(1)[0]
    theirs.conv1, theirs.maxpool, theirs.fc = nn.Conv2d(3, 64, 3, padding=2, bias=False), nn.Identity(), nn.Identity()
    torch.save(theirs.state_dict(), path := tmp_path / "theirs.pt")
    expected = theirs(torchvision.transforms.functional.to_tensor(image.copy())[None]).detach()
    twoview.load(path)
    assert re.search(r"assumed.*32 px.*0\.485.*0\.229.*pads by 1.*theirs.json", capsys.readouterr().err)
    (tmp_path / "theirs.json").write_text('{"stem_padding": 2.0}')
    call(export, path, "--mean", 0, 0, 0, "--std", 1, 1, 1, "--weights", tmp_path / "ours.pt")
    for model in twoview.load(path, mean=(0, 0, 0), std=(1, 1, 1)), twoview.load(tmp_path / "ours.pt"):
        np.testing.assert_allclose(model.embed(image), expected, atol=1e-4)
    mistakes = {'{"std": 1}': "1 as std", '{"crop": 22.5}': "22.5 as crop", '{"resize": 16}': "less than the crop"}
    for text, named in (mistakes | {'{"heads": 2}': "for our ViTs"}).items():
        (tmp_path / "theirs.json").write_text(text)
        assert named in refusal(twoview.load, path)


def test_a_vits_heads_and_mask_token_pass_through_a_run_and_an_export(images, tmp_path):
    theirs, x = networks.ViT(width=64, depth=3, heads=8, patch_size=4), torch.randn(2, 3, 16, 16)
    weights = theirs.state_dict()
    del weights["mask_token"]
    torch.save(weights | {"mask_embed": (token := torch.randn(1, 64))}, tmp_path / "theirs.pt")
    told = {"arch": "vit-quick", "heads": 8, "mean": [0.5] * 3}
    (tmp_path / "theirs.json").write_text(json.dumps(told))
    words = "--init", tmp_path / "theirs.pt", "--lr", 1e-20, "--max-steps", 1
    run("ibot", images / "train" / "red", tmp_path / "run", *words)
    call(export, tmp_path / "run", "--weights", tmp_path / "ours.pt")
    model = twoview.load(tmp_path / "ours.pt", device="cpu")
    torch.testing.assert_close(model.backbone(x), theirs(x).detach())
    torch.testing.assert_close(model.backbone.mask_token.data, token[0])
    assert model.config.mean == (0.5,) * 3


def test_a_mask_token_under_another_name_is_kept_or_named(tmp_path, capsys):
    torch.save(networks.build_backbone("quick").state_dict() | {"mask_embed": torch.ones(9)}, tmp_path / "conv.pt")
    twoview.load(tmp_path / "conv.pt")
    assert "no place for mask_embed" in capsys.readouterr().err
    weights = {name: x for name, x in networks.build_backbone("vit-quick").state_dict().items() if "mask" not in name}
    torch.save(weights | {"mask_embed": torch.ones(1, 1, 64)}, tmp_path / "theirs.pt")
    assert twoview.load(tmp_path / "theirs.pt", arch="vit-quick").backbone.mask_token.sum() == 64


def test_another_network_keeps_the_recipes_mean_and_std(images, tmp_path):
    RECIPES["quick", "simclr"] = dict(RECIPES["quick", "simclr"], mean=(0.5,) * 3, std=(0.25,) * 3)
    saved = run("simclr", images, tmp_path, "--arch", "fast", "--max-steps", 1)["config"]
    assert (saved["mean"], saved["std"]) == ((0.5,) * 3, (0.25,) * 3)


# Files that are shared, and work that could be lost.


@pytest.mark.slow
def test_a_run_has_only_the_hash_of_the_users_own_script(images, tmp_path):
    shutil.copytree(ROOT / "twoview", (fork := tmp_path / "fork") / "twoview")
    for file in ROOT.glob("*.py"):
        shutil.copy(file, fork)
    for words in ["init", "-q"], ["add", "."], ["commit", "-qm", "first"]:
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@b.c", *words], cwd=fork, check=True)
    script = "import models, recipes\nKEY = 'a secret'\nclass Mine(models.SimCLR, name='mine'): pass\n"
    (fork / "mine.py").write_text(script + "recipes.RECIPES['quick', 'mine'] = recipes.RECIPES['quick', 'simclr']\n")
    with importing_from(fork), mock.patch.object(sys, "dont_write_bytecode", True):
        exec(f"import mine, train; train.main({flags('mine', images, tmp_path / 'run')})", {})
    assert "mine.py" in json.loads((tmp_path / "run" / "code.json").read_text())["files"]
    assert "secret" not in (tmp_path / "run" / "code.diff").read_text()


@pytest.mark.parametrize("suffix", ["pt", slow("onnx")])
def test_an_export_confirms_no_name_and_has_no_path(suffix, patients, checkpoint, tmp_path, capsys):
    if suffix == "onnx":
        pytest.importorskip("onnxscript")
    folder, rows = patients
    table = write_table(folder / "grouped.csv", "path,label,group", [(f"data/{file}", *rest) for file, *rest in rows])
    twoview.evaluate(checkpoint, table, save=tmp_path / "tuned.pt", **TUNING)
    call(export, tmp_path / "tuned.pt", "--weights", out := tmp_path / f"shared.{suffix}")
    facts = json.loads(out.with_suffix(".json").read_text())
    for keys in (each["keys"] for each in facts.values() if isinstance(each, dict)):
        keys = np.frombuffer(base64.b64decode(keys), "<i8")
        assert len(keys) >= 32 and not any(hash_of(b"group", name.lower().encode()) in keys for *_, name in rows)
    assert not any(path.encode() in out.read_bytes() for path in (str(ROOT), sys.prefix, str(tmp_path)))
    if suffix == "pt":
        assert twoview.evaluate(out, table, **KNN)["n_test"] == 8 and "cannot know groups" in capsys.readouterr().err


@pytest.mark.slow
def test_a_students_export_remembers_what_it_was_taught_on(checkpoint, patients, tmp_path):
    run("distill", data := patients[0] / "data", tmp_path / "run", "--teacher", checkpoint, "--holdout", 0)
    call(export, tmp_path / "run", "--weights", tmp_path / "student.pt")
    assert "would flatter" in refusal(call, linear_eval, tmp_path / "student.pt", "--data", data, "--folds", 2)


def test_on_a_full_disk_the_result_comes_first(checkpoint, images, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("os.fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert "No space left" in refusal(call, linear_eval, checkpoint, "--save", tmp_path / "c.pt", "--workers", 0)
    assert "top-1 100.00%" in capsys.readouterr().out
    assert "'top1': 100" in refusal(lambda: twoview.evaluate(checkpoint, save=tmp_path / "c.pt", **CPU))


@pytest.mark.parametrize("data", ["sample", "images"])
def test_a_state_that_no_checkpoint_could_give_back_is_refused_at_the_first_save(data, images, tmp_path):
    class Mine(models.SimCLR, name="mine"):
        def __init__(self, *given):
            super().__init__(*given)
            self.keep(bank=mock.Mock(state_dict=lambda: {"recent": state}))

    state, data = collections.deque([1.0]), images if data == "images" else data
    assert "deque" in refusal(train.main, flags("mine", data, tmp_path))
    assert not list(tmp_path.glob("*checkpoint*"))
    state = np.arange(3)
    with stop_at(1), pytest.raises(SystemExit):
        train.main(flags("mine", data, tmp_path))
    call(train, "--out", tmp_path, "--resume", "--workers", 0)
    assert twoview.load(tmp_path).finished


def test_the_summary_says_that_an_items_parts_are_taken_as_views(tmp_path, capsys):
    pairs = [(torch.rand(3, 8, 8), torch.rand(3, 8, 8).round()) for _ in range(16)]
    twoview.pretrain(pairs, transform=lambda parts: parts, out=tmp_path, **SMALL | dict(max_steps=1))
    assert "2 parts are taken as its views" in capsys.readouterr().err
