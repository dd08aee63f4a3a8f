"""Helpers for the tests of the CPU device."""

import subprocess
import sys
import textwrap


def python(script):
    """Run a script in a new process, and give what it prints."""
    start = "import os, signal, threading, time, numpy as np, metalrnn as mr\n"
    command = [sys.executable, "-c", start + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
