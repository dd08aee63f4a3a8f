"""`metalrnn compile`."""

import sys
from collections.abc import Callable
from functools import partial

import click
from tqdm import tqdm

from metalrnn._tools.cli._common import Unusable, announcing_compiles, open_device
from metalrnn.backend import registry
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.gpu import catalog
from metalrnn.backend.gpu.device import GpuDevice
from metalrnn.backend.protocol import Device
from metalrnn.backend.resources import storage
from metalrnn.shaders import Shader


@click.command("compile")
@click.option(
    "--device",
    metavar="D",
    default="auto",
    help="A name from mr.devices().  [default: cpu, and the GPU that auto picks]",
)
def command(device: str) -> None:
    """Fill the cache of kernels, as for a container image.

    The cache is $METALRNN_CACHE_DIR, or else in the user's cache folder. Afterwards it may be made
    read-only, and other users may read it.
    """
    root = storage.cache_root()
    if not storage.can_write(root / "new entry"):
        raise Unusable(f"cannot write to the cache {root}: set METALRNN_CACHE_DIR to a folder")
    with announcing_compiles(), storage.noting_losses() as losses:
        # "auto" sends small calls to the CPU even where it has a GPU.
        names = [open_device(device).name, *["cpu"] * (device == "auto")]
        for target in map(open_device, dict.fromkeys(names)):
            click.echo(f"Kernels for {target.name}: {target.description}")
            try:
                for step in tqdm(_steps(target), disable=not sys.stderr.isatty(), leave=False):
                    step()
                    if losses:
                        raise Unusable(f"the cache {root} is not complete: {losses[0]}")
            except DeviceError as error:
                raise click.ClickException(str(error)) from None
            if target.name in registry.METALS:
                click.echo("Metal keeps compiled shaders in its own cache, and not in ours.")
    click.echo(f"The cache is {root}")


def _steps(device: Device) -> list[Callable[[], object]]:
    if isinstance(device, GpuDevice):
        return [partial(_compile_shader, device, shader) for shader in catalog.variants()]
    from metalrnn.backend.cpu import precompile  # it loads Numba, which --help does without

    return precompile.steps()


def _compile_shader(device: GpuDevice, shader: Shader) -> None:
    try:
        device.pipeline(shader)
    except DeviceError as error:
        if shader.is_portable():
            raise
        tqdm.write(f"This device will do without {shader.name}: {error}")
