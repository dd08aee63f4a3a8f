"""Inference on a single step in one launch, with no input product before it: forward_step."""

import functools

from metalrnn.backend.arrays import View
from metalrnn.backend.cell import Cell
from metalrnn.backend.gpu.commands import add
from metalrnn.backend.gpu.dispatch import dispatch
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.rnn import sizes
from metalrnn.backend.gpu.rnn.choice import forward_seconds
from metalrnn.backend.gpu.rnn.loops import CELL_INSTRUCTIONS, GROUPS_A_CORE, Loop
from metalrnn.backend.gpu.rnn.params import boundaries, by_field, offsets, view
from metalrnn.backend.gpu.runtime import ceil_div
from metalrnn.backend.preference import PURE, preferred
from metalrnn.backend.program import Builder
from metalrnn.backend.protocol import LayerInputs, State
from metalrnn.backend.spec import LayerSpec
from metalrnn.shaders import Shader, variant

_THREADS = 256
_UNITS = 16  # of a group, as in the shader
_TERMS = 64  # that a group takes before it has to wait for memory again


def shader(cell: Cell) -> Shader:
    return variant("forward_step", _THREADS, cell.header, CELL=cell.name)


def choose(hardware: Hardware, layer: LayerInputs) -> Loop | None:
    """The kernel, if it can serve the call and is preferred, or is estimated to be faster."""
    spec, (T, B, _) = layer.spec, layer.sizes()
    is_plain = spec.cell.slots in (1, 4) and not spec.proj_size and not layer.bounds.starts
    if T > 1 or not is_plain or PURE in preferred():
        return None
    loop, is_faster = _estimate(hardware, spec, B)
    # A preference for any kernel of the forward pass decides, for this one or against it.
    forced = [name for name in preferred() if name.startswith(("forward_", "rnn_inputs"))]
    return loop if (loop.shader.name in forced if forced else is_faster) else None


def forward(builder: Builder, loop: Loop, layer: LayerInputs, y: View, final: State) -> None:
    spec, weights, x, initial, bounds = layer
    T, B, tokens = layer.sizes()
    ih, hh, bias_ih, bias_hh, _ = by_field(weights)
    all_weights = ih + hh + bias_ih + bias_hh
    params = sizes.sizes_struct(spec, T, B, tokens, loop) + boundaries(bounds)
    params += b"".join(map(view, (x, *initial))) + offsets(*all_weights, y, *final)
    launches = dispatch(loop.shader, range(loop.groups), loop.step_seconds)
    arrays = [x, *all_weights, bounds.lengths, bounds.resets, *initial, y, *final]
    add(builder, launches.with_params(params), arrays, [y, *final])


@functools.lru_cache(256)
def _estimate(hardware: Hardware, spec: LayerSpec, B: int) -> tuple[Loop, bool]:
    """How the kernel takes on a call, and whether that beats a product and a time loop.

    Each row of the batch reads all the weights for itself, so a large batch loses.
    """
    H, terms = spec.hidden_size, spec.input_size + spec.hidden_size
    slices, weights = ceil_div(H, _UNITS), spec.cell.gates * _UNITS * terms
    groups, itemsize = B * spec.directions * slices, spec.matrix_type.dtype(spec.dtype).itemsize
    work = 8 * weights + 2 * _THREADS * CELL_INSTRUCTIONS
    seconds = hardware.seconds(groups, work, itemsize * weights)
    waves = ceil_div(groups, GROUPS_A_CORE * hardware.cores)
    seconds += waves * (2 + ceil_div(terms, _TERMS)) * hardware.latency
    loop = Loop(shader(spec.cell), False, False, groups, slices, H, H, 1, seconds)
    # The other way has one more command, and scratch for it, which costs about as much to take.
    other = forward_seconds(hardware, spec, 1, B) + 2 * hardware.binding_seconds
    return loop, loop.seconds(hardware, spec, 1) < other
