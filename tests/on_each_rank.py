"""What test_processes.py runs on several processes: many small jobs in one launch, as starting processes is slow.

on_each_rank.py JOBS.json, where JOBS maps a run's folder to train.py's flags and a step to stop at, if any.
That is for torchrun. With a number after it, it forks that many processes itself, which share one import of torch.
"""

import json
import os
import signal
import socket
import sys
import time
from contextlib import nullcontext, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import numpy as np
import torch

import losses
import train
import utils
from recipes import RECIPES
from twoview.data.readers import Reader
from twoview.training import full_run

import demanding
import dense
from helpers import refusal, save_image, stop_at


@utils.processes(torch.device("cpu"))
def main(jobs):
    torch.set_default_dtype(torch.float64)
    RECIPES["quick", "demanding"] = demanding.ROW
    RECIPES["quick", "dense"] = dense.ROW
    rank, built, build = utils.rank(), [], full_run.build
    mock.patch("twoview.commands.build", lambda *args: built.append(build(*args)) or built[-1]).start()
    mock.patch("torch.compile", partial(torch.compile, backend="aot_eager")).start()  # needs no C++ compiler

    for out, (words, stop) in json.loads(jobs.read_text()).items():
        last = rank == utils.world_size() - 1  # one process alone gets the signal
        with (
            stop_at(stop, signal.SIGTERM, is_slow=True) if stop and last else nullcontext(),
            suppress(SystemExit) if stop else nullcontext(),
        ):
            train.main(words)
        torch.save(built.pop()[0].state_dict(), Path(out, f"rank{rank}.pt"))

    rows, eye = utils.my_rows(4), torch.eye(4)
    loss = losses.nt_xent(utils.gather(eye[rows]), utils.gather(eye[rows]), 0.5, anchors=rows)
    jobs.with_name(f"loss{rank}.json").write_text(json.dumps(loss.item()))

    # Each process draws its own split of the same images; or has its own folder, as nodes do.
    images, refusals = np.random.default_rng(0).integers(256, size=(40, 8, 8), dtype="u1"), []
    for i in range(40 - 4 * rank):
        save_image(jobs.with_name(f"node{rank}") / f"{i}.png", images[i])
    for data in np.random.default_rng(rank).permutation(images)[:30], jobs.with_name(f"node{rank}"):
        refusals.append(refusal(Reader().read, data))
    jobs.with_name(f"refusals{rank}.json").write_text(json.dumps(refusals))

    def fill_cache():
        """Whether this process had to. It is slow enough for all to try if nothing keeps them apart."""
        if missing := not (cache := jobs.with_name("cache")).exists():
            time.sleep(1)
            cache.touch()
        return missing

    # A download may take longer than the timeout of a training step's collectives.
    torch.distributed.barrier()
    torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3))
    jobs.with_name(f"filled{rank}.json").write_text(json.dumps(utils.in_turns(fill_cache)))


def forked(rank, processes, port, jobs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(processes), LOCAL_WORLD_SIZE=str(processes))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.seed()  # so that no two agree by inheritance
    np.random.seed()
    main(jobs)


if __name__ == "__main__":
    jobs = Path(sys.argv[1])
    if len(sys.argv) == 2:
        main(jobs)
    else:
        with socket.create_server(("127.0.0.1", 0)) as free:
            processes, port = int(sys.argv[2]), free.getsockname()[1]
        torch.multiprocessing.start_processes(forked, (processes, port, jobs), processes, start_method="fork")
