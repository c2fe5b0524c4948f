"""Backbones, which turn an image into the features that you keep; the heads that only training uses; and batch norm.

The papers' ResNet, heads and batch norm come first. The ViT and the laptop's small networks follow.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise, product
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from losses import in_float32
from utils import UserError, import_relative, relatives, world_size


class Encoder(nn.Module):
    """Images -> embeddings (N, D): a backbone and its projection head."""

    def __init__(self, backbone: Any, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))


class HasTokens:
    """A backbone that also gives a vector for each place. Its `forward` takes `mask` and `with_tokens`."""

    def tokens(self: Any, images: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The features (N, width), and the grid (N, h, w, C). `mask` (N, h, w) is true where a ViT hides its patch."""
        return self(images, mask, with_tokens=True)  # through `forward`, to which micro-batches and hooks apply


class ImageBackbone(HasTokens, nn.Sequential):
    """(N, 3, H, W) -> (N, width). Its stages are called layer1, layer2 and so on, as in torchvision."""

    def __init__(self, widths: list[int], **layers: nn.Module) -> None:
        super().__init__(OrderedDict(layers))
        self.widths = widths  # the channels after each stage
        self.width = widths[-1]

    def forward(self, x: Tensor, mask: Tensor | None = None, with_tokens: bool = False) -> Any:
        if mask is not None:
            raise UserError("a convolutional backbone has no mask token: use a ViT, such as vit-quick")
        for layer in self:
            if x.ndim == 4:
                last_map = x
            x = layer(x)
        return (x, last_map.permute(0, 2, 3, 1)) if with_tokens else x


def _resnet(arch: str, small_stem: bool, zero_init_residual: bool) -> ImageBackbone:
    """torchvision's ResNet without `fc`, under the same state-dict keys."""
    net = torchvision.models.get_model(arch, zero_init_residual=zero_init_residual)
    if small_stem:  # ImageNet's stem would shrink 32 px to 8 before the first block
        net.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        net.maxpool = nn.Identity()
    for conv in net.modules():
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (3, 3):
            conv.__class__ = Conv2d
    layers = {name: layer for name, layer in net.named_children() if name not in ("avgpool", "fc")}
    return ImageBackbone([net.fc.in_features // shrink for shrink in (8, 4, 2, 1)], **layers, pool=_MeanPool())


class Conv2d(nn.Conv2d):  # it keeps torch's name, by which a run from Python recognises its network
    """3 x 3, with padding. On a map of at most 2 x 2 most of it lies on the padding, where a CPU's backward is slow.

    But there each output sees the whole map, through its own part of the kernel. So they are all one matrix product.
    """

    def forward(self, x: Tensor) -> Tensor:
        N, _, H, W = x.shape
        if not (self.training and x.is_cpu and max(H, W) <= 2):
            return super().forward(x)
        rows, columns = range(0, H, self.stride[0]), range(0, W, self.stride[1])
        parts = torch.cat([self.weight[:, :, 1 - i : 1 - i + H, 1 - j : 1 - j + W] for i in rows for j in columns])
        y = F.linear(x.permute(0, 2, 3, 1).flatten(1), parts.permute(0, 2, 3, 1).flatten(1))
        return y.view(N, len(rows), len(columns), -1).permute(0, 3, 1, 2)


class _MeanPool(nn.Module):
    """(N, C, H, W) -> (N, C). Unlike that of `nn.AdaptiveAvgPool2d`, its gradient stays channels-last."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).mean(dim=(1, 2))


def mlp(
    widths: list[int],
    norm: bool = True,
    last_norm: bool = False,
    *,
    last_bias: bool = True,
    last_scale: bool = False,
    last_shift: bool = False,
    init_std: float | None = None,
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Linear layers through the given widths, with batch norm (if `norm`) and the activation between them.

    `last_norm` adds a batch norm at the end, with a learned scale if `last_scale`, and a shift too if `last_shift`.
    A bias before a batch norm would do nothing, so there is none.
    """
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs, bias=not norm))
        if norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(activation())
    layers.append(nn.Linear(widths[-2], widths[-1], bias=last_bias and not last_norm))
    if last_norm:
        layers.append(nn.BatchNorm1d(widths[-1], affine=last_shift))
        if last_scale and not last_shift:
            layers.append(_Scale(widths[-1]))
    for layer in layers:
        if init_std and isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=init_std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return layers


class _Scale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class FirstFeatures(nn.Module):
    """A head with no layers, as in DirectCLR (Jing et al., 2022): the loss sees the first `count` features."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        if count > width:
            raise UserError(f"a head with no layers cannot give {count} of {width} features: use a smaller embedding")
        self.count = count

    def forward(self, features: Tensor) -> Tensor:
        return features[:, : self.count]


def networks_in(model: nn.Module) -> list[nn.Module]:
    """The children that have a weight matrix, which a loss module or a lone norm layer lacks.

    An `Encoder` counts as its backbone and its head, so a method may call them together or apart.
    """
    found = []
    for child in model.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or type(child) is Encoder:
            found += networks_in(child)
        elif any(parameter.ndim > 1 for parameter in child.parameters()):
            found.append(child)
    return list(dict.fromkeys(found))  # two encoders may share a backbone


def turn_off_dropout(network: nn.Module) -> None:
    """Every layer inside the network but batch norm acts as in evaluation, whatever the network's own mode."""
    layers = [layer for layer in network.modules() if layer is not network and not isinstance(layer, _BatchNorm)]

    def as_in_evaluation(network: nn.Module, inputs: Any) -> None:
        for layer in (layer for layer in layers if layer.training):
            layer.training = False

    network.register_forward_pre_hook(as_in_evaluation)


# Batch norm: over all processes for SimCLR and BYOL, and in groups for MoCo. Neither changes a state-dict key.


class CustomBatchNorm(_BatchNorm):
    """Takes a batch norm's place, with the same state-dict keys. A subclass decides what the batch is in training."""

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    momentum: float
    is_frozen = False

    def __init__(self, plain: _BatchNorm) -> None:
        if not self.is_frozen and (plain.momentum is None or not plain.track_running_stats):
            raise UserError(f"{plain} cannot be grouped or made global: give it running statistics and a momentum")
        super().__init__(plain.num_features, plain.eps, plain.momentum, plain.affine, plain.track_running_stats)
        self._parameters, self._buffers, self._modules = plain._parameters, plain._buffers, plain._modules

    def forward(self, x: Tensor) -> Tensor:
        if self.training and not self.is_plain(x):
            x, mean, var = self.normalize(x)
            torch._foreach_lerp_([self.running_mean, self.running_var], [mean.detach(), var.detach()], self.momentum)
            self.num_batches_tracked += 1
        else:
            x = super().forward(x)
        for layer in self.children():  # timm keeps the activation inside the norm layer
            x = layer(x)
        return x

    def is_plain(self, x: Tensor) -> bool:
        """Whether plain batch norm does the same for this input."""
        return False

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the mean and unbiased variance for the running statistics."""
        raise NotImplementedError

    def _check_input_dim(self, input: Tensor) -> None:
        """Accepts input of any number of dimensions."""


class _GlobalBatchNorm(CustomBatchNorm):
    """Statistics over all processes. Unlike `nn.SyncBatchNorm`, it compiles, runs on a CPU, and waits for no GPU."""

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dtype = self.running_mean.dtype
        var, mean = torch.var_mean(x.detach().to(dtype), dim=(0, *range(2, x.ndim)), correction=0)  # (C,) each
        # var = E[x^2] - E[x]^2, for the global batch. In float32, that difference would lose a small variance.
        mean = mean.double()
        sums = torch.stack([torch.ones_like(mean), mean, var + mean.square()]) * (x.numel() // x.shape[1])
        dist.all_reduce(sums)
        count, mean, mean_square = sums[0], sums[1] / sums[0], sums[2] / sums[0]
        count, mean, var = count.to(dtype), mean.to(dtype), (mean_square - mean.square()).to(dtype)
        return _Normalize.apply(x, self.weight, self.bias, mean, var, count, self.eps), mean, var * count / (count - 1)


class _Normalize(torch.autograd.Function):
    """y = weight z + bias, where z = (x - mean) / std. Like torch's batch norm, it keeps only x for the gradient:

    dx = weight / std (dy - E[dy] - z E[dy z]), with both means over the global batch
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, count: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var, count)
        ctx.eps = eps
        return F.batch_norm(x, mean, var, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, weight, mean, var, count = ctx.saved_tensors
        scale, inverse_std = torch.ones_like(var) if weight is None else weight, (var + ctx.eps).rsqrt()
        # As if the statistics were constant, this gives weight / std dy, and this process's sums of dy z and of dy.
        given = dy, x, scale, mean, var, mean, inverse_std
        dx, dweight, dbias = torch.ops.aten.native_batch_norm_backward(*given, False, ctx.eps, [True] * 3)
        factors = torch.stack([dweight, dbias]) * (scale * inverse_std / count)
        dist.all_reduce(factors)
        dx = dx - F.batch_norm(x, mean, var, factors[0], factors[1], eps=ctx.eps)  # factors[0] z + factors[1]
        return dx, *((None, None) if weight is None else (dweight, dbias)), None, None, None, None


def global_batch_norm(model: nn.Module) -> None:
    """Normalise over the batches of all processes together."""
    if world_size() > 1:
        replace_batch_norm(model, _GlobalBatchNorm)


class GroupedBatchNorm(CustomBatchNorm):
    """For MoCo's shuffling BN: each run of `group_size` images has its own statistics, as if it had its own GPU."""

    def __init__(self, plain: _BatchNorm, group_size: int) -> None:
        super().__init__(plain)
        self.group_size = group_size

    def is_plain(self, x: Tensor) -> bool:
        return len(x) < 2 * self.group_size  # a process or a micro-batch with a single group

    def normalize(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        n_groups = len(x) // self.group_size
        if len(x) % n_groups == 0:
            return self._equal_groups(x, n_groups)
        outputs, means, variances = zip(*(self._equal_groups(g, 1) for g in split_evenly(x, n_groups)), strict=True)
        return torch.cat(outputs), torch.stack(means).mean(dim=0), torch.stack(variances).mean(dim=0)

    def _equal_groups(self, x: Tensor, n_groups: int) -> tuple[Tensor, Tensor, Tensor]:
        """One call for them all: G groups of n images lie side by side, as n images with G C channels."""
        folded = torch.cat(x.chunk(n_groups), dim=1)
        weight, bias = (self.weight.repeat(n_groups), self.bias.repeat(n_groups)) if self.affine else (None, None)
        statistics = self.running_mean.new_zeros(2, n_groups * self.num_features)  # momentum 1 fills these in
        output = F.batch_norm(folded, statistics[0], statistics[1], weight, bias, True, momentum=1.0, eps=self.eps)
        mean, var = statistics.unflatten(1, (n_groups, -1)).mean(dim=1)
        return torch.cat(output.chunk(n_groups, dim=1)), mean, var


def split_evenly(x: Tensor, parts: int) -> tuple[Tensor, ...]:
    """`tensor_split`, but with one cheap backward pass for all the parts."""
    return x.split([(len(x) + i) // parts for i in range(parts)])


def replace_batch_norm(model: nn.Module, replace: Callable[[Any], nn.Module]) -> None:
    replace = cache(replace)  # a layer may be in the model twice
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, _BatchNorm) and not isinstance(layer, CustomBatchNorm):
            model.set_submodule(name, replace(layer).train(layer.training))


def group_batch_norm(model: nn.Module, group_size: int) -> nn.Module:
    """Make the model normalise each run of `group_size` images separately. These layers are never made global."""
    replace_batch_norm(model, lambda layer: GroupedBatchNorm(layer, group_size))
    return model


def batch_norm_buffers(model: nn.Module) -> list[Tensor]:
    layers = (layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.training)
    return [buffer for layer in layers for buffer in layer.buffers()]


def own_statistics(model: nn.Module) -> list[Tensor]:
    """The running statistics that can differ between the processes: those of MoCo's groups, and of micro-batches."""
    layers = (m for m in model.modules() if isinstance(m, _BatchNorm) and not isinstance(m, _GlobalBatchNorm))
    return [x for layer in layers if world_size() > 1 for x in batch_norm_buffers(layer) if x.is_floating_point()]


def remember_statistics(model: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the running statistics back as they are now."""
    saved = [(buffer, buffer.clone()) for buffer in batch_norm_buffers(model)]

    def restore() -> None:
        for buffer, value in saved:
            buffer.data.copy_(value)  # through .data, or autograd takes it for a change to a saved input

    return restore


# The vision transformer.


class ViT(HasTokens, nn.Module):
    """A vision transformer (Dosovitskiy et al., 2021), under timm's state-dict keys. Its features are the class token.

    The position embeddings are for 224 px, or with patches of under 8 px for 32. They are resized for any other image.
    """

    unreached = ("mask_token",)  # by a plain pass; see `utils.ddp_options`
    needs_small_steps = True  # in fine-tuning: it is batch norm that makes a network tolerant of large ones

    def __init__(self, width: int, depth: int, heads: int, patch_size: int) -> None:
        super().__init__()
        self.width, self.patch_size = width, patch_size
        self.side = max(1, (224 if patch_size >= 8 else 32) // patch_size)  # of the position embeddings' grid
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.3 * waves_of_places(self.side, width))
        self.mask_token = nn.Parameter(torch.zeros(width))  # timm has none
        self.patch_embed = _named(proj=nn.Conv2d(3, width, patch_size, stride=patch_size))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def forward(self, images: Tensor, mask: Tensor | None = None, with_tokens: bool = False) -> Any:
        patches = self.patch_embed(images).permute(0, 2, 3, 1)  # (N, h, w, width)
        N, h, w, _ = patches.shape
        if mask is not None:
            patches = torch.where(mask[..., None], self.mask_token.to(patches.dtype), patches)
        x = torch.cat([self.cls_token.expand(N, -1, -1), patches.flatten(1, 2)], dim=1)  # (N, 1 + h w, width)
        x = self.norm(self.blocks(x + self.position_embeddings(h, w)))
        return (x[:, 0], x[:, 1:].unflatten(1, (h, w))) if with_tokens else x[:, 0]

    def position_embeddings(self, h: int, w: int) -> Tensor:
        """(1, 1 + h w, width), with the class token's first."""
        if h == w == self.side:
            return self.pos_embed
        grid = self.pos_embed[:, 1:].mT.unflatten(2, (self.side, self.side))
        grid = F.interpolate(grid, (h, w), mode="bicubic", antialias=True)
        return torch.cat([self.pos_embed[:, :1], grid.flatten(2).mT], dim=1)


class Block(nn.Module):
    """(N, L, width) -> the same. The tokens attend to each other, and then each goes through an MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = _named(fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = (each.transpose(1, 2) for each in qkv.unbind(dim=2))  # (N, heads, L, width / heads) each
        attended = F.scaled_dot_product_attention(q, k, v)  # softmax(q k^T / sqrt(d)) v
        x = x + self.attn["proj"](attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def waves_of_places(side: int, width: int) -> Tensor:
    """Where position embeddings begin: 0 for the class token, and then sines and cosines of each patch's y and x."""
    places = torch.cartesian_prod(torch.arange(side), torch.arange(side))  # (side side, 2)
    angles = (places[:, :, None] / 100 ** (torch.arange(width // 4) / (width // 4))).flatten(1)
    return F.pad(torch.cat([angles.sin(), angles.cos()], dim=1), (0, width % 4, 1, 0))[None]


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


# Networks for a laptop.


def _conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1, pool: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=1, bias=False)
    return _stage(conv, pool, activation=partial(nn.ReLU, inplace=True))


def _stage(conv: nn.Conv2d, pool: bool = False, activation: Callable[[], nn.Module] = nn.GELU) -> nn.Sequential:
    pooling = [nn.MaxPool2d(2)] if pool else []
    return nn.Sequential(conv, *pooling, nn.BatchNorm2d(conv.out_channels), activation())


def _quick() -> ImageBackbone:
    """Four convolutions: small enough to learn something in minutes on a laptop."""
    return ImageBackbone(
        [24, 64, 96, 256],
        layer1=_conv(3, 24, kernel=4, stride=2),
        layer2=_conv(24, 64, pool=True),
        layer3=_conv(64, 96, stride=2),
        layer4=_conv(96, 256),
        pool=_MeanPool(),
    )


def _fast() -> ImageBackbone:
    """Three convolutions that learn, after a fixed one that whitens the image."""
    return ImageBackbone(
        [32, 64, 128, 256],
        layer1=_whitening(16, side=4, stride=2, padding=1),
        layer2=_conv(32, 64, stride=2),
        layer3=_conv(64, 128, pool=True),
        layer4=_conv(128, 256),
        pool=_MeanPool(),
    )


def _whitening(count: int, side: int, stride: int = 1, padding: int = 0) -> nn.Sequential:
    """The `count` strongest components of each patch, all at one size, and each with both signs for the ReLU.

    In photos, a patch's principal components are close to the cosine waves of JPEG's transform, in brightness and two
    opponent colours. So the filters need no data and no gradient, and batch norm evens out their sizes.
    """
    counts = torch.arange(side)
    waves = torch.cos(torch.pi * counts[:, None] * (counts + 0.5) / side)  # (frequency, position)
    colours = torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]])
    waves, colours = F.normalize(waves, dim=1), F.normalize(colours, dim=1)
    # Power falls with the square of the frequency, and colour has less of it than brightness.
    components = product(range(3), range(side), range(side))
    weakness = {(c, u, v): (1, 6, 12)[c] * (1 + u**2 + v**2) for c, u, v in components}
    strongest = sorted(weakness, key=weakness.__getitem__)[:count]
    filters = torch.stack([colours[c, :, None, None] * waves[u].outer(waves[v]) for c, u, v in strongest])

    conv = nn.Conv2d(3, 2 * count, side, stride, padding, bias=False).requires_grad_(False)
    conv.weight.copy_(torch.cat([filters, -filters]))
    return nn.Sequential(conv, nn.BatchNorm2d(2 * count, affine=False), nn.ReLU(inplace=True))


def _speedrun(scale: int = 1) -> ImageBackbone:
    """Tiny kernels and no padding: each place of the last map sees 12 x 12 px, and knows nothing of where they lie.

    So it can learn from small views, which are cheap, and then slide over a whole image.
    """
    a, b, c, d = (scale * channels for channels in (48, 192, 512, 448))
    return ImageBackbone(
        [16, a, b, 4 * (64 + d)],
        **_unpadded_stem(a, b),
        layer4=nn.Sequential(_stage(_MatmulConv(b, c, 2)), _stage(_MatmulConv(c, d, 1))),
        pool=_Regions(d, 64),
    )


def _unpadded_stem(a: int, b: int) -> dict[str, nn.Module]:
    return dict(
        layer1=_whitening(8, side=2),
        layer2=_stage(nn.Conv2d(16, a, 2, bias=False), pool=True),
        layer3=_stage(nn.Conv2d(a, b, 2, bias=False), pool=True),
    )


class _MatmulConv(nn.Conv2d):
    """A convolution with no padding, as a 1 x 1 one of its patches. On a tiny map, that trains faster on a CPU.

    It is a matrix product, but `F.linear` would go to MKL, which has half of oneDNN's speed on AMD's CPUs.
    """

    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__(inputs, outputs, kernel, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x, k = x.permute(0, 2, 3, 1), self.kernel_size[0]
        h, w = x.shape[1] - k + 1, x.shape[2] - k + 1
        if h < 1 or w < 1:
            raise UserError("the speedrun network needs images and views of at least 12 px")
        patches = torch.cat([x[:, i : i + h, j : j + w] for i in range(k) for j in range(k)], dim=3)
        return F.conv2d(patches.permute(0, 3, 1, 2), self.weight.permute(0, 2, 3, 1).flatten(1)[:, :, None, None])


class _Regions(nn.Module):
    """(N, C, H, W) -> (N, 4 (D + C)): a map's means over its whole, centre, top and bottom, after an embedding of each.

    A mirrored photo has the same class, so these four tell more than four quadrants do. With `head_layers=0`, the loss
    trains the first embedding. The means are made small, so that the embeddings decide a cosine, and with it kNN.
    A linear probe gives each feature its own scale, and so uses them all.
    """

    def __init__(self, channels: int, dim: int) -> None:
        super().__init__()
        self.embed, self.norm = nn.Linear(channels, dim, bias=False), nn.BatchNorm1d(dim, affine=False)

    def forward(self, maps: Tensor) -> Tensor:
        means = _region_means(maps)[:, :4]
        embeddings = self.norm(self.embed(means).mT).mT  # (N, 4, D)
        return torch.cat([embeddings.flatten(1), 0.1 * means.flatten(1)], dim=1)


def _region_means(maps: Tensor) -> Tensor:
    """(N, C, H, W) -> (N, 5, C): the means over the whole, the centre, the top, the bottom and the two sides."""
    down, across = ((2 * torch.arange(n, device=maps.device) + 1) / n - 1 for n in maps.shape[2:])  # from -1 to 1
    y, x = torch.meshgrid(down, across, indexing="ij")
    squared_distances = torch.stack([torch.zeros_like(y), y**2 + x**2, (y + 1) ** 2, (y - 1) ** 2, (x.abs() - 1) ** 2])
    weights = (-4 * squared_distances).flatten(1).softmax(dim=1).to(maps.dtype)  # (5, H W)
    return weights @ maps.permute(0, 2, 3, 1).flatten(1, 2)


def _speedrun2() -> ImageBackbone:
    """`_speedrun`, with features of its last two layers. Those are averaged with the mirror image's in evaluation."""
    stem, layer4 = _unpadded_stem(48, 192), _stage(_MatmulConv(192, 448, 2))
    return _MirrorInvariant([16, 48, 192, 4 * (64 + 448)], **stem, layer4=layer4, pool=_RegionsOfTwoLayers(448, 64))


def _speedrun3() -> ImageBackbone:
    """`_speedrun2`, wider and with two more layers. A step takes over twice as long, which pays in a longer run."""
    layer4 = nn.Sequential(
        _Residual(*_stage(nn.Conv2d(256, 256, 3, padding=1, bias=False))),
        _stage(_MatmulConv(256, 768, 2)),
        _stage(_MatmulConv(768, 448, 1)),
    )
    stem, pool = _unpadded_stem(48, 256), _RegionsOfTwoLayers(448, 64)
    return _MirrorInvariant([16, 48, 256, 4 * (64 + 448)], **stem, layer4=layer4, pool=pool)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _RegionsOfTwoLayers(_Regions):
    """The top and the bottom of a map, and the centre and the sides of one more layer. These repeat each other less.

    The embeddings that the loss does not see are whitened, and the other features are made small. Otherwise a few
    directions would decide a cosine, above all in BYOL, whose loss does not ask for many.
    """

    def __init__(self, channels: int, dim: int) -> None:
        super().__init__(channels, dim)
        self.layer = _stage(nn.Conv2d(channels, channels, 1, bias=False))
        self.covariance = nn.BatchNorm1d(dim * dim, affine=False)  # for its running mean, over all processes

    def forward(self, maps: Tensor) -> Tensor:
        _, _, top, bottom, _ = _region_means(maps).unbind(dim=1)
        _, centre, _, _, sides = (means := _region_means(self.layer(maps))).unbind(dim=1)
        z = self.norm(self.embed(means[:, :4]).mT).mT  # (N, 4, D)
        whitened = z[:, 1:] @ self.whitener(z.detach())
        return torch.cat([0.1 * z[:, 0], whitened.flatten(1), 0.1 * torch.cat([top, bottom, centre, sides], 1)], dim=1)

    @in_float32
    def whitener(self, z: Tensor) -> Tensor:
        """(D, D): about 1 / sqrt of the running covariance. So few Newton-Schulz iterations keep noise small."""
        _, regions, D = z.shape
        if self.covariance.training:  # in a momentum encoder, only batch norm is
            self.covariance((z.mT @ (z / regions)).flatten(1))
        covariance, w = self.covariance.get_buffer("running_mean").view(D, D), torch.diag(z.new_full((D,), D**-0.5))
        for _ in range(9):
            w = 1.5 * w - 0.5 * w @ (w.T @ covariance @ w)
        return w


class _MirrorInvariant(ImageBackbone):
    def forward(self, x: Tensor, mask: Tensor | None = None, with_tokens: bool = False) -> Any:
        features, grid = super().forward(x, mask, with_tokens=True)
        if not self.training:
            features = (features + super().forward(x.flip(3))) / 2
        return (features, grid) if with_tokens else features


RESNETS = ("resnet18", "resnet34", "resnet50")
MIRROR_BLIND = ("speedrun2", "speedrun3")
VITS = {
    "vit-quick": dict(width=64, depth=3, heads=2, patch_size=4),
    "vit-tiny": dict(width=192, depth=12, heads=3, patch_size=16),
    "vit-small": dict(width=384, depth=12, heads=6, patch_size=16),
}
IMAGE_BACKBONES: dict[str, Callable[[], nn.Module]] = {
    "quick": _quick,
    "fast": _fast,
    "speedrun": _speedrun,
    "speedrun2": _speedrun2,
    "speedrun3": _speedrun3,
    "speedrun-wide": partial(_speedrun, scale=4),
}
AUDIO_BACKBONES: dict[str, Callable[[], nn.Module]] = {}  # a file in methods/ may add to either


def image_archs() -> list[str]:
    return [*RESNETS, *VITS, *IMAGE_BACKBONES]


def build_backbone(
    arch: str, small_stem: bool = False, zero_init_residual: bool = False, patch_size: int | None = None
) -> Any:
    """A module that maps a batch to (N, `width`) features."""
    if arch in RESNETS:
        return _resnet(arch, small_stem, zero_init_residual)
    if arch in VITS:
        return ViT(**VITS[arch] | ({"patch_size": patch_size} if patch_size else {}))
    if arch not in IMAGE_BACKBONES | AUDIO_BACKBONES:
        for name in relatives():
            import_relative(name)
    if not (build := (IMAGE_BACKBONES | AUDIO_BACKBONES).get(arch)):
        raise UserError(f"networks.py has no backbone {arch}: add it to IMAGE_BACKBONES")
    return build()
