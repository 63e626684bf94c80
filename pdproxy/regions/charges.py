"""What another region's request had cost when it ended without an answer.

The region that has the client bills it. But after a hang-up or a refusal, only the serving region can tell
whether an engine had begun, so it is asked. Any of its replicas may get the question.
"""

import asyncio
import time
from collections import OrderedDict
from contextlib import suppress
from functools import partial

import msgspec

from pdproxy.apis.errors import Refusal
from pdproxy.apis.usage import FREE, Charge
from pdproxy.common.tasks import Tasks
from pdproxy.flow.context import RequestContext
from pdproxy.flow.record import AccessRecord
from pdproxy.ledger.store import Ledgers
from pdproxy.regions.peer import Peer
from pdproxy.regions.tokens import INVALID_TOKEN, VALID_S, PeerToken, UsedTokens

CHARGE_PATH = "/pdproxy/v1/charge"
_WAIT_S = 20
"""The serving region may first have to read an engine's counters, and then to ask a tokenizer."""
_LOOK_EVERY_S = 0.1
_MOST_KEPT = 20_000


async def ask_charge(peer: Peer, token: PeerToken) -> Charge:
    """For the request that had `token`. It is free if that region cannot tell."""
    with suppress(TimeoutError, msgspec.DecodeError):
        async with asyncio.timeout(_WAIT_S):
            exchange = await peer.call(CHARGE_PATH, "", [msgspec.json.encode(token)], {})
        if exchange.succeeded:
            return msgspec.json.decode(exchange.body, type=Charge)
    return FREE


class Charges:
    """The serving region's side."""

    def __init__(self, ledgers: Ledgers, used: UsedTokens, tasks: Tasks) -> None:
        self._ledgers = ledgers
        self._used = used
        self._tasks = tasks
        self._by_nonce: OrderedDict[str, bytes] = OrderedDict()

    def keep_at_end(self, context: RequestContext, token: PeerToken) -> None:
        context.progress.on_end.append(partial(self._keep, token.nonce))

    async def answer(self, question: bytes) -> bytes:
        token = msgspec.json.decode(question, type=PeerToken)
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_S):
                if not await self._never_came(token):
                    while (charge := await self._find(token.nonce)) is None:
                        await asyncio.sleep(_LOOK_EVERY_S)
                    return charge
        return msgspec.json.encode(FREE)

    async def _never_came(self, token: PeerToken) -> bool:
        """This uses the token up, so a request that is still on its way will be refused."""
        try:
            await self._used.add(token)
        except Refusal:
            return False
        return time.time() - token.issued_at < VALID_S  # The use of an older one has been forgotten.

    def _keep(self, nonce: str, record: AccessRecord) -> None:
        if record.outcome == INVALID_TOKEN:  # It was a copy of the request.
            return
        charge = self._by_nonce[nonce] = msgspec.json.encode(record.charge)
        if len(self._by_nonce) > _MOST_KEPT:
            self._by_nonce.popitem(last=False)
        sharing = self._ledgers.ask(lambda redis: redis.set(self._key(nonce), charge, ex=3 * _WAIT_S))
        self._tasks.spawn(sharing, "share a charge")

    async def _find(self, nonce: str) -> bytes | None:
        return self._by_nonce.get(nonce) or await self._ledgers.ask(lambda redis: redis.get(self._key(nonce)))

    def _key(self, nonce: str) -> str:
        return self._ledgers.key(f"charge/{nonce}")
