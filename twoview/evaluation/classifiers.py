"""From labels to a classifier: a linear probe on frozen features or on augmented images, or a fine-tuned network.

Each chooses its one setting on a held-out fifth of the training labels, in whole groups, then trains on all of them.
Held-out labels also calibrate its confidence. None ever sees the test split.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

import utils
from config import Config
from recipes import RECIPES
from twoview import console, hardware, optim
from twoview.data.dataset import UNLABELLED, Split, fold_numbers, validation_rows
from twoview.data.loader import TrainingBatches
from twoview.evaluation import features
from twoview.evaluation.calibration import calibrate_
from twoview.evaluation.metrics import accuracy
from twoview.weights.hubs import LibraryBackbone
from utils import UserError

_DECAYS = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
FINETUNE_LRS = (1e-4, 1e-3, 1e-2)
TRANSFORMER_LRS = (3e-6, 1e-5, 3e-5, 1e-4)
SGD_LRS = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # from DINO's to MoCo's, for a batch of 256
SGD_EPOCHS = 90
_ENOUGH_TO_CALIBRATE = 400  # held-out labels; with fewer, cross-validation lets every label take part
_FOLDS = 10  # of that
_HEAD_LR = 1e-2
_MAX_COPIED = 2**25  # numbers
_Chunks = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # one pass over some features and their labels


def _merit(scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """Accuracy first. The loss settles ties, which are common with few labels. A diverged model never wins."""
    if not scores.isfinite().all():
        return -math.inf, -math.inf
    return accuracy(scores, labels), -F.cross_entropy(scores, labels.to(scores.device)).item()


@torch.no_grad()
def _fold(head: nn.Linear, mean: Tensor, std: Tensor) -> nn.Linear:
    """From a layer that takes (x - mean) / std, the layer that takes x."""
    head.weight.div_(std)
    head.bias.sub_(head.weight @ mean)
    return head.requires_grad_(False)


def _zero_head(width: int, n_classes: int, device: torch.device) -> nn.Linear:
    head = nn.Linear(width, n_classes, device=device)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


def linear_probe(
    vectors: Tensor,
    labels: Tensor,
    n_classes: int,
    seed: int = 0,
    groups: np.ndarray | None = None,
    calibrated: bool = False,
) -> tuple[nn.Linear, float]:
    """Logistic regression on (N, D) features, and its weight decay.

    The features are standardised and the problem is convex, so there is no learning rate to get wrong.
    """
    mean, std = vectors.mean(dim=0), vectors.std(dim=0)
    std = std + 0.01 * std.mean() + 1e-30  # a feature that is nearly constant must not blow up
    std = std.maximum(1e-6 * mean.abs())  # nor the rounding error of its mean, if all are constant
    labels, held_out = labels.to(vectors.device), validation_rows(labels, groups, seed)

    def standardized(rows: np.ndarray) -> _Chunks:
        """Small features are standardised once. Large ones are at every pass, so that no second copy is held."""

        def chunks() -> Iterator[tuple[Tensor, Tensor]]:
            for part in torch.from_numpy(np.flatnonzero(rows)).split(2**16 if vectors.is_cuda else 2**13):
                yield vectors[part].sub_(mean).div_(std), labels[part]

        return partial(iter, list(chunks())) if vectors.numel() <= _MAX_COPIED else chunks

    def path(rows: np.ndarray, decays: Sequence[float]) -> Iterator[nn.Linear]:
        head = _zero_head(vectors.shape[1], n_classes, torch.device("cpu"))
        solutions = _logistic_path(head, standardized(rows), int(rows.sum()), decays)
        return (copy.deepcopy(solution).to(vectors.device) for solution in solutions)

    decay, held_out_scores = 1e-2, {}
    if held_out.any():
        held_out_chunks = standardized(held_out)
        for each, head in zip(_DECAYS, path(~held_out, _DECAYS), strict=True):
            with torch.no_grad():
                held_out_scores[each] = torch.cat([head(x) for x, _ in held_out_chunks()])
        decay = max(_DECAYS, key=lambda each: (_merit(held_out_scores[each], labels[held_out]), each))
    decays = [larger for larger in _DECAYS if larger >= decay]
    *_, head = path(np.ones(len(labels), dtype=bool), decays)

    if calibrated and held_out.sum() >= _ENOUGH_TO_CALIBRATE:
        calibrate_(head, held_out_scores[decay], labels[held_out])
    elif calibrated:
        calibrate_(head, *_out_of_fold((vectors - mean) / std, labels, n_classes, groups, seed, decays))
    return _fold(head, mean, std), decay


def _out_of_fold(
    x: Tensor, labels: Tensor, n_classes: int, groups: np.ndarray | None, seed: int, decays: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Scores from probes that each lack one fold of the labels, for the items of that fold; and their labels.

    An item is left out if its probe never met its class. The probes are fitted as one problem, which is quicker.
    """
    folds = torch.from_numpy(fold_numbers(labels.cpu(), groups, _FOLDS, seed)).to(x.device)
    trains = folds[:, None] != torch.arange(_FOLDS, device=x.device)  # (N, folds)
    weights, heads = trains / trains.sum(dim=0).clamp(min=1), _zero_head(x.shape[1], _FOLDS * n_classes, x.device)

    def objective(decay: float) -> Tensor:
        heads.zero_grad()
        each = F.cross_entropy(heads(x).view(-1, n_classes), labels.repeat_interleave(_FOLDS), reduction="none")
        total = each @ weights.flatten() + decay / 2 * heads.weight.square().sum()
        total.backward()
        return total.detach()

    for decay in decays:
        _solver(heads).step(partial(objective, decay))
    is_met = (F.one_hot(labels, n_classes).T.to(x) @ trains.to(x))[labels, folds] > 0
    scores = heads(x).detach().view(len(x), _FOLDS, n_classes)[torch.arange(len(x)), folds]
    return scores[is_met], labels[is_met]


def _solver(head: nn.Linear) -> torch.optim.LBFGS:
    return torch.optim.LBFGS(head.parameters(), max_iter=100, history_size=20, line_search_fn="strong_wolfe")


def _logistic_path(head: nn.Linear, chunks: _Chunks, n: int, decays: Sequence[float]) -> Iterator[nn.Linear]:
    """Minimise cross-entropy + decay / 2 |W|^2 on n items for each decay in turn, each from the last's solution.

    The head is on the CPU, wherever the features are. On a GPU, L-BFGS would wait for it 40 times in each iteration.
    """

    def objective(decay: float) -> Tensor:
        head.zero_grad()
        total = decay / 2 * head.weight.square().sum()
        total.backward()
        for rows, targets in chunks():
            scores = F.linear(rows, head.weight.to(rows.device), head.bias.to(rows.device))
            loss = F.cross_entropy(scores, targets, reduction="sum").cpu() / n
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    for decay in console.progress(decays, desc="linear probe"):
        _solver(head).step(partial(objective, decay))
        yield head


def _crops_and_flips(config: Config, batch_size: int, min_crop: float) -> Config:
    """A network whose inputs are the user's own gets their transform instead, or with none the plain items."""
    config = replace(config, batch_size=batch_size, image_size=config.eval_size, min_crop=min_crop)
    config = replace(config, own_views=config.own_input)
    if RECIPES.get((config.recipe, config.method), {}).get("flip_prob") == 0:  # the method's choice, not the user's
        config = replace(config, flip_prob=Config.flip_prob)
    if config.interpolation != "bicubic":
        config = replace(config, interpolation="bilinear")
    return replace(config, jitter_prob=0.0, gray_prob=0.0, blur_prob=(0.0, 0.0), solarize_prob=(0.0, 0.0))


def _training_precision(given: str | None, device: torch.device) -> str:
    """bf16 where the hardware has it, unless another is given. fp16 would need a gradient scaler."""
    return "bf16" if hardware.pick_precision(given or "auto", device) == "bf16" else "fp32"


def sgd_probe(
    backbone: Any,
    train: Split,
    n_classes: int,
    config: Config,
    workers: int = 0,
    epochs: int = SGD_EPOCHS,
    lrs: Sequence[float] = SGD_LRS,
    precision: str | None = None,
) -> tuple[nn.Linear, float]:
    """The papers' probe, and its learning rate: SGD with momentum and no decay, on random crops and flips.

    One pass of the backbone serves two heads for each of `lrs`. The first never learns from the held-out labels, which
    choose among them. The second learns from all. No features are kept, so memory does not grow with the data.
    """
    device, held_out = next(backbone.parameters()).device, validation_rows(train.labels, train.groups, config.seed)
    views = _crops_and_flips(config, batch_size=min(len(train), 256), min_crop=0.08)
    trials, finals = ([_zero_head(backbone.width, n_classes, device) for _ in lrs] for _ in range(2))
    groups = [
        {"params": [*trial.parameters(), *final.parameters()], "lr_scale": lr * views.batch_size / 256}
        for trial, final, lr in zip(trials, finals, lrs, strict=True)
    ]
    optimizer, total = torch.optim.SGD(groups, momentum=0.9), epochs * (len(train) // views.batch_size)
    precision = _training_precision(precision, device)
    trial_labels = train.labels.masked_fill(torch.from_numpy(held_out), UNLABELLED)

    backbone.eval()
    loader = TrainingBatches(train.to(device), views, view_policies=views.view_policies()[:1])
    with closing(loader(range(total), device, workers)) as batches:
        for step, (inputs, items) in enumerate(console.progress(batches, total=total, desc="linear probe by SGD")):
            with torch.no_grad(), hardware.autocast(device, precision):
                vectors = backbone(*(inputs[:1] if views.own_views else inputs)).to(torch.get_default_dtype())
            for heads, labels in (trials, trial_labels[items]), (finals, train.labels[items]):
                if (labels != UNLABELLED).any():
                    targets = labels.to(device)
                    each = [F.cross_entropy(head(vectors), targets, ignore_index=UNLABELLED) for head in heads]
                    torch.stack(each).sum().backward()
            optim.set_learning_rate(optimizer, utils.learning_rate(step, total, peak=1.0, warmup_steps=0))
            optimizer.step()
            optimizer.zero_grad()

    best, scores, labels = _best_head(trials, backbone, train[held_out], config, workers)
    if not finals[best].weight.isfinite().all():
        raise UserError("the probe diverged at every learning rate, or the features are not finite: try a lower --lr")
    return calibrate_(finals[best].requires_grad_(False), scores, labels), lrs[best]


@torch.no_grad()
def _best_head(
    heads: list[nn.Linear], backbone: nn.Module, held_out: Split, config: Config, workers: int
) -> tuple[int, Tensor, Tensor]:
    """Its number, and its scores of up to 8,192 of the items, with their labels. With no items it is the middle one."""
    merits, some = np.zeros((len(heads), 2)), (heads[0].weight[:0], held_out.labels[:0])
    for part in np.array_split(np.random.default_rng(0).permutation(len(held_out)), len(held_out) // 2**13 + 1):
        vectors, kept = features.embed(backbone, held_out[np.sort(part)], config, workers)
        if len(kept):
            some = vectors, held_out.labels[np.sort(part)[kept]]
            merits += len(kept) * np.array([_merit(head(vectors), some[1]) for head in heads])
    best = max(range(len(heads)), key=lambda i: tuple(merits[i])) if len(some[1]) else len(heads) // 2
    return best, heads[best](some[0]), some[1]


def finetune_lrs(backbone: nn.Module) -> Sequence[float]:
    """Batch norm makes a network tolerant of large steps. One without it, such as a ViT, needs far smaller ones."""
    is_hubs = isinstance(backbone, LibraryBackbone)
    return (
        TRANSFORMER_LRS if is_hubs and not any(isinstance(m, _BatchNorm) for m in backbone.modules()) else FINETUNE_LRS
    )


def finetune(
    backbone: nn.Module,
    train: Split,
    n_classes: int,
    config: Config,
    workers: int = 0,
    epochs: int | None = None,
    lrs: Sequence[float] = FINETUNE_LRS,
    precision: str | None = None,
    calibrated: bool = False,
) -> tuple[nn.Module, nn.Linear, float]:
    """A trained copy of the backbone, its head, and which of the `lrs` the backbone was trained at."""
    lr, held_out = lrs[len(lrs) // 2], validation_rows(train.labels, train.groups, config.seed)

    def trial(lr: float) -> tuple[Tensor, Tensor]:
        tuned, head = _train_supervised(backbone, train[~held_out], n_classes, config, workers, epochs, lr, precision)
        vectors, kept = features.embed(tuned, train[held_out], config, workers)
        return head(vectors), train.labels[held_out][kept]

    trials = {each: trial(each) for each in lrs} if (len(lrs) > 1 or calibrated) and held_out.any() else {}
    lr = max(trials, key=lambda each: _merit(*trials[each]), default=lr)
    tuned, head = _train_supervised(backbone, train, n_classes, config, workers, epochs, lr, precision)
    return tuned, calibrate_(head, *trials[lr]) if trials else head, lr


def _train_supervised(
    backbone: Any,
    train: Split,
    n_classes: int,
    config: Config,
    workers: int,
    epochs: int | None,
    lr: float,
    precision: str | None,
) -> tuple[nn.Module, nn.Linear]:
    """AdamW on crops and flips, at the size that evaluation uses. By default for 10 epochs."""
    config = _crops_and_flips(config, batch_size=min(len(train), 64), min_crop=0.5)
    steps_per_epoch = len(train) // config.batch_size
    epochs = epochs or 10
    total = max(epochs * steps_per_epoch, min(20 * epochs, 200))  # an epoch of few labels is too few steps to learn in

    device = next(backbone.parameters()).device
    precision = _training_precision(precision, device)
    backbone, head = copy.deepcopy(backbone).train(), _zero_head(backbone.width, n_classes, device)
    # This makes the feature scale irrelevant. Its running statistics must catch up even in a very short run.
    norm: Any = nn.BatchNorm1d(backbone.width, momentum=min(1, 0.1 + 8 / total), affine=False, device=device)
    optimizers = {
        optim.build_optimizer(part, "adamw", lr, 0.05): peak for part, peak in [(backbone, lr), (head, _HEAD_LR)]
    }

    loader = TrainingBatches(train.to(device), config, view_policies=config.view_policies()[:1])
    batches = loader(range(total), device, workers)
    with closing(batches):
        for step, (inputs, items) in enumerate(console.progress(batches, total=total, desc=f"fine-tuning at {lr:g}")):
            utils.seed_dropout(config.seed, step)
            with hardware.autocast(device, precision):
                vectors = backbone(*(inputs[:1] if config.own_views else inputs))
            F.cross_entropy(head(norm(vectors.float())), train.labels[items].to(device)).backward()
            for optimizer, peak in optimizers.items():
                optim.set_learning_rate(optimizer, utils.learning_rate(step, total, peak, math.ceil(total / 10)))
                optimizer.step()
                optimizer.zero_grad()
    return backbone.eval(), _fold(head, norm.running_mean, (norm.running_var + norm.eps).sqrt())
