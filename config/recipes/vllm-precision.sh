#!/bin/sh
# vLLM with FP8 weights on prefill and INT4 weights on decode. The KV dtype must be the same on both.
# NIXL refuses a peer whose checkpoint has another name, so its check is off: keep the versions equal.
# Front it with: pdproxy serve --prefill http://P:8000 --decode http://D:8000
set -eu
PREFILL_MODEL="${PREFILL_MODEL:-Qwen/Qwen3-32B-FP8}"
DECODE_MODEL="${DECODE_MODEL:-Qwen/Qwen3-32B-AWQ}"
KV_DTYPE="${KV_DTYPE:-fp8}"  # Or auto, for BF16.
export VLLM_NIXL_SIDE_CHANNEL_HOST="${HOST_IP:?set HOST_IP to the address at which the other engines reach this one}"

case "${1:-}" in
  prefill)
    exec vllm serve "$PREFILL_MODEL" --port 8000 --enable-prompt-tokens-details \
      --served-model-name qwen3 --dtype bfloat16 --kv-cache-dtype "$KV_DTYPE" \
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer",
        "kv_connector_extra_config": {"enforce_handshake_compat": false}}'
    ;;
  decode)
    exec vllm serve "$DECODE_MODEL" --port 8000 --enable-prompt-tokens-details \
      --served-model-name qwen3 --dtype bfloat16 --kv-cache-dtype "$KV_DTYPE" \
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer",
        "kv_connector_extra_config": {"enforce_handshake_compat": false}}'
    ;;
  *)
    echo "usage: $0 prefill|decode" >&2
    exit 2
    ;;
esac
