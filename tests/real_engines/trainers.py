"""What SkyRL sends to vLLM, and slime to SGLang: rollouts to the router, and all else to the engines."""

import json
import subprocess
import urllib.request
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError

from tests.real_engines import install
from tests.real_engines.launches import ADMIN_KEY, MODEL

_AS_ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
_NUDGE = """
import sys, torch
from safetensors.torch import load_file, save_file
tensors = load_file(sys.argv[1])
torch.manual_seed(0)
for name, tensor in tensors.items():
    if "v_proj" in name:
        tensor *= 1 + 0.2 * torch.randn_like(tensor)
save_file(tensors, sys.argv[2], {"format": "pt"})
"""


class Rollout(NamedTuple):
    prompt: list[int]
    output: list[int]
    logprobs: list[float]
    spans: list[dict]
    """Which weights the answer says wrote which tokens."""
    finish: str


def call(url, body=None, headers=None):
    data = b"" if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    with urllib.request.urlopen(request, timeout=300) as reply:
        raw = reply.read()
    return json.loads(raw) if raw.startswith(b"{") else None


def trained(folder: Path, python: Path) -> Path:
    """A copy of the model whose weights give other KV."""
    for each in install.model().glob("*.json"):
        (folder / each.name).symlink_to(each)
    name = "model.safetensors"
    subprocess.run([python, "-c", _NUDGE, install.model() / name, folder / name], check=True)
    return folder


class Trainer:
    def __init__(self):
        self.unflushed = set()
        """The versions under which an engine went on with its running requests' old KV."""

    def flush(self, url, version, headers=None):
        try:
            is_refused = call(url, headers=headers) == {"success": False}
        except HTTPError:
            is_refused = True
        if is_refused:  # Neither engine can while it hands KV over.
            self.unflushed.add(version)


class SkyRl(Trainer):
    pauses = ("keep", "abort", "wait", "keep")
    python = staticmethod(lambda: install.vllm() / "bin/python")

    def roll_out(self, url, prompt, tokens, session):
        sampling = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 1.0, "logprobs": 0}
        body = {"model": MODEL, "token_ids": prompt, "sampling_params": sampling}
        (choice,) = call(f"{url}/inference/v1/generate", body, {"X-Session-ID": session})["choices"]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"] or ()]
        spans = choice["weight_versions"] or []
        return Rollout(prompt, choice["token_ids"], logprobs, spans, choice["finish_reason"])

    def score(self, server, ids):
        """The logprob of each token but the first, from one engine alone."""
        body = {"model": MODEL, "token_ids": ids, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}}
        scores = call(f"{server.url}/inference/v1/generate", body)["prompt_logprobs"]
        return [each[str(token)]["logprob"] for token, each in zip(ids[1:], scores[1:], strict=True)]

    def pause(self, server, mode):
        call(f"{server.url}/pause?mode={mode}&clear_cache=false")

    def abort(self, server):
        call(f"{server.url}/abort_requests", {})

    def load(self, server, folder, version):
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        call(f"{server.url}/collective_rpc", reload)
        call(f"{server.url}/update_weight_version", {"new_version": version})
        self.flush(f"{server.url}/reset_prefix_cache?reset_running_requests=true", version)

    def resume(self, server):
        call(f"{server.url}/resume")


class Slime(Trainer):
    pauses = ("retract", "abort")
    python = staticmethod(lambda: install.sglang() / "bin/python")

    def roll_out(self, url, prompt, tokens, session):
        sampling = {"max_new_tokens": tokens, "ignore_eos": True, "temperature": 1.0}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        meta = call(f"{url}/generate", body, {"X-SMG-Routing-Key": session})["meta_info"]
        scored = meta.get("output_token_logprobs") or []
        output, logprobs = [each[1] for each in scored], [each[0] for each in scored]
        spans = meta.get("weight_versions") or []
        return Rollout(prompt, output, logprobs, spans, meta["finish_reason"]["type"])

    def score(self, server, ids):
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        meta = call(f"{server.url}/generate", body | {"logprob_start_len": 0})["meta_info"]
        return [each[0] for each in meta["input_token_logprobs"][1:]]

    def pause(self, server, mode):
        call(f"{server.url}/pause_generation", {"mode": mode}, _AS_ADMIN)

    def abort(self, server):
        call(f"{server.url}/abort_request", {"abort_all": True}, _AS_ADMIN)

    def load(self, server, folder, version):
        body = {"model_path": str(folder), "weight_version": version, "flush_cache": False}
        call(f"{server.url}/update_weights_from_disk", body, _AS_ADMIN)
        self.flush(f"{server.url}/flush_cache", version, _AS_ADMIN)

    def resume(self, server):
        call(f"{server.url}/continue_generation", {}, _AS_ADMIN)
