"""The CPU's peak rate of float32 multiply-adds, on registers alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from metalrnn.backend.cpu.threads import get_num_threads

_CHAINS = 12  # independent sums: enough to hide the latency, and few enough to stay in registers
_STEPS = 1 << 17
_WINDOWS, _WINDOW_SECONDS = 40, 0.02


def peak_flops() -> float:
    """The best of some short windows with all threads busy, at the better vector width."""
    threads = get_num_threads()
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for lanes in (8, 16):
            spin = _compile(lanes)
            for _ in range(_WINDOWS):
                start = time.perf_counter()
                deadlines = [start + _WINDOW_SECONDS] * threads
                calls = sum(pool.map(_repeat, [spin] * threads, deadlines))
                rates.append(calls * 2 * _STEPS * _CHAINS * lanes / (time.perf_counter() - start))
    return max(rates)


def _repeat(spin: Any, deadline: float) -> int:
    calls = 0
    while time.perf_counter() < deadline:
        spin(_STEPS)
        calls += 1
    return calls


def _compile(lanes: int) -> Any:
    vector = ir.VectorType(ir.FloatType(), lanes)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(vector, [vector] * 3)
        fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{lanes}f32")
        # Every lane starts from its own value, so that the compiler can merge none of them.
        starts = [[float(1 + n * lanes + lane) for lane in range(lanes)] for n in range(_CHAINS)]
        chains = [cgutils.alloca_once_value(builder, vector(start)) for start in starts]
        with cgutils.for_range(builder, arguments[0]):
            for chain in chains:
                value = builder.load(chain)
                builder.store(builder.call(fma, [value, vector([1e-6] * lanes), value]), chain)
        total = ir.FloatType()(0)
        for chain in chains:
            for lane in range(lanes):
                element = builder.extract_element(builder.load(chain), ir.IntType(32)(lane))
                total = builder.fadd(total, element)
        return total

    multiply_adds = intrinsic(lambda context, steps: (numba.float32(numba.int64), emit))
    return numba.njit("float32(int64)", nogil=True)(lambda steps: multiply_adds(steps))
