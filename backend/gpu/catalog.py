"""Every shader variant that the product can compile."""

from metalrnn.backend.gpu import ops, pointwise, rnn
from metalrnn.shaders import Shader


def variants() -> list[Shader]:
    return list(dict.fromkeys([*rnn.variants(), *pointwise.variants(), *ops.variants()]))
