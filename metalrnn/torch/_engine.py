"""Both passes on real tensors. Eager calls, autograd and the registered operators all end here."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from metalrnn import _checks
from metalrnn.backend import cells
from metalrnn.backend.axes import PACKED, steps_and_rows
from metalrnn.backend.network import ShapeError
from metalrnn.backend.program import FIRST_WEIGHT, LENGTHS, SEED
from metalrnn.backend.spec import LayerSpec, NetworkSpec
from metalrnn.backend.weight_types import WeightType
from metalrnn.torch import _binders, _indices
from metalrnn.torch._binders import CPU, FLOATS, Pass
from metalrnn.torch._call import (
    HALVES,
    Inputs,
    Options,
    check_alike,
    check_shapes,
    result_count,
    transposed_counts,
    widened,
)
from metalrnn.torch._internals import is_profiling
from metalrnn.torch._storages import checked


class Engine:
    """A module's options, for tensors of one type on one torch device. It holds no tensor."""

    def __init__(self, options: Options, dtype: torch.dtype, home: torch.device) -> None:
        self.options, self._dtype, self._home = options, dtype, home
        self._binder = _binders.find(options.backend, home)
        self.device = self._binder.device
        _binders.check_float_type(self.device, dtype)
        # Torch takes NumPy's integers for sizes, and keeps them as they are.
        I, H, P, layers, directions = map(operator.index, options[1:6])
        cell, bias = cells.BY_NAME[options.cell], bool(options.bias)
        self.network = NetworkSpec(
            LayerSpec(cell, I, H, P, directions, bias, FLOATS[dtype]), layers
        )
        self.results = result_count(options)
        rest = options.axes, float(options.dropout), (), dtype, self.results
        self._inference = Pass(self.network, "inference", *rest)
        self._training = Pass(self.network, "training", *rest, options.recompute)

    def prepared(self, inputs: Inputs, again: bool = False) -> Inputs:
        """The inputs with their lengths, resets and seed as kernels read them.

        `again` says that a forward pass has checked the lengths.
        """
        lengths, resets, seed = inputs[LENGTHS:FIRST_WEIGHT]
        if lengths is None and resets is None and seed is None:
            return inputs
        tables = self._binder.tables
        if self.options.axes == PACKED:
            lengths, resets = self._packed_tables(inputs, again)
        else:
            if lengths is not None:
                lengths = self._lengths(inputs[0], checked(lengths).reshape(-1), again)
            if resets is not None and (resets.dtype is not torch.bool or resets.device != tables):
                resets = _indices.move(checked(resets).bool(), tables)
        if seed is not None and (seed.dtype is not torch.int64 or seed.device != tables):
            seed = torch.full((), int(seed), dtype=torch.int64, device=tables)  # a copy would wait
        return *inputs[:LENGTHS], lengths, resets, seed, *inputs[FIRST_WEIGHT:]

    def forward(self, inputs: Inputs, keep: bool) -> list[Tensor]:
        """Those of y, h and c that the module has; then, with `keep`, what `backward` needs."""
        work = self._training if keep else self._inference
        if (half := HALVES.get(inputs[FIRST_WEIGHT].dtype)) is not None:
            work = _on_halves(work, half)
            weights = [
                w if w.is_contiguous() else checked(w).contiguous() for w in inputs[FIRST_WEIGHT:]
            ]
            inputs = *inputs[:FIRST_WEIGHT], *weights
        return self._run(work, inputs, ())

    def backward(
        self, inputs: Inputs, kept: Sequence[Tensor], grads: Inputs, needed: Sequence[bool]
    ) -> list[Tensor]:
        """The gradients of the `needed` inputs, from those of `forward`'s results."""
        inputs = self.prepared(inputs, again=True)
        # A graph that was traced without gradients has kept nothing.
        kept = kept or self.forward(inputs, True)[self.results :]
        dtype, home, more = self._dtype, self._home, []
        for tensor in *kept, *grads:  # a saved-tensor hook may have changed their type
            is_other = tensor is not None and (tensor.dtype is not dtype or tensor.device != home)
            more.append(checked(tensor).to(home, dtype) if is_other else tensor)
        network, _, axes, dropout, *_, recompute = self._training
        work = Pass(
            network, "backward", axes, dropout, tuple(needed), dtype, len(needed), recompute
        )
        if inputs[FIRST_WEIGHT].dtype in HALVES:  # autograd narrows their gradients again
            inputs = widened([*inputs[:FIRST_WEIGHT], *map(checked, inputs[FIRST_WEIGHT:])])
        return self._run(work, inputs, more)

    def _run(self, work: Pass, inputs: Inputs, more: Inputs) -> list[Tensor]:
        check_alike(inputs, self._dtype, self._home)
        try:
            if is_profiling():
                name = "backward" if work.mode == "backward" else "forward"
                with torch.profiler.record_function(f"metalrnn::{self.options.cell}_{name}"):
                    return self._binder.run(work, (*inputs, *more))
            return self._binder.run(work, (*inputs, *more))
        except ShapeError as error:
            problem = str(error)
        # Shapes are checked only when a program is planned. Torch has its own words for most.
        check_shapes(self.options, inputs)
        shapes = self.network.weight_shapes()
        for (name, shape), weight in zip(shapes.items(), inputs[FIRST_WEIGHT:], strict=False):
            if weight is not None and weight.shape != shape:
                problem = f"Expected {name} size {shape}, got {list(weight.shape)}"
                break
        raise RuntimeError(problem)

    def _packed_tables(self, inputs: Inputs, again: bool) -> list[Tensor]:
        """The lengths and the starts. Kernels take their addresses from them, unchecked."""
        tables, (lengths, starts) = self._binder.tables, inputs[LENGTHS:SEED]
        if again and starts is not None:
            return [checked(table).to(tables, torch.int32) for table in (lengths, starts)]
        lengths = checked(lengths).to(CPU, torch.int64)
        found = np.from_dlpack(lengths).astype(np.int32), _starts(lengths, len(inputs[0]))
        return [_indices.send(torch.from_numpy(table), tables) for table in found]

    def _lengths(self, x: Tensor, lengths: Tensor, again: bool) -> Tensor:
        tables = self._binder.tables
        # Reading a GPU's values stalls it, and a CUDA graph forbids that. Kernels clamp them.
        is_capturing = lengths.is_cuda and torch.cuda.is_current_stream_capturing()
        if lengths.device == tables and (again or is_capturing):
            return lengths.to(torch.int32).contiguous()
        T, B = steps_and_rows(self.options.axes, x.shape)
        values = _checks.lengths(np.from_dlpack(lengths.to(CPU, torch.int64)), T, B)
        return _indices.send(torch.from_numpy(values), tables)


@functools.lru_cache(256)
def _on_halves(work: Pass, half: WeightType) -> Pass:
    assert isinstance(work.network, NetworkSpec)
    first = work.network.first._replace(matrix_type=half, other_type=half)
    return work._replace(network=work.network._replace(first=first))


def _starts(lengths: Tensor, tokens: int) -> NDArray[np.int32]:
    """Each step's first token, and then the number of tokens."""
    values = np.from_dlpack(lengths)
    is_sorted = values.ndim == 1 and values.size and (np.diff(values, append=1) <= 0).all()
    if not is_sorted or values.sum() != tokens or tokens >= 2**31:
        raise RuntimeError(
            f"the lengths of packed input must be positive, never rise, and add up to its {tokens} "
            f"tokens, which must be fewer than 2**31; got {values}"
        )
    rows = np.from_dlpack(transposed_counts(lengths))
    return np.concatenate([[0], rows]).cumsum(dtype=np.int32)


engine = functools.lru_cache(256)(Engine)
