"""A program with its own process group, on two nodes of one process: on_two_nodes.py FOLDER PORT.

Each node works in FOLDER/RANK, and only the first has the run `teacher`. What it finds goes into found.json there.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.distributed as dist

import train
import twoview
import utils
from methods.distill import Distill
from twoview import console, distributed

from helpers import flags, refusal, stop_at


def main(rank, folder):
    os.chdir(folder / str(rank))
    os.environ.update(GROUP_RANK=str(rank))
    images, found = folder / "images", {}

    dist.init_process_group("gloo", f"file://{folder / 'store'}", rank=rank, world_size=2)
    dist.barrier()
    theirs, set_targets = dist.group.WORLD, Distill.set_targets

    def noting(model, features):
        maps = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
        spans = ((*(int(x, 16) for x in words[0].split("-")), words[5:6]) for words in maps)
        found["file of the targets"] = next(name for start, end, name in spans if start <= features.data_ptr() < end)
        torch.save(features.clone(), "targets.pt")
        set_targets(model, features)

    def in_our_group(collective):
        """The program's may be NCCL's, which takes nothing from the CPU, and has a short timeout."""

        def checked(*args):
            assert isinstance(args[-1], dist.ProcessGroup) and args[-1] is not theirs
            return collective(*args)

        return checked

    with (
        mock.patch.object(Distill, "set_targets", noting),
        mock.patch.object(dist, "all_gather_object", in_our_group(dist.all_gather_object)),
        mock.patch.object(dist, "broadcast_object_list", in_our_group(dist.broadcast_object_list)),
    ):
        sources = {"teacher": "teacher", "init": "teacher", "like": "teacher"}
        model = twoview.pretrain(images, out="student", device="cpu", workers=0, eval_every=0, **sources)
    if rank == 1:  # alone
        found["accuracy"] = twoview.evaluate(model, mode="knn", workers=0)["top1"]
    os.environ.update(GROUP_RANK="0")
    with console.call(is_from_python=True), utils.processes(torch.device("cpu")):
        found["on one node and one GPU"] = refusal(distributed.check_own_devices, torch.device("cuda", 0))
    found["its group stays"] = dist.group.WORLD is theirs and len(dist.distributed_c10d._world.pg_map) == 1
    dist.destroy_process_group()

    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[2])
    with stop_at(2, signal.SIGTERM, is_slow=True), suppress(SystemExit):
        train.main(flags("simclr", images, "stopped"))
    found["a stopped command leaves its group"] = not dist.is_initialized()
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
