"""How tensors meet Python, NumPy and torch, and what they refuse."""

import copy
import pickle

import numpy as np
import pytest
import torch

import metalrnn as mr
from tests.tensors.support import assert_equal, new_dim


def test_data_is_copied_on_the_way_in_and_out(device):
    array = np.arange(6, dtype=np.int16).reshape(2, 3)
    t = mr.asarray(array, device=device)
    array[...] = 0
    np.asarray(t)[...] = 0
    assert t.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (t.shape, t.dtype, t.device, t.ndim, t.size) == ((2, 3), np.int16, device, 2, 6)
    assert mr.asarray(t) is t and mr.asarray(t, copy=True) is not t
    with pytest.raises(ValueError, match="copies"):
        np.asarray(t, copy=False)


def test_default_types(device):
    made = [mr.asarray(data, device) for data in ([1.5], [1], [True], np.ones(1, ">i2"), [])]
    made += [mr.zeros(1, device=device), mr.full(1, 2, device=device), mr.ones(1, bool, device)]
    names = "float32 int64 bool int16 float32 float32 int64 bool"
    assert " ".join(str(t.dtype) for t in made) == names
    assert mr.asarray(np.ones(1), device).dtype == ("float64" if device == "cpu" else "float32")
    assert mr.asarray([0.1], dtype="float64").item() == 0.1


def test_a_gpu_refuses_float64_by_name(gpu):
    for make in (
        lambda: mr.asarray([1.0], gpu, dtype="float64"),
        lambda: mr.zeros(2, "float64", gpu),
        lambda: mr.astype(mr.zeros(2, device=gpu), "float64"),
    ):
        with pytest.raises(ValueError, match="float64"):
            make()


def test_devices_do_not_mix_but_tensors_move(gpu):
    here, there = mr.ones(2, "int32", gpu), mr.ones(2, "int32", "cpu")
    for mix in (
        lambda: here + there,
        lambda: here @ there,
        lambda: here[there],
        lambda: here.__setitem__(..., there),
        lambda: mr.concat([here, there]),
        lambda: mr.where(there > 0, here, 0),
        lambda: mr.zeros(new_dim(1, 2, "cpu"), device=gpu),
    ):
        with pytest.raises(ValueError, match="device"):
            mix()
    assert (here + there.to_device(gpu)).tolist() == [2, 2]


def test_python_protocols(device):
    t = mr.asarray([[1.5, 2], [0, 4]], device)
    assert repr(t) == (
        f"Tensor([[1.5, 2. ],\n        [0. , 4. ]], shape=(2, 2), dtype=float32, device='{device}')"
    )
    assert "shape=(<=4,)" in repr(t[t > 1])
    assert (len(t), float(t[0, 0]), int(t[0, 0]), bool(t[1, 0])) == (2, 1.5, 1, False)
    assert [row.tolist() for row in t] == [[1.5, 2], [0, 4]]
    assert f"{t[0, 0]:.2f}" == "1.50" and 4 in t and 3 not in t
    assert "abc"[mr.asarray(1, device)] == "b"
    for twin in (pickle.loads(pickle.dumps(t.T)), copy.deepcopy(t.T)):
        assert twin.device == device
        assert_equal(twin, t.T)


def test_numpy_arrays_on_the_left_stay_on_the_device(device):
    t, array = mr.ones((2, 2), device=device), np.full((2, 2), 3, np.float32)
    with mr.profile() as counts:
        results = array - t, array @ t, array > t, np.float32(2) * t
    assert counts.readbacks == 0
    assert [result[0, 0].item() for result in results] == [2, 6, True, 2]


@pytest.mark.parametrize("key", [np.s_[...], np.s_[1:, ::-2], np.s_[2, 1, ...], np.s_[:0]])
def test_dlpack_shares_memory_with_numpy_both_ways(key):
    array = np.arange(12, dtype=np.int16).reshape(3, 4)
    want = array.copy()
    t = mr.from_dlpack(array[key])
    t += 100
    np.from_dlpack(t.T)[...] *= 2
    want[key] = (want[key] + 100) * 2
    assert_equal(array, want)
    assert_equal(t, want[key])


def test_dlpack_shares_memory_with_torch_and_keeps_it_alive():
    t = mr.from_dlpack(torch.arange(6.0).reshape(2, 3).T)
    shared = torch.from_dlpack(t[: new_dim(2, 3, "cpu")])
    shared += 1
    assert t.tolist() == [[1, 4], [2, 5], [2, 5]]
    del t
    assert shared.tolist() == [[1, 4], [2, 5]]


def test_two_imports_of_one_array_are_seen_to_overlap():
    array = np.arange(2000)
    mr.from_dlpack(array)[...] = mr.from_dlpack(array[::-1])
    assert_equal(array, np.arange(2000)[::-1])


def test_read_only_memory_is_never_written():
    t = mr.from_dlpack(np.frombuffer(bytes(8), np.int32))
    with pytest.raises(ValueError, match="read-only"):
        t[0] = 1
    assert (t + 1).tolist() == [1, 1]


def test_a_gpu_exports_only_copies(gpu):
    t = mr.from_dlpack(np.arange(3), device=gpu)
    with pytest.raises(BufferError, match="cannot share"):
        t.__dlpack__()
    assert np.from_dlpack(t, device="cpu").tolist() == [0, 1, 2]


BAD_CALLS = [
    (IndexError, "index 2 is out of range", lambda t: t[2]),
    (IndexError, "too many indices", lambda t: t[0, 0, 0]),
    (IndexError, "too many indices", lambda t: t[t > 0, 0]),
    (IndexError, "one ellipsis", lambda t: t[..., ...]),
    (IndexError, "integers or booleans, got 1.0", lambda t: t[1.0]),
    (IndexError, "mask must match", lambda t: t[[True, False, True]]),
    (IndexError, "out of range", lambda t: t[np.array([2**64 - 1], np.uint64)]),
    (ValueError, "step cannot be zero", lambda t: t[::0]),
    (ValueError, r"\(2, 3\) and shape \(2,\)", lambda t: t + t[:, 0]),
    (ValueError, "cannot broadcast", lambda t: t[0].__iadd__(t)),
    (ValueError, "cannot broadcast", lambda t: t.__setitem__(0, [1, 2])),
    (ValueError, "cannot broadcast", lambda t: mr.broadcast_to(t, (1, 3))),
    (ValueError, "cannot broadcast", lambda t: mr.index_add(t, [0], t)),
    (ValueError, "inner sizes", lambda t: t @ t),
    (ValueError, "needs axes", lambda t: t @ 2),
    (ValueError, "cannot reshape", lambda t: mr.reshape(t, (4, -1))),
    (ValueError, "-1", lambda t: mr.reshape(t, (-1, -1))),
    (ValueError, "negative size", lambda t: mr.zeros((2, -1))),
    (ValueError, "cannot join", lambda t: mr.concat([t, t.T])),
    (ValueError, "cannot join", lambda t: mr.concat([t, t[:, :1]])),
    (ValueError, "cannot stack", lambda t: mr.stack([t, t[0]])),
    (ValueError, "at least one", lambda t: mr.concat([])),
    (ValueError, "axis 2 is out of bounds", lambda t: mr.sum(t, axis=2)),
    (ValueError, "cannot repeat", lambda t: mr.permute_dims(t, (0, 0))),
    (ValueError, "each of the 2 axes", lambda t: mr.permute_dims(t, (0,))),
    (ValueError, "one entry for each axis", lambda t: mr.as_strided(t, (2,), (1, 1), 0)),
    (ValueError, "at least one axis", lambda t: mr.nonzero(t[0, 0])),
    (ValueError, "one element", bool),
    (ValueError, "does not fit int8", lambda t: t.__setitem__(..., 128)),
    (ValueError, "does not fit int64", lambda t: mr.asarray([2**70])),
    (ValueError, "device must be", lambda t: mr.asarray(t, "gpu")),
    (TypeError, "one element", float),
    (TypeError, "no length", lambda t: len(t[0, 0])),
    (TypeError, "indices must be integers", lambda t: mr.take(t, [0.5], axis=0)),
    (TypeError, "in place", lambda t: mr.index_add(t, [0], 0.5)),
    (TypeError, "dtype must be one of", lambda t: mr.astype(t, "uint32")),
    (TypeError, "dtype must be one of", lambda t: mr.asarray(np.ones(2, np.uint16))),
    (TypeError, "real numbers", lambda t: mr.asarray([1j])),
    (TypeError, "real numbers", lambda t: t.__setitem__(0, None)),
    (TypeError, "must be a Tensor", lambda t: mr.sum([1, 2])),
    (TypeError, "shape takes integers", lambda t: mr.zeros(2.0)),
    (TypeError, "unsupported operand", lambda t: t + None),
    (TypeError, "__dlpack__", lambda t: mr.from_dlpack([1])),
]


@pytest.mark.parametrize("error, message, call", BAD_CALLS, ids=[call[1] for call in BAD_CALLS])
def test_bad_input_gets_a_clear_error_and_changes_nothing(device, error, message, call):
    t = mr.asarray(np.ones((2, 3), np.int8), device)
    with pytest.raises(error, match=message):
        call(t)
    assert np.asarray(t).tolist() == [[1] * 3] * 2
