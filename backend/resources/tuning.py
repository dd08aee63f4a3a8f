"""The choices that `metalrnn tune` has measured, stored per device and per kernel source."""

import hashlib
import json
import warnings
from pathlib import Path

from metalrnn.backend.resources.storage import (
    cache_dir,
    place_to_write,
    places_to_read,
    write_atomically,
)

_FORMAT = 1


def path(device: str) -> Path:
    """The store of a device, which is identified by its name and its hardware."""
    return cache_dir("tuning") / f"{hashlib.sha256(device.encode()).hexdigest()[:16]}.json"


def save(device: str, digest: str, choices: dict[str, str]) -> None:
    record = {"format": _FORMAT, "device": device, "digest": digest, "choices": choices}
    write_atomically(place_to_write(path(device)), json.dumps(record, indent=1).encode())


def load(device: str, digest: str) -> dict[str, str]:
    """The stored choices: none if there is no store, or if it is damaged or for other kernels."""
    if not (places := places_to_read(path(device))):
        return {}
    file = places[0]
    try:
        record = json.loads(file.read_bytes())
        choices = record["choices"]
        if (record["format"], record["device"], record["digest"]) != (_FORMAT, device, digest):
            problem = "was measured on other kernels"
        elif all(isinstance(choice, str) for choice in choices.values()):
            return dict(choices)
        else:
            problem = "is damaged"
    except FileNotFoundError:
        return {}
    except PermissionError:
        problem = "this user may not read"
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        problem = "is damaged"
    warnings.warn(f"ignoring {file}, which {problem}: run `metalrnn tune` again", stacklevel=2)
    return {}
