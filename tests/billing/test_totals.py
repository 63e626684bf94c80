"""`/admin/usage` and `pdproxy usage`, in memory and through a real Redis."""

import csv
import gzip
import io
import json
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from pdproxy import cli
from pdproxy.billing import running
from pdproxy.billing.totals import Heading, Sums, table, to_csv
from tests.sim.legs import CHAT, body_for
from tests.support.redis import Cluster, RedisServer, Relay
from tests.support.rig import Rig, until

PRICES = {"sim": {"input": 0.1, "cached_input": 0.01, "output": 0.7}}
TENANTS = {"=acme": {"keys": "a"}, "Zoë, {Ltd}": {"keys": "b"}}
LONG = "A prompt of several blocks. " * 40


@pytest.fixture(autouse=True)
def quick_flushes(monkeypatch):
    monkeypatch.setattr(running, "FLUSH_EVERY_S", 0.02)


def replica(url=None, **settings):
    return Rig(redis_url=url, prices=PRICES, tenants=TENANTS, **settings)


async def ask(rig, count=1, key="a", text="Hello", **headers):
    for _ in range(count):
        assert (await rig.post(CHAT, body_for(CHAT, text), {"x-api-key": key} | headers)).status == 200


async def usage(rig, **query):
    """From yesterday on, as midnight may pass."""
    query = {"from": str(running.today() - timedelta(1))} | query
    async with rig.http.get(rig.admin_url + "/admin/usage", params=query) as response:
        return response.status, await response.read()


async def totals(rig, **query):
    return json.loads((await usage(rig, **query))[1])["totals"]


def stored_requests(redis):
    days = redis.client.keys("*{usage}*")
    return sum(json.loads(sums)["requests"] for day in days for sums in redis.client.hvals(day))


async def test_totals_agree_with_the_file_and_show_what_sessions_gain(tmp_path, capsysbinary):
    file = tmp_path / "usage.jsonl"
    async with replica(usage_file=file) as rig:
        await ask(rig, 4, text=LONG, **{"x-session-affinity": "one"})
        await ask(rig, 1, text="Another. " + LONG)
        await ask(rig, 1, key="b")
        acme, other = await totals(rig)
        assert await totals(rig, tenant="Zoë, {Ltd}", by="model") == [other | {"model": "sim"}]
        assert await totals(rig, **{"from": "2001-01-01", "to": "2001-01-31"}) == []
        _, sheet = await usage(rig, format="CSV")
    assert (acme["requests"], acme["hit_ratio_without_session"]) == (5, 0)
    assert 0.7 < acme["hit_ratio_with_session"] <= 0.75
    assert other["hit_ratio_with_session"] is None
    records = [json.loads(line) for line in file.read_text().splitlines()]
    assert Decimal(acme["cost"]) == sum(Decimal(record["cost"]) for record in records[:5])
    rows = list(csv.DictReader(io.StringIO(sheet.decode("utf-8-sig"))))
    assert [(row["tenant"], row["cost"]) for row in rows] == [
        ("'=acme", acme["cost"]),
        (other["tenant"], other["cost"]),
    ]

    copy = tmp_path / "copy.gz"
    copy.write_bytes(gzip.compress(file.read_bytes()[:40] + b"\n" + file.read_bytes()))
    capsysbinary.readouterr()
    assert cli.main(["usage", str(file), str(copy)]) == 0
    printed = capsysbinary.readouterr()
    assert printed.out == sheet
    assert b"line 1: skipped" in printed.err


@pytest.mark.parametrize("line", ['{"pdproxy_usage":2}', '{"pdproxy_trace":1}', "day,tenant"])
def test_what_is_no_usage_record_is_not_skipped(tmp_path, capsys, line):
    (file := tmp_path / "file").write_text(f"\n{line}\n")
    assert cli.main(["usage", str(file)]) == 2
    assert "line 2: not a version 1 usage record" in capsys.readouterr().err


def test_days_in_the_wrong_order_give_no_empty_invoice(tmp_path, capsys):
    (file := tmp_path / "file").touch()
    assert cli.main(["usage", str(file), "--from", "2026-12-31", "--to", "2026-12-01"]) == 2
    assert capsys.readouterr() == ("", "pdproxy: --from is after --to\n")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "  =1", "\t=1", "\uff1d1"])
def test_a_name_is_never_a_formula(name):
    rows = table([(Heading("2026-01-01", name, "x;=1", "USD"), Sums())], by_model=True)
    sheet = to_csv(rows, by_model=True).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(sheet)))[1][1:3] == ["'" + name, "x;=1"]
    assert '"x;=1"' in sheet


def test_a_name_in_a_usage_file_is_read_right_or_not_at_all(tmp_path, capsys):
    stored = (Path(__file__).parents[1] / "upgrade/0.1.0/usage.jsonl").read_text().splitlines()
    lines = [json.dumps(json.loads(line) | {"tenant": "Müller"}, ensure_ascii=False) for line in stored[:2]]
    torn = lines[0].encode().partition(b"\xbc")[0]
    words = ["usage", str(file := tmp_path / "usage.jsonl"), "--format", "json"]
    for saved in ("\r\n".join(lines).encode("utf-16"), b"\0" * 9 + "\n".join([*lines, ""]).encode() + torn):
        file.write_bytes(saved)
        assert cli.main(words) == 0
        (totals,) = json.loads(capsys.readouterr().out)["totals"]
        assert (totals["tenant"], totals["requests"]) == ("Müller", 2)
    file.write_bytes("\n".join(lines).encode("cp1252"))
    assert cli.main(words) == 2
    assert "line 1: this is not UTF-8" in capsys.readouterr().err


async def test_a_wrong_query_is_refused():
    async with replica() as rig:
        for query in ({"tennant": "a"}, {"to": "1/2/2026"}, {"to": "2001-01-01"}, {"format": "xml"}):
            assert (await usage(rig, **query))[0] == 400


async def test_replicas_add_up_and_catch_up_with_a_redis_that_came_back_empty():
    with RedisServer() as redis:
        async with replica(redis.url) as one, replica(redis.url) as two:
            await ask(one, 2)
            await ask(two, 3, key="b")
            await until(lambda: stored_requests(redis) == 5)
            assert [row["requests"] for row in await totals(one)] == [2, 3]
            redis.kill()
            await ask(one, 1, key="b")
            await ask(two, 1)
            assert (await usage(one))[0] == 503
            redis.start()
            await until(lambda: stored_requests(redis) == 7)
            assert await totals(one) == await totals(two)
            assert [row["requests"] for row in await totals(one)] == [3, 4]
        assert all(0 < redis.client.ttl(day) <= 94 * 86400 for day in redis.client.keys("*{usage}*"))


async def test_an_idle_replica_restores_what_redis_lost(monkeypatch):
    monkeypatch.setattr(running, "REWRITE_EVERY_S", 0.1)
    with RedisServer() as redis:
        async with replica(redis.url) as rig:
            await ask(rig, 2)
            await until(lambda: stored_requests(redis) == 2)
            redis.client.flushall()
            await until(lambda: stored_requests(redis) == 2)


async def test_a_write_whose_answer_was_lost_counts_once():
    with RedisServer() as redis:
        async with Relay(redis.port) as relay, replica(relay.url) as rig:
            await ask(rig)
            await until(lambda: stored_requests(redis) == 1)
            await totals(rig)  # That write's answer has now passed the relay.
            relay.hold_replies()
            await ask(rig)
            await until(lambda: stored_requests(redis) == 2)
            writes = relay.sent.count(b"EXPIREAT")
            relay.cut()
            relay.thaw()
            await until(lambda: relay.sent.count(b"EXPIREAT") > writes)
        assert stored_requests(redis) == 2


def test_a_write_that_arrives_late_undoes_nothing():
    with RedisServer() as redis:
        for requests in (5, 3):
            redis.client.eval(
                running._STORE, 1, "{usage}", 2**33, "field", json.dumps({"requests": requests})
            )
        assert stored_requests(redis) == 5


async def test_totals_outlive_a_replica_on_a_cluster():
    with Cluster() as cluster:
        async with replica(cluster.url) as rig:
            await ask(rig, 2)
        async with replica(cluster.url) as rig:
            assert [row["requests"] for row in await totals(rig)] == [2]
