#!/bin/sh
# vLLM with EAGLE-3. Both roles load the draft model, since its KV is transferred too.
# Front it with: pdproxy serve --prefill http://P:8000 --decode http://D:8000
set -eu
MODEL="${MODEL:-meta-llama/Llama-3.1-8B-Instruct}"
DRAFT="${DRAFT:-yuhuili/EAGLE3-LLaMA3.1-Instruct-8B}"
SPECULATION="{\"method\": \"eagle3\", \"model\": \"$DRAFT\", \"num_speculative_tokens\": 3}"
export VLLM_NIXL_SIDE_CHANNEL_HOST="${HOST_IP:?set HOST_IP to the address at which the other engines reach this one}"

case "${1:-}" in
  prefill)
    exec vllm serve "$MODEL" --port 8000 --enable-prompt-tokens-details \
      --speculative-config "$SPECULATION" \
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
    ;;
  decode)
    exec vllm serve "$MODEL" --port 8000 --enable-prompt-tokens-details \
      --speculative-config "$SPECULATION" \
      --kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_consumer"}'
    ;;
  *)
    echo "usage: $0 prefill|decode" >&2
    exit 2
    ;;
esac
