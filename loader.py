"""The published data sets, and batches of them: views for training, and plain images for evaluation.

A training batch is a function of (seed, step, position in the global batch). No process, worker or earlier step has a
say in it, which is why a run survives any change to those.
"""

import math
import os
import pickle
import signal
import sys
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
import torchvision.transforms.functional as TF
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.datasets.folder import IMG_EXTENSIONS

import augment
import utils
from config import Config
from utils import UserError

NAMED = {"sample": "quick", "cifar10": "cifar", "cifar100": "cifar", "stl10": "stl10"}  # and the recipes that suit them
UNLABELLED = -1
PREFETCH_BYTES = 2**29  # the most that one process's workers read ahead
Batch = tuple[list[Tensor], np.ndarray]  # the tensors, and the row of the table that each of their rows came from
Batches = Generator[Batch, None, None]


class Draw(NamedTuple):
    """All that is random in some positions of one step's global batch."""

    config: Any
    step: int
    positions: range
    rows: np.ndarray  # of the table
    policies: Sequence[augment.Policy]
    choices: list[augment.Choices]  # for each policy


@dataclass(frozen=True, kw_only=True)
class Table:
    """One split: N images, in memory or in files. Indexing it by rows gives another table."""

    title: str = "the data"
    classes: list[str] = field(default_factory=list)
    labels: Tensor  # (N,) places in `classes`, or UNLABELLED
    ids: Any = None  # (N,) a checksum of the data in the high bits, and each image's number in the low 31
    pixels: Any = None  # (N, 3, H, W) uint8; or else
    files: Any = None  # (N,) paths

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Any) -> Self:
        columns: dict[str, Any] = {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray | Tensor)}
        return replace(self, **{name: x[rows] for name, x in columns.items()})

    def labelled(self) -> Self:
        return self[(self.labels != UNLABELLED).numpy()] if (self.labels == UNLABELLED).any() else self

    def of_the_classes_in(self, train: "Table") -> Self:
        """Without the test items that no classifier of these training labels could get right."""
        is_known = torch.isin(self.labels, train.labels).numpy()
        if names := [self.classes[label] for label in self.labels[~is_known].unique().tolist()]:
            utils.warn(f"training has no {', '.join(names[:20])}, so {(~is_known).sum():,} test items are left out")
        return self[is_known] if names else self

    def some(self, count: int, rng: np.random.Generator) -> Self:
        """A random sample. If it misses a class, it gets five more of every class."""
        is_drawn, labels = rng.permutation(len(self)).argsort() < count, self.labels.numpy()
        misses_a_class = not np.isin(labels, labels[is_drawn]).all()
        return self[is_drawn | stratified(self.labels, 0, seed=0, least=5) if misses_a_class else is_drawn]

    def held_out(self, seed: int) -> np.ndarray:
        """A mask of about a fifth of each class, to choose settings by."""
        return stratified(self.labels, 0.2, seed, leave=1)

    def fingerprint(self, with_labels: bool = False) -> str:
        labels = f"-{checksum(self.labels.numpy()):08x}" if with_labels else ""
        return f"{len(self)} items, checksum {checksum(self.ids):08x}{labels}"

    def image(self, row: int, least_side: float = math.inf) -> np.ndarray:
        """(H, W, 3) uint8. A large JPEG is decoded at 1/2, 1/4 or 1/8 of its size, as far as leaves it `least_side`."""
        if self.pixels is not None:
            return self.pixels[row].numpy().transpose(1, 2, 0)
        try:
            with Image.open(path := os.fsdecode(self.files[row])) as file:
                if file.mode.startswith(("I", "F")) or any(";16" in str(tile.args) for tile in file.tile):
                    raise ValueError("it is not 8-bit")
                file.draft(None, (math.ceil(min(least_side, *file.size)),) * 2)
                return np.asarray(file.convert("RGB"))
        except Exception as error:  # decoders raise many kinds
            raise UserError(f"cannot read {path} ({error}): try --data ROOT, without imagefolder:") from None

    def in_memory(self, config: Any) -> Any:
        """The pixels, if the device is to make the views of those. Otherwise workers run `read_views`."""
        return self.pixels

    def read_views(self, draw: Draw) -> Batch:
        """The crops for each view, and each image's (row, height, width)."""
        crops, found = zip(*(self.crops(row, draw, i) for i, row in enumerate(draw.rows)), strict=True)
        return list(map(torch.stack, zip(*crops, strict=True))), np.array(found)

    def crops(self, row: int, draw: Draw, i: int) -> tuple[list[Tensor], tuple[int, ...]]:
        """Each view's crop and flip of the draw's i-th image, as (3, size, size) uint8."""
        image = self.image(row, max(policy.size / math.sqrt(0.75 * policy.min_crop) for policy in draw.policies))
        (H, W, _), crops = image.shape, []
        for policy, choices in zip(draw.policies, draw.choices, strict=True):
            top, left, h, w = augment.crop_boxes(choices.crop[i, None], H, W, policy.min_crop, policy.max_crop)[0]
            # On channels-last bytes, torch's antialiased resize is several times as fast as Pillow's.
            crop = torch.from_numpy(image[None, top : top + h, left : left + w].copy()).permute(0, 3, 1, 2)
            crop = F.interpolate(crop, policy.size, mode=policy.interpolation, antialias=True)[0].contiguous()
            crops.append(crop.flip(2) if choices.flip[i] else crop)
        return crops, (row, H, W)

    def finish_views(self, crops: list[Tensor], draw: Draw) -> list[Tensor]:
        """The colours. A CPU takes a few images at a time, which then stay in its cache through all the operations."""
        views = []
        for x, policy, choices in zip(crops, draw.policies, draw.choices, strict=True):
            size = max(16, 2**18 // policy.size**2) if x.is_cpu else len(x)
            parts = [slice(start, start + size) for start in range(0, len(x), size)]
            views.append(torch.cat([augment.finish_view_(as_floats(x[i]), policy, choices[i]) for i in parts]))
        return views

    def plain_batches(self, c: Any, device: torch.device, workers: int, size: int | None = None) -> Batches:
        """Every image in order, with no augmentation: resized, cut to its central square, and normalised."""
        size = size or max(1, min(256, 2**21 // c.eval_size**2))
        jobs = [np.arange(start, min(start + size, len(self))) for start in range(0, len(self), size)]
        if self.pixels is not None and {*self.pixels.shape[2:]} == {c.eval_size} == {c.eval_resize}:
            squares: Any = (([self.pixels[rows].to(device)], rows) for rows in jobs)
        else:
            workers = 0 if self.pixels is not None and device.type == "cpu" else workers  # the network needs the cores
            squares = self.stream(partial(self._read_squares, c), jobs, device, workers)
        for images, rows in squares:
            yield [augment.normalize_(as_floats(images[0]), c.mean, c.std)], rows

    def _read_squares(self, c: Any, rows: np.ndarray) -> Batch:
        images = (Image.fromarray(self.image(row, least_side=4 * c.eval_resize)) for row in rows)
        return [torch.stack([TF.pil_to_tensor(central_square(image, c)) for image in images])], rows

    def stream(self, read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int) -> Batches:
        """`read` each job in worker processes, in order, and move its tensors to the device."""
        for result in data_loader(read, jobs, device, workers):
            if isinstance(result, UserError):
                raise result
            yield [x.to(device, non_blocking=True) for x in result[0]], result[1]


def central_square(image: Image.Image, c: Any) -> Image.Image:
    return TF.center_crop(TF.resize(image, [c.eval_resize], TF.InterpolationMode(c.interpolation)), [c.eval_size])


def as_floats(images: Tensor) -> Tensor:
    return images.to(torch.get_default_dtype(), memory_format=torch.contiguous_format).div_(255)


def checksum(array: np.ndarray, start: int = 0) -> int:
    return zlib.crc32(np.ascontiguousarray(array).data, start)


def stratified(labels: Tensor, fraction: float, seed: int, least: int = 1, leave: int = 0) -> np.ndarray:
    """A seeded mask of `fraction` of each class: at least `least` items, and leaving at least `leave`."""
    order = np.random.default_rng(seed).permutation(len(labels))
    shuffled, chosen = labels.numpy()[order], np.zeros(len(labels), dtype=bool)
    for label in np.unique(shuffled[shuffled != UNLABELLED]):
        members = order[shuffled == label]
        chosen[members[: min(max(least, round(fraction * len(members))), len(members) - leave)]] = True
    return chosen


def data_loader(read: Callable[[Any], Any], jobs: Any, device: torch.device, workers: int) -> DataLoader[Any]:
    """Its "dataset" is the list of jobs, and its `collate_fn` does one. It draws from no generator of the caller's."""
    start = partial(_start_worker, device, torch.get_default_dtype())
    options: dict[str, Any] = dict(num_workers=min(workers, max(0, len(jobs) - 1)), pin_memory=device.type == "cuda")
    options |= dict(batch_size=None, generator=torch.Generator())
    return DataLoader(jobs, collate_fn=partial(_do, read), worker_init_fn=start, **options)


def _do(read: Callable[[Any], Any], job: Any) -> Any:
    try:
        with one_thread():
            return read(job)
    except UserError as mistake:  # raised here, it would arrive wrapped in this worker's traceback
        return mistake


@contextmanager
def one_thread() -> Iterator[None]:
    """As in a worker, so that the work rounds alike with --workers 0."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _start_worker(device: torch.device, dtype: torch.dtype, worker: int) -> None:
    torch.set_default_dtype(dtype)  # which a spawned worker does not inherit
    if device.type == "cpu" and hasattr(os, "nice"):
        os.nice(10)  # a training thread that loses its core to a worker keeps all the others waiting
    for number in utils.stop_signals():  # a signal to the whole job must leave the workers alive until it has saved
        signal.signal(number, signal.SIG_IGN)


def _compiled_operations() -> dict[str, Any]:
    """Those of augment.py that take many kernels. Blur is left out, as each step gives it another number of images."""
    recolour = utils.compiled(augment.recolour_)
    return {
        "resized_crop": utils.compiled(augment.resized_crop),
        "recolour_": lambda x, colour, order: recolour(x, colour, augment.to_device(np.array(order, int), x.device)),
    }


def shuffled(config: Any, labels: Tensor, rng: np.random.Generator) -> np.ndarray:
    """The sampler: the rows of one pass over the data. Each run of `config.batch_size` of them is a global batch."""
    return rng.permutation(len(labels))


@dataclass(frozen=True)
class TrainingBatches:
    """The `shard` of each global batch: a list of views, and the rows of the table that they show."""

    table: Table
    config: Config
    shard: slice = field(default_factory=lambda: slice(None))
    policies: Sequence[augment.Policy] | None = None  # by default, those of the settings
    compiled: bool = False  # for the views that the device makes
    order: Callable[..., np.ndarray] = shuffled
    _latest: dict[int, np.ndarray] = field(default_factory=dict, init=False)  # the order of one pass, by its number

    def __call__(self, steps: range, device: torch.device, workers: int) -> Batches:
        operations = _compiled_operations() if self.compiled else {}
        if (pixels := self.table.in_memory(self.config)) is not None:
            pixels = pixels.to(device)
            for draw in map(self.draw, steps):
                images = pixels[augment.to_device(draw.rows, device)]
                with utils.replacing(augment, operations):
                    views = list(map(partial(augment.make_view, images), draw.policies, draw.choices))
                yield augment.Views(views, draw.policies, draw.choices, pixels.shape[2:]), draw.rows
            return
        with closing(self._streamed(steps, device, workers)) as batches:
            for draw, (views, found) in zip(map(self.draw, steps), batches, strict=True):
                if device.type != "cpu":  # where the workers have not
                    with utils.replacing(augment, operations):
                        views = self.table.finish_views(views, draw)
                rows, sizes = found[:, 0], found[:, 1:]  # the package's audio and custom items have no size
                yield (augment.Views(views, draw.policies, draw.choices, sizes) if sizes.size else views), rows

    def draw(self, step: int, part: slice = slice(None)) -> Draw:
        c, policies = self.config, self.policies or self.config.view_policies()
        positions = range(c.batch_size)[self.shard][part]
        mine = slice(positions.start, positions.stop)
        pass_number, batch = divmod(step, len(self.table) // c.batch_size)  # the last, short batch is left out
        if pass_number not in self._latest:
            self._latest.clear()
            rng = np.random.default_rng([c.seed, pass_number, utils.ORDER_STREAM])
            self._latest[pass_number] = order = np.asarray(self.order(c, self.table.labels, rng))
            if len(order) < len(self.table):
                raise UserError(f"the sampler gives {len(order):,} rows for a pass: it must give {len(self.table):,}")
        rows = self._latest[pass_number][batch * c.batch_size :][mine]
        rng = np.random.default_rng([c.seed, step, utils.VIEWS_STREAM])
        return Draw(c, step, positions, rows, policies, [augment.draw(p, rng, c.batch_size, mine) for p in policies])

    def _streamed(self, steps: range, device: torch.device, workers: int) -> Batches:
        """Each worker reads two jobs ahead. So that those fit in `PREFETCH_BYTES`, a large batch is several jobs."""
        n, on_cpu = len(range(self.config.batch_size)[self.shard]), device.type == "cpu"
        one_image, _ = self._read(steps, [slice(1)], on_cpu, job=0) if steps else ([], None)
        size = max(1, PREFETCH_BYTES // max(1, 2 * workers * sum(view.nbytes for view in one_image)))
        parts = [slice(start, start + size) for start in range(0, n, size)]  # of the shard
        read, jobs = partial(self._read, steps, parts, on_cpu), range(len(steps) * len(parts))
        with closing(self.table.stream(read, jobs, device, workers)) as results:
            for _ in steps:
                views, found = zip(*islice(results, len(parts)), strict=True)
                yield [torch.cat(x) if len(x) > 1 else x[0] for x in zip(*views, strict=True)], np.concatenate(found)

    def _read(self, steps: range, parts: list[slice], finish: bool, job: int) -> Batch:
        """A worker's job: one part of one step's views. For a GPU it only crops, and the device does the rest."""
        draw = self.draw(steps[job // len(parts)], parts[job % len(parts)])
        views, found = self.table.read_views(draw)
        return self.table.finish_views(views, draw) if finish else views, found


# The data sets.


@dataclass(frozen=True)
class Data:
    train: Any
    test: Any  # it is labelled, or else empty
    recipe: str = "quick"  # the one that suits the images


def locate(data: Any) -> str | None:
    """The one spelling of a data set that `load` reads, with any path made absolute. None for any other data."""
    name = data if isinstance(data, str) else ""
    if name.startswith("imagefolder:"):
        return f"imagefolder:{Path(name.partition(':')[2]).expanduser().resolve()}"
    if name.lower().endswith(".npz") and not os.path.isdir(name):
        return str(Path(name).expanduser().resolve())
    return name if name in NAMED else None


def load(name: str) -> Data:
    if name.startswith("imagefolder:"):
        return _image_folder(name, Path(name.partition(":")[2]))
    if name in NAMED and name != "sample":
        images, labels, classes = utils.in_turns(partial(_download, name))
    else:
        images, labels, classes = _arrays(utils.TOP / "assets" / "sample.npz" if name == "sample" else Path(name))
    pixels = [np.require(x, requirements=["C", "W"]) for x in images]
    ids = (checksum(pixels[1], checksum(pixels[0])) << 31) + 1 + np.arange(len(pixels[0]) + len(pixels[1]))
    train, test = (
        Table(title=name, classes=classes, labels=torch.tensor(y).long(), ids=its_ids, pixels=torch.from_numpy(x))
        for x, y, its_ids in zip(pixels, labels, np.split(ids, [len(pixels[0])]), strict=True)
    )
    return Data(train, test.labelled(), NAMED.get(name, "quick" if max(pixels[0].shape[2:]) <= 64 else "photos"))


def download_folder(variable: str = "TWOVIEW_DATA") -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "twoview")
    return Path(os.path.expanduser(os.environ.get(variable) or usual))


def _download(name: str) -> tuple[list[Any], list[Any], list[str]]:
    """The images (N, 3, H, W) and the labels of the two splits, and the classes."""
    kind = getattr(torchvision.datasets, name.upper())
    parts, by_hand = ("train", "test") if name == "stl10" else (True, False), f"put {kind.url} in {download_folder()}"
    if not (download_folder() / kind.base_folder).exists():
        utils.logger.info(f"Fetching {name}, which can take an hour. To do that by hand, {by_hand}")
    try:
        with redirect_stdout(sys.stderr):  # torchvision's remarks must not end up in --json
            train, test = (kind(download_folder(), part, download=True) for part in parts)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"could not fetch {name} ({error}): {by_hand}") from None
    if name != "stl10":
        return [x.data.transpose(0, 3, 1, 2) for x in (train, test)], [train.targets, test.targets], train.classes
    # torchvision would hold these 2.8 GB twice.
    others = np.memmap(download_folder() / kind.base_folder / "unlabeled_X.bin", mode="r").reshape(-1, 3, 96, 96)
    images = np.empty((len(train) + len(others), 3, 96, 96), np.uint8)
    images[: len(train)], images[len(train) :] = train.data, others.swapaxes(2, 3)
    return [images, test.data], [np.append(train.labels, [UNLABELLED] * len(others)), test.labels], train.classes


def _arrays(path: Path) -> tuple[list[Any], list[Any], list[str]]:
    """As `_download`, from a file with the bundled sample's keys. Only train_images is needed."""
    try:
        with np.load(path) as file:
            arrays = {"test_images": file["train_images"][:0]} | dict(file)
    except Exception as error:  # zipfile and NumPy raise many kinds
        raise UserError(f"cannot read {path} ({error}): docs/data.md lists the arrays that it needs") from None
    images, labels = [], []
    for split in "train", "test":
        x = arrays[f"{split}_images"]
        y = arrays.get(f"{split}_labels", np.full(len(x), UNLABELLED))
        if x.dtype != np.uint8 or x.ndim < 3 or x.shape[3:] not in ((), (1,), (3,)):
            raise UserError(f"{path} has {x.dtype} images {x.shape}: save uint8, as (N, H, W) or (N, H, W, 3)")
        if y.dtype.kind not in "iu" or y.size != len(x) or (y < UNLABELLED).any():
            raise UserError(f"{path} needs one whole number in {split}_labels for each image: its class, or -1")
        channels_first = np.moveaxis(x, 3, 1) if x.ndim == 4 else x[:, None]
        images.append(np.broadcast_to(channels_first, (len(x), 3, *x.shape[1:3])))
        labels.append(y.ravel().astype(np.int64))
    n_classes = np.concatenate(labels).max(initial=UNLABELLED) + 1
    if len(classes := list(map(str, arrays.get("classes", range(n_classes))))) < n_classes:
        raise UserError(f"{path} has labels up to {n_classes - 1}, and only {len(classes)} classes: count from 0")
    return images, labels, classes


def _image_folder(name: str, root: Path) -> Data:
    """ROOT/train/CLASS/, and ROOT/val/CLASS/ or ROOT/test/CLASS/. The files are listed, and none is decoded."""

    def classes_in(split: str) -> list[str]:
        return sorted(folder.name for folder in root.glob(f"{split}/[!.]*") if folder.is_dir())

    def table(split: str) -> Table:
        classes = list(dict.fromkeys(classes_in("train") + classes_in(split)))
        files = [sorted(_images_in(root / split / each)) for each in classes]
        paths = [os.fsencode(path) for some in files for path in some]
        names = zlib.crc32(b"".join(path.removeprefix(os.fsencode(root)) for path in paths))  # the folder may move
        ids = (names << 31) + 1 + np.arange(len(paths))
        labels = torch.from_numpy(np.repeat(np.arange(len(classes)), [len(some) for some in files] or 0))
        return Table(title=name, classes=classes, labels=labels, ids=ids, files=np.array(paths))

    if not len(train := table("train")):
        raise UserError(f"{root} has no images in train/CLASS/: give the folder above train")
    with Image.open(train.files[len(train) // 2]) as typical:
        recipe = "cifar" if max(typical.size) <= 64 else "photos"
    tests = (table(split) for split in ("val", "test") if set(classes_in(split)) & set(train.classes))
    return Data(train, replace(next(tests, train[:0]).of_the_classes_in(train), classes=train.classes), recipe)


def _images_in(folder: Path) -> list[str]:
    found = ((parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return [f"{parent}/{name}" for parent, name in found if name.lower().endswith(IMG_EXTENSIONS) and name[0] != "."]
