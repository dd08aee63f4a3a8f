"""A fuzz target for what only PyTorch gives the shaders: packed input, and weights in bfloat16."""

from typing import Any

import metalrnn.torch as mt


class LSTM(mt.LSTM):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, backend="emulator")
