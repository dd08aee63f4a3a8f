"""The GPU's array: a view of a launcher's buffer."""

from typing import TypeAlias

from metalrnn.backend.view import View

GpuArray: TypeAlias = View
