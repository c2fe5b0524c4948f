"""Evaluate a backbone by how well its features classify labelled data.

python linear_eval.py runs/simclr-1               # logistic regression on fixed features: quick
python linear_eval.py runs/simclr-1 --mode sgd    # the papers' protocol, to compare with their figures
"""

import copy
import json
import math
import os
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import config as settings
import loader
import networks
import utils
from augment import REARRANGING, Policy, to_device
from config import SEED, Parser, Range
from loader import UNLABELLED, Table, TrainingBatches
from recipes import RECIPES
from utils import UserError, print0

PROBE_LRS = (1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)  # from DINO's to MoCo's, for a batch of 256
FINETUNE_LRS, TRANSFORMER_LRS = (1e-4, 1e-3, 1e-2), (3e-6, 1e-5, 3e-5, 1e-4)
DECAYS = (1.0, 1e-1, 1e-2, 1e-3, 1e-4, 1e-5)
MAX_COPIED = 2**25  # the most features that are standardised once, and not anew in each pass


class Embedded(NamedTuple):
    table: Any  # the items that could be read
    vectors: Tensor  # (N, width) their features


@torch.no_grad()
def embed(backbone: Any, table: Table, config: Any, workers: int, precision: str = "fp32") -> tuple[Tensor, np.ndarray]:
    """The features of the plain images, and their rows. A row that comes in several pieces gets their mean."""
    device, was_training = utils.device_of(backbone), backbone.training
    sums, counts = torch.zeros(len(table), backbone.width, device=device), np.zeros(len(table))
    with utils.progress(total=len(table), desc="features") as bar:
        for batch, rows in table.plain_batches(config, device, workers):
            with utils.autocast(device, precision):
                sums.index_add_(0, to_device(rows, device), backbone.eval()(*batch).to(sums.dtype))
            np.add.at(counts, rows, 1)
            bar.update(rows[-1] + 1 - bar.n)
    backbone.train(was_training)
    rows = np.flatnonzero(counts)
    return (sums if counts.all() else sums[rows]).div_(to_device(counts[rows, None], device)), rows


def in_shards(how: Callable[..., Any], backbone: Any, table: Table, *more: Any) -> Embedded:
    """The processes share the work of `embed`, and each gets all of the result."""
    mine = utils.my_share(len(table))
    vectors, rows = how(backbone, table[mine], *more)
    shards = utils.gather_objects(rows + mine.start)
    readable = table if sum(map(len, shards)) == len(table) else table[np.concatenate(shards)]
    return Embedded(readable, utils.gather(vectors, [len(shard) for shard in shards]))


@dataclass(frozen=True)
class Task:
    """A backbone, the settings to feed it by, and the command's options."""

    backbone: Any
    config: Any
    options: Namespace
    unfinished: list[Path] = field(default_factory=list, kw_only=True)  # the files that `supervised_loop` may write
    began: float = field(default_factory=time.monotonic, kw_only=True)

    def embed(self, backbone: Any, table: Table) -> Embedded:
        precision = utils.pick_precision(self.options.precision or "fp32", utils.device_of(backbone))
        vectors = in_shards(embed, backbone, table, self.config, self.options.workers, precision).vectors
        return Embedded(table, check_finite(vectors))

    def batches(self, table: Table, min_crop: float, batch_size: int, steps: range) -> Iterator[loader.Batch]:
        """For each step, one view of each image in this process's shard, and their rows."""
        config = replace(self.config, batch_size=batch_size, seed=self.options.seed)
        batches = TrainingBatches(table, config, utils.my_share(batch_size), [self.view(table, min_crop)])
        with closing(batches(steps, utils.device_of(self.backbone), self.options.workers)) as results:
            yield from utils.progress(results, initial=steps.start, total=steps.stop, desc="training")

    def file_for(self, table: Table, *settings: object) -> Path | None:
        """Where a training is saved. The name is a hash of all that decides its result, so no other can find it."""
        weights = [loader.checksum(x.cpu().numpy()) for x in self.backbone.state_dict().values()]
        flags = self.options.seed, self.options.flip_prob, self.options.precision, added_flags(self.options)
        facts = weights, self.config, flags, table.fingerprint(with_labels=True), settings, Path(__file__).read_bytes()
        is_in_a_run = self.options.checkpoint.with_name("metrics.jsonl").exists()
        folder = self.options.checkpoint.parent if is_in_a_run else loader.download_folder("TWOVIEW_CACHE")
        self.unfinished.append(folder / f"unfinished-{utils.digest(facts)}.pt")
        return self.unfinished[-1]

    def finish(self) -> None:
        for path in self.unfinished:
            with suppress(OSError):
                path.unlink()

    def view(self, table: Table, min_crop: float) -> Policy:
        """The crop to train on. A flip or a turn can change a label, so only the user or the papers ask for those."""
        c, flip_prob = self.config, self.options.flip_prob
        turns = tuple(each for each in c.view_policies()[0].extras if getattr(each, "func", each) in REARRANGING)
        recipes_own = RECIPES.get((c.recipe, c.method), {}).get("flip_prob", settings.Config.flip_prob)
        if flip_prob is None and (turns or c.flip_prob != recipes_own):  # the run chose its flips
            flip_prob = c.flip_prob
        elif flip_prob is None:
            flip_prob = 0.5 if table.title in loader.NAMED or table.title.startswith("imagefolder:") else 0.0
        how = "bicubic" if c.interpolation == "bicubic" else "bilinear"
        return Policy(c.eval_size, min_crop, flip_prob, interpolation=how, extras=turns, mean=c.mean, std=c.std)


class Classifier(NamedTuple):
    backbone: Any
    head: Any  # features (N, width) -> scores (N, classes): a linear layer, or the kNN vote
    n_train: int
    protocol: dict[str, Any]  # the mode's own settings
    chosen: dict[str, float]  # those that a held-out fifth of the training labels chose; the test split has no say
    trial: Any = None  # the scores and the labels of that fifth, by the classifier that never learnt from it
    probe: Any = None  # beside a fine-tuned network: the linear layer on the backbone as it was


# --mode sgd and finetune


class Plan(NamedTuple):
    min_crop: float
    batch_size: int
    n_steps: int
    warmup_steps: int = 0


def supervised_loop(task: Task, train: Table, backbone: Any, heads: dict[Any, Any], optimizer: Any, plan: Plan) -> None:
    """Train each head by cross-entropy on its labels, and the backbone too, unless it is in `eval()` mode.

    Each process runs the backbone on its shard, and then all take the same step with the heads, on the global batch.
    """
    device, options, ddp_backbone = utils.device_of(backbone), task.options, backbone
    precision = "bf16" if utils.pick_precision(options.precision or "auto", device) == "bf16" else "fp32"
    counts = utils.gather_objects(len(range(plan.batch_size)[utils.my_share(plan.batch_size)]))  # of each process
    if 0 in counts:
        raise UserError(f"{len(counts)} processes cannot share a batch of {plan.batch_size}: use fewer")
    if backbone.training and len(counts) > 1:
        networks.global_batch_norm(backbone)
        ddp_options: dict[str, Any] = utils.ddp_options() | {"static_graph": True}  # a weight may be unused
        ddp_backbone = DistributedDataParallel(backbone, **ddp_options)

    model, rates = nn.ModuleList([*heads, backbone]), [group["peak_lr"] for group in optimizer.param_groups]
    path = utils.on_rank_zero(lambda: task.file_for(train, plan, rates))
    steps = range(resume(path, model, optimizer), plan.n_steps)
    heads, saved_at = {head: labels.to(device) for head, labels in heads.items()}, time.monotonic()
    for step, (view, rows) in enumerate(task.batches(train, plan.min_crop, plan.batch_size, steps), steps.start):
        utils.seed_dropout(options.seed, step)
        for group in optimizer.param_groups:
            group["lr"] = utils.learning_rate(step, plan.n_steps, group["peak_lr"], plan.warmup_steps)
        with torch.set_grad_enabled(backbone.training), utils.autocast(device, precision):
            x = ddp_backbone(*view).to(torch.get_default_dtype())  # (n, width)
        x, items = utils.gather(x, counts), utils.gather(to_device(rows, device), counts)
        losses = [F.cross_entropy(head(x), labels[items], ignore_index=UNLABELLED) for head, labels in heads.items()]
        torch.stack(losses).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        since = task.began if step + 1 == plan.n_steps else saved_at  # a search is many trainings, each of them short
        if path and utils.is_first_process() and time.monotonic() >= since + options.save_every:
            state = {"step": step + 1, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            try:
                utils.save_tensors(path, state)
            except UserError as error:  # which is no reason to lose the work
                utils.warn(str(error))
            saved_at = time.monotonic()


def resume(path: Path | None, model: nn.Module, optimizer: Any) -> int:
    """Load what a stopped `supervised_loop` has saved, if anything. Returns the steps that are done."""
    if not (saved := utils.on_rank_zero(lambda: path and os.path.exists(path) and torch.load(path))):
        return 0
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    utils.warn(f"going on after step {saved['step']:,}, from {path}")
    return saved["step"]


def linear_probes(task: Task, train: Table, epochs: int, probes: list[tuple[float, Tensor]]) -> list[nn.Linear]:
    """The papers' protocol: a linear layer on the frozen backbone, by SGD with no weight decay, on crops and flips.

    There is one layer for each (learning rate, labels). They share the backbone's pass, which is nearly all the cost.
    """
    backbone, batch_size, heads, groups = task.backbone.eval(), min(len(train), 256), {}, []
    for lr, labels in probes:
        head = zeroed(nn.Linear(backbone.width, len(train.classes), device=utils.device_of(backbone)))
        heads[head] = labels
        groups.append({"params": head.parameters(), "peak_lr": lr * batch_size / 256})
    plan = Plan(0.08, batch_size, n_steps=epochs * (len(train) // batch_size))
    supervised_loop(task, train, backbone, heads, torch.optim.SGD(groups, momentum=0.9), plan)
    return [head.requires_grad_(False) for head in heads]


def best_linear_probe(task: Task, train: Table, epochs: int, lrs: Sequence[float]) -> Classifier:
    """Each rate gets a trial that never sees a held-out fifth of the labels, and a probe that learns from all."""
    held_out = train.held_out(task.options.seed)
    fewer_labels = train.labels.masked_fill(torch.from_numpy(held_out), UNLABELLED)
    heads = linear_probes(task, train, epochs, [(lr, labels) for labels in (fewer_labels, train.labels) for lr in lrs])
    best, trial = len(lrs) // 2, None
    if held_out.any():
        tested, x = in_shards(embed, task.backbone, train[held_out], task.config, task.options.workers)
        best = max(range(len(lrs)), key=lambda i: merit(heads[i](x), tested.labels))
        trial = heads[best](x), tested.labels
    if not (head := heads[len(lrs) + best]).weight.isfinite().all():
        raise UserError("the probe diverged at every learning rate: try a lower --lr")
    return Classifier(task.backbone, head, len(train), {"epochs": epochs, "rates": list(lrs)}, {"lr": lrs[best]}, trial)


def finetune(task: Task, train: Table, epochs: int, lr: float) -> tuple[nn.Module, nn.Linear]:
    """A copy of the backbone and a linear layer, trained together by AdamW."""
    batch_size, device = min(len(train), 64), utils.device_of(task.backbone)
    n_steps = max(epochs * (len(train) // batch_size), min(20 * epochs, 200))  # a pass over few labels is too short
    backbone = copy.deepcopy(task.backbone).train()
    linear = zeroed(nn.Linear(backbone.width, len(train.classes), device=device))
    # This makes the features' scale irrelevant. Its running statistics must catch up even in a very short run.
    norm: Any = nn.BatchNorm1d(backbone.width, momentum=min(1, 0.1 + 8 / n_steps), affine=False, device=device)
    groups = [group | {"peak_lr": lr} for group in utils.parameter_groups(backbone, settings.Config())]
    groups += [group | {"peak_lr": 1e-2} for group in utils.parameter_groups(linear, settings.Config())]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
    plan = Plan(0.5, batch_size, n_steps, warmup_steps=math.ceil(n_steps / 10))
    supervised_loop(task, train, backbone, {nn.Sequential(norm, linear): train.labels}, optimizer, plan)
    return backbone.eval(), on_raw_features(linear, norm.running_mean, (norm.running_var + norm.eps).sqrt())


def best_finetune(task: Task, train: Table, epochs: int, lrs: Sequence[float]) -> Classifier:
    """`finetune` at the learning rate that does best on a held-out fifth of the labels."""
    held_out, trials = train.held_out(task.options.seed), {}
    if held_out.any() and len(lrs) > 1:
        trials = {lr: finetune_trial(task, train, held_out, epochs, lr) for lr in lrs}
    lr = max(trials, key=lambda each: merit(*trials[each]), default=lrs[len(lrs) // 2])
    protocol = {"epochs": epochs, "rates": list(lrs)}
    return Classifier(*finetune(task, train, epochs, lr), len(train), protocol, {"lr": lr}, trials.get(lr))


def finetune_trial(task: Task, train: Table, held_out: np.ndarray, epochs: int, lr: float) -> tuple[Tensor, Tensor]:
    backbone, head = finetune(task, train[~held_out], epochs, lr)
    tested, vectors = in_shards(embed, backbone, train[held_out], task.config, task.options.workers)
    return head(vectors), tested.labels


# --mode linear and knn, on features that are computed once


class Standardized:
    """(N, D) features with mean 0 and about std 1. The problem is then convex and has no learning rate to get wrong."""

    def __init__(self, vectors: Tensor) -> None:
        self.vectors, self.mean, std = vectors, vectors.mean(dim=0), vectors.std(dim=0)
        std = std + 0.01 * std.mean() + 1e-30  # a feature that is nearly constant must not blow up
        self.std = std.maximum(1e-6 * self.mean.abs())  # nor the rounding error of its mean, if all are constant

    def chunks(self, mask: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """Some of the rows in the mask at a time, and their features. On a CPU, few enough to stay in its cache."""
        size = 2**16 if self.vectors.is_cuda else max(1, 2**21 // max(256, self.vectors.shape[1]))
        for rows in torch.from_numpy(np.flatnonzero(mask)).split(size):
            yield rows, self.vectors[rows].sub_(self.mean).div_(self.std)

    @torch.no_grad()
    def scores(self, head: nn.Linear, mask: np.ndarray) -> Tensor:
        return torch.cat([head(x) for _, x in self.chunks(mask)])


def logistic_regression(vectors: Tensor, labels: Tensor, n_classes: int, held_out: np.ndarray) -> tuple[Any, ...]:
    """A linear layer on these (N, D) features, the weight decay that the `held_out` rows chose, and its trial."""
    x, decay, trials = Standardized(vectors), 1e-2, {}
    if held_out.any():
        heads = solve(x, labels, n_classes, ~held_out[:, None], DECAYS)
        trials = {each: (x.scores(head, held_out), labels[held_out]) for each, head in zip(DECAYS, heads, strict=True)}
        decay = max(DECAYS, key=lambda each: (merit(*trials[each]), each))
    *_, head = solve(x, labels, n_classes, np.ones((len(labels), 1), bool), DECAYS[: DECAYS.index(decay) + 1])
    return on_raw_features(head, x.mean, x.std), decay, trials.get(decay)


def solve(x: Standardized, labels: Tensor, n_classes: int, trains: np.ndarray, decays: Any) -> Iterator[nn.Linear]:
    """Minimise the mean cross-entropy + decay / 2 |W|^2 for each decay in turn, each from the last one's solution.

    `trains` (N, P) says which items each of P probes learns from. They are solved as one problem, which is quicker, and
    lie side by side in one layer. That is on the CPU: on a GPU, L-BFGS would wait for it 40 times in each iteration.
    """
    device, n_probes, is_used = x.vectors.device, trains.shape[1], trains.sum(axis=1) > 0
    heads, labels = zeroed(nn.Linear(x.vectors.shape[1], n_probes * n_classes)), labels.to(device)
    weights = torch.from_numpy(trains / trains.sum(axis=0).clip(min=1)).to(x.vectors.dtype).to(device)
    once = list(x.chunks(is_used)) if x.vectors.numel() <= MAX_COPIED else None

    def objective(decay: float) -> Tensor:
        heads.zero_grad()
        total = decay / 2 * heads.weight.square().sum()
        total.backward()
        for rows, features in once or x.chunks(is_used):
            # (P, classes, n). With the items last, the softmax of a few classes is faster on a CPU.
            scores = torch.addmm(heads.bias.to(device)[:, None], heads.weight.to(device), features.T)
            scores = scores.view(n_probes, n_classes, len(rows))
            each = F.cross_entropy(scores, labels[rows].expand(n_probes, -1), reduction="none")
            loss = (each * weights[rows].T).sum().cpu()
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    for decay in utils.progress(decays, desc="linear probe"):
        solver = torch.optim.LBFGS(heads.parameters(), max_iter=100, history_size=20, line_search_fn="strong_wolfe")
        solver.step(partial(objective, decay))
        yield copy.deepcopy(heads).to(device)


@torch.no_grad()
def knn_scores(
    queries: Tensor, bank: Tensor, labels: Tensor, n_classes: int, k: int = 0, temperature: float = 0.1
) -> Tensor:
    """(Q, classes): each of the k nearest in the bank votes for its label, with a weight of exp(cosine / T)."""
    k, labels, norms = k or usual_k(labels), labels.to(queries.device), bank.norm(dim=1).clamp(min=1e-12)
    votes, size = queries.new_zeros(len(queries), n_classes), max(1, 2**25 // len(bank))
    buffer = bank.new_empty(min(size, len(queries)), len(bank))  # for the cosines of some queries at a time
    for some, their_votes in zip(queries.split(size), votes.split(size), strict=True):
        cosines = torch.mm(F.normalize(some, dim=1), bank.T, out=buffer[: len(some)]).div_(norms)
        cosines, nearest = cosines.topk(min(k, len(bank)))
        their_votes.scatter_add_(1, labels[nearest], (cosines / temperature).softmax(dim=1))
    return votes


def shared_knn(queries: Tensor, *args: Any, **options: Any) -> Tensor:
    """`knn_scores`, of which each process computes its share."""
    votes = knn_scores(queries[utils.my_share(len(queries))], *args, **options)
    return utils.gather(votes, utils.gather_objects(len(votes)))


def usual_k(labels: Tensor) -> int:
    """200 for plenty of labels. A k beyond a class's size would let the larger classes outvote it everywhere."""
    smallest_class = int(labels.unique(return_counts=True)[1].min())
    return max(1, min(200, len(labels) // 10, max(5, smallest_class // 2)))


def fit(task: Task, train: Table, bank: Embedded | None = None) -> Classifier:
    """The classifier that --mode names. `bank` has the images' frozen features, if they are at hand."""
    options, backbone = task.options, task.backbone
    if options.mode == "sgd":
        return best_linear_probe(task, train, options.epochs or 90, options.lr or PROBE_LRS)
    train, vectors = bank or task.embed(backbone, train)
    if options.mode == "knn":
        if (k := options.knn_k or usual_k(train.labels)) > len(train):
            raise UserError(f"--knn-k {k} is more than the {len(train):,} labelled items: use fewer")
        protocol: dict[str, Any] = {"k": k, "temperature": options.knn_temperature or 0.1}
        vote = partial(shared_knn, bank=vectors, labels=train.labels, n_classes=len(train.classes), **protocol)
        return Classifier(backbone, vote, len(train), protocol, {})
    probe, decay, trial = logistic_regression(vectors, train.labels, len(train.classes), train.held_out(options.seed))
    if options.mode == "linear":
        return Classifier(backbone, probe, len(train), {}, {"weight_decay": decay}, trial)
    lrs = TRANSFORMER_LRS if getattr(backbone, "needs_small_steps", False) else FINETUNE_LRS
    return best_finetune(task, train, options.epochs or 10, options.lr or lrs)._replace(probe=probe)


def zeroed(head: Any) -> Any:
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


@torch.no_grad()
def on_raw_features(head: nn.Linear, mean: Tensor, std: Tensor) -> nn.Linear:
    """From a layer that takes (x - mean) / std, the layer that takes x."""
    head.weight.div_(std)
    head.bias.sub_(head.weight @ mean)
    return head.requires_grad_(False)


@torch.no_grad()
def calibrate_(head: nn.Linear, scores: Tensor, labels: Tensor) -> nn.Linear:
    """Scale the layer by the factor that gives held-out scores the least Brier score. No prediction changes.

    Among n items with no error, the best factor is infinite. So, as in Platt's scaling, each label is taken to be
    wrong with a chance of about 1 / n.
    """
    if len(labels) and scores.isfinite().all():
        scores, doubt = scores.cpu(), 1 / (len(labels) + 2)
        targets = (1 - doubt) * F.one_hot(labels.cpu(), scores.shape[1]) + doubt / scores.shape[1]
        factors = torch.logspace(-2, 2, 161).tolist()
        factor = min(factors, key=lambda each: F.mse_loss((each * scores).softmax(dim=1), targets.to(scores)))
        head.weight.mul_(factor)
        head.bias.mul_(factor)
    return head


def check_finite(vectors: Tensor) -> Tensor:
    if not vectors.norm(dim=1).isfinite().all():
        raise UserError("the features are not finite: train at a lower --lr, or if this is fp16, use --precision fp32")
    return vectors


# Scoring.


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows whose label is among the `top` scores."""
    best = scores.topk(min(top, scores.shape[1])).indices.cpu()
    return 100 * (best == labels.cpu()[:, None]).any(dim=1).sum().item() / len(labels)


def merit(scores: Tensor, labels: Tensor) -> tuple[float, float]:
    """Accuracy first. The loss settles ties, which are common with few labels. A diverged model never wins."""
    if not scores.isfinite().all():
        return -math.inf, -math.inf
    return accuracy(scores, labels), -F.cross_entropy(scores, labels.to(scores.device)).item()


def accuracy_interval(percent: float, n: float) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy on n independent items, in per cent."""
    fraction, z = percent / 100, 1.959964
    centre = (fraction + z**2 / (2 * n)) / (1 + z**2 / n)
    half_width = z * math.sqrt(fraction * (1 - fraction) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return 100 * max(0, centre - half_width), 100 * min(1, centre + half_width)


def guessing(train_labels: Tensor, test_labels: Tensor) -> float:
    """The accuracy of always naming the largest training class, or the best of those that tie."""
    sizes = train_labels.bincount()
    hits = test_labels.bincount(minlength=len(sizes))[: len(sizes)]
    return 100 * hits[sizes == sizes.max()].max().item() / len(test_labels)


def calibration_error(scores: Tensor, labels: Tensor) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy, in ten bins of confidence."""
    confidence, predicted = scores.cpu().softmax(dim=1).max(dim=1)
    gaps = confidence - (predicted == labels).to(confidence)
    return torch.bincount((10 * confidence).long().clamp(max=9), gaps).abs().sum().item() / len(labels)


def accuracies(scores: Tensor, labels: Tensor, classes: list[str]) -> dict[str, Any]:
    """In per cent, from the test items' scores (N, classes)."""
    members = {classes[label]: labels == label for label in labels.unique().tolist()}
    per_class = {name: accuracy(scores[rows], labels[rows]) for name, rows in members.items()}
    pairs = sorted(zip(labels.tolist(), scores.argmax(dim=1).tolist(), strict=True))
    wrong = Counter((true, predicted) for true, predicted in pairs if true != predicted).most_common(10)
    return {
        "top1": accuracy(scores, labels),
        "top1_interval": accuracy_interval(accuracy(scores, labels), len(labels)),
        "balanced": sum(per_class.values()) / len(per_class),
        "top5": accuracy(scores, labels, top=5),
        "per_class": per_class,
        "n_per_class": {name: int(rows.sum()) for name, rows in members.items()},
        "n_test": len(labels),
        "confusions": [{"true": classes[a], "predicted": classes[b], "count": n} for (a, b), n in wrong],
    }


def result_of(task: Task, data: Any, classifier: Classifier, scores: Tensor, test: Table) -> dict[str, Any]:
    """The accuracies, and all that decides them: the mode's own settings, the labels, and how the images are read."""
    options, c = task.options, task.config
    used = classifier.protocol | {
        "data": data.train.title,
        "label_fraction": options.label_fraction,
        "seed": options.seed,
        "train_data": data.train.fingerprint(with_labels=True),
        "test_data": data.test.fingerprint(with_labels=True),
        "input": {"method": c.method, "eval_size": c.eval_size, "eval_resize": c.eval_resize},
    }
    used |= added_flags(options)
    used |= {} if options.flip_prob is None else {"flip_prob": options.flip_prob}
    if options.precision and (options.precision != "fp32" or options.mode in ("sgd", "finetune")):
        used["precision"] = utils.pick_precision(options.precision, scores.device)
    result = accuracies(scores, test.labels, test.classes) | {"guess": guessing(data.train.labels, test.labels)}
    if options.mode != "knn":  # whose votes are no probabilities
        result["calibration_error"] = calibration_error(scores, test.labels)
    if classifier.probe:  # fine-tuning can do worse than leaving the backbone frozen
        frozen = task.embed(task.backbone, test)
        result["probe_top1"] = accuracy(classifier.probe(frozen.vectors), frozen.table.labels)
    result |= {"mode": options.mode, "n_train": classifier.n_train, "chosen": classifier.chosen, "settings": used}
    result |= {"random_init": options.random_init, "initial": False, "features": "backbone", "image_size": c.eval_size}
    return result | {"method": c.method, "seed": c.seed, "checkpoint": str(options.checkpoint)}


def report(result: dict[str, Any]) -> None:
    ranked = sorted(result["per_class"].items(), key=lambda pair: pair[1])
    print0("Accuracy by class" + (", the 20 worst:" if len(ranked) > 20 else ":"))
    for name, percent in ranked[:20]:
        print0(f"{percent:7.1f}% of {result['n_per_class'][name]:<6,} {name}")
    for each in result["confusions"][:5]:
        print0(f"{each['count']:8,} of {each['true']} taken for {each['predicted']}")
    weights = ", untrained backbone" if result["random_init"] else ", initial weights" if result["initial"] else ""
    top1 = "top-1 {:.2f}% (95% interval {:.1f} to {:.1f})".format(result["top1"], *result["top1_interval"])
    top5 = f", top-5 {result['top5']:.2f}%" if len(ranked) > 5 else ""
    chosen = "".join(f", {name} {value:g}" for name, value in result["chosen"].items())
    sizes = f"{result['n_train']:,} training and {result['n_test']:,} test items"
    print0(f"{result['mode']}{weights}: {top1}, balanced {result['balanced']:.2f}%{top5} ({sizes}{chosen})")
    print0(f"always guessing the largest class: top-1 {result['guess']:.2f}%, balanced {100 / len(ranked):.2f}%")
    if "calibration_error" in result:
        print0(f"expected calibration error: {result['calibration_error']:.3f}")
    if "probe_top1" in result:
        advice = ", so fine-tuning did worse: use --mode linear" if result["probe_top1"] > result["top1"] else ""
        print0(f"a linear probe on the frozen backbone: top-1 {result['probe_top1']:.2f}%{advice}")


def record(checkpoint: Path, result: dict[str, Any]) -> None:
    """Add a line to evaluations.jsonl, if the checkpoint lies in its run's folder."""
    path = checkpoint.with_name("evaluations.jsonl")
    try:
        if utils.is_first_process() and path.with_name("metrics.jsonl").exists():
            with open(path, "a+") as file:
                file.seek(0)
                file.write(("" if file.read()[-1:] in "\n" else "\n") + json.dumps(result) + "\n")  # after any cut line
    except OSError as error:
        utils.warn(f"this result is not saved, as {path} cannot be written: {error.strerror}")


def measure_statistics(task: Task, table: Table) -> None:
    """Untrained batch norm that has seen the data makes a stronger baseline for kNN, and a weaker one for a probe."""
    some, device = table[np.random.default_rng(0).permutation(len(table))[:2048]], utils.device_of(task.backbone)
    batches = (x for x, rows in some.plain_batches(task.config, device, task.options.workers) if len(rows) > 1)
    torch.optim.swa_utils.update_bn(batches, task.backbone)


def evaluate(options: Namespace, saved: dict[str, Any]) -> None:
    c = settings.settings_class(saved["config"]["method"])(**saved["config"])
    torch.default_generator.manual_seed(c.seed)  # as in `models.build_method`, so a random init is the run's own
    backbone = networks.build_backbone(c.arch, c.small_stem, c.zero_init_residual, c.patch_size)
    if not options.random_init:
        prefix = saved["backbone"] + "."
        weights = {key.removeprefix(prefix): x for key, x in saved["model"].items() if key.startswith(prefix)}
        utils.load_state(backbone, weights)
    task = Task(utils.place(backbone, utils.use_device(options.device)), c, options)

    data = loader.load(loader.locate(options.data) or c.data)
    choose_labels(options, c, is_its_data=data.train.fingerprint() == saved["data_fingerprint"] or not options.data)
    data = replace(data, test=data.test.of_the_classes_in(data.train))
    if len(data.train.labelled().labels.unique()) < 2 or not len(data.test):
        raise UserError(f"{data.train.title} lacks two classes of labels or a test split: give other --data")
    if is_measured := options.random_init and options.mode == "knn":
        measure_statistics(task, data.train)
    data = replace(data, train=data.train[loader.stratified(data.train.labels, options.label_fraction, options.seed)])
    classifier = fit(task, data.train)
    if classifier.trial:
        calibrate_(classifier.head, *classifier.trial)
    classifier.protocol.update({"batch_norm": "measured"} if is_measured else {})
    scores = classifier.head(task.embed(classifier.backbone, data.test).vectors)
    result = result_of(task, data, classifier, scores, data.test) | {"step": saved["step"]}
    print0(json.dumps(result)) if options.json else report(result)
    record(options.checkpoint, result)
    utils.on_rank_zero(task.finish)


def build_parser() -> Parser:
    parser = Parser(__doc__, "python linear_eval.py RUN --help-all adds the package's flags.")
    add, positive, modes = parser.add_argument, Range(float, 0, above=True), ("linear", "sgd", "knn", "finetune")
    add("checkpoint", type=settings.checkpoint_path, help="a run's folder, or a checkpoint")
    add("--mode", choices=modes, default="linear", help="default: linear; sgd is the papers' probe")
    add("--data", help="labelled data, as for train.py (default: the checkpoint's)")
    add("--label-fraction", type=Range(float, 0, 1, True), metavar="X", help="of each class's labels")
    add("--seed", type=SEED, help="fixes which training labels are used, and which choose the settings")
    add("--random-init", action="store_true", help="take the same network untrained, as a baseline")
    add("--epochs", type=Range(int, 1), help="the length of sgd (default: 90) or finetune (10)")
    add("--lr", type=positive, nargs="+", help="the learning rates to try (default: ten for sgd; three for finetune)")
    add("--flip-prob", type=Range(float, 0, 1), metavar="X", help="for those modes (default: 0.5; 0 on your own data)")
    add("--save-every", type=Range(float, 0), default=120, metavar="S", help="so that those resume (default: 120 s)")
    add("--knn-k", type=Range(int, 1), metavar="K", help="neighbours that vote (default: up to 200)")
    add("--knn-temperature", type=positive, metavar="T", help="a vote weighs exp(cosine / T) (default: 0.1)")
    add("--json", action="store_true", help="print the results as one JSON object")
    return parser


def added_flags(options: Namespace) -> dict[str, Any]:
    """Those that a fork has added to `build_parser`. They join the protocol that a result records."""
    ours = "checkpoint mode data label_fraction seed random_init epochs lr flip_prob save_every knn_k knn_temperature"
    return build_parser().added_flags(options, [*ours.split(), "json"])


def choose_labels(options: Namespace, c: Any, is_its_data: bool) -> None:
    """Fill in --label-fraction and --seed. A supervised run is evaluated with exactly the labels that it has learnt."""
    learnt = getattr(c, "label_fraction", None) if is_its_data and not options.random_init else None
    options.label_fraction = options.label_fraction or learnt or 1.0
    if options.seed is None:
        options.seed = c.seed if learnt and learnt < 1 else 0
    if learnt and (options.label_fraction != learnt or (learnt < 1 and options.seed != c.seed)):
        raise UserError(f"this run has learnt from --label-fraction {learnt:g} with --seed {c.seed}: give the same")


def check_options(options: Namespace) -> None:
    if options.mode not in ("sgd", "finetune") and (options.epochs or options.lr or options.flip_prob is not None):
        raise UserError("--epochs, --lr and --flip-prob are for --mode finetune and sgd: leave them out")
    if options.mode != "knn" and (options.knn_k or options.knn_temperature):
        raise UserError("--knn-k and --knn-temperature are for --mode knn: leave them out")


def main(argv: Sequence[str] | None = None) -> None:
    with utils.one_line_errors(out_of_memory="lower --label-fraction, or use --device cpu"):
        options, others = build_parser().parse_known_args(argv)
        with utils.processes(utils.use_device(options.device)):  # under torchrun, they share the work
            saved = None
            with suppress(UserError):  # other files are the package's
                saved = utils.on_rank_zero(lambda: utils.load_checkpoint(options.checkpoint))
            others += [f"--data {options.data}"] if options.data and not loader.locate(options.data) else []
            if others or not saved or settings.beyond_the_flat_program(saved["config"]):
                utils.check_package(others or [str(options.checkpoint)])
                from twoview import commands

                return commands.evaluate(argv)

            check_options(options)
            evaluate(options, saved)


if __name__ == "__main__":
    main()
