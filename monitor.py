"""What the user sees of a run: the progress bar, metrics.jsonl, TensorBoard, the kNN check and the collapse warning.

Every process makes the same calls, and only rank 0 prints and writes.
"""

import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import cli
import evaluations
import features
import utils
from cli import UserError
from config import Config
from sources import Dataset, Split

LOG_EVERY = 20  # steps
_OWN_NAMES: tuple[str, ...] = ("step", "loss", "lr", "images_per_second", "embedding_std", "effective_rank")
_OWN_NAMES += ("knn_top1", "probe_top1", "probe_train_top1")


def spread(embeddings: Tensor) -> tuple[float, float]:
    """Two signs of collapse, for (N, D) embeddings after normalising them.

    The mean standard deviation of a dimension is near 1 / sqrt(D) when healthy, and near 0 if all are one point.
    The effective rank (exp of the entropy of the singular values) is near 1 if they lie on one line, which a
    final batch norm hides from the first figure.
    """
    z = F.normalize(embeddings.cpu().double(), dim=1)
    singular = torch.linalg.svdvals(z - z.mean(dim=0))
    shares = singular / singular.sum().clamp(min=1e-12)
    return z.std(dim=0).mean().item(), torch.special.entr(shares).sum().exp().item()


def _some(split: Split, count: int, rng: np.random.Generator) -> Split:
    return split[np.sort(rng.permutation(len(split))[:count])]


@dataclass(frozen=True)
class KnnCheck:
    """kNN accuracy on a fixed sample of labelled data, shared out among the processes."""

    bank: Split
    queries: Split
    n_classes: int
    config: Config

    @classmethod
    def sample(cls, dataset: Dataset, config: Config, budget: int) -> "KnnCheck | None":
        """A check that embeds about `budget` items at most, or None if there are no labels."""
        bank, queries = dataset.train.labelled(), dataset.test
        if not len(bank) or not len(queries):
            return None
        share = min(max(budget, 200), 60_000) / (len(bank) + len(queries))
        if share < 1:
            rng = np.random.default_rng(0)
            bank, queries = (_some(split, math.ceil(share * len(split)), rng) for split in (bank, queries))
        return cls(bank, queries, len(dataset.classes), config)

    @classmethod
    def limited(cls, dataset: Dataset, config: Config, max_bank: int, max_queries: int) -> "KnnCheck | None":
        """A check with a limit on each side, or None if there are no labels."""
        bank, queries = dataset.train.labelled(), dataset.test
        if not len(bank) or not len(queries):
            return None
        rng = np.random.default_rng(0)
        return cls(_some(bank, max_bank, rng), _some(queries, max_queries, rng), len(dataset.classes), config)

    def sparing_the_cache(self) -> "KnnCheck":
        """For the check before training, whose large pictures could leave no room for those that every epoch needs."""
        cache = replace(self.bank.cache, gigabytes=self.bank.cache.gigabytes / 4)
        return replace(self, bank=replace(self.bank, cache=cache), queries=replace(self.queries, cache=cache))

    def fingerprint(self) -> str:
        return f"bank of {self.bank.labelled_fingerprint()}; queries of {self.queries.labelled_fingerprint()}"

    def features(self, backbone: nn.Module, workers: int, precision: str) -> list[tuple[Tensor, Tensor]]:
        """The features and the labels of the bank, and of the queries, in every process."""
        device = next(backbone.parameters()).device

        def embed(split: Split) -> tuple[Tensor, Tensor]:
            mine = split[utils.my_rows(len(split))]
            vectors, kept = features.embed(backbone, mine, self.config, workers, precision)
            every_vector, every_label = zip(*utils.gather_objects((vectors.cpu(), mine.labels[kept])), strict=True)
            return torch.cat(every_vector).to(device), torch.cat(every_label)

        return [embed(self.bank), embed(self.queries)]

    def __call__(self, backbone: nn.Module, workers: int, precision: str) -> float:
        return self.accuracies(backbone, workers, precision)["knn_top1"]

    @torch.no_grad()
    def accuracies(
        self, backbone: nn.Module, workers: int, precision: str, probe: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, float]:
        """Of the kNN vote, and of any probe on the same queries."""
        (bank, bank_labels), (queries, labels) = self.features(backbone, workers, precision)
        if not len(bank) or not len(queries):
            return {"knn_top1": math.nan}  # no file could be read, which is no reason to end the training
        scores = {"knn_top1": features.knn_scores(queries, bank, bank_labels, self.n_classes)}
        scores |= {"probe_top1": probe(queries)} if probe else {}
        return {name: features.accuracy(each, labels) for name, each in scores.items()}


class Monitor:
    """Collects each step's loss without waiting for the device, and reports on request."""

    def __init__(self, out: Path, encoder: nn.Module, batch_size: int, start: int, total: int) -> None:
        self._out, self._batch_size = out, batch_size
        self._terms: dict[str, list[Tensor]] = defaultdict(list)  # the loss, and all that the method logs
        self._embeddings: Tensor | None = None
        self._collapsed = False
        self._lines = utils.on_rank_zero(lambda: self._forget_after(start))
        self._board = SummaryWriter(str(out), purge_step=start + 1 if start else 0) if utils.rank() == 0 else None
        self._bar = cli.progress(initial=start, total=total, desc="training", unit="step", delay=0)
        # The last of these to run in a step gives the embeddings, whether a method calls the encoder or its parts.
        for network in getattr(encoder, "backbone", None), getattr(encoder, "head", None), encoder:
            if network is not None:
                network.register_forward_hook(self._keep_embeddings)
        self._clock = time.perf_counter()

    def _forget_after(self, step: int) -> list[dict[str, Any]]:
        """Drop what was logged after the checkpoint that we resume from, as those steps will run again."""
        path = self._out / "metrics.jsonl"
        lines = [line for line in evaluations.read_lines(path) if line["step"] <= step] if step else []
        utils.write_atomically(path, "".join(json.dumps(line) + "\n" for line in lines).encode())
        return lines

    def accuracies(self) -> list[float]:
        """Those of the kNN checks so far."""
        return [line["knn_top1"] for line in self._lines if "knn_top1" in line]

    def has_line(self, step: int) -> bool:
        return any(line["step"] == step for line in self._lines)

    def _keep_embeddings(self, network: nn.Module, inputs: Any, output: Any) -> None:
        if network.training:
            self._embeddings = (output[0] if isinstance(output, tuple) else output).detach()

    def count(
        self, loss: Tensor, terms: Iterable[tuple[str, Tensor]] = (), own_terms: Iterable[tuple[str, Tensor]] = ()
    ) -> None:
        for name, value in ("loss", loss), *own_terms:
            self._terms[name].append(value)
        for name, value in terms:
            if name in _OWN_NAMES:
                raise UserError(f"the monitor logs {name} itself: give the method's term another name")
            self._terms[name].append(value)
        self._bar.update()

    def training_metrics(self, step: int) -> dict[str, float]:
        """The mean of each term and the speed since the last report, and the spread of the latest embeddings."""
        metrics = {}
        for name, values in self._terms.items():
            means = utils.mean_of_processes(torch.stack(values)).cpu()  # for each step
            metrics[name] = means[means.isfinite()].mean().item()  # a step that overflowed in fp16 was skipped
        speed = len(self._terms["loss"]) * self._batch_size / (time.perf_counter() - self._clock)
        self._terms.clear()
        self._bar.set_postfix_str(f"loss {metrics['loss']:.3f}, {speed:,.0f} images/s", refresh=False)
        return metrics | {"images_per_second": speed} | self._signs_of_collapse(step)

    def _signs_of_collapse(self, step: int) -> dict[str, float]:
        if self._embeddings is None:
            return {}
        rows = utils.gather(self._embeddings.float()).flatten(0, -2)
        rows = rows[:: math.ceil(len(rows) / 1024)]
        if not rows.isfinite().all():
            return {}
        std, rank = spread(rows)
        collapsed = std < 0.1 / math.sqrt(rows.shape[1]) or rank < min(2, min(rows.shape) / 8)
        if collapsed and not self._collapsed:
            cli.warn(
                f"the embeddings have collapsed at step {step} (deviation {std:.2g}, effective rank {rank:.1f}). "
                "If they stay so, lower --lr, or raise --momentum if the method has a momentum encoder"
            )
        self._collapsed = collapsed
        return {"embedding_std": std, "effective_rank": rank}

    def write(self, step: int, metrics: dict[str, float]) -> None:
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        self._lines.append({"step": step, **metrics})
        if "knn_top1" in metrics:
            probe = f", online probe {metrics['probe_top1']:.1f}%" if "probe_top1" in metrics else ""
            cli.say(f"step {step:,}: kNN accuracy {metrics['knn_top1']:.1f}%{probe}")
        if self._board:
            with open(self._out / "metrics.jsonl", "a") as file:
                file.write(json.dumps(self._lines[-1]) + "\n")
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)
            self._board.flush()
        self._clock = time.perf_counter()

    def close(self) -> None:
        self._bar.close()
        if self._board:
            self._board.close()

    def summarise(self, labelled: bool, eval_data: str | None, has_initial: bool = False) -> None:
        """The closing lines: what was gained, where it is, and what to do next."""
        if (accuracies := self.accuracies()) and not has_initial:  # which gets a verdict instead
            cli.say(f"kNN accuracy: {accuracies[0]:.1f}% before, {accuracies[-1]:.1f}% after")
        cli.say(f"The checkpoint, metrics.jsonl and TensorBoard events are in {self._out}")
        data = ["--data", eval_data or "LABELLED_FOLDER"] if eval_data or not labelled else []
        cli.say("Next: " + cli.command("linear_eval.py", self._out / "checkpoint.pt", *data))
        baseline = "--initial, for the weights that it began with" if has_initial else "--random-init"
        cli.say(f"The baseline to beat is that command with {baseline}")
