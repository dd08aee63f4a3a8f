"""The one exception type of our own."""


class DeviceError(RuntimeError):
    """A device cannot be used here, or failed to finish its work."""

    __module__ = "metalrnn"
