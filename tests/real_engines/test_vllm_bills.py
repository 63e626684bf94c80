"""What a client pays when it hangs up, against what real vLLM has done by then."""

import contextlib
import http.client
import json
import time
import uuid

import pytest

from tests.real_engines.clients import STORY, post
from tests.real_engines.launches import MODEL
from tests.real_engines.proxy import serving
from tests.real_engines.servers import wait_until

GENERATED = "vllm:generation_tokens_total"


@pytest.fixture
def hang_up(vllm_pair, tmp_path):
    """Sends a completion, leaves when the block ends, and then fills in the usage record that it gave."""
    file = tmp_path / "usage"
    flags = ("--prefill", vllm_pair[0].url, "--decode", vllm_pair[1].url, "--disaggregate=always")

    @contextlib.contextmanager
    def open_request(**fields):
        record, client = {}, http.client.HTTPConnection(proxy.url.removeprefix("http://"), timeout=120)
        body = {"model": MODEL, "cache_salt": uuid.uuid4().hex, "ignore_eos": True} | fields
        with contextlib.closing(client):
            client.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
            yield client, record
        wait_until(file.read_bytes, "the usage record")
        record |= json.loads(file.read_bytes())

    # A step takes much longer on a CPU than on a GPU.
    with serving(*flags, f"--usage-file={file}", config={"hang_timeout_s": 30}) as proxy:
        yield open_request


def test_a_prompt_that_a_paused_prefill_never_began_is_free(vllm_pair, hang_up):
    prefill, _ = vllm_pair
    assert post(f"{prefill.url}/pause?mode=keep", {})[0] == 200
    try:
        with hang_up(prompt=STORY * 20) as (_, record):
            time.sleep(2)
    finally:
        post(f"{prefill.url}/resume", {})
    assert (record["outcome"], record["input_tokens"]) == ("client_closed", 0)


def test_a_prompt_that_is_left_in_its_only_step_is_billed(hang_up):
    with hang_up(prompt=STORY * 20) as (_, record):
        time.sleep(0.7)
    assert record["outcome"] == "client_closed" and record["input_tokens"] > 400


def test_the_output_of_an_unstreamed_request_is_billed(vllm_pair, hang_up):
    decode = vllm_pair[1]
    before = decode.metric(GENERATED)
    with hang_up(prompt=STORY, max_tokens=1000) as (_, record):
        wait_until(lambda: decode.metric(GENERATED) >= before + 30, "some output")
    assert 15 <= record["output_tokens"] <= decode.metric(GENERATED) - before


def test_every_prompt_of_a_list_is_billed_by_its_running_usage(hang_up):
    options = {"include_usage": True, "continuous_usage_stats": True}
    prompts, counts = [f"1 {STORY}", f"2 {STORY}", "hi"], {}
    request = hang_up(prompt=prompts, max_tokens=100, stream=True, stream_options=options)
    with request as (client, record), client.getresponse() as events:
        while len(counts) < len(prompts):
            if (line := events.readline()).startswith(b"data: "):
                chunk = json.loads(line[6:])
                counts[chunk["choices"][0]["index"]] = chunk["usage"]["prompt_tokens"]
    assert record["input_tokens"] == sum(counts.values())
