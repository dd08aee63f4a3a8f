"""An approximate check that a source is Metal Shading Language 2.3. It is not Apple's compiler.

Plain C++ accepts much that Metal rejects, so the emulator and NVRTC cannot tell. Clang's C++ for
OpenCL has address spaces and vectors: `front_end` type-checks a source as that, and `rules` looks
in its syntax tree for what only Metal forbids.
"""

from tests.shaders.msl_lint import front_end, rules


def lint(source, version=230):
    """The errors in a source, as "file:line: error: ..." lines.

    A later `version` adds its own types and names, and is otherwise held to the rules of 2.3.
    """
    try:
        text, tree = front_end.parse(source, version)
    except front_end.Rejected as rejection:
        return list(rejection.args)
    return rules.check(text, tree)
