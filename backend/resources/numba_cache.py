"""The CPU kernels' machine code on disk, one checksummed file an entry."""

import contextlib
import hashlib

from metalrnn.backend import events
from metalrnn.backend.resources.storage import cache_dir, write_atomically

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class NumbaCache:
    """A `refimpl.tuned.jit.Store`."""

    def load(self, name: str) -> bytes | None:
        events.compiled()
        try:
            stored = (cache_dir("numba") / name).read_bytes()
        except OSError:
            return None
        checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return payload if hashlib.sha256(payload).digest() == checksum else None

    def save(self, name: str, payload: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the next process a compile
            write_atomically(cache_dir("numba") / name, hashlib.sha256(payload).digest() + payload)
