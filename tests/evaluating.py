"""What test_sharing.py runs under torchrun: evaluating.py JOBS.json, where JOBS is a list of linear_eval.py's words."""

import json
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import linear_eval
import networks
import twoview
import utils

from helpers import in_float64


def watched(action, *arguments):
    """The images that the backbone took in this process, the queries that it voted on, and the test items' scores."""
    counts, scores = {"images": 0, "queries": 0}, []
    forward, knn_scores, result_of = networks.ImageBackbone.forward, linear_eval.knn_scores, linear_eval.result_of

    def counting(name, place, function):
        return lambda *args, **more: counts.update({name: counts[name] + len(args[place])}) or function(*args, **more)

    with (
        in_float64(),
        mock.patch("twoview.evaluation.features.frozen_batch_size", return_value=1),  # so that none is padded
        mock.patch.object(networks.ImageBackbone, "forward", counting("images", 1, forward)),
        mock.patch.object(linear_eval, "knn_scores", counting("queries", 0, knn_scores)),
        mock.patch.object(linear_eval, "result_of", lambda *args: scores.append(args[3].tolist()) or result_of(*args)),
    ):
        action(*arguments)
    return counts | {"scores": scores[0]}


if __name__ == "__main__":
    jobs = json.loads((path := Path(sys.argv[1])).read_text())
    found = [watched(linear_eval.main, words) for words in jobs]
    with utils.processes(torch.device("cpu")):
        if (rank := utils.rank()) == 1:  # a call that waited for the other process would never end
            found.append(watched(lambda: twoview.evaluate(jobs[0][0], mode="sgd", epochs=1, workers=0, cache_gb=0)))
        utils.gather_objects(None)
    path.with_name(f"found{rank}.json").write_text(json.dumps(found))
