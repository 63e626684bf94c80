"""Starts a fleet of real vLLM servers, and reads their counters."""

import asyncio
import json
import os
import shutil
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from bench.agentx.fleets import BATCH_TOKENS, CONTEXT_TOKENS, PAGE_TOKENS, Fleet, Timing
from pdsim.launch import LOOPBACK, LaunchError
from tests.real_engines import install
from tests.real_engines.launches import LOCAL_AND_QUIET, MODEL
from tests.real_engines.servers import answers, free_ports

IN_VLLM = Path(__file__).with_name("in_vllm")
WIDTH = 32
KV_BYTES_PER_TOKEN = 2 * 2 * WIDTH  # A key and a value in bfloat16, for one head in one layer.
START_TIMEOUT_S = 900
FASTOKENS_VERSION = "0.3.5"


@dataclass(frozen=True)
class Server:
    role: str
    port: int
    transfer_port: int
    timing: Timing
    peer_port: int | None = None

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"


def fastokens() -> Path:
    """A folder for PYTHONPATH. This tokenizer, an option of vLLM's, takes a sixth of the usual one's CPU."""

    def build(folder: Path) -> None:
        package = f"fastokens=={FASTOKENS_VERSION}"
        install.run(
            sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder, package
        )

    return install.cached(f"fastokens-{FASTOKENS_VERSION}", build)


def model() -> Path:
    return install.cached("timed-model", _build_model)


def _build_model(folder: Path) -> None:
    """A real tokenizer and chat template on a model with no weights, whose KV is cheap to move."""
    shutil.copytree(install.model(), folder, ignore=shutil.ignore_patterns("*.safetensors", "complete", ".*"))
    ones = dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 1)
    widths = dict.fromkeys(("hidden_size", "intermediate_size", "head_dim"), WIDTH)
    edits = {
        "config.json": ones | widths | {"max_position_embeddings": 2**18},
        "tokenizer_config.json": {"model_max_length": 2**18},
    }
    for name, fields in edits.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))


def _transfer(server: Server) -> dict:
    role = "kv_producer" if server.role == "prefill" else "kv_consumer"
    nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    if not server.timing.host_tokens:
        return nixl
    tier = {"spec_module_path": "timed", "spec_name": "HostTier"}
    tier["cpu_bytes_to_use"] = server.timing.host_tokens * KV_BYTES_PER_TOKEN
    if server.peer_port:
        tier["secondary_tiers"] = [{"type": "p2p", "host": LOOPBACK, "port": server.peer_port}]
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": tier,
    }
    return nixl | {
        "kv_connector": "MultiConnector",
        "kv_connector_extra_config": {"connectors": [nixl, offloading]},
    }


def _launch(server: Server, folder: Path) -> tuple[list[str], dict[str, str], str]:
    flags = f"""
        --served-model-name {MODEL} --host {LOOPBACK} --port {server.port} --enable-prompt-tokens-details
        --worker-cls timed.TimedWorker --load-format dummy --dtype bfloat16 --enforce-eager
        --max-model-len {CONTEXT_TOKENS} --max-num-batched-tokens {BATCH_TOKENS} --block-size {PAGE_TOKENS}
        --max-num-seqs {server.timing.max_requests} --disable-uvicorn-access-log
        --kv-cache-memory-bytes {server.timing.kv_tokens * KV_BYTES_PER_TOKEN}
    """
    environment = {
        "TIMED_HARDWARE": json.dumps(asdict(server.timing)),
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(server.transfer_port),
    }
    arguments = [str(model()), *flags.split(), "--kv-transfer-config", json.dumps(_transfer(server))]
    return arguments, environment, str(folder / f"{server.role}-{server.port}.log")


@asynccontextmanager
async def started(fleet: Fleet, folder: Path) -> AsyncIterator[list[Server]]:
    """Their logs go to `folder`."""
    peer_ports = free_ports(len(fleet.prefills)) if fleet.peer_tiers else [None] * len(fleet.prefills)
    servers = [
        Server("prefill", *free_ports(2), *each) for each in zip(fleet.prefills, peer_ports, strict=True)
    ]
    servers += [Server("decode", *free_ports(2), each) for each in fleet.decodes]
    environment = os.environ | LOCAL_AND_QUIET
    environment |= {
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": str(fastokens()),
        "VLLM_CACHE_ROOT": str(install.CACHE / "scratch/vllm"),
        "VLLM_CHAT_TEMPLATE_RENDER_TIMEOUT": "0",  # On a busy machine it would fail a burst of requests.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": LOOPBACK,
        "VLLM_USE_FASTOKENS": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "0",
    }
    # vLLM is installed uncompiled, and without its bytecode every start would take minutes.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = (
        install.vllm() / "bin/python",
        IN_VLLM / "serve.py",
        json.dumps([_launch(each, folder) for each in servers]),
    )
    with (folder / "vllm.log").open("w") as log:
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not all(answers(f"{each.url}/health") for each in servers):
            if process.returncode is not None or time.monotonic() > deadline:
                raise LaunchError(f"vLLM did not start; its logs are in {folder}")
            await asyncio.sleep(0.5)
        yield servers
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def counters(servers: list[Server]) -> Counter[tuple[str, str]]:
    """Each metric's sum over the servers of a role. Prompt tokens are also named by their source."""
    sums: Counter[tuple[str, str]] = Counter()
    async with aiohttp.ClientSession(raise_for_status=True) as client:
        for server in servers:
            async with client.get(f"{server.url}/metrics") as response:
                text = await response.text()
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    if sample.name.endswith(("_total", "_sum", "_count")):
                        name = sample.labels.get("source") or sample.name.removeprefix("vllm:")
                        sums[server.role, name] += sample.value
    return sums
