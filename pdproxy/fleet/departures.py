"""The servers that discovery has lost, and that no other has replaced. No I/O."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable

from pdproxy.fleet.endpoint import EndpointSpec

MISSED_S = 600.0
"""After this long, a smaller fleet is taken to be what the operator wants."""
_MOST_KEPT = 1024

_Changes = deque[tuple[str, float]]
"""URLs, each with the time of its change, the oldest first."""


class Departures:
    """A rolling update may add a server before or after it removes one, so either order cancels out."""

    def __init__(self) -> None:
        self._listed: dict[str, set[str]] = {}
        self._left = defaultdict[str, _Changes](lambda: deque(maxlen=_MOST_KEPT))
        self._joined = defaultdict[str, _Changes](lambda: deque(maxlen=_MOST_KEPT))
        """All three are by source, and each source lists one role."""

    def note(self, source: str, specs: Iterable[EndpointSpec], drained: Collection[str], now: float) -> None:
        """A server that an operator has `drained` is expected to leave."""
        urls, before = {spec.settings.url for spec in specs}, self._listed.get(source)
        self._listed[source] = urls
        left, joined = self._left[source], self._joined[source]
        if before is not None and (before or left):  # The first servers replace none.
            left.extend((url, now) for url in sorted(before - urls) if url not in drained)
            joined.extend((url, now) for url in urls - before)
        for changes in (left, joined):
            while changes and now - changes[0][1] > MISSED_S:
                changes.popleft()
        while left and joined:
            url, _ = joined.popleft()
            left.remove(next((each for each in left if each[0] == url), left[0]))

    def missing(self, now: float) -> dict[str, float]:
        """By URL, the seconds since it left."""
        return {url: now - at for left in self._left.values() for url, at in left if now - at <= MISSED_S}
