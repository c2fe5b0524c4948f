"""examples/tutorial.ipynb in a real kernel, and examples/minimal.py under torchrun."""

import json

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from examples import minimal

from helpers import ENVIRONMENT, ROOT, in_float64, relative_error, torchrun

TUTORIAL = ROOT / "examples" / "tutorial.ipynb"
A_SMALLER_SAMPLE = """
import numpy
numpy.load = lambda path, load=numpy.load: load("few.npz" if "sample.npz" in str(path) else path)
"""
STOP_BUTTON = """
import os, signal
def pressing(x, calls=iter(range(10**6))):
    if next(calls) == 500:
        os.kill(os.getpid(), signal.SIGINT)
    return x
stopped = twoview.pretrain(torch.rand(64, 3, 8, 8), transform=pressing, batch_size=32, max_steps=500, workers=0)
assert not stopped.finished
"""


@pytest.fixture
def few(tmp_path):
    """The first images of the bundled sample."""
    with np.load(ROOT / "assets" / "sample.npz") as sample:
        np.savez(tmp_path / "few.npz", **{name: sample[name][: 300 if "train" in name else 100] for name in sample})
    return tmp_path / "few.npz"


def test_it_is_kept_with_its_outputs_and_is_small():
    outputs = [output for cell in json.loads(TUTORIAL.read_bytes())["cells"] for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 5
    assert not any(output["output_type"] == "error" for output in outputs) and TUTORIAL.stat().st_size < 400_000


@pytest.mark.slow
def test_a_short_form_runs_with_a_progress_bar_and_a_stop_button(few, tmp_path):
    nbclient, nbformat, _ = map(pytest.importorskip, ("nbclient", "nbformat", "matplotlib"))
    notebook = nbformat.read(TUTORIAL, 4)
    (settings,) = [cell for cell in notebook.cells if cell.source.startswith("LOOP_STEPS")]
    settings.source = "LOOP_STEPS, STEPS, MAP_STEPS, DRAWS = 2, 4, 3, 1"
    for cell in notebook.cells:
        cell.source = cell.source.replace("for step in range(60)", "for step in range(3)")  # of BYOL
    first, last = map(nbformat.v4.new_code_cell, (A_SMALLER_SAMPLE, STOP_BUTTON))
    notebook.cells = [first, *notebook.cells, last]
    client = nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}})
    messages, process = [], client.process_message
    client.process_message = lambda message, *more: messages.append(message["content"]) or process(message, *more)
    client.execute(env=ENVIRONMENT | {"PYTHONPATH": str(ROOT)})
    assert any("training:" in message.get("data", {}).get("text/plain", "") for message in messages)
    assert not any(message.get("name") == "stderr" and "\r" in message["text"] for message in messages)
    assert sum("image/png" in message.get("data", {}) for message in messages) >= 5


IN_FLOAT64 = """
import os, sys, torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from examples import minimal

def save_weights(optimizer, *_):
    torch.save(dict(enumerate(optimizer.param_groups[0]["params"])), os.environ["RANK"] + ".pt")

os.chdir(sys.argv[1])
torch.set_default_dtype(torch.float64)
register_optimizer_step_post_hook(save_weights)
minimal.main("moco", 2, "few.npz")
"""


@pytest.mark.slow
def test_the_minimal_example_trains_two_processes_to_the_weights_of_one(few, tmp_path, capsys, monkeypatch):
    """With MoCo, whose groups of batch norm are the same in both."""
    (script := tmp_path / "in_float64.py").write_text(IN_FLOAT64)
    said = torchrun(2, script, tmp_path, environment=ENVIRONMENT | {"PYTHONPATH": str(ROOT)}).stdout

    optimizers = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # as for those processes
    with in_float64(), register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        minimal.main("moco", 2, str(few))
    alone = dict(enumerate(optimizers[-1].param_groups[0]["params"]))
    assert all(relative_error(torch.load(tmp_path / f"{rank}.pt"), alone) < 1e-9 for rank in range(2))
    assert len(said.splitlines()) == len(capsys.readouterr().out.splitlines())  # only the first process prints
