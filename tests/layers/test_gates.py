import numpy as np
import pytest

import metalrnn as mr
from metalrnn import refimpl
from tests.support import assert_close


def draw(rng, leading, H, scale=1.0):
    z, c, dh, dc = (rng.standard_normal((*leading, n), np.float32) for n in (4 * H, H, H, H))
    return scale * z, scale * c, dh, dc


def check(device, z, c, dh, dc, dtype="float32"):
    got = *mr.lstm_gates(z, c, device=device), *mr.lstm_gates_backward(z, c, dh, dc, device=device)
    want = *refimpl.lstm_gates(z, c), *refimpl.lstm_gates_backward(z, c, dh, dc)
    for mine, theirs in zip(got, want, strict=True):
        assert mine.dtype == dtype
        assert_close(mine, theirs, dtype)


@pytest.mark.parametrize("leading", [(), (3,), (2, 5, 3), (0,), (4, 0)])
@pytest.mark.parametrize("H", [1, 37])
def test_any_leading_axes(device, leading, H, rng):
    check(device, *draw(rng, leading, H))


def test_saturated_gates_and_huge_cell_states(device, rng):
    check(device, *draw(rng, (9,), 11, scale=120.0))


def test_views_and_missing_gradients(device, rng):
    z, c, dh, dc = (a[::-2, :, ::2] for a in draw(rng, (6, 3), 10))
    for grads in [(dh, dc), (dh, None), (None, dc), (None, None)]:
        check(device, z, c, *grads)


def test_a_nan_stays_in_its_unit(device, rng):
    z, c, _, _ = draw(rng, (3,), 5)
    for gate in range(4):
        spoilt = z.copy()
        spoilt[1, 5 * gate + 2] = np.nan
        assert np.argwhere(np.isnan(mr.lstm_gates(spoilt, c, device=device)[0])).tolist() == [
            [1, 2]
        ]


def test_float64_stays_float64_on_the_cpu(rng):
    check("auto", *(a.astype(np.float64) for a in draw(rng, (3,), 5)), dtype="float64")


def test_a_named_device_does_the_work(device, rng):
    with mr.profile() as p:
        mr.lstm_gates(*draw(rng, (3,), 5)[:2], device=device)
    assert [name for name, _ in p.kernels] == [device]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 7), (2, 2)], r"preactivation must have shape \(..., 4 \* H\); got \(2, 7\)"),
        ([(2, 8), (1, 2)], r"c_prev must have shape \(2, 2\).*got \(1, 2\)"),
        ([(2, 8), (2, 2), (2, 2), (2, 3)], r"grad_c must have shape \(2, 2\).*got \(2, 3\)"),
    ],
)
def test_wrong_shapes_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        mr.lstm_gates_backward(*map(np.ones, shapes))
