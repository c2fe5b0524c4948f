"""Backbones from timm and transformers, named `timm:NAME` and `hf:NAME_OR_FOLDER`.

`describe` asks the library once for all that a network needs besides its weights. A run stores the answer, so its
checkpoint opens later with no hub and no folder. No code from a hub is ever run.
"""

import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from augment import MEAN, STD
from networks import HasTokens
from twoview import console
from twoview.extras import import_extra
from twoview.weights.preprocessing import measure_preprocessing
from utils import UserError

_DROPPED = ("id2label", "label2id", "auto_map", "dtype", "torch_dtype", "_name_or_path")  # of a transformers config


class LibraryBackbone(HasTokens, nn.Module):
    """(N, 3, H, W) -> (N, width): the library's pooled output; or else the class token, or the patches' mean."""

    def __init__(self, arch: str, model: Any, size: int, blueprint: dict[str, Any]) -> None:
        super().__init__()
        self.arch, self.model = arch, model
        self._is_bgr, self._pools_patches = blueprint.get("bgr", False), blueprint.get("mean_of_patches", False)
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self._options: dict[str, Any] = {"interpolate_pos_encoding": True} if takes_any_size else {}
        self.unreached: list[str] = []  # see `find_unreached`
        self.needs_small_steps = not any(isinstance(layer, _BatchNorm) for layer in model.modules())  # as our ViT does
        self.width = self.check_size(size)
        self.train()

    def forward(self, images: Tensor, mask: Tensor | None = None, with_tokens: bool = False) -> Any:
        images, options = images.flip(1) if self._is_bgr else images, self._options
        if mask is not None:
            has_one = any("mask_token" in name for name, _ in self.named_parameters())
            if not (has_one and "bool_masked_pos" in inspect.signature(self.model.forward).parameters):
                raise UserError(f"{self.arch} has no mask token: use one of our ViTs, with these weights as its start")
            options = options | {"bool_masked_pos": mask.flatten(1)}
        if not with_tokens:
            return self._pooled(self.model(images, **options))
        if self.arch.startswith("timm:"):
            tokens = self.model.forward_features(images)
            return self.model.forward_head(tokens), self._grid(tokens, images)
        output = self.model(images, **options)
        if (order := getattr(output, "ids_restore", None)) is not None:  # a masked autoencoder shuffles its patches
            patches = output.last_hidden_state[:, 1:].take_along_dim(order[..., None], dim=1)
            return self._pooled(output), self._grid(patches, images)
        return self._pooled(output), self._grid(output.last_hidden_state, images)

    def _grid(self, tokens: Tensor, images: Tensor) -> Tensor:
        """(N, h, w, C), from a feature map; or from a sequence, which may begin with a few tokens that are no patch."""
        if tokens.ndim == 4:
            return tokens if getattr(self.model, "output_fmt", None) == "NHWC" else tokens.permute(0, 2, 3, 1)
        for merged in 1, 2, 4, 8:  # as a Swin's stages merge patches
            h, w = (side // (merged * patch_size(self.model)) for side in images.shape[2:])
            if tokens.ndim == 3 and 0 <= tokens.shape[1] - h * w <= (16 if merged == 1 else 0) and h * w:
                return tokens[:, -h * w :].unflatten(1, (h, w))
        raise UserError(f"{self.arch} gives no grid of tokens for images of this size: use another network")

    def _pooled(self, output: Any) -> Tensor:
        if isinstance(output, Tensor):
            return output
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled.flatten(1)
        tokens = output.last_hidden_state
        if not self._pools_patches:
            return tokens[:, 0]
        return tokens.mean(dim=1) if tokens.ndim == 3 else tokens.mean(dim=(2, 3))

    def check_size(self, size: int) -> int:
        """Refuse a size of image that the network cannot take whole. Returns the number of features."""
        if size % (patch := patch_size(self.model)):
            lower = max(patch, size - size % patch)
            raise UserError(f"{self.arch} takes patches of {patch} px, not {size} px: use {lower} or {lower + patch}")
        was_training = self.training
        try:
            with torch.no_grad():
                features = self.eval()(next(self.parameters()).new_zeros(1, 3, size, size))
        except (AssertionError, RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"{self.arch} cannot take RGB images of {size} px ({_brief(error)}): try its own") from None
        finally:
            self.train(was_training)
        if features.ndim != 2:
            raise UserError(f"{self.arch} gives no pooled features: use another network")
        return features.shape[1]

    def find_unreached(self, size: int) -> None:
        """The parameters, such as a mask token, that a plain pass gives no gradient."""
        trainable = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        total = self.eval()(next(self.parameters()).new_zeros(1, 3, size, size)).sum()
        gradients = torch.autograd.grad(total, list(trainable.values()), allow_unused=True)
        self.unreached = [name for name, gradient in zip(trainable, gradients, strict=True) if gradient is None]
        self.train()


def patch_size(model: Any) -> int:
    """What an image's side must be a multiple of: 1 for a network with no patches."""
    holder = getattr(model, "patch_embed", None) or getattr(model, "config", None)
    size = getattr(holder, "patch_size", None) or 1
    return size if isinstance(size, int) else size[0]


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__


@contextmanager
def _asking(source: str) -> Iterator[Any]:
    """The source's library, whose errors become one line."""
    library = import_extra("timm" if source.startswith("timm:") else "transformers")
    if source.startswith("hf:"):
        verbosity, had_bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
        library.logging.disable_progress_bar()
        library.logging.set_verbosity_error()  # its report on unused weights, such as a classifier's
    try:
        yield library
    except UserError:
        raise
    except Exception as error:  # the hub's client and the libraries raise many kinds
        if "trust_remote_code" in str(error):
            raise UserError(f"{source} needs code from its repository, which is never run: use another") from None
        raise UserError(f"cannot load {source} ({_brief(error)}): check its name, and the connection") from None
    finally:
        if source.startswith("hf:"):
            library.logging.set_verbosity(verbosity)
            if had_bars:
                library.logging.enable_progress_bar()


def describe(arch: str, image_size: int | None = None) -> dict[str, Any]:
    """Settings of `config.Config`: how to build the network, and its own preprocessing at its own size."""
    name = arch.partition(":")[2]
    with _asking(arch) as library:
        if arch.startswith("timm:"):
            blueprint, settings = _describe_timm(library, name, image_size)
        else:
            blueprint, settings = _describe_transformers(library, name)
    return settings | {"arch": arch, "arch_config": json.dumps(blueprint, sort_keys=True)}


def _describe_timm(timm: Any, name: str, image_size: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    if not timm.is_model(name):
        raise UserError(f"timm has no network called {name}: see timm.list_models()")
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=0)
        facts, options = model.pretrained_cfg, {}
        size = facts["input_size"][-1]
        if facts.get("fixed_input_size"):
            # It can be built for one size, or better: interpolate its position embeddings to each image.
            with suppress(TypeError):
                timm.create_model(name, img_size=image_size or size)
                options = {"img_size": image_size or size}
            with suppress(TypeError):
                if getattr(timm.create_model(name, dynamic_img_size=True), "dynamic_img_size", False):
                    options = {"dynamic_img_size": True}
    size = options.get("img_size", size)
    facts = timm.data.resolve_data_config({"input_size": (3, size, size)}, pretrained_cfg=facts)
    settings, _ = measure_preprocessing(f"timm:{name}", timm.data.create_transform(**facts))
    return {"options": options, "patch_size": patch_size(model)}, settings


def _describe_transformers(transformers: Any, name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    saved_as = (config.architectures or [None])[0]
    config = getattr(config, "vision_config", config)  # the image half of CLIP and its kin
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most of each image
        config.mask_ratio = 0.0
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    if model.main_input_name != "pixel_values":
        raise UserError(f"hf:{name} is a {config.model_type} model, which does not take images: use a vision model")
    blueprint: dict[str, Any] = {"options": {}, "patch_size": patch_size(model)}
    if not any(re.search("cls_token|class_embedding|class_token", key) for key in model.state_dict()):
        blueprint["mean_of_patches"] = True

    try:
        transformers.ImageProcessingMixin.get_image_processor_dict(name)
    except OSError:
        console.warn(f"hf:{name} has no preprocessor_config.json, so it gets ImageNet's mean and std")
        size = getattr(config, "image_size", 224)
        settings = {"mean": MEAN, "std": STD, "eval_size": size, "eval_resize": size}
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        settings, is_bgr = measure_preprocessing(
            f"hf:{name}", lambda x: processor(x, return_tensors="pt").pixel_values[0]
        )
        blueprint |= {"bgr": True} if is_bgr else {}
    values = json.loads(config.to_json_string(use_diff=False))
    blueprint["config"] = {key: value for key, value in values.items() if key not in _DROPPED}
    # A ViT may have been saved without its pooler's dense layer, which would stay random.
    if hasattr(getattr(model, "pooler", None), "dense"):
        lacks_pooler = saved_as != type(model).__name__
        with suppress(OSError):  # a folder may describe a network and hold no weights
            missing = [] if lacks_pooler else _through_transformers(transformers, blueprint, name)[1]
            lacks_pooler |= any("pooler" in key for key in missing)
        blueprint["options"] = {"add_pooling_layer": False} if lacks_pooler else {}
    return blueprint, settings


def _transformers_config(transformers: Any, blueprint: dict[str, Any]) -> Any:
    values = dict(blueprint["config"])
    return transformers.AutoConfig.for_model(values.pop("model_type"), **values)


def build(arch: str, arch_config: str | None, size: int) -> LibraryBackbone:
    """The untrained network. With an `arch_config` from `describe`, this reads no file and asks no hub."""
    blueprint = json.loads(arch_config or describe(arch, size)["arch_config"])
    with _asking(arch) as library:
        if arch.startswith("timm:"):
            model = library.create_model(arch.removeprefix("timm:"), num_classes=0, **blueprint["options"])
        else:
            config = _transformers_config(library, blueprint)
            model = library.AutoModel.from_config(config, trust_remote_code=False, **blueprint["options"])
    return LibraryBackbone(arch, model, size, blueprint)


def takes_size(arch: str, arch_config: str | None, size: int) -> bool:
    with suppress(UserError), torch.random.fork_rng(devices=[]):
        return bool(build(arch, arch_config, size))
    return False


def download(source: str, arch_config: str) -> dict[str, Tensor]:
    """The library's pretrained weights for the network that `build` makes."""
    name, blueprint = source.partition(":")[2], json.loads(arch_config)
    with _asking(source) as library:
        if source.startswith("timm:"):
            return library.create_model(name, pretrained=True, num_classes=0, **blueprint["options"]).state_dict()
        weights, missing, _ = _through_transformers(library, blueprint, name)
    if missing:
        raise UserError(f"{source} lacks weights that its network needs, such as {missing[0]}: use another")
    return weights


def renamed(tensors: dict[str, Tensor], arch: str, arch_config: str) -> tuple[dict[str, Tensor], list[str]] | None:
    """transformers' files and other versions name tensors otherwise than its models do.

    Returns the model's, and the names of those that it had no use for; or None if some are missing.
    """
    with suppress(UserError), _asking(arch) as transformers:
        blueprint = json.loads(arch_config)
        weights, missing, unused = _through_transformers(transformers, blueprint, None, state_dict=dict(tensors))
        return None if missing else (weights, unused)
    return None


def converted_by_timm(tensors: dict[str, Tensor], network: Any) -> dict[str, Tensor]:
    """As timm converts the original project's files. It would also resample other patches, and make another network."""
    convert = getattr(inspect.getmodule(network), "checkpoint_filter_fn", lambda tensors, network: tensors)
    try:
        converted = convert(dict(tensors), network)
    except Exception:  # they are not that project's
        return {}
    shapes = {x.shape for x in tensors.values()}
    return {} if any("patch_embed" in key and x.shape not in shapes for key, x in converted.items()) else converted


def _through_transformers(
    transformers: Any, blueprint: dict[str, Any], name: str | None, **source: Any
) -> tuple[dict[str, Tensor], list[str], list[str]]:
    config = _transformers_config(transformers, blueprint)
    model, report = transformers.MODEL_MAPPING[type(config)].from_pretrained(
        name, config=config, dtype=torch.float32, output_loading_info=True, **blueprint["options"], **source
    )
    needed = (key for key in report["missing_keys"] if not key.endswith(("mask_token", "num_batches_tracked")))
    return model.state_dict(), sorted(needed), sorted(report["unexpected_keys"])
