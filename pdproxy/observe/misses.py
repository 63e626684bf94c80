"""Why a prompt's tokens were not found in a cache. No I/O.

Each prompt is compared with its conversation's earlier turns, of which only digests are kept. Every token
that was computed gets one cause, so the causes add up to the prompt less its cache hit.
"""

from collections import OrderedDict, defaultdict
from time import monotonic

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from pdproxy.fleet.endpoint import Endpoint
from pdproxy.flow.pools import Pools
from pdproxy.flow.record import OK, AccessRecord
from pdproxy.routing.prompts import FINGERPRINT_BYTES, OFFSETS, Prompt

NEW_CONVERSATION, NEW_TURN = "new_conversation", "new_turn"
"""These two had to be computed. The other causes are losses."""
MAX_CONVERSATIONS = 20_000
"""For each tenant, so that none can push out another's."""
_BRANCHES = 4
"""Sub-agents and retries can share one session, each with a history of its own."""
_LEAST_PAGE_TOKENS = 64
_SURELY_ROOM = 0.5
"""A cache that is known to be this full at most has had no need to evict."""


class Turn(Struct, gc=False, array_like=True):
    """A prompt that was served. Its digests are salted with its conversation, so they compare only there."""

    tenant: str
    conversation: int
    tools: int
    system: int
    blocks: int
    last_block: int
    tokens: int
    tail_tokens: int
    """Those after its last whole block, which no digest covers."""
    places: dict[str, str | None]
    """The endpoints that have cached it, each with the id of its engine's process."""
    at: float
    continues: int | None = None
    """The `last_block` of the turn that it starts with."""


class Misses:
    def __init__(self, pools: Pools) -> None:
        self._pools = pools
        self._turns: defaultdict[str, OrderedDict[int, list[Turn]]] = defaultdict(OrderedDict)
        """By tenant and conversation, the most recent last."""
        self._reporting: set[str] = set()
        """The pools that have reported a cache hit. Some engines leave the count out when it is 0."""

    def explain(self, record: AccessRecord) -> Turn | None:
        """Fill in the record's `misses`. Returns its turn, for the other replicas to `learn`."""
        prompt, outline, tokens = record.prompt, record.outline, record.usage.prompt
        if prompt is None or not tokens or not (record.outcome == OK or record.ttft_s):
            return None
        if record.found_tokens is not None:
            self._reporting.add(record.pool)
        elif record.pool in self._reporting and not record.usage_is_estimate:
            record.found_tokens = 0
        if outline is None:
            if (found := record.found_tokens) is not None:
                record.misses = _without_history(record, tokens - found)
            return None
        flow, places, computed_on = self._pools.flows.get(record.pool), {}, None
        for used in (record.decode, record.prefill):
            if flow and used and (endpoint := flow.pool.endpoints.get(used)):
                computed_on = endpoint
                if endpoint.facts.caches:
                    places[used] = endpoint.facts.boot_id
        name = record.session or (record.model, outline.opening or prompt.chain[:FINGERPRINT_BYTES])
        conversation = xxh3_64_intdigest(ascii((record.tenant, name)).encode())
        blocks = len(prompt.chain) // FINGERPRINT_BYTES
        turn = Turn(
            record.tenant,
            conversation,
            outline.tools ^ conversation,
            outline.system ^ conversation,
            blocks,
            _block(prompt, blocks, conversation),
            tokens,
            tokens * (prompt.size_bytes - OFFSETS[blocks]) // max(1, prompt.size_bytes),
            places,
            record.ended_at,
        )
        earlier, continued = self._turns[turn.tenant].get(conversation, []), None
        for each in earlier:  # The longest that it starts with, and of those the latest.
            is_longer = continued is None or (each.blocks, each.at) > (continued.blocks, continued.at)
            if is_longer and each.last_block == _block(prompt, each.blocks, conversation):
                continued, turn.continues = each, each.last_block
        if (found := record.found_tokens) is not None:
            may_change = earlier and (record.session or outline.opening)
            before = continued or (earlier[-1] if may_change else None)
            record.misses = self._causes(record, turn, before, found, computed_on)
        self.learn(turn)
        return turn

    def learn(self, turn: Turn) -> None:
        conversations = self._turns[turn.tenant]
        others = [
            each for each in conversations.pop(turn.conversation, []) if each.last_block != turn.continues
        ]
        conversations[turn.conversation] = [*others[1 - _BRANCHES :], turn]
        if len(conversations) > MAX_CONVERSATIONS:
            conversations.popitem(last=False)

    def _causes(
        self, record: AccessRecord, turn: Turn, before: Turn | None, found: int, endpoint: Endpoint | None
    ) -> dict[str, int]:
        computed = turn.tokens - found
        if before is None:
            return _without_history(record, computed)
        rounding = max(_LEAST_PAGE_TOKENS, endpoint.facts.page_tokens if endpoint else 0)
        lost = min(before.tokens, turn.tokens) - found
        if lost <= rounding:
            return {NEW_TURN: computed} if computed > 0 else {}
        is_in_tail = lost <= rounding + before.tail_tokens
        cause = _change(turn, before) or (
            "history_changed" if is_in_tail else self._loss(record, before, endpoint)
        )
        causes = {cause: lost, NEW_TURN: computed - lost}
        return {cause: tokens for cause, tokens in causes.items() if tokens > 0}

    def _loss(self, record: AccessRecord, before: Turn, endpoint: Endpoint | None) -> str:
        """Why an unchanged prefix was not found."""
        if endpoint is None:
            return "moved_or_evicted"  # The old router does not say where it sends a request.
        flow, has_moved = self._pools.flows[record.pool], endpoint.name not in before.places
        for name in before.places if has_moved else [endpoint.name]:
            holder = flow.pool.endpoints.get(name)
            if holder and holder.role is endpoint.role and _has_restarted(holder, before):
                return "restarted"
        if has_moved:
            return "moved"
        mirror = flow.dispatcher.ledger.mirror
        room = _SURELY_ROOM * (endpoint.capacity_tokens or 0)
        used = (
            mirror.index.cache(endpoint.name).tokens_used_since(before.at)
            + mirror.loads[endpoint.name].tokens
        )
        return "flushed" if room and used <= room else "evicted"


def _without_history(record: AccessRecord, computed: int) -> dict[str, int]:
    """The turn before may have been short, or another replica may not yet have told of it."""
    return {NEW_TURN if record.placement == "session" else NEW_CONVERSATION: computed} if computed > 0 else {}


def _block(prompt: Prompt, number: int, conversation: int) -> int:
    end = number * FINGERPRINT_BYTES
    return xxh3_64_intdigest(
        b"%d %b" % (number, prompt.chain[max(0, end - FINGERPRINT_BYTES) : end]), conversation
    )


def _change(turn: Turn, before: Turn) -> str | None:
    """The first part of the prompt that differs from the turn before."""
    if turn.tools != before.tools:
        return "tools_changed"
    if turn.system != before.system:
        return "system_prompt_changed"
    return None if turn.continues == before.last_block else "history_changed"


def _has_restarted(endpoint: Endpoint, before: Turn) -> bool:
    """An engine that gives no id of its process is taken to have, if it has been out of service."""
    if (boot_id := before.places[endpoint.name]) is not None:
        return endpoint.facts.boot_id != boot_id
    now = monotonic()
    return bool(now - (endpoint.health.describe(now)["since_s"] or 0) > before.at)
