"""Checks one server: whether it answers, and whether it is what its entry in the settings says."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pdproxy.apis.events import Json
from pdproxy.check.findings import Finding, fail, ok, warn
from pdproxy.common.words import some
from pdproxy.engines.vllm_facts import HAS_OFFLOADING_FLAG, RANK_NAMES
from pdproxy.fleet.endpoint import Endpoint
from pdproxy.fleet.health import State
from pdproxy.fleet.pool import Pool

_MAKERS = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp"}
"""By `owned_by` in /v1/models, which is also how their handshakes' names begin."""
_VLLM_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_VLLM_HANDSHAKES = {
    "NixlConnector": "vllm",
    "NixlPushConnector": "vllm-push",
    "MooncakeConnector": "vllm-mooncake",
    "MooncakeStoreConnector": "vllm-store",
}
_ROLES_NEED_NO_CHECK = ("llamacpp", "vllm-store", "vllm-mooncake")
"""With the first two, any server can take either role. With Mooncake, a request fails on swapped roles."""
_CURES = {
    # A word in the health check's error, and the fix for it.
    "engine_api_key": "Set engine_api_key, or PDPROXY_ENGINE_API_KEY, to the engine's key.",
    "bootstrap_port": "Put the engine's bootstrap port after its URL, and let this machine reach that port.",
    "CERTIFICATE": "Set engine_ca_file to the CA of the engine's certificate, and use a name that it lists.",
    "SSL": "Use http:// in its URL, unless the engine really serves TLS.",
    "cannot connect": "Check the host and port, and that the engine has started and listens on that address.",
    "timed out": "Check that no firewall drops the traffic, and that the engine has finished starting.",
    "answered 404": "Give the engine's own address, such as http://host:8000, with no route after it.",
    "answered 5": "Wait for the engine to finish starting, or read its log.",
}
_ANY_CURE = "Check that the URL is the engine's HTTP port, with the right one of http:// and https://."

Complaint = tuple[str, str]
"""What is wrong, and its fix."""


async def vllm_config(pool: Pool, endpoint: Endpoint) -> Json:
    """Empty unless it is vLLM with VLLM_SERVER_DEV_MODE=1. The call is costly, so it is made only once."""
    if endpoint.server.health.state is not State.UP or not pool.settings.engine.startswith("vllm"):
        return {}
    info = await endpoint.server.routes.get_json("/server_info?config_format=json")
    config = info.get("vllm_config") if isinstance(info, dict) else None
    return config if isinstance(config, dict) else {}


async def examine(pool: Pool, endpoint: Endpoint, vllm: Json) -> Finding:
    server = endpoint.server
    subject = f"{endpoint.role_name} {server.url}"
    if server.health.state is not State.UP:
        problem = server.health.problem or "it has not answered"
        return fail(subject, f"{problem}.", next((_CURES[w] for w in _CURES if w in problem), _ANY_CURE))
    if complaint := await _complaint(pool, endpoint, vllm):
        return fail(subject, *complaint)
    facts = [
        f"serves {', '.join(server.models)}" if server.models else "lists no models",
        server.facts.capacity_tokens and f"KV for {server.facts.capacity_tokens:,} tokens",
        server.facts.host_capacity_tokens and f"{server.facts.host_capacity_tokens:,} in host memory",
        server.facts.shared_store and "a shared store",
        len(server.endpoints) > 1 and f"{len(server.endpoints)} ranks",
    ]
    return ok(subject, "; ".join(fact for fact in facts if fact) + ".")


def unpinned_ranks(pool: Pool, endpoints: Sequence[Endpoint]) -> list[Finding]:
    """Servers on which vLLM, and not routing, may choose a request's data-parallel rank."""
    if not pool.settings.engine.startswith("vllm"):
        return []
    return [*_unseen_ranks(pool, endpoints), *_ranks_on_responses(pool, endpoints)]


def _unseen_ranks(pool: Pool, endpoints: Sequence[Endpoint]) -> Iterator[Finding]:
    names = {each: each.facts.details.get(RANK_NAMES, ()) for each in endpoints}
    silent = [each for each in endpoints if not names[each] and each.rank is None]
    if urls := [each.server.url for each in silent if not (each.settings.ranks or pool.settings.ranks)]:
        text = "its metrics list no ranks. If it has several, requests will often miss their cache."
        yield warn(some(urls), text, "Restart it without --disable-log-stats, or set `ranks`.")
    if urls := [each.server.url for each in endpoints if each.rank is not None and None in names[each]]:
        text = "its ranks do not start at 0, and its frontend is unknown, so requests cannot name a rank."
        yield warn(some(urls), text, "Let pdproxy read its /metrics unchanged, or give each rank a port.")


def _ranks_on_responses(pool: Pool, endpoints: Sequence[Endpoint]) -> list[Finding]:
    """Before 0.33, vLLM's Responses route ignores the header that names a rank."""
    ranked = [each for each in endpoints if len(each.server.endpoints) > 1]
    urls = [each.server.url for each in ranked if _is_before_0_33(each.version.engine)]
    if not urls:
        return []
    harm = "miss their cache" + (", or hang" if pool.settings.engine == "vllm-mooncake" else "")
    text = f"this vLLM chooses the rank of a Responses request itself, so such requests may {harm}."
    return [warn(some(urls), text, "Upgrade to vLLM 0.33 or later, or give each rank a port of its own.")]


def _is_before_0_33(version: str) -> bool:
    minor = re.match(r"0\.(\d{1,3})\.", version)
    return minor is not None and int(minor[1]) < 33


def unverified_roles(pool: Pool, vllm_configs: Mapping[Endpoint, Json]) -> list[Finding]:
    """A pair with swapped roles may answer correctly, though each server is tuned for the other's work."""
    if pool.unsplit or not pool.handshake.serves_whole or pool.settings.engine in _ROLES_NEED_NO_CHECK:
        return []
    urls = [each.server.url for each, config in vllm_configs.items() if not _states_role(config)]
    if not urls:
        return []
    text = f"they could not be verified on {some(urls)}, and a pair with swapped roles may still answer."
    return [
        warn("roles", text, "Compare each server's launch command with the role under which it is listed.")
    ]


def _states_role(vllm: Json) -> bool:
    transfer = vllm.get("kv_transfer_config")
    return isinstance(transfer, dict) and str(transfer.get("kv_role")) in _VLLM_ROLES


async def _complaint(pool: Pool, endpoint: Endpoint, vllm: Json) -> Complaint | None:
    engine, ask = pool.settings.engine, endpoint.server.routes.get_json
    maker = next((str(model.get("owned_by")) for model in endpoint.models.values()), "")
    expected = engine.partition("-")[0]
    if maker in _MAKERS and expected in _MAKERS and maker != expected:
        return f"this is {_MAKERS[maker]}, but the pool's engine is {engine}.", f"Use --engine {maker}."
    if "sglang" in (maker, expected):
        return _about_sglang(await ask("/server_info"), endpoint)
    return _about_vllm(vllm, endpoint, engine)


def _about_sglang(info: Any, endpoint: Endpoint) -> Complaint | None:
    if not isinstance(info, dict) or "disaggregation_mode" not in info:
        return None
    mode, role = info["disaggregation_mode"], endpoint.role_name
    actual = mode if mode in ("prefill", "decode") else "unsplit"
    if actual != role:
        flag = "without --disaggregation-mode" if role == "unsplit" else f"with --disaggregation-mode {role}"
        return f"it was started for the role {actual}.", f"List it under --{actual}, or restart it {flag}."
    given, real = endpoint.settings.bootstrap_port, endpoint.facts.bootstrap_port
    if role == "prefill" and given and real and given != real:
        fix = (
            f"Use --prefill {endpoint.server.url} {real}, or leave the port out and pdproxy will ask for it."
        )
        return f"its bootstrap port is {real}, not {given}.", fix
    return None


def _about_vllm(config: Json, endpoint: Endpoint, engine: str) -> Complaint | None:
    if endpoint.facts.details.get(HAS_OFFLOADING_FLAG) and engine != "vllm-store":
        fix = (
            "Remove that flag. For a host tier, use a MultiConnector over the transfer connector and "
            "OffloadingConnector. docs/engines.md has the config."
        )
        return "--kv-offloading-size has replaced its transfer connector, so no KV can move.", fix
    if "kv_transfer_config" not in config:
        return None
    transfer, role = config["kv_transfer_config"], endpoint.role_name
    if not isinstance(transfer, dict):
        return "it has no KV connector.", "Restart it with --kv-transfer-config, or list it under --unsplit."
    connector, kv_role = str(transfer.get("kv_connector")), str(transfer.get("kv_role"))
    if (needed := _VLLM_HANDSHAKES.get(connector, engine)) != engine:
        return f"it runs {connector}, but the pool's engine is {engine}.", f"Use --engine {needed}."
    if (actual := _VLLM_ROLES.get(kv_role, role)) != role:
        fix = f"List it under --{actual}, or restart it with the other kv_role."
        return f"it was started for the role {actual} ({kv_role}).", fix
    return None
