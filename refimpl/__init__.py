"""The golden reference: plain float64 loops that read like the equations.

It shares no code with the kernels that it judges, and you can check your own against it. Its
code is in `golden/`. The tuned CPU kernels in `tuned/` are private.
"""

if __name__ != "metalrnn.refimpl":  # a second name would poison Numba's on-disk cache
    raise ImportError("import metalrnn.refimpl, not refimpl")

from metalrnn.refimpl import _interrupts

with _interrupts.interrupts_deferred():  # a half-imported Numba cannot be imported again
    from metalrnn.refimpl.golden.dropout import dropout_mask
    from metalrnn.refimpl.golden.functions import (
        gru_backward,
        gru_forward,
        lstm_backward,
        lstm_forward,
        lstm_gates,
        lstm_gates_backward,
        rnn_backward,
        rnn_forward,
    )
    from metalrnn.refimpl.golden.network import Gradients

__all__ = [
    "Gradients",
    "dropout_mask",
    "gru_backward",
    "gru_forward",
    "lstm_backward",
    "lstm_forward",
    "lstm_gates",
    "lstm_gates_backward",
    "rnn_backward",
    "rnn_forward",
]
