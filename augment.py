"""Random views of whole batches, in plain tensor operations on the model's device.

A `Policy` describes a view. `draw` makes all its random choices, per sample, and `make_view` then applies them:
random resized crop, flip, colour jitter, grayscale, Gaussian blur, solarisation, any extras, and normalisation.

Only the order of the four jitter operations is shared by a batch. recipes.py has each paper's views; SimCLR's are

    Policy(224, min_crop=0.08, jitter=(0.8, 0.8, 0.8, 0.2), jitter_prob=0.8, gray_prob=0.2, blur_prob=0.5)

Images are (N, 3, H, W). They come in as uint8, and from the crop on they are floats in [0, 1]. A function whose name
ends in `_` works in place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MEAN = (0.485, 0.456, 0.406)  # ImageNet's, so that torchvision weights fit
STD = (0.229, 0.224, 0.225)
_CROP_TRIES = 10
_MAX_ASPECT = 4 / 3
_NUMBERS_PER_EXTRA = 8


@dataclass(frozen=True)
class Policy:
    """The distribution of one view. The defaults give crops and flips alone."""

    size: int
    min_crop: float  # the least fraction of the area that a crop keeps
    flip_prob: float = 0.5
    jitter: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)  # brightness, contrast, saturation, hue
    jitter_prob: float = 0.0
    gray_prob: float = 0.0
    blur_prob: float = 0.0
    solarize_prob: float = 0.0
    max_crop: float = 1.0
    interpolation: str = "bilinear"  # or "bicubic"
    blur_kernel: int | None = None  # by default, a tenth of the size
    # Further augmentations. Each maps the images, and (N, 8) uniform numbers that are its own, to new images.
    extras: tuple[Callable[[Tensor, Tensor], Tensor], ...] = ()
    mean: tuple[float, ...] = MEAN
    std: tuple[float, ...] = STD


class _Colour(NamedTuple):
    """Names for the columns of `Choices.colour`. An image that skips an operation has the value that does nothing."""

    brightness: Any  # a factor
    contrast: Any  # a factor
    saturation: Any  # a factor
    hue: Any  # a shift, in turns
    gray: Any  # 0 or 1
    blur_sigma: Any
    solarize: Any  # 0 or 1


@dataclass(frozen=True)
class Choices:
    """What happens to each of N images."""

    crop: np.ndarray  # (N, 22) uniform numbers, which `crop_boxes` turns into boxes once the image's size is known
    flip: np.ndarray  # (N,) bool
    colour: np.ndarray  # (N, 7), see `_Colour`: one array, so that it takes one copy to reach a GPU
    order: list[int]  # of the four jitter operations, shared by the batch
    extras: tuple[np.ndarray, ...] = ()  # (N, 8) uniform numbers for each of the policy's extras

    def __getitem__(self, rows: slice) -> "Choices":
        extras = tuple(each[rows] for each in self.extras)
        return Choices(self.crop[rows], self.flip[rows], self.colour[rows], self.order, extras)


def random_views(images: Tensor, policies: list[Policy], rng: np.random.Generator) -> list[Tensor]:
    """(N, 3, H, W) uint8 images -> one view of them for each policy."""
    choices = [draw(policy, rng, len(images)) for policy in policies]
    views = [make_view(images, policy, its) for policy, its in zip(policies, choices, strict=True)]
    return Views(views, policies, choices, images.shape[2:])


def draw(policy: Policy, rng: np.random.Generator, n: int, rows: slice = slice(None)) -> Choices:
    """Choose for all n images of the global batch and keep `rows`, so that no view depends on who makes it."""

    def happens(probability: float) -> np.ndarray:
        return rng.random(n) < probability

    no_jitter = np.array([1.0, 1.0, 1.0, 0.0])
    lowest = np.maximum(no_jitter - policy.jitter, [0, 0, 0, -0.5])
    highest = no_jitter + policy.jitter
    jittered = happens(policy.jitter_prob)
    jitter = np.where(jittered[:, None], rng.uniform(lowest, highest, (n, 4)), no_jitter)
    blur_sigma = np.where(happens(policy.blur_prob), rng.uniform(0.1, 2.0, n), 0)
    gray = happens(policy.gray_prob)
    solarized = happens(policy.solarize_prob)
    colour = np.column_stack([jitter, gray, blur_sigma, solarized]).astype(np.float32)

    crop = rng.random((n, 2 * _CROP_TRIES + 2))  # an area and an aspect ratio for each try, then a position
    flip = happens(policy.flip_prob)
    order = rng.permutation(4).tolist()
    extras = tuple(rng.random((n, _NUMBERS_PER_EXTRA), dtype=np.float32) for _ in policy.extras)
    return Choices(crop, flip, colour, order, extras)[rows]


def make_view(images: Tensor, policy: Policy, choices: Choices) -> Tensor:
    """uint8 images -> one normalised view of each.

    Files that do not fit in memory are cropped one by one instead, by `loader.Table.crops`. They get the same
    `crop_boxes` and `finish_view_`.
    """
    height, width = images.shape[2:]
    boxes = crop_boxes(choices.crop, height, width, policy.min_crop, policy.max_crop)
    pixels = images.to(torch.get_default_dtype())
    boxes_and_flips = to_device(np.column_stack([boxes, choices.flip]), images.device).to(pixels.dtype)
    crops = resized_crop(pixels, boxes_and_flips[:, :4], boxes_and_flips[:, 4], policy.size, policy.interpolation)
    if policy.interpolation == "bicubic":  # it overshoots at edges
        crops.clamp_(0, 255)
    return finish_view_(crops.div_(255), policy, choices)


def finish_view_(crops: Tensor, policy: Policy, choices: Choices) -> Tensor:
    """All that follows the crop and the flip. Streamed files join here, as their workers have done those two."""
    colour = to_device(choices.colour, crops.device).to(crops.dtype)
    if policy.jitter_prob or policy.gray_prob:
        crops = recolour_(crops, colour, choices.order if policy.jitter_prob else [])
    if (sigma := _Colour(*choices.colour.T).blur_sigma).any():  # the slowest operation, so only for the chosen images
        blurred = to_device(np.flatnonzero(sigma), crops.device)
        kernel_size = policy.blur_kernel or max(3, policy.size // 20 * 2 + 1)  # SimCLR's: a tenth of the side, made odd
        crops[blurred] = blur(crops[blurred], _by_name(colour[blurred]).blur_sigma, kernel_size)
    if policy.solarize_prob:
        crops = solarize(crops, _by_name(colour).solarize == 1)
    for extra, uniform in zip(policy.extras, choices.extras, strict=True):
        crops = extra(crops, to_device(uniform, crops.device))
    return normalize_(crops, policy.mean, policy.std)


def recolour_(images: Tensor, colour: Tensor, order: Any) -> Tensor:
    """The four operations of colour jitter in this order, and then grayscale."""
    jitter, amount = [brightness_, contrast_, saturation_, hue_], _by_name(colour)
    for chosen in order:
        if isinstance(chosen, int):
            jitter[chosen](images, amount[chosen])
        else:  # for --compile, the order is a tensor, so that one graph serves all 24
            for i, operation in enumerate(jitter):
                images = torch.where(chosen == i, operation(images.clone(), amount[i]), images)
    return saturation_(images, 1 - amount.gray)


def _by_name(colour: Tensor) -> _Colour:
    return _Colour(*colour.T[:, :, None, None, None])  # (N, 1, 1, 1) each


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy without making the host wait for the GPU. NumPy's float64, which Apple's lacks, becomes torch's default."""
    tensor = torch.from_numpy(array)
    if tensor.dtype == torch.float64:
        tensor = tensor.to(torch.get_default_dtype())
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def crop_boxes(uniform: np.ndarray, height: int, width: int, min_crop: float, max_crop: float = 1.0) -> np.ndarray:
    """(N, 4) boxes (top, left, height, width), distributed like those of torchvision's RandomResizedCrop.

    Each image takes the first of ten tries that fits, or else the largest box of an allowed shape. torchvision centres
    that box. Here it lies anywhere, or no view would show the ends of a long image, in which no try fits.
    """
    for_area, for_aspect, for_position = uniform[:, :_CROP_TRIES], uniform[:, _CROP_TRIES:-2], uniform[:, -2:]
    area = height * width * (min_crop + (max_crop - min_crop) * for_area)
    aspect = _MAX_ASPECT ** (2 * for_aspect - 1)  # log-uniform from 3/4 to 4/3
    tries = np.stack([np.sqrt(area / aspect), np.sqrt(area * aspect)], axis=2).round()  # (N, tries, 2)

    fits: np.ndarray = np.all((tries >= 1) & (tries <= (height, width)), axis=2)
    found = fits.any(axis=1, keepdims=True)
    first_fit = tries[np.arange(len(tries)), fits.argmax(axis=1)]
    largest_allowed = (min(height, round(width * _MAX_ASPECT)), min(width, round(height * _MAX_ASPECT)))
    shape = np.where(found, first_fit, largest_allowed)

    slack = (height, width) - shape
    corner = np.floor(for_position * (slack + 1))
    return np.hstack([corner, shape]).astype(np.int64)


def resized_crop(images: Tensor, boxes: Tensor, flip: Tensor, size: int, interpolation: str = "bilinear") -> Tensor:
    """Cut a box from each image, resize it with antialiasing, and mirror it where `flip` is 1.

    All three are linear along one axis at a time, so together they are two matrix products.
    """
    height, width = images.shape[2:]
    top, left, box_height, box_width = boxes.T[:, :, None, None]  # (N, 1, 1) each
    centres = (torch.arange(size, device=images.device)[:, None] + 0.5) / size  # of the output pixels, from 0 to 1
    mirrored = (flip[:, None, None] - centres).abs()  # 1 - centres where `flip` is 1
    rows = _resize_matrix(centres, top, box_height, height, interpolation)  # (N, size, H)
    columns = _resize_matrix(mirrored, left, box_width, width, interpolation)  # (N, size, W)
    return _along_both_axes(images, rows, columns)


def _along_both_axes(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """rows @ channel @ columns^T, with each image's own two matrices."""
    narrowed = images.flatten(1, 2) @ columns.mT
    return rows[:, None] @ narrowed.unflatten(1, images.shape[1:3])


def _resize_matrix(centres: Tensor, start: Tensor, length: Tensor, full_length: int, interpolation: str) -> Tensor:
    """Row i weighs the source pixels of output pixel i. The filter is a triangle or a cubic.

    It widens when the box shrinks, which is what antialiasing means.
    """
    pixels = torch.arange(full_length, device=start.device) + 0.5 - start  # (N, 1, full_length), from the box's edge
    distance = (pixels - centres * length).abs_()
    radius = (length / centres.shape[-2]).clamp(min=1)
    weights = _cubic(distance / radius) if interpolation == "bicubic" else (radius - distance).clamp_(min=0)
    inside_box = (pixels > 0) & (pixels < length)
    weights *= inside_box.to(weights.dtype)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def _cubic(x: Tensor) -> Tensor:
    """Keys' cubic filter with a = -0.5, as in Pillow, for x >= 0."""
    x = x.clamp(max=2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2)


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
    """Turn the HSV hue by `shift` turns. A pixel keeps its lowest and its highest channel value.

    h, s, v = rgb_to_hsv(pixel)
    pixel = hsv_to_rgb((h + shift) mod 1, s, v)

    This is that, in place and with no branch on which channel is the highest.
    """
    red, green, blue = images.split(1, dim=1)
    low = images.amin(dim=1, keepdim=True)
    chroma = images.amax(dim=1, keepdim=True).sub_(low).clamp_(min=1e-12)

    # The hue is the way round the colour hexagon from red: forwards via green, backwards via blue.
    sixths = (green - red).add_(blue - low).div_(chroma).add_(1)  # from 0 to 3
    hue = sixths.copysign_(green - blue).div_(6)  # in turns, from -1/2 to 1/2

    # Red, green and blue sit at 0, 1/3 and 2/3 of a turn. The 2 keeps `frac_` away from negative numbers.
    primaries = torch.arange(3, device=images.device).view(3, 1, 1) / 3
    past_primary = torch.add(hue, shift - primaries + 2, out=images).frac_()  # (N, 3, H, W), from 0 to 1
    nearness = past_primary.sub_(0.5).abs_()  # 1/2 at the channel's primary, and 0 opposite it

    # A channel is at its highest within 1/6 turn of its primary, and at its lowest beyond 1/3.
    level = nearness.sub_(1 / 6).clamp_(0, 1 / 6)
    return level.mul_(chroma.mul_(6)).add_(low)


def blur(images: Tensor, sigma: Tensor, kernel_size: int) -> Tensor:
    """A Gaussian blur with reflected borders; sigma 0 changes nothing. Like a crop, it is two matrix products."""
    offsets = torch.arange(kernel_size, device=images.device) - kernel_size // 2
    kernels = (-0.5 * (offsets / sigma[:, 0].clamp(min=1e-3)) ** 2).softmax(dim=2)  # (N, 1, kernel_size)
    kernels = F.threshold(kernels, 1e-9, 0)  # denormal numbers would slow a CPU down

    def matrix(length: int) -> Tensor:
        sources = (torch.arange(length, device=images.device)[:, None] + offsets).abs()  # reflected at the start
        sources = torch.minimum(sources, 2 * (length - 1) - sources).expand(len(images), -1, -1)  # and at the end
        return images.new_zeros(len(images), length, length).scatter_add_(2, sources, kernels.expand_as(sources))

    height, width = images.shape[2:]
    rows = matrix(height)
    return _along_both_axes(images, rows, rows if width == height else matrix(width))


def solarize(images: Tensor, chosen: Tensor) -> Tensor:
    """Invert the values above one half, in the chosen images."""
    return torch.where(chosen & (images > 0.5), 1 - images, images)


def normalize_(images: Tensor, mean: tuple[float, ...] = MEAN, std: tuple[float, ...] = STD) -> Tensor:
    for channel, channel_mean, channel_std in zip(images.unbind(dim=1), mean, std, strict=True):
        channel.sub_(channel_mean).mul_(1 / channel_std)
    return images.contiguous(memory_format=torch.channels_last)


# Extras, for rotation-invariant images such as cells and satellite tiles.


def vertical_flip(images: Tensor, uniform: Tensor, probability: float) -> Tensor:
    chosen = uniform[:, 0, None, None, None] < probability
    return torch.where(chosen, images.flip(2), images)


def quarter_turns(images: Tensor, uniform: Tensor, probability: float) -> Tensor:
    """A chosen image is turned by 0, 90, 180 or 270 degrees, each as likely."""
    chosen, for_half, for_quarter = uniform.T[:3, :, None, None, None]
    images = torch.where((chosen < probability) & (for_half < 0.5), images.flip(2, 3), images)
    return torch.where((chosen < probability) & (for_quarter < 0.5), images.rot90(1, (2, 3)), images)


def per_pixel(images: Tensor, uniform: Tensor) -> Tensor:
    """For an extra such as noise: a uniform number in (0, 1) for each value of the images.

    An image's numbers are the output of SplitMix64 (Steele et al., 2014), seeded by the last two of its `uniform`.
    That generator computes its i-th number from i alone, so all of them are made at once, on the images' device.
    """
    high, low = (uniform[:, -2:] * 2**24).long().T[:, :, None]  # (N, 1) each
    i = torch.arange(1, images[0].numel() + 1, device=images.device)
    x = (high << 24) + low + i * (0x9E3779B97F4A7C15 - 2**64)  # signed integers wrap around as unsigned ones do
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x = (x ^ ((x >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    top_bits = (x >> 41) & (2**23 - 1)
    return ((top_bits.to(images.dtype) + 0.5) / 2**23).view(images.shape)


# Where a view lies in its image, for losses between places.

REARRANGING = [vertical_flip, quarter_turns]  # the extras that flip or turn an image; no other may move its pixels


class Views(list[Tensor]):
    """A batch's views. If asked, it works out from their choices where they lie in images of these (N, 2) sizes."""

    def __init__(self, views: Any, policies: Any = (), choices: Any = (), sizes: Any = ()) -> None:
        super().__init__(views)
        self._policies, self._choices, self._sizes = policies, choices, sizes

    def positions(self, index: int, height: int, width: int) -> Tensor:
        """(N, height, width, 2): the (y, x) in the image, from 0 to 1, of the centres of a grid's cells over a view."""
        policy, choices, device = self._policies[index], self._choices[index], self[index].device
        sizes = np.broadcast_to(self._sizes, (len(choices.flip), 2))
        boxes = np.empty((len(sizes), 4))
        for size in np.unique(sizes, axis=0):
            rows = (sizes == size).all(axis=1)
            boxes[rows] = crop_boxes(choices.crop[rows], size[0], size[1], policy.min_crop, policy.max_crop)

        # The box's corners are an image of 2 x 2 pixels, whose two channels are y and x. It moves as the view does.
        start, extent = (boxes / np.tile(sizes, 2)).reshape(-1, 2, 2, 1, 1).swapaxes(0, 1)
        corners = start + extent * np.indices((2, 2))
        corners = to_device(np.where(choices.flip[:, None, None, None], corners[..., ::-1], corners), device)
        for extra, uniform in zip(policy.extras, choices.extras, strict=True):
            if getattr(extra, "func", extra) in REARRANGING:
                corners = extra(corners, to_device(uniform, device))
        down, across = ((torch.arange(n, device=device, dtype=corners.dtype) + 0.5) / n for n in (height, width))
        sides = corners[:, :, :1].lerp(corners[:, :, 1:], down[:, None])  # (N, 2, height, 2): the left and the right
        return sides[..., :1].lerp(sides[..., 1:], across).permute(0, 2, 3, 1)
