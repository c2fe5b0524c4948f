"""Single steps of the real loop, and a count of the operations in them that a GPU would launch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
from functorch.compile import make_boxed_func
from torch import Tensor
from torch.profiler import profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

import train
from augment import to_device
from config import Schedule
from loader import TrainingBatches
from run import OnlineProbe
from twoview.full_config import FullConfig
from twoview.training import full_run

from package_helpers import table_of_pixels

CPU = torch.device("cpu")
Parts = tuple[Any, Any, Any]  # what `train.build` returns

# The profiler's names for what launches nothing, unless it has to copy.
_FREE = """alias as_strided chunk contiguous detach detach_ empty expand expand_as flatten item lift_fresh mT narrow
    numpy_T permute reshape resolve_conj resolve_neg result_type select slice split split_with_sizes squeeze t to
    transpose unbind unflatten unsqueeze view view_as _unsafe_view"""


def stepper(
    parts: Parts, c: FullConfig, precision: str = "fp32", schedule: Schedule | None = None
) -> Callable[..., Tensor]:
    """A function from views, and any items and labels, to their loss, by the next step of the real loop."""
    given: list[tuple[Sequence[Tensor], Any, Any]] = []
    batches = ((step, *given.pop()) for step in itertools.count())
    loop = train.training_loop(*parts, batches, c, schedule or Schedule(10, 100, 0), precision)

    def step(views: Sequence[Tensor], items: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        given.append((views, items, labels))
        return next(loop)[0]

    return step


def whole_stepper(
    parts: Parts, c: FullConfig, device: torch.device, precision: str = "fp32", compiled: bool = False
) -> Callable[[], Tensor]:
    """A function that does all that a run does for its next step, on noise: the views, the step and the probe."""
    model, step, labels = parts[0], stepper(parts, c, precision), torch.arange(64) % 4
    probe, label_of = OnlineProbe(model, 4), labels.numpy()
    if c.is_a("distill"):
        model.set_targets(torch.randn(64, c.embedding_dim, device=device))
    batches: Iterator[tuple[list[Tensor], np.ndarray]]
    if c.audio:
        clips = [torch.randn(c.batch_size, 1600, device=device), torch.full((c.batch_size,), 1600, device=device)]
        batches = itertools.repeat((clips, np.arange(c.batch_size)))
    else:
        images = table_of_pixels(torch.randint(256, (64, 3, 32, 32), dtype=torch.uint8), labels)
        batches = TrainingBatches(images, c, compiled=compiled)(range(100), device, workers=0)

    def whole_step() -> Tensor:
        views, items = next(batches)
        items, classes = to_device(np.stack([items, label_of[items]]), device)
        loss = step(views, items, classes)
        assert probe.learn(classes, 1.0) is not None
        return loss

    return whole_step


class Operations(TorchDispatchMode):
    """The operations that are a launch on a GPU: all but views, allocations and the profiler's marks."""

    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.ops.aten._foreach_mul_.List:  # by a list of scalars, it is a launch for each
            self.count += len(args[1])
        elif function.namespace == "aten" and function.__name__.split(".")[0] not in ("empty", "_unsafe_view"):
            self.count += not function.is_view
        return function(*args, **kwargs or {})


def eager(c: FullConfig) -> int:
    """The operations of a whole step."""
    step = whole_stepper(full_run.build(c, CPU, "fp32"), c, CPU)
    step()  # this one makes the optimiser's state
    with Operations() as operations:
        step()
    return operations.count


def outside_graphs(c: FullConfig) -> int:
    """The operations that `--compile` leaves eager. A dispatch mode would turn compiling off: the profiler counts."""
    from torch._dynamo.backends.common import aot_autograd  # takes seconds to import

    def marked(graph: Any, inputs: Any) -> Any:
        return make_boxed_func(record_function("graph")(graph.forward))

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=marked, keep_inference_input_mutations=True)  # marks backward graphs too
    with mock.patch.object(torch, "compile", partial(torch.compile, backend=backend)):
        step = whole_stepper(full_run.build(c, CPU, "fp32", compiled=True), c, CPU, compiled=True)
        step()
    with profile() as profiler:
        step()
    return sum(_launches(event) and not _nested(event) for event in profiler.events() or ())


def _launches(event: Any) -> bool:
    space, _, name = event.name.partition("::")
    copies = any(child.name in ("aten::_to_copy", "aten::clone") for child in event.cpu_children)
    return space == "aten" and (name not in _FREE.split() or copies)


def _nested(event: Any) -> bool:
    """In a compiled graph, or in another operation."""
    parent = event.cpu_parent
    return parent is not None and (parent.name.startswith(("graph", "aten::")) or _nested(parent))
