"""Streams of real engines are cut. Each goes on exactly as if it had not been, or ends in an error."""

import contextlib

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
NOT_REPLAYED = {"temperature": 0.01, "top_p": 0.01}
"""As good as greedy, but pdproxy takes it for sampling, so only a continuation can resume it."""


class Site:
    def __init__(self, proxy, cutter, direct):
        self.proxy, self.cutter, self.direct = proxy, cutter, direct

    def cut(self, path, body, characters=10):
        """Cuts the stream after that much text. Returns how it was resumed, or None after an error."""
        right, before = ask(self.direct.url, path, body), self.resumes()
        assert len(right.parts[0, "text"]) > 2 * characters, right.parts

        def is_far_enough(raw):
            return len(answers.read(path, raw, stream=True).parts[0, "text"]) >= characters

        self.cutter.is_far_enough = is_far_enough
        said = ask(self.proxy.url, path, body)
        assert self.cutter.is_far_enough is None, "the stream was not cut"
        if said.error:
            assert said.is_start_of(right) and "mid-answer" in said.error["message"]
            return None
        assert essence(said) == essence(right)
        servers.wait_until(lambda: self.resumes() != before, "the resume to be counted", 10)
        return next(method for method, count in self.resumes().items() if count > before[method])

    def resumes(self):
        return {
            method: self.proxy.metric("pdproxy_resumes_total", method) for method in ("continue", "replay")
        }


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


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES])
def test_vllm_continues_plain_text(vllm, path):
    assert vllm.cut(path, request(path, STORY, 12, stream=True, **NOT_REPLAYED)) == "continue"


@pytest.mark.parametrize("stack", ["sglang"], indirect=True)
def test_sglang_continues_plain_text(stack):
    with site_of("sglang", stack.prefill, stack.decode, stack.single) as site:
        for path in (CHAT, COMPLETIONS):
            assert site.cut(path, request(path, STORY, 12, stream=True, **NOT_REPLAYED)) == "continue"


def assert_never_continued(site, path, body):
    assert site.cut(path, body) == "replay"
    assert site.cut(path, body | NOT_REPLAYED) is None


def test_vllm_does_not_continue_after_hidden_reasoning(vllm):
    assert_never_continued(
        vllm, CHAT, request(CHAT, THOUGHT, 24, stream=True, include_reasoning=False, **THINKING)
    )


def test_vllm_does_not_continue_under_a_template_that_rewrites_think_blocks(vllm):
    assert_never_continued(vllm, CHAT, request(CHAT, THOUGHT, 16, stream=True, **REWRITES_THINK_BLOCKS))


def test_vllm_replays_a_message_whose_thinking_block_has_been_signed(vllm):
    assert vllm.cut(MESSAGES, request(MESSAGES, THOUGHT, 24, stream=True, **THINKING)) == "replay"


def test_vllm_does_not_continue_under_deepseeks_renderer():
    """The server has no connector, so it can play both roles: its decode computes each prompt again."""
    with servers.running("vllm-deepseek") as (server,), site_of("vllm", server, server, server) as site:
        assert_never_continued(site, CHAT, request(CHAT, STORY, 16, stream=True))
