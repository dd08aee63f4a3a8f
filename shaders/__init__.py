"""The Metal sources, and the text of each variant of one. Private.

metalcompute takes one string and no options, so includes and macros are pasted in here. Every
launcher compiles that same string.
"""

import functools
import hashlib
import re
from importlib.resources import files
from typing import NamedTuple

__all__: list[str] = []

_INCLUDE = re.compile(r'#include "(.+)"')
_SIMD_FUNCTION = re.compile(r"\bsimd(group)?_\w+\(")
_CELL_FILE = "the cell"  # its name in a compiler's messages


class Shader(NamedTuple):
    """One variant of the kernel `entry`, which is the only kernel in `entry`.metal."""

    entry: str
    threads: int  # a group's size: a multiple of 32
    macros: tuple[tuple[str, int | str], ...]
    name: str  # unique and readable, for reports
    cell_header: str = ""  # the text that stands for `#include "{CELL}"`

    def is_portable(self) -> bool:
        """Whether it keeps to what every Metal device has: 256 threads, and no SIMD functions."""
        return self.threads <= 256 and not _SIMD_FUNCTION.search(self.source())

    def source(self) -> str:
        # The macros follow Apple's header and carry a prefix, so that they cannot clash with it.
        lines = ["#include <metal_stdlib>", "using namespace metal;"]
        macros = {"THREADS": self.threads, **dict(self.macros)}
        lines += [f"#define MR_{name} {value}" for name, value in macros.items()]
        expander = _Expander(macros, self.cell_header)
        return "\n".join(lines + expander.lines(_path_of(self.entry))) + "\n"


@functools.cache
def variant(entry: str, threads: int, cell_header: str = "", **macros: int | str) -> Shader:
    """The kernel `entry` with each keyword defined as a macro: TILE=8 gives `MR_TILE`."""
    values = {key: int(v) if isinstance(v, bool) else v for key, v in sorted(macros.items())}
    settings = [f"threads={threads}", *(f"{key.lower()}={v}" for key, v in values.items())]
    name = f"{entry}[{','.join(settings)}]"
    return Shader(entry, threads, tuple(values.items()), name, cell_header)


@functools.cache
def read(filename: str) -> str:
    return files(__name__).joinpath(filename).read_text(encoding="utf-8")


def filenames() -> list[str]:
    """Every source, as `read` and `#include` name it: "folder/file"."""
    folders = [folder for folder in files(__name__).iterdir() if folder.is_dir()]
    paths = [f"{folder.name}/{file.name}" for folder in folders for file in folder.iterdir()]
    return sorted(path for path in paths if path.endswith((".metal", ".h")))


def digest() -> str:
    """Changes whenever any shader does."""
    return hashlib.sha256("\0".join(map(read, filenames())).encode()).hexdigest()[:16]


@functools.cache
def _path_of(entry: str) -> str:
    (path,) = (path for path in filenames() if path.endswith(f"/{entry}.metal"))
    return path


class _Expander:
    """Pastes each header in once. `#include "tensors/{NUMBERS}.h"` names a header by a macro.

    A variant that names no CORE has the portable one.
    """

    def __init__(self, macros: dict[str, int | str], cell_header: str) -> None:
        self._names = {"CORE": "scalar"} | macros | {"CELL": _CELL_FILE}
        self._cell_header = cell_header
        self._seen: set[str] = set()

    def lines(self, filename: str) -> list[str]:
        self._seen.add(filename)
        text = self._cell_header if filename == _CELL_FILE else read(filename)
        lines = [f'#line 1 "{filename}"']
        for number, line in enumerate(text.splitlines(), start=1):
            include = _INCLUDE.fullmatch(line)
            if include is None:
                lines.append(line)
                continue
            header = include[1].format_map(self._names)
            if header not in self._seen:
                lines += self.lines(header)
            lines.append(f'#line {number + 1} "{filename}"')
        return lines
