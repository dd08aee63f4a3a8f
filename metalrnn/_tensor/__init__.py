"""Strided tensors with bounded sizes, written once for all devices.

A bounded axis has a `Dim` in the tensor's shape, and in its layout the room that it takes: at least
the real size, and at most the bound. Kernels work on all the room. The padding holds arbitrary but
initialised values, and is masked wherever it could reach a result.
"""

from metalrnn._tensor import (
    core,
    creation,
    dlpack,
    elementwise,
    indexing,
    padding,
    reductions,
    sizes,
    views,
    writes,
)
from metalrnn._tensor.core import Tensor

__all__ = ["Tensor"]

core.functions = core.Functions(
    is_operand=creation.is_operand,
    apply=elementwise.apply,
    update=writes.update,
    product=sizes.product,
    permute_dims=views.permute_dims,
    moved=views.moved,
    converted=creation.converted,
    asarray=creation.asarray,
    resolved=padding.resolved,
    get=indexing.get,
    put=indexing.put,
    negative=elementwise.negative,
    invert=elementwise.invert,
    matmul=reductions.matmul,
    replace=writes.replace,
    sum=reductions.sum,
    export=dlpack.export,
    dlpack_device=dlpack.device_of,
)
