"""Beside one decode engine, with or without a scheduler in front."""

import pytest

from pdproxy.fleet.allow_list import AllowList
from pdproxy.flow import sidecar
from tests.support.rig import until


def address(engine):
    return engine.url.removeprefix("http://")


def naming(engine):
    return {"X-Prefiller-Host-Port": address(engine)}


@pytest.mark.parametrize("dialect", ["vllm", "sglang"])
async def test_the_header_beats_the_session_and_the_cache(site, dialect):
    prefills = [await site.engine("prefill", dialect) for _ in range(2)]
    decode = await site.engine("decode", dialect)
    replica = await site.replica(
        engine=dialect, decode=[decode.url], allowed_prefills=[*map(address, prefills)], disaggregate="auto"
    )
    for prefill in prefills * 2:
        report = await replica.chat("one session", naming(prefill), text="Same again. " * 100)
        assert (report.prefill, report.mode) == (prefill.url, "split")


async def test_decode_serves_alone_without_the_header_or_when_its_prefill_is_dead(site):
    prefill, decode = await site.pair()
    other = await site.engine("prefill")
    replica = await site.replica(decode=[decode.url], allowed_prefills=[address(prefill), address(other)])
    await replica.chat(headers=naming(other))
    report = await replica.chat()
    assert (report.prefill, report.mode) == (None, "auto")
    await prefill.kill()
    report = await replica.chat(headers=naming(prefill))
    assert (report.prefill, report.mode) == (None, "fallback")
    assert len(other.requests) == 1


async def test_without_the_header_it_chooses_among_its_own(site):
    own, decode = await site.pair()
    named = await site.engine("prefill")
    replica = await site.replica(prefill=[own.url], decode=[decode.url], allowed_prefills=[address(named)])
    assert (await replica.chat("s", naming(named))).prefill == named.url
    assert (await replica.chat("s")).prefill == own.url


@pytest.mark.parametrize("enabled", [False, True])
async def test_a_target_that_is_not_allowed_is_never_called(site, enabled):
    own, decode = await site.pair()
    stranger = await site.engine("prefill")
    allowed = [address(own)] if enabled else []
    replica = await site.replica(prefill=[own.url], decode=[decode.url], allowed_prefills=allowed)
    assert (await replica.post(naming(stranger))).status == (403 if enabled else 200)
    assert not (stranger.requests or stranger.probes)
    assert not any("x-prefiller-host-port" in map(str.lower, seen.headers) for seen in own.requests)


async def test_named_endpoints_are_bounded(site, monkeypatch):
    monkeypatch.setattr(sidecar, "MAX_NAMED", 2)
    decode, prefills = await site.engine("decode"), [await site.engine("prefill") for _ in range(3)]
    replica = await site.replica(decode=[decode.url], allowed_prefills=[*map(address, prefills)])
    for prefill in prefills:
        await replica.chat(headers=naming(prefill))
    await until(lambda: set(replica.endpoints) == {decode.url, prefills[1].url, prefills[2].url})


@pytest.mark.parametrize(
    ("target", "url"),
    [
        ("10.4.9.1:8000", "http://10.4.9.1:8000"),
        (" HTTP://P-0.Prefill.svc:8000/", "http://p-0.prefill.svc:8000"),
        ("[fd00::5]:8000", "http://[fd00::5]:8000"),
        ("solo:9000", "http://solo:9000"),
        *[
            (target, None)
            for target in (
                *("10.5.0.1:8000", "10.4.9.1:22", "10.4.9.1", "10.4.9.1:8000/admin", "10.4.9.1:08000"),
                *("010.4.9.1:8000", "10.4.9.1.example.com:8000", "10.4.9.1:8000@example.com:8000"),
                *("prefill.svc:8000", "xprefill.svc:8000", "example.com/.prefill.svc:8000", "solo:8000"),
                *("example.com#.prefill.svc:8000", "[fe80::5]:8000", "[::ffff:10.4.9.1]:8000", ""),
            )
        ],
    ],
)
def test_the_allow_list_takes_only_what_it_names(target, url):
    rules = ["10.4.0.0/16:8000", "*.prefill.svc:8000", "[fd00::/64]:8000", "Solo:9000"]
    assert AllowList(rules).url_of(target) == url
