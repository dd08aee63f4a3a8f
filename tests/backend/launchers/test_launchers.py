"""The launcher protocol, on every GPU device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import metalrnn as mr
from metalrnn.backend.gpu.runtime import pack
from tests.backend.launchers.kernels import COPY, THREADS, launcher_of, probe, run

FLOAT = np.dtype(np.float32)
SHIFT_IN = probe("y[i] = 10.0f * y[i] + float(p.n);")


def test_upload_converts_any_strides_and_type(gpu, rng):
    launcher = launcher_of(gpu)
    data = rng.standard_normal((5, 6, 7))[::-1, ::2].T
    buffer = launcher.upload(data, FLOAT)
    assert_array_equal(launcher.read(buffer, 8, 40).view(FLOAT), data.astype(FLOAT).ravel()[2:12])


@pytest.mark.parametrize("size", [3, 100_000])
def test_uploads_and_reads_are_copies(gpu, size):
    launcher, data = launcher_of(gpu), np.ones(size, FLOAT)
    buffer = launcher.upload(data, FLOAT)
    data[:] = 2
    launcher.read(buffer, 0, 4 * size)[:] = 0
    assert (launcher.read(buffer, 0, 4 * size).view(FLOAT) == 1).all()


def test_empty_and_scalar_buffers_work(gpu):
    launcher = launcher_of(gpu)
    assert launcher.read(launcher.allocate(0), 0, 0).size == 0
    assert launcher.read(launcher.upload(np.empty((0, 3)), FLOAT), 0, 0).size == 0
    assert launcher.read(launcher.upload(np.array(2.5), FLOAT), 0, 4).view(FLOAT) == 2.5


def test_launches_run_in_order_each_with_its_own_parameters(gpu):
    launcher = launcher_of(gpu)
    pipeline, y = launcher.compile(SHIFT_IN), launcher.upload(np.zeros(2 * THREADS), FLOAT)
    launcher.launch(pipeline, 2, pack(1), [None, y])
    launcher.launch_each(pipeline, [(2, pack(2)), (1, pack(3)), (2, pack(4))], [None, y])
    got = launcher.read(y, 0, 8 * THREADS).view(FLOAT)
    assert_array_equal(got, np.repeat([1234, 124], THREADS))


def test_threads_can_share_a_launcher(gpu):
    launcher = launcher_of(gpu)
    pipeline = launcher.compile(SHIFT_IN)

    def work(n):
        y = launcher.upload(np.full(THREADS, n), FLOAT)
        launcher.launch(pipeline, 1, pack(n), [None, y])
        return launcher.read(y, 0, 4 * THREADS).view(FLOAT)

    with ThreadPoolExecutor(4) as threads:
        got = list(threads.map(work, range(300)))
    assert_array_equal(got, np.outer(11 * np.arange(300), np.ones(THREADS)))


def test_the_granted_group_size_is_found_without_running_the_kernel(gpu):
    launcher = launcher_of(gpu)
    assert launcher.granted_threads(launcher.compile(COPY)) == THREADS


def test_a_compile_error_names_the_kernel_and_quotes_the_compiler(gpu):
    with pytest.raises(mr.DeviceError, match=r"(?s)cannot compile kernel probe.*no_such_name"):
        launcher_of(gpu).compile(probe("y[i] = no_such_name;"))


def test_running_out_of_memory_leaves_the_device_usable(gpu):
    launcher = launcher_of(gpu)
    with pytest.raises(MemoryError, match="allocate"):
        launcher.allocate(2**60)
    assert_array_equal(run(launcher, COPY, n=1), 1 + np.arange(THREADS))
