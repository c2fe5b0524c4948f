"""Self-supervised pre-training.

python train.py --method simclr --batch-size 256
torchrun --nproc_per_node=8 train.py --data cifar10
"""

import json
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import config as settings
import loader
import losses
import networks
import utils
from config import Config, Parser, Range, Schedule, flag_of
from models import Method, build_method
from recipes import RECIPES
from run import Run, find_checkpoint
from utils import UserError


def training_loop(
    model: Method,
    optimizer: Optimizer,
    scaler: "LossScaler",
    batches: Iterable[tuple[int, Sequence[Tensor], Tensor, Tensor]],
    config: Config,
    schedule: Schedule,
    precision: str,
) -> Iterator[tuple[Tensor, float]]:
    """Take one step for each batch, and yield its loss and its learning rate.

    The loop is the same for every method. It counts steps and not epochs: the order of the data, the views and the
    schedules are all functions of the step, so a run can resume anywhere.
    """
    ddp_model: nn.Module = model
    if torch.distributed.is_initialized():  # under torchrun, `backward` then averages the processes' gradients
        ddp_model = DistributedDataParallel(model, **utils.ddp_options(model))
    device, statistics = utils.device_of(model), networks.own_statistics(model)

    for step, views, items, labels in batches:
        progress = step / schedule.total_steps  # from 0 to 1
        model.begin_step(config.seed, step, epochs_done=step / schedule.steps_per_epoch)
        model.set_batch(items, labels)  # which images these are, for a method that asks; SimCLR, MoCo and BYOL do not
        lr = utils.learning_rate(step, schedule.total_steps, config.lr, schedule.warmup_steps, config.lr_decay)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]  # 1, unless biases or a pretrained backbone learn more slowly
            model.schedule_group(group, progress)

        with utils.autocast(device, precision):
            loss = ddp_model(views)

        # In fp16 the scaler multiplies the loss, so that small gradients do not round to 0. Otherwise it does nothing.
        # The loss weight is 1, unless a recipe matches another code's scale. The logged loss is without it.
        scaler.scale(loss * config.loss_weight).backward()
        scaler.unscale_(optimizer)
        if config.clip_norm:
            utils.clip_each_gradient(model, config.clip_norm)  # tensor by tensor, as in DINO
        model.before_step()

        scaler.step(optimizer)  # optimizer.step(), unless the gradients overflowed in fp16
        scaler.update()
        optimizer.zero_grad()

        if not scaler.overflowed:
            model.after_step(progress)  # the EMA, and MoCo's queue
            utils.average_(statistics)  # so that all processes keep the same model
        yield loss.detach(), lr


def train(run: Run) -> None:
    parts, precision = (run.model, run.optimizer, run.scaler), run.options.precision
    for loss, lr in training_loop(*parts, run.batches(), run.config, run.schedule, precision):
        run.record_step(loss, lr)  # logs, saves and stops


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors(out_of_memory="lower --batch-size, or use --micro-batch-size to keep every negative"):
        options, _ = build_parser(add_help=False).parse_known_args(argv)
        method = getattr(options, "method", "simclr")  # read first, as a file in methods/ adds its own flags
        options, others = (parser := build_parser(method)).parse_known_args(argv)
        given = settings.given_settings(options, settings.settings_class(method).__dataclass_fields__)
        device = utils.use_device(options.device)
        with utils.processes(device):  # init_process_group, under torchrun
            others = others or utils.on_rank_zero(lambda: needs_the_package(given, options.out))
            if others:  # your own files, others' weights, or an earlier release's run
                utils.check_package(others)
                from twoview import commands

                return commands.train(argv, method, device)

            saved = utils.on_rank_zero(lambda: find_checkpoint(options.out, options.resume, given))
            restore_flags(parser, options, argv or sys.argv, saved and saved.get("flags", {}))
            config, data = settings_and_data(given, saved)
            options.precision = utils.pick_precision(options.precision or "auto", device)
            with Run(config, data, build(config, device, options.precision, options.compile), options, saved) as run:
                train(run)
            utils.print0(f"Next: {utils.command('linear_eval.py', run.folder / 'checkpoint.pt')}")


def settings_and_data(given: dict[str, Any], saved: Any) -> tuple[Config, loader.Data]:
    """The checkpoint's settings, or else those of the recipe that suits the data, changed by the flags."""
    asked: dict[str, Any] = {"method": "simclr", "data": "sample"} | (saved["config"] if saved else {}) | given
    asked["data"] = loader.locate(asked["data"])
    data = loader.load(asked["data"])
    if saved:
        config = settings.settings_class(asked["method"])(**asked)
    else:
        asked["recipe"] = given.get("recipe") or settings.default_recipe(asked["method"], data.recipe)
        config = settings.resolve(**asked).for_classes(data.train.classes)
        config.check(given)
    config.check_batch(utils.world_size(), len(data.train))
    return config, data


def build(config: Config, device: torch.device, precision: str, compiled: bool = False) -> tuple[Any, Any, Any]:
    """The model, its optimiser and the scaler."""
    model = build_method(config)
    networks.global_batch_norm(model)  # over all processes, but for MoCo's, which keeps its groups
    prepare(model, device, compiled)
    return model, build_optimizer(model, config, precision), LossScaler(model, device, enabled=precision == "fp16")


def prepare(model: Method, device: torch.device, compiled: bool) -> None:
    """Move it to the device. With `compiled`, its networks and losses each become a few fused kernels in training."""
    torch.backends.cudnn.benchmark = True
    torch.empty(33_000_000, dtype=torch.uint8)  # once it has freed so much, glibc keeps a step's memory for the next
    for network in utils.place(model, device).find_networks():
        if not any(parameter.requires_grad for parameter in network.parameters()):  # a momentum encoder
            networks.turn_off_dropout(network)
        if compiled:
            compile_network(network)
    if compiled:  # every function under `@in_float32`. The method's own `forward`, with its gathers, stays in Python.
        functions = {name: _compiled_loss(f) for name, f in vars(losses).items() if hasattr(f, "__wrapped__")}
        model.forward = utils.replacing(losses, functions)(model.forward)


def compile_network(network: nn.Module) -> None:
    """For training. Evaluation, with its other shapes, stays eager."""
    eager, compiled = network.forward, utils.compiled(network.forward)
    network.forward = lambda *inputs, **options: (compiled if network.training else eager)(*inputs, **options)


def _compiled_loss(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The graph returns the terms to log. If it called `log` itself, it would depend on what was logged before."""

    @utils.compiled
    def with_terms(logs: bool, *args: Any, **options: Any) -> tuple[Tensor, dict[str, Tensor]]:
        terms: dict[str, Any] = {}
        if logs:
            options["log"] = lambda **more: terms.update(more)
        value = loss(*args, **options)
        return value, {name: torch.as_tensor(term).detach() for name, term in terms.items()}

    def call(*args: Any, log: losses.Log = losses.no_log, **options: Any) -> Tensor:
        value, terms = with_terms(log is not losses.no_log, *args, **options)
        log(**terms)
        return value

    return call


def build_optimizer(model: Method, c: Config, precision: str = "fp32") -> Optimizer:
    """In the papers, SimCLR and BYOL use LARS, and MoCo SGD. The loop sets the learning rate anew in each step."""
    groups = utils.parameter_groups(model, c, model.parameter_groups())
    if c.optimizer == "lars":
        return utils.LARS(groups, c.lr, c.weight_decay, c.lr_in_momentum)
    if c.optimizer == "sgd":
        return torch.optim.SGD(groups, c.lr, momentum=0.9, weight_decay=c.weight_decay, foreach=True)
    if c.optimizer in ("adam", "adamw"):
        adam = torch.optim.Adam if c.optimizer == "adam" else torch.optim.AdamW
        return adam(groups, c.lr, betas=(c.adam_beta1, 0.999), weight_decay=c.weight_decay, fused=True)
    return utils.Muon(groups, c.lr, c.weight_decay, precision)


class LossScaler(torch.amp.GradScaler):
    """A GradScaler that tells when it has skipped a step, and then undoes what that step did to batch norm."""

    overflowed = False  # in the latest step

    def __init__(self, model: nn.Module, device: torch.device, enabled: bool, init_scale: float = 2.0**16) -> None:
        super().__init__(device.type, init_scale, enabled=enabled)
        if enabled:
            model.register_forward_pre_hook(self._remember_statistics)

    def _remember_statistics(self, model: nn.Module, inputs: Any) -> None:
        self._restore_statistics = networks.remember_statistics(model)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        before = self.get_scale()  # without fp16 this is 1, and waits for nothing
        super().update(new_scale)
        self.overflowed = self.get_scale() < before  # the scale falls whenever a step is skipped
        if self.overflowed:
            self._restore_statistics()


def build_parser(method: str = "simclr", **options: Any) -> Parser:
    more = "python train.py --method dino --help adds a relative's flags, and python train.py --help-all the package's."
    parser = Parser(__doc__, more, **options)
    parser.add_settings(fields(settings.settings_class(method)))
    add, steps, epochs = parser.add_argument_group("the run").add_argument, Range(int, 1), Range(int, 0)
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue the run in --out, or start it if it has no checkpoint")
    add("--compile", action="store_true", help="torch.compile the networks, loss and views: for long GPU runs")
    add("--save-every", type=Range(float, 0), default=120, metavar="S", help="seconds between saves (default: 120)")
    add("--log-every", type=steps, metavar="STEPS", help="steps between logs (default: 20; 100 on a GPU)")
    add("--eval-every", type=epochs, metavar="EPOCHS", help="epochs between kNN checks; 0 for none (default: 1/4 run)")
    add("--keep-every", type=steps, metavar="EPOCHS", help="also keep a numbered checkpoint this often")
    add("--no-online-probe", action="store_true", help="do not train a linear probe on the labels beside the method")
    return parser


# Any other flag of `build_parser` is part of the experiment: it is saved, restored and compared.
NOT_SETTINGS = "out", "resume", "compile", "save_every", "log_every", "eval_every", "keep_every", "no_online_probe"


def restore_flags(parser: Parser, options: Namespace, words: Any, saved: Any, may_change: bool = False) -> None:
    """A fork's flags that are not among the `words` get their `saved` values. All become `options.flags` too."""
    ours = *NOT_SETTINGS, *settings.settings_class(getattr(options, "method", "simclr")).__dataclass_fields__
    values, given = parser.added_flags(options, ours), {word.partition("=")[0] for word in words}
    for action in (each for each in parser._actions if saved is not None and each.dest in values):
        name, had = action.dest, saved.get(action.dest, values[action.dest])
        if given.isdisjoint(action.option_strings):
            setattr(options, name, action.type(had) if callable(action.type) and isinstance(had, str) else had)
        elif values[name] != saved.get(name, action.default) and not may_change:
            change = f"{flag_of(name)} {values[name]} (it has {saved.get(name)})"
            raise UserError(f"--resume cannot change the run to {change}: drop that, or choose another --out")
    options.flags = parser.added_flags(options, ours)


def needs_the_package(given: dict[str, Any], out: Path | None) -> list[str]:
    """What the flags, the recipe or the run in `out` ask for that the flat program lacks."""
    if not loader.locate(given.get("data", "sample")):
        return [f"--data {given['data']}"]
    recipes = {name: recipe for (name, method), recipe in RECIPES.items() if method == given.get("method", "simclr")}
    asked = [given] + [recipe | given for name, recipe in recipes.items() if given.get("recipe") in (name, None)]
    if out and (out / "checkpoint.pt").exists():
        asked.append(utils.load_checkpoint(out / "checkpoint.pt", mapped=True)["config"])
    elif out and (out / "settings.json").exists() and (out / utils.LOCK).exists():  # it crashed before its first step
        asked.append(json.loads((out / "settings.json").read_bytes()))
    return [*dict.fromkeys(flag for values in asked for flag in settings.beyond_the_flat_program(values))][:5]


if __name__ == "__main__":
    main()
