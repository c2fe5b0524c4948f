"""Finding repeat shots of one object, and copies of one image, by their thumbnails.

Each thumbnail gets zero mean and unit length, which takes away the exposure. Then the data set's mean thumbnail is
taken away, so that what all the images have in common does not count. Two images' distance is 1 minus the cosine of
what is left, at the best of some small shifts. Only each image's likeliest partners are compared, at a linear cost.

No one distance tells shots of an object from objects that look alike. Shots are far nearer to each other than to a
typical classmate, a gap parts them from all other images, and they have one label.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from loader import UNLABELLED
from twoview.data.records import SIDE

_NEAR, _COPY = 0.3, 0.005  # the greatest distances: of a pair that is looked at, and of one image saved anew
_OF_CLASSMATES = 0.15  # the longest link among an object's shots, over the median distance within its class
_GAP = 1.5  # no link leaves those shots that is under this many times as long
_NOISE = 0.01  # is added to each link, so that a class with one look has no short ones
_CROWD = 6  # more images than this that are nearly copies, or are of one scene and two labels, are a fixed camera's
_FREQUENCIES = 10  # cycles across a thumbnail; finer detail does not survive a shift
_SHIFTS = torch.arange(-5, 6) / 2  # in pixels of a thumbnail
_PARTNERS = 12  # for each image: by each of two descriptors, and at random among its classmates
_CELL, _CHUNK = 500, 4096  # rows
_TURNS = [lambda x, k=k: (x if k < 4 else x.flip(2)).rot90(k, (1, 2)) for k in range(8)]  # of (N, H, W); first, none


def clusters_of(records: np.ndarray, *guesses: np.ndarray) -> np.ndarray:
    """A number for each item, which is equal for those that must stay on one side of a split.

    Items are tied by equal pixels, by their group, by an equal number in any of the `guesses`, and by chains of those.
    """
    ties = [np.unique(x, return_index=True, return_inverse=True) for x in (records["id"], records["group"], *guesses)]
    links = np.hstack([np.stack([firsts[kinds], np.arange(len(records))]) for _, firsts, kinds in ties])
    return _components(len(records), links)


def _components(n: int, links: np.ndarray) -> np.ndarray:
    """For each of n nodes, the lowest that it reaches by these (2, L) links."""
    lowest = np.arange(n)
    while ((ends := lowest[links])[0] != ends[1]).any():
        np.minimum.at(lowest, ends.max(axis=0), ends.min(axis=0))
        while (lowest != lowest[lowest]).any():
            lowest = lowest[lowest]
    return lowest


@torch.no_grad()
def search(records: np.ndarray, thumbnails: np.ndarray, labels: np.ndarray, cell: int = _CELL) -> np.ndarray:
    """(2, N) numbers. The first row's are equal for shots of one object, and the second's for copies of one image.

    Partners are sought among about `cell` neighbours. With a `cell` of all the items, that search is exact.
    """
    labelled_first = np.argsort(-labels, kind="stable")
    _, firsts, kinds = np.unique(records["id"][labelled_first], return_index=True, return_inverse=True)
    found, rows = np.tile(np.arange(len(records)), (2, 1)), labelled_first[firsts]  # equal pixels need no search
    originals = rows[kinds][labelled_first.argsort()]
    rows = rows[thumbnails["tone"][rows, 3] > 0]  # a plain colour is like nothing else
    rows = rows[np.lexsort([records["pattern"][rows], labels[rows]])]  # by class, and shuffled whatever their order
    if len(rows) < 3:
        return found[:, originals]

    chunks = np.array_split(rows, math.ceil(len(rows) / _CHUNK))
    mean = torch.stack([_unit(thumbnails, chunk).sum(dim=0) for chunk in chunks]).sum(dim=0) / len(rows)
    spectra, mean_spectrum = torch.cat([_spectrum(_unit(thumbnails, chunk)) for chunk in chunks]), _spectrum(mean[None])

    def distances_of(pairs: np.ndarray) -> np.ndarray:
        parts = torch.from_numpy(pairs).split(_CHUNK, dim=1)
        return 1 - torch.cat([_best_cosine(spectra[i], spectra[j], mean_spectrum) for i, j in parts]).numpy()

    # The coarsest waves find a shot in the same position, and their sizes alone find one that is shifted.
    coarse = _waves()[0].abs().amax(dim=1) <= 5
    waves, sizes = torch.view_as_real(spectra[:, coarse] - mean_spectrum[:, coarse]), spectra[:, coarse].abs().sqrt()
    distances = distances_of(pairs := _likely_pairs([waves.flatten(1), sizes - sizes.mean(dim=0)], cell, 0.6))
    pairs, distances = pairs[:, distances <= _NEAR], distances[distances <= _NEAR]
    is_crowded = np.bincount(pairs[:, distances <= 2 * _COPY].ravel(), minlength=len(rows)) > _CROWD
    copies = pairs[:, :0]
    if len(distances):
        scenes = _scenes(pairs, distances, labels[rows], distances_of)
        classes = np.unique(np.stack([scenes, labels[rows]])[:, labels[rows] != UNLABELLED], axis=1)
        is_no_object = np.bincount(classes[0], minlength=len(rows))[scenes] > 1  # but a fixed camera's view of many
        found[0, rows] = np.where(is_no_object, rows, rows[scenes])

        is_of_a_camera = is_no_object & (np.bincount(scenes)[scenes] > _CROWD)
        pairs = pairs[:, _may_be_copies(pairs, distances, is_crowded) & ~is_of_a_camera[pairs].any(axis=0)]
        copies, is_crowded = (
            pairs[:, _are_copies(thumbnails, rows[pairs], mean, _TURNS[:1])],
            is_crowded | is_of_a_camera,
        )

    # A mirrored or turned copy has the same values in each set of places that the turns take to each other.
    small = torch.cat([F.avg_pool2d(_unit(thumbnails, chunk).view(-1, SIDE, SIDE), 4) for chunk in chunks])
    unturned = torch.stack([turn(small)[:, :4, :4] for turn in _TURNS], dim=3).sort().values.flatten(1)
    pairs = _likely_pairs([unturned - unturned.mean(dim=0)], cell, 0.99)
    first, second = labels[rows][pairs]
    pairs = pairs[:, ((first == second) | (np.minimum(first, second) == UNLABELLED)) & ~is_crowded[pairs].any(axis=0)]
    turned = pairs[:, _are_copies(thumbnails, rows[pairs], mean, _TURNS[1:])]
    found[1, rows] = rows[_components(len(rows), np.hstack([copies, turned]))]
    return found[:, originals]


def _scenes(
    pairs: np.ndarray, distances: np.ndarray, labels: np.ndarray, distances_of: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Equal numbers for images that stand apart together. The `labels` are sorted, and UNLABELLED is one class."""
    n, paired = len(labels), np.unique(pairs)
    start, end = (np.searchsorted(labels, labels[paired, None], side) for side in ("left", "right"))
    steps = 1 + np.arange(_PARTNERS) % np.maximum(1, end - start - 1)
    following = start + (paired[:, None] - start + steps) % (end - start)  # in its class, which is in a random order
    classmates = np.stack([paired.repeat(_PARTNERS), following.ravel()])
    to_classmates, typical, nearest = distances_of(classmates), np.zeros(n), np.ones(n)
    for label in np.unique(labels[paired]):
        typical[labels == label] = np.median(to_classmates.reshape(-1, _PARTNERS)[labels[paired] == label])
    np.minimum.at(nearest, pairs.ravel(), np.tile(distances, 2))

    # Two classes are linked only where one image is the other's nearest, as a flawed piece's is a good one.
    pairs, distances = np.hstack([pairs, classmates]), np.concatenate([distances, to_classmates])
    may_link = (labels[pairs[0]] == labels[pairs[1]]) | (labels[pairs] == UNLABELLED).any(axis=0)
    may_link = (may_link | (distances <= nearest[pairs]).any(axis=0)) & (distances <= _NEAR)
    links = pairs[:, may_link]
    lengths = (distances[may_link] + _NOISE) / typical[links].min(axis=0).clip(min=1e-6)

    scenes = np.arange(n)
    for longest in np.geomspace(_NOISE, _OF_CLASSMATES, 20):
        near, further = (_components(n, links[:, lengths <= limit]) for limit in (longest, _GAP * longest))
        scenes = np.where(np.bincount(near)[near] == np.bincount(further)[further], near, scenes)
    return scenes


def _unit(thumbnails: np.ndarray, rows: np.ndarray) -> Tensor:
    x = torch.from_numpy(thumbnails["gray"][rows]).flatten(1).float()
    return F.normalize(x - x.mean(dim=1, keepdim=True), dim=1)


def _waves() -> tuple[Tensor, Tensor]:
    """The (vertical, horizontal) frequencies that are kept, one of each opposite pair, and their places in an FFT."""
    every = torch.cartesian_prod(torch.arange(-_FREQUENCIES, _FREQUENCIES + 1), torch.arange(_FREQUENCIES + 1))
    kept = every[((every[:, 1] > 0) | (every[:, 0] > 0)) & (every.square().sum(dim=1) <= _FREQUENCIES**2)]
    return kept, kept[:, 0] % SIDE * (SIDE // 2 + 1) + kept[:, 1]


def _spectrum(x: Tensor) -> Tensor:
    return torch.fft.rfft2(x.view(-1, SIDE, SIDE)).flatten(1)[:, _waves()[1]]


def _best_cosine(x: Tensor, y: Tensor, mean: Tensor) -> Tensor:
    """The largest cosine of (x shifted - mean) and (y - mean), from their spectra. A shift turns each wave's phase."""
    angles = _waves()[0].float() @ torch.cartesian_prod(_SHIFTS, _SHIFTS).float().T * (2 * math.pi / SIDE)
    turn = torch.stack([angles.cos(), angles.sin()], dim=1).flatten(0, 1)  # (2 waves, shifts)

    def shifted_x_dot(other: Tensor) -> Tensor:
        return torch.view_as_real(x * other.conj()).flatten(1) @ turn

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (torch.view_as_real(a) * torch.view_as_real(b)).sum(dim=(1, 2))[:, None]

    y = y - mean
    squared_lengths = (dot(x, x) - 2 * shifted_x_dot(mean) + dot(mean, mean)) * dot(y, y)
    return ((shifted_x_dot(y) - dot(mean, y)) * squared_lengths.clamp(min=1e-6).rsqrt()).amax(dim=1)


def _may_be_copies(pairs: np.ndarray, distances: np.ndarray, is_crowded: np.ndarray) -> np.ndarray:
    """Among a crowd of images that are all nearly copies, a pair must be far nearer than either's next neighbour."""
    ends, lengths = pairs.ravel(), np.tile(distances, 2)
    order = np.lexsort([lengths, ends])
    seconds = order[np.arange(len(ends)) - np.searchsorted(ends[order], ends[order]) == 1]
    to_second = np.ones(len(is_crowded))
    to_second[ends[seconds]] = lengths[seconds]
    return (distances <= _COPY) & (~is_crowded[pairs] | (4 * distances < to_second[pairs])).all(axis=0)


def _are_copies(thumbnails: np.ndarray, pairs: np.ndarray, mean: Tensor, turns: list[Any]) -> np.ndarray:
    """Alike after one of these turns and with no shift: in all the thumbnail's detail, in colour and in contrast."""
    found = []
    for first, second in np.array_split(pairs, pairs.shape[1] // _CHUNK + 1, axis=1):
        x, y, tones = (
            _unit(thumbnails, first).view(-1, SIDE, SIDE),
            _unit(thumbnails, second) - mean,
            thumbnails["tone"],
        )
        cosine = torch.stack([F.cosine_similarity(turn(x).flatten(1) - mean, y) for turn in turns]).amax(dim=0).numpy()
        found.append((cosine >= 1 - _COPY) & (abs(tones[first] - tones[second]).max(axis=1) <= 0.05 * tones[first, 3]))
    return np.concatenate(found)


def _likely_pairs(descriptors: list[Tensor], cell: int, least_cosine: float) -> np.ndarray:
    """(2, P): each row with its nearest few, by any of these (N, D) descriptors."""
    n, codes = len(descriptors[0]), [torch.zeros(0, dtype=torch.long)]
    for descriptor in descriptors:
        for members in _cells(x := F.normalize(descriptor, dim=1), cell):
            for rows in members.split(1024):
                cosines, nearest = (x[rows] @ x[members].T).topk(min(1 + _PARTNERS, len(members)))
                i, j = rows[:, None].expand_as(nearest), members[nearest]
                codes.append((i.minimum(j) * n + i.maximum(j))[(cosines > least_cosine) & (i != j)])
    return np.stack(np.divmod(torch.cat(codes).unique().numpy(), n))


def _cells(x: Tensor, cell: int) -> Iterator[Tensor]:
    """Overlapping neighbourhoods: k-means places the centres, and each row joins its three nearest."""
    if len(x) <= 8 * cell:
        yield torch.arange(len(x))
        return

    def nearest(rows: Tensor, count: int) -> Tensor:
        return torch.cat([(part @ centres.T).topk(count).indices for part in rows.split(_CHUNK)])

    sample = x[np.random.default_rng(0).permutation(len(x))[: 30 * (len(x) // cell)]]
    centres = sample[: len(x) // cell]
    for _ in range(5):
        centres = F.normalize(centres.index_add(0, nearest(sample, 1)[:, 0], sample), dim=1)
    homes = nearest(x, 3).flatten()
    for members in (homes.argsort(stable=True) // 3).split(homes.bincount().tolist()):
        yield from members.split(16 * cell)
