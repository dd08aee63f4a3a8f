"""Random data, random chains of views, and exact comparison with NumPy."""

import numpy as np

import metalrnn as mr

GPU_TYPES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32"]
GUARD = 7  # cells on each side of a storage


def types(device):
    return GPU_TYPES + ["float64"] * (device == "cpu")


def on_device(array, device):
    """NumPy's result in the type that the device has for it."""
    array = np.asarray(array)
    return array.astype(np.float32) if array.dtype == np.float64 and device != "cpu" else array


def random_bits(rng, shape, dtype):
    """Any bit pattern: NaNs with payloads, subnormals, and integers that no float holds."""
    if np.dtype(dtype) == bool:
        return np.asarray(rng.random(shape) < 0.5)
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


def random_numbers(rng, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    return random_bits(rng, shape, dtype)


def assert_bits(got, want):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), want.view(f"u{got.itemsize}"))


def assert_equal(got, want):
    """Equal values, shapes and types. Any NaN equals any other."""
    np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)


def random_slice(rng, size):
    ends = [None if rng.random() < 0.6 else int(rng.integers(-size - 1, size + 2)) for _ in "ab"]
    return slice(*ends, int(rng.choice([1, 1, 1, 2, 3, -1, -1, -2])))


def random_key(rng, shape):
    key = []
    for size in shape:
        if len(key) < 3 and len(shape) < 5 and rng.random() < 0.1:
            key.append(None)
        is_integer = size and rng.random() < 0.15
        key.append(int(rng.integers(-size, size)) if is_integer else random_slice(rng, size))
    return (*key, ...)


def random_views(rng, tensor, array, broadcasts=True):
    """The same random chain of views of both."""
    for step in rng.integers(0, 5 if broadcasts else 4, rng.integers(1, 5)):
        if step <= 1:
            key = random_key(rng, array.shape)
            tensor, array = tensor[key], array[key]
        elif step == 2:
            order = tuple(rng.permutation(array.ndim))
            tensor, array = mr.permute_dims(tensor, order), array.transpose(order)
        elif step == 3 and array.ndim:
            axis = int(rng.integers(array.ndim))
            tensor, array = mr.flip(tensor, axis=axis), np.flip(array, axis)
        elif step == 4 and array.ndim < 5:
            shape = (2, *tensor.shape)
            tensor, array = (
                mr.broadcast_to(tensor, shape),
                np.broadcast_to(array, (2, *array.shape)),
            )
    return tensor, array


def guarded(rng, shape, dtype, device, draw=random_bits):
    """A storage with guard cells and its NumPy twin, and the part of each between the guards."""
    twin = draw(rng, int(np.prod(shape)) + 2 * GUARD, dtype)
    storage = mr.asarray(twin, device)
    inner = slice(GUARD, -GUARD)
    return storage, twin, mr.reshape(storage[inner], shape), twin[inner].reshape(shape)


def random_shape(rng):
    return tuple(int(n) for n in rng.integers(1, 8, rng.integers(1, 5)))


def disguised(rng, array, device):
    """The array's values as a permuted, stepped or flipped view at an offset."""
    order, steps = rng.permutation(array.ndim), rng.choice([1, 2, -1], array.ndim)
    holder = random_bits(rng, [2 * array.shape[axis] + 1 for axis in order], array.dtype)
    first = [slice(1, 1 + array.shape[a] * abs(s)) for a, s in zip(order, steps, strict=True)]
    keys = (*first, ...), (*(slice(None, None, int(step)) for step in steps), ...)
    holder[keys[0]][keys[1]] = array.transpose(order)
    return mr.permute_dims(mr.asarray(holder, device)[keys[0]][keys[1]], np.argsort(order))


def new_dim(real, bound, device):
    return mr.nonzero(mr.asarray(np.arange(bound) < real, device))[0].shape[0]


def bounded(array, dims, device):
    """The array with `dims`, {axis: Dim}, for sizes, and with poison in the padding."""
    room = [dims[axis].bound if axis in dims else n for axis, n in enumerate(array.shape)]
    holder = np.full(room, np.nan if array.dtype.kind == "f" else 99, array.dtype)
    holder[tuple(map(slice, array.shape))] = array
    return mr.asarray(holder, device)[tuple(slice(dims.get(axis)) for axis in range(array.ndim))]
