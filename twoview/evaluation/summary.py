"""An evaluation's result in words."""

from typing import Any

from twoview import console

_CLASSES_SHOWN, _CONFUSIONS_SHOWN = 20, 5


def report(result: dict[str, Any]) -> None:
    ranked = sorted(result["per_class"].items(), key=lambda pair: pair[1])
    which = f", the {_CLASSES_SHOWN} worst" if len(ranked) > _CLASSES_SHOWN else ""
    console.print0(f"Accuracy by class{which}:")
    for name, percent in ranked[:_CLASSES_SHOWN]:
        console.print0(f"{percent:7.1f}% of {result['n_per_class'][name]:<6,} {name}")

    if confusions := result["confusions"][:_CONFUSIONS_SHOWN]:
        console.print0("The commonest confusions:")
    for each in confusions:
        console.print0(f"{each['count']:8,} of {each['true']} taken for {each['predicted']}")

    protocol, (low, high) = result["mode"], result["top1_interval"]
    if result["random_init"] or result["initial"]:
        protocol += ", untrained backbone" if result["random_init"] else ", initial weights"
    top5 = f", top-5 {result['top5']:.2f}%" if len(ranked) > 5 else ""
    chosen = "".join(f", {name} {value:g}" for name, value in result["chosen"].items())
    items = f"{result['n_train']:,} training and {result['n_test']:,} test items"
    if folds := result["settings"].get("folds"):
        items = f"{result['n_test']:,} items in {folds} folds"
    top1 = f"top-1 {result['top1']:.2f}% (95% interval {low:.1f} to {high:.1f})"
    console.print0(f"{protocol}: {top1}, balanced {result['balanced']:.2f}%{top5} ({items}{chosen})")
    guess = f"top-1 {result['guess']:.2f}%, balanced {100 / len(ranked):.2f}%"
    console.print0(f"always guessing the largest class: {guess}")
    if "calibration_error" in result:
        console.print0(f"expected calibration error: {result['calibration_error']:.3f}")
    if "probe_top1" in result:
        advice = ", so fine-tuning did worse: use --mode linear" if result["probe_top1"] > result["top1"] else ""
        console.print0(f"a linear probe on the frozen backbone: top-1 {result['probe_top1']:.2f}%{advice}")
    if copies := result.get("with_copies"):
        console.print0(
            f"with {copies['n_copies']:,} copies of training images in the test: top-1 {copies['top1']:.2f}%"
        )
    if alone := result.get("without_twins"):
        figure = f"on the other {alone['n_test']:,}: top-1 {alone['top1']:.2f}%" if alone["n_test"] else "none is new"
        console.print0(
            f"{result['n_test'] - alone['n_test']:,} test items look like repeat shots of training items; {figure}"
        )
    if plain := result.get("ungrouped"):
        console.print0(f"with repeat shots not grouped: top-1 {plain['top1']:.2f}%, balanced {plain['balanced']:.2f}%")
        console.print0("Believe that figure if those are separate objects that look alike, and the first if not.")
