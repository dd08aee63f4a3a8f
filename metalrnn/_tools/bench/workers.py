"""Worker processes, of which one at a time is awake.

An idle thread pool spins for a while, and can double the time of whichever library runs next. So
each library has its own process, which is stopped while another has its turn.
"""

import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import IO, ParamSpec, Self, TypeVar, cast

from metalrnn._tools.bench import plan
from metalrnn.backend import events
from metalrnn.backend.cpu.threads import get_num_threads

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class WorkerError(RuntimeError):
    """A worker raised an exception, or died."""


def environment(process: str = "") -> dict[str, str]:
    """This process's modules, and its thread count for every library."""
    threads = get_num_threads()
    settings = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OMP_NUM_THREADS": str(threads),
        "MKL_NUM_THREADS": str(threads),
        "METALRNN_NUM_THREADS": str(4 * threads if process == plan.OVERSUBSCRIBED else threads),
    }
    if process == plan.TORCH_WITHOUT_TRIM:
        settings |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1)}
    return {**os.environ, **settings}


class Workers:
    """Starts workers by name as they are needed, and ends them all with its `with` block."""

    def __init__(self) -> None:
        self._workers: dict[str, subprocess.Popen[bytes]] = {}
        self._awake: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in list(self._workers):
            self.end(process)

    def call(
        self,
        process: str,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        """Run a module-level function in the named worker."""
        worker = self._wake(process)
        try:
            _send(cast(IO[bytes], worker.stdin), (function, args, kwargs))
            failure, result = pickle.load(cast(IO[bytes], worker.stdout))
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            failure = f"its process ended with status {worker.wait()}"
            self.end(process)
        if failure:
            raise WorkerError(failure)
        return cast(Result, result)

    def end(self, process: str) -> None:
        if worker := self._workers.pop(process, None):
            with contextlib.suppress(BrokenPipeError), worker:
                worker.kill()

    def _wake(self, process: str) -> subprocess.Popen[bytes]:
        if process not in self._workers:
            # In a group of its own, a worker is out of Ctrl-C's reach. And should we be killed,
            # the system hangs up on the orphaned group, which ends even a stopped process.
            self._workers[process] = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=environment(process),
                process_group=0,
            )
        worker = self._workers[process]
        if worker is not self._awake:
            if self._awake:
                self._awake.send_signal(signal.SIGSTOP)
            worker.send_signal(signal.SIGCONT)
            self._awake = worker
        return worker


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not get among the replies
    events.compile_log.setLevel(logging.WARNING)  # or each worker would announce its compiles
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, args, kwargs = pickle.load(sys.stdin.buffer)
            try:
                failure, result = None, function(*args, **kwargs)
            except Exception as error:
                failure, result = traceback.format_exception_only(error)[0].strip(), None
            _send(replies, (failure, result))


if __name__ == "__main__":
    _serve()
