"""The networks that a run's folder keeps beside its own: the initial weights, at two sizes, and the teacher."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from twoview import console
from twoview.data import inputs
from twoview.data.history import History
from twoview.evaluation.verdict import gets_a_verdict
from twoview.flags import is_hub_name
from twoview.full_config import PREPROCESSING, FullConfig
from twoview.training.start import Start
from twoview.weights.checkpoint import INITIAL, ORIGINAL, TEACHER, Checkpoint, save_backbone
from twoview.weights.custom_backbone import is_custom
from twoview.weights.loading import load_backbone

_OF_THE_DATA = (
    *("data", "holdout", "group_similar", "columns", "trust_layout"),
    *("pixel_range", "found_pixel_range", "ignore_alpha", "data_rules"),
)


def for_the_runs_data(theirs: FullConfig, run: FullConfig) -> FullConfig:
    """Another network keeps its size, mean and std. How the data is read, and whether whole, is the run's to say."""
    shared = {name: getattr(run, name) for name in _OF_THE_DATA}
    return replace(theirs, **shared, eval_whole=theirs.eval_whole or run.eval_whole)


def save(folder: Path, start: Start, backbone: Any, config: FullConfig, history: History) -> None:
    """`backbone` is the run's own, before its first step."""
    if gets_a_verdict(config) or is_custom(config.arch):
        save_backbone(folder / INITIAL, backbone, config, history)
    if start.init and (native := _at_native_resolution(start.init, config)):
        with console.quiet():
            save_backbone(folder / ORIGINAL, load_backbone(replace(start.init, config=native)), native, history)
    if start.teacher:
        save_backbone(folder / TEACHER, start.teacher.backbone, start.teacher.checkpoint.config, history)


def _at_native_resolution(init: Checkpoint, config: FullConfig) -> FullConfig | None:
    """The run's settings with the size and preprocessing of `--init`, where those are known and are others."""
    if not inputs.are_images(config) or is_custom(config.arch):
        return None
    if init.kind == "foreign" and not (is_hub_name(config.arch) or config.arch.startswith("resnet")):
        return None
    theirs = for_the_runs_data(init.config, config)
    native = replace(config, **{name: getattr(theirs, name) for name in (*PREPROCESSING, "arch", "arch_config")})
    return None if native == config else native
