"""Whether the endpoints share a KV store, judged by hits on prefixes that only other endpoints have seen."""

_VOTES_NEEDED = 3
_MOST_VOTES = 8


class SharedStore:
    def __init__(self) -> None:
        self._votes = 0

    @property
    def is_seen(self) -> bool:
        return self._votes >= _VOTES_NEEDED

    def vote(self, was_cached: bool) -> None:
        """A miss counts double, since moving sessions without a store costs more than staying with one."""
        self._votes = min(_MOST_VOTES, self._votes + 1) if was_cached else max(0, self._votes - 2)
