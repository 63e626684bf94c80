"""`pdsim replay` sends the prompts that a workload describes, and reports what a client saw."""

import asyncio
import json
import random
from itertools import takewhile

import pytest

from pdsim import cli
from pdsim.engine import SimEngine, calls, expected_prompt_tokens
from pdsim.engine.prompts import Template
from pdsim.replay.bodies import chat_body
from pdsim.workloads import Request
from tests.sim.legs import CHAT


def rendered(request, unique):
    return (
        calls.parse("chat", json.loads(chat_body(request, "sim", unique)), {}, Template()).choices[0].prompt
    )


def test_prompts_have_the_stated_length_and_share_the_stated_prefix():
    rng = random.Random(1)
    for tokens in [8, 63, 64, 2047, 2048, 2049, 2112, *(rng.randrange(64, 20_000) for _ in range(40))]:
        blocks = tokens // 64
        request = Request(tokens, 1, ((0, blocks),))
        assert expected_prompt_tokens(CHAT, json.loads(chat_body(request, "sim", "a"))) == tokens

        shared = rng.randint(0, blocks)
        longer = Request(tokens + 3000, 1, ((0, shared), (10**6, (tokens + 3000) // 64 - shared)))
        pairs = zip(rendered(request, "a"), rendered(longer, "b"), strict=False)
        common = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))) // 4
        assert abs(common - shared * 64) <= 16


@pytest.fixture
def trace(tmp_path):
    """Forty requests a second apart that share their first half."""
    path = tmp_path / "trace.jsonl"
    lines = [
        {
            "timestamp": 1000 * at,
            "input_length": 1024,
            "output_length": 3,
            "hash_ids": [0, 2 + at],
            "session": "s",
        }
        for at in range(40)
    ]
    path.write_text("\n".join(map(json.dumps, lines)))
    return path


async def replay(trace, url, *flags):
    report = trace.with_suffix(".json")
    arguments = [
        "replay",
        str(trace),
        "--url",
        url,
        "--load",
        "1",
        "--speed",
        "100",
        "--json",
        str(report),
        *flags,
    ]
    status = await asyncio.to_thread(cli.main, arguments)
    return status, json.loads(report.read_text() or "null")


async def test_replay_reports_cache_hits(trace):
    async with SimEngine() as engine:
        status, report = await replay(
            trace, engine.url + "/v1/", "--ttft-target", "1e6", "--tpot-target", "1e6"
        )
    assert (status, report["attainment"], report["cache_hits"], report["failures"]) == (0, 1, 0.5, {})
    assert 0 < report["requests"] < len(engine.requests)
    assert engine.requests[0].headers["x-session-affinity"] == "s"


async def test_replay_measures_gaps_and_shows_nothing_that_a_client_cannot_see(trace, capsys):
    async with SimEngine(speed=4) as engine:
        _, report = await replay(trace, engine.url)
    assert report["gap_p99_s"] > 0
    assert "on decode" not in capsys.readouterr().out and not {"local", "lent"} & report.keys()


async def test_a_broken_answer_is_a_miss(trace):
    async with SimEngine() as engine:
        engine.inject("refuse", status=503, times=2)
        engine.inject("error", after_tokens=1, times=3)
        engine.inject("eof", after_tokens=1, times=None)
        status, report = await replay(trace, engine.url)
    assert (status, report["attainment"], report["ttft_p50_s"]) == (1, 0, None)
    assert list(report["failures"]) == ["status 503", "an error event", "a stream without a finish"]


async def test_an_error_event_before_the_first_token_is_a_refusal(trace):
    async with SimEngine() as engine:
        engine.inject("error", after_tokens=0)
        status, report = await replay(trace, engine.url, "--retries", "1")
    assert (status, report["failures"]) == (0, {})


async def test_problems_are_named_before_any_traffic(trace, capsys):
    async with SimEngine(api_key="k") as engine:
        assert await replay(trace, engine.url) == (2, None)
        assert "PDSIM_API_KEY" in capsys.readouterr().err
        await engine.kill()
        assert await replay(trace, engine.url) == (2, None)
        assert "cannot reach" in capsys.readouterr().err


async def test_a_context_that_no_conversation_fits_is_named(capsys):
    async with SimEngine() as engine:
        words = ["replay", "agents", "--url", engine.url, "--max-context", "10"]
        assert await asyncio.to_thread(cli.main, words) == 2
    assert "no conversation of agents starts within 10 tokens" in capsys.readouterr().err
