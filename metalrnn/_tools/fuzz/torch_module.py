"""Modules with the interface of `torch.nn.LSTM`, `GRU` or `RNN`, as targets."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from metalrnn._tools.fuzz import torch_modes
from metalrnn._tools.fuzz.arrays import Array, layout_of
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.cells import CELLS
from metalrnn._tools.fuzz.protocol import Interface, Refused, Results, TargetError, is_drop_in

_HALVES = torch.float16, torch.bfloat16


def torch_factories(device: str) -> dict[str, Callable[..., Any]]:
    if not getattr(torch, device).is_available():
        raise TargetError(f"torch {torch.__version__} finds no {device} device here")
    return {
        kind: functools.partial(getattr(torch.nn, cell.class_name), device=device)
        for kind, cell in CELLS.items()
    }


class TorchModule:
    def __init__(self, module: Any, dtype: str) -> None:
        self._dtype = getattr(torch, dtype)
        try:
            self._module = module if dtype == "float32" else module.to(self._dtype)
        except TypeError as error:  # as on mps
            raise Refused(dtype) from error
        # A wrapper's names have a prefix, as in "rnn.weight_ih_l0".
        self._parameters = {n.rpartition(".")[2]: p for n, p in module.named_parameters()}
        if "weight_ih_l0" not in self._parameters:
            raise Refused("its parameters do not have torch.nn.LSTM's names")
        self._device = self._parameters["weight_ih_l0"].device
        self._keywords = inspect.signature(module.forward).parameters
        self.interface = Interface(uses_torch=True, packs="lengths" not in self._keywords)
        self._prepared: tuple[Recurrent, Any] | None = None  # the last call, and its graph

    def load(self, weights: dict[str, Array]) -> None:
        with torch.no_grad():
            for name, data in weights.items():
                self._parameters[name].copy_(torch.from_numpy(data.copy()))

    def rounded(
        self, weights: dict[str, Array], inputs: dict[str, Array]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        def each(arrays: dict[str, Array]) -> dict[str, Array]:
            return {name: _array(self._tensor(data)) for name, data in arrays.items()}

        return each(weights), each(inputs)

    def run(
        self, call: Recurrent, inputs: dict[str, Array], seed: int | None
    ) -> tuple[Results, Callable[[], Results]]:
        given = {name: self._tensor(data) for name, data in inputs.items()}
        leaves = {name: given[name] for name in ("x", *call.cell.initial_states) if name in given}
        for leaf in leaves.values():
            leaf.requires_grad_(call.mode != "inference")
        self._module.train(call.mode == "training")
        if is_drop_in(type(self._module)):
            self._module.recompute = call.recompute
        with torch.set_grad_enabled(call.mode != "inference"):
            outputs = self._forward(call, given, seed)

        def backward() -> Results:
            if not call.gradients:
                return {}
            self._module.zero_grad()
            with torch_modes.entered(call.torch_mode):
                torch.autograd.backward(
                    [outputs[name.removeprefix("grad_")] for name in call.gradients],
                    [given[name] for name in call.gradients],
                )
            return {
                f"grad_{name}": _array(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
                for name, leaf in (leaves | self._parameters).items()
            }

        return {name: _array(value) for name, value in outputs.items()}, backward

    def _forward(
        self, call: Recurrent, given: dict[str, torch.Tensor], seed: int | None
    ) -> dict[str, torch.Tensor]:
        x: Any = given["x"]
        cell = call.cell
        state = cell.joined([given[name] for name in cell.initial_states]) if call.state else None
        controls = {name: given[name] for name in ("lengths", "resets") if name in given}
        if "resets" in controls and "resets" not in self._keywords:
            raise Refused("resets")
        packs = "lengths" in controls and (call.packed or self.interface.packs)
        if packs:
            lengths = controls.pop("lengths").cpu().contiguous()
            if not x.numel() or not lengths.all():
                raise Refused("lengths of zero")
            x = pack_padded_sequence(x, lengths, call.batch_first, enforce_sorted=False)

        if call.torch_mode == "install" and controls:
            raise Refused("lengths or resets as keywords of torch's own forward")
        rnn = self._module
        if call.torch_mode or call.warm:
            # A repeat of the call uses the same graph, so that a dropout seed fixed in it shows.
            if self._prepared is None or self._prepared[0] is not call:
                made = torch_modes.prepared(rnn, call.torch_mode, call.warm, x, state, **controls)
                self._prepared = call, made
            rnn = self._prepared[1]
        if seed is not None and call.drops:
            torch.manual_seed(seed)
        with torch_modes.entered(call.torch_mode):
            y, final = rnn(x, state, **controls)
        if packs:
            y, _ = pad_packed_sequence(y, call.batch_first, total_length=call.steps)
        return {"y": y, **cell.split(final)}

    def _tensor(self, data: Array) -> torch.Tensor:
        """The same view, unless it is flipped: torch has no negative strides."""
        storage, *layout = layout_of(data if min(data.strides) >= 0 else data.copy())
        dtype = self._dtype if data.dtype.kind == "f" else None
        return torch.tensor(storage, dtype=dtype, device=self._device).as_strided(*layout)  # type: ignore[arg-type]


def _array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return np.array((tensor.float() if tensor.dtype in _HALVES else tensor).numpy())
