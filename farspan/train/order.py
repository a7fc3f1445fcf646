"""Calls that are passed on in one fixed order, whichever order they come in."""

from collections.abc import Callable, Sequence
from typing import Any


class InOrder:
    """Each of the `items` must come once in each round. One that comes early waits for those before it.

    >>> passed = []
    >>> in_order = InOrder(["a", "b", "c"], passed.append)
    >>> for letter in ["b", "a", "c", "c", "b", "a"]:
    ...     in_order(letter)
    >>> "".join(passed)
    'abcabc'
    """

    def __init__(self, items: Sequence[Any], function: Callable[..., object]) -> None:
        self.function = function
        self._places = {id(item): place for place, item in enumerate(items)}
        self._waiting: dict[int, tuple[Any, ...]] = {}  # the arguments, by place
        self._next = 0

    def __call__(self, item: Any, *more: Any) -> None:
        self._waiting[self._places[id(item)]] = item, *more
        while self._next in self._waiting:
            self.function(*self._waiting.pop(self._next))
            self._next = (self._next + 1) % len(self._places)

    @property
    def is_idle(self) -> bool:
        """Whether it is between rounds."""
        return self._next == 0 and not self._waiting
