"""`pdproxy check` on simulated engines and a real Redis, each time with one thing wrong."""

import asyncio
import sys
from contextlib import AsyncExitStack

import pytest

from pdproxy.check import trials
from pdproxy.check.command import check
from pdproxy.cli import main
from pdproxy.config import ConfigError
from pdproxy.settings import Settings
from pdsim.engine import SimEngine
from tests.support.redis import RedisServer
from tests.support.rig import Rig

CHAT = "/v1/chat/completions"
PRICE = {"input": 1, "output": 2}


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        # In dev mode vLLM states its role, without which every check has a warning.
        yield lambda *kind, **more: stack.enter_async_context(SimEngine(*kind, **{"dev_mode": True} | more))


@pytest.fixture
def pair(start):
    async def pair(engine="vllm", prefill=None, decode=None, **both):
        return (
            await start(engine, "prefill", **both | (prefill or {})),
            await start(engine, "decode", **both | (decode or {})),
        )

    return pair


@pytest.fixture
def run(capsys, monkeypatch):
    """Returns the exit status, and the findings that are not `ok`, each on one line with its fix."""
    monkeypatch.setattr(trials, "METRIC_LAG_S", 0.1)

    async def run(*engines, **settings):
        roles = {role: [each.url for each in engines if each.role == role] for role in ("prefill", "decode")}
        capsys.readouterr()
        status = await check(Settings(**roles | settings))
        run.output = capsys.readouterr().out.replace("\n        ", " ")
        run.output = "\n".join(" ".join(line.split()) for line in run.output.splitlines())
        findings = [line for line in run.output.splitlines() if line.startswith(("FAIL", "warn"))]
        assert all(" Fix: " in finding for finding in findings)
        return status, findings

    return run


def only(result, status, *words):
    (finding,) = result[1]
    assert result[0] == status
    assert all(word in finding for word in words), finding


@pytest.mark.parametrize("engine", ["vllm", "vllm-push", "vllm-mooncake", "sglang"])
async def test_a_sound_pair_passes_and_nothing_is_left_on_it(pair, run, engine):
    prefill, decode = await pair(engine)
    entry = {"url": prefill.url, "bootstrap_port": prefill.bootstrap_port}
    assert await run(decode, prefill=[entry], engine=engine, disaggregate="auto") == (0, [])
    assert "KV moved" in run.output
    assert "reports cached tokens" in run.output
    assert decode.counters["transfers"] == 2
    assert prefill.pinned == 0


@pytest.mark.parametrize(("engine", "fix"), [("llamacpp", "--slot-save-path"), ("vllm-store", "same store")])
async def test_engines_that_need_a_shared_place(pair, run, tmp_path_factory, engine, fix):
    one, other = ({"shared_dir": str(tmp_path_factory.mktemp("kv"))} for _ in range(2))
    assert await run(*await pair(engine, one, one), engine=engine) == (0, [])
    assert "KV moved" in run.output
    only(await run(*await pair(engine, one, other), engine=engine), 1, fix)


async def test_kv_is_seen_to_move_where_decode_reports_prefills_hits(pair, run):
    assert await run(*await pair(carries_cached=True)) == (0, [])
    assert "KV moved: decode loaded" in run.output


async def test_every_endpoint_and_rank_takes_part_within_its_group(start, run):
    prefills = [await start("sglang", "prefill", ranks=ranks) for ranks in (2, 1)]
    decodes = [await start("sglang", "decode") for _ in range(4)]
    result = await run(
        engine="sglang",
        prefill=[{"url": each.url, "group": group} for each, group in zip(prefills, "ab", strict=True)],
        decode=[{"url": each.url, "group": group} for each, group in zip(decodes, "abbb", strict=True)],
    )
    assert result == (0, [])
    assert all(each.counters["transfers"] for each in decodes)
    assert run.output.count("KV moved") == 5
    assert f"{prefills[0].url}@1 -> {decodes[0].url}" in run.output


async def test_an_unreachable_engine_does_not_hide_the_others(pair, start, run):
    engines, gone = await pair(), await start("vllm", "decode")
    await gone.kill()
    only(await run(*engines, gone), 1, f"decode {gone.url}: cannot connect", "Check the host and port")
    assert "KV moved" in run.output


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_a_bad_key(pair, run, engine):
    engines = await pair(engine, decode={"api_key": "right-key"})
    only(await run(*engines, engine=engine, engine_api_key="wrong-key"), 1, "401", "Set engine_api_key")
    assert "-key" not in run.output
    assert await run(*engines, engine=engine, engine_api_key="right-key") == (0, [])


@pytest.mark.parametrize("engine", ["vllm", "trtllm"])
async def test_roles_that_cannot_be_verified_are_a_warning(pair, run, engine):
    prefill, decode = await pair(engine, dev_mode=False)
    only(await run(prefill, decode, engine=engine), 0, "warn roles", prefill.url, decode.url)
    assert "KV moved" in run.output


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"prices": {"smi": PRICE, "*": PRICE}}, "nobody serves smi"),
        ({"prices": {"fast": PRICE, "sim": PRICE}, "aliases": {"fast": "sim"}}, "Give the price for sim"),
        ({"aliases": {"fast": "smi"}}, "fast stands for smi"),
        ({"tenants": {"acme": {"keys": ["k" * 16], "models": ["si*", "big-*"]}}}, "big-*, which matches no"),
    ],
)
async def test_a_misspelt_model_name_in_the_settings(pair, run, settings, words):
    only(await run(*await pair(), **settings), 0, "warn", words)


async def test_ranks_on_a_vllm_that_cannot_pin_responses(pair, run):
    prefill, decode = await pair(prefill={"ranks": 2})
    only(await run(prefill, decode), 0, prefill.url, "Responses", "0.33")


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_the_offloading_flag_is_named_as_the_reason_that_no_kv_can_move(pair, run, role):
    prefill, decode = await pair(**{role: {"kv_offloading_size": 64.0, "dev_mode": False}})
    status, findings = await run(prefill, decode)
    assert status == 1
    assert findings[0].startswith(f"FAIL {role} ") and "--kv-offloading-size has replaced" in findings[0]


async def test_ranks_that_cannot_be_seen_without_metrics(pair, run):
    prefill, decode = await pair(prefill={"ranks": 8, "log_stats": False})
    status, (first, *_) = await run(prefill, decode)
    assert status == 0
    assert all(word in first for word in (prefill.url, "--disable-log-stats", "`ranks`"))


async def test_a_model_that_would_be_free(pair, run):
    engines = await pair()
    for engine in engines:
        engine.adapters = ["tuned"]
    assert await run(*engines, prices={"sim": PRICE}) == (0, [])
    only(await run(*engines, prices={"tuned": PRICE}), 0, "sim has no price")


@pytest.mark.parametrize(
    ("engine", "tuned", "flags"),
    [
        ("sglang", {}, ["--enable-hierarchical-cache"]),
        (
            "vllm",
            {"scale_out": True},
            ["MultiConnector", "--enable-scale-out"],
        ),
    ],
)
async def test_flags_that_help_are_recommended_until_they_are_set(pair, run, engine, tuned, flags):
    assert await run(*await pair(engine), engine=engine) == (0, [])
    assert [flag for flag in flags if flag in run.output] == flags
    await run(*await pair(engine, tuned | {"step_tokens": 4096, "host_kv_tokens": 2_000_000}), engine=engine)
    assert "\ntip " not in run.output


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_swapped_roles_get_no_request(pair, run, engine):
    prefill, decode = await pair(engine)
    status, findings = await run(engine=engine, prefill=[decode.url], decode=[prefill.url])
    assert (status, len(findings)) == (1, 2)
    assert f"prefill {decode.url}: it was started for the role decode" in findings[0]
    assert not prefill.requests and not decode.requests


async def test_the_wrong_engine(pair, run):
    status, findings = await run(*await pair("sglang"))
    assert (status, [finding.endswith("Use --engine sglang.") for finding in findings]) == (1, [True] * 2)


async def test_a_wrong_bootstrap_port(pair, run):
    prefill, decode = await pair("sglang")
    result = await run(decode, engine="sglang", prefill=[f"{prefill.url} {decode.port}"])
    only(result, 1, f"Use --prefill {prefill.url} {prefill.bootstrap_port}")


@pytest.mark.parametrize(
    ("engine", "decode", "trait"),
    [("vllm", {"model": "other"}, "model=other"), ("sglang", {"block_tokens": 64}, "page_size=64")],
)
async def test_servers_that_cannot_exchange_kv(pair, run, engine, decode, trait):
    status, findings = await run(*await pair(engine, decode=decode), engine=engine)
    assert (status, len(findings)) == (1, 2)
    assert f"it has {trait}, and no prefill endpoint does" in findings[1]


async def test_a_model_name_that_no_engine_lists(pair, run):
    status, findings = await run(*await pair(), models=["large"])
    assert (status, "no endpoint lists large; they list sim" in findings[0]) == (1, True)


async def test_different_context_lengths(pair, run):
    only(await run(*await pair(decode={"max_model_len": 4096})), 0, "warn", "context length", "4096")


async def test_different_chat_templates(pair, run):
    prefill, decode = await pair()
    prefill.inject("misreport", prompt_tokens=7, path=CHAT)
    only(await run(prefill, decode), 1, "they count 7 and", "chat template")


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--enable-prompt-tokens-details"), ("sglang", "--enable-cache-report")]
)
async def test_a_missing_cached_token_flag(pair, run, engine, flag):
    only(await run(*await pair(engine, reports_cached=False), engine=engine), 0, "warn prefill", flag)


async def test_a_prefill_that_hands_nothing_over(pair, run):
    prefill, decode = await pair()
    prefill.inject("null_params", times=None)
    only(await run(prefill, decode), 1, "KV did not move", "--kv-transfer-config")


async def test_a_decode_that_answers_without_the_kv(start, run):
    prefill, alone = await start("vllm", "prefill"), await start("vllm", "whole", dev_mode=False)
    status, findings = await run(prefill, decode=[alone.url])
    assert (status, "KV did not move" in findings[-1], "computed the prompt itself" in findings[-1]) == (
        1,
        True,
        True,
    )


async def test_an_engines_error_is_quoted_without_the_key_or_control_characters(pair, run):
    prefill, decode = await pair()
    decode.inject("refuse", status=500, body={"error": {"message": "NIXL\x1b[2J failed: hush"}}, path=CHAT)
    result = await run(prefill, decode, engine_api_key="hush")
    only(result, 1, r"decode answered 500: NIXL\x1b[2J failed: ***", "VLLM_NIXL_SIDE_CHANNEL_HOST")


async def test_a_hanging_pool_is_given_up_on(start, run):
    prefill, decodes = await start("vllm", "prefill"), [await start("vllm", "decode") for _ in range(5)]
    prefill.inject("stall", times=None, path=CHAT)
    status, findings = await run(prefill, *decodes, request_timeout_s=0.05)
    assert (status, ["no answer came" in finding for finding in findings]) == (1, [True] * 3 + [False])
    assert "2 more were not tried" in findings[3]


async def test_a_base_model_is_tried_with_a_completion(pair, run):
    prefill, decode = await pair()
    prefill.inject("refuse", status=400, body={"message": "You must provide a chat template"}, path=CHAT)
    assert await run(prefill, decode, lend_prefill="never") == (0, [])
    assert {request.path for request in decode.requests} == {"/v1/completions"}


async def test_a_handshake_without_chat_is_tried_with_a_completion(pair, run):
    handshake = {
        "prefill": {"set": {"kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}}},
        "decode": {"set": {"kv_transfer_params": "<answer.kv_transfer_params>"}},
        "private_fields": ["kv_transfer_params"],
        "paths": ["/v1/completions"],
    }
    assert (await run(*await pair(), engine="declared", handshake=handshake))[0] == 0


async def test_an_unsplit_server_that_generates_nothing_does_not_fail_the_check(start, run):
    engine = await start("vllm", "whole")
    for path in (CHAT, "/v1/completions"):
        engine.inject("refuse", status=404, path=path, times=None)
    only(await run(unsplit=[engine.url]), 0, "warn", "embeddings")


def test_a_reader_that_leaves_early_causes_no_traceback(monkeypatch):
    def write_to_closed_pipe(settings):
        raise BrokenPipeError

    monkeypatch.setattr("pdproxy.check.run", write_to_closed_pipe)
    assert main(["check", "--unsplit", "127.0.0.1:1"]) == 141


async def test_unsplit_engines(start, run):
    engines = [await start(engine, "whole") for engine in ("vllm", "sglang")]
    assert await run(unsplit=[each.url for each in engines]) == (0, [])
    assert all(each.requests for each in engines)


async def test_the_store_of_responses(pair, run):
    engines = await pair()
    only(await run(*engines, store_responses=True), 0, "warn store_responses", "in memory")
    with RedisServer() as redis:
        settings = {"store_responses": True, "responses_redis_url": redis.url}
        only(await run(*engines, **settings), 0, "a restart loses", "appendonly yes")
        redis.client.config_set("save", "60 1")
        assert await run(*engines, **settings) == (0, [])
        redis.client.config_set("maxmemory-policy", "volatile-lru")
        only(await run(*engines, **settings), 0, "volatile-lru", "noeviction")
        assert not redis.client.keys("*resp_*")
    only(await run(*engines, store_responses=True, responses_redis_url=redis.url), 1, "responses_redis_url")


async def test_redis_its_password_and_its_rights(pair, run):
    engines = await pair()
    acl = ("user full on >hush ~* &* +@all", "user limited on >hush ~* &* +@all -@scripting")
    with RedisServer(*acl) as redis:

        def url(login):
            return redis.url.replace("//", f"//{login}@")

        assert await run(*engines, redis_url=url("full:hush")) == (0, [])
        left = redis.client.keys()
        assert left and all(b"pdproxy-check" in key and redis.client.ttl(key) > 0 for key in left)
        for login in ("full:hush-no", "limited:hush"):
            only(await run(*engines, redis_url=url(login)), 1, "FAIL Redis")
            assert "hush" not in run.output
    only(await run(*engines, redis_url=redis.url), 1, "FAIL Redis")


async def test_files_that_cannot_be_written_and_listeners_left_open(pair, run, tmp_path):
    engines = await pair()
    only(await run(*engines, usage_file=tmp_path / "missing/usage.jsonl"), 1, "cannot be written")
    only(await run(*engines, host="0.0.0.0", usage_file=tmp_path / "usage.jsonl"), 0, "Set api_keys")
    assert list(tmp_path.iterdir()) == []


async def test_settings_that_serve_would_not_start_with(pair, run, tmp_path):
    engines = await pair()
    with pytest.raises(ConfigError, match="there are no keys"):
        await run(*engines, require_keys=True)
    (certificate := tmp_path / "cert.pem").write_text("not a certificate")
    with pytest.raises(ConfigError, match="PEM chain"):
        await run(*engines, tls_cert_file=certificate)


async def test_a_region_with_another_key(pair, run):
    engines, key = await pair(), "k" * 16
    regions = {"here": engines[0].url, "there": engines[0].url}
    async with Rig(region="there", regions=regions, region_keys=[key]) as there:
        settings = {"region": "here", "regions": regions | {"there": there.url}}
        assert await run(*engines, **settings, region_keys=[key]) == (0, [])
        assert "ok there: serves sim." in run.output
        only(await run(*engines, **settings, region_keys=["x" * 16]), 0, "warn there", "region_keys")


async def test_the_command_and_its_exit_status(pair):
    async def command(*flags):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pdproxy", "check", *flags),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate()
        assert b'"event"' not in output  # No log lines among the findings.
        return process.returncode

    prefill, decode = await pair()
    flags = ("--prefill", prefill.url, "--decode", decode.url)
    statuses = await asyncio.gather(command(*flags), command(*flags, "--engine=sglang"), command(*flags[:2]))
    assert statuses == [0, 1, 2]


@pytest.mark.parametrize("fault", [None, "wrong port", "no port", "other blocks"])
async def test_a_pull_between_peer_tiers_is_proved(start, run, fault):
    tier = {"peer_tier": True, "host_kv_tokens": 100_000}
    one = await start("vllm", "prefill", **tier)
    two = await start("vllm", "prefill", **tier, block_tokens=32 if fault == "other blocks" else 16)
    decode = await start("vllm", "decode")
    ports = {"wrong port": (decode.peer_port, two.peer_port), "no port": (None, None)}
    ports = ports.get(fault, (one.peer_port, two.peer_port))
    entries = [{"url": each.url, "peer_port": port} for each, port in zip((one, two), ports, strict=True)]
    _, findings = await run(decode, prefill=entries, converts_kv=True)
    failed = [finding for finding in findings if "pull from" in finding]
    assert len(failed) == {None: 0, "wrong port": 1}.get(fault, 2)
    assert run.output.count("ok pull from") == 2 - len(failed)
    assert all("peer_port" in finding for finding in failed)


async def test_it_says_what_keeps_a_prefill_from_being_lent(pair, run):
    assert await run(*await pair()) == (0, [])
    assert "answers as decode does, so it can be lent" in run.output
    unlike = await pair(decode={"reasoning_parser": "shown"})
    assert await run(*unlike) == (0, [])
    assert "differs from decode in --reasoning-parser, so it is not lent" in run.output
    _, (warning,) = await run(*unlike, lend_prefill="always")
    assert "its lent answers will differ too" in warning
