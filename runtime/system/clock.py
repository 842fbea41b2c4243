"""Where the time goes."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any


class Clock:
    """Charges time to whichever of a row of nested iterators is running."""

    def __init__(self, activity: str) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._activity, self._since = activity, time.perf_counter()

    def _switch(self, activity: str) -> str:
        previous, now = self._activity, time.perf_counter()
        self.seconds[previous] += now - self._since
        self._activity, self._since = activity, now
        return previous

    def timed(self, items: Iterable[Any], activity: str) -> Iterator[Any]:
        iterator = iter(items)
        while True:
            consumer = self._switch(activity)
            item = next(iterator, None)
            self._switch(consumer)
            if item is None:
                return
            yield item
