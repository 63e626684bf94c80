"""A replica's view of one pool's ledger. The ledger writes it; routing only reads it."""

from collections import OrderedDict, defaultdict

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


class Mirror:
    def __init__(self, max_pins: int = 200_000) -> None:
        self.loads: defaultdict[str, Load] = defaultdict(Load)
        """By endpoint, over all replicas, this one included."""
        self.waiting_elsewhere: dict[str, Waiting] = {}
        """By endpoint, over the other replicas: the sums, and the best rank."""
        self.pins = Pins(max_pins)
        self.index = PrefixIndex()
