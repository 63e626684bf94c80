#!/bin/sh
# SGLang on a mixture of experts: tensor and pipeline parallel prefill, data and expert parallel decode.
# Front it with: pdproxy serve --engine sglang --prefill http://P:30000 --decode http://D:30000
set -eu
MODEL="${MODEL:-Qwen/Qwen3-235B-A22B-FP8}"

case "${1:-}" in
  prefill)
    exec python3 -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 --port 30000 \
      --disaggregation-mode prefill --disaggregation-transfer-backend mooncake --enable-cache-report \
      --tp-size 4 --pp-size 2 --disable-overlap-schedule
    ;;
  decode)
    exec python3 -m sglang.launch_server --model-path "$MODEL" --host 0.0.0.0 --port 30000 \
      --disaggregation-mode decode --disaggregation-transfer-backend mooncake --enable-cache-report \
      --tp-size 8 --attn-dp-size 2 --ep-size 8 --moe-a2a-backend deepep --deepep-mode low_latency
    ;;
  *)
    echo "usage: $0 prefill|decode" >&2
    exit 2
    ;;
esac
