"""Casts, elementwise operations, sums, products and the loss, against NumPy and torch."""

import itertools
import operator

import numpy as np
import pytest
import torch

import metalrnn as mr
from metalrnn.backend.preference import SHORT_SUMS, preferring
from tests.support import assert_close
from tests.tensors.support import (
    assert_bits,
    assert_equal,
    disguised,
    on_device,
    random_bits,
    random_numbers,
    random_shape,
    types,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN and overflow

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor]
SPECIAL = np.array([0, -0.0, 1, -1.5, np.inf, -np.inf, np.nan, -np.nan, 3e38], np.float32)


def check(operation, ours, theirs, device):
    """Our result is NumPy's, or both refuse."""
    try:
        want = np.asarray(operation(*theirs))
    except (TypeError, OverflowError) as error:
        with pytest.raises(OverflowError if isinstance(error, OverflowError) else TypeError):
            operation(*ours)
        return
    got, narrow = np.asarray(operation(*ours)), on_device(want, device)
    if narrow.dtype == want.dtype and (device == "cpu" or operation is not operator.truediv):
        assert_equal(got, want)
    else:  # a GPU has only float32 for this, and may divide with another rounding
        resolution = 2 * np.finfo(narrow.dtype).eps
        np.testing.assert_allclose(got, narrow, rtol=resolution, strict=True)


@pytest.mark.parametrize("operation", ARITHMETIC + COMPARISONS + BITWISE, ids=lambda f: f.__name__)
def test_every_pair_of_types_promotes_and_wraps_as_in_numpy(device, rng, operation):
    for first, second in itertools.product(types(device), repeat=2):
        a, b = random_numbers(rng, (2, 1, 3), first), random_numbers(rng, (4, 3), second)
        check(operation, (disguised(rng, a, device), disguised(rng, b, device)), (a, b), device)


@pytest.mark.parametrize("scalar", [True, 3, -1, 300, 0.1, np.int16(5), np.float32(0.1)], ids=repr)
def test_scalars_on_either_side_act_as_in_numpy(device, rng, scalar):
    operations = [*ARITHMETIC, operator.lt, operator.eq, operator.and_]
    for dtype, operation in itertools.product(types(device), operations):
        array = random_numbers(rng, 6, dtype)
        array[0] = np.asarray(scalar).astype(dtype)
        tensor = mr.asarray(array, device)
        check(operation, (tensor, scalar), (array, scalar), device)
        check(operation, (scalar, tensor), (scalar, array), device)


def test_negation_and_inversion(device, rng):
    for dtype, operation in itertools.product(types(device), (operator.neg, operator.invert)):
        array = random_numbers(rng, (3, 4), dtype)
        check(operation, (disguised(rng, array, device),), (array,), device)


def test_nan_infinity_and_zeros_behave(device):
    tensor = mr.asarray(SPECIAL, device)
    for operation in ARITHMETIC + COMPARISONS:
        check(operation, (tensor[:, None], tensor), (SPECIAL[:, None], SPECIAL), device)
    assert (mr.asarray([1e-45, 0, -1e-45], device) > 0).tolist() == [True, False, False]


def test_neighbouring_large_integers_stay_apart(device):
    x = mr.asarray([2**62, 2**62 + 1], device)
    assert (x == 2**62 + 1).tolist() == [False, True]
    assert int(mr.sum(x - 2**61)) == 2**62 + 1
    assert int(x @ mr.asarray([-1, 1], device)) == 1


def test_casts_between_all_types_are_numpys(device, rng):
    for source, target in itertools.product(types(device), repeat=2):
        array = random_bits(rng, (20, 30), source)
        if array.dtype.kind == "f" and np.dtype(target).kind in "iu":  # only in range is defined
            array = rng.uniform(-100 * (target != "uint8"), 120, (20, 30)).astype(source)
        assert_equal(mr.astype(disguised(rng, array, device), target), array.astype(target))


def test_an_int64_rounds_to_float32_only_once(device):
    array = np.array([2**60 + 2**36 + 1, -(2**60) - 2**36 - 1])
    assert mr.astype(mr.asarray(array, device), "float32").tolist()[0] == 2**60 + 2**37


def test_every_float16_and_every_tie_between_two_converts_exactly(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    assert_equal(mr.astype(mr.asarray(halves, device), "float32"), halves.astype(np.float32))
    for wide in types(device)[7:]:
        steps = np.append(halves[:0x7C00].astype(wide), np.asarray(65536, wide))
        ties = (steps[1:] + steps[:-1]) / 2
        near = np.stack([-ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        assert_bits(mr.astype(mr.asarray(near, device), "float16"), near.astype(np.float16))


def test_where_moves_bits_and_promotes(device, rng):
    mask = rng.random((5, 1)) < 0.5
    flags = mr.asarray(mask, device)
    for dtype in types(device):
        a, b = random_bits(rng, (5, 40), dtype), random_bits(rng, 40, dtype)
        assert_bits(mr.where(flags, disguised(rng, a, device), b), np.where(mask, a, b))
    small = random_bits(rng, 4, "int8")
    assert_equal(mr.where(flags, small, np.uint8(200)), np.where(mask, small, np.uint8(200)))
    assert_equal(mr.where(flags, 1.0, 0), np.where(mask, 1, 0).astype(np.float32))


def test_in_place_results_keep_the_destinations_type(device):
    x = mr.asarray(np.array([100, -100], np.int8), device)
    x += np.array([100, 1000], np.int16)
    assert_equal(x, np.array([200, 900]).astype(np.int8))
    with pytest.raises(TypeError, match="in place"):
        x /= 2
    x @= np.eye(2, dtype=np.int8)[::-1]
    assert_equal(x, np.array([900, 200]).astype(np.int8))


@pytest.mark.parametrize("cut", [(), (SHORT_SUMS,)])
def test_sums_and_means_over_any_axes(device, rng, cut):
    for dtype in types(device) * 6:
        array = random_numbers(rng, random_shape(rng), dtype)
        axis = tuple(i for i in range(-array.ndim, 0) if rng.random() < 0.6)
        options = {"axis": None if rng.random() < 0.2 else axis, "keepdims": rng.random() < 0.5}
        tensor = disguised(rng, array, device)
        with preferring(*cut):
            total, mean = mr.sum(tensor, **options), mr.mean(tensor, **options)
        assert mean.dtype == on_device(array.mean(), device).dtype
        tolerance = 1e-3 if dtype == "float16" else 1e-5
        wide, scale = array.astype(np.float64), np.abs(array.astype(np.float64)).max()
        np.testing.assert_allclose(mean, wide.mean(**options), tolerance, 1e-6 * scale)
        if array.dtype.kind == "f":
            assert total.dtype == dtype
            np.testing.assert_allclose(total, wide.sum(**options), tolerance, 1e-5)
        else:
            assert_equal(total, array.sum(**options, dtype=np.int64))


def test_long_sums_stay_accurate(device):
    tenths = mr.broadcast_to(mr.asarray(0.1, device), (150_001, 2))
    assert_close(mr.mean(tenths * 10, axis=0), [1, 1])
    assert_close(mr.sum(tenths), 30000.2)
    assert float(mr.mean(mr.full(5000, 100, "float16", device))) == 100
    assert int(mr.sum(mr.full(300, 1, "int64", device), dtype="int8")) == 44


def test_long_matrix_products_stay_accurate(device, rng):
    """Terms that repeat round the same way, so their errors add up."""
    a = rng.integers(0, 2, (3, 150_001)).astype(np.float32)
    b = np.tile(np.float32([0.1, 3.3694773]), (150_001, 1))
    assert_close(mr.asarray(a, device) @ mr.asarray(b, device), a.astype(np.float64) @ b)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,)],
        [(3, 5), (5,)],
        [(5,), (2, 5, 4)],
        [(33, 70), (70, 41)],
        [(2, 3, 5), (5, 4)],
        [(2, 1, 3, 5), (4, 5, 6)],
        [(2, 600), (600, 1)],
        [(2, 3, 2051), (2051, 4)],
        [(3, 0), (0, 4)],
        [(0, 3), (3, 4)],
    ],
    ids=str,
)
def test_matrix_products_of_any_views(device, rng, shapes):
    for pair in [("float32",) * 2, ("int8", "float32"), ("int16",) * 2, ("bool",) * 2]:
        a, b = (random_numbers(rng, *both) for both in zip(shapes, pair, strict=True))
        got = disguised(rng, a, device) @ disguised(rng, b, device)
        assert got.dtype == (a @ b).dtype
        if got.dtype.kind == "f":
            assert_close(got, a.astype(np.float64) @ b)
        else:
            assert_equal(got, a @ b)


@pytest.mark.parametrize("shapes", [[(1, 24577, 1, 1), (24577, 1, 2)], [(70, 3, 5), (5, 4)]])
def test_a_batch_of_many_tiny_matrices_does_not_take_a_tile_each(gpu, rng, shapes):
    a, b = (random_numbers(rng, shape, "float32") for shape in shapes)
    with mr.profile() as profile:
        got = mr.asarray(a, gpu) @ mr.asarray(b, gpu)
    assert_close(got, a.astype(np.float64) @ b)
    assert not any(kernel.startswith("matmul") for _, kernel in profile.kernels)


def test_activations_and_their_gradients_match_torch(device, rng):
    values = np.append(rng.standard_normal(50) * 3, [0, 1e-6, 50, -50, 200, -200, np.inf, -np.inf])
    grad = rng.standard_normal(len(values))
    x = disguised(rng, values.astype(np.float32), device)
    for forward, backward, peer in (
        (mr.sigmoid, mr.sigmoid_backward, torch.sigmoid),
        (mr.tanh, mr.tanh_backward, torch.tanh),
    ):
        leaf = torch.tensor(values, requires_grad=True)
        want = peer(leaf)
        want.backward(torch.tensor(grad))
        assert_close(forward(x), want.detach().numpy())
        assert_close(backward(grad.astype(np.float32), forward(x)), leaf.grad.numpy())
        assert np.isnan(float(forward(mr.asarray(np.nan, device))))


@pytest.mark.parametrize("label_type", ["float32", "bool", "int64"])
def test_cross_entropy_matches_torch_even_when_saturated(device, rng, label_type):
    p = np.append(rng.random(20), [0, 0, 1, 1]).astype(np.float32).reshape(6, 4)
    target = np.append(rng.random(20) * 1.5 % 1.0, [0, 1, 0, 1]).astype(label_type).reshape(6, 4)
    leaf = torch.tensor(p, requires_grad=True)
    want = torch.nn.functional.binary_cross_entropy(leaf, torch.tensor(target).float())
    want.backward()
    ours = disguised(rng, p, device), disguised(rng, target, device)
    assert_close(mr.binary_cross_entropy(*ours), want.item())
    gradient = mr.binary_cross_entropy_backward(*ours)
    np.testing.assert_allclose(gradient, leaf.grad.numpy(), rtol=1e-5, strict=True)


@pytest.mark.parametrize("p", [np.nan, -0.5, 1.5])
def test_cross_entropy_of_what_is_no_probability_is_nan(device, p):
    x = mr.asarray([0.5, p], device)
    assert np.isnan(float(mr.binary_cross_entropy(x, 1)))
    assert_equal(mr.binary_cross_entropy_backward(x, 1), np.array([-1, np.nan], np.float32))


def test_lists_of_floats_keep_their_precision_beside_float64():
    x = mr.ones(1, "float64", "cpu")
    results = x * [0.1], x @ [0.1], mr.concat([x, [0.1]])[1], mr.index_add(x * 0, [0], [0.1])
    assert [result.item() for result in results] == [0.1] * 4
