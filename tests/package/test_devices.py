"""Whole commands and calls on an imitated GPU, which refuses any tensor in the wrong place."""

import json
import subprocess
import sys

import pytest

from helpers import ENVIRONMENT, ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("device")
    words = [sys.executable, ROOT / "tests" / "on_imitated_gpu.py", folder]
    done = subprocess.run(words, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "found.json").read_text())


def test_a_step_there_is_the_cpus(found):
    assert found["error"] < 1e-4


def test_there_is_nothing_that_apples_gpu_lacks_or_gets_wrong(found):
    assert not [event for event in found["all"] if event[0] in ("float64", "strided batch norm")]


def test_no_step_waits_for_the_device(found):
    """`to_device` and the loader copy without a wait."""
    kinds, places = zip(*found["steps"], strict=True)
    assert set(kinds) == {"copy"} and all(place.startswith(("augment.py:to_device", "workers.py")) for place in places)


def test_the_imitation_notices_each_fault():
    program = """
import pytest, torch, imitated_gpu
with imitated_gpu.Rules(), torch.autograd.set_multithreading_enabled(False):
    x = torch.ones(2, 2, 2, 2).to(imitated_gpu.DEVICE)
    for wrong in x.numpy, lambda: x + torch.ones(2):
        pytest.raises((TypeError, RuntimeError), wrong)
    torch.nn.BatchNorm2d(2).to(x.device)(x.transpose(1, 3)).sum().backward()
    x.double().sum().item()
print(sorted({kind for kind, _ in imitated_gpu.EVENTS}))
"""
    said = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT / "tests", env=ENVIRONMENT, text=True)
    assert said == "['copy', 'float64', 'read', 'strided batch norm']\n"
