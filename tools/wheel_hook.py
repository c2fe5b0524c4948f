"""Builds the wheel and the editable install. installing.py says what they hold."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_INSTALLING = Path(__file__).with_name("installing.py")


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        is_editable = version == "editable"
        included = build_data["force_include_editable" if is_editable else "force_include"]
        for number, (place, source) in enumerate((self._editable() if is_editable else self._package()).items()):
            copy = Path(self._scratch.name, str(number))
            copy.write_text(source, "utf-8")
            included[str(copy)] = place
        if not is_editable:
            included |= {str(file): f"twoview/assets/{file.name}" for file in Path(self.root).glob("assets/sample.*")}

    def _package(self) -> dict[str, str]:
        root, packaged = Path(self.root), runpy.run_path(str(_INSTALLING))["packaged"]
        places = {
            f"twoview/{file.relative_to(root).as_posix()}": file
            for file in [*root.glob("*.py"), *root.glob("methods/*.py")]
        }
        places |= {file.relative_to(root).as_posix(): file for file in root.glob("twoview/**/*.py")}
        return {place: packaged(file, root) for place, file in sorted(places.items())}

    def _editable(self) -> dict[str, str]:
        return {
            "_twoview_editable.py": _INSTALLING.read_text("utf-8"),
            "twoview.pth": f"import _twoview_editable; _twoview_editable.install_editable({self.root!a})\n",
        }

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
