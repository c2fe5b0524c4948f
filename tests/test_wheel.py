import json
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution

import pytest

from helpers import ENVIRONMENT, ROOT


def test_the_wheel_keeps_to_one_name_and_its_commands_run_from_anywhere(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path))
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    (info,) = site.glob("*.dist-info")
    assert set(site.iterdir()) == {site / "twoview", info}
    (tmp_path / "utils.py").write_text("raise SystemExit('the wrong utils')")

    def command(name, *words):
        entry = Distribution.at(info).entry_points[name]
        script = [sys.executable, "-c", f"import {entry.module}; {entry.module}.{entry.attr}()", *words]
        return subprocess.check_output(script, cwd=tmp_path, env=ENVIRONMENT | {"PYTHONPATH": str(site)})

    command("twoview-train", "--max-steps", "1", "--eval-every", "0", "--out", "run")
    assert json.loads(command("twoview-eval", "run/checkpoint.pt", "--label-fraction", "0.02", "--json"))["top1"] > 40
    assert b"| simclr | 0 |" in command("twoview-compare", "run")
    command("twoview-export", "run/checkpoint.pt", "--weights", "backbone.pt")
    assert json.loads((tmp_path / "backbone.json").read_text())["arch"] == "quick"

    (tmp_path / "config.py").write_text("MINE = True")
    modules = sorted(file.stem for file in ROOT.glob("*.py") if file.stem != "twoview")
    program = f"""
import config, importlib, sys, numpy, twoview
for name in {modules}:
    importlib.import_module("twoview." + name)
assert config.MINE and set(sys.modules) & set({modules}) == {{"config"}}
print(twoview.load("run").embed([numpy.zeros((9, 7, 3), "uint8")]).shape)
"""
    environment = ENVIRONMENT | {"PYTHONPATH": str(site)}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment) == b"(1, 256)\n"
