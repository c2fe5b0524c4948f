"""The process group, and files of tensors. Every collective here does the right thing in a single process too."""

import argparse
import inspect
import io
import os
import re
import signal
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import cli
from cli import UserError

FORMAT_VERSION = 2
_METHOD_STREAM, _DROPOUT_STREAM = 2, 3  # of random numbers; 0 and 1 are the data's order and the views
# For waiting while one process downloads or lists files. A training step keeps torch's timeout, which ends a hang.
_patient: dict[str, Any] = {}


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_rows(n: int) -> slice:
    """This process's share of n rows. The shares cover every row exactly once."""
    return slice(n * rank() // world_size(), n * (rank() + 1) // world_size())


def start_processes(device: torch.device) -> None:
    """Join the other processes, if torchrun started any. CPU tensors always travel by gloo."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "TORCHELASTIC_RUN_ID" in os.environ or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        _patient["group"] = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    elif "WORLD_SIZE" not in os.environ and _started_as_one_of_several_tasks():
        raise UserError(
            "this is one of several tasks, which would all train the same run alone: start one task on each node, "
            "with torchrun (docs/scaling.md has the script). For separate runs, set WORLD_SIZE=1"
        )


def _started_as_one_of_several_tasks() -> bool:
    """By srun or mpirun. SLURM_NTASKS would not tell, as a batch script's single process has it too."""
    tasks = max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    return tasks > 1 or int(os.environ.get("SLURM_PROCID", 0)) > 0


def stop_processes() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    _patient.clear()


def ddp_options() -> dict[str, Any]:
    """For DistributedDataParallel: do not broadcast buffers, as each process computes the same ones."""
    known = inspect.signature(DistributedDataParallel).parameters
    return {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}


def data_parallel(model: nn.Module) -> nn.Module:
    """The model as `train.make_step` wraps it, for a loop of your own."""
    return DistributedDataParallel(model, **ddp_options()) if dist.is_initialized() else model


def step_rng(seed: int, step: int) -> np.random.Generator:
    """Random numbers that are the same in every process, and after resuming."""
    return np.random.default_rng([seed, step, _METHOD_STREAM])


def seed_dropout(seed: int, step: int) -> None:
    """Seed torch's own generators, which dropout and drop-path use, by the step and this process's rank."""
    value = int(np.random.SeedSequence([seed, step, _DROPOUT_STREAM, rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)  # torch.manual_seed is slow, as it visits every kind of device
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(world_size())]
        dist.all_gather(parts, x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every process's loss depends on our rows, so add up all their gradients before taking ours.
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient[my_rows(len(gradient))]


def gather(x: Tensor) -> Tensor:
    """(n, ...) from each process -> (N, ...), the global batch in rank order. Gradients flow back to their owners."""
    return _Gather.apply(x) if world_size() > 1 else x


def mean_of_processes(x: Tensor) -> Tensor:
    """From each process's mean over its share, the mean over the global batch."""
    return gather(x[None]).mean(dim=0)


def gather_objects(value: Any) -> list[Any]:
    """Every process's value, in rank order."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, **_patient)
    return values


def on_rank_zero(action: Callable[[], Any]) -> Any:
    """Only rank 0 does it. Every process gets the result, or ends with the same error."""
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [action()]
        except SystemExit as error:
            outcome = [error]
    if world_size() > 1:
        dist.broadcast_object_list(outcome, **_patient)
    if isinstance(outcome[0], SystemExit):
        raise outcome[0]
    return outcome[0]


def in_turns(action: Callable[[], Any]) -> Any:
    """Rank 0 does it, then each other node's first process, then the rest. So one process fills each disk's cache."""
    my_turn = min(rank(), 1) if os.environ.get("LOCAL_RANK", "0") == "0" else 2
    result = failure = None
    for turn in range(3):
        try:
            result = action() if turn == my_turn else result
        except SystemExit as error:
            failure = error
        if failures := [error for error in gather_objects(failure) if error]:
            raise failures[0]
    return result


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes, which wait for each other but not for their GPUs."""
    return gather(torch.tensor([values])).amax(dim=0).tolist()


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Whatever happens meanwhile, `path` holds either its old content or all of the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.is_file():
            partial.unlink()
        raise UserError(f"cannot write {path}: {error.strerror}. Free some space or choose another place") from None


def save(path: Path, content: dict[str, Any]) -> None:
    """Write tensors and plain values atomically, from the CPU, so that any machine can open them."""
    buffer = io.BytesIO()
    torch.save(_on_cpu(content), buffer)
    write_atomically(path, buffer.getbuffer())


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value


def _harmless_classes() -> list[Any]:
    """What other tools save beside their weights: their flags, and NumPy's numbers and arrays."""
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    builders = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    renamed = [(f, f"numpy.{core}.multiarray.{cast(Any, f).__name__}") for f in builders for core in ("core", "_core")]
    return [argparse.Namespace, np.dtype, np.ndarray, *dtypes, *renamed]


def load(path: Path) -> dict[str, Any]:
    """Open a checkpoint, a classifier or a state dict, pickled or as safetensors. No code in the file is run."""
    if not path.is_file():
        raise UserError(f"there is no file {path}: give a run's folder, a file of weights, timm:NAME or hf:NAME")
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path} is ONNX, which twoview only writes: give the file that it was exported from")
    safetensors = cli.extra("safetensors.torch") if path.suffix.lower() == ".safetensors" else None
    try:
        with torch.serialization.safe_globals(_harmless_classes()):
            content = safetensors.load_file(path) if safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # a damaged file can make the unpickler raise almost anything
        if pickled := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(
                f"{path} pickles whole Python objects ({pickled[1]}), and opening those would run their code: "
                "save just the state dict"
            ) from None
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged, or is no checkpoint or state dict: restore it or use another file")
    if content.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {content['format_version']}: update twoview to open it")
    return content


def load_weights(module: nn.Module, weights: dict[str, Tensor], source: object) -> None:
    """Load strictly. One missing, extra or misshapen tensor is fatal, and is named."""
    ours, theirs = module.state_dict(), dict(weights)
    for name in ours:
        if name.endswith("num_batches_tracked"):  # a mere counter, which torchvision's older files lack
            theirs.setdefault(name, ours[name])
    for name in [*ours, *theirs]:
        wanted, found = (tuple(getattr(side[name], "shape", ())) if name in side else "none" for side in (ours, theirs))
        if wanted != found:
            raise UserError(
                f"{source} does not fit the network: for {name} it has {found} and the network has {wanted}. "
                "Use weights of the same --arch and --small-stem"
            )
    module.load_state_dict(theirs)


def stop_signals() -> list[signal.Signals]:
    """The ordinary ways of being told to stop: Ctrl-C, `kill`, a closed terminal, and a scheduler's warnings."""
    names = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"
    return [getattr(signal, name) for name in names if hasattr(signal, name)]
