"""Every private name of torch's that we use. All but `dispatch_mode` have a slower, public way.

Nothing else in the package may name one. The tests run once with all of them hidden.
"""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


def _find(module: str, *path: str) -> Any:
    """None if this torch has no such name."""
    try:
        found = importlib.import_module(module)
        for name in path:
            found = getattr(found, name)
    except (ImportError, AttributeError):
        return None
    return found


_included_keys = _find("torch._C", "_dispatch_tls_local_include_set")
_key_set, _key = _find("torch._C", "DispatchKeySet"), _find("torch._C", "DispatchKey")
_frame_callback = _find("torch._C._dynamo.eval_frame", "get_eval_frame_callback")
_forward_ad = _find("torch.autograd", "forward_ad")
_dual_level = _find("torch.autograd.forward_ad", "_current_level")
_is_legacy_batched = _find("torch._C._functorch", "is_legacy_batchedtensor")
_is_zero = _find("torch", "Tensor", "_is_zerotensor")
_function_base = _find("torch._C", "_FunctionBase")
_raw_stream = _find("torch._C", "_cuda_getCurrentRawStream")
_empty_on_cpu = _find("torch._C._dynamo.guards", "_empty_strided_cpu")
_chip_name = _find("torch._C", "_mps_get_name")
_profiler_enabled = _find("torch._C._autograd", "_profiler_enabled")
_fake = _find("torch._subclasses.fake_tensor", "FakeTensor")
_functional = _find("torch._subclasses.functional_tensor", "FunctionalTensor")
_dispatch_mode = _find("torch.utils._python_dispatch", "TorchDispatchMode")
_GLOBAL_HOOKS = [
    _find("torch.nn.modules.module", f"_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]
_SCHEMA = "_schema"  # an attribute of operators
_CALL_FOR_KEY = "_op_dk"  # an attribute of operators
_PARAMETERS, _WEIGHT_NAMES = "_parameters", "_flat_weights_names"  # attributes of modules

# A shared object that links to torch's OpenMP. Without it, the kernels run on threads of our own.
LIBRARY: str | None = _find("torch._C", "__file__")


def _ordinary_keys() -> frozenset[int]:
    """A thread's own dispatch keys in plain eager code, in inference mode and out of it."""
    try:
        least = _key_set(_key.BackendSelect)
        both = least | _key_set(_key.ADInplaceOrView)
        usable = _included_keys and _frame_callback and _dual_level is not None
        return frozenset({least.raw_repr(), both.raw_repr()} if usable else ())
    except (TypeError, AttributeError):
        return frozenset()


_ORDINARY_KEYS = _ordinary_keys()


def is_plain_eager() -> bool:
    """Whether this thread is known to be under no dispatch mode, tracer or transform.

    Each of those, and any that a later torch adds, works by switching a dispatch key on.
    """
    return (
        bool(_ORDINARY_KEYS)
        and _included_keys().raw_repr() in _ORDINARY_KEYS
        and not _frame_callback()  # after a graph break, Dynamo would trace into our Python
        and _forward_ad._current_level < 0
    )


# Whether torch's profiler may be recording this thread.
is_profiling: Callable[[], bool] = _profiler_enabled or (lambda: True)


def is_legacy_batched(tensor: Tensor | None) -> bool:
    """Whether it is a batch of gradients, from `is_grads_batched=True` or `vectorize=True`."""
    if tensor is None:
        return False
    if _is_legacy_batched:
        return bool(_is_legacy_batched(tensor))
    try:
        tensor.untyped_storage()
    except RuntimeError:  # the only other plain tensors with no storage are `torch.func`'s
        return type(tensor) is Tensor and torch.func.debug_unwrap(tensor) is tensor
    return False


def is_for_tracing(tensors: Sequence[Tensor]) -> bool:
    """Whether they are the stand-ins with which the compiler and the exporter trace."""
    kinds = tuple(filter(None, (_fake, _functional)))
    return torch.compiler.is_compiling() or any(isinstance(tensor, kinds) for tensor in tensors)


def torchs_own_kernel(operator: Any, arguments: Sequence[Any]) -> Any:
    """Call a composite operator's C++ code. `decompose` prefers a slower version in Python."""
    call = getattr(operator, _CALL_FOR_KEY, None)
    if call and _key:
        return call(_key.CompositeImplicitAutograd, *arguments)
    return operator.decompose(*arguments)


def dispatch_mode(handler: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> Any:
    """A context in which `handler(operator, args, kwargs)` runs in the place of each operator.

    This alone has no public way, so `Scan` needs it.
    """
    if _dispatch_mode is None:
        raise NotImplementedError(
            f"Scan needs TorchDispatchMode, which torch {torch.__version__} lacks"
        )

    class Mode(_dispatch_mode):  # type: ignore[misc, valid-type]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # `Scan` sees to that, and torch's way imports the whole compiler

        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return handler(func, args, kwargs or {})

    return Mode()


def is_mutating(operator: Any) -> bool:
    """Whether it writes to an argument."""
    schema = getattr(operator, _SCHEMA, None)
    return bool(schema.is_mutable) if schema else str(operator).endswith(("out", "_.default"))


def has_global_hooks() -> bool:
    """Whether every module has hooks. Otherwise only the check after a trace can notice them."""
    return any(_GLOBAL_HOOKS)


def without_lazy_zeros(grad: Tensor) -> Tensor | None:
    """Autograd's lazy zeros have no memory. None stands for zero."""
    if _is_zero is not None:
        return None if _is_zero(grad) else grad
    # One with a real storage stays as it is: torch's addition would crash if that had been freed.
    with contextlib.suppress(RuntimeError):
        if type(grad) is Tensor and grad.untyped_storage().data_ptr() >= 0:
            return grad
    return grad + torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)


def weight_names(module: nn.RNNBase) -> list[str] | None:
    """The names that torch's own `forward` reads, which some wrappers of a module change."""
    names: list[str] | None = getattr(module, _WEIGHT_NAMES, None)
    return names


def quick_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, less the Python that serves only `torch.func`."""
    native = vars(_function_base or object).get("apply")
    apply: Callable[..., Any] = native.__get__(None, function) if native else function.apply
    return apply


def attributes(module: nn.Module, names: Sequence[str]) -> list[Any]:
    """`getattr` for each name. Finding a parameter that way takes a microsecond."""
    own = module.__dict__
    parameters = own.get(_PARAMETERS, ())
    return [
        parameters[name] if name in parameters and name not in own else getattr(module, name)
        for name in names
    ]


def current_stream(index: int) -> int:
    return int(_raw_stream(index) if _raw_stream else torch.cuda.current_stream(index).cuda_stream)


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")


# (shape, strides, dtype) gives a new CPU tensor.
empty_on_cpu: Callable[..., Tensor] = _empty_on_cpu or _empty_strided


def chip_name() -> str:
    return str(_chip_name()) if _chip_name else "Apple GPU"
