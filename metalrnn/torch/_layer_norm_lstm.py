"""`LayerNormLSTM`: a ready layer on top of `Scan`."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from metalrnn import _checks
from metalrnn.backend.spec import parameter_name
from metalrnn.torch import _arguments
from metalrnn.torch._call import Options, check_shapes, initial_state, results_as_given, time_major
from metalrnn.torch._scan.layer import Scan

_NORMS = ("gain_ih", "gain_hh", "gain_c", "bias_c")
_FIELDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", *_NORMS)
_LARGEST = 2**31 - 1


def _step(
    x: Tensor, state: tuple[Tensor, Tensor], eps: float, *weights: Any
) -> tuple[Tensor, Tensor]:
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, gain_ih, gain_hh, gain_c, bias_c = weights
    h, c = state
    gates = F.layer_norm(F.linear(x, weight_ih), gain_ih.shape, gain_ih, bias_ih, eps)
    gates = gates + F.layer_norm(F.linear(h, weight_hh), gain_hh.shape, gain_hh, bias_hh, eps)
    i, f, g, o = gates.chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * F.layer_norm(c, gain_c.shape, gain_c, bias_c, eps).tanh()
    return h if weight_hr is None else F.linear(h, weight_hr), c


class LayerNormLSTM(nn.Module):
    """An LSTM with layer norm, in Ba's form. It has `torch.nn.LSTM`'s arguments and results.

        i, f, g, o = LN(W_ih x) + LN(W_hh h)        each norm is over all 4 H gates
        c' = sigmoid(f) c + sigmoid(i) tanh(g)      the raw c' is carried
        h' = sigmoid(o) tanh(LN(c'))

    The parameters have `nn.LSTM`'s names, where `bias_ih` and `bias_hh` are the first two norms'
    shifts. Beside them are `gain_ih`, `gain_hh`, `gain_c` and `bias_c`.
    """

    __module__ = "metalrnn.torch"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
        *,
        eps: float = 1e-5,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.input_size = _checks.integer("input_size", input_size, 1, _LARGEST)
        self.hidden_size = H = _checks.integer("hidden_size", hidden_size, 1, _LARGEST)
        self.num_layers = _checks.integer("num_layers", num_layers, 1, _LARGEST)
        self.proj_size = _checks.integer("proj_size", proj_size, 0, H - 1)
        self.bias = _checks.flag("bias", bias)
        self.batch_first = _checks.flag("batch_first", batch_first)
        self.bidirectional = _checks.flag("bidirectional", bidirectional)
        self.dropout, self.eps = _checks.probability("dropout", dropout), float(eps)
        directions, P = range(1 + self.bidirectional), self.proj_size or H
        self.scans = nn.ModuleList(Scan(_step, reverse=d > 0, backend=backend) for d in directions)
        for layer in range(self.num_layers):
            inputs = len(directions) * P if layer else self.input_size
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (4 * H, inputs),
                "weight_hh": (4 * H, P),
            }
            shapes |= {"bias_ih": (4 * H,), "bias_hh": (4 * H,), "bias_c": (H,)} if bias else {}
            shapes |= {"weight_hr": (P, H)} if proj_size else {}
            shapes |= {"gain_ih": (4 * H,), "gain_hh": (4 * H,), "gain_c": (H,)}
            for direction in directions:
                for field, shape in shapes.items():
                    values = torch.empty(shape, device=device, dtype=dtype)
                    setattr(self, parameter_name(field, layer, direction), nn.Parameter(values))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The matrices as in `nn.LSTM`, the gains to one and the shifts to zero."""
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters(recurse=False):
            if name.startswith("weight"):
                nn.init.uniform_(parameter, -bound, bound)
            else:
                nn.init.constant_(parameter, name.startswith("gain"))

    def flatten_parameters(self) -> None:
        """Does nothing: the kernels read each weight where it lies."""

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        *,
        lengths: Any = None,
        resets: Any = None,
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        """The output and the final (h, c). `lengths` and `resets` are as in `LSTM`."""
        if isinstance(input, PackedSequence):
            if lengths is not None or resets is not None:
                raise ValueError("lengths and resets need a padded input, got a PackedSequence")
            return self._forward_packed(input, hx)
        is_batched = _arguments.rank("LayerNormLSTM", input, (2, 3)) == 3
        options = self._options("TF" if not is_batched else "BTF" if self.batch_first else "TBF")
        if resets is not None:
            resets = time_major(options.axes, _arguments.as_resets(input, resets))
        if lengths is not None:
            lengths = _arguments.as_lengths(options, input, lengths).reshape(-1)
        y, *final = self._layers(options, input, hx, lengths, resets)
        return y, (final[0], final[1])

    def _forward_packed(self, packed: PackedSequence, hx: Any) -> tuple[Any, tuple[Tensor, Tensor]]:
        x, lengths = pad_packed_sequence(packed)
        y, h, c = self._layers(self._options("TBF"), x, hx, lengths, None)
        if (order := packed.sorted_indices) is not None:
            y, lengths = y.index_select(1, order), lengths[order.cpu()]
        return PackedSequence(pack_padded_sequence(y, lengths).data, *packed[1:]), (h, c)

    def _layers(
        self, options: Options, x: Tensor, hx: Any, lengths: Any, resets: Any
    ) -> list[Tensor]:
        inputs = x, *_arguments.split_state(options, hx)
        check_shapes(options, inputs)
        initial = zip(*initial_state(options, inputs), strict=True)
        x, finals = time_major(options.axes, x), []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            outputs = []
            for direction, scan in enumerate(self.scans):
                weights = [
                    getattr(self, parameter_name(f, layer, direction), None) for f in _FIELDS
                ]
                y, final = scan(
                    x, next(initial), self.eps, *weights, lengths=lengths, resets=resets
                )
                outputs.append(y)
                finals.append(final)
            x = torch.cat(outputs, 2) if self.bidirectional else outputs[0]
        return results_as_given(
            options, x, [torch.stack(part) for part in zip(*finals, strict=True)]
        )

    def _options(self, axes: str) -> Options:
        sizes = self.input_size, self.hidden_size, self.proj_size, self.num_layers, len(self.scans)
        return Options("lstm", *sizes, self.bias, axes, 0.0, None)

    def extra_repr(self) -> str:
        defaults = {"num_layers": 1, "bias": True, "batch_first": False, "dropout": 0}
        defaults |= {"bidirectional": False, "proj_size": 0}
        given = [
            f"{k}={getattr(self, k)}" for k, usual in defaults.items() if getattr(self, k) != usual
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *given])
