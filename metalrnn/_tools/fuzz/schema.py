"""Readers that check one JSON value each. `where` is its path, for the message."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from metalrnn._tools.fuzz.arrays import VIEWS

Reader: TypeAlias = Callable[[Any, str], Any]

MAX_ELEMENTS = 2**22  # of one array
_LARGEST_FLOAT32 = 3.4e38


class Invalid(ValueError):
    """A value that a case file may not have."""


def shown(value: Any) -> str:
    spelled = json.dumps(value) if not isinstance(value, list | dict) else type(value).__name__
    return spelled if len(spelled) <= 40 else f"{spelled[:37]}..."


def satisfying(test: Callable[[Any], bool], expected: str) -> Reader:
    def read(value: Any, where: str) -> Any:
        if not test(value):
            raise Invalid(f"{where} must be {expected}, got {shown(value)}")
        return value

    return read


def integer(low: int, high: int) -> Reader:
    expected = f"an integer from {low:,} to {high:,}"
    return satisfying(lambda value: type(value) is int and low <= value <= high, expected)


def real(low: float, high: float) -> Reader:
    expected = f"a number from {low:g} to {high:g}"
    return satisfying(lambda value: type(value) in (int, float) and low <= value <= high, expected)


def one_of(*names: str) -> Reader:
    return satisfying(lambda value: value in names, f"one of {', '.join(names)}")


def optional(reader: Reader) -> Reader:
    return lambda value, where: None if value is None else reader(value, where)


def list_of(reader: Reader, most: int = 2**16) -> Reader:
    check = satisfying(lambda v: type(v) is list and len(v) <= most, f"a list of at most {most:,}")
    return lambda value, where: tuple(
        reader(item, f"{where}[{index}]") for index, item in enumerate(check(value, where))
    )


def pair(first: Reader, second: Reader) -> Reader:
    check = satisfying(lambda value: type(value) is list and len(value) == 2, "a list of two")
    return lambda value, where: (
        first(check(value, where)[0], f"{where}[0]"),
        second(value[1], f"{where}[1]"),
    )


def record(readers: Mapping[str, Reader], required: Iterable[str] = ()) -> Reader:
    def read(value: Any, where: str) -> dict[str, Any]:
        satisfying(lambda value: type(value) is dict, "an object")(value, where)
        for name in value.keys() - readers.keys():
            raise Invalid(f"{where or 'it'} has the unknown field {shown(name)}")
        for name in set(required) - value.keys():
            raise Invalid(f"{where or 'it'} lacks the field {shown(name)}")
        return {name: readers[name](v, f"{where}.{name}".lstrip(".")) for name, v in value.items()}

    return read


def shape(value: Any, where: str) -> tuple[int, ...]:
    sizes: tuple[int, ...] = list_of(integer(0, MAX_ELEMENTS), 8)(value, where)
    if math.prod(filter(None, sizes)) > MAX_ELEMENTS:
        raise Invalid(f"{where} is too large: an array has at most {MAX_ELEMENTS:,} elements")
    return sizes


flag = satisfying(lambda value: type(value) is bool, "true or false")
text = satisfying(lambda value: type(value) is str, "a string")
seed = integer(0, 2**64 - 1)
scale = real(0, _LARGEST_FLOAT32)
outlier = pair(integer(0, 2**32), real(-_LARGEST_FLOAT32, _LARGEST_FLOAT32))
view = pair(one_of(*VIEWS), integer(0, 7))
