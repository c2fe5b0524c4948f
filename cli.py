"""What the commands share: checked numbers, the choice of hardware, and one-line errors.

Anywhere in this project, a mistake of the user's is a `UserError`, whose message names the cause and the fix.
"""

import argparse
import importlib
import io
import math
import os
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr, suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from tqdm import tqdm

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ("auto", *DTYPES)
CACHE_GB = 10.0


class UserError(SystemExit, ValueError):
    """A mistake of the user's. It ends a command with one line, and from Python `except Exception` catches it."""


class Parser(argparse.ArgumentParser):
    """Has the hardware flags, and reports a bad flag in one line."""

    def __init__(self, description: str | None, hardware: bool = True) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        self.allow_abbrev = False
        if not hardware:
            return
        self.hardware = self.add_argument_group("hardware")
        self.hardware.add_argument(
            "--device", default="auto", help="where to compute: cpu, cuda or cuda:N (default: a GPU if there is one)"
        )
        self.hardware.add_argument(
            "--workers",
            type=number(int, 0, 1024),
            metavar="N",
            default=min(8, max(1, usable_cores() // _local_processes())),
            help="processes that decode streamed files; no result depends on it (default: %(default)s)",
        )
        self.hardware.add_argument(
            "--cache-gb",
            type=number(float, 0),
            metavar="GB",
            default=CACHE_GB,
            help="disk space for decoded photos, in $TWOVIEW_CACHE or ~/.cache/twoview; 0 for none; no result depends "
            "on it (default: %(default)g)",
        )

    def error(self, message: str) -> NoReturn:
        if "--local-rank" in message or "--local_rank" in message:
            raise UserError("--local-rank comes from torch.distributed.launch: start the script with torchrun instead")
        raise UserError(f"{message}; see --help")


def usable_cores() -> int:
    """The cores that this process is granted, which under Slurm or in a container are fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # the quota is "max" if there is none
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def number(kind: type, low: float, high: float = math.inf, above: bool = False) -> Callable[[str], Any]:
    """A parser of finite numbers from `low` (or from just `above` it) to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not abs(value) < math.inf:
            raise argparse.ArgumentTypeError(f"must be a finite number, not {text}")
        if not low <= value <= high or (above and value == low):
            bounds = f"above {low}" if above else f"at least {low}"
            if high < math.inf:
                bounds += f" and at most {high:,}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, not {text}")
        return value

    parse.__name__ = kind.__name__  # for argparse's "invalid int value"
    return parse


SEED = number(int, 0, 2**32 - 1)  # torch's CPU generator ignores higher bits


def extra(module: str) -> Any:
    """A module of an optional package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        package = module.partition(".")[0]
        packages = "onnx onnxscript onnxruntime" if package.startswith("onnx") else package
        raise UserError(f"this needs {package}: pip install {packages}") from None


def checkpoint(text: str) -> Path:
    """A run's folder stands for its checkpoint."""
    return Path(text, "checkpoint.pt") if Path(text).is_dir() else Path(text)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def say(message: str, file: Any = None) -> None:
    """Print once, however many processes there are, and keep clear of the progress bar."""
    if _is_first_process():
        tqdm.write(message, file=file)
        sys.stdout.flush()


def note(message: str) -> None:
    """`say` on standard error, which leaves standard output to results."""
    say(message, sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def quiet() -> AbstractContextManager[Any]:
    """Drops the notes and warnings of work that is about to be done again."""
    return redirect_stderr(io.StringIO())


class _Bar(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        self.delay = 0  # a warning can draw the bar before its delay is over, and tqdm would then never clear it
        return super().display(msg, pos)


def progress(iterable: Any = None, **options: Any) -> tqdm:
    """A progress bar, which short passes never show and which goes easy on log files."""
    options = {"delay": 2, "mininterval": 0.2 if sys.stderr.isatty() else 10, **options}
    return _Bar(iterable, disable=not _is_first_process(), leave=False, dynamic_ncols=True, **options)


def command(script: str, *arguments: object) -> str:
    """What to type to run one of the scripts, in a checkout or from an installed package."""
    words = [sys.executable if Path(sys.executable).name != "python" else "python", script]
    if sys.prefix != sys.base_prefix and "VIRTUAL_ENV" not in os.environ:  # an environment that is not activated
        words[0] = sys.executable
    if (launched := Path(sys.argv[0])).name.startswith("twoview-"):
        words = [str(launched.with_name("twoview-" + Path(script).stem.removeprefix("linear_")))]
    return shlex.join([*words, *map(str, arguments)])


def check_new_files(*paths: Path | None) -> None:
    """Refuse, before the work starts, outputs that exist, that cannot be written or that share a name."""
    taken = set()
    for path in filter(None, paths):
        if path.exists():
            raise UserError(f"{path} exists already: delete it or choose another name")
        if path.resolve() in taken:
            raise UserError(f"two outputs would both be {path}: choose another name for one")
        taken.add(path.resolve())
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise UserError(f"cannot write {path}, as {folder} is no writable folder: choose another place")


@contextmanager
def one_line_errors(out_of_memory: str) -> Iterator[None]:
    """End without a traceback when the cause is the user's or the machine's. `out_of_memory` is the fix for that."""
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except OSError as error:
        raise SystemExit(f"error: {error}") from None
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise SystemExit(f"error: out of memory: {out_of_memory}") from None
        if str(error).startswith("DataLoader worker"):
            raise SystemExit("error: a worker died, as when memory or /dev/shm runs out: lower --workers") from None
        raise
    except SystemExit as error:
        if not isinstance(error.code, str):
            raise
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # the first process most likely has the same error: let it speak, and torchrun end us
        raise SystemExit(f"error: {error.code}") from None


def pick_device(name: str) -> torch.device:
    """Under torchrun, each process takes the GPU of its local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            why = "cannot use it: check its driver" if torch.version.cuda else "is built without CUDA"
            warn(f"computing on the CPU. This machine seems to have a GPU, but PyTorch {torch.__version__} {why}")
    if name == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise UserError(f"unknown --device {name}: use cpu, cuda or cuda:N")
    if index and _local_processes() > 1:
        raise UserError(f"the processes cannot share --device {name}: use --device cuda, which gives each its own")
    needed, found = int(index) + 1 if index else _local_processes(), torch.cuda.device_count()
    if needed > found:
        raise UserError(f"--device {name} needs {needed} GPU(s), and PyTorch finds {found}: use fewer or --device cpu")
    return torch.device("cuda", int(index or os.environ.get("LOCAL_RANK", "0")))


def use_device(name: str) -> torch.device:
    """`pick_device`, and make it the current one, so that nothing touches another GPU."""
    device = pick_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def pick_precision(name: str, device: torch.device) -> str:
    """`auto` is bf16 where the hardware has it. Otherwise it is fp16 on a GPU and fp32 on a CPU."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if name == "bf16" and not native:
            raise UserError("this GPU has no bf16: use --precision fp16")
        return name if name != "auto" else "bf16" if native else "fp16"
    return name if name != "auto" else "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.amp.autocast(device.type, dtype=DTYPES[precision])
