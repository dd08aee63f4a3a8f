"""Launches in series: on every GPU device, and CUDA's chains on a driver that only takes notes."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.runtime import pack
from metalrnn.backend.launchers import cuda
from metalrnn.backend.launchers.base import Series
from metalrnn.backend.launchers.cuda_source import MAILBOXES, PARAMS_START, POSTING_START
from tests.backend.launchers.kernels import THREADS, Probe, launcher_of, probe


class InSeries(Probe):
    def source(self):
        cut = "#define MR_IN_SERIES\nstruct LaunchRange { uint first_group, first, last; };\n"
        return (
            super().source().replace("struct Params {", cut + "struct Params { LaunchRange range;")
        )


# The result shows every trip's `LaunchRange`, and their order.
HASH = InSeries(*probe("y[i] = (uint(y[i]) * 7 + p.range.first + 3 * p.range.last + p.n) % 65521;"))


def hashed(first, count, n):
    value = 0
    for trip in range(first, first + count):
        value = (value * 7 + trip + 3 * (trip + 1) + n) % 65521
    return value


def run_series(launcher, pipeline, first, count, n):
    y = launcher.upload(np.zeros(3 * THREADS), np.dtype(np.float32))
    launcher.launch_each(pipeline, Series(2, pack(0, first, first + 1, n), count), [None, y])
    got = launcher.read(y, 0, 12 * THREADS).view(np.float32)
    assert_array_equal(got, np.repeat([hashed(first, count, n)] * 2 + [0], THREADS))


@pytest.mark.parametrize("count", [1, 7, 8, 45, 301])
def test_a_series_takes_each_trip_once_and_in_order(gpu, count):
    launcher = launcher_of(gpu)
    run_series(launcher, launcher.compile(HASH), 5, count, n=11)


def test_threads_can_launch_series_of_one_kernel(gpu):
    launcher = launcher_of(gpu)
    pipeline = launcher.compile(HASH)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: run_series(launcher, pipeline, n % 3, 25, n), range(60)))


class NotingDriver:
    """Does what the entry points do with their arguments, and notes what a kernel would see."""

    CUDA_KERNEL_NODE_PARAMS = CUgraphEdgeData = SimpleNamespace

    def __init__(self):
        self.seen, self.posted, self.chains, self.calls = [], {}, {}, 0
        self.capturing = False

    def __getattr__(self, name):
        return lambda *arguments: (0, 0)

    def cuStreamIsCapturing(self, stream):
        return 0, self.capturing

    def cuStreamGetId(self, stream):
        return 0, stream

    def cuGraphCreate(self, flags):
        self.edges = []
        return 0, []

    def cuGraphAddKernelNode(self, graph, before, count, launch):
        graph.append((launch.func, launch.gridDimX, self._argument(launch.kernelParams)))
        return 0, len(graph) - 1

    def cuGraphAddDependencies(self, graph, before, after, edges, count):
        self.edges += zip(before, after, strict=True)
        return (0,)

    def cuGraphInstantiate(self, graph, flags):
        assert self.edges == list(pairwise(range(len(graph))))
        self.chains[id(graph)] = graph
        return 0, id(graph)

    def cuGraphExecDestroy(self, chain):
        del self.chains[chain]

    def cuGraphLaunch(self, chain, stream):
        self.calls += 1
        for launch in self.chains[chain]:
            self._run(*launch)
        return (0,)

    def cuLaunchKernel(self, function, groups, *rest):
        self.calls += 1
        self._run(function, groups, self._argument(rest[-2]))
        return (0,)

    def _argument(self, table):
        return ctypes.string_at(ctypes.c_void_p.from_address(table).value, PARAMS_START + 16)

    def _run(self, function, groups, own):
        mailbox, trips = struct.unpack_from("<2I", own, POSTING_START)
        assert mailbox <= MAILBOXES
        if function == "post":
            self.posted[mailbox] = own
            return
        given = self.posted[mailbox] if mailbox else own
        group, first, last, n = struct.unpack_from("<4I", given, PARAMS_START)
        pointers = struct.unpack_from("2P", given)
        self.seen.append((groups, pack(group, first + trips, last + trips, n), pointers))


@pytest.fixture
def noted():
    """A function that launches a series on a CUDA launcher, checks it and counts its calls."""
    driver, launcher = NotingDriver(), object.__new__(cuda.CudaLauncher)
    launcher._driver, launcher._context_handle = driver, 0
    launcher._arguments = cuda._Arguments()
    launcher._chains = cuda.Chains(driver, launcher._checked, overlap=True)

    def launch(count, groups=3, stream=0):
        series, launcher.stream = Series(groups, pack(1, 2, 3, count), count), lambda: stream
        driver.seen, driver.calls = [], 0
        buffers = [None, SimpleNamespace(address=16 * count)]
        launcher.launch_each(cuda.CudaPipeline("name", "kernel", 32, "post"), series, buffers)
        assert driver.seen == [(*each, (0, 16 * count)) for each in series]
        return driver.calls

    launch.driver, launch.launcher = driver, launcher
    return launch


@pytest.mark.parametrize(("count", "calls"), [(7, 7), (8, 2), (43, 7), (128, 2), (1025, 17)])
def test_chains_take_few_calls_of_the_driver(noted, count, calls):
    assert noted(count) == calls


def test_chains_serve_later_calls_and_are_bounded(noted):
    for count in range(32, 40):
        noted(count)
    assert len(noted.driver.chains) == 1
    for groups in range(1, 400):
        noted(8, groups)
    assert len(noted.driver.chains) == 128


def test_each_stream_has_its_own_mailbox_or_none(noted):
    calls = [noted(16, stream=stream) for stream in range(MAILBOXES + 1)]
    assert calls == [2] * MAILBOXES + [16]
    assert len(noted.driver.posted) == MAILBOXES


def test_a_captured_series_needs_no_mailbox(noted):
    noted.driver.capturing = True
    assert noted(40) == 40
    assert not noted.driver.posted


@pytest.mark.parametrize(
    ("name", "twin"), [("metal", "emulator"), ("metal-direct", "emulator-direct")]
)
def test_like_a_metal_launcher_it_has_those_costs_and_no_chains(noted, name, twin):
    launcher = noted.launcher
    launcher.description, launcher.cores = "H100", 132
    launcher._imitate(name)
    assert noted(40) == 40 and not noted.driver.chains
    ours, theirs = Hardware.of(launcher), Hardware.of(launcher_of(twin))
    assert ours.launch_seconds == ours.series_seconds == theirs.series_seconds
    assert launcher.description == f"H100 (like {name})"
    with pytest.raises(ValueError, match="METALRNN_CUDA_LIKE must be one of.*got 'mps'"):
        launcher._imitate("mps")
