"""The flat program stands alone, and every import runs downwards."""

import ast
import json
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from helpers import ENVIRONMENT, IMAGE_METHODS, RELATIVES, ROOT

FLAT = [
    "train",
    "linear_eval",
    "losses",
    "models",
    "augment",
    "utils",
    "networks",
    "config",
    "recipes",
    "loader",
    "run",
]
CALLERS = ["export", "compare", "twoview.commands", "twoview.calls", "twoview.api"]
FOLDERS = ["data", "weights", "evaluation", "training"]  # from the bottom up
# The imports that may run upwards, and never as a module loads.
LAZY = {("train", "twoview.commands"), ("linear_eval", "twoview.commands"), ("twoview", "twoview.api")}


def layer(module):
    """The flat program, the relatives, the package's modules that have no topic, its folders, and what calls those."""
    folder = module.removeprefix("twoview.").partition(".")[0]
    if folder in FOLDERS:
        return 3 + FOLDERS.index(folder)
    return 0 if module in FLAT else 1 if folder == "methods" else 7 if module in CALLERS else 2


def imports(file, modules):
    """(one of our modules, whether the file imports it at its top)."""
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else []:
            parent = getattr(node, "module", None)
            name = f"{parent}.{alias.name}" if f"{parent}.{alias.name}" in modules else parent or alias.name
            if name in modules:
                yield name, node.col_offset == 0


def test_thirteen_files_are_at_the_top_and_no_import_runs_upwards_or_in_a_circle():
    assert sorted(file.stem for file in ROOT.glob("*.py")) == sorted([*FLAT, "export", "compare"])
    files = [*ROOT.glob("*.py"), *ROOT.glob("methods/*.py"), *ROOT.glob("twoview/**/*.py")]
    modules = {".".join(f.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): f for f in files}
    edges = {(module, *found) for module, file in modules.items() for found in imports(file, modules)}
    assert {(a, b, at_top) for a, b, at_top in edges if layer(b) > layer(a)} == {(a, b, False) for a, b in LAZY}
    graph = {module: {b for a, b, _ in edges if a == module and (a, b) not in LAZY} for module in modules}
    assert len(list(TopologicalSorter(graph).static_order())) == len(modules)  # a circle raises
    assert not {f"twoview.{name}" for name in [*FLAT, "methods"]} & modules.keys()  # which an installed copy adds


@pytest.mark.slow
def test_importing_a_loss_loads_few_of_our_modules():
    program = "import sys; from twoview.losses import nt_xent; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=ENVIRONMENT, text=True).split()
    ours = [name for name in modules if name.partition(".")[0] in ("twoview", *FLAT)]
    assert "losses" in ours and len(ours) <= 12


@pytest.fixture
def alone(tmp_path):
    """Runs Python in a copy of the project that has neither twoview/ nor methods/."""
    left_out = shutil.ignore_patterns(".*", "__pycache__", "twoview", "methods", "runs", "released", "package")
    shutil.copytree(ROOT, copy := tmp_path / "flat", ignore=left_out)
    environment = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}

    def python(*words):
        return subprocess.run([sys.executable, *words], cwd=copy, env=environment, text=True, capture_output=True)

    python.folder = copy
    return python


@pytest.mark.slow
def test_the_flat_programs_tests_pass_without_the_package_and_the_relatives(alone):
    done = alone("-m", "pytest", "-q", "-m", "", "tests/flat")
    assert done.returncode == 0 and " passed" in done.stdout and "skipped" not in done.stdout, done.stdout[-4000:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["train.py", "--data", "docs"], "--data docs, and twoview/ is missing"),
        (["train.py", "--micro-batch-size", "8"], "--micro-batch-size 8, and twoview/ is missing"),
        (["train.py", "--method", "dino"], "no method dino"),
        (["linear_eval.py", "timm:resnet18"], "timm:resnet18, and twoview/ is missing"),
    ],
)
def test_a_command_that_needs_what_is_missing_ends_in_one_line(words, named, alone):
    done = alone(*words)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and named in done.stderr


RELATIVES_ALONE = """
import sys, linear_eval, train
for method in sys.argv[1:]:
    train.main(["--method", method, "--out", method, *"--batch-size 16 --max-steps 2 --eval-every 0".split()])
    linear_eval.main([method, "--mode", "knn", "--label-fraction", "0.02"])
"""


@pytest.mark.slow
def test_the_relatives_and_a_copy_of_one_need_no_package(alone):
    folder = shutil.copytree(ROOT / "methods", alone.folder / "methods")
    source = (folder / "barlow.py").read_text("utf-8")
    (folder / "mine.py").write_text(source.replace('"barlow"', '"mine"').replace("redundancy_weight=0.02", ""), "utf-8")
    methods = [*(method for method in IMAGE_METHODS if method in RELATIVES), "mine"]
    done = alone("-c", RELATIVES_ALONE, *methods)
    assert done.stdout.count("knn: top-1") == len(methods) and "warning" not in done.stderr, done.stderr[-4000:]
    saved = (json.loads((alone.folder / name / "settings.json").read_text()) for name in ("barlow", "mine"))
    assert [settings["redundancy_weight"] for settings in saved] == [0.02, 0.0051]
