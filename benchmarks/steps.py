"""Each method's `quick` step at a batch of 256, timed against SimCLR's, and SimCLR's against the first release's.

python -m benchmarks.steps

Each contestant is a process that makes views of noise and trains on them. They take turns of a few steps, so
that a slow spell of the machine hits them all.
"""

import os
import subprocess
import sys
from contextlib import ExitStack

import config
from benchmarks.common import ROOT, Results, parser, summary

_ROUNDS, _STEPS = 9, 6
_RELEASE = ROOT / "tests" / "released" / "8a66019.zip"
_CONTESTANT = """
import sys, time, torch, cli, config, data, sources, train

c, cpu = config.resolve(sys.argv[1], batch_size=256), torch.device("cpu")
precision = cli.pick_precision("auto", cpu)
model, optimizer, scaler = train.build(c, cpu, precision)
train_step = train.make_step(model, optimizer, scaler, precision, c.loss_weight)
images = sources.Split(torch.zeros(4096), torch.randint(256, (4096, 3, 32, 32), dtype=torch.uint8))
batches = enumerate(data.TrainingBatches(images, c)(range(10**6), cpu, 0))
online = "probe" in sys.argv and __import__("probe").OnlineProbe(model, torch.arange(4096) % 10, 10)
for line in sys.stdin:
    start, probing = time.perf_counter(), 0.0
    for _, (step, (views, items)) in zip(range(int(line)), batches):
        if hasattr(model, "begin_step"):
            model.begin_step(0, step, 0.0)
        train_step(views, 1e-3, 0.0)
        if online:
            probing -= time.perf_counter()
            online.step(items, 1.0)
            probing += time.perf_counter()
    print(probing if online else time.perf_counter() - start, flush=True)
"""


def _turn(job: "subprocess.Popen[str]") -> float:
    assert job.stdin and job.stdout
    print(_STEPS, file=job.stdin, flush=True)
    return float(job.stdout.readline())


if __name__ == "__main__":
    flags = parser(__doc__)
    flags.add_argument("--methods", nargs="+", default=config.IMAGE_METHODS)
    args = flags.parse_args()
    results = Results(args.out, "steps")
    entries = {method: (method, ROOT) for method in ("simclr", *args.methods)}
    entries["simclr at 8a66019"] = ("simclr", _RELEASE)
    entries["the online probe alone"] = ("simclr probe", ROOT)
    with ExitStack() as stack:
        jobs = {}
        for name, (method, code) in entries.items():
            command, environment = [sys.executable, "-P", "-c", _CONTESTANT, *method.split()], {"PYTHONPATH": str(code)}
            pipe = subprocess.PIPE
            job = subprocess.Popen(command, env=os.environ | environment, stdin=pipe, stdout=pipe, text=True)
            jobs[name] = stack.enter_context(job)
        rounds = [{name: _turn(job) for name, job in jobs.items()} for _ in range(1 + _ROUNDS)][1:]  # one warms up
    for name in entries:
        results[f"{name}, time over SimCLR's"] = summary([times[name] / times["simclr"] for times in rounds])
