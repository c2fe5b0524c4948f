import numpy as np
import pytest

from helpers import ROOT


@pytest.fixture(scope="session")
def few(tmp_path_factory):
    """The first 48 training and 30 test images of the bundled sample's trousers, sandals and bags, as FILE.npz."""
    with np.load(ROOT / "assets" / "sample.npz") as sample:
        arrays = {"classes": sample["classes"][[1, 5, 8]]}
        for split, count in ("train", 16), ("test", 10):
            images, labels = sample[f"{split}_images"], sample[f"{split}_labels"]
            arrays[f"{split}_images"] = np.concatenate([images[labels == label][:count] for label in (1, 5, 8)])
            arrays[f"{split}_labels"] = np.arange(3).repeat(count)
    np.savez(path := tmp_path_factory.mktemp("data") / "few.npz", **arrays)
    return path


@pytest.fixture(autouse=True)
def never_handed_over(monkeypatch):
    monkeypatch.setattr("utils.check_package", lambda asked_for: pytest.fail(f"{asked_for} went to the package"))
