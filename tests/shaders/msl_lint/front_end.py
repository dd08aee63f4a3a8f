"""Parses Metal source with clang, as C++ for OpenCL."""

import functools
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from metalrnn.backend.emulator.compiler import zig_compiler

_INCLUDE = Path(__file__).with_name("include")
_HEADER = _INCLUDE / "library.h"
_LANGUAGE = [
    *("-cc1", "-triple", "spir64", "-x", "cl", "-cl-std=clc++2021"),
    *("-cl-ext=-cl_khr_fp64,-__opencl_c_fp64", "-cl-single-precision-constant"),
    *("-Wno-duplicate-decl-specifier", "-fno-caret-diagnostics"),
    *("-Werror=pre-c++17-compat", "-Werror=c++20-extensions", "-Werror=return-type"),
]

STRING = r'"(?:\\.|[^"\\\n])*"'
_ATTRIBUTE_OR_KERNEL = re.compile(rf"{STRING}|\[\[(.*?)\]\]|\bkernel\b", re.DOTALL)
_DECLARATOR = r"\w+\s*(?:\[[^;=\]]*\]\s*)*"
_THREADGROUP_VARIABLES = re.compile(
    r"(\b__local\s+(?:unsigned\s+|volatile\s+)*[\w:]+(?:<[^;()]*>)?)"
    rf"\s+({_DECLARATOR}(?:,\s*{_DECLARATOR})*);"
)


class Rejected(Exception):
    """Its arguments are clang's errors."""


def parse(source, version):
    """The text that clang was given, and its syntax tree, whose offsets refer to that text."""
    text = _clang(
        ["-E", f"-D__METAL_VERSION__={version}", "-I", _INCLUDE, "-imacros", _HEADER, "-"], source
    )
    text = _ATTRIBUTE_OR_KERNEL.sub(_annotate, text)
    text = _THREADGROUP_VARIABLES.sub(_declare_references, text)
    library = Path(_library_folder(version).name, "library.pch")
    return text, json.loads(_clang(["-include-pch", library, "-ast-dump=json", "-"], text))


@functools.cache
def _command():
    """Ziglang's clang first: it is the same everywhere, and Apple's lacks this target."""
    if zig := zig_compiler():
        return zig.compile
    for name in ["clang", *(f"clang-{version}" for version in range(25, 13, -1))]:
        if shutil.which(name):
            return (name,)
    raise RuntimeError("the MSL lint needs clang 14 or later. Run: pip install ziglang")


@functools.cache
def _library_folder(version):
    """Holds the declarations precompiled, which keeps them out of every syntax tree."""
    folder = tempfile.TemporaryDirectory(prefix="msl-lint-")
    declarations = Path(folder.name, "library.cl")
    declarations.write_text(_clang(["-E", f"-D__METAL_VERSION__={version}", _HEADER]))
    _clang(["-emit-pch", declarations, "-o", declarations.with_suffix(".pch")])
    return folder


def _clang(arguments, text=""):
    """Latin-1 keeps each character one byte, as clang's offsets count."""
    command = [*_command(), *_LANGUAGE, *arguments]
    done = subprocess.run(command, input=text, capture_output=True, encoding="latin-1")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error: " in line]
        raise Rejected(*errors or [f"error: clang failed: {done.stderr}"])
    return done.stdout


def _annotation(attribute):
    name, arguments = re.match(r"\s*([\w:]*)\s*(?:\((.*)\))?", attribute, re.DOTALL).groups()
    return f'__attribute__((annotate("{name}"{", " + arguments if arguments else ""})))'


def _annotate(found):
    """`kernel` and [[attributes]] become annotations, on the lines where they were."""
    if found[0] == "kernel":
        return _annotation("kernel")
    if found[1] is None:
        return found[0]
    before = found.string[max(0, found.start() - 400) : found.start()].rstrip()
    after = found.string[found.end() : found.end() + 400].lstrip()
    after_parameters = before.endswith(")") and after.startswith(("{", ";"))
    misplaced = after_parameters or re.search(r"\b(kernel|void|inline|static)$", before)
    text = " ".join(map(_annotation, ["misplaced"] if misplaced else _split(found[1])))
    return f" {text} " + "\n" * (found[0].count("\n") - text.count("\n"))


def _declare_references(found):
    """OpenCL allows threadgroup variables in fewer places than Metal, so they become references."""
    references = [re.sub(r"\w+", r"(&\g<0>)", name, count=1) for name in _split(found[2])]
    declarators = ", ".join(f"{reference} = __threadgroup()" for reference in references)
    return f"{_annotation('threadgroup_variable')} {found[1]} {declarators};"


def _split(text):
    """At the commas that are outside brackets."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts
