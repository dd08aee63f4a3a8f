"""Views, read and written, against NumPy."""

import numpy as np
import pytest

import metalrnn as mr
from metalrnn.backend.layout import Layout, merged
from metalrnn.backend.preference import SHORT_LAUNCHES, preferring
from tests.tensors.support import (
    assert_bits,
    assert_equal,
    disguised,
    guarded,
    random_bits,
    random_numbers,
    random_shape,
    random_views,
    types,
)


def test_random_view_chains_read_and_copy_to_the_bit(device, rng):
    for dtype in types(device) * 25:
        _, _, tensor, array = guarded(rng, random_shape(rng), dtype, device)
        with mr.profile() as counts:
            tensor, array = random_views(rng, tensor, array)
        assert (counts.launches, counts.readbacks) == (0, 0)
        assert tensor.shape == array.shape
        assert_bits(tensor, array)
        assert_bits(tensor.copy(), array)


def test_writes_through_random_view_chains_touch_nothing_else(device, rng):
    for dtype in types(device) * 25:
        storage, twin, tensor, array = guarded(rng, random_shape(rng), dtype, device)
        tensor, array = random_views(rng, tensor, array, broadcasts=False)
        values = random_bits(rng, array.shape[rng.integers(array.ndim + 1) :], dtype)
        tensor[...], array[...] = disguised(rng, values, device), values
        assert_bits(storage, twin)
        tensor[...] = array[...] = 1
        assert_bits(storage, twin)


def test_in_place_arithmetic_through_random_view_chains(device, rng):
    for dtype in types(device) * 15:
        storage, twin, tensor, array = guarded(
            rng, random_shape(rng), dtype, device, random_numbers
        )
        tensor, array = random_views(rng, tensor, array, broadcasts=False)
        values = random_numbers(rng, array.shape, dtype)
        tensor *= disguised(rng, values, device)
        array *= values
        tensor += values
        array += values
        assert_equal(storage, twin)


def test_an_overlapping_source_acts_as_if_copied_first(device, rng):
    for _ in range(60):
        storage, twin, _, _ = guarded(rng, (900,), "int32", device)
        views = []
        for _ in "ab":
            start, step = int(rng.integers(0, 300)), int(rng.choice([1, -1]))
            tensor, array = mr.reshape(storage[start : start + 576], (24, 24)), twin[start:][:576]
            tensor, array = tensor[::step], array.reshape(24, 24)[::step]
            views.append((tensor.T, array.T) if rng.random() < 0.5 else (tensor, array))
        (to, to_twin), (source, source_twin) = views
        if rng.random() < 0.5:
            to[...], to_twin[...] = source, source_twin.copy()
        else:
            to -= source
            to_twin -= source_twin.copy()
        assert_bits(storage, twin)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_parts_of_one_storage_copy_to_each_other_in_one_launch(device, rng, dtype):
    storage, twin, tensor, array = guarded(rng, (2, 20, 20), dtype, device)
    with mr.profile() as counts:
        tensor[0], array[0] = tensor[1].T, array[1].T
        tensor[1], array[1] = tensor[0, ::-1], array[0, ::-1]
    assert counts.launches == 2
    assert_bits(storage, twin)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "int64"])
@pytest.mark.parametrize("shape", [(1, 16, 32), (3, 33, 47), (2, 131, 17), (1, 129, 145)])
def test_transposes_are_tiled_and_right_at_the_edges(device, rng, dtype, shape):
    storage, twin, tensor, array = guarded(rng, shape, dtype, device)
    values = random_bits(rng, (shape[2], shape[0], shape[1]), dtype)
    source = mr.permute_dims(mr.asarray(values, device), (1, 2, 0))[::-1]
    with mr.profile() as counts:
        tensor[...], array[...] = source, values.transpose(1, 2, 0)[::-1]
    assert [name.partition("[")[0] for _, name in counts.kernels] == ["transposed_copy"]
    assert_bits(storage, twin)


def test_eight_axes_work_and_nine_are_refused(device, rng):
    array = random_bits(rng, (2, 3, 2, 3, 2, 3, 2, 3), "int16")
    tensor = disguised(rng, array, device)
    assert_bits(tensor.T.copy(), array.T)
    assert_bits(tensor + tensor, array + array)
    assert_bits(mr.take(tensor, [2, 0], axis=3), array.take([2, 0], 3))
    assert_bits(mr.sum(tensor), array.sum())
    assert_bits(tensor.mT @ tensor, array.mT @ array)
    with pytest.raises(ValueError, match="8 axes"):
        tensor[None]


def test_work_that_is_cut_into_several_launches_gives_the_same_bits(gpu, rng):
    array, indices = random_numbers(rng, (150, 70), "float32"), rng.integers(-150, 150, 600)

    def results():
        x = mr.asarray(array, gpu)
        mr.index_add(x[:, :3], indices, array[0, :3])
        return x.copy(), x.T.copy(), x * 3, mr.sum(x[None], axis=0), x[x > 0], x[indices]

    with mr.profile() as whole:
        want = results()
    with preferring(SHORT_LAUNCHES), mr.profile() as cut:
        got = results()
    assert [name for name, count in whole.kernels.items() if cut.kernels[name] <= count] == []
    for pair in zip(got, want, strict=True):
        assert_bits(*pair)


def test_reshape_is_a_view_exactly_when_numpys_is(device, rng):
    for _ in range(150):
        _, _, tensor, array = guarded(rng, (4, 6, 4), "int32", device)
        tensor, array = random_views(rng, tensor, array)
        divisors = [n for n in range(1, 9) if array.size % n == 0]
        shape = tuple(rng.permutation([rng.choice(divisors), 1, -1]))
        with mr.profile() as counts:
            got, want = mr.reshape(tensor, shape), array.reshape(shape)
        assert_bits(got, want)
        assert (counts.launches == 0) == (not array.size or np.shares_memory(want, array))


def test_reshape_copies_or_refuses_to_on_request(device):
    x = mr.asarray(np.arange(6).reshape(2, 3), device)
    mr.reshape(x, -1, copy=True)[0] = 9
    mr.reshape(x, -1, copy=False)[1] = 8
    assert x.tolist() == [[0, 8, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match="no view"):
        mr.reshape(x.T, -1, copy=False)


def test_strides_and_offset_count_elements(device):
    view = mr.zeros((4, 5, 6), "int16", device)[1:, 2, ::-2]
    assert (view.shape, view.strides, view.offset) == ((3, 3), (30, -2), 47)
    assert mr.expand_dims(view, axis=(0, -1)).shape == (1, 3, 3, 1)
    assert mr.squeeze(view[None, :1], axis=1).shape == (1, 3)
    assert mr.squeeze(view[None, :1]).offset == 47


def test_as_strided_counts_from_the_start_of_the_storage(device):
    tail = mr.asarray(np.arange(10), device)[6:]
    assert mr.as_strided(tail, (3, 4), (2, 1), 1).tolist() == [
        [1, 2, 3, 4],
        [3, 4, 5, 6],
        [5, 6, 7, 8],
    ]
    assert mr.as_strided(tail, (3,), (-3,)).copy().tolist() == [6, 3, 0]
    assert mr.as_strided(tail, (1, 2), (2**40, 1), 0).copy().tolist() == [[0, 1]]


@pytest.mark.parametrize(
    "shape, strides, offset",
    [((11,), (1,), 0), ((3,), (-1,), 1), ((), (), 10), ((2, 2), (8, 1), 1), ((3,), (2**63,), 0)],
)
def test_as_strided_that_leaves_its_storage_is_refused(device, shape, strides, offset):
    with pytest.raises(ValueError, match="outside a storage of 10"):
        mr.as_strided(mr.zeros(10, device=device), shape, strides, offset)


def test_exactly_the_destinations_that_overlap_themselves_are_refused(device, rng):
    refused = 0
    for _ in range(150):
        shape, strides = rng.integers(1, 4, 3), rng.integers(-7, 8, 3)
        storage = mr.asarray(np.zeros(90, np.int8), device)
        view = mr.as_strided(storage, shape, strides, 45)
        addresses = 45 + np.indices(shape).reshape(3, -1).T @ strides
        if len(set(addresses)) == len(addresses):
            view += 1
            assert_equal(np.flatnonzero(np.asarray(storage)), np.sort(addresses))
            continue
        refused += 1
        for write in (view.__iadd__, lambda value, view=view: view.__setitem__(..., value)):
            with pytest.raises(ValueError, match="overlaps itself"):
                write(1)
        with pytest.raises(ValueError, match="overlaps itself"):
            mr.index_add(view, [0], 1)
        assert not np.asarray(storage).any()
    assert 20 < refused < 130


def test_axes_that_lie_side_by_side_are_merged():
    whole, rows = Layout((2, 1, 3, 4), (12, 7, 4, 1), 5), Layout((2, 1, 3, 4), (50, 0, 4, 1), 0)
    assert merged([whole.permuted((3, 1, 0, 2))]) == [Layout((24,), (1,), 5)]
    assert merged([whole, rows]) == [Layout((2, 12), (12, 1), 5), Layout((2, 12), (50, 1), 0)]
