"""Bounded sizes pass through every operation, and their padding reaches no result."""

import contextlib
import operator

import numpy as np
import pytest

import metalrnn as mr
from tests.support import assert_close
from tests.tensors.support import (
    assert_bits,
    assert_equal,
    bounded,
    new_dim,
    random_bits,
    random_numbers,
    random_shape,
    random_views,
)


@contextlib.contextmanager
def no_readback():
    with mr.profile() as counts:
        yield counts
    assert counts.readbacks == 0


def test_a_dim_shows_its_bound_and_is_read_only_on_request(device):
    with no_readback():
        (rows,) = mr.nonzero(mr.asarray(np.arange(80) != 17, device))
        n = mr.take(mr.zeros((80, 3), device=device), rows, axis=0).shape[0]
        assert isinstance(n, mr.Dim)
        assert (str(n), n.bound, str(rows.shape)) == ("<=80", 80, "(<=80,)")
        assert n == n and rows.shape == (n,)
    with mr.profile() as counts:
        assert int(n) == 79
    assert counts.readbacks == 1
    assert n == 79 and n != 80 and n < 80 and len(rows) == 79
    assert {79: "found"}[n] == "found"


# Each runs on tensors with `mr` and on arrays with `np`: x is (n, 3), and y is (3, m).
PROGRAMS = {
    "broadcast": lambda xp, x, y: x[:, :1] * y[:1] + 1,
    "compare": lambda xp, x, y: xp.where((x > 0) & ~(x > 1), x, x[:, :1]),
    "transpose": lambda xp, x, y: xp.tanh(x.T).copy(),
    "cast": lambda xp, x, y: xp.astype(x * 10, "int16"),
    "sum": lambda xp, x, y: xp.sum(x, axis=0),
    "sum of rows": lambda xp, x, y: xp.sum(x, axis=1, keepdims=True),
    "sum over two": lambda xp, x, y: xp.sum(x @ y),
    "mean": lambda xp, x, y: xp.mean(x, axis=0),
    "mean over two": lambda xp, x, y: xp.mean(x[:, :, None] * y),
    "divide by size": lambda xp, x, y: x / x.shape[0],
    "inner product": lambda xp, x, y: x.T @ x,
    "vector product": lambda xp, x, y: x[:, 0] @ (x @ y),
    "batched product": lambda xp, x, y: x[:, :, None] @ x[:, None],
    "stack": lambda xp, x, y: xp.stack([x, -x], axis=0),
    "join columns": lambda xp, x, y: xp.concat([x, xp.ones((x.shape[0], 1))], axis=1),
    "join rows": lambda xp, x, y: xp.concat([x, xp.ones((2, 3)), y.T, x[::-1]], axis=0),
    "join twice": lambda xp, x, y: xp.concat([x, y.T]) - xp.concat([y.T, x]),
    "take columns": lambda xp, x, y: xp.take(x, [2, 0], axis=1),
    "mask again": lambda xp, x, y: x[~(x[:, 0] < 0)],
    "mask all": lambda xp, x, y: (x @ y)[~(x @ y < 0)],
    "nonzero": lambda xp, x, y: xp.stack(xp.nonzero(x @ y)),
    "index by nonzero": lambda xp, x, y: y[xp.nonzero(y > 0)],
    "slices": lambda xp, x, y: x[1::2] + x[1::2] * 2,
    "flip": lambda xp, x, y: xp.flip(x, axis=0) - x,
    "tail": lambda xp, x, y: xp.sum(x[-2:], axis=0),
    "split": lambda xp, x, y: xp.reshape(xp.concat([x, x], axis=1), (-1, 2, 3)) + x[:, None],
    "flatten and back": lambda xp, x, y: xp.reshape(xp.reshape(x, -1) * 2, (-1, 3)) + x,
    "flatten columns": lambda xp, x, y: xp.reshape(x @ y, -1),
    "redeal": lambda xp, x, y: xp.reshape(x, (3, x.shape[0])) + x.T,
    "repeat": lambda xp, x, y: xp.sum(xp.broadcast_to(xp.ones(3), x.shape), axis=0),
}


class _OnDevice:
    """`metalrnn`, with `ones` on one device."""

    def __init__(self, device):
        self.ones = lambda shape: mr.ones(shape, device=device)

    def __getattr__(self, name):
        return getattr(mr, name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the mean of nothing
@pytest.mark.parametrize("name", PROGRAMS)
def test_operations_count_the_real_elements_and_read_nothing_back(device, rng, name):
    for rows, columns in [(5, 2), (7, 4), (1, 1), (0, 3)]:
        x, y = (
            random_numbers(rng, (rows, 3), "float32"),
            random_numbers(rng, (3, columns), "float32"),
        )
        n, m = new_dim(rows, 7, device), new_dim(columns, 4, device)
        with no_readback():
            tensors = bounded(x, {0: n}, device), bounded(y, {1: m}, device)
            got = PROGRAMS[name](_OnDevice(device), *tensors)
        want = PROGRAMS[name](np, x, y)
        assert np.asarray(got).shape == want.shape
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def test_a_dim_keeps_its_identity(device):
    n = new_dim(3, 5, device)
    x = mr.ones((n, 2), device=device)
    results = [
        x.T.T,
        x[:],
        x[0:99],
        x[::-1],
        mr.ones((1, 2), device=device) + x,
        x @ mr.ones((2, 4), device=device),
        mr.sigmoid_backward(1.0, mr.sigmoid(x)),
        mr.binary_cross_entropy_backward(x, 0),
        mr.mean(x, axis=1),
        mr.stack([x, x], axis=1),
        mr.reshape(x, (-1, 1, 2)),
        mr.as_strided(mr.zeros(6, device=device), (n, 2), (1, 1), 0),
        x + np.ones((3, 2), np.float32),
    ]
    assert all(result.shape[0] is n for result in results)


def test_random_views_of_bounded_axes_read_and_write_only_real_elements(device, rng):
    for _ in range(120):
        room = random_shape(rng)[:3]
        twin = random_bits(rng, room, "float32")
        storage = mr.asarray(twin, device)
        real = [int(rng.integers(size + 1)) for size in room]
        dims = [new_dim(n, size, device) for n, size in zip(real, room, strict=True)]
        picks = rng.random(len(room)) < 0.7
        tensor = storage[tuple(slice(d if p else None) for d, p in zip(dims, picks, strict=True))]
        array = twin[tuple(slice(n if p else None) for n, p in zip(real, picks, strict=True))]
        with no_readback() as counts:
            tensor, array = random_views(rng, tensor, array, broadcasts=False)
            assert counts.launches == 0
            copy = tensor.copy()
        assert_bits(tensor, array)
        assert_bits(copy, array)
        values = random_bits(rng, array.shape, "float32")
        tensor[...], array[...] = values, values
        assert_bits(storage, twin)
        with no_readback():
            tensor[...] = array[...] = 2
            tensor *= tensor
            array *= array
        assert_bits(storage, twin)


def test_bounded_writes_read_an_overlapping_source_first(device):
    storage = mr.asarray(np.arange(6), device)
    x = storage[: new_dim(4, 6, device)]
    x[...] = x[::-1]
    x[::-1] += x
    x[1:] = x[:-1] + mr.asarray([1, 2, 3], device)
    x[1:] = x[:-1]
    assert storage.tolist() == [3, 3, 4, 5, 4, 5]


def test_bounded_indices_scatter_only_their_real_elements(device, rng):
    n = new_dim(3, 6, device)
    indices, values = np.array([1, 3, 1]), random_numbers(rng, (3, 2), "float32")
    table, want = mr.zeros((4, 2), device=device), np.zeros((4, 2), np.float32)
    with no_readback():
        mr.index_add(table, bounded(indices, {0: n}, device), bounded(values, {0: n}, device))
        table[table[:, 0] == 0] = 7
    np.add.at(want, indices, values)
    want[[0, 2]] = 7
    assert_equal(table, want)


def test_scatters_into_a_bounded_view_leave_its_padding_alone(device):
    storage = mr.zeros((3, 4), "int32", device)
    x = storage[:, : new_dim(2, 4, device)]
    mr.index_add(x, [2, 2], 1)
    mr.index_add(x, [-1], 5, axis=1)
    x[x == 0] = 9
    assert storage.tolist() == [[9, 5, 0, 0], [9, 5, 0, 0], [2, 7, 0, 0]]


def test_an_index_in_the_padding_is_out_of_range(device):
    storage = mr.asarray(np.arange(6), device)
    x = storage[: new_dim(4, 6, device)]
    assert (int(x[-1]), mr.take(x, [-4, 3]).tolist(), list(map(int, x))) == (
        3,
        [0, 3],
        [0, 1, 2, 3],
    )
    for use in (
        lambda: x[4],
        lambda: x[-5] + 1,
        lambda: mr.take(x, [4]),
        lambda: mr.index_add(x, [0, 5], 1),
        lambda: x.__setitem__(4, 9) or x,
        lambda: x[6],
    ):
        with pytest.raises(IndexError, match="out of range"):
            np.asarray(use())
        assert storage.tolist() == [0, 1, 2, 3, 4, 5]


MIXES = [
    operator.add,
    operator.iadd,
    operator.matmul,
    lambda a, b: a.__setitem__(..., b),
    lambda a, b: a[b > 0],
    lambda a, b: mr.stack([a, b]),
    lambda a, b: mr.where(a > 0, a, b),
    lambda a, b: mr.broadcast_to(b, a.shape),
    lambda a, b: mr.reshape(b, a.shape),
    lambda a, b: mr.index_add(a, mr.astype(a, "int32"), b),
    mr.sigmoid_backward,
    mr.binary_cross_entropy,
]


@pytest.mark.parametrize("mix", MIXES, ids=range(len(MIXES)))
def test_mixing_sizes_that_differ_prints_both(device, mix):
    a = mr.ones(new_dim(79, 80, device), device=device)
    for other, text in [(new_dim(78, 80, device), "78"), (new_dim(1, 80, device), "1"), (80, "80")]:
        with pytest.raises(ValueError) as error:
            mix(a, mr.ones(other, device=device))
        assert all(part in str(error.value) for part in ("<=80", "(79,)", f"({text},)"))
    assert float(mr.sum(a)) == 79


@pytest.mark.parametrize("mix", MIXES, ids=range(len(MIXES)))
def test_equal_sizes_mix_whatever_their_bounds(device, rng, mix):
    first, second = rng.random((2, 5), np.float32)
    plain = mr.asarray(first, device)
    result = mix(plain, mr.asarray(second, device))
    want = np.asarray(plain if result is None else result)
    for bounds in [(7, 7), (6, 9), (9, 6), (7, None), (None, 7)]:
        a, b = (
            bounded(array, {0: new_dim(5, limit, device)} if limit else {}, device)
            for array, limit in zip((first, second), bounds, strict=True)
        )
        result = mix(a, b)
        assert_close(np.asarray(a if result is None else result), want)


def test_a_dim_of_one_neither_broadcasts_nor_squeezes(device):
    x = mr.ones(new_dim(1, 1, device), device=device)
    with pytest.raises(ValueError, match="<=1"):
        x + mr.ones(3, device=device)
    with pytest.raises(ValueError, match="static size 1"):
        mr.squeeze(x, axis=0)


def test_as_strided_cannot_show_padding(device):
    x = mr.asarray(np.arange(12).reshape(4, 3), device)[mr.asarray([0, 1, 1, 0], device) > 0]
    assert mr.as_strided(x, (2, 2), (4, 1), 0).tolist() == [[3, 4], [7, 8]]
    with pytest.raises(ValueError, match="padding"):
        mr.as_strided(x, (7,), (1,), 0)


def test_a_long_line_of_derived_sizes(device):
    x = mr.asarray(np.arange(400), device)[: new_dim(353, 400, device)]
    for _ in range(350):
        x = x[1:]
    assert x.tolist() == [350, 351, 352]
