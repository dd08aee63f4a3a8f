"""The sizes of a layer's buffers, in floats, and the structs of layer.h that describe them."""

from metalrnn.backend.gpu.rnn.loops import Loop
from metalrnn.backend.gpu.runtime import ceil_div, pack, round_up
from metalrnn.backend.spec import LayerSpec
from metalrnn.backend.weight_types import WeightType

ABSENT = -1  # the offset of an array that was not given

# Inference keeps the input products of a window of steps only, of about this many floats.
MAX_WINDOW = 2**26


def slots_pitch(spec: LayerSpec) -> int:
    """The slots of one direction's H units, in whole quads."""
    return round_up(spec.cell.slots * spec.hidden_size, 4)


def slots_width(spec: LayerSpec) -> int:
    """The slots of one step of one row."""
    return spec.directions * slots_pitch(spec)


def saved_width(spec: LayerSpec) -> int:
    return slots_width(spec) + sum(plane_widths(spec))


def grads_width(spec: LayerSpec, padded_P: int) -> int:
    """What the backward time loop writes for one step of one row."""
    return slots_width(spec) + (spec.directions * padded_P if spec.proj_size else 0)


def packed_size(
    spec: LayerSpec, padded_H: int, padded_P: int, packed_type: WeightType = WeightType.WIDE
) -> int:
    columns = spec.cell.slots * padded_H
    hh = columns * padded_P * packed_type.dtype(spec.dtype).itemsize // 4
    scales = columns if packed_type is WeightType.INT8 else 0
    return spec.directions * (hh + scales + bool(spec.proj_size) * padded_H * padded_P)


def vectors_width(spec: LayerSpec, padded_H: int, padded_P: int) -> int:
    """The running state of one row in the portable forward loops."""
    return spec.directions * (2 * padded_P + (padded_H if spec.proj_size else 0))


def packing_groups(spec: LayerSpec, loop: Loop, threads: int) -> int:
    """A thread packs 16 weights."""
    D = spec.directions
    return D * ceil_div(packed_size(spec, loop.padded_H, loop.padded_P) // (16 * D), threads)


def sizes_struct(spec: LayerSpec, T: int, B: int, tokens: int, loop: Loop) -> bytes:
    layer = spec.input_size, spec.hidden_size, spec.output_size, spec.directions
    cell = spec.cell.gates, tokens, spec.cell.split_gates, spec.cell.slots.bit_length() - 1
    rest = slots_pitch(spec) // 4, int(spec.proj_size > 0), loop.padded_H, loop.padded_P
    types = spec.matrix_type, spec.other_type, loop.packed_type
    return pack(T, B, *layer, *cell, *rest, *types)


def planes_struct(spec: LayerSpec, tokens: int, training: bool) -> bytes:
    if not training:
        return pack(ABSENT, ABSENT, ABSENT)
    c, h, _ = plane_widths(spec)
    start = slots_width(spec)
    return pack(tokens * start, tokens * (start + c), tokens * (start + c + h))


def plane_widths(spec: LayerSpec) -> tuple[int, int, int]:
    """What `Planes` in layer.h holds for one step of one row."""
    units = spec.directions * spec.hidden_size
    c = units * spec.cell.c_states
    return c, spec.directions * spec.output_size, units if spec.proj_size else 0
