"""A replica's view of one pool's ledger. The ledger writes it; routing only reads it."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Protocol

from pdproxy.routing.claims import FLEX, LENT, Booking, CachedPrompt, Claim, Load, Role, Waiting
from pdproxy.routing.index import PrefixIndex


class Pins:
    """Each session's endpoint for each role. The least recently pinned sessions go first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._endpoints: OrderedDict[tuple[Role, str], str] = OrderedDict()

    def __len__(self) -> int:
        return len(self._endpoints)

    def get(self, role: Role, session: str | None) -> str | None:
        return None if session is None else self._endpoints.get((role, session))

    def set(self, role: Role, session: str, endpoint: str) -> None:
        self._endpoints[role, session] = endpoint
        self._endpoints.move_to_end((role, session))
        if len(self._endpoints) > self.limit:
            self._endpoints.popitem(last=False)

    def discard(self, role: Role, session: str) -> None:
        self._endpoints.pop((role, session), None)


class Mirror:
    def __init__(self, max_pins: int = 200_000) -> None:
        self.loads: defaultdict[str, Load] = defaultdict(Load)
        """By endpoint, over all replicas, this one included."""
        self.waiting_elsewhere: dict[str, Waiting] = {}
        """By line, over the other replicas: the sums, and the best rank."""
        self.changed: set[str] = set()
        """The endpoints and the lines that another replica has changed. Routing empties this set."""
        self.on_load_changed: Callable[[str, float], None] = lambda endpoint, now: None
        self.pins = Pins(max_pins)
        self.index = PrefixIndex()

    def changed_elsewhere(self, endpoint: str, now: float) -> None:
        """Another replica has changed an endpoint's load. Routing times its backlog from such changes."""
        self.changed.add(endpoint)
        self.on_load_changed(endpoint, now)

    def prune(self, keep: Container[str], now: float) -> None:
        """Drop what is left of endpoints that are not in `keep`, and that no replica uses any more."""
        for name, load in list(self.loads.items()):
            if name.removesuffix(LENT).removesuffix(FLEX) not in keep and load == Load():
                del self.loads[name]
        self.changed = {name for name in self.changed if name in keep}
        self.index.prune(keep, now)


class Ledger(Protocol):
    @property
    def mirror(self) -> Mirror: ...
    def hold(self, claims: Sequence[Claim]) -> list[Booking]: ...
    def update(self, booking: Booking, tokens: int, work: int) -> None: ...
    def release(self, booking: Booking) -> None: ...
    def remember(self, prompt: CachedPrompt) -> None: ...
    def forget(self, endpoint: str) -> None: ...
    def announce(self, waiting: Mapping[str, Waiting]) -> None: ...
