"""Recurrent networks on Apple GPUs that are right and fast."""

from metalrnn.backend.errors import DeviceError
from metalrnn.backend.events import Profile, profile

__all__ = ["DeviceError", "Profile", "profile"]
