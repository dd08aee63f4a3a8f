"""Strided tensors with bounded sizes, written once for all devices.

A bounded axis has a `Dim` in the tensor's shape, and in its layout the room that it takes: at least
the real size, and at most the bound. Kernels work on all the room. The padding holds arbitrary but
initialised values, and is masked wherever it could reach a result.
"""

# First, because its methods and the other modules refer to each other.
from metalrnn._tensor.core import Tensor

__all__ = ["Tensor"]
