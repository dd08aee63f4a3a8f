"""Every shader variant that the product can compile is Metal, as far as can be told here."""

import pytest

from metalrnn.backend.gpu import catalog
from tests.msl_lint import lint


@pytest.mark.parametrize("shader", catalog.variants(), ids=lambda shader: shader.name)
def test_a_variant_passes_the_lint(shader):
    assert lint(shader.source()) == []
