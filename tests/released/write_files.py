"""Make a release write the files that later code must open, and record what it does with them.

python tests/released/write_files.py CHECKOUT_OF_THE_RELEASE OUT.tar.xz
python tests/released/write_files.py CHECKOUT_OF_88d819e 88d819e-tables.tar.xz --tables

The release's own commands write everything. Its networks start with all but a few channels at zero, where they stay,
so that the archive is small. The expected weights are computed in float64, which the first release cannot do.
"""

import argparse
import importlib
import io
import json
import os
import random
import shutil
import signal
import sys
import tarfile
import tempfile
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

HEADS = ["--hidden-dim", 8, "--embedding-dim", 8]
RUNS = {  # name: (data, flags)
    "simclr": ("images", HEADS),
    "moco": ("images", ["--method", "moco", "--bn-groups", 4, "--queue-size", 40, *HEADS]),
    "byol": ("images", ["--method", "byol", *HEADS]),
    "dim": ("images", ["--method", "dim", "--bound", "jsd", *HEADS]),
    "cpc": ("sounds", ["--method", "cpc", "--window", 1600, "--steps-ahead", 2]),
    "streamed": ("photos", ["--method", "byol", "--blur-prob", 0.5, 0.5, "--solarize-prob", 0.5, 0.5, *HEADS]),
    "micro": ("images", ["--method", "byol", "--micro-batch-size", 4, "--optimizer", "sgd", *HEADS]),
    "published": ("images", ["--recipe", "cifar", "--arch", "quick", *HEADS]),
    "held-out": ("unsplit", ["--optimizer", "adamw", *HEADS]),
    "awkward": ("awkward", HEADS),  # the two formats list, split and decode these files differently
}
SINCE_FORMAT_2 = {
    "dino": ("images", ["--method", "dino", "--local-views", 2, "--prototypes", 8, "--eval-every", 1, *HEADS]),
    "simsiam": ("images", ["--method", "simsiam", "--predictor-dim", 8, *HEADS]),
    "lejepa": ("images", ["--method", "lejepa", *HEADS]),
    "adapted": ("unsplit", ["--recipe", "adapt", "--init", "start.pt", "--image-size", 24, *HEADS]),
    "transformers": ("images", ["--recipe", "adapt", "--init", "hf:vit", "--image-size", 16, *HEADS]),
}
STRETCHED = [  # two passes of two steps make an epoch
    *("--method", "dino", "--recipe", "adapt", "--init", "start.pt", "--image-size", 16, "--prototypes", 8),
    *("--epochs", 2, "--min-steps", 8, "--keep-every", 1, "--frozen-prototype-epochs", 1.5),
    *("--teacher-warmup-epochs", 1.5, "--first-teacher-temperature", 0.02),
]
SINCE_FORMAT_3 = {
    "distilled": ("unsplit", ["--teacher", "stopped/simclr", "--teacher-size", 16]),
    "groups": ("groups/table.csv", HEADS),
    "eval-data": ("pool", ["--eval-data", "data/unsplit", "--eval-every", 1, *HEADS]),
    "large-images": ("large-images", HEADS),  # of a file over 128 kB, only some pieces are hashed
    "large-sounds": ("large-sounds", RUNS["cpc"][1]),
    "stretched": ("images", [*STRETCHED, *HEADS]),
    "inherited": ("other", ["--init", "88d819e/stopped/held-out", *HEADS]),  # it has format 2's keys of `unsplit`
}
SINCE_FORMAT_4 = {
    "barlow": ("images", ["--method", "barlow", *HEADS]),
    "vicreg": ("images", ["--method", "vicreg", "--variance-weight", 9, *HEADS]),
    "ibot": ("images", ["--method", "ibot", "--prototypes", 8, "--masked-fraction", 0.2, 0.6, *HEADS]),
    "named": ("sample", ["--keep-every", 1, *HEADS]),
}
TABLES = {  # format 2 accepted these, and format 3 refuses them or reads them otherwise
    "group-id": ("shots/group-id.csv", HEADS),
    "patient-id": ("shots/patient-id.csv", HEADS),
    "some-groups": ("shots/some-groups.csv", HEADS),
    "masks": ("masks", HEADS),
}
COMMANDS = RUNS | SINCE_FORMAT_2 | SINCE_FORMAT_3 | SINCE_FORMAT_4 | TABLES
CALLS = ["floats", "arrays", "paths", "torchvision"]  # the runs of `twoview.pretrain`: see `given_to`
UNSPLIT = {  # the runs of format 3 that hold files or items out: the labelled data that each is tested on
    **{name: COMMANDS[name][0] for name in ("held-out", "adapted", "distilled", "groups", "inherited")},
    **{name: name for name in ("large-images", "large-sounds")},
    **dict.fromkeys(["eval-data", "torchvision"], "unsplit"),
    **dict.fromkeys(["floats", "arrays", "paths"]),
}
TWENTY_STEPS = {
    **{method: ["--method", method] for method in ("simclr", "moco", "byol")},
    "lars": ["--optimizer", "lars", "--no-lr-in-momentum", "--batch-size", 8, "--image-size", 12],
    "lars-lr-in-momentum": ["--optimizer", "lars", "--lr-in-momentum", "--batch-size", 8, "--image-size", 12],
}
TWENTY_STEPS_OF_THE_REST = {  # the paths are in the archive
    **{method: ["--method", method] for method in ("simsiam", "barlow", "vicreg", "dino", "ibot", "lejepa", "dim")},
    "speedrun": ["--recipe", "speedrun"],
    "cpc": ["--data", "data/sounds", *RUNS["cpc"][1]],
    "distill": ["--teacher", "stopped/simclr", "--data", "data/images/train/red", "--batch-size", 8],
}
ON_SAMPLE = ["--recipe", "quick", "--batch-size", 32, "--max-steps", 20, "--eval-every", 0]
EVALUATIONS = {
    "linear": ["--label-fraction", 0.25],
    "knn": ["--mode", "knn", "--label-fraction", 0.05, "--seed", 1],
    "untrained": ["--mode", "knn", "--label-fraction", 0.05, "--random-init"],
    "sgd": ["--mode", "sgd", "--label-fraction", 0.03, "--epochs", 3],
    "finetune": ["--mode", "finetune", "--label-fraction", 0.005, "--epochs", 1, "--lr", 1e-3, 1e-2],
}
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (210, 50, 40)}
HARDWARE = ["--device", "cpu", "--workers", 0]


class Series(torch.utils.data.Dataset):
    """Floats (5, 12) that are no images, with numbers for labels."""

    classes = ("up", "flat", "down")

    def __init__(self, values, labels):
        self.values, self.labels = values, labels

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        return torch.from_numpy(self.values[row]).to(torch.get_default_dtype()), self.labels[row]


def shaken(x):
    """It draws from all three generators, and the same numbers whatever the default type."""
    noise = torch.randn(x.shape, dtype=torch.float32)
    return x.roll(random.randrange(3), 1) * np.random.uniform(0.8, 1.2) + 0.1 * noise


def given_to(name, data, rows=None):
    """What one of `CALLS` is given: the data, or those rows of it; the backbone; and the other keywords."""
    if name == "torchvision":  # steps that draw no floats from torch, as those would differ in float64
        colour = transforms.RandomChoice([transforms.Grayscale(3), transforms.CenterCrop(14)])
        steps = [colour, transforms.RandomCrop(12), transforms.ToTensor(), transforms.Normalize([0.4] * 3, [0.3] * 3)]
        return data / "unsplit", None, {"transform": transforms.Compose(steps)}
    with np.load(data / "items.npz") as file:
        items = {key: x if rows is None else x[rows] for key, x in file.items()}
    if name == "floats":
        backbone = nn.Sequential(nn.Conv1d(5, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.Flatten(), nn.Linear(60, 8))
        return Series(items["floats"], items["labels"]), backbone, {"transform": shaken}
    if name == "arrays":
        return (items["arrays"], items["labels"]), None, {"pixel_range": (100, 4000)}
    return [(data / path, str(label)) for path, label in zip(items["paths"], items["labels"], strict=True)], None, {}


def pretrain(name, data, out, **more):
    items, backbone, keywords = given_to(name, data)
    keywords |= dict(backbone=backbone, out=out, precision="fp32", device="cpu", workers=0)
    return importlib.import_module("twoview").pretrain(items, **keywords, **more)


def write_data():
    import soundfile

    rng = np.random.default_rng(0)
    for label, colour in COLOURS.items():
        for i in range(16):
            part, coarse = "test" if i < 4 else "train", np.clip(colour + rng.normal(0, 60, (4, 4, 3)), 0, 255)
            sizes = {f"images/{part}": (16, 16), "unsplit": (16, 16), f"photos/{part}": (20 + i % 3, 20)}
            for folder, size in sizes.items():
                Image.fromarray(coarse.astype("u1")).resize(size).save(new_file(f"data/{folder}/{label}/{i}.png"))
            tone = 0.3 * np.sin(np.arange(900 + 60 * i) * colour[1] / 200) + rng.normal(0, 0.02, 900 + 60 * i)
            soundfile.write(new_file(f"data/sounds/{part}/{label}/{i}.wav"), tone, 8000, "PCM_U8")
    for i in range(40):
        image = Image.fromarray(rng.integers(4096, size=(10, 12), dtype="u2"))
        for name in f"seg_{'train' if i % 2 else 'test'}/{i % 3}/{i}.tif", f"{i}.pgm":
            image.save(new_file(f"data/awkward/{name}"), tiffinfo={274: 6})


def blobs(rng, label, size=16):
    coarse = np.clip(COLOURS[label] + rng.normal(0, 60, (4, 4, 3)), 0, 255)
    return Image.fromarray(coarse.astype("u1")).resize((size, size))


def write_table(name, *rows):
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def write_data_of_format_3():
    import soundfile

    rng, rows = np.random.default_rng(1), []
    for number, label in enumerate(COLOURS):
        for i in range(10):
            blobs(rng, label).save(new_file(f"data/other/{label}/{i}.png"))
            large = blobs(rng, label, 4).resize((212, 212), Image.Resampling.NEAREST)
            large.save(new_file(f"data/large-images/{label}/{i}.{'bmp' if i % 2 else 'tif'}"))
            period = 0.3 * np.sin(np.arange(200) * (number + 1) / 3) + rng.normal(0, 0.05, 200)
            sound = np.tile(period, 6 + i if i % 2 else 170 + i)
            soundfile.write(new_file(f"data/large-sounds/{label}/{i}.wav"), sound, 8000, "PCM_32")
        for i in range(15):
            blobs(rng, label).save(new_file(f"data/groups/{label}-{i}.png"))
            rows.append((f"{label}-{i}.png", label, f"patient {5 * number + i // 3}"))
    write_table("data/groups/table.csv", ("path", "label", "group"), *rows)
    for i, file in enumerate(sorted([*Path("data/unsplit").glob("*/*"), *Path("data/other").glob("*/[01].png")])):
        shutil.copy(file, new_file(f"data/pool/{i}.png"))

    labels = np.arange(30) % 3
    floats = rng.normal(0, 1, (30, 5, 12)) + (1 - labels)[:, None, None] * np.linspace(-2, 2, 12)
    arrays = (rng.integers(2000, size=(30, 4, 4)) + 1000 * labels[:, None, None]).repeat(3, 1).repeat(3, 2).astype("u2")
    paths = [f"16-bit/{i}.png" for i in range(30)]
    for path, pixels in zip(paths, arrays, strict=True):
        Image.fromarray(pixels * 12).save(new_file(f"data/{path}"))
    np.savez("data/items.npz", labels=labels, floats=floats.astype("f4"), arrays=arrays, paths=paths)


def write_data_of_tables():
    """An object's three shots have equal pixels in other bytes, which format 2 took for three images."""
    rng, shots, different, described = np.random.default_rng(2), [], [], []
    for i, label in enumerate([*COLOURS] * 4):
        image = blobs(rng, label)
        for shot in range(3):
            image.save(new_file(f"data/shots/{i}-{shot}.png"), compress_level=4 * shot, dpi=(72 + shot,) * 2)
            shots.append((f"{i}-{shot}.png", label, i))
            blobs(rng, label).save(f"data/shots/other-{i}-{shot}.png")
            different.append((f"other-{i}-{shot}.png", label, i))
        blobs(rng, label).save(new_file(f"data/masks/{i}.png"))
        Image.fromarray(255 * (np.asarray(image.convert("L")) > 100).astype("u1")).save(f"data/masks/{i}_mask.png")
        described.append((f"{i}.png", label))
    write_table("data/shots/group-id.csv", ("path", "label", "group_id"), *shots)
    write_table("data/shots/patient-id.csv", ("path", "label", "patient_id"), *different)
    some = [(path, label, f"patient {i}" if i < 8 else "") for path, label, i in different]
    write_table("data/shots/some-groups.csv", ("path", "label", "group"), *some)
    write_table("data/masks/metadata.csv", ("file_name", "label"), *described)


def new_file(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return name


@torch.no_grad()
def thinned(model):
    for parameter in model.parameters():
        for dim, length in enumerate(parameter.shape[:2]):
            parameter.index_fill_(dim, torch.nonzero(torch.arange(length) % 128 >= 8)[:, 0], 0)
    return model


def command(script, *words):
    importlib.import_module(script).main([str(word) for word in (*words, *HARDWARE)])


@contextmanager
def thin_and_stopped():
    update, steps = torch.amp.GradScaler.update, iter(range(1, 3))
    build_method = importlib.import_module("train").build_method

    def stopping(*args):
        if next(steps) == 2:
            signal.raise_signal(signal.SIGTERM)
        update(*args)

    def build_thin(config, backbone=None):
        return build_method(config, backbone) if backbone else thinned(build_method(config))

    with (
        mock.patch("train.build_method", build_thin),
        mock.patch.object(torch.amp.GradScaler, "update", stopping),
        suppress(SystemExit),
    ):
        yield


def stop_and_finish(name, dtype, small=False):
    """stopped/NAME is a run after two of its steps, and expected/NAME.pt the model that it goes on to.

    Returns the steps of the checkpoints that it keeps on the way. A `small` run costs the tests less time.
    """
    out = f"stopped/{name}"
    with thin_and_stopped():
        if name in CALLS:
            settings = dict(recipe="quick", batch_size=8, max_steps=5, eval_every=0, hidden_dim=8, embedding_dim=8)
            pretrain(name, Path("data"), out, **settings)
        else:
            data, more = COMMANDS[name]
            words = [
                "--data",
                data if data == "sample" else f"data/{data}",
                "--recipe",
                "quick",
                "--batch-size",
                16,
                "--eval-every",
                0,
            ]
            words += [] if "--epochs" in more else ["--max-steps", 5]
            words += ["--batch-size", 8] if small and name not in ("moco", "stretched") else []
            words += ["--image-size", 16] if small and "cpc" not in more else []
            command("train", *words, *more, "--precision", "fp32", "--out", out)
    assert torch.load(f"{out}/checkpoint.pt")["step"] == 2
    shutil.copytree(out, "scratch")
    with default_dtype(dtype):
        if name in CALLS:
            pretrain(name, Path("data"), "scratch", resume=True)
        else:
            command("train", "--resume", "--precision", "fp32", "--out", "scratch")
    kept = kept_in(Path("scratch"))
    torch.save(taken_from_scratch(), new_file(f"expected/{name}.pt"))
    return kept


def kept_in(run):
    return {path.name: torch.load(path)["step"] for path in run.glob("checkpoint-*.pt")}


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


def taken_from_scratch():
    model = torch.load("scratch/checkpoint.pt")["model"]
    shutil.rmtree("scratch")
    return model


def strided(model):
    return {key: x.flatten()[:: x.numel() // 64 + 1].clone() for key, x in model.items()}


def twenty_steps(name):
    with default_dtype(torch.float64):
        words = (TWENTY_STEPS | TWENTY_STEPS_OF_THE_REST)[name]
        command("train", *ON_SAMPLE, *words, "--precision", "fp32", "--out", "scratch")
    return strided(taken_from_scratch())


def split_of(run, data, module):
    """What evaluating a run reports, and its test: paths below `data`, or the rows of a call's items if that is None.

    `module` is the release's that makes the splits: by `load`, or from format 4 on by `split`.
    """
    shutil.copytree(run, "scratch")
    made, name = [], "load" if hasattr(module, "load") else "split"
    make = getattr(module, name)
    with mock.patch.object(module, name, lambda *args, **more: made.append(make(*args, **more)) or made[-1]):
        if data:
            with redirect_stdout(printed := io.StringIO()):
                command("linear_eval", "scratch", "--data", f"data/{data}", "--mode", "knn", "--json")
            result = json.loads(printed.getvalue())
        else:
            items, backbone, _ = given_to(Path(run).name, Path("data"))
            evaluate = importlib.import_module("twoview").evaluate
            result = evaluate("scratch", items, backbone=backbone, mode="knn", device="cpu", workers=0)
    shutil.rmtree("scratch")
    if name == "load":
        test = map(os.fsdecode, np.asarray(made[-1].test.files)) if data else made[-1].test.rows.tolist()
    else:
        test = map(made[0].test.name, range(len(made[0].test))) if data else made[0].test.index.tolist()
    return {"n_train": result["n_train"], "n_test": result["n_test"], "test": sorted(test)}


def evaluation(name):
    """What linear_eval.py prints of the run on the bundled sample, in float64."""
    shutil.copytree("stopped/named", "scratch")
    with default_dtype(torch.float64), redirect_stdout(printed := io.StringIO()):
        command("linear_eval", "scratch", *EVALUATIONS[name], "--precision", "fp32", "--json")
    shutil.rmtree("scratch")
    return json.loads(printed.getvalue())


def flags_of(script, parser=None):
    """{flag: its choices}, of this parser, or else of the one that the script's `main` makes."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=EOFError) as parse:
        with suppress(EOFError):
            parser or importlib.import_module(script).main([])
        actions = (parser or parse.call_args.args[0])._actions
    return {flag: list(action.choices or ()) for action in actions for flag in action.option_strings}


def write_pretrained():
    import transformers

    torch.save(thinned(importlib.import_module("networks").build_backbone("quick")).state_dict(), "start.pt")
    shape = dict(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=16, patch_size=4)
    transformers.Dinov2Model(transformers.Dinov2Config(**shape)).save_pretrained("vit")


def unpack_the_second_release():
    shutil.unpack_archive(Path(__file__).with_name("88d819e.tar.xz"), "88d819e", filter="data")


def write_tables():
    """More of format 2. splits.json is about the `held-out` run in that release's first archive."""
    write_data_of_tables()
    for name in TABLES:
        stop_and_finish(name, torch.float64, small=True)
    unpack_the_second_release()
    shutil.copytree("88d819e/data/unsplit", "data/unsplit")
    split = split_of("88d819e/stopped/held-out", "unsplit", importlib.import_module("sources"))
    Path("splits.json").write_text(json.dumps({"held-out": split}))
    shutil.rmtree("data/unsplit")


def write_files(release):
    version = 1 if not (release / "compare.py").exists() else 2 if (release / "sources.py").exists() else 3
    version += (release / "twoview" / "training" / "start.py").exists()
    is_format_1, names = version == 1, [*RUNS]
    write_data()
    if version >= 2:
        write_pretrained()
        names += SINCE_FORMAT_2
    if version >= 3:
        write_data_of_format_3()
        unpack_the_second_release()
        names += [*SINCE_FORMAT_3, *CALLS]
    if version >= 4:
        names += SINCE_FORMAT_4
    dtype = torch.float32 if is_format_1 else torch.float64
    kept = {name: stop_and_finish(name, dtype, small=version >= 3) for name in names}

    for name in ["simclr"] if is_format_1 else ["simclr", "transformers"]:
        run, out, photos = f"stopped/{name}/checkpoint.pt", Path(new_file(f"{name}/classifier.pt")), "data/photos"
        command("linear_eval", run, "--data", photos, "--save", out)
        words = ["--predictions", f"{name}/predictions.csv", "--embeddings", f"{name}/embeddings.npz", "--data", photos]
        command("export", out, "--weights", f"{name}/weights.pt", *words)

    if version == 2:
        torch.save(twenty_steps("simclr"), "expected/twenty-steps.pt")
    if version >= 3:
        names = [*TWENTY_STEPS, *(TWENTY_STEPS_OF_THE_REST if version >= 4 else [])]
        torch.save({name: twenty_steps(name) for name in names}, "expected/twenty-steps.pt")
        Path("expected/kept.json").write_text(json.dumps(kept))
        module = importlib.import_module("twoview.evaluation.task" if version >= 4 else "twoview.data.sources")
        splits = {name: split_of(f"stopped/{name}", data, module) for name, data in UNSPLIT.items()}
        Path("splits.json").write_text(json.dumps(splits))
    if version >= 4:
        Path("expected/evaluations.json").write_text(json.dumps({name: evaluation(name) for name in EVALUATIONS}))

    scripts = [name for name in ("train", "linear_eval", "export", "compare") if (release / f"{name}.py").exists()]
    Path("flags.json").write_text(json.dumps({script: flags_of(script) for script in scripts}))
    shutil.copytree(release / "docs", "docs")
    shutil.copy(release / "README.md", "docs")


def main(release, out, tables):
    sys.path.insert(0, str(release))
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["TWOVIEW_CACHE"] = str(Path("cache").resolve())
        torch.manual_seed(0)
        write_tables() if tables else write_files(release)
        with tarfile.open(out, "w:xz") as archive:
            for path in sorted(Path().rglob("*")):
                is_scaffold = path.parts[0] in ("vit", "start.pt", "cache", "88d819e") or path.match("stopped/*/*.png")
                if path.is_file() and not is_scaffold and not path.name.startswith("events."):
                    archive.add(path)


if __name__ == "__main__":
    main(*(Path(word).resolve() for word in sys.argv[1:3]), tables=sys.argv[3:] == ["--tables"])
