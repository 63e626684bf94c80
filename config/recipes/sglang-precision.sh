#!/bin/sh
# SGLang with FP8 weights on prefill and INT4 weights on decode. The KV dtype must be the same on both.
# Front it with: pdproxy serve --engine sglang --prefill http://P:30000 --decode http://D:30000
set -eu
PREFILL_MODEL="${PREFILL_MODEL:-Qwen/Qwen3-32B-FP8}"
DECODE_MODEL="${DECODE_MODEL:-Qwen/Qwen3-32B-AWQ}"
KV_DTYPE="${KV_DTYPE:-fp8_e4m3}"  # Or bf16.

case "${1:-}" in
  prefill)
    exec python3 -m sglang.launch_server --model-path "$PREFILL_MODEL" --host 0.0.0.0 --port 30000 \
      --disaggregation-mode prefill --disaggregation-transfer-backend mooncake --enable-cache-report \
      --served-model-name qwen3 --dtype bfloat16 --kv-cache-dtype "$KV_DTYPE"
    ;;
  decode)
    exec python3 -m sglang.launch_server --model-path "$DECODE_MODEL" --host 0.0.0.0 --port 30000 \
      --disaggregation-mode decode --disaggregation-transfer-backend mooncake --enable-cache-report \
      --served-model-name qwen3 --dtype bfloat16 --kv-cache-dtype "$KV_DTYPE"
    ;;
  *)
    echo "usage: $0 prefill|decode" >&2
    exit 2
    ;;
esac
