"""Runs the owner's `on_request` program when a request starts to wait.

A session may end at any moment. So it starts this module as a process of its own, which runs the
program, holds it to its time limit and logs its failure.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from hushtorch.deployment.logs import log_to_stderr

log = logging.getLogger("hushtorch")
ID_VARIABLE = "HUSHTORCH_REQUEST_ID"
_MOST_RUNNING, _MOST_OUTPUT = 16, 300


class RequestHook:
    def __init__(self, command: Sequence[str], folder: Path, seconds: float = 60) -> None:
        """The program runs in `folder`, for at most `seconds`."""
        self._command = command
        self._supervisor = [sys.executable, "-P", "-m", __name__, str(folder), str(seconds)]
        # A coordinator can ask and withdraw as fast as it likes.
        self._room = threading.Semaphore(_MOST_RUNNING)

    def start(self, request_id: str, request: bytes) -> None:
        """Returns at once, and raises nothing."""
        if not self._command:
            return
        if not self._room.acquire(blocking=False):
            _log_failure(request_id, f"was not run, as {_MOST_RUNNING} earlier runs are not over")
            return
        try:
            with tempfile.TemporaryFile() as file:  # A pipe would block if nobody read it.
                file.write(request + b"\n")
                file.seek(0)
                process = subprocess.Popen(
                    [*self._supervisor, *self._command],
                    stdin=file,
                    env=os.environ | {ID_VARIABLE: request_id},
                )
            threading.Thread(target=self._reap, args=[process], daemon=True).start()
        except (OSError, ValueError, RuntimeError, MemoryError) as error:
            self._room.release()
            _log_failure(request_id, f"could not start: {error}")

    def _reap(self, process: "subprocess.Popen[bytes]") -> None:
        process.wait()
        self._room.release()


def _supervise(folder: str, seconds: float, command: Sequence[str]) -> str | None:
    """Returns why it failed, if it did."""
    # A session ignores these, and the program would inherit that.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command, cwd=folder, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            return f"could not start {command[0]!r}: {error.strerror}"
        try:
            if not (status := process.wait(seconds)):
                return None
            why = f"ended with status {status}" if status > 0 else f"ended by signal {-status}"
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as error:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            is_late = isinstance(error, subprocess.TimeoutExpired)
            why = f"was stopped after {seconds:g} s" if is_late else "was stopped with the worker"
        output.seek(max(0, output.seek(0, os.SEEK_END) - _MOST_OUTPUT))
        said = output.read().decode(errors="replace").strip()
    return f"{why}: {said}" if said else why


def _log_failure(request_id: str, why: str) -> None:
    log.error("for request %s, on_request %s", request_id, why)


if __name__ == "__main__":
    log_to_stderr()
    if failure := _supervise(sys.argv[1], float(sys.argv[2]), sys.argv[3:]):
        _log_failure(os.environ[ID_VARIABLE], failure)
