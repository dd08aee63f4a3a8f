"""Every shader variant that the product can compile is Metal, as far as can be told here."""

import pytest

from metalrnn.backend.gpu import catalog
from metalrnn.backend.launchers import nvrtc
from tests.shaders.msl_lint import lint

pytestmark = pytest.mark.parametrize("shader", catalog.variants(), ids=lambda shader: shader.name)


def test_a_variant_passes_the_lint(shader):
    assert lint(shader.source()) == []


def test_a_variant_compiles_for_nvidia_gpus(shader):
    pytest.importorskip("cuda.bindings", reason="NVRTC does not exist for macOS")
    assert nvrtc.cubin(shader, 90).startswith(b"\x7fELF")
