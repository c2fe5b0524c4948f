"""What would leave a GPU idle, counted on the CPU: tensor operations, compilations, and bytes read ahead."""

from functools import partial

import pytest
import torch

import augment
import loader
import losses
import train
from loader import TrainingBatches
from methods.cpc import SequenceEncoder
from methods.dim import PatchEncoder
from networks import build_backbone
from run import Run
from twoview import full_config
from twoview.data.items import Items
from twoview.training import full_run

from helpers import METHODS, assert_identical, in_float64, metrics, relative_error, run
from package_helpers import load
from stepping import Operations, eager, outside_graphs

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


@pytest.mark.parametrize(("method", "limit"), [("moco", 1640), ("byol", 940), ("simclr", 590)])
def test_the_operations_of_a_whole_cifar_step(method, limit, monkeypatch):
    """A whole step cannot take fewer operations than the forward and backward pass of its network on one view."""
    monkeypatch.setattr("networks.Conv2d", torch.nn.Conv2d)  # a GPU takes torch's own convolution on tiny maps too
    c = full_config.resolve(method, "cifar", batch_size=16, image_size=8)
    backbone, view = build_backbone(c.arch, c.small_stem), torch.randn(2, 3, 8, 8)
    with Operations() as one_pass:
        backbone(view).sum().backward()
    assert 0 < one_pass.count < eager(c) <= limit


def test_a_logging_step_adds_a_few_operations(images, tmp_path, monkeypatch):
    counts, record_step = [], Run.record_step

    def counting(*arguments):
        with Operations() as operations:
            record_step(*arguments)
        counts.append(operations.count)

    monkeypatch.setattr(Run, "record_step", counting)
    words = ["--arch", "resnet18", "--image-size", 8, "--optimizer", "sgd", "--batch-size", 4, "--lr", 1e-3]
    run("byol", images, tmp_path, *words, "--max-steps", 4, "--log-every", 3)
    _, plain, logging, _ = counts
    assert plain < 50 and plain < logging < plain + 50


@pytest.fixture(scope="module")
def backend():
    """It runs graphs as they are, and keeps a list of them. With one for all methods, they share those of the views."""

    def keep(graph, _):
        keep.graphs.append(graph)
        return graph

    torch.compiler.reset()
    return keep


@pytest.fixture
def graphs(backend, monkeypatch):
    """Those that `--compile` makes in this test. A break in one is an error."""
    backend.graphs, compile = [], torch.compile

    def whole(function, **options):
        in_pieces = isinstance(getattr(function, "__self__", None), PatchEncoder | SequenceEncoder)  # a hook; a GRU
        return compile(function, fullgraph=not in_pieces, backend=backend, **options)

    monkeypatch.setattr(torch, "compile", whole)
    return backend.graphs


@pytest.mark.parametrize("method", METHODS)
def test_compiled_graphs_have_no_break_and_none_is_made_after_the_first_step(
    method, data, graphs, tmp_path, monkeypatch
):
    """Five steps cross an epoch's end, a kNN check, saves, the jitter's orders and the thawing of DINO's prototypes."""
    so_far, record_step, plain = [], Run.record_step, (dict(vars(losses)), dict(vars(augment)))
    words = ["--max-steps", 5, "--eval-every", 1, "--log-every", 2]
    words += [] if method == "cpc" else ["--image-size", 16, "--eval-size", 8, "--hidden-dim", 32]
    words += ["--local-views", 2, "--blur-prob", 0.5, 0.1, "--solarize-prob", 0, 0.2] if method == "dino" else []
    with in_float64():
        plain_run = run(method, data, tmp_path / "eager", *words)
        monkeypatch.setattr(Run, "record_step", lambda *given: so_far.append(len(graphs)) or record_step(*given))
        compiled = run(method, data, tmp_path / "compiled", *words, "--compile")
    assert relative_error(compiled["model"], plain_run["model"]) < 1e-6
    assert so_far == [len(graphs)] * 5 and graphs
    logs = [[line | {"images_per_second": 0} for line in metrics(tmp_path / name)] for name in ("eager", "compiled")]
    assert logs[0] == [pytest.approx(line, rel=1e-5) for line in logs[1]]
    assert all(
        getattr(module, name) is was
        for module, its in zip((losses, augment), plain, strict=True)
        for name, was in its.items()
    )


def test_compiling_leaves_few_operations_of_a_whole_step_outside_its_graphs():
    c = full_config.resolve("simclr", "cifar", arch="quick", batch_size=16, image_size=8)
    assert 30 < outside_graphs(c) < 100  # the optimiser and the online probe stay eager


def test_compiling_keeps_a_loss_that_a_program_has_put_in_place_of_ours(monkeypatch):
    monkeypatch.setattr(losses, "nt_xent", mine := lambda *_, **options: torch.tensor(7.0))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    model = full_run.build(full_config.resolve(), CPU, "fp32", compiled=True)[0]
    assert model(torch.randn(2, 4, 3, 16, 16)) == 7 and losses.nt_xent is mine


@pytest.mark.parametrize(("kind", "method"), [("photos", "simclr"), ("sounds", "cpc")])
def test_reading_ahead_keeps_to_its_bytes_and_changes_no_batch(kind, method, request, monkeypatch):
    c = full_config.resolve(method, batch_size=30)
    batches = TrainingBatches(load(request.getfixturevalue(kind), c).train, c, slice(15, 30))
    expected, sizes, stream = list(batches(range(2, 5), CPU, 0)), [], Items.stream

    def measuring(*arguments):
        for tensors, items in stream(*arguments):
            sizes.append(tensors[0].nbytes if c.audio else sum(x.nbytes for x in tensors))
            yield tensors, items

    monkeypatch.setattr(Items, "stream", measuring)
    monkeypatch.setattr(loader, "PREFETCH_BYTES", budget := 100_000)
    assert_identical(list(batches(range(2, 5), CPU, 2)), expected)
    assert 2 * 2 * max(sizes) <= budget  # two workers, with two jobs each


def test_a_compiled_loss_has_float32_gradients_under_autocast_and_no_setting_outlives_it(monkeypatch):
    from torch._dynamo import config as dynamo
    from torch._functorch import config as autograd

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    z, gradients = torch.randn(2, 32, 16, requires_grad=True), []
    before = dynamo.recompile_limit, autograd.backward_pass_autocast
    for loss in losses.nt_xent, train._compiled_loss(losses.nt_xent):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(*z, 0.1)
        gradients += torch.autograd.grad(value, z)
    assert (gradients[1] - gradients[0]).norm() < 1e-5 * gradients[0].norm()
    assert (dynamo.recompile_limit, autograd.backward_pass_autocast) == before
