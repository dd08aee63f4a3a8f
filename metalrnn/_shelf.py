"""Decides which kinds of call get a recording. Making one costs what some dozens of calls save."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item")

_CALLS_TO_ENTER, _CALLS_TO_OUST = 2, 32


class Shelf(Generic[Item]):
    """A few items, the newest first. Threads may share it: a race loses only a count or an item.

    Args:
        room: The most items.
        watched: The most kinds of call whose counts are kept.
    """

    def __init__(self, room: int, watched: int) -> None:
        self.items: list[Item] = []
        self._room, self._watched = room, watched
        self._counts: dict[Hashable, int] = {}

    def is_due(self, kind: Hashable) -> bool:
        """Count a call that no item has served, and say whether its kind should now get one."""
        count = self._counts.pop(kind, 0) + 1
        if count >= (_CALLS_TO_ENTER if len(self.items) < self._room else _CALLS_TO_OUST):
            return True
        if len(self._counts) >= self._watched:
            self._counts.clear()
        self._counts[kind] = count
        return False

    def add(self, item: Item) -> None:
        self.items = [item, *self.items[: self._room - 1]]
