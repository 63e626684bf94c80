"""The real clients, each set up as docs/clients.md says, with an environment and a home folder of its own."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

from tests.agents import install
from tests.agents.model import calls

MODEL = "coder"
KEY = "test-key"
_RUN_TIMEOUT_S = 120


class Run(NamedTuple):
    status: int
    output: str


class Agent:
    def __init__(self, url, folder):
        self.url = url
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        self._turns = 0

    async def ask(self, prompt):
        """One turn of the user's. Later turns continue the same conversation."""
        command = self.command(prompt, resume=self._turns > 0)
        self._turns += 1
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(self.home), "TMPDIR": str(self.home)}
        log = self.home / "output.txt"
        with log.open("w") as output:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=self.work,
                env=environment | {"PWD": str(self.work), "PROXY_KEY": KEY} | self.variables(),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            await asyncio.wait_for(process.wait(), _RUN_TIMEOUT_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(log.read_text())
        return Run(process.returncode, log.read_text())

    def variables(self):
        return {}


class ClaudeCode(Agent):
    def command(self, prompt, resume):
        options = ["--permission-mode", "default", "--allowedTools", "Bash,Agent"]
        return [install.claude_code(), "-p", prompt, *options, *["--continue"] * resume]

    def variables(self):
        tiers = {f"ANTHROPIC_DEFAULT_{tier}_MODEL": MODEL for tier in ("OPUS", "SONNET", "HAIKU")}
        return tiers | {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_MODEL": MODEL,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "200000",
            "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        }

    def shell(self, command):
        return calls("Bash", command=command, description="Run it")

    def delegate(self, task):
        return calls(
            "Agent", description="Help", prompt=task, subagent_type="general-purpose", run_in_background=False
        )


class OpenCode(Agent):
    def command(self, prompt, resume):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "{env:PROXY_KEY}"},
            "models": {MODEL: {"limit": {"context": 200000, "output": 32000}}},
        }
        config = {"model": f"pdproxy/{MODEL}", "provider": {"pdproxy": provider}}
        (self.work / "opencode.json").write_text(json.dumps(config))
        # With a title given, it sends no request of its own to make one.
        return [install.opencode(), "run", "--title", "Test", *["--continue"] * resume, prompt]

    def variables(self):
        return {"OPENCODE_DISABLE_MODELS_FETCH": "1", "OPENCODE_DISABLE_AUTOUPDATE": "1"}

    def shell(self, command):
        return calls("bash", command=command, description="Run it")

    def delegate(self, task):
        return calls("task", description="Help", prompt=task, subagent_type="general")


class Codex(Agent):
    provider_options = ""

    def command(self, prompt, resume):
        (self.home / ".codex").mkdir(exist_ok=True)
        (self.home / ".codex/config.toml").write_text(f"""
            model = "{MODEL}"
            model_provider = "pdproxy"
            model_context_window = 200000
            sandbox_mode = "workspace-write"

            [model_providers.pdproxy]
            name = "pdproxy"
            base_url = "{self.url}/v1"
            env_key = "PROXY_KEY"
            wire_api = "responses"
            {self.provider_options}
        """)
        return [install.codex(), "exec", "--skip-git-repo-check", *["resume", "--last"] * resume, prompt]

    def shell(self, command):
        return calls("exec_command", cmd=command)

    def delegate(self, task):
        return calls("spawn_agent", "multi_agent_v1", message=task)

    def wait_for_helper(self, prompt):
        return calls("wait_agent", "multi_agent_v1", targets=re.findall(r'"agent_id":"([^"]+)"', prompt))


class AgentsSdk(Agent):
    def command(self, prompt, resume):
        return [install.agents_sdk(), Path(__file__).with_name("sdk_program.py"), prompt]

    def variables(self):
        return {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": KEY, "OPENAI_DEFAULT_MODEL": MODEL}

    def shell(self, command):
        return calls("shell", command=command)

    def delegate(self, task):
        return calls("helper", input=task)


class VercelSdk(AgentsSdk):
    def command(self, prompt, resume):
        """Each line of the prompt is a turn."""
        (self.work / "node_modules").symlink_to(install.vercel_sdk())
        program = shutil.copy(Path(__file__).with_name("vercel_program.mjs"), self.work)
        return [shutil.which("node"), program, *prompt.splitlines()]
