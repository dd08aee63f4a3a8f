"""What the commands share."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click
from tqdm import tqdm

from metalrnn.backend import events, registry
from metalrnn.backend.errors import DeviceError
from metalrnn.backend.protocol import Device


class Unusable(click.ClickException):
    """An input or a device that cannot be used: one line, and exit status 2."""

    exit_code = 2


def open_device(name: str) -> Device:
    try:
        return registry.get(name)
    except (ValueError, DeviceError) as error:
        raise Unusable(str(error)) from None


class _CompileNotice(logging.Handler):
    said = False

    def emit(self, record: logging.LogRecord) -> None:
        if not self.said:
            self.said = True
            tqdm.write("Compiling kernels for their first use; later runs skip this.", sys.stderr)


@contextmanager
def announcing_compiles() -> Iterator[None]:
    """Say once, as it starts, that the block is waiting for a first-time compile."""
    log, notice = events.compile_log, _CompileNotice()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(notice)
    try:
        yield
    finally:
        log.removeHandler(notice)
        log.setLevel(level)
