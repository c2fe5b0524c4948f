"""Frozen features: a backbone from a saved file, its features for a split, and the kNN vote on them."""

import json
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cli
import utils
from augment import MEAN, STD
from config import Config, resolve
from data import plain_batches
from networks import build_backbone
from sources import Split

_BACKBONE = "encoder.backbone."  # where a checkpoint's model keeps it


def saved_config(saved: dict[str, Any], path: Path) -> Config:
    """The settings in a checkpoint or a classifier. One that the file lacks has its default."""
    settings = saved.get("config")
    if not isinstance(settings, dict) or not settings or not isinstance(saved.get("model"), dict):
        raise SystemExit(f"{path} lacks its settings or its weights: use a checkpoint that train.py wrote")
    if unknown := set(settings) - {field.name for field in fields(Config)}:
        raise SystemExit(f"{path} has unknown settings ({', '.join(sorted(unknown))}): use the code that wrote it")
    return Config(**settings)


def backbone_weights(saved: dict[str, Any]) -> dict[str, Tensor]:
    """The backbone's part of a checkpoint, of a classifier or of a torchvision state dict."""
    if "format_version" not in saved:
        return {name: tensor for name, tensor in saved.items() if name not in ("fc.weight", "fc.bias")}
    model = saved.get("model", {})
    return {name.removeprefix(_BACKBONE): tensor for name, tensor in model.items() if name.startswith(_BACKBONE)}


def description_path(weights: Path) -> Path:
    return weights.parent / f"{weights.stem}.json"


def describe(c: Config, width: int) -> dict[str, Any]:
    """How to feed exported weights: what goes into the JSON file beside them."""
    facts = {"format_version": utils.FORMAT_VERSION, "arch": c.arch, "features": width}
    if c.audio:
        return facts | {"sample_rate": c.sample_rate, "window": c.window}
    return facts | {"small_stem": c.small_stem, "resize": c.eval_resize, "crop": c.eval_size, "mean": MEAN, "std": STD}


def _described_config(weights: Path) -> Config | None:
    """The reverse of `describe`, or None if the weights have no such file beside them."""
    if not (path := description_path(weights)).is_file():
        return None
    try:
        facts = json.loads(path.read_bytes())
        if "format_version" not in facts:  # some other program's
            return None
        if "sample_rate" in facts:
            return Config("cpc", "", arch=facts["arch"], sample_rate=facts["sample_rate"], window=facts["window"])
        sizes = {"eval_resize": facts["resize"], "eval_size": facts["crop"]}
        return Config(data="", arch=facts["arch"], small_stem=facts["small_stem"], **sizes)
    except (ValueError, KeyError, TypeError):
        raise SystemExit(f"{path} is damaged: export the weights again") from None


def load_backbone(saved: dict[str, Any], path: Path, arch: str | None, random_init: bool = False) -> tuple[Any, Config]:
    """The backbone in an opened file, and the settings that say how to feed it."""
    if "format_version" in saved:
        config = saved_config(saved, path)
    elif exported := _described_config(path):
        config = exported
    elif arch is None:
        raise SystemExit(f"{path} is no twoview checkpoint: if it is a torchvision state dict, name its --arch")
    else:
        small_stem = getattr(saved.get("conv1.weight"), "shape", ())[2:] == (3, 3)
        config = replace(resolve(recipe="cifar" if small_stem else "imagenet"), arch=arch, data="")
        cli.note(f"{path} does not say what size of image it takes: using {config.eval_size} px")
    if arch not in (None, config.arch):
        raise SystemExit(f"{path} holds {config.arch}, not {arch}: leave --arch out")
    torch.manual_seed(config.seed)  # as in `models.build_method`: a random init is the one that the run began with
    backbone = build_backbone(config.arch, config.small_stem)
    if not random_init:
        utils.load_weights(backbone, backbone_weights(saved), path)
    return backbone, config


def save_classifier(path: Path, backbone: nn.Module, head: nn.Linear, classes: list[str], config: Config) -> None:
    model = backbone.state_dict(prefix=_BACKBONE)
    content = {"config": asdict(config), "model": model, "head": head.state_dict(), "classes": classes}
    utils.save(path, {"format_version": utils.FORMAT_VERSION, **content})


def load_head(saved: dict[str, Any], path: Path, width: int) -> nn.Linear | None:
    """The linear layer in an opened file, if that file is a classifier."""
    if "classes" not in saved:
        return None
    head = nn.Linear(width, len(saved["classes"])).requires_grad_(False)
    utils.load_weights(head, saved.get("head", {}), path)
    return head


def place(model: Any, device: torch.device) -> Any:
    """Move to the device, in the memory layout that its convolutions run fastest in."""
    return model.to(device, memory_format=torch.channels_last)


@torch.no_grad()
def embed(
    backbone: Any, split: Split, config: Config, workers: int, precision: str = "fp32"
) -> tuple[Tensor, np.ndarray]:
    """The features of the readable items, and which items those are. The backbone is left exactly as it was."""
    device = next(backbone.parameters()).device
    sums, counts = torch.zeros(len(split), backbone.width, device=device), np.zeros(len(split))
    was_training = backbone.training
    backbone.eval()
    with cli.progress(total=len(split), desc="features", unit=" items") as bar:
        for inputs, items in plain_batches(split, config, device, workers):
            with cli.autocast(device, precision):
                features = backbone(*inputs)
            sums.index_add_(0, torch.from_numpy(items).to(device), features.float())  # a long recording has many rows
            np.add.at(counts, items, 1)
            bar.update(items[-1] + 1 - bar.n)
    backbone.train(was_training)
    kept = np.flatnonzero(counts)
    return sums[kept].div_(torch.from_numpy(counts[kept, None]).to(sums)), kept


def nearest(queries: Tensor, bank: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The cosines and the indices of each query's k nearest rows of the bank, (Q, k) each."""
    bank = F.normalize(bank, dim=1)
    chunks = F.normalize(queries, dim=1).split(max(1, 2**23 // len(bank)))
    cosines, indices = zip(*((chunk @ bank.T).topk(min(k, len(bank))) for chunk in chunks), strict=True)
    return torch.cat(cosines), torch.cat(indices)


def knn_scores(
    queries: Tensor, bank: Tensor, bank_labels: Tensor, n_classes: int, k: int = 200, temperature: float = 0.1
) -> Tensor:
    """(Q, classes): each of the k nearest neighbours votes for its class with the weight exp(cosine / T).

    A small bank gets a smaller k, a tenth of its size, or the vote would only count the classes.
    """
    cosines, indices = nearest(queries, bank, max(1, min(k, len(bank) // 10)))
    votes = queries.new_zeros(len(queries), n_classes)
    return votes.scatter_add_(1, bank_labels.to(votes.device)[indices], ((cosines - 1) / temperature).exp())


def accuracy(scores: Tensor, labels: Tensor, top: int = 1) -> float:
    """The percentage of rows whose label is among the `top` scores."""
    best = scores.topk(min(top, scores.shape[1])).indices.cpu()
    return 100 * (best == labels.cpu()[:, None]).any(dim=1).sum().item() / len(labels)
