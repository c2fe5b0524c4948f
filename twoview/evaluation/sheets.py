"""Pictures for the user: images beside their neighbours or tokens, those to label, and confusions."""

import io
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torchvision.transforms.functional import to_pil_image
from torchvision.utils import make_grid

from linear_eval import Embedded, check_finite
from twoview.data.items import Items
from twoview.full_config import FullConfig
from utils import UserError, write_atomically

_FONT: Any = ImageFont.load_default(12)
_TILE = 128  # px


def save_neighbours(path: Path, bank: Embedded, test: Embedded, classes: list[str], c: FullConfig) -> None:
    """Each row is a test image, and then its nearest training images: green + in its class, red x in another."""
    chosen = np.random.default_rng(0).permutation(len(test.table))[:10]
    similarities = test.vectors[chosen] @ bank.vectors.T / bank.vectors.norm(dim=1).clamp(min=1e-12)
    neighbours = similarities.topk(min(8, len(bank.table))).indices
    rows = []
    for row, near in zip(chosen, neighbours.cpu().numpy(), strict=True):
        label, labels = test.table.labels[row], bank.table.labels[near]
        marks = [("+ " if other == label else "x ") + classes[other] for other in labels]
        colours = ["#00701a" if other == label else "#c00000" for other in labels]
        first = _tiles(test.table[[row]], [f"test: {classes[label]}"], ["black"], c)
        rows.append(first + _tiles(bank.table[near], marks, colours, c))
    _save_tiles(path, rows)


def save_numbered(path: Path, items: Items, first_number: int, c: FullConfig) -> None:
    """Whole images, ten in a row, each above its number and its file's name."""
    captions = [f"{first_number + row}: {Path(items.name(row)).name}" for row in range(len(items))]
    tiles = _tiles(items, captions, ["black"] * len(items), replace(c, eval_whole=True))
    _save_tiles(path, [tiles[start : start + 10] for start in range(0, len(tiles), 10)])


@torch.no_grad()
def save_patches(path: Path, backbone: Any, items: Items, c: FullConfig) -> None:
    """Up to 24 images, each beside its tokens' first three principal components as red, green and blue.

    The components are those of all the images' tokens together, so a colour means the same in each.
    """
    some, device = items[np.unique(np.linspace(0, len(items) - 1, 24).astype(int))], next(backbone.parameters()).device
    batches = [x for (x,), _ in some.plain_batches(c, device, workers=0, size=4)]
    if not batches:
        raise UserError(f"the files in {items.title} cannot be read: see the warnings above")
    grids = torch.cat([backbone.eval().tokens(x)[1].cpu() for x in batches])  # (N, h, w, C)
    check_finite(tokens := grids.flatten(0, 2) - grids.mean(dim=(0, 1, 2)))
    components = tokens @ torch.linalg.eigh(tokens.T @ tokens).eigenvectors.flip(1)[:, :3]
    components *= components.pow(3).sum(dim=0).sign()  # which is arbitrary: make the rarer side the bright one
    low, high = components.quantile(torch.tensor([0.01, 0.99]), dim=0)
    colours = ((components - low) / (high - low).clamp(min=1e-12)).view(*grids.shape[:3], 3).permute(0, 3, 1, 2)
    pixels = torch.cat(batches).cpu() * torch.tensor(c.std)[:, None, None] + torch.tensor(c.mean)[:, None, None]
    pairs = [F.interpolate(x, max(_TILE, c.eval_size), mode="nearest-exact") for x in (pixels, colours)]
    sheet = make_grid(torch.stack(pairs, dim=1).flatten(0, 1), nrow=8, pad_value=1)
    _save(path, to_pil_image((255 * sheet).round().clamp(0, 255).byte()))


def _tiles(items: Items, captions: list[str], colours: list[str], c: FullConfig) -> list[Image.Image]:
    """Each image as evaluation cuts it, in a frame and above a caption."""
    c, tiles = replace(c, eval_size=_TILE, eval_resize=_TILE, mean=(0, 0, 0), std=(1, 1, 1)), []
    squares = torch.cat([x for (x,), _ in items.plain_batches(c, torch.device("cpu"), workers=0)])
    for pixels, caption, colour in zip(squares, captions, colours, strict=True):
        tiles.append(tile := Image.new("RGB", (_TILE + 8, _TILE + 24), "white"))
        draw = ImageDraw.Draw(tile)
        draw.rectangle((1, 1, _TILE + 6, _TILE + 6), colour)
        tile.paste(to_pil_image(pixels), (4, 4))
        draw.text((3, _TILE + 8), _fitted(caption, _TILE), colour, _FONT)
    return tiles


def _save_tiles(path: Path, rows: list[list[Image.Image]]) -> None:
    width, height = rows[0][0].size
    sheet = Image.new("RGB", (width * len(rows[0]), height * len(rows)), "white")
    for i, row in enumerate(rows):
        for j, tile in enumerate(row):
            sheet.paste(tile, (j * width, i * height))
    _save(path, sheet)


def save_confusion(path: Path, counts: np.ndarray, classes: list[str]) -> None:
    """A row for each true class, shaded by fractions of that row. Of over 40 classes, the most confused are shown."""
    involved = counts.sum(axis=0) + counts.sum(axis=1) - 2 * counts.diagonal()
    shown, cell, left, top = np.sort(np.argsort(-involved, kind="stable")[:40]), 38, 190, 44
    sheet = Image.new("RGB", (left + cell * max(len(shown), 4) + 8, top + cell * len(shown) + 8), "white")
    write = partial(ImageDraw.Draw(sheet).text, fill="black", font=_FONT)
    write((left, 4), "predicted class, by number")
    write((4, top - 18), "true class")
    for i, true in enumerate(shown):
        write((left + cell * (i + 0.5), top - 10), str(i + 1), anchor="mm")
        write((4, top + cell * (i + 0.5)), _fitted(f"{i + 1}: {classes[true]}", left - 10), anchor="lm")
        for j, count in enumerate(counts[true, shown].tolist()):
            shade, (x, y) = (count / max(1, counts[true].sum())) ** 0.5, (left + cell * j, top + cell * i)
            full = np.array((0, 112, 26) if i == j else (192, 0, 0))
            sheet.paste(tuple((245 + shade * (full - 245)).astype(int).tolist()), (x, y, x + cell - 1, y + cell - 1))
            write((x + cell / 2, y + cell / 2), str(count or ""), fill="white" if shade > 0.6 else "black", anchor="mm")
    _save(path, sheet)


def _fitted(text: str, width: int) -> str:
    """One line, without its middle if it is too wide."""
    text = " ".join(text.encode("utf-8", "replace").decode().split())
    shortened = (f"{text[: kept // 2]}..{text[-kept // 2 :]}" for kept in range(min(len(text), 60), 1, -1))
    return next((each for each in chain([text], shortened) if _FONT.getlength(each) <= width), "")


def _save(path: Path, sheet: Image.Image) -> None:
    sheet.save(buffer := io.BytesIO(), "pdf" if path.suffix == ".pdf" else "png")
    write_atomically(path, buffer.getbuffer())
