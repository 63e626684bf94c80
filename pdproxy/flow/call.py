"""What the front hands to the flow: a request, and the place where its answer goes."""

from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from pdproxy.apis import Api
from pdproxy.apis.body import Body
from pdproxy.apis.prompt import read_prompt
from pdproxy.flow.report import Report
from pdproxy.routing.prompts import Estimator, Prompt


class Call(Struct):
    api: Api
    body: Body
    """Already without private fields."""
    client_headers: Mapping[str, str]
    headers: dict[str, str]
    """What engines get on every leg."""
    report: Report
    priority: int = 0
    share: float = 1.0
    """Its tenant's weight in the waiting line."""
    group: str | None = None
    """Keeps it to one group of endpoints."""
    avoid: frozenset[str] = frozenset()
    """Endpoints that it takes only if nothing else is left."""
    needs_usage: bool = False
    """Get a stream's exact usage even if the client did not ask for it."""

    def prompt(self, estimator: Estimator) -> Prompt:
        text, media, token_ids, salt = read_prompt(self.api, self.body)
        return estimator.read(self.body.text("model") or "", salt, text, media=media, token_ids=token_ids)


class Sink(Protocol):
    """Takes one `reply`, or any number of `write`s and an `end`. None of them waits."""

    congested: bool
    """The client is not keeping up."""
    on_congestion: Callable[[], None] | None
    """Called when that changes."""

    def reply(self, status: int, body: bytes) -> None: ...

    def write(self, events: bytes, last: bool = False) -> None:
        """`last` also ends the stream."""

    def end(self) -> None: ...


class Collector:
    """A sink for the calls that the flow makes for itself."""

    def __init__(self, on_events: Callable[[bytes], None] = lambda events: None) -> None:
        self.congested = False
        self.on_congestion: Callable[[], None] | None = None
        self.body = b""
        self._on_events = on_events

    def reply(self, status: int, body: bytes) -> None:
        self.body = body

    def write(self, events: bytes, last: bool = False) -> None:
        self._on_events(events)

    def end(self) -> None:
        pass
