"""Streams of real engines are cut. Each goes on exactly as if it had not been, or ends in an error."""

import contextlib
import json
import urllib.request

import pytest

from tests.combinations import answers
from tests.real_engines import servers
from tests.real_engines.cutter import cutter_before
from tests.real_engines.features import STORY, THINKING, THOUGHT, ask, essence, request
from tests.real_engines.proxy import serving
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES

REWRITES_THINK_BLOCKS = {
    "chat_template": r"""
    {%- for message in messages -%}
        {{- '<|im_start|>' + message.role + '\n' -}}
        {%- if loop.last and message.role == 'assistant' and '</think>' not in message.content -%}
            {{- '<think>\n\n</think>\n\n' -}}
        {%- endif -%}
        {{- message.content + '<|im_end|>\n' -}}
    {%- endfor -%}
    {%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}
    """
}
"""Like Qwen3's and GLM's, it gives a last assistant message an empty think block unless it has ended one."""
CUT_AFTER_CHARACTERS = 10
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.01, "top_p": 0.01}
"""As good as greedy, but pdproxy takes it for sampling, so only a continuation can resume it."""


class Site:
    def __init__(self, proxy, cutter, direct):
        self.proxy, self.cutter, self.direct = proxy, cutter, direct

    def cut(self, path, body, *variants):
        """Cuts a stream of each variant of the body after a few words.

        For each, it returns the method by which it was resumed, or else the reason why it was not.
        """
        right = ask(self.direct.url, path, body)
        assert len(right.parts[0, "text"]) > 2 * CUT_AFTER_CHARACTERS, right.parts
        return [self._cut(path, body | variant, right) for variant in variants]

    def _cut(self, path, body, right):
        def is_far_enough(raw):
            return len(answers.read(path, raw, stream=True).parts[0, "text"]) >= CUT_AFTER_CHARACTERS

        self.cutter.is_far_enough, before = is_far_enough, len(self._requests())
        said = ask(self.proxy.url, path, body)
        assert self.cutter.is_far_enough is None, "the stream was not cut"
        servers.wait_until(lambda: len(self._requests()) > before, "the request's record", 20)
        record = self._requests()[0]
        if said.error:
            assert said.is_start_of(right) and record["outcome"] == "stream_broken"
            return record["not_resumed"]
        assert essence(said) == essence(right)
        return record["resumes"][-1]

    def _requests(self):
        with urllib.request.urlopen(f"{self.proxy.admin_url}/admin/activity", timeout=30) as reply:
            return [each for each in json.load(reply)["requests"] if each["outcome"] != "open"]


@contextlib.contextmanager
def site_of(engine, prefill, decode, direct):
    with cutter_before(decode) as cutter:
        flags = ("--engine", engine, "--prefill", prefill.url, "--decode", cutter.url)
        with serving(*flags, "--disaggregate=always") as proxy:
            yield Site(proxy, cutter, direct)


@pytest.fixture(scope="module")
def vllm(vllm_pair):
    with site_of("vllm", *vllm_pair, vllm_pair[0]) as site:
        yield site


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_vllm_continues_plain_text(vllm, path):
    assert vllm.cut(path, request(path, STORY, 10, stream=True), SAMPLED) == ["continue"]


@pytest.mark.parametrize("stack", ["sglang"], indirect=True)
def test_sglang_continues_plain_text(stack):
    with site_of("sglang", stack.prefill, stack.decode, stack.single) as site:
        assert site.cut(COMPLETIONS, request(COMPLETIONS, STORY, 10, stream=True), SAMPLED) == ["continue"]
        assert site.cut(CHAT, request(CHAT, STORY, 10, stream=True), GREEDY) == ["replay"]


def test_vllm_replays_a_response(vllm):
    body = request(RESPONSES, STORY, 10, stream=True)
    assert vllm.cut(RESPONSES, body, GREEDY, SAMPLED) == ["replay", "unsupported"]


def test_vllm_does_not_continue_after_hidden_reasoning(vllm):
    body = request(CHAT, THOUGHT, 24, stream=True, include_reasoning=False, **THINKING)
    assert vllm.cut(CHAT, body, GREEDY, SAMPLED) == ["replay", "request_field"]


def test_vllm_does_not_continue_under_a_template_that_rewrites_think_blocks(vllm):
    body = request(CHAT, THOUGHT, 10, stream=True, **REWRITES_THINK_BLOCKS)
    assert vllm.cut(CHAT, body, GREEDY, SAMPLED) == ["replay", "prompt_differs"]


def test_vllm_replays_a_message_whose_thinking_block_has_been_signed(vllm):
    assert vllm.cut(MESSAGES, request(MESSAGES, THOUGHT, 24, stream=True, **THINKING), GREEDY) == ["replay"]


def test_vllm_does_not_continue_under_deepseeks_renderer():
    """The server has no connector, so it can play both roles: its decode computes each prompt again."""
    with servers.running("vllm-deepseek") as (server,), site_of("vllm", server, server, server) as site:
        body = request(CHAT, STORY, 12, stream=True)
        assert site.cut(CHAT, body, GREEDY, SAMPLED) == ["replay", "prompt_differs"]
