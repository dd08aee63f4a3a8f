"""What turns Metal source into C++, for a host compiler and for NVRTC alike.

Headers do nearly all of it. What a macro cannot do is here: telling a threadgroup variable from a
pointer to one, and reading the kernels' signatures, so that a target can write its entry points.
"""

import functools
import re
from collections.abc import Callable
from importlib.resources import files
from typing import NamedTuple

# In terms of `thread_index`, `group_index`, `group_size` and `group_count`, which targets supply.
_POSITIONS = {
    "thread_position_in_threadgroup": "thread_index",
    "thread_index_in_threadgroup": "thread_index",
    "thread_position_in_grid": "group_index * group_size + thread_index",
    "threadgroup_position_in_grid": "group_index",
    "threads_per_threadgroup": "group_size",
    "threadgroups_per_grid": "group_count",
    "threads_per_grid": "group_count * group_size",
    "thread_index_in_simdgroup": "thread_index % 32",
    "simdgroup_index_in_threadgroup": "thread_index / 32",
    "simdgroups_per_threadgroup": "group_size / 32",
    "threads_per_simdgroup": "32",
}

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_KERNEL = re.compile(
    r"(?:\[\[max_total_threads_per_threadgroup\((?P<threads>[^\]]+)\)\]\]\s*)?"
    r"\bkernel\s+void\s+(?P<name>\w+)\s*\((?P<signature>[^{;]*)\)\s*\{"
)
_ARGUMENT = re.compile(
    r"^\s*#.*$|(?P<type>\w[\w \t:<>]*?)\s*(?P<kind>[*&\s])\s*(?P<name>\w+)\s*"
    r"\[\[(?P<attribute>\w+)(?:\((?P<slot>\d+)\))?\]\]",
    re.MULTILINE,
)
_VARIABLE = re.compile(r"(\w+)((?:\[[^;\]]*\])*)")
_THREADGROUP_VARIABLES = re.compile(
    rf"\bthreadgroup\s+([\w:]+(?:<[^;>]*>)?)\s+({_VARIABLE.pattern}(?:,\s*{_VARIABLE.pattern})*);"
)


class BufferArgument(NamedTuple):
    type: str  # of the elements, with their address space
    name: str
    slot: int
    by_reference: bool

    def from_pointer(self, pointer: str) -> str:
        return f"{'*' if self.by_reference else ''}({self.type}*){pointer}"


class Kernel(NamedTuple):
    name: str
    threads: str  # a constant expression: the largest group that it allows
    signature: str

    def buffers(self) -> list[BufferArgument]:
        """The buffer arguments, on both sides of any #if."""
        return [_buffer(found) for found in _ARGUMENT.finditer(self.signature) if found["slot"]]

    def positions(self) -> dict[str, str]:
        """The other arguments' names, each with the attribute that it asks for."""
        found = _ARGUMENT.finditer(self.signature)
        return {a["name"]: a["attribute"] for a in found if a["attribute"] and not a["slot"]}

    def writable_slots(self) -> frozenset[int]:
        """The slots of the buffers that are declared neither `const` nor `constant`."""
        read_only = {"const", "constant"}
        return frozenset(b.slot for b in self.buffers() if read_only.isdisjoint(b.type.split()))

    def arguments(self, buffer: Callable[[BufferArgument], str], other: str = "") -> str:
        """The signature with an expression for each argument. Its commas and #if lines stay.

        An argument that is not a buffer becomes `other`, or else the position that it asks for.
        """

        def expression(found: re.Match[str]) -> str:
            if found["slot"]:
                return buffer(_buffer(found))
            if found["attribute"]:
                return other or _POSITIONS.get(found["attribute"], found["attribute"])
            return found[0]

        return _ARGUMENT.sub(expression, self.signature) + "\n"


def translate(source: str, target_header: str, entry_point: Callable[[Kernel], str]) -> str:
    """One C++ file: the headers, the source, and `entry_point(kernel)` for each of its kernels."""
    text = without_comments(source).replace("#include <metal_stdlib>", "")
    text = _THREADGROUP_VARIABLES.sub(_declare_variables, text)
    parts = [target_header, read_text(__package__, "msl.h")]
    # Inside `metal`, its names hide the compiler's own exp, min and float4.
    parts += ["namespace metal { namespace shader {", '#line 1 "source"', text]
    return "\n".join([*parts, *map(entry_point, kernels(source)), "}}\n"])


def kernels(source: str) -> list[Kernel]:
    return [
        Kernel(found["name"], found["threads"] or "1024", found["signature"])
        for found in _KERNEL.finditer(without_comments(source))
    ]


@functools.cache
def read_text(package: str, filename: str) -> str:
    """A C++ file of ours, under its own name in the compiler's messages."""
    return f'#line 1 "{filename}"\n' + files(package).joinpath(filename).read_text(encoding="utf-8")


def without_comments(source: str) -> str:
    return _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n") or " ", source)


def _buffer(found: re.Match[str]) -> BufferArgument:
    return BufferArgument(found["type"], found["name"], int(found["slot"]), found["kind"] == "&")


def _declare_variables(found: re.Match[str]) -> str:
    variables = _VARIABLE.findall(found[2])
    declarations = [f"MSL_THREADGROUP({name}, {shape}, {found[1]});" for name, shape in variables]
    return " ".join(declarations) + "\n" * found[0].count("\n")
