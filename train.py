"""Self-supervised pre-training.

python train.py --method simclr --batch-size 256
torchrun --nproc_per_node=8 train.py --data cifar10
"""

import argparse
import math
import textwrap
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

import batching
import cli
import config as settings
import features
import optim
import pictures
import run
import sources
import utils
from config import Config
from data import TrainingBatches
from models import Method, build_method
from monitor import LOG_EVERY, KnnCheck, Monitor


def build(
    config: Config, device: torch.device, precision: str, compiled: bool = False
) -> tuple[Method, torch.optim.Optimizer, torch.amp.GradScaler]:
    """The model, made ready for this hardware from the outside, with its optimiser and its gradient scaler."""
    model = build_method(config)
    if not config.micro_batch_size:
        batching.global_batch_norm(model, device)
    features.place(model, device)
    for network in model.children():  # compiling only the networks leaves the methods' gathers in plain Python
        if compiled:
            network.forward = torch.compile(network.forward)
        if config.micro_batch_size:
            batching.use_micro_batches(network, config.micro_batch_size)
    torch.backends.cudnn.benchmark = True
    c = config
    optimizer = optim.build_optimizer(model, c.optimizer, c.lr, c.weight_decay, c.spare_norm_and_bias)
    return model, optimizer, torch.amp.GradScaler(device.type, enabled=precision == "fp16")


def make_step(
    model: Method, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, precision: str, loss_weight: float
) -> Callable[[Sequence[Tensor], float, float], Tensor]:
    """The training step, which is the same for every method, precision and number of processes."""
    parallel_model = utils.data_parallel(model)

    def train_step(views: Sequence[Tensor], lr: float, progress: float) -> Tensor:
        undo_statistics = batching.remember_statistics(model) if scaler.is_enabled() else None
        with cli.autocast(views[0].device, precision):
            loss = parallel_model(views)
        scaler.scale(loss * loss_weight).backward()

        optim.set_learning_rate(optimizer, lr)
        scale = scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

        if undo_statistics and scaler.get_scale() < scale:  # fp16 overflowed, and the scaler skipped this step
            undo_statistics()
        else:
            model.after_step(progress)  # the slow encoder and the queue
            batching.average_statistics(model)
        return loss.detach()

    return train_step


def train(args: argparse.Namespace, device: torch.device) -> None:
    config, checkpoint = run.settle(args)
    precision = cli.pick_precision(args.precision, device)
    model, optimizer, scaler = build(config, device, precision, args.compile)
    if config.init and not checkpoint:
        run.load_initial_weights(model, config)

    dataset = sources.load(config.data, config.audio, config.holdout, prefer_val=True)
    labelled = sources.load(args.eval_data, config.audio, prefer_val=True) if args.eval_data else dataset
    if args.eval_data:
        sources.check_labelled(labelled, f"--eval-data {args.eval_data}")
    settings.check_data_size(config, len(dataset.train))
    steps_per_epoch = len(dataset.train) // config.batch_size
    total = config.max_steps or config.epochs * steps_per_epoch
    warmup = round(config.warmup_epochs * steps_per_epoch)
    knn_every = math.ceil(total / 4) if args.eval_every is None else args.eval_every * steps_per_epoch
    # A check embeds half as many images as were trained on since the last, which costs under a tenth of the run.
    knn = KnnCheck.sample(labelled, config, min(knn_every, total) * config.batch_size // 2) if knn_every else None

    state = run.State(config, model, optimizer, scaler, dataset.train.fingerprint(), args.eval_data)
    start = state.restore(checkpoint) if checkpoint else 0
    del checkpoint
    out = args.out or utils.on_rank_zero(lambda: run.new_folder(config.method))
    _describe(config, dataset, knn, f"{utils.world_size()} x {device.type} in {precision}", range(start, total))
    if utils.rank() == 0 and not config.audio and not (out / "views.png").exists():
        pictures.save_views(out / "views.png", dataset.train, config)

    train_step = make_step(model, optimizer, scaler, precision, config.loss_weight)
    my_batches = TrainingBatches(dataset.train.to(device), config, utils.my_rows(config.batch_size))
    interruptions = run.Interruptions(args.save_every)
    with (
        closing(Monitor(out, model.encoder, config.batch_size, start, total)) as monitor,
        closing(my_batches(range(start, total), device, args.workers)) as batches,
        interruptions.catching_signals(),
    ):
        if knn and start == 0:
            monitor.write(0, {"knn_top1": knn(model.encoder.backbone, args.workers, precision)})
        for step, (views, _) in enumerate(batches, start + 1):  # `step` counts from 1, the schedules from 0
            lr = optim.learning_rate(step - 1, total, config.lr, warmup)
            monitor.count(train_step(views, lr, (step - 1) / total))

            save_due, stop_signal = interruptions.poll()
            save_due = save_due or stop_signal > 0 or step == total
            knn_due = knn is not None and (step % knn_every == 0 or step == total)
            if save_due or knn_due or step % LOG_EVERY == 0:  # the only time that we wait for the device
                metrics = monitor.training_metrics(step) | {"lr": lr}
                may_recover = scaler.get_scale() > 1  # in fp16, from an overflow, while the scale can still fall
                if not state.is_finite() or not (math.isfinite(metrics["loss"]) or may_recover):
                    raise SystemExit(f"the loss is not finite by step {step}, so nothing more is saved: lower --lr")
                if knn and knn_due:
                    metrics["knn_top1"] = knn(model.encoder.backbone, args.workers, precision)
                monitor.write(step, metrics)
            if save_due:
                state.save(out, step)
            if stop_signal and step < total:
                cli.say(f"Stopped and saved at step {step:,}. To go on, add: --out {out} --resume")
                raise SystemExit(128 + stop_signal)
    monitor.summarise(bool(dataset.classes), args.eval_data)


def _describe(config: Config, dataset: sources.Dataset, knn: KnnCheck | None, hardware: str, steps: range) -> None:
    pairs = (f"{name}={v:.4g}" if isinstance(v, float) else f"{name}={v}" for name, v in config.in_use().items())
    cli.say(textwrap.fill(" ".join(pairs).replace(", ", ","), 110, break_long_words=False, break_on_hyphens=False))
    held = "streamed" if dataset.train.images is None else "in memory"
    cli.say(f"{len(dataset.train):,} training items, {held}; {steps.stop:,} steps on {hardware}")
    if steps.start:
        cli.say(f"Resuming after step {steps.start:,}")
    cli.say(f"kNN monitor: {len(knn.queries):,} queries in a bank of {len(knn.bank):,}" if knn else "kNN monitor: off")


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("--precision", choices=cli.PRECISIONS, default="auto", help="default: the fastest that the device has")
    add("--compile", action="store_true", help="torch.compile the networks; worth it for long runs on a GPU")
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add("--resume", action="store_true", help="continue the run in --out, or start it if it has no checkpoint")
    add("--save-every", type=cli.number(float, 0), default=120, metavar="SECONDS", help="default: %(default)s")
    add("--eval-data", metavar="DIR", help="labelled data for the kNN monitor, where --data has no labels")
    add("--eval-every", type=cli.number(int, 0), metavar="EPOCHS", help="0 for no kNN checks (default: four a run)")
    settings.add_flags(parser)
    with cli.one_line_errors(out_of_memory="add or lower --micro-batch-size (try 64), which keeps every negative"):
        args = parser.parse_args(argv)
        device = cli.pick_device(args.device)
        utils.start_processes(device)
        train(args, device)
        utils.stop_processes()


if __name__ == "__main__":
    main()
