"""Faults of views and bounded sizes that other libraries have shipped, with the right values."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import metalrnn as mr
from metalrnn.backend.layout import Layout
from tests.support import assert_close
from tests.tensors.support import assert_equal, new_dim

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "bounded_rows.py"))


def test_a_slice_keeps_its_offset_when_it_gains_an_axis(device):
    t = mr.asarray([1, 2, 3, 4], device)
    assert mr.stack([t[:2], t[2:]], axis=-1).tolist() == [[1, 3], [2, 4]]
    assert mr.concat([t[:2, None], mr.expand_dims(t[2:], axis=1)], axis=1).tolist() == [
        [1, 3],
        [2, 4],
    ]


def test_a_contiguous_view_at_an_offset_is_used_in_place(device):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    t = mr.asarray(array, device)
    one = mr.as_strided(t, (1, 1, 1, 1), (1, 1, 1, 1), 12)
    with mr.profile() as counts:
        results = one + 0, t[1] == 13, mr.permute_dims(t[1:], (2, 0, 1)).copy(), t[:, :1].copy()
    assert counts.launches == len(results)
    wanted = array[1:, :1, :1, None], array[1] == 13, array[1:].transpose(2, 0, 1), array[:, :1]
    for got, want in zip(results, wanted, strict=True):
        assert_equal(got, want)
    t[1, 1:] = array[1, 1:] = -1
    assert_equal(t, array)


def test_a_sum_over_no_elements_is_zero(device):
    mr.full(5, np.nan, device=device)  # leaves dirty memory for the result to reuse
    empty = mr.zeros((0, 5), device=device)
    assert mr.sum(empty, axis=0).tolist() == [0] * 5
    assert (float(mr.sum(empty)), mr.sum(empty, axis=1).shape) == (0, (0,))
    assert np.isnan(float(mr.mean(empty)))


def test_uint8_does_not_saturate_on_its_way_through_a_view(device):
    array = np.arange(128, 256, dtype=np.uint8).reshape(8, 16)
    view = mr.asarray(array, device).T[::-1]
    assert_equal(view.copy(), array.T[::-1])
    assert_equal(mr.astype(view, "int32"), array.T[::-1].astype(np.int32))


def test_sigmoids_backward_keeps_a_bounded_size(device):
    n = new_dim(79, 80, device)
    y = mr.sigmoid(mr.zeros((n, 1), device=device))
    gradient = mr.sigmoid_backward(mr.ones((1, 1), device=device), y)
    assert str(gradient.shape) == "(<=80, 1)"
    assert float(mr.sum(gradient)) == 79 / 4


def test_two_sizes_that_print_alike_are_compared_by_their_real_values(device):
    n, fewer, same = (new_dim(real, 80, device) for real in (79, 78, 79))
    assert str(n) == str(fewer) and n != fewer and n == same
    table = (mr.ones((n, 1), device=device) * mr.ones(fewer, device=device)).T
    assert table.shape[0] is fewer and table.shape[1] is n


def test_training_on_79_of_80_rows_matches_torch_and_stays_on_the_device(device):
    for run, unlabelled in enumerate(([17], [0, 5, 79])):
        features, labels, mask = arrays = EXAMPLE["make_data"](unlabelled)
        tensors = [mr.asarray(array, device) for array in arrays]
        with mr.profile() as counts:
            weights, bias, losses = EXAMPLE["train"](*tensors)
        assert counts.readbacks == 0
        assert run == 0 or counts.compiles == 0

        x, target = torch.tensor(features[mask]).double(), torch.tensor(labels[mask]).double()
        w, b = (torch.zeros(t.shape, dtype=x.dtype, requires_grad=True) for t in (weights, bias))
        want = []
        for _ in range(EXAMPLE["STEPS"]):
            loss = torch.nn.functional.binary_cross_entropy(torch.sigmoid(x @ w + b), target)
            want.append(loss.item())
            for leaf, gradient in zip((w, b), torch.autograd.grad(loss, (w, b)), strict=True):
                leaf.data -= EXAMPLE["LEARNING_RATE"] * gradient
        assert want[-1] < want[0] / 2
        assert_close(losses, want)
        assert_close(weights, w.detach().numpy())
        assert_close(bias, b.detach().numpy())


def test_the_example_reports_both_masks(capsys):
    EXAMPLE["main"]("cpu")
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("79 of 80 rows on cpu: loss 0.6931 ->")
    assert second.startswith("76 of 80") and second.endswith("0 compiles, 0 readbacks")


def test_a_broadcast_gradient_acts_as_dense_ones(device, rng):
    lstm = mr.LSTM(3, 4, device=device, seed=0)
    y, _, tape = lstm.forward(mr.asarray(rng.standard_normal((5, 2, 3), np.float32), device))
    from_sum = lstm.backward(tape, mr.broadcast_to(mr.asarray(1.0, device), y.shape))
    assert_equal(from_sum.x, lstm.backward(tape, mr.ones(y.shape, device=device)).x)
    assert np.asarray(from_sum.x).all()


def test_an_optimisers_update_of_transposed_tensors(device, rng):
    arrays = rng.uniform(1, 2, (3, 2, 3)).astype(np.float32)
    weight, mean, scale = (mr.asarray(array, device).T for array in arrays)
    mean /= scale
    weight += -0.1 * mean
    assert_close(weight.T, arrays[0] - 0.1 * arrays[1] / arrays[2])


def test_addresses_past_32_bits_do_not_wrap(device):
    layout = Layout((3,), (2**31,), 0)
    assert layout.addresses().tolist() == [0, 2**31, 2**32]
    assert (layout.span(), layout.indexed(2).offset) == ((0, 2**32 + 1), 2**32)
    with pytest.raises(ValueError, match="outside a storage"):
        mr.as_strided(mr.zeros(8, device=device), (3,), (2**31,), 0)


def test_the_cpu_writes_past_element_2_to_the_32(tmp_path):
    x = mr.from_dlpack(np.memmap(tmp_path / "sparse", np.int8, "w+", shape=2**32 + 1))
    x[:: 2**31] = [1, 2, 3]
    assert [int(x[i]) for i in (0, 2**31, 2**32)] == [1, 2, 3]


def test_a_result_too_large_for_32_bits_is_refused_though_each_size_fits(gpu):
    half = mr.broadcast_to(mr.zeros((), "int8", gpu), (32769, 32768))
    with pytest.raises(ValueError, match="too large"):
        mr.concat([half, half], axis=1)
    with pytest.raises(ValueError, match="too long"):
        mr.sum(mr.broadcast_to(half, (2, *half.shape)))


def test_a_reversed_slice_takes_a_reversed_source(device):
    t = mr.zeros(6, device=device)
    t[::-1] = mr.asarray(np.arange(6, dtype=np.float32), device)[::-1]
    assert t.tolist() == [0, 1, 2, 3, 4, 5]


def test_a_stepped_slice_of_one_row_takes_only_its_own_gradient(device):
    gradient = mr.zeros((2, 3), device=device)
    gradient[0::2] += 2.0
    gradient[1::2] += mr.asarray([[3.0, 4.0, 5.0]], device)
    assert gradient.tolist() == [[2, 2, 2], [3, 4, 5]]


@pytest.mark.parametrize("columns", [16, 17])
def test_rows_flip_onto_themselves_by_index(device, columns):
    array = np.arange(8 * columns).reshape(8, columns)
    t = mr.asarray(array, device)
    t[mr.asarray(np.arange(8)[::-1], device)] = t
    assert_equal(t, array[::-1])
