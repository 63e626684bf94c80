"""The command line and environment of each named server. All of them listen on loopback only."""

import json
import shlex
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tests.real_engines import install

MODEL = "smol"
CONTEXT_TOKENS = 2048
VLLM_BLOCK_TOKENS = 32
PORT_NAMES = ("http", "transfer", "events", "replay")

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


def kv_events(ports: Ports, **more: object) -> str:
    addresses = {"endpoint": ports["events"], "replay_endpoint": ports["replay"]}
    return json.dumps(
        {"publisher": "zmq", **{k: f"tcp://127.0.0.1:{v}" for k, v in addresses.items()}, **more}
    )


def vllm(connector: str, role: str, ports: Ports) -> Launch:
    transfer = {"kv_connector": connector, "kv_role": role, "kv_buffer_device": "cpu"}
    flags = f"""
        --served-model-name {MODEL} --host 127.0.0.1 --port {ports["http"]} --dtype float32 --enforce-eager
        --max-model-len {CONTEXT_TOKENS} --max-num-seqs 8 --block-size {VLLM_BLOCK_TOKENS}
        --kv-cache-memory-bytes {256 << 20} --enable-prompt-tokens-details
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


def sglang(mode: str, ports: Ports) -> Launch:
    flags = f"""
        --served-model-name {MODEL} --host 127.0.0.1 --port {ports["http"]} --dtype float32 --device cpu
        --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
        --disable-overlap-schedule --skip-server-warmup --sleep-on-idle
        --context-length {CONTEXT_TOKENS} --max-total-tokens 4096 --max-running-requests 8
        --enable-cache-report --enable-metrics
        --disaggregation-mode {mode} --disaggregation-transfer-backend nixl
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


LAUNCHES: dict[str, Callable[[Ports], Launch]] = {
    "vllm-prefill": partial(vllm, "NixlConnector", "kv_producer"),
    "vllm-decode": partial(vllm, "NixlConnector", "kv_consumer"),
    "vllm-doomed": partial(vllm, "NixlConnector", "kv_consumer"),
    "sglang-prefill": partial(sglang, "prefill"),
    "sglang-decode": partial(sglang, "decode"),
    "sglang-unsplit": partial(sglang, "null"),
}
