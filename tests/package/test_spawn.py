"""Workers that are spawned, as on macOS and Windows and from Python 3.14, and not forked."""

import multiprocessing
import sys

import numpy as np
import pytest

import export

import signals_data
from helpers import assert_identical, call, in_float64, refusal, run


@pytest.fixture(autouse=True)
def spawn():
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.slow
def test_labelled_files_train_the_same_weights_and_the_same_online_probe(photos, tmp_path):
    alone, spawned = (run("simclr", photos, tmp_path / str(n), "--max-steps", 6, "--workers", n) for n in (0, 1))
    assert_identical(spawned["model"], alone["model"])
    assert_identical(spawned["probe"]["weight"], alone["probe"]["weight"])


@pytest.mark.slow
def test_evaluation_reads_the_same_images(checkpoint, photos, tmp_path):
    for n in 0, 1:  # at this size, the files are several jobs
        words = ["--data", photos, "--image-size", 200, "--workers", n, "--cache-gb", 0, "--device", "cpu"]
        call(export, checkpoint, *words, "--embeddings", tmp_path / f"{n}.npz")
    np.testing.assert_array_equal(*(np.load(tmp_path / f"{n}.npz")["embeddings"] for n in (0, 1)))


@pytest.mark.slow
def test_the_users_transform_gives_the_same_weights_in_float64(tmp_path):
    with in_float64():
        alone, spawned = (signals_data.train(tmp_path / str(n), workers=n).backbone.state_dict() for n in (0, 1))
    assert_identical(spawned, alone)


def test_what_a_worker_cannot_import_gets_no_workers_or_a_clear_error(tmp_path, monkeypatch):
    assert signals_data.train(tmp_path / "a", transform=lambda x: x, workers=None).finished
    assert "workers=0" in refusal(lambda: signals_data.train(tmp_path / "b", transform=lambda x: x, workers=2))
    monkeypatch.setattr(signals_data.mask, "__module__", "__main__")
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    assert "from a notebook" in refusal(lambda: signals_data.train(tmp_path / "b", workers=2))
