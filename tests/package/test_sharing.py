"""Several processes share an evaluation, and one of eight spares its host."""

import json
import subprocess
import sys

import pytest
import torch

import export
import linear_eval
import twoview

from evaluating import watched
from helpers import ENVIRONMENT, ROOT, call, in_float64, refusal, run, torchrun, write_images

MODES = ["linear", "knn", "sgd --epochs 4", "finetune --epochs 1 --lr 0.001 0.01"]
JOBS = [f"{route} {mode}" for route in ("flat", "package") for mode in MODES] + ["package linear --folds 3"]
HARDWARE = ["--device", "cpu", "--precision", "fp32", "--workers", "0", "--json"]


@pytest.fixture(scope="module")
def together(tmp_path_factory):
    """Each job's words, what the two processes found, and what they printed. The shards are of 20 and 19, and so on."""
    root = tmp_path_factory.mktemp("sharing")
    write_images(root / "data" / "train", 13, mixed_sizes=True)
    write_images(root / "data" / "test", 5, mixed_sizes=True, seed=1)
    with in_float64():
        for route, data in ("flat", f"imagefolder:{root / 'data'}"), ("package", root / "data"):
            run("simclr", data, root / route, "--image-size", 12)
    jobs = [[str(root / route), "--mode", *mode, *HARDWARE] for route, *mode in map(str.split, JOBS)]
    jobs = [words + ["--cache-gb", "0"] * ("package" in job) for job, words in zip(JOBS, jobs, strict=True)]
    outputs = ["--save", str(root / "tuned.pt"), "--neighbours", str(root / "near.png")]
    (root / "jobs.json").write_text(json.dumps([*jobs[:7], jobs[7] + outputs, jobs[8]]))
    printed = torchrun(2, ROOT / "tests" / "evaluating.py", root / "jobs.json").stdout.splitlines()
    return root, jobs, [json.loads((root / f"found{rank}.json").read_text()) for rank in (0, 1)], printed


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(JOBS)), ids=JOBS)
def test_two_processes_share_the_images_and_print_one_processs_result_once(number, together, capsys):
    _, jobs, found, printed = together
    alone, result = watched(linear_eval.main, jobs[number]), json.loads(printed[number])
    for mine in found[0][number], found[1][number]:
        torch.testing.assert_close(
            *(torch.tensor(x["scores"], dtype=float) for x in (mine, alone)), rtol=1e-6, atol=1e-8
        )
        assert mine["queries"] <= 0.6 * alone["queries"]
    assert 0 < found[1][number]["images"] <= 0.6 * alone["images"]
    assert found[0][number]["images"] <= 0.6 * alone["images"]
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert len(printed) == len(JOBS) and all(result[key] == expected[key] for key in ("top1", "chosen", "settings"))


@pytest.mark.slow
def test_the_first_process_writes_the_files_and_a_call_from_python_acts_alone(together):
    root, _, found, _ = together
    assert twoview.load(root / "tuned.pt").predict(root / "data" / "test" / "red") == ["red"] * 5
    assert (root / "near.png").exists() and found[1][-1][
        "images"
    ] == 39 + 9 + 15  # a step, the held-out fifth, the test


def test_an_export_under_torchrun_is_refused(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "not with torchrun" in refusal(call, export, checkpoint, "--weights", tmp_path / "w.pt")


WHOLE_GRAPHS = """
import functools, sys, torch
from benchmarks import one_rank
torch.compile = functools.partial(torch.compile, backend="eager", fullgraph=True)
one_rank.ROUND = 6
one_rank.main(*sys.argv[1:])
"""


def counts_of_a_rank(*words):
    command = [sys.executable, "-c", WHOLE_GRAPHS, str(ROOT), *words]
    done = subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, input="", capture_output=True, text=True, check=True)
    return next(json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))


@pytest.mark.slow
@pytest.mark.parametrize(("method", "networks", "losses"), [("simclr", 2, 1), ("moco", 8, 2), ("byol", 10, 2)])
def test_one_of_eight_ranks_never_waits_and_calls_one_graph_for_each_network(method, networks, losses):
    counts = counts_of_a_rank("ours", "--method", method, "--compile")
    assert (counts["waits"], counts["graphs"]) == (0, networks + losses + 2 * 2)  # a view's crop, and its colours


@pytest.mark.slow
def test_batch_norm_takes_one_all_reduce_each_way_where_torchs_waits_three_times():
    ours, theirs = counts_of_a_rank("ours"), counts_of_a_rank("torch")
    assert (ours["waits"], theirs["waits"]) == (0, 3 * 23) and ours["all-reduces"] == theirs["all-reduces"] + 23
