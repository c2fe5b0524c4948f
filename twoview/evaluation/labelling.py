"""Which images are most worth labelling: those that best cover the others (MaxHerding; Bae et al., 2024)."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import utils
from twoview import console, tables
from twoview.data.file_table import split_name
from twoview.data.items import Items
from twoview.data.label_tables import is_table, rows_by_file
from twoview.data.masks import refuse_masks
from twoview.data.table_rows import Row
from twoview.evaluation import sheets
from twoview.evaluation.features import embed_checked
from twoview.full_config import FullConfig
from utils import UserError, write_atomically

_POOL = 8000  # of more images, a random sample stands for all. Its kernel takes 256 MB.


def pool_of(n_unlabelled: int, count: int) -> np.ndarray:
    """The rows that are candidates, and whose coverage counts."""
    return np.sort(np.random.default_rng(0).permutation(n_unlabelled)[: max(_POOL, 2 * count)])


def pick(unlabelled: Tensor, labelled: Tensor, count: int, has_a_test: bool = False) -> dict[int, str]:
    """Rows of `unlabelled`: each is "typical" or "random". Typical images are easy, so only the others test honestly.

    The typical ones are chosen with no regard to the random ones, which would otherwise be harder than new images.
    """
    is_random = np.isin(np.arange(count) % 5, [] if has_a_test else [1, 3])
    drawn, rest = np.split(np.random.default_rng(len(labelled)).permutation(len(unlabelled)), [is_random.sum()])
    rows = np.empty(count, int)
    rows[is_random], rows[~is_random] = drawn, rest[choose(unlabelled[rest], labelled, count - len(drawn))]
    return dict(zip(rows.tolist(), np.where(is_random, "random", "typical").tolist(), strict=True))


@torch.no_grad()
def choose(unlabelled: Tensor, labelled: Tensor, count: int) -> np.ndarray:
    """Rows of `unlabelled` features, the most useful first.

    An image is covered as much as exp(-|a - b|^2) for the nearest labelled one, on centred unit features. Each choice
    is the image that adds most to the sum of that.
    """
    pool = pool_of(len(unlabelled), count)
    mean = torch.cat([unlabelled[pool], labelled]).mean(dim=0)
    x, labelled = F.normalize(unlabelled[pool] - mean, dim=1), F.normalize(labelled - mean, dim=1)

    def kernel(others: Tensor) -> Tensor:
        return (others @ x.T).sub_(1).mul_(2).exp_()  # for unit vectors, |a - b|^2 = 2 - 2 cos

    def gains_from(rows: Tensor, covered: Tensor) -> Tensor:
        """What each candidate would add to these rows' coverage."""
        return sum((near[part].sub_(covered[part, None]).relu_().sum(dim=0) for part in rows.split(512)), x[:, 0] * 0)

    near, covered = kernel(x), x.new_zeros(len(x))
    for part in labelled.split(512) if len(labelled) else []:
        covered = covered.maximum(kernel(part).amax(dim=0))
    gains, chosen = gains_from(torch.arange(len(x), device=x.device), covered), []
    for _ in range(count):
        chosen.append(best := int(gains.argmax()))
        changed, better = (near[best] > covered).nonzero()[:, 0], covered.maximum(near[best])
        gains += gains_from(changed, better) - gains_from(changed, covered)
        gains[best], covered = -torch.inf, better
    return pool[chosen]


def sheet_path(table: Path, data: str) -> Path:
    """Among the images, a PNG would become one of them. So there it is a PDF, as for the next table in that place."""
    is_among = table.resolve().is_relative_to(data) or (is_table(data) and Path(data).with_suffix(".pdf").exists())
    return table.with_suffix(".pdf" if is_among else ".png")


def write_table(
    out: Path, count: int, files: Items, backbone: Any, config: FullConfig, workers: int, precision: str
) -> None:
    """A label table of all the `files`, with the chosen ones first, and a contact sheet of those."""
    data, names = files.title, list(map(files.name, range(len(files))))
    if not (is_table(data) or config.trust_layout):
        refuse_masks(data, names)  # as training would, which takes a table as it is
    with console.quiet():  # it has been read once already
        listed = rows_by_file(data, config)[0] if is_table(data) else {}
    written = {name: listed.get(name, Row(0, name, "", "", "", "", {})) for name in names}
    in_training = np.array([split_name(row.split).role not in ("val", "test") for row in written.values()])
    has_label = np.array([bool(row.label) for row in written.values()])

    def embedded(rows: np.ndarray) -> Any:
        return embed_checked(backbone, files[rows], config, workers, precision)

    rows = np.flatnonzero(in_training & ~has_label)
    _check_enough(count, len(rows))
    candidates = embedded(rows[pool_of(len(rows), count)])
    _check_enough(count, len(candidates.table))
    known = np.flatnonzero(in_training & has_label & [row.picked != "random" for row in written.values()])
    known_vectors = embedded(known).vectors if len(known) else candidates.vectors[:0]
    picks = pick(candidates.vectors, known_vectors, count, has_a_test=not in_training.all())
    chosen, first = candidates.table[[*picks]], {candidates.table.name(row): how for row, how in picks.items()}

    headings = ["label", *(each for each in ("split", "group") if any(getattr(row, each) for row in listed.values()))]
    others = [each for each in written[names[0]].others if each.lower() not in ("path", "label", "split", "group")]
    table = [["path", *headings, "picked", *map(tables.as_text, others)]]
    for name in dict.fromkeys([*first, *sorted(written, key=lambda name: not written[name].label)]):
        row = written[name]._replace(split="train") if name in first or not written[name].split else written[name]
        path = _path_from(out.parent, os.path.join(files.source.root, name))
        picked = first.get(name, row.picked if row.label else "")
        cells = path, *(getattr(row, each) for each in headings), picked, *(row.others[each] for each in others)
        table.append(list(map(tables.as_text, cells)))
    if not config.audio:
        sheets.save_numbered(sheet_path(out, data), chosen, 2, config)
    write_atomically(out, tables.as_csv(table))
    sheet = "" if config.audio else f" {sheet_path(out, data)} shows those images, by their rows."
    utils.print0(f"Wrote {out}: fill in `label` in rows 2 to {count + 1:,}, and leave the others.{sheet}")


def _check_enough(count: int, available: int) -> None:
    if count > available:
        raise UserError(f"--to-label {count} is over the {available:,} readable files with no label: ask for fewer")


def _path_from(folder: Path, file: str) -> str:
    try:
        return Path(os.path.relpath(file, folder.resolve())).as_posix()
    except ValueError:  # on Windows, it is on another drive
        return file
