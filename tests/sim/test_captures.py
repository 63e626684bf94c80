"""The simulated engines answer the captured requests in the shapes that the real ones did."""

import asyncio
import json
import re
from itertools import groupby
from pathlib import Path

import pytest

from pdsim.engine import SimEngine
from tests.sim.legs import events_of, get, post, room

CAPTURES = Path(__file__).parents[1] / "captures"
FOLDERS = {"vllm": "vllm-0.32.0", "sglang": "sglang-1.0.1"}
LIKE_THE_CAPTURES = {"model": "smol", "max_model_len": 2048, "carries_cached": True, "room_timeout_s": 5}
COMMON = [
    "chat-cold",
    "chat-stream",
    "chat-stream-usage",
    "completion",
    "completion-stream-usage",
    "responses",
]


def load(dialect, name):
    """The path, request body, status and response body of a capture."""
    request, response = re.split(
        rb"(?=HTTP/1.1 \d{3} )", (CAPTURES / FOLDERS[dialect] / f"{name}.http").read_bytes()
    )
    sent = re.split(rb"\r?\n\r?\n", request, maxsplit=1)[1]
    answer = re.split(rb"\r?\n\r?\n", response, maxsplit=1)[1]
    return request.split()[1].decode(), json.loads(sent or "null"), int(response.split()[1]), answer


def shape(value):
    """The keys at every depth. Engines echo a request's settings, so null and scalars count alike."""
    if isinstance(value, dict):
        echoed = ("reasoning", "text", "permission") if value.get("object") in ("response", "model") else ()
        return {key: None if key in echoed else shape(item) for key, item in value.items()} or None
    return [shape(value[0])] if isinstance(value, list) and value else None


def outline(raw):
    if raw.startswith(b"{"):
        return shape(json.loads(raw))
    shapes = [(event.get("type"), shape(event)) for event in events_of(raw)]
    return [key for key, _ in groupby(shapes)], b"[DONE]" in raw


async def assert_like_capture(engine, dialect, name, edits):
    path, body, status, real = load(dialect, name)
    answer = await (get(engine, path) if body is None else post(engine, path, body | edits))
    assert (answer.status, outline(answer.raw)) == (status, outline(real))
    return answer


@pytest.mark.parametrize("name", [*COMMON, "messages", "messages-stream", "responses-stream", "two-prompts"])
async def test_vllm_legs(name):
    async with (
        SimEngine("vllm", "prefill", **LIKE_THE_CAPTURES) as prefill,
        SimEngine("vllm", "decode", answer_tokens=7, **LIKE_THE_CAPTURES) as decode,
    ):
        answer = await assert_like_capture(prefill, "vllm", f"{name}.prefill", {})
        params = {"kv_transfer_params": answer.json["kv_transfer_params"]}
        await assert_like_capture(decode, "vllm", f"{name}.decode", params)


@pytest.mark.parametrize(
    "name", [*COMMON, "messages", "unknown-model", "messages-stream", "responses-stream", "two-prompts"]
)
async def test_sglang_legs(name):
    async with (
        SimEngine("sglang", "prefill", block_tokens=1, **LIKE_THE_CAPTURES) as prefill,
        SimEngine("sglang", "decode", **LIKE_THE_CAPTURES) as decode,
    ):
        path, body, _, _ = load("sglang", f"{name}.prefill")
        warming = body | room(prefill)
        await asyncio.gather(post(prefill, path, warming), post(decode, path, warming))
        edits = room(prefill)
        await asyncio.gather(
            assert_like_capture(prefill, "sglang", f"{name}.prefill", edits),
            assert_like_capture(decode, "sglang", f"{name}.decode", edits),
        )


@pytest.mark.parametrize(
    ("dialect", "name"),
    [
        ("vllm", "models"),
        ("vllm", "version"),
        ("vllm", "tokenize-chat"),
        ("vllm", "tokenize-prompt"),
        ("vllm", "prefill-streamed.prefill"),
        ("vllm", "error-404-model.prefill"),
        ("vllm", "error-400-prompt-too-long.prefill"),
        ("vllm", "error-400-schema.decode"),
        ("vllm", "error-400-decode-only.decode"),
        ("vllm", "incomplete-params.decode"),
        ("vllm", "prefill-dead.decode"),
        ("vllm", "prefill-dead-stream.decode"),
        ("vllm", "prefill-dead-completion-stream.decode"),
        ("sglang", "models"),
        ("sglang", "tokenize"),
        ("sglang", "error-no-room.decode"),
        ("sglang", "lonely.prefill"),
        ("sglang", "lonely.decode"),
        ("sglang", "lonely-stream.decode"),
    ],
)
async def test_single_exchanges(dialect, name):
    role = "decode" if name.endswith("decode") else "prefill"
    async with (
        SimEngine(dialect, role, **LIKE_THE_CAPTURES | {"room_timeout_s": 0.02}) as engine,
        SimEngine(dialect, "prefill") as stranger,
    ):
        # The captures name fixed ports; point them at an engine of this test's own.
        body = load(dialect, name)[1] or {}
        edits = room(stranger) if "bootstrap_room" in body else {}
        if body.get("kv_transfer_params", {}).get("remote_port"):
            edits = {
                "kv_transfer_params": body["kv_transfer_params"] | {"remote_port": stranger.bootstrap_port}
            }
        await assert_like_capture(engine, dialect, name, edits)


async def test_vllm_metrics_use_real_names_and_labels():
    def series(text):
        samples = re.findall(r"^(vllm:\w+)\{(.*)\} ", text, re.MULTILINE)
        return {(name, label) for name, labels in samples for label in re.findall(r'(\w+)="', labels)}

    async with SimEngine("vllm", "decode", tool_parser=False) as engine:  # As the capture was made.
        ours = series((await get(engine, "/metrics")).raw.decode())
    assert ("vllm:cache_config_info", "kv_cache_size_tokens") in ours
    assert ours <= series((CAPTURES / FOLDERS["vllm"] / "metrics.decode.txt").read_text())
