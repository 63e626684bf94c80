"""The interface of a handshake: the calls that one kind of engine needs, and how to read its answers.

A leg is one HTTP call to one endpoint. A handshake only builds legs and reads answers. The flow sends them.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict

from pdproxy.apis import APIS, Api
from pdproxy.apis.body import NO_EDITS, REMOVE, Body, Edits
from pdproxy.apis.errors import Refusal
from pdproxy.apis.events import Json

OPENAI_AND_ANTHROPIC = frozenset(path for path, api in APIS.items() if not api.is_for_trainers)
_UNSTREAMED = {"stream": b"false", "stream_options": REMOVE}


@dataclass(frozen=True, slots=True)
class Facts:
    """What an engine says about itself. All of it is optional."""

    capacity_tokens: int | None = None
    """How many tokens of KV one rank holds on the GPU."""
    caches: bool = True
    """Whether it keeps a prefix cache."""
    bootstrap_port: int | None = None
    boot_id: str | None = None
    """Changes when the engine restarts."""
    ranks: int = 1
    """The data-parallel ranks behind its URL, each with a cache of its own."""
    kv_layout: Mapping[str, str] = field(default_factory=dict)
    """The known properties, such as the page size, that two endpoints must share to exchange KV."""
    slots: int | None = None
    """The number of slots, on an engine that runs one request in each, as llama.cpp does."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else its handshake needs."""
    host_capacity_tokens: int | None = None
    """How many tokens of KV one rank holds in host memory. That usually includes a copy of the GPU's."""
    offloads: bool = False
    """Whether it is known to keep KV beyond the GPU, even if the size of that tier is not."""
    can_skip_host: bool = False
    """Whether a request can ask not to be stored in host memory."""
    shared_store: bool = False
    """Whether it is known to keep KV in a store that other servers can read."""
    peer_tier: bool = False
    """Whether it can pull a prefix from another server's host memory, and offers its own."""
    first_rank: int = 0
    """The number of its first rank, in a group of ranks that spans servers."""
    interleaves: bool | None = None
    """Whether a short prompt is computed alongside a long one that arrived before it."""
    step_tokens: int | None = None
    """The most prompt tokens that one rank computes in a step."""
    lockstep: bool | None = None
    """Whether its ranks wait for each other at every step."""
    context_tokens: int | None = None
    """The length of the longest prompt that it accepts."""
    was_handed_kv: bool | None = None
    """Whether it has taken a prefill's KV since it started. A prefill has if it was once a decode."""

    @property
    def page_tokens(self) -> int:
        """The prefix cache keeps only whole pages of this many tokens."""
        size = self.kv_layout.get("page_size", "")
        return int(size) if size.isdecimal() else 1


class Peer(NamedTuple):
    """What a handshake needs to know about an endpoint."""

    host: str
    """An IPv6 address has its brackets."""
    bootstrap_port: int | None
    facts: Facts
    rank: int | None = None
    """None leaves the choice of a data-parallel rank to the engine."""
    url: str = ""
    slot: int | None = None
    """The slot that is booked for this request, in a `SlotHandshake`."""


class Request(NamedTuple):
    """One attempt at a client's request."""

    api: Api
    body: Body
    id: str
    """32 random hex digits, new for each attempt."""

    @property
    def number(self) -> int:
        """The id as an integer. It is above the ids that engines give out themselves, and below 2**63."""
        return 2**40 + int(self.id, 16) % 2**62


class Leg(NamedTuple):
    path: str
    body: Body
    headers: Mapping[str, str] = {}


Ask = Callable[[Leg], Awaitable[Any]]
"""Sends a leg, and returns the JSON of its answer. Returns None unless the status is 200."""

Traits = dict[str, object]
"""What shows how a server answers, by the flag that sets it. Only equality matters."""


class Tokens(NamedTuple):
    """A request's prompt as the engine tokenizes it."""

    count: int  # type: ignore[assignment]
    ids: list[int] | None
    """None if the engine only counts."""
    exact: bool = True
    """False if the route that answered ignores a field of the request that can change the prompt."""


class TierHits(NamedTuple):
    """How many of a prompt's cached tokens had to be loaded. The rest were on the GPU."""

    host: int
    store: int


class Options(BaseModel):
    """A pool's `handshake` setting."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Handshake(ABC):
    """One instance serves all of a pool's requests, so it keeps nothing about any of them."""

    options_type: ClassVar[type[Options]] = Options

    concurrent = False
    """Whether both legs are sent at once. Otherwise decode is called when prefill has answered."""
    uses_slots = False
    """Whether it is a `SlotHandshake`."""
    serves_whole = True
    """Whether an endpoint answers a request that has no handshake."""
    lease_s: float | None = 30.0
    """How long prefill keeps the KV for decode after it has answered. None if it holds nothing back."""
    refuses_expired_kv = False
    """Whether a decode that comes too late fails. Otherwise it answers from whatever lies there by then."""
    trusts_kv = True
    """Whether decode takes the KV without checking that it belongs to its own prompt."""
    reserves_output = False
    """Whether it refuses a prompt that fits the context alone, but not together with the output limit."""
    pins_ranks = False
    """Whether its legs name `Peer.rank`, so that each rank can be an endpoint of its own."""
    honours_cache_salt: bool | None = None
    """Whether requests that differ in `cache_salt` share no cached prefix. Tenants' isolation needs that.
    None if it depends on the engine, which then has to be one that is known to."""
    private_fields: frozenset[str] = frozenset()
    """Removed from clients' requests and from answers, like those in `private.py`."""
    undecoded_field = ""
    """A long list of numbers in prefill's answer that is only passed on. It may arrive as `msgspec.Raw`."""
    paths = OPENAI_AND_ANTHROPIC
    health_paths: tuple[str, ...] = ("/health",)
    """Health checks use the first of these that the engine does not answer with 404."""
    facts_path: str | None = None
    extra_facts_path: str | None = None
    """A second source of facts, which an engine may lack."""
    vitals_paths: tuple[str, ...] = ()
    """Where the engine may publish the progress counters that `vitals.py` reads."""
    version_paths: tuple[str, ...] = ()
    weights_paths: tuple[str, ...] = ()
    pause_paths: tuple[str, ...] = ()
    """Where the engine may give its `version`, its `weight_version`, and whether it `is_paused`."""
    alive_path: str | None = None
    """A route that answers 200 while the engine is paused, if its health route then answers 503."""
    renames_model = False
    """It lists its model under the path of the weights that it loaded last, and still takes the old name."""

    def __init__(self, options: Options | None = None) -> None:  # noqa: B027
        """`options` is of `options_type`."""

    @abstractmethod
    def prefill_leg(self, request: Request, prefill: Peer, decode: Peer) -> Leg: ...

    @abstractmethod
    def decode_leg(self, request: Request, prefill: Peer, decode: Peer, prefill_answer: Any) -> Leg | None:
        """None if prefill's answer offers no KV. With concurrent legs, `prefill_answer` is None."""

    def whole_leg(self, request: Request, decode: Peer) -> Leg:
        return self.leg(request, decode, request.body)

    def leg(self, request: Request, peer: Peer, body: Body) -> Leg:
        """A call on the client's route, with whatever every call to this engine needs."""
        return Leg(request.api.path, body, {"X-Request-Id": request.id})

    def final_answer(self, request: Request, prefill_answer: Any) -> Json | None:
        """The client's whole answer, if the request ended in prefill, as when a trainer aborted it."""
        api, answer = request.api, prefill_answer
        return answer if api.is_for_trainers and isinstance(answer, dict) and api.is_aborted(answer) else None

    def is_own_fault(self, message: str) -> bool:
        """Whether a 4xx with this message means that the engine failed, and not the request."""
        return False

    def can_split(self, api: Api, body: Body) -> bool:
        """False for a request that one split would answer wrongly. May raise a Refusal instead.

        Such a request is served whole where the engine allows that, and otherwise once for each choice.
        """
        if api.prompts(body) == 1 and not api.needs_prompt_pass(body):
            return api.choices(body) == 1
        if self.serves_whole:
            return False
        raise Refusal(400, "unsupported", "This model takes one prompt a request, with no prompt logprobs.")

    def will_refuse(self, api: Api, body: Body, facts: Facts) -> bool:
        """Whether the engine is all but sure to refuse the request for something that a prefill may not see.

        Such a request is not sliced, and is sent whole where the engine allows that. So the engine still has
        the last word, but computes nothing first.
        """
        return has_bad_sampling(api, body)

    async def count_tokens(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        """Like `tokenize`, but only the count is needed, and only from routes that every server has."""
        return await self.tokenize(request, peer, ask)

    async def tokenize(self, request: Request, peer: Peer, ask: Ask) -> Tokens | None:
        """The request's prompt in tokens, found with calls that cost no GPU work. None if there are none.

        Images and other media may be counted as their placeholders only.
        """
        return None

    def can_slice(self, api: Api, body: Body) -> bool:
        """Whether the request's prompt may be computed a prefix at a time."""
        return False

    def ids_slice_leg(self, request: Request, prefill: Peer, ids: Sequence[int]) -> Leg | None:
        """A call that only puts `ids`, the start of the request's prompt, in the prefix cache."""
        return None

    def slice_leg(self, request: Request, prefill: Peer, tokens: int, share: float) -> Leg | None:
        """The same without token ids, for the prompt's first `tokens`, which are about `share` of it.

        The slice may be longer than that. None if the prompt has no further place at which to cut it.
        """
        return None

    def slices_alone(self, prefill: Peer) -> bool:
        """Whether prefill answers a slice by itself. Otherwise a slice is sent as a split request."""
        return True

    def skipping_host(self, leg: Leg) -> Leg:
        """`leg`, changed so that its prompt evicts nothing from host memory. See `Facts.can_skip_host`."""
        return leg

    def warming_leg(self, request: Request, peer: Peer) -> Leg | None:
        """A call that only puts the request's whole prompt in the prefix cache."""
        return None

    def pulling(self, leg: Leg, host: str, port: int, pull_id: str) -> Leg:
        """`leg`, with the order to pull its prompt's prefix from a server that has `Facts.peer_tier`."""
        return leg

    async def read_traits(self, model: str, facts: bytes, ask: Ask) -> Traits | None:
        """The evidence that a prefill server answers as decode does. `facts` is what `facts_path` gives."""
        return None

    def length_check_leg(self, request: Request, prefill: Peer) -> Leg | None:
        """The real request, changed so that prefill checks its length and then refuses it in any case."""
        return None

    def refuses_limit(self, message: str) -> bool:
        """Whether a 400 with this message says that the output limit alone exceeds the context."""
        return False

    def may_fail_on_own_output(self, request: Request) -> bool:
        """Whether an error from the prefill leg can be due to its one token, and not to the request."""
        return False

    def tier_hits(self, prefill_answer: Any) -> TierHits | None:
        """None if the answer does not say in which tiers its cached tokens were."""
        return None

    def can_continue(self, api: Api) -> bool:
        """Whether the engine understands `api.continued`, and `continuous_usage_stats` in a stream."""
        return False

    def counts_cheaply(self, api: Api, body: Body) -> bool:
        """Whether a usage on every event of this stream costs the engine next to nothing."""
        return True

    async def has_plain_defaults(self, request: Request, ask: Ask) -> bool:
        """Whether the server adds no penalty to this request, and does not lower its output limit."""
        return True

    def release_leg(self, decode_leg: Leg) -> Leg | None:
        """A call to any decode endpoint that frees the KV which `decode_leg` would have fetched."""
        return None

    def in_session(self, body: Body, session: str, facts: Facts) -> Body:
        """The request, marked as part of a session if such an engine would then cache it better."""
        return body

    def end_session_leg(self, session: str, facts: Facts) -> Leg | None:
        """A call that lets the engine evict the session's prompts first."""
        return None

    def read_facts(self, raw: bytes, *, prefill: bool) -> Facts:
        """Read the answer from `facts_path`."""
        return Facts()

    def read_extra_facts(self, raw: bytes, facts: Facts) -> Facts:
        """`facts`, with the answer from `extra_facts_path` added."""
        return facts

    def needs_facts(self, peer: Peer, *, prefill: bool) -> bool:
        """Whether a leg to this endpoint would have to guess something that `facts_path` tells."""
        return False

    def bootstrap_url(self, prefill: Peer) -> str | None:
        """The URL of further facts about a prefill endpoint. It gets no traffic until they are read."""
        return None

    def read_bootstrap(self, raw: bytes, facts: Facts) -> Facts:
        """`facts`, with the answer from `bootstrap_url` added."""
        return facts


class SlotHandshake(Handshake):
    """The KV is saved from a slot of prefill and restored into a slot of decode, between the two legs.

    Every `Peer` has a slot, except `decode` in `prefill_leg`. No other request is given it meanwhile.
    """

    uses_slots = True
    lease_s = None
    trusts_kv = False

    @abstractmethod
    def save_leg(self, prefill: Peer, decode: Peer) -> Leg: ...

    @abstractmethod
    def restore_leg(self, prefill: Peer, decode: Peer) -> Leg: ...

    @abstractmethod
    def is_intact(self, saved: Any, restored: Any) -> bool:
        """Whether the answers to those two calls show that the KV arrived."""

    @abstractmethod
    def uncached(self, request: Request) -> Request:
        """The request, changed so that the engine ignores the KV in its slot."""


def kv_layout(**parts: object) -> dict[str, str]:
    return {name: str(value) for name, value in parts.items() if value}


def has_bad_sampling(api: Api, body: Body) -> bool:
    sampling = api.sampling(body)
    top_p, temperature = sampling.get("top_p"), sampling.get("temperature")
    return (isinstance(top_p, int | float) and not 0 <= top_p <= 1) or (
        isinstance(temperature, int | float) and temperature < 0
    )


def unstreamed(body: Body) -> Body:
    return body.edited(_UNSTREAMED)


def only(body: Body, *fields: str) -> Body:
    return Body({field: raw for field in fields if (raw := body.raw(field))})


def one_token(api: Api, body: Body, more: Edits = NO_EDITS) -> Body:
    """The request, unstreamed and for one token, with any `more` edits.

    `min_tokens` goes, since it may not exceed the limit.
    """
    if "min_tokens" in api.sampling(body).fields:
        body = api.with_sampling(body, {"min_tokens": REMOVE})
    return api.with_limit(body, 1, {**_UNSTREAMED, **more})


def without_thinking_budget(body: Body) -> Body:
    """Drop a thinking budget, which may not exceed the token limit. The prompt renders the same."""
    enabled = body.child("thinking").text("type") == "enabled"
    return body.edited({"thinking": {"type": "adaptive"}}) if enabled else body


def shortened(leg: Leg) -> Leg:
    """A decode leg that fetches its KV and stops, which frees the KV on any engine."""
    return leg._replace(body=without_thinking_budget(one_token(APIS[leg.path], leg.body)))
