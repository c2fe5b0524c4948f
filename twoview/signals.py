"""Being told to stop, by a signal or by a closed output."""

import io
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import utils


def stop_signals() -> list[signal.Signals]:
    """The ordinary ways of being told to stop: Ctrl-C, `kill`, a closed terminal, and a scheduler's warnings."""
    names = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"
    return [getattr(signal, name) for name in names if hasattr(signal, name)]


class Interruptions:
    """Tells all processes, at the same step, that it is time to save or to stop."""

    def __init__(self, save_every: float) -> None:
        self._save_every, self._due, self._signal = save_every, 0.0, 0  # the first step is saved
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """A closed standard output or error counts as a signal too."""

        def remember(number: int, frame: Any) -> None:
            self._signal = number
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a second Ctrl-C ends the run at once

        numbers = stop_signals()
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # under nohup
            numbers.remove(signal.SIGHUP)
        before = {number: signal.signal(number, remember) for number in numbers}
        try:
            with redirect_stdout(_Output(sys.stdout, self.stop)), redirect_stderr(_Output(sys.stderr, self.stop)):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def stop(self) -> None:
        """Stop as if this process had been sent SIGTERM."""
        self._signal = self._signal or signal.SIGTERM

    def poll(self) -> tuple[bool, int]:
        """Whether a checkpoint is due, and the signal that any process has received (0 for none)."""
        if self._launcher and os.getppid() != self._launcher:  # torchrun dies of SIGUSR1, and passes nothing on
            self.stop()
        due, stop = utils.all_reduce_max(time.monotonic() >= self._due, self._signal)
        if due:
            self._due = time.monotonic() + self._save_every
        return bool(due), stop


class _Output(io.TextIOBase):
    """A text stream that calls `on_closed` when its reader has gone, and from then on writes to nowhere."""

    def __init__(self, stream: Any, on_closed: Callable[[], None]) -> None:
        self._stream, self._on_closed = stream, on_closed

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            self._on_closed()
        return len(text)

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding
