"""Sends a call's integer tables, such as its lengths, from the host to a GPU.

On CUDA, recent ones are remembered by their contents. That spares the backward pass and stacked
modules a copy that stalls the stream, and lets a CUDA graph, which cannot copy, capture a warmed-up
call. On MPS the copy does not wait.
"""

import functools
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalrnn.backend.resources import locks

_captured: dict[int, Tensor] = {}  # graphs hold their addresses, for as long as they like

_being_copied: deque[tuple[Tensor, Any]] = deque()  # each with an event that follows its copy
_lock = locks.renewed()


def move(table: Tensor, home: torch.device) -> Tensor:
    """Any tensor on `home`."""
    from_host_to_mps = home.type == "mps" and table.is_cpu and table.numel()
    if from_host_to_mps and not torch.compiler.is_compiling():
        return copy_without_waiting(table, home, torch.mps)
    return table.to(home)


def copy_without_waiting(table: Tensor, home: torch.device, mps: Any) -> Tensor:
    """The GPU reads the host's memory later, and torch may neither copy that nor keep it alive."""
    source, event = table.clone(memory_format=torch.contiguous_format), mps.Event()
    with _lock:
        while _being_copied and _being_copied[0][1].query():
            _being_copied.popleft()
        try:
            return source.to(home, non_blocking=True)
        finally:
            event.record()
            _being_copied.append((source, event))


def send(table: Tensor, home: torch.device) -> Tensor:
    """A one-axis CPU tensor on `home`, for reading only."""
    if home.type != "cuda" or not table.numel() or torch.compiler.is_compiling():
        return move(table, home)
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
