"""A replica's membership of a pool's shared ledger. It lasts from a join until the connection ends."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from msgspec import MsgspecError

from pdproxy.ledger import wire
from pdproxy.ledger.link import Link, LinkError
from pdproxy.ledger.shared import SharedLedger


class Membership:
    def __init__(
        self, link: Link, ledger: SharedLedger, base: str, replica: str, sequence: Iterator[int]
    ) -> None:
        self.link = link
        self.now_ms = 0
        """Redis's clock at its last reply."""
        self._ledger = ledger
        self._base = base
        self._replica = replica
        self._sequence = sequence
        self._script_sha = b""
        self._channel = ""
        self._version: int | None = None
        self._unanswered_beats = 0

    async def join(self, script: str, db: int) -> None:
        """Replace this replica's share in Redis, and the other replicas' in the mirror."""
        self._channel = f"{self._base}:events:{db}"  # Unlike keys, channels span databases.
        self.link.on_event = self._on_event
        self.link.on_end = self._ledger.detach
        self._script_sha, _ = await self.link.ask(("SCRIPT", "LOAD", script), ("SSUBSCRIBE", self._channel))
        joined: asyncio.Future[None] = asyncio.Future()

        def on_snapshot(reply: bytes) -> None:
            snapshot = wire.decode_snapshot(reply)
            self.now_ms, self._version = snapshot.now_ms, snapshot.version
            self._ledger.attach(snapshot, lambda call: self._send(call, partial(self._on_reply, call.kind)))
            joined.set_result(None)

        self._send(self._ledger.joining_call(), on_snapshot)
        await self.link.wait(joined)

    def beat(self, missed_beats: int) -> None:
        # Heartbeats are counted, not timed, so that a stall of this process is not blamed on Redis.
        self._unanswered_beats += 1
        if self._unanswered_beats > missed_beats:
            self.link.end("Redis stopped answering")
        self._ledger.call("beat")

    async def leave(self) -> None:
        """Release this replica's share, even if its join is still unanswered."""
        if self._script_sha:
            self.link.ignore_pending()
            self._send(self._ledger.leaving_call(), lambda reply: None)
            await self.link.ask(("PING",))

    def _send(self, call: wire.Call, on_reply: Callable[[Any], None]) -> None:
        try:
            keys = call.keys(self._base)
            arguments = (self._channel, self._replica, next(self._sequence), wire.encode(call))
            self.link.send(("EVALSHA", self._script_sha, len(keys), *keys, *arguments), on_reply)
        except (UnicodeError, OverflowError) as error:
            self.link.end(f"a call could not be encoded: {type(error).__name__}")

    def _on_reply(self, kind: wire.Kind, packed: bytes) -> None:
        reply = wire.decode_reply(packed)
        self.now_ms = reply.now_ms
        if kind == "beat":
            self._unanswered_beats -= 1
        self._ledger.answered(reply.verdicts)

    def _on_event(self, packed: bytes) -> None:
        try:
            head = wire.decode_event_head(packed)
            if self._version is None or head.version <= self._version:
                return  # The snapshot has it.
            if head.version != self._version + 1:
                raise LinkError("an event went missing")
            self._version = head.version
            if head.sender == self._replica:
                return
            event = wire.decode_event(packed)
        except MsgspecError as error:
            raise LinkError(f"an event is not in this version's format: {error}") from None
        if self._replica in event.gone:
            raise LinkError("this replica's lease ran out")
        self._ledger.hear(event)
