"""Compiles Metal source for NVIDIA GPUs. This needs NVRTC, but neither a GPU nor its driver."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from metalrnn.backend.errors import DeviceError
from metalrnn.backend.launchers.cuda_source import cuda_source
from metalrnn.backend.resources import locks
from metalrnn.backend.resources.compile_cache import cached
from metalrnn.shaders import Shader

INSTALL = "On Linux with an NVIDIA GPU, run: pip install 'metalrnn[cuda]'"

# Warnings are off because every Metal attribute is unknown here. NVRTC's own cache would start
# the driver, and a hit in it would leave the assembler's report empty.
_OPTIONS = ("-std=c++17", "-default-device", "-lineinfo", "-w", "--no-cache")


@functools.cache
def bindings() -> Any:
    try:
        with locks.importing:
            nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise DeviceError(f"NVRTC cannot be loaded ({reason}). {INSTALL}") from None
    return nvrtc


def cubin(shader: Shader, architecture: int) -> bytes:
    """The shader's machine code for a compute capability such as 90, from the cache if it can."""
    code, options = cuda_source(shader), _options(architecture)
    inputs = [str(bindings().nvrtcVersion()[1:]), *options, code]
    return cached("cuda", shader.name, inputs, lambda: _run(shader, code, options)[0]).read_bytes()


def resource_report(shader: Shader, architecture: int = 90) -> str:
    """The assembler's account of a shader's registers, spills and threadgroup memory."""
    options = [*_options(architecture), "--ptxas-options=-v"]
    return _run(shader, cuda_source(shader), options)[1]


def _options(architecture: int) -> list[str]:
    return [f"-arch=sm_{architecture}", *_OPTIONS]


def _run(shader: Shader, code: str, options: Sequence[str]) -> tuple[bytes, str]:
    """The machine code and the compiler's log."""
    nvrtc = bindings()
    status, program = nvrtc.nvrtcCreateProgram(code.encode(), b"shader.cu", 0, [], [])
    if status:
        raise DeviceError(f"device 'cuda' cannot compile kernel {shader.name}: {status!r}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise DeviceError(f"device 'cuda' cannot compile kernel {shader.name}:\n{text}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), text
    finally:
        nvrtc.nvrtcDestroyProgram(program)
