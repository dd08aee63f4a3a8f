"""Tries in a child process whether Metal builds the pipeline of a kernel that is not portable.

metalcompute builds a pipeline in the middle of a launch. If Metal refuses it, metalcompute drops an
encoder that is still open, and Metal may abort the process for that.
"""

import contextlib
import hashlib
import subprocess
import sys

from metalrnn.backend.launchers.base import DRY_RUN, MAX_BUFFERS, MAX_PARAMS_BYTES
from metalrnn.backend.resources import macos
from metalrnn.backend.resources.storage import (
    cache_dir,
    place_to_write,
    places_to_read,
    write_atomically,
)
from metalrnn.shaders import Shader

_TIMEOUT_SECONDS = 120

# A launch that does no work. It imports nothing of ours, so that the child starts quickly.
_SCRIPT = f"""
import struct, sys
entry, sys.path[:] = sys.argv[1], sys.argv[2:]
import metalcompute
device = metalcompute.Device()
function = device.kernel(sys.stdin.buffer.read().decode()).function(entry)
params, stamps = device.buffer({MAX_PARAMS_BYTES}), device.buffer(struct.pack("2I", 0, {DRY_RUN}))
others = [device.buffer(16)] * {MAX_BUFFERS}
print("launching", flush=True)
function(1, params, stamps, *others)
print("built", flush=True)
"""


def is_refused(shader: Shader, gpu: str) -> bool:
    """The verdict is remembered for this source, GPU and macOS. False if there is none."""
    if shader.is_portable():
        return False
    identity = repr((shader.source(), gpu, macos.version()))
    file = cache_dir("pipelines") / hashlib.sha256(identity.encode()).hexdigest()[:24]
    for place in places_to_read(file):
        with contextlib.suppress(OSError):
            if (verdict := place.read_bytes()) in (b"built", b"refused"):
                return verdict == b"refused"
    reached = _run_child(shader)
    if b"launching" not in reached:  # the child failed for another reason
        return False
    refused = b"built" not in reached
    with contextlib.suppress(OSError):
        write_atomically(place_to_write(file), b"refused" if refused else b"built")
    return refused


def _run_child(shader: Shader) -> list[bytes]:
    """The words that the child printed before it ended."""
    if not sys.executable or getattr(sys, "frozen", False):  # an application, and not Python
        return []
    try:
        return subprocess.run(
            [sys.executable, "-c", _SCRIPT, shader.entry, *sys.path],
            input=shader.source().encode(),
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            start_new_session=True,  # so that Ctrl-C cannot pass for a refusal
        ).stdout.split()
    except (OSError, subprocess.TimeoutExpired):
        return []
