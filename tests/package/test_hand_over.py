"""What was asked decides between the flat program and the package, and the two agree wherever both can serve."""

import pytest

import compare
import train
import twoview
from recipes import RECIPES

from helpers import assert_identical, call, metrics, run, slow, stop_at

THROUGH_THE_PACKAGE = "--cache-gb", 0


@pytest.mark.parametrize(
    ("method", "data"), [("simclr", "sample"), slow("moco", "sample"), slow("dino", "sample"), ("byol", "photos")]
)
def test_both_routes_give_the_same_weights_state_and_figures(method, data, photos, tmp_path, evaluate):
    data, words = f"imagefolder:{photos}" if data == "photos" else data, ["--eval-every", 1, "--resume"]
    flat = run(method, data, tmp_path / "flat", *words)
    package = run(method, data, tmp_path / "package", *words, *THROUGH_THE_PACKAGE)
    with stop_at(2), pytest.raises(SystemExit):
        run(method, data, tmp_path / "both", *words)
    both = run(method, data, tmp_path / "both", *words, *THROUGH_THE_PACKAGE)
    assert "seen" in package and "seen" in both and "seen" not in flat
    for other in package, both:
        assert_identical(*((x["model"], x["optimizer"]["state"], x["probe"]["weight"]) for x in (other, flat)))
        assert all(other[key] == flat[key] for key in ("data_fingerprint", "monitor", "code", "schedule"))
    assert metrics(tmp_path / "flat")[-1]["knn_top1"] == metrics(tmp_path / "package")[-1]["knn_top1"]


@pytest.mark.slow
def test_runs_of_both_routes_share_a_row_and_a_column(tmp_path, evaluate, capsys):
    for seed, more in enumerate([(), THROUGH_THE_PACKAGE]):
        run("simclr", "sample", tmp_path / str(seed), "--seed", seed, *more)
        evaluate(tmp_path / str(seed), "--mode", "knn", *more)
    call(compare, tmp_path / "0", tmp_path / "1")
    header, _, row = capsys.readouterr().out.split("\n\n")[0].splitlines()
    assert header.count("knn") == 1 and "| 0, 1 |" in row and " of 2" not in row


def test_the_package_knows_what_a_flat_run_has_seen(photos, tmp_path, capsys):
    run("simclr", "sample", tmp_path / "sample", "--max-steps", 1)
    twoview.evaluate(tmp_path / "sample", mode="knn", folds=2, image_size=8, workers=0)
    assert "trained on some of these images" in capsys.readouterr().err
    run("simclr", f"imagefolder:{photos}", tmp_path / "folder", "--max-steps", 1)
    twoview.evaluate(tmp_path / "folder", photos / "train", mode="knn", workers=0)
    assert "some may be among those held out" in capsys.readouterr().err


@pytest.mark.parametrize("named", [{"micro_batch_size": 8}, {"optimizer": "lamb"}, {"prototypes": 9}], ids=str)
def test_a_recipe_may_name_the_settings_of_the_package_or_of_a_relative(named, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, ("quick", "simclr"), RECIPES["quick", "simclr"] | named)
    saved = run("simclr", "sample", tmp_path, "--max-steps", 1)
    assert named.items() <= saved["config"].items() and ("betas" in saved["optimizer"]["param_groups"][0]) == (
        "optimizer" in named
    )


def test_a_sweep_may_give_a_method_another_relatives_flag(tmp_path, capsys):
    assert "prototypes" not in run("simclr", "sample", tmp_path, "--max-steps", 1, "--prototypes", 9)["config"]
    assert "--prototypes is not a setting of simclr" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "shown", "hidden"),
    [(["--method", "dino", "--help"], "--prototypes", "--holdout"), (["--help-all"], "--holdout", "--help-all the")],
)
def test_the_other_flags_are_where_the_help_says(words, shown, hidden, capsys):
    with pytest.raises(SystemExit, match="0"):
        train.main(words)
    said = capsys.readouterr().out
    assert shown in said and hidden not in said
