"""Every variant gives the reference's results, and cutting work up changes no bit."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend import cells, registry
from metalrnn.backend.gpu import catalog, gemm
from metalrnn.backend.gpu.gemm import FLOAT32
from metalrnn.backend.gpu.rnn import loops, trial
from metalrnn.backend.preference import SHORT_LAUNCHES, SHORT_SUMS, preferring
from tests.support import (
    KINDS,
    assert_close,
    assert_same_bits,
    check_against_reference,
    random_case,
    run,
)


def named(*prefixes):
    shaders = [
        shader
        for shader in [*gemm.variants(), *catalog.recurrent_variants()]
        # tests/layers/test_narrow_weights.py has the loops that cannot read float32
        if shader.entry.startswith(prefixes) and "NARROW" not in dict(shader.macros)
    ]
    return pytest.mark.parametrize("shader", shaders, ids=lambda shader: shader.name)


def module_for(cell, I, H, gpu, **options):
    kind = KINDS[cell.name.removeprefix("rnn_")]
    return kind(I, H, bidirectional=True, device=gpu, seed=1, **options)


def ragged(rng, T, B):
    lengths = rng.integers(0, T + 1, B)
    lengths[0] = T
    return {"lengths": lengths, "resets": rng.random((T, B)) < 0.2}


@named("forward", "backward", "rnn")
def test_a_variant_matches_the_reference_however_it_is_cut(gpu, rng, shader):
    cell = cells.BY_NAME[dict(shader.macros).get("CELL", "lstm")]
    spec, T, B = trial.smallest_full_use(shader, cell)
    module = module_for(spec.cell, spec.input_size, spec.hidden_size, gpu)
    steps, names = ragged(rng, T, B), trial.with_variant(shader, spec.cell)
    with preferring(*names), mr.profile() as whole:
        results = check_against_reference(module, T, B, **steps)
    with preferring(*names, SHORT_LAUNCHES), mr.profile() as cut:
        assert_same_bits(check_against_reference(module, T, B, **steps), results)
    assert 0 < whole.kernels[gpu, shader.name] < cut.kernels[gpu, shader.name]


@pytest.mark.parametrize("shape", range(len(loops.TILED) + len(loops.SPREAD["forward"])))
def test_each_portable_loop_projects(gpu, rng, shape):
    names = [loops.shaders(which, cells.LSTM)[shape].name for which in ("forward", "backward")]
    module = module_for(cells.LSTM, 6, 21, gpu, proj_size=10)
    with preferring(*names):
        results = check_against_reference(module, 5, 11, **(steps := ragged(rng, 5, 11)))
    with preferring(*names, SHORT_LAUNCHES):
        assert_same_bits(run(module, **random_case(module, 5, 11), **steps), results)


def test_the_tiled_loops_take_several_bands_of_columns(gpu):
    with preferring(*trial.plainest(cells.LSTM)):
        check_against_reference(mr.LSTM(3, 1031, device=gpu, seed=1), T=2, B=1)


@pytest.mark.parametrize("shape", range(len(loops.SPREAD["forward"])))
def test_each_spread_loop_takes_several_trips_and_tiles(gpu, shape):
    """At this size each variant has threads that refill the operands that they load ahead."""
    index = len(loops.TILED) + shape
    names = [loops.shaders(which, cells.LSTM)[index].name for which in ("forward", "backward")]
    B = loops.SPREAD["forward"][shape].rows * loops.SPREAD["forward"][shape].down + 1
    with preferring(*names):
        check_against_reference(mr.LSTM(3, 269, device=gpu, seed=1), T=2, B=B)


@named("rnn")
@pytest.mark.parametrize("cell", [cells.GRU, cells.RNN_TANH], ids=repr)
def test_the_products_take_slots_that_are_no_gates_and_rows_of_part_quads(gpu, rng, shader, cell):
    with preferring(shader.name):
        check_against_reference(module_for(cell, 70, 37, gpu), 7, 10, **ragged(rng, 7, 10))


@named("rnn_gradients")
def test_weight_gradients_add_up_over_splits_and_rounds(gpu, rng, shader):
    module, steps = module_for(cells.LSTM, 5, 6, gpu, proj_size=3), ragged(rng, 61, 19)
    with preferring(shader.name, SHORT_SUMS):
        results = check_against_reference(module, 61, 19, **steps)
    with preferring(shader.name, SHORT_SUMS, SHORT_LAUNCHES):
        assert_same_bits(run(module, **random_case(module, 61, 19), **steps), results)


def test_equal_terms_do_not_pile_up_rounding_errors(gpu):
    """In one running sum, each of these 18,000 would be rounded the same way."""
    module, T, B = mr.GRU(1, 1, device=gpu, seed=1), 300, 60
    constant = {"x": np.full((T, B, 1), 0.7, "f"), "grad_y": np.full((T, B, 1), 0.3, "f")}
    check_against_reference(module, T, B, **constant, h0=np.full((1, B, 1), 0.1, "f"))


@named("matmul")
@pytest.mark.parametrize("cuts", [(), (SHORT_SUMS, SHORT_LAUNCHES)])
def test_a_product_takes_batches_and_any_strides(gpu, rng, shader, cuts):
    device = registry.get(gpu)
    a, b = rng.standard_normal((2, 141, 72)), rng.standard_normal((2, 135, 70))
    left, right = device.upload(a, FLOAT32), device.upload(b, FLOAT32)
    guarded = device.upload(np.full((4, 141, 135), 7.0), FLOAT32)
    with preferring(shader.name, *cuts):
        gemm.matmul(device, guarded[1:3], left[:, :, :70], right[:, ::-1].swapaxes(1, 2))
    want = np.full((4, 141, 135), 7.0)
    want[1:3] = a[:, :, :70] @ b[:, ::-1].swapaxes(1, 2)
    assert_close(device.download(guarded), want)


def test_a_product_of_no_terms_is_zero(gpu):
    device = registry.get(gpu)
    out = device.upload(np.ones((3, 5)), FLOAT32)
    gemm.matmul(device, out, device.empty((3, 0), FLOAT32), device.empty((0, 5), FLOAT32))
    np.testing.assert_array_equal(device.download(out), np.zeros((3, 5)))
