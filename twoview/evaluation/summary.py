"""An evaluation's result in words."""

from typing import Any

import linear_eval
import utils


def report(result: dict[str, Any]) -> None:
    linear_eval.report(result)
    if folds := result["settings"].get("folds"):
        utils.print0(f"by cross-validation: each item was tested once, in one of {folds} folds")
    if copies := result.get("with_copies"):
        utils.print0(f"with {copies['n_copies']:,} copies of training images in the test: top-1 {copies['top1']:.2f}%")
    if alone := result.get("without_twins"):
        figure = f"on the other {alone['n_test']:,}: top-1 {alone['top1']:.2f}%" if alone["n_test"] else "none is new"
        utils.print0(
            f"{result['n_test'] - alone['n_test']:,} test items look like repeat shots of training items; {figure}"
        )
    if plain := result.get("ungrouped"):
        utils.print0(f"with repeat shots not grouped: top-1 {plain['top1']:.2f}%, balanced {plain['balanced']:.2f}%")
        utils.print0("Believe that figure if those are separate objects that look alike, and the first if not.")
