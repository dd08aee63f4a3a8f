"""Small kernels written in the tests themselves."""

import functools
import importlib

import numpy as np

from metalrnn import shaders
from metalrnn.backend.gpu.runtime import pack

THREADS = 64

_TEMPLATE = """#include <metal_stdlib>
using namespace metal;
#define MR_THREADS {threads}
{launch}
struct Params {{ uint n; }};
{helpers}
[[max_total_threads_per_threadgroup(MR_THREADS)]]
kernel void probe(constant Params& p [[buffer(0)]],
                  device uint* stamps [[buffer(1)]],
                  const device float* x [[buffer(2)]],
                  device float* y [[buffer(3)]],
                  uint tid [[thread_position_in_threadgroup]],
                  uint group [[threadgroup_position_in_grid]],
                  uint lane [[thread_index_in_simdgroup]],
                  uint simd [[simdgroup_index_in_threadgroup]],
                  uint threads [[threads_per_threadgroup]]) {{
    if (!begin_group(stamps, group, tid, threads)) return;
    const uint i = group * MR_THREADS + tid;
#line 1 "body"
{body}
    finish_group(stamps, group, tid);
}}
"""


class Probe(shaders.Shader):
    """A kernel from the floats `x` to the floats `y`, in which `i` is the thread's number."""

    def source(self):
        launch = shaders.read("common/launch.h")
        return _TEMPLATE.format(threads=self.threads, launch=launch, **dict(self.macros))


def probe(body, helpers=""):
    return Probe("probe", THREADS, (("body", body), ("helpers", helpers)), "probe[test]")


@functools.cache
def launcher_of(device):
    module = device.replace("-", "_")
    return importlib.import_module(f"metalrnn.backend.launchers.{module}").open_launcher()


def run(launcher, shader, x=None, *, size=None, groups=1, n=0):
    """Launch on `x` and a new `y` of `size` floats, and return `y`."""
    x = np.arange(groups * THREADS) if x is None else x
    size = x.size if size is None else size
    y = launcher.allocate(4 * size)
    buffers = [launcher.upload(x, np.dtype(np.float32)), y]
    launcher.launch(launcher.compile(shader), groups, pack(n), buffers)
    return launcher.read(y, 0, 4 * size).view(np.float32)


COPY = probe("y[i] = x[i] + float(p.n);")
