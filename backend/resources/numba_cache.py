"""The CPU kernels' machine code on disk, one checksummed file an entry."""

import contextlib
import hashlib

from metalrnn.backend import events
from metalrnn.backend.resources import compile_notice, storage

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class NumbaCache:
    """A `refimpl.tuned.jit.Store`."""

    def load(self, name: str) -> bytes | None:
        events.compiled()
        for place in storage.places_to_read(storage.cache_dir("numba") / name):
            with contextlib.suppress(OSError):
                stored = place.read_bytes()
                checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
                if hashlib.sha256(payload).digest() == checksum:
                    return payload
        compile_notice.say_once()
        return None

    def save(self, name: str, payload: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk costs the next process a compile
            place = storage.place_to_write(storage.cache_dir("numba") / name)
            storage.write_atomically(place, hashlib.sha256(payload).digest() + payload)
