"""From a table of items to a training and a test split that have no image in common."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

import utils
from loader import UNLABELLED
from twoview import console, tables
from twoview.console import some
from twoview.data import similar
from twoview.data.cache import Cache, cache_home
from twoview.data.file_table import split_name
from twoview.data.history import History, among, keys_of
from twoview.data.items import LEFT_OUT, TRAIN, Items
from twoview.data.records import hash_of
from utils import UserError, write_atomically

_TRAIN, _TEST, _COPY, _WITHHELD = range(4)  # what becomes of an item. None but the first is trained on.


@dataclass(frozen=True)
class Splits:
    train: Items
    test: Items  # labelled, and empty if the data has no labels
    copies: Items  # what was taken out of the user's test split, as copies of training images
    copies_list: Path | None  # a table of those, each beside its training image
    used: History  # what training on these adds to a model's history
    found: dict[str, Any]  # what reading all the files has shown, for a run to keep as `readers.RECORDS`

    @property
    def classes(self) -> list[str]:
        return self.train.classes

    @property
    def is_the_users(self) -> bool:
        """Whether the test split came with the data, and was not held out by us."""
        return bool((self.test.splits != TRAIN).any())

    def map(self, change: Callable[[Items], Items]) -> Self:
        return replace(self, train=change(self.train), test=change(self.test), copies=change(self.copies))


class _Plan(NamedTuple):
    assignment: np.ndarray
    clusters: np.ndarray
    copies_list: Path | None
    test_name: str
    left_out: list[str]
    ties: np.ndarray | None


def split(
    items: Items,
    history: History,
    holdout: float,
    *,
    prefer_val: bool = False,
    reserved: np.ndarray | None = None,
    pooled: bool = False,
    may_grow: bool = True,
    group_similar: bool = True,
) -> Splits:
    """Split the items for a model with this history, and say how. Every process calls it.

    holdout        the fraction to test on, for labelled data with no split of the user's
    prefer_val     for data with both val and test
    reserved       which items must not be trained on, as `reserved_in` finds them
    pooled         for cross-validation: every item is in the training split, with its cluster
    may_grow       whether more items may be held out than the history has, which is not so for a run that resumes
    group_similar  whether to search for repeat shots, and for copies that were saved anew
    """
    items = _without_doubt(items if group_similar else replace(items, thumbnails=None, ties=None), holdout)
    if pooled:
        items = replace(items, splits=np.array([TRAIN], object).repeat(len(items)))
    reserved = np.zeros(len(items), dtype=bool) if reserved is None else reserved
    fraction = None if pooled or not holdout else holdout if may_grow else 0.0
    plan = utils.on_rank_zero(lambda: _plan(items, history, fraction, prefer_val, reserved, pooled))

    present = items.labels[plan.assignment != _WITHHELD].unique()
    present = present[present != UNLABELLED]  # the classes of other splits are none of this one's
    numbers = torch.full((len(items.classes) + 1,), UNLABELLED).index_put((present,), torch.arange(len(present)))
    classes = [items.classes[label] for label in present.tolist()]
    items = replace(items, thumbnails=None, clusters=plan.clusters, classes=classes, labels=numbers[items.labels])

    keys, is_trained = keys_of(items), plan.assignment == _TRAIN
    used = History(np.unique(keys[is_trained]), np.unique(keys[~is_trained]))
    used = replace(used, of_pixels=np.unique(items.records["id"][is_trained & ~items.records["is_broken"]]))
    train, test, copies = (items[plan.assignment == role] for role in (_TRAIN, _TEST, _COPY))
    found = {f"{name} {items.listing}": x for name, x in [("records", items.records), ("ties", plan.ties)]}
    found = {name: x for name, x in found.items() if x is not None and items.listing and not items.goes_by_name}
    used = History(incomplete=True) if items.goes_by_name else used
    splits = Splits(train, test, copies, plan.copies_list, used, found)
    _describe(splits, plan.test_name, [*items.left_out, *plan.left_out])
    return splits


def reserved_in(items: Items, history: History, other: Items | None = None) -> np.ndarray:
    """Which items the history keeps for testing, or are shots of those that it keeps of the `other` data."""
    found = among(items, history.held_out)
    if other is None or items.thumbnails is None or other.thumbnails is None:  # the first process alone has those
        return found
    records = np.concatenate([other.records, items.records])
    thumbnails = np.concatenate([other.thumbnails, items.thumbnails])
    labels = np.concatenate([other.labels.numpy(), np.full(len(items), UNLABELLED)])
    clusters = similar.clusters_of(records, *_search(items.cache, records, thumbnails, labels))
    theirs, ours = np.split(clusters, [len(other)])
    is_kept = among(other, history.held_out)
    return found | (np.isin(ours, theirs[is_kept]) & ~np.isin(items.records["id"], other.records["id"][~is_kept]))


def _without_doubt(items: Items, holdout: float) -> Items:
    """Labels that may have been misread are never scored."""
    if not items.doubt:
        return items
    if holdout:
        ways = "--trust-layout reads it as it is, and --holdout 0 pre-trains on it without labels"
        raise UserError(f"in {items.title}, {items.doubt}. ({ways}.)")
    console.warn(f"{items.title} is read without labels, as {items.doubt}")
    return replace(items, labels=torch.full_like(items.labels, UNLABELLED), classes=[])


def _plan(
    items: Items, history: History, holdout: float | None, prefer_val: bool, reserved: np.ndarray, pooled: bool
) -> _Plan:
    is_labelled, sizes = (items.labels != UNLABELLED).numpy(), Counter(items.splits.tolist())
    del sizes[TRAIN], sizes[LEFT_OUT]
    test_name = _best_test(list(sizes), prefer_val) if is_labelled.any() else ""
    left_out = [f"{name} ({size:,} items)" for name, size in sizes.items() if name != test_name]
    makes_a_test = holdout is not None and not test_name and is_labelled.any()

    ties = items.ties
    if items.thumbnails is not None and (test_name or makes_a_test or pooled):
        ties = _search(items.cache, items.records, items.thumbnails, items.labels.numpy()).T
    shots, copies = (items.records["id"],) * 2 if ties is None else ties.T
    clusters = similar.clusters_of(items.records, shots, copies)
    _warn_of_two_labels(items.labelled())

    assignment, copies_list = np.where(items.splits == TRAIN, _TRAIN, _WITHHELD), None
    reserved = reserved & (assignment == _TRAIN)
    assignment[reserved] = _WITHHELD
    if holdout is not None and makes_a_test:
        test_name, held_out = "held out", _hold_out(items, clusters, holdout, history, reserved)
        assignment[held_out] = np.where(is_labelled[held_out], _TEST, _WITHHELD)
        _say_what_is_held_out(assignment, clusters, history)
    elif test_name:
        assignment[items.splits == test_name] = _TEST
        copies_list = _take_copies(items, assignment, copies, test_name, left_out)
        if (was_trained := (assignment == _TEST) & among(items, history.trained)).any():
            assignment[was_trained] = _WITHHELD
            left_out += _why_trained(items[was_trained], history, test_name)
        if (is_unknown := (assignment == _TEST) & ~np.isin(items.labels, items.labels[items.splits == TRAIN])).any():
            assignment[is_unknown] = _WITHHELD
            left_out.append(of_unknown_classes(items[is_unknown]))
    if count := ((assignment == _WITHHELD) & (items.splits == TRAIN)).sum():
        left_out.append(f"{count:,} items that are kept for testing, or are tied to such items by group or likeness")
    if count := among(items, history.pretrained)[assignment == _TEST].sum():
        seen = f"{count:,} of {(assignment == _TEST).sum():,}"
        console.warn(f"pre-training held nothing out, so it saw these test images unlabelled: {seen}")
    return _Plan(assignment, clusters, copies_list, test_name, left_out, ties)


def of_unknown_classes(items: Items) -> str:
    counts = (f"{items.classes[label]} {count:,}" for label, count in Counter(items.labels.tolist()).items())
    return f"{len(items):,} test items of classes that training lacks: {some(counts, most=20)}"


def _best_test(names: list[str], prefer_val: bool) -> str:
    """Which of the user's splits to score on."""
    wanted = "val" if prefer_val else "test"
    by_merit = sorted((split_name(name).role != wanted, not name.lower().startswith(wanted), name) for name in names)
    return by_merit[0][2] if names else ""


def _search(cache: Cache, records: np.ndarray, thumbnails: np.ndarray, labels: np.ndarray) -> np.ndarray:
    key = "similar", hash_of(records["id"].tobytes(), labels.tobytes())
    return cache.cached(key, lambda: similar.search(records, thumbnails, labels), keep_if=len)


def _warn_of_two_labels(items: Items) -> None:
    _, firsts, kinds = np.unique(items.records["id"], return_index=True, return_inverse=True)
    if rows := np.flatnonzero(items.labels != items.labels[firsts[kinds]]).tolist():
        pairs = some((f"{items.name(firsts[kinds[row]])} and {items.name(row)}" for row in rows), most=10)
        console.warn(f"these are the same item under two labels, so one of each is likely wrong: {pairs}")


def _why_trained(tested: Items, history: History, name: str) -> list[str]:
    by_group = ~among(tested, history.trained, by_group=False)
    reasons = {
        "that this model has trained on": len(tested) - by_group.sum(),
        "in groups with the names of those that this model trained on: if they are others, rename them": by_group.sum(),
    }
    return [f"{count:,} items of {name} {reason}" for reason, count in reasons.items() if count]


def _hold_out(
    items: Items, clusters: np.ndarray, fraction: float, history: History, reserved: np.ndarray
) -> np.ndarray:
    """The rows to test on: those that were held out before, and unseen clusters up to `fraction` of each class."""
    is_resuming = not fraction  # its test stays as it is, whatever groups the data is now found to have
    labels, groups = items.labels.tolist(), items.records["place" if is_resuming else "group"].tolist()
    was_trained = among(items, history.trained, by_group=not is_resuming) | items.is_typical
    was_held_out = (among(items, history.held_out) | reserved) & ~was_trained
    sizes = Counter(label for label in labels if label != UNLABELLED)
    wanted = {label: min(round(fraction * size), size - 1) for label, size in sizes.items()}
    taken: Counter[int] = Counter()

    def helps(counts: Counter[int]) -> bool:
        """Whether taking these leaves each class something to train on, and brings the test nearer its fractions."""
        if any(taken[label] + count >= sizes[label] for label, count in counts.items()):
            return False
        now = sum(abs(taken[label] - wanted[label]) for label in counts)
        then = sum(abs(taken[label] + count - wanted[label]) for label, count in counts.items())
        return then < now or any(wanted[label] and not taken[label] for label in counts)

    chosen = []
    trained, held_out = (set(np.flatnonzero(mask).tolist()) for mask in (was_trained, was_held_out))
    for members in _in_turn(items, clusters, first=was_held_out, last=among(items, history.pretrained)):
        if trained_groups := {groups[row] for row in members if row in trained}:
            # A saved model keeps its split, even where this cluster now lies on both sides of it.
            members = [row for row in members if row in held_out and groups[row] not in trained_groups]
        counts = Counter(labels[row] for row in members if labels[row] != UNLABELLED)
        if not held_out.isdisjoint(members) or helps(counts):
            chosen += members
            taken.update(counts)
    return np.array(chosen, dtype=int)


def _in_turn(items: Items, clusters: np.ndarray, first: np.ndarray, last: np.ndarray) -> list[list[int]]:
    """Each cluster's rows. Those with one of the `first` lead, and those with one of the `last` trail.

    Otherwise they are shuffled by their items' patterns, so the data's names, order, type and scale have no say.
    """
    rows = np.argsort(clusters, kind="stable")
    starts = np.flatnonzero(np.diff(clusters[rows], prepend=-1))
    pattern, identity = (np.minimum.reduceat(items.records[name][rows], starts) for name in ("pattern", "id"))
    _, kinds, counts = np.unique(pattern, return_inverse=True, return_counts=True)
    key = np.where(counts[kinds] == 1, pattern, identity)  # a few values have too few patterns to be shuffled by
    shuffled = key.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)  # the least key itself would favour large ones
    has_first, has_last = (np.logical_or.reduceat(mask[rows], starts) for mask in (first, last))
    members, bounds = rows.tolist(), [*starts.tolist(), len(rows)]
    return [members[bounds[i] : bounds[i + 1]] for i in np.lexsort([shuffled, has_last, ~has_first]).tolist()]


def _say_what_is_held_out(assignment: np.ndarray, clusters: np.ndarray, history: History) -> None:
    tested = clusters[assignment == _TEST]
    console.note(f"The data below has no test split to score on: holding out {len(tested):,} of its items.")
    if history.incomplete:
        console.warn("this model does not record all the files that it trained on, so some may be among those held out")
    if count := np.isin(tested, clusters[assignment == _TRAIN]).sum():
        console.warn(
            f"this model keeps the split that it has, in which {count:,} of the {len(tested):,} test items are like "
            "training items. For a figure without those, train it anew"
        )


def _take_copies(
    items: Items, assignment: np.ndarray, images: np.ndarray, name: str, left_out: list[str]
) -> Path | None:
    """Mark the test items that are training `images` again, as they are or saved anew. Returns a list of them."""
    tested = np.flatnonzero(assignment == _TEST).tolist()
    trained = {
        images[row]: row for row in np.flatnonzero((assignment == _TRAIN) & ~items.records["is_broken"]).tolist()
    }
    if not (copies := {row: trained[images[row]] for row in tested if images[row] in trained}):
        return None
    assignment[list(copies)] = _COPY

    rows = ([tables.as_text(items.full_name(row)) for row in pair] for pair in copies.items())
    content, path = tables.as_csv([["test", "train"], *rows]), None
    with suppress(UserError):  # in the cache's folder, under a name that only this list has
        write_atomically(wanted := cache_home() / "copies" / f"{hash_of(content) % 2**48:012x}.csv", content)
        path = wanted
    where = f": {path} has the pairs" if path else f", such as {some(map(items.name, copies))}"
    what = f"{len(copies):,} of the {len(tested):,} items in {name}"
    left_out.append(f"{what}, which are copies of training images{where}")
    return path


def _describe(splits: Splits, test_name: str, left_out: list[str]) -> None:
    title, n = splits.train.title, len(splits.train)
    train, test = Counter(splits.train.labels.tolist()), Counter(splits.test.labels.tolist())
    if not splits.classes:
        console.note(f"{title}: {n:,} items, read without labels")
    else:
        unlabelled = f", {train[UNLABELLED]:,} of them unlabelled" if train[UNLABELLED] else ""
        tested = f"{len(splits.test):,} to test on ({test_name})"
        sizes = f"to train on{unlabelled}, and {tested}" if test_name else f"items{unlabelled}"
        console.note(f"{title}: {n:,} {sizes}")
        counts = (f"{c} {train[i]:,}" + (f" + {test[i]:,}" if test_name else "") for i, c in enumerate(splits.classes))
        which = " (training + test)" if test_name else ""
        console.note(f"  {len(splits.classes):,} classes{which}: {some(counts, most=20)}")
        if untested := [name for i, name in enumerate(splits.classes) if len(splits.test) and not test[i]]:
            console.note(f"  no test item for: {some(untested)}")
    for phrase in left_out:
        console.note(f"  left out: {phrase}")


def check_labelled(splits: Splits, pooled: bool = False) -> None:
    """Refuse data that no accuracy can be measured on."""
    title = splits.train.title
    if not splits.classes:
        raise UserError(f"{title} has no labels: give two or more class folders, a label table, or items (x, label)")
    if pooled or len(splits.test):
        return
    if len(splits.copies):
        raise UserError(f"every test item of {title} is a copy of a training image: give it a test split of others")
    raise UserError(
        f"{title} has too few items to test on. They must be new to the model, and neither in a group with a "
        "training item nor another shot of one: add some, or a test split, or use --folds 5"
    )
