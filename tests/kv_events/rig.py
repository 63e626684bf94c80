"""Builders of KV events, and a publisher on real ZMQ sockets that behaves like the engines' own."""

import asyncio
import json
from pathlib import Path

import msgspec
import zmq

CAPTURES = Path(__file__).parent.parent / "captures"
BLOCK = 16


def captured(engine):
    return [json.loads(line) for line in (CAPTURES / engine / "kv-events.jsonl").read_text().splitlines()]


def stored(hashes, parent=None, **fields):
    hashes = list(hashes)
    shape = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": [7] * BLOCK * len(hashes)}
    return {"type": "BlockStored", **shape, "block_size": BLOCK, "lora_id": None, "medium": "GPU", **fields}


def removed(hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU", **fields}


def batch(*events):
    return msgspec.msgpack.encode([1.5, events, 0])


def chain(count):
    return b"".join(number.to_bytes(8) for number in range(count))


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.005)


class Publisher:
    def __init__(self, context, connect_to=None):
        self.events = context.socket(zmq.XPUB)  # a PUB that also tells when it has a subscriber
        self.replay = context.socket(zmq.ROUTER)
        self.events.connect(connect_to) if connect_to else self.events.bind("tcp://127.0.0.1:*")
        self.replay.bind("tcp://127.0.0.1:*")
        self.address = self.events.last_endpoint.decode()
        self.replay_address = self.replay.last_endpoint.decode()
        self.sequence = 0
        self.buffer = {}
        self.replay_head = [b"", b"kv"]
        self.replaying = asyncio.create_task(self._replay())

    async def subscribed(self):
        await asyncio.wait_for(self.events.recv(), 10)

    def lose(self, *events):
        """Publish a batch that never arrives."""
        self.buffer[self.sequence] = batch(*events)
        self.sequence += 1

    async def send(self, *events):
        self.lose(*events)
        await self.events.send_multipart([b"kv", (self.sequence - 1).to_bytes(8), batch(*events)])

    def restart(self):
        self.sequence = 0
        self.buffer.clear()

    async def _replay(self):
        while True:
            peer, _, start = await self.replay.recv_multipart()
            for sequence, payload in list(self.buffer.items()):
                if sequence >= int.from_bytes(start):
                    await self.replay.send_multipart([peer, *self.replay_head, sequence.to_bytes(8), payload])
            await self.replay.send_multipart([peer, *self.replay_head, b"\xff" * 8, b""])

    def close(self):
        self.replaying.cancel()
        self.events.close(linger=0)
        self.replay.close(linger=0)
