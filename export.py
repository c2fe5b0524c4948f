"""Take the results elsewhere: weights, embeddings or predictions.

python export.py runs/simclr-1/checkpoint.pt --weights backbone.safetensors
python export.py classifier.pt --weights classifier.onnx
python export.py runs/simclr-1/checkpoint.pt --embeddings embeddings.npz --data FOLDER
python export.py classifier.pt --predictions predictions.csv --data FOLDER
"""

import argparse
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import checkpoints
import cli
import config as settings
import features
import formats
import sources
import tables
import utils
from cli import UserError


def export(args: argparse.Namespace) -> None:
    if not (args.weights or args.embeddings or args.predictions):
        raise UserError("there is nothing to export: add --weights, --embeddings or --predictions")
    if (args.embeddings or args.predictions) and not args.data:
        raise UserError("--embeddings and --predictions need files to read: add --data FOLDER")
    description = args.weights and checkpoints.description_path(args.weights)
    shared = args.weights and description != args.weights and description.is_file()  # by an export in another format
    cli.check_new_files(args.weights, None if shared else description, args.embeddings, args.predictions)
    device = cli.use_device(args.device)
    image_size = getattr(args, "image_size", None)
    saved = checkpoints.open_source(args.checkpoint, image_size)
    checkpoints.warn_if_worse(args.checkpoint)
    backbone, config = checkpoints.load_backbone(saved, args.checkpoint, args.arch, image_size=image_size)
    head, classes = checkpoints.load_classifier(saved, args.checkpoint, backbone.width)
    if args.predictions and not head:
        raise UserError(f"{args.checkpoint} is no classifier: make one with {cli.command('linear_eval.py', '--save')}")
    config = settings.with_file_flags(config, args)
    find_range, cache_gb = config.data_rules > 1, getattr(args, "cache_gb", cli.CACHE_GB)
    files: Any = args.data and sources.everything_in(args.data, config.audio, config.reading, find_range, cache_gb)
    if files and not (config.audio or config.eval_whole):
        sources.warn_of_cut_edges(files)

    if args.weights:
        facts = checkpoints.describe(config, backbone.width)
        if head:
            facts |= {"classes": classes, "head": formats.head_name(backbone)}
        text = (json.dumps(facts, indent=2) + "\n").encode()
        if shared and description.read_bytes() != text:
            raise UserError(f"{description} exists already, and describes other weights: choose another name")
        utils.write_atomically(args.weights, formats.encode(args.weights, backbone, head, config))
        utils.write_atomically(description, text)
        cli.say(f"Wrote the {config.arch} weights to {args.weights}, and their preprocessing to {description}")
    if not (args.embeddings or args.predictions):
        return
    vectors, readable = features.embed(features.place(backbone, device), files, config, args.workers)
    if len(readable) == 0:
        raise UserError(f"no file in {args.data} can be read: see the warnings above")
    paths, vectors = [os.fsdecode(name) for name in files.files[readable]], vectors.cpu()
    if args.embeddings:
        buffer = io.BytesIO()
        np.savez(buffer, embeddings=vectors.numpy(), paths=np.array(paths))
        utils.write_atomically(args.embeddings, buffer.getbuffer())
        cli.say(f"Wrote embeddings of {len(paths):,} of {len(files):,} files to {args.embeddings}")
    if args.predictions and head and classes:
        utils.write_atomically(args.predictions, _predictions_csv(head, classes, paths, vectors))
        cli.say(f"Wrote predictions for {len(paths):,} of {len(files):,} files to {args.predictions}")


def _predictions_csv(head: nn.Module, classes: list[str], paths: list[str], vectors: Tensor) -> bytes:
    best = (part for rows in vectors.split(2**15) for part in zip(*head(rows).softmax(dim=1).max(dim=1), strict=True))
    rows = (
        [tables.as_text(path), tables.as_text(classes[label]), f"{confidence:.4f}"]
        for path, (confidence, label) in zip(paths, best, strict=True)
    )
    return tables.as_csv([["path", "class", "confidence"], *rows])


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("checkpoint", type=cli.checkpoint, help="a run, a classifier, any tool's weights, timm:NAME or hf:NAME")
    add("--arch", type=settings.arch_name, help="the network of another tool's weights, if they are not a ResNet's")
    add("--image-size", type=cli.number(int, 8, 8192), metavar="PX", help="feed it this size (default: its own)")
    add("--weights", type=Path, metavar="OUT", help="the network as .safetensors, .onnx or .pt, with a .json beside it")
    add("--embeddings", type=Path, metavar="OUT.npz", help="the arrays `embeddings` and `paths`, for --data")
    add("--predictions", type=Path, metavar="OUT.csv", help="a classifier's class and confidence for each file")
    add(
        "--data",
        metavar="FOLDER",
        help="the files to embed or classify, or a table of them; all are read, whatever the layout",
    )
    settings.add_file_flags(parser)
    with cli.one_line_errors(out_of_memory="use --device cpu, or export one part of the folder at a time"):
        export(parser.parse_args(argv))


if __name__ == "__main__":
    main()
