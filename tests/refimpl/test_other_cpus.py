"""The micro-kernels compile to tight code for CPUs that are not at hand. Nothing here runs it."""

import re

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from metalrnn.backend import cells
from metalrnn.backend.cpu.machine import cell_routines
from metalrnn.refimpl.tuned.vector import matrix
from metalrnn.refimpl.tuned.vector.code import Routine, Target, target_for

APPLE = "arm64-apple-macosx13.0.0", "apple-m1"
APPLE_FEATURES = "+fp-armv8,+neon"
LANES = {4: "4s", 8: "2d"}


def assembly(routine, target, triple, cpu):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    source = ir.Module()
    source.triple, source.data_layout = triple, str(machine.target_data)
    routine.define(source, target)
    module = llvm.parse_assembly(str(source))
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


def inner_loops(text):
    """The instructions of each basic block that branches to itself."""
    blocks = re.split(r"^\.?(LBB\w+):", text, flags=re.MULTILINE)[1:]
    loops = [
        re.match(rf"(.*?)\s(b\.\w+|cbn?z|j\w+)\s[^\n]*{label}\b", body, flags=re.DOTALL)
        for label, body in zip(blocks[::2], blocks[1::2], strict=True)
    ]
    return [loop[1] for loop in loops if loop]


def busiest_loop(routine, target, machine, fma):
    loop = max(inner_loops(assembly(routine, target, *machine)), key=lambda t: t.count(fma))
    return loop, loop.count(fma)


@pytest.mark.parametrize("itemsize", [4, 8])
def test_tiles_for_apple_silicon_use_vector_fmas_and_spill_nothing(itemsize):
    target = target_for(APPLE_FEATURES, itemsize)
    for routine in matrix.tiles(target):
        rows, vectors = routine.constants
        loop, fmas = busiest_loop(routine, target, APPLE, f"fmla.{LANES[itemsize]}")
        assert fmas and fmas % (2 * rows * vectors) == 0, loop  # two registers a vector
        assert not re.search(r"\b(sp|x29|st[rp]|fmul\S*|fmadd)\b", loop), loop


@pytest.mark.parametrize(
    ("weights", "widening"), [("float16", "fcvtl"), ("bfloat16", "shll"), ("int8", "scvtf.4s")]
)
def test_narrow_weights_on_apple_silicon_are_widened_once_and_spill_nothing(weights, widening):
    target = target_for(APPLE_FEATURES, 4)._replace(weights=weights)
    for rows, routine in [
        *((shape[0], Routine(matrix.tile, shape)) for shape in [(1, 4), (2, 4), (6, 2)]),
        (1, Routine(matrix.dots)),
    ]:
        loop, fmas = busiest_loop(routine, target, APPLE, "fmla.4s")
        assert 0 < fmas == rows * loop.count(widening), loop
        assert not re.search(r"\b(sp|x29|st[rp]|bl|fmul\S*)\b", loop), loop


def test_a_tile_that_is_too_large_is_seen_to_spill():
    routine = Routine(matrix.tile, (6, 4))
    loop, _ = busiest_loop(routine, target_for(APPLE_FEATURES, 4), APPLE, "fmla.4s")
    assert re.search(r"\bsp\b", loop)


@pytest.mark.parametrize(
    "routine",
    [
        Routine(matrix.dots),
        *(r for cell in (cells.LSTM, cells.GRU) for r in cell_routines(cell)[::2]),
        cell_routines(cells.RNN_TANH)[0],
    ],
    ids=lambda routine: routine.emit.__name__,
)
def test_other_routines_for_apple_silicon_use_vector_fmas_and_spill_nothing(routine):
    loop, fmas = busiest_loop(routine, target_for(APPLE_FEATURES, 4), APPLE, "fmla.4s")
    assert fmas >= 8 and not re.search(r"\b(sp|x29|bl)\b", loop), loop


@pytest.mark.parametrize(
    ("cpu", "features", "register"),
    [("haswell", "+sse2,+avx,+avx2,-avx512f", "ymm"), ("skylake-avx512", "+avx,+avx512f", "zmm")],
)
def test_the_largest_tile_for_x86_fills_its_registers_and_spills_nothing(cpu, features, register):
    target = target_for(features, 4)
    routine = Routine(matrix.tile, (matrix.TILE_ROWS, target.tile_vectors))
    loop, fmas = busiest_loop(routine, target, ("x86_64-unknown-linux-gnu", cpu), "vfmadd")
    assert fmas and fmas % (6 * target.tile_vectors) == 0
    assert register in loop and "rsp" not in loop, loop


def test_a_cpu_without_avx_gets_narrow_vectors():
    assert target_for("+sse2,-avx,-avx512f", 4) == Target(4, 16, 2, 4)
