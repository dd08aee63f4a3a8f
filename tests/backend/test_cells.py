"""A cell is a value: the time loops run any, whatever its gates, states and saved width."""

import dataclasses

import numpy as np
import pytest
import torch

import metalrnn as mr
from metalrnn.backend import registry
from metalrnn.backend.cpu import choice
from metalrnn.backend.gpu.rnn import loops
from metalrnn.backend.preference import preferring
from metalrnn.backend.sample import Sample, Trial
from metalrnn.backend.spec import LayerSpec
from tests.backend.made_up_cells import NARROW, STEPS, WIDE
from tests.support import assert_close


def by_autograd(sample):
    """What `Trial.results` should give for one direction, from a float64 loop."""
    given = [sample.x, *sample.state, *sample.weights.values()]
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in given]
    x, *state, w_ih, w_hh, b_ih, b_hh = leaves
    step, state, ys = STEPS[sample.network.first.cell], [part[0] for part in state], []
    for t, x_t in enumerate(x):
        live = torch.tensor(t < sample.lengths)[:, None]
        h, c = [
            *(part * ~(torch.tensor(sample.resets[t, :, None]) & live) for part in state),
            None,
        ][:2]
        new = step(x_t @ w_ih.T + b_ih, h @ w_hh.T + b_hh, h, c)
        state = [torch.where(live, *pair) for pair in zip(new, state, strict=False)]
        ys.append(new[0] * live)
    outputs = [torch.stack(ys), *(part[None] for part in state)]
    incoming = [torch.tensor(array).double() for array in (sample.grad_y, *sample.grad_state)]
    return [t.detach().numpy() for t in (*outputs, *torch.autograd.grad(outputs, leaves, incoming))]


def kernel_pairs(cell, device):
    """Kernels of each kind, for the two passes."""
    if device == "cpu":
        ways = [("packed", "units"), ("in_place", "rows"), choice.ways()[-1]]
        return [[choice.kernel_name(cell, back, *way) for back in (False, True)] for way in ways]
    passes = "forward", "backward"
    return [
        [loops.shaders(which, cell)[n].name for which in passes] for n in (1, len(loops.TILED) + 1)
    ]


@pytest.mark.parametrize("cell", [WIDE, NARROW], ids=repr)
@pytest.mark.parametrize(("T", "B", "H"), [(6, 9, 37), (9, 1, 131)])
def test_a_made_up_cell_matches_its_own_loop(cell, T, B, H, device):
    sample = Sample(LayerSpec(cell, 5, H, 0, 1, True, np.dtype("f4")), T, B)
    for names in kernel_pairs(cell, device):
        with preferring(*names), mr.profile() as profile:
            results = Trial(registry.get(device), sample).results()
        assert set(names) <= {name for _, name in profile.kernels}
        for index, pair in enumerate(zip(results, by_autograd(sample), strict=True)):
            assert_close(*pair, name=f"{names[0]}: result {index}")


def test_a_cell_with_more_slots_than_a_tile_holds_is_refused():
    with pytest.raises(ValueError, match="at most 16, got 16 and 1"):
        dataclasses.replace(WIDE, gates=16, split_gates=1)
