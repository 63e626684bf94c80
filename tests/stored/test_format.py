"""What a release has stored must open in every later one. Never change these bytes: add a new version's."""

import json

import msgspec
import pytest

from pdproxy.apis.errors import Refusal
from pdproxy.stored.chain import Chain, region_tag
from pdproxy.stored.in_redis import RedisStore
from pdproxy.stored.store import Found, Limits, Saved

FIRST, SECOND = "resp_02cc5d05" + "a" * 40, "resp_02cc5d05" + "b" * 40
RECORDS = {
    FIRST: b'\x87\xa7version\x01\xa7session\xa2s1\xa5model\xc4\x03"m"'
    b'\xa5input\xc4\x1e{"role":"user","content":"Hi"}\xa6output\xc4\x0d{"id":"msg1"}'
    b'\xa8response\xc4\x16{"instructions":"Few"}\xa9unchanged\x90',
    SECOND: b'\x87\xa7version\x01\xa7session\xa2s1\xa5model\xc4\x03"m"'
    b'\xa5input\xc4\x00\xa6output\xc4\x0d{"id":"msg2"}'
    b'\xa8response\xc4\x0e{"store":true}\xa9unchanged\x91\xacinstructions',
}
LINKS = {
    FIRST: '{"bytes":500,"children":1,"deleted":true}',
    SECOND: f'{{"parent":"{FIRST}","bytes":500,"children":0,"branch":true}}',
    "bytes": "1000",
}


async def test_version_1_opens_and_can_be_continued(redis_server):
    start, client = "old:v1:{responses/a%20team}", redis_server.client
    client.mset({f"{start}:{name}": record for name, record in RECORDS.items()})
    client.hset(f"{start}:links", mapping=LINKS)
    client.zadd(f"{start}:order", {SECOND: 1_798_000_000_000_001, FIRST: 1_798_000_000_000_002})
    store = RedisStore(redis_server.url, "old", Limits(600, 10**6, 10**6))
    assert await store.load("a team", FIRST) is None
    chain = Chain(await store.load("a team", SECOND))
    assert chain.branches
    assert chain.full_input(b"{}") == b'[{"role":"user","content":"Hi"},{"id":"msg1"},{"id":"msg2"},{}]'
    assert json.loads(chain.last_response()) == {
        "store": True,
        "instructions": "Few",
        "output": [{"id": "msg2"}],
    }
    assert await store.save("a team", [*chain.ids, "resp_next"], b"next") is Saved.YES
    assert (await store.load("a team", "resp_next")).records == [*RECORDS.values(), b"next"]
    await store.close()


def test_ids_name_their_region_as_they_always_have():
    assert (region_tag(""), region_tag("eu")) == ("02cc5d05", "11da64c2")


def test_a_later_release_s_new_field_is_ignored_and_its_new_version_is_left_to_it():
    record = msgspec.msgpack.decode(RECORDS[FIRST])
    assert (
        Chain(Found([FIRST], [msgspec.msgpack.encode(record | {"new": 1})], False, False)).records[0].session
        == "s1"
    )
    with pytest.raises(Refusal, match="newer release"):
        Chain(Found([FIRST], [msgspec.msgpack.encode({"version": 2, "input": []})], False, False))
