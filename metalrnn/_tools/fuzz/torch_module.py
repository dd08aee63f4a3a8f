"""Modules with the interface of `torch.nn.LSTM` or `torch.nn.GRU`, as targets."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from metalrnn._tools.fuzz.arrays import Array, layout_of
from metalrnn._tools.fuzz.case import Recurrent
from metalrnn._tools.fuzz.targets import Interface, Refused, Results, TargetError


def torch_factories(device: str) -> dict[str, Callable[..., Any]]:
    if not getattr(torch, device).is_available():
        raise TargetError(f"torch {torch.__version__} finds no {device} device here")
    return {
        "lstm": functools.partial(torch.nn.LSTM, device=device),
        "gru": functools.partial(torch.nn.GRU, device=device),
    }


class TorchModule:
    def __init__(self, module: Any, dtype: str) -> None:
        try:
            self._module = module.double() if dtype == "float64" else module
        except TypeError as error:  # as on mps
            raise Refused(dtype) from error
        # A wrapper's names have a prefix, as in "rnn.weight_ih_l0".
        self._parameters = {n.rpartition(".")[2]: p for n, p in module.named_parameters()}
        if "weight_ih_l0" not in self._parameters:
            raise Refused("its parameters do not have torch.nn.LSTM's names")
        self._device = self._parameters["weight_ih_l0"].device
        self._keywords = inspect.signature(module.forward).parameters
        self.interface = Interface(uses_torch=True, packs="lengths" not in self._keywords)

    def load(self, weights: dict[str, Array]) -> None:
        with torch.no_grad():
            for name, data in weights.items():
                self._parameters[name].copy_(torch.from_numpy(data.copy()))

    def run(
        self, call: Recurrent, inputs: dict[str, Array], seed: int | None
    ) -> tuple[Results, Callable[[], Results]]:
        given = {name: self._tensor(data) for name, data in inputs.items()}
        leaves = {name: given[name] for name in ("x", "h0", "c0") if name in given}
        for leaf in leaves.values():
            leaf.requires_grad_(call.mode != "inference")
        if seed is not None and call.drops:
            torch.manual_seed(seed)
        self._module.train(call.mode == "training")
        with torch.set_grad_enabled(call.mode != "inference"):
            outputs = self._forward(call, given)

        def backward() -> Results:
            if not call.gradients:
                return {}
            self._module.zero_grad()
            torch.autograd.backward(
                [outputs[name.removeprefix("grad_")] for name in call.gradients],
                [given[name] for name in call.gradients],
            )
            return {
                f"grad_{name}": _array(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)
                for name, leaf in (leaves | self._parameters).items()
            }

        return {name: _array(value) for name, value in outputs.items()}, backward

    def _forward(self, call: Recurrent, given: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        x = given["x"]
        state = (given["h0"], given["c0"]) if "c0" in given else given.get("h0")
        controls = {
            n: given[n] for n in ("lengths", "resets") if n in given and n in self._keywords
        }
        if "resets" in given and "resets" not in controls:
            raise Refused("resets")
        if "lengths" in given and "lengths" not in controls:
            lengths = given["lengths"].cpu().contiguous()
            if not x.numel() or not lengths.all():
                raise Refused("lengths of zero")
            packed = pack_padded_sequence(x, lengths, call.batch_first, enforce_sorted=False)
            y, final = self._module(packed, state, **controls)
            y, _ = pad_packed_sequence(y, call.batch_first, total_length=call.steps)
        else:
            y, final = self._module(x, state, **controls)
        states = dict(zip("hc", final, strict=True)) if call.kind == "lstm" else {"h": final}
        return {"y": y, **states}

    def _tensor(self, data: Array) -> torch.Tensor:
        """The same view, unless it is flipped: torch has no negative strides."""
        storage, *layout = layout_of(data if min(data.strides) >= 0 else data.copy())
        return torch.tensor(storage, device=self._device).as_strided(*layout)  # type: ignore[arg-type]


def _array(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    return np.array((tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy())
