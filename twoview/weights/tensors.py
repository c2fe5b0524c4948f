"""Files of tensors, and loading them into a network."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from networks import ViT
from twoview.extras import import_extra
from utils import UserError, plain_values

Weights = dict[str, Tensor]


def load_tensors(path: Path, mapped: bool = False) -> dict[str, Any]:
    """Open a checkpoint, a classifier or a state dict, pickled or as safetensors. No code in the file is run."""
    if not path.is_file():
        raise UserError(f"there is no file {path}: give a run's folder, a file of weights, timm:NAME or hf:NAME")
    if path.suffix.lower() == ".onnx":
        raise UserError(f"{path} is ONNX, which twoview only writes: give the file that it was exported from")
    safetensors = import_extra("safetensors.torch") if path.suffix.lower() == ".safetensors" else None
    try:
        with plain_values():
            load = partial(torch.load, map_location="cpu", weights_only=True, mmap=mapped)
            content = safetensors.load_file(path) if safetensors else load(path)
    except Exception as error:  # a damaged file can make the unpickler raise almost anything
        if pickled := re.search(r"GLOBAL (\S+)", str(error)):
            fix = "opening those would run their code, so save just the state dict"
            raise UserError(f"{path} pickles whole Python objects ({pickled[1]}): {fix}") from None
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} is damaged, or is no checkpoint or state dict: restore it or use another file")
    return content


def misfits(weights: Weights, network: nn.Module) -> list[str]:
    """A phrase for each missing, extra or misshapen tensor. Batch norm's counter, which older files lack, is none."""
    ours = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    theirs = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if isinstance(network, ViT):  # timm's have no mask token, and other projects' have it in other shapes
        ours["mask_token"] = theirs["mask_token"] = ()
    return [
        f"for {name} it has {theirs.get(name, 'none')} and the network has {ours.get(name, 'none')}"
        for name in dict.fromkeys([*ours, *theirs])
        if ours.get(name) != theirs.get(name) and not name.endswith("num_batches_tracked")
    ]


def load_weights(network: nn.Module, weights: Weights, source: object) -> None:
    if differences := misfits(weights, network):
        raise UserError(f"{source} does not fit the network: {differences[0]}. Use weights of this network and stem")
    if isinstance(network, ViT) and "mask_token" in weights:
        weights = weights | {"mask_token": weights["mask_token"].flatten()}
    network.load_state_dict(weights, strict=False)  # which can only lack those
