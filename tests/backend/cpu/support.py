"""Helpers for the tests of the CPU device."""

import subprocess
import sys
import textwrap

from metalrnn.backend.cpu import memory


def spoil_scratch():
    """Leave NaN where the next call will work."""
    block = memory.take_scratch(1 << 22)
    block.array[: 1 << 22] = 255
    memory.return_scratch(block)


def python(script):
    """Run a script in a new process, and give what it prints."""
    start = "import os, signal, threading, time, numpy as np, metalrnn as mr\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
