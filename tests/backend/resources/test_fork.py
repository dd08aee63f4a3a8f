"""A child works, whatever another thread of its parent was doing at the fork."""

import textwrap

import pytest

from tests.backend.cpu.support import python

# Each makes a first call stop for a while at one place, through `pause`.
PLACES = {
    "importing Numba": """
        class Finder:
            def find_spec(self, name, *_):
                if name == "numba.core.types":
                    pause()
        sys.meta_path.insert(0, Finder())
    """,
    "compiling": """
        from metalrnn.backend.resources.numba_cache import NumbaCache
        NumbaCache.load = after_a_pause(NumbaCache.load)  # called under the compiler's lock
    """,
    "asking LLVM for the CPU's name": """
        import metalrnn.backend.cpu.device
        from llvmlite.binding import ffi
        ffi.register_lock_callback(pause, lambda: None)
    """,
    "reading the tuning": """
        from metalrnn.backend.resources import tuning
        tuning.load = after_a_pause(tuning.load)
    """,
    "loading a shader": """
        from metalrnn.backend.resources import compile_cache as cache
        cache._is_intact = after_a_pause(cache._is_intact)
    """,
    "launching": """
        time.thread_time = after_a_pause(time.thread_time)
    """,
}

PRELUDE = """
import sys
reached = threading.Event()
def pause():
    if not reached.is_set():
        reached.set()
        time.sleep(0.3)
def after_a_pause(function):
    return lambda *arguments: pause() or function(*arguments)
"""

FORK = """
x = np.random.default_rng(0).normal(size=(6, 3, 5)).astype("f4")
def call():
    return mr.LSTM(5, 7, device=device, seed=0)(x)[0]
thread = threading.Thread(target=call)
thread.start()
assert reached.wait(200)
reader, writer = os.pipe()
if not (child := os.fork()):
    signal.alarm(120)
    os.write(writer, call().tobytes())
    os._exit(0)
os.close(writer)
thread.join()
print(os.waitpid(child, 0)[1], os.read(reader, 4096) == call().tobytes())
"""


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("cpu", "importing Numba"),
        ("cpu", "compiling"),
        ("cpu", "asking LLVM for the CPU's name"),
        ("emulator", "reading the tuning"),
        ("emulator", "loading a shader"),
        ("emulator", "launching"),
    ],
)
def test_a_child_forked_during_a_first_call_gives_its_parents_bits(name, place):
    script = f"device = {name!r}" + PRELUDE + textwrap.dedent(PLACES[place]) + FORK
    assert python(script) == ["0", "True"]


def test_a_lock_stays_with_the_thread_that_forks():
    assert python("""
        from metalrnn.backend.resources import locks
        lock = locks.renewed()
        with lock:
            child = os.fork()
        if not child:
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """) == ["0"]
