"""Threads of the operating system, even where gevent or eventlet has patched `threading`.

Their threads are coroutines that take turns on one real thread. Native code never gives up its
turn, so a pool thread that waited for work there would stop the whole program.
"""

import contextlib
import importlib.machinery
import importlib.util
import mmap
import resource
import threading
from collections.abc import Callable
from typing import Any

_THREAD_BYTES = 32 << 20  # ample for a thread's first frames, and for a stack that no limit sizes


def _unpatched_thread_module() -> Any:
    """A new instance of the built-in module. Patches reach only the one in `sys.modules`."""
    importer = importlib.machinery.BuiltinImporter
    spec = importer.find_spec("_thread")
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    importer.exec_module(module)
    return module


_thread = _unpatched_thread_module()

new_lock: Callable[[], threading.Lock] = _thread.allocate_lock


def start(function: Callable[..., None], *arguments: object) -> bool:
    """Run a function on a thread that does not delay exit. False if there is no room for one."""
    stack_bytes = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 0)
    with contextlib.suppress(RuntimeError, OSError):
        # A thread that gets a stack, but no memory for its first frame, would never run.
        mmap.mmap(-1, stack_bytes + _THREAD_BYTES, mmap.MAP_PRIVATE).close()
        _thread.start_new_thread(function, arguments)
        return True
    return False


def is_main() -> bool:
    """Whether this is the thread that handles signals, or any coroutine on it."""
    main = threading.main_thread()
    return threading.current_thread() is main or threading.get_native_id() == main.native_id
