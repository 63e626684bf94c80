"""Reads one engine's KV event socket in order. Gaps are filled by replay, or reported if they cannot be."""

import asyncio
from enum import StrEnum

import zmq
import zmq.asyncio

from pdproxy.fleet.kv_events.sources import Source

REPLAY_TIMEOUT_S = 2.0
MAX_REPLAY_BYTES = 64 << 20
MAX_BATCH_BYTES = 64 << 20
MAX_QUEUED_BATCHES = 1000
_SEQUENCE_BYTES = 8
_END_OF_REPLAY = b"\xff" * _SEQUENCE_BYTES


class Break(StrEnum):
    """What came between two batches."""

    REPLAYED = "gap_replayed"
    GAP = "gap_lost"
    RESTART = "restart"


class Feed:
    def __init__(self, context: zmq.asyncio.Context, source: Source) -> None:
        self._context = context
        self.source = source
        self._last: tuple[int, bytes] | None = None
        self._socket = self._open(zmq.SUB, source.address, bind=source.bind)
        self._socket.subscribe(source.topic)

    def close(self) -> None:
        self._socket.close()

    async def wait(self, timeout_s: float) -> bool:
        """Whether a message is ready to be read."""
        return bool(await self._socket.poll(int(timeout_s * 1000)))

    async def read(self) -> tuple[Break | None, list[bytes]]:
        """Return the next payloads, oldest first, and the break before them if there was one."""
        frames = await self._socket.recv_multipart()
        if len(frames) != 3 or len(frames[1]) != _SEQUENCE_BYTES:
            return None, []
        sequence, payload = int.from_bytes(frames[1]), frames[2]
        last, self._last = self._last, (sequence, payload)
        if last is None or sequence == last[0] + 1:
            return None, [payload]
        if sequence <= last[0]:
            return Break.RESTART, [payload]
        outcome, missed = await self._fill(*last, until=sequence)
        return outcome, [*missed, payload]

    async def _fill(self, last: int, last_payload: bytes, until: int) -> tuple[Break, list[bytes]]:
        # A restarted engine may have counted past `last` already, but its batch of that number will differ.
        replayed = await self._replay(range(last, until))
        if replayed.pop(last, last_payload) != last_payload:
            return Break.RESTART, []
        if len(replayed) < until - last - 1:
            return Break.GAP, []
        return Break.REPLAYED, [replayed[sequence] for sequence in sorted(replayed)]

    async def _replay(self, wanted: range) -> dict[int, bytes]:
        """Whichever of the wanted batches the engine still has and sends in time."""
        batches: dict[int, bytes] = {}
        if self.source.replay_address is None:
            return batches
        room_bytes = MAX_REPLAY_BYTES
        try:
            # A socket of its own each time, so that a late reply cannot answer a later request.
            with self._open(zmq.DEALER, self.source.replay_address, bind=False) as dealer:
                async with asyncio.timeout(REPLAY_TIMEOUT_S):
                    await dealer.send_multipart([b"", wanted.start.to_bytes(_SEQUENCE_BYTES)])
                    while wanted[-1] not in batches and room_bytes > 0:
                        (
                            *_,
                            number,
                            payload,
                        ) = await dealer.recv_multipart()  # vLLM 0.26 added a topic in front
                        if number == _END_OF_REPLAY:
                            break
                        if (sequence := int.from_bytes(number)) in wanted:
                            batches[sequence] = payload
                            room_bytes -= len(payload)
                        await asyncio.sleep(0)
        except (TimeoutError, ValueError, zmq.ZMQError):
            pass  # the caller sees what is missing
        return batches

    def _open(self, kind: int, address: str, *, bind: bool) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.ipv6 = "[" in address
        socket.rcvhwm = MAX_QUEUED_BATCHES
        socket.maxmsgsize = MAX_BATCH_BYTES
        socket.tcp_keepalive = 1  # a subscriber never writes, so it would not notice a vanished host
        socket.tcp_keepalive_idle = 30
        try:
            socket.bind(address) if bind else socket.connect(address)
        except zmq.ZMQError:
            socket.close()
            raise
        return socket
