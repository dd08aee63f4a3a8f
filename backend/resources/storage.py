"""Where compiled kernels and measurements are kept between processes.

The cache may be read-only, as in a container image. It is still read, and what the process adds
goes to a temporary folder that ends with it.
"""

import atexit
import contextlib
import functools
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_loss_lists: list[list[str]] = []


def cache_root() -> Path:
    """$METALRNN_CACHE_DIR, or else a folder in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("METALRNN_CACHE_DIR"):
        return Path(chosen)
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "metalrnn")


def cache_dir(topic: str) -> Path:
    """The folder for one kind of entry. Use its files through the two functions below."""
    return cache_root() / topic


def places_to_read(file: Path) -> list[Path]:
    """The copies that exist of a file of the cache, the newest first."""
    temporary = [_temporary_place(file)] if _temporary_root.cache_info().currsize else []
    return [place for place in (*temporary, file) if os.path.exists(place)]


def place_to_write(file: Path) -> Path:
    """A file of the cache if this user may write it, else a temporary one. Its folder is made."""
    if can_write(file):
        return file
    _note_loss(f"cannot write {file}")
    place = _temporary_place(file)
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def can_write(file: Path) -> bool:
    """Whether this user may make or replace the file. Its folder is made if that is possible."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        if os.access(file.parent, os.W_OK | os.X_OK):
            return not file.exists() or os.access(file, os.W_OK)
    return False


def write_atomically(path: Path, data: bytes) -> None:
    """Other processes see the whole file or none of it. The umask says who may read it."""
    temporary = path.with_name(f"{secrets.token_hex(8)}.part")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError as error:
        _note_loss(f"cannot write {path}: {error.strerror}")
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def noting_losses() -> Iterator[list[str]]:
    """Gives a list that gains a reason for each file of the block that misses the cache.

    A call that only needs its kernels ignores such a loss. A tool that fills the cache must not.
    """
    _loss_lists.append([])
    try:
        yield _loss_lists[-1]
    finally:
        _loss_lists.pop()


def _note_loss(reason: str) -> None:
    for losses in _loss_lists:
        losses.append(reason)


def _temporary_place(file: Path) -> Path:
    return _temporary_root() / file.parent.name / file.name


@functools.cache
def _temporary_root() -> Path:
    root, owner = tempfile.mkdtemp(prefix="metalrnn-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(root, ignore_errors=True)

    return Path(root)
