"""Refuses what cannot fit in the host's memory, where the system would swap or kill instead."""

import os

PHYSICAL_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def too_large(what: str, nbytes: int) -> MemoryError:
    return MemoryError(
        f"{what} would take {nbytes:,} bytes, past the limit of this machine's memory, "
        f"{PHYSICAL_BYTES:,} bytes"
    )
