"""Plans the products that follow the backward time loop: rnn_gradients and sum_splits."""

import functools
import math
from itertools import accumulate
from typing import NamedTuple

from metalrnn.backend.gpu.dispatch import Dispatch, dispatch
from metalrnn.backend.gpu.gemm import MAX_DEPTH, Gemm
from metalrnn.backend.gpu.hardware import Hardware
from metalrnn.backend.gpu.runtime import ceil_div, pack, round_up
from metalrnn.backend.preference import SHORT_SUMS, preferred
from metalrnn.backend.spec import LayerSpec, Weights
from metalrnn.shaders import variant

SUM_SPLITS = variant("sum_splits", 256)

_MAX_BLOCK = 512  # rows in one running sum: its error grows with their number
_MIN_BLOCK = 64
_KINDS = ("bias", "weight_ih", "weight_hh", "weight_hr")  # in the shader's order


class Wanted(NamedTuple):
    """The gradients to compute."""

    x: bool
    weights: tuple[bool, ...]  # the fields of each direction's `Weights`, one after another


class Split(NamedTuple):
    """How the T*B rows are dealt out."""

    splits: int
    rounds: int
    block: int


class GradientsPlan(NamedTuple):
    products: list[Dispatch]
    params: bytes  # rnn_gradients', from `groups` to `last_row`
    partial_size: int
    sum_groups: int  # 0 if no parameter's gradient is wanted
    sum_params: bytes  # sum_splits', but for the offsets


def seconds(hardware: Hardware, gemm: Gemm, spec: LayerSpec, rows: int) -> float:
    """The estimated time for all gradients."""
    split = _split(hardware, gemm, spec, rows)
    summing = split.rounds * _round_seconds(hardware, gemm, spec, split)
    return summing + x_seconds(hardware, gemm, spec, rows)


def plan(
    hardware: Hardware, gemm: Gemm, spec: LayerSpec, rows: int, wanted: Wanted
) -> GradientsPlan:
    jobs, first_sum = _jobs_and_sums(gemm, spec, wanted)
    split = _split(hardware, gemm, spec, rows)

    summing = split.splits * spec.directions * sum(jobs)
    x_tiles = gemm.tiles(rows, spec.input_size) if wanted.x else 0
    products = _products(hardware, gemm, spec, rows, split, summing, x_tiles)
    params = pack(summing + x_tiles, split.block, split.splits, 0, *accumulate(jobs), *first_sum)
    params += pack(0, rows)
    size = spec.directions * first_sum[-1]
    groups, outputs = _outputs(spec, wanted, first_sum)
    sum_params = pack(split.splits, size) + outputs
    return GradientsPlan(products, params, split.splits * size, groups, sum_params)


def plan_x(hardware: Hardware, gemm: Gemm, spec: LayerSpec, rows: range) -> GradientsPlan:
    """Some rows of grad_x, and nothing else."""
    tiles = gemm.tiles(len(rows), spec.input_size)
    product = dispatch(gemm.shader, range(tiles), x_seconds(hardware, gemm, spec, len(rows)))
    no_sums = [0] * (2 + 2 * (len(_KINDS) + 1))  # from `block` to `first_sum`
    return GradientsPlan([product], pack(tiles, *no_sums, rows.start, rows.stop), 0, 0, b"")


@functools.lru_cache(256)
def _jobs_and_sums(
    gemm: Gemm, spec: LayerSpec, wanted: Wanted
) -> tuple[list[int], tuple[int, ...]]:
    """For each kind, its groups in one split and direction, and where its partial sums start."""
    fields, shapes = Weights._fields * spec.directions, _shapes(spec)
    kinds = {_kind(field) for field, want in zip(fields, wanted.weights, strict=True) if want}
    jobs = [_jobs(gemm, kind, *shapes[kind]) if kind in kinds else 0 for kind in _KINDS]
    sizes = [_size(kind, *shapes[kind]) if kind in kinds else 0 for kind in _KINDS]
    return jobs, (0, *accumulate(sizes))


@functools.lru_cache(256)
def split_size(spec: LayerSpec) -> int:
    """The floats in one split's partial sums, at most."""
    return spec.directions * sum(_size(kind, *shape) for kind, shape in _shapes(spec).items())


def _products(
    hardware: Hardware,
    gemm: Gemm,
    spec: LayerSpec,
    rows: int,
    split: Split,
    summing: int,
    x_tiles: int,
) -> list[Dispatch]:
    """One launch for the weights' sums and grad_x if it is short enough; else a dispatch each."""
    round_seconds = _round_seconds(hardware, gemm, spec, split)
    for_x = x_seconds(hardware, gemm, spec, rows)
    rounds, jobs = range(split.rounds), []
    if summing and x_tiles:
        x_is_longer = (
            spec.directions * spec.cell.slots * spec.hidden_size > split.rounds * split.block
        )
        first = summing if x_is_longer else 0
        groups = range(first, first + summing + x_tiles)
        both = dispatch(gemm.shader, groups, round_seconds + for_x / split.rounds, rounds)
        if both.launches == 1:
            return [both]
    if summing:
        jobs.append(dispatch(gemm.shader, range(summing), round_seconds, rounds))
    if x_tiles:
        jobs.append(dispatch(gemm.shader, range(summing, summing + x_tiles), for_x))
    return jobs


def _kind(field: str) -> str:
    return "bias" if field.startswith("bias") else field


@functools.lru_cache(256)
def _shapes(spec: LayerSpec) -> dict[str, tuple[int, int]]:
    """The partial sums of each kind, which are by slot."""
    H, rows = spec.hidden_size, spec.cell.slots * spec.hidden_size
    shapes = (rows, 1), (rows, spec.input_size), (rows, spec.output_size), (spec.proj_size, H)
    return dict(zip(_KINDS, shapes, strict=True))


def _pitch(kind: str, columns: int) -> int:
    return 1 if kind == "bias" else round_up(columns, 4)


def _size(kind: str, rows: int, columns: int) -> int:
    """In whole quads, so that the next kind is aligned."""
    return round_up(rows * _pitch(kind, columns), 4)


def _jobs(gemm: Gemm, kind: str, rows: int, columns: int) -> int:
    return ceil_div(rows, gemm.tile.threads) if kind == "bias" else gemm.tiles(rows, columns)


@functools.lru_cache(256)
def _tiles(gemm: Gemm, spec: LayerSpec) -> int:
    """Of one split."""
    return spec.directions * sum(gemm.tiles(*_shapes(spec)[kind]) for kind in _KINDS[1:])


def _split(hardware: Hardware, gemm: Gemm, spec: LayerSpec, rows: int) -> Split:
    """The split ignores which gradients are wanted, so a gradient's bits do too."""
    longest = MAX_DEPTH if SHORT_SUMS in preferred() else _MAX_BLOCK
    to_fill = hardware.cores * 512 // gemm.tile.threads // _tiles(gemm, spec)
    to_balance = math.isqrt(rows // longest)  # as many splits as rounds is the most accurate
    in_memory = rows * spec.directions * spec.hidden_size // split_size(spec)
    splits = max(1, min(to_fill, rows // _MIN_BLOCK), min(to_balance, in_memory))
    rounds = ceil_div(rows, splits * longest)
    block = round_up(ceil_div(rows, splits * rounds), MAX_DEPTH)
    return Split(min(splits, ceil_div(rows, block)), rounds, block)


def _round_seconds(hardware: Hardware, gemm: Gemm, spec: LayerSpec, split: Split) -> float:
    return gemm.seconds(hardware, split.splits * _tiles(gemm, spec), split.block)


def x_seconds(hardware: Hardware, gemm: Gemm, spec: LayerSpec, rows: int) -> float:
    terms = spec.directions * spec.cell.slots * spec.hidden_size
    return gemm.seconds(hardware, gemm.tiles(rows, spec.input_size), terms)


@functools.lru_cache(256)
def _outputs(spec: LayerSpec, wanted: Wanted, first_sum: tuple[int, ...]) -> tuple[int, bytes]:
    """The groups of sum_splits, and its ten `Output` structs."""
    count, groups, structs = len(Weights._fields), 0, b""
    for index, field in enumerate(Weights._fields * 2):
        kind = _kind(field)
        columns = _shapes(spec)[kind][1]
        gates, units, slots = spec.cell.gates, spec.hidden_size, spec.cell.slots
        if field == "weight_hr":
            gates, units, slots = 1, spec.proj_size, 1
        if index < len(wanted.weights) and wanted.weights[index]:
            groups += ceil_div(gates * units * columns, SUM_SPLITS.threads)
        start = index // count * first_sum[-1] + first_sum[_KINDS.index(kind)]
        split = spec.cell.split_gates if field.endswith("_hh") else 0
        structs += pack(groups, start, gates, units, columns, slots, _pitch(kind, columns))
        structs += pack(gates - split, split)
    return groups, structs
