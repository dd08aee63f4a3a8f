"""The device protocol on any launcher."""

from collections.abc import Sequence

import numpy as np

from metalrnn.backend.gpu import ops, pointwise, rnn
from metalrnn.backend.gpu.copy import copy, fill
from metalrnn.backend.gpu.runtime import Runtime
from metalrnn.backend.launchers.base import Launcher
from metalrnn.backend.protocol import DTYPES, HostArrays, Layer, Work


class GpuDevice(Runtime):
    dtypes = DTYPES - {np.dtype(np.float64)}  # Metal has no double

    # These take the runtime first, and so serve as methods.
    copy = copy
    fill = fill
    dropout = pointwise.dropout
    lstm_gates = pointwise.lstm_gates
    lstm_gates_backward = pointwise.lstm_gates_backward

    def __init__(self, launcher: Launcher) -> None:
        super().__init__(launcher)
        self.ops = ops.GpuOps(self)
        self.recurrent = rnn.Recurrent(self)
        self.layer = self.recurrent.layer
        self.saved_width = self.recurrent.saved_width
        self.check_size = self.recurrent.check_size
        self.estimate_seconds = self.recurrent.estimate_seconds

    def recorded(self, work: Work, layers: Sequence[Layer], given: HostArrays) -> None:
        """Carrying host arrays here and back costs more than a recording would save."""

    def kernels(self) -> list[str]:
        usable = [*self.recurrent.usable_variants(), *pointwise.variants(), *ops.variants()]
        return list(dict.fromkeys(shader.name for shader in usable))
