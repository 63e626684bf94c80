"""A replica's view of one pool's ledger. The ledger writes it; routing only reads it."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container

from pdproxy.routing.claims import Load, Role, Waiting
from pdproxy.routing.index import PrefixIndex


class Pins:
    """Each session's endpoint for each role. The least recently pinned sessions go first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._endpoints: OrderedDict[tuple[Role, str], str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._endpoints)

    def get(self, role: Role, session: str) -> str | None:
        return self._endpoints.get((role, session))

    def set(self, role: Role, session: str, endpoint: str) -> None:
        self._endpoints[role, session] = endpoint
        self._endpoints.move_to_end((role, session))
        if len(self._endpoints) > self.limit:
            self._endpoints.popitem(last=False)

    def discard(self, role: Role, session: str) -> None:
        self._endpoints.pop((role, session), None)


class Places:
    """When each request that was turned away began to wait, so that it keeps its place on return."""

    def __init__(self, limit: int = 20_000) -> None:
        self.limit = limit
        self._since: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._since)

    def get(self, conversation: str) -> float | None:
        return self._since.get(conversation)

    def set(self, conversation: str, since: float | None) -> None:
        self._since.pop(conversation, None)
        if since is not None:
            self._since[conversation] = since
            if len(self._since) > self.limit:
                self._since.popitem(last=False)


class Mirror:
    def __init__(self, max_pins: int = 200_000) -> None:
        self.loads: defaultdict[str, Load] = defaultdict(Load)
        """By endpoint, over all replicas, this one included."""
        self.waiting_elsewhere: dict[str, Waiting] = {}
        """By endpoint, over the other replicas: the sums, and the best rank."""
        self.changed: set[str] = set()
        """The endpoints whose load or queue another replica has changed. Routing empties this set."""
        self.on_load_changed: Callable[[str, float], None] = lambda endpoint, now: None
        self.pins = Pins(max_pins)
        self.places = Places()
        self.index = PrefixIndex()

    def changed_elsewhere(self, endpoint: str, now: float) -> None:
        """Another replica has changed an endpoint's load. Routing times its backlog from such changes."""
        self.changed.add(endpoint)
        self.on_load_changed(endpoint, now)

    def prune(self, keep: Container[str], now: float) -> None:
        """Drop what is left of endpoints that are not in `keep`, and that no replica uses any more."""
        for name in [name for name, load in self.loads.items() if name not in keep and load == Load()]:
            del self.loads[name]
        self.changed = {name for name in self.changed if name in keep}
        self.index.prune(keep, now)
