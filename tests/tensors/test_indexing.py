"""Gathers and scatters: index arrays, masks, joins and `index_add`."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend.preference import SHORT_LAUNCHES, preferring
from tests.tensors.support import (
    assert_bits,
    assert_equal,
    disguised,
    guarded,
    on_device,
    random_bits,
    random_numbers,
    random_shape,
    random_slice,
    types,
)

MASK = np.random.default_rng(1).random((3, 4, 5)) < 0.5
ROWS = np.array([2, -3, 1, 2])
KEYS = [
    ROWS,
    [[0, 1], [2, 0]],
    [],
    np.array(1),
    np.s_[:, ROWS],
    np.s_[..., ROWS, None],
    np.s_[None, 1:, ROWS, ::-2],
    np.s_[1, :, ROWS],
    np.s_[:, 1, ROWS],
    np.s_[:, ROWS, ..., ROWS],
    np.s_[ROWS, :, ROWS],
    np.s_[:, ROWS[:, None], ROWS],
    MASK,
    MASK & False,
    MASK[:, :, 0],
    np.s_[:, MASK[0]],
    np.s_[..., MASK[0, 0]],
    np.s_[np.array([True, False, True]), [3, 0]],
    True,
    np.s_[:, False],
]


def as_tensors(key, device):
    items = key if isinstance(key, tuple) else (key,)
    return tuple(mr.asarray(i, device) if isinstance(i, np.ndarray) else i for i in items)


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_array_indices_read_and_write_as_numpys_do(device, rng, key):
    for given in (key, as_tensors(key, device)):
        storage, twin, tensor, array = guarded(rng, (5, 4, 3), "float32", device)
        tensor, array = tensor.T[::-1], array.T[::-1]
        assert_bits(tensor[given], array[key])
        values = random_bits(rng, array[key].shape, "float32")
        tensor[given], array[key] = disguised(rng, values, device), values
        assert_bits(storage, twin)
        tensor[given] = array[key] = 2.5
        assert_bits(storage, twin)


def test_take_is_exact_for_every_type_axis_and_view(device, rng):
    for dtype in types(device) * 8:
        array = random_bits(rng, random_shape(rng), dtype)
        axis = int(rng.integers(-array.ndim, array.ndim))
        size, index_type = array.shape[axis], rng.choice(["int8", "int16", "int32", "int64"])
        indices = rng.integers(-size, size, random_shape(rng)[:2]).astype(index_type)
        tensor, given = disguised(rng, array, device), disguised(rng, indices, device)
        assert_bits(mr.take(tensor, given, axis=axis), array.take(indices, axis))
        assert_bits(mr.take(tensor, given), array.take(indices))


def test_index_add_sums_duplicates_in_order_as_numpy_does(device, rng):
    for dtype in types(device) * 8:
        shape = random_shape(rng)[:3]
        storage, twin, tensor, array = guarded(rng, shape, dtype, device, random_numbers)
        key = tuple(random_slice(rng, size) for size in shape)
        tensor, array = (tensor[key].T, array[key].T) if array[key].size else (tensor, array)
        axis = int(rng.integers(array.ndim))
        indices = rng.integers(-array.shape[axis], array.shape[axis], random_shape(rng)[:2])
        values = random_numbers(rng, array.take(indices, axis).shape, dtype)
        mr.index_add(tensor, indices, disguised(rng, values, device), axis=axis)
        np.add.at(array, (*[slice(None)] * axis, indices), values)
        assert_equal(storage, twin)


def test_index_add_is_the_backward_of_overlapping_frames(device, rng):
    samples = mr.asarray(np.arange(1000), device)
    frames = mr.as_strided(samples, (59, 64), (16, 1), 0)
    grad_frames = random_numbers(rng, (59, 64), "float32")
    want = np.zeros(1000, np.float32)
    np.add.at(want, np.asarray(frames), grad_frames)
    assert_bits(mr.index_add(mr.zeros(1000, device=device), frames, grad_frames), want)


def test_scatters_read_overlapping_values_and_indices_first(device):
    x = mr.asarray(np.array([3, 2, 1, 0, 0]), device)
    mr.index_add(x, x, x)
    assert x.tolist() == [3, 3, 3, 3, 0]
    x = mr.asarray(np.arange(8), device)
    mr.index_add(x[:4], [1, 1, 0, 3], x[4:])
    x[:4][x[:4] > 6] = x[6:]
    assert x.tolist() == [6, 6, 2, 7, 4, 5, 6, 7]


@pytest.mark.parametrize("bad", [4, -5, 2**32, -(2**63)])
def test_a_bad_index_raises_by_the_next_read_and_writes_nothing(device, bad):
    x = mr.asarray(np.arange(4), device)
    indices = mr.asarray([0, 1] * 300 + [bad, 2], device)
    for use in (
        lambda: mr.take(x, indices),
        lambda: mr.index_add(x, indices, 1),
        lambda: x.__setitem__(indices, 1),
        lambda: x[:, None].__setitem__((indices, indices * 0), 1),
        lambda: mr.index_add(x, [0, bad], 1),
    ):
        for cut in ((), (SHORT_LAUNCHES,)):
            with preferring(*cut), pytest.raises(IndexError, match=f"index {bad} .* size 4"):
                use()
                np.asarray(x + 1)
            assert mr.take(x, [3, 2, 1, 0]).tolist() == [3, 2, 1, 0]


def test_nothing_can_be_taken_from_an_empty_axis(device):
    x = mr.zeros((0, 3), device=device)
    assert mr.take(x, [], axis=0).shape == (0, 3)
    assert mr.index_add(x, [2], 1.0, axis=1).shape == (0, 3)
    with pytest.raises(IndexError):
        np.asarray(mr.take(x, mr.asarray([0], device), axis=0))


@pytest.mark.parametrize("size", [0, 1, 31, 33, 4095, 4096, 4097, 13000])
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_nonzero_keeps_the_order_at_every_size(device, rng, size, share):
    mask = rng.random(size) < share
    (rows,) = mr.nonzero(mr.asarray(mask, device)[::-1])
    assert rows.shape[0].bound == size
    assert_equal(rows, np.flatnonzero(mask[::-1]))


def test_nonzero_takes_any_type_and_rank(device, rng):
    for dtype in types(device):
        array = np.where(MASK, random_bits(rng, MASK.shape, dtype), np.zeros((), dtype))
        if array.dtype.kind == "f":
            array[0, 0, :3] = -0.0, np.nan, np.finfo(dtype).smallest_subnormal
        got = mr.nonzero(disguised(rng, array, device))
        assert got[0].shape[0] is got[2].shape[0]
        assert_equal(mr.stack(got), np.stack(np.nonzero(array)))


def test_joins_are_exact_for_every_type_axis_and_view(device, rng):
    for dtype in types(device) * 5:
        shape = random_shape(rng)
        axis = int(rng.integers(-len(shape), len(shape)))
        arrays = [random_bits(rng, shape, dtype) for _ in range(3)]
        tensors = [disguised(rng, array, device) for array in arrays]
        assert_bits(mr.stack(tensors, axis=axis), np.stack(arrays, axis))
        arrays = [array.take(range(n % shape[axis]), axis) for n, array in enumerate(arrays)]
        tensors = [disguised(rng, array, device) for array in arrays]
        assert_bits(mr.concat(tensors, axis=axis), np.concatenate(arrays, axis))
        assert_bits(mr.concat(tensors, axis=None), np.concatenate(arrays, None))


@pytest.mark.parametrize("pair", [("uint8", "int8"), ("bool", "float16"), ("int32", "float32")])
def test_joins_promote(device, rng, pair):
    first, second = (random_numbers(rng, 5, dtype) for dtype in pair)
    got = mr.concat([mr.asarray(first, device), second])
    assert_equal(got, on_device(np.concatenate([first, second]), device))
