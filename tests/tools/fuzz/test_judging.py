"""The verdict on one result: no false alarm, no miss, and a diagnosis."""

from dataclasses import replace

import numpy as np
import pytest

from metalrnn._tools.fuzz import arguments, compare
from metalrnn._tools.fuzz.case import Recurrent, Statement, TensorProgram
from metalrnn._tools.fuzz.reference import Reference
from tests.tools.fuzz.support import InProcess

TRAINED = Recurrent("lstm", 4, 2, 3, 5, mode="training", state=True, gradients=("grad_y", "grad_c"))
# A forget gate within an ulp of 1 has no slope in float32, and a large c makes that count.
SATURATED = Recurrent(
    *("lstm", 129, 2, 4, 4),
    batch_first=True,
    mode="training",
    state=True,
    gradients=("grad_y", "grad_h", "grad_c"),
    seed=14237,
    weight_seed=4266,
    scales={"biases": 120.0, "c0": 120.0, "h0": 8.0},
)


def reference_of(call):
    weights, inputs = (arguments.build(f(call)) for f in (arguments.weights, arguments.inputs))
    return Reference(call, weights, inputs)


def problem_of(reference, name, got):
    with pytest.raises(compare.Wrong) as wrong:
        reference.judge({name: got}, [])
    return wrong.value.problem


def test_what_float32_must_lose_on_saturated_gates_is_no_finding(device):
    assert InProcess(device=device).run((SATURATED,)).problem is None


def test_what_float32_must_lose_in_the_slope_of_a_saturated_tanh_is_no_finding(device):
    steps = (
        Statement("array", (), {"shape": (7, 8), "seed": 23651, "scale": 120.0}),
        Statement("tanh", (0,)),
        Statement("array", (), {"shape": (7, 8), "seed": 60882, "specials": True}),
        Statement("tanh_backward", (2, 1)),
    )
    assert InProcess(device=device).run((TensorProgram(steps=steps),)).problem is None


def test_a_well_conditioned_case_gets_the_plain_tolerance():
    reference = reference_of(TRAINED)
    y = reference.want["y"]
    reference.judge({"y": y + 1.9e-5}, [])
    assert "limit 2e-05" in problem_of(reference, "y", y + 2.1e-5).detail


def test_float64_gets_its_own_tolerance():
    reference = reference_of(replace(TRAINED, dtype="float64"))
    got = reference.want["y"].astype(np.float32)
    assert "limit 1e-11" in problem_of(reference, "y", got).detail


def test_the_report_names_the_worst_place_and_both_values():
    reference = reference_of(TRAINED)
    got = reference.want["c"].copy()
    got[0, 1, 3] = 7.5
    report = str(problem_of(reference, "c", got))
    assert f"c is wrong: at [0, 1, 3] got 7.5, wanted {reference.want['c'][0, 1, 3]}" in report


@pytest.mark.parametrize(
    ("name", "spoil", "likely"),
    [
        ("y", lambda y: y.swapaxes(0, 1), "transposed"),
        ("grad_x", lambda x: x.swapaxes(0, 1).reshape(x.shape), "transposed"),
        ("y", lambda y: y[::-1], "time reversed"),
        ("h", lambda h: h[::-1], "layers reversed"),
        ("grad_x", np.zeros_like, "all zero"),
        ("y", lambda y: np.where(y > 0, np.nan, y), "NaN"),
        ("grad_c0", np.negative, "wrong sign"),
        ("c", lambda c: c.astype(np.float16), "low precision, such as TF32 or float16"),
        ("y", lambda y: y + 0.5, ""),
    ],
)
def test_the_kind_of_fault_is_told_where_it_can_be(name, spoil, likely):
    reference = reference_of(replace(TRAINED, num_layers=3))
    assert problem_of(reference, name, spoil(reference.want[name])).likely == likely


def test_tiny_gradients_are_judged_at_their_own_size():
    usual, tiny = reference_of(TRAINED), reference_of(replace(TRAINED, gradient_exponent=-40))
    want = usual.want["grad_x"] * 2.0**-40
    tiny.judge({"grad_x": want + 1.9e-5 * 2.0**-40, "y": usual.want["y"] + 1.9e-5}, [])
    assert "limit 2e-05" in problem_of(tiny, "grad_x", want + 2.1e-5 * 2.0**-40).detail


@pytest.mark.parametrize("value", [1e20, -9.97e36, 3e38])
def test_one_huge_input_gets_the_plain_tolerance(value):
    reference = reference_of(replace(TRAINED, outliers={"x": (7, value)}))
    want = reference.want["grad_weight_ih_l0"]
    assert "limit 2e-05" in problem_of(reference, "grad_weight_ih_l0", want + 1e-4).detail
    assert problem_of(reference, "y", reference.want["y"] * np.nan).likely == "NaN"


def test_a_result_near_the_end_of_float32_may_overflow_and_a_smaller_one_may_not():
    def relu_on(value):
        return reference_of(Recurrent("rnn_relu", 4, 2, 3, 5, 3, scales={"x": value}))

    infinite = np.full((4, 2, 5), np.inf)
    relu_on(3e38).judge({"y": infinite}, [])
    assert "got inf" in problem_of(relu_on(1e35), "y", infinite).detail


def test_a_gradient_may_come_from_either_side_of_a_kink_that_rounding_can_cross():
    call = Recurrent("rnn_relu", mode="training", gradients=("grad_y",))
    inputs = {"x": np.ones((1, 1, 1), "float32"), "grad_y": np.ones((1, 1, 1), "float32")}

    def with_sum(total):
        values = {"weight_ih_l0": [[0.5]], "weight_hh_l0": [[0.5]], "bias_hh_l0": [0]}
        values["bias_ih_l0"] = [total - 0.5]
        return Reference(call, {n: np.array(v, "float32") for n, v in values.items()}, inputs)

    off = np.zeros((1, 1, 1))
    with_sum(2.0**-25).judge({"grad_x": off}, [])
    assert problem_of(with_sum(1e-4), "grad_x", off).likely == "all zero"


def test_a_lost_nan_is_wrong():
    reference = reference_of(replace(TRAINED, nan_at=(1, 0)))
    assert "wanted nan" in problem_of(reference, "y", np.nan_to_num(reference.want["y"])).detail


def test_integers_are_compared_to_the_bit():
    want = np.array([2**60, 5])
    with pytest.raises(compare.Wrong):
        compare.require_equal("t0", want + [1, 0], want)
