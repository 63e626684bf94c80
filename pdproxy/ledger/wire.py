"""What replicas and ledger.lua say to each other, as MessagePack arrays.

Lua's MessagePack has no binary type and loses nulls, so bytes travel as base64 and "none" as "" or false.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Literal, Self

from msgspec import Struct, msgpack

from pdproxy.routing.claims import CachedPrompt, Candidate, Gauge

Kind = Literal["join", "change", "beat", "leave"]

Delta = tuple[str, int, int, int]
"""An endpoint, and the requests, tokens and work to add to its load."""

Queues = list[tuple[str, int, int, float]]
"""A replica's queues: for each line, its name and the fields of its `Waiting`."""

Pin = tuple[str, str, str]
"""Role, session and endpoint."""

WireClaim = tuple[str, Gauge, Sequence[Candidate], str, str]
"""The fields of a `Claim`."""

Verdict = tuple[list[int], list[str]]
"""For each claim of an order: the candidate booked, counted from 1, and the session's pin.
A refused order has no candidates."""


@dataclass(frozen=True)
class Limits:
    """The bounds on time and space. Only tests change them."""

    beat_s: float = 0.25
    """How often a replica renews its lease and reports decode progress."""
    missed_beats: int = 6
    """A connection is given up once this many heartbeats are unanswered."""
    lease_s: float = 5.0
    keep_s: int = 3600
    """How long keys outlive their last use."""
    pins: int = 200_000
    prompt_bytes: int = 256 * 1024
    """For each endpoint."""

    def script(self) -> str:
        source = files(__package__).joinpath("ledger.lua").read_text()
        values = f"{int(self.lease_s * 1000)}, {self.keep_s}, {self.pins}, {self.prompt_bytes}"
        # With a shebang, a Redis that is full or read-only refuses the script before it changes anything.
        return f"#!lua\nlocal LEASE_MS, KEEP_S, MAX_PINS, MAX_PROMPT_BYTES = {values}\n{source}"


class Prompt(Struct, array_like=True):
    endpoint: str
    chain: str
    tokens: int
    extends: str
    """The last fingerprint of the longest prefix that the endpoint was known to hold, or empty."""
    tip: str
    """The last fingerprint, under which Redis keeps the prompt."""
    session: str = ""
    """A prompt of no tokens says that this session has ended."""

    @classmethod
    def of(cls, prompt: CachedPrompt, known_blocks: int) -> Self:
        chain = b2a_base64(prompt.chain, newline=False).decode()
        known = prompt.chain[: 8 * known_blocks]
        return cls(
            prompt.endpoint, chain, prompt.tokens, known[-8:].hex(), prompt.chain[-8:].hex(), prompt.session
        )

    def cached(self) -> CachedPrompt:
        return CachedPrompt(self.endpoint, a2b_base64(self.chain), self.tokens, self.session)


class Call(Struct, array_like=True):
    kind: Kind
    deltas: list[Delta]
    orders: list[tuple[list[WireClaim], bool]]
    """The claims of each request, and whether to book them even if no candidate is within its ceiling."""
    queues: Queues | Literal[False]
    forgotten: list[str]
    prompts: list[Prompt]
    pins: list[Pin] = []
    """To set where Redis has none."""

    def keys(self, base: str) -> list[str]:
        """Every key that the script may use for this call, in the order in which it expects them."""
        endpoints = [*self.forgotten, *(prompt.endpoint for prompt in self.prompts)]
        prompts = [f"{base}:prompts:{endpoint}{age}" for endpoint in endpoints for age in ("", ":old")]
        return [f"{base}:state", f"{base}:endpoints", f"{base}:pins", f"{base}:pins:old", *prompts]


class Reply(Struct, array_like=True):
    now_ms: int
    verdicts: list[Verdict]


class Snapshot(Struct, array_like=True):
    """The reply to a join: what the other replicas hold."""

    now_ms: int
    version: int
    replicas: int
    loads: list[Delta]
    queues: list[tuple[str, Queues]]


class Event(Struct, array_like=True):
    """What one call changed. Versions count up without gaps."""

    version: int
    sender: str
    replicas: int
    gone: list[str]
    deltas: list[Delta]
    pins: list[Pin]
    queues: Queues | bool
    forgotten: list[str]
    prompts: list[Prompt]


class EventHead(Struct, array_like=True):
    """Enough of an event to know a replica's own echo."""

    version: int
    sender: str


encode = msgpack.Encoder().encode
decode_reply = msgpack.Decoder(Reply).decode
decode_snapshot = msgpack.Decoder(Snapshot).decode
decode_event = msgpack.Decoder(Event).decode
decode_event_head = msgpack.Decoder(EventHead).decode
decode_stored_prompt = msgpack.Decoder(tuple[int, Prompt]).decode
