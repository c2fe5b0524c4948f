"""train.py as one of eight ranks, with the others simulated by torch's `fake` process group. rank.py times it.

one_rank.py CHECKOUT ours|torch FLAGS...    # whose batch norm: the checkout's own, or nn.SyncBatchNorm

A rank gets two images of 8 px, and each layer 8 or 16 channels. So the arithmetic costs next to nothing,
and a step's time is about what a GPU's host would spend. After each round it prints a line of JSON, and waits for one.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, record_function
from torch.testing._internal.distributed.fake_pg import FakeStore

ROUND = 100  # steps, of which one is logged
SMALL = "--recipe cifar --batch-size 16 --image-size 8 --hidden-dim 16 --embedding-dim 4 --queue-size 128 --lr 1e-6"
RUN = f"--device cpu --precision fp32 --eval-every 0 --log-every {ROUND} --save-every 1e9 --workers 0"


def patch(owner: Any, name: str, change: Callable[..., Any]) -> None:
    """`change` is called with the original, and then with its arguments."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **options: change(original, *args, **options))


def simulate_the_others() -> None:
    def reduce(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """The fake group returns no result to DistributedDataParallel."""
        dist.all_reduce(bucket.buffer())
        (done := torch.futures.Future[torch.Tensor]()).set_result(bucket.buffer())
        return done

    def with_hook(init: Any, self: Any, *args: Any, **options: Any) -> None:
        init(self, *args, **options)
        self.register_comm_hook(None, reduce)

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    patch(dist, "new_group", lambda new_group, **_: new_group(backend="fake"))
    patch(DistributedDataParallel, "__init__", with_hook)


def narrow_the_resnet() -> None:
    def resnet(get_model: Any, *args: Any, **options: Any) -> nn.Module:
        net = get_model(*args, **options)
        net.fc.in_features //= 32
        return net

    def fewer(channels: int) -> int:
        """With under 8, a strided 1 x 1 convolution's gradient crashes oneDNN on a CPU that has only AVX2."""
        return min(channels, max(8, channels // 32))

    patch(nn.Conv2d, "__init__", lambda init, self, a, b, *x, **y: init(self, fewer(a), fewer(b), *x, **y))
    patch(nn.BatchNorm2d, "__init__", lambda init, self, channels: init(self, fewer(channels)))
    patch(torchvision.models, "get_model", resnet)
    vars(sys.modules["networks"])["Conv2d"] = nn.Conv2d  # as on a GPU, on tiny maps too


def use_torchs_batch_norm() -> None:
    """nn.SyncBatchNorm refuses a CPU, so its five CUDA kernels get stand-ins of about one operation each."""
    kernels = {
        "stats": lambda x, eps: x.new_ones(2, x.shape[1]).unbind(),
        "gather_stats_with_counts": lambda x, *_: x.new_ones(2, x.shape[1]).unbind(),
        "elemt": lambda x, *_: x.tanh(),
        "backward_reduce": lambda x, *_: x.new_zeros(4, x.shape[1]).unbind(),
        "backward_elemt": lambda gradient, *_: gradient.clone(),
    }
    vars(torch).update({f"batch_norm_{name}": kernel for name, kernel in kernels.items()})
    takes_a_cpu = SimpleNamespace(**vars(torch) | {"_C": SimpleNamespace(_get_privateuse1_backend_name=lambda: "cpu")})
    mock.patch("torch.nn.modules.batchnorm.torch", takes_a_cpu).start()
    patch(dist, "all_gather_single", lambda gather, out, *args, **options: gather(out.view(-1), *args, **options))
    patch(DistributedDataParallel, "_passing_sync_batchnorm_handle", lambda *_: None)

    def replace(ours: Any, model: nn.Module, *more: Any) -> None:
        with mock.patch.dict(ours.__globals__, _GlobalBatchNorm=nn.SyncBatchNorm.convert_sync_batchnorm):
            ours(model, *more)

    for module in filter(None, map(sys.modules.get, ["networks", "train", "twoview.batching"])):
        if "global_batch_norm" in vars(module):
            patch(module, "global_batch_norm", replace)
    vars(sys.modules["networks"])["own_statistics"] = lambda model: []  # it too keeps them the same


def counts_of(events: Any) -> dict[str, int]:
    """A wait is any reading of a tensor's values by the host."""
    names = [event.name for event in events]
    items = sum(event.name == "aten::item" and not _inside_an_operation(event) for event in events)
    return {
        "waits": items + names.count("aten::nonzero") + names.count("read"),
        "graphs": sum(name.startswith("Torch-Compiled Region") for name in names),
        "all-reduces": names.count("c10d::allreduce_"),
    }


def _inside_an_operation(event: Any) -> bool:
    """As where a CPU's kernel reads a number that a GPU's would leave on the device."""
    return event.cpu_parent is not None and event.cpu_parent.name.startswith(("aten::_foreach", "aten::_fused"))


def report_each_round() -> None:
    def tolist(x: torch.Tensor, original: Any = torch.Tensor.tolist) -> Any:
        with record_function("read" if x.is_floating_point() else "the poll, which is on the host"):
            return original(x)

    profiler, reads = profile(), mock.patch.object(torch.Tensor, "tolist", tolist)
    counts: dict[str, int] = {}
    start, watching = 0.0, ExitStack()

    def begin_step(original: Any, model: Any, seed: int, step: int, **more: Any) -> None:
        nonlocal start
        if step == ROUND - 3:  # a step that neither logs nor saves
            watching.enter_context(reads)
            watching.enter_context(profiler)
        elif step == ROUND - 2:
            watching.close()
            counts.update(counts_of(profiler.events()))
        elif step and step % ROUND == 0:
            print(json.dumps(counts | {"ms": 1000 * (time.perf_counter() - start) / ROUND}), flush=True)
            if not sys.stdin.readline():
                raise SystemExit
            start = time.perf_counter()
        original(model, seed, step, **more)

    patch(import_module("models").Method, "begin_step", begin_step)


def main(checkout: str, batch_norm: str, *flags: str) -> None:
    sys.path[0] = checkout
    train = import_module("train")
    simulate_the_others()
    narrow_the_resnet()
    if batch_norm == "torch":
        use_torchs_batch_norm()
    report_each_round()
    with tempfile.TemporaryDirectory() as out:
        train.main([*SMALL.split(), *RUN.split(), "--out", out, *flags])


if __name__ == "__main__":
    main(*sys.argv[1:])
