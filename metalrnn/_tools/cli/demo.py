"""`metalrnn demo`"""

import sys
from pathlib import Path

import click
import numpy as np
from threadpoolctl import threadpool_limits

import metalrnn as mr
from metalrnn._tools.cli._common import Unusable, announcing_compiles, open_device
from metalrnn._tools.demo import text, training
from metalrnn._tools.demo.model import HIDDEN, LAYERS, CharModel, bigram_loss
from metalrnn.backend.accuracy import TOLERANCE
from metalrnn.backend.registry import EMULATED


@click.command("demo")
@click.argument("text_file", required=False, type=click.Path(readable=False, path_type=Path))
@click.option("--device", default="auto", show_default=True, help="Where to train.")
@click.option("--steps", default=1000, show_default=True, type=click.IntRange(min=1))
def command(text_file: Path | None, device: str, steps: int) -> None:
    """Train a character LSTM, sample from it, and check every device on its weights.

    TEXT_FILE defaults to Python's own help topics. Only its first 8 MiB are read.
    """
    try:
        corpus = text.corpus(text.bundled() if text_file is None else text.read(text_file))
    except ValueError as error:
        raise Unusable(str(error)) from None
    # The BLAS's idle threads spin, and would take cores from the LSTM between its small products.
    with announcing_compiles(), threadpool_limits(1, user_api="blas"):
        opened = open_device(device)
        click.echo(
            f"Training a {LAYERS}-layer LSTM of {HIDDEN} units on {len(corpus.training):,} "
            f"characters of {text_file or 'the Python help topics'}, on device "
            f"{opened.name!r} ({opened.description})."
        )
        try:
            model = _train_and_report(corpus, device, steps)
        except mr.DeviceError as error:
            raise click.ClickException(str(error)) from None
        click.echo("\nError against the float64 golden reference, on the trained weights:")
        verdicts = [_check(model, corpus, name) for name in mr.devices()]
    sys.exit(0 if all(verdicts) else 1)


def _train_and_report(corpus: text.Corpus, device: str, steps: int) -> CharModel:
    rng, size = np.random.default_rng(0), len(corpus.alphabet)
    sizes = training.USUAL
    if device in EMULATED:
        sizes = training.EMULATED
        click.echo("The emulator checks every memory access, so it gets tiny batches.")
    model = CharModel(size, device, rng)
    with mr.profile() as profile:
        step = training.train(model, corpus, steps, sizes, rng)
    if model.lstm.device != "cpu" and any(name == "cpu" for name, _ in profile.kernels):
        click.echo("At this size the CPU should be faster, so 'auto' trained on device 'cpu'.")

    windows = training.spread_windows(corpus.held_out, sizes.scored)
    click.echo(f"\nHeld-out loss in nats a character, with the weights of step {step}:")
    click.echo(f"  LSTM    {model.loss(windows):.3f}")
    click.echo(f"  bigram  {bigram_loss(corpus.training, windows, size):.3f}")

    sample = "".join(corpus.alphabet[c] for c in model.sample(windows[:16, 0], sizes.sample, rng))
    encoding = sys.stdout.encoding or "utf-8"
    click.echo("\nSample:\n" + sample.encode(encoding, errors="replace").decode(encoding))
    return model


def _check(model: CharModel, corpus: text.Corpus, device: str) -> bool:
    try:
        outputs, gradients = training.device_errors(model, corpus.training, device)
    except mr.DeviceError as error:
        click.echo(f"  {device:<15} FAILED: {error}")
        return False
    tolerance = TOLERANCE[np.dtype(np.float32)]
    right = outputs <= tolerance and gradients <= tolerance
    verdict = "ok" if right else f"WRONG: the limit is {tolerance:g}"
    click.echo(f"  {device:<15} outputs {outputs:.1e}  gradients {gradients:.1e}  {verdict}")
    return right
