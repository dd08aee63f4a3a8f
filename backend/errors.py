"""The one exception type of our own."""


class DeviceError(RuntimeError):
    """A device cannot be used here, or failed to finish its work."""

    __module__ = "metalrnn"


class UnrecordableError(Exception):
    """The pass has to be run in the ordinary way."""
