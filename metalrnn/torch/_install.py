"""Puts our kernels behind torch's own recurrent operators, for the whole process."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.nn.utils.rnn import PackedSequence

from metalrnn.backend.axes import PACKED
from metalrnn.torch import _arguments, _autograd, _cells, _internals
from metalrnn.torch._binders import check_backend
from metalrnn.torch._call import Inputs, Options, is_transformed

_DEVICE_KEYS = ("CPU", "CUDA", "MPS")

_library: torch.library.Library | None = None  # torch removes its kernels when it is dropped
_backend: str | None = None
_warned: set[object] = set()


class Installation:
    """What `install` returns. As a context manager, it puts back the state from before the call."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo = undo

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._undo()


def install(backend: str | None = None) -> Installation:
    """Run torch's own LSTM, GRU and RNN, and their cells, on our kernels in the whole process.

    No class and no model changes. A call that our kernels cannot serve goes to torch's, with one
    warning for each cause. Call this, and `uninstall`, while no other thread runs such a module.

    Args:
        backend: The name of the device that does the work. None follows the tensors.

    Returns:
        An object for `with mt.install():`. Otherwise it can be dropped.
    """
    global _library, _backend
    check_backend(backend)
    undo = uninstall if _library is None else functools.partial(install, _backend)
    _backend = backend
    if _library is None:
        _warned.clear()
        _library = _registered()
    return Installation(undo)


def uninstall() -> None:
    """Give torch its own kernels back. Does nothing if ours are not installed."""
    global _library
    _library = None


def is_installed() -> bool:
    return _library is not None


def _registered() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name, cell in _cells.BY_NAME.items():
        layers, step = (getattr(torch.ops.aten, cell.aten + end) for end in ("", "_cell"))
        for operator, run in (layers.input, _dense), (layers.data, _packed), (step.default, _step):
            kernel = _kernel(operator, functools.partial(run, name))
            for key in _DEVICE_KEYS:
                library.impl(operator, kernel, f"Autograd{key}")
                library.impl(operator, _without_gradients(kernel), key)
    return library


def _without_gradients(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A device's own key is reached only where autograd is switched off, as in inference mode."""

    def below_autograd(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return kernel(*arguments)
        with torch.no_grad():
            return kernel(*arguments)

    return torch.compiler.disable(below_autograd, recursive=False)  # type: ignore[no-any-return]


def _kernel(operator: Any, run: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    @torch.compiler.disable  # after a graph break at torch's module, Dynamo would trace this
    def kernel(*arguments: Any) -> Any:
        tensors = _tensors(arguments)
        cause = None
        if not _autograd.is_plain(tensors):
            if _internals.is_for_tracing(tensors):  # so that graphs are as they are without us
                return operator.decompose(*arguments)
            cause = _obstacle(tensors)
        kind: object = cause
        if cause is None:
            try:
                results = run(*arguments)
                return results[0] if len(results) == 1 else tuple(results)
            except (TypeError, ValueError, RuntimeError) as error:
                cause, kind = str(error), (type(error), tensors[0].dtype, tensors[0].device)
        # A call that is wrong gets torch's own error here, and no warning.
        results = _internals.torchs_own_kernel(operator, arguments)
        if kind not in _warned:
            _warned.add(kind)
            message = (
                f"metalrnn.torch.install left {operator.name()} to torch's own kernel: {cause}"
            )
            warnings.warn(message, stacklevel=3)
        return results

    return kernel  # type: ignore[no-any-return]


def _tensors(arguments: Sequence[Any]) -> list[Tensor]:
    tensors = []
    for argument in arguments:
        if type(argument) is list:
            tensors += argument
        elif argument is not None and type(argument) not in (bool, int, float):
            tensors.append(argument)
    return tensors


def _obstacle(tensors: Sequence[Tensor]) -> str | None:
    """Why a call cannot be served from inside torch's operator, though it may be valid."""
    for tensor in tensors:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return f"it was given a {type(tensor).__name__}, which has operators of its own"
    if is_transformed(tensors):
        return "it was called under a torch.func transform, which needs metalrnn.torch.convert"
    if any(unpack_dual(tensor).tangent is not None for tensor in tensors):
        return "our kernels have no forward-mode derivative"
    return None


# Each of the next three takes a cell's name, and then the arguments of one of torch's operators.


def _dense(cell: str, x: Tensor, hx: Any, weights: Inputs, *settings: Any) -> Sequence[Tensor]:
    options = _options(cell, "BTF" if settings[-1] else "TBF", weights, *settings[:-1])
    seed = _arguments.draw_seed(x) if options.dropout else None
    state = _arguments.split_state(options, hx)
    return _arguments.run(options, (x, *state, None, None, seed, *weights))


def _packed(
    cell: str, data: Tensor, batch_sizes: Tensor, hx: Any, weights: Inputs, *settings: Any
) -> Sequence[Tensor]:
    options = _options(cell, PACKED, weights, *settings)
    return _arguments.run_packed(options, PackedSequence(data, batch_sizes), hx, weights)


def _step(cell: str, x: Tensor, hx: Any, *given: Any) -> Sequence[Tensor]:
    weights = _arguments.both_biases_or_neither(*given)
    options = _options(cell, "BF", weights, len(weights) == 4, 1, 0.0, False, False)
    state = _arguments.split_state(options, hx)
    return _arguments.run(options, (x, *state, None, None, None, *weights))


def _options(
    cell: str,
    axes: str,
    weights: Inputs,
    bias: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> Options:
    """The operators take no sizes: the weights have them."""
    directions, fields = 2 if bidirectional else 1, 4 if bias else 2
    count = layers * directions
    if layers < 1 or len(weights) not in (count * fields, count * (fields + 1)):
        raise ValueError(f"params must be {count * fields} tensors, got {len(weights)}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be from 0 to 1, got {dropout}")
    (_, I), (_, H), P = weights[0].shape, weights[1].shape, 0
    if len(weights) > count * fields:
        P, H = weights[fields].shape
    dropout = dropout if training and layers > 1 else 0.0
    return Options(cell, I, H, P, layers, directions, bias, axes, dropout, _backend)
