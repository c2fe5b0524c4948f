"""Clusters of near-duplicates: finding near-identical images, such as repeat shots of one object, by their thumbnails.

Each thumbnail gets zero mean and unit length, which takes away the exposure. Then the data set's mean thumbnail is
taken away, so that what all the images have in common does not count. Two images' similarity is the cosine of what is
left, at the best of some small shifts, and their distance is 1 minus that.

No one distance tells shots of an object from different objects that look alike. So a pair must also stand out, by
being far nearer than the other neighbours of both. Only each image's likeliest partners are compared, at a linear cost.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twoview.data.records import SIDE

NEAR, COPY = 0.8, 0.995  # the least similarities: of another shot, and of the same image saved anew
# A pair's greatest distance, over that to its images' last partners; or, for an object with more shots than there are
# partners, over that to the nearest twentieth of the data.
_OF_LAST_PARTNER, _OF_THE_DATA = 0.4, 0.12
_ALIKE = 0.98  # a pair this similar need not stand out, as the frames of a video do not
PAIR = np.dtype([("first", "i4"), ("second", "i4"), ("similarity", "f4"), ("is_copy", "?")])
_FREQUENCIES = 10  # cycles across a thumbnail; finer detail does not survive a shift
_SHIFTS = torch.arange(-5, 6) / 2  # in pixels of a thumbnail
_PARTNERS = 12  # for each image, by each of two descriptors
_CELL, _CHUNK = 500, 4096  # rows
_LARGEST_CLUSTER, _LEAST_LIMIT = 0.02, 40  # near-identical images join up to this fraction of the data, or this many
VERSION = 2  # of `similar_pairs`, whose results the cache keeps


def clusters_of(records: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A number for each item, which is equal for those that must stay on one side of a split.

    Copies and the members of a group always join, and so do chains of them. Near-identical `pairs` then join, the most
    similar first, up to a limit: where all the images look alike, they would otherwise become one cluster.
    """
    leader, size = list(range(len(records))), [1] * len(records)

    def find(row: int) -> int:
        while leader[row] != row:
            leader[row] = leader[leader[row]]
            row = leader[row]
        return row

    def join(first: int, second: int, limit: float = math.inf) -> None:
        first, second = find(first), find(second)
        if first != second and size[first] + size[second] <= limit:
            leader[second] = first
            size[first] += size[second]

    for name in "id", "group":
        _, firsts, kinds = np.unique(records[name], return_index=True, return_inverse=True)
        for row in np.flatnonzero(firsts[kinds] != np.arange(len(records))).tolist():
            join(int(firsts[kinds[row]]), row)
    limit = max(_LARGEST_CLUSTER * len(records), _LEAST_LIMIT)
    for first, second, similarity, _ in pairs.tolist():
        join(first, second, math.inf if similarity >= COPY else limit)
    return np.array([find(row) for row in range(len(records))], dtype=np.int64)


@torch.no_grad()
def similar_pairs(records: np.ndarray, looks: np.ndarray, cell: int = _CELL) -> np.ndarray:
    """The `PAIR`s of these items that are near-identical, the most similar first.

    Partners are sought among about `cell` neighbours. With a `cell` of all the items, that search is exact.
    """
    _, rows = np.unique(records["id"], return_index=True)  # equal pixels need no search
    rows = rows[looks["tone"][rows, 3] > 0]  # and a plain colour is like nothing else
    rows = rows[np.argsort(records["pattern"][rows], kind="stable")]  # so the order of the data has no say
    if len(rows) < 3:
        return np.zeros(0, PAIR)
    chunks = np.array_split(rows, math.ceil(len(rows) / _CHUNK))
    mean = torch.stack([_unit(looks, chunk).sum(dim=0) for chunk in chunks]).sum(dim=0) / len(rows)
    spectra, mean_spectrum = torch.cat([_spectrum(_unit(looks, chunk)) for chunk in chunks]), _spectrum(mean[None])

    # The coarsest waves find a shot in the same position, and their sizes alone find one that is shifted.
    coarse = _waves()[0].abs().amax(dim=1) <= 5
    sizes = spectra[:, coarse].abs().sqrt()
    descriptors = (
        torch.view_as_real(spectra[:, coarse] - mean_spectrum[:, coarse]).flatten(1),
        sizes - sizes.mean(dim=0),
    )
    codes = torch.cat([_partners(F.normalize(x, dim=1), cell) for x in descriptors]).unique()
    first, second = codes // len(rows), codes % len(rows)

    parts = zip(first.split(_CHUNK), second.split(_CHUNK), strict=True)
    similarity = torch.cat([_best_cosine(spectra[i], spectra[j], mean_spectrum) for i, j in parts])
    is_near = _stands_out(first, second, similarity, torch.view_as_real(spectra).flatten(1), mean_spectrum)
    order = similarity.masked_fill(~is_near, -1).argsort(descending=True, stable=True)[: int(is_near.sum())]
    pairs = np.zeros(len(order), PAIR)
    pairs["first"], pairs["second"] = rows[first[order].numpy()], rows[second[order].numpy()]
    pairs["similarity"] = similarity[order]
    for start in range(0, int((similarity >= COPY).sum()), _CHUNK):
        part = pairs[start : start + _CHUNK]
        part["is_copy"] = _are_copies(looks, part["first"], part["second"], mean)
    return pairs


def _unit(looks: np.ndarray, rows: np.ndarray) -> Tensor:
    x = torch.from_numpy(looks["thumbnail"][rows]).flatten(1).float()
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


def _stands_out(first: Tensor, second: Tensor, similarity: Tensor, spectra: Tensor, mean: Tensor) -> Tensor:
    def unit(rows: Tensor) -> Tensor:
        return F.normalize(rows - torch.view_as_real(mean).flatten(1), dim=1)

    sample = unit(spectra[np.random.default_rng(0).permutation(len(spectra))[:256]])
    rank = max(min(_PARTNERS, len(sample) // 2), len(sample) // 20) + 1
    to_data = 1 - torch.cat([(unit(part) @ sample.T).topk(rank).values[:, -1] for part in spectra.split(_CHUNK)])

    # Each image's pairs in a run, the most similar first.
    images, distances = torch.cat([first, second]), 1 - similarity.repeat(2)
    order = distances.argsort(stable=True)
    order = order[images[order].argsort(stable=True)]
    images, distances = images[order], distances[order]
    is_last = torch.arange(len(images)) - torch.searchsorted(images, images) == _PARTNERS - 1
    to_last_partner = to_data.index_put((images[is_last],), distances[is_last])

    allowed = torch.maximum(_OF_LAST_PARTNER * to_last_partner, _OF_THE_DATA * to_data)
    stands_out = 1 - similarity <= torch.minimum(allowed[first], allowed[second])
    return (stands_out & (similarity >= NEAR)) | (similarity >= _ALIKE)


def _are_copies(looks: np.ndarray, first: np.ndarray, second: np.ndarray, mean: Tensor) -> np.ndarray:
    """Alike with no shift, in all the thumbnail's detail, and in colour and contrast too."""
    cosine = F.cosine_similarity(_unit(looks, first) - mean, _unit(looks, second) - mean).numpy()
    tones = looks["tone"][first], looks["tone"][second]
    return (cosine >= COPY) & (np.abs(tones[0] - tones[1]).max(axis=1) <= 0.05 * tones[0][:, 3])


def _partners(x: Tensor, cell: int) -> Tensor:
    """Each row i with its nearest rows j, as min(i, j) N + max(i, j), where they are alike at all."""
    codes = [torch.zeros(0, dtype=torch.long)]
    for members in _cells(x, cell):
        for rows in members.split(1024):
            cosines, nearest = (x[rows] @ x[members].T).topk(min(1 + _PARTNERS, len(members)))
            i, j = rows[:, None].expand_as(nearest), members[nearest]
            codes.append((i.minimum(j) * len(x) + i.maximum(j))[(cosines > 0.6) & (i != j)])
    return torch.cat(codes)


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
