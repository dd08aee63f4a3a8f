"""Finalisers that do not swallow Ctrl-C.

Python raises a signal's exception in the next bytecode that the main thread runs, and discards it
if that belongs to a `__del__` or a weak reference's callback. This is the usual case, not a rare
one: after a signal during `f(x) @ w`, the next thing to happen is that `f(x)` is dropped.

A function cannot catch the exception, which strikes before its first line. A generator can, because
it is already inside its `try`. The interpreter is then asked to raise the exception again, outside
the finaliser.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, NoReturn

_caught: list[BaseException] = []


def when_dropped(function: Callable[..., object], *arguments: object) -> object:
    """A token that calls the function as it is dropped, unless Python is exiting."""
    token = _guarded(function, arguments)
    next(token)
    return token


def _guarded(
    function: Callable[..., object],
    arguments: tuple[object, ...],
    exiting: Callable[[], bool] = sys.is_finalizing,
) -> Generator[None, None, object]:
    try:
        try:
            yield
        except GeneratorExit:
            exiting()  # any call lets a waiting signal strike here, and not in the function
        finally:
            # At exit the function's modules may be gone, and the system frees everything anyway.
            if not exiting():
                function(*arguments)
    except BaseException as error:
        # Signals reach only the main thread.
        if threading.get_ident() != threading.main_thread().ident or _raise_later is None:
            raise
        error.__context__ = None
        _caught.append(error.with_traceback(None))
        # A pending call that is added now would raise in this frame. So the generator's result
        # adds it, when Python drops that result after the frame has ended.
        return _CalledWhenDropped(*_raise_later)
    return None


class _CalledWhenDropped(partial[Any]):
    """Calls a C function as it is dropped, without running any bytecode."""

    __del__ = partial.__call__


class _Raiser:
    """A pending call is a C function of one pointer: here, the truth test of this object."""

    def __bool__(self) -> NoReturn:
        raise _caught.pop()


def _c_function(name: str, *argument_types: Any) -> Any:
    """A C API function with its own prototype: other libraries share those of `pythonapi`."""
    return ctypes.PYFUNCTYPE(None, *argument_types)((name, ctypes.pythonapi))


def _pending_call() -> tuple[Any, ...] | None:
    """A C function and its arguments, which make the main thread raise the caught exception.

    None where CPython's C API is out of reach. The exception is then discarded, as is usual.
    """
    try:
        add = _c_function("Py_AddPendingCall", ctypes.c_void_p, ctypes.py_object)
        truth_test = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p)
        raiser = ctypes.py_object(_Raiser())
        _c_function("Py_IncRef", ctypes.py_object)(raiser)  # a pending call holds no reference
    except AttributeError:
        return None
    return add, truth_test, raiser


_raise_later = _pending_call()
