"""The wheel and the editable install keep to one name, and work beside a program's own `utils` and `config`."""

import importlib
import json
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution

import numpy as np
import pytest

import losses
import train
from twoview.data.cache import Cache

from helpers import ENVIRONMENT, ROOT

PROGRAM = """
import config, importlib, sys, numpy, twoview
from twoview.losses import nt_xent
modules = {name: importlib.import_module("twoview." + name) for name in sys.argv[1:]}
assert config.MINE and set(sys.modules) & set(modules) == {"config"}
assert modules["train"].Method is modules["models"].Method
from twoview.data.cache import Cache
print(Cache().cached("shared", lambda: numpy.zeros(3, "uint8"), len))
print(twoview.load("run").embed([numpy.zeros((9, 7, 3), "uint8")]).shape)
"""


def install(kind, source, site):
    """Build and unpack, as pip does. Returns a function that runs a program which has that copy installed."""
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(source))
    (wheel,) = builder.build(directory=str(site.parent), versions=[kind])
    zipfile.ZipFile(wheel).extractall(site)

    def python(program, *words, cwd):
        command = [sys.executable, "-c", f"import site; site.addsitedir({str(site)!r})\n{program}", *words]
        return subprocess.check_output(command, cwd=cwd, env=ENVIRONMENT, text=True)

    return python


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["standard", "editable"])
def test_the_commands_and_modules_work_from_anywhere(kind, tmp_path):
    python = install(kind, ROOT, site := tmp_path / "site")
    (info,) = site.glob("*.dist-info")
    names = {path.name for path in site.iterdir()} - {info.name}
    assert names == ({"twoview"} if kind == "standard" else {"_twoview_editable.py", "twoview.pth"})
    (tmp_path / "utils.py").write_text("raise SystemExit('the wrong utils')")
    (tmp_path / "config.py").write_text("MINE = True")

    Cache().cached("shared", lambda: np.array([1, 2, 3], "uint8"), keep_if=len)

    commands = {
        "twoview-train": ["--max-steps", "1", "--eval-every", "0", "--out", "run"],
        "twoview-eval": ["run", "--label-fraction", "0.02", "--json"],
        "twoview-compare": ["run"],
        "twoview-export": ["run", "--weights", "backbone.pt"],
    }
    entries = Distribution.at(info).entry_points
    calls = [f"import {e.module}; {e.module}.{e.attr}({commands[e.name]})" for e in map(entries.__getitem__, commands)]
    said = python("\n".join([*calls, PROGRAM]), *(file.stem for file in ROOT.glob("*.py")), cwd=tmp_path)
    assert '"n_train": 200' in said and "| simclr | 0 |" in said and said.endswith("(1, 256)\n")
    assert "\n[1 2 3]\n" in said  # so the checkout and the installed copy share their entries
    assert json.loads((tmp_path / "backbone.json").read_text())["arch"] == "quick"


@pytest.mark.slow
def test_an_editable_install_follows_edits_and_leaves_the_checkouts_own_scripts_alone(tmp_path):
    fork = shutil.copytree(ROOT, tmp_path / "fork", ignore=shutil.ignore_patterns(".*", "tests", "docs", "*.pt"))
    python = install("editable", fork, tmp_path / "site")
    with open(fork / "losses.py", "a") as file:
        file.write("EDITED = True\n")
    program = "from twoview import losses, train; print(losses.EDITED, losses.__name__, train.Method.__module__)"
    assert python(program, cwd=tmp_path) == "True twoview.losses twoview.models\n"
    assert python(program, cwd=fork) == "True losses models\n"


def test_in_the_checkout_the_installed_names_are_the_same_modules():
    from twoview.losses import nt_xent

    from twoview import train as installed_name

    assert nt_xent is losses.nt_xent and installed_name is train
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("twoview.numpy")
