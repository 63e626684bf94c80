"""What each replica reports of itself and of its traffic. Each worker counts as a replica.

A time in a report is on its writer's monotonic clock, and its reader is told how far off that clock is.
"""

from typing import NamedTuple

from msgspec import Struct

from pdproxy.flow.record import AccessRecord
from pdproxy.observe.timeline import Step
from pdproxy.observe.waits import Waits


class Replica(Struct):
    """What only a replica itself knows of its condition."""

    name: str
    version: str
    uptime_s: float
    ready: bool
    open_requests: int
    config_problem: str | None
    needs_restart: list[str]
    unhealthy_endpoints: list[str]
    draining_endpoints: list[str]
    silent_s: float | None = None
    """Set by the reader once reports have stopped: the time since the last, which the rest is from."""
    waits: dict[str, Waits] = {}
    """By pool."""
    problems_for_s: dict[str, float] = {}
    """How long it has been seeing each problem, by the problem's key."""


class Request(Struct, gc=False, omit_defaults=True):
    replica: str
    record: AccessRecord
    clock_s: float = 0.0
    """Set by the reader: what to add to the record's times to put them on the reader's clock."""

    @property
    def ended_at(self) -> float:
        return self.record.ended_at + self.clock_s


class Counts(Struct):
    """The requests that one replica ended since its previous counts."""

    at: float
    pools: Step
    sides: Step = {}
    """Those of them that are compared, by `sides.side_of`."""


class Report(NamedTuple):
    """A replica as it was last heard of."""

    replica: Replica
    open: list[Request]
    """Oldest first."""
