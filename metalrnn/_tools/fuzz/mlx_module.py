"""MLX's layers and ours for MLX, as targets: stacked, and given metalrnn's NumPy interface.

Here `device` is the whole target, such as "mlx:gpu" or "metalrnn.mlx:emulator".
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import metalrnn.mlx as mm
from metalrnn._tools.fuzz.arrays import Array, layout_of
from metalrnn._tools.fuzz.cells import CELLS
from metalrnn._tools.fuzz.protocol import OUR_MLX, Abilities, TargetError
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu import catalog
from metalrnn.mlx import _routes

Arrays = dict[str, mx.array]


def abilities(target: str) -> Abilities:
    library, _, place = target.partition(":")
    fixed: dict[str, Any] = {"dropout": 0.0, "proj_size": 0.0}
    if place == "gpu" and not mx.is_available(mx.gpu):
        raise TargetError(f"MLX {mx.__version__} finds no GPU here")
    if library != OUR_MLX:
        fixed |= {"lengths": None, "resets": None}
        return Abilities(target, tuple(CELLS), float64=False, fixed=tuple(fixed.items()))
    try:
        route = _routes.find(place)
    except DeviceError as error:
        raise TargetError(str(error)) from None
    kernels = () if route is _routes.CPU else sorted(s.name for s in catalog.pure_variants())
    return Abilities(target, tuple(CELLS), False, tuple(kernels), fixed=tuple(fixed.items()))


class _Network:
    """Takes the arguments and the weights of the class of that name in `torch.nn`."""

    def __init__(
        self,
        class_name: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        bidirectional: bool = False,
        nonlinearity: str = "tanh",
        *,
        device: str,
        weight_dtype: str = "float32",  # of the two matrices
    ) -> None:
        library, _, place = device.partition(":")
        self._is_ours, self._batch_first = library == OUR_MLX, batch_first
        self._device = mx.gpu if place == "gpu" else mx.cpu
        self._matrix_type = getattr(mx, weight_dtype)
        self._states = ("h0", "c0") if class_name == "LSTM" else ("h0",)
        options: dict[str, Any] = {"backend": place} if self._is_ours else {}
        options |= {"nonlinearity": nn.relu} if nonlinearity == "relu" else {}
        make, D = getattr(mm if self._is_ours else nn, class_name), 1 + bidirectional
        widths = [input_size] + [D * hidden_size] * (num_layers - 1)
        self._layers = [[make(I, hidden_size, bias, **options) for _ in range(D)] for I in widths]

    def load_state_dict(self, weights: dict[str, Array]) -> None:
        self._weights = {
            name: _view(data).astype(self._matrix_type if data.ndim == 2 else mx.float32)
            for name, data in weights.items()
        }

    def state_dict(self) -> dict[str, Array]:
        return dict(zip(self._weights, _on_host([*self._weights.values()]), strict=True))

    def __call__(self, x: Array, state: Any = None, **controls: Array) -> tuple[Array, Any]:
        return self.forward(x, state, training=False, **controls)[:2]

    def forward(
        self,
        x: Array,
        state: Any = None,
        training: bool = True,
        seed: object = None,
        **controls: Array,
    ) -> tuple[Array, Any, Any]:
        if controls and not self._is_ours:
            raise NotImplementedError("mlx.nn takes no lengths or resets")
        parts = () if state is None else state if isinstance(state, tuple) else (state,)
        given = {"x": x, **dict(zip(self._states, parts, strict=False))}
        arrays = {name: _view(data) for name, data in given.items()} | self._weights
        run = functools.partial(self._run, training, {n: _view(a) for n, a in controls.items()})
        with mx.stream(self._device):
            y, *final = outputs = _on_host(run(arrays, self._is_ours))
        return y, tuple(final) if len(final) > 1 else final[0], (run, arrays, outputs)

    def backward(self, tape: Any, **incoming: Array) -> SimpleNamespace:
        run, arrays, outputs = tape
        names = zip(("grad_y", "grad_h", "grad_c"), outputs, strict=False)
        cotangents = [_view(incoming.get(name, np.zeros_like(output))) for name, output in names]
        # A weight that is used twice gets the sum of two gradients, each rounded to its type.
        paired = self._is_ours and self._matrix_type == mx.float32
        with mx.stream(self._device):
            _, gradients = mx.vjp(
                lambda *values: run(dict(zip(arrays, values, strict=True)), paired),
                list(arrays.values()),
                cotangents,
            )
            found = dict(zip(arrays, _on_host(gradients), strict=True))
        return SimpleNamespace(weights={name: found.pop(name) for name in self._weights}, **found)

    def _run(
        self, training: bool, controls: Arrays, arrays: Arrays, paired: bool
    ) -> list[mx.array]:
        """y and the final state. If `paired`, two directions' y comes from `mm.Bidirectional`."""
        x, finals = arrays["x"], list[list[mx.array]]()
        is_time_major = x.ndim == 3 and not self._batch_first
        if is_time_major:
            x, controls = x.swapaxes(0, 1), {name: a.T for name, a in controls.items()}
        for index, directions in enumerate(self._layers):
            halves, starts = [], []
            for reverse, layer in enumerate(directions):
                _load(layer.train(training), arrays, f"_l{index}{'_reverse' * reverse}")
                starts.append(
                    [arrays[n][len(finals)] if n in arrays else None for n in self._states]
                )
                sequences = self._call(layer, x, starts[-1], controls, bool(reverse))
                ends = zip(sequences, starts[-1], strict=True)
                finals.append([_final(*end, controls.get("lengths"), reverse) for end in ends])
                halves.append(sequences[0])
            if paired and len(directions) == 2:  # so y checks this, and the state `reverse`
                both = mm.Bidirectional(*directions).train(training)
                x = both(x, *zip(*starts, strict=True), **controls)
            else:
                x = mx.concatenate(halves, -1)
        y = x.swapaxes(0, 1) if is_time_major else x
        return [y, *(mx.stack(list(parts)) for parts in zip(*finals, strict=True))]

    def _call(
        self, layer: Any, x: mx.array, state: list[Any], controls: Arrays, reverse: bool
    ) -> list[mx.array]:
        if self._is_ours:
            results, time = layer(x, *state, **controls, reverse=reverse), slice(None)
        else:
            time = slice(None, None, -1 if reverse else 1)
            results = layer(x[..., time, :], *state)
        return [r[..., time, :] for r in (results if isinstance(results, tuple) else [results])]


def _factory(class_name: str) -> Callable[..., _Network]:
    return functools.partial(_Network, class_name)


LSTM, GRU, RNN = map(_factory, ("LSTM", "GRU", "RNN"))


def _load(layer: Any, arrays: Arrays, suffix: str) -> None:
    """In MLX's operations, so that the gradients come back under torch's names."""
    names = ("Wxh", "Whh") if isinstance(layer, nn.RNN) else ("Wx", "Wh")
    layer.update(
        dict(zip(names, (arrays[f"weight_{w}{suffix}"] for w in ("ih", "hh")), strict=True))
    )
    if f"bias_ih{suffix}" not in arrays:
        return
    from_x, from_h, H = arrays[f"bias_ih{suffix}"], arrays[f"bias_hh{suffix}"], layer.hidden_size
    if isinstance(layer, nn.GRU):
        layer.b, layer.bhn = from_x + mx.pad(from_h[:-H], (0, H)), from_h[-H:]
    else:
        layer.bias = from_x + from_h


def _final(
    sequence: mx.array, start: mx.array | None, lengths: mx.array | None, reverse: int
) -> mx.array:
    """The state after a row's last step. A row of no steps keeps the one that it started with."""
    if lengths is None or not lengths.size:  # MLX cannot differentiate an empty gather
        return sequence[..., 0 if reverse else -1, :]
    last = (
        sequence[:, 0] if reverse else sequence[mx.arange(len(lengths)), mx.maximum(lengths - 1, 0)]
    )
    return mx.where(lengths[:, None] > 0, last, 0 if start is None else start)


def _view(data: Array) -> mx.array:
    """The same view, unless it is flipped: `as_strided` is not meant for negative strides."""
    if not data.size or min(data.strides) < 0:
        return mx.array(data.copy())
    storage, *layout = layout_of(data)
    return mx.as_strided(mx.array(storage), *layout)


def _on_host(arrays: list[mx.array]) -> list[Array]:
    arrays = [array.astype(mx.float32) for array in arrays]
    mx.eval(arrays)
    return [*map(np.array, arrays)]
