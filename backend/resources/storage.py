"""Where compiled kernels and measurements are kept between processes."""

import atexit
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path


def cache_dir(topic: str) -> Path:
    """A writable folder under $METALRNN_CACHE_DIR, or else under the user's cache folder.

    Where neither can be written, the folder is temporary and ends with the process.
    """
    root = os.environ.get("METALRNN_CACHE_DIR") or _user_cache()
    folder = Path(root, topic)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        pass
    folder = _temporary_root() / topic
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, data: bytes) -> None:
    """Other processes see the whole file or none of it."""
    handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def _user_cache() -> str:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual), "metalrnn")


@functools.cache
def _temporary_root() -> Path:
    root, owner = tempfile.mkdtemp(prefix="metalrnn-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not in a forked child
            shutil.rmtree(root, ignore_errors=True)

    return Path(root)
