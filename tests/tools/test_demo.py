import codecs
import re

import numpy as np
import pytest
from click.testing import CliRunner

import metalrnn as mr
from metalrnn._tools.cli import main
from metalrnn._tools.demo import text, training
from metalrnn._tools.demo.model import CharModel
from metalrnn.backend import registry

PROSE = "Déjà vu: the “naïve” café charges €5 a cup.\nIt’s open — mostly.\n" * 3


def demo(*arguments):
    return CliRunner().invoke(main, ["demo", *map(str, arguments)])


def test_beats_the_bigram_baseline_and_checks_every_device():
    result = demo("--steps", 100, "--device", "cpu")
    assert result.exit_code == 0, result.output
    lstm, bigram = map(float, re.findall(r"(?m)^  (?:LSTM|bigram) +([\d.]+)$", result.stdout))
    assert lstm < bigram < 3
    assert len(result.stdout.split("Sample:")[1]) > 400
    assert re.findall(r"(?m)^  ([\w-]+) +outputs .* ok$", result.stdout) == mr.devices()


def test_one_step_on_the_shortest_file(device, tmp_path):
    (tmp_path / "short.txt").write_text(PROSE[: text.MIN_CHARACTERS], encoding="utf-8")
    result = demo(tmp_path / "short.txt", "--steps", 1, "--device", device)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("chosen", ["cpu", "emulator"])
def test_auto_names_the_device_that_it_chose(monkeypatch, tmp_path, chosen):
    device = registry.get(chosen)
    monkeypatch.setitem(registry._opened, "auto", device)
    monkeypatch.setattr(registry.get("cpu"), "estimate_seconds", lambda *call: 0.0)
    monkeypatch.setattr(mr, "devices", lambda: ["cpu"])
    (tmp_path / "short.txt").write_text(PROSE[: text.MIN_CHARACTERS], encoding="utf-8")
    result = demo(tmp_path / "short.txt", "--steps", 1)
    assert f"on device {chosen!r} ({device.description})." in result.stdout
    assert ("'auto' trained on device 'cpu'" in result.stdout) == (chosen != "cpu")


def test_a_wrong_device_is_a_finding(monkeypatch):
    monkeypatch.setattr(training, "device_errors", lambda *_: (1e-7, float("nan")))
    result = demo("--steps", 1, "--device", "cpu")
    assert result.exit_code == 1 and "WRONG" in result.stdout


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *((b"", e) for e in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")),
        *((b"", e) for e in ("utf-16-le", "utf-16-be")),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, mark, encoding, newline):
    (tmp_path / "a.txt").write_bytes(mark + PROSE.replace("\n", newline).encode(encoding))
    assert text.read(tmp_path / "a.txt") == PROSE


@pytest.mark.parametrize(
    ("prose", "encoding"),
    [
        ("Съешь ещё этих мягких французских булок, да выпей же чаю.\n", "cp1251"),
        ("吾輩は猫である。名前はまだ無い。どこで生れたかとんと見当がつかぬ。\n", "shift_jis"),
    ],
    ids=["Russian", "Japanese"],
)
def test_other_scripts_read_from_their_own_encodings(tmp_path, prose, encoding):
    (tmp_path / "a.txt").write_bytes((5 * prose).encode(encoding))
    assert text.read(tmp_path / "a.txt") == 5 * prose


def test_utf8_that_ends_in_half_a_character_is_still_utf8(tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE.encode() + b"\xe2\x80")
    assert text.read(tmp_path / "a.txt") == PROSE + text.UNKNOWN


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"hello", "has 5 characters"),
        (bytes(5000), "binary"),
        (np.random.default_rng(0).bytes(5000), "binary"),
        (np.linspace(0, 1, 5000).tobytes(), "binary"),
        (None, "cannot read"),
    ],
    ids=["empty", "blank", "short", "zeros", "random", "floats", "missing"],
)
def test_an_unusable_file_gets_one_line(tmp_path, data, message):
    if data is not None:
        (tmp_path / "a.txt").write_bytes(data)
    result = demo(tmp_path / "a.txt")
    assert result.exit_code == 2
    assert message in result.stderr and result.output.count("\n") == 1


def test_an_unknown_device_gets_one_line():
    result = demo("--device", "tpu")
    assert result.exit_code == 2 and "'tpu'" in result.stderr and result.output.count("\n") == 1


def test_rare_characters_of_a_large_alphabet_share_one_number():
    corpus = text.corpus("".join(map(chr, range(0x4E00, 0x4E00 + 2000))))
    assert len(corpus.alphabet) == text.MAX_ALPHABET + 1
    assert set(corpus.held_out) == {text.MAX_ALPHABET}


def test_the_models_gradients_match_finite_differences(rng):
    model, windows = CharModel(7, "cpu", rng), rng.integers(7, size=(6, 3))
    start, (_, gradients) = model.weights, model.loss_and_gradients(windows, seed=1)
    for name in ("embedding", "weight_hh_l0", "head", "head_bias"):
        direction, losses = gradients[name] / np.linalg.norm(gradients[name]), []
        for size in (0.05, -0.05):
            model.load(start | {name: start[name] + size * direction})
            losses.append(model.loss_and_gradients(windows, seed=1)[0])
        slope = (losses[0] - losses[1]) / 0.1
        assert slope == pytest.approx(np.linalg.norm(gradients[name]), rel=0.01)
