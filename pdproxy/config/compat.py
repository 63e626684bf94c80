"""Makes sglang-router's, SMG's and vllm-router's command lines work here."""

from fnmatch import fnmatchcase

_RENAMED = {
    "--prometheus-port": "--admin-port",
    "--prometheus-host": "--admin-host",
    "--service-discovery-port": "--kubernetes-port",
    "--service-discovery-namespace": "--kubernetes-namespace",
    "--worker-urls": "--unsplit",
    "--selector": "--unsplit-selector",
}
_POLICIES = {
    **dict.fromkeys(("cache_aware", "prefix_hash"), "kv_aware"),
    **dict.fromkeys(("random", "passthrough"), "round_robin"),
    **dict.fromkeys(("power_of_two", "least_load", "sticky_least_loaded", "bucket"), "least_tokens"),
    **dict.fromkeys(("consistent_hash", "consistent_hashing", "manual"), "session_hash"),
}
_VALUES = {
    "--prefill-policy": _POLICIES,
    "--decode-policy": _POLICIES,
    "--log-level": {"warn": "warning", "critical": "error"},
}
_CONNECTORS = {"nixl": "vllm", "mooncake": "vllm-mooncake"}
_ENDPOINT_FLAGS = {"--prefill", "--decode", "--prefill-selector", "--decode-selector", "--config"}

_ADVICE = {
    # Each piece of advice, and the flags that get it. The first match counts.
    "use --engine-api-key for the engines' key, and --api-keys for clients' keys": "api-key",
    "use --admin-token": "control-plane-api-keys",
    "use --request-timeout-s": "request-timeout-secs",
    "use --drain-timeout-s": "shutdown-grace-period-secs",
    "use --client-timeout-s": "header-read-timeout-secs stream-body-stall-* idle-connection-*",
    "use --keep-alive-s": "sse-keepalive-secs",
    "use --max-body-bytes": "max-payload-size",
    "use --max-buffered-bytes": "max-buffered-request-bytes",
    "use --max-queued-requests": "queue-size prefill-queue-size",
    "use --max-wait-s": "queue-timeout-secs prefill-queue-timeout-secs pd-admission-wait-secs",
    "use --max-attempts, which counts the first attempt too": "retry-max-retries disable-retries",
    "use --probe-interval-s": "health-check-interval-secs",
    "use --probe-timeout-s": "health-check-timeout-secs",
    "use --silence-timeout-s": "worker-stall-secs worker-wedge-secs",
    "use --cors-origins": "cors-allowed-origins",
    "use --tls-cert-file": "tls-cert-path",
    "use --tls-key-file": "tls-key-path",
    "use --engine-ca-file": "ca-cert-paths",
    "use --otel-url": "enable-trace otlp-traces-endpoint",
    "use --engine": "backend kv-connector-annotation kv-engine-id-annotation",
    "use --ranks, or nothing: ranks are read from the engine": "dp-* intra-node-data-parallel-size",
    "use --config, whose file is read again when it changes": "discovery-*",
    "use --redis-url, through which replicas act as one router": "enable-mesh mesh-* router-selector",
    "set `pools` in a --config file": "enable-igw model-id-from",
    "set `aliases` in a --config file": "model-alias",
    "set `tenants` in a --config file": "rate-limit-* *tenant-* priority-scheduler-*",
    "set `kv_events` in a --config file": "kv-event-* pd-kv-events kv-index",
    "use --shared-store": "kv-penalty-*",
    "not needed: routing weighs cache against load by --ttft-target": (
        "cache-* balance-* spill-* eviction-* max-tree-size block-size prefix-* least-load-* power-of-two-* "
        "selection-* overlap-decay bucket-* router-temperature *load-monitor* *program-scheduling*"
    ),
    "not needed: sessions stick by their usual headers": (
        "max-idle-secs sticky-* assignment-mode routing-key-* kv-aware-session-*"
    ),
    "not needed: requests wait in line until an engine has room": (
        "max-concurrent-requests prefill-max-inflight-* *overload-* job-queue-*"
    ),
    "not needed: engines are probed all the time, and failing ones left out": (
        "health-* disable-health-check cb-* disable-circuit-breaker retry-* *worker-* *unhealthy-workers"
    ),
    "not needed: the engines tokenize and parse": (
        "model model-path *tokenizer* chat-template *parser mm-* multimodal-* rdma-* log-mm-timing"
    ),
    "not needed: the log is JSON lines on stderr": "log-dir log-json",
    "not needed: the request id is `x-request-id`": "request-id-headers",
    "not needed": "mini-lb upstream-* prometheus-duration-buckets jemalloc-* redis-pool-max redis-op-*",
    "pdproxy has no such feature": (
        "*wasm* mcp-* history-* oracle-* postgres-* redis-retention-days schema-config storage-* jwt-* "
        "control-plane-* client-*-path max-background-responses enable-rl rl-* zmq-* epd-* encode* "
        "vllm-discovery-address"
    ),
}

Flags = dict[str, list[str]]


def advice(flag: str) -> str | None:
    """What to do instead of giving one of their flags that has no translation."""
    for text, patterns in _ADVICE.items():
        if any(fnmatchcase(flag[2:], pattern) for pattern in patterns.split()):
            return f"{text}."
    return None


def problems(words: list[str]) -> list[str]:
    """What `translate` has to leave out, although it knows the flag."""
    given, found = dict(_grouped(words)[1]), []
    if "--service-discovery" in given and not any(flag.endswith("selector") for flag in given):
        found.append("--service-discovery: add --prefill-selector and --decode-selector, or --selector")
    if _connector(given) not in _CONNECTORS:
        found.append(f"--kv-connector: choose {' or '.join(_CONNECTORS)}, or use --engine declared")
    return found


def _connector(given: Flags) -> str:
    return "".join(given.get("--kv-connector", ["nixl"])).lower()


def translate(words: list[str]) -> list[str]:
    """A command line with their flags replaced by ours. A flag of ours that is given explicitly wins."""
    command, given = _grouped(words)
    implied = _implied(dict(given))
    return command + [word for flag, values in (*implied.items(), *given) for word in _ours(flag, values)]


def _grouped(words: list[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """The words before the first flag, and each flag with its values."""
    command: list[str] = []
    given: list[tuple[str, list[str]]] = []
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            given.append((flag, [value] if equals else []))
        else:
            (given[-1][1] if given else command).append(word)
    return command, given


def _implied(given: Flags) -> Flags:
    implied: Flags = {}
    if "--policy" in given:
        implied["--prefill-policy"] = implied["--decode-policy"] = given["--policy"]
    if "--service-discovery" in given:
        implied |= {"--kubernetes-port": ["80"], "--kubernetes-namespace": ["*"]}
    if "--vllm-pd-disaggregation" in given or "--kv-connector" in given:
        implied["--engine"] = [_CONNECTORS.get(_connector(given), "vllm")]
    elif "--pd-disaggregation" in given:
        implied["--engine"] = ["sglang"]
    if any(flag in given for flag in ("--pd-disaggregation", "--vllm-pd-disaggregation")):
        given.get("--selector", []).clear()  # Those routers ignore it in this mode.
        if not given.keys() & _ENDPOINT_FLAGS:
            implied["--start-empty"] = []
    return implied


def _ours(flag: str, values: list[str]) -> list[str]:
    if flag in ("--policy", "--kv-connector"):
        return values[1:]
    if flag in ("--pd-disaggregation", "--vllm-pd-disaggregation", "--service-discovery"):
        return values
    if flag in ("--selector", "--worker-urls") and not values:
        return []
    flag = _RENAMED.get(flag, flag)
    values = [_VALUES.get(flag, {}).get(value.lower(), value) for value in values]
    return [f"{flag}={values[0]}"] if len(values) == 1 and values[0].startswith("-") else [flag, *values]
