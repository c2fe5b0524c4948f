"""A backbone, or a classifier, as the bytes of a PyTorch pickle, a safetensors file or an ONNX model."""

import copy
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import utils
from networks import ViT
from twoview import console
from twoview.extras import import_extra
from twoview.full_config import FullConfig
from twoview.weights.checkpoint import Checkpoint
from twoview.weights.custom_backbone import unwrapped
from twoview.weights.description import describe, description_path
from twoview.weights.tensors import Weights
from utils import UserError, write_atomically


def write_weights(path: Path, backbone: Any, head: nn.Linear | None, source: Checkpoint, config: FullConfig) -> None:
    """The weights, and beside them their description, which an export in another format may share."""
    facts = describe(source, config, backbone.width)
    if isinstance(backbone, ViT) and backbone.mask_token.any():  # timm would refuse it among the tensors
        facts["mask_token"] = backbone.mask_token.tolist()
    if head:
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name in _head_tensors(backbone, head)))
        facts |= {"classes": source.classes, "head": layers[0] if len(layers) == 1 else layers}
    description, text = description_path(path), (json.dumps(facts, indent=2) + "\n").encode()
    if description.exists() and description.read_bytes() != text:
        raise UserError(f"{description} exists already, and describes other weights: choose another name")
    write_atomically(path, encode(path, backbone, head, config))
    write_atomically(description, text)
    utils.print0(f"Wrote the {config.arch} weights to {path}, and their preprocessing to {description}")
    if config.small_stem and path.suffix.lower() != ".onnx":
        console.note(
            "This ResNet has the small stem, so torchvision's takes it only after `net.conv1 = nn.Conv2d(3, 64, 3, "
            "padding=1, bias=False)` and `net.maxpool = nn.Identity()`. --no-small-stem trains the standard one"
        )


def _head_tensors(backbone: nn.Module, head: nn.Linear) -> Weights:
    """The linear layer, under the names and in the shapes that the network's own library gives its classifier."""
    network: Any = unwrapped(backbone)
    if hasattr(network, "reset_classifier"):  # timm's. A distilled DeiT has two, and takes their mean.
        classifier = copy.deepcopy(network)
        classifier.reset_classifier(head.out_features)
        ours, known = head.state_dict(), network.state_dict()
        theirs = {name: x for name, x in classifier.state_dict().items() if name not in known}
        matches = {name: ours.get(name.rpartition(".")[2], torch.empty(0)) for name in theirs}
        if theirs and all(matches[name].numel() == x.numel() for name, x in theirs.items()):
            return {name: matches[name].view_as(x) for name, x in theirs.items()}
    return head.state_dict(prefix="head." if isinstance(network, ViT) else "fc.")


def encode(path: Path, backbone: nn.Module, head: nn.Linear | None, config: FullConfig) -> bytes:
    """In the format that the name's suffix gives."""
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        return _onnx(backbone, head, config)
    tensors = unwrapped(backbone).state_dict() | (_head_tensors(backbone, head) if head else {})
    if isinstance(backbone, ViT):
        del tensors["mask_token"]
    if suffix == ".safetensors":
        own_copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        return import_extra("safetensors.torch").save(own_copies, metadata={"format": "pt"})
    if suffix not in (".pt", ".pth", ".bin", ".tar"):
        console.warn(f"{path} will be a PyTorch pickle: the other formats are .safetensors and .onnx")
    torch.save(dict(tensors), buffer := io.BytesIO())
    return buffer.getvalue()


class _Whole(nn.Module):
    """Images -> features, and a classifier's logits too."""

    def __init__(self, backbone: nn.Module, head: nn.Linear | None) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        features = self.backbone(images)
        return (features, self.head(features)) if self.head else (features,)


def _onnx(backbone: nn.Module, head: nn.Linear | None, config: FullConfig) -> bytes:
    """Any batch size, at the size of evaluation. It is run in onnxruntime, and refused if that differs from PyTorch."""
    if config.audio:
        raise UserError("ONNX is for image networks: export this one as .safetensors or .pt")
    _, _, onnxruntime = import_extra("onnx"), import_extra("onnxscript"), import_extra("onnxruntime")
    model = _Whole(backbone, head).eval()
    images = torch.randn(3, 3, config.eval_size, config.eval_size, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the exporter's remarks on its own insides
            program: Any = torch.onnx.export(
                model,
                (images[:2],),
                input_names=["images"],
                output_names=["features", "logits"] if head else ["features"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        raise UserError(f"PyTorch cannot write {config.arch} as ONNX ({cause}): export it as .safetensors") from None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # its stack trace has the user's paths
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    worst = 0.0
    for batch in images[:1], images:
        with torch.no_grad():
            for ours, theirs in zip(model(batch), session.run(None, {"images": batch.numpy()}), strict=True):
                relative_error = ((ours - torch.from_numpy(theirs)).norm() / ours.norm().clamp(min=1e-12)).item()
                if not relative_error < 1e-3:
                    raise UserError(f"the ONNX model is {relative_error:.1e} off PyTorch's: export it as .safetensors")
                worst = max(worst, relative_error)
    console.note(f"onnxruntime agrees with PyTorch to {worst:.0e}, at batches of 1 and 3")
    return content
