import functools

import numpy as np
import onnxruntime
import pytest
import soundfile
from click.testing import CliRunner
from matplotlib.image import imread

import metalrnn as mr
from examples import vad
from tests.examples.voice import SPEECH, voice
from tools import rounding


@functools.cache
def makers_probabilities():
    """From their streaming model, with frames cut here rather than by the example."""
    session = onnxruntime.InferenceSession(vad.silero_data() / "silero_vad.onnx")
    audio = np.concatenate([np.zeros(64, "f"), voice(16000), np.zeros(511, "f")])
    state, probabilities = np.zeros((2, 1, 128), "f"), []
    for start in range(0, len(audio) - 575, 512):
        feed = {"input": audio[None, start : start + 576], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feed)
        probabilities.append(probability.item())
    return np.array(probabilities)


@pytest.mark.parametrize("chunk", [vad.CHUNK, 1], ids=["whole clip", "streamed"])
def test_probabilities_match_the_makers_model(device, chunk):
    want = makers_probabilities()
    assert want.min() < 0.05 and want.max() > 0.95
    model = vad.load_model(backend=device)
    with mr.profile() as profile:
        got = vad.speech_probabilities(model, voice(16000), chunk)
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= 1e-4
    assert {name for name, _ in profile.kernels} == {device}


def test_int8_weights_move_the_probabilities_less_than_the_peers_do():
    largest = {name: error.max() for name, error in rounding.errors(voice(16000)).items()}
    peers = min(error for name, error in largest.items() if not name.startswith("metalrnn"))
    assert 0 < largest["metalrnn float16"] < 1e-3 and largest["metalrnn int8"] < peers < 1


def run(tmp_path, *arguments):
    arguments = ["--plot", tmp_path / "plot.png", *arguments]
    return CliRunner().invoke(vad.main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    "rate, channels, subtype",
    [(16000, 1, "PCM_16"), (8000, 1, "ULAW"), (44100, 2, "PCM_24"), (48000, 6, "FLOAT")],
)
def test_finds_the_speech_in_any_usual_wav(tmp_path, rate, channels, subtype):
    samples = np.zeros((len(voice(rate)), channels))
    samples[:, channels // 2 :] = voice(rate)[:, None]  # the first channels are silent
    soundfile.write(tmp_path / "a.wav", samples, rate, subtype)
    result = run(tmp_path, tmp_path / "a.wav")
    assert result.exit_code == 0
    times = [float(word) for word in result.stdout.split() if word[0].isdigit()]
    assert (times[0], times[-1]) == pytest.approx(SPEECH, abs=0.2)
    assert imread(tmp_path / "plot.png").std() > 0


@pytest.mark.parametrize("rate", [8000, 11025, 44100])
def test_resampling_keeps_the_sound(rate):
    def chord(rate):
        t = np.arange(round(1.2 * rate)) / rate
        return np.sin(np.pi * t / 1.2) ** 2 * (np.sin(2000 * t) + np.sin(20000 * t))

    np.testing.assert_allclose(vad.resample(chord(rate), rate), chord(16000), atol=1e-5)


def test_resampling_drops_what_would_alias():
    whistle = np.sin(2 * np.pi * 15000 * np.arange(48000) / 48000) * np.hanning(48000)
    assert np.abs(vad.resample(whistle, 48000)).max() < 1e-4


def test_a_clip_shorter_than_a_frame_has_no_speech(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(3), 22050)
    result = run(tmp_path, tmp_path / "a.wav", "--stream")
    assert (result.exit_code, result.stdout) == (0, "No speech found.\n")


def test_speech_may_touch_both_ends():
    assert vad.find_speech(np.array([0.9, 0.1, 0.8, 0.7])) == [(0, 0.032), (0.064, 0.128)]


@pytest.mark.parametrize(
    "write, message",
    [
        (lambda path: path.write_bytes(b""), "cannot be read as audio"),
        (lambda path: path.write_text("RIFF, but no more"), "cannot be read as audio"),
        (lambda path: soundfile.write(path, np.zeros(0), 16000), "no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], 16000, "FLOAT"), "NaN"),
        (lambda path: soundfile.write(path, np.zeros(9), 1), "at least 4000"),
        (lambda path: None, "does not exist"),
    ],
)
def test_a_bad_file_gets_a_message(tmp_path, write, message):
    write(tmp_path / "a.wav")
    result = run(tmp_path, tmp_path / "a.wav")
    assert result.exit_code == 2 and message in result.stderr
    assert not (tmp_path / "plot.png").exists()


def test_weights_come_from_a_given_path(tmp_path):
    soundfile.write(tmp_path / "a.wav", voice(16000), 16000)
    weights = tmp_path / "mine.safetensors"
    weights.write_bytes((vad.silero_data() / "silero_vad_16k.safetensors").read_bytes())
    assert run(tmp_path, tmp_path / "a.wav", "--weights", weights).exit_code == 0
    weights.write_bytes(weights.read_bytes()[:5000])
    result = run(tmp_path, tmp_path / "a.wav", "--weights", weights)
    assert result.exit_code == 2 and "is not Silero's" in result.stderr
