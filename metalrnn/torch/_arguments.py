"""Brings what users pass to a module into the form that the operators take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from metalrnn import _checks
from metalrnn.backend.axes import steps_and_rows
from metalrnn.backend.program import FIRST_WEIGHT
from metalrnn.torch import _autograd, _onnx, _packed
from metalrnn.torch._call import HALVES, Inputs, Options, are_halves, check_shapes, has_c


def run(options: Options, inputs: Inputs) -> Sequence[Tensor]:
    """Run in the weights' type, or in float32 if that is narrower. Results have the weights'."""
    x, h, c = inputs[:3]
    dtype = inputs[FIRST_WEIGHT].dtype
    if (
        x.dtype is dtype
        and dtype not in HALVES
        and (h is None or h.dtype is dtype)
        and (c is None or c.dtype is dtype)
    ):
        return _autograd.run(options, inputs)
    _check_types(options, inputs, dtype)
    wide = torch.float32 if dtype in HALVES else dtype
    as_is = inputs[FIRST_WEIGHT:] if are_halves(inputs[FIRST_WEIGHT:]) else ()
    rest = inputs[: len(inputs) - len(as_is)]
    widened = [t.to(wide) if t is not None and t.is_floating_point() else t for t in rest]
    return [result.to(dtype) for result in _autograd.run(options, (*widened, *as_is))]


def run_packed(options: Options, packed: PackedSequence, hx: Any, weights: Inputs) -> list[Tensor]:
    """The output's packed data and the final state, for our modules and for `install`."""
    state = split_state(options, hx)
    if _onnx.is_exporting():
        state_in_order = _rows(state, packed.sorted_indices)
        data, *final = _onnx.run_packed(options, packed, state_in_order, weights)
        return [data, *_rows(final, packed.unsorted_indices)]
    x, lengths = _packed.as_input(packed)
    if lengths is None:
        options = options._replace(axes="TBF")
    if hx is not None:
        check_shapes(options, (x, *state, lengths))
    seed = draw_seed(x) if options.dropout else None
    inputs = x, *_rows(state, packed.sorted_indices), lengths, None, seed, *weights
    y, *final = run(options, inputs)
    return [y.flatten(0, -2), *_rows(final, packed.unsorted_indices)]


def _rows(state: Inputs, order: Tensor | None) -> Inputs:
    """The parts of a state with their rows in another order."""
    return [
        part if part is None or order is None else part.index_select(1, order) for part in state
    ]


def both_biases_or_neither(
    ih: Tensor, hh: Tensor, bias_ih: Tensor | None = None, bias_hh: Tensor | None = None
) -> list[Tensor]:
    """A cell's weights. Torch lets users set just one of its biases to None."""
    if bias_ih is None and bias_hh is None:
        return [ih, hh]
    return [ih, hh, *[ih.new_zeros(ih.shape[0]) if b is None else b for b in (bias_ih, bias_hh)]]


def _check_types(options: Options, inputs: Inputs, dtype: torch.dtype) -> None:
    """Under autocast any floats may meet. Otherwise all must have the weights' type."""
    for name, tensor in zip(("input", "hx", "hx"), inputs, strict=False):
        if tensor is None:
            continue
        kind = tensor.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        if tensor.dtype is not dtype and not (autocast and tensor.is_floating_point()):
            error = ValueError if name == "input" and "T" in options.axes else RuntimeError
            raise error(
                f"RNN {name} dtype ({tensor.dtype}) does not match weight dtype ({dtype}). Convert "
                f"{name}: {name}.to({dtype}), or convert model: model.to({tensor.dtype})"
            )


def _not_a_tensor(name: str, value: object) -> TypeError:
    return TypeError(f"{name} must be a Tensor, got {type(value).__name__}")


def rank(module: str, x: Any, allowed: tuple[int, int]) -> int:
    if not isinstance(x, Tensor):
        raise _not_a_tensor("input", x)
    if (got := x.dim()) not in allowed:
        raise ValueError(
            f"{module}: Expected input to be {allowed[0]}D or {allowed[1]}D, got {got}D instead"
        )
    return got


def split_state(options: Options, hx: Any) -> tuple[Tensor | None, Tensor | None]:
    """h and c, from a pair or from one tensor."""
    if hx is None:
        return None, None
    if not has_c(options):
        if not isinstance(hx, Tensor):
            raise _not_a_tensor("hx", hx)
        return hx, None
    is_sequence = isinstance(hx, (tuple, list))
    if not is_sequence or len(hx) != 2:
        got = f"{len(hx)} items" if is_sequence else f"a {type(hx).__name__}"
        error = RuntimeError if is_sequence or "T" in options.axes else TypeError
        raise error(f"an LSTM expects two hidden states: hx must be a pair (h, c), got {got}")
    h, c = hx
    if not (isinstance(h, Tensor) and isinstance(c, Tensor)):
        raise _not_a_tensor("each part of hx", c if isinstance(h, Tensor) else h)
    return h, c


def as_lengths(options: Options, x: Tensor, lengths: Any) -> Tensor:
    """One integer a row. The engine checks the values, which a tracer cannot see."""
    _, B = steps_and_rows(options.axes, x.shape)
    tensor = _as_tensor("lengths", lengths)
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    if tensor.numel() and (not is_integer or tensor.dtype is torch.bool):
        raise TypeError(f"lengths must be integers, got {tensor.dtype}")
    if tensor.shape != (B,) and ("B" in options.axes or tensor.dim()):
        raise ValueError(f"lengths must have shape ({B},), one a row, got {tuple(tensor.shape)}")
    return tensor


def as_resets(x: Tensor, resets: Any) -> Tensor:
    tensor = _as_tensor("resets", resets)
    if tensor.dtype is not torch.bool:
        raise TypeError(f"resets must be booleans, got {tensor.dtype}: convert them with .bool()")
    if tensor.shape != x.shape[:-1]:
        raise ValueError(
            f"resets must have shape {tuple(x.shape[:-1])}, like the input without its features, "
            f"got {tuple(tensor.shape)}"
        )
    return tensor


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not torch.compiler.is_compiling():
        _checks.unmasked(name, value)
    try:
        # Torch refuses NumPy's negative strides.
        return torch.tensor(value.copy() if isinstance(value, np.ndarray) else value, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a tensor, an array or a list: {error}") from None


def draw_seed(x: Tensor) -> Tensor:
    """From torch's CPU generator, which `manual_seed` sets and checkpointing rewinds."""
    if x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "dropout between recurrent layers cannot be captured in a CUDA graph: "
            "every replay would use the same mask"
        )
    return torch.randint(2**62, (), device="cpu")
