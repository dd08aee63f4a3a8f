"""Sends a call's integer tables, such as its lengths, from the host to a CUDA device.

Recent ones are remembered by their contents. That spares the backward pass and stacked modules a
copy that stalls the stream, and lets a CUDA graph, which cannot copy, capture a warmed-up call.
"""

import functools

import numpy as np
import torch
from torch import Tensor

_captured: dict[int, Tensor] = {}  # graphs hold their addresses, for as long as they like


def send(table: Tensor, home: torch.device) -> Tensor:
    """A one-axis CPU tensor on `home`, for reading only."""
    if home.type != "cuda" or not table.numel() or torch.compiler.is_compiling():
        return table.to(home)
    copy = _copy(np.from_dlpack(table).tobytes(), table.dtype, home)
    if torch.cuda.is_current_stream_capturing():
        _captured[id(copy)] = copy
    else:
        copy.record_stream(torch.cuda.current_stream(home))
    return copy


@functools.lru_cache(16)
def _copy(contents: bytes, dtype: torch.dtype, home: torch.device) -> Tensor:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("to capture a call in a CUDA graph, first run it with the same lengths")
    with torch.inference_mode(False):  # a later call may have to save it for backward
        return torch.frombuffer(bytearray(contents), dtype=dtype).to(home)
