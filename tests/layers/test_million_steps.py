"""A very long sequence trains to the reference's results."""

import numpy as np

import metalrnn as mr
from tests.support import assert_all_close, assert_close, random_case, reference, run

PIECES = 1000


def reference_in_pieces(module, case):
    """The reference on one row, which would take it a minute, as a batch of that row's pieces.

    Each piece needs the state that leaves the piece before, and the gradient that leaves the piece
    after. An LSTM forgets within a piece, so guesses of these soon stop changing, to the last bit.
    """
    pieces = {
        name: case[name].reshape(PIECES, -1, case[name].shape[2]).swapaxes(0, 1)
        for name in ("x", "grad_y")
    }

    def handed_on(want):
        joints = {}
        for s in "hc":
            joints[f"{s}0"] = np.hstack([case[f"{s}0"], want[s][:, :-1]])
            joints[f"grad_{s}"] = np.hstack([want[f"grad {s}0"][:, 1:], case[f"grad_{s}"]])
        return joints

    want = reference(module, **pieces)
    for _ in range(2):  # one round settles the states, and the next their gradients
        joints = handed_on(want)
        want = reference(module, **pieces, **joints)
    assert all((joints[name] == array).all() for name, array in handed_on(want).items())

    for name in ("y", "grad x"):
        want[name] = want[name].swapaxes(0, 1).reshape(len(case["x"]), 1, -1)
    for s in "hc":
        want[s], want[f"grad {s}0"] = want[s][:, -1:], want[f"grad {s}0"][:, :1]
    return want


def test_a_million_steps_train_on_the_cpu():
    module = mr.LSTM(2, 3, device="cpu", seed=0)
    case = random_case(module, T=1_000_000, B=1)
    want = reference_in_pieces(module, case)
    assert_all_close(run(module, **case), want)
    y, (h, c) = module(case["x"], (case["h0"], case["c0"]))
    for name, array in {"y": y, "h": h, "c": c}.items():
        assert_close(array, want[name], name=f"inference {name}")
