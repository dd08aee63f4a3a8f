"""Counts the nodes and launches of MLX's graphs for the GPU. Building one needs no GPU."""

import io
import re
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten

from metalrnn._tools.bench import with_mlx
from metalrnn._tools.bench.cases import Case
from metalrnn.mlx import _routes
from metalrnn.mlx._gpu import MlxDevice

# These launch nothing, as a rule. (One that has to rearrange a strided array copies it.)
_VIEWS = {
    *("AsStrided", "Broadcast", "Contiguous", "Copy", "CustomTransforms", "ExpandDims", "Flatten"),
    *("Reshape", "Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten"),
}


class Counts(NamedTuple):
    nodes: int
    launches: int  # an estimate: one for each node but a view, and one for each part that is joined


class _Unchecked(MlxDevice):
    """Its kernels never run, so a variant is taken without its check."""

    def _variant_failure(self, *variant: object) -> None:
        return None


_ROUTE = _routes.OnGpu(_Unchecked("mlx", "no GPU", 2**33), needs_values=False)


def of_case(case: Case, training: bool, ours: bool) -> Counts:
    build = with_mlx.graph(case, training, ours)
    primitives, joined = primitives_of(lambda: with_mlx.wanted(build(), training))
    launches = sum(count for name, count in primitives.items() if name not in _VIEWS)
    return Counts(primitives.total(), launches - primitives["Concatenate"] + joined)


def primitives_of(build: Callable[[], Any]) -> tuple[Counter[str], int]:
    """The nodes of the graph that `build` makes on the GPU's route, and the parts that it joins."""
    dot = io.StringIO()

    def while_exporting(unused: mx.array) -> mx.array:  # then MLX lets a Metal kernel be called
        with mock.patch.object(_routes, "find", lambda backend: _ROUTE):
            mx.export_to_dot(dot, *(array for _, array in tree_flatten([build()])))
        return -unused

    mx.export_function(lambda node: None, while_exporting, mx.array(0))
    names = dict(re.findall(r'(\d+) \[label ="([^"]+)"', dot.getvalue()))
    readers = re.findall(r"-> (\d+)", dot.getvalue())
    return Counter(names.values()), sum(names[node] == "Concatenate" for node in readers)
