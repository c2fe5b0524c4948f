"""linear_eval.py, and the classifiers under it."""

import re
import shutil

import pytest
import torch
import torchvision
from PIL import Image

import export
import linear_eval
import twoview
from twoview.evaluation import scoring

from helpers import COLOURS, assert_identical, call, garments, refusal, run, save_image, slow

FINETUNE = ["finetune", "--epochs", 1, "--image-size", 8, "--lr", 1e-3]


@pytest.mark.parametrize("mode", [["linear"], ["knn"], FINETUNE], ids=lambda m: m[0])
def test_each_mode_tells_three_colours_apart(mode, checkpoint, evaluate):
    result = evaluate(checkpoint, "--mode", *mode)
    assert (result["n_train"], result["n_test"]) == (48, 15)
    assert result["top1"] > 90 and list(result["per_class"]) == list(COLOURS)


@pytest.mark.parametrize("mode", [["linear"], slow([*FINETUNE, 1e-2])], ids=lambda m: m[0])
def test_permuting_the_test_labels_changes_nothing_that_is_chosen(mode, checkpoint, images, tmp_path, evaluate):
    swapped = shutil.copytree(images, tmp_path / "swapped")
    for old, new in ("red", "was-red"), ("blue", "red"), ("was-red", "blue"):
        (swapped / "test" / old).rename(swapped / "test" / new)
    true, false = (
        evaluate(checkpoint, "--data", d, "--save", tmp_path / f"{d.name}.pt", "--mode", *mode)
        for d in (images, swapped)
    )
    assert true["chosen"] == false["chosen"] and false["top1"] < true["top1"]
    assert_identical(*(torch.load(tmp_path / f"{d.name}.pt")["head"] for d in (images, swapped)))


@pytest.mark.slow
def test_the_probe_leaves_the_backbone_as_it_was_and_fine_tuning_does_not(checkpoint, tmp_path, evaluate):
    evaluate(checkpoint, "--save", tmp_path / "probe.pt")
    evaluate(checkpoint, "--save", tmp_path / "tuned.pt", "--mode", *FINETUNE)
    paths = checkpoint, tmp_path / "probe.pt", tmp_path / "tuned.pt"
    before, probed, tuned = (twoview.load(path).backbone.state_dict() for path in paths)
    assert_identical(probed, before)
    assert not any(torch.equal(tuned[name], before[name]) for name in before)


def test_random_init_is_the_network_that_the_run_began_with(images, tmp_path, evaluate):
    barely_trained = run("moco", images, tmp_path, "--lr", 1e-12, "--seed", 7, "--max-steps", 1)["model"]
    evaluate(tmp_path / "checkpoint.pt", "--random-init", "--label-fraction", 0.1, "--save", tmp_path / "untrained.pt")
    untrained, key = torch.load(tmp_path / "untrained.pt")["model"], "encoder.backbone.layer2.0.weight"
    torch.testing.assert_close(untrained[key], barely_trained[key])
    assert untrained["encoder.backbone.layer1.1.num_batches_tracked"] == 0


@pytest.mark.parametrize(("fraction", "n_train"), [(0.25, 12), (0.001, 3)])
def test_a_label_fraction_keeps_every_class(fraction, n_train, checkpoint, evaluate):
    result = evaluate(checkpoint, "--label-fraction", fraction)
    assert (result["n_train"], result["n_test"]) == (n_train, 15) and min(result["per_class"].values()) > 50


@pytest.mark.slow
def test_streamed_broken_files_shift_no_label_and_neighbours_share_a_class(checkpoint, photos, tmp_path, evaluate):
    folder = shutil.copytree(photos, tmp_path / "photos")
    for part in "train", "test":
        (folder / part / "green" / "3.png").write_bytes(b"")
    result = evaluate(checkpoint, "--data", folder, "--neighbours", tmp_path / "neighbours.png")
    assert (result["n_train"], result["n_test"], result["top1"]) == (47, 14, 100)
    tiles = Image.open(tmp_path / "neighbours.png").resize((9, 10), Image.Resampling.BOX)
    colours = torchvision.transforms.functional.pil_to_tensor(tiles).argmax(dim=0)
    assert (colours[:, 1] == colours[:, 0]).all() and len(colours[:, 0].unique()) > 1


@pytest.mark.slow
def test_torchvision_weights_serve_as_a_baseline(images, tmp_path, evaluate):
    torch.save(torchvision.models.resnet18().state_dict(), path := tmp_path / "resnet.pt")
    assert evaluate(path, "--data", images, "--image-size", 32, "--label-fraction", 0.2)["top1"] > 80


@pytest.mark.parametrize("holdout", [0, slow(0.2)])
def test_test_images_that_pre_training_saw_get_a_warning(holdout, images, tmp_path, capsys):
    run("simclr", images / "train", tmp_path, "--holdout", holdout, "--max-steps", 1)
    call(linear_eval, tmp_path, "--mode", "knn", "--workers", 0)  # a run's folder stands for its checkpoint
    assert ("saw these test images" in capsys.readouterr().err) == (holdout == 0)


@pytest.mark.parametrize("mode", [["linear"], slow(["finetune", "--epochs", 1, "--lr", 1e-3])], ids=lambda m: m[0])
def test_audio_is_evaluated_too(mode, sounds, tmp_path, evaluate):
    run("cpc", sounds, tmp_path, "--max-steps", 1)
    assert evaluate(tmp_path / "checkpoint.pt", "--mode", *mode)["top1"] >= 90


def test_bad_input_gets_one_line(checkpoint, images, tmp_path):
    (tmp_path / "text.pt").write_text("not a checkpoint")
    for words, named in [
        ([tmp_path / "text.pt"], "damaged"),
        ([tmp_path / "missing.pt"], "no file"),
        ([checkpoint, "--data", images / "train" / "red"], "no labels"),
        ([checkpoint, "--label-fraction", 0], "--label-fraction"),
        ([checkpoint, "--save", checkpoint], "exists already"),
        ([checkpoint, "--mode", "knn", "--save", tmp_path / "new.pt"], "--mode linear"),
        ([checkpoint, "--epochs", 3], "--mode finetune"),
    ]:
        assert named in refusal(call, linear_eval, *words)


def test_the_report_has_counts_and_the_guess_and_no_top_5_of_three_classes(checkpoint, capsys):
    call(linear_eval, checkpoint, "--mode", "knn")
    said = capsys.readouterr().out
    assert "top-5" not in said and re.search(r"% of 5 +red", said) and "largest class: top-1 33.33%" in said


@pytest.mark.slow
def test_ten_epochs_of_few_labels_are_enough_steps_to_learn_and_the_probe_stands_beside(checkpoint, tmp_path, evaluate):
    for label in 4, 5, 8:
        for i, pixels in enumerate(garments(label)[:46]):
            save_image(tmp_path / ("train" if i < 16 else "test") / str(label) / f"{i}.png", pixels)
    result = evaluate(
        checkpoint, "--data", tmp_path, "--mode", "finetune", "--epochs", 10, "--lr", 1e-3, "--image-size", 16
    )
    assert (
        result["top1"] > 80
        and result["probe_top1"] == evaluate(checkpoint, "--data", tmp_path, "--image-size", 16)["top1"]
    )


def test_fine_tuning_below_the_probe_says_so(checkpoint, evaluate, capsys):
    scoring.report(evaluate(checkpoint, "--mode", "knn") | {"top1": 60, "probe_top1": 72})
    assert "top-1 72.00%, so fine-tuning did worse" in capsys.readouterr().out


@pytest.mark.slow
def test_a_diverged_network_wins_no_search_and_is_never_saved_or_served(checkpoint, images, tmp_path, evaluate):
    words = [checkpoint, "--mode", "finetune", "--epochs", 1, "--image-size", 8, "--lr", 1e12]
    assert evaluate(*words, 1e-3)["chosen"] == {"lr": 1e-3}
    assert "not finite" in refusal(call, linear_eval, *words, "--save", tmp_path / "c.pt")
    saved = torch.load(checkpoint)
    saved["model"] = {key: x * 1e12 if key.endswith("0.weight") else x for key, x in saved["model"].items()}
    torch.save(saved, tmp_path / "diverged.pt")
    assert "not finite" in refusal(
        call, export, tmp_path / "diverged.pt", "--embeddings", tmp_path / "e.npz", "--data", images
    )
    assert "not finite" in refusal(twoview.load(tmp_path / "diverged.pt").embed, images / "test")
    assert [path.name for path in tmp_path.iterdir()] == ["diverged.pt"]


@pytest.mark.slow
def test_fine_tuning_on_few_labels_says_how_long_it_really_trains(checkpoint, capsys):
    """Each of two folds has one batch of labels, so an epoch is stretched to 20 passes."""
    call(linear_eval, checkpoint, "--mode", *FINETUNE, "--folds", 2, "--workers", 0)
    (line,) = re.findall("Training for .*", capsys.readouterr().err)
    assert line == "Training for 20 steps, or 20 passes"
