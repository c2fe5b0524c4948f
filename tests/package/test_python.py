"""twoview.load, as a program uses it."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

import export
import linear_eval
import twoview

from helpers import COLOURS, ROOT, call, garments, run
from signals_data import Network, Signals, mask


@pytest.fixture(scope="module")
def classifier(checkpoint, photos, tmp_path_factory):
    path = tmp_path_factory.mktemp("python") / "classifier.pt"
    call(linear_eval, checkpoint, "--data", photos, "--save", path, "--workers", 0)
    return path


def test_paths_images_and_arrays_of_any_size_give_what_export_gives(checkpoint, photos, tmp_path):
    call(export, checkpoint, "--embeddings", tmp_path / "e.npz", "--data", photos, "--device", "cpu")
    exported, model = np.load(tmp_path / "e.npz"), twoview.load(checkpoint.parent, device="cpu")
    paths = [photos / path for path in exported["paths"]] * 2  # more than one batch
    decoded = [Image.open(path).convert("RGBA") for path in paths]
    for images in paths, np.array(list(map(str, paths))), iter(decoded), [np.asarray(p)[:, :, :3] for p in decoded]:
        np.testing.assert_allclose(model.embed(images), np.tile(exported["embeddings"], (2, 1)), atol=1e-5)
    for one in paths[0], str(paths[0]), decoded[0], np.asarray(decoded[0])[:, :, :3]:
        np.testing.assert_allclose(model.embed(one), exported["embeddings"][:1], atol=1e-5)
    assert model.embed([]).shape == (0, 256)


def test_a_classifier_and_its_export_predict_names(classifier, tmp_path):
    call(export, classifier, "--weights", tmp_path / "weights.pt")
    stack = np.array([np.full((40, 50, 3), colour, np.uint8) for colour in COLOURS.values()])
    for source in classifier, tmp_path / "weights.pt":
        assert twoview.load(source).predict(stack) == list(COLOURS)


def test_the_readmes_lines(classifier, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "classifier.pt").write_bytes(classifier.read_bytes())
    for name, colour in ("a.jpg", "red"), ("b.png", "blue"):
        Image.open(photos / "test" / colour / "0.png").save(name)
    pages = (ROOT / "README.md").read_text("utf-8") + (ROOT / "docs" / "python.md").read_text("utf-8")
    training, *others = re.findall(r"```python\n(.*?)```", pages, re.DOTALL)
    (loading,) = (code for code in others if "twoview.load(" in code)
    exec(training, names := dict(data=Signals(), my_network=Network(), my_transform=mask))
    assert names["vectors"].shape == (60, 32) and names["accuracy"] > 100 / 3 and training.count("\n") <= 5
    assert twoview.evaluate(names["model"], Signals(300, seed=1), workers=0)["top1"] > 80  # 12 test items are too few
    exec(loading, names)
    assert names["vectors"].shape == (2, 256) and names["names"] == ["red", "blue"]


def test_audio_is_embedded_as_export_does_it(sounds, tmp_path):
    run("cpc", sounds, tmp_path, "--max-steps", 1)
    call(export, tmp_path, "--embeddings", tmp_path / "e.npz", "--data", sounds / "test", "--device", "cpu")
    exported = np.load(tmp_path / "e.npz")
    ours = twoview.load(tmp_path, device="cpu").embed([sounds / "test" / path for path in exported["paths"]])
    np.testing.assert_allclose(ours, exported["embeddings"], atol=1e-5)


def test_loading_leaves_the_programs_random_numbers_alone(checkpoint):
    before = torch.get_rng_state()
    twoview.load(checkpoint)
    assert torch.equal(torch.get_rng_state(), before)


def test_mistakes_are_ordinary_exceptions(checkpoint, tmp_path):
    model = twoview.load(checkpoint)
    for action, argument, named in [
        (twoview.load, tmp_path / "missing.pt", "missing.pt"),
        (model.embed, [tmp_path / "missing.jpg"], "missing.jpg"),
        (model.embed, [np.full((8, 8, 3), 200.0)], "float64"),
        (model.embed, np.zeros((3, 8, 8), np.uint8), "three gray"),
        (model.predict, [np.zeros((8, 8, 3), np.uint8)], "no classifier"),
    ]:
        with pytest.raises(twoview.UserError, match=named) as caught:
            action(argument)
        assert not isinstance(caught.value, SystemExit)


def test_what_people_have_in_hand(classifier, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(classifier.parent))
    model, paths = twoview.load("~/classifier.pt", device="cpu"), sorted((photos / "test").rglob("*.png"))
    expected = model.probabilities(paths)

    class Series(list):
        """As in pandas: it is iterable, and has one dimension."""

        ndim = 1

    for images in photos / "test", Series(map(str, paths)):
        np.testing.assert_array_equal(model.probabilities(images), expected)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_array_equal(model.probabilities(paths), expected)
    gray = garments(0)[0]
    np.testing.assert_array_equal(model.embed(gray), model.embed(np.dstack([gray] * 3)))


def test_embedding_refuses_values_in_other_units_than_the_model_found(tmp_path):
    values = garments(0)[:20].astype("u2")
    model = twoview.pretrain(3 * values, batch_size=8, max_steps=1, out=tmp_path, workers=0, device="cpu")
    with pytest.raises(twoview.UserError, match="mostly outside the model's pixel range"):
        model.embed(30_000 + 60 * values)
    told = twoview.load(tmp_path, pixel_range=(30_000, 45_300), device="cpu")
    np.testing.assert_allclose(told.embed(30_000 + 60 * values), model.embed(3 * values), atol=1e-5)
    assert not told.config.found_pixel_range


def test_load_checks_its_keywords_and_a_teacher_keeps_the_size_that_it_was_loaded_at(checkpoint, images, tmp_path):
    for size in -3, 32.5:
        with pytest.raises(twoview.UserError, match="image_size"):
            twoview.load(checkpoint, image_size=size)
    teacher, image = twoview.load(checkpoint, image_size=12), garments(0)[0]
    np.testing.assert_array_equal(teacher.embed((image, "shirt")), teacher.embed(image))
    few = images / "train" / "red"
    twoview.pretrain(few, teacher=teacher, recipe="quick", batch_size=8, max_steps=1, out=tmp_path, workers=0)
    assert twoview.load(tmp_path / "teacher.pt").config.eval_size == 12
