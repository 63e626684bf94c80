"""A rig for each handshake, and the requests and readings that the tests share."""

from pathlib import Path

import yaml

from pdproxy.engines import HANDSHAKES
from pdsim.engine import expected_text
from tests.sim.legs import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TOKEN_IDS, body_for
from tests.support.rig import Rig

EXAMPLES = Path(__file__).parents[2] / "config/engines"
DECLARED = {"declared": "vllm", "declared-concurrent": "sglang"}
"""The examples of declared handshakes, and the engines that they describe."""
NAMES = [*(name for name in HANDSHAKES if name not in ("declared", "unsplit")), *DECLARED]


def example(name):
    return yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())


def rig_for(name, folder, sim=None, **options):
    options.setdefault("disaggregate", "always")  # These tests are about the handover.
    rig = Rig(DECLARED.get(name, name), sim={"shared_dir": str(folder)} | (sim or {}), **options)
    if name in DECLARED:
        rig.settings = {key: example(name)[key] for key in ("engine", "handshake")} | rig.settings
    return rig


def paths_of(rig):
    return sorted(rig.pool.handshake.paths)


def request(path, topic="rivers", stream=False, **more):
    """A prompt of several blocks that no other topic starts like."""
    options = (
        {"stream_options": {"include_usage": True}}
        if stream and path in (CHAT, COMPLETIONS, TOKEN_IDS)
        else {}
    )
    return body_for(path, f"{topic} {path} {stream}: " + "Say more. " * 40, stream=stream, **options) | more


def right_text(rig, path, body):
    return expected_text(path, body, dialect=rig.engine, answer_tokens=rig.decode.settings.answer_tokens)


def generations(engine):
    return [each for each in engine.requests if not each.path.startswith("/slots")]


def counts(path, answer):
    """The prompt, cached and output tokens that the client was told."""
    usage = {}
    for payload in [answer.json] if answer.raw.startswith(b"{") else answer.events:
        holder = payload.get("response") or payload.get("message") or payload
        usage |= holder.get("usage") or holder.get("meta_info") or {}
    if path == MESSAGES:
        cached = usage.get("cache_read_input_tokens", 0)
        prompt = usage["input_tokens"] + cached + usage.get("cache_creation_input_tokens", 0)
        return prompt, cached, usage["output_tokens"]
    if path == RESPONSES:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    cached = usage.get("prompt_tokens_details", usage)["cached_tokens"]
    return usage["prompt_tokens"], cached, usage["completion_tokens"]
