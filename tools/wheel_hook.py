"""Builds the wheel: the flat files go into one package, and their imports of each other become `twoview.NAME`.

So an installed copy puts no generic name, such as `utils`, into site-packages or into a program's modules.
"""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def _packaged(source: str, modules: list[str]) -> str:
    names = "|".join(modules)
    source = re.sub(rf"^( *)import ({names})\b", r"\1from twoview import \2", source, flags=re.MULTILINE)
    return re.sub(rf"^( *)from ({names}) import ", r"\1from twoview.\2 import ", source, flags=re.MULTILINE)


class PackageHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("an editable install cannot rewrite the imports: work in the checkout, or leave out -e")
        self._scratch = tempfile.TemporaryDirectory()
        files = sorted(Path(self.root).glob("*.py"))
        modules = [file.stem for file in files if file.stem != "twoview"]
        for file in files:
            copy = Path(self._scratch.name, "__init__.py" if file.stem == "twoview" else file.name)
            copy.write_text(_packaged(file.read_text("utf-8"), modules), "utf-8")
            build_data["force_include"][str(copy)] = copy.name  # pyproject.toml puts it into twoview/

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
