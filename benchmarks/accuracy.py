"""Train as a user does, and report the time, the memory and the accuracy beside that of the untrained network.

python -m benchmarks.accuracy --methods simclr moco byol --batch-size 256

Flags that it does not know go to train.py.
"""

from benchmarks.common import Results, command, parser, run, top1

if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--methods", nargs="+", required=True)
    flags.add_argument("--modes", nargs="+", default=["linear", "knn"])
    flags.add_argument(
        "--also-judge-on", dest="more_data", metavar="DIR", nargs="*", default=[], help="more labelled folders"
    )
    args, for_training = flags.parse_known_args()
    results = Results(args.out, "accuracy")
    for method in args.methods:
        out = results.out / method
        done = run(command("train.py", "--method", method, "--data", args.data, "--out", out, *for_training))
        results[method] = {"seconds": done.seconds, "peak_mb": done.peak_mb}
        for data in args.data, *args.more_data:
            for mode in args.modes:
                words = ["--data", data, "--mode", mode]
                results[f"{method}, {mode} on {data}"] = top1(out / "checkpoint.pt", *words)
                if method == args.methods[0]:  # a seed gives every method the same untrained backbone
                    results[f"untrained, {mode} on {data}"] = top1(out / "checkpoint.pt", *words, "--random-init")
