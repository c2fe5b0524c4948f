"""Random views of whole batches, in plain tensor operations on the model's device.

`draw` makes every random choice, one row for each image. All the rest is deterministic.
Images are (N, 3, H, W) floats in [0, 1]. A function whose name ends in `_` works in place.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MEAN = (0.485, 0.456, 0.406)  # ImageNet's, so that torchvision weights fit
STD = (0.229, 0.224, 0.225)
_CROP_TRIES = 10
_MAX_ASPECT = 4 / 3


@dataclass(frozen=True)
class Policy:
    """The distribution of one view. The defaults give crops and flips alone."""

    size: int
    min_crop: float  # the least share of the area that a crop keeps
    flip_prob: float = 0.5
    jitter: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)  # brightness, contrast, saturation, hue
    jitter_prob: float = 0.0
    gray_prob: float = 0.0
    blur_prob: float = 0.0
    solarize_prob: float = 0.0


@dataclass(frozen=True)
class Choices:
    """What happens to each of N images. An operation that an image skips gets its identity value."""

    crop: np.ndarray  # (N, 22) uniform numbers, which `crop_boxes` turns into boxes once the size is known
    flip: np.ndarray  # (N,) bool
    colour: np.ndarray  # (N, 7): the four jitter amounts, gray 0 or 1, blur sigma, solarise 0 or 1
    order: list[int]  # of the four jitter operations, shared by the batch


def draw(policy: Policy, rng: np.random.Generator, n: int, rows: slice = slice(None)) -> Choices:
    """Choose for a global batch of n and keep `rows`, so that no view depends on who makes it."""

    def happens(probability: float) -> np.ndarray:
        return rng.random(n) < probability

    identity, strength = np.array([1.0, 1.0, 1.0, 0.0]), np.array(policy.jitter)
    low = np.maximum(identity - strength, [0, 0, 0, -0.5])
    jitter = np.where(happens(policy.jitter_prob)[:, None], rng.uniform(low, identity + strength, (n, 4)), identity)
    sigma = happens(policy.blur_prob) * rng.uniform(0.1, 2.0, n)
    colour = np.column_stack([jitter, happens(policy.gray_prob), sigma, happens(policy.solarize_prob)])
    crop, flip = rng.random((n, 2 * _CROP_TRIES + 2)), happens(policy.flip_prob)
    return Choices(crop[rows], flip[rows], colour[rows].astype(np.float32), rng.permutation(4).tolist())


def make_view(images: Tensor, policy: Policy, choices: Choices) -> Tensor:
    """uint8 images -> one normalised view of each."""
    boxes = crop_boxes(choices.crop, images.shape[2], images.shape[3], policy.min_crop)
    boxes_and_flips = to_device(np.column_stack([boxes, choices.flip]).astype(np.float32), images.device)
    crops = resized_crop(images.float(), boxes_and_flips[:, :4], boxes_and_flips[:, 4], policy.size)
    return finish_view_(crops.div_(255), policy, choices)


def finish_view_(crops: Tensor, policy: Policy, choices: Choices) -> Tensor:
    """All that follows the crop and the flip: jitter, grayscale, blur, solarisation, normalisation."""
    *jitter, gray, sigma, solarize = to_device(choices.colour, crops.device).T[:, :, None, None, None]
    if policy.jitter_prob:
        for i in choices.order:
            (brightness_, contrast_, saturation_, hue_)[i](crops, jitter[i])
    if policy.gray_prob:
        saturation_(crops, 1 - gray)
    if len(rows := np.flatnonzero(choices.colour[:, 5])):  # the dearest operation, so only where sigma is not 0
        chosen = to_device(rows, crops.device)
        crops[chosen] = blur(crops[chosen], sigma[chosen], kernel_size=max(3, policy.size // 10 | 1))
    if policy.solarize_prob:
        solarize_(crops, solarize)
    return normalize_(crops)


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def crop_boxes(uniform: np.ndarray, height: int, width: int, min_crop: float) -> np.ndarray:
    """(N, 4) boxes (top, left, height, width), distributed like those of torchvision's RandomResizedCrop.

    Each image takes the first of ten tries that fits, or else the largest central box of an allowed shape.
    """
    area = height * width * (min_crop + (1 - min_crop) * uniform[:, :_CROP_TRIES])
    aspect = _MAX_ASPECT ** (2 * uniform[:, _CROP_TRIES:-2] - 1)
    tries = np.stack([np.sqrt(area / aspect), np.sqrt(area * aspect)], axis=2).round()  # (N, tries, 2)
    fits: np.ndarray = np.all((tries >= 1) & (tries <= (height, width)), axis=2)
    found = fits.any(axis=1, keepdims=True)
    central = (min(height, round(width * _MAX_ASPECT)), min(width, round(height * _MAX_ASPECT)))
    shape = np.where(found, tries[np.arange(len(tries)), fits.argmax(axis=1)], central)
    slack = (height, width) - shape
    corner = np.where(found, np.floor(uniform[:, -2:] * (slack + 1)), slack // 2)
    return np.hstack([corner, shape]).astype(np.int64)


def resized_crop(images: Tensor, boxes: Tensor, flip: Tensor, size: int) -> Tensor:
    """Cut a box from each image, resize it (bilinear, antialiased) and mirror it where `flip` is 1.

    All three are linear along one axis at a time, so together they are two matrix products.
    """
    height, width = images.shape[2:]
    top, left, box_height, box_width = boxes.T[:, :, None, None]
    centres = (torch.arange(size, device=images.device)[:, None] + 0.5) / size
    rows = _resize_matrix(centres, top, box_height, height)  # (N, size, H)
    columns = _resize_matrix((flip[:, None, None] - centres).abs(), left, box_width, width)  # (N, size, W)
    return _along_both_axes(images, rows, columns)


def _along_both_axes(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """rows @ channel @ columns^T, with each image's own two matrices."""
    narrowed = images.flatten(1, 2) @ columns.mT
    return rows[:, None] @ narrowed.unflatten(1, images.shape[1:3])


def _resize_matrix(centres: Tensor, start: Tensor, length: Tensor, full_length: int) -> Tensor:
    """Row i weighs the source pixels of output pixel i: a triangle, which widens when the box shrinks."""
    pixels = torch.arange(full_length, device=start.device) + 0.5 - start  # (N, 1, full_length)
    radius = (length / centres.shape[-2]).clamp(min=1)
    weights = (pixels - centres * length).abs_().neg_().add_(radius).clamp_(min=0)
    weights *= ((pixels > 0) & (pixels < length)).float()
    return weights.div_(weights.sum(dim=2, keepdim=True))


# From here on, each parameter has shape (N, 1, 1, 1).


def _luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def brightness_(images: Tensor, factor: Tensor) -> Tensor:
    return images.mul_(factor).clamp_(0, 1)


def contrast_(images: Tensor, factor: Tensor) -> Tensor:
    mean = _luma(images.mean(dim=(2, 3), keepdim=True))
    return images.mul_(factor).add_((1 - factor) * mean).clamp_(0, 1)


def saturation_(images: Tensor, factor: Tensor) -> Tensor:
    """A factor of 0 gives grayscale."""
    gray = _luma(images).mul_(1 - factor)
    return images.mul_(factor).add_(gray).clamp_(0, 1)


def hue_(images: Tensor, shift: Tensor) -> Tensor:
    """Turn the HSV hue by `shift` turns. A pixel keeps its lowest and its highest channel value."""
    red, green, blue = images.split(1, dim=1)
    low = images.amin(dim=1, keepdim=True)
    chroma = images.amax(dim=1, keepdim=True).sub_(low).clamp_(min=1e-12)
    # The way round the colour hexagon from red, in sixths of a turn: forwards via green, backwards via blue.
    sixths = (green - red).add_(blue - low).div_(chroma).add_(1).copysign_(green - blue)
    # Red, green and blue sit at 0, 1/3 and 2/3 of a turn. The 2 keeps `frac_` away from negative numbers.
    primaries = torch.arange(3, device=images.device).view(3, 1, 1) / 3
    turns = torch.add(sixths.div_(6), shift - primaries + 2, out=images).frac_()
    # A channel is at its highest within 1/6 turn of its primary, and at its lowest beyond 1/3.
    return turns.sub_(0.5).abs_().sub_(1 / 6).clamp_(0, 1 / 6).mul_(chroma.mul_(6)).add_(low)


def blur(images: Tensor, sigma: Tensor, kernel_size: int) -> Tensor:
    """A Gaussian blur with reflected borders; sigma 0 changes nothing. Like a crop, it is two matrix products."""
    offsets = torch.arange(kernel_size, device=images.device) - kernel_size // 2
    kernels = (-0.5 * (offsets / sigma[:, 0].clamp(min=1e-3)) ** 2).softmax(dim=2)  # (N, 1, kernel_size)
    kernels = F.threshold(kernels, 1e-9, 0)  # denormal numbers would slow a CPU down

    def matrix(length: int) -> Tensor:
        sources = (torch.arange(length, device=images.device)[:, None] + offsets).abs()  # reflected at the start
        sources = torch.minimum(sources, 2 * (length - 1) - sources).expand(len(images), -1, -1)  # and at the end
        return images.new_zeros(len(images), length, length).scatter_add_(2, sources, kernels.expand_as(sources))

    return _along_both_axes(images, *map(matrix, images.shape[2:]))


def solarize_(images: Tensor, chosen: Tensor) -> Tensor:
    """Invert the values above one half, in the images where `chosen` is 1."""
    return torch.minimum(images, 2 - chosen - images, out=images)


def normalize_(images: Tensor) -> Tensor:
    for channel, mean, std in zip(images.unbind(dim=1), MEAN, STD, strict=True):
        channel.sub_(mean).mul_(1 / std)
    return images.contiguous(memory_format=torch.channels_last)
