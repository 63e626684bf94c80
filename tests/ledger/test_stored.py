"""What Redis keeps is bounded, expires, and teaches a new replica."""

import time

from pdproxy.ledger.wire import Limits, decode_stored_prompt
from pdproxy.routing.claims import Role
from tests.ledger.rig import A, B, becomes, book, on, prompt, until


async def remember(ledger, *prompts):
    for each in prompts:
        ledger.remember(each)
    ledger.release(await book(ledger, on(A)))  # The prompts ride along, so Redis has them after this.


async def test_a_new_replica_gets_the_prompts_oldest_first_with_their_ages(replicas, indexed):
    old = await replicas.start()
    prompts = [prompt(A, [number]) for number in (9, 3, 7, 1)]
    spans = []
    for each in prompts:
        began = time.monotonic()
        await remember(old, each)
        spans.append((began, time.monotonic()))
        await until(lambda: time.monotonic() > spans[-1][1] + 0.02)
    began = time.monotonic()
    replayed = indexed(await replicas.start())
    slack_s = time.monotonic() - began + 0.002
    assert list(replayed) == prompts
    for at, (earliest, latest) in zip(replayed.values(), spans, strict=True):
        assert earliest - slack_s <= at <= latest + slack_s


async def test_a_prompt_replaces_the_one_it_extends_but_not_one_it_branches_from(replicas, indexed):
    second, branch = prompt(A, [1, 2, 3]), prompt(A, [1, 8])
    elsewhere = prompt(B, [1, 2])
    await remember(await replicas.start(), prompt(A, [1, 2]), elsewhere, second, branch, second)
    assert set(indexed(await replicas.start())) == {second, branch, elsewhere}


async def test_a_forgotten_endpoint_is_not_replayed(replicas, indexed):
    old = await replicas.start()
    await remember(old, prompt(A, [1]), prompt(B, [2]))
    old.forget(A)
    await remember(old)
    assert list(indexed(await replicas.start())) == [prompt(B, [2])]


async def test_a_replica_that_was_cut_off_catches_up_and_tells_its_own_news(replicas, relay, indexed):
    steady, cut_off = await replicas.start(), await replicas.start(relay.url)
    relay.freeze()
    relay.cut()
    await until(lambda: replicas.stores[cut_off].degraded)
    cut_off.remember(prompt(A, [1]))
    await remember(steady, prompt(B, [2]))
    relay.thaw()
    for ledger in (steady, cut_off):
        await becomes(lambda ledger=ledger: set(indexed(ledger)), {prompt(A, [1]), prompt(B, [2])})


async def test_a_flood_stays_bounded_expires_and_keeps_what_is_hot(replicas, redis_server, indexed):
    limits = {"pins": 20, "prompt_bytes": 8000}
    ledger, hot = await replicas.start(**limits), prompt(A, range(10))
    for number in range(400):
        if number % 5 == 0:
            ledger.remember(hot)
            ledger.release(await book(ledger, on(B, session="hot", pinned=B)))
        ledger.remember(prompt(A, [1000 + number] * 20))
        ledger.release(await book(ledger, on(A, session=f"s{number}")))
    await remember(ledger, prompt(A, range(1000)))

    client = redis_server.client
    keys = client.keys(f"{replicas.prefix}:*")
    assert len(keys) <= 6
    assert all(key.startswith(replicas.key("").encode()) and client.ttl(key) > 0 for key in keys)
    assert 10 <= sum(client.hlen(key) for key in keys if b":pins" in key) <= 20
    stored = [value for key in keys if b":prompts:" in key for value in client.hvals(key)]
    assert 1000 < sum(map(len, stored)) <= 8000

    new = await replicas.start(**limits)
    assert hot in indexed(new)
    assert (await book(new, on(A, B, session="hot"))).endpoint == B
    assert len(ledger.mirror.pins) <= 20
    assert ledger.mirror.pins.get(Role.PREFILL, "hot") == B


async def test_a_replica_that_left_leaves_no_field_behind(replicas, redis_server):
    ledger = await replicas.start()
    await book(ledger, on(A))
    await replicas.stores[ledger].close()
    assert set(redis_server.client.hkeys(replicas.key("state"))) == {b"leases", b"replicas", b"version"}
    assert redis_server.client.ttl(replicas.key("state")) > 0


def test_prompts_stored_in_the_first_format_stay_readable():
    format_v1 = b"\x92\xcd\x03\xe8\x95\xa1e\xacAQAAAAAAAAA=\xcd\x01\x00\xa0\xa0"
    stored_ms, stored = decode_stored_prompt(format_v1)
    assert (stored_ms, stored.cached()) == (1000, prompt("e", [1]))


async def test_the_script_uses_only_the_keys_that_a_call_declares(replicas, monkeypatch):
    guard = """
    local declared, unguarded = {}, redis
    for _, key in ipairs(KEYS) do declared[key] = true end
    local redis = setmetatable({call = function(command, ...)
      local keys = (command == 'UNLINK' or command == 'RENAME') and {...} or {(...)}
      for _, key in ipairs(command == 'SPUBLISH' and {} or keys) do assert(declared[key], key) end
      return unguarded.call(command, ...)
    end}, {__index = unguarded})
    """
    script = Limits.script
    monkeypatch.setattr(Limits, "script", lambda limits: script(limits).replace("\n", guard.join("\n\n"), 1))
    ledger = await replicas.start(pins=4, prompt_bytes=1500)
    for at in range(12):  # Enough for the pins and the prompts to fill a generation.
        ledger.forget(B)
        await remember(ledger, prompt(A, [at, 1]), prompt(B, [at]))
        ledger.release(await book(ledger, on(A, session=f"session-{at}")))
    assert (replicas.state(ledger), replicas.stores[ledger].counters.errors) == ("connected", 0)
