"""Python source for values, and expressions that build their source when operated on."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "and": "&", "or": "|", "xor": "^"}
_SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=", "matmul": "@"}
_SYMBOLS |= {"iadd": "+=", "isub": "-=", "imul": "*=", "itruediv": "/="}


class Source:
    """An expression. `Source("a")[1:] + Source("b")` is `Source("a[1:] + b")`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def __getattr__(self, name: str) -> "Source":
        return Source(f"{self.text}.{name}")

    def __call__(self, *arguments: Any, **options: Any) -> "Source":
        parts = [*map(spell, arguments), *(f"{k}={spell(v)}" for k, v in options.items())]
        return Source(f"{self.text}({', '.join(parts)})")

    def __getitem__(self, key: Any) -> "Source":
        return Source(f"{self.text}[{spell_index(key)}]")

    def __setitem__(self, key: Any, value: Any) -> None:
        """An assignment has no result, so `self` turns into the whole statement."""
        self.text = f"{self[key]} = {spell(value)}"

    def __invert__(self) -> "Source":
        return Source(f"~{self.text}")


def _infix(symbol: str) -> Callable[[Source, Any], Source]:
    return lambda left, right: Source(f"{left} {symbol} {spell(right)}")


for _name, _symbol in _SYMBOLS.items():
    setattr(Source, f"__{_name}__", _infix(_symbol))


def spell(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size == 0:
            return f"np.zeros({value.shape}, '{value.dtype}')"
        return f"np.array({_elements(value)}, '{value.dtype}')"
    return repr(value)


def spell_index(key: Any) -> str:
    if isinstance(key, tuple):
        return ", ".join(map(spell_index, key))
    if isinstance(key, slice):
        parts = (key.start, key.stop, None if key.step == 1 else key.step)
        return ":".join("" if part is None else str(part) for part in parts).removesuffix(":")
    return "..." if key is Ellipsis else spell(key)


def _elements(data: Any) -> str:
    if data.ndim:
        return f"[{', '.join(map(_elements, data))}]"
    text = str(data[()])  # the shortest digits that give the same value in this type
    return text if math.isfinite(data) else text.replace("nan", "np.nan").replace("inf", "np.inf")
