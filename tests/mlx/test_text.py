"""The text that MLX builds from our shaders is Metal, as far as can be told here."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

import metalrnn.mlx as mm
from metalrnn.backend.gpu import catalog
from metalrnn.backend.gpu.pure_source import pure_kernel
from metalrnn.mlx import _emulator, _gpu
from tests.mlx.support import normal, with_gradients
from tests.shaders.msl_lint import lint

VERSIONS = 310, 320, 400, 410  # on macOS 14, 15, 26 and 27
PRELUDE = Path(mx.__file__).with_name("include") / "mlx/backend/metal/kernels"
TYPES = "typedef half float16_t; typedef bfloat bfloat16_t;\n"  # as in the prelude

# One variant of each kernel and core. The others differ only in what the usual lint covers.
SORTS = {(s.entry, dict(s.macros).get("CORE")): s for s in catalog.pure_variants()[::-1]}


@pytest.mark.parametrize("shader", SORTS.values(), ids=lambda shader: shader.name)
def test_a_kernel_passes_the_lint(shader):
    """A version only adds names, so the newest is the strictest. The others take turns."""
    text, turn = TYPES + _emulator.text_of(shader), list(SORTS.values()).index(shader)
    assert lint(text, VERSIONS[-1]) == []
    assert turn > 2 or lint(text, VERSIONS[turn]) == []


@pytest.mark.parametrize(("version", "name"), [(310, "bfloat"), (320, "os_log"), (400, "tensor")])
def test_the_lint_knows_the_names_of_each_version(version, name):
    source = f"using namespace metal; struct {name} {{ int i; }}; void f({name} a) {{}}"
    assert lint(source) == [] != lint(source, version)


def texts_of_a_tiny_call(monkeypatch, dtype):
    """Every input that a caller can give has under 8 elements."""
    texts, build = [], _emulator.built_text

    def recording(kernel, inputs, **call):
        texts.append(build(kernel, inputs, **call))
        return texts[-1]

    monkeypatch.setattr(_emulator, "built_text", recording)
    layer = mm.LSTM(1, 1, backend="emulator")
    layer.set_dtype(dtype)
    options = {"lengths": [2], "resets": [[False, True]]}
    arguments = [normal(1, 2, 1), normal(1, 1), normal(1, 1)]
    with_gradients(layer, arguments, lambda *arguments: layer(*arguments, **options))
    return texts


def test_short_inputs_change_nothing_in_the_text(monkeypatch):
    usual = set(map(_emulator.text_of, catalog.pure_variants()))
    texts = texts_of_a_tiny_call(monkeypatch, mx.float32)
    assert len(texts) == 6 and usual.issuperset(texts)


def test_the_text_for_short_weights_in_bfloat16_passes_the_lint(monkeypatch):
    assert lint(TYPES + texts_of_a_tiny_call(monkeypatch, mx.bfloat16)[0], VERSIONS[0]) == []


def test_the_lint_would_find_a_short_input_that_was_not_padded(monkeypatch):
    monkeypatch.setattr(_emulator, "absent", lambda element: _gpu.absent(element)[:7])
    text = _emulator.text_of(catalog.pure_variants()[-1])
    assert "address space" in " ".join(lint(TYPES + text, VERSIONS[0]))


def test_every_variant_fits_mlxs_rules():
    """No name of ours is the prelude's, and MLX finds no word that makes it add an argument."""
    files = "utils.h", "defines.h", "complex.h", "bf16.h", "logging.h"
    prelude = "\n".join((PRELUDE / name).read_text() for name in files)
    start = r"#define |struct |enum |using |typedef .*? |[a-zA-Z][\w:<>, &*]*?[ *&]"
    declaration = rf"(?m)^(?:{start})(\w+) ?[({{=;]"
    theirs = set(re.findall(declaration, prelude)) - {"metal", "operator"}
    assert {"Limits", "ceildiv", "float16_t", "REDUCE_N_READS"} <= theirs
    for shader in catalog.pure_variants():
        kernel = pure_kernel(shader)
        ours = {
            *re.findall(declaration, kernel.header),
            *re.findall(r"\b[A-Z_]{2,}\b", kernel.header),
        }
        assert "Params" in ours and ours & theirs == set(), shader.name
        arguments = len(kernel.input_names() + kernel.output_names())
        text = _emulator.text_of(shader)
        assert text.count("[[buffer(") == arguments <= 31
        assert re.search(r"threadgroup\(MR_THREADS\)\]\]\s*\[\[kernel\]\]", text)
