"""Real Claude Code on real SGLang servers, with the variables that docs/getting-started.md exports."""

import json
import re
from pathlib import Path

import pytest

from tests.agents.clients import MODEL, ClaudeCode
from tests.real_engines import launches, servers
from tests.real_engines.proxy import serving
from tests.real_engines.tiny_model import tiny_sglang

GUIDE = (Path(__file__).parents[2] / "docs/getting-started.md").read_text()
EXPORTS = dict(re.findall(r"\b((?:ANTHROPIC|CLAUDE)_\w+)=(\S+)", GUIDE))
TEMPLATE = Path(__file__).with_name("with_tools.jinja")


def server(role):
    def launch(ports):
        tiny = tiny_sglang(launches.sglang(role, ports), int(EXPORTS["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]))
        return tiny._replace(
            command=[*tiny.command, f"--served-model-name={MODEL}", f"--chat-template={TEMPLATE}"]
        )

    return launch


class AsInTheGuide(ClaudeCode):
    def variables(self):
        return EXPORTS | {"ANTHROPIC_BASE_URL": self.url}


@pytest.mark.timeout(900)
async def test_claude_code_holds_a_conversation_on_sglang(tmp_path, monkeypatch):
    for role in ("prefill", "decode"):
        monkeypatch.setitem(launches.LAUNCHES, f"agent-{role}", server(role))
    log = tmp_path / "pdproxy.log"
    with servers.running("agent-prefill", "agent-decode") as (prefill, decode):
        endpoints = ("--prefill", prefill.url, str(prefill.ports["transfer"]), "--decode", decode.url)
        with serving("--engine=sglang", *endpoints, log=log) as proxy:
            agent = AsInTheGuide(proxy.url, tmp_path)
            runs = [await agent.ask(prompt) for prompt in ("Name three rivers.", "And three more.")]
            servers.wait_until(lambda: log.read_text().count('"/v1/messages"') >= 2, "the log")
    print(log.read_text())
    assert [run.status for run in runs] == [0, 0]
    lines = [json.loads(line) for line in log.read_text().splitlines() if '"/v1/messages"' in line]
    assert {line["status"] for line in lines} == {200}
    first, last = lines[0], lines[-1]
    assert first["prompt_tokens"] + 32_000 > int(EXPORTS["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
    assert last["cached_tokens"] > 0.9 * first["prompt_tokens"]
