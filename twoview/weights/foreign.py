"""A backbone's weights in another tool's checkpoint.

There is one rule, and no table of tools: find the tensors that fit the network, under any container and any prefix.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from networks import VITS, ViT, build_backbone
from twoview import console
from twoview.console import flag
from twoview.flags import image_archs
from twoview.weights import hubs
from twoview.weights.custom_backbone import unwrapped
from twoview.weights.tensors import Weights, misfits
from utils import UserError

# Where a file holds several copies: DINO's teacher is the one to take, and other momentum encoders are not.
_FIRST_CHOICE, _LAST_CHOICE = "teacher", r"momentum|encoder_k|key|target|\bema|_ema"
_MASK = re.compile(r"mask(ed)?_?(token|emb)\w*")  # the names of a mask token
# What the methods' and the libraries' code call the things beside a backbone: heads, and the state of their training.
_HEADS = re.compile(
    r"head|^fc\d*$|^\d+$|^cls$|^out|classif|linear|logit|proj|pred|neck|mlp|pooler|decoder|^aux|proto|probe|^text|mask"
    r"|queue|bank|cent(er|re)|temperature|loss|criterion|optimi[sz]|schedul|scaler|epoch|step|acc|rng|_state",
    re.IGNORECASE,
)


def flatten(content: dict[Any, Any], prefix: str = "") -> Weights:
    """Every tensor in nested dicts, by its dotted path."""
    tensors = {}
    for name, value in content.items():
        if isinstance(value, Tensor):
            tensors[f"{prefix}{name}"] = value
        elif isinstance(value, dict):
            tensors |= flatten(value, f"{prefix}{name}.")
    return tensors


def _candidates(tensors: Weights, network: nn.Module) -> dict[str, Weights]:
    """For each prefix under which the network might lie, the tensors there that its own layers would own."""
    wanted = network.state_dict()
    by_name = {name.partition(".")[0]: name.partition(".")[0] for name in wanted}
    # In `nn.Sequential(*resnet.children())`, as in lightly's examples, the layers have numbers for names.
    by_number = {str(i): name for i, (name, _) in enumerate(network.named_children()) if name in by_name}
    landmarks = [name for name, tensor in wanted.items() if tensor.ndim > 1][:3]  # by which a prefix is found

    found: dict[str, Weights] = {}
    for layers in by_name, by_number:
        spelling = {ours: theirs for theirs, ours in layers.items()}
        for name in landmarks:
            layer, dot, rest = name.partition(".")
            ending = spelling.get(layer, layer) + dot + rest
            for prefix in (key.removesuffix(ending) for key in tensors if f".{key}".endswith(f".{ending}")):
                found[prefix] = max(_under(prefix, tensors, layers), found.get(prefix, {}), key=len)
    return found


def _whole(tensors: Weights, network: nn.Module) -> dict[str, Weights]:
    """The `_candidates`, each with all that lies beside its layers and is no head. With any such, it will not fit."""
    found, layers = _candidates(tensors, network), {name.partition(".")[0] for name in network.state_dict()}
    for prefix, weights in found.items():
        copies = tuple(other for other in found if other != prefix and other.startswith(prefix))
        inside = (key for key in tensors if key.startswith(prefix) and not key.startswith(copies))
        for name in (key.removeprefix(prefix) for key in inside):
            if isinstance(network, ViT) and _MASK.match(name) and tensors[prefix + name].numel() == network.width:
                weights["mask_token"] = tensors[prefix + name]
            elif (layer := name.partition(".")[0]) not in layers and not _HEADS.search(layer):
                weights[name] = tensors[prefix + name]
    return found


def _under(prefix: str, tensors: Weights, layers: dict[str, str]) -> Weights:
    """The tensors of these layers, which map the file's name for each to ours."""
    weights = {}
    for key, tensor in tensors.items():
        layer, dot, rest = key.removeprefix(prefix).partition(".")
        if key.startswith(prefix) and layer in layers:
            weights[layers[layer] + dot + rest] = tensor
    return weights


def _fitting(candidates: dict[str, Weights], network: nn.Module) -> dict[str, Weights]:
    """The candidates that fit, best first."""
    fitting = {prefix: found for prefix, found in candidates.items() if not misfits(found, network)}
    return {prefix: fitting[prefix] for prefix in sorted(fitting, key=_preference)}


def _preference(prefix: str) -> tuple[bool, bool]:
    return _FIRST_CHOICE not in prefix, bool(re.search(_LAST_CHOICE, prefix))


def _conversions(tensors: Weights, network: nn.Module, arch: str, arch_config: str | None) -> Iterator[Weights]:
    """What the network's library makes of another project's names, best first, with anything that it leaves over."""
    if arch.startswith("hf:") and arch_config and (renamed := hubs.renamed(tensors, arch, arch_config)):
        weights, unused = renamed
        yield weights | {name: torch.empty(0) for name in unused if not any(map(_HEADS.search, name.split(".")[:2]))}
    if arch.startswith("timm:"):
        # DINOv2's training keeps its blocks in chunks, as blocks.CHUNK.BLOCK, which timm does not undo.
        if hasattr(network, "cls_token"):
            tensors = {re.sub(r"\bblocks\.\d+(?=\.\d+\.)", "blocks", key): x for key, x in tensors.items()}
        first = next((key for key, x in tensors.items() if x.ndim > 1), "")  # under other names, nothing is a landmark
        containers = ["", *(first[: dot.end()] for dot in re.finditer(r"\.", first))]
        for prefix in dict.fromkeys([*sorted(_candidates(tensors, network), key=_preference), *containers]):
            part = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
            yield from _whole(hubs.converted_by_timm(part, network), network).values()


def _told_by_shapes() -> list[str]:
    return [arch for arch in image_archs() if arch not in VITS]


def network_of(tensors: Weights, arch: str | None = None) -> dict[str, Any] | None:
    """The `arch` and `small_stem` of the one of our networks that a file holds, if any. Shapes do not tell a ViT."""
    if arch in VITS:
        sides = [x.shape[-1] for key, x in tensors.items() if key.endswith("patch_embed.proj.weight")]
        return {"arch": arch, "small_stem": False, "patch_size": min(sides, default=None)}
    for name in [arch] if arch else _told_by_shapes():
        for small_stem in (False, True) if name.startswith("resnet") else (False,):
            with torch.device("meta"):
                network = build_backbone(name, small_stem)
            if _fitting(_candidates(tensors, network), network):
                return {"arch": name, "small_stem": small_stem}
    return None


def unknown_network(tensors: Weights, path: Path) -> UserError:
    if not tensors:
        return UserError(f"{path} holds no tensors: give a file of weights")
    is_of_transformers = path.with_name("config.json").exists()
    fix = "name its network with --arch, or a teacher's with --teacher-arch"
    fix = f"give hf:{path.parent} in its place" if is_of_transformers else fix
    example = next((name for name, tensor in tensors.items() if tensor.ndim > 1), next(iter(tensors)))
    return UserError(f"{path} holds none of {', '.join(_told_by_shapes())}, but tensors such as {example}: {fix}")


def weights_for(backbone: nn.Module, tensors: Weights, path: Path, arch: str, arch_config: str | None) -> Weights:
    """The state dict for `unwrapped(backbone)`. Says which tensors it took, or why none fit."""
    network = unwrapped(backbone)
    if isinstance(head := getattr(network, "pretrained_cfg", {}).get("classifier"), str):  # it may lie inside a layer
        tensors = {key: x for key, x in tensors.items() if not f".{key}".endswith((f".{head}.weight", f".{head}.bias"))}
    masks = [{found[0] for found in map(_MASK.search, keys) if found} for keys in (tensors, network.state_dict())]
    if masks[0] - masks[1] and not isinstance(network, ViT):
        console.note(f"{path}: {arch} has no place for {min(masks[0] - masks[1])}, which is left out")
    if fitting := _fitting(_whole(tensors, network), network):
        (prefix, weights), *others = fitting.items()
        where = f"under {prefix}" if prefix else "with no prefix"
        rivals = f", though those under {' and '.join(other for other, _ in others)} fit too" if others else ""
        console.note(f"{path}: took the {len(weights)} tensors {where} for {arch}, of {len(tensors)}{rivals}")
        return weights
    near_misses = [misfits(found, network) for found in _whole(tensors, network).values()]
    for converted in _conversions(tensors, network, arch, arch_config):
        if not (differences := misfits(converted, network)):
            console.note(f"{path}: took {len(converted)} tensors for {arch}, as its library converts them")
            return converted
        near_misses.append(differences)

    if not _fitting(_candidates(tensors, network), network) and (found := network_of(tensors)):
        stem = flag("small_stem", found["small_stem"])
        raise UserError(f"{path} does not fit {arch}, as it holds a {found['arch']} ({stem}): leave those flags out")
    if differences := min(near_misses, key=len, default=[]):
        if all(each.endswith("the network has none") for each in differences):
            fix = "give --arch the network that has it, or if it is part of a head, save the file without it"
            raise UserError(f"{path} has {differences[0].split()[1]}, for which {arch} has no place: {fix}")
        if all(re.search("pos_embed|position_embed", each) and "none" not in each for each in differences):
            fix = f"give --arch the variant of {arch} for the file's size"
            raise UserError(f"{path} has position embeddings for another image size ({differences[0]}): {fix}")
        raise UserError(f"{path} does not fit {arch}: {differences[0]}, one of {len(differences)}. Check --arch")
    first = next(iter(network.state_dict()))
    raise UserError(f"{path} does not fit {arch}, as none of its tensors is called {first}: check --arch")
