"""Which of the two Metal launchers `metalrnn tune` has measured to be faster on this Mac."""

from metalrnn import shaders
from metalrnn.backend.resources import tuning


def save(gpu: str, winner: str) -> None:
    """`gpu` is the hardware's description, and `winner` a device's name."""
    tuning.save(_store(gpu), shaders.digest(), {"auto": winner})


def load(gpu: str) -> str | None:
    return tuning.load(_store(gpu), shaders.digest()).get("auto")


def _store(gpu: str) -> str:
    return f"launchers: {gpu}"
