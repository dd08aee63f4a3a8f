"""Runs a `Checker` in a child process, so that a target's crash or hang is only a finding."""

import contextlib
import faulthandler
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from numba.core import event as numba_event

from metalrnn._tools.fuzz.case import Case, Recurrent
from metalrnn._tools.fuzz.checker import Checker, Outcome
from metalrnn._tools.fuzz.compare import Problem
from metalrnn._tools.fuzz.protocol import USUAL_INTERFACE, Abilities, Interface, Target, TargetError
from metalrnn.backend import events
from metalrnn.backend.errors import DeviceError

__all__ = ["Target", "TargetError", "Worker"]

TIMEOUT = 15.0  # seconds a case, on an idle machine
_OPENING_SECONDS = 120.0  # on top of that, to import the target
_COMPILE_FACTOR = 3  # each compile restarts the clock, with this many times the allowance
_NUMBA_SECONDS = 60.0  # more while Numba compiles, as it does for the reference in every child
_SLOW_WORK = 10**7  # a case gets the allowance once more for this much `Recurrent.work`
_POLL_SECONDS = 0.25
_LOG_LINES = 12


class _Lost(Exception):
    """The child died or stopped answering."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem


class Worker:
    """One child serves case after case, and is replaced when it is lost."""

    def __init__(self, target: Target, timeout: float = TIMEOUT) -> None:
        self.target, self.timeout = target, timeout
        self.cpu_seconds = 0.0  # that the current child and its compilers have used
        self._process: subprocess.Popen[bytes] | None = None
        self.abilities = self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.reset()

    def run(self, case: Case) -> Outcome:
        work = sum(call.work for call in case if isinstance(call, Recurrent))
        try:
            outcome: Outcome = self._ask(self.timeout * (1 + work / _SLOW_WORK), "run", case)
        except _Lost as lost:
            return Outcome(lost.problem)
        return outcome

    def interface(self) -> Interface:
        if self.abilities.is_library:
            return Interface(uses_torch=False)
        try:
            found: Interface = self._ask(self.timeout, "interface")
        except _Lost:
            return USUAL_INTERFACE
        return found

    def reset(self) -> None:
        """End the child and whatever it started. The next case gets a fresh one."""
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.communicate()
            self._pipe.close()
            self._log.close()
            self._process = None

    def _start(self) -> Abilities:
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        # Our own path finds this same metalrnn; a user's target may be in the current folder.
        path = os.pathsep.join([*filter(None, sys.path), os.getcwd()])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": path},
                start_new_session=True,
            )
        try:
            reply = self._exchange(self.target, self.timeout + _OPENING_SECONDS)
        except _Lost as lost:
            reply = str(lost.problem)
        if isinstance(reply, Abilities):
            return reply
        self.reset()
        source = self.target.source
        raise TargetError(f"cannot open the target {source!r}: {reply}" if source else reply)

    def _ask(self, seconds: float, method: str, *arguments: object) -> Any:
        if self._process is None:
            self._start()
        return self._exchange((method, arguments), seconds)

    def _exchange(self, request: object, seconds: float) -> Any:
        try:
            self._pipe.send(request)
            allowed, is_in_numba = seconds, False
            while self._wait(allowed + _NUMBA_SECONDS * is_in_numba):
                topic, content, self.cpu_seconds = self._pipe.recv()
                if topic == "reply":
                    return content
                if topic == "compiling":
                    events.compile_log.info(content)
                    allowed = _COMPILE_FACTOR * seconds
                else:
                    is_in_numba = content
            problem = Problem("hang", f"no answer within {allowed:.0f} seconds")
        except (EOFError, OSError):
            problem = Problem("crash", self._crash_report())
        self.reset()
        raise _Lost(problem)

    def _wait(self, seconds: float) -> bool:
        """Whether a message comes in time. The clock runs slower on an overloaded machine."""
        while seconds > 0:
            if self._pipe.poll(_POLL_SECONDS):
                return True
            if self._process is not None and self._process.poll() is not None:
                raise EOFError  # a process that it forked still holds the pipe
            seconds -= _POLL_SECONDS / max(1.0, os.getloadavg()[0] / (os.cpu_count() or 1))
        return False

    def _crash_report(self) -> str:
        assert self._process is not None
        try:
            status = self._process.wait(5)
            end = (
                f"was killed ({signal.strsignal(-status)})"
                if status < 0
                else f"exited with {status}"
            )
        except subprocess.TimeoutExpired:
            end = "closed its pipe"
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        # The fault handler's report has the innermost call first.
        start = next((i for i, line in enumerate(lines) if line.startswith("Fatal Python")), None)
        shown = lines[-_LOG_LINES:] if start is None else lines[max(start - 2, 0) :][:_LOG_LINES]
        return "\n  ".join([f"its process {end}", *(line[:200] for line in shown if line)])


class _Child(logging.Handler):
    """The other end: it answers requests, and says when it starts a compile."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._send("compiling", record.getMessage())

    def serve(self) -> None:
        events.compile_log.setLevel(logging.INFO)
        events.compile_log.addHandler(self)
        numba_event.register("numba:compile", _NumbaWatcher(self._send))
        try:
            checker = Checker(self._pipe.recv())
        except (TargetError, DeviceError, ValueError) as error:
            return self._send("reply", str(error))
        except Exception as error:
            return self._send("reply", f"{type(error).__name__}: {error}")
        self._send("reply", checker.abilities)
        while True:
            method, arguments = self._pipe.recv()
            self._send("reply", getattr(checker, method)(*arguments))

    def _send(self, topic: str, content: object) -> None:
        compilers = os.times()
        used = time.process_time() + compilers.children_user + compilers.children_system
        self._pipe.send((topic, content, used))


class _NumbaWatcher(numba_event.Listener):  # type: ignore[misc]
    """Says when Numba starts and stops compiling. One compile can start others."""

    def __init__(self, send: Callable[[str, object], None]) -> None:
        self._send, self._depth = send, 0

    def on_start(self, event: object) -> None:
        self._depth += 1
        self._send("in Numba", True)

    def on_end(self, event: object) -> None:
        self._depth -= 1
        self._send("in Numba", self._depth > 0)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    faulthandler.enable(all_threads=False)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _Child(Connection(int(sys.argv.pop()))).serve()
