import json
import logging

import pytest
import torch

import linear_eval

from helpers import call, run, write_images, write_sounds


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """48 training and 15 test images of three colours, small enough to be held in memory.

    Even an untrained network tells them apart. So an accuracy on them shows that labels stay with their images and that
    a classifier fits, and never that a method has learnt: the bundled sample is for that.
    """
    folder = tmp_path_factory.mktemp("images")
    write_images(folder / "train", 16)
    write_images(folder / "test", 5, seed=1)
    return folder


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """The same with mixed sizes, so that they stream."""
    folder = tmp_path_factory.mktemp("photos")
    write_images(folder / "train", 16, mixed_sizes=True)
    write_images(folder / "test", 5, mixed_sizes=True, seed=1)
    return folder


@pytest.fixture(scope="session")
def sounds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    write_sounds(folder / "train", 24)
    write_sounds(folder / "test", 5, seed=1)
    return folder


@pytest.fixture
def data(request, method):
    """What `method` trains on."""
    return request.getfixturevalue("sounds" if method == "cpc" else "images")


@pytest.fixture
def evaluate(capsys):
    """What linear_eval.py --json prints."""

    def result(*words):
        capsys.readouterr()
        call(linear_eval, *words, "--json", "--workers", 0, "--device", "cpu")
        return json.loads(capsys.readouterr().out)

    return result


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, images):
    out = tmp_path_factory.mktemp("run")
    run("simclr", images, out)
    return out / "checkpoint.pt"


@pytest.fixture(autouse=True)
def own_log_handlers(monkeypatch):
    """A test that imports a copy of the package adds a handler, which would double every later test's messages."""
    logger = logging.getLogger("twoview")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
