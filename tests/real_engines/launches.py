"""The command line and environment of each named server. None can be reached from another machine."""

import json
import shlex
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.real_engines import install

MODEL = "smol"
ADMIN_KEY = "for-the-trainer"
CONTEXT_TOKENS = 4096
VLLM_BLOCK_TOKENS = 32
VLLM_CACHE_TOKENS = 5824
KV_BYTES_PER_TOKEN = 46_080
LLAMACPP_SLOTS = 2
STORE_PORT = 50051  # free, since the store has a network namespace of its own
TEMPLATE = Path(__file__).with_name("reasoning.jinja")
IN_VLLM = Path(__file__).parents[2] / "bench/agentx/in_vllm"
# The model reasons only if a request asks for it. This tool parser holds a forced call to its schema.
PARSERS = """
    --tool-call-parser pythonic
    --reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'
"""
PORT_NAMES = ("http", "transfer", "events", "replay", "peer")

Ports = dict[str, int]

LOCAL_AND_QUIET = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Launch(NamedTuple):
    command: list[str]
    environment: dict[str, str]
    ready_path: str = "/v1/models"


def kv_events(ports: Ports, **more: object) -> str:
    addresses = {"endpoint": ports["events"], "replay_endpoint": ports["replay"]}
    return json.dumps(
        {"publisher": "zmq", **{k: f"tcp://127.0.0.1:{v}" for k, v in addresses.items()}, **more}
    )


def vllm(connector: str, role: str, ports: Ports, **extra_config: object) -> Launch:
    transfer = {
        "kv_connector": connector,
        "kv_role": role,
        "kv_buffer_device": "cpu",
        "kv_connector_extra_config": extra_config,
    }
    flags = f"""
        --served-model-name {MODEL} --host 127.0.0.1 --port {ports["http"]} --dtype float32 --enforce-eager
        --max-model-len {CONTEXT_TOKENS} --max-num-seqs 8 --block-size {VLLM_BLOCK_TOKENS}
        --kv-cache-memory-bytes {VLLM_CACHE_TOKENS * KV_BYTES_PER_TOKEN} --enable-prompt-tokens-details
        --chat-template '{TEMPLATE}' --trust-request-chat-template --enable-auto-tool-choice {PARSERS}
        --kv-transfer-config '{json.dumps(transfer)}'
        --kv-events-config '{kv_events(ports, enable_kv_cache_events=True)}'
    """
    environment = {
        "VLLM_CACHE_ROOT": str(install.CACHE / "scratch/vllm"),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(ports["transfer"]),
        "VLLM_SERVER_DEV_MODE": "1",  # for /reset_prefix_cache
    }
    command = [str(install.vllm() / "bin/vllm"), "serve", str(install.model()), *shlex.split(flags)]
    return Launch(command, LOCAL_AND_QUIET | environment)


def with_render_routes(ports: Ports, role: str = "kv_producer") -> Launch:
    """The other vLLM prefill servers lack them, so that both ways of slicing are tested."""
    launch = vllm("NixlConnector", role, ports)
    return launch._replace(command=[*launch.command, "--enable-scale-out"])


def vllm_peer(role: str, ports: Ports) -> Launch:
    """With a tier in host memory, from which other servers can pull."""
    tier = {
        "spec_module_path": "timed",  # vLLM's own TieringOffloadingSpec needs a GPU for its copies.
        "spec_name": "HostTier",
        "cpu_bytes_to_use": 2 * VLLM_CACHE_TOKENS * KV_BYTES_PER_TOKEN,
        "secondary_tiers": [{"type": "p2p", "host": "127.0.0.1", "port": ports["peer"]}],
    }
    connectors = [
        {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"},
        {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": tier},
    ]
    launch = vllm("MultiConnector", "kv_both", ports, connectors=connectors)
    return launch._replace(
        environment=launch.environment | {"PYTHONHASHSEED": "0", "PYTHONPATH": str(IN_VLLM)}
    )


def vllm_deepseek(ports: Ports) -> Launch:
    """One server with no connector, whose prompts are built by DeepSeek's renderer instead of a template."""
    launch = vllm("", "", ports)
    at = launch.command.index("--kv-transfer-config")
    launch.command[at : at + 2] = ["--tokenizer-mode", "deepseek_v32"]
    return launch


def sglang(mode: str, ports: Ports, backend: str = "nixl") -> Launch:
    flags = f"""
        --served-model-name {MODEL} --host 127.0.0.1 --port {ports["http"]} --dtype float32 --device cpu
        --attention-backend torch_native --sampling-backend pytorch --grammar-backend xgrammar
        --constrained-json-disable-any-whitespace {PARSERS}
        --disable-overlap-schedule --skip-server-warmup --sleep-on-idle
        --context-length {CONTEXT_TOKENS} --max-total-tokens {2 * CONTEXT_TOKENS} --max-running-requests 8
        --enable-cache-report --enable-metrics --chat-template '{TEMPLATE}'
        --disaggregation-mode {mode} --disaggregation-transfer-backend {backend}
        --disaggregation-bootstrap-port {ports["transfer"]}
    """
    if mode == "prefill":
        flags += f"--kv-events-config '{kv_events(ports, bind=True)}'"
    if mode == "decode":
        flags += "--disaggregation-decode-retraction-backup none"  # the default calls CUDA
    environment = {
        "SGLANG_CACHE_DIR": str(install.CACHE / "scratch/sglang"),
        "SGLANG_CPU_OMP_THREADS_BIND": "0",
        "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "30",
        # A stopped decode holds up the others that prefill has put in its queue, by their ports.
        "SGLANG_DISAGGREGATION_QUEUE_SIZE": "61",
        "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "30",
        # The default is a torch TCPStore, which listens on every interface whatever --host says.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tempfile.mkdtemp(prefix='sglang-')}/ranks",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_USE_CPU_ENGINE": "1",
    }
    python = str(install.sglang() / "bin/python")
    command = [
        python,
        "-m",
        "sglang.launch_server",
        "--model-path",
        str(install.model()),
        *shlex.split(flags),
    ]
    return Launch(command, LOCAL_AND_QUIET | environment)


def sglang_for_trainer(mode: str, ports: Ports) -> Launch:
    """Without an admin key, SGLang refuses pauses and new weights."""
    launch = sglang(mode, ports)
    flags = ["--admin-api-key", ADMIN_KEY, "--enable-session-radix-cache"]
    return launch._replace(command=[*launch.command, *flags])


def llamacpp(ports: Ports) -> Launch:
    slots = install.CACHE / "scratch/slots"
    slots.mkdir(parents=True, exist_ok=True)
    flags = f"""
        --alias {MODEL} --host 127.0.0.1 --port {ports["http"]} --threads 1 --parallel {LLAMACPP_SLOTS}
        --ctx-size {LLAMACPP_SLOTS * CONTEXT_TOKENS} --cache-ram 0 --metrics --no-webui --offline
    """
    paths = ["--model", str(install.gguf()), "--slot-save-path", str(slots)]
    return Launch([str(install.llamacpp() / "bin/llama-server"), *paths, *shlex.split(flags)], {})


def with_mooncake(launch: Launch, **environment: str) -> Launch:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Mooncake listens on every interface: run it in a network namespace (unshare -rn)")
    environment |= {"PYTHONPATH": str(install.mooncake()), "MC_FORCE_TCP": "1"}
    return launch._replace(environment=launch.environment | environment)


def vllm_mooncake(role: str, ports: Ports) -> Launch:
    launch = vllm("MooncakeConnector", role, ports, mooncake_protocol="tcp")
    return with_mooncake(launch, VLLM_MOONCAKE_BOOTSTRAP_PORT=str(ports["transfer"]))


def sglang_mooncake(mode: str, ports: Ports) -> Launch:
    return with_mooncake(sglang(mode, ports, backend="mooncake_tcp"))


def store_master(ports: Ports) -> Launch:
    master = str(install.mooncake() / "mooncake/mooncake_master")
    command = [master, f"--rpc_port={STORE_PORT}", f"--metrics_port={ports['http']}"]
    return with_mooncake(Launch(command, {}, ready_path="/metrics"))


def vllm_store(ports: Ports) -> Launch:
    config = Path(tempfile.mkdtemp(prefix="mooncake-")) / "store.json"
    store = {"master_server_address": f"127.0.0.1:{STORE_PORT}", "metadata_server": "P2PHANDSHAKE"}
    sizes = {"global_segment_size": 256 << 20, "local_buffer_size": 64 << 20}
    config.write_text(json.dumps({"protocol": "tcp", **store, **sizes}))
    launch = vllm("MooncakeStoreConnector", "kv_both", ports, lookup_rpc_port=ports["transfer"])
    return with_mooncake(launch, MOONCAKE_CONFIG_PATH=str(config))


LAUNCHES: dict[str, Callable[[Ports], Launch]] = {
    "vllm-prefill": with_render_routes,
    "vllm-decode": partial(vllm, "NixlConnector", "kv_consumer"),
    "vllm-doomed": partial(vllm, "NixlConnector", "kv_consumer"),
    "peer-prefill-1": partial(vllm_peer, "kv_producer"),
    "peer-prefill-2": partial(vllm_peer, "kv_producer"),
    "vllm-deepseek": vllm_deepseek,
    "sglang-prefill": partial(sglang, "prefill"),
    "sglang-decode": partial(sglang, "decode"),
    "sglang-spare": partial(sglang, "decode"),
    "sglang-unsplit": partial(sglang, "null"),
    "vllm-trained-prefill": with_render_routes,
    "vllm-trained-decode": partial(with_render_routes, role="kv_consumer"),
    "sglang-trained-prefill": partial(sglang_for_trainer, "prefill"),
    "sglang-trained-decode": partial(sglang_for_trainer, "decode"),
    "push-prefill": partial(vllm, "NixlPushConnector", "kv_producer"),
    "push-decode": partial(vllm, "NixlPushConnector", "kv_consumer"),
    "llamacpp-prefill": llamacpp,
    "llamacpp-decode": llamacpp,
    "llamacpp-unsplit": llamacpp,
    "mooncake-prefill": partial(vllm_mooncake, "kv_producer"),
    "mooncake-decode": partial(vllm_mooncake, "kv_consumer"),
    "sglang-mooncake-prefill": partial(sglang_mooncake, "prefill"),
    "sglang-mooncake-decode": partial(sglang_mooncake, "decode"),
    "sglang-mooncake-unsplit": partial(sglang_mooncake, "null"),
    "store-master": store_master,
    "store-prefill": vllm_store,
    "store-decode": vllm_store,
}
