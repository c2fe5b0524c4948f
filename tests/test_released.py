"""The files that a release wrote still open, and mean what they meant. See released/README.md."""

import csv
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import export
import linear_eval
import train
import twoview
import utils
from config import Config
from twoview import commands

from helpers import ROOT, assert_identical, call, in_float64, refusal, relative_error, run, slow, write_table
from released.archives import FIRST, FOURTH, SECOND, SECOND_TABLES, THIRD, copy_of_run, old
from released.write_files import (
    CALLS,
    COMMANDS,
    EVALUATIONS,
    HARDWARE,
    HEADS,
    ON_SAMPLE,
    RUNS,
    SINCE_FORMAT_2,
    SINCE_FORMAT_3,
    SINCE_FORMAT_4,
    TABLES,
    TWENTY_STEPS,
    TWENTY_STEPS_OF_THE_REST,
    UNSPLIT,
    flags_of,
    given_to,
    kept_in,
    pretrain,
    strided,
)

STOPPED = {FIRST: [*RUNS], SECOND: [*RUNS, *SINCE_FORMAT_2], THIRD: [*RUNS, *SINCE_FORMAT_2, *SINCE_FORMAT_3, *CALLS]}
STOPPED[FOURTH] = [*STOPPED[THIRD], *SINCE_FORMAT_4]
ALWAYS_RESUMED = {FIRST: ["simclr"], SECOND: ["moco"], THIRD: ["byol", "floats"], FOURTH: ["simclr", "moco", "named"]}
EXTRAS = {"cpc": "soundfile", "large-sounds": "soundfile", "transformers": "transformers"}


def needs_its_extra(name):
    if name in EXTRAS:
        pytest.importorskip(EXTRAS[name])


def read_json(path):
    return json.loads(path.read_text())


# Resuming.


def resume(release, name, out):
    """In float64, on data that has moved. Returns the checkpoint before and after, and the release's final model."""
    stopped, data = torch.load(copy_of_run(release, name, out) / "checkpoint.pt"), old(release) / "data"
    with in_float64():
        if name in CALLS:
            pretrain(name, data, out, resume=True, eval_every=0)
        else:
            has_monitor = name in ("cpc", "dino", "held-out", "eval-data", "group-id")  # for the rest, to save time
            words = [] if name == "named" else ["--data", data / COMMANDS[name][0]]
            words += [] if has_monitor else ["--eval-every", 0]
            words += ["--eval-data", data / "unsplit"] if name == "eval-data" else []
            call(train, "--out", out, "--resume", *words, "--precision", "fp32", *HARDWARE)
    ended = torch.load(out / "checkpoint.pt")
    shared = stopped["config"].keys() & ended["config"].keys()
    assert {key for key in shared if stopped["config"][key] != ended["config"][key]} <= {"data", "fold_groups"}
    assert ended["data_fingerprint"] == stopped["data_fingerprint"]
    return stopped, ended, torch.load(old(release) / "expected" / f"{name}.pt")


@pytest.mark.parametrize(
    ("release", "name"),
    [(r, name) if name in ALWAYS_RESUMED[r] else slow(r, name) for r, names in STOPPED.items() for name in names],
)
def test_a_stopped_run_goes_on_to_the_weights_that_it_would_have_reached(release, name, tmp_path, monkeypatch):
    needs_its_extra(name)
    if name == "moco" and release in (FIRST, SECOND):  # those releases drew this one shuffle at every step
        shuffle = SimpleNamespace(permutation=lambda n: (np.arange(n) * (1 + 5**0.5) / 2 % 1).argsort())
        monkeypatch.setattr(utils, "step_rng", lambda seed, step: shuffle)
    stopped, ended, expected = resume(release, name, tmp_path / "run")

    models = stopped["model"], ended["model"], expected
    if name == "micro" and release in (
        FIRST,
        SECOND,
    ):  # not compared: they moved the running statistics for each micro-batch
        models = ({k: x for k, x in model.items() if "running" not in k and "tracked" not in k} for model in models)
    before, after, expected = models
    assert relative_error(after, expected) < (1e-4 if release == FIRST else 1e-6)  # float32, and float64
    assert relative_error(before, expected) > 1e-2
    if "probe" in stopped:
        assert ended["probe"]["steps"] == ended["step"]
    if "seen" in stopped:
        assert torch.isin(stopped["seen"]["held_out"], ended["seen"]["held_out"]).all()
    if release in (THIRD, FOURTH):
        assert kept_in(tmp_path / "run") == read_json(old(release) / "expected" / "kept.json")[name]


@pytest.mark.parametrize("name", [name if name == "group-id" else slow(name) for name in TABLES])
def test_a_run_of_format_2_resumes_on_data_that_would_now_be_read_otherwise(name, tmp_path):
    stopped, ended, expected = resume(SECOND_TABLES, name, tmp_path / "run")
    assert relative_error(ended["model"], expected) < 1e-6 < 1e-2 < relative_error(stopped["model"], expected)


@pytest.mark.parametrize("name", [name if name == "lars" else slow(name) for name in TWENTY_STEPS])
def test_a_new_run_takes_the_same_twenty_steps(name, tmp_path):
    with in_float64():
        call(train, *ON_SAMPLE, *TWENTY_STEPS[name], "--precision", "fp32", "--out", tmp_path, *HARDWARE)
    some = strided(torch.load(tmp_path / "checkpoint.pt")["model"])
    assert relative_error(some, torch.load(old(THIRD) / "expected" / "twenty-steps.pt")[name]) < 1e-9
    if name == "simclr":
        assert relative_error(some, torch.load(old(SECOND) / "expected" / "twenty-steps.pt")) < 1e-6


@pytest.mark.parametrize("name", [slow(name) for name in TWENTY_STEPS | TWENTY_STEPS_OF_THE_REST])
def test_every_method_takes_the_twenty_steps_of_the_fourth_release(name, tmp_path, monkeypatch):
    needs_its_extra(name)
    monkeypatch.chdir(old(FOURTH))
    words = (TWENTY_STEPS | TWENTY_STEPS_OF_THE_REST)[name]
    if name == "speedrun":  # that release's recipe, as the changelog gives it, with its rate for this batch
        words = [
            *words,
            "--arch",
            "speedrun",
            "--epochs",
            22,
            "--warmup-epochs",
            0.42,
            "--lr",
            0.02 * (32 / 256) ** 0.5,
        ]
    with in_float64():
        call(train, *ON_SAMPLE, *words, "--precision", "fp32", "--out", tmp_path, *HARDWARE)
    some = strided(torch.load(tmp_path / "checkpoint.pt")["model"])
    assert relative_error(some, torch.load("expected/twenty-steps.pt")[name]) < 1e-9


def evaluated_by_its_own_code(release, words, folder):
    archive = shutil.which("git") and subprocess.run(["git", "archive", release], cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip("needs the repository's history")
    path = copy_of_run(release, "named", folder / "run") / "checkpoint.pt"
    (folder / "code.tar").write_bytes(archive)
    shutil.unpack_archive(folder / "code.tar", folder / "code", filter="data")
    code = "import sys, torch, linear_eval; torch.set_default_dtype(torch.float64); linear_eval.main(sys.argv[1:])"
    command = map(str, [sys.executable, "-c", code, path, *words, "--precision", "fp32", "--json", *HARDWARE])
    return json.loads(subprocess.run([*command], cwd=folder / "code", stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("name", [name if name == "knn" else slow(name) for name in EVALUATIONS])
@pytest.mark.parametrize("route", ["flat", slow("package")])
def test_each_mode_gives_the_fourth_releases_result(name, route, tmp_path, evaluate):
    path = copy_of_run(FOURTH, "named", tmp_path / "run") / "checkpoint.pt"
    if route == "flat":  # as if the flat program had written it
        saved = torch.load(path)
        torch.save(saved | {"config": {key: saved["config"][key] for key in vars(Config())}}, path)
    with in_float64():
        ours = evaluate(path, *EVALUATIONS[name], "--precision", "fp32")
    theirs = read_json(old(FOURTH) / "expected" / "evaluations.json")[name]
    if name == "linear":  # L-BFGS magnifies rounding, so the archive's result holds only on the CPU that made it
        theirs = evaluated_by_its_own_code(FOURTH, EVALUATIONS[name], tmp_path / "release")
    assert ours.keys() == theirs.keys() and ("eval_whole" in ours["settings"]["input"]) == (route == "package")
    assert ours.get("calibration_error") == pytest.approx(theirs.get("calibration_error"), abs=1e-6)
    for result in ours, theirs:
        result |= {"checkpoint": None, "calibration_error": None}
        result["settings"]["input"] = {key: result["settings"]["input"][key] for key in ("eval_size", "eval_resize")}
    assert ours == theirs


# Opening.


@pytest.mark.parametrize(
    ("release", "name"),
    [*((release, "simclr") for release in STOPPED), *(slow(each, "transformers") for each in (SECOND, THIRD, FOURTH))],
)
def test_runs_classifiers_and_exports_give_the_same_features_and_predictions(release, name, tmp_path):
    needs_its_extra(name)
    folder, photos = old(release) / name, old(release) / "data" / "photos"
    released = np.load(folder / "embeddings.npz")
    for source in old(release) / "stopped" / name, folder / "classifier.pt", folder / "weights.pt":
        ours = twoview.load(source, device="cpu").embed([photos / path for path in released["paths"]])
        np.testing.assert_allclose(ours, released["embeddings"], atol=1e-5)

    def predictions(path):
        rows = [line.split(",") for line in path.read_text("utf-8-sig").splitlines()[1:]]
        return [row[:2] for row in rows], [float(row[2]) for row in rows]

    names, confidences = predictions(folder / "predictions.csv")
    for source in "classifier.pt", "weights.pt":
        call(export, folder / source, "--predictions", tmp_path / f"{source}.csv", "--data", photos, *HARDWARE)
        assert predictions(tmp_path / f"{source}.csv") == (names, pytest.approx(confidences, abs=2e-4))


@pytest.mark.parametrize("release", [slow(FIRST), slow(SECOND), slow(THIRD), FOURTH])
def test_a_run_is_started_from_and_keeps_its_split_in_evaluation(release, images, tmp_path, capsys):
    moco = old(release) / "stopped" / "moco" / "checkpoint.pt"
    words = "--init", moco, "--lr", 1e-20, "--max-steps", 1, *HEADS
    started = run("moco", images / "train" / "red", tmp_path / "new", *words)["model"]
    torch.testing.assert_close(started["encoder.head.0.weight"], torch.load(moco)["model"]["encoder.head.0.weight"])

    out = copy_of_run(release, "held-out", tmp_path / "run")
    capsys.readouterr()
    call(linear_eval, out, "--mode", "knn", "--json", "--data", old(release) / "data" / "unsplit", *HARDWARE)
    said = capsys.readouterr()
    trained_on = torch.load(out / "checkpoint.pt")["data_fingerprint"]
    assert json.loads(said.out)["settings"]["train_data"].split()[0] == trained_on.split()[0]  # the count
    assert "warning" not in said.err


def test_the_first_releases_files_warn_where_their_split_is_not_known(tmp_path, capsys):
    data = shutil.copytree(old(FIRST) / "data" / "unsplit", tmp_path / "data")
    call(linear_eval, old(FIRST) / "simclr" / "classifier.pt", "--mode", "knn", "--data", data, *HARDWARE)
    assert "does not record all the files that it trained on" in capsys.readouterr().err

    saved = torch.load(old(FIRST) / "stopped" / "held-out" / "checkpoint.pt")
    saved["config"]["data"] = str(data.resolve())
    torch.save(saved, tmp_path / "checkpoint.pt")
    Image.new("RGB", (16, 16), "red").save(data / "red" / "new.png")
    call(linear_eval, tmp_path / "checkpoint.pt", "--mode", "knn", *HARDWARE)
    assert "has changed since" in capsys.readouterr().err


@pytest.mark.parametrize("release", [slow(SECOND), slow(THIRD), FOURTH])
def test_an_adapted_run_still_has_its_starting_weights(release, tmp_path):
    out, data = copy_of_run(release, "adapted", tmp_path / "run"), old(release) / "data" / "unsplit"
    call(linear_eval, out, "--initial", "--data", data, "--save", tmp_path / "c.pt", *HARDWARE)
    assert_identical(torch.load(tmp_path / "c.pt")["model"], torch.load(out / "initial.pt")["model"])


def test_a_distilling_runs_teacher_still_gives_its_targets():
    folder, data = old(THIRD) / "stopped" / "distilled", old(THIRD) / "data" / "unsplit"
    labels, test = files_of(THIRD, "distilled")[1:]
    ours = twoview.load(folder / "teacher.pt", device="cpu").embed([data / f for f in labels if f not in test])
    np.testing.assert_allclose(ours, torch.load(folder / "targets.pt")["features"], atol=1e-5)


@pytest.mark.parametrize("release", STOPPED)
def test_every_flag_and_choice_remains(release):
    parsers = {"train": commands.training_parser(), "linear_eval": commands.evaluation_parser()}
    for script, released in json.loads((old(release) / "flags.json").read_text()).items():
        now = flags_of(script, parsers.get(script))
        for flag, choices in released.items():
            assert not now[flag] or set(choices) <= set(now[flag]), (script, flag)


# The files that a model has seen.


def files_of(release, name):
    """The folder of the labelled files that a model knows, {file: its label}, and the files of its test."""
    if name == "classifier":  # it learnt from photos/train
        folder = old(release) / "data" / "photos"
        labels = {path.relative_to(folder).as_posix(): path.parent.name for path in sorted(folder.rglob("*.png"))}
        return folder, labels, [file for file in labels if file.startswith("test/")]
    if release == SECOND or name == "ancestor":  # the run that `inherited` started from
        folder, split = old(SECOND) / "data" / "unsplit", read_json(old(SECOND_TABLES) / "splits.json")["held-out"]
    else:
        folder, split = old(release) / "data" / UNSPLIT[name], read_json(old(release) / "splits.json")[name]
    if name == "groups":
        with open(folder, newline="") as table:
            return folder.parent, {row["path"]: row["label"] for row in csv.DictReader(table)}, split["test"]
    labels = {path.relative_to(folder).as_posix(): path.parent.name for path in sorted(folder.glob("*/*"))}
    return folder, labels, split["test"]


def model_of(release, name, to):
    if name == "classifier":
        return old(release) / "simclr" / "classifier.pt"
    return copy_of_run(release, "inherited" if name == "ancestor" else name, to)


def assert_is_tested_on_its_old_test_alone(model, release, name, evaluate, tmp_path, copy=shutil.copy, suffix=None):
    """The files have new names in class folders elsewhere, so only their content can tell."""
    folder, labels, test = files_of(release, name)
    trained = [file for file in labels if file not in test]

    def moved(files, to):
        for number, file in enumerate(files):
            (to / labels[file]).mkdir(parents=True, exist_ok=True)
            copy(folder / file, to / labels[file] / f"moved-{number}{suffix or (folder / file).suffix}")
        return to

    # No file that it trained on can test it, and its test stays whole where that is far more than a fifth.
    words = model, "--mode", "knn", "--data"
    assert "too few items to test on" in refusal(call, linear_eval, *words, moved(trained, tmp_path / "a"), *HARDWARE)
    result = evaluate(*words, moved(test + trained[::4], tmp_path / "b"))
    assert (result["n_train"], result["n_test"]) == (len(trained[::4]), len(test))


@pytest.mark.parametrize("name", [name if name == "groups" else slow(name) for name in UNSPLIT if UNSPLIT[name]])
@pytest.mark.parametrize("release", [slow(THIRD), FOURTH])
def test_a_run_is_evaluated_on_as_many_files_as_it_was(release, name, evaluate, tmp_path):
    needs_its_extra(name)
    out, split = copy_of_run(release, name, tmp_path / "run"), read_json(old(release) / "splits.json")[name]
    result = evaluate(out, "--mode", "knn", "--data", old(release) / "data" / UNSPLIT[name])
    assert (result["n_train"], result["n_test"]) == (split["n_train"], split["n_test"])


@pytest.mark.parametrize("name", [name if name == "floats" else slow(name) for name in UNSPLIT if not UNSPLIT[name]])
def test_a_run_from_python_knows_its_items_in_any_order(name, tmp_path):
    out, split = copy_of_run(THIRD, name, tmp_path / "run"), read_json(old(THIRD) / "splits.json")[name]
    trained = [row for row in range(split["n_train"] + split["n_test"]) if row not in split["test"]]

    def counts(rows):
        items, backbone, _ = given_to(name, old(THIRD) / "data", rows)
        result = twoview.evaluate(out, items, backbone=backbone, mode="knn", device="cpu", workers=0)
        return result["n_train"], result["n_test"]

    assert counts(None) == (split["n_train"], split["n_test"])
    assert counts(split["test"] + trained[:11:-1]) == (len(trained) - 12, split["n_test"])
    assert "too few items to test on" in refusal(counts, trained[::-1])


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((release, "held-out") for release in (SECOND, THIRD, FOURTH)),
        *(slow(release, "classifier") for release in (SECOND, THIRD, FOURTH)),
        *(slow(THIRD, name) for name in ("ancestor", *UNSPLIT) if name != "held-out" and UNSPLIT.get(name, True)),
        *(slow(FOURTH, name) for name in ("ancestor", "groups", "distilled", "eval-data")),
    ],
)
def test_a_model_knows_its_files_after_they_are_moved_and_renamed(release, name, evaluate, tmp_path):
    needs_its_extra(name)
    model = model_of(release, name, tmp_path / "run")
    assert_is_tested_on_its_old_test_alone(model, release, name, evaluate, tmp_path)


@pytest.mark.parametrize(
    ("release", "name", "flag"),
    [
        (SECOND, "held-out", "--init"),
        slow(SECOND, "held-out", "--teacher"),
        slow(SECOND, "classifier", "--init"),
        slow(SECOND, "classifier", "--teacher"),
        slow(THIRD, "held-out", "--init"),
        (THIRD, "held-out", "--teacher"),
        slow(THIRD, "classifier", "--init"),
        slow(THIRD, "classifier", "--teacher"),
        slow(THIRD, "ancestor", "--init"),
        slow(THIRD, "large-images", "--teacher"),
        slow(THIRD, "large-sounds", "--init"),
    ],
)
def test_a_model_passes_its_files_on_to_a_run_on_other_data(release, name, flag, evaluate, tmp_path):
    needs_its_extra(name)
    method = "distill" if flag == "--teacher" else "cpc" if name == "large-sounds" else "simclr"
    other, out = tmp_path / "other", tmp_path / "new"
    other.mkdir()  # with no labels, so there is no verdict to wait for
    for number, file in enumerate(sorted(old(THIRD).glob(f"data/{'sounds/test' if method == 'cpc' else 'other'}/*/*"))):
        shutil.copy(file, other / f"{number}{file.suffix}")
    run(
        method,
        other,
        out,
        flag,
        model_of(release, name, tmp_path / "run"),
        "--max-steps",
        1,
        "--batch-size",
        4,
        "--optimizer",
        "sgd",
    )
    assert_is_tested_on_its_old_test_alone(out, release, name, evaluate, tmp_path)


def test_a_run_of_format_3_knows_its_images_in_another_file_format(evaluate, tmp_path):
    def as_bmp(source, to):
        Image.open(source).save(to)

    model = model_of(THIRD, "held-out", tmp_path / "run")
    assert_is_tested_on_its_old_test_alone(model, THIRD, "held-out", evaluate, tmp_path, as_bmp, ".bmp")


def test_a_run_of_format_3_knows_its_groups_by_name(evaluate, tmp_path):
    """All the images are new, in another folder. So only their groups say which side they are on."""
    folder, _, test = files_of(THIRD, "groups")
    rows = [line.split(",") for line in (folder / "table.csv").read_text().splitlines()[1:]]
    for number, (file, *_) in enumerate(rows):
        Image.open(folder / file).transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"{number}.png")
    tested, trained = ([(f"{i}.png", *r[1:]) for i, r in enumerate(rows) if (r[0] in test) == x] for x in (True, False))

    words = model_of(THIRD, "groups", tmp_path / "run"), "--mode", "knn", "--data"
    table = write_table(tmp_path / "a.csv", "path,label,group", trained)
    assert "too few items to test on" in refusal(call, linear_eval, *words, table, *HARDWARE)
    result = evaluate(*words, write_table(tmp_path / "b.csv", "path,label,group", tested + trained[::4]))
    assert (result["n_train"], result["n_test"]) == (len(trained[::4]), len(test))
