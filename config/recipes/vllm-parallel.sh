#!/bin/sh
# vLLM on a mixture of experts: tensor and pipeline parallel prefill, data and expert parallel decode.
# Front it with: pdproxy serve --engine vllm-mooncake --prefill http://P:8000 8998 --decode http://D:8000
set -eu
MODEL="${MODEL:-Qwen/Qwen3-235B-A22B-FP8}"

case "${1:-}" in
  prefill)
    export VLLM_MOONCAKE_BOOTSTRAP_PORT=8998
    exec vllm serve "$MODEL" --port 8000 --enable-prompt-tokens-details \
      --tensor-parallel-size 4 --pipeline-parallel-size 2 \
      --kv-transfer-config '{"kv_connector": "MooncakeConnector", "kv_role": "kv_producer"}'
    ;;
  decode)
    exec vllm serve "$MODEL" --port 8000 --enable-prompt-tokens-details \
      --tensor-parallel-size 4 --data-parallel-size 2 --enable-expert-parallel \
      --kv-transfer-config '{"kv_connector": "MooncakeConnector", "kv_role": "kv_consumer"}'
    ;;
  *)
    echo "usage: $0 prefill|decode" >&2
    exit 2
    ;;
esac
