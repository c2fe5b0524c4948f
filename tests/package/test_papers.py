"""From a fork to a paper's table: its flags, its code, the supervised baseline, samplers and exports."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import compare
import export
import linear_eval
import loader
import train
import twoview
from methods.supervised import Supervised
from models import Method

from helpers import (
    ROOT,
    assert_identical,
    call,
    flags,
    importing_from,
    in_float64,
    refusal,
    relative_error,
    run,
    slow,
    stop_at,
    torchrun,
    write_images,
)

PACKAGE = "--cache-gb", 0
CPU = "--device", "cpu", "--workers", 0


def arrays(path, labels=(1, 5, 8), counts=(40, 40, 40)):
    with np.load(ROOT / "assets" / "sample.npz") as sample:
        saved = {"classes": sample["classes"][list(labels)]}
        for split, sizes in ("train", counts), ("test", [10] * len(labels)):
            x, y = sample[f"{split}_images"], sample[f"{split}_labels"]
            saved[f"{split}_images"] = np.concatenate([x[y == k][:n] for k, n in zip(labels, sizes, strict=True)])
            saved[f"{split}_labels"] = np.arange(len(labels)).repeat(sizes)
    np.savez(path, **saved)
    return path


@pytest.fixture
def three(tmp_path):
    return arrays(tmp_path / "three.npz")


@pytest.fixture
def table(capsys):
    def rows(*words):
        capsys.readouterr()
        call(compare, *words)
        header, _, *lines = (x[2:-2].split(" | ") for x in capsys.readouterr().out.split("\n\n")[0].splitlines())
        return [dict(zip(header, line, strict=True)) for line in lines]

    return rows


@pytest.fixture
def fork(tmp_path):
    """A copy of the project. fork(words) trains in it."""
    for folder in "twoview", "methods":
        shutil.copytree(ROOT / folder, tmp_path / "fork" / folder)
    for file in ROOT.glob("*.py"):
        shutil.copy(file, tmp_path / "fork")

    def main(words, script="train"):
        with importing_from(tmp_path / "fork"), mock.patch.object(sys, "dont_write_bytecode", True):
            exec(f"import {script}; {script}.main({list(map(str, words))})", {})

    def edit(name, old, new):
        text = (tmp_path / "fork" / name).read_text("utf-8")
        assert old in text
        (tmp_path / "fork" / name).write_text(text.replace(old, new, 1), "utf-8")

    main.edit, main.folder = edit, tmp_path / "fork"
    return main


def page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("route", [(), PACKAGE], ids=["flat", "package"])
def test_a_plain_flag_is_saved_restored_and_compared(route, fork, three, tmp_path, table):
    added = re.search(r'^    add\("--input-noise".*\n', page("extending.md"), re.MULTILINE)[0]
    fork.edit("train.py", "    return parser", added + '    add("--notes", type=Path)\n    return parser')
    fork.edit("train.py", "run.batches()", "noisy(run)")
    noisy = """def noisy(run):
    assert run.options.notes is None or run.options.notes.name == "n.txt"
    for step, views, *rest in run.batches():
        yield step, [x + run.options.input_noise * x.flip(0) for x in views], *rest


def train("""
    fork.edit("train.py", "def train(", noisy)
    more = *route, "--input-noise", 0.5, "--notes", "n.txt"
    fork(flags("simclr", three, tmp_path / "noisy", *more))
    fork(flags("simclr", three, tmp_path / "plain", *route, "--seed", 1))
    fork.edit(
        "train.py",
        "        yield step,",
        "        step == 1 and __import__('signal').raise_signal(15)\n        yield step,",
    )
    with pytest.raises(SystemExit, match="143"):
        fork(flags("simclr", three, tmp_path / "stopped", *more))
    resuming = flags("simclr", three, tmp_path / "stopped", *route, "--resume")
    with pytest.raises(SystemExit, match=r"--input-noise 0.0 \(it has 0.5\)"):
        fork([*resuming, "--input-noise", 0])
    for name, more, noise in ("same", [], 0.5), ("control", ["--input-noise=0"], 0):
        fork(["--like", tmp_path / "noisy", "--max-steps", 1, "--out", tmp_path / name, *CPU, *more])
        assert torch.load(tmp_path / name / "checkpoint.pt")["flags"] == {"input_noise": noise, "notes": "n.txt"}
    fork(resuming)
    assert_identical(*(torch.load(tmp_path / name / "checkpoint.pt")["model"] for name in ("stopped", "noisy")))
    assert json.loads((tmp_path / "noisy" / "settings.json").read_text())["input_noise"] == 0.5
    rows = table(tmp_path / "plain", tmp_path / "noisy")
    assert [(row["input_noise"], row["seeds"]) for row in rows] == [("0", "1"), ("0.5", "0")]

    fork.edit("linear_eval.py", "    return parser", '    add("--crops", type=int, default=1)\n    return parser')
    for crops in 1, 5:
        fork([tmp_path / "plain", "--mode", "knn", "--crops", crops, *CPU, *route], "linear_eval")
    assert {"knn, crops 1", "knn, crops 5"} < set(table(tmp_path / "plain")[0])


@pytest.mark.slow
def test_the_hash_covers_what_the_run_imports_and_no_other_code(fork, three, tmp_path, table):
    source = (ROOT / "methods" / "barlow.py").read_text("utf-8").replace('"barlow"', '"mine"')
    (fork.folder / "methods" / "mine.py").write_text(source + "\nfrom helper import FACTOR\n", "utf-8")
    (fork.folder / "helper.py").write_text("FACTOR = 1\n")
    edits = [
        ("export.py", "import io", "import io  # a comment"),
        ("twoview/weights/exports.py", "import io", "import io  # a comment"),
        ("methods/dino.py", "import copy", "import copy  # a comment"),
        ("helper.py", "1", "-10"),
    ]
    for seed in range(5):
        fork(flags("mine", three, tmp_path / str(seed), "--seed", seed, "--max-steps", 1, *PACKAGE * (seed % 2)))
        if edits[seed:]:
            fork.edit(*edits[seed])
    runs = [tmp_path / str(seed) for seed in range(5)]
    assert [row["seeds"] for row in table(*runs)] == ["0, 1, 2, 3", "4"]
    assert [row["seeds"] for row in table(*runs, "--ignore-code")] == ["0, 1, 2, 3, 4"]
    fork.edit("twoview/batching.py", "import math", "import math  # a comment")
    fork.edit("helper.py", "-10", "1")
    fork(flags("mine", three, tmp_path / "5", "--seed", 5, "--max-steps", 1, *PACKAGE))
    assert [row["seeds"] for row in table(runs[1], runs[3], tmp_path / "5")] == ["1, 3", "5"]


def test_two_own_backbones_of_one_shape_are_kept_apart(three, tmp_path, table):
    for seed, stride in enumerate([1, 1, 8]):
        network = nn.Sequential(nn.Conv2d(3, 4, 3, stride), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        small = dict(batch_size=8, max_steps=1, eval_every=0, workers=0)
        twoview.pretrain(three, backbone=network, seed=seed, out=tmp_path / str(seed), **small)
    assert [row["seeds"] for row in table(*(tmp_path / name for name in "012"))] == ["0, 1", "2"]


@pytest.mark.slow
def test_draws_of_the_labels_share_a_column_and_headings_name_the_data(three, tmp_path, table, evaluate):
    for seed in 0, 1:
        run("simclr", three, tmp_path / str(seed), "--seed", seed, "--max-steps", 1, "--image-size", 12)
    few = [evaluate(tmp_path / "0", "--label-fraction", 0.1, "--seed", seed)["top1"] for seed in range(3)]
    evaluate(tmp_path / "0", "--mode", "knn", "--data", arrays(tmp_path / "other.npz", (0, 2, 4)))
    before = evaluate(tmp_path / "1", "--label-fraction", 0.1, "--random-init")["top1"]
    run("byol", three, tmp_path / "byol", "--max-steps", 1)
    untrained, simclr, byol = table(tmp_path / "0", tmp_path / "1", tmp_path / "byol")
    column = "three: linear, 10% of the labels"
    assert list(simclr) == ["method", *list(simclr)[1:-4], "seeds", column, "other: knn", "training, s"]
    assert simclr[column] == f"{np.mean(few):.1f} ± {np.std(few, ddof=1):.1f} (1 of 2)" and np.ptp(few) > 0
    assert (untrained["method"], untrained[column], byol[column]) == ("untrained", f"{before:.1f}", "not evaluated")


@pytest.mark.parametrize("source", ["arrays", slow("a folder")])
def test_supervised_learns_the_probes_labels_in_as_many_steps(source, three, tmp_path, monkeypatch, evaluate):
    data = three if source == "arrays" else write_images(tmp_path / "images", 50)
    learnt, probed, set_batch, fit = [], [], Method.set_batch, linear_eval.fit
    monkeypatch.setattr(Supervised, "set_batch", lambda *given: learnt.extend(given[1].tolist()) or set_batch(*given))
    monkeypatch.setattr(linear_eval, "fit", lambda task, table, *more: probed.append(table) or fit(task, table, *more))
    words = [word for word in flags("supervised", data, tmp_path / "run", "--seed", 3, "--label-fraction", 0.1)]
    words[words.index("--max-steps")] = "--epochs"
    train.main(words)
    assert len(learnt) == 3 * (120 // 16) * 16

    result = evaluate(tmp_path / "run")
    evaluate(tmp_path / "run", "--random-init")
    few, everything = (x.ids if source == "arrays" else x.records["id"] for x in probed)
    assert set(everything[learnt]) == set(few) and result["n_train"] == 12 and result["top1"] > 70
    copy = (shutil.copy if source == "arrays" else shutil.copytree)(data, tmp_path / f"copy{data.suffix}")
    for other in ["--seed", 0], ["--label-fraction", 1], ["--label-fraction", 0.05, "--data", copy]:
        assert "--label-fraction 0.1 with --seed 3" in refusal(call, linear_eval, tmp_path / "run", *other)


def test_supervised_is_cross_entropy_and_is_never_tested_on_its_labels(images, tmp_path):
    model, views, labels = Supervised(nn.Flatten()), list(torch.randn(2, 4, 3)), torch.tensor([0, 2, 1, 1])
    model.set_batch(torch.arange(4), labels)
    expected = -torch.stack([x.log_softmax(dim=1)[range(4), labels] for x in views]).mean()
    torch.testing.assert_close(model(views), expected)
    run("supervised", images, tmp_path / "run", "--max-steps", 1)
    assert "learnt from some of these labels" in refusal(call, linear_eval, tmp_path / "run", "--folds", 2)
    assert "two classes" in refusal(train.main, flags("supervised", images / "train" / "red", tmp_path / "none"))


@pytest.mark.slow
def test_the_mixup_and_sampler_examples_resume_exactly_and_agree_on_two_processes(fork, tmp_path):
    for code in re.findall(r"```python\n(.*?)```", page("extending.md"), re.DOTALL):
        with open(fork.folder / re.match(r"# (\w+\.py)", code)[1], "a", encoding="utf-8") as file:
            file.write("\n\n" + code)
    fork.edit(
        "models.py",
        "        self.epochs_done, self.step_rng =",
        "        STOP(step)\n        self.epochs_done, self.step_rng =",
    )
    stop = "import os, signal\nSTOP = lambda step: step == 1 and 'STOP' in os.environ and signal.raise_signal(15)\n"
    fork.edit("models.py", "METHODS: dict", stop + "METHODS: dict")
    data, methods = arrays(tmp_path / "uneven.npz", counts=(44, 2, 2)), ["mixup", "balanced", "supervised"]
    words = "--optimizer", "sgd", "--lr", 0.002, "--image-size", 12, "--max-steps", 5, "--resume"
    jobs = [flags(method, data, tmp_path / f"{method}-two", *words) for method in methods]
    program = f"import torch, train; torch.set_default_dtype(torch.float64)\nfor job in {jobs}: train.main(job)"
    (fork.folder / "jobs.py").write_text(program)
    torchrun(2, fork.folder / "jobs.py")
    for method in methods:
        with in_float64():
            fork(flags(method, data, tmp_path / f"{method}-one", *words))
            with mock.patch.dict("os.environ", STOP="1"), pytest.raises(SystemExit, match="143"):
                fork(flags(method, data, tmp_path / f"{method}-resumed", *words))
            fork(flags(method, data, tmp_path / f"{method}-resumed", *words))
        one, two, resumed = (
            torch.load(tmp_path / f"{method}-{x}" / "checkpoint.pt") for x in ("one", "two", "resumed")
        )
        assert_identical(resumed["model"], one["model"])
        assert relative_error(two["model"], one["model"]) < 1e-9 and one["has_read_labels"] == (method != "mixup")
    with importing_from(fork.folder):
        sample_rows = __import__("models").Balanced.sample_rows
    labels = (torch.arange(3000) < 30).long()
    assert labels[sample_rows(None, labels, np.random.default_rng(0))].float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.slow
def test_a_sampler_gives_the_same_batches_with_workers_and_a_short_one_is_refused(photos, tmp_path, monkeypatch):
    data, words = f"imagefolder:{photos}", ["--label-fraction", 0.25, "--max-steps", 4, "--resume"]
    unbroken = run("supervised", data, tmp_path / "unbroken", *words)
    with stop_at(1), pytest.raises(SystemExit):
        run("supervised", data, tmp_path / "run", *words, "--workers", 2)
    assert_identical(run("supervised", data, tmp_path / "run", *words, "--workers", 1)["model"], unbroken["model"])
    monkeypatch.setattr(Supervised, "sample_rows", staticmethod(lambda *given: np.arange(20)))
    assert "gives 20 rows" in refusal(train.main, flags("supervised", data, tmp_path / "short"))


def test_embeddings_have_labels_for_a_folder_and_for_arrays_and_may_be_the_projection(three, images, tmp_path):
    saved = run("simclr", three, out := tmp_path / "run", "--max-steps", 1)

    def exported(data, *more):
        call(export, out, "--data", data, "--embeddings", path := tmp_path / "z.npz", *more, *CPU)
        with np.load(path) as file:
            found = dict(file)
        path.unlink()
        return found

    z, x = exported(images), exported(three)
    assert [z["classes"][label] for label in z["labels"]] == [Path(path).parent.name for path in z["paths"]]
    assert "labels" not in exported(images / "train" / "red")
    assert x["labels"].tolist() == [*np.arange(3).repeat(40), *np.arange(3).repeat(10)]
    assert x["paths"][[0, -1]].tolist() == ["train/0", "test/29"] and x["classes"][0] == "Trouser"

    head = {name.removeprefix("encoder.head."): weight for name, weight in saved["model"].items()}
    hidden = torch.from_numpy(x["embeddings"]) @ head["0.weight"].T
    hidden = F.batch_norm(hidden, head["1.running_mean"], head["1.running_var"], head["1.weight"], head["1.bias"])
    expected = F.batch_norm(hidden.relu() @ head["3.weight"].T, head["4.running_mean"], head["4.running_var"])
    projected = torch.from_numpy(exported(three, "--features", "projection")["embeddings"])
    torch.testing.assert_close(projected, expected, atol=1e-4, rtol=1e-4)


def test_imagefolder_keeps_test_images_that_are_copies_of_training_images(images, tmp_path):
    shutil.copytree(images, tmp_path / "data")
    shutil.copy(images / "train" / "red" / "0.png", tmp_path / "data" / "test" / "red" / "copy.png")
    assert len(loader.load(f"imagefolder:{tmp_path / 'data'}").test) == 16


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("sh"), reason="needs a shell")
def test_the_docs_script_makes_the_table_and_skips_what_is_done(three, tmp_path, monkeypatch, table):
    script = re.search(r"```sh\n(# sh table.sh.*?)```", page("evaluation.md"), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)

    def commands():
        """What the script gives `python`, which only makes the runs' folders."""
        printing = 'python() { echo "$*"; [ -z "$run" ] || mkdir -p $run; }\n'
        words = [
            "env",
            "SEEDS=1",
            "sh",
            "-c",
            printing + script,
            "sh",
            three,
            arrays(tmp_path / "other.npz", (0, 2, 4)),
        ]
        return list(map(shlex.split, subprocess.check_output(words, text=True).splitlines()))

    *steps, (_, *runs) = commands()
    for name, *words in steps:
        small = ["--batch-size", 16, "--max-steps", 1, "--image-size", 12] if name == "train.py" else []
        call(train if small else linear_eval, *words, *small, *CPU)
    rows = table(*runs)
    assert [row["method"] for row in rows] == ["untrained", "byol", "moco", "simclr", "supervised"]
    columns = [name for name in rows[0] if name not in ("method", "seeds", "training, s")]
    assert len(columns) == 5 and all(0 < float(row[name]) <= 100 for row in rows for name in columns)
    assert {words[0] for words in commands()} == {"train.py", "compare.py"}
