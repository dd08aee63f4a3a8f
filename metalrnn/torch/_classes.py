"""Which class a recurrent module has on our kernels, and which it goes back to."""

import dis
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from metalrnn.torch._modules import GRU, LSTM, RNN, GRUCell, LSTMCell, Recurrent, RNNCell

OURS: dict[type[nn.Module], type[Recurrent]] = {
    nn.LSTM: LSTM,
    nn.GRU: GRU,
    nn.LSTMCell: LSTMCell,
    nn.GRUCell: GRUCell,
    nn.RNN: RNN,
    nn.RNNCell: RNNCell,
}

# For each of our classes and each that was made here, the class that it stands in for.
_ORIGINALS: weakref.WeakKeyDictionary[type, type] = weakref.WeakKeyDictionary(
    {ours: theirs for theirs, ours in OURS.items()}
)


def torch_class(cls: type) -> type[nn.Module] | None:
    return next((theirs for theirs in OURS if issubclass(cls, theirs)), None)


def converted_class(module: nn.Module, blank: Callable[[type], object]) -> type:
    """`blank` makes an empty instance of the converted class from the original, for pickle."""
    cls: type = type(module)
    if not parametrize.is_parametrized(module):
        return converted(cls, blank)
    made = _on_another_base(cls, converted(cls.__bases__[0], blank))
    _ORIGINALS[made] = cls
    return made


def original_class(module: nn.Module) -> type | None:
    """None for a class that its author derived from one of ours."""
    cls: type = type(module)
    original = _ORIGINALS.get(cls)
    if not parametrize.is_parametrized(module):
        return original
    if original and vars(original) == vars(cls):  # no parametrization has come or gone since
        return original
    base = _ORIGINALS.get(cls.__bases__[0])
    return base and _on_another_base(cls, base)


def _on_another_base(cls: type, base: type) -> type:
    """Torch gives a parametrized module a class of its own, and on removal that class's base."""
    return type(cls.__name__, (base,), dict(vars(cls)))


@functools.cache
def converted(cls: type, blank: Callable[[type], object]) -> type:
    """Ours in place of torch's class. A user's subclass keeps its own methods on top of ours."""
    if cls in OURS:
        return OURS[cls]

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (cls,), self.__getstate__()  # pickle cannot find a made class by name

    def extra_repr(self: Recurrent) -> str:  # the subclass's own may not call ours
        return self._marked(cls.extra_repr(self))  # type: ignore[attr-defined]

    theirs = torch_class(cls)
    assert theirs is not None
    members = {"__reduce_ex__": reduce, "extra_repr": extra_repr}
    members |= {"__module__": cls.__module__, "__doc__": cls.__doc__}  # type: ignore[dict-item]
    made = type(cls.__name__, (cls, OURS[theirs]), members)
    _ORIGINALS[made] = cls
    return made


def clashing_names(module: nn.Module) -> list[str]:
    """The attributes that both the module and our class add to torch's class."""
    theirs = torch_class(type(module))
    assert theirs is not None
    added = set(dir(OURS[theirs])) - set(dir(theirs))
    return sorted(name for name in added & set(dir(module)) if not name.startswith("__"))


def reaches_torchs_forward(cls: type) -> bool:
    """Whether each `forward` above torch's calls the next through `super()`, as ours needs."""
    bases = cls.__mro__[: cls.__mro__.index(torch_class(cls))]
    return all(
        any(map(_calls_super_forward, _code_reached(base, "forward", set())))
        for base in bases
        if "forward" in vars(base)
    )


def _code_reached(cls: type, method: str, seen: set[str]) -> Iterator[CodeType]:
    """The code of a method, of its inner functions, and of the class's methods that it names."""
    seen.add(method)
    function = vars(cls)[method]
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None
    pending = [code] if code else []
    while pending:
        yield (code := pending.pop())
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        for name in code.co_names:
            if name in vars(cls) and name not in seen:
                yield from _code_reached(cls, name, seen)


def _calls_super_forward(code: CodeType) -> bool:
    """Read from the bytecode, since a class typed at a prompt has no source."""
    return "super" in code.co_names and any(
        now.argval == "forward" and (now.opname == "LOAD_SUPER_ATTR" or before.opname == "CALL")
        for before, now in pairwise(dis.get_instructions(code))
    )
