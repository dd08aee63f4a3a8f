"""Compiled kernels on disk, by the hash of all that went into them."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from metalrnn.backend import events
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.resources import compile_notice, locks
from metalrnn.backend.resources.storage import (
    cache_dir,
    place_to_write,
    places_to_read,
    write_atomically,
)
from metalrnn.refimpl._interrupts import interrupts_deferred


def cached(topic: str, what: str, inputs: Iterable[str], build: Callable[[], bytes]) -> Path:
    """The file that holds `build()`, which runs only if there is no intact one for these inputs.

    Threads and processes that want the same file wait for one build.
    """
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:32]
    file = cache_dir(topic) / f"{key}.bin"
    for place in places_to_read(file):
        if _is_intact(place):
            return place
    with locks.importing, interrupts_deferred():
        from filelock import FileLock  # slow to import, and it adds hooks to every fork
    try:
        file = place_to_write(file)
        with FileLock(place_to_write(file.with_name(f"{key[:2]}.lock"))):
            if not _is_intact(file):
                events.compile_log.info("compiling %s for device %r", what, topic)
                compile_notice.say_once()
                data = build()
                write_atomically(file, data)
                write_atomically(file.with_suffix(".sha256"), hashlib.sha256(data).digest())
    except OSError as error:
        raise DeviceError(f"cannot build {what} in {file.parent}: {error}") from error
    return file


def _is_intact(file: Path) -> bool:
    """Loading damaged machine code may crash the process, so it is checked against its hash."""
    try:
        digest = file.with_suffix(".sha256").read_bytes()
        return hashlib.sha256(file.read_bytes()).digest() == digest
    except OSError:
        return False
