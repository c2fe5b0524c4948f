"""Workers that are spawned, as on macOS and Windows and from Python 3.14, and not forked."""

import multiprocessing

import numpy as np
import pytest

import export

from helpers import assert_identical, call, run


@pytest.fixture(autouse=True)
def spawn():
    before = multiprocessing.get_start_method()
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def test_labelled_files_train_the_same_weights_and_the_same_online_probe(photos, tmp_path):
    alone, spawned = (run("simclr", photos, tmp_path / str(n), "--max-steps", 6, "--workers", n) for n in (0, 1))
    assert_identical(spawned["model"], alone["model"])
    assert_identical(spawned["probe"]["weight"], alone["probe"]["weight"])


@pytest.mark.slow
def test_evaluation_reads_the_same_images(checkpoint, photos, tmp_path):
    for n in 0, 1:  # at this size, the files are two jobs
        words = ["--data", photos, "--image-size", 200, "--workers", n, "--device", "cpu"]
        call(export, checkpoint, *words, "--embeddings", tmp_path / f"{n}.npz")
    np.testing.assert_array_equal(*(np.load(tmp_path / f"{n}.npz")["embeddings"] for n in (0, 1)))
