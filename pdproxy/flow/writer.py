"""The response writer: where a request's answer goes, and how much of it has gone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import Enum, auto


class State(Enum):
    __hash__ = object.__hash__  # An enum's own hash is written in Python.

    IDLE = auto()
    """Nothing has been sent, so the status is still open."""
    KEPT_ALIVE = auto()
    """A stream's status and headers have been sent, and keep-alive comments, but no output."""
    STREAMING = auto()
    HELD = auto()
    """The answer is complete, and its last part waits for `release`."""
    DONE = auto()


IDLE, KEPT_ALIVE, STREAMING, HELD, DONE = State

STEPS: Mapping[State, Mapping[str, State]] = {
    IDLE: {"reply": DONE, "keep_alive": KEPT_ALIVE, "write": STREAMING, "end": DONE, "hold": HELD},
    KEPT_ALIVE: {"keep_alive": KEPT_ALIVE, "write": STREAMING, "end": DONE, "hold": HELD},
    STREAMING: {"keep_alive": STREAMING, "write": STREAMING, "end": DONE, "hold": HELD},
    HELD: {},
    DONE: {},
}
"""What may be done in each state, and the state that it leads to. Anything else is a bug, and raises."""


class ResponseWriter(ABC):
    """Takes one `reply`, or any number of `write`s of which the last says so. None of them waits."""

    def __init__(self) -> None:
        self.state = self._before_hold = IDLE
        self.answered = False
        """The answer is complete, so whatever fails now no longer matters."""
        self.congested = False
        """The client is not keeping up."""
        self.on_congestion: Callable[[], None] | None = None
        """Called when that changes."""
        self.holds_ending = False
        """Keep a successful answer's last part in `held`, until `release`."""
        self.held = b""

    @property
    def can_restart(self) -> bool:
        """The client has no output yet, so the request may start over, here or in another region."""
        return self.state is IDLE or self.state is KEPT_ALIVE

    def reply(self, status: int, body: bytes, headers: Mapping[str, str] | None = None) -> None:
        """Send a whole response."""
        if self.holds_ending:
            self._hold(body)
        else:
            self._step("reply")
            self._send_reply(status, body, headers)

    def write(self, events: bytes, last: bool = False) -> None:
        """Send whole events."""
        if last and self.holds_ending:
            self._hold(events)
        else:
            self._send_events(events, self._step("end" if last else "write") is IDLE, last)

    def release(self) -> None:
        """Go back to the state before the ending was held, so that it, or an error, can be sent."""
        if self.state is HELD:
            self.state, self.answered = self._before_hold, False
        self.holds_ending, self.held = False, b""

    def _hold(self, ending: bytes) -> None:
        self._before_hold, self.held = self._step("hold"), ending

    def _step(self, action: str) -> State:
        """Returns the state that was left."""
        before = self.state
        if action not in (steps := STEPS[before]):
            raise RuntimeError(f"a response that is {before.name} cannot take `{action}`")
        self.state = steps[action]
        self.answered = self.state is DONE or self.state is HELD
        return before

    @abstractmethod
    def _send_reply(self, status: int, body: bytes, headers: Mapping[str, str] | None) -> None: ...

    @abstractmethod
    def _send_events(self, events: bytes, first: bool, last: bool) -> None: ...


class BufferWriter(ResponseWriter):
    """For the requests that the proxy makes for itself. A whole answer is kept, and events are passed on."""

    body = b""

    def __init__(self, on_events: Callable[[bytes], None] = lambda events: None) -> None:
        super().__init__()
        self._on_events = on_events

    def _send_reply(self, status: int, body: bytes, headers: Mapping[str, str] | None) -> None:
        self.body = body

    def _send_events(self, events: bytes, first: bool, last: bool) -> None:
        self._on_events(events)
