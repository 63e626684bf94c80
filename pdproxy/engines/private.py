"""Fields that only pdproxy may send to an engine, and that no client may see.

The engines trust them: a client's own could read another request's KV, fake a bill, or kill the server.
All are removed whatever the pool's engine, so that a mislabelled pool is safe too.
"""

from pdproxy.apis import Api
from pdproxy.apis.body import Body

ANSWER_FIELDS = frozenset(
    {
        *("kv_transfer_params", "ec_transfer_params", "disaggregated_params"),
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key", "id_slot"),
    }
)

REQUEST_FIELDS = ANSWER_FIELDS | {
    *("request_id", "rid"),
    *("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank", "decode_tp_size"),
    # On TensorRT-LLM these replace the messages, unseen by routing and by any check of the content.
    *("prompt_token_ids", "prompt_token_ids_b64"),
    # SGLang's /generate takes its internal state as ordinary fields.
    *("http_worker_ipc", "encoder_urls", "need_wait_for_mm_inputs", "num_items_assigned", "kv_hints"),
    *("lora_id", "received_time", "external_trace_header", "log_metrics", "custom_logit_processor"),
}

_EXTRA_ARGUMENTS = ANSWER_FIELDS | {"kv_cache_report_mode"}


def without_private_fields(api: Api, body: Body) -> Body:
    body = body.without(REQUEST_FIELDS)
    # On SGLang's chat these ids replace the messages too. Other engines would compute the messages.
    if "input_ids" in body.fields and "input_ids" not in api.prompt_fields:
        body = body.without(["input_ids"])
    if body.flag("background"):  # SGLang would ignore a hang-up.
        body = body.without(["background"])
    if "vllm_xargs" in body.fields:
        body = _without_extra_arguments(body, "vllm_xargs")
    if api.name == "token_ids" and "extra_args" in (sampling := api.sampling(body)).fields:
        body = body.edited({"sampling_params": _without_extra_arguments(sampling, "extra_args").encode()})
    return body


def _without_extra_arguments(holder: Body, field: str) -> Body:
    extra = holder.child(field)
    kept = extra.without(_EXTRA_ARGUMENTS)
    return holder if kept is extra else holder.edited({field: kept.encode()})
