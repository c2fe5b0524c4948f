"""The package's tables, for its tests."""

from dataclasses import replace

import numpy as np

import loader
from config import override
from twoview import full_config
from twoview.data import inputs, named, survey
from twoview.data.cache import Cache
from twoview.data.history import History
from twoview.data.readers import Reader
from twoview.data.splitting import split
from twoview.full_config import FullConfig
from twoview.training import checks, settings


def load(data, c=None, holdout=0.2, cache_gb=10, workers=0):
    """The `Splits` that a new run gets of a name, a folder, a table or a program's data."""
    c = c or FullConfig()
    splits = split(Reader(c, Cache(cache_gb), workers).read(data), History(), holdout)
    if not inputs.are_images(c):
        return splits
    pixel_range = survey.range_for(splits.train, survey.span_of(splits.train), c)
    return splits.map(lambda items: survey.ready(items, pixel_range))


def names(items):
    return [items.name(row) for row in range(len(items))]


def table_of_pixels(pixels, labels, classes=()):
    train = loader.Table(labels=labels.long(), pixels=pixels, ids=1 + np.arange(len(labels)), classes=list(classes))
    return named.items_of(loader.Data(train, train[:0]))


def every_recipe():
    """Of the three methods, their relatives and the package."""
    full_config.relatives_settings()
    return full_config.all_recipes()


def of_recipe(method="simclr", recipe="quick", **given):
    """The settings that a new run gets before it sees any data, after the package's checks."""
    base, given = full_config.from_recipe(method, recipe), checks.own_settings(method, given)
    checks.check_given(replace(base, **given), given)
    c = override(base, **settings._network(base, given, base.image_size, may_grow=False) | given)
    checks.check_combination(c, given)
    return c
