"""What a table's records show of its images: their pixel range, their shapes and their oddities."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch.utils._pytree import tree_leaves

import utils
from twoview import console
from twoview.console import flag
from twoview.data.images import Oddity
from twoview.data.items import Items
from twoview.data.records import EIGHT_BITS, NEEDS_A_RANGE
from twoview.data.unreadable import UnreadableError
from twoview.full_config import FullConfig
from utils import UserError

Range = tuple[float, ...]
_SAMPLED = 100  # images that the pixel range is found from


def span_of(items: Items) -> Range | None:
    """Black and white for a fixed sample of the images that are not 8-bit, if there are any."""
    rows, values = np.flatnonzero((items.records["depth"] != EIGHT_BITS) & items.records["size"].all(axis=1)), []
    for row in rows[:: len(rows) // _SAMPLED + 1]:
        with suppress(UnreadableError):
            colours = np.asarray(items.options.decode(tree_leaves(items.read(row))[0]).values)[:, :, :3]
            values.append(np.random.default_rng(0).choice(colours.ravel(), min(colours.size, 50_000), replace=False))
    return find_pixel_range(np.concatenate(values)) if values else None


def find_pixel_range(values: np.ndarray) -> Range | None:
    """Black and white for a sample of a data set's values: their extremes, unless those are far from the rest."""
    values = values[np.isfinite(values)].astype(np.float64)
    distinct = np.unique(values)
    if len(distinct) < 2:
        return (min(0.0, *distinct.tolist()), max(1.0, *distinct.tolist())) if len(distinct) else None
    if len(distinct) > 8:  # one value far beyond all the others, such as -9999, means "no data"
        usual_span = np.ptp(np.quantile(distinct[1:-1], [0.01, 0.99]))
        values = values[(values >= distinct[1] - usual_span) & (values <= distinct[-2] + usual_span)]
    low, high = np.quantile(values, [0.001, 0.999])  # what lies far beyond these is hot pixels
    span = high - low or np.inf
    low = values.min() if low - values.min() < span else low
    high = values.max() if values.max() - high < span else high
    return float(low), float(high)


def range_for(items: Items, span: Range | None, config: FullConfig) -> Range | None:
    """The model's own, so that no image's pixels depend on its neighbours. A model with none gets the images' `span`.

    Values from 0 to 1 need none, unless they fill less than a quarter of that.
    """
    if config.pixel_range or config.range_of_type or not span:
        return config.pixel_range
    return span if (items.records["depth"] == NEEDS_A_RANGE).any() or span[1] - span[0] < 1 / 4 else None


def check_range(span: Range | None, config: FullConfig) -> None:
    """Say which pixel range the images get, and refuse one that was found from data in other units."""
    if not (span and config.pixel_range):
        return
    (low, high), theirs = config.pixel_range, flag("pixel_range", span)
    overlap = min(high, span[1]) - max(low, span[0])
    if config.found_pixel_range and overlap < (span[1] - span[0]) / 4:
        fix = f"if they are in other units, add {theirs}"
        raise UserError(f"these images lie mostly outside the model's pixel range of {low:g} to {high:g}: {fix}")
    console.note(f"  pixel range {low:g} to {high:g}; a sample spans {span[0]:g} to {span[1]:g}, which {theirs} takes")
    if overlap < (high - low) / 4:
        console.warn(f"these images fill less than a quarter of the pixel range, and lose contrast: give {theirs}")


def require_range(items: Items, config: FullConfig) -> None:
    """`check_range` for a model that cannot be given the images' own."""
    span, needs_one = span_of(items), items.records["depth"] == NEEDS_A_RANGE
    if needs_one.any() and not (config.pixel_range or config.range_of_type):
        name, fix = items.full_name(needs_one.argmax()), flag("pixel_range", span)
        raise UserError(f"files such as {name} are not 8-bit, and the model has no range for them: add {fix}")
    check_range(span, config)


def with_range(items: Items, pixel_range: Range | None) -> Items:
    return replace(items, options=replace(items.options, pixel_range=pixel_range))


def ready(items: Items, pixel_range: Range | None) -> Items:
    """Images as they will be used: with this range, and in memory if they are small."""
    warn_of_oddities(items, pixel_range)
    return with_range(items, pixel_range).in_memory_if_small()


def warn_of_oddities(items: Items, pixel_range: Range | None) -> None:
    records, problems = items.records, {}
    problems["is an animation, of which only the first frame is read"] = records["oddity"] == Oddity.ANIMATION
    problems["has an extra channel, such as infrared, which is not read"] = records["oddity"] == Oddity.EXTRA_CHANNEL
    alpha = f"has a fourth channel that is taken for transparency: if it is data, add {flag('ignore_alpha', True)}"
    problems[alpha] = records["oddity"] == Oddity.UNCLEAR_ALPHA
    if pixel_range:
        (low, high), median = pixel_range, records["median"]
        is_outside = np.abs(median - (low + high) / 2) > 0.504 * (high - low)
        outside = f"lies mostly outside the pixel range of {low:g} to {high:g}: give another --pixel-range"
        problems[outside] = (records["depth"] != EIGHT_BITS) & is_outside
    for problem, has_it in problems.items():
        if has_it.any() and utils.is_first_process():
            console.warn(f"{items.full_name(has_it.argmax())} {problem}. Others like it are not named", once=problem)


def sizes_of(items: Items) -> np.ndarray:
    """(n, 2), for those of the items that are images."""
    return items.records["size"][items.records["size"].all(axis=1)]


def are_mostly_large(items: Items) -> bool:
    return bool((sizes := sizes_of(items)).size and (sizes.max(axis=1) > 64).mean() >= 0.5)


def are_mostly_long(items: Items) -> bool:
    """Whether a central square loses over a third of most of the images."""
    return bool((sizes := sizes_of(items)).size and (sizes.min(axis=1) < 0.66 * sizes.max(axis=1)).mean() > 0.5)


def warn_of_cut_edges(items: Items, config: FullConfig) -> None:
    """A saved model keeps its preprocessing, whatever it is shown."""
    if not (config.custom_input or config.eval_whole or config.eval_squash) and are_mostly_long(items):
        fix = flag("eval_whole", True)
        console.warn(f"this model's central square loses over a third of most of these images: add {fix} to keep it")


def refuse_unclear_alpha(items: Items) -> None:
    """A fourth channel that is mostly neither clear nor opaque is as likely to be data, such as infrared."""
    if (items.records["oddity"] == Oddity.UNCLEAR_ALPHA).sum() > len(sizes_of(items)) / 2:
        fix = f"add {flag('ignore_alpha', True)} if it is data, or {flag('ignore_alpha', False)} if it is transparency"
        raise UserError(f"most images in {items.title} have a fourth channel: {fix}")


def warn_if_random(items: Items) -> None:
    """For those who evaluate on them."""
    if items.source.is_random():
        console.warn("this Dataset augments its items, so the features are those of random views: give a plain one")
