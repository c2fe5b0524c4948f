"""The core stands alone, and every import runs downwards."""

import ast
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter

import numpy as np
import pytest

from helpers import ENVIRONMENT, METHODS, ROOT

CORE = ["losses", "models", "augment", "utils", "networks", "config", "recipes"]
SCRIPTS = ["train", "linear_eval", "export", "compare"]
FOLDERS = ["data", "weights", "evaluation", "training"]  # from the bottom up
# The imports that may run upwards, and never as a module loads.
LAZY = {("networks", "twoview.weights.hubs"), ("twoview", "twoview.api")}


def layer(module):
    """The core, what has no topic, the folders, the scripts, and last `pretrain` and `evaluate`, which call those."""
    folder = module.removeprefix("twoview.").partition(".")[0]
    if folder in FOLDERS:
        return 2 + FOLDERS.index(folder)
    return 0 if module in CORE else 6 if module in SCRIPTS else 7 if module == "twoview.api" else 1


def imports(file, modules):
    """(one of our modules, whether the file imports it at its top)."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            parent = getattr(node, "module", None)
            name = f"{parent}.{alias.name}" if f"{parent}.{alias.name}" in modules else parent or alias.name
            if name in modules:
                yield name, node.col_offset == 0


def test_eleven_files_are_at_the_top_and_no_import_runs_upwards_or_in_a_circle():
    assert sorted(file.stem for file in ROOT.glob("*.py")) == sorted(CORE + SCRIPTS)
    files = [*ROOT.glob("*.py"), *ROOT.glob("twoview/**/*.py")]
    modules = {".".join(f.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): f for f in files}
    edges = {(module, *found) for module, file in modules.items() for found in imports(file, modules)}
    assert {(a, b, at_top) for a, b, at_top in edges if layer(b) > layer(a)} == {(a, b, False) for a, b in LAZY}
    graph = {module: {b for a, b, _ in edges if a == module} for module in modules}
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)  # a circle raises


@pytest.mark.slow
def test_importing_a_loss_loads_few_of_our_modules():
    program = "import sys; from twoview.losses import nt_xent; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=ENVIRONMENT, text=True).split()
    ours = [name for name in modules if name.partition(".")[0] in ("twoview", *CORE, *SCRIPTS)]
    assert "losses" in ours and len(ours) <= 12


@pytest.fixture
def alone(tmp_path):
    """Runs Python in a folder that has the core and the minimal example, and nothing else of ours."""
    for file in *(f"{name}.py" for name in CORE), "examples/minimal.py":
        shutil.copy(ROOT / file, tmp_path)
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}
    return lambda *words: subprocess.check_output([sys.executable, *words], cwd=tmp_path, env=environment, text=True)


EVERY_METHOD = """
import sys, numpy, torch, augment, config, models
for method in sys.argv[1:]:
    c = full_config.resolve(method, batch_size=16, local_views=2)
    model = models.build_method(c)
    before = [p.clone() for p in model.encoder.backbone.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    views = augment.random_views(torch.randint(256, (16, 3, 32, 32)), c.view_policies(), numpy.random.default_rng(0))
    model([torch.randn(16, 1600), torch.full((16,), 1600)] if c.audio else views).backward()
    optimizer.step()
    model.after_step(0.0)
    print(not any(map(torch.equal, before, model.encoder.backbone.parameters())), "twoview" in sys.modules)
"""


@pytest.mark.slow
def test_the_core_alone_trains_every_method(alone):
    assert alone("-c", EVERY_METHOD, *METHODS) == "True False\n" * len(METHODS)


@pytest.mark.slow
def test_the_minimal_example_lowers_its_loss_beside_the_core_alone(alone, tmp_path):
    """MoCo's loss first rises, as real keys replace the random ones. test_train.py shows that it learns."""
    with np.load(ROOT / "assets" / "sample.npz") as sample:
        np.savez(tmp_path / "few.npz", **{name: array[::5] for name, array in sample.items()})
    program = "import minimal\nfor case in ('simclr', 13), ('byol', 21), ('moco', 2): minimal.main(*case, 'few.npz')"
    simclr, byol, moco = alone("-c", program).split("untrained")[1:]
    for said in simclr, byol, moco:
        losses, accuracies = (list(map(float, re.findall(rf"{word} ([\d.]+)", said))) for word in ("loss", "accuracy"))
        assert len(accuracies) == 2 and min(accuracies) > 60
        assert said is moco or losses[-1] < max(losses) - 0.3
