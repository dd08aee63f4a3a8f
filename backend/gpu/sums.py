"""Sums, and matrix products: by the float32 GEMM where it serves, and otherwise as sums."""

import math

import numpy as np

from metalrnn.backend.arrays import View
from metalrnn.backend.gpu import elements, gemm
from metalrnn.backend.gpu.elements import THREADS, pack_operand, pack_shape, pack_view
from metalrnn.backend.gpu.runtime import MAX_ELEMENTS, Runtime, ceil_div, pack
from metalrnn.backend.layout import Layout, merged, product_terms
from metalrnn.backend.ops import Operand, any_float, type_codes
from metalrnn.backend.preference import SHORT_SUMS, preferred
from metalrnn.shaders import Shader, variant

# A thread adds up `_FEW_TERMS` until there are `_ENOUGH_THREADS`, and at most `_MANY_TERMS`.
_FEW_TERMS, _MANY_TERMS, _ENOUGH_THREADS = 256, 4096, 2**16
# Many small matrices avoid the GEMM, where each would take a tile of a thousand results or more.
_FEW_MATRICES, _SMALL_MATRIX = 64, 64
_ONE = np.int8(1)


def shader(in_floats: bool) -> Shader:
    return variant("sum_products", THREADS, NUMBERS=elements.numbers(in_floats))


def matmul(runtime: Runtime, destination: View, a: View, b: View) -> None:
    count, size = math.prod(destination.shape[:-2]), math.prod(destination.shape[-2:])
    wastes_tiles = count > _FEW_MATRICES and size < _SMALL_MATRIX
    by_tiles = destination.dtype == a.dtype == b.dtype == gemm.FLOAT32 and not wastes_tiles
    if by_tiles and len(destination.shape) <= 3:
        gemm.matmul(runtime, destination, a, b)
        return
    if by_tiles and destination.layout.size:
        arrays = (destination, a, b)
        stacks = [array.layout.reshaped((count, *array.shape[-2:])) for array in arrays]
        if None not in stacks:
            pairs = zip(arrays, filter(None, stacks), strict=True)
            gemm.matmul(runtime, *(array.with_layout(stack) for array, stack in pairs))
            return
    left, right = product_terms(a.layout, b.layout)
    sum_products(runtime, destination, a.with_layout(left), b.with_layout(right))


def sum_products(runtime: Runtime, destination: View, a: View, b: Operand = _ONE) -> None:
    """Sum a * b over the axes that they have after the destination's."""
    kept = len(destination.shape)
    outputs, terms = destination.layout.size, math.prod(a.shape[kept:])
    if not outputs * terms:
        elements.elementwise(runtime, "copy", destination, np.int8(0))
        return
    if terms > MAX_ELEMENTS:
        raise ValueError(
            f"a sum of {terms:,} terms is too long for device {runtime.name!r}: "
            f"the limit is {MAX_ELEMENTS:,} (32-bit indexing)"
        )
    share = min(max(outputs * terms // _ENOUGH_THREADS, _FEW_TERMS), _MANY_TERMS)
    if SHORT_SUMS in preferred():
        share = 4
    in_floats = a.dtype.kind == "f" or b.dtype.kind == "f" or destination.dtype.kind == "f"
    if terms <= share:
        _sum_in_parts(runtime, destination[..., None], a, b)
        return
    dtype = np.dtype(np.float32 if in_floats else np.int64)
    parts = runtime.empty((*destination.shape, ceil_div(terms, share)), dtype)
    _sum_in_parts(runtime, parts, a, b)
    sum_products(runtime, destination, parts)


def _sum_in_parts(runtime: Runtime, destination: View, a: View, b: Operand) -> None:
    """Spread each sum's terms over the destination's last axis, which is dense."""
    *shape, parts = destination.shape
    axes = len(shape)
    factors = [a.layout, elements.layout_of(b, a.shape)]
    kept = merged(
        [Layout(f.shape[:axes], f.strides[:axes], f.offset) for f in (destination.layout, *factors)]
    )
    summed = merged([Layout(f.shape[axes:], f.strides[axes:], 0) for f in factors])
    outputs, terms = kept[0].size, summed[0].size
    parts_are_neighbours = abs(summed[0].strides[-1]) < abs(kept[1].strides[-1])
    codes = type_codes(operand.dtype for operand in (destination, a, b))
    params = pack(outputs, parts, terms, parts_are_neighbours)
    params += pack_shape(kept[0]) + pack_shape(summed[0])
    for operand, layout, code in zip((destination, a, b), kept, codes, strict=True):
        params += pack_operand(operand, layout, code, None)
    params += pack_view(summed[0]) + pack_view(summed[1])
    groups, work = ceil_div(outputs * parts, THREADS), THREADS * ceil_div(terms, parts)
    arrays = (destination, a, elements.bound(b, None))
    elements.launch(runtime, shader(any_float(codes)), groups, work, params, arrays)
