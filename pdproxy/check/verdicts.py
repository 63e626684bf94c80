"""What a trial request shows: why it failed, whether KV moved, whether the cache is reported."""

from yarl import URL

from pdproxy.check.findings import Finding, fail, ok, warn
from pdproxy.check.trial import Trial
from pdproxy.fleet.pool import Pool
from pdproxy.flow.failure import error_message
from pdproxy.front.settings import is_loopback

_QUOTED_CHARACTERS = 300
_CONNECTOR_FIX = (
    "Start both engines with their KV connector (on vLLM, --kv-transfer-config), and choose the --engine "
    "that drives it."
)
_TRANSFER_FIXES = {
    "vllm": "Set VLLM_NIXL_SIDE_CHANNEL_HOST on prefill to an address that decode can reach.",
    "vllm-push": "Set VLLM_NIXL_SIDE_CHANNEL_HOST on each engine to an address that the other can reach.",
    "vllm-mooncake": "Let decode reach prefill's bootstrap port and its transfer ports.",
    "vllm-store": "Point both engines at the same store, with the same block size and hash seed.",
    "sglang": "Let decode reach prefill's bootstrap port, and give both the same transfer backend.",
    "llamacpp": "Start both servers with --slot-save-path, on one folder that they share.",
}
_CACHE_FLAGS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}


def on_failure(trial: Trial, pool: Pool) -> Finding | None:
    return _on_mismatch(trial) or _on_error(trial, pool) or _on_detour(trial, pool)


def _on_mismatch(trial: Trial) -> Finding | None:
    if "prompt_mismatch" not in trial.report.anomalies or trial.prefill is None:
        return None
    counts = " and ".join(str(trial.own_usage(each).prompt) for each in (trial.prefill, trial.decode))
    text = f"they count {counts} tokens in the same prompt, so they cannot be paired."
    return fail(_subject(trial), text, "Start both with the same model, tokenizer and chat template.")


def _on_error(trial: Trial, pool: Pool) -> Finding | None:
    refusal, report, fix = trial.refusal, trial.report, _transfer_fix(trial, pool)
    if found := trial.engine_error():
        endpoint, exchange = found
        text = f"{endpoint.role_name} answered {exchange.status}: {_quoted(exchange.body, pool)}"
        if exchange.status in (401, 403):
            fix = "Set engine_api_key to the key that the engines were started with."
        elif exchange.status < 500 and not pool.handshake.uses_slots:
            fix = "Check that --engine and the model's name suit these servers."
    elif report.retries:
        text = f"the request failed ({report.retries[0]})."
    elif refusal is None:
        return None
    elif refusal.reason == "timeout":
        text = f"no answer came in {report.ended_at - report.arrived_at:.0f} s."
    else:
        text = f"the request failed ({refusal.__context__ or refusal.message})."
    return fail(_subject(trial), text, fix)


def _on_detour(trial: Trial, pool: Pool) -> Finding | None:
    """The problem with a request that was answered, but not by a KV transfer between the chosen pair."""
    subject, report = _subject(trial), trial.report
    if "no_handoff" in report.anomalies:
        fix = _transfer_fix(trial, pool) if pool.handshake.uses_slots else _CONNECTOR_FIX
        return fail(subject, "KV did not move: prefill handed nothing over, so decode did it all.", fix)
    if (report.prefill, report.decode) != (trial.prefill and trial.prefill.name, trial.decode.name):
        return fail(subject, "one of them dropped out during the check.", "Read its log, and check again.")
    return None


def on_transfer(trial: Trial, pool: Pool, loaded_tokens: int | None) -> Finding:
    """`loaded_tokens` is the KV that decode received meanwhile, if its metrics report that."""
    subject, report = _subject(trial), trial.report
    answered = f"answered in {report.ended_at - report.arrived_at:.2f} s"
    if trial.prefill is None:
        return ok(subject, f"{answered}.")
    if not pool.handshake.serves_whole:
        return ok(subject, f"KV moved: decode {answered}, and it computes no prompt itself.")
    # The prompt was new to decode, so what it calls cached beyond the template's start came from prefill.
    own = trial.own_usage(trial.decode)
    moved = max(loaded_tokens or 0, own.cached or 0)
    if own.prompt and moved >= own.prompt / 2:
        share = f"{min(moved, own.prompt)} of {own.prompt} tokens"
        return ok(subject, f"KV moved: decode loaded {share}, and {answered}.")
    if loaded_tokens is not None or (pool.handshake.uses_slots and own.cached is not None):
        text = f"KV did not move: decode {answered}, but computed the prompt itself."
        fix = _transfer_fix(trial, pool)
        return fail(subject, text, fix if pool.handshake.uses_slots else f"{_CONNECTOR_FIX} {fix}")
    text = f"{answered}, but decode does not say whether it used prefill's KV."
    return warn(subject, text, "Turn on the engine's metrics, or look for the transfer in its log.")


def on_cache(repeat: Trial, pool: Pool) -> Finding:
    endpoint = repeat.prefill or repeat.decode
    subject, usage = f"{endpoint.role_name} {endpoint.server.url}", repeat.own_usage(endpoint)
    if usage.cached:
        return ok(
            subject, f"reports cached tokens: {usage.cached} of {usage.prompt} when the prompt came again."
        )
    if usage.cached is None and endpoint.facts.caches:
        makers = (str(card.get("owned_by")) for card in endpoint.models.values())
        flag = _CACHE_FLAGS.get(next(makers, "")) or _CACHE_FLAGS.get(pool.settings.engine.partition("-")[0])
        fix = f"Restart it with {flag}." if flag else "Turn on its report of cached tokens."
        return warn(subject, "it does not report cached tokens, so usage and bills will show none.", fix)
    fix = "Turn on its prefix cache. If the cache's blocks are longer than this prompt, all is well."
    return warn(subject, f"it found none of a repeated prompt of {usage.prompt} tokens in its cache.", fix)


def _subject(trial: Trial) -> str:
    return f"pair {trial.prefill.name} -> {trial.decode.name}" if trial.prefill else trial.decode.name


def _transfer_fix(trial: Trial, pool: Pool) -> str:
    if trial.prefill is None:
        return "Read the engine's log."
    local = [is_loopback(URL(each.server.url).host or "") for each in (trial.prefill, trial.decode)]
    if local == [True, False] and pool.handshake.concurrent:
        return "Decode is told the host in prefill's URL, so name one that it can reach, and not loopback."
    fix = _TRANSFER_FIXES.get(pool.settings.engine, "Let the two engines reach each other's transfer ports.")
    return f"{fix} The engines' logs have the cause."


def _quoted(body: bytes, pool: Pool) -> str:
    text = error_message(body.decode(errors="replace"))
    if key := pool.settings.engine_api_key:
        text = text.replace(key.get_secret_value(), "***")
    return text[:_QUOTED_CHARACTERS]
