"""Batches depend on the seed, the step and the position alone."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import augment
from loader import TrainingBatches
from twoview import console, full_config

from helpers import assert_identical
from package_helpers import load, table_of_pixels

CPU = torch.device("cpu")
CONFIG = full_config.resolve(batch_size=16)


def batches(split, steps, rows=slice(None), workers=0, c=CONFIG):
    return list(TrainingBatches(split, c, rows)(steps, CPU, workers))


def test_views_differ_between_views_ranks_steps_and_seeds():
    image = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    copies = table_of_pixels(image.repeat(16, 1, 1, 1), torch.zeros(16))
    cases = [(0, slice(8), 0), (0, slice(8, 16), 0), (1, slice(8), 0), (0, slice(8), 1)]
    made = [batches(copies, range(step, step + 1), rows, c=replace(CONFIG, seed=seed)) for step, rows, seed in cases]
    assert len(torch.cat([view for ((views, _),) in made for view in views]).flatten(1).unique(dim=0)) == 64


@pytest.mark.parametrize("kind", ["images", "photos"])
def test_a_shard_of_a_batch_is_those_rows_of_the_whole_even_with_broken_files(kind, request, tmp_path, capsys):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "copy")
    broken = [folder / "train" / "red" / f"{i}.png" for i in (3, 4, 5)]
    for path in broken:
        path.write_bytes(path.read_bytes()[:100])
    with console.call(is_from_python=False):
        split = load(folder).train
        whole, shard = batches(split, range(4)), batches(split, range(1, 4), slice(4, 12), workers=2)
    for (views, items), (my_views, my_items) in zip(whole[1:], shard, strict=True):
        torch.testing.assert_close(my_views, [view[4:12] for view in views])
        assert_identical(my_items, items[4:12])
        assert len(items) == 16 and not {split.full_name(item) for item in items} & set(map(str, broken))
    said = capsys.readouterr().err
    assert [said.count(str(path)) for path in broken] == [1, 1, 1]


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_streamed_views_are_the_views_that_memory_gives(interpolation, images):
    small, c = load(images).train, replace(CONFIG, interpolation=interpolation)
    ((from_memory, _),), ((streamed, _),) = (batches(s, range(1), c=c) for s in (small, replace(small, pixels=None)))
    assert (torch.cat(from_memory) - torch.cat(streamed)).abs().mean() < 0.01  # the stream rounds to 8 bits


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_fine_stripes_become_gray_and_not_moire(suffix, tmp_path):
    for i in range(2):
        stripes = (np.arange(1500) % 2 * 255).astype(np.uint8)[None].repeat(1100, axis=0)
        Image.fromarray(stripes).save(tmp_path / f"{i}.{suffix}")
    c = full_config.resolve(recipe="photos", batch_size=2, jitter_prob=0.0, blur_prob=(0.0, 0.0))
    for views, _ in batches(load(tmp_path).train, range(3), c=c):
        assert (torch.cat(views)[:, 0] * augment.STD[0] + augment.MEAN[0] - 0.5).abs().max() < 0.06


def test_large_streamed_views_made_a_few_at_a_time_are_those_of_the_whole_batch(photos):
    c = full_config.resolve("byol", "photos", batch_size=40, turn_prob=1.0)
    batches = TrainingBatches(load(photos).train, c)
    crops, draw = [(x / 255).contiguous() for x in batches.table.read_views(batches.draw(0))[0]], batches.draw(0)
    expected = list(map(augment.finish_view_, crops, draw.policies, draw.choices))
    torch.testing.assert_close(next(batches(range(1), torch.device("cpu"), 0))[0], expected, rtol=0, atol=0)
