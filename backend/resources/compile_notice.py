"""Tells someone at a terminal why a first call takes seconds."""

import contextlib
import logging
import sys

from metalrnn.backend import events

_unsaid = ["metalrnn: compiling kernels for their first use; later runs skip this.\n"]


def say_once() -> None:
    """Call it as a compile starts. A program that sets the log's level reports compiles itself."""
    if events.compile_log.level != logging.NOTSET:
        return
    # The notice may have been said, and stderr may be None or closed.
    with contextlib.suppress(IndexError, AttributeError, OSError, ValueError):
        if sys.stderr.isatty():
            sys.stderr.write(_unsaid.pop())
