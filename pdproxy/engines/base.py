"""What the flow asks of a handshake."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pdproxy.apis import APIS, Api
from pdproxy.apis.body import REMOVE, Body

OPENAI_AND_ANTHROPIC = frozenset(APIS) - {"/generate"}


@dataclass(frozen=True, slots=True)
class Facts:
    """What an engine says about itself. All of it is optional."""

    capacity_tokens: int | None = None
    caches: bool = True
    """Whether it keeps a prefix cache."""
    bootstrap_port: int | None = None
    boot_id: str | None = None
    """Changes when the engine restarts."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else its handshake needs."""


class Peer(NamedTuple):
    """An endpoint, as far as a handshake needs to know it."""

    host: str
    """An IPv6 address has its brackets."""
    bootstrap_port: int | None
    facts: Facts


class Request(NamedTuple):
    """One attempt at a client's request."""

    api: Api
    body: Body
    id: str
    """32 random hex digits, new for each attempt."""


class Leg(NamedTuple):
    path: str
    body: Body
    headers: Mapping[str, str] = {}


class Handshake(ABC):
    concurrent = False
    """Whether both legs are sent at once. Otherwise decode is called when prefill has answered."""
    serves_whole = True
    """Whether an endpoint answers a request that has no handshake."""
    lease_s = 30.0
    """How long prefill keeps the KV for decode after it has answered."""
    paths = OPENAI_AND_ANTHROPIC
    health_paths: tuple[str, ...] = ("/health",)
    """The first that the engine knows is probed."""
    facts_path: str | None = None

    @abstractmethod
    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg: ...

    @abstractmethod
    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg | None:
        """None if prefill's answer offers no KV. With concurrent legs there is no answer yet."""

    def whole_leg(self, request: Request, decode: Peer) -> Leg:
        return Leg(request.api.path, request.body, {"X-Request-Id": request.id})

    def can_split(self, api: Api, body: Body) -> bool:
        """False for a request that one split would answer wrongly. May raise a Refusal instead.

        Such a request is served whole where the engine allows that, and otherwise once for each choice.
        """
        return api.choices(body) == 1 and api.prompts(body) == 1 and not api.needs_prompt_pass(body)

    def can_slice(self, api: Api, body: Body) -> bool:
        return False

    def slice_leg(self, request: Request, prefill: Peer, tokens: int, share: float) -> Leg | None:
        """A call that only puts the prompt's first `tokens`, about `share` of it, in the prefix cache."""
        return None

    def can_continue(self, api: Api) -> bool:
        """Whether the engine understands `api.continued`."""
        return False

    def release_leg(self, decode_leg: Leg) -> Leg | None:
        """A call to any decode endpoint that frees the KV which `decode_leg` would have fetched."""
        return None

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        """Read the answer from `facts_path`."""
        return Facts()


def unstreamed(body: Body) -> Body:
    return body.edited({"stream": False, "stream_options": REMOVE})


def one_token(api: Api, body: Body) -> Body:
    """The request cut down to its prefill. A minimum above the limit would be refused."""
    return api.with_limit(unstreamed(body), 1).without(["min_tokens"])
