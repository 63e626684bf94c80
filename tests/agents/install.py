"""Install pinned versions of the coding agents, the SDKs and SGLang into a cache outside the checkout."""

import platform
import shutil

from tests.real_engines.install import Venv, cached, model, run, sglang

CLAUDE_CODE_VERSION = "2.1.358"
CODEX_VERSION = "0.177.3"
OPENCODE_VERSION = "1.19.5"
AGENTS_SDK_VERSION = "0.28.0"
VERCEL_SDK_VERSION = "6.0.347"
VERCEL_OPENAI_VERSION = "3.0.141"

_CPU = "arm64" if platform.machine() == "aarch64" else "x64"


def _npm(name, package, version, *more):
    """Install scripts are skipped, so no code of an agent runs while the network is there."""

    def build(folder):
        if not shutil.which("npm"):
            raise SystemExit("make test-agents needs npm; install Node.js first")
        options = ("--ignore-scripts", "--no-audit", "--no-fund")
        run("npm", "install", "--prefix", folder, *options, f"{package}@{version}", *more)

    return cached(f"{name}-{version}", build) / "node_modules"


def claude_code():
    modules = _npm("claude-code", "@anthropic-ai/claude-code", CLAUDE_CODE_VERSION)
    return modules / f"@anthropic-ai/claude-code-linux-{_CPU}/claude"


def codex():
    return next(
        _npm("codex", "@openai/codex", CODEX_VERSION).glob(f"@openai/codex-linux-{_CPU}/vendor/*/bin/codex")
    )


def opencode():
    return _npm("opencode", "opencode-ai", OPENCODE_VERSION) / f"opencode-linux-{_CPU}/bin/opencode"


def agents_sdk():
    """The Python of a virtual environment that has it."""
    requirement = f"openai-agents=={AGENTS_SDK_VERSION}"
    return (
        cached(f"agents-sdk-{AGENTS_SDK_VERSION}", lambda to: Venv(to).install("--compile", requirement))
        / "bin/python"
    )


def vercel_sdk():
    """The `node_modules` that has it."""
    return _npm("vercel-ai", "ai", VERCEL_SDK_VERSION, f"@ai-sdk/openai@{VERCEL_OPENAI_VERSION}")


if __name__ == "__main__":
    for install in (claude_code, codex, opencode, agents_sdk, vercel_sdk, model, sglang):
        install()
