"""SimCLR by twoview, by lightly, by lightly with kornia, and the bare network. Each item they yield is one step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import kornia.augmentation as K
import numpy as np
import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler

import train
import utils
from augment import to_device
from benchmarks.common import CORES, rate
from config import Schedule
from loader import TrainingBatches
from methods.distill import Distill
from models import Method
from networks import FirstFeatures, build_backbone
from twoview.data.items import Items
from twoview.full_config import FullConfig
from twoview.training import full_run
from twoview.weights.checkpoint import open_checkpoint
from twoview.weights.loading import load_initial_weights

ENDLESS = 10**9  # steps, for a run that is only timed


@dataclass(frozen=True)
class Training:
    backbone: nn.Module
    steps: Iterator[Any]
    method: Any = None  # of ours


def _steps(c: FullConfig, split: Items, total: int, clock: Iterator[float] | None) -> tuple[Schedule, Iterable[int]]:
    """A schedule, and the steps of it to take: all `total`, or those at which a `clock` of fractions stands."""
    schedule = Schedule.of(c, len(split))
    if not clock:
        return replace(schedule, total_steps=total), range(total)
    warmup = ENDLESS * schedule.warmup_steps // schedule.total_steps  # the same share of the run
    return Schedule(ENDLESS, ENDLESS, warmup), (int(fraction * ENDLESS) for fraction in clock)


def _learning_rates(c: FullConfig, split: Items, total: int, clock: Iterator[float] | None = None) -> Iterator[float]:
    schedule, steps = _steps(c, split, total, clock)
    return (utils.learning_rate(step, schedule.total_steps, c.lr, schedule.warmup_steps, c.lr_decay) for step in steps)


def ours(
    c: FullConfig,
    split: Items,
    device: torch.device,
    precision: str,
    total: int = ENDLESS,
    compiled: bool = False,
    clock: Iterator[float] | None = None,
    backbone: nn.Module | None = None,
) -> Training:
    model, optimizer, scaler = full_run.build(c, device, precision, compiled, backbone)
    if c.init:
        load_initial_weights(model, open_checkpoint(c.init, c.arch), c)
    schedule, steps = _steps(c, split, total, clock)
    if isinstance(model, Distill):  # a step takes as long, whatever the teacher said
        model.set_targets(torch.randn(len(split), c.embedding_dim, device=device))

    def batches() -> Iterator[tuple[int, list[Tensor], Tensor, Tensor]]:
        loader, label_of = TrainingBatches(split, c, compiled=compiled), split.labels.numpy()
        for step, (views, rows) in zip(steps, loader(range(total), device, workers=0), strict=False):
            items, labels = to_device(np.stack([rows, label_of[rows]]), device)
            yield step, views, items, labels

    loop = train.training_loop(model, optimizer, scaler, batches(), c, schedule, precision)
    return Training(model.encoder.backbone, loop, model)


def on_one_batch(c: FullConfig, views: Sequence[Tensor], device: torch.device, precision: str) -> Training:
    model, optimizer, scaler = full_run.build(c, device, precision)
    rows = torch.arange(c.batch_size, device=device)
    batches = ((step, views, rows, rows) for step in range(ENDLESS))
    loop = train.training_loop(model, optimizer, scaler, batches, c, Schedule(1, ENDLESS, 0), precision)
    return Training(model.encoder.backbone, loop, model)


def _set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def bare(c: FullConfig, device: torch.device, precision: str, compiled: bool = False) -> Iterator[None]:
    """The same backbone, head and optimiser on a fixed batch, with no views and a trivial loss."""
    model, optimizer, scaler = full_run.build(c, device, precision, compiled)
    _set_learning_rate(optimizer, 1e-6)
    x = torch.randn(c.views * c.batch_size, 3, c.image_size, c.image_size).to(device, memory_format=torch.channels_last)
    weights = torch.randn(len(x), c.embedding_dim, device=device)
    while True:
        with utils.autocast(device, precision):
            z = model.encoder(x)
        scaler.scale((z.float() * weights).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


class LightlyPairs(Dataset):
    """Decoded images in memory, as torchvision's CIFAR10 keeps them, through lightly's transform with no blur."""

    def __init__(self, split: Items, size: int, min_crop: float) -> None:
        assert split.pixels is not None, "this benchmark needs images that are small enough to be in memory"
        self.pixels = split.pixels.permute(0, 2, 3, 1).contiguous().numpy()
        self.transform = SimCLRTransform(input_size=size, min_scale=min_crop, cj_strength=0.5, gaussian_blur=0.0)

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, row: int) -> list[Tensor]:
        return self.transform(Image.fromarray(self.pixels[row]))


def lightly(
    c: FullConfig,
    split: Items,
    device: torch.device,
    tuned: bool,
    workers: int,
    total: int = ENDLESS,
    clock: Iterator[float] | None = None,
    precision: str = "auto",
) -> Training:
    """lightly's transform, head and loss around our backbone.

    Usual: 32 px, float32 and its CIFAR-10 benchmark's settings. Tuned: our crops, optimiser, temperature, precision
    and memory layout.
    """
    c = c if tuned else replace(usual(c), image_size=32)
    torch.manual_seed(c.seed)
    views, lrs = _lightly_views(c, split, device, workers), _learning_rates(c, split, total, clock)
    return _lightly(build_backbone(c.arch, c.small_stem), c, views, device, tuned, lrs, precision=precision)


def kornia(
    c: FullConfig,
    split: Items,
    device: torch.device,
    total: int = ENDLESS,
    compiled: bool = False,
    precision: str = "auto",
    clock: Iterator[float] | None = None,
) -> Training:
    """Tuned lightly, with kornia's views of whole batches in place of lightly's transform."""
    torch.manual_seed(c.seed)
    views, lrs = kornia_views(c, split, device), _learning_rates(c, split, total, clock)
    return _lightly(build_backbone(c.arch, c.small_stem), c, views, device, True, lrs, compiled, precision)


def usual(c: FullConfig) -> FullConfig:
    """With the crops, temperature and optimiser of lightly's CIFAR-10 benchmark."""
    c = replace(c, min_crop=0.08, temperature=0.5, loss_weight=1.0, warmup_epochs=0, lr_decay="cosine")
    return replace(c, optimizer="sgd", lr=0.06 * c.batch_size / 128, weight_decay=5e-4, spare_norm_and_bias=False)


def _lightly_views(c: FullConfig, split: Items, device: torch.device, workers: int) -> Iterable[Sequence[Tensor]]:
    """The epochs follow each other in one pass of the loader, so that its workers never run dry between them."""
    pairs = LightlyPairs(split, c.image_size, c.min_crop)
    order = RandomSampler(pairs, num_samples=ENDLESS)
    return DataLoader(pairs, c.batch_size, sampler=order, num_workers=workers, pin_memory=device.type == "cuda")


def kornia_views(c: FullConfig, split: Items, device: torch.device) -> Iterator[Sequence[Tensor]]:
    """The images stay on the device, and both views take one call. The default crop would loop over the images."""
    assert split.pixels is not None
    images = split.pixels.to(device)
    transform = nn.Sequential(
        K.RandomResizedCrop((c.image_size, c.image_size), (c.min_crop, 1.0), cropping_mode="resample"),
        K.RandomHorizontalFlip(p=c.flip_prob),
        K.ColorJitter(*c.jitter, p=c.jitter_prob),
        K.RandomGrayscale(p=c.gray_prob),
        K.Normalize(c.mean, c.std),
    )
    while True:
        for rows in torch.randperm(len(images), device=device).split(c.batch_size)[: len(images) // c.batch_size]:
            yield transform(images[rows.repeat(2)] / 255).chunk(2)


def _lightly(
    backbone: Any,
    c: FullConfig,
    batches: Iterable[Sequence[Tensor]],
    device: torch.device,
    fast: bool,
    lrs: Iterator[float],
    compiled: bool = False,
    precision: str = "auto",
) -> Training:
    precision = utils.pick_precision(precision, device) if fast else "fp32"
    layout = torch.channels_last if fast else torch.contiguous_format
    if c.head_layers:
        head = SimCLRProjectionHead(backbone.width, c.hidden_dim, c.embedding_dim, c.head_layers)
    else:
        head = FirstFeatures(backbone.width, c.embedding_dim)
    model: Any = nn.Sequential(backbone, head)
    model.to(device, memory_format=layout)
    if compiled:
        for network in model:
            train.compile_network(network)
    torch.backends.cudnn.benchmark = True
    method = Method()  # only to get our optimiser
    method.encoder = model
    optimizer = train.build_optimizer(method, c)
    criterion, scaler = NTXentLoss(c.temperature), torch.amp.GradScaler(device.type, enabled=precision == "fp16")

    def steps() -> Iterator[None]:
        for lr, views in zip(lrs, batches, strict=False):
            with utils.autocast(device, precision):
                loss = criterion(*(model(x.to(device, non_blocking=True, memory_format=layout)) for x in views))
            scaler.scale(loss * c.loss_weight).backward()
            _set_learning_rate(optimizer, lr)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            yield

    return Training(backbone, steps())


def best_for_lightly(c: FullConfig, split: Items, device: torch.device, steps: int, precision: str) -> tuple[int, int]:
    """The counts of workers and of threads that tuned lightly is fastest with."""

    def speed(counts: tuple[int, int]) -> float:
        torch.set_num_threads(counts[1])
        return rate(lightly(c, split, device, True, counts[0], precision=precision).steps, steps, c.batch_size, device)

    some = sorted({max(1, CORES // 2), CORES})
    best = max([(0, CORES), *product(some, some)], key=speed)
    torch.set_num_threads(CORES)
    return best
