"""Self-supervised pre-training.

python train.py --method simclr --batch-size 256
torchrun --nproc_per_node=8 train.py --data cifar10
"""

import argparse
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import batching
import cli
import config as settings
import features
import optim
import run
import utils
from config import Config
from data import TrainingBatches
from models import Method, build_method
from supervisor import Plan, Supervisor


def train(args: argparse.Namespace, device: torch.device) -> None:
    # Set-up: the settings, the data, the model, and where to start.
    precision = cli.pick_precision(args.precision, device)
    config, data, checkpoint = run.prepare(args)  # from the recipe and the flags, or from the run that resumes
    split = data.dataset.train
    plan = Plan.of(config, len(split))

    model, optimizer, scaler = build(config, device, precision, args.compile)
    state = run.State(config, model, optimizer, scaler, split.fingerprint(), args.eval_data, data.seen)
    start = state.begin(checkpoint)
    del checkpoint  # a second copy of the weights

    train_step = make_step(model, optimizer, scaler, precision, config.loss_weight)
    rows = utils.my_rows(config.batch_size)  # this process's share of each global batch
    loader = TrainingBatches(split.to(device), config, rows, view_policies=model.view_policies(config))
    batches = loader(range(start, plan.total_steps), device, args.workers)

    # The loop. It counts steps, not epochs: the order, the views and the schedules are all functions of the step.
    with Supervisor(args, state, plan, start, data, precision) as supervisor, closing(batches):
        for step, (views, items) in enumerate(supervisor.ahead(batches), start):
            model.begin_step(config.seed, step, epochs_done=step / plan.steps_per_epoch)
            lr = optim.learning_rate(step, plan.total_steps, config.lr, plan.warmup_steps, config.lr_decay)
            loss = train_step(views, lr, step / plan.total_steps)

            supervisor.count_step(loss, lr, items)
            supervisor.save_if_due()
            supervisor.report_if_due()
            supervisor.stop_if_asked()


def make_step(
    model: Method, optimizer: Optimizer, scaler: GradScaler, precision: str, loss_weight: float
) -> Callable[[Sequence[Tensor], float, float], Tensor]:
    """The training step, which is the same for every method, precision and number of processes."""
    parallel_model: nn.Module = model
    if torch.distributed.is_initialized():  # under torchrun: average the processes' gradients during `backward`
        parallel_model = DistributedDataParallel(model, **utils.ddp_options())
    device_type = "cuda" if next(model.parameters()).is_cuda else "cpu"
    optimizer.register_step_pre_hook(lambda *_: model.before_step())

    def train_step(views: Sequence[Tensor], lr: float, progress: float) -> Tensor:
        """`progress` is the share of the run that came before this step."""
        optim.set_learning_rate(optimizer, lr)
        for group in optimizer.param_groups:
            model.schedule_group(group, progress)
        overflow = batching.OverflowGuard(model, scaler)

        with torch.amp.autocast(device_type, dtype=cli.DTYPES[precision], enabled=precision != "fp32"):
            loss = parallel_model(views)
        scaler.scale(loss * loss_weight).backward()  # the scaler does nothing unless the precision is fp16
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        if overflow.happened():  # the scaler skipped this step, so nothing else may keep a trace of it
            overflow.undo_statistics()
        else:
            model.after_step(progress)  # such as the EMA and MoCo's queue
            batching.average_statistics(model)  # of batch norm, between the processes
        return loss.detach()

    return train_step


def build(
    config: Config, device: torch.device, precision: str, compiled: bool = False
) -> tuple[Method, Optimizer, GradScaler]:
    """The model, made ready for this hardware from the outside, with its optimiser and its gradient scaler."""
    model = build_method(config)
    if not config.micro_batch_size:  # a micro-batch is normalised by its own statistics
        batching.global_batch_norm(model, device)
    if config.fold_groups:
        batching.fold_groups(model)
    features.place(model, device)
    for network in model.find_networks():  # the loss and its gathers stay in plain Python, on the whole batch
        if compiled:
            batching.compile_network(network)
        if config.micro_batch_size:
            batching.use_micro_batches(network, config.micro_batch_size)
    torch.backends.cudnn.benchmark = True

    optimizer = optim.build_optimizer(
        model,
        config.optimizer,
        config.lr,
        config.weight_decay,
        config.spare_norm_and_bias,
        named_groups=model.parameter_groups(),
        bias_lr_scale=config.bias_lr_scale,
        lr_in_momentum=config.lr_in_momentum,
        backbone_lr_scale=config.backbone_lr_scale,
        clip_norm=config.clip_norm,
    )
    return model, optimizer, GradScaler(device.type, enabled=precision == "fp16")


def _parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    seconds, epochs = cli.number(float, 0), cli.number(int, 0)

    add = parser.hardware.add_argument
    add("--precision", choices=cli.PRECISIONS, default="auto", help="mixed precision (default: the device's fastest)")
    add("--compile", action="store_true", help="torch.compile the networks; worth it for long runs on a GPU")

    add = parser.add_argument_group("saving and monitoring").add_argument
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue the run in --out, or start it if it has no checkpoint")
    add("--keep-every", type=cli.number(int, 1), metavar="EPOCHS", help="also keep a numbered checkpoint this often")
    add("--like", type=cli.checkpoint, metavar="RUN", help="take this run's settings; other flags change them")
    add("--save-every", type=seconds, default=120, metavar="SECONDS", help="time between checkpoints (default: 120)")
    add(
        "--eval-data", metavar="DATA", help="a labelled folder or table for the kNN monitor, where --data has no labels"
    )
    add("--eval-every", type=epochs, metavar="EPOCHS", help="epochs between kNN checks; 0 for none (default: 1/4 run)")
    add("--no-online-probe", action="store_true", help="do not train a linear probe on the labels beside the method")

    settings.add_flags(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    with cli.one_line_errors(out_of_memory="add or lower --micro-batch-size (try 64), which keeps every negative"):
        args = _parser().parse_args(argv)
        device = cli.pick_device(args.device)
        utils.start_processes(device)
        train(args, device)
        utils.stop_processes()


if __name__ == "__main__":
    main()
