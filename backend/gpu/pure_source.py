"""A shader's text in the pieces that `mx.fast.metal_kernel` takes. MLX writes the signature."""

import functools
import re
from typing import NamedTuple

from metalrnn.backend.launchers import translate
from metalrnn.shaders import Shader

# MLX puts a shorter input in the constant address space, where no helper of ours could take it.
SHORTEST_INPUT = 8

_OWN_SLOTS = 2  # Params and the stamps, as in launch.h
_CONSTANT_REFERENCE = re.compile(r"\bconstant (\w+)&")
_ON_ENTRY = re.compile(r"\bON_ENTRY\((\w+)\)")


class Argument(NamedTuple):
    name: str  # the shader's own
    place: int  # in `Work.buffers`
    element: str  # the type that the shader points to


class PureKernel(NamedTuple):
    """A shader that only reads its inputs, and writes new outputs. Params is its first input."""

    shader: Shader
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    header: str  # it ends in the kernel's attribute, so MLX must be given no template arguments
    body: str

    def input_names(self) -> list[str]:
        return ["params_in", *(f"{argument.name}_in" for argument in self.inputs)]

    def output_names(self) -> list[str]:
        return [f"{argument.name}_out" for argument in self.outputs]


@functools.cache
def pure_kernel(shader: Shader) -> PureKernel:
    """The body starts by giving MLX's arguments the names and types that the shader knows."""
    # Params is too long for MLX's constant address space.
    text = translate.without_comments(shader.source())
    text = _CONSTANT_REFERENCE.sub(r"device const \1&", text)
    (kernel,) = translate.kernels(text)
    before, _, after = text.partition(kernel.signature)
    header = "#define MR_PURE\n" + before[: before.rindex("kernel void")]
    body = after[after.index("{") + 1 : after.rindex("}")]
    used, on_entry = set(re.findall(r"\w+", header + body)), set(_ON_ENTRY.findall(header + body))

    params, stamps, *buffers = kernel.buffers()
    lines = [
        f"{params.type}& {params.name} = {params.from_pointer('params_in')};",
        f"{stamps.type}* {stamps.name} = nullptr;",
    ]
    inputs, outputs = [], []
    for buffer in (buffer for buffer in buffers if buffer.name in used):
        name, element = buffer.name, buffer.type.split()[-1]
        argument = Argument(name, buffer.slot - _OWN_SLOTS, element)
        is_output = buffer.slot in kernel.writable_slots()
        if is_output:
            outputs.append(argument)
            lines.append(f"device {element}* {name} = (device {element}*){name}_out;")
        if not is_output or name in on_entry:
            inputs.append(argument)
            pointer, alias = f"device const {element}*", f"{name}_on_entry" if is_output else name
            lines.append(f"{pointer} {alias} = ({pointer}){name}_in;")
    for name, attribute in kernel.positions().items():
        is_scalar = "simdgroup" in attribute or "index" in attribute
        lines.append(f"const uint {name} = {attribute}{'' if is_scalar else '.x'};")
    return PureKernel(shader, tuple(inputs), tuple(outputs), header, "\n".join(lines) + body)
