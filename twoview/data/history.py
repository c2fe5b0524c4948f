"""Which items a model has seen. It is what keeps every later test of that model honest."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from twoview.data.items import Items

SETS = ("trained", "held_out", "pretrained", "labelled", "taught", "of_pixels")
TODAYS_FORMAT = 4  # the first whose keys are those of `keys_of`


def _no_keys() -> np.ndarray:
    return np.zeros(0, np.int64)


def keys_of(items: Items) -> np.ndarray:
    """(N, 3). An image is known by its pixels, a group by its name, and a file that has been edited by its path."""
    return np.stack([items.records[name] for name in ("id", "place", "group")], axis=1)


def among(items: Items, keys: np.ndarray, by_group: bool = True) -> np.ndarray:
    """Which of the items have one of these keys."""
    names = ["id", "place", "position"] + ["group"] * by_group
    return np.logical_or.reduce([np.isin(items.records[name], keys) for name in names])


@dataclass(frozen=True)
class History:
    """Sorted arrays of keys. A checkpoint or a classifier stores it as `seen`."""

    trained: np.ndarray = field(default_factory=_no_keys)  # items that must never test the model
    held_out: np.ndarray = field(default_factory=_no_keys)  # those that were kept for testing, and stay so
    pretrained: np.ndarray = field(default_factory=_no_keys)  # from a run that held nothing out: they test it, warned
    labelled: np.ndarray = field(default_factory=_no_keys)  # those of `trained` whose labels the backbone has learnt
    taught: np.ndarray = field(default_factory=_no_keys)  # and those of which it has learnt a teacher's features
    of_pixels: np.ndarray = field(default_factory=_no_keys)  # the keys that hash no name, and so may be shared
    incomplete: bool = False  # it may have trained on more
    oldest_format: int = TODAYS_FORMAT  # among its keys; legacy.py recognises the older ones

    def after(self, training: "History") -> Self:
        """With one more run in it. `training` has that run's own training and held-out items."""
        held_out = np.setdiff1d(np.union1d(self.held_out, training.held_out), training.trained, assume_unique=True)
        history = replace(self, held_out=held_out, incomplete=self.incomplete or training.incomplete)
        history = replace(history, of_pixels=np.union1d(self.of_pixels, training.of_pixels))
        if len(training.held_out):
            return replace(history, trained=np.union1d(self.trained, training.trained))
        return replace(history, pretrained=np.union1d(self.pretrained, training.trained))

    def with_labels_of(self, keys: np.ndarray, in_backbone: bool) -> Self:
        """After a classifier, or the backbone too, has learnt from these items' labels."""
        labelled = np.union1d(self.labelled, keys) if in_backbone else self.labelled
        return replace(self, trained=np.union1d(self.trained, keys), labelled=labelled)

    def with_teacher_on(self, keys: np.ndarray) -> Self:
        """A student's score on these items would be partly its teacher's."""
        return replace(self, trained=np.union1d(self.trained, keys), taught=np.union1d(self.taught, keys))

    def has_trained_on(self, items: Items) -> np.ndarray:
        return among(items, np.concatenate([self.trained, self.pretrained]))

    def untestable_clusters(self, items: Items) -> np.ndarray:
        """No fold may test on typical items, or on those that the backbone has learnt from a label or a teacher."""
        return items.clusters[items.is_typical | among(items, np.concatenate([self.labelled, self.taught]))]

    def __or__(self, other: "History") -> "History":
        """A student knows what its initial weights and its teacher knew."""
        sets = {name: np.union1d(getattr(self, name), getattr(other, name)) for name in SETS}
        sets["held_out"] = np.setdiff1d(sets["held_out"], sets["trained"], assume_unique=True)
        oldest_format = min(self.oldest_format, other.oldest_format)
        return History(**sets, incomplete=self.incomplete or other.incomplete, oldest_format=oldest_format)

    def everything(self) -> np.ndarray:
        return np.concatenate([self.trained, self.held_out, self.pretrained])

    def to_saved(self) -> dict[str, Any]:
        return vars(self) | {name: torch.from_numpy(getattr(self, name)) for name in SETS}

    @classmethod
    def from_saved(cls, saved: dict[str, Any]) -> Self:
        return cls(**saved | {name: saved[name].numpy() for name in SETS if name in saved})
