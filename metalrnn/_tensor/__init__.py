"""Strided tensors with bounded sizes, written once for all devices.

A bounded axis has a `Dim` in the tensor's shape. Its size in the layout is called its *room*, which
is at least the real size and at most the bound. Kernels work on all the room. The elements past the
real size are *padding*. They hold arbitrary but initialised values, and are masked wherever they
could reach a result. A *shifted* view, such as `x[-1]`, has an offset that depends on a real size.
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
