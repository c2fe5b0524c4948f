"""What the package checks of a run's folder before it reads the data, and the further files that it keeps there."""

import json
from pathlib import Path
from typing import Any

from loader import checksum
from run import locked
from twoview import console
from twoview.console import flag
from twoview.data.folders import is_media, walk
from twoview.data.label_tables import is_table
from twoview.evaluation.verdict import VERDICT
from twoview.files import check_new_files
from twoview.full_config import FullConfig
from twoview.training import checks
from twoview.training.teacher import TARGETS, UNFINISHED_TARGETS
from twoview.weights.checkpoint import INITIAL, ORIGINAL, TEACHER, Checkpoint, open_checkpoint
from utils import LOCK, UserError, read_lines

SETTINGS = "settings.json"
_FIRST_FILES = (SETTINGS, "code.json", "code.diff", "views.png", INITIAL, ORIGINAL, TEACHER)  # before any checkpoint
_TARGETS = (TARGETS, UNFINISHED_TARGETS)
_LATER_FILES = ("checkpoint.pt", VERDICT, "evaluations.jsonl")


def find_checkpoint(out: Path | None, resume: bool, given: dict[str, Any], is_like: bool) -> Checkpoint | None:
    """The run to resume. One that has taken no step gives way to other settings, as after running out of memory."""

    def is_whole(saved: dict[str, Any]) -> bool:
        """Whether this command names all that run's ingredients. Part of its command would start quite another run."""
        names = "data", "method", "init", "teacher"
        return is_like or all(name in given or saved.get(name) == getattr(FullConfig, name) for name in names)

    if out is None:
        if resume:
            raise UserError(f"{flag('resume')} continues the run in {flag('out')}: give that folder too")
        return None
    check_not_live(out)
    path, has_trained = out / "checkpoint.pt", any(line.get("step") for line in read_lines(out / "metrics.jsonl"))
    if not path.exists():
        _check_unused(out, has_trained)
        if resume and (out / SETTINGS).exists() and not is_whole(json.loads((out / SETTINGS).read_bytes())):
            raise UserError(f"the run in {out} ended before its first checkpoint: give its whole command again")
        return None
    if not resume and (has_trained or not (out / LOCK).exists() or open_checkpoint(path).step != 0):
        raise UserError(f"{out} holds a run already: add {flag('resume', True)}, or choose another {flag('out')}")
    checkpoint = open_checkpoint(path)
    if checkpoint.kind != "run" or not checkpoint.optimizer:
        raise UserError(f"{path} lacks the state of a run: start a new one, with this file as {flag('init')}")
    is_another = is_whole(vars(checkpoint.config)) and checks.changes(checkpoint.config, given)
    return checkpoint if resume and (checkpoint.step or not is_another) else None


def _check_unused(out: Path, has_trained: bool) -> None:
    """A folder with no checkpoint may hold the user's files, and what a run left that ended as it began."""
    was_a_runs = (out / LOCK).exists() and (out / SETTINGS).exists()  # `rm DIR/*` leaves the lock
    if has_trained or any(out.glob("checkpoint-[0-9]*.pt")):
        raise UserError(f"{out} holds a run whose checkpoint.pt is gone: put that back, or choose another --out")
    names = _LATER_FILES if was_a_runs else (*_LATER_FILES, *_FIRST_FILES, *_TARGETS)
    check_new_files(*(out / name for name in names), None if (out / LOCK).exists() else out / "metrics.jsonl")


def forget_first_attempt(out: Path, config: FullConfig) -> object:
    """The files of one that ended before its first step, but for a teacher's features. Returns what those are of."""
    names, checkpoint = (*_FIRST_FILES, *_LATER_FILES), out / "checkpoint.pt"
    for name, source in ("init", config.init), ("teacher", config.teacher):
        if source and Path(source) in [(out / file).resolve() for file in names]:
            raise UserError(f"this run would replace its own {flag(name)}, {source}: choose another {flag('out')}")
    had = _origin_of_targets(out, open_checkpoint(checkpoint).data_fingerprint) if checkpoint.exists() else None
    for name in reversed(names):
        (out / name).unlink(missing_ok=True)
    return had


def keep_targets_if(out: Path, had: object, data_fingerprint: str | None) -> None:
    """If the new attempt has that teacher and those items."""
    if not had or had != _origin_of_targets(out, data_fingerprint):
        for name in _TARGETS:
            (out / name).unlink(missing_ok=True)


def _origin_of_targets(out: Path, data_fingerprint: str | None) -> object:
    if not (out / TEACHER).exists():
        return None
    teacher = open_checkpoint(out / TEACHER)
    return teacher.config, [checksum(x.flatten().numpy()) for x in teacher.model.values()], data_fingerprint


def check_not_live(out: Path) -> None:
    """An early refusal, before the data is read."""
    if (out / LOCK).exists():
        with console.quiet(), locked(out):
            pass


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
