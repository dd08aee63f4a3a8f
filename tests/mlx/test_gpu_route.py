"""The graphs that go to MLX's GPU, and the check before its first use."""

import functools

import mlx.core as mx
import numpy as np
import pytest
from mlx.core import eval as evaluate

import metalrnn as mr
import metalrnn.mlx as mm
from metalrnn._tools.bench.mlx_graphs import primitives_of
from metalrnn.backend import selfcheck
from metalrnn.backend.preference import preferring
from metalrnn.mlx import _emulator, _gpu, _routes
from tests.mlx.support import (
    I,
    assert_trees_close,
    kernels,
    normal,
    pure,
    random_arguments,
    twins,
    with_gradients,
)
from tests.mlx.test_transforms import transformed


def graph(H, T, order="grad", dtype=mx.float32, **options):
    """On the real `mx.fast.metal_kernel`, which cannot be evaluated without a GPU."""
    layer = mm.LSTM(I, H)
    layer.set_dtype(dtype)
    function = transformed(order, pure(layer, functools.partial(layer, **options)))
    arguments = layer.parameters(), normal(2, T, I), normal(2, H)
    evaluate(arguments)
    with preferring():
        return primitives_of(lambda: function(*arguments))[0]


@pytest.mark.parametrize("H", [5, 100, 256])
def test_up_to_256_units_the_graph_does_not_grow_with_time(H):
    options = {"lengths": mx.array([3, 2]), "reverse": True}
    assert graph(H, 10, **options) == graph(H, 5000, **options)
    assert (graph(H, 10, "")["CustomKernel"], graph(H, 10)["CustomKernel"]) == (2, 6)


@pytest.mark.parametrize(
    ("order", "launches"),
    [
        *((order, 2) for order in ("compile", "vmap", "compile vmap", "vmap compile")),
        *((order, 6) for order in ("compile grad", "grad compile", "grad vmap")),
        ("compile grad checkpoint vmap", 8),
        ("compile vmap grad", 12),
        ("vmap_weights", 4),
    ],
)
def test_under_transforms_the_graph_has_kernels_and_no_loop(order, launches):
    nodes = graph(5, 10, order)
    assert nodes["CustomKernel"] == launches
    assert nodes.keys().isdisjoint({"Matmul", "AddMM"})


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
def test_half_precision_weights_get_no_widened_copy(dtype):
    assert graph(5, 10, "", dtype) == graph(5, 10, "")


def test_nothing_is_evaluated(monkeypatch):
    for name in "eval", "async_eval":
        monkeypatch.setattr(mx, name, None)
    assert graph(5, 10, lengths=mx.array([3, 2]))["CustomKernel"] == 6


def test_a_large_layer_takes_a_launch_a_step_and_memory_in_proportion(monkeypatch):
    floats, make = [], _gpu.metal_kernel

    def counting(shader):
        def kernel(**call):
            floats.append(sum(size for (size,) in call["output_shapes"]))
            return make(shader)(**call)

        return kernel

    def total(T):
        floats.clear()
        assert graph(257, T)["CustomKernel"] == len(floats) == 2 * T + 6
        return sum(floats)

    monkeypatch.setattr(_gpu, "metal_kernel", counting)
    assert total(300) - total(200) <= 1.1 * (total(200) - total(100))
    assert graph(257, 10)["Contiguous"] == graph(257, 30)["Contiguous"] > 0


def test_the_emulator_poisons_outputs_and_guards_inputs():
    def run(body, given=None):
        header = "[[max_total_threads_per_threadgroup(32)]]\n"
        source = f"const uint i = thread_index_in_threadgroup; if (i < 4) {body};"
        return _emulator.launch(
            mx.fast.metal_kernel("probe", ["a"], ["b"], source, header),
            inputs=[mx.arange(8.0) if given is None else given],
            output_shapes=[(5,)],
            output_dtypes=[mx.float32],
            grid=(32, 1, 1),
            threadgroup=(32, 1, 1),
        )[0]

    np.testing.assert_array_equal(run("b[i] = a[i]"), [0, 1, 2, 3, np.nan])
    with pytest.raises(mr.DeviceError, match="uninitialised read"):
        run("b[i] += a[i]")
    with pytest.raises(mr.DeviceError, match="read-only"):
        run("((device float*)a)[i] = 1")
    with pytest.raises(mr.DeviceError, match="constant address space"):
        run("b[i] = a[i]", mx.arange(7.0))


@pytest.fixture
def default_gpu(monkeypatch, tmp_path):
    """Makes the emulator MLX's default GPU, not yet checked. Gives what to do to its results."""
    faults = []

    def launch(kernel, **call):
        return functools.reduce(lambda r, fault: fault(r), faults, _emulator.launch(kernel, **call))

    device = _gpu.MlxDevice("mlx", str(tmp_path), 2**30, launch)
    monkeypatch.setattr(_gpu, "open_gpu", lambda: device)
    monkeypatch.setattr(mx, "default_device", lambda: mx.gpu)
    monkeypatch.setattr(selfcheck, "_SPECS", selfcheck._SPECS[:1])
    for name in "gpu_route", "_default_gpu", "gpu_failure":
        monkeypatch.setattr(_routes, name, functools.cache(getattr(_routes, name).__wrapped__))
    return faults


def test_the_default_gpu_is_used_after_its_self_check(default_gpu):
    (theirs, ours), arguments = twins("lstm", None), random_arguments("lstm")
    with mr.profile() as first:
        assert_trees_close(ours(*arguments), theirs(*arguments))
    with mr.profile() as second:
        ours(*arguments)
    assert first.launches > second.launches == 2
    assert {device for device, _ in second.kernels} == {"mlx"}


def refuse(results):
    raise RuntimeError("Unable to build metal library")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda results: [r * 1.01 for r in results], "LSTM's y is off by"),
        (refuse, "Unable to build"),
    ],
    ids=["wrong", "refused"],
)
def test_a_gpu_that_fails_is_left_with_one_warning_or_refused_by_name(default_gpu, fault, cause):
    default_gpu.append(fault)
    (theirs, ours), arguments = twins("lstm", None), random_arguments("lstm")
    with pytest.warns(RuntimeWarning, match=f"MLX's own operations.*{cause}") as warned:
        ours(*arguments)
        with mr.profile() as profile:
            assert_trees_close(with_gradients(ours, arguments), with_gradients(theirs, arguments))
    assert (len(warned), profile.launches) == (1, 0)
    with pytest.raises(mr.DeviceError, match=cause):
        mm.convert(theirs, "gpu")(*arguments)


def test_an_optional_variant_is_checked_before_it_is_chosen(gpu_backend):
    theirs, ours = twins("lstm", gpu_backend)
    arguments = random_arguments("lstm")
    with preferring(*kernels("resident")[:2]), mr.profile() as profile:
        assert_trees_close(ours(*arguments), theirs(*arguments))
    (loop,) = (name for _, name in profile.kernels if name.startswith("forward"))
    checked = _routes.gpu_route(gpu_backend).device.chooser._failures
    assert {shader.name: cause for shader, cause in checked.items()}[loop] is None
