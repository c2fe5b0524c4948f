"""Take the results elsewhere: weights, embeddings, predictions, or the images that are most worth labelling.

python export.py runs/simclr-1/checkpoint.pt --weights backbone.safetensors
python export.py classifier.pt --weights classifier.onnx
python export.py runs/simclr-1/checkpoint.pt --embeddings embeddings.npz --data FOLDER
python export.py classifier.pt --predictions predictions.csv --data FOLDER
python export.py hf:facebook/dinov2-small --to-label 50 labels.csv --data FOLDER
python export.py hf:facebook/dinov2-small --patches patches.png --data FOLDER
"""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.distributed import is_torchelastic_launched

import utils
from config import Parser
from loader import UNLABELLED, locate
from twoview import cli, console, flags, tables
from twoview.data import readers, survey
from twoview.data.items import Items
from twoview.evaluation import features, labelling, sheets
from twoview.evaluation.model import open_to_use
from twoview.files import check_new_files, free_name
from twoview.full_config import FullConfig
from twoview.weights import exports
from twoview.weights.description import description_path
from twoview.weights.loading import load_backbone, load_encoder, load_head
from utils import UserError, write_atomically


def export(args: cli.Options) -> None:
    check_flags(args)
    device = utils.use_device(args.device)
    precision = utils.pick_precision(args.precision or "fp32", device)
    checkpoint = open_to_use(args)
    if args.features == "projection" and checkpoint.kind != "run":
        raise UserError("--features projection needs a run's head, which these weights lack")
    backbone = (load_encoder if args.features == "projection" else load_backbone)(checkpoint)
    config = flags.with_data_flags(checkpoint.config, args)
    if config.custom_input:
        raise UserError(f"{args.checkpoint} takes inputs of your own, and not files: open it with twoview.load")
    if args.patches and not hasattr(backbone, "tokens"):
        raise UserError(f"{config.arch} has no grid of tokens to draw: leave --patches out")
    head = load_head(checkpoint, backbone.width)
    if args.predictions and not head:
        raise UserError(f"{args.checkpoint} is no classifier: use {utils.command('linear_eval.py', '--save')}")
    files: Any = args.data and read_files(args, config)  # first, so that a mistake in it leaves nothing half written

    if args.weights:
        exports.write_weights(args.weights, backbone, head, checkpoint, config)
    backbone = utils.place(backbone, device)
    if args.to_label:
        (count, table), name = args.to_label, free_name("classifier.pt")
        labelling.write_table(table, count, files, backbone, config, args.workers, precision)
        declined = [each for each in config.columns if each.endswith("=")]
        next_step = ["--data", table, *(declined and ["--columns", *declined]), "--folds", 5]
        console.note("Then: " + utils.command("linear_eval.py", *flags.source_words(args), *next_step, "--save", name))
    if args.patches:
        sheets.save_patches(args.patches, backbone, files, config)
        utils.print0(f"Drew images beside their tokens' principal components in {args.patches}")
    if not (args.embeddings or args.predictions):
        return
    embedded = features.embed_checked(backbone, files, config, args.workers, precision)
    paths, vectors = list(map(embedded.table.name, range(len(embedded.table)))), embedded.vectors.cpu()
    if files.pixels is not None:  # arrays, which have their places for names
        paths = [f"{split}/{row}" for split, row in zip(embedded.table.splits, paths, strict=True)]
    if args.embeddings:
        buffer = io.BytesIO()
        np.savez(buffer, embeddings=vectors.numpy(), paths=np.array(paths), **labels_of(embedded.table, config))
        write_atomically(args.embeddings, buffer.getbuffer())
        utils.print0(f"Wrote embeddings of {len(paths):,} of {len(files):,} files to {args.embeddings}")
    if args.predictions and head and checkpoint.classes:
        write_atomically(args.predictions, predictions_csv(head, checkpoint.classes, paths, vectors))
        utils.print0(f"Wrote predictions for {len(paths):,} of {len(files):,} files to {args.predictions}")


def read_files(args: cli.Options, config: FullConfig) -> Items:
    """They get the model's pixel range, so that no file's features depend on its neighbours."""
    files = readers.read_everything(args.data, config, args)
    survey.require_range(files, config)
    survey.warn_of_cut_edges(files, config)
    survey.warn_of_oddities(files, config.pixel_range)
    return files


def labels_of(files: Items, config: FullConfig) -> dict[str, Any]:
    """Each file's place in `classes`, or -1; or nothing, if the data has no labels that could be scored."""
    if locate(files.title):
        return {"labels": files.labels.numpy(), "classes": np.array(files.classes)} if files.classes else {}
    try:  # they were listed whatever their layout
        with console.quiet():
            labelled = readers.list_labelled(files.title, config)
    except UserError:
        return {}
    if not labelled.classes or (labelled.doubt and not config.trust_layout):
        return {}
    label_of = dict(zip(map(labelled.name, range(len(labelled))), labelled.labels.tolist(), strict=True))
    labels = [label_of.get(files.name(row), UNLABELLED) for row in range(len(files))]
    return {"labels": np.array(labels), "classes": np.array(labelled.classes)}


def predictions_csv(head: nn.Module, classes: list[str], paths: list[str], vectors: Tensor) -> bytes:
    rows = [["path", "class", "confidence"]]
    for path, vector in zip(paths, vectors, strict=True):
        confidence, label = head(vector).softmax(dim=0).max(dim=0)
        rows.append([tables.as_text(path), tables.as_text(classes[label]), f"{confidence:.4f}"])
    return tables.as_csv(rows)


def check_flags(args: cli.Options) -> None:
    if is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        raise UserError("export.py is for one process: start it with python, and not with torchrun")
    if not (args.weights or args.embeddings or args.predictions or args.to_label or args.patches):
        raise UserError("nothing to export: add --weights, --embeddings, --predictions, --to-label or --patches")
    if (args.embeddings or args.predictions or args.to_label or args.patches) and not args.data:
        raise UserError("--embeddings, --predictions, --to-label and --patches need files to read: add --data FOLDER")
    if args.precision and not (args.embeddings or args.predictions or args.to_label):
        raise UserError("--precision is not for --weights or --patches: leave it out")
    if args.features == "projection" and (args.weights or args.predictions or args.to_label or args.patches):
        raise UserError("--features projection is for --embeddings alone: export the rest by another command")
    if args.to_label and locate(args.data):
        raise UserError(f"--to-label writes a table of files, which {args.data} is not: give --data a folder")
    to_label: list[Path] = []
    if args.to_label:
        count, table = args.to_label
        if not (count.isdecimal() and int(count) and table.lower().endswith(".csv")):
            raise UserError(f"--to-label takes a count and a CSV file, as in 50 labels.csv, not {count} {table}")
        args.to_label = int(count), Path(table)
        to_label = [Path(table), labelling.sheet_path(Path(table), readers.locate(args.data))]
    description = args.weights and description_path(args.weights)
    shared = args.weights and description != args.weights and description.is_file()  # by an export in another format
    outputs = args.weights, None if shared else description, args.embeddings, args.predictions, args.patches
    check_new_files(*outputs, *to_label)


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.extended(Parser(__doc__))
    flags.add_source(parser)
    add = parser.add_argument_group("what to write").add_argument
    add("--weights", type=Path, metavar="OUT", help="the network as .safetensors, .onnx or .pt, with a .json beside it")
    add("--embeddings", type=Path, metavar="OUT.npz", help="--data's `embeddings`, `paths`, `labels` and `classes`")
    add("--features", choices=("backbone", "projection"), help="those before (default) or after a run's head")
    add("--predictions", type=Path, metavar="OUT.csv", help="a classifier's class and confidence for each file")
    add("--to-label", nargs=2, metavar=("N", "OUT.csv"), help="a label table that begins with the N images to label")
    add("--patches", type=Path, metavar="OUT.png", help="some images beside three principal components of their tokens")
    add("--data", metavar="FOLDER", help="the images to embed, classify, draw or choose from, as for train.py")
    with utils.one_line_errors(out_of_memory="use --device cpu, or export a part of the folder"), cli.command():
        export(parser.parse_args(argv))


if __name__ == "__main__":
    main()
