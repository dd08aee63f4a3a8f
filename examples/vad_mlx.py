"""Find the speech in a WAV file with the pretrained Silero VAD in MLX, its LSTM run by metalrnn.

pip install --no-deps silero-vad==6.3
python examples/vad_mlx.py talk.wav
"""

from importlib.util import find_spec
from pathlib import Path

import click
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import soundfile
from numpy.typing import NDArray

import metalrnn as mr
import metalrnn.mlx as mm

RATE, HOP, CONTEXT = 16_000, 512, 64  # samples: in a second, new in a frame, and from the last one
CHUNK = 4096  # frames a call


class SileroVad(nn.Module):  # type: ignore[misc]
    """The 16 kHz model, in plain MLX, whose convolutions have their channels last."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        shapes = (129, 128, 3, 1), (128, 64, 3, 2), (64, 64, 3, 2), (64, 128, 3, 1)
        self.conv1, self.conv2, self.conv3, self.conv4 = (nn.Conv1d(*s, padding=1) for s in shapes)
        self.lstm = nn.LSTM(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)

    def __call__(self, frames: mx.array, *state: mx.array) -> tuple[mx.array, ...]:
        """From frames (T, CONTEXT + HOP) to the probability of speech in each, and the state."""
        mirrored = mx.concatenate([frames, frames[:, -2 : -2 - CONTEXT : -1]], axis=1)
        real, imaginary = mx.split(self.stft_conv(mirrored[:, :, None]), 2, axis=-1)
        features = mx.sqrt(real**2 + imaginary**2)  # (T, 4, 129)
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            features = nn.relu(conv(features))
        h, c = self.lstm(features[:, 0], *state)  # unbatched: (T, 128)
        return mx.sigmoid(self.final_conv(nn.relu(h)[:, None])).flatten(), h[-1], c[-1]


def load_model(backend: str | None = None) -> SileroVad:
    """With the weights in the makers' wheel, which are in torch's layout."""
    package = find_spec("silero_vad")
    if package is None or package.origin is None:
        raise click.UsageError("no weights: run `pip install --no-deps silero-vad==6.3`")
    given = mx.load(str(Path(package.origin).parent / "data" / "silero_vad_16k.safetensors"))
    weights = {
        "lstm.Wx": given.pop("lstm_cell.weight_ih"),
        "lstm.Wh": given.pop("lstm_cell.weight_hh"),
        "lstm.bias": given.pop("lstm_cell.bias_ih") + given.pop("lstm_cell.bias_hh"),
    }
    weights |= {name: w.swapaxes(1, 2) if w.ndim == 3 else w for name, w in given.items()}
    model = SileroVad()
    model.load_weights(list(weights.items())).eval()
    return mm.convert(model, backend)  # the one line that is about metalrnn


def read_audio(path: Path) -> NDArray[np.float32]:
    """The file as one channel at 16 kHz."""
    try:
        channels, rate = soundfile.read(path, always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:
        raise click.UsageError(f"{path} cannot be read as audio: {error}") from None
    if not (len(channels) and np.isfinite(channels).all() and rate >= 4000):
        raise click.UsageError(f"{path} must hold finite samples, 4000 or more to a second")
    audio, seconds = channels.mean(axis=1), len(channels) // rate + 2
    spectrum = np.fft.rfft(audio, seconds * rate) * (RATE / rate)
    return np.fft.irfft(spectrum, seconds * RATE)[: -(-len(audio) * RATE // rate)].astype("f")


def speech_probabilities(
    model: SileroVad, audio: NDArray[np.float32], chunk: int = CHUNK
) -> NDArray[np.float32]:
    """One probability a frame. With `chunk=1` they come as they would from a microphone."""
    padded = mx.pad(mx.array(audio), (CONTEXT, -len(audio) % HOP))
    frames = mx.as_strided(padded, (len(padded) // HOP, CONTEXT + HOP), (HOP, 1))
    parts, state = [], list[mx.array]()
    for first in range(0, len(frames), chunk):
        part, *state = model(frames[first : first + chunk], *state)
        mx.eval(part, state)
        parts.append(np.array(part))
    return np.concatenate(parts)


@click.command()
@click.argument("wav", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--backend", type=click.Choice(["cpu", "gpu", "emulator"]), help="For the LSTM.")
@click.option("--threshold", type=click.FloatRange(0, 1), default=0.5, show_default=True)
@click.option("--stream", is_flag=True, help="Run frame by frame, carrying the state.")
def main(wav: Path, backend: str | None, threshold: float, stream: bool) -> None:
    """Print when there is speech in WAV."""
    audio = read_audio(wav)
    try:
        probabilities = speech_probabilities(load_model(backend), audio, 1 if stream else CHUNK)
    except mr.DeviceError as error:
        raise click.UsageError(str(error)) from None
    edges = np.flatnonzero(np.diff(probabilities > threshold, prepend=False, append=False))
    times = np.minimum(edges * HOP, len(audio)).reshape(-1, 2) / RATE
    click.echo(
        "\n".join(f"{start:.2f} - {end:.2f} s" for start, end in times) or "No speech found."
    )


if __name__ == "__main__":
    main()
