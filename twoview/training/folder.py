"""What the package checks of a run's folder before it reads the data, and the further files that it keeps there."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from run import FILES, check_folder, locked
from twoview import console
from twoview.console import flag
from twoview.data.folders import is_media, walk
from twoview.data.label_tables import is_table
from twoview.data.readers import RECORDS
from twoview.evaluation.verdict import VERDICT
from twoview.files import check_new_files
from twoview.full_config import FullConfig
from twoview.training import checks
from twoview.training.teacher import TARGETS, UNFINISHED_TARGETS
from twoview.weights.checkpoint import INITIAL, ORIGINAL, TEACHER, Checkpoint, open_checkpoint
from utils import LOCK, UserError

SETTINGS = "settings.json"
_FILES = (*FILES, INITIAL, ORIGINAL, TEACHER, TARGETS, UNFINISHED_TARGETS, VERDICT, RECORDS)


def find_checkpoint(out: Path | None, resume: bool, given: dict[str, Any], is_like: bool) -> Checkpoint | None:
    """The run to resume. If it crashed before its first step, a whole new command replaces it."""

    def is_whole(saved: dict[str, Any]) -> bool:
        """Whether this command names that run's data, method and weights. If not, it is meant to resume it."""
        names = "data", "method", "init", "teacher"
        return is_like or all(name in given or saved.get(name) == getattr(FullConfig, name) for name in names)

    if out is None:
        if resume:
            raise UserError("--resume continues the run in --out: give that folder too")
        return None
    with console.quiet(), locked(out) if (out / LOCK).exists() else nullcontext():
        pass  # a live run's folder is refused before the data is read
    if not ((path := out / "checkpoint.pt").exists() and resume):
        check_folder(out, 0, _FILES)
        check_new_files(None if path.exists() else path)  # whether the folder can be written
        if resume and (out / SETTINGS).exists() and not is_whole(json.loads((out / SETTINGS).read_bytes())):
            raise UserError(f"the run in {out} ended before its first checkpoint: give its whole command again")
        return None
    checkpoint = open_checkpoint(path)
    if checkpoint.kind != "run" or not checkpoint.optimizer:
        raise UserError(f"{path} lacks the state of a run: start a new one, with this file as --init")
    is_another = is_whole(vars(checkpoint.config)) and checks.changes(checkpoint.config, given)
    return checkpoint if checkpoint.step or not is_another else None


def clear_failed_start(out: Path, config: FullConfig) -> None:
    """Delete the files of a run that never took a step. The cache still has any teacher's features."""
    for name, source in ("init", config.init), ("teacher", config.teacher):
        if source and Path(source) in [(out / file).resolve() for file in _FILES]:
            raise UserError(f"this run would replace its own --{name}, {source}: choose another --out")
    for name in (name for name in _FILES if name != SETTINGS):
        (out / name).unlink(missing_ok=True)


def check_apart(out: Path | None, data: str | None) -> None:
    """A run's own folder inside the data is never read as data. So it must not be one that holds any."""
    if not (out and data and out.is_dir() and Path(data).is_absolute()):
        return
    root = Path(data).parent if is_table(data) else Path(data)
    if not out.resolve().is_relative_to(root) or (out.resolve() != root and (out / LOCK).exists()):
        return
    files = (file for file in walk(str(out)) if file not in ("views.png", "neighbours.png", "confusion.png"))
    if any(map(is_media, files)):
        raise UserError(f"{flag('out', out)} holds files of {data}: give the run a new folder of its own")
