"""Devices. Private: `protocol` says what one does, and `registry` opens one by name."""

__all__: list[str] = []
