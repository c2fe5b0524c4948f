"""Each operation against torchvision's, and the random choices against their distributions."""

from itertools import islice

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from torchvision.transforms import RandomResizedCrop

import augment


def per_image(*values):
    return torch.tensor(values).view(-1, 1, 1, 1)


@pytest.fixture
def batch():
    """Noise, with gray, black, white and pure colours among its pixels."""
    images = torch.rand(4, 3, 20, 26)
    images[:, :, 0] = torch.rand(26)
    images[:, :, 1] = torch.randint(2, (4, 3, 26))
    return images


@pytest.mark.parametrize(
    ("ours", "theirs", "amounts"),
    [
        (augment.brightness_, TF.adjust_brightness, (0.0, 0.6, 1.0, 1.8)),
        (augment.contrast_, TF.adjust_contrast, (0.0, 0.6, 1.0, 1.8)),
        (augment.saturation_, TF.adjust_saturation, (0.0, 0.6, 1.0, 1.8)),
        (augment.hue_, TF.adjust_hue, (-0.5, -0.07, 0.0, 0.31)),
        (augment.saturation_, lambda x, keep: x if keep else TF.rgb_to_grayscale(x, 3), (0.0, 1.0, 0.0, 1.0)),
        (
            lambda x, chosen: augment.solarize(x, chosen == 1),
            lambda x, chosen: TF.solarize(x, 0.5) if chosen else x,
            (0.0, 1.0, 0.0, 1.0),
        ),
        (lambda x, s: augment.blur(x, s, 5), lambda x, s: TF.gaussian_blur(x, 5, s) if s else x, (0.0, 0.1, 0.8, 2.0)),
    ],
    ids=["brightness", "contrast", "saturation", "hue", "grayscale", "solarize", "blur"],
)
def test_an_operation_matches_torchvision(batch, ours, theirs, amounts):
    expected = torch.stack(list(map(theirs, batch, amounts)))
    torch.testing.assert_close(ours(batch, per_image(*amounts)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [8, 32])
def test_crop_and_flip_match_torchvision_with_antialiasing(batch, size, interpolation):
    mode = TF.InterpolationMode(interpolation)
    boxes, flips = [(0, 0, 20, 26), (3, 5, 9, 12), (19, 25, 1, 1), (2, 0, 17, 7)], [0, 1, 0, 1]
    crops = [TF.resized_crop(x, *box, [size, size], mode, antialias=True) for x, box in zip(batch, boxes, strict=True)]
    expected = torch.stack([TF.hflip(crop) if flip else crop for crop, flip in zip(crops, flips, strict=True)])
    ours = augment.resized_crop(batch, torch.tensor(boxes).float(), torch.tensor(flips).float(), size, interpolation)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)


def test_a_whole_view_matches_torchvision_step_by_step():
    images = torch.randint(256, (12, 3, 40, 36), dtype=torch.uint8)
    policy = augment.Policy(32, 0.2, 0.5, (0.8, 0.8, 0.8, 0.2), 0.8, 0.3, 0.5, 0.3)
    choices = augment.draw(policy, np.random.default_rng(0), 12)
    boxes = augment.crop_boxes(choices.crop, 40, 36, 0.2).tolist()
    jitter = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for i, ours in enumerate(augment.make_view(images, policy, choices)):
        *amounts, gray, sigma, solarize = choices.colour[i].tolist()
        x = TF.resized_crop(images[i] / 255, *boxes[i], [32, 32], antialias=True)
        x = TF.hflip(x) if choices.flip[i] else x
        for operation in choices.order:
            x = jitter[operation](x, amounts[operation])
        x = TF.rgb_to_grayscale(x, 3) if gray else x
        x = TF.gaussian_blur(x, 3, sigma) if sigma else x
        x = TF.solarize(x, 0.5) if solarize else x
        torch.testing.assert_close(ours, TF.normalize(x, augment.MEAN, augment.STD), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("height", "width", "areas"), [(32, 32, (0.08, 1)), (375, 500, (0.2, 0.4)), (20, 200, (0.08, 1))]
)
def test_crop_boxes_are_distributed_like_random_resized_crop(height, width, areas):
    n, image = 3000, torch.empty(3, height, width)
    theirs = np.array([RandomResizedCrop.get_params(image, areas, (3 / 4, 4 / 3)) for _ in range(n)])
    uniform = augment.draw(augment.Policy(8, areas[0]), np.random.default_rng(0), n).crop
    ours = augment.crop_boxes(uniform, height, width, *areas)
    if width > 5 * height:  # where few tries fit, and torchvision falls back on the centre alone
        ours[ours[:, 3] == 27, 1] = theirs[theirs[:, 3] == 27, 1] = 0
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= (height, width)).all()
    for a, b in zip(*([*boxes.T, boxes[:, 2] / boxes[:, 3]] for boxes in (ours, theirs)), strict=True):
        distance = max(abs((a <= value).mean() - (b <= value).mean()) for value in np.unique(b))
        assert distance < 1.95 * (2 / n) ** 0.5  # Kolmogorov-Smirnov at the 0.1% level


def test_operations_happen_as_often_and_as_strongly_as_the_policy_says():
    policy = augment.Policy(8, 0.2, 0.5, (0.4, 0.3, 0.2, 0.1), 0.8, 0.2, 0.6, 0.1)
    choices = augment.draw(policy, np.random.default_rng(0), 20_000)
    happened = (choices.colour != (1, 1, 1, 0, 0, 0, 0)).mean(axis=0)
    assert [choices.flip.mean(), *happened] == pytest.approx([0.5, 0.8, 0.8, 0.8, 0.8, 0.2, 0.6, 0.1], abs=0.015)
    assert choices.colour[:, :4].min(axis=0) == pytest.approx([0.6, 0.7, 0.8, -0.1], abs=0.01)
    assert choices.colour[:, :4].max(axis=0) == pytest.approx([1.4, 1.3, 1.2, 0.1], abs=0.01)


def test_copies_of_one_image_all_come_out_different():
    copies = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8).repeat(32, 1, 1, 1)
    for policy in augment.Policy(16, 0.08), augment.Policy(16, 1.0, 0.0, (0.4, 0.4, 0.4, 0.1), 1.0):
        views = augment.make_view(copies, policy, augment.draw(policy, np.random.default_rng(0), 32))
        assert len(views.flatten(1).unique(dim=0)) == 32


def test_each_pixels_number_is_splitmix64s():
    def splitmix64(state):
        while True:
            x = state = (state + 0x9E3779B97F4A7C15) % 2**64
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
            yield x ^ x >> 31

    assert next(splitmix64(0)) == 0xE220A8397B1DCDAF  # its published first output
    uniform = torch.from_numpy(np.random.default_rng(0).random((4, 8), dtype=np.float32))
    numbers = augment.per_pixel(torch.zeros(4, 3, 5, 7), uniform)
    for ours, (*_, high, low) in zip(numbers, uniform.tolist(), strict=True):
        theirs = islice(splitmix64(int(high * 2**48 + low * 2**24)), 105)
        assert ours.flatten().tolist() == [((x >> 41) + 0.5) / 2**23 for x in theirs]
