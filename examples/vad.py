"""Find the speech in a WAV file with the pretrained Silero VAD, its LSTM run by metalrnn.

pip install --no-deps silero-vad==6.3
python examples/vad.py talk.wav --plot talk.png
"""

import math
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
import soundfile
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

import metalrnn as mr
import metalrnn.torch as mt

Signal = NDArray[np.float32]
State = tuple[Tensor, Tensor]

RATE = 16_000  # samples a second
HOP = 512  # new samples a frame
CONTEXT = 64  # samples that a frame shares with the one before
CHUNK = 4096  # frames a call: about two minutes, which bounds the memory for a long file


class BadInput(click.ClickException):
    exit_code = 2


class SileroVad(nn.Module):
    """The 16 kHz model, in plain PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(129, 128, 3, stride=1, padding=1)
        self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, 128, 3, stride=1, padding=1)
        self.lstm = nn.LSTM(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)

    def forward(self, frames: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        """From frames (T, CONTEXT + HOP) to the probability of speech in each, (T,)."""
        padded = nn.functional.pad(frames[:, None], (0, CONTEXT), mode="reflect")
        features = torch.hypot(*self.stft_conv(padded).chunk(2, dim=1))  # (T, 129, 4)
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            features = conv(features).relu()
        y, last = self.lstm(features[:, :, 0], state)  # unbatched: (T, 128)
        return self.final_conv(y.relu()[:, :, None]).sigmoid().flatten(), last


def silero_data() -> Path:
    """The data folder of the makers' wheel. Its code is never imported."""
    package = find_spec("silero_vad")
    if package is None or package.origin is None:
        raise BadInput("no weights: run `pip install --no-deps silero-vad==6.3` or give --weights")
    return Path(package.origin).parent / "data"


def load_model(weights: Path | None = None, backend: str | None = None) -> SileroVad:
    weights = weights or silero_data() / "silero_vad_16k.safetensors"
    model = SileroVad().eval()
    try:
        tensors = load_file(weights)
        for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh"):
            tensors[f"lstm.{name}_l0"] = tensors.pop(f"lstm_cell.{name}")
        model.load_state_dict(tensors)
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise BadInput(f"{weights} is not Silero's silero_vad_16k.safetensors: {error}") from None
    mt.convert(model, backend=backend)  # the one line that is about metalrnn
    return model


def read_audio(path: Path) -> Signal:
    """The file as one channel at 16 kHz."""
    try:
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    except (soundfile.SoundFileError, TypeError) as error:  # TypeError: a .raw has no header
        raise BadInput(f"{path} cannot be read as audio: {error}") from None
    if not len(channels):
        raise BadInput(f"{path} holds no samples")
    if not np.isfinite(channels).all():
        raise BadInput(f"{path} holds samples that are NaN or infinite")
    if rate < 4000:
        raise BadInput(f"{path} has {rate} samples a second, and speech needs at least 4000")
    return resample(channels.mean(axis=1), rate)


def resample(audio: Signal, rate: int) -> Signal:
    """Cut or extend the spectrum, so that nothing above 8 kHz folds back into it."""
    if rate == RATE:
        return audio
    seconds = len(audio) // rate + 2  # with silence between the end and the start, which meet
    resampled = np.fft.irfft(np.fft.rfft(audio, seconds * rate), seconds * RATE) * (RATE / rate)
    return resampled[: math.ceil(len(audio) * RATE / rate)].astype(np.float32)


def to_frames(audio: Signal) -> Tensor:
    padded = np.pad(audio, (CONTEXT, -len(audio) % HOP))
    return torch.from_numpy(padded).unfold(0, CONTEXT + HOP, HOP)


@torch.no_grad()
def speech_probabilities(model: SileroVad, audio: Signal, chunk: int = CHUNK) -> Signal:
    """One probability a frame. With `chunk=1` they come as they would from a microphone."""
    parts, state = [], None
    for frames in to_frames(audio).split(chunk):
        part, state = model(frames, state)
        parts.append(part)
    return torch.cat(parts).numpy()


def find_speech(probabilities: Signal, threshold: float = 0.5) -> list[tuple[float, float]]:
    """The start and end, in seconds, of each run of frames above the threshold."""
    edges = np.flatnonzero(np.diff(probabilities > threshold, prepend=False, append=False))
    return [(start, end) for start, end in (edges * HOP / RATE).reshape(-1, 2).tolist()]


def plot(audio: Signal, probabilities: Signal, speech: list[tuple[float, float]]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    wave, curve = figure.subplots(2, sharex=True)
    times = np.arange(len(probabilities) + 1) * HOP / RATE
    hops = to_frames(audio)[:, CONTEXT:].numpy()
    wave.stairs(hops.max(axis=1), times, baseline=hops.min(axis=1), fill=True, color="dimgray")
    curve.stairs(probabilities, times, baseline=None)
    for start, end in speech:
        for axes in (wave, curve):
            axes.axvspan(start, end, color="tab:green", alpha=0.2, linewidth=0)
    wave.set(ylabel="amplitude", title="Speech, in green")
    curve.set(xlabel="seconds", ylabel="probability", ylim=(-0.03, 1.03))
    return figure


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("wav", type=FILE)
@click.option("--plot", "picture", type=Path, default="vad.png", show_default=True)
@click.option("--weights", type=FILE, help="silero_vad_16k.safetensors, if not the wheel's.")
@click.option("--backend", type=click.Choice(mr.devices()), help="Where the LSTM runs.")
@click.option("--threshold", type=click.FloatRange(0, 1), default=0.5, show_default=True)
@click.option("--stream", is_flag=True, help="Run frame by frame, carrying the state.")
def main(
    wav: Path,
    picture: Path,
    weights: Path | None,
    backend: str | None,
    threshold: float,
    stream: bool,
) -> None:
    """Print when there is speech in WAV, and plot it."""
    audio = read_audio(wav)
    model = load_model(weights, backend)
    probabilities = speech_probabilities(model, audio, 1 if stream else CHUNK)
    speech = find_speech(probabilities, threshold)
    duration = len(audio) / RATE
    lines = [f"{start:.2f} - {min(end, duration):.2f} s" for start, end in speech]
    click.echo("\n".join(lines) or "No speech found.")
    try:
        plot(audio, probabilities, speech).savefig(picture)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot write the plot to {picture}: {error}") from None
    click.echo(f"The plot is in {picture}.", err=True)


if __name__ == "__main__":
    main()
