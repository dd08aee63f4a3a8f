"""Finds a C++ compiler, and builds shared libraries with it."""

import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from metalrnn.backend.resources.compile_cache import cached

_FLAGS = (
    *("-std=c++14", "-w", "-pipe", "-fPIC", "-fvisibility=hidden", "-fno-exceptions"),
    *("-fno-asynchronous-unwind-tables", "-fno-stack-protector", "-fno-strict-aliasing"),
    *("-fsigned-char", "-fwrapv", "-ffp-contract=off", "-fno-math-errno"),
)
# Clang would otherwise leave out the read in `x[i] += y`, and turn loops into library calls.
_CLANG_FLAGS = ("-mllvm", "-tsan-instrument-read-before-write", "-fno-builtin", "-fno-unroll-loops")
# Undefined names are found as a library is loaded: the runtime's, and the C library's.
_LINK_FLAGS = ("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ("-nostdlib",)

_INSTALL = "Install g++ or clang++, or run: pip install 'metalrnn[emulator]'"


class error(Exception):
    """Every failure of the look-alike, under metalcompute's name for it."""


class Compiler(NamedTuple):
    name: str
    compile: tuple[str, ...]
    link: tuple[str, ...]

    def library(self, what: str, source: str, flags: Sequence[str]) -> Path:
        """A shared library built from `source`, from the cache if it is there."""
        program = os.stat(self.compile[0])
        identity = f"{self} {program.st_size} {program.st_mtime} {platform.machine()}"
        inputs = [identity, *_FLAGS, *_CLANG_FLAGS, *flags, source]
        return cached("emulator", what, inputs, lambda: self._build(source, flags))

    def _build(self, source: str, flags: Sequence[str]) -> bytes:
        command = [*self.compile, *_FLAGS, *flags, *(_CLANG_FLAGS if _is_clang(self) else ())]
        with tempfile.TemporaryDirectory(prefix="metalrnn-") as folder:
            code, library = os.path.join(folder, "code.o"), os.path.join(folder, "library.so")
            _run([*command, "-c", "-x", "c++", "-", "-o", code], source)
            # A step of its own, so that the sanitizers' libraries are not linked.
            _run([*self.link, "-shared", code, "-o", library])
            return Path(library).read_bytes()


def find_compiler() -> Compiler:
    """$CXX, else the system's compiler, else the ziglang package's. Compiles nothing."""
    if os.name != "posix" or platform.machine() not in ("x86_64", "amd64", "arm64", "aarch64"):
        raise error("the emulator needs Linux or macOS, on x86-64 or 64-bit Arm")
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if compiler := _system_compiler(*chosen):
            return compiler
        raise error(f"$CXX names {chosen[0]!r}, which was not found. Run: unset CXX")
    if _has_developer_tools():
        for name in ("g++", "clang++", "c++"):
            if compiler := _system_compiler(name):
                return compiler
    if compiler := zig_compiler():
        return compiler
    raise error(f"the emulator found no C++ compiler. {_INSTALL}")


def zig_compiler() -> Compiler | None:
    """Zig's clang and linker, called directly: `zig c++` would first build a C++ library."""
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        return None
    zig = str(Path(package.origin).with_name("zig"))
    # Its Mach-O linker is only to be had through `zig cc`, which must not add its own sanitizer.
    on_a_mac = (zig, "cc", "-fno-sanitize=undefined", *_LINK_FLAGS)
    link = on_a_mac if sys.platform == "darwin" else (zig, "ld.lld")
    return Compiler("ziglang", (zig, "clang"), link)


def _system_compiler(name: str, *options: str) -> Compiler | None:
    path = shutil.which(name)
    if path is None:
        return None
    return Compiler(os.path.basename(name), (path, *options), (path, *options, *_LINK_FLAGS))


@functools.cache
def _has_developer_tools() -> bool:
    """Without them, a Mac's compilers are stubs that offer to install Xcode."""
    selector = shutil.which("xcode-select")
    return selector is None or subprocess.run([selector, "-p"], capture_output=True).returncode == 0


@functools.cache
def _is_clang(compiler: Compiler) -> bool:
    return "clang" in _run([*compiler.compile, "--version"])


def _run(command: list[str], text: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=text, capture_output=True, encoding="utf-8", errors="replace"
        )
    except OSError as problem:
        raise error(f"cannot run {command[0]}: {problem}. {_INSTALL}") from None
    if done.returncode != 0:
        raise error(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout
