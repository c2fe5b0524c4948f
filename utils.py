"""What the other files share: processes, the device, random numbers, schedules, optimisers, messages and files."""

import argparse
import hashlib
import inspect
import itertools
import json
import logging
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from tqdm.auto import tqdm

# Processes. Each holds one shard of the global batch: n of its N rows. All of this works in a single process too.


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def my_rows(N: int) -> slice:
    """This process's shard of N rows. The shards cover every row exactly once."""
    return slice(N * rank() // world_size(), N * (rank() + 1) // world_size())


def gather(x: Tensor, counts: list[int] | None = None) -> Tensor:
    """(n, ...) from each process -> (N, ...), the global batch in rank order. Gradients flow back to their owners.

    n must be the same in every process, unless `counts` has each one's.
    """
    counts = counts or [len(x)] * world_size()
    return _Gather.apply(x, counts) if len(counts) > 1 and any(counts) else x


_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name in older torch


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int]) -> Tensor:
        rows, ctx.mine = x.new_empty(sum(counts), *x.shape[1:]), slice(sum(counts[: rank()]), sum(counts[: rank() + 1]))
        if len(set(counts)) == 1:
            _all_gather(rows, x.contiguous())
        else:
            rows.zero_()[ctx.mine] = x
            dist.all_reduce(rows)
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every process's loss depends on our rows, so add up all their gradients before taking ours.
        # DistributedDataParallel then divides by the world size, which gives the gradient of the processes' mean loss.
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient[ctx.mine], None


def all_reduce_mean(x: Tensor) -> Tensor:
    """From each process's mean over its shard, the mean over the global batch."""
    return gather(x[None]).mean(dim=0)


def average_(tensors: list[Tensor]) -> None:
    """Replace each of these vectors by its mean over the processes."""
    if tensors:
        torch.split_with_sizes_copy(all_reduce_mean(torch.cat(tensors)), [x.numel() for x in tensors], out=tensors)


def ddp_options(model: nn.Module | None = None) -> dict[str, Any]:
    """For DistributedDataParallel. It must not broadcast buffers, such as MoCo's queue: each process computes the same.

    If a module names weights that a step may leave `unreached`, it finds the unused ones once, in the first step.
    """
    known = inspect.signature(DistributedDataParallel).parameters  # which depend on the version of torch
    options = {"forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False}
    options |= {name: True for name in ("gradient_as_bucket_view", "batched_grad_copy") if name in known}  # few copies
    return options | {"static_graph": model is not None and any(getattr(m, "unreached", ()) for m in model.modules())}


# Work between the steps has a group of its own: on the CPU, and patient enough for one process to download a data set.
side_group: ContextVar[Any] = ContextVar("side_group", default=None)
_starts = itertools.count()


@contextmanager
def processes(device: torch.device) -> Iterator[None]:
    """Join the other processes, if torchrun started any. If the caller has a process group already, that is used."""
    starts_them = not dist.is_initialized() and _is_launched()
    if starts_them:
        store, my_rank, size = next(dist.rendezvous("env://"))
        store = dist.PrefixStore(f"twoview-{next(_starts)}", store)  # a program's second run must not meet stale keys
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=my_rank, world_size=size)
    group = dist.new_group(backend="gloo", timeout=timedelta(days=7)) if world_size() > 1 else None
    token = side_group.set(group)
    try:
        yield
    except Exception:
        starts_them = False  # the others may be in the middle of a step, and NCCL would wait for them
        raise
    finally:
        side_group.reset(token)
        if starts_them or group:
            dist.destroy_process_group(None if starts_them else group)


def _is_launched() -> bool:
    tasks = max(int(os.environ.get(name, 1)) for name in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"))
    if "WORLD_SIZE" not in os.environ and (tasks > 1 or int(os.environ.get("SLURM_PROCID", 0))):
        raise UserError("each of these tasks would train alone: use torchrun, or for separate runs set WORLD_SIZE=1")
    return dist.is_torchelastic_launched() or int(os.environ.get("WORLD_SIZE", 1)) > 1


def gather_objects(value: Any) -> list[Any]:
    """Every process's value, in rank order."""
    values = [value]
    if group := side_group.get():
        dist.all_gather_object(values := [None] * world_size(), value, group)
    return values


def my_share(N: int) -> slice:
    """`my_rows` inside `processes`. Outside it, a process evaluates alone, and takes all N."""
    return my_rows(N) if side_group.get() else slice(0, N)


def maxima(*values: int) -> list[int]:
    """Each value's maximum over the processes, which wait for each other but not for their GPUs."""
    if group := side_group.get():
        dist.all_reduce(each := torch.tensor(values, dtype=torch.long), dist.ReduceOp.MAX, group)
        return each.tolist()
    return list(values)


def on_rank_zero(action: Callable[[], Any]) -> Any:
    """Only rank 0 does it. Every process gets the result, or ends with its error."""
    if not (group := side_group.get()):
        return action()
    outcome: list[Any] = [None]
    try:
        outcome = [action() if rank() == 0 else None]
    except Exception as error:
        outcome = [error if isinstance(error, UserError) else UserError(f"the first process failed: {error!r}")]
        raise
    finally:
        dist.broadcast_object_list(outcome, 0, group)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def in_turns(action: Callable[[], Any]) -> Any:
    """Rank 0 does it, then each other node's first process, then the rest. So one process downloads to each disk."""
    my_turn = min(rank(), 1) if os.environ.get("LOCAL_RANK", "0") == "0" else 2
    result = failure = None
    for turn in range(3):
        try:
            result = action() if turn == my_turn else result
        except UserError as error:
            failure = error
        for first_failure in filter(None, gather_objects(failure)):
            raise first_failure
    return result


def stop_signals() -> list[signal.Signals]:
    """The ordinary ways of being told to stop: Ctrl-C, `kill`, a closed terminal, and a scheduler's warnings."""
    names = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


# The device and the precision.

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def usable_cores() -> int:
    """The cores that this process is granted, which under Slurm or in a container are fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # the quota is "max" if there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def free_cores() -> Iterator[float]:
    """How many cores other programs have left to this one since the last value. It needs Linux."""
    earlier, mine = np.zeros(2), {f"cpu{core}" for core in os.sched_getaffinity(0)}
    while True:
        rows = [row for row in map(str.split, Path("/proc/stat").read_text().splitlines()) if row[0] in mine]
        ticks = sum(int(row[column]) for row in rows for column in (2, 4, 5, 8))  # nice, idle, iowait and steal
        now = np.array([ticks / os.sysconf("SC_CLK_TCK") + time.process_time(), time.monotonic()])
        (seconds, elapsed), earlier = now - earlier, now
        yield seconds / elapsed


def pick_device(name: str) -> torch.device:
    """Whatever `torch.device` takes, or auto. With no index it is this local rank's GPU, or else the current one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(int(name) if name.isdecimal() else name)
    except RuntimeError:
        raise UserError(f"PyTorch has no device {name}: use cpu, cuda, cuda:N or mps") from None
    if device.type == "cpu":
        return torch.device("cpu")
    found = getattr(torch, device.type).device_count() if hasattr(torch, device.type) else 0
    needed = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.index is None else device.index + 1
    if needed > found:
        raise UserError(f"{name} needs {needed} GPU(s) of that kind, and PyTorch finds {found}: try --device cpu")
    current = torch.cuda.current_device() if device.type == "cuda" and torch.cuda.is_initialized() else 0
    return torch.device(device.type, dist.get_node_local_rank(current)) if device.index is None else device


def use_device(name: str) -> torch.device:
    """`pick_device`, and make it the current one, so that nothing touches another GPU."""
    device = pick_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def pick_precision(name: str, device: torch.device) -> str:
    """`auto` is bf16 where the hardware has it. Otherwise it is fp16 on a CUDA GPU, and fp32 on any other device."""
    if device.type == "cpu":
        supported, fastest = [*DTYPES], "bf16" if torch.cpu.get_capabilities().get("avx512_bf16") else "fp32"
    elif device.type != "cuda":
        supported, fastest = ["fp32"], "fp32"
    elif torch.cuda.is_bf16_supported(including_emulation=False):
        supported, fastest = [*DTYPES], "bf16"
    else:
        supported, fastest = ["fp32", "fp16"], "fp16"
    if name not in ("auto", *supported):
        raise UserError(f"{device} cannot compute in {name}: use --precision {fastest}")
    return fastest if name == "auto" else name


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    torch.clear_autocast_cache()  # inside a caller's own autocast, it would hold the weights of an earlier step
    return nullcontext() if precision == "fp32" else torch.amp.autocast(device.type, DTYPES[precision])


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def place(model: Any, device: torch.device) -> Any:
    """Move to the device, in the layout that convolutions run fastest in, unless a module `keeps_its_layout`."""
    if device.type in ("cpu", "cuda") and not any(hasattr(layer, "keeps_its_layout") for layer in model.modules()):
        return model.to(device, memory_format=torch.channels_last)
    for layer in model.modules():
        if isinstance(layer, _BatchNorm) and device.type not in ("cpu", "cuda"):  # for mps: pytorch/pytorch#175189
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return model.to(device)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, with a graph for each shape: a dynamic one would differ between a micro-batch's two passes."""
    from torch._dynamo import config as dynamo  # slow to import
    from torch._functorch import config as autograd

    # The networks share nn.Sequential's code, and so its limit; and each stays one graph on several processes.
    graph = dynamo.patch(recompile_limit=64, optimize_ddp=False)(torch.compile(function, dynamic=False))
    # The loop's backward pass is outside autocast, or the compiler would take a loss's gradients to half precision.
    graph = autograd.patch(backward_pass_autocast="off")(graph)
    return lambda *args, **more: (function if torch.compiler.is_compiling() else graph)(*args, **more)  # one may nest


@contextmanager
def replacing(owner: Any, attributes: dict[str, Any]) -> Iterator[None]:
    """Meanwhile, a module or an object has these attributes in place of its own."""
    its_own = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(its_own)


# Random numbers. They are functions of the seed and the step, so there is no random state to share or to save.

ORDER_STREAM, VIEWS_STREAM, METHOD_STREAM, DROPOUT_STREAM = range(4)  # one for each use


def step_rng(seed: int, step: int) -> np.random.Generator:
    """A method's own random numbers, which are the same in every process and after resuming."""
    return np.random.default_rng([seed, step, METHOD_STREAM])


def seed_dropout(seed: int, step: int) -> None:
    """Seed torch's own generators, which dropout and drop-path use, by the step and this process's rank."""
    value = int(np.random.SeedSequence([seed, step, DROPOUT_STREAM, rank()]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)  # torch.manual_seed is slow, as it visits every kind of device
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)


# Schedules.


def learning_rate(step: int, total_steps: int, peak: float, warmup_steps: int, decay: str = "cosine") -> float:
    """The learning rate of a step, counted from 0: a linear rise to the peak, then a cosine or a line to 0, or none.

    The rise takes at most a quarter of the steps, so that a shortened run is not all warm-up.
    """
    warmup_steps = min(warmup_steps, total_steps // 4)
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    if decay == "none":
        return peak
    if decay == "linear":
        return peak * (total_steps - step) / (total_steps - warmup_steps)
    return peak * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def cosine_schedule(start: float, end: float, progress: float) -> float:
    """From `start` to `end` along half a cosine, as `progress` goes from 0 to 1."""
    return end - (end - start) * (1 + math.cos(math.pi * progress)) / 2


# Optimisers. `torch._foreach_X(tensors)` is X on each of the tensors, in a few GPU kernels and not in hundreds.


class LARS(torch.optim.Optimizer):
    """SGD with momentum, where each tensor's step is scaled to that tensor's norm (You et al., 2017).

    The learning rate multiplies the velocity v; or with `lr_in_momentum`, as in SimCLR's code, the gradient g.
    """

    def __init__(self, params: Any, lr: float, weight_decay: float = 0.0, lr_in_momentum: bool = False) -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=0.9, trust=0.001, adapt=True))
        self.lr_in_momentum = lr_in_momentum

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, w, gradient, v in with_gradients(self, "velocity"):  # w, gradient and v are lists of tensors
            lr_of_g, lr_of_v = (group["lr"], 1) if self.lr_in_momentum else (1, group["lr"])
            g = torch._foreach_add(gradient, w, alpha=group["weight_decay"])  # g = gradient + weight_decay w
            if group["adapt"]:  # not for norm layers and biases
                scale_to_norm_(g, w, group["trust"])  # g = g trust |w| / |g|
            torch._foreach_mul_(v, group["momentum"])
            torch._foreach_add_(v, g, alpha=lr_of_g)  # v = momentum v + lr_of_g g
            torch._foreach_add_(w, v, alpha=-lr_of_v)  # w = w - lr_of_v v


def scale_to_norm_(updates: Any, weights: list[Tensor], fraction: float) -> None:
    """Give each update `fraction` of its weight's norm, unless either norm is zero."""
    w_norm, u_norm = torch.stack(torch._foreach_norm(weights)), torch.stack(torch._foreach_norm(updates))
    ratio = torch.where((w_norm > 0) & (u_norm > 0), fraction * w_norm / u_norm, 1.0)
    # This is a launch for each tensor. Floats would wait for the GPU, and one flat tensor would copy all the updates.
    torch._foreach_mul_(updates, ratio.unbind())


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose update to each weight matrix is made orthogonal (Jordan et al., 2024).

    A gradient is dominated by a few directions. Giving all directions one size makes a short run learn much more.
    Biases and norm layers, which are no matrices, move by the sign of their momentum.
    """

    def __init__(self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, precision: str = "fp32") -> None:
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, momentum=0.9))
        self.dtype = None if precision == "fp32" else DTYPES[precision]  # of the matrix products

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group, weights, grads, velocities in with_gradients(self, "velocity"):
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, grads)
            nesterov = torch._foreach_add(grads, velocities, alpha=group["momentum"])
            updates = [
                _orthogonal(u.flatten(1), self.dtype).reshape_as(u) if u.ndim > 1 else _sign(u) for u in nesterov
            ]
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(weights, updates, alpha=-0.2 * group["lr"])  # Adam's size


def _sign(x: Tensor) -> Tensor:
    """A bias before a batch norm has no gradient but rounding error, whose sign would depend on the processes."""
    return F.hardshrink(x, 1e-10).sign_()


def _orthogonal(matrix: Tensor, dtype: torch.dtype | None) -> Tensor:
    """U S V^T -> roughly U V^T, by Newton-Schulz iterations, and scaled so that U V^T's entries have size 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T, dtype).T
    x = (matrix / matrix.norm().clamp(min=1e-12)).to(dtype or matrix.dtype)
    for _ in range(3):  # each takes a singular value s to 3.4445 s - 4.775 s^3 + 2.0315 s^5
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.to(matrix.dtype) * x.shape[1] ** 0.5


def clip_each_gradient(model: nn.Module, max_norm: float) -> None:
    """As in DINO's code, the limit holds for each tensor, and not for all of them together."""
    grads = [w.grad for w in model.parameters() if w.grad is not None]
    norms = torch.stack(torch._foreach_norm(grads))
    torch._foreach_mul_(grads, (max_norm / (norms + 1e-6)).clamp(max=1).unbind())


def with_gradients(optimizer: torch.optim.Optimizer, *states: str) -> Iterable[tuple[Any, ...]]:
    """For each group: itself, its weights that have a gradient, those gradients, and the states, which start at 0."""
    for group in optimizer.param_groups:
        weights = [w for w in group["params"] if w.grad is not None]
        for w in weights:
            if not optimizer.state[w]:
                optimizer.state[w] = {name: torch.zeros_like(w) for name in states}
        if weights:
            kept = ([optimizer.state[w][name] for w in weights] for name in states)
            yield group, weights, [w.grad for w in weights], *kept


_POSITIONS_AND_TOKENS = re.compile(r"pos_embed|position_embed|position_bias|rel_pos|_tokens?$|class_embedding")


def parameter_groups(model: nn.Module, c: Any, named: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """The trained parameters, in groups that have a "name", a flag "decays" and an "lr_scale". `c` has the settings.

    Norm layers and biases are the one-dimensional parameters. If they are spared, they get neither weight decay nor
    LARS's scaling. Nor do a ViT's position embeddings and tokens, unless `decay_tokens`.
    """
    name_of = {parameter: name for name, parameters in (named or {}).items() for parameter in parameters}
    members: dict[tuple[str, bool, float], list[nn.Parameter]] = defaultdict(list)
    for key, parameter in model.named_parameters():
        is_bias, is_token = parameter.ndim <= 1, bool(_POSITIONS_AND_TOKENS.search(key))
        is_spared = (is_bias and c.spare_norm_and_bias) or (is_token and not c.decay_tokens)
        lr_scale = (c.bias_lr_scale if is_bias else 1) * (c.backbone_lr_scale if "backbone" in key.split(".") else 1)
        if parameter.requires_grad:
            members[name_of.get(parameter, ""), is_spared, lr_scale].append(parameter)

    groups = []
    for (name, is_spared, lr_scale), parameters in sorted(members.items(), key=lambda item: item[0][:2]):
        group = {"name": name, "params": parameters, "lr_scale": lr_scale, "decays": not is_spared}
        groups.append(group | {"weight_decay": 0.0, "adapt": False} if is_spared else group)
    return groups


# Messages. Results go to standard output, and warnings to the logger. Only the first process speaks.


class UserError(ValueError):
    """A mistake of the user's. Its message names the cause and the fix, and a command prints it as one line."""


class _AboveTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


logger = logging.getLogger("twoview")
logger.addHandler(_AboveTheBar())
logger.setLevel(logging.INFO)
logger.propagate = False


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0" and rank() == 0


def print0(message: str) -> None:
    """What the output's encoding lacks, as cp1252 does much, is escaped."""
    if is_first_process():
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def warn(message: str) -> None:
    if is_first_process():
        logger.warning(message)


def progress(iterable: Any = None, delay: float = 2, **options: Any) -> tqdm:
    """A progress bar, which short passes never show and which goes easy on log files."""
    options |= {"disable": not is_first_process(), "mininterval": 0.2 if sys.stderr.isatty() else 10}
    return tqdm(iterable, delay=delay, leave=False, dynamic_ncols=True, **options)


def command(script: str, *arguments: object) -> str:
    """What to type to run one of the scripts, in a checkout or from an installed copy."""
    is_active = sys.prefix == sys.base_prefix or "VIRTUAL_ENV" in os.environ  # this environment
    words = ["python" if is_active and Path(sys.executable).stem == "python" else sys.executable, script]
    if (launched := Path(sys.argv[0])).name.startswith("twoview-"):
        words = [str(launched.with_name("twoview-" + Path(script).stem.removeprefix("linear_")))]
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([*words, *map(str, arguments)])


@contextmanager
def one_line_errors(out_of_memory: str) -> Iterator[None]:
    """End without a traceback when the cause is the user's or the machine's. `out_of_memory` is the fix for that."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (UserError, OSError) as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # the first process most likely has the same error: let it speak, and torchrun end us
        raise SystemExit(f"error: {error}") from None
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise SystemExit(f"error: out of memory: {out_of_memory}") from None
        if str(error).startswith("DataLoader worker"):
            raise SystemExit("error: a worker died, as when memory or /dev/shm runs out: lower --workers") from None
        raise


# Files.

TOP = Path(__file__).resolve().parent
PACKAGE = TOP if (TOP / "__init__.py").exists() else TOP / "twoview"  # an installed copy has these files inside it
TOP_FILES = ["train", "linear_eval", "losses", "models", "augment", "utils", "networks", "config", "recipes", "loader"]
TOP_FILES += ["run", "export", "compare"]
FORMAT_VERSION = 5  # of a checkpoint
LOCK = ".twoview-lock"  # marks a run's folder


def digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()[:12]


def relatives() -> list[str]:
    """The names of the files in methods/."""
    return sorted(file.stem for file in TOP.glob("methods/[!_.]*.py"))


def import_relative(name: str) -> Any:
    """Run methods/NAME.py, if there is one. It adds its method, settings, recipes and networks to ours."""
    if name in relatives():
        return import_module(f"{__package__}.methods.{name}" if __package__ else f"methods.{name}")


def check_package(asked_for: list[str]) -> None:
    fix = "check the spelling (a folder of images is imagefolder:ROOT), or put the package back"
    if not (PACKAGE / "__init__.py").exists():
        raise UserError(f"the flat program does not know {' '.join(asked_for)}, and twoview/ is missing: {fix}")


def write_atomically(path: Path, content: bytes | memoryview | Callable[[BinaryIO], object]) -> None:
    """Whatever happens meanwhile, `path` holds either its old content or all of the new, which a function may write."""
    partial = path.with_name(f".{path.name}.twoview-partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "wb") as file:
            content(file) if callable(content) else file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for _ in range(240 if sys.platform == "win32" else 0):  # it refuses while another program has the old file open
            with suppress(PermissionError):
                return os.replace(partial, path)
            time.sleep(0.25)
        os.replace(partial, path)
    except (OSError, RuntimeError) as error:
        if not isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise  # torch.save reports a failed write by an error of its own
        raise UserError(f"cannot write {path}: {cause.strerror}. Free some space or choose another place") from None
    finally:
        with suppress(OSError):
            partial.unlink()


def save_tensors(path: Path, content: dict[str, Any]) -> None:
    """Write tensors and plain values atomically, from the CPU, so that any machine can open them."""

    def on_cpu(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: on_cpu(item) for key, item in value.items()}
        return value.cpu() if isinstance(value, Tensor) else value

    def save(file: BinaryIO) -> None:
        torch.save(on_cpu(content), file)
        file.flush()
        with plain_values():
            if others := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
                raise UserError(f"{path} could not be opened with a {others[0]} in it: keep tensors, lists and numbers")

    write_atomically(path, save)


def plain_values() -> AbstractContextManager[Any]:
    """Lets `torch.load` take NumPy's numbers and arrays, and the flags that other tools save."""
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    builders: list[Any] = [np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
    renamed = [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
    kinds: set[Any] = {argparse.Namespace, np.dtype, np.ndarray, *dtypes, *renamed}
    return torch.serialization.safe_globals(list(kinds - {*torch.serialization.get_safe_globals()}))  # it removes them


def load_checkpoint(path: Path, mapped: bool = False) -> dict[str, Any]:
    """No code in the file is run. If it is `mapped`, no tensor is read before its use."""
    try:
        with plain_values():
            checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        version, _ = checkpoint["format_version"], checkpoint["config"]["method"]
    except Exception:  # a damaged file can make the unpickler raise almost anything
        raise UserError(f"{path} is damaged, or is no checkpoint of train.py: restore it, or use another") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}: update twoview to open it")
    return checkpoint


def load_state(model: nn.Module, weights: dict[str, Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        first_misfit = str(error).splitlines()[1].strip()[:300]
        raise UserError(f"the checkpoint does not fit the network: {first_misfit}") from None


def read_lines(path: Path) -> list[dict[str, Any]]:
    """The objects of a .jsonl file, without any line that a kill cut short. A missing file has none."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            lines.append(json.loads(text))
    return lines
