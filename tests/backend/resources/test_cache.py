"""The cache in a container image, shared between users, and under Numba's settings."""

import ctypes
import os
import pty
import stat
import subprocess
import sys

import pytest

NOBODY = 65534

# Uses each kind of entry, and prints what had to be made anew. The CPU kernel is a small one.
SCRIPT = """
import logging, sys, tempfile, numpy as np
from metalrnn.backend import registry, selfcheck
from metalrnn.backend.resources import tuning
from metalrnn.backend.resources.compile_cache import cached

def made(what):
    print(what)
    return b"code"

logging.getLogger("metalrnn.compile").addFilter(lambda record: not made("compiled"))
logging.getLogger().setLevel(logging.INFO)
logging.getLogger().addHandler(logging.NullHandler())
if "no temporary folder" in sys.argv:
    tempfile.tempdir = "/dev/null"
cpu = registry.get("cpu")
from metalrnn.refimpl.tuned.tensors.positions import nonzero
assert nonzero(np.array([0, 1, 0, 1])) == 2
selfcheck.layer_failure = lambda *_, **__: None
selfcheck._SPECS = map(made, ["checked"])
for source in ["old"] + ["new"] * 2 * ("more" in sys.argv):
    assert cached("topic", "it", [source], lambda: b"code").read_bytes() == b"code"
    assert selfcheck.failure(cpu) is None
    if tuning.load("device", "digest").get(source) is None:
        made("tuned")
        tuning.save("device", "digest", {source: "winner"})
"""
COLD = ["compiled", "compiled", "checked", "tuned"]


def obey_permissions():
    """Root would ignore them. This takes that power from the program that starts next."""
    if os.geteuid() == 0:
        drop_capability, override, read_and_search = 24, 1, 2
        for capability in (override, read_and_search):
            assert ctypes.CDLL(None).prctl(drop_capability, capability, 0, 0, 0) == 0


def run(cache, *arguments, script=SCRIPT, stderr=subprocess.PIPE, **settings):
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", script, *arguments],
        env=os.environ | {"METALRNN_CACHE_DIR": str(cache)} | settings,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
        umask=0o022,
        preexec_fn=obey_permissions,
    )
    assert (done.returncode, done.stderr or "") == (0, "")
    return done.stdout.split()


def on_a_terminal(cache, *arguments, **options):
    """What the script prints, and the lines that the terminal shows."""
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as reader, open(terminal, "wb", 0) as writer:
        printed = run(cache, *arguments, stderr=writer, **options)
        writer.write(b"end")
        shown = b""
        while not shown.endswith(b"end"):
            shown += reader.read(4096)
    return printed, shown.decode().splitlines()[:-1]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """A warm cache that is read-only and, where the tests can arrange that, another user's."""
    cache = tmp_path_factory.mktemp("image")
    assert run(cache) == COLD
    for path in [*cache.rglob("*"), cache]:
        path.chmod(path.stat().st_mode & ~0o222)
        if os.geteuid() == 0:
            os.chown(path, NOBODY, NOBODY)
    cache.chmod(0o555)
    yield cache
    for path in [*cache.rglob("*"), cache]:
        path.chmod(0o700)


def test_other_users_may_read_all_that_is_stored(image):
    assert {path.name for path in image.iterdir()} == {"numba", "topic", "selfcheck", "tuning"}
    assert [path for path in image.rglob("*") if not path.stat().st_mode & stat.S_IROTH] == []


def test_a_read_only_cache_is_read_in_silence_with_nowhere_to_write(image):
    printed, shown = on_a_terminal(image, "no temporary folder")
    assert printed == shown == []


def test_what_a_read_only_cache_lacks_is_made_once_in_a_process(image):
    before = sorted(image.rglob("*"))
    assert run(image, "more") == ["compiled", "tuned"]
    assert sorted(image.rglob("*")) == before


def test_the_compile_command_refuses_a_read_only_cache(image):
    script = """
from click.testing import CliRunner
from metalrnn._tools.cli import main
result = CliRunner().invoke(main, ["compile", "--device", "cpu"])
print(result.exit_code, "METALRNN_CACHE_DIR" in result.stderr)
"""
    assert run(image, script=script) == ["2", "True"]


@pytest.mark.parametrize("setting", ["NUMBA_OPT", "NUMBA_LOOP_VECTORIZE"])
def test_code_for_other_settings_of_numba_is_another_entry(image, setting):
    assert run(image, **{setting: "0"}) == ["compiled"]


def test_unoptimised_code_that_cannot_be_stored_still_runs(tmp_path):
    script = """
import numpy as np, metalrnn as mr
h, c = mr.lstm_gates(np.zeros((2, 12)), np.full((2, 3), 3.0), device="cpu")
print(np.allclose(h, np.tanh(1.5) / 2), (c == 1.5).all())
"""
    assert run(tmp_path, script=script, NUMBA_OPT="0") == ["True", "True"]


SHADERS = """
from metalrnn.backend.resources.compile_cache import cached
for source in "ab":
    cached("topic", "it", [source], lambda: b"code")
"""
QUIETLY = "import logging; logging.getLogger('metalrnn.compile').setLevel('WARNING')"


@pytest.mark.parametrize(
    ("script", "lines"),
    [(SHADERS, 1), (SCRIPT.partition("selfcheck.layer")[0], 1), (QUIETLY + SHADERS, 0)],
    ids=["shaders", "cpu", "silenced"],
)
def test_a_first_compile_says_so_on_a_terminal_once(tmp_path, script, lines):
    _, shown = on_a_terminal(tmp_path, script=script)
    assert [line.startswith("metalrnn: compiling kernels") for line in shown] == [True] * lines
