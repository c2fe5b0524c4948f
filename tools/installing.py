"""What makes an installed copy keep to the one name `twoview`.

The source says `import losses`. Installed, the files at the top and methods/ lie inside the package, and those imports
read `from twoview import losses`. So a program's own `utils` or `config` never meets ours. A wheel holds the rewritten
files. An editable install holds this file, and rewrites each module of the checkout as it is imported.
"""

import re
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType


def packaged(file: Path, checkout: Path) -> str:
    """The file's source, with its imports of the top files rewritten. No line moves."""
    names = "|".join(["methods", *(top.stem for top in checkout.glob("*.py"))])
    source = re.sub(rf"^( *)import ({names})\b", r"\1from twoview import \2", file.read_text("utf-8"), flags=re.M)
    return re.sub(rf"^( *)from ({names})\b(\S*) import ", r"\1from twoview.\2\3 import ", source, flags=re.M)


class _Loader(SourceFileLoader):
    checkout: Path

    def get_code(self, name: str) -> CodeType:
        """Compiled anew each time, as __pycache__ belongs to the checkout's own use of the file."""
        return compile(packaged(Path(self.path), self.checkout), self.path, "exec", dont_inherit=True)


class _Finder(MetaPathFinder):
    def __init__(self, checkout: Path) -> None:
        self._checkout = checkout

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, *inside = name.split(".")
        if package != "twoview" or self._is_in_a_checkout():
            return None
        place = (
            self._checkout.joinpath(*inside) if inside[:1] == ["methods"] else self._checkout.joinpath(package, *inside)
        )
        top_file = self._checkout.joinpath(f"{'.'.join(inside)}.py")
        for file in place / "__init__.py", place.with_suffix(".py"), top_file:
            if file.is_file():
                loader = _Loader(name, str(file))
                loader.checkout = self._checkout
                return spec_from_file_location(name, file, loader=loader)
        return None

    def _is_in_a_checkout(self) -> bool:
        """A program that runs in one, such as its train.py, takes that package as it is."""
        if imported := sys.modules.get("twoview"):
            return not isinstance(imported.__loader__, _Loader)
        found = PathFinder.find_spec("twoview")
        return bool(found and found.origin)


def install_editable(checkout: str) -> None:
    sys.meta_path.insert(0, _Finder(Path(checkout)))
