"""`pretrain`, `evaluate` and `load`. The first two turn keywords into options, and call what the commands call."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

import utils
from config import Parser
from twoview import calls, cli, commands, console, distributed, flags
from twoview.evaluation.model import Model, as_model, open_to_use
from twoview.weights.checkpoint import open_checkpoint
from utils import UserError


def pretrain(
    data: Any = None,
    method: str | None = None,
    *,
    backbone: nn.Module | str | None = None,
    transform: Callable[[Any], Any] | None = None,
    eval_transform: Callable[[Any], Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    **settings: Any,
) -> Model:
    """Train as train.py does, and return the model as `load` would. Ctrl-C, or a notebook's stop, saves and returns.

    data            what --data takes (default: the sample); an array of images; or a `Dataset` of `x` or `(x, label)`
    method          by default SimCLR
    backbone        any module that maps a batch to (N, D), of which a copy is trained; or what --arch takes
    transform       `x` -> one view, or a list of all the views. Without it, `x` is an image and gets our views.
    eval_transform  `x` -> the backbone's input for `embed` and the monitor
    settings        the flags of train.py, with underscores
    """
    if backbone is not None and "arch" in settings:
        raise UserError("backbone and arch both name the network: give one")
    settings |= {"data": data, "method": method, "arch" if isinstance(backbone, str) else "backbone": backbone}
    settings |= {"transform": transform, "eval_transform": eval_transform, "out": out, "resume": resume}
    if isinstance(teacher := settings.get("teacher"), Model):  # as it was loaded
        arch = teacher.config.arch if teacher.checkpoint.kind == "foreign" else None
        settings = {"teacher_arch": arch, "teacher_size": teacher.config.eval_size} | settings
    if isinstance(init := settings.get("init"), Model) and init.checkpoint.kind == "foreign":
        settings.setdefault("arch", init.config.arch)
    opened = {name: value.as_checkpoint() for name, value in settings.items() if isinstance(value, Model)}
    settings = {name: value.checkpoint.path if isinstance(value, Model) else value for name, value in settings.items()}

    with console.call(is_from_python=True):
        parser = commands.training_parser(method if isinstance(method, str) else "simclr")
        options = cli.parse_keywords(parser, **settings | {"workers": calls.workers_for(settings)})
        actions = cli.actions_of(parser).items()
        given = [flag for name, action in actions if settings.get(name) is not None for flag in action.option_strings]
        options.opened, device = opened, utils.pick_device(options.device)
        with calls.leaving_no_trace(device), utils.processes(device):
            folder = commands.run_training(options, device, given)
            checkpoint = utils.on_rank_zero(lambda: open_checkpoint(folder / "checkpoint.pt"))
        return as_model(replace(checkpoint, module=options.backbone), eval_transform, device)


def evaluate(
    model_or_source: Model | str | os.PathLike[str],
    data: Any = None,
    *,
    backbone: nn.Module | None = None,
    transform: Callable[[Any], Any] | None = None,
    eval_transform: Callable[[Any], Any] | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """What `linear_eval.py --json` prints. `data` is labelled, and by default the folder or the name of the run.

    `backbone` and `eval_transform` are as for `load`. `transform` augments custom inputs in `sgd` and `finetune`.
    """
    flags |= {"data": data, "backbone": backbone, "transform": transform, "eval_transform": eval_transform}
    opened = None
    if isinstance(model := model_or_source, Model):
        opened, model_or_source = model.as_checkpoint(), model.checkpoint.path
        flags = {"device": model.device} | flags | {"eval_transform": eval_transform or model.eval_transform}

    with console.call(is_from_python=True):
        flags |= {"checkpoint": _saved(model_or_source), "workers": calls.workers_for(flags)}
        options = cli.parse_keywords(commands.evaluation_parser(), **flags)
        with calls.leaving_no_trace(utils.pick_device(options.device)), distributed.alone():
            results: list[dict[str, Any]] = []
            try:
                return json.loads(json.dumps(commands.run_evaluation(options, opened, results.append)))
            except UserError as error:  # as from a full disk
                raise UserError(f"{error}. The result was {results[0]}") if results else error from None


def load(
    source: str | os.PathLike[str],
    *,
    backbone: nn.Module | None = None,
    eval_transform: Callable[[Any], Any] | None = None,
    arch: str | None = None,
    device: Any = "auto",
    image_size: int | None = None,
    pixel_range: tuple[float, float] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Model:
    """Open a run's folder, a classifier, any tool's weights, `timm:NAME` or `hf:NAME_OR_FOLDER`.

    A run of a custom network needs that module as `backbone`, and one that had an `eval_transform` needs it again.
    Another tool's weights need `arch` unless they are a ResNet's. The sizes, `mean` and `std` replace the model's.
    """
    with console.call(is_from_python=True):
        keywords = {"checkpoint": _saved(source), "arch": arch, "image_size": image_size, "pixel_range": pixel_range}
        flags.add_source(parser := Parser(None))
        options = cli.parse_keywords(parser, **keywords, mean=mean, std=std, backbone=backbone)
        checkpoint = open_to_use(options)
        config = flags.with_data_flags(checkpoint.config, options, is_its_data=True)
        return as_model(replace(checkpoint, config=config), eval_transform, utils.pick_device(str(device)))


def _saved(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        raise UserError(
            f"a {type(source).__name__} is no saved model. Give a file of its weights, with its network as arch; or a "
            "run that trained it, with the module as backbone="
        )
    return os.fspath(source)
