"""How far narrow LSTM weights move Silero VAD's probability of speech, here and in the peers.

python -m tools.rounding talk.wav
"""

import io
import warnings
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

import metalrnn as mr
import metalrnn.torch as mt
from examples import vad
from metalrnn._tools.bench.with_onnx import quantised

Layer = Callable[[Tensor], Tensor]  # from x to y, (T, 1, 128)


def errors(audio: vad.Signal) -> dict[str, np.ndarray]:
    """For each way to round the LSTM, the change in each frame's probability."""
    model = mt.revert(vad.load_model())
    lstm, seen = model.lstm, []
    hook = lstm.register_forward_pre_hook(lambda _, given: seen.append(given[0][:, None]))
    layers = {f"metalrnn {kind}": _ours(lstm, kind) for kind in ("float16", "int8")}
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        want, _ = model(vad.to_frames(audio))
        hook.remove()
        layers["torch int8"] = _torchs(lstm)
        for bits in 8, 7:
            layers[f"ONNX Runtime int8, {bits} bits"] = _onnx_runtimes(lstm, seen[0], bits)
        heads = {name: model.final_conv(layer(seen[0]).relu().mT) for name, layer in layers.items()}
    return {name: (head.sigmoid().flatten() - want).abs().numpy() for name, head in heads.items()}


def _ours(lstm: nn.LSTM, weight_dtype: str) -> Layer:
    layer = mr.LSTM.from_state_dict(lstm.state_dict(), device="cpu", weight_dtype=weight_dtype)
    return lambda x: torch.from_numpy(np.asarray(layer(x.numpy())[0]))


def _torchs(lstm: nn.LSTM) -> Layer:
    layer = torch.ao.quantization.quantize_dynamic(nn.Sequential(lstm))[0]
    return lambda x: layer(x)[0]


def _onnx_runtimes(lstm: nn.LSTM, example: Tensor, bits: int) -> Layer:
    file = io.BytesIO()
    torch.onnx.export(lstm, (example,), file, input_names=["x"], dynamo=False)  # type: ignore[arg-type]
    model = quantised(onnx.load_from_string(file.getvalue()), seven_bits=bits == 7)
    session = onnxruntime.InferenceSession(model)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


@click.command(help=__doc__)
@click.argument("wav", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def main(wav: Path) -> None:
    for name, error in errors(vad.read_audio(wav)).items():
        click.echo(
            f"{name:26} largest {error.max():.2g}, mean {error.mean():.2g}, {len(error)} frames"
        )


if __name__ == "__main__":
    main()
