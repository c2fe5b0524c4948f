"""train.py and linear_eval.py hand over to these, which read the data and open the weights, and then call them."""

import json
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import linear_eval
import train as flat
import utils
from config import Parser, Range, checkpoint_path, given_settings
from linear_eval import Classifier, Embedded
from run import Stopped
from twoview import cli, console, distributed, flags
from twoview.data.unreadable import skipped_files
from twoview.evaluation import scoring, verdict
from twoview.evaluation.fitting import cross_validate, fit
from twoview.evaluation.mistakes import show_mistakes
from twoview.evaluation.task import Task, load_task
from twoview.files import free_name
from twoview.full_config import every_setting
from twoview.training import checks, custom, settings, teacher
from twoview.training.full_run import FullRun, build
from twoview.training.reading import read_data
from twoview.training.start import open_start
from twoview.weights.checkpoint import Checkpoint, save_backbone
from utils import UserError, print0


def train(argv: Sequence[str] | None, method: str, device: torch.device) -> None:
    if any(word.startswith(("--local-rank", "--local_rank")) for word in argv or sys.argv):
        raise UserError("--local-rank comes from torch.distributed.launch: start the script with torchrun instead")
    with cli.command():
        run_training(training_parser(method).parse_args(argv), device, argv or sys.argv)


def training_parser(method: str = "simclr") -> Parser:
    parser = cli.extended(flat.build_parser(method))
    flags.add_settings(parser, every_setting(method).values())
    cli.actions_of(parser)["data"].help += "; or a folder or a LABELS.csv of your own"  # type: ignore[operator]
    add = parser.add_argument_group("other runs and data").add_argument
    add("--like", type=checkpoint_path, metavar="RUN", help="take this run's settings; other flags change them")
    add("--eval-data", metavar="DATA", help="a labelled folder or table for the kNN monitor, if --data has no labels")
    return parser


def run_training(options: cli.Options, device: torch.device, words: Sequence[str]) -> Path:
    """A whole run, for the command and for `twoview.pretrain`, with the flags among the `words`. Returns its folder."""
    distributed.check_own_devices(device)
    options.precision = utils.pick_precision(options.precision or "auto", device)
    given = given_settings(options, every_setting(getattr(options, "method", "simclr")))
    given |= {"data": options.data} if "data" in options else {}  # a program's list stays a list
    start = open_start({"method": "distill"} | given if "teacher" in given else given, options)
    earlier, parser = start.checkpoint or start.like, flat.build_parser(getattr(options, "method", "simclr"))
    flat.restore_flags(parser, options, words, earlier and (earlier.flags or {}), may_change=not start.checkpoint)
    data = read_data(start, options)  # a table of the items, split into training and test
    config = settings.for_run(start, data, options)  # a recipe, changed by the weights, the data and the flags
    data = data.ready_for(config)  # small images go into memory
    config.check_batch(utils.world_size(), len(data.train))
    checks.check_micro_batches(config, utils.world_size())
    backbone = custom.wrap_custom_backbone(options.backbone, data, config)
    parts = build(config, device, options.precision, options.compile, backbone)

    try:
        with FullRun(config, data, parts, options, start) as run:
            if config.teacher and not run.is_finished():
                features = teacher.targets(run.folder, data.train, device, options, start.teacher)
                run.model.set_targets(features.to(device, torch.get_default_dtype()))
            start.checkpoint = start.like = start.init = start.teacher = None  # frees their weights
            flat.train(run)
    except Stopped as stop:
        if not (console.from_python.get() and stop.code == 128 + signal.SIGINT):  # Ctrl-C ends only the call
            raise
        return run.folder

    if skipped := set().union(*utils.gather_objects(skipped_files())):
        print0(f"{len(skipped):,} unreadable files were skipped, and are named above")
    if verdict.can_be_given(run.folder, config, data.labelled):
        if not (run.was_complete and utils.on_rank_zero((run.folder / verdict.VERDICT).exists)):
            verdict.give(run.folder, data.labelled, data.eval_data, options, device)
    elif not run.was_complete:
        _say_what_is_next(run, data.eval_data)
    return run.folder


def _say_what_is_next(run: FullRun, eval_data: str | None) -> None:
    has_labels, has_initial = bool(run.data.train.classes), verdict.gets_a_verdict(run.config)
    if has_initial and not has_labels and not eval_data:
        print0("There are no labels to tell whether this helped")
    if not console.from_python.get():
        data = ["--data", eval_data or "LABELLED_FOLDER"] if eval_data or not has_labels else []
        print0("Next: " + utils.command("linear_eval.py", run.folder / "checkpoint.pt", *data))
        baseline = "--initial, for the weights that it began with" if has_initial else "--random-init"
        print0(f"The baseline to beat is that command with {baseline}")


def evaluate(argv: Sequence[str] | None) -> None:
    with cli.command():
        options = evaluation_parser().parse_args(argv)
        distributed.check_own_devices(utils.pick_device(options.device))
        run_evaluation(options, None, (lambda result: print0(json.dumps(result))) if options.json else scoring.report)
        if options.save:
            predict = ("--predictions", free_name("predictions.csv"), "--data", "FOLDER")
            console.note(f"Saved {options.save}. Next: " + utils.command("export.py", options.save, *predict))
        elif not (options.json or options.random_init or options.mode in ("knn", "saved")):
            console.note("To keep this classifier for export.py, add: --save classifier.pt")


def evaluation_parser() -> Parser:
    parser = cli.extended(linear_eval.build_parser())
    parser.set_defaults(mode=None)  # a saved classifier is scored as it is
    add = flags.add_source(parser, "group_similar").add_argument
    add("--initial", action="store_true", help="take the weights that the run began with: the baseline after --init")
    add("--features", choices=("backbone", "projection"), default="backbone", help="before (default) or after the head")
    add = parser.add_argument_group("the results").add_argument
    add("--folds", type=Range(int, 2), metavar="K", help="test on every label once; --save then fits them all")
    add("--save", type=Path, metavar="CLASSIFIER.pt", help="keep the classifier, for export.py and twoview.load")
    add("--errors", type=Path, metavar="OUT.csv", help="list the wrong items, with their true and predicted classes")
    add("--confusion", type=Path, metavar="OUT.png", help="draw the confusion matrix")
    add("--neighbours", type=Path, metavar="OUT.png", help="draw test images beside their nearest training images")
    return parser


def run_evaluation(options: cli.Options, opened: Checkpoint | None, show: Callable[[Any], Any]) -> dict[str, Any]:
    """Load, fit and score. It `show`s and returns what `--json` prints, before a full disk could lose that."""
    task = load_task(options, opened)  # the backbone, and the labelled training and test splits
    classifier, test, scores = _fit_and_score(task)
    result = scoring.result_of(task, classifier, scores, test.table)
    result |= scoring.ungrouped(task, opened, _fit_and_score, result)  # if the data seems to have many repeat shots
    if not utils.is_first_process():
        return result
    show(result)
    if result["step"] is not None:  # it is a run
        linear_eval.record(options.checkpoint, result)
    if options.save:  # with the items that the model has seen, so that it is never tested on one of them
        head, classes, seen = classifier.head.state_dict(), task.data.classes, task.history_afterwards()
        save_backbone(options.save, classifier.backbone, task.config, seen, head=head, classes=classes)
    task.finish()
    with distributed.alone():
        show_mistakes(task, scores, test, classifier.backbone)
    return result


def _fit_and_score(task: Task) -> tuple[Classifier, Embedded, torch.Tensor]:
    """A classifier, the test items, and its scores (N, classes) of those."""
    if task.options.folds:
        return cross_validate(task)
    classifier = Classifier(task.backbone, task.head, 0, {}, {}) if task.head else fit(task, task.data.train)
    test = task.embed(classifier.backbone, task.data.test)
    return classifier, test, classifier.head(test.vectors)
