"""Run with a release's zip on PYTHONPATH: use_release.py JOBS.json RESULT.json

JOBS lists [script, flags, a step to stop at or null]. RESULT gets the release's public names and flags.
"""

import argparse
import importlib
import inspect
import json
import signal
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from unittest import mock


def _parameters(function):
    with suppress(ValueError, TypeError):
        return [
            [p.name, p.kind.name, p.default is not p.empty] for p in inspect.signature(function).parameters.values()
        ]


def public_names(module):
    """{"name" or "Class.member": its parameters, or None}, for what the module itself defines."""
    source, names = inspect.getsource(module), {}
    for name, value in vars(module).items():
        is_constant = name.isupper() and f"import {name}" not in source and f"{name} =" in source
        if name.startswith("_") or not (is_constant or getattr(value, "__module__", None) == module.__name__):
            continue
        names[name] = None if is_constant else _parameters(value)
        for member in vars(value) if inspect.isclass(value) else ():
            if not member.startswith("_") or member == "__call__":
                names[f"{name}.{member}"] = _parameters(getattr(value, member))
    return names


def flags_of(script):
    """{flag: its choices}"""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=EOFError) as parse:
        with suppress(EOFError):
            importlib.import_module(script).main([])
        actions = parse.call_args.args[0]._actions
    return {flag: list(action.choices or ()) for action in actions for flag in action.option_strings}


def main(jobs, result):
    import optim

    release, learning_rate = Path(optim.__file__).parent, optim.learning_rate
    assert release.suffix == ".zip"
    for script, words, stop in json.loads(jobs.read_text()):

        def signalling(done, *schedule, stop=stop):
            if done + 1 == stop:
                signal.raise_signal(signal.SIGTERM)
            return learning_rate(done, *schedule)

        with mock.patch("optim.learning_rate", signalling), suppress(*[SystemExit] if stop else []):
            importlib.import_module(script).main(words)

    modules = [name.removesuffix(".py") for name in zipfile.ZipFile(release).namelist()]
    names = {module: public_names(importlib.import_module(module)) for module in modules}
    flags = {script: flags_of(script) for script in ("train", "linear_eval", "export")}
    result.write_text(json.dumps({"names": names, "flags": flags}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
